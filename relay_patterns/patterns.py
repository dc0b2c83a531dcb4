"""The pattern table: which Relax calls are which of our operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from tvm import ir, relax, tirx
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
    Conv,
    ConvTranspose,
    Declined,
    DepthwiseConv,
    Dequantize,
    Elementwise,
    GroupNorm,
    LayerNorm,
    Literal,
    MatMul,
    Operator,
    Pool,
    Quantization,
    Quantize,
    Recurrent,
    Reduce,
    Resize,
    RmsNorm,
    Sample,
    Softmax,
    Window,
)

_OWN_OPERATORS: dict[str | None, type[Operator]] = {f"acl.{kind.__name__}": kind for kind in (Recurrent, Sample)}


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


def _window(call: Expr) -> Window:
    return Window(ints(call.attrs.strides), ints(call.attrs.padding), ints(call.attrs.dilation))


def _weights(call: Expr, first: str, last: str) -> Weights | Expr | Declined:
    """The operator has the spatial axes between these two."""
    axes, given = f"{first}{call.attrs.data_layout[1:-1]}{last}", str(call.attrs.kernel_layout)
    if len(given) != len(axes):
        return Declined("its weights are already tiled")
    return call.args[1] if given == axes else Weights(call.args[1], tuple(map(axes.index, given)))


def _conv(call: Expr) -> Matched | Declined:
    groups, weights = int(call.attrs.groups), _weights(call, "O", "I")
    kind = DepthwiseConv if 1 < groups == known_shape(call.args[0])[-1] else Conv
    return weights if isinstance(weights, Declined) else (kind(_window(call), groups), [call.args[0], weights])


def _conv_transpose(call: Expr) -> Matched | Declined:
    op = ConvTranspose(_window(call), int(call.attrs.groups), ints(call.attrs.output_padding))
    return weights if isinstance(weights := _weights(call, "I", "O"), Declined) else (op, [call.args[0], weights])


def _pool(call: Expr) -> Matched:
    kind, attrs = "max" if "max" in str(op_name(call)) else "average", call.attrs
    count_padding = kind == "average" and bool(attrs.count_include_pad)
    return Pool(kind, ints(attrs.pool_size), _window(call), bool(attrs.ceil_mode), count_padding), call.args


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


def _rms_norm(call: Expr) -> Matched | Declined:
    return _on_last_axis(call, ints(call.attrs.axes), (RmsNorm(float(call.attrs.epsilon)), call.args))


def _group_norm(call: Expr) -> Matched | Declined:
    attrs, last = call.attrs, call.ty.ndim - 1
    if attrs.center or attrs.scale or (attrs.channel_axis, ints(attrs.axes)) != (last, tuple(range(1, last))):
        return Declined("it does not standardise a channels-last image")
    return GroupNorm(int(attrs.num_groups), float(attrs.epsilon)), call.args[:1]


def own_call(op: Recurrent | Sample, operands: Sequence[Expr], result: ir.Type) -> Expr:
    """For an operator that Relax lacks: a call that only `match_call` knows."""
    settings = ir.StringImm(msgspec.json.encode(op).decode())
    return relax.call_pure_packed(f"acl.{type(op).__name__}", settings, *operands, ty_args=result)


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
    "isnan": lambda call: (Elementwise("not_equal"), [call.args[0]] * 2),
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


def _windowed(rank: int, layout: str) -> list[tuple[str, Pattern]]:
    return [
        _root(f"nn.conv{rank}d", 2, _conv, data_layout=layout, out_layout=layout),
        _root(f"nn.conv{rank}d_transpose", 2, _conv_transpose, data_layout=layout, out_layout=layout),
        *(_root(f"nn.{kind}_pool{rank}d", 1, _pool, layout=layout, out_layout=layout) for kind in ("max", "avg")),
    ]


ROOTS = dict(
    [
        *_windowed(2, "NHWC"),
        *_windowed(3, "NDHWC"),
        _root("image.resize2d", 2, _resize, layout="NHWC"),
        *(_root(name, 1, _reduce, keepdims=True) for name in ("mean", "max", "min", "sum")),
        _root("matmul", 2, lambda call: (MatMul(), call.args)),
        _root("nn.softmax", 1, lambda call: _on_last_axis(call, [call.attrs.axis], (Softmax(), call.args))),
        _root("nn.layer_norm", 3, _layer_norm),
        _root("nn.rms_norm", 2, _rms_norm),
        _root("nn.group_norm", 3, _group_norm),
        _root("concat", 1, _concat),
    ]
)


def match_call(call: Expr) -> Matched | Declined:
    """The operator and operands of a call whose tensors are all of known size."""
    name = str(op_name(call))
    if name in SIMPLE_OPERATORS:
        return SIMPLE_OPERATORS[name](call)
    if name == "call_pure_packed" and (kind := _OWN_OPERATORS.get(getattr(call.args[0], "global_symbol", None))):
        return msgspec.json.decode(str(call.args[1].value), type=kind), call.args[2:]
    if name not in ROOTS:
        return Declined("no fused kernel computes it")
    root = ROOTS[name]
    return root.read(call) if root.pattern.match(call) else Declined(f"its kernel needs floats and {root.needs}")
