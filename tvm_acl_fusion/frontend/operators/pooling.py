"""Pools over a sliding window, and over the whole image."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tvm_acl_fusion.frontend import sizes
from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS, require
from tvm_acl_fusion.frontend.node import Converter, OnnxNode
from tvm_acl_fusion.frontend.operators.elementwise import absolute, power
from tvm_acl_fusion.frontend.operators.indexing import scatter_elements
from tvm_acl_fusion.frontend.operators.window import Slide, declared_slides, relax_window, slides, with_fixed_padding
from tvm_acl_fusion.frontend.primitives import identity_of, pad, reduce, reducer, reshape
from tvm_acl_fusion.frontend.tensor import Tensor, compute, constant, derive, full, with_sizes
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic
from tvm_acl_fusion.schedules.ops.operators import padding_for_ceil_mode


def _window(node: OnnxNode, needs_input: bool) -> list[Slide]:
    window = slides(node, node.input().shape, node["kernel_shape"])
    reason = "a window holds only padding"
    for slide in window if needs_input else ():
        if not is_symbolic(slide.size):
            require(slide.taps_within(0, slide.size).all(), reason)
        elif not node["auto_pad"].startswith("SAME"):
            require(max(slide.begin, slide.end) < slide.extent, reason)
        if is_symbolic(slide.size) and (slide.begin, slide.end) != (0, 0):
            sizes.require_at_least(slide.size, slide.dilation, reason, is_assumption=slide.dilation > 1)
    return window


def _rounding_down(window: Sequence[Slide]) -> list[Slide]:
    """Relax's size for `ceil_mode` is no polynomial. More padding gives the same windows, if padding does not count."""
    if not (window[0].ceil_mode and is_symbolic(*(slide.size for slide in window))):
        return list(window)
    return [replace(s, end=padding_for_ceil_mode(s.extent, s.stride, s.end), ceil_mode=False) for s in window]


def _output_shape(x: Tensor, window: Sequence[Slide]) -> list[Size]:
    return [*x.shape[:2], *(slide.output for slide in window)]


def _relax_pool(kind: str, x: Tensor, window: Sequence[Slide], **keywords: Any) -> Tensor:
    operator = getattr(relax.op.nn, f"{kind}_pool{len(window)}d")
    keywords |= relax_window(window) | {"ceil_mode": window[0].ceil_mode}
    kernel = [slide.kernel for slide in window]
    return derive(lambda value: operator(value, kernel, **keywords), [x], _output_shape(x, window))


def _taps(index: Sequence[Any], window: Sequence[Slide]) -> tuple[list[Any], tuple[Any, ...], Any]:
    """The loops over one output's window, the input position they reach, and whether that is inside."""
    loops = [te.reduce_axis((0, slide.kernel), f"k{axis}") for axis, slide in enumerate(window)]
    source = [i * s.stride + k * s.dilation - s.begin for i, k, s in zip(index[2:], loops, window, strict=True)]
    inside = tirx.all(*(tirx.all(i >= 0, i < slide.size) for i, slide in zip(source, window, strict=True)))
    return loops, (*index[:2], *source), inside


def pool(kind: str, x: Tensor, window: Sequence[Slide]) -> Tensor:
    """The `sum` or `max` of each window, for any type and rank."""

    def element(index: Sequence[Any], data: te.Tensor) -> Any:
        loops, source, inside = _taps(index, window)
        value = tirx.if_then_else(inside, data[source], tirx.const(identity_of(kind, x.dtype), data.dtype))
        return reducer(kind, x.dtype)(value, axis=loops)

    return compute(f"{kind}_pool", element, [x], _output_shape(x, window))


def _max_indices(x: Tensor, maxima: Tensor, window: Sequence[Slide], column_major: bool) -> Tensor:
    """Where in the flattened input each window first has its maximum."""

    def flatten(index: Sequence[Any], order: Sequence[int]) -> Any:
        return functools.reduce(lambda offset, axis: offset * x.shape[axis] + index[axis], order, 0)

    def first(index: Sequence[Any], data: te.Tensor, best: te.Tensor) -> Any:
        loops, source, inside = _taps(index, window)
        never = tirx.const(MAX_ELEMENTS, "int64")
        offset = tirx.Select(data[source] < best[index], never, flatten(source, range(x.rank)).astype("int64"))
        return te.min(tirx.if_then_else(inside, offset, never), axis=loops)

    def transposed(index: Sequence[Any], offsets: te.Tensor) -> Any:
        source = [offsets[index] // math.prod(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape)]
        return flatten(source, [0, 1, *range(x.rank - 1, 1, -1)])

    indices = compute("max_pool_indices", first, [x, maxima], maxima.shape, "int64")
    return compute("column_major", transposed, [indices], indices.shape) if column_major else indices


def max_pool(node: OnnxNode) -> list[Tensor]:
    x, window = node.input(), _window(node, needs_input=True)
    if x.is_fusable and x.rank < 6:
        y = _relax_pool("max", *with_fixed_padding(x, _rounding_down(window), constant(-math.inf, x.dtype)))
    else:
        y = pool("max", x, window)
    return [y, _max_indices(x, y, window, node.get("storage_order"))]


def max_unpool(node: OnnxNode) -> Tensor:
    """As in ONNX Runtime and PyTorch, the indices count within the output, whichever shape that has."""
    x, indices = node.input(0), node.input(1)
    window = declared_slides(node, x.shape[2:], node["kernel_shape"])
    shape = node.sizes(2) or [*x.shape[:2], *((s.size - 1) * s.stride + s.kernel - s.begin - s.end for s in window)]
    indices = with_sizes(indices, x.shape, f"indices of shape {indices.shape} do not fit {x.shape}")
    zeros = full([math.prod(sizes.checked_shape(shape))], 0, x.dtype)
    return reshape(scatter_elements(zeros, reshape(indices, [x.size]), reshape(x, [x.size]), 0), shape)


def average_pool(node: OnnxNode) -> Tensor:
    x, with_padding = node.input(), bool(node["count_include_pad"])
    window = _window(node, needs_input=not with_padding)
    overhangs = any(
        s.dilation > 1 and s.ceil_mode and s.taps_within(-s.begin, s.size + s.end)[-1] < s.kernel for s in window
    )
    require(
        not (with_padding and overhangs),
        "a dilated window ends past the padding with count_include_pad=1, and runtimes disagree on its divisor",
    )
    if with_padding and (_rounding_down(window) != window or any(is_symbolic(s.begin, s.end) for s in window)):
        x = pad(x, [(0, 0), (0, 0), *((s.begin, s.end) for s in window)])
        pairs = zip(window, _rounding_down(window), x.shape[2:], strict=True)
        window, with_padding = [replace(new, size=n, begin=0, end=new.end - old.end) for old, new, n in pairs], False
        require(all(slide.end >= 0 for slide in window), "a window holds only padding")
    window = _rounding_down(window)
    if x.is_fusable and x.rank < 6 and not any(is_symbolic(s.begin, s.end) for s in window):
        return _relax_pool("avg", x, window, count_include_pad=with_padding)
    if is_symbolic(*x.shape[2:]):
        ones = full((1, 1, *x.shape[2:]), 1, x.dtype)
        return pool("sum", x, window) / (
            math.prod(s.kernel for s in window) if with_padding else pool("sum", ones, window)
        )
    counts = [s.taps_within(-s.begin, s.size + s.end) if with_padding else s.taps_within(0, s.size) for s in window]
    return pool("sum", x, window) / functools.reduce(np.multiply.outer, counts)


def _to_the(x: Tensor, exponent: float) -> Tensor:
    return power(x, constant(exponent, x.dtype))


def lp_pool(node: OnnxNode) -> Tensor:
    total = pool("sum", _to_the(absolute(node.input()), node["p"]), _window(node, needs_input=False))
    return _to_the(total, 1 / node["p"])


def _over_image(kind: str, x: Tensor) -> Tensor:
    require(x.rank >= 3, f"its input of shape {x.shape} has no spatial axis")
    return reduce(kind, x, range(2, x.rank))


def global_pool(kind: str) -> Converter:
    return lambda node: _over_image(kind, node.input())


def global_lp_pool(x: Tensor, p: int) -> Tensor:
    return _to_the(_over_image("sum", _to_the(absolute(x), p)), 1 / p)
