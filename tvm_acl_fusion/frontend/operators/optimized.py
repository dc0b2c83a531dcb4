"""The fused operators that ONNX Runtime's optimiser and quantisers write, spelled out again."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvm_acl_fusion.frontend import quantized
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import Converter, OnnxNode
from tvm_acl_fusion.frontend.operators import convolution, linear, normalization, quantization
from tvm_acl_fusion.frontend.operators import elementwise as each
from tvm_acl_fusion.frontend.primitives import along, matmul, move_axis
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, constant

# Each takes its parameters in the order in which the optimiser lists them.
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Clip": each.clamp,
    "Elu": each.elu,
    "HardSigmoid": each.hard_sigmoid,
    "HardSwish": each.hard_swish,
    "LeakyRelu": each.leaky_relu,
    "Relu": each.relu,
    "Selu": each.selu,
    "Sigmoid": lambda x: apply("sigmoid", x),
    "Softplus": each.softplus,
    "Softsign": each.softsign,
    "Tanh": lambda x: apply("tanh", x),
    "ThresholdedRelu": each.thresholded_relu,
}
ACTIVATIONS = f"activation={'|'.join(_ACTIVATIONS)}"


def _activated(node: OnnxNode, x: Tensor, parameters: list[float]) -> Tensor:
    if not (function := _ACTIVATIONS.get(node.get("activation"))):
        return x
    count = function.__code__.co_argcount - 1
    require(len(parameters) >= count, f"its activation needs {count} parameters")
    return function(x, *parameters[:count])


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x + other if other else x


def fused_conv(node: OnnxNode) -> Tensor:
    return _activated(node, _plus(convolution.conv(node), node.optional(3)), node.get("activation_params", []))


def fused_gemm(node: OnnxNode) -> Tensor:
    names = [f"activation_{name}" for name in ("alpha", "beta", "gamma")]
    return _activated(node, linear.gemm(node), [node[name] for name in names if name in node.attributes])


def fused_matmul(node: OnnxNode) -> Tensor:
    def operand(x: Tensor, side: str) -> Tensor:
        x = move_axis(x, 0, x.rank - 2) if node.get(f"transBatch{side}") else x
        return move_axis(x, x.rank - 1, x.rank - 2) if node[f"trans{side}"] and x.rank > 1 else x

    y = linear.matrix_product(*map(operand, node.tensors, "AB"))
    return y if node["alpha"] == 1 else y * node["alpha"]


def gelu(approximate: str) -> Converter:
    return lambda node: each.gelu(_plus(node.input(), node.optional(1)), approximate)


def quick_gelu(node: OnnxNode) -> Tensor:
    return each.swish(node.input(), node.get("alpha", 1.702))


def skip_norm(is_centred: bool) -> Converter:
    """The fourth output is the sum that it normalises."""

    def convert(node: OnnxNode) -> list[Tensor | None]:
        total = _plus(node.input(0), node.optional(3 + is_centred)) + node.input(1)
        inputs, settings = (
            [total, *node.inputs[2 : 3 + is_centred]],
            {"axis": -1, "epsilon": node.get("epsilon", 1e-12)},
        )
        own = replace(node, inputs=inputs, attributes=settings)
        return [normalization.layer_norm(own)[0] if is_centred else normalization.rms_norm(own), None, None, total]

    return convert


def _rescaled(operands: list[Tensor | None], a_scale: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
    return _plus(cast(quantization.integer_product(operands), "float32") * (a_scale * b_scale), bias)


def matmul_integer_to_float(node: OnnxNode) -> Tensor:
    operands = [node.optional(index) for index in (0, 1, 4, 5)]
    return _rescaled(operands, node.input(2), node.input(3), node.optional(6))


def dynamic_quantize_matmul(node: OnnxNode) -> Tensor:
    codes, scale, zero = quantization.dynamic_quantize(node.input())
    return _rescaled([codes, node.input(1), zero, node.optional(3)], scale, node.input(2), node.optional(4))


def matmul_n_bits(node: OnnxNode) -> Tensor:
    """Its weights are dequantised at import. Each byte holds several, from the low bits up."""
    (columns, depth, size, bits), zero = (node[name] for name in ("N", "K", "block_size", "bits")), node.optional(3)
    require(not node.optional(4), "reordered groups are not supported")

    def unpacked(index: int) -> np.ndarray:
        packed = node.constant(index).reshape(columns, -1, 1)
        return (packed >> np.arange(0, 8, bits) & 2**bits - 1).reshape(columns, -1)

    scales = node.constant(2).reshape(columns, -1)
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    if zero:
        zeros = unpacked(3)[:, : scales.shape[1]] if zero.dtype == "uint8" else node.constant(3).reshape(scales.shape)
    weights = (unpacked(1).reshape(columns, -1, size) - zeros[..., None]) * scales[..., None]
    matrix = constant(weights.reshape(columns, -1)[:, :depth].T, node.input().dtype)
    return _plus(matmul(node.input(), matrix), node.optional(5))


def in_channels_last(convert: Converter, always: bool = False) -> Converter:
    """For an operator whose first input and result may have their channels last."""

    def converted(node: OnnxNode) -> Tensor:
        x, is_moved = node.input(), always or node.get("channels_last")
        results = convert(replace(node, inputs=[_moved(x, x.rank - 1, 1), *node.inputs[1:]]) if is_moved else node)
        y = results if isinstance(results, Tensor) else results[0]
        assert y
        return _moved(y, 1, y.rank - 1) if is_moved else y

    return converted


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    """On centred values, so that the layers around it stay in integers."""
    if (zero := quantized.zero_point_of(x)) is None:
        return move_axis(x, source, destination)
    return quantized.uncentred(move_axis(quantized.centred(x, zero), source, destination), zero, x.dtype)


def image_scaler(node: OnnxNode) -> Tensor:
    x = node.input()
    bias = constant(node.get("bias", [0.0]), x.dtype)
    require(x.rank == 4 and bias.size in (1, x.shape[1]), f"{bias.size} biases do not fit {x.shape}")
    return x * node.get("scale", 1.0) + along(bias, 1, 4)
