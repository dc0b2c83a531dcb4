"""The CPU's instructions for the dot products of `ops.dots`."""

from contextlib import AbstractContextManager
from functools import partial

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import MultiplyAdd, pragma, vector_type
from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled, lanes_of
from tvm_acl_fusion.schedules.ops.dots import BF16, BFMMLA, S8S8, U8S8, Dot
from tvm_acl_fusion.schedules.ops.targets import CpuTarget

_PMADDWD = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_BFLOAT_DOT = {4: "llvm.aarch64.neon.bfdot.v4f32.v8bf16", 16: "llvm.x86.avx512bf16.dpbf16ps.512"}


def bfloat_definitions(target: CpuTarget) -> AbstractContextManager[None]:
    """TVM cannot give LLVM a vector of bfloat16, so those instructions are wrapped in functions on integers."""
    floats, words, bits, halves = (f"<{target.lanes} x {kind}>" for kind in ("float", "i32", "i16", "bfloat"))
    pairs = f"<{2 * target.lanes} x bfloat>"
    instructions = {"dot_bf16": _BFLOAT_DOT[target.lanes]}
    if BFMMLA in target.dots:
        instructions["matrix_bf16"] = "llvm.aarch64.neon.bfmmla"
    products = "".join(
        f"""
declare {floats} @{instruction}({floats}, {pairs}, {pairs})
define {floats} @{name}({floats} %sums, {words} %a, {words} %b) {{
  %left = bitcast {words} %a to {pairs}
  %right = bitcast {words} %b to {pairs}
  %total = call {floats} @{instruction}({floats} %sums, {pairs} %left, {pairs} %right)
  ret {floats} %total
}}"""
        for name, instruction in instructions.items()
    )
    return pragma(
        "import_llvm",
        f"""{products}
define {bits} @to_bf16({floats} %values) {{
  %narrow = fptrunc {floats} %values to {halves}
  %stored = bitcast {halves} %narrow to {bits}
  ret {bits} %stored
}}
""",
    )


def wrapping_definitions(lanes: int) -> AbstractContextManager[None]:
    """Defines the function that `wrapping_sum` calls."""
    words = f"<{lanes} x i32>"
    return pragma(
        "import_llvm",
        f"""
define {words} @wrapping_sum({words} %total, {words} %value, {words} %factor) {{
  %term = mul {words} %value, %factor
  %sum = add {words} %total, %term
  ret {words} %sum
}}
""",
    )


def wrapping_sum(total: Expr, value: Expr, factor: int = 1) -> Expr:
    """total + value × factor, modulo 2³². TIR's own operators may assume that nothing overflows."""
    return tirx.call_pure_extern(value.ty, "wrapping_sum", total, value, filled(factor, lanes_of(value), "int32"))


def to_bfloat(values: Expr) -> Expr:
    return tirx.call_pure_extern(vector_type(lanes_of(values), "uint16"), "to_bf16", values)


def multiply_add(dot: Dot, target: CpuTarget, wraps: bool = False) -> MultiplyAdd:
    if not dot.is_packed:
        return MultiplyAdd(dot.accumulator)
    return MultiplyAdd(dot.accumulator, partial(_dot_product, dot, target, wraps))


def _dot_product(dot: Dot, target: CpuTarget, wraps: bool, sums: Expr, values: Expr, weights: Expr) -> Expr:
    lanes = lanes_of(sums)

    def instruction(name: str, part: str, count: int, *first: Expr) -> Expr:
        parts = [tirx.reinterpret(vector_type(count * lanes, part), words) for words in (values, weights)]
        return tirx.call_llvm_pure_intrin(vector_type(lanes, "int32"), name, *first, *parts)

    if dot == BF16:
        return tirx.call_pure_extern(vector_type(lanes), "dot_bf16", sums, values, weights)
    if dot == U8S8:
        return instruction(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", "int8", 4, sums)
    if dot == S8S8:
        return instruction("llvm.aarch64.neon.sdot", "int8", 4, sums)
    if dot in target.dots and lanes == target.lanes and not target.is_neon:
        products = instruction(_PMADDWD[lanes], "int16", 2)
    else:
        products = (values << 16 >> 16) * (weights << 16 >> 16) + (values >> 16) * (weights >> 16)
    return wrapping_sum(sums, products) if wraps else sums + products
