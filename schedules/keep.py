"""An identity that TVM's simplifier cannot see through.

The simplifier substitutes every named value that has no side effect. That takes exponential time on a chain of
operators that each use their operand twice, and lets it cancel (x + c) − c, which is how we round.
"""

import functools

from tvm import ir, tirx

from schedules.indexing import Expr

_NAME = "tirx.acl_keep"


@functools.cache
def _register() -> None:
    ir.register_op_attr(_NAME, "TCallEffectKind", tirx.CallEffectKind.ReadState.value)
    ir.register_op_attr(_NAME, "TVectorizable", True)
    ir.register_op_attr(_NAME, "TScriptPrinterName", "keep")
    tirx.register_intrin_lowering(
        _NAME, "llvm", f=lambda call: tirx.call_llvm_intrin(call.ty, "llvm.arithmetic.fence", *call.args)
    )
    tirx.register_intrin_lowering(_NAME, "opencl", f=lambda call: tirx.call_extern(call.ty, "", *call.args))


def keep(value: Expr) -> Expr:
    """Only computed floats need it."""
    if isinstance(value, tirx.Var | ir.TensorLoad | tirx.Broadcast) or not str(value.ty.dtype).startswith("float"):
        return value
    _register()
    return tirx.call_intrin(value.ty, _NAME, value)
