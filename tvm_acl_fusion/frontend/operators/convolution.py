"""Convolutions and transposed convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tvm import relax

from tvm_acl_fusion.frontend import quantized, sizes
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.window import (
    Slide,
    declared_slides,
    per_axis,
    relax_window,
    share_padding,
    slides,
    with_fixed_padding,
)
from tvm_acl_fusion.frontend.primitives import along, pad, positions, replaced, reshape, select, take, transpose
from tvm_acl_fusion.frontend.sizes import checked_shape
from tvm_acl_fusion.frontend.tensor import Tensor, apply, derive, where, with_sizes
from tvm_acl_fusion.schedules.ops.dims import Size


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


def convolve(node: OnnxNode, x: Tensor, weight: Tensor) -> Tensor:
    window = slides(node, x.shape, _kernel(node, x, weight))
    reason = f"{x.shape[1]} input channels do not fit weights of shape {weight.shape} with group={node['group']}"
    x = with_sizes(x, replaced(x.shape, 1, weight.shape[1] * node["group"]), reason)
    operator = partial(_convolve, window=window, groups=node["group"])
    return quantized.product(operator, x, weight, 0, 1) if x.rank < 5 else operator(x, weight)  # 3-D is never fused


def conv(node: OnnxNode) -> Tensor:
    return add_bias(convolve(node, node.input(0), node.input(1)), node.optional(2))


def _full_size(slide: Slide) -> Size:
    """The output of a transposed convolution, before any is cropped."""
    return (slide.size - 1) * slide.stride + slide.extent


def _crops(node: OnnxNode, x: Tensor, kernel: Sequence[int]) -> list[Slide]:
    """The window of a transposed convolution. Its padding crops the output, and a negative `end` extends it."""
    window = declared_slides(node, x.shape[2:], kernel)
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
    if not (x.is_fusable and x.rank < 5 and all(-slide.end < slide.stride for slide in window)):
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
