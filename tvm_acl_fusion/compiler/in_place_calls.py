"""Calls of kernels that add to a tensor which earlier kernels have partly written.

Until memory is planned such a call is pure: it takes the earlier tensor and gives a new one, so TVM's passes keep its
order. Relax's own in-place calls need a TIR function in the module, or a kernel that returns its argument.
"""

from collections.abc import Sequence

import tvm
from tvm import ir, relax, tirx

from tvm_acl_fusion.relay_patterns.blocks import Expr

_MARKER = "acl.in_place"


def call_kernel(name: str, operands: Sequence[Expr], types: Sequence[ir.Type], earlier: Sequence[Expr | None]) -> Expr:
    """`earlier` has, for each output, the tensor to write into, or None for a new one."""
    if all(tensor is None for tensor in earlier):
        return relax.call_dps_packed(name, operands, types)
    count = tirx.const(len(types), "int64")
    tensors = [count if tensor is None else tensor for tensor in earlier]
    return relax.call_dps_packed(_MARKER, [relax.ExternFunc(name), count, *operands, *tensors], types)


def _lower_block(block: relax.BindingBlock) -> relax.BindingBlock:
    reused: dict[relax.Var, relax.Var] = {}
    bindings = []
    for binding in reversed(block.bindings):
        call = binding.value
        if isinstance(call, ir.Call) and getattr(call.op, "global_symbol", None) == _MARKER:
            kernel, count, *rest = call.args
            operands, earlier, outputs = rest[: -2 * int(count)], rest[-2 * int(count) :], rest[-int(count) :]
            reused |= {new: old for new, old in zip(outputs, earlier, strict=False) if isinstance(old, relax.Var)}
            call = ir.Call(kernel, [*operands, *outputs], call.attrs, call.ty_args, ret_ty=call.ty)
        value = reused.get(binding.var, call)
        bindings.append(binding if value.same_as(binding.value) else relax.VarBinding(binding.var, value))
    return relax.BindingBlock(bindings[::-1]) if reused else block


@relax.transform.function_pass(opt_level=0, name="AclLowerInPlaceCalls")
def lower_in_place_calls(function: relax.Function, module: tvm.IRModule, context: object) -> relax.Function:
    """Once outputs are allocated explicitly, replaces those allocations by the earlier tensors."""
    body = relax.SeqExpr(list(map(_lower_block, function.body.blocks)), function.body.body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
