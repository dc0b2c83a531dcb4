"""Convolutions and transposed convolutions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tvm_acl_fusion.frontend import quantized, sizes
from tvm_acl_fusion.frontend.dynamic import read_sizes
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.sampling import interpolated
from tvm_acl_fusion.frontend.operators.window import (
    Slide,
    declared_slides,
    per_axis,
    relax_window,
    share_padding,
    slides,
    with_fixed_padding,
)
from tvm_acl_fusion.frontend.primitives import (
    along,
    item,
    move_axis,
    pad,
    positions,
    replaced,
    reshape,
    select,
    take,
    transpose,
)
from tvm_acl_fusion.frontend.sizes import checked_shape
from tvm_acl_fusion.frontend.tensor import Tensor, apply, compute, derive, where, with_sizes
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic


def _kernel(node: OnnxNode, x: Tensor, weight: Tensor) -> tuple[int, ...]:
    require(3 <= x.rank <= 5, f"only 1-D, 2-D and 3-D convolutions are supported, and the input is {x.shape}")
    require(weight.rank == x.rank, f"weights of shape {weight.shape} do not fit an input of shape {x.shape}")
    require(node["group"] > 0 and weight.shape[0] % node["group"] == 0, f"group={node['group']} does not fit")
    kernel = tuple(map(int, weight.shape))[2:]
    require(tuple(node.get("kernel_shape") or kernel) == kernel, f"kernel_shape differs from the weights' {kernel}")
    return kernel


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require(bias.shape == y.shape[1:2], f"a bias of shape {bias.shape} does not fit {y.shape[1]} channels")
    return quantized.add(y, along(bias, 1, y.rank))


def _convolve(x: Tensor, weight: Tensor, window: Sequence[Slide], groups: int) -> Tensor:
    x, window = with_fixed_padding(x, window)
    operator = getattr(relax.op.nn, f"conv{len(window)}d")
    shape = [x.shape[0], weight.shape[0], *(slide.output for slide in window)]
    return derive(lambda *values: operator(*values, groups=groups, **relax_window(window)), [x, weight], shape)


def _without_idle_taps(weight: Tensor, window: Sequence[Slide]) -> tuple[Tensor, list[Slide]]:
    """Drops the outer taps that only ever meet padding, as on a small image or with a large dilation."""
    if is_symbolic(*(slide.size for slide in window)) or weight.array is None:
        return weight, list(window)
    kept, cropped = {}, []
    for axis, slide in enumerate(window, 2):
        first = (
            min(slide.begin, max(slide.begin - (slide.output - 1) * slide.stride + slide.dilation - 1, 0))
            // slide.dilation
        )
        idle = min(slide.end, max(slide.extent - slide.begin - slide.size + slide.dilation - 1, 0)) // slide.dilation
        first, idle = (first, idle) if first + idle < slide.kernel else (0, 0)
        kept[axis], padding = range(first, slide.kernel - idle), (first * slide.dilation, idle * slide.dilation)
        cropped.append(
            replace(slide, kernel=len(kept[axis]), begin=slide.begin - padding[0], end=slide.end - padding[1])
        )
    if cropped == window or not np.isfinite(weight.array).all():  # an infinite weight makes NaN of padding
        return weight, list(window)
    result = select(weight, kept)
    if weight.affine and math.prod(weight.affine.scale.shape[2:]) == 1:
        result.affine = replace(weight.affine, integers=select(weight.affine.integers, kept))
    return result, cropped


def convolve(node: OnnxNode, x: Tensor, weight: Tensor) -> Tensor:
    window = slides(node, x.shape, _kernel(node, x, weight))
    reason = f"{x.shape[1]} input channels do not fit weights of shape {weight.shape} with group={node['group']}"
    x = with_sizes(x, replaced(x.shape, 1, weight.shape[1] * node["group"]), reason)
    weight, window = _without_idle_taps(weight, window)
    operator = partial(_convolve, window=window, groups=node["group"])
    return quantized.product(operator, x, weight, 0, 1)


def conv(node: OnnxNode) -> Tensor:
    return add_bias(convolve(node, node.input(0), node.input(1)), node.optional(2))


def _full_size(slide: Slide) -> Size:
    """The output of a transposed convolution, before any is cropped."""
    return (slide.size - 1) * slide.stride + slide.extent


def _crops(node: OnnxNode, x: Tensor, kernel: Sequence[int]) -> list[Slide]:
    """The window of a transposed convolution. Its padding crops the output, and a negative `end` extends it."""
    window = declared_slides(node, x.shape[2:], kernel)
    require(node["auto_pad"] == "NOTSET" or not any(node.get("pads") or ()), "it has both pads and auto_pad")
    wanted = node.get("output_shape")
    if wanted:
        require(len(wanted) in (len(window), x.rank), f"output_shape must have {len(window)} entries")
    elif node["auto_pad"].startswith("SAME"):
        wanted = [slide.size * slide.stride for slide in window]
    for axis, extra in enumerate(per_axis(node, "output_padding", len(window), 0)):
        slide = window[axis]
        if wanted:
            surplus = int(_full_size(slide) - wanted[axis - len(window)])
            begin, _ = share_padding(surplus + extra, node["auto_pad"])
            window[axis] = replace(slide, begin=begin, end=surplus - begin)
        else:
            window[axis] = replace(slide, end=slide.end - extra)
    return window


def conv_transpose(node: OnnxNode) -> Tensor:
    x, weight, groups = node.input(0), node.input(1), node["group"]
    window = _crops(node, x, _kernel(node, x, weight))
    reason = f"{x.shape[1]} input channels do not fit weights of shape {weight.shape}"
    x = with_sizes(x, replaced(x.shape, 1, weight.shape[0]), reason)
    leading = [x.shape[0], weight.shape[1] * groups]
    image = [_full_size(slide) - slide.begin - slide.end for slide in window]
    for size in image:
        sizes.require_at_least(size, 1, "its padding leaves no output")
    checked_shape([*leading, *image])
    checked_shape([*x.shape[:2], *map(_full_size, window)])
    if not (x.is_fusable and all(-slide.end < slide.stride for slide in window)):
        return add_bias(_spread_and_convolve(x, weight, window, groups), node.optional(2))

    operator = getattr(relax.op.nn, f"conv{len(window)}d_transpose")
    keywords = relax_window([replace(slide, end=max(slide.end, 0)) for slide in window])
    keywords["output_padding"] = [max(-slide.end, 0) for slide in window]
    make = partial(operator, groups=groups, **keywords)
    y = quantized.product(lambda *operands: derive(make, operands, [*leading, *image]), x, weight, 1, 1)
    return add_bias(y, node.optional(2))


def _spread_and_convolve(x: Tensor, weight: Tensor, window: Sequence[Slide], groups: int) -> Tensor:
    """Any transposed convolution, as a plain one of mirrored weights over the input with zeros put in."""
    x = pad(x, [(0, 0), (0, 0)] + [(0, 1)] * len(window))
    plain = []
    for axis, slide in enumerate(window, 2):
        first = slide.begin - slide.extent + 1
        reach = positions([_full_size(slide) - slide.end - first], 0, "int32") + first
        is_pixel = apply("equal", apply("mod", reach, slide.stride), 0) & (reach > -1)
        x = take(x, where(is_pixel, reach / slide.stride, slide.size), axis)
        weight = select(weight, {axis: range(slide.kernel)[::-1]})
        plain.append(Slide(reach.size, slide.kernel, 1, slide.dilation, 0, 0))
    inputs, outputs, *kernel = weight.shape
    grouped = reshape(weight, (groups, inputs // groups, outputs, *kernel))
    swapped = transpose(grouped, (0, 2, 1, *range(3, grouped.rank)))
    return _convolve(x, reshape(swapped, (groups * outputs, inputs // groups, *kernel)), plain, groups)


def col2im(node: OnnxNode) -> Tensor:
    """Each pixel gathers the entries of the blocks that cover it."""
    x, image, block = node.input(), read_sizes(node.input(1)), list(map(int, read_sizes(node.input(2))))
    window, taps = declared_slides(node, image, block), math.prod(block)
    grid, reason = [slide.output for slide in window], f"its input of shape {x.shape} does not fit its blocks"
    require(x.rank == 3, reason)
    for size in grid:
        sizes.require_at_least(size, 1, reason)
    x = with_sizes(x, (x.shape[0], x.shape[1] // taps * taps, math.prod(grid)), reason)

    def element(index: Sequence[Any], data: te.Tensor) -> Any:
        loops, row, column, conditions = [te.reduce_axis((0, size), "tap") for size in block], index[1], 0, []
        for slide, position, tap in zip(window, index[2:], loops, strict=True):
            start = position + slide.begin - tap * slide.dilation
            conditions += [start >= 0, start % slide.stride < 1, start // slide.stride < slide.output]
            row, column = row * slide.kernel + tap, column * slide.output + start // slide.stride
        return te.sum(
            tirx.if_then_else(tirx.all(*conditions), data[index[0], row, column], tirx.const(0, data.dtype)), loops
        )

    return compute("col2im", element, [x], (x.shape[0], x.shape[1] // taps, *image))


def deform_conv(node: OnnxNode) -> Tensor:
    """Samples each window into a row of channels, which a pointwise conv then multiplies."""
    x, weight, offset, mask = node.input(0), node.input(1), node.input(2), node.optional(4)
    kernel, groups, parts = _kernel(node, x, weight), node["group"], node["offset_group"]
    window, taps, channels = declared_slides(node, x.shape[2:], kernel), math.prod(kernel), weight.shape[1] * groups
    require(parts > 0 and channels % parts == 0, f"offset_group={parts} does not fit {channels} channels")
    x = with_sizes(x, replaced(x.shape, 1, channels), f"its input must have {channels} channels")
    batch, image = x.shape[0], [slide.output for slide in window]
    shape, rank = (batch * parts, *image, taps), len(window)

    def by_sample(given: Tensor, count: int) -> Tensor:
        expected = (batch, parts * taps * count, *image)
        given = with_sizes(given, expected, f"offsets or a mask of shape {given.shape} must have the shape {expected}")
        return transpose(reshape(given, (shape[0], taps, count, *image)), (2, 0, *range(3, rank + 3), 1))

    offsets, coordinates = by_sample(offset, rank), []
    for axis, (slide, tap) in enumerate(zip(window, np.unravel_index(range(taps), kernel), strict=True)):
        start = positions(shape, axis + 1, x.dtype) * slide.stride + (tap * slide.dilation - slide.begin)
        coordinates.append(start + item(offsets, axis))
    samples = interpolated(move_axis(reshape(x, (shape[0], channels // parts, *x.shape[2:])), 1, rank + 1), coordinates)
    samples = samples * along(item(by_sample(mask, 1), 0), 0, samples.rank) if mask else samples
    rows = move_axis(reshape(samples, (batch, parts, *samples.shape[1:])), 1, rank + 2)
    rows = move_axis(reshape(rows, (batch, *image, taps, groups, channels // groups)), rank + 2, rank + 1)
    rows = reshape(rows, (batch, *image, taps * channels))
    filters = reshape(move_axis(weight, 1, rank + 1), (weight.shape[0], taps * weight.shape[1], *[1] * rank))
    pointwise = [Slide(size, 1, 1, 1, 0, 0) for size in image]
    return add_bias(_convolve(move_axis(rows, rows.rank - 1, 1), filters, pointwise, groups), node.optional(3))
