"""The engines that the benchmark times. Each gives a function that runs one inference and returns when it is done."""

import collections
import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Run = Callable[[], Any]


@dataclass(frozen=True)
class Job:
    model: Path
    input: str
    shape: tuple[int, ...]
    target: str = "cpu"
    threads: int = 1
    records: Path | None = None
    device_name: str = ""  # text that the GPU's name must have
    precision: str | None = None  # ours

    def feeds(self) -> dict[str, np.ndarray]:
        return {self.input: np.random.default_rng(0).standard_normal(self.shape, np.float32)}


def model_and_shape(argument: str) -> tuple[Path, tuple[int, ...] | None]:
    """Reads MODEL.onnx[@1x3x224x224]."""
    path, _, sizes = argument.partition(".onnx@")
    return (Path(f"{path}.onnx"), tuple(map(int, sizes.split("x")))) if sizes else (Path(path), None)


def describe(argument: str) -> tuple[Path, str, tuple[int, ...]]:
    """The path in MODEL.onnx[@SHAPE], and the name and shape of the model's one input."""
    from tvm_acl_fusion.frontend import read_model, signature

    model, given = model_and_shape(argument)
    (spec,) = signature(read_model(model)).inputs
    shape: Any = given or spec.shape
    return model, spec.name, shape


def calibration_feeds(name: str, shape: Sequence[int]) -> list[dict[str, np.ndarray]]:
    """Seeded normal inputs, like those that are timed. They test an engine, not a model's accuracy."""
    random = np.random.default_rng(1)
    return [{name: random.standard_normal(shape, np.float32)} for _ in range(4)]


def save_quantized(job: Job, path: Path) -> None:
    import tvm_acl_fusion as acl

    path.parent.mkdir(parents=True, exist_ok=True)
    acl.quantize(job.model, calibration_feeds(job.input, job.shape), path)


@contextlib.contextmanager
def loopback_server(
    program: Sequence[str] = (sys.executable, "-m", "tvm_acl_fusion"), environment: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Yields the address of a `serve` once it listens."""
    command = [*program, "serve", "--port", "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[2]
        finally:
            server.terminate()


def _with_pinned_arrays(session: Any, job: Job, in_flight: int) -> Run:
    """With runs in flight, each call waits for the oldest and queues another, so its time is that between results."""
    buffers = collections.deque[tuple[Any, Any]]()
    for _ in range(max(in_flight, 1)):
        (x := session.pinned_array(job.shape))[...] = job.feeds()[job.input]
        buffers.append(({job.input: x}, [session.pinned_array(y.shape, y.dtype) for y in session.get_outputs()]))
    if not in_flight:
        return lambda: session.run(None, buffers[0][0], out=buffers[0][1])
    futures = collections.deque(session.run_async(None, feeds, out=out) for feeds, out in buffers)

    def run() -> None:
        futures.popleft().result()
        futures.append(session.run_async(None, buffers[0][0], out=buffers[0][1]))
        buffers.rotate(-1)

    return run


def ours(
    job: Job, tuned: bool = False, fused: bool = True, inputs: str = "device", precision: str | None = None
) -> Run:
    import tvm

    import tvm_acl_fusion as acl
    from tvm_acl_fusion.compiler.model import OnnxModel
    from tvm_acl_fusion.compiler.options import resolve_options

    model: Any = job.model
    shapes, records = {job.input: job.shape}, job.records if tuned else None
    precision = precision or job.precision
    if not fused:
        model = OnnxModel(model, shapes, replace(resolve_options(job.target, precision=precision), fuse=False)).compile(
            {}
        )
    session, feeds = acl.InferenceSession(model, job.target, shapes, precision, records, job.threads), job.feeds()
    if job.target == "cpu":
        return lambda: session.run(None, feeds)
    device = session.device
    assert job.device_name in device.device_name, f"the OpenCL device is {device.device_name}"
    if inputs == "numpy":
        return lambda: session.run(None, feeds)
    if inputs != "device":
        return _with_pinned_arrays(session, job, in_flight=3 if inputs == "async" else 0)
    tensors = {job.input: tvm.runtime.tensor(feeds[job.input], device)}
    out = [tvm.runtime.empty(spec.shape, spec.dtype, device) for spec in session.get_outputs()]
    return lambda: session.run(None, tensors, out=out)


def onnx_runtime_session(model: Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_runtime(job: Job) -> Run:
    session, feeds = onnx_runtime_session(job.model, job.threads), job.feeds()
    return lambda: session.run(None, feeds)


def open_vino(job: Job, hint: str = "f32") -> Run:
    import openvino

    core, feeds = openvino.Core(), job.feeds()
    model = core.read_model(job.model)
    model.reshape(list(job.shape))
    settings = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": job.threads}
    compiled = core.compile_model(model, "CPU", settings)
    used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    assert used == hint, f"OpenVINO computes in {used} on this CPU"
    request = compiled.create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True)


def cudnn(job: Job, precision: str = "fp32", compiled: bool = False) -> Run:
    """The network of this name in PyTorch: batch norm folded, cuDNN's own search, a CUDA graph, the better layout.

    `torch.compile` has its default mode and frozen weights. It chooses its layouts itself, and takes a minute.
    """
    import torch
    import torch._inductor.config
    from export_models import make_network

    from tvm_acl_fusion.runtime.metrics import latency

    assert job.device_name in torch.cuda.get_device_name(), f"the CUDA device is {torch.cuda.get_device_name()}"
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch._inductor.config.freezing = True
    dtype = torch.float16 if precision == "fp16" else torch.float32

    def capture(layout: Any) -> Run:
        network = make_network(job.model.stem.partition("@")[0], pretrained=False)[0]
        for module in list(network.modules()):
            _fold_batch_norms(module)
        network = network.to("cuda", dtype, memory_format=layout)
        network = torch.compile(network) if compiled else network
        x, graph = torch.randn(job.shape).to("cuda", dtype, memory_format=layout), torch.cuda.CUDAGraph()
        with torch.no_grad():
            for context in (contextlib.nullcontext(), contextlib.nullcontext(), torch.cuda.graph(graph)):
                with context:
                    y = network(x)

        def run() -> Any:
            graph.replay()
            torch.cuda.synchronize()
            return network, x, y  # the graph reads and writes their memory

        return run

    layouts = [torch.contiguous_format, torch.channels_last]
    return min(map(capture, [layouts[precision == "fp16"]] if compiled else layouts), key=lambda run: latency(run, 0.2))


def _fold_batch_norms(parent: Any) -> None:
    """In these networks a batch norm is declared right after its conv. timm's includes its activation."""
    import torch

    for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
        is_pair = isinstance(conv, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d)
        if is_pair and conv.out_channels == norm.num_features:
            setattr(parent, conv_name, torch.nn.utils.fuse_conv_bn_eval(conv, norm))
            setattr(parent, norm_name, getattr(norm, "act", torch.nn.Identity()))
