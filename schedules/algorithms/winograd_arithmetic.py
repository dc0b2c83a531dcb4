"""The matrices of Winograd's method, and the arithmetic that applies them: in floats, or exactly in integers."""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce

from numpy.polynomial.polynomial import polyfromroots
from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import let, vector_type
from tvm_acl_fusion.schedules.codegen.conversion import centred, scaled, widen
from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled, lanes_of
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque_if_computed
from tvm_acl_fusion.schedules.codegen.k_packing import accumulator_scale, is_integer
from tvm_acl_fusion.schedules.codegen.math import Math
from tvm_acl_fusion.schedules.cpu.dot_intrinsics import wrapping_sum
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, FLOAT32, S16, Dot
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

Matrix = Sequence[Sequence[float]]
Combine = Callable[[Sequence[float], Sequence[Expr]], Expr]  # a linear combination of values

TILE_SIZES = (4, 3, 2)

# By tile size, the interpolation points other than ∞.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2)}
_FLOAT_POINTS = _POINTS | {
    4: (0, 0.75, -0.75, 1.5, -1.5),  # a third of the error of the usual ±1 and ±2
    5: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75),  # twice the error of those
}
_HALF_POINTS = _FLOAT_POINTS | {3: (0.5, -0.5, 1.25, -1.25)}  # a third of the error, and coefficients that halves hold
_INTEGER_POINTS = _POINTS | {4: (0, 1, -1, 2, -0.5)}  # the usual ones would cost six bits of each sum, and not two

LONGEST_INTEGER_K = 2**31 // (4 * 9 * 255**2)  # input channels, so that four times any sum fits int32


@cache
def _matrices(points: Sequence[float]) -> tuple[Matrix, Matrix, Matrix]:
    """Bᵀ, G and Aᵀ.

    For each point, Bᵀ has the polynomial that vanishes at all the others, G the filter's value over that
    polynomial's, and Aᵀ its powers.
    """
    size, others = len(points) - 1, {p: [q for q in points if q != p] for p in points}
    # So that the rows of p and −p differ only in the signs of their odd terms.
    sign = {p: -1 if p < 0 and 0 not in points else 1 for p in points}
    return (
        [*([*(sign[p] * polyfromroots(others[p])), 0] for p in points), list(polyfromroots(points))],
        [*([sign[p] * p**i / math.prod(p - q for q in others[p]) for i in range(3)] for p in points), [0, 0, 1]],
        [[*(p**power for p in points), power == size - 1] for power in range(size)],
    )


def _terms(coefficients: Sequence[float], values: Sequence[Expr]) -> list[tuple[float, Expr]]:
    """The nonzero terms. One with the coefficient 1 goes first, so that each other is one add or one FMA."""
    return sorted(((c, value) for c, value in zip(coefficients, values, strict=True) if c), key=lambda t: t[0] != 1)


def _mirrored(row: Sequence[float]) -> list[float]:
    return [-c if i % 2 else c for i, c in enumerate(row)]


def multiply(matrix: Matrix, values: Sequence[Expr], combine: Combine, shares_terms: bool = True) -> list[Expr]:
    """matrix × values. The points p and −p may share their even and odd terms, which saves a third of the work."""
    if not shares_terms:
        return [combine(row, values) for row in matrix]
    rows, values = [list(row) for row in matrix], list(values)
    for j, k in itertools.combinations(range(len(values)), 2):
        if (column := [row[j] for row in rows]) != (other := [row[k] for row in rows]) == _mirrored(column):
            values[j], values[k] = (combine([1, sign], [values[j], values[k]]) for sign in (1, -1))
            for i, row in enumerate(rows):
                row[j], row[k] = (0, column[i]) if i % 2 else (other[i], 0)
    results: dict[int, Expr] = {}
    for i, row in enumerate(rows):
        twin = rows.index(_mirrored(row)) if _mirrored(row) in rows else i
        if twin == i:
            results[i] = combine(row, values)
        elif twin < i:
            odd = rows[twin][1::2]
            factor = next(c for c in reversed(odd) if c) if all(isinstance(c, float) for c in odd if c) else 1
            parts = (
                combine(row[::2], values[::2]),
                combine(odd if factor == 1 else [c / factor for c in odd], values[1::2]),
            )
            results[twin], results[i] = (combine([1, sign * factor], parts) for sign in (1, -1))
    return [results[i] for i in range(len(rows))]


def _factors(matrix: Matrix) -> list[float]:
    """The constants that `multiply` multiplies by, and then the matrix's others."""
    used: list[float] = []
    multiply(matrix, [None] * len(matrix[0]), lambda coefficients, _: used.extend(coefficients))
    return [*(c for c in dict.fromkeys([*used, *itertools.chain(*matrix)]) if abs(c) not in (0, 1)), -1]


class Floats:
    """Computes in float32 for any input type, because the transforms magnify rounding errors."""

    dtype = "float32"  # of the batched GEMM's operands
    pack = 1  # input channels in a word
    is_exact = False

    def __init__(self, size: int) -> None:
        self.inputs, self.weights, self.outputs = _matrices(_FLOAT_POINTS[size])

    def read(self, stored: Expr, info: TensorInfo, math: Math) -> Expr:
        return widen(stored, info, math)

    def read_weights(self, stored: Expr, info: TensorInfo, math: Math) -> Expr:
        return self.read(stored, info, math)

    def combiner(self, matrix: Matrix, math: Math) -> Combine:
        """The linear combination for multiplying by this matrix."""
        factors = _factors(matrix)

        def combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
            (c, first), *others = _terms(coefficients, values)
            total = first if c == 1 else first * math.coefficient(c, factors, first)
            for c, value in others:
                if abs(c) == 1:
                    total = total + value if c == 1 else total - value
                else:
                    total = value * math.coefficient(c, factors, value) + total
            return let(opaque_if_computed(total))

        return combine

    def k_packed(self, values: Expr) -> Expr:
        return values

    def rescaled(self, i: int, j: int, sums: Expr) -> Expr:
        """Scales the GEMM's result at one point for the output transform."""
        return sums

    def product_combiner(self, math: Math) -> Combine:
        """For the output transform."""
        return self.combiner(self.outputs, math)

    def result(self, value: Expr, problem: Problem, math: Math) -> Expr:
        return value


class Halves(Floats):
    """Computes in float16, but for the weights' transform. A tile that overflows is computed directly."""

    dtype = "float16"

    def __init__(self, size: int) -> None:
        self.inputs, self.weights, self.outputs = _matrices(_HALF_POINTS[size])
        # Small transformed weights would be subnormal. Powers of two keep the coefficients exact.
        scales = [2.0 ** -math.ceil(math.log2(max(map(abs, row)))) for row in self.weights]
        self.weights = [[x * scale for x in row] for row, scale in zip(self.weights, scales, strict=True)]
        self.outputs = [[x / scale for x, scale in zip(row, scales, strict=True)] for row in self.outputs]

    def read(self, stored: Expr, info: TensorInfo, math: Math) -> Expr:
        return stored

    def read_weights(self, stored: Expr, info: TensorInfo, math: Math) -> Expr:
        return widen(stored, info, math)


def _integer_rows(rows: Matrix) -> tuple[list[list[int]], list[Fraction]]:
    """Each row as the smallest integers in the same proportion, and the factors that give the rows back."""
    exact = [[Fraction(float(x)).limit_denominator(1000) for x in row] for row in rows]
    factors = [Fraction(math.gcd(*(x.numerator for x in r)), math.lcm(*(x.denominator for x in r))) for r in exact]
    return [[int(x / factor) for x in row] for row, factor in zip(exact, factors, strict=True)], factors


def _wrapping_combination(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    zero, terms = filled(0, lanes_of(values[0]), "int32"), _terms(coefficients, values)
    return let(reduce(lambda total, term: wrapping_sum(total, term[1], int(term[0])), terms, zero))


class Integers(Floats):
    """Integer arithmetic, whose results equal the direct method's to the last bit.

    The transform matrices are integers, so transformed 8-bit values fit int16. The rest is computed modulo 2³², where
    dividing by an odd number is multiplying by its inverse. The even part of the denominators is 4, so the result is
    four times the sum, and that fits int32.
    """

    dtype = "int32"
    pack = 2
    is_exact = True

    def __init__(self, size: int) -> None:
        inputs, weights, outputs = _matrices(_INTEGER_POINTS[size])
        rows, factors = zip(*map(_integer_rows, (inputs, weights, list(zip(*outputs, strict=True)))), strict=True)
        self.inputs, self.weights, self.outputs = rows[0], rows[1], list(zip(*rows[2], strict=True))
        self._factors = [2 * math.prod(of_a_point) for of_a_point in zip(*factors, strict=True)]

    def read(self, stored: Expr, info: TensorInfo, math: Math) -> Expr:
        return centred(stored, info, "int16")

    def k_packed(self, values: Expr) -> Expr:
        return tirx.reinterpret(vector_type(lanes_of(values) // self.pack, self.dtype), values)

    def rescaled(self, i: int, j: int, sums: Expr) -> Expr:
        ratio = self._factors[i] * self._factors[j]
        factor = ratio.numerator * pow(ratio.denominator, -1, 2**32)
        return _wrapping_combination([(factor + 2**31) % 2**32 - 2**31], [sums])

    def product_combiner(self, math: Math) -> Combine:
        return _wrapping_combination

    def result(self, value: Expr, problem: Problem, math: Math) -> Expr:
        return scaled(value >> 2, accumulator_scale(problem))


@cache
def arithmetic(dtype: str, size: int) -> Floats:
    """For a batched GEMM whose operands have this type."""
    return next(kind for kind in (Floats, Halves, Integers) if kind.dtype == dtype)(size)


def dot_for(problem: Problem) -> Dot:
    if is_integer(problem):
        return S16
    in_halves = problem.half_arithmetic and all(tensor.dtype == "float16" for tensor in problem.inputs)
    return FLOAT16 if in_halves else FLOAT32


def tile_sizes(problem: Problem, target: Target) -> tuple[int, ...]:
    """Only Neon's multiplications are slow enough to repay the larger transforms of F(5×5, 3×3)."""
    has_five = isinstance(target, CpuTarget) and target.is_neon and dot_for(problem) == FLOAT32
    return (*TILE_SIZES, 5) if has_five else TILE_SIZES


def arithmetic_for(problem: Problem, size: int) -> Floats:
    return arithmetic(dot_for(problem).accumulator, size)
