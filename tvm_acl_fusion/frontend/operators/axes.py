"""Lists of axes that may come at run time. The rank is always known, so each axis gets a size that selects."""

import functools
import itertools
from collections.abc import Sequence

from tvm_acl_fusion.frontend import sizes
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.schedules.ops.dims import Size


def _from_front(axis: Size, rank: int) -> Size:
    for margin in (axis + rank, rank - 1 - axis):
        sizes.require_at_least(margin, 0, f"axis {axis} is out of range for rank {rank}")
    return axis + rank * sizes.is_less(axis, 0)


def _pick(index: Size, options: Sequence[tuple[Size, Size]], default: Size) -> Size:
    """The value of the (position, value) pair at `index`."""
    return functools.reduce(
        lambda rest, pair: sizes.choose(sizes.is_equal(pair[0], index), pair[1], rest), options, default
    )


def spread(axes: Sequence[Size], values: Sequence[Size], defaults: Sequence[Size]) -> list[Size]:
    """For each axis, the value that is given for it, or else its default."""
    require(len(values) == len(axes), f"it has {len(values)} values for {len(axes)} axes")
    axes = [_from_front(axis, len(defaults)) for axis in axes]
    for a, b in itertools.combinations(axes, 2):
        sizes.require_equal(sizes.is_equal(a, b), 0, f"the axes {list(axes)} name one axis twice")
    return [_pick(axis, list(zip(axes, values, strict=True)), default) for axis, default in enumerate(defaults)]


def flags_of(axes: Sequence[Size], rank: int) -> list[Size]:
    """For each axis, 1 if it is among `axes`, or else 0."""
    return spread(axes, [1] * len(axes), [0] * rank)


def _positions_of_the_others(flags: Sequence[Size]) -> list[Size]:
    """Each unflagged axis's position among the unflagged, and −1 for a flagged one."""
    return [sizes.choose(flag, -1, axis - sum(flags[:axis])) for axis, flag in enumerate(flags)]


def without(shape: Sequence[Size], axes: Sequence[Size]) -> list[Size]:
    options = list(zip(_positions_of_the_others(flags_of(axes, len(shape))), shape, strict=True))
    return [_pick(axis, options, 1) for axis in range(len(shape) - len(axes))]


def with_ones_at(shape: Sequence[Size], axes: Sequence[Size]) -> list[Size]:
    positions = _positions_of_the_others(flags_of(axes, len(shape) + len(axes)))
    return [_pick(position, list(enumerate(shape)), 1) for position in positions]
