"""AArch64's vector instructions, where LLVM does not find them from plain arithmetic."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import Array, loop, pragma, run, vector_type
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    ceil_div,
    concatenated,
    filled,
    lanes_of,
    part_of,
    powers_of_two,
    round_up,
)
from tvm_acl_fusion.schedules.codegen.intrinsics import call, define, llvm_intrinsic, opaque
from tvm_acl_fusion.schedules.codegen.math import ROUNDER, Let, PolynomialMath, convert
from tvm_acl_fusion.schedules.ops import Literal
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, to_tir
from tvm_acl_fusion.schedules.ops.dots import S16, Dot

_LLVM_TYPES = {"float32": ("float", 4), "float16": ("half", 8), "int32": ("i32", 4)}  # with the lanes of a vector


# LLVM does not unroll a loop with a convergent call, unless it knows the trip count.
_LOOP_HELPERS = """
define i32 @unknown_trip_count(i32 %count) {
  %same = call i32 asm "", "=r,0"(i32 %count)
  ret i32 %same
}
define void @keep_rolled() convergent {
  call void asm sideeffect "", ""() convergent nounwind willreturn memory(inaccessiblemem: readwrite)
  ret void
}
"""


def definitions() -> AbstractContextManager[None]:
    """Defines the functions that this module calls."""
    return pragma(
        "import_llvm",
        _LOOP_HELPERS
        + "".join(
            f"""
define <{lanes} x {element}> @reload_{dtype}(ptr %address) {{
  %vector = load volatile <{lanes} x {element}>, ptr %address, align 1
  ret <{lanes} x {element}> %vector
}}
define <{lanes} x {element}> @scalar_register_{dtype}({element} %scalar) {{
  %first = insertelement <{lanes} x {element}> poison, {element} %scalar, i32 0
  %vector = call <{lanes} x {element}> asm "", "=w,0"(<{lanes} x {element}> %first)
  ret <{lanes} x {element}> %vector
}}
define <{lanes} x {element}> @unknown_vector_{dtype}(<{lanes} x {element}> %vector) {{
  %same = call <{lanes} x {element}> asm "", "=w,0"(<{lanes} x {element}> %vector) nounwind willreturn memory(none)
  ret <{lanes} x {element}> %same
}}
"""
            for dtype, (element, lanes) in _LLVM_TYPES.items()
        ),
    )


def steps(length: Size, widest: int) -> Iterator[tuple[Expr, int]]:
    """Covers K with steps of `widest` words, and then shorter ones. Yields each (k, words).

    Each step is the body of a loop that LLVM cannot unroll. It would otherwise interleave the steps with each other
    and with the epilogue, and spill.
    """
    whole, rest = length // widest, length % widest
    tail = [(0, 1, rest)] if is_symbolic(rest) else [(offset, words, 1) for offset, words in powers_of_two(rest)]
    for first, words, count in [(0, widest, whole), *((whole * widest + x[0], *x[1:]) for x in tail)]:
        if count:
            with loop(tirx.call_pure_extern("int32", "unknown_trip_count", to_tir(count)), "k") as step:
                run(tirx.call_extern("void", "keep_rolled"))
                yield first + step * words, words


def reload(array: Array, index: Expr, dtype: str) -> Expr:
    """Loads a vector that LLVM may not share. Copying a register takes an arithmetic pipe, and a load does not."""
    return tirx.call_extern(vector_type(_LLVM_TYPES[dtype][1], dtype), f"reload_{dtype}", array.address(index))


def scalar_register(scalar: Expr) -> Expr:
    """A vector with the scalar in its first lane. LLVM would choose `ld1r`, which takes an arithmetic pipe too."""
    dtype = str(scalar.ty.dtype)
    return tirx.call_pure_extern(vector_type(_LLVM_TYPES[dtype][1], dtype), f"scalar_register_{dtype}", scalar)


def float_offset(terms: int, dot: Dot) -> int:
    """What integer accumulators start from, so that their bits are a float32 from which the sum is a subtraction away.

    That is half the work of a conversion. It is 0 where so many terms could overflow the significand.
    """
    return Literal.of(ROUNDER).bits if dot != S16 and terms * 255 * 128 < 2**22 else 0


def offset_to_float(sums: Expr) -> Expr:
    """The value of accumulators that started from a `float_offset`."""
    return opaque(as_vector_of("float32", sums) - ROUNDER)


def instruction(name: str, dtype: str, lanes: int, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(vector_type(lanes, dtype), f"llvm.aarch64.neon.{name}", *operands)


def as_vector_of(dtype: str, value: Expr) -> Expr:
    """The same bits."""
    bits = value.ty.dtype.bits * lanes_of(value)
    return tirx.reinterpret(vector_type(bits // tirx.const(0, dtype).ty.dtype.bits, dtype), value)


def shuffled(value: Expr, indices: Sequence[int]) -> Expr:
    """TIR's shuffle may not have more lanes than its operands, so the operand is repeated."""
    return tirx.Shuffle([value] * ceil_div(len(indices), lanes_of(value)), indices)


def padded(value: Expr, lanes: int) -> Expr:
    """A vector of so many lanes, which starts with these."""
    if lanes_of(value) in (1, lanes):
        return filled(value, lanes)
    return shuffled(value, [min(i, lanes_of(value) - 1) for i in range(lanes)])


def sdot(sums: Expr, values: Expr, weights: Expr) -> Expr:
    return instruction("sdot", "int32", 4, sums, as_vector_of("int8", values), as_vector_of("int8", weights))


def sum_of_products(pairs: Sequence[tuple[Expr, Expr]]) -> Expr:
    """`smull`, and `smlal` for each further pair of vectors."""
    wide = f"int{2 * pairs[0][0].ty.dtype.bits}"
    products = [instruction("smull", wide, lanes_of(a), a, b) for a, b in pairs]
    return sum(products[1:], products[0])


def _by_parts(apply: Callable[[Expr], Expr], value: Expr, lanes: int) -> Expr:
    return concatenated([apply(part_of(value, first, lanes)) for first in range(0, lanes_of(value), lanes)])


def _lower_quantize(quantize: Expr) -> Expr:
    """Each step saturates, so together they clamp to the type's range."""
    (value, zero), dtype = quantize.args, str(quantize.ty.dtype.with_lanes(1))
    lanes, narrowing = round_up(lanes_of(value), 8), "sqxtn" if dtype == "int8" else "sqxtun"
    zero = filled(convert(zero.value if isinstance(zero, tirx.Broadcast) else zero, "int16"), 8)
    shorts = _by_parts(
        lambda x: instruction("sqxtn", "int16", 4, instruction("fcvtns", "int32", 4, x)), padded(value, lanes), 4
    )
    result = _by_parts(lambda x: instruction(narrowing, dtype, 8, instruction("sqadd", "int16", 8, x, zero)), shorts, 8)
    return part_of(result, 0, lanes_of(value))


@functools.cache
def register() -> None:
    define("neon_quantize", {"llvm": _lower_quantize})
    for name in ("maximum", "minimum", "maxnum", "minnum"):
        define(f"neon_{name}", {"llvm": functools.partial(llvm_intrinsic, name)})


def _like(number: float, value: Expr) -> Expr:
    return filled(number, lanes_of(value), str(value.ty.dtype.with_lanes(1)))


class NeonMath(PolynomialMath):
    """`fmax` and `fmin` propagate NaN, so each replaces a comparison and a select."""

    takes_halves = True

    def __init__(self, let: Let) -> None:
        super().__init__(let)
        register()

    def coefficient(self, value: float, others: Sequence[float], like: Expr) -> Expr:
        """Several share a register, and are multiplied by lane. LLVM would give each a register of its own."""
        dtype, lanes = str(like.ty.dtype.with_lanes(1)), lanes_of(like)
        if dtype not in ("float32", "float16") or lanes != _LLVM_TYPES[dtype][1]:
            return super().coefficient(value, others, like)
        register, lane = divmod(others.index(value), lanes)
        table = concatenated([filled(x, 1, dtype) for x in [*others, *[0.0] * lanes][register * lanes :][:lanes]])
        return shuffled(tirx.call_pure_extern(like.ty, f"unknown_vector_{dtype}", table), [lane] * lanes)

    def maximum(self, a: Expr, b: Expr) -> Expr:
        return call("neon_maximum", a.ty, a, b)

    def minimum(self, a: Expr, b: Expr) -> Expr:
        return call("neon_minimum", a.ty, a, b)

    def relu(self, x: Expr) -> Expr:
        return self.maximum(x, _like(0, x))

    def clamp(self, x: Expr, low: Expr, high: Expr) -> Expr:
        low, high = (_like(bound, x) if isinstance(bound, float) else bound for bound in (low, high))
        # A bound that is NaN has no effect, and `fmaxnm` replaces it.
        low, high = (
            call("neon_maxnum", low.ty, low, _like(-math.inf, x)),
            call("neon_minnum", high.ty, high, _like(math.inf, x)),
        )
        return self.minimum(self.maximum(x, low), high)

    def quantize(self, x: Expr, zero: Expr, dtype: str) -> Expr:
        if dtype == "int16":
            return super().quantize(x, zero, dtype)
        return call("neon_quantize", vector_type(lanes_of(x), dtype), x, filled(zero, 1, "int32"))
