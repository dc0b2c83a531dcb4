"""The simple operators as TIR expressions, on scalars or vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import vector_type
from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled, lanes_of
from tvm_acl_fusion.schedules.codegen.intrinsics import divide, maximum, minimum, opaque_if_computed
from tvm_acl_fusion.schedules.ops import Literal, Quantization, TensorInfo

Let = Callable[[Expr], Expr]  # names a value, so that it is computed once


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    lanes = lanes_of(condition)
    return tirx.Select(condition, filled(yes, lanes), filled(no, lanes))


def typed_like(value: Expr, dtype: str) -> str:
    return vector_type(lanes_of(value), dtype)


def convert(value: Expr, dtype: str) -> Expr:
    return value.astype(typed_like(value, dtype))


class Math:
    """Uses the device's own exp, erf and tanh. NaN passes through every operator, as it does in NumPy."""

    takes_halves = False  # whether its sums and comparisons work on float16 too

    def __init__(self, let: Let) -> None:
        self._name = let

    def binding_with(self, let: Let) -> Self:
        """The same functions, with another way to name values."""
        return type(self)(let)

    def let(self, value: Expr) -> Expr:
        # TVM's analyser fails on named bools and integers. They never make long chains.
        return self._name(opaque_if_computed(value)) if str(value.ty.dtype).startswith("float") else value

    def literal(self, literal: Literal | Expr) -> Expr:
        if not isinstance(literal, Literal):
            return literal  # a scalar argument
        value = tirx.const(literal.value, "float32")
        # TVM would fold x × 0 to 0 even for NaN, and refuse x / 0.
        return self.let(value) if literal.value == 0 else value

    def coefficient(self, value: float, others: Sequence[float], like: Expr) -> Expr:
        """A constant factor for the vector `like`. It is one of `others`, which the same loop uses."""
        return filled(value, lanes_of(like), str(like.ty.dtype.with_lanes(1)))

    def from_bits(self, bits: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "as_float", bits)

    def round(self, x: Expr) -> Expr:
        """Ties go to the even side."""
        return tirx.call_pure_extern(x.ty, "rint", x)

    def nearest_integer(self, x: Expr, low: Expr, high: Expr) -> Expr:
        """In int32, and saturated to these bounds."""
        low, high = (filled(filled(bound, 1).astype("float32"), lanes_of(x)) for bound in (low, high))
        return convert(self.round(tirx.min(tirx.max(x, low), high)), "int32")

    def quantize(self, x: Expr, zero: Expr, dtype: str) -> Expr:
        """Rounds, adds the zero point, and saturates to an integer type."""
        return convert(self.nearest_integer(x, *Quantization(zero).centred_range(dtype)) + zero, dtype)

    def to_bits(self, x: Expr) -> Expr:
        return tirx.reinterpret(typed_like(x, "int32"), x)

    def exp(self, x: Expr) -> Expr:
        return tirx.exp(x)

    def exp_of_negative(self, x: Expr) -> Expr:
        """For x up to 0. It may flush a subnormal result to 0."""
        return self.exp(x)

    def erf(self, x: Expr) -> Expr:
        return tirx.erf(x)

    def tanh(self, x: Expr) -> Expr:
        return tirx.tanh(x)

    def log1p(self, x: Expr) -> Expr:
        """For x from 0 to 1."""
        return tirx.call_pure_extern("float32", "log1p", x)

    def sigmoid(self, x: Expr) -> Expr:
        return 1.0 / (1.0 + self.exp(self.let(x * -1.0)))

    def softplus(self, x: Expr) -> Expr:
        return self.relu(x) + self.log1p(self.let(self.exp(self.let(tirx.abs(x) * -1.0))))

    def gelu(self, x: Expr) -> Expr:
        return x * 0.5 * (1.0 + self.erf(self.let(x * math.sqrt(0.5))))

    def gelu_tanh(self, x: Expr) -> Expr:
        return x * self.sigmoid(self.let(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi)))

    def compares(self, info: TensorInfo) -> bool:
        """Whether a tensor's values are best compared as they are stored."""
        return False

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return maximum(a, b)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return minimum(a, b)

    def relu(self, x: Expr) -> Expr:
        return select(x < 0.0, 0.0, x)

    def clamp(self, x: Expr, low: Expr, high: Expr) -> Expr:
        raised = self.let(select(x < low, low, x))
        return select(raised > high, high, raised)

    def apply(self, name: str, operands: Sequence[Expr]) -> Expr:
        operators: dict[str, Callable[..., Expr]] = {
            "add": lambda a, b: a + b,
            "sub": lambda a, b: a - b,
            "mul": lambda a, b: a * b,
            "div": divide,
            "min": self.minimum,
            "max": self.maximum,
            "prelu": lambda x, slope: select(x < 0.0, x * slope, x),
            "equal": tirx.EQ,
            "not_equal": lambda a, b: tirx.Or(tirx.Or(a < b, a > b), tirx.Or(tirx.isnan(a), tirx.isnan(b))),
            "less": tirx.LT,
            "less_equal": tirx.LE,
            "greater": tirx.GT,
            "greater_equal": tirx.GE,
            "where": select,
            "neg": lambda x: x * -1.0,
            "abs": tirx.abs,
            "sqrt": tirx.sqrt,
            "log": tirx.log,
            "silu": lambda x: x * self.sigmoid(x),
        }
        return (operators.get(name) or getattr(self, name))(*operands)

    def cast(self, x: Expr, source: str, target: str) -> Expr:
        """Values of float16 are held in float32."""
        if target == "float16":
            return convert(convert(self.cast(x, source, "float32"), target), "float32")
        if source == "float32" and target == "bool":
            return self.apply("not_equal", [x, filled(0.0, lanes_of(x))])
        if source == "bool":
            return select(x, tirx.const(1, target), tirx.const(0, target))
        return convert(x, target)


ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
_LOG2_E = 1 / math.log(2)
_EXP2 = [float(c) for c in Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=Polynomial).coef.real]
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH

# erf(x) = x P(x²) / Q(x²) on [0, 3.92], a minimax fit with a relative error of 2e-8. Beyond, float32 holds 1.
_ERF_LIMIT = 3.92
_ERF_P = (1.12837915, 0.190406092, 0.0527486676, 0.00376560155, 0.000284882454, 2.05008948e-06)
_ERF_Q = (1.0, 0.502075746, 0.114108952, 0.0149691827, 0.00116253211, 3.80917273e-05)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x * result + coefficient
    return result


class PolynomialMath(Math):
    """For the CPU, where LLVM would call the C library once for each lane."""

    def compares(self, info: TensorInfo) -> bool:
        return bool(info.quantization) or (self.takes_halves and info.dtype == "float16")

    def from_bits(self, bits: Expr) -> Expr:
        return tirx.reinterpret(typed_like(bits, "float32"), bits)

    def round(self, x: Expr) -> Expr:
        return tirx.round(x)

    def nearest_integer(self, x: Expr, low: Expr, high: Expr) -> Expr:
        """The sum's bits are in order even far from the bounds, and integers can be compared on more ports."""
        origin, bits = Literal.of(ROUNDER).bits, self.to_bits(x + ROUNDER)
        return tirx.min(tirx.max(bits, origin + low), origin + high) - origin

    def _split_exp(self, x: Expr, low: float, high: float) -> tuple[Expr, Expr]:
        """n and q such that exp(x) = 2ⁿ (1 + q), for x clamped to the bounds."""
        x = self.let(self.clamp(x, low, high))
        shifted = self.let(x * _LOG2_E + ROUNDER)
        whole = self.let(shifted - ROUNDER)
        rest = self.let(whole * -_LN2_LOW + (whole * -_LN2_HIGH + x))
        n = self.let(self.to_bits(shifted) - Literal.of(ROUNDER).bits)
        return n, self.let(rest * _polynomial(rest, [1 / math.factorial(k) for k in range(1, 7)]))

    def _power_of_two(self, n: Expr) -> Expr:
        return self.let(self.from_bits((n + 127) << 23))

    def exp(self, x: Expr) -> Expr:
        n, q = self._split_exp(x, -104.0, 89.0)
        half = self.let(n >> 1)  # two factors reach the subnormals and infinity
        return (q + 1.0) * self._power_of_two(half) * self._power_of_two(n - half)

    def sigmoid(self, x: Expr) -> Expr:
        """By far the most common, so it takes a shorter way: 1 / (1 + 2ⁿ 2ʳ), in 13 operations."""
        return 1.0 / (self._exp2(self.let(self.clamp(x, -89.0, 20.0)), -_LOG2_E) + 1.0)

    def exp_of_negative(self, x: Expr) -> Expr:
        return self._exp2(self.let(select(x < -88.0, -88.0, x)), _LOG2_E)

    def _exp2(self, x: Expr, factor: float) -> Expr:
        """2 to the power of x × factor, which must round to between −127, which gives 0, and 128."""
        shifted = self.let(x * factor + (ROUNDER + 127))  # its low bits are the exponent field of 2ⁿ
        rest = self.let(x * factor + self.let((ROUNDER + 127) - shifted))
        return _polynomial(rest, _EXP2) * self.from_bits(self.to_bits(shifted) << 23)

    def tanh(self, x: Expr) -> Expr:
        n, q = self._split_exp(self.let(x * 2.0), -20.0, 20.0)
        scale = self._power_of_two(n)
        expm1 = self.let(scale * q + (scale - 1.0))  # exact near 0, where exp(2x) − 1 would cancel
        return expm1 / (expm1 + 2.0)

    def erf(self, x: Expr) -> Expr:
        square = self.let(x * x)
        ratio = x * _polynomial(square, _ERF_P) / _polynomial(square, _ERF_Q)
        return select(x < -_ERF_LIMIT, -1.0, select(x > _ERF_LIMIT, 1.0, ratio))

    def log1p(self, x: Expr) -> Expr:
        s = self.let(x / (x + 2.0))  # log(1 + x) = 2 atanh(s), and s is at most 1/3
        return s * _polynomial(self.let(s * s), [2 / k for k in range(1, 15, 2)])
