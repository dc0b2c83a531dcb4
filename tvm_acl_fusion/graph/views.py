"""Describes the result of a reshape, a transpose or a slice by where it lies in the operand's buffer."""

from tvm import ir, tirx

from tvm_acl_fusion.relay_patterns.blocks import ints, known_shape, op_name, permutation_of
from tvm_acl_fusion.relay_patterns.canonical_forms import RESHAPES
from tvm_acl_fusion.relay_patterns.partition import Unmatched
from tvm_acl_fusion.schedules.ops import is_symbolic
from tvm_acl_fusion.schedules.ops.scatter import Scatter


def moved(layout: Scatter, movement: Unmatched) -> Scatter | None:
    """`layout` is that of the operand. None if strides cannot describe the result."""
    call = movement.binding.value
    shape = known_shape(call)
    if op_name(call) in RESHAPES:
        return layout.before_reshape(shape)  # a reshape is its own inverse
    if op_name(call) == "permute_dims":
        return layout.transposed(permutation_of(call))
    if not all(isinstance(x, ir.Tuple) and all(isinstance(y, tirx.IntImm) for y in x.fields) for x in call.args[1:]):
        return None
    axes, begin, _, *strides = (ints(arg.fields) for arg in call.args[1:])
    if any(stride != 1 for own in strides for stride in own) or is_symbolic(*(layout.shape[axis] for axis in axes)):
        return None
    result: Scatter | None = layout
    for axis, start in zip(axes, begin, strict=True):
        first = slice(start, None).indices(layout.shape[axis])[0]
        result = result and result.part(axis % len(shape), first, shape[axis])
    return result
