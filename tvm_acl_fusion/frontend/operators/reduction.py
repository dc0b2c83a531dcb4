"""Reductions, running totals and the search for extremes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tvm_acl_fusion.frontend import dtypes, sizes
from tvm_acl_fusion.frontend.dynamic import on_host
from tvm_acl_fusion.frontend.node import Converter, OnnxNode
from tvm_acl_fusion.frontend.operators.axes import flags_of, without
from tvm_acl_fusion.frontend.operators.elementwise import absolute, is_inf
from tvm_acl_fusion.frontend.primitives import identity_of, pad, positions, reduce, replaced, reshape
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, constant, where
from tvm_acl_fusion.schedules.host.scans import running_total
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic

Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def reduction(how: str | Reduction) -> Converter:
    """A Reduce operator, from a function or from the name of a plain reduction."""

    def convert(node: OnnxNode) -> Tensor:
        x, keepdims = node.input(), bool(node["keepdims"])
        axes = node.sizes(1, "axes") or ([] if node.get("noop_with_empty_axes") else range(x.rank))
        function = partial(reduce, how) if isinstance(how, str) else how
        if not is_symbolic(*axes):
            return function(x, x.axes(axes), keepdims)
        # Each axis becomes a kept one and a reduced one, of which one has the size 1.
        pairs = list(zip(flags_of(axes, x.rank), x.shape, strict=True))
        kept, reduced = ([sizes.choose(flag, *(1, size)[::order]) for flag, size in pairs] for order in (1, -1))
        parts = reshape(x, [size for pair in zip(kept, reduced, strict=True) for size in pair])
        return reshape(function(parts, range(1, parts.rank, 2), True), kept if keepdims else without(x.shape, axes))

    return convert


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype in dtypes.FLOATS else cast(x, "float64")


def l1(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return reduce("sum", absolute(x), axes, keepdims)


def sum_square(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return reduce("sum", x * x, axes, keepdims)


def l2(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return cast(apply("sqrt", sum_square(_as_float(x), axes, keepdims)), x.dtype)


def log_sum(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return cast(apply("log", reduce("sum", _as_float(x), axes, keepdims)), x.dtype)


def log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    values = _as_float(x)
    peak = reduce("max", values, axes)
    peak = where(is_inf(peak), 0, peak)
    total = log_sum(apply("exp", values - peak), axes, keepdims)
    return cast(total + reshape(peak, total.shape), x.dtype)


def position_of(kind: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where on `axis` the `max` or `min` first or last is. NaN counts as the extreme, as in NumPy."""
    sizes.require_at_least(x.shape[axis], 1, "its axis is empty")
    found = apply("equal", x, reduce(kind, x, [axis]))
    if x.dtype in dtypes.FLOATS:
        found = found | apply("isnan", x)
    candidates = where(found, positions(x.shape, axis, "int32"), -1 if last else x.shape[axis])
    return cast(reduce("max" if last else "min", candidates, [axis]), "int64")


def arg(kind: str) -> Converter:
    def convert(node: OnnxNode) -> Tensor:
        x = node.input()
        axis = x.axis(node["axis"])
        position = position_of(kind, x, axis, node.get("select_last_index"))
        return position if node["keepdims"] else reshape(position, replaced(x.shape, axis))

    return convert


def _running_on_host(node: OnnxNode, kind: str, x: Tensor, is_the_axis: Sequence[Size]) -> Tensor:
    outer = [sum(is_the_axis[axis + 1 :]) for axis in range(x.rank)]
    inner = [sum(is_the_axis[:axis]) for axis in range(x.rank)]
    shape = tuple(
        math.prod(sizes.choose(flag, size, 1) for flag, size in zip(flags, x.shape, strict=True))
        for flags in (outer, is_the_axis, inner)
    )
    kernel = running_total(dtypes.held_as(x.dtype), kind, bool(node["exclusive"]), bool(node["reverse"]))
    return reshape(on_host(kernel, [reshape(x, shape)], (shape, x.dtype))[0], x.shape)


def running(kind: str) -> Converter:
    """CumSum or CumProd, in as many parallel steps as the axis's length has bits, if that is known at import."""

    def convert(node: OnnxNode) -> Tensor:
        x, (axis,) = node.input(), node.sizes(1) or [0]
        if is_symbolic(axis) or is_symbolic(x.shape[x.axis(axis)]):
            return _running_on_host(node, "add" if kind == "sum" else "mul", x, flags_of([axis], x.rank))
        axis = x.axis(axis)
        neutral = constant(identity_of(kind, x.dtype), x.dtype)

        def shifted(y: Tensor, distance: int) -> Tensor:
            width = (-distance, distance) if node["reverse"] else (distance, -distance)
            return pad(y, replaced([(0, 0)] * y.rank, axis, width), neutral)

        total = shifted(x, 1) if node["exclusive"] and x.size else x
        for bit in range(max(x.shape[axis] - 1, 0).bit_length()):
            total = apply("add" if kind == "sum" else "multiply", total, shifted(total, 1 << bit))
        return total

    return convert
