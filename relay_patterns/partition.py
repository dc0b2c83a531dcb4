"""Partitions a dataflow block into the calls that match a pattern and the bindings that TVM lowers itself."""

from dataclasses import dataclass, replace

from tvm import ir, relax, tirx

from tvm_acl_fusion.relay_patterns.blocks import (
    Expr,
    data_of,
    dtype_of,
    ints,
    is_constant,
    known_shape,
    op_name,
    permutation_of,
    shape_of,
    tensor_shapes,
)
from tvm_acl_fusion.relay_patterns.canonical_forms import RESHAPES
from tvm_acl_fusion.relay_patterns.patterns import Weights, match_call
from tvm_acl_fusion.schedules.ops import ChannelView, Declined, Elementwise, Literal, Operator, TensorInfo, is_symbolic

_MOVEMENTS = (*RESHAPES, "permute_dims", "strided_slice")


@dataclass(frozen=True)
class Operand:
    data: Expr
    info: TensorInfo


@dataclass(frozen=True)
class Match:
    binding: relax.VarBinding
    op: Operator
    operands: list[Operand | Literal]


@dataclass(frozen=True)
class Unmatched:
    binding: relax.Binding
    reason: str | None = None  # given for an operator
    is_movement: bool = False  # whether it only rearranges one variable's elements, of whatever type
    view: TensorInfo | None = None  # its result as it lies within its operand, if a descriptor can say that


def info_of(expr: Expr) -> TensorInfo:
    return TensorInfo(known_shape(expr), dtype_of(expr))


def _operand(operand: Expr, op: Operator) -> Operand | Literal:
    if isinstance(operand, Literal):
        return operand
    if isinstance(operand, Weights):
        stored = info_of(operand.data)
        shape = tuple(stored.shape[operand.order.index(axis)] for axis in range(len(operand.order)))
        return Operand(operand.data, replace(stored, shape=shape, order=operand.order))
    if isinstance(op, Elementwise) and not op.to and is_constant(operand) and info_of(operand) == TensorInfo(()):
        return Literal.of(data_of(operand).item())
    return Operand(operand, info_of(operand))


def _classify(binding: relax.Binding) -> Match | Unmatched:
    call, name = binding.value, op_name(binding.value)
    if not (isinstance(binding, relax.VarBinding) and name):
        return Unmatched(binding)
    is_known = None not in tensor_shapes(call)
    if name in RESHAPES:
        reason = "it moves no data, unless its result leaves the model"
    elif name == "permute_dims":
        reason = "it changes the layout"
    elif not is_known:
        reason = "its shapes are not known when compiling"
    elif isinstance(match := match_call(call), Declined):
        reason = match.reason
    else:
        op, operands = match
        return Match(binding, op, [_operand(operand, op) for operand in operands])
    if name in _MOVEMENTS and is_known and shape_of(call) and isinstance(call.args[0], relax.Var):
        return Unmatched(binding, reason, True, _view_of(call))
    return Unmatched(binding, reason)


def _view_of(call: Expr) -> TensorInfo | None:
    """The call's result as it lies within its operand, if it is a transpose or a slice of the last axis."""
    if op_name(call) not in ("permute_dims", "strided_slice") or not shape_of(call.args[0]):
        return None
    info, width = info_of(call), info_of(call.args[0]).shape[-1]
    rank = len(info.shape)
    if op_name(call) == "permute_dims":
        return replace(info, order=tuple(map(permutation_of(call).index, range(rank))))
    if not all(
        isinstance(arg, ir.Tuple) and all(isinstance(x, tirx.IntImm) for x in arg.fields) for arg in call.args[1:]
    ):
        return None
    axes, begin, _, *strides = (ints(arg.fields) for arg in call.args[1:])
    if is_symbolic(width) or [axis % rank for axis in axes] != [rank - 1] or strides not in ([], [(1,)]):
        return None
    return replace(info, view=ChannelView(slice(begin[0], None).indices(width)[0], width))


def partition(block: relax.DataflowBlock) -> list[Match | Unmatched]:
    return [_classify(binding) for binding in block.bindings]
