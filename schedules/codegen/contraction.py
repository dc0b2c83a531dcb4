"""Convs, transposed convs and matrix products as one sum, so that one loop nest serves them all:

result[g, m, n] = Σ over tap and k of  input[row(g, m, tap) + k × k_stride] × weight[g, tap, k, n]
"""

import copy
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Self

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, even_stride, offset_of, unravel, within
from tvm_acl_fusion.schedules.ops import ConvTranspose, Pool, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, to_tir, typical
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.operators import GroupedConv


@dataclass(frozen=True)
class Axis:
    """The geometry of a sliding window along one spatial axis."""

    size: Size
    outputs: Size
    kernel: int
    stride: int
    dilation: int
    padding: int
    overhang: int  # the most that a window may reach past the end
    mode: str = "zeros"  # of the padding

    def source(self, output: Expr, tap: Expr) -> Expr:
        return output * self.stride + tap * self.dilation - self.padding

    def reach(self, outputs: int) -> int:
        """The number of positions from the first that so many adjacent outputs read to the last."""
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(self.size, self.outputs)

    def highest(self, tap: int) -> Size:
        """An upper bound on the position that this tap reads."""
        if self.is_symbolic:
            return self.size - 1 + self.overhang - (self.kernel - 1 - tap) * self.dilation
        return self.source(self.outputs - 1, tap)

    def uses(self, outputs: int) -> dict[int, list[tuple[int, int]]]:
        """For each pixel that so many adjacent outputs read, by its distance from the first, each (output, tap)."""
        uses = defaultdict(list)
        for output, tap in itertools.product(range(outputs), range(self.kernel)):
            uses[output * self.stride + tap * self.dilation].append((output, tap))
        return dict(sorted(uses.items()))

    def contains(self, source: Expr) -> Expr:
        """Whether a position from `source` is in the image, or in padding that repeats the image."""
        return self.mode != "zeros" or within(source, self.size, -self.padding, self.highest(self.kernel - 1))

    def folded(self, source: Expr) -> Expr:
        """The pixel that reflect or edge padding has at this position. It is in the image however far out that is."""
        if self.mode == "zeros":
            return source
        source, last = tirx.convert(source), to_tir(self.size - 1)
        if self.mode == "edge":
            return tirx.max(tirx.min(source, last), 0)
        return tirx.max(tirx.min(tirx.max(source, -source), 2 * last - source), 0)


def window_axes(problem: Problem) -> tuple[Axis, ...]:
    op = problem.op
    assert isinstance(op, GroupedConv | ConvTranspose | Pool)
    kernel = op.kernel if isinstance(op, Pool) else problem.inputs[1].shape[1:-1]
    sizes, outputs, window = problem.inputs[0].shape[1:-1], problem.output.shape[1:-1], op.window
    rounds_up, ends = isinstance(op, Pool) and op.ceil_mode, window.padding[window.rank :]
    overhangs = [after + rounds_up * (stride - 1) for after, stride in zip(ends, window.stride, strict=True)]
    columns = sizes, outputs, kernel, window.stride, window.dilation, window.padding, overhangs
    return tuple(map(partial(Axis, mode=window.mode), *columns))


def pixel_offset(image: TensorInfo, *index: Expr) -> Expr:
    """`index` is the batch and then the spatial coordinates. Those that it leaves out are 0."""
    return sum((i * stride for i, stride in zip(index, image.strides, strict=False)), image.offset)


def is_aligned(tensor: TensorInfo, lanes: int) -> bool:
    """Whether every run of `lanes` channels that starts at a multiple of `lanes` is one aligned vector."""
    if scatter := tensor.scatter:
        *outer_runs, (length, step) = *scatter.rows, *scatter.columns
        return step == 1 and all(x % lanes == 0 for x in [scatter.offset, length, *(x for _, x in outer_runs)])
    outer = [stride for size, stride in zip(tensor.shape[:-1], tensor.strides, strict=False) if size != 1]
    return tensor.strides[-1:] == (1,) and all(offset % lanes == 0 for offset in [tensor.offset, *outer])


class Contraction(ABC):
    groups: Size
    m: Size  # rows of the result
    n: Size  # columns of the result, in one group
    taps: int = 1
    k: Size  # terms of the sum, in one tap
    source: TensorInfo

    @property
    def k_stride(self) -> Size:
        return self.source.strides[-1]

    @property
    def row_stride(self) -> Size | None:
        """The distance between the rows of a group, if they all exist and are evenly spaced."""
        return None

    @property
    def flops(self) -> int:
        """At the typical size."""
        return typical(2 * self.groups * self.m * self.n * self.taps * self.k)

    def at_typical_size(self) -> Self:
        """A copy with numbers for its sizes, for the cost models."""
        fixed = copy.copy(self)
        fixed.groups, fixed.m, fixed.n, fixed.k = map(typical, (self.groups, self.m, self.n, self.k))
        return fixed

    def reads_vectors(self, lanes: int) -> bool:
        return self.k % lanes == 0 and is_aligned(self.source, lanes)

    @abstractmethod
    def row(self, g: Expr, m: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """The offset of a row of the input, and whether it exists. One that does not counts as zeros."""

    @abstractmethod
    def weight(self, g: Expr, tap: Expr, k: Expr, n: Expr) -> tuple[list[Expr], Expr]:
        """The index of a weight, and whether it exists."""

    def result(self, g: Expr, m: Expr) -> tuple[Expr, Expr, Expr]:
        """The output's row and first column for a row of results, and whether it exists."""
        return m, g * self.n, True


class Convolution(Contraction):
    """Rows are output pixels, and taps are positions in the kernel."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.op, GroupedConv)
        self.source, weights = problem.inputs
        self.axes = window_axes(problem)
        self.height, self.width = self.axes[-2:]
        self.pixels = problem.output.shape[:-1]
        self.groups, self.m = problem.op.groups, math.prod(self.pixels)
        self.n, self.k = weights.shape[0] // self.groups, weights.shape[-1]
        self.kernel = weights.shape[1:-1]
        self.taps = math.prod(self.kernel)
        self.is_pointwise = self.taps == 1 and not any(problem.op.window.padding)
        self.is_plain_2d = problem.op.window.rank == 2 and problem.op.window.mode == "zeros"
        self._pixel_strides = tuple(map(operator.mul, self.source.strides, (1, *problem.op.window.stride)))

    @property
    def row_stride(self) -> Size | None:
        return even_stride(self.pixels, self._pixel_strides) if self.is_pointwise else None

    def pixel(self, m: Expr, tap: Expr) -> tuple[list[Expr], Expr]:
        batch, *outputs = unravel(m, self.pixels)
        sources = list(map(Axis.source, self.axes, outputs, unravel(tap, self.kernel)))
        return [batch, *map(Axis.folded, self.axes, sources)], all_of(*map(Axis.contains, self.axes, sources))

    def plane(self, image: Expr, tap: Expr) -> tuple[list[Expr], Expr]:
        """The input's plane that a tap along the depth reads for one of the output's planes, and whether it exists.

        If it does not, the index is that of the nearest plane.
        """
        if len(self.axes) == 2:
            return [image], True
        (batch, output), depth = unravel(image, self.pixels[:2]), self.axes[0]
        z = tirx.convert(depth.source(output, tap))
        return [batch, tirx.max(tirx.min(depth.folded(z), to_tir(depth.size - 1)), 0)], depth.contains(z)

    def group_offset(self, g: Expr) -> Expr:
        return g * (self.k * self.k_stride)

    def row(self, g: Expr, m: Expr, tap: Expr) -> tuple[Expr, Expr]:
        if self.is_pointwise:
            return self.source.offset + offset_of(m, self.pixels, self._pixel_strides) + self.group_offset(g), True
        index, exists = self.pixel(m, tap)
        return pixel_offset(self.source, *index) + self.group_offset(g), exists

    def weight(self, g: Expr, tap: Expr, k: Expr, n: Expr) -> tuple[list[Expr], Expr]:
        return [g * self.n + n, *unravel(tap, self.kernel), k], True


class Im2colConvolution(Contraction):
    """A conv whose windows im2col has copied into the rows of a matrix."""

    def __init__(self, problem: Problem) -> None:
        self.conv = conv = Convolution(problem)
        self.groups, self.m, self.n, self.k = conv.groups, conv.m, conv.n, conv.taps * conv.k
        self.source = TensorInfo((self.m, self.groups, self.k), conv.source.dtype)

    @property
    def row_stride(self) -> Size | None:
        return self.source.strides[0]

    def row(self, g: Expr, m: Expr, tap: Expr) -> tuple[Expr, Expr]:
        return (m * self.groups + g) * self.k, True

    def weight(self, g: Expr, tap: Expr, k: Expr, n: Expr) -> tuple[list[Expr], Expr]:
        return self.conv.weight(g, k // self.conv.k, k % self.conv.k, n)


class TransposedConvolution(Contraction):
    """Output pixels that are equal modulo the stride (a phase) use the same taps, so each phase is a group."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.op, ConvTranspose)
        self.source, weights = problem.inputs
        self.axes = window_axes(problem)
        self.group_sizes = (problem.op.groups, *(axis.stride for axis in self.axes))
        self.row_sizes = (self.source.shape[0], *(ceil_div(axis.outputs, axis.stride) for axis in self.axes))
        self.tap_sizes = [ceil_div((axis.kernel - 1) * axis.dilation + 1, axis.stride) for axis in self.axes]
        self.groups, self.m, self.taps = map(math.prod, (self.group_sizes, self.row_sizes, self.tap_sizes))
        self.k, self.n = weights.shape[0] // problem.op.groups, weights.shape[-1]

    def _kernel_position(self, g: Expr, tap: Expr) -> tuple[list[Expr], Expr]:
        index, conditions = [], []
        phases, taps = unravel(g, self.group_sizes)[1:], unravel(tap, self.tap_sizes)
        for axis, phase, nth in zip(self.axes, phases, taps, strict=True):
            reach = (phase + axis.padding) % axis.stride + nth * axis.stride
            index.append(reach // axis.dilation)
            if axis.dilation > 1 or axis.kernel % axis.stride:
                conditions += [tirx.convert(reach % axis.dilation) < 1, tirx.convert(index[-1]) < axis.kernel]
        return index, all_of(*conditions)

    def row(self, g: Expr, m: Expr, tap: Expr) -> tuple[Expr, Expr]:
        (group, *phases), (batch, *cells) = unravel(g, self.group_sizes), unravel(m, self.row_sizes)
        index, conditions = [], [self._kernel_position(g, tap)[1]]
        for i, (axis, nth) in enumerate(zip(self.axes, unravel(tap, self.tap_sizes), strict=True)):
            index.append(cells[i] + (phases[i] + axis.padding) // axis.stride - nth)
            highest = self.row_sizes[i + 1] - 1 + ceil_div(axis.padding, axis.stride)
            conditions.append(within(index[-1], axis.size, 1 - self.tap_sizes[i], highest))
        return pixel_offset(self.source, batch, *index) + group * (self.k * self.k_stride), all_of(*conditions)

    def weight(self, g: Expr, tap: Expr, k: Expr, n: Expr) -> tuple[list[Expr], Expr]:
        position, exists = self._kernel_position(g, tap)
        return [unravel(g, self.group_sizes)[0] * self.k + k, *position, n], exists

    def result(self, g: Expr, m: Expr) -> tuple[Expr, Expr, Expr]:
        (group, *phases), (row, *cells) = unravel(g, self.group_sizes), unravel(m, self.row_sizes)
        conditions = []
        for axis, phase, cell in zip(self.axes, phases, cells, strict=True):
            position = cell * axis.stride + phase
            conditions.append(axis.outputs % axis.stride == 0 or position < axis.outputs)
            row = row * axis.outputs + position
        return row, group * self.n, all_of(*conditions)


class MatrixProduct(Contraction):
    """Each right-hand matrix is a group. With only one, all the left-hand matrices are rows of it."""

    def __init__(self, problem: Problem) -> None:
        self.source, self.right = problem.inputs
        self.space = problem.output.shape[:-1]
        self.k, self.n = self.right.shape[-2:]
        self.groups = 1 if math.prod(self.right.shape[:-2]) == 1 else math.prod(self.space[:-1])
        self.m = math.prod(self.space) if self.groups == 1 else self.space[-1]

    @property
    def row_stride(self) -> Size | None:
        strides = broadcast_strides(self.source, len(self.space) + 1)
        return even_stride(self.space, strides[:-1]) if self.groups == 1 else strides[-2]

    def row(self, g: Expr, m: Expr, tap: Expr) -> tuple[Expr, Expr]:
        strides = broadcast_strides(self.source, len(self.space) + 1)
        if self.groups == 1:
            return self.source.offset + offset_of(m, self.space, strides[:-1]), True
        return self.source.offset + offset_of(g, self.space[:-1], strides[:-2]) + m * strides[-2], True

    def weight(self, g: Expr, tap: Expr, k: Expr, n: Expr) -> tuple[list[Expr], Expr]:
        return [*unravel(g, self.space[:-1]), k, n], True

    def result(self, g: Expr, m: Expr) -> tuple[Expr, Expr, Expr]:
        return g * self.m + m, 0, True

    def right_offset(self, right: TensorInfo, g: Expr) -> Expr:
        """Where a group's matrix starts in a right operand that is not packed."""
        strides = broadcast_strides(right, len(self.space) + 1)
        return right.offset + (0 if self.groups == 1 else offset_of(g, self.space[:-1], strides[:-2]))


def broadcast_strides(tensor: TensorInfo, rank: int) -> list[Size]:
    """The tensor's strides when it is broadcast to `rank` axes."""
    strides = [stride if size != 1 else 0 for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return [0] * (rank - len(strides)) + strides


def contraction_of(problem: Problem) -> Contraction:
    if isinstance(problem.op, GroupedConv):
        return Convolution(problem)
    return TransposedConvolution(problem) if isinstance(problem.op, ConvTranspose) else MatrixProduct(problem)
