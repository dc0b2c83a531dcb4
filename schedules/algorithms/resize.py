"""Nearest-neighbour and bilinear resizing, with coordinates in exact integer arithmetic, and sampling."""

import functools
import itertools
import operator

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, te_kernel
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder
from tvm_acl_fusion.schedules.codegen.indexing import Expr, as_float
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.codegen.math import select
from tvm_acl_fusion.schedules.ops import MAX_ELEMENTS, Resize, Sample
from tvm_acl_fusion.schedules.ops.dims import Size, exact_quotient, is_symbolic, to_tir
from tvm_acl_fusion.schedules.ops.kernel import Kernel


def _source_coordinate(op: Resize, output: Expr, before: Size, after: Size) -> tuple[Expr, Expr]:
    """The input coordinate of an output pixel, as a numerator and a denominator."""

    def index(size: Size) -> Expr:
        return tirx.convert(size).astype(output.ty)

    if op.coordinates == "align_corners":
        return output * (index(before) - 1), tirx.max(index(after) - 1, 1)
    if isinstance(factor := exact_quotient(after, before), int) and factor > 1:  # which makes the divisor a constant
        before, after = 1, factor
    before, after = index(before), index(after)
    if op.coordinates == "asymmetric":
        return output * before, after
    numerator = (2 * output + 1) * before - after
    return numerator * tirx.min(after - 1, 1) if op.coordinates == "pytorch_half_pixel" else numerator, 2 * after


@te_kernel
def resize(kernel: Kernel, source: Placeholder) -> Element:
    op = kernel.problem.op
    assert isinstance(op, Resize)

    def taps(axis: int, output: Expr) -> tuple[Expr, Expr, Expr]:
        """The two neighbours, and the weight of the second. The mode nearest has only the first."""
        before, after = source.info.shape[axis], kernel.problem.output.shape[axis]
        index_type = "int64" if is_symbolic(before, after) or 8 * before * after > MAX_ELEMENTS else "int32"
        numerator, denominator = _source_coordinate(op, output.astype(index_type), before, after)
        numerator = tirx.min(tirx.max(numerator, 0), denominator * (before - 1))
        if op.mode == "nearest":
            bias = {"floor": 0, "ceil": 2 * denominator - 1, "round_prefer_floor": denominator - 1}
            return tirx.truncdiv(2 * numerator + bias.get(op.rounding, denominator), 2 * denominator), None, None
        first, rest = tirx.truncdiv(numerator, denominator), tirx.truncmod(numerator, denominator)
        return first, first + tirx.min(rest, 1), rest.astype("float32") / denominator.astype("float32")

    def element(n: Expr, output_y: Expr, output_x: Expr, c: Expr) -> Expr:
        (top, bottom, down), (left, right, across) = taps(1, output_y), taps(2, output_x)
        if op.mode == "nearest":
            return source(n, top, left, c)
        upper, lower = (source(n, y, left, c) * (1.0 - across) + source(n, y, right, c) * across for y in (top, bottom))
        return upper * (1.0 - down) + lower * down

    return element


@te_kernel
def sample(kernel: Kernel, source: Placeholder, rows: Placeholder, columns: Placeholder) -> Element:
    """It selects and never branches, so that it vectorises along the samples too."""

    def taps(position: Expr, size: Size) -> list[tuple[Expr, Expr, Expr]]:
        """Each neighbour's index, its weight and whether it is in the image. NaN is far outside."""
        end, last = as_float(size), to_tir(size - 1)
        position = opaque(select(position > -2.0, select(position < end + 1.0, position, -2.0), -2.0))
        below = opaque(tirx.floor(position))
        share = opaque(position - below)
        return [
            (tirx.max(tirx.min(at.astype("int32"), last), 0), weight, tirx.And(at > -1.0, at < end))
            for at, weight in [(below, 1.0 - share), (below + 1.0, share)]
        ]

    def element(n: Expr, nth: Expr, c: Expr) -> Expr:
        down, across = map(taps, (rows(n, nth, 0), columns(n, nth, 0)), source.info.shape[1:])
        terms = [
            select(tirx.And(has_row, has_column), source(n, y, x, c) * (upper * left), 0.0)
            for (y, upper, has_row), (x, left, has_column) in itertools.product(down, across)
        ]
        return functools.reduce(operator.add, terms)

    return element


class BilinearSampling(Algorithm):
    operators = (Sample,)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(sample, dict(zip(("source", "rows", "columns"), plan.inputs, strict=True)))


class Interpolation(Algorithm):
    operators = (Resize,)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(resize, {"source": plan.inputs[0]})
