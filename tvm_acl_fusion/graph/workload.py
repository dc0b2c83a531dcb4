"""A workload: the tensors and kernels that operator graphs lower to for one target. It is plain data."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tvm_acl_fusion.graph.fused_graph import FusedGraph
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import Target

ALIGNMENT = 64  # bytes; TVM's allocators give every buffer this


class Stage(StrEnum):
    PREPARE = "prepare"  # once, when the weights arrive
    RUN = "run"


class Memory(StrEnum):
    CORE = "core"  # the caller's
    AUXILIARY = "auxiliary"


class Lifetime(StrEnum):
    TEMPORARY = "temporary"  # within one run
    PREPARE = "prepare"  # until the Prepare stage ends
    PERSISTENT = "persistent"  # from the Prepare stage on


@dataclass(frozen=True)
class WorkloadTensor:
    """Weights and auxiliary tensors have a lifetime. The caller manages other inputs and outputs."""

    name: str
    info: TensorInfo
    memory: Memory
    lifetime: Lifetime | None
    alignment: int = ALIGNMENT

    @property
    def size(self) -> int:
        """In bytes, at the typical size."""
        return self.info.nbytes


@dataclass(frozen=True)
class Unit:
    """One launch of one kernel, for the groups that it covers."""

    id: str
    stage: Stage
    kernel: Kernel
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    groups: tuple[int, ...]
    scalars: tuple[Size, ...] = ()  # arguments before the tensors


class Link(NamedTuple):
    """A group that may share a kernel with the one before it."""

    consumer: int
    problems: tuple[Problem, Problem]
    fused: bool


@dataclass(frozen=True)
class Workload:
    target: Target
    groups: tuple[OperatorGraph, ...]
    tensors: tuple[WorkloadTensor, ...]
    units: tuple[Unit, ...]  # in topological order
    graph: FusedGraph = field(compare=False, repr=False)  # that it was lowered from, with the layers' own configs
    links: tuple[Link, ...] = field(compare=False, repr=False)

    @property
    def auxiliary_memory(self) -> tuple[WorkloadTensor, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.memory is Memory.AUXILIARY)

    def stage(self, stage: Stage) -> list[Unit]:
        return [unit for unit in self.units if unit.stage == stage]

    def __str__(self) -> str:
        lines = [f"workload for {self.target}"]
        for group in self.groups:
            operators = " → ".join(node.op.name for node in group.nodes)
            lines.append(f"  group   {operators}: {group.choice}")
        for tensor in self.tensors:
            notes = [tensor.memory, tensor.lifetime, f"{tensor.size:,} bytes"]
            lines.append(f"  tensor  {tensor.name}: {tensor.info}, {', '.join(filter(None, notes))}")
        for unit in self.units:
            lines.append(f"  {unit.stage:<7} {', '.join(unit.outputs)} = {unit.id}({', '.join(unit.inputs)})")
        return "\n".join(lines)
