"""Operators that sort or select elements. The sequential part of each is a host kernel."""

import math

import numpy as np

from tvm_acl_fusion.frontend import dtypes, sizes
from tvm_acl_fusion.frontend.dynamic import on_host, read_count, viewed_as
from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS, require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.indexing import gather, scatter_rows
from tvm_acl_fusion.frontend.primitives import concat, move_axis, positions, replaced, reshape, stack, take
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, constant, full, guard, with_sizes
from tvm_acl_fusion.schedules.host import scans, sorting, suppression
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic

_COUNT = (1,), "int64"


def _top_k(x: Tensor, count: Size, largest: bool) -> list[Tensor]:
    """Along the last axis. The sort is stable, and NaN is the largest value."""
    length, shape = x.shape[-1], (*x.shape[:-1], count)
    if x.array is not None and not is_symbolic(count):
        # Sorting the mirror image upwards keeps equal elements in their order.
        order = (
            length - 1 - x.array[..., ::-1].argsort(kind="stable")[..., ::-1]
            if largest
            else x.array.argsort(kind="stable")
        )
        return [
            constant(np.take_along_axis(x.array, order[..., :count], -1), x.dtype),
            constant(order[..., :count], "int64"),
        ]
    rows, kernel = math.prod(x.shape[:-1]), sorting.top_k(dtypes.held_as(x.dtype), largest)
    values, indices = on_host(kernel, [reshape(x, (rows, length))], ((rows, count), x.dtype), ((rows, count), "int64"))
    indices.limit = length
    return [reshape(values, shape), reshape(indices, shape)]


def top_k(node: OnnxNode) -> list[Tensor]:
    x = node.input()
    axis, (count,) = x.axis(node["axis"]), node.sizes(1) or [node.get("k")]
    require(count is not None, "it needs k")
    for margin in (count, x.shape[axis] - count):
        sizes.require_at_least(margin, 0, f"k={count} does not fit {x.shape[axis]} elements")
    results = _top_k(move_axis(x, axis, x.rank - 1), count, bool(node.get("largest", 1)))
    return [move_axis(y, x.rank - 1, axis) for y in results]


def _true_positions(x: Tensor) -> Tensor:
    """In the flattened tensor. Exporters ask for them again for each tensor that a mask selects from."""
    if x.array is not None:
        return constant(np.flatnonzero(x.array), "int64")
    if (key := ("true", x)) not in (memo := sizes.region().memo):
        found, count = on_host(
            scans.true_positions(), [reshape(cast(x, "bool"), [x.size])], ((x.size,), "int64"), _COUNT
        )
        memo[key] = viewed_as(found, (read_count(count, x.size),))
        memo[key].limit = x.size
    return memo[key]


def non_zero(x: Tensor) -> Tensor:
    rest, coordinates = _true_positions(x), []
    if not x.rank:
        return full((0, rest.size), 0, "int64")
    for size in (sizes.maximum(size, 1) for size in x.shape[:0:-1]):
        coordinates.append(apply("mod", rest, size))
        rest = rest / size
    return stack([rest, *reversed(coordinates)], 0)


def compress(node: OnnxNode) -> Tensor:
    x, axis = node.input(), node.get("axis")
    if axis is None:
        x, axis = reshape(x, [x.size]), 0
    return gather(x, _true_positions(node.input(1)), axis)


def unique(node: OnnxNode) -> list[Tensor]:
    x, axis = node.input(), node.get("axis")
    x, axis = (reshape(x, [x.size]), 0) if axis is None else (x, x.axis(axis))
    length, keys = x.shape[axis], cast(x, "uint8") if x.dtype == "bool" else x
    rows = reshape(move_axis(keys, axis, 0), (length, math.prod(replaced(x.shape, axis))))
    kernel = sorting.unique(dtypes.held_as(rows.dtype))
    firsts, inverse, counts, total = on_host(kernel, [rows], *[((length,), "int64")] * 3, _COUNT)
    distinct = (read_count(total, length) if length else 0,)
    firsts, counts = viewed_as(firsts, distinct), viewed_as(counts, distinct)
    if not node["sorted"]:
        firsts, order = _top_k(firsts, *distinct, largest=False)
        counts, inverse = take(counts, order, 0), take(scatter_rows(order, order, positions(distinct, 0)), inverse, 0)
    return [take(x, firsts, axis), firsts, inverse, counts]


def non_max_suppression(node: OnnxNode) -> Tensor:
    boxes, scores = node.input(0), node.input(1)
    reason = f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}"
    require(scores.rank == 3, reason)
    batch, classes, count = scores.shape
    boxes = with_sizes(boxes, (batch, count, 4), reason)
    (limit,) = node.sizes(2) or [0]
    most = count if sizes.at_least(limit, MAX_ELEMENTS) else sizes.clamp(limit, 0, count)
    if 0 in (batch, classes, most):
        return full((0, 3), 0, "int64")
    overlap, score = (reshape(node.optional(index) or constant(0, "float32"), [1]) for index in (3, 4))
    overlap = guard(overlap, (overlap < 0) | (overlap > 1), "iou_threshold must be from 0 to 1")
    kernel = suppression.non_max_suppression(bool(node["center_point_box"]), node.optional(4) is not None)
    results = ((batch, classes, most, 3), "int64"), _COUNT
    selected, total = on_host(kernel, [boxes, scores, concat([overlap, score], 0)], *results)
    return viewed_as(selected, (read_count(total, batch * classes * most), 3))
