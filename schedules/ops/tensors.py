"""Tensor descriptors, and what every operator has in common."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from tvm_acl_fusion.precision import buffer_dtype
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, typical
from tvm_acl_fusion.schedules.ops.scatter import Scatter, merged_runs

Shape = tuple[Size, ...]

# Kernels index in int32, and a ragged tile computes offsets a little past the end.
MAX_ELEMENTS = 2**31 - 2**24


@dataclass(frozen=True)
class Declined:
    """The reason why something cannot be done, worded for the user."""

    reason: str


@dataclass(frozen=True)
class ChannelView:
    """Places a tensor's last axis at `offset` within a buffer that is `stride` channels wide."""

    offset: int
    stride: Size


@dataclass(frozen=True)
class Quantization:
    """A stored integer q stands for (q − zero) × scale, and q − zero is between −255 and 255."""

    zero: int = 0
    scale: float = 1.0
    is_narrow_range: bool = False  # whether q − zero is known to be between −127 and 127

    def centred_range(self, dtype: str) -> tuple[int, int]:
        """The range of the type, less the zero point."""
        return np.iinfo(dtype).min - self.zero, np.iinfo(dtype).max - self.zero


@dataclass(frozen=True)
class TensorInfo:
    """A tensor as kernels see it. Images are (batch, height, width, channels).

    `order` lists the axes as they lie in memory, slowest first, where that is not row-major:
    an NCHW buffer is an image with the order (0, 3, 1, 2).
    `dtype` is how it is stored. Kernels compute on 16-bit floats and on quantised integers in 32 bits.
    Only an epilogue's output, and an operand of attention or of a rearrangement, may have a `scatter`.
    """

    shape: Shape
    dtype: str = "float32"
    order: tuple[int, ...] | None = None
    view: ChannelView | None = None
    quantization: Quantization | None = None
    scatter: Scatter | None = None

    @property
    def buffer_dtype(self) -> str:
        return buffer_dtype(self.dtype)

    @property
    def type_name(self) -> str:
        return f"quantised {self.dtype}" if self.quantization else self.dtype

    @property
    def value_type(self) -> str:
        """The type of what an operator makes of it."""
        return "float32" if self.quantization else self.dtype

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(*self.buffer_shape)

    @property
    def is_too_large(self) -> bool:
        """A symbolic shape is checked at run time instead."""
        return not self.is_symbolic and math.prod(self.buffer_shape) > MAX_ELEMENTS

    @property
    def typical_shape(self) -> tuple[int, ...]:
        """The shape of its buffer at the typical size."""
        return tuple(map(typical, self.buffer_shape))

    @property
    def nbytes(self) -> int:
        """At the typical size."""
        return math.prod(self.typical_shape) * np.dtype(self.buffer_dtype).itemsize

    @property
    def memory_order(self) -> tuple[int, ...]:
        return self.order or tuple(range(len(self.shape)))

    @property
    def buffer_shape(self) -> Shape:
        if self.scatter:
            return self.scatter.buffer_shape
        shape = (*self.shape[:-1], self.view.stride) if self.view else self.shape
        return tuple(shape[axis] for axis in self.memory_order)

    @property
    def strides(self) -> tuple[Size, ...]:
        """Elements between neighbours along each axis of `shape`."""
        buffer, order = self.buffer_shape, self.memory_order
        return tuple(math.prod(buffer[order.index(axis) + 1 :]) for axis in range(len(buffer)))

    @property
    def offset(self) -> Size:
        return self.view.offset * self.strides[-1] if self.view else 0

    @property
    def layout(self) -> Scatter:
        """Where its elements lie in its buffer, however that is described."""
        if self.scatter:
            return self.scatter
        axes = tuple(merged_runs([run]) for run in zip(self.shape, self.strides, strict=True))
        return Scatter(self.buffer_shape, axes, self.offset)

    @property
    def dense(self) -> "TensorInfo":
        """The same tensor in a row-major buffer of its own."""
        return replace(self, order=None, view=None, scatter=None)

    def stored_as(self, dtype: str) -> "TensorInfo":
        """The same quantised values in another integer type. int16 holds the integers that uint8 would."""
        shift, before = 128 * ((self.dtype == "int8") - (dtype == "int8")), self.quantization
        return replace(self, dtype=dtype, quantization=before and replace(before, zero=before.zero + shift))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Literal:
    """A float32 operand that is compiled into the kernel. Kept as bits, so that −0 and NaN compare soundly."""

    bits: int

    @classmethod
    def of(cls, value: float) -> "Literal":
        with np.errstate(over="ignore"):
            return cls(int(np.float32(value).view(np.int32)))

    @property
    def value(self) -> float:
        return float(np.int32(self.bits).view(np.float32))

    def __str__(self) -> str:
        return f"{self.value:g}"


class Operator(ABC):
    """A complex operator needs a loop nest of its own; a simple one maps each element to one element."""

    name: str
    is_complex: ClassVar[bool] = True
    has_weights: ClassVar[bool] = False  # whether its second operand is packed before use
    accepts: ClassVar[tuple[str, ...]] = ("float32", "float16", "quantised int8", "quantised uint8")

    def check_types(self, inputs: Sequence[TensorInfo]) -> Declined | None:
        if len(types := dict.fromkeys(tensor.value_type for tensor in inputs)) > 1:
            return Declined(f"mixed data types: {' and '.join(types)}")
        if refused := [tensor.type_name for tensor in inputs if tensor.type_name not in self.accepts]:
            return Declined(f"unsupported data type: {refused[0]}; it accepts {', '.join(self.accepts)}")
        return None

    @abstractmethod
    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        """The output for these inputs, or why there is none."""


@dataclass(frozen=True)
class Node:
    """An operator applied to named tensors. `origins` are the model's names for it."""

    op: Operator
    inputs: tuple[str | Literal, ...]
    output: str
    origins: tuple[str, ...] = field(default=(), compare=False)

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(operand for operand in self.inputs if isinstance(operand, str))


def broadcast(shapes: Sequence[Shape]) -> Shape | Declined:
    """NumPy's rule, under which a symbolic size matches only itself and 1."""
    axes = [set(sizes) - {1} for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        return Declined(f"impossible shapes: {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(next(iter(sizes), 1) for sizes in reversed(axes))
