"""Estimates one engine on one core. The rivals' traces and figures are cached."""

import functools
import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import engines
import numpy as np

from estimates import tools
from estimates.cases import Case
from estimates.cores import Core
from estimates.cycles import cycles_per_instruction
from estimates.emulation import OUTPUT, TRACE, trace_inference
from estimates.rivals import Rival, arithmetic_of
from estimates.traces import read_trace
from tvm_acl_fusion.frontend import read_model
from tvm_acl_fusion.validation.oracle import Oracle, error_of

FIGURES = "figures.json"


@dataclass(frozen=True)
class Estimate:
    trace: str  # its file, within tools.BUILD
    mix: dict[str, int]  # instructions by kind, counted exactly
    cycles: float | None
    sampling_error: float | None
    error: float  # of the first output, as a share of its largest value

    @property
    def instructions(self) -> int:
        return sum(self.mix.values())


@functools.cache
def _expected(job: engines.Job) -> np.ndarray:
    """Without its optimisations, ONNX Runtime computes a quantised model's layers in float32 too."""
    name = read_model(job.model).graph.output[0].name
    return Oracle(job.model).run([name], job.feeds())[name]


def _analyse(folder: Path, core: Core, reference: engines.Job) -> Estimate:
    trace = read_trace(folder / TRACE)
    mix, cycles, sampling_error = trace.mix(), None, None
    if core.model:
        rate, sampling_error = cycles_per_instruction(trace, core.model)
        cycles = rate * mix.total()
    error = error_of(np.load(folder / OUTPUT), _expected(reference))
    return Estimate(str((folder / TRACE).relative_to(tools.BUILD)), dict(mix), cycles, sampling_error, error)


def _folder(engine: str, case: Case, core: Core, precision: str, *key: str) -> Path:
    folder = tools.BUILD / "runs" / "-".join([engine, case.name, core.name, precision, *key])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def estimate_ours(case: Case, core: Core) -> Estimate:
    tools.progress(f"Emulating us: {case.name}, {case.precision}, {core.name}")
    folder = _folder("ours", case, core, case.precision)
    with tempfile.TemporaryDirectory() as temporary:
        case.compile(core.name).save(model := Path(temporary, "model.so"))
        trace_inference(model, case.job.feeds()[case.job.input], core, case.precision, folder)
    return _analyse(folder, core, case.job)


def estimate_rival(rival: Rival, case: Case, core: Core) -> Estimate:
    source, arithmetic = case.job if rival.reads_onnx else case.given, arithmetic_of(case)
    key = tools.digest(source.model, repr(source.shape), repr(core))
    folder = _folder(rival.package, case, core, arithmetic, rival.version, key)
    if not (folder / OUTPUT).exists():
        with tempfile.TemporaryDirectory() as temporary:
            model = rival.convert(case, Path(temporary))
            tools.progress(f"Emulating {rival.name}: {case.name}, {arithmetic}, {core.name}")
            trace_inference(model, source.feeds()[source.input], core, arithmetic, folder)
    if not (folder / FIGURES).exists():
        (folder / FIGURES).write_text(json.dumps(asdict(_analyse(folder, core, source))))
    return Estimate(**json.loads((folder / FIGURES).read_text()))
