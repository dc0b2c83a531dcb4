"""What an algorithm is, and the means with which it plans and emits its kernels."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from tvm import tirx

from tvm_acl_fusion.schedules.codegen import builder
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.compute import Element, define, with_placed_outputs
from tvm_acl_fusion.schedules.codegen.scalars import with_scalars
from tvm_acl_fusion.schedules.cpu.backend import CpuCodegen
from tvm_acl_fusion.schedules.gpu.backend import GpuCodegen
from tvm_acl_fusion.schedules.gpu.mobile.backend import MobileCodegen
from tvm_acl_fusion.schedules.ops import Declined, Epilogue, TensorInfo
from tvm_acl_fusion.schedules.ops.kernel import Config, Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

Emitter = Callable[[Kernel, Target], tirx.PrimFunc]


def codegen_for(target: Target, kernel: Kernel | None = None) -> Codegen:
    if isinstance(target, CpuTarget):
        return CpuCodegen.for_kernel(target, kernel)
    return GpuCodegen(target) if target.local_memory else MobileCodegen(target)


def tir_kernel(body: Callable[..., None]) -> Emitter:
    """Makes an emitter of `body(kernel, codegen, writer, **operands)`, which emits a loop nest as TIR."""

    @functools.wraps(body)
    def emit(kernel: Kernel, target: Target) -> tirx.PrimFunc:
        codegen, epilogue = codegen_for(target, kernel), kernel.epilogue
        result: list[tirx.PrimFunc] = []
        with builder.function(kernel.arguments, result) as arguments, codegen.definitions(kernel):
            operands = dict(zip((name for name, _ in kernel.operands), arguments, strict=False))
            inputs, outputs = arguments[len(operands) : -len(epilogue.outputs)], arguments[-len(epilogue.outputs) :]
            body(kernel, codegen, EpilogueWriter(codegen, epilogue, inputs, outputs), **operands)
        return with_scalars(result[0], kernel)

    return emit


def te_kernel(root: Callable[..., Element | None]) -> Emitter:
    """Makes an emitter of `root(kernel, **operands)`, which returns the function from an index to its element."""

    @functools.wraps(root)
    def emit(kernel: Kernel, target: Target) -> tirx.PrimFunc:
        codegen = codegen_for(target, kernel)
        function = with_scalars(define(kernel, root, codegen.math), kernel)
        return with_placed_outputs(codegen.schedule(function), kernel.epilogue.outputs)

    return emit


def interleaved(rankings: Iterable[Iterable[Config]]) -> list[Config]:
    """Merges rankings: the first of each, then the second of each, and so on."""
    return [config for row in itertools.zip_longest(*rankings) for config in row if config is not None]


class Operand(NamedTuple):
    """A tensor within a plan. The problem's inputs are numbered first, and then the outputs of the launches."""

    number: int
    info: TensorInfo


class Launch(NamedTuple):
    kernel: Kernel
    operands: tuple[int, ...]


class Plan:
    """Collects the kernel launches that solve one problem. The last one applies the epilogue."""

    def __init__(self, problem: Problem, epilogue: Epilogue, has_constant_weights: bool = True) -> None:
        self.problem, self._epilogue, self.has_constant_weights = problem, epilogue, has_constant_weights
        self.inputs = [Operand(*pair) for pair in enumerate(problem.inputs)]
        self.launches: list[Launch] = []

    def replace_source(self, source: Operand) -> None:
        """Makes the kernels that are added from now on read this tensor as the problem's first input."""
        self.inputs[0] = source
        self.problem = replace(self.problem, inputs=(source.info, *self.problem.inputs[1:]))

    def add(
        self,
        emitter: Emitter,
        operands: Mapping[str, Operand],
        output: TensorInfo,
        config: Config = None,
        problem: Problem | None = None,
        flops: int = 0,
    ) -> Operand:
        """Adds a kernel that writes an auxiliary tensor. `problem` replaces the plan's own."""
        self._launch(emitter.__name__, emitter, problem or self.problem, operands, Epilogue((output,)), config, flops)
        return Operand(len(self.inputs) + len(self.launches) - 1, output)

    def finish(
        self, emitter: Emitter, operands: Mapping[str, Operand], config: Config = None, flops: int = 0, label: str = ""
    ) -> None:
        """Adds the kernel that applies the epilogue."""
        label = label or (self.problem.op.name if self.problem.op else emitter.__name__)
        self._launch(label, emitter, self.problem, operands, self._epilogue, config, flops)

    def _launch(
        self, label: str, emitter: Emitter, problem: Problem, operands: Mapping[str, Operand], *rest: Any
    ) -> None:
        kernel = Kernel(label, emitter, problem, tuple((name, x.info) for name, x in operands.items()), *rest)
        self.launches.append(Launch(kernel, tuple(x.number for x in operands.values())))


@dataclass(frozen=True)
class Algorithm(ABC):
    """One way to compute some root operators. The defaults here suit one that has no config and no rival."""

    operators: ClassVar[tuple[type, ...]]
    method: ClassVar[str] = "direct"  # its name in the public API and in tuning records; several may share one

    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        """Says why it cannot solve the problem on this target, or with None on any target."""
        return None

    def is_preferred(self, problem: Problem, target: Target) -> bool:
        """Whether it competes to be the default. Otherwise only the tuner or the user chooses it."""
        return True

    def cost(self, problem: Problem, target: Target) -> float:
        """Ranks the algorithms for one problem: estimated cycles, where the target has a cost model."""
        return 0

    def default_config(self, problem: Problem, target: Target) -> Config:
        return None

    def search_space(self, problem: Problem, target: Target) -> Iterable[Config]:
        """Configs for the tuner, the most promising first. They need not all be legal."""
        return ()

    def check_config(self, problem: Problem, config: Config, target: Target) -> Declined | None:
        return Declined("the operator has no tiles to choose")

    def configs_from(self, fields: Mapping[str, Any], target: Target) -> Iterable[Config]:
        """The configs that a record's fields could stand for. The registry keeps the one that gives them back."""
        return ()

    @abstractmethod
    def plan(self, plan: Plan, config: Config) -> None:
        """Adds its kernels to the plan."""
