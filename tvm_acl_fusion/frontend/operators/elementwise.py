"""Arithmetic, comparisons, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx

from tvm_acl_fusion.frontend import dtypes
from tvm_acl_fusion.frontend.node import Converter, OnnxNode
from tvm_acl_fusion.frontend.primitives import reshape, stretched_to
from tvm_acl_fusion.frontend.tensor import (
    Operand,
    Tensor,
    apply,
    cast,
    compute,
    constant,
    derive,
    full,
    guard,
    where,
)
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic


def plain(name: str) -> Converter:
    """An operator that Relax has under `name`."""
    return lambda node: apply(name, *node.tensors)


def formula(function: Callable[..., Tensor | list[Tensor]]) -> Converter:
    """An operator that is `function` of its inputs, with its attributes as keywords."""
    return lambda node: function(*node.tensors, **node.attributes)


def chain(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    """An operator that combines any number of inputs in pairs."""
    return lambda node: functools.reduce(function, node.tensors)


def mean(node: OnnxNode) -> Tensor:
    return functools.reduce(Tensor.__add__, node.tensors) / len(node.inputs)


def maximum(a: Tensor, b: Operand) -> Tensor:
    return apply("maximum", a, b)


def minimum(a: Tensor, b: Operand) -> Tensor:
    return apply("minimum", a, b)


def reciprocal(x: Tensor) -> Tensor:
    return apply("divide", 1, x)


def absolute(x: Tensor) -> Tensor:
    if x.dtype in dtypes.FLOATS:
        return apply("abs", x)
    return x if x.dtype.startswith("u") else where(x < 0, -x, x)


def sign(x: Tensor) -> Tensor:
    positive = where(x > 0, 1, x)
    return positive if x.dtype.startswith("u") else where(x < 0, -1, positive)


def _safe_divisor(b: Tensor) -> tuple[Tensor, Tensor | None]:
    """An integer divisor with 1 for the values that can trap on a CPU, and where it was -1."""
    if b.array is not None and not np.isin(b.array, (0, -1)).any():
        return b, None
    is_zero = apply("equal", b, 0)
    nonzero = guard(where(is_zero, 1, b), is_zero, "it divides an integer by zero")
    if b.dtype.startswith("u"):
        return nonzero, None
    is_minus_one = apply("equal", b, -1)
    return where(is_minus_one, 1, nonzero), is_minus_one


def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in dtypes.FLOATS:
        return a / b
    divisor, negated = _safe_divisor(b)
    return where(negated, -a, a / divisor) if negated else a / divisor


def modulo(a: Tensor, b: Tensor, fmod: int) -> Tensor:
    is_float = a.dtype in dtypes.FLOATS
    rest = apply("mod", a, b if is_float else _safe_divisor(b)[0])
    if fmod or a.dtype.startswith("u"):
        return rest
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


def power(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.array is not None and exponent.size == 1 and exponent.rank <= x.rank:
        value = exponent.array.item()
        if value in (1, 2, 3, 4):
            return functools.reduce(Tensor.__mul__, [x] * int(value))
        if value == 0.5 and x.dtype in dtypes.FLOATS:
            return apply("sqrt", x)
    if x.dtype in dtypes.FLOATS:
        return apply("power", x, cast(exponent, x.dtype))
    if exponent.dtype in dtypes.FLOATS:
        return cast(apply("power", cast(x, "float64"), cast(exponent, "float64")), x.dtype)
    return _integer_power(x, cast(exponent, "int64"))


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, because a double is not exact past 2**53. Six bits cover every power that fits its type."""
    count = absolute(exponent)
    result, square = constant(1, x.dtype), x
    for bit in range(6):
        result = where(cast(apply("bitwise_and", count, 1 << bit), "bool"), result * square, result)
        square = square * square
    vanishes = ((exponent < 0) & (absolute(x) > 1)) | ((exponent > 0) & apply("equal", x, 0))
    return where(vanishes, 0, result)


def bit_shift(x: Tensor, count: Tensor, direction: str) -> Tensor:
    # Hardware takes the count modulo the width, where ONNX shifts everything out.
    last = np.iinfo(x.dtype).bits - 1
    too_far = (count < 0) | (count > last)
    shifted = apply(f"{direction.lower()}_shift", x, where(too_far, last, count))
    return shifted if direction == "RIGHT" and not x.dtype.startswith("u") else where(too_far, 0, shifted)


def is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    tests = [apply("equal", x, end) for end, on in ((-math.inf, detect_negative), (math.inf, detect_positive)) if on]
    return functools.reduce(Tensor.__or__, tests) if tests else full(x.shape, False, "bool")


def log1p(x: Tensor) -> Tensor:
    return compute("log1p", lambda index, data: tirx.log1p(data[index]), [x], x.shape, fold=np.log1p)


def expm1(x: Tensor) -> Tensor:
    # Near zero, dividing by the logarithm cancels the rounding error of the exponential.
    grown = apply("exp", x)
    near_zero = where(apply("equal", grown, 1), x, (grown - 1) * (x / apply("log", grown)))
    return where(absolute(x) < 1, near_zero, grown - 1)


# On LLVM, TVM's asin and acos are short series, and its hyperbolic functions cancel or overflow.
def asin(x: Tensor) -> Tensor:
    return apply("atan", x / apply("sqrt", (-x + 1) * (x + 1)))


def acos(x: Tensor) -> Tensor:
    return apply("atan", apply("sqrt", (-x + 1) / (x + 1))) * 2


def cosh(x: Tensor) -> Tensor:
    root = apply("exp", absolute(x) * 0.5)
    return root * 0.5 * root + reciprocal(root * root) * 0.5


def sinh(x: Tensor) -> Tensor:
    return where(absolute(x) < 1, (expm1(x) - expm1(-x)) * 0.5, cosh(x) * apply("tanh", x))


def _signed_like(x: Tensor, magnitude: Tensor) -> Tensor:
    return where(x < 0, -magnitude, magnitude)


def _or_log_of_twice(x: Tensor, moderate: Tensor) -> Tensor:
    """asinh and acosh both become log(2x), long before the square of x overflows."""
    return where(x > 2.0**28, apply("log", x) + math.log(2), moderate)


def asinh(x: Tensor) -> Tensor:
    size, square = absolute(x), x * x
    return _signed_like(x, _or_log_of_twice(size, log1p(size + square / (apply("sqrt", square + 1) + 1))))


def acosh(x: Tensor) -> Tensor:
    return _or_log_of_twice(x, log1p(x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1)))


def atanh(x: Tensor) -> Tensor:
    size = absolute(x)
    return _signed_like(x, log1p(size * 2 / (-size + 1)) * 0.5)


def _round_to_half(x: Tensor, dtype: str) -> Tensor:
    """Rounds float32 to the nearest 16-bit float, and holds that in float32."""

    def fold(array: np.ndarray) -> np.ndarray:
        return array.astype(dtype)

    def to_bfloat16(index: Any, data: Any) -> Any:
        bits, dropped = tirx.reinterpret("uint32", data[index]), tirx.const(16, "uint32")
        odd = (bits >> dropped) & tirx.const(1, "uint32")
        bits = (bits + tirx.const(2**15 - 1, "uint32") + odd) >> dropped << dropped
        return tirx.Select(tirx.isnan(data[index]), data[index], tirx.reinterpret("float32", bits))

    if dtype == "bfloat16":  # Fused kernels have no cast to it.
        return compute("round_bfloat16", to_bfloat16, [x], x.shape, dtype, fold)
    narrow = derive(lambda value: relax.op.astype(value, dtype), [x], x.shape, dtype, fold=fold)
    return derive(lambda value: relax.op.astype(value, "float32"), [narrow], x.shape, fold=lambda array: array)


def convert_type(x: Tensor, dtype: str) -> Tensor:
    if x.dtype in dtypes.STORED:
        x = cast(x, "float32")
    if dtype in dtypes.HALVES and dtype != x.dtype:
        return _round_to_half(cast(x, "float32"), dtype)
    return cast(x, dtype)


def cast_to(node: OnnxNode) -> Tensor:
    return convert_type(node.input(), dtypes.from_code(node["to"]))


def cast_like(node: OnnxNode) -> Tensor:
    return convert_type(node.input(), dtypes.from_code(dtypes.CODES[node.input(1).dtype]))


def relu(x: Tensor) -> Tensor:
    return derive(relax.op.nn.relu, [x], x.shape) if x.is_fusable and x.array is None else maximum(x, 0)


def clamp(x: Tensor, low: float, high: Size) -> Tensor:
    if x.is_fusable and x.array is None and not is_symbolic(high) and low <= high:
        return derive(lambda value: relax.op.clip(value, float(low), float(high)), [x], x.shape)
    return minimum(maximum(x, low), high)


def clip(node: OnnxNode) -> Tensor:
    x = node.input()
    if node.version < 11:
        return clamp(x, node["min"], node["max"])
    low, high = (bound and reshape(bound, ()) for bound in (node.optional(1), node.optional(2)))
    if low and high and low.array is not None and high.array is not None:
        return clamp(x, low.array.item(), high.array.item())
    x = maximum(x, low) if low else x
    return minimum(x, high) if high else x


def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    if x.is_fusable and x.array is None:
        return derive(lambda value: relax.op.nn.leakyrelu(value, alpha), [x], x.shape)
    return where(x < 0, x * alpha, x)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    x, slope = stretched_to(x, slope, f"a slope of shape {slope.shape} does not broadcast to {x.shape}")
    return where(x < 0, x * slope, x)


def elu(x: Tensor, alpha: float) -> Tensor:
    # exp(x) - 1 fuses, and its error is absolute, which is what a network feels.
    return where(x < 0, (apply("exp", x) - 1) * alpha, x)


def selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return elu(x, alpha) * gamma


def celu(x: Tensor, alpha: float) -> Tensor:
    return where(x < 0, (apply("exp", x / alpha) - 1) * alpha, x)


def thresholded_relu(x: Tensor, alpha: float) -> Tensor:
    return where(x > alpha, x, 0)


def shrink(x: Tensor, bias: float, lambd: float) -> Tensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return clamp(x * alpha + beta, 0, 1)


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def softplus(x: Tensor) -> Tensor:
    if x.is_fusable and x.array is None:
        return derive(relax.op.nn.softplus, [x], x.shape)
    return maximum(x, 0) + log1p(apply("exp", -absolute(x)))


def softsign(x: Tensor) -> Tensor:
    return x / (absolute(x) + 1)


def mish(x: Tensor) -> Tensor:
    return x * apply("tanh", softplus(x))


def swish(x: Tensor, alpha: float) -> Tensor:
    return x * apply("sigmoid", x if alpha == 1 else x * alpha)


def gelu(x: Tensor, approximate: str) -> Tensor:
    return derive(relax.op.nn.gelu_tanh if approximate == "tanh" else relax.op.nn.gelu, [x], x.shape)


def dropout(node: OnnxNode) -> list[Tensor]:
    x = node.input()
    if (training := node.optional(2)) and (training.array is None or training.array.any()):
        drops = cast(node.optional(1) or constant(0.5), "bool")
        x = guard(x, training & drops, "training mode is not supported; export the model for inference")
    return [x, full(x.shape, 1, "bool" if node.version >= 10 else x.dtype)]
