"""Quantised operators, spelled out in plain arithmetic."""

import numpy as np

from tvm_acl_fusion.frontend import dtypes
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import Node
from tvm_acl_fusion.frontend.operators.convolution import add_bias, convolve
from tvm_acl_fusion.frontend.operators.elementwise import clamp, convert_type
from tvm_acl_fusion.frontend.primitives import along, broadcasts_to, matmul, replaced, reshape, take
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast

_TARGETS = frozenset({"int8", "uint8", "int16", "uint16"})


def _spread(parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """A scale or zero point for the whole of `x`, for each position on `axis`, or for each block on it."""
    if parameter.size == 1:
        return reshape(parameter, ())
    axis = x.axis(axis)
    expected = replaced(x.shape, axis, -(-x.shape[axis] // block)) if block > 0 else (x.shape[axis],)
    require(parameter.shape == expected, f"a scale or zero point must have the shape {expected}, not {parameter.shape}")
    return take(parameter, np.arange(x.shape[axis]) // block, axis) if block > 0 else along(parameter, axis, x.rank)


def _saturate(x: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    require(dtype in _TARGETS, f"quantising to {dtype} is not supported")
    rounded = apply("round", x)
    shifted = rounded + cast(zero, x.dtype) if zero else rounded
    return cast(clamp(shifted, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


def _parameters(node: Node) -> tuple[Tensor, Tensor | None]:
    x, zero, layout = node.input(), node.optional(2), (node.get("axis", 1), node.get("block_size", 0))
    return _spread(node.input(1), x, *layout), zero and _spread(zero, x, *layout)


def quantize(node: Node) -> Tensor:
    scale, zero = _parameters(node)
    dtype = zero.dtype if zero else dtypes.from_code(node.get("output_dtype") or dtypes.CODES["uint8"])
    precision = dtypes.from_code(node["precision"], dtypes.FLOATS) if node.get("precision") else scale.dtype
    require(precision in dtypes.FLOATS, f"a scale of type {precision} is not supported")
    ratio = convert_type(node.input(), precision) / convert_type(scale, precision)
    if precision in dtypes.HALVES:  # Here the rounding of the quotient decides which integer comes out.
        ratio = convert_type(cast(ratio, "float32"), precision)
    return _saturate(ratio, zero, dtype)


def dequantize(node: Node) -> Tensor:
    x, (scale, zero) = cast(node.input(), "float32"), _parameters(node)
    dtype = dtypes.from_code(node.get("output_dtype") or dtypes.CODES[scale.dtype], dtypes.FLOATS)
    return cast((x - cast(zero, "float32") if zero else x) * cast(scale, "float32"), dtype)


def _centered(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if zero is None:
        return cast(x, "int32")
    return cast(x, "int32") - cast(_per_line(zero, x, axis), "int32")


def _per_line(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """As `_spread`, or already shaped to broadcast, as batched matrix products allow."""
    if parameter.rank <= 1:
        return _spread(parameter, x, axis)
    require(broadcasts_to(parameter, x.shape), f"a scale or zero point of shape {parameter.shape} does not fit")
    return parameter


def conv_integer(node: Node) -> Tensor:
    return convolve(node, _centered(node.input(0), node.optional(2), 1), _centered(node.input(1), node.optional(3), 0))


def matmul_integer(node: Node) -> Tensor:
    return matmul(_centered(node.input(0), node.optional(2), -2), _centered(node.input(1), node.optional(3), -1))


def _requantize(node: Node, total: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    scale, zero = (reshape(node.input(index), ()) for index in (6, 7))
    factor = cast(left_scale, "float32") * cast(right_scale, "float32") / cast(scale, "float32")
    return _saturate(cast(total, "float32") * factor, zero, zero.dtype)


def qlinear_conv(node: Node) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero = map(node.input, range(6))
    total = add_bias(convolve(node, _centered(x, x_zero, 1), _centered(weight, weight_zero, 0)), node.optional(8))
    return _requantize(node, total, reshape(x_scale, ()), _spread(weight_scale, total, 1))


def qlinear_matmul(node: Node) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero = map(node.input, range(6))
    total = matmul(_centered(a, a_zero, -2), _centered(b, b_zero, -1))
    return _requantize(node, total, _per_line(a_scale, total, -2), _per_line(b_scale, total, -1))
