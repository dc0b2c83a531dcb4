"""A model at a precision, and what our compiler makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import engines
import onnx

from tvm_acl_fusion.compiler.model import compile_model, lower_model
from tvm_acl_fusion.compiler.options import Options, resolve_options
from tvm_acl_fusion.compiler.passes import Compilation
from tvm_acl_fusion.frontend import read_model
from tvm_acl_fusion.graph.workload import Lifetime, Stage, Unit
from tvm_acl_fusion.runtime.compiled import CompiledModel

PRECISIONS = ["fp32", "fp16", "fp16-fast", "int8"]
HOST = "aarch64"  # beside a GPU


@dataclass(frozen=True)
class Case:
    given: engines.Job  # the file that the user named, which for int8 may be the float32 original
    job: engines.Job  # the file that we compile
    precision: str

    @property
    def name(self) -> str:
        return self.job.model.stem

    def _options(self, target: str, host: str | None) -> Options:
        return resolve_options(target, host, precision=None if self.precision == "int8" else self.precision)

    def lower(self, target: str, host: str | None = None) -> Compilation:
        shapes = {self.job.input: self.job.shape}
        return lower_model(read_model(self.job.model), shapes, self._options(target, host))[0]

    def compile(self, target: str) -> CompiledModel:
        """Past the disk cache, since the estimate must follow each change to the compiler."""
        shapes = {self.job.input: self.job.shape}
        return compile_model(read_model(self.job.model), shapes, self._options(target, None))


def _is_quantized(model: Path) -> bool:
    return any("QuantizeLinear" in node.op_type for node in onnx.load(model, load_external_data=False).graph.node)


def _require(model: Path, command: str) -> None:
    if not model.is_file():
        raise SystemExit(f"{model} is missing. It can come from: python scripts/{command}")


def cases_of(argument: str, precisions: Sequence[str]) -> list[Case]:
    """Reads MODEL.onnx[@SHAPE]. A quantised file is always int8; a float32 file has its int8 copy in int8/."""
    model, _ = engines.model_and_shape(argument)
    _require(model, f"export_models.py --folder {model.parent} {model.stem}")
    given = engines.Job(*engines.describe(argument))
    if _is_quantized(model):
        return [Case(given, given, "int8")]
    quantized = engines.Job(model.parent / "int8" / model.name, given.input, given.shape)
    if "int8" in precisions and not quantized.model.exists():
        engines.save_quantized(given, quantized.model)
    return [Case(given, quantized if precision == "int8" else given, precision) for precision in precisions]


def run_units(compilation: Compilation) -> list[Unit]:
    return [unit for workload in compilation.regions for unit in workload.stage(Stage.RUN)]


def weight_bytes(compilation: Compilation) -> int:
    """The bytes of weights, as they are packed, that the kernels of one inference read."""
    total = 0
    for workload in compilation.regions:
        sizes = {tensor.name: tensor.size for tensor in workload.tensors if tensor.lifetime is Lifetime.PERSISTENT}
        for unit in workload.stage(Stage.RUN):
            operands = zip(unit.kernel.operands, unit.inputs, strict=False)  # the epilogue's inputs follow
            for_outliers = {name for (role, _), name in operands if role == "plain_weights"}  # Winograd seldom has any
            total += sum(sizes.get(name, 0) for name in set(unit.inputs) - for_outliers)
    return total
