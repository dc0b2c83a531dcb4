"""GridSample and RoiAlign, which read an image at coordinates that come at run time."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tvm_acl_fusion.frontend import sizes
from tvm_acl_fusion.frontend.dynamic import read_sizes
from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS, require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.elementwise import absolute, clamp, maximum
from tvm_acl_fusion.frontend.operators.indexing import offsets
from tvm_acl_fusion.frontend.primitives import (
    along,
    identity_of,
    item,
    move_axis,
    positions,
    reduce,
    reducer,
    reshape,
    take,
    transpose,
)
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, compute, derive, full, guard, scalar, where, with_sizes
from tvm_acl_fusion.relay_patterns.blocks import tensor_of
from tvm_acl_fusion.relay_patterns.patterns import own_call
from tvm_acl_fusion.schedules.ops import Sample, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size


def _reflected(position: Tensor, margin: float, size: Size) -> Tensor:
    span = scalar(sizes.maximum(size - 1 + int(2 * margin), 1), position.dtype)
    return span - margin - absolute(apply("mod", absolute(position + margin), span * 2) - span)


Tap = tuple[Tensor, Tensor | None, Tensor]  # a pixel's index along one axis, its weight, and whether it counts


def _tap(at: Tensor, weight: Tensor | None, size: Size) -> Tap:
    return cast(clamp(at, 0, size - 1), "int32"), weight, (at > -1) & (at < size)


def _linear_taps(position: Tensor, size: Size) -> list[Tap]:
    below = apply("floor", position)
    return [_tap(below, below + 1 - position, size), _tap(below + 1, position - below, size)]


def _sampled(x: Tensor, coordinates: Sequence[Tensor | list[Tap]]) -> Tensor:
    """Interpolates rows of `x`. Each of its other axes has indices or taps, which broadcast together."""
    rows, terms = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])), []
    for corner in itertools.product(*([(x, None, None)] if isinstance(x, Tensor) else x for x in coordinates)):
        indices, weights, insides = zip(*corner, strict=True)
        pixel = take(rows, offsets([cast(index, "int32") for index in indices], x.shape[:-1]), 0)
        is_inside = along(functools.reduce(Tensor.__and__, filter(None, insides)), 0, pixel.rank)
        if factors := [cast(weight, x.dtype) for weight in weights if weight]:
            pixel *= along(functools.reduce(Tensor.__mul__, factors), 0, pixel.rank)
        terms.append(where(is_inside, pixel, 0))
    return functools.reduce(Tensor.__add__, terms)


def interpolated(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """Linear samples of a channels-last image with zeros around it. The coordinates have one shape, batch first."""
    shape, (batch, *image, channels) = coordinates[0].shape, x.shape
    result = TensorInfo((batch, math.prod(shape[1:]), channels))
    is_regular = not (result.is_too_large or TensorInfo(x.shape).is_too_large) and all(
        sizes.at_least(n, 1) for n in image
    )
    if not (x.is_fusable and coordinates[0].is_fusable and x.rank == 4 and is_regular):
        return _sampled(x, [positions(shape, 0), *map(_linear_taps, coordinates, image)])
    operands, ty = [x, *(reshape(y, (*result.shape[:2], 1)) for y in coordinates)], tensor_of(result.shape, "float32")
    return reshape(derive(lambda *values: own_call(Sample(), values, ty), operands, result.shape), (*shape, channels))


def _grid_position(node: OnnxNode, normalized: Tensor, size: Size) -> Tensor:
    margin = 0 if node["align_corners"] else 0.5
    position = (normalized + 1) * (scalar(size - 1, normalized.dtype) / 2 + margin) - margin
    if node["padding_mode"] == "reflection":
        position = _reflected(position, margin, size)
    return position if node["padding_mode"] == "zeros" else clamp(position, 0, size - 1)


def grid_sample(node: OnnxNode) -> Tensor:
    x, grid = node.tensors
    reason = f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}"
    require(3 <= x.rank <= 5 and grid.rank == x.rank, reason)
    grid, last = with_sizes(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), reason), x.rank - 1
    # The grid lists the innermost axis first.
    axes = [_grid_position(node, item(grid, last - axis, last), x.shape[axis]) for axis in range(2, x.rank)]
    if node["mode"] != "nearest":
        return move_axis(interpolated(move_axis(x, 1, last), axes), last, 1)
    taps = [[_tap(apply("round", position), None, size)] for position, size in zip(axes, x.shape[2:], strict=True)]
    return move_axis(_sampled(move_axis(x, 1, last), [positions(grid.shape[:-1], 0), *taps]), last, 1)


def _bins(node: OnnxNode, low: Tensor, high: Tensor, bins: int, size: Size) -> list[Tensor]:
    """Along one axis, by (roi, bin, tap): each tap's pixel and weight. Then each roi's number of samples in a bin."""
    is_half_pixel = node.get("coordinate_transformation_mode") == "half_pixel"
    start, end = (along(edge * node["spatial_scale"] - 0.5 * is_half_pixel, 0, 4) for edge in (low, high))
    step = (end - start if is_half_pixel else maximum(end - start, 1)) / bins
    if (most := node["sampling_ratio"]) > 0:
        samples = full(step.shape, most, step.dtype)
    else:
        samples = clamp(where(step > 0, apply("ceil", step), 0), 0, MAX_ELEMENTS)
        (most,) = read_sizes(cast(maximum(reduce("max", samples, range(4)), 1), "int64"))
    grid = (low.size, bins, most, 2)
    nth, sample, side = (positions(grid, axis, step.dtype) for axis in (1, 2, 3))
    at = start + nth * step + (sample + 0.5) * step / maximum(samples, 1)
    inside = clamp(at, 0, size - 1)
    below = apply("floor", inside)
    weight = where((at < -1) | (at > size), 0, where(side > 0, inside - below, below + 1 - inside))
    taps = [reshape(x, (low.size, bins, 2 * most)) for x in (cast(below + side, "int32"), weight)]
    return [*taps, reshape(cast(samples, "int32"), [low.size])]


def roi_align(node: OnnxNode) -> Tensor:
    """Bilinear sampling is separable, so a bin is a sum over the taps of its rows times the taps of its columns."""
    x, rois, images = node.tensors
    reason = f"rois of shape {rois.shape} do not fit batch indices of shape {images.shape}"
    require(x.rank == 4 and rois.rank == 2, "it needs a 4-D input and a matrix of rois")
    require(min(node["output_height"], node["output_width"], node["sampling_ratio"] + 1) > 0, "its sizes are negative")
    (batch, channels, height, width), count = x.shape, rois.shape[0]
    rois, images = with_sizes(rois, (count, 4), reason), with_sizes(images, (count,), reason)
    if not count:
        return full((0, channels, node["output_height"], node["output_width"]), 0, x.dtype)
    for size in (batch, height, width):
        sizes.require_at_least(size, 1, "its input is empty")
    images = guard(images, (images < 0) | (images > batch - 1), "a batch index is out of range")
    rows = _bins(node, item(rois, 1, 1), item(rois, 3, 1), node["output_height"], height)
    columns = _bins(node, item(rois, 0, 1), item(rois, 2, 1), node["output_width"], width)
    kind = "sum" if node["mode"] == "avg" else "max"

    def element(index: Sequence[Any], data: te.Tensor, image: te.Tensor, *tables: te.Tensor) -> Any:
        roi, *bins, channel = index
        loops = [te.reduce_axis((0, table.shape[2]), "tap") for table in tables[::3]]
        pixel, weight, is_used = [image[roi]], 1.0, []
        for nth, tap, (pixels, weights, samples) in zip(bins, loops, (tables[:3], tables[3:]), strict=True):
            pixel.append(pixels[roi, nth, tap])
            weight *= weights[roi, nth, tap]
            is_used.append(tap // 2 < samples[roi])
        pixel = [tirx.max(tirx.min(at, size - 1), 0) for at, size in zip(pixel, (batch, height, width), strict=True)]
        nothing = tirx.const(identity_of(kind, x.dtype), data.dtype)
        value = tirx.if_then_else(tirx.all(*is_used), data[(*pixel, channel)] * weight, nothing)
        return reducer(kind, x.dtype)(value, axis=loops)

    shape = (count, node["output_height"], node["output_width"], channels)
    total = compute("roi_align", element, [transpose(x, (0, 2, 3, 1)), images, *rows, *columns], shape)
    samples = along(cast(rows[2], x.dtype) * cast(columns[2], x.dtype), 0, 4)
    return transpose(total / maximum(samples, 1) if kind == "sum" else where(samples > 0, total, 0), (0, 3, 1, 2))
