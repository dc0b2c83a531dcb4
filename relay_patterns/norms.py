"""Recognises layer, RMS, instance and group norms that are spelled out in reductions and arithmetic."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from tvm.relax import op as R

from tvm_acl_fusion.relay_patterns.blocks import (
    Expr,
    Writer,
    constant,
    data_of,
    dtype_of,
    ints,
    is_constant,
    known_shape,
    op_name,
    shape_expr,
    shape_of,
    traced,
)
from tvm_acl_fusion.schedules.ops import is_symbolic


class _Norm(NamedTuple):
    source: Expr
    axes: tuple[int, ...]
    epsilon: float
    is_centred: bool


def _number(expr: Expr) -> float | None:
    return float(data_of(expr).item()) if is_constant(expr) and data_of(expr).size == 1 else None


class _Reader:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.calls: list[Expr] = []  # that it has looked at

    def operands(self, expr: Expr, name: str) -> Iterator[list[Expr]]:
        """In both orders, where the order does not matter."""
        if op_name(call := self._writer.value_of(expr)) == name:
            self.calls.append(call)
            yield from [list(call.args), list(call.args)[::-1]][: 1 + (name in ("add", "multiply"))]

    def mean(self, expr: Expr) -> Iterator[tuple[Expr, tuple[int, ...]]]:
        for (x,) in self.operands(expr, "mean"):
            if (attrs := self._writer.value_of(expr).attrs).keepdims and attrs.axis is not None:
                yield x, tuple(sorted(axis % x.ty.ndim for axis in ints(attrs.axis)))

    def centred(self, expr: Expr, axes: tuple[int, ...]) -> Expr | None:
        """x, if this is x less its mean."""
        pairs = self.operands(expr, "subtract")
        return next((x for x, mean in pairs for y, own in self.mean(mean) if y.same_as(x) and own == axes), None)

    def _quotients(self, call: Expr) -> Iterator[list[Expr]]:
        yield from self.operands(call, "divide")
        for x, inverse in self.operands(call, "multiply"):
            yield from ([x, divisor] for one, divisor in self.operands(inverse, "divide") if _number(one) == 1)

    def _mean_squares(self, deviation: Expr) -> Iterator[tuple[Expr, tuple[int, ...], float]]:
        """(x, axes, ε), if this is sqrt(mean(x²) + ε)."""
        for (padded,) in self.operands(deviation, "sqrt"):
            for variance, epsilon in self.operands(padded, "add"):
                for square, axes in self.mean(variance) if (number := _number(epsilon)) is not None else ():
                    yield from ((x, axes, number or 0.0) for x, y in self.operands(square, "multiply") if x.same_as(y))

    def norm(self, call: Expr) -> _Norm | None:
        for dividend, deviation in self._quotients(call):
            for x, axes, epsilon in self._mean_squares(deviation):
                source, other = self.centred(dividend, axes), self.centred(x, axes)
                if source is not None and other is not None and source.same_as(other):
                    return _Norm(source, axes, epsilon, True)
                if x.same_as(dividend):
                    return _Norm(x, axes, epsilon, False)
        return None


def standardized_groups(x: Expr, groups: int, epsilon: float) -> Expr:
    """For a channels-first image. The scale and the shift are left to an epilogue."""
    ones = np.ones(known_shape(x)[1], "float32")
    return R.nn.group_norm(
        x, constant(ones), constant(0 * ones), groups, 1, [*range(2, x.ty.ndim)], epsilon, False, False
    )


def spelled_out_norm(writer: Writer, call: Expr, emit: Callable[[Expr], Expr]) -> Expr | None:
    """The norm that ends with this product or quotient, if one does."""
    reader = _Reader(writer)
    if dtype_of(call) != "float32" or not (norm := reader.norm(call)) or not (shape := shape_of(norm.source)):
        return None
    x, axes, epsilon, is_centred = norm
    if shape != shape_of(call) or 0 in shape:
        return None
    is_image = is_centred and len(shape) > 2 and not is_symbolic(shape[1]) and axes == tuple(range(axes[0], len(shape)))
    is_row = len(axes) == 1 and not is_symbolic(shape[axes[0]])
    for image, _ in reader.operands(x, "reshape") if is_image and axes[0] == 2 else ():
        own = shape_of(image) or ()
        if len(own) > 3 and own[0] == shape[0] and not is_symbolic(own[1]) and own[1] % shape[1] == 0:
            grouped = emit(traced(standardized_groups(image, shape[1], epsilon), *reader.calls))
            return traced(R.reshape(grouped, shape_expr(shape)), call)
    if is_row:
        ones = np.ones(shape[axes[0]], "float32")
        operator, parameters = (R.nn.layer_norm, [ones, 0 * ones]) if is_centred else (R.nn.rms_norm, [ones])
        return traced(operator(x, *map(constant, parameters), list(axes), epsilon), *reader.calls)
    if is_image and axes[0] in (1, 2):
        return traced(standardized_groups(x, shape[1] if axes[0] == 2 else 1, epsilon), *reader.calls)
    return None
