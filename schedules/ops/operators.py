"""The complex operators, each with the shape that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_acl_fusion.schedules.ops.dims import Size, is_at_least, is_symbolic
from tvm_acl_fusion.schedules.ops.tensors import Declined, Operator, TensorInfo, broadcast

Pair = tuple[int, int]
RESIZE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _check(op: Operator, inputs: Sequence[TensorInfo], ranks: Sequence[int | None]) -> Declined | None:
    """Checks the number, ranks and types of the inputs. None stands for any rank but 0."""
    if len(inputs) != len(ranks):
        return Declined(f"it takes {len(ranks)} operands, not {len(inputs)}")
    for tensor, rank in zip(inputs, ranks, strict=True):
        if not tensor.shape or rank not in (None, len(tensor.shape)):
            return Declined(f"impossible shapes: {tensor} needs {rank or 'one or more'} axes")
    return op.check_types(inputs)


def _check_conv(op: Operator, inputs: Sequence[TensorInfo]) -> Declined | None:
    if declined := _check(op, inputs, (4, 4)):
        return declined
    is_fixed = not is_symbolic(inputs[0].shape[3], *inputs[1].shape)
    return None if is_fixed else Declined("its channels or its window are not known when compiling")


def _image(x: TensorInfo, size: Sequence[Size], channels: Size) -> TensorInfo | Declined:
    if any(is_at_least(0, length) for length in size):
        return Declined(f"impossible shapes: no output pixel is left of {x}")
    return TensorInfo((x.shape[0], *size, channels), x.value_type)


def padding_for_ceil_mode(span: int, stride: int, after: int) -> int:
    """The padding at the end with which rounding down gives the output size of `ceil_mode`.

    No window may start in that padding.
    """
    return min(after + stride - 1, span - 1)


def window_positions(size: Size, span: int, stride: int, before: Size, after: Size, ceil_mode: bool) -> Size:
    """The output's size along an axis, for a window that is `span` wide."""
    room = before + size + after - span
    if not ceil_mode:
        return room // stride + 1
    if is_symbolic(size):
        return (room - after + padding_for_ceil_mode(span, stride, after)) // stride + 1
    last = -(-room // stride)
    return last + (last * stride < before + size)  # no window starts in the padding at the end


@dataclass(frozen=True)
class Window:
    """How a kernel slides over (height, width). `padding` is (top, left, bottom, right)."""

    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)

    def check(self) -> Declined | None:
        if min(*self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            return Declined("impossible shapes: strides and dilations start at 1, and padding at 0")
        return None

    def span(self, axis: int, kernel: int) -> int:
        return (kernel - 1) * self.dilation[axis] + 1

    def positions(self, axis: int, size: Size, kernel: int, ceil_mode: bool = False) -> Size:
        """The output's size along `axis`."""
        before, after = self.padding[axis::2]
        return window_positions(size, self.span(axis, kernel), self.stride[axis], before, after, ceil_mode)


@dataclass(frozen=True)
class GroupedConv2d(Operator):
    """Inputs: the image, and weights of shape (outputs, height, width, inputs per group)."""

    window: Window = Window()
    groups: int = 1
    has_weights = True

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check_conv(self, inputs) or self.window.check():
            return declined
        x, weights = inputs
        if self.groups < 1 or weights.shape[0] % self.groups or weights.shape[3] * self.groups != x.shape[3]:
            return Declined(f"impossible shapes: weights {weights} in {self.groups} group(s) do not fit {x}")
        size = [self.window.positions(axis, x.shape[axis + 1], weights.shape[axis + 1]) for axis in (0, 1)]
        return _image(x, size, weights.shape[0])


@dataclass(frozen=True)
class Conv2d(GroupedConv2d):
    """A conv that sums over several input channels, or has one group."""

    name = "conv2d"


@dataclass(frozen=True)
class DepthwiseConv2d(GroupedConv2d):
    """A conv with one group for each input channel."""

    name = "depthwise_conv2d"


@dataclass(frozen=True)
class ConvTranspose2d(Operator):
    """Inputs: the image, and weights of shape (inputs, height, width, outputs per group)."""

    window: Window = Window()
    groups: int = 1
    output_padding: Pair = (0, 0)
    name = "conv2d_transpose"
    has_weights = True

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check_conv(self, inputs) or self.window.check():
            return declined
        (x, weights), window = inputs, self.window
        if self.groups < 1 or x.shape[3] % self.groups or weights.shape[0] != x.shape[3]:
            return Declined(f"impossible shapes: weights {weights} in {self.groups} group(s) do not fit {x}")
        size = [
            (x.shape[axis + 1] - 1) * window.stride[axis]
            + window.span(axis, weights.shape[axis + 1])
            + self.output_padding[axis]
            - sum(window.padding[axis::2])
            for axis in (0, 1)
        ]
        return _image(x, size, weights.shape[3] * self.groups)


@dataclass(frozen=True)
class MatMul(Operator):
    """(..., M, K) × (..., K, N), with the leading axes broadcast."""

    name = "matmul"
    has_weights = True

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, (None, None)):
            return declined
        a, b = inputs
        if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
            return Declined(f"impossible shapes: {a} and {b} are not matrices that multiply")
        batch = broadcast([a.shape[:-2], b.shape[:-2]])
        return batch if isinstance(batch, Declined) else TensorInfo((*batch, a.shape[-2], b.shape[-1]), a.value_type)


@dataclass(frozen=True)
class Pool2d(Operator):
    """`kind` is max or average. With `count_padding`, an average divides by padded positions too."""

    kind: str
    kernel: Pair
    window: Window = Window()
    ceil_mode: bool = False
    count_padding: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_pool2d"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, (4,)) or self.window.check():
            return declined
        if self.kind not in ("max", "average") or min(self.kernel) < 1:
            return Declined("unknown pooling: choose max or average, with a kernel of 1 or more")
        x = inputs[0]
        size = [self.window.positions(axis, x.shape[axis + 1], self.kernel[axis], self.ceil_mode) for axis in (0, 1)]
        return _image(x, size, x.shape[3])


@dataclass(frozen=True)
class Reduce(Operator):
    """The max, average or sum over `axes`, which stay with size 1. Over (1, 2) it is global pooling."""

    kind: str
    axes: tuple[int, ...] = (1, 2)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"global_{self.kind}_pool" if self.axes == (1, 2) else f"reduce_{self.kind}"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, (None,)):
            return declined
        x = inputs[0]
        if self.kind not in ("max", "average", "sum"):
            return Declined("unknown pooling: choose max, average or sum")
        if not self.axes or not set(self.axes) <= set(range(len(x.shape))):
            return Declined(f"impossible shapes: {x} cannot be reduced over the axes {self.axes}")
        return TensorInfo(tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)), x.value_type)


@dataclass(frozen=True)
class Resize(Operator):
    """Resamples to `size`. `coordinates` and `rounding` take ONNX's values."""

    size: tuple[Size, Size]
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    name = "resize"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, (4,)):
            return declined
        for value, known in [
            (self.mode, ("nearest", "linear")),
            (self.coordinates, RESIZE_COORDINATES),
            (self.rounding, ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
        ]:
            if value not in known:
                return Declined(f"unknown resampling {value!r}: choose from {', '.join(known)}")
        x = inputs[0]
        return _image(x, self.size, x.shape[3])


@dataclass(frozen=True)
class Softmax(Operator):
    """Over the last axis."""

    name = "softmax"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        return _check(self, inputs, (None,)) or TensorInfo(inputs[0].shape, inputs[0].value_type)


@dataclass(frozen=True)
class LayerNorm(Operator):
    """Over the last axis. Inputs: the data, then a scale and a shift for each position of that axis."""

    epsilon: float = 1e-5
    name = "layer_norm"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, (None, 1, 1)):
            return declined
        x, scale, shift = inputs
        if not x.shape[-1:] == scale.shape == shift.shape:
            return Declined(f"impossible shapes: scale {scale} and shift {shift} do not fit {x}")
        return TensorInfo(x.shape, x.value_type)


@dataclass(frozen=True)
class Concat(Operator):
    """Along the last axis."""

    name = "concat"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, [None] * max(len(inputs), 1)):
            return declined
        if len({tensor.shape[:-1] for tensor in inputs}) > 1:
            return Declined(f"impossible shapes: {' and '.join(map(str, inputs))} differ before their last axis")
        return TensorInfo((*inputs[0].shape[:-1], sum(tensor.shape[-1] for tensor in inputs)), inputs[0].value_type)
