"""Layout propagation, which keeps activations channels-last from the first conv to the last.

Each tensor is tracked together with its layout. Transposes are tracked, not run. Layout-agnostic operators adopt the
layout of their operand, and data moves only where an operator needs a layout that does not exist yet.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import ir, relax
from tvm.relax import op as R

from tvm_acl_fusion.relay_patterns.blocks import (
    Expr,
    Writer,
    attributes,
    constant,
    data_of,
    dtype_of,
    ints,
    is_constant,
    is_float,
    is_output,
    known_shape,
    op_name,
    permutation_of,
    reads,
    shape_of,
    tensor_of,
    tensor_shapes,
    traced,
    with_args,
)
from tvm_acl_fusion.relay_patterns.canonical_forms import RESHAPES, window_attributes
from tvm_acl_fusion.relay_patterns.patterns import SIMPLE_OPERATORS
from tvm_acl_fusion.schedules.ops import Shape, typical

# For each axis in memory, the model's axis that it holds, or None for one more of size 1.
# Axes of size 1 need not appear.
Axes = tuple[int | None, ...]


@dataclass(frozen=True)
class _LaidOut:
    data: Expr
    axes: Axes


def _sizes(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis is None else shape[axis] for axis in axes)


def _non_unit_axes(shape: Shape, axes: Sequence[int | None]) -> list[int]:
    return [axis for axis in axes if axis is not None and shape[axis] != 1]


class _Propagator(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.laid_out: dict[relax.Var, _LaidOut] = {}
        self.positions: dict[Expr, int] = {}
        self._made: dict[tuple[Expr, Shape, Shape], Expr] = {}

    def keep(self, binding: relax.Binding) -> None:
        self.positions[binding.var] = len(self.bindings)
        super().keep(binding)

    def find(self, expr: Expr) -> _LaidOut:
        return self.laid_out.get(expr) or _LaidOut(expr, tuple(range(len(known_shape(expr)))))

    def in_layout(self, expr: Expr, axes: Axes, reader: Expr) -> Expr:
        """The data of `expr` in the layout `axes`."""
        laid_out, shape = self.find(expr), known_shape(expr)
        # First the wanted rank with the non-unit axes in their present order, then the wanted order.
        present, wanted = _non_unit_axes(shape, laid_out.axes), _non_unit_axes(shape, axes)
        positions = [i for i, axis in enumerate(axes) if axis in wanted]
        before, order = list(axes), list(range(len(axes)))
        for position, axis in zip(positions, present, strict=True):
            before[position] = axis
            order[axes.index(axis)] = position
        data, sizes = laid_out.data, _sizes(shape, tuple(before))
        if sizes == known_shape(data) and present == wanted:
            return data
        if is_constant(data):
            return constant(data_of(data).reshape(sizes).transpose(order))
        key = (data, sizes, tuple(order))
        if key not in self._made:
            data = data if sizes == known_shape(data) else self.emit(traced(R.reshape(data, sizes), reader))
            self._made[key] = data if present == wanted else self.emit(traced(R.permute_dims(data, order), reader))
        return self._made[key]

    def restore(self, var: relax.Var, reader: Expr) -> None:
        """Binds the model's own variable, for a reader that knows nothing of layouts."""
        if var in self.laid_out and var not in self.values:
            self.emit(self.in_layout(var, tuple(range(len(known_shape(var)))), reader), var)

    def layout_with(self, expr: Expr, needed: Sequence[int]) -> Axes:
        """The present layout of `expr` if it has all these axes, or else the model's."""
        axes = self.find(expr).axes
        return axes if set(needed) <= set(axes) else tuple(range(len(known_shape(expr))))

    def result(self, new: Expr, old: Expr, axes: Axes) -> _LaidOut:
        var = relax.DataflowVar("v", tensor_of(_sizes(known_shape(old), axes), dtype_of(old)))
        return _LaidOut(self.emit(traced(new, old), var), axes)


def _windowed(writer: _Propagator, call: Expr) -> _LaidOut | None:
    """Convs, pools and resize: these are what make the data channels-last."""
    name, x = str(op_name(call)), call.args[0]
    if name == "image.resize2d":
        kept = ("method", "coordinate_transformation_mode", "rounding_method", "cubic_alpha", "cubic_exclude")
        settings = attributes(call, *kept, "extrapolation_value", "out_dtype", "layout")
        settings["roi"] = [bound.value for bound in call.attrs.roi]
        operator = R.image.resize2d
    else:
        settings, operator = window_attributes(call), getattr(R.nn, name.removeprefix("nn."))
    wanted = "NDHWC" if "3d" in name else "NHWC"
    layouts = {key: str(value) for key, value in settings.items() if key in ("layout", "data_layout", "out_layout")}
    if len(set(layouts.values())) > 1 or not is_float(x) or len(layout := layouts.popitem()[1]) != len(wanted):
        return None
    axes = tuple(map(layout.index, wanted))
    settings |= {key: wanted for key in ("layout", "data_layout", "out_layout") if key in settings}
    for arg in call.args[1:]:
        writer.restore(arg, call)
    return writer.result(operator(writer.in_layout(x, axes, call), *call.args[1:], **settings), call, axes)


def _elementwise(writer: _Propagator, call: Expr) -> _LaidOut | None:
    """Adopts the layout of its largest operand.

    Among equals it is one that is transposed, and then the latest, whose kernel can take this operator as an epilogue.
    """
    if op_name(call) in ("quantize", "dequantize") and any(map(shape_of, call.args[1:])):
        return None  # its parameters follow an axis, and do not broadcast
    shape = known_shape(call)
    tensors = [arg for arg in call.args if isinstance(arg.ty, relax.TensorType)]

    def shifted(axes: Axes, by: int) -> Axes:
        return tuple(None if axis is None or axis + by < 0 else axis + by for axis in axes)

    def weight(arg: Expr) -> tuple[bool, int, bool, int]:
        laid_out = writer.find(arg)
        order = _non_unit_axes(known_shape(arg), laid_out.axes)
        size = typical(math.prod(known_shape(arg)))
        return not is_constant(arg), size, order != sorted(order), writer.positions.get(laid_out.data, -1)

    lead = max(tensors, key=weight)
    axes = shifted(writer.find(lead).axes, len(shape) - len(known_shape(lead)))
    if not set(_non_unit_axes(shape, range(len(shape)))) <= set(axes):
        axes = tuple(range(len(shape)))
    args = [
        writer.in_layout(arg, shifted(axes, len(known_shape(arg)) - len(shape)), call) if shape_of(arg) else arg
        for arg in call.args
    ]
    for arg in args:
        writer.restore(arg, call)
    return writer.result(with_args(call, args), call, axes)


def _transpose(writer: _Propagator, call: Expr) -> _LaidOut:
    order, laid_out = permutation_of(call), writer.find(call.args[0])
    return _LaidOut(laid_out.data, tuple(None if axis is None else order.index(axis) for axis in laid_out.axes))


def _common_cuts(before: Shape, after: Shape) -> list[tuple[int, int]]:
    """Where both shapes can be cut so that the parts hold the same elements, with their starts and ends.

    The totals are equal, though that of symbolic shapes may be known only from a run-time check.
    """
    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(before)), range(1, len(after))):
        is_even = math.prod(before[:i]) == math.prod(after[:j]) or math.prod(before[i:]) == math.prod(after[j:])
        if is_even and i > cuts[-1][0] and j > cuts[-1][1]:
            cuts.append((i, j))
    return [*cuts, (len(before), len(after))]


def _reshape(writer: _Propagator, call: Expr) -> _LaidOut | None:
    """Pairs up runs of axes that hold the same elements before and after, and keeps the runs in their present order."""
    x = call.args[0]
    before, after, laid_out = known_shape(x), known_shape(call), writer.find(x)
    old, new = _non_unit_axes(before, range(len(before))), _non_unit_axes(after, range(len(after)))
    if len(old) == len(new) and _sizes(before, tuple(old)) == _sizes(after, tuple(new)):
        renamed: dict[int | None, int] = dict(zip(old, new, strict=True))
        return _LaidOut(laid_out.data, tuple(renamed.get(axis) for axis in laid_out.axes))
    if not (old and new):
        return None
    cuts = _common_cuts(_sizes(before, tuple(old)), _sizes(after, tuple(new)))
    runs = [(old[first[0] : last[0]], new[first[1] : last[1]]) for first, last in itertools.pairwise(cuts)]
    runs.sort(key=lambda run: laid_out.axes.index(run[0][-1]))
    source, axes = (tuple(axis for run in runs for axis in run[side]) for side in (0, 1))
    # With its axes of size 1 in front, the result has the rank that the model's next operator wants.
    axes = (*(axis for axis, size in enumerate(after) if size == 1), *axes)
    return writer.result(R.reshape(writer.in_layout(x, source, call), _sizes(after, axes)), call, axes)


def _concat(writer: _Propagator, call: Expr) -> _LaidOut | None:
    if not isinstance(call.args[0], ir.Tuple) or call.attrs.axis is None:
        return None
    parts, shape = list(call.args[0].fields), known_shape(call)
    axis = call.attrs.axis % len(shape)
    lead = max(parts, key=lambda part: (not is_constant(part), typical(math.prod(known_shape(part)))))
    axes = writer.layout_with(lead, [axis])
    return writer.result(R.concat([writer.in_layout(part, axes, call) for part in parts], axes.index(axis)), call, axes)


def _on_rows(writer: _Propagator, call: Expr) -> _LaidOut | None:
    """Softmax and the norms over one axis need it last. They keep the order of the others."""
    name, (x, *parameters), attrs = str(op_name(call)), call.args, call.attrs
    used = [axis % x.ty.ndim for axis in ([attrs.axis] if name == "nn.softmax" else ints(attrs.axes))]
    if len(used) > 1:
        return None
    axes = (*(axis for axis in writer.layout_with(x, used) if axis not in used), *used)
    for parameter in parameters:
        writer.restore(parameter, call)
    settings = {"axis": -1} if name == "nn.softmax" else {"axes": [-1], **attributes(call, "epsilon")}
    settings |= attributes(call, "center", "scale") if name == "nn.layer_norm" else {}
    operator = getattr(R.nn, name.removeprefix("nn."))
    return writer.result(operator(writer.in_layout(x, axes, call), *parameters, **settings), call, axes)


def _group_norm(writer: _Propagator, call: Expr) -> _LaidOut | None:
    (x, *parameters), attrs, rank = call.args, call.attrs, call.ty.ndim
    spatial, channels = [axis % rank for axis in ints(attrs.axes)], attrs.channel_axis % rank
    if sorted([*spatial, channels]) != list(range(1, rank)) or not all(map(is_constant, parameters)):
        return None
    axes = (0, *(axis for axis in writer.layout_with(x, spatial) if axis in spatial), channels)
    settings = attributes(call, "num_groups", "epsilon", "center", "scale")
    new = R.nn.group_norm(
        writer.in_layout(x, axes, call), *parameters, channel_axis=rank - 1, axes=[*range(1, rank - 1)], **settings
    )
    return writer.result(new, call, axes)


def _along_axes(writer: _Propagator, call: Expr) -> _LaidOut | None:
    """Slices, pads and reductions work in any layout, once their axes are renumbered."""
    name, x = op_name(call), call.args[0]
    rank = len(known_shape(x))
    if name == "strided_slice":
        if not all(isinstance(arg, ir.Tuple) for arg in call.args[1:]):
            return None
        used = ints(call.args[1].fields)
    elif name == "nn.pad":
        widths = ints(call.attrs.pad_width)
        used = tuple(axis for axis in range(rank) if any(widths[2 * axis : 2 * axis + 2]))
    else:
        axis = call.attrs.axis
        used = tuple(range(rank)) if axis is None else ints(axis)
    used = tuple(axis % rank for axis in used)
    axes = writer.layout_with(x, used)
    if name == "nn.pad" and call.attrs.pad_mode != "constant" and rank in (4, 5) and min(used, default=0) > 1:
        axes = (0, *range(2, rank), 1)  # a conv is likely to follow, and can then pad as it loads
    data, moved = writer.in_layout(x, axes, call), [axes.index(axis) for axis in used]
    if name == "strided_slice":
        new = R.strided_slice(data, moved, *call.args[2:], assume_inbound=call.attrs.assume_inbound)
    elif name == "nn.pad":
        pairs = [width for axis in axes for width in ((0, 0) if axis is None else widths[2 * axis : 2 * axis + 2])]
        new = R.nn.pad(data, pairs, call.attrs.pad_mode, call.attrs.pad_value)
    elif not used:
        return None
    else:
        new = getattr(R, str(name))(data, sorted(moved), keepdims=True)
        if not call.attrs.keepdims:
            left: list[int | None] = [axis for axis in range(rank) if axis not in used]
            axes = tuple(left.index(axis) if axis in left else None for axis in axes)
    return writer.result(new, call, axes)


_WINDOWED = ("conv{}d", "conv{}d_transpose", "max_pool{}d", "avg_pool{}d")
_RULES: dict[str | None, Callable[[_Propagator, Expr], _LaidOut | None]] = {
    **{f"nn.{name}".format(rank): _windowed for name in _WINDOWED for rank in (2, 3)},
    "image.resize2d": _windowed,
    **dict.fromkeys(("nn.softmax", "nn.layer_norm", "nn.rms_norm"), _on_rows),
    "nn.group_norm": _group_norm,
    **dict.fromkeys(SIMPLE_OPERATORS, _elementwise),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("strided_slice", "nn.pad", "mean", "max", "min", "sum"), _along_axes),
    "permute_dims": _transpose,
    "concat": _concat,
}


def _is_regular(call: Expr) -> bool:
    """Whether its tensors are all of known size, and none is empty."""
    return all(shape is not None and 0 not in shape for shape in tensor_shapes(call)) and bool(shape_of(call))


def propagate_layout(block: relax.DataflowBlock, halves: set[Expr]) -> relax.DataflowBlock:
    """Adds to `halves` the rearranged forms of the variables in it."""
    writer = _Propagator()
    for binding in block.bindings:
        value, laid_out = binding.value, None
        if isinstance(binding, relax.VarBinding):
            if isinstance(value, relax.Var):
                laid_out = writer.laid_out.get(value)
            elif (rule := _RULES.get(op_name(value))) and _is_regular(value):
                laid_out = rule(writer, value)
        if laid_out is None:
            for var in reads(binding):
                writer.restore(var, value)
            writer.keep(binding)
        else:
            writer.laid_out[binding.var] = laid_out
            if binding.var in halves:
                halves.add(laid_out.data)
            if is_output(binding.var):
                writer.restore(binding.var, value)
    return writer.finish()
