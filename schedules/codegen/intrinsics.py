"""TIR intrinsics with IEEE 754 and two's complement semantics.

TVM's simplifier treats floats as real numbers and assumes that integers never overflow. It cannot see through these
intrinsics, which are lowered after its last run.
"""

import functools
from collections.abc import Callable, Mapping

import tvm_ffi
from tvm import ir, tirx

from tvm_acl_fusion.schedules.codegen.indexing import Expr

_PREFIX = "tirx.acl_"
_WRAPPING = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul}
_C_NARROW_TYPES = {"int8": "(char)", "uint8": "(uchar)", "int16": "(short)", "uint16": "(ushort)"}


def _cast(value: Expr, scalar_type: str) -> Expr:
    lanes = value.ty.dtype.lanes
    return tirx.Cast(scalar_type if lanes == 1 else f"{scalar_type}x{lanes}", value)


def _opaque_in_opencl(call: Expr) -> Expr:
    """C promotes narrow integers to int, so they are truncated here."""
    return tirx.call_extern(call.ty, _C_NARROW_TYPES.get(str(call.ty.dtype), ""), call.args[0])


def _wrapping_in_llvm(operator: Callable[..., Expr], call: Expr) -> Expr:
    """In twice the width, which cannot overflow. LLVM narrows it again, without TVM's no-wrap flags."""
    bits = call.ty.dtype.bits
    return tirx.Cast(call.ty, operator(*(_cast(_cast(x, f"int{bits}"), f"int{2 * bits}") for x in call.args)))


def _wrapping_in_opencl(operator: Callable[..., Expr], call: Expr) -> Expr:
    return tirx.Cast(call.ty, operator(*(_cast(x, f"uint{max(call.ty.dtype.bits, 32)}") for x in call.args)))


def _extremum(compare: Callable[..., Expr], call: Expr) -> Expr:
    a, b = tirx.Var("a", call.ty), tirx.Var("b", call.ty)
    chosen = tirx.Select(tirx.EQ(a, a), tirx.Select(compare(a, b), a, b), a)
    return tirx.Let(a, call.args[0], tirx.Let(b, call.args[1], chosen))


def _lowerings() -> dict[str, tuple[Callable[[Expr], Expr], Callable[[Expr], Expr]]]:
    """Each intrinsic's lowering for LLVM and for OpenCL."""
    maximum, minimum = functools.partial(_extremum, tirx.GT), functools.partial(_extremum, tirx.LT)
    return {
        "opaque": (lambda call: call.args[0], _opaque_in_opencl),
        "maximum": (maximum, maximum),
        "minimum": (minimum, minimum),
        "divide": (
            lambda call: tirx.Div(*call.args),
            lambda call: tirx.call_pure_extern(call.ty, "divide_rounded", *call.args),
        ),
        **{
            f"wrapping_{name}": (functools.partial(_wrapping_in_llvm, op), functools.partial(_wrapping_in_opencl, op))
            for name, op in _WRAPPING.items()
        },
    }


def llvm_intrinsic(name: str, call: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(call.ty, f"llvm.{name}", *call.args)


def define(name: str, lowerings: Mapping[str, Callable[[Expr], Expr]]) -> None:
    """Registers an intrinsic, with its lowering for each kind of target."""
    # The simplifier substitutes a pure call at each use of its name.
    ir.register_op_attr(_PREFIX + name, "TCallEffectKind", tirx.CallEffectKind.ReadState.value)
    ir.register_op_attr(_PREFIX + name, "TVectorizable", True)
    ir.register_op_attr(_PREFIX + name, "TScriptPrinterName", name)
    for target, lowering in lowerings.items():
        tirx.register_intrin_lowering(_PREFIX + name, target, f=lowering)


@functools.cache
def register() -> None:
    for name, (for_llvm, for_opencl) in _lowerings().items():
        define(name, {"llvm": for_llvm, "opencl": for_opencl})


def call(name: str, result_type: Expr, *operands: Expr) -> Expr:
    return tirx.call_intrin(result_type, _PREFIX + name, *operands)


def _call(name: str, *operands: Expr) -> Expr:
    register()
    return call(name, operands[0].ty, *operands)


def opaque(value: Expr, tag: int = 0) -> Expr:
    """The identity. Values with different tags never count as equal, so `x == x` and `x − x` stay."""
    return _call("opaque", value, tirx.const(tag, "int32"))


def is_opaque(value: Expr) -> bool:
    return isinstance(value, ir.Call) and getattr(value.op, "name", None) == f"{_PREFIX}opaque"


def maximum(a: Expr, b: Expr) -> Expr:
    """Of floats. It propagates NaN."""
    return _call("maximum", a, b)


def minimum(a: Expr, b: Expr) -> Expr:
    """Of floats. It propagates NaN."""
    return _call("minimum", a, b)


def divide(a: Expr, b: Expr) -> Expr:
    """Of float32, rounded to the nearest. OpenCL's own division may be 2.5 ulp off."""
    return _call("divide", a, b)


def wrapping(name: str, a: Expr, b: Expr) -> Expr:
    """Integer `add`, `sub` or `mul`, modulo the type's range."""
    # TVM would fail on the cast of a negative constant to an unsigned type.
    return _call(f"wrapping_{name}", *(opaque(x) if isinstance(x, tirx.IntImm) else x for x in (a, b)))


def opaque_if_computed(value: Expr) -> Expr:
    """Makes a computed float opaque before it is bound to a name.

    The simplifier would substitute it at each use. That takes exponential time on a chain of operators that each use
    their operand twice, and cancels (x + c) − c, which is how we round.
    """
    is_computed = not isinstance(value, ir.TensorLoad | tirx.Broadcast) and str(value.ty.dtype).startswith("float")
    return opaque(value) if is_computed else value


def through_the_stack(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Passes each named opaque value through a stack slot, which LLVM promotes to a register again.

    TVM's LLVM back end substitutes even opaque values when it analyses vectorised code, but not what it loads.
    """

    def bind(variable: Expr, value: Expr) -> list[Expr]:
        if not is_opaque(value):
            return [tirx.Bind(variable, value)]
        slot = tirx.decl_buffer((1,), str(value.ty.dtype), "slot")
        return [tirx.AllocBuffer(slot), tirx.BufferStore(slot, value.args[0], [0]), tirx.Bind(variable, slot[0])]

    def store(statement: tirx.BufferStore) -> Expr:
        named, value = [], statement.value
        while isinstance(value, tirx.Let):
            named += bind(value.var, value.value)
            value = value.body
        return (
            tirx.stmt_seq(*named, tirx.BufferStore(statement.buffer, value, statement.indices)) if named else statement
        )

    rewrites = [(tirx.BufferStore, store), (tirx.Bind, lambda named: tirx.stmt_seq(*bind(named.var, named.value)))]
    return function.with_body(tvm_ffi.structural_map(function.body, rewrites))
