"""A kernel as plain data. Its code is generated from this description and the target alone."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from tvm_acl_fusion.schedules.ops.dims import Dim, typical
from tvm_acl_fusion.schedules.ops.elementwise import Epilogue, Step
from tvm_acl_fusion.schedules.ops.operators import Attention, Resize
from tvm_acl_fusion.schedules.ops.scatter import Scatter
from tvm_acl_fusion.schedules.ops.targets import Target
from tvm_acl_fusion.schedules.ops.tensors import ChannelView, Operator, TensorInfo

Config = Any  # a frozen dataclass, whose class the algorithm chooses


@dataclass(frozen=True)
class Problem:
    """A root operator on its tensors. The root is None in a graph that has only simple operators."""

    op: Operator | None
    inputs: tuple[TensorInfo, ...]
    output: TensorInfo
    half_arithmetic: bool = False  # whether it may multiply and add in float16

    def at_typical_size(self) -> "Problem":
        return map_leaves(self, lambda x: typical(x) if isinstance(x, Dim) else x)


@dataclass(frozen=True)
class Kernel:
    """Its tensor arguments are the `operands`, the epilogue's inputs and the epilogue's outputs, in that order."""

    label: str
    emitter: Callable[["Kernel", Target], Any] = field(repr=False)  # returns the scheduled TIR function
    problem: Problem
    operands: tuple[tuple[str, TensorInfo], ...]  # by the names of the emitter's parameters
    epilogue: Epilogue
    config: Config = None
    flops: int = 0  # at the typical size
    scalars: tuple[Any, ...] = ()  # TIR variables for its scalar arguments, while it is emitted

    @property
    def arguments(self) -> tuple[TensorInfo, ...]:
        return (*(info for _, info in self.operands), *self.epilogue.inputs, *self.epilogue.outputs)

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def name(self) -> str:
        """The symbol. It is the same for equal kernels in any process, and holds no text from the model."""
        digest = hashlib.sha256(f"{self.emitter.__module__}.{self.emitter.__name__} {self!r}".encode())
        return f"{self.label}_{digest.hexdigest()[:12]}"


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to each size, quantisation, literal and other leaf of a description, in a fixed order."""
    if isinstance(value, tuple):
        return tuple(map_leaves(item, change) for item in value)
    if isinstance(value, Kernel | Problem | Epilogue | Step | TensorInfo | ChannelView | Scatter | Resize | Attention):
        return replace(value, **{x.name: map_leaves(getattr(value, x.name), change) for x in fields(value)})
    return change(value)
