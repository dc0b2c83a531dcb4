"""Quantised operators: in the forms of `frontend.quantized` where they fit, and otherwise in plain arithmetic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tvm_acl_fusion.frontend import dtypes, quantized
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import Converter, OnnxNode
from tvm_acl_fusion.frontend.operators.convolution import add_bias, convolve
from tvm_acl_fusion.frontend.operators.elementwise import clamp, convert_type
from tvm_acl_fusion.frontend.operators.linear import gemm, matrix_product
from tvm_acl_fusion.frontend.operators.window import slides
from tvm_acl_fusion.frontend.primitives import along, broadcast, broadcasts_to, matmul, reduce, replaced, reshape, take
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, constant, where

_BYTES = frozenset({"int8", "uint8"})
_LARGEST_EXACT = 2**24  # integer in float32
_TARGETS = _BYTES | {"int16", "uint16"}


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


def _parameters(node: OnnxNode) -> tuple[Tensor, Tensor | None]:
    x, zero, layout = node.input(), node.optional(2), (node.get("axis", 1), node.get("block_size", 0))
    return _spread(node.input(1), x, *layout), zero and _spread(zero, x, *layout)


def _per_tensor(scale: Tensor, zero: Tensor | None) -> tuple[float, int] | None:
    """The scale and the zero point, if each is one constant and the scale is positive."""
    zeros = zero.array if zero else np.array(0)
    if scale.array is None or zeros is None or scale.rank or zeros.ndim or not 0 < scale.array < math.inf:
        return None
    return float(scale.array), int(zeros)


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    if dtype in _BYTES and x.dtype == "float32" and x.array is None and (parameters := _per_tensor(scale, zero)):
        return quantized.quantized(x, *parameters, dtype)
    ratio = x / scale
    if x.dtype in dtypes.HALVES:  # Here the rounding of the quotient decides which integer comes out.
        ratio = convert_type(cast(ratio, "float32"), x.dtype)
    return _saturate(ratio, zero, dtype)


def _dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    scale, zeros = cast(scale, "float32"), zero.array if zero else np.array(0)
    if x.dtype in _BYTES and x.array is None and (parameters := _per_tensor(scale, zero)):
        return quantized.dequantized(quantized.centred(x, parameters[1]), parameters[0])
    if x.dtype in _BYTES and x.array is not None and scale.array is not None and zeros is not None:
        return quantized.dequantized_weights(x.array, scale.array, zeros)
    x = cast(x, "float32")
    return (x - cast(zero, "float32") if zero else x) * scale


def quantize(node: OnnxNode) -> Tensor:
    scale, zero = _parameters(node)
    dtype = zero.dtype if zero else dtypes.from_code(node.get("output_dtype") or dtypes.CODES["uint8"])
    precision = dtypes.from_code(node["precision"], dtypes.FLOATS) if node.get("precision") else scale.dtype
    require(precision in dtypes.FLOATS, f"a scale of type {precision} is not supported")
    return _quantized(convert_type(node.input(), precision), convert_type(scale, precision), zero, dtype)


def dequantize(node: OnnxNode) -> Tensor:
    scale, zero = _parameters(node)
    dtype = dtypes.from_code(node.get("output_dtype") or dtypes.CODES[scale.dtype], dtypes.FLOATS)
    return cast(_dequantized(node.input(), scale, zero), dtype)


def _scalars(node: OnnxNode, index: int) -> tuple[Tensor, Tensor | None]:
    scale, zero = node.input(index), node.optional(index + 1)
    require(scale.size == 1 and (not zero or zero.size == 1), "it takes one scale and zero point for a whole tensor")
    return cast(reshape(scale, ()), "float32"), zero and reshape(zero, ())


def dequantize_input(node: OnnxNode, index: int, axis: int | None = None) -> Tensor:
    """An input that its scale and zero point follow. They may vary along `axis`, if that is given."""
    x, zero = node.input(index), node.optional(index + 2)
    if axis is None:
        return _dequantized(x, *_scalars(node, index + 1))
    return _dequantized(x, _per_line(node.input(index + 1), x, axis), zero and _per_line(zero, x, axis))


def quantize_output(node: OnnxNode, y: Tensor, index: int, dtype: str = "uint8") -> Tensor:
    """`y` by the scale and zero point at `index`. It has the zero point's type, or without one `dtype`."""
    scale, zero = _scalars(node, index)
    return _quantized(y, scale, zero, zero.dtype if zero else dtype)


def _less_zero_point(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if zero is None:
        return cast(x, "int32")
    return cast(x, "int32") - cast(_per_line(zero, x, axis), "int32")


def _per_line(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    """As `_spread`, or already shaped to broadcast, as batched matrix products allow."""
    if parameter.rank <= 1:
        return _spread(parameter, x, axis)
    require(broadcasts_to(parameter, x.shape), f"a scale or zero point of shape {parameter.shape} does not fit")
    return parameter


def _dynamic_codes(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DynamicQuantizeLinear's results as floats. The two parameters have the rank of `x`, so that kernels fuse them."""
    low, high = (apply(f"{kind}imum", reduce(kind, x, range(x.rank)), 0) for kind in ("min", "max"))
    scale = where(apply("equal", low, high), 1, (high - low) / 255)
    zero = apply("round", clamp(-(low / scale), 0, 255))
    return apply("round", x / scale) + zero, scale, zero


def fake_quantized(x: Tensor) -> Tensor:
    """`x` as it is after DynamicQuantizeLinear and back."""
    codes, scale, zero = _dynamic_codes(x)
    return (clamp(codes, 0, 255) - zero) * scale


def dynamic_quantize(x: Tensor) -> list[Tensor]:
    codes, scale, zero = _dynamic_codes(x)
    zero_point = cast(reshape(zero, ()), "uint8")
    zero_point.as_float32 = reshape(zero, ())
    return [quantized.uncentred(codes, 0, "uint8"), reshape(scale, ()), zero_point]


def _in_integer_kernels(
    operands: Sequence[Tensor | None], axis: int, product: Callable[..., Tensor], of_ones: Callable[..., Tensor]
) -> Tensor | None:
    """The sums of ConvInteger or MatMulInteger as floats, if the weights are constant and the input has one zero point.

    A zero point that comes at run time is multiplied by what the layer gives for an input of ones. `axis` is that of
    the weights' outputs.
    """
    x, weights, zero, weight_zero = (*operands, None, None)[:4]
    assert x and weights
    integers = _less_zero_point(weights, weight_zero, axis).array
    if integers is None or not integers.size or x.array is not None or weights.rank < 2 or (zero and zero.size != 1):
        return None
    weights = quantized.dequantized_weights(integers, np.ones((), "float32"), np.array(0))
    if not zero or zero.array is not None:
        return product(quantized.dequantized(quantized.centred(x, int(zero.array.item()) if zero else 0), 1), weights)  # type: ignore[union-attr]
    codes, zero = quantized.dequantized(quantized.centred(x, 0), 1), reshape(cast(zero, "float32"), ())
    totals = integers.sum(1 if axis == 0 else -2, keepdims=True)
    if 255 * np.abs(totals).sum(tuple(range(2, totals.ndim)) if axis == 0 else ()).max() > _LARGEST_EXACT:
        return product(codes - zero, weights)  # in float32, because the two terms would cancel inexactly
    compensation = of_ones(constant(totals, "float32"), zero)
    return product(codes, weights) - compensation


def conv_integer(node: OnnxNode) -> Tensor:
    x, weights = node.input(0), node.input(1)
    y = convolve(node, _less_zero_point(x, node.optional(2), 1), _less_zero_point(weights, node.optional(3), 0))

    def of_ones(totals: Tensor, zero: Tensor) -> Tensor:
        if all((slide.begin, slide.end) == (0, 0) for slide in slides(node, x.shape, weights.shape[2:])):
            return along(reduce("sum", totals, range(1, x.rank), keepdims=False), 1, x.rank) * zero
        return convolve(
            replace(node, attributes=node.attributes | {"group": 1}), broadcast(zero, (1, 1, *x.shape[2:])), totals
        )

    y.as_float32 = _in_integer_kernels(node.inputs, 0, partial(convolve, node), of_ones)
    return y


def integer_product(operands: Sequence[Tensor | None]) -> Tensor:
    """As MatMulInteger."""
    a, b, a_zero, b_zero = (*operands, None, None)[:4]
    assert a and b
    y = matmul(_less_zero_point(a, a_zero, -2), _less_zero_point(b, b_zero, -1))
    y.as_float32 = _in_integer_kernels(operands, -1, matrix_product, Tensor.__mul__) if a.rank > 1 else None
    return y


def matmul_integer(node: OnnxNode) -> Tensor:
    return integer_product(node.inputs)


def _requantize(node: OnnxNode, total: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    scale, zero = (reshape(node.input(index), ()) for index in (6, 7))
    factor = cast(left_scale, "float32") * cast(right_scale, "float32") / cast(scale, "float32")
    return _saturate(cast(total, "float32") * factor, zero, zero.dtype)


def _integer_operands(node: OnnxNode, axis: int) -> tuple[Tensor, Tensor] | None:
    """The dequantised operands of a QLinear product, if it has the form of `quantized.product`."""
    if any(x and x.array is None for x in node.inputs[1:]) or node.input(1).size * node.input(2).size != 1:
        return None
    x, weights = dequantize_input(node, 0), dequantize_input(node, 3, axis)
    return (x, weights) if quantized.is_integer_product(x, weights, axis) else None


def _bias(node: OnnxNode, index: int, factor: float = 1) -> Tensor | None:
    """An int32 bias as floats. Its unit is the product of the operands' scales."""
    bias = node.optional(index)
    if bias is None:
        return None
    x_scale, weight_scale = (cast(reshape(x, [x.size]), "float32") for x in (node.input(1), node.input(4)))
    return cast(bias, "float32") * (x_scale * weight_scale * factor)


def qlinear_conv(node: OnnxNode) -> Tensor:
    if operands := _integer_operands(node, 0):
        return quantize_output(node, add_bias(convolve(node, *operands), _bias(node, 8)), 6)
    x, x_scale, x_zero, weight, weight_scale, weight_zero = map(node.input, range(6))
    total = add_bias(
        convolve(node, _less_zero_point(x, x_zero, 1), _less_zero_point(weight, weight_zero, 0)), node.optional(8)
    )
    return _requantize(node, total, reshape(x_scale, ()), _spread(weight_scale, total, 1))


def qlinear_matmul(node: OnnxNode) -> Tensor:
    if operands := _integer_operands(node, -1):
        return quantize_output(node, matrix_product(*operands), 6)
    a, a_scale, a_zero, b, b_scale, b_zero = map(node.input, range(6))
    total = matmul(_less_zero_point(a, a_zero, -2), _less_zero_point(b, b_zero, -1))
    return _requantize(node, total, _per_line(a_scale, total, -2), _per_line(b_scale, total, -1))


def qgemm(node: OnnxNode) -> Tensor:
    a, b = dequantize_input(node, 0), dequantize_input(node, 3, 0 if node["transB"] else 1)
    y = gemm(replace(node, inputs=[a, b, _bias(node, 6, node["alpha"])]))
    return quantize_output(node, y, 7) if node.optional(7) else y


def on_centred_values(convert: Converter) -> Converter:
    """Lets an operator that only picks or moves elements work on centred values, on which it can be fused."""

    def converted(node: OnnxNode) -> Tensor | Sequence[Tensor | None]:
        data, zero = node.input(), quantized.zero_point_of(node.input())
        if zero is None:
            return convert(node)
        inputs = list(node.inputs)
        if node.schema.name == "Pad" and not ((fill := node.optional(2)) and fill.size):
            inputs = [*inputs[:2], constant(0, data.dtype), *inputs[3:]]
        if node.schema.name == "Resize" and (
            node["mode"] != "nearest" or "tf_crop_and_resize" in node.attributes.values()
        ):
            zero = 0  # Ties round to even before centring, and the extrapolation value is not centred.
        inputs = [quantized.centred(x, zero) if x and x.dtype == data.dtype else x for x in inputs]
        results = convert(replace(node, inputs=inputs))
        return [
            quantized.uncentred(y, zero, data.dtype) if y and y.dtype == "float32" else y
            for y in ([results] if isinstance(results, Tensor) else results)
        ]

    return converted
