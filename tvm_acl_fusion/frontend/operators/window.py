"""The geometry of a sliding window, shared by convolutions and pools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_acl_fusion.frontend import sizes
from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS, require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.primitives import pad
from tvm_acl_fusion.frontend.quantized import centred
from tvm_acl_fusion.frontend.sizes import checked_shape
from tvm_acl_fusion.frontend.tensor import Tensor, constant
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic
from tvm_acl_fusion.schedules.ops.operators import window_positions


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of `size` elements, with `begin` and `end` elements of padding."""

    size: Size
    kernel: int
    stride: int
    dilation: int
    begin: Size
    end: Size
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def output(self) -> Size:
        return window_positions(self.size, self.extent, self.stride, self.begin, self.end, self.ceil_mode)

    def taps_within(self, low: int, high: int) -> np.ndarray:
        """For each output, how many of the window's taps fall in `[low, high)`."""
        start = np.arange(self.output) * self.stride - self.begin
        first, last = (np.clip(-((start - bound) // self.dilation), 0, self.kernel) for bound in (low, high))
        return last - first


def per_axis(node: OnnxNode, name: str, count: int, least: int) -> list[int]:
    """An attribute with `count` entries, whose default is also their least value."""
    values = node.get(name) or [least] * count
    require(len(values) == count, f"{name} must have {count} entries, not {len(values)}")
    require(least <= min(values) and max(values) <= MAX_ELEMENTS, f"{name}={values} is out of range")
    return values


def share_padding(total: Size, auto_pad: str) -> tuple[Size, Size]:
    """The odd element goes to the end for SAME_UPPER, and otherwise to the beginning."""
    total = sizes.maximum(total, 0)
    return (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]


def declared_slides(node: OnnxNode, image: Sequence[Size], kernel: Sequence[int]) -> list[Slide]:
    """The window that the attributes spell out, before `auto_pad`."""
    count = len(image)
    require(count and len(kernel) == count, f"a kernel of shape {tuple(kernel)} does not fit {count} spatial axes")
    require(min(kernel) > 0, f"the kernel of shape {tuple(kernel)} is empty")
    strides, dilations = per_axis(node, "strides", count, 1), per_axis(node, "dilations", count, 1)
    pads = per_axis(node, "pads", 2 * count, 0)
    return [Slide(image[i], kernel[i], strides[i], dilations[i], pads[i], pads[count + i]) for i in range(count)]


def require_same_pads(node: OnnxNode, window: Sequence[Slide]) -> None:
    """Some converters write the pads that `auto_pad` stands for beside it."""
    given = node.get("pads") or ()
    for width, own in zip(given, relax_window(window)["padding"], strict=False) if any(given) else ():
        sizes.require_equal(own, width, "it has both pads and auto_pad, and they disagree")


def slides(node: OnnxNode, shape: Sequence[Size], kernel: Sequence[int]) -> list[Slide]:
    """The window of a convolution or pool over an input of `shape`, with explicit padding."""
    result = []
    for slide in declared_slides(node, shape[2:], kernel):
        pads = (slide.begin, slide.end) if node["auto_pad"] == "NOTSET" else (0, 0)
        if node["auto_pad"].startswith("SAME"):
            pads = share_padding(slide.extent - 1 - (slide.size - 1) % slide.stride, node["auto_pad"])
        # With auto_pad, the specification's output size is the same in both modes.
        ceil_mode = bool(node.get("ceil_mode")) and node["auto_pad"] == "NOTSET"
        result.append(Slide(slide.size, slide.kernel, slide.stride, slide.dilation, pads[0], pads[1], ceil_mode))
    require_same_pads(node, result)
    for slide in result:
        sizes.require_at_least(slide.output, 1, f"the window is larger than the padded input {tuple(shape)}")
    checked_shape([*shape[:2], *(slide.begin + slide.size + slide.end for slide in result)])
    return result


def with_fixed_padding(x: Tensor, window: Sequence[Slide], value: Tensor | None = None) -> tuple[Tensor, list[Slide]]:
    """With a stride, SAME padding varies with a free size. Kernels take only fixed padding, so the input is padded."""
    if not any(is_symbolic(slide.begin, slide.end) for slide in window):
        return x, list(window)
    widths = [(0, 0), (0, 0), *((slide.begin, slide.end) for slide in window)]
    if (origin := x.centred) and value is None:  # the 8-bit tensor is padded, so that the conv still reads integers
        x = centred(pad(origin.source, widths, constant(origin.zero, origin.source.dtype)), origin.zero)
    else:
        x = pad(x, widths, value)
    return x, [replace(slide, size=size, begin=0, end=0) for slide, size in zip(window, x.shape[2:], strict=True)]


def relax_window(window: Sequence[Slide]) -> dict[str, list[int]]:
    """The keyword arguments of Relax's convolutions and pools."""
    return {
        "strides": [slide.stride for slide in window],
        "padding": [slide.begin for slide in window] + [slide.end for slide in window],
        "dilation": [slide.dilation for slide in window],
    }
