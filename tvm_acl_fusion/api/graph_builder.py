"""Builds one operator graph by hand, for dynamic fusion without a model. Users know it as `OperatorGraph`."""

import copy
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from tvm_acl_fusion.api.graph_function import Layer, Shuffle, as_function
from tvm_acl_fusion.api.workload import RunnableWorkload
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.compiler.passes import Compilation
from tvm_acl_fusion.compiler.targets import TargetLike
from tvm_acl_fusion.errors import GraphError
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.schedules.ops import (
    Concat,
    Conv,
    ConvTranspose,
    Copy,
    Declined,
    DepthwiseConv,
    Dequantize,
    Elementwise,
    LayerNorm,
    Literal,
    MatMul,
    Node,
    Operator,
    Pool,
    Quantization,
    Quantize,
    Reduce,
    Resize,
    Shape,
    Softmax,
    TensorInfo,
    Window,
)
from tvm_acl_fusion.schedules.registry import check_method

Sizes = int | Sequence[int]


class OpTensor(str):
    """A tensor of one graph. It is its own name, so either can be a key for `run`."""

    info: TensorInfo

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> str:
        return self.info.dtype


Operand = str | float


def _sizes(what: str, value: Sizes, count: int = 2) -> Any:
    """One number stands for all. For padding, two stand for both sides of the height and of the width."""
    try:
        sizes = tuple(map(operator.index, value)) if isinstance(value, Sequence) else (operator.index(value),)
    except TypeError:
        sizes = ()
    if not sizes or count % len(sizes):
        raise GraphError(f"{what} must be an integer or {count} of them, not {value!r}")
    return sizes * (count // len(sizes))


def _window(stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    return Window(_sizes("stride", stride), _sizes("padding", padding, 4), _sizes("dilation", dilation))


def _quantization(what: str, dtype: str, scale: Any, zero_point: Any) -> Quantization:
    if dtype not in ("int8", "uint8"):
        raise GraphError(f"{what}: unsupported data type: {dtype}; quantised tensors are int8 or uint8")
    if not (isinstance(scale, Real) and 0 < Literal.of(float(scale)).value < np.inf):
        raise GraphError(f"{what}: the scale must be a positive number, not {scale!r}")
    if not (isinstance(zero_point, Integral) and np.iinfo(dtype).min <= int(zero_point) <= np.iinfo(dtype).max):
        raise GraphError(f"{what}: the zero point must be an integer within {dtype}, not {zero_point!r}")
    return Quantization(int(zero_point), Literal.of(float(scale)).value)


class OperatorGraphBuilder:
    """One root operator, and the element-wise operators after it, that run as one fused workload.

    With `chain=True` it takes several such layers, and fuses across them as a model's compiler does.

    Images are NHWC, and conv weights are (outputs, height, width, inputs per group). Every `add_op_…` returns
    its output, or writes to `dst` if that is given. One that breaks a rule raises `GraphError` and adds nothing.
    """

    def __init__(self, *, chain: bool = False) -> None:
        self._tensors: dict[str, TensorInfo] = {}
        self._is_chain = chain
        self._layers: list[Layer] = []
        self._kept: set[str] = set()
        self._weights: set[str] = set()

    def add_tensor(
        self,
        shape: Sequence[int],
        dtype: Any = "float32",
        *,
        name: str | None = None,
        constant: bool = False,
        scale: float | None = None,
        zero_point: int = 0,
    ) -> OpTensor:
        """An input. `constant` marks weights: they are prepared when they are given, and kept for later runs.

        With a `scale` it is quantised: operators read (value − zero_point) × scale, and give float32.
        """
        try:
            info = TensorInfo(tuple(map(operator.index, shape)), np.dtype(dtype).name)
        except TypeError as error:
            raise GraphError(f"add_tensor: {error}") from None
        if min(info.shape, default=1) < 1:
            raise GraphError(f"add_tensor: impossible shapes: every size of {info.shape} must be 1 or more")
        if scale is not None or zero_point:
            info = replace(info, quantization=_quantization("add_tensor", info.dtype, scale, zero_point))
        if name in self._tensors or ":" in (name or ""):
            raise GraphError(f"add_tensor: the name {name!r} is taken, or has a colon as only auxiliary tensors do")
        tensor = self._declare(name or self._new_name(), info)
        if constant:
            self._weights.add(tensor)
        return tensor

    def add_op_conv2d(
        self,
        src: str,
        weights: str,
        bias: str | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        dst: str | None = None,
    ) -> OpTensor:
        """`padding` is one number, (height, width) or (top, left, bottom, right)."""
        kind = DepthwiseConv if groups > 1 and self._info(src).shape[-1:] == (groups,) else Conv
        return self._add_with_bias(kind(_window(stride, padding, dilation), groups), [src, weights], bias, dst)

    def add_op_depthwise_conv2d(self, src: str, weights: str, bias: str | None = None, **settings: Any) -> OpTensor:
        """Weights are (channels × multiplier, height, width, 1). The settings are those of `add_op_conv2d`."""
        return self.add_op_conv2d(src, weights, bias, groups=(1, *self._info(src).shape)[-1], **settings)

    def add_op_conv2d_transpose(
        self,
        src: str,
        weights: str,
        bias: str | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        output_padding: Sizes = 0,
        dst: str | None = None,
    ) -> OpTensor:
        """Weights are (inputs, height, width, outputs per group)."""
        op = ConvTranspose(_window(stride, padding, dilation), groups, _sizes("output_padding", output_padding))
        return self._add_with_bias(op, [src, weights], bias, dst)

    def add_op_matmul(self, a: str, b: str, bias: str | None = None, *, dst: str | None = None) -> OpTensor:
        return self._add_with_bias(MatMul(), [a, b], bias, dst)

    def add_op_pool2d(
        self,
        src: str,
        kind: str,
        kernel: Sizes,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        count_padding: bool = False,
        dst: str | None = None,
    ) -> OpTensor:
        """`kind` is max or average."""
        op = Pool(kind, _sizes("kernel", kernel), _window(stride, padding, dilation), ceil_mode, count_padding)
        return self._add(op, [src], dst)

    def add_op_global_pool(self, src: str, kind: str = "average", *, dst: str | None = None) -> OpTensor:
        return self._add(Reduce(kind), [src], dst)

    def add_op_resize(
        self,
        src: str,
        size: Sizes,
        mode: str = "nearest",
        *,
        coordinates: str = "half_pixel",
        rounding: str = "round_prefer_floor",
        dst: str | None = None,
    ) -> OpTensor:
        return self._add(Resize(_sizes("size", size), mode, coordinates, rounding), [src], dst)

    def add_op_softmax(self, src: str, *, dst: str | None = None) -> OpTensor:
        return self._add(Softmax(), [src], dst)

    def add_op_layer_norm(
        self, src: str, scale: str, shift: str, epsilon: float = 1e-5, *, dst: str | None = None
    ) -> OpTensor:
        return self._add(LayerNorm(float(epsilon)), [src, scale, shift], dst)

    def add_op_concat(self, parts: Sequence[str], *, dst: str | None = None) -> OpTensor:
        return self._add(Concat(), parts, dst)

    def add_op_elementwise(self, name: str, *operands: Operand, dst: str | None = None) -> OpTensor:
        """Any simple operator by name, on tensors and numbers."""
        return self._add(Elementwise(name), operands, dst)

    def add_op_elementwise_add(self, a: Operand, b: Operand, *, dst: str | None = None) -> OpTensor:
        return self.add_op_elementwise("add", a, b, dst=dst)

    def add_op_cast(self, src: str, dtype: Any, *, dst: str | None = None) -> OpTensor:
        return self._add(Elementwise("cast", getattr(dtype, "__name__", str(dtype))), [src], dst)

    def add_op_quantize(
        self, src: str, scale: float, zero_point: int = 0, dtype: Any = "int8", *, dst: str | None = None
    ) -> OpTensor:
        """round(src / scale) + zero_point, saturated to int8 or uint8."""
        dtype = getattr(dtype, "__name__", str(dtype))
        return self._add(Quantize(_quantization("quantize", dtype, scale, zero_point), dtype), [src], dst)

    def add_op_dequantize(self, src: str, scale: float, zero_point: int = 0, *, dst: str | None = None) -> OpTensor:
        """(src − zero_point) × scale. A conv that reads it with quantised weights runs in integers."""
        return self._add(Dequantize(_quantization("dequantize", self._info(src).dtype, scale, zero_point)), [src], dst)

    def add_op_channel_shuffle(self, src: str, groups: int) -> OpTensor:
        """Interleaves so many equal groups of channels."""
        *pixels, channels = shape = self._info(src).shape or (0,)
        if not isinstance(groups, Integral) or groups < 1 or not channels or channels % groups:
            raise GraphError(f"channel_shuffle: impossible shapes: {self._info(src)} has no {groups!r} equal groups")
        sizes = math.prod(pixels), int(groups), channels // int(groups)
        return self._add_shuffle("channel_shuffle", src, sizes, (0, 2, 1), shape)

    def add_op_pixel_shuffle(self, src: str, factor: int) -> OpTensor:
        """Enlarges an image by moving channels into pixels, in PyTorch's order."""
        shape = self._info(src).shape
        if not isinstance(factor, Integral) or factor < 1 or len(shape) != 4 or shape[3] % factor**2:
            raise GraphError(f"pixel_shuffle: impossible shapes: {self._info(src)} cannot grow by {factor!r}")
        (batch, height, width, channels), r = shape, int(factor)
        sizes, result = (
            (batch * height, width, channels // r**2, r, r),
            (batch, height * r, width * r, channels // r**2),
        )
        return self._add_shuffle("pixel_shuffle", src, sizes, (0, 3, 1, 4, 2), result)

    def add_output(self, tensor: str) -> None:
        """Keeps a result that later operators read. Those that nothing reads are outputs anyway."""
        if tensor not in OperatorGraph(self._nodes()).results:
            raise GraphError(f"add_output: no operator of this graph gives {tensor!r}")
        self._kept.add(tensor)

    def force_conv2d_method(self, conv: str, method: str) -> None:
        """`conv` is what `add_op_conv2d` returned, and `method` is direct, indirect, gemm or winograd."""
        index, layer = self._layer_of("force_conv2d_method", conv)
        if declined := check_method(layer.problem(self._tensors), method):
            raise GraphError(f"{layer.root.op.name}: {declined.reason}")
        self._layers[index] = replace(layer, forced_method=method)

    def force_fusion(self, tensor: str, fused: bool = True) -> None:
        """Overrules the cost model on whether the layer that gives `tensor` shares a kernel with the layer before.

        If it cannot, `build` says why.
        """
        index, layer = self._layer_of("force_fusion", tensor)
        self._layers[index] = replace(layer, forced_link=bool(fused))

    def validate(self, name: str | None = None, *operands: Any, **settings: Any) -> None:
        """Raises `GraphError` unless the graph can be built.

        With a name, as in `validate("conv2d", x, w, stride=2)`, it checks that call of `add_op_…` and adds nothing.
        """
        if name is None:
            if not self._layers:
                raise GraphError("no root: the graph has no operator")
            return
        if not hasattr(self, f"add_op_{name}"):
            raise GraphError(f"{name}: unknown operator: there is no add_op_{name}")
        getattr(self._copy(), f"add_op_{name}")(*operands, **settings)

    def build(
        self, target: TargetLike = "cpu", *, device: int | str | None = None, threads: int | None = None
    ) -> RunnableWorkload:
        """The workload for a target. Its kernels are compiled when it first runs."""
        self.validate()
        whole, layers = OperatorGraph(self._nodes()), list[Layer]()
        read = {name for node in whole.nodes for name in node.tensors}
        outputs = tuple(x.output for x in whole.nodes if x.output not in read or x.output in self._kept)
        for layer in self._layers:  # the passes remove the stores that nothing reads
            layers.append(
                layer if isinstance(layer, Shuffle) else replace(layer, outputs=tuple(x.output for x in layer.nodes))
            )
        module, graph = as_function(layers, self._tensors, whole.inputs, self._weights, outputs)
        compilation = Compilation(module, resolve_options(target, device=device))
        compilation.regions = [graph]
        (workload,) = compilation.run("fuse_epilogues", "lower").regions
        return RunnableWorkload(
            **vars(workload), outputs=outputs, compilation=compilation, device=device, threads=threads
        )

    def _nodes(self) -> tuple[Node, ...]:
        """All the operators. A shuffle counts as a copy."""
        return tuple(
            node
            for layer in self._layers
            for node in ([Node(Copy(), (layer.source,), layer.output)] if isinstance(layer, Shuffle) else layer.nodes)
        )

    def _layer_of(self, what: str, tensor: str) -> tuple[int, OperatorGraph]:
        for index, layer in enumerate(self._layers):
            if isinstance(layer, OperatorGraph) and tensor in layer.results:
                return index, layer
        raise GraphError(f"{what}: no operator of this graph gives {tensor!r}")

    def _copy(self) -> "OperatorGraphBuilder":
        builder = copy.copy(self)
        builder._tensors, builder._layers = dict(self._tensors), list(self._layers)
        return builder

    def _new_name(self) -> str:
        return next(name for i in range(len(self._tensors) + 1) if (name := f"t{i}") not in self._tensors)

    def _declare(self, name: str, info: TensorInfo) -> OpTensor:
        tensor = OpTensor(name)
        tensor.info = self._tensors[name] = info
        return tensor

    def _info(self, tensor: object) -> TensorInfo:
        info = self._tensors.get(tensor) if isinstance(tensor, str) else None
        if info is None or getattr(tensor, "info", info) is not info:
            raise GraphError(f"{tensor!r} is not a tensor of this graph")
        return info

    def _add(self, op: Operator, operands: Sequence[Operand], dst: str | None) -> OpTensor:
        inputs: list[str | Literal] = []
        for operand in operands:
            if isinstance(operand, Real) and isinstance(op, Elementwise) and not op.to:
                inputs.append(Literal.of(float(operand)))
            else:
                self._info(operand)
                inputs.append(str(operand))
        node = Node(op, tuple(inputs), self._new_name() if dst is None else str(dst))
        last = self._layers[-1] if self._layers else None
        host = last if isinstance(last, OperatorGraph) else OperatorGraph()
        if self._is_chain and isinstance(host.check(node, self._tensors), Declined):
            host = OperatorGraph()
        output = OperatorGraph(self._nodes()).check_names(node) or host.check(node, self._tensors)
        if isinstance(output, Declined):
            raise GraphError(f"{op.name}: {output.reason}")
        if dst is not None and (self._info(dst) != output or dst in self._weights):
            raise GraphError(
                f"{op.name}: impossible shapes: it gives {output}, so dst must be such a tensor, and not constant"
            )
        self._layers[len(self._layers) - bool(host.nodes) :] = [replace(host, nodes=(*host.nodes, node))]
        return self._declare(node.output, output if dst is None else self._info(dst))

    def _add_shuffle(self, what: str, src: str, sizes: Shape, order: tuple[int, ...], shape: Shape) -> OpTensor:
        info = self._info(src)
        if not self._is_chain:
            raise GraphError(f"{what}: it changes the execution space, so it needs OperatorGraph(chain=True)")
        if info.quantization or src in self._weights:
            raise GraphError(f"{what}: its input must be neither constant nor declared with a scale")
        self._layers.append(Shuffle(str(src), name := self._new_name(), sizes, order))
        return self._declare(name, TensorInfo(shape, info.dtype))

    def _add_with_bias(self, op: Operator, operands: Sequence[str], bias: str | None, dst: str | None) -> OpTensor:
        if bias is None:
            return self._add(op, operands, dst)
        for graph in (self._copy(), self):  # the copy first, so that a refused bias leaves no root behind
            result = graph.add_op_elementwise_add(graph._add(op, operands, None), bias, dst=dst)
        return result
