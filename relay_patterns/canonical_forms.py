"""Rewrites a block into the forms that the pattern table knows, and folds pads and scales into convs."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.dpl import DFPattern, is_const, is_op, wildcard

from tvm_acl_fusion.relay_patterns.blocks import (
    Expr,
    Writer,
    attributes,
    constant,
    count_uses,
    data_of,
    dtype_of,
    has_symbolic_shape,
    ints,
    is_constant,
    is_float,
    is_output,
    op_name,
    permutation_of,
    shape_of,
    traced,
    with_args,
)
from tvm_acl_fusion.relay_patterns.norms import spelled_out_norm, standardized_groups
from tvm_acl_fusion.schedules.ops import is_symbolic

RESHAPES = ("reshape", "squeeze", "expand_dims", "flatten")
_MOST_PARTS = 48  # of one concat
_MOST_SYMBOLIC_PARTS = 12  # their sizes are arguments too

_WEIGHTS, _BIAS, _CONSTANT = is_const(), is_const(), is_const()
_CONV = (is_op("relax.nn.conv2d") | is_op("relax.nn.conv3d"))(wildcard(), _WEIGHTS)
_CONV_ADD = is_op("relax.add")(_CONV, _BIAS)
_PAD = is_op("relax.nn.pad")(wildcard())

Match = Mapping[DFPattern, Expr]


class _Rewriter(Writer):
    def __init__(self, block: relax.DataflowBlock) -> None:
        super().__init__()
        self._uses = count_uses(block)

    def rewrite(self, expr: Expr, var: relax.Var | None = None) -> Expr:
        """Emits `expr` in its canonical form. Returns its variable, or the constant that it folds to."""
        name = op_name(expr)
        if name:
            expr = self._normalize(with_args(expr, [self._folded(arg) for arg in expr.args]))
        for pattern, rule in _RULES.get(name or type(expr).__name__, []):
            match = {} if pattern is None else self.match(pattern, expr)
            if match is not None and (better := rule(self, expr, match)) is not None:
                return self.rewrite(better, var)
        if var is None and is_constant(expr):
            return expr
        return self.emit(expr, var)

    def _folded(self, arg: Expr) -> Expr:
        value = self.value_of(arg)
        if isinstance(value, ir.Tuple):
            return ir.Tuple([self._folded(field) for field in value.fields])
        if isinstance(value, relax.Var) and not value.same_as(arg):
            return self._folded(value)  # another name for the same tensor
        return value if isinstance(value, ir.GenericConst) else arg

    def is_private(self, call: Expr) -> bool:
        """Whether nothing else reads the variables that this call reads."""
        return all(self._uses[arg] <= 1 and not is_output(arg) for arg in call.args if isinstance(arg, relax.Var))


def _fold_rearrangement(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    if (shape := shape_of(call)) is None or is_symbolic(*shape):
        return None
    cast = writer.value_of(call.args[0])
    is_cast = op_name(cast) in ("astype", "dequantize") and all(shape_of(x) == () for x in cast.args[1:])
    if is_cast and is_constant(cast.args[0]):  # quantised weights stay integers
        return with_args(cast, [writer.rewrite(with_args(call, [cast.args[0], *call.args[1:]])), *cast.args[1:]])
    if not is_constant(call.args[0]):
        return None
    data = data_of(call.args[0])
    if op_name(call) in RESHAPES:
        return constant(data.reshape(shape))
    return constant(data.transpose(permutation_of(call)))


def _per_channel(conv: Expr, factor: Expr) -> np.ndarray | None:
    """A finite constant as one value for each of the conv's output channels, if it is that."""
    values, shape = data_of(factor), shape_of(conv)
    if shape is None or values.ndim > len(shape) or dtype_of(conv) != "float32":
        return None
    axis = conv.attrs.out_layout.index("C")
    if (*[1] * len(shape), *values.shape)[axis - len(shape)] != values.size or values.size not in (1, shape[axis]):
        return None
    return values.reshape(-1) if np.isfinite(values).all() else None


def _scale_weights(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    """conv(x, w) × s = conv(x, w × s)"""
    conv, scale = match[_CONV], _per_channel(match[_CONV], match[_CONSTANT])
    if scale is None or not writer.is_private(call):
        return None
    weights = data_of(match[_WEIGHTS]) * scale.reshape([-1 if c == "O" else 1 for c in conv.attrs.kernel_layout])
    return traced(with_args(conv, [conv.args[0], constant(weights)]), conv, call)


def _move_bias_last(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    """(conv + b) × s = conv × s + b × s,  and  (conv + b) + c = conv + (b + c)"""
    conv, add, other = match[_CONV], match[_CONV_ADD], match[_CONSTANT]
    per_channel = all(_per_channel(conv, match[pattern]) is not None for pattern in (_BIAS, _CONSTANT))
    if not (per_channel and writer.is_private(call) and writer.is_private(add)):
        return None
    result, bias = next(arg for arg in add.args if isinstance(arg, relax.Var)), data_of(match[_BIAS])
    if op_name(call) == "add":
        return traced(R.add(result, constant(bias + data_of(other))), add, call)
    scaled = writer.rewrite(traced(R.multiply(result, other), call))
    return traced(R.add(scaled, constant(bias * data_of(other))), add)


_CONV_ATTRIBUTES = ("strides", "dilation", "groups", "data_layout", "kernel_layout", "out_layout", "out_dtype")
_POOL_ATTRIBUTES = ("pool_size", "strides", "dilation", "ceil_mode", "count_include_pad", "layout", "out_layout")


def window_attributes(call: Expr) -> dict[str, Expr]:
    name = str(op_name(call))
    names = _POOL_ATTRIBUTES if "pool" in name else _CONV_ATTRIBUTES
    return attributes(call, *names, "padding", *(["output_padding"] if name.endswith("transpose") else []))


def _absorb_pad(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    """Zeros around the image become the padding of the conv or average that reads it."""
    pad, settings, name = match[_PAD], window_attributes(call), str(op_name(call))
    layout, widths = settings.get("layout") or settings["data_layout"], ints(pad.attrs.pad_width)
    axes = [layout.index(axis) for axis in "DHW" if axis in layout]
    padding = [widths[2 * axis + side] for side in (0, 1) for axis in axes]
    if pad.attrs.pad_mode != "constant" or pad.attrs.pad_value != 0 or min(widths) < 0 or sum(padding) != sum(widths):
        return None
    if "pool" in name:
        if settings["ceil_mode"] or (any(settings["padding"]) and not settings["count_include_pad"]):
            return None
        settings["count_include_pad"] = True
    settings["padding"] = [int(own) + more for own, more in zip(settings["padding"], padding, strict=True)]
    return traced(getattr(R.nn, name.removeprefix("nn."))(pad.args[0], *call.args[1:], **settings), pad, call)


def _to_two_dimensions(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    """A 1-D conv or pool is a 2-D one on an image one pixel high."""
    settings, shape = window_attributes(call), shape_of(call)
    if shape is None or not is_float(call) or any(shape_of(arg) is None for arg in call.args):
        return None
    args = []
    for arg, layout in zip(call.args, [name for name in settings if name.endswith("layout")], strict=False):
        args.append(writer.rewrite(traced(R.expand_dims(arg, settings[layout].index("W")), call)))
    for name, value in settings.items():
        if name.endswith("layout"):
            settings[name] = value.replace("W", "HW")
        elif name == "padding":
            settings[name] = [0, value[0], 0, value[1]]
        elif name in ("strides", "dilation", "pool_size", "output_padding"):
            settings[name] = [int(name != "output_padding"), value[0]]
    operator = getattr(R.nn, str(op_name(call)).removeprefix("nn.").replace("1d", "2d"))
    return traced(R.reshape(writer.rewrite(traced(operator(*args, **settings), call)), shape), call)


def _global_average(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    layout, size = call.attrs.layout, call.attrs.output_size
    if size is None or ints(size) != (1, 1) or call.attrs.out_layout != layout:
        return None
    return traced(R.mean(call.args[0], [layout.index("H"), layout.index("W")], keepdims=True), call)


def _expand_prelu(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    x, shape, slopes = call.args[0], shape_of(call), shape_of(call.args[1])
    if shape is None or slopes is None:
        return None
    along_axis = [math.prod(slopes), *[1] * (len(shape) - 1 - call.attrs.axis % len(shape))]
    slope = writer.rewrite(traced(R.reshape(call.args[1], along_axis), call))
    negative = writer.rewrite(traced(R.less(x, relax.const(0, dtype_of(x))), call))
    return traced(R.where(negative, writer.rewrite(traced(R.multiply(x, slope), call)), x), call)


def _take_field(writer: _Rewriter, item: Expr, match: Match) -> Expr | None:
    """A part of a split is a slice, and the result of a batch norm with constant statistics a scale and a shift."""
    call = writer.value_of(item.tuple_value)
    if op_name(call) == "split" and shape_of(item) is not None and (shape := shape_of(call.args[0])):
        axis = call.attrs.axis % len(shape)
        if is_symbolic(shape[axis]):
            return None
        sizes = [int(field.shape.values[axis]) for field in call.ty.fields[: item.index + 1]]
        return traced(R.strided_slice(call.args[0], [axis], [sum(sizes[:-1])], [sum(sizes)]), call)
    if op_name(call) != "nn.batch_norm" or item.index != 0 or call.attrs.training:
        return None
    x, statistics = call.args[0], call.args[1:]
    if not all(map(is_constant, statistics)):
        return None
    along_axis = [-1] + [1] * (x.ty.ndim - 1 - call.attrs.axis % x.ty.ndim)
    gamma, beta, mean, variance = (data_of(arg).astype("float64").reshape(along_axis) for arg in statistics)
    scale = (gamma if call.attrs.scale else 1) / np.sqrt(variance + call.attrs.epsilon)
    shift = (beta if call.attrs.center else 0) - mean * scale
    scaled = writer.rewrite(traced(R.multiply(x, constant(scale.astype(dtype_of(x)))), call))
    return traced(R.add(scaled, constant(shift.astype(dtype_of(x)))), call)


def _norm(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    return spelled_out_norm(writer, call, writer.rewrite)


def _split_group_norm(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    """Its scale and its shift become element-wise operators."""
    (x, gamma, beta), attrs, shape = call.args, call.attrs, shape_of(call)
    is_image = shape and attrs.channel_axis == 1 and ints(attrs.axes) == tuple(range(2, len(shape)))
    if not (shape and is_image and attrs.center and attrs.scale and dtype_of(x) == "float32") or is_symbolic(shape[1]):
        return None
    gamma, beta = (writer.rewrite(R.reshape(x, [shape[1], *[1] * (len(shape) - 2)])) for x in (gamma, beta))
    standard = writer.rewrite(traced(standardized_groups(x, attrs.num_groups, attrs.epsilon), call))
    return traced(R.add(writer.rewrite(traced(R.multiply(standard, gamma), call)), beta), call)


def _undo_reshape(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    first = writer.value_of(call.args[0])
    is_inverse = (
        op_name(first) == "reshape" and shape_of(call) is not None and shape_of(first.args[0]) == shape_of(call)
    )
    return first.args[0] if is_inverse and not is_constant(first.args[0]) else None


def _concat_in_parts(writer: _Rewriter, call: Expr, match: Match) -> Expr | None:
    """OpenCL promises a kernel only 128 arguments."""
    parts = list(call.args[0].fields) if isinstance(call.args[0], ir.Tuple) else []
    most = _MOST_SYMBOLIC_PARTS if has_symbolic_shape(call) else _MOST_PARTS
    if len(parts) <= most or call.attrs.axis is None:
        return None
    runs = [parts[first : first + most] for first in range(0, len(parts), most)]
    return traced(
        R.concat([writer.rewrite(traced(R.concat(run, call.attrs.axis), call)) for run in runs], call.attrs.axis), call
    )


Rule = tuple[DFPattern | None, Callable[[_Rewriter, Expr, Match], Expr | None]]


def _padded(name: str) -> Rule:
    weights = [wildcard()] if "conv" in name else []
    return is_op(f"relax.{name}")(_PAD, *weights), _absorb_pad


# By the last operator of the pattern. The first rule that gives a result wins, and its result is rewritten in turn.
_RULES: dict[str, list[Rule]] = {
    **{name: [(None, _fold_rearrangement)] for name in (*RESHAPES, "permute_dims")},
    **{name: [_padded(name)] for name in ("nn.conv2d", "nn.avg_pool2d", "nn.conv3d", "nn.avg_pool3d")},
    **{name: [_padded(name), (None, _to_two_dimensions)] for name in ("nn.conv1d", "nn.avg_pool1d")},
    **{name: [(None, _to_two_dimensions)] for name in ("nn.conv1d_transpose", "nn.max_pool1d")},
    "reshape": [(None, _fold_rearrangement), (None, _undo_reshape)],
    "nn.group_norm": [(None, _split_group_norm)],
    "divide": [(None, _norm)],
    "multiply": [
        (None, _norm),
        (is_op("relax.multiply")(_CONV, _CONSTANT), _scale_weights),
        (is_op("relax.multiply")(_CONV_ADD, _CONSTANT), _move_bias_last),
    ],
    "add": [(is_op("relax.add")(_CONV_ADD, _CONSTANT), _move_bias_last)],
    "nn.adaptive_avg_pool2d": [(None, _global_average)],
    "concat": [(None, _concat_in_parts)],
    "nn.prelu": [(None, _expand_prelu)],
    "TupleGetItem": [(None, _take_field)],
}


def canonicalize(block: relax.DataflowBlock) -> relax.DataflowBlock:
    writer = _Rewriter(block)
    for binding in block.bindings:
        if isinstance(binding, relax.VarBinding):
            with np.errstate(all="ignore"):  # folded weights overflow just where the results would
                writer.rewrite(binding.value, binding.var)
        else:
            writer.keep(binding)
    return writer.finish()
