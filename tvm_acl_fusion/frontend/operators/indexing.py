"""Gathers and scatters. A constant index out of range is refused; one that comes at run time fails the run."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tvm_acl_fusion.frontend import dtypes, sizes
from tvm_acl_fusion.frontend.dynamic import on_host, read_sizes
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.elementwise import clamp
from tvm_acl_fusion.frontend.primitives import (
    along,
    broadcast,
    item,
    positions,
    replaced,
    reshape,
    select,
    take,
)
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, constant, guard, where, with_sizes
from tvm_acl_fusion.schedules.host.scans import scatter
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic


def _from_front(indices: Tensor, size: Size) -> Tensor:
    indices, reason = cast(indices, "int64"), f"an index is out of range for {size} elements"
    if indices.limit == size:
        return indices
    if indices.array is not None and is_symbolic(size):
        sizes.require_at_least(size, int(np.maximum(indices.array + 1, -indices.array).max(initial=0)), reason)
        return where(indices < 0, indices + size, indices) if (indices.array < 0).any() else indices
    clamped = clamp(where(indices < 0, indices + size, indices), 0, size - 1)
    return guard(clamped, (indices < -size) | (indices > size - 1), reason)


def offsets(coordinates: Sequence[Tensor], shape: Sequence[Size]) -> Tensor:
    """Row-major positions in `shape`, from one broadcast tensor of coordinates an axis."""
    pairs = zip(coordinates[1:], shape[1:], strict=True)
    return functools.reduce(lambda offset, pair: offset * pair[1] + pair[0], pairs, coordinates[0])


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = x.axis(axis)
    indices = _from_front(indices, x.shape[axis])
    if indices.array is not None and indices.size and (np.diff(indices.array.ravel()) == 1).all():
        first = indices.array.item(0)  # A slice can be a view, or nothing at all.
        return reshape(select(x, {axis: range(first, first + indices.size)}), replaced(x.shape, axis, *indices.shape))
    return take(x, indices, axis)


def _element_offsets(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = x.axis(axis)
    require(indices.rank == x.rank, reason := f"indices of shape {indices.shape} do not fit {x.shape}")
    for size, used in zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=True):
        sizes.require_at_least(size, used, reason)
    coordinates = [positions(indices.shape, i) for i in range(x.rank)]
    return offsets(replaced(coordinates, axis, _from_front(indices, x.shape[axis])), x.shape)


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return take(reshape(x, [x.size]), _element_offsets(x, indices, axis), 0)


def _rows(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """`x` with the axes that GatherND's `indices` address merged into one, and the positions on it."""
    require(0 <= batch_dims < indices.rank, f"indices of shape {indices.shape} have too few axes")
    depth = batch_dims + int(indices.shape[-1])
    require(0 < depth <= x.rank, reason := f"indices of shape {indices.shape} do not fit {x.shape}")
    indices = with_sizes(indices, x.shape[:batch_dims] + indices.shape[batch_dims:], reason)
    coordinates = [positions(indices.shape[:-1], axis) for axis in range(batch_dims)] + [
        _from_front(item(indices, column, indices.rank - 1), size)
        for column, size in enumerate(x.shape[batch_dims:depth])
    ]
    rows = broadcast(offsets(coordinates, x.shape[:depth]), indices.shape[:-1])
    return reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:])), rows


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    return take(*_rows(x, indices, batch_dims), 0)


def scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Each of the `rows` must be within `x`."""
    updates = with_sizes(updates, rows.shape + x.shape[1:], f"updates of shape {updates.shape} do not fit the indices")
    if not updates.size:
        return x
    require(reduction == "none" or x.dtype != "bool", f"reduction={reduction!r} is not supported for booleans")
    rows, updates = reshape(rows, [rows.size]), reshape(updates, (rows.size, *x.shape[1:]))
    if reduction == "none" and rows.array is not None and not is_symbolic(x.shape[0]):  # a gather, which is parallel
        last = np.full(x.shape[0], -1, "int32")
        np.maximum.at(last, rows.array, np.arange(rows.size, dtype="int32"))
        return where(along(constant(last < 0), 0, x.rank), x, take(updates, last, 0))
    if x.array is not None and rows.array is not None and updates.array is not None:
        function = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
        function.at(result := x.array.copy(), rows.array, updates.array)
        return constant(result, x.dtype)
    matrix, updates = (reshape(y, (y.shape[0], math.prod(x.shape[1:]))) for y in (x, updates))
    kernel = scatter(dtypes.held_as(x.dtype), reduction)
    return reshape(on_host(kernel, [matrix, rows, updates], (matrix.shape, x.dtype))[0], x.shape)


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none") -> Tensor:
    return reshape(scatter_rows(reshape(x, [x.size]), _element_offsets(x, indices, axis), updates, reduction), x.shape)


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return reshape(scatter_rows(*_rows(x, indices, 0), updates, reduction), x.shape)


def one_hot(node: OnnxNode) -> Tensor:
    indices, (depth,), values = cast(node.input(0), "int64"), read_sizes(cast(node.input(1), "int64")), node.input(2)
    require(values.shape == (2,), reason := "it needs a positive depth and two values")
    sizes.require_at_least(depth, 1, reason)
    axis = indices.axis(node["axis"], extra=1)
    if node.version >= 11:
        indices = where(indices < 0, indices + depth, indices)
    indices = reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    is_hot = apply("equal", indices, positions(replaced(indices.shape, axis, depth), axis))
    return where(is_hot, item(values, 1), item(values, 0))


def reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    batch_axis, time_axis = x.axes([batch_axis, time_axis])
    lengths = with_sizes(lengths, [x.shape[batch_axis]], f"lengths of shape {lengths.shape} do not fit {x.shape}")
    steps = x.shape[time_axis]
    lengths = guard(lengths, (lengths < 0) | (lengths > steps), f"a length is out of range for {steps} steps")
    time, ends = positions(x.shape, time_axis), along(lengths, batch_axis, x.rank)
    return gather_elements(x, broadcast(where(apply("less", time, ends), ends - 1 - time, time), x.shape), time_axis)
