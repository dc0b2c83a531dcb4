"""Where a tensor's elements go in a buffer that reshapes, transposes and concats would make of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from tvm_acl_fusion.schedules.ops.dims import Size, exact_quotient

Run = tuple[Size, Size]  # a size and a stride


def merged_runs(runs: Sequence[Run]) -> tuple[Run, ...]:
    """Joins the runs that are adjacent in memory, and drops those of size 1."""
    merged: list[Run] = []
    for size, stride in runs:
        if size != 1:
            outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
            merged.append((outer * size, stride))
    return tuple(merged)


@dataclass(frozen=True)
class Scatter:
    """An index along an axis is cut into digits, the slowest first, and each digit has a stride in the buffer.

    The methods go from an operator's result to its operand. They give None where digits cannot describe that.
    """

    buffer_shape: tuple[Size, ...]
    axes: tuple[tuple[Run, ...], ...]
    offset: Size = 0

    @classmethod
    def dense(cls, shape: tuple[Size, ...]) -> Self:
        return cls(shape, tuple(merged_runs([(size, math.prod(shape[i + 1 :]))]) for i, size in enumerate(shape)))

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(math.prod(size for size, _ in runs) for runs in self.axes)

    @property
    def rows(self) -> tuple[Run, ...]:
        """The digits of the flat index over all axes but the last."""
        return merged_runs([run for runs in self.axes[:-1] for run in runs])

    @property
    def columns(self) -> tuple[Run, ...]:
        return self.axes[-1] or ((1, 1),)

    def before_transpose(self, permutation: Sequence[int]) -> Self:
        return replace(self, axes=tuple(self.axes[permutation.index(axis)] for axis in range(len(permutation))))

    def transposed(self, permutation: Sequence[int]) -> Self:
        """From the operand to the result."""
        return replace(self, axes=tuple(self.axes[axis] for axis in permutation))

    def broadcast(self, shape: Sequence[Size]) -> Self:
        """From the operand to the result."""
        axes = [*[()] * (len(shape) - len(self.axes)), *self.axes]
        return replace(
            self, axes=tuple(runs or merged_runs([(size, 0)]) for runs, size in zip(axes, shape, strict=True))
        )

    def before_reshape(self, shape: Sequence[Size]) -> Self | None:
        left, axes = list(merged_runs([run for runs in self.axes for run in runs])), []
        for needed in reversed(shape):
            own: list[Run] = []
            while needed != 1:
                size, stride = left.pop() if left else (0, 0)
                if size and (outer := exact_quotient(size, needed)):
                    left += [(outer, stride * needed)] * (outer != 1)
                    size = needed
                if not size or not (needed := exact_quotient(needed, size)):
                    return None
                own.insert(0, (size, stride))
            axes.append(tuple(own))
        return None if left else replace(self, axes=tuple(axes[::-1]))

    def part(self, axis: int, start: Size, size: Size) -> Self | None:
        """For one part of a concat, or for the result of a slice."""
        (_, stride), *inner = self.axes[axis] or [(1, 0)]
        first, count = (exact_quotient(x, math.prod(size for size, _ in inner)) for x in (start, size))
        if first is None or count is None:
            return None
        axes = (*self.axes[:axis], merged_runs([(count, stride), *inner]), *self.axes[axis + 1 :])
        return replace(self, axes=axes, offset=self.offset + first * stride)
