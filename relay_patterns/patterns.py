"""The pattern table: which Relax calls are which of our operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import ir, tirx
from tvm.relax.dpl import DFPattern, is_op, wildcard

from tvm_acl_fusion.relay_patterns.blocks import (
    Expr,
    data_of,
    dtype_of,
    ints,
    is_constant,
    known_shape,
    op_name,
    shape_of,
)
from tvm_acl_fusion.schedules.ops import (
    Concat,
    Conv2d,
    ConvTranspose2d,
    Declined,
    DepthwiseConv2d,
    Dequantize,
    Elementwise,
    LayerNorm,
    Literal,
    MatMul,
    Operator,
    Pool2d,
    Quantization,
    Quantize,
    Reduce,
    Resize,
    Softmax,
    Window,
)


@dataclass(frozen=True)
class Weights:
    """Weights whose axes lie in memory in another `order` than the operator's. Packing reads any order."""

    data: Expr
    order: tuple[int, ...]


Matched = tuple[Operator, Sequence[Expr | Weights | Literal]]


@dataclass(frozen=True)
class Pattern:
    pattern: DFPattern
    read: Callable[[Expr], Matched | Declined]
    needs: str  # what the pattern asks beyond the operator's name


def _pair(values: Expr) -> Any:
    return ints(values)


def _window(call: Expr) -> Window:
    return Window(_pair(call.attrs.strides), _pair(call.attrs.padding), _pair(call.attrs.dilation))


def _weights(call: Expr, axes: str) -> Weights | Expr:
    order = tuple(axes.index(axis) for axis in call.attrs.kernel_layout)
    return call.args[1] if order == (0, 1, 2, 3) else Weights(call.args[1], order)


def _conv(call: Expr) -> Matched | Declined:
    if len(call.attrs.kernel_layout) != 4:
        return Declined("its weights are already tiled")
    groups = int(call.attrs.groups)
    kind = DepthwiseConv2d if 1 < groups == known_shape(call.args[0])[3] else Conv2d
    return kind(_window(call), groups), [call.args[0], _weights(call, "OHWI")]


def _conv_transpose(call: Expr) -> Matched | Declined:
    if len(call.attrs.kernel_layout) != 4:
        return Declined("its weights are already tiled")
    op = ConvTranspose2d(_window(call), int(call.attrs.groups), _pair(call.attrs.output_padding))
    return op, [call.args[0], _weights(call, "IHWO")]


def _pool(call: Expr) -> Matched:
    kind, attrs = "max" if op_name(call) == "nn.max_pool2d" else "average", call.attrs
    count_padding = kind == "average" and bool(attrs.count_include_pad)
    return Pool2d(kind, _pair(attrs.pool_size), _window(call), bool(attrs.ceil_mode), count_padding), call.args


def _reduce(call: Expr) -> Matched | Declined:
    if call.attrs.axis is None:
        return Declined("it reduces a whole tensor")
    axes = tuple(sorted(axis % call.args[0].ty.ndim for axis in ints(call.attrs.axis)))
    return Reduce(str(op_name(call)).replace("mean", "average"), axes), call.args


def _resize(call: Expr) -> Matched:
    attrs, size = call.attrs, (known_shape(call)[1], known_shape(call)[2])
    if attrs.method == "nearest_neighbor":
        return Resize(
            size, "nearest", str(attrs.coordinate_transformation_mode), str(attrs.rounding_method)
        ), call.args[:1]
    return Resize(size, str(attrs.method), str(attrs.coordinate_transformation_mode)), call.args[:1]


def _on_last_axis(call: Expr, axes: Sequence[int | None], matched: Matched) -> Matched | Declined:
    return matched if tuple(axes) in [(-1,), (call.ty.ndim - 1,)] else Declined("its axis is not the last in memory")


def _layer_norm(call: Expr) -> Matched | Declined:
    if not (call.attrs.center and call.attrs.scale):
        return Declined("it has no scale or no shift")
    return _on_last_axis(call, ints(call.attrs.axes), (LayerNorm(float(call.attrs.epsilon)), call.args))


def _concat(call: Expr) -> Matched | Declined:
    if not isinstance(call.args[0], ir.Tuple):
        return Declined("its parts are not known")
    return _on_last_axis(call, [call.attrs.axis], (Concat(), list(call.args[0].fields)))


def _clip(call: Expr) -> Matched | Declined:
    if not all(isinstance(bound, tirx.IntImm | tirx.FloatImm) for bound in call.args[1:]):
        return Declined("its bounds are not constants")
    return Elementwise("clamp"), [call.args[0], *(Literal.of(bound.value) for bound in call.args[1:])]


def _softplus(call: Expr) -> Matched | Declined:
    if call.attrs.beta != 1 or call.attrs.threshold < 17:  # from 17 on, softplus(x) is x in float32
        return Declined("its beta or threshold is unusual")
    return Elementwise("softplus"), call.args


def _quantization(call: Expr) -> Matched | Declined:
    if not all(is_constant(x) and shape_of(x) == () for x in call.args[1:]):
        return Declined("its scale and zero point are not scalar constants")
    scale, zero = (data_of(x).item() for x in call.args[1:])
    is_quantize = op_name(call) == "quantize"
    real, integer = (
        (dtype_of(call.args[0]), dtype_of(call)) if is_quantize else (dtype_of(call), dtype_of(call.args[0]))
    )
    if real != "float32" or integer not in (("int8", "uint8") if is_quantize else Dequantize.accepts):
        return Declined("it does not convert between float32 and 8-bit integers")
    if not (0 < scale < math.inf and zero in range(np.iinfo(integer).min, np.iinfo(integer).max + 1)):
        return Declined("its scale is not positive, or its zero point is out of range")
    quantization = Quantization(int(zero), scale)
    return Quantize(quantization, integer) if is_quantize else Dequantize(quantization), call.args[:1]


def _simple(name: str, *literals: float) -> Callable[[Expr], Matched]:
    return lambda call: (Elementwise(name), [*call.args, *map(Literal.of, literals)])


_SAME_NAME = ("add", "abs", "round", "sqrt", "exp", "log", "erf", "tanh", "sigmoid", "where", "equal", "not_equal")
SIMPLE_OPERATORS: dict[str, Callable[[Expr], Matched | Declined]] = {
    **{name: _simple(name) for name in (*_SAME_NAME, "less", "less_equal", "greater", "greater_equal")},
    **{f"nn.{name}": _simple(name) for name in ("relu", "silu", "gelu", "gelu_tanh")},
    "subtract": _simple("sub"),
    "multiply": _simple("mul"),
    "divide": _simple("div"),
    "minimum": _simple("min"),
    "maximum": _simple("max"),
    "negative": _simple("neg"),
    "nn.relu6": _simple("clamp", 0, 6),
    "square": lambda call: (Elementwise("mul"), [call.args[0]] * 2),
    "nn.leakyrelu": lambda call: _simple("prelu", call.attrs.alpha)(call),
    "astype": lambda call: (Elementwise("cast", str(call.attrs.dtype)), call.args),
    "clip": _clip,
    "quantize": _quantization,
    "dequantize": _quantization,
    "nn.softplus": _softplus,
}


def _root(
    name: str, arity: int, read: Callable[[Expr], Matched | Declined], **attributes: object
) -> tuple[str, Pattern]:
    pattern = is_op(f"relax.{name}")(*(wildcard() for _ in range(arity)))
    needs = ", ".join(f"{key}={value}" for key, value in attributes.items())
    return name, Pattern(pattern.has_attr(attributes) if attributes else pattern, read, needs)


ROOTS = dict(
    [
        _root("nn.conv2d", 2, _conv, data_layout="NHWC", out_layout="NHWC"),
        _root("nn.conv2d_transpose", 2, _conv_transpose, data_layout="NHWC", out_layout="NHWC"),
        _root("nn.max_pool2d", 1, _pool, layout="NHWC", out_layout="NHWC"),
        _root("nn.avg_pool2d", 1, _pool, layout="NHWC", out_layout="NHWC"),
        _root("image.resize2d", 2, _resize, layout="NHWC"),
        *(_root(name, 1, _reduce, keepdims=True) for name in ("mean", "max", "sum")),
        _root("matmul", 2, lambda call: (MatMul(), call.args)),
        _root("nn.softmax", 1, lambda call: _on_last_axis(call, [call.attrs.axis], (Softmax(), call.args))),
        _root("nn.layer_norm", 3, _layer_norm),
        _root("concat", 1, _concat),
    ]
)


def match_call(call: Expr) -> Matched | Declined:
    """The operator and operands of a call whose tensors are all of known size."""
    name = str(op_name(call))
    if name in SIMPLE_OPERATORS:
        return SIMPLE_OPERATORS[name](call)
    if name not in ROOTS:
        return Declined("no fused kernel computes it")
    root = ROOTS[name]
    return root.read(call) if root.pattern.match(call) else Declined(f"its kernel needs floats and {root.needs}")
