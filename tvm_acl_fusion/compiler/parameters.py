"""The tensors that a compiled function takes after its inputs: weights, plain or packed."""

from tvm import relax

from tvm_acl_fusion.graph.workload import Stage, Workload
from tvm_acl_fusion.relay_patterns.blocks import Expr, tensor_of
from tvm_acl_fusion.relay_patterns.partition import info_of
from tvm_acl_fusion.runtime.executor import PrepackStep
from tvm_acl_fusion.schedules.ops import TensorInfo


def tensor_type(info: TensorInfo) -> relax.TensorType:
    return tensor_of(info.buffer_shape, info.buffer_dtype)


class PackedParameters:
    """Makes a function parameter for each such tensor, and records the step by which the runtime fills it."""

    def __init__(self) -> None:
        self.variables: list[relax.Var] = []
        self.steps: list[PrepackStep] = []
        self.weights: dict[Expr, int] = {}
        self._plain: dict[Expr, relax.Var] = {}

    def _add(
        self, kernel: str | None, sources: list[Expr], info: TensorInfo, scalars: tuple[int, ...] = ()
    ) -> relax.Var:
        weights = tuple(self.weights.setdefault(source, len(self.weights)) for source in sources)
        self.steps.append(PrepackStep(kernel, weights, info.buffer_shape, info.buffer_dtype, scalars))
        self.variables.append(relax.Var(f"packed{len(self.variables)}", tensor_type(info)))
        return self.variables[-1]

    def plain(self, weights: Expr) -> Expr:
        if weights not in self._plain:
            self._plain[weights] = self._add(None, [weights], info_of(weights))
        return self._plain[weights]

    def packed(self, workload: Workload) -> dict[str, Expr]:
        """Returns a value for the output of each Prepare unit."""
        values = {}
        for unit in workload.stage(Stage.PREPARE):
            sources = [workload.graph.buffers[name].value for name in unit.inputs]
            values[unit.outputs[0]] = self._add(
                unit.kernel.name, sources, unit.kernel.epilogue.outputs[0], unit.scalars
            )
        return values
