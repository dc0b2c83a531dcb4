"""Runs and times a model for `run`, in this process or over RPC."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tvm_acl_fusion.api.session import InferenceSession, check_settings
from tvm_acl_fusion.errors import NeedsFixedShapes
from tvm_acl_fusion.rpc.connection import Connection, Endpoint
from tvm_acl_fusion.rpc.remote import RemoteModel
from tvm_acl_fusion.runtime import metrics
from tvm_acl_fusion.runtime.compiled import CompiledModel, is_compiled
from tvm_acl_fusion.runtime.executor import ordered_feeds
from tvm_acl_fusion.runtime.profile import KernelTime, profile

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Request:
    model: Path
    target: str | None
    host: str | None
    device: str | None
    shapes: Mapping[str, Sequence[int]]
    typical_shapes: Mapping[str, Sequence[int]]
    precision: str | None
    keep_fp32: Sequence[str]
    records: Path | None
    threads: int | None
    feeds: Arrays | None  # with None, seeded random ones
    wants_profile: bool
    progress: Callable[[str], object]


@dataclass(frozen=True)
class Run:
    feeds: Arrays
    results: Arrays
    plan: dict[str, Any]
    device: str
    latency: float
    kernels: list[KernelTime]
    session: InferenceSession | None = None  # if it ran in this process


def _run_locally(request: Request) -> Run:
    session = InferenceSession(
        request.model,
        request.target,
        request.shapes,
        request.precision,
        records=request.records,
        threads=request.threads,
        device=request.device,
        host=request.host,
        typical_shapes=request.typical_shapes,
        keep_fp32=request.keep_fp32,
        progress=request.progress,
    )
    feeds = metrics.random_inputs(session.get_inputs()) if request.feeds is None else request.feeds
    request.progress("Running")
    results = dict(zip((spec.name for spec in session.get_outputs()), session.run(None, feeds), strict=True))
    latency, model = metrics.latency(lambda: session.run(None, feeds)), session.loaded(feeds)
    kernels = profile(model, feeds) if request.wants_profile else []
    return Run(feeds, results, model.plan, metrics.describe_device(model), latency, kernels, session)


def _compiled_for(connection: Connection, request: Request) -> CompiledModel:
    if is_compiled(request.model):
        compiled = CompiledModel.load(request.model)
        check_settings(
            compiled,
            request.target,
            request.shapes,
            request.precision,
            request.host,
            request.records,
            request.typical_shapes,
            request.keep_fp32,
        )
        return compiled
    from tvm_acl_fusion.compiler.model import OnnxModel
    from tvm_acl_fusion.compiler.options import resolve_options
    from tvm_acl_fusion.compiler.targets import is_gpu

    target, device = request.target or "cpu", request.device
    settings = request.precision, request.records, request.progress, connection.hardware(is_gpu(target), device)
    source = OnnxModel(
        request.model,
        request.shapes,
        resolve_options(target, request.host, device, *settings, request.typical_shapes, request.keep_fp32),
    )
    feeds = request.feeds or {}
    fed = {spec.name: feeds[spec.name].shape for spec in source.overridable if spec.name in feeds}
    try:
        return source.compile(fed)
    except NeedsFixedShapes:
        if not feeds:
            raise
    pairs = ordered_feeds(source.signature, {name: value for name, value in feeds.items() if name not in fed})
    return source.compile(fed | {spec.name: value.shape for spec, value in pairs})


def run(request: Request, endpoint: Endpoint) -> Run:
    if not (endpoint.server or endpoint.tracker):
        return _run_locally(request)
    request.progress("Connecting")
    with closing(endpoint.connect()) as connection:
        compiled = _compiled_for(connection, request)
        feeds = metrics.random_inputs(compiled.signature.inputs) if request.feeds is None else request.feeds
        request.progress("Uploading")
        model = RemoteModel(connection, compiled, request.device, request.threads)
        request.progress("Running")
        results, latency = model.run(feeds), model.latency()
        kernels = model.profile() if request.wants_profile else []
    return Run(feeds, results, compiled.plan, f"{model.device}, at {connection.name}", latency, kernels)
