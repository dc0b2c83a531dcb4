"""Resize and Upsample.

Coordinates and weights are tensors. For an axis that is known at import they fold, in float64. For any other they are
computed in float32, as ONNX Runtime does.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from tvm_acl_fusion.frontend import dtypes, sizes
from tvm_acl_fusion.frontend.dynamic import elements, read_sizes
from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS, require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.elementwise import absolute, clamp, maximum, minimum
from tvm_acl_fusion.frontend.primitives import along, positions, reduce, take
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, constant, derive, guard, scalar, where
from tvm_acl_fusion.relay_patterns.blocks import shape_expr
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic
from tvm_acl_fusion.schedules.ops.operators import RESIZE_COORDINATES


def _integer(x: Tensor) -> Size:
    (size,) = read_sizes(cast(minimum(x, 2.0 * MAX_ELEMENTS), "int64"))
    return size


@dataclass(frozen=True)
class _Axis:
    size: Size
    output: Size
    ratio: tuple[Size, Size] | Tensor  # the scale, which is not always that of the two sizes
    region: tuple[Tensor, Tensor] | None = None
    in_float32: bool = False

    @property
    def is_exact(self) -> bool:
        return not isinstance(self.ratio, Tensor) and self.ratio[0] * self.size == self.ratio[1] * self.output

    @property
    def dtype(self) -> str:
        tensors = [self.ratio] if isinstance(self.ratio, Tensor) else [scalar(x, "int64") for x in self.ratio]
        is_known = all(x.array is not None for x in (*tensors, *(self.region or ())))
        return "float64" if is_known and not (self.in_float32 or is_symbolic(self.size, self.output)) else "float32"

    @property
    def scale(self) -> Tensor:
        if isinstance(self.ratio, Tensor):
            return cast(self.ratio, self.dtype)
        return scalar(self.ratio[0], self.dtype) / self.ratio[1]

    @property
    def may_shrink(self) -> bool:
        if isinstance(self.ratio, Tensor):
            return self.ratio.array is None or bool(self.ratio.array < 1)
        return not sizes.at_least(*self.ratio)

    def coordinates(self, mode: str) -> Tensor:
        """Where in the input each output element lies."""
        index, last, steps = positions([self.output], 0, self.dtype), self.size - 1, sizes.maximum(self.output - 1, 1)
        is_single = cast(scalar(sizes.is_equal(self.output, 1), "int64"), "bool")
        if mode == "asymmetric":
            result = index / self.scale
        elif mode == "tf_half_pixel_for_nn":
            result = (index + 0.5) / self.scale
        elif mode == "align_corners":
            result = index * last / steps
        elif mode == "tf_crop_and_resize":
            start, end = (cast(x, self.dtype) for x in self.region or (constant(0), constant(1)))
            result = where(is_single, (start + end) * 0.5 * last, start * last + index * (end - start) * last / steps)
        else:
            result = (index + 0.5) / self.scale - 0.5
            if mode == "pytorch_half_pixel":
                result = where(is_single, 0, result)
            if mode == "half_pixel_symmetric":
                result += (-(scalar(self.output, self.dtype) / self.scale) + self.size) * 0.5
        if self.dtype == "float32":
            return result
        # A tie in exact arithmetic must not be decided by a rounding error.
        halves = apply("round", result * 2) / 2
        return where(absolute(result - halves) > 1e-14 * self.size, result, halves)


def _scaled(size: Size, scale: Tensor) -> tuple[Size, tuple[Size, Size] | Tensor]:
    """The output's size and the ratio. A scale stands for the ratio of sizes that rounds to it, as 0.7 for 7/10."""
    shown = "" if scale.array is None else f" {scale.array}"
    scale = guard(scale, apply("logical_not", (scale > 0) & (scale < math.inf)), f"the scale{shown} is not positive")
    if scale.array is not None and is_symbolic(size) and scale.array.item().is_integer():
        return size * int(scale.array), (int(scale.array), 1)
    output = _integer(apply("floor", maximum(scale * size, 0)))  # in float32, as in ONNX Runtime
    is_exact = not is_symbolic(size, output) and np.float32(output / size) == scale.array
    return output, (output, size) if is_exact else scale


def _keeping_the_aspect(
    inputs: list[Size], wanted: list[Size], is_not_larger: bool
) -> list[tuple[Size, tuple[Size, Size]]]:
    def better(a: tuple[Size, Size], b: tuple[Size, Size]) -> tuple[Size, Size]:
        products = b[0] * a[1], a[0] * b[1]
        is_better = sizes.is_less(*(products if is_not_larger else products[::-1]))
        return sizes.choose(is_better, b[0], a[0]), sizes.choose(is_better, b[1], a[1])

    after, before = functools.reduce(better, zip(wanted, inputs, strict=True))
    return [(sizes.quotient(2 * size * after + before, 2 * before), (after, before)) for size in inputs]


def _axes(node: OnnxNode, x: Tensor) -> list[_Axis]:
    given = node.optional(1 if node.version < 11 else 2) or constant(node.get("scales", []), "float32")
    scales, wanted = elements(given), node.sizes(3)
    require(bool(scales) != bool(wanted), "it needs either scales or sizes")
    chosen = x.axes(node.get("axes") or range(x.rank))
    require(len(scales or wanted or ()) == len(chosen), f"it needs {len(chosen)} scales or sizes")
    inputs = [x.shape[axis] for axis in chosen]
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    require(all(inputs), "an input is empty")
    targets: list[tuple[Size, tuple[Size, Size] | Tensor]]
    if not wanted:
        targets = [_scaled(size, scale) for size, scale in zip(inputs, scales, strict=True)]
    elif policy == "stretch":
        targets = [(after, (after, before)) for after, before in zip(wanted, inputs, strict=True)]
    else:
        targets = [*_keeping_the_aspect(inputs, wanted, policy == "not_larger")]
    regions: list[tuple[Tensor, Tensor] | None] = [None] * len(chosen)
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize" and (roi := node.optional(1)) and roi.size:
        require(roi.size == 2 * len(chosen), f"roi must have {2 * len(chosen)} entries")
        bounds = elements(roi)
        regions = [*zip(bounds[: len(chosen)], bounds[len(chosen) :], strict=True)]
    result = [_Axis(size, size, (1, 1)) for size in x.shape]
    for axis, (output, ratio), region in zip(chosen, targets, regions, strict=True):
        is_whole = region is None or [bound.array for bound in region] == [0, 1]
        result[axis] = _Axis(x.shape[axis], output, ratio, None if is_whole else region)
        if output != x.shape[axis]:
            sizes.require_at_least(x.shape[axis], 1, "an input is empty")
    return result


def _nearest(coordinates: Tensor, rounding: str) -> Tensor:
    if rounding == "round_prefer_floor":
        return apply("ceil", coordinates - 0.5)
    if rounding == "round_prefer_ceil":
        return apply("floor", coordinates + 0.5)
    return apply(rounding, coordinates)


def _cubic_weight(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * a
    return where(distance > 1, where(distance < 2, far, 0), near)


def _take(x: Tensor, taps: Tensor, axis: int) -> Tensor:
    return take(x, cast(clamp(taps, -1, 2.0**31 - 128), "int32"), axis)


def _interpolate(node: OnnxNode, x: Tensor, axis: int, coordinates: Tensor, scale: Tensor) -> Tensor:
    """Filters one axis."""
    is_cubic, dtype = node["mode"] == "cubic", coordinates.dtype
    squeeze = minimum(scale, 1) if node.get("antialias") else constant(1, dtype)
    reach = _integer(apply("ceil", constant(2 if is_cubic else 1, dtype) / squeeze))
    coordinates = along(coordinates, 0, 2)
    taps = apply("floor", coordinates) + positions([2 * reach], 0, dtype) + (1 - reach)
    distance = absolute(taps - coordinates) * squeeze
    weights = _cubic_weight(distance, node["cubic_coeff_a"]) if is_cubic else maximum(-distance + 1, 0)
    if node.get("exclude_outside"):
        weights = where((taps > -1) & (taps < x.shape[axis]), weights, 0)
    total = reduce("sum", weights, [1])
    weights = where(apply("equal", total, 0), 0, weights / total)
    gathered = _take(x, taps, axis)
    return reduce("sum", gathered * along(cast(weights, x.dtype), axis, gathered.rank), [axis + 1], keepdims=False)


def _resize_bytes(node: OnnxNode, x: Tensor) -> Tensor:
    """ONNX Runtime truncates a linear result, so its rounding errors show, and this repeats its float32 arithmetic."""
    mode, axes = node.get("coordinate_transformation_mode", "asymmetric"), _axes(node, x)
    if node["mode"] == "cubic" or node.get("antialias") or mode == "tf_crop_and_resize":
        return apply("round", resize(replace(node, inputs=[x, *node.inputs[1:]])))
    corners: list[tuple[Tensor, Tensor]] = [(x, constant(1, "float32"))]
    for index, axis in enumerate(axes):
        if not (axis.size == axis.output and axis.is_exact):
            position = clamp(replace(axis, in_float32=True).coordinates(mode), 0, axis.size - 1)
            below = apply("floor", position)
            shares = below + 1 - position, position - below
            weights = [along(where(position < axis.size - 1, share, 0.5), index, x.rank) for share in shares]
            corners = [(_take(y, below + i, index), weights[i] * weight) for y, weight in corners for i in (0, 1)]
    # The selection keeps a compiler from fusing each product with the sum.
    return functools.reduce(Tensor.__add__, [where(weight > 0, y * weight, 0) for y, weight in corners])


def resize(node: OnnxNode) -> Tensor:
    x, is_nearest = node.input(), node["mode"] == "nearest"
    if not is_nearest and x.dtype in ("int8", "uint8"):
        return cast(
            clamp(_resize_bytes(node, cast(x, "float32")), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max), x.dtype
        )
    require(is_nearest or x.dtype in dtypes.FLOATS, f"only mode='nearest' is supported for {x.dtype}")
    axes = _axes(node, x)
    shape = sizes.checked_shape([axis.output for axis in axes])
    mode, rounding = node.get("coordinate_transformation_mode", "asymmetric"), node.get("nearest_mode")
    if (
        x.is_fusable
        and x.array is None
        and x.rank == 4
        and shape[:2] == x.shape[:2]
        and shape != x.shape
        and all(axis.is_exact for axis in axes)
        and mode in RESIZE_COORDINATES
        and node["mode"] != "cubic"
        and not (any(axis.may_shrink for axis in axes) and (not rounding if is_nearest else node.get("antialias")))
    ):
        keywords = {
            "method": "nearest_neighbor" if is_nearest else "linear",
            "coordinate_transformation_mode": mode,
            "rounding_method": rounding or "floor",
        }
        return derive(lambda value: relax.op.image.resize2d(value, shape_expr(shape[2:]), **keywords), [x], shape)
    outside = constant(False)
    for index, axis in enumerate(axes):
        if axis.size == axis.output and axis.is_exact and not axis.region:
            continue
        coordinates = axis.coordinates(mode)
        if not is_nearest:
            x = _interpolate(node, x, index, coordinates, axis.scale)
        elif rounding:
            x = _take(x, _nearest(coordinates, rounding), index)
        else:  # Opset 10 does not say how to round. Its runtimes round down when they enlarge, and up when they shrink.
            x = _take(x, where(axis.scale < 1, _nearest(coordinates, "ceil"), _nearest(coordinates, "floor")), index)
        if mode == "tf_crop_and_resize":
            outside = outside | along((coordinates < 0) | (coordinates > axis.size - 1), index, x.rank)
    return where(outside, node["extrapolation_value"], x) if outside.array is None or outside.array.any() else x
