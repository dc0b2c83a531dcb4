"""Element-wise operators on scalars that are computed from shapes, so that such arithmetic needs no kernel.

An integer or a boolean is a size. A float is a number or a `Real`.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import tirx

from tvm_acl_fusion.frontend import sizes
from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS
from tvm_acl_fusion.schedules.codegen.intrinsics import divide, opaque
from tvm_acl_fusion.schedules.ops.dims import Dim, Size

Scalar = Any
TYPES = frozenset({"bool", "int32", "int64", "float32", "float64"})
_DEEPEST = 8  # operators in a `Real`; its expression is a tree, which may double with each


class NoScalarForm(Exception):
    """The operator must run on the device."""


@dataclass(frozen=True)
class Real:
    key: tuple[Any, ...]  # how it is computed
    value: Any = field(compare=False)  # in TIR
    typical: Any = field(compare=False)
    operands: tuple[Size, ...] = field(compare=False)  # the sizes that it is computed from
    depth: int = field(compare=False, default=0)


def is_number(x: Scalar) -> bool:
    return not isinstance(x, Dim | Real)


def in_tir(x: Scalar, dtype: str) -> Any:
    if is_number(x):
        return tirx.const(np.array(x).astype(dtype).item(), dtype)
    return x.value > 0 if dtype == "bool" else x.value.astype(dtype)


def _real(x: Scalar, dtype: str) -> Real:
    if isinstance(x, Real):
        return x
    typical = np.dtype(dtype).type(x.typical if isinstance(x, Dim) else x)
    return Real((dtype, x if isinstance(x, Dim) else repr(x)), opaque(in_tir(x, dtype)), typical, (x,))


def _derived(name: str, in_tvm: Callable[..., Any], in_numpy: Callable[..., Any], *reals: Real) -> Real:
    if (depth := 1 + max(x.depth for x in reals)) > _DEEPEST:
        raise NoScalarForm
    value = opaque(in_tvm(*(opaque(x.value, tag) for tag, x in enumerate(reals))))
    operands = tuple(size for x in reals for size in x.operands)
    return Real((name, *reals), value, in_numpy(*(x.typical for x in reals)), operands, depth)


def _truncated_quotient(a: Size, b: Size) -> Size:
    if not sizes.at_least(b, 1):
        raise NoScalarForm
    return sizes.quotient(a, b) if sizes.at_least(a, 0) else sizes.quotient(a + sizes.is_less(a, 0) * (b - 1), b)


_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "divide": _truncated_quotient,
    "mod": lambda a, b: a - _truncated_quotient(a, b) * b,
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
    "less": sizes.is_less,
    "greater": lambda a, b: sizes.is_less(b, a),
    "less_equal": lambda a, b: sizes.is_less(a, b + 1),
    "greater_equal": lambda a, b: sizes.is_less(b, a + 1),
    "equal": sizes.is_equal,
    "not_equal": lambda a, b: sizes.choose(sizes.is_equal(a, b), 0, 1),
    "logical_and": lambda a, b: sizes.choose(a, b, 0) if is_number(a) else sizes.choose(b, a, 0),
    "logical_or": lambda a, b: sizes.choose(a, 1, b) if is_number(a) else sizes.choose(b, 1, a),
    "logical_not": lambda a: sizes.choose(a, 0, 1),
    "where": sizes.choose,
}
_ON_REALS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda a, b: divide(a, b) if str(a.ty.dtype) == "float32" else a / b,
    "minimum": lambda a, b: tirx.Select(a < b, a, b),
    "maximum": lambda a, b: tirx.Select(a > b, a, b),
    **{name: getattr(tirx, name) for name in ("floor", "ceil", "sqrt")},
}


def apply(name: str, dtype: str, *operands: Scalar) -> Scalar:
    """`dtype` is that of the operands."""
    is_float = dtype.startswith("float")
    if name not in (_ON_REALS if is_float else _ON_SIZES):
        raise NoScalarForm
    if not is_float:
        return _ON_SIZES[name](*(int(x) if is_number(x) else x for x in operands))
    if all(map(is_number, operands)):
        return getattr(np, name)(*map(np.dtype(dtype).type, operands))
    return _derived(name, _ON_REALS[name], getattr(np, name), *(_real(x, dtype) for x in operands))


def cast(x: Scalar, source: str, target: str) -> Scalar:
    """Not to bool, which is a comparison."""
    if is_number(x):
        return np.array(x, source).astype(target).item()
    if not isinstance(x, Real):
        return _real(x, target) if target.startswith("float") else x
    if target.startswith("float"):
        return _derived(target, lambda value: value.astype(target), np.dtype(target).type, x)
    if isinstance(x.key[1], Dim):  # a size that went through a float unchanged
        sizes.require_at_least(2**24, x.key[1], "a size is too large to be exact as a float", is_assumption=True)
        return x.key[1]
    # The cast of NaN, or of a float out of range, would be undefined.
    value = functools.reduce(
        lambda y, pair: _ON_REALS[pair[0]](opaque(y), tirx.const(pair[1], source)),
        [("maximum", -2.0 * MAX_ELEMENTS), ("minimum", 2.0 * MAX_ELEMENTS)],
        x.value,
    )
    return sizes.define(x, value.astype("int64"), int(np.nan_to_num(x.typical, posinf=1, neginf=1)), x.operands)
