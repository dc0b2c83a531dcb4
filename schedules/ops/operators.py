"""The complex operators, each with the shape that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_acl_fusion.schedules.ops.dims import Size, is_at_least, is_symbolic
from tvm_acl_fusion.schedules.ops.elementwise import Step
from tvm_acl_fusion.schedules.ops.tensors import Declined, Operator, TensorInfo, broadcast

_WIDEST_HEAD = 1024
RESIZE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _check(op: Operator, inputs: Sequence[TensorInfo], ranks: Sequence[int | None]) -> Declined | None:
    """Checks the number, ranks and types of the inputs. None stands for any rank but 0."""
    if len(inputs) != len(ranks):
        return Declined(f"it takes {len(ranks)} operands, not {len(inputs)}")
    for tensor, rank in zip(inputs, ranks, strict=True):
        if not tensor.shape or rank not in (None, len(tensor.shape)):
            return Declined(f"impossible shapes: {tensor} needs {rank or 'one or more'} axes")
    return op.check_types(inputs)


def _check_conv(op: Operator, inputs: Sequence[TensorInfo], window: "Window") -> Declined | None:
    if declined := _check(op, inputs, [window.rank + 2] * 2) or window.check():
        return declined
    is_fixed = not is_symbolic(inputs[0].shape[-1], *inputs[1].shape)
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
    """How a kernel slides over (height, width) or (depth, height, width).

    `padding` has all the starts and then all the ends. Only a conv takes the `mode` reflect or edge.
    """

    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    dilation: tuple[int, ...] = (1, 1)
    mode: str = "zeros"

    @classmethod
    def unit(cls, rank: int) -> "Window":
        return cls((1,) * rank, (0,) * 2 * rank, (1,) * rank)

    @property
    def rank(self) -> int:
        return len(self.stride)

    def check(self) -> Declined | None:
        if min(*self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            return Declined("impossible shapes: strides and dilations start at 1, and padding at 0")
        return None

    def span(self, axis: int, kernel: int) -> int:
        return (kernel - 1) * self.dilation[axis] + 1

    def positions(self, image: Sequence[Size], kernel: Sequence[int], ceil_mode: bool = False) -> list[Size]:
        """The output's spatial sizes."""
        return [
            window_positions(size, self.span(i, kernel[i]), self.stride[i], self.padding[i], after, ceil_mode)
            for i, (size, after) in enumerate(zip(image, self.padding[self.rank :], strict=True))
        ]


@dataclass(frozen=True)
class GroupedConv(Operator):
    """Inputs: the image, and weights of shape (outputs, *kernel, inputs per group)."""

    window: Window = Window()
    groups: int = 1
    has_weights = True

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check_conv(self, inputs, self.window):
            return declined
        x, weights = inputs
        if self.groups < 1 or weights.shape[0] % self.groups or weights.shape[-1] * self.groups != x.shape[-1]:
            return Declined(f"impossible shapes: weights {weights} in {self.groups} group(s) do not fit {x}")
        return _image(x, self.window.positions(x.shape[1:-1], weights.shape[1:-1]), weights.shape[0])


@dataclass(frozen=True)
class Conv(GroupedConv):
    """A conv that sums over several input channels, or has one group."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"conv{self.window.rank}d"


@dataclass(frozen=True)
class DepthwiseConv(GroupedConv):
    """A conv with one group for each input channel."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"depthwise_conv{self.window.rank}d"


@dataclass(frozen=True)
class ConvTranspose(Operator):
    """Inputs: the image, and weights of shape (inputs, *kernel, outputs per group)."""

    window: Window = Window()
    groups: int = 1
    output_padding: tuple[int, ...] = (0, 0)
    has_weights = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"conv{self.window.rank}d_transpose"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check_conv(self, inputs, self.window):
            return declined
        (x, weights), window = inputs, self.window
        if self.groups < 1 or x.shape[-1] % self.groups or weights.shape[0] != x.shape[-1]:
            return Declined(f"impossible shapes: weights {weights} in {self.groups} group(s) do not fit {x}")
        size = [
            (x.shape[axis + 1] - 1) * window.stride[axis]
            + window.span(axis, weights.shape[axis + 1])
            + self.output_padding[axis]
            - sum(window.padding[axis :: window.rank])
            for axis in range(window.rank)
        ]
        return _image(x, size, weights.shape[-1] * self.groups)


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
class Pool(Operator):
    """`kind` is max or average. With `count_padding`, an average divides by padded positions too."""

    kind: str
    kernel: tuple[int, ...]
    window: Window = Window()
    ceil_mode: bool = False
    count_padding: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.kind}_pool{self.window.rank}d"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, [self.window.rank + 2]) or self.window.check():
            return declined
        if self.kind not in ("max", "average") or min(self.kernel) < 1:
            return Declined("unknown pooling: choose max or average, with a kernel of 1 or more")
        x = inputs[0]
        return _image(x, self.window.positions(x.shape[1:-1], self.kernel, self.ceil_mode), x.shape[-1])


@dataclass(frozen=True)
class Reduce(Operator):
    """The max, min, average or sum over `axes`, which stay with size 1. Over (1, 2) it is global pooling."""

    kind: str
    axes: tuple[int, ...] = (1, 2)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"global_{self.kind}_pool" if self.axes == (1, 2) else f"reduce_{self.kind}"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, (None,)):
            return declined
        x = inputs[0]
        if self.kind not in ("max", "min", "average", "sum"):
            return Declined("unknown pooling: choose max, min, average or sum")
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
class RmsNorm(Operator):
    """Over the last axis. Inputs: the data, and a scale for each position of that axis."""

    epsilon: float = 1e-5
    name = "rms_norm"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        return _check(self, inputs, (None, 1)) or LayerNorm().infer([*inputs, inputs[1]])


@dataclass(frozen=True)
class GroupNorm(Operator):
    """Standardises each group of channels over an image. The scale and the shift are left to the epilogue."""

    groups: int
    epsilon: float = 1e-5
    name = "group_norm"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs, (None,)):
            return declined
        x = inputs[0]
        if len(x.shape) < 3 or is_symbolic(x.shape[-1]) or self.groups < 1 or x.shape[-1] % self.groups:
            return Declined(f"impossible shapes: {x} is no image with {self.groups} equal groups of channels")
        return TensorInfo(x.shape, x.value_type)


@dataclass(frozen=True)
class Attention(Operator):
    """softmax(steps(scale × queries × keys)) × values, for each matrix of a batch.

    Inputs: queries (..., Q, D), keys (..., D, K), values (..., K, V), and then masks and biases of the shape
    (..., Q, K). `steps` are numbered as in an epilogue whose inputs are those. With `clears_nan`, a softmax that is
    NaN, as that of a fully masked row is, counts as zeros.
    """

    scale: float = 1.0
    steps: tuple[Step, ...] = ()
    clears_nan: bool = False
    name = "attention"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        if declined := _check(self, inputs[:3], [None] * 3):
            return declined
        queries, _, values = inputs[:3]
        if is_symbolic(*(depths := (queries.shape[-1], values.shape[-1]))) or max(depths) > _WIDEST_HEAD:
            return Declined(f"its heads must have a fixed size of at most {_WIDEST_HEAD}")
        return TensorInfo((*queries.shape[:-1], values.shape[-1]), queries.value_type)


@dataclass(frozen=True)
class Rearrange(Operator):
    """Copies a view, which stands for any transposes, slices and reshapes, into row-major order."""

    name = "rearrange"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        return _check(self, inputs, (None,)) or TensorInfo(inputs[0].shape, inputs[0].value_type)


@dataclass(frozen=True)
class Sample(Operator):
    """Bilinear samples of an image with zeros around it. Inputs: the image, and then their rows and their columns.

    Those have the shape (batch, samples, 1), and count pixels.
    """

    name = "sample"

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        return _check(self, inputs, (4, 3, 3)) or _image(inputs[0], inputs[1].shape[1:2], inputs[0].shape[3])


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
