"""The OpenCL C that kernels call. Each kernel's source starts with the definitions that it uses.

No device needs an extension, because each definition that uses one can do without. Our runtime sets `NVIDIA_SM`.
"""

import itertools
import math

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from tvm_acl_fusion.schedules.codegen.indexing import Expr, lanes_of
from tvm_acl_fusion.schedules.gpu.mobile import definitions as mobile
from tvm_acl_fusion.schedules.gpu.opencl import (
    ARM_DOT,
    ARM_DOT_ACC,
    C_TYPES,
    HALVES,
    KHRONOS_DOT,
    VECTOR_TYPES,
    has,
    lane,
    pack,
)

_HAS_KHRONOS_DOT = f"{has(KHRONOS_DOT)} && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)"
# The other way takes halves through private memory, which Adreno's compiler does not keep in registers.
_CONVERTS_HALVES = f"#if {has(HALVES)} && !NVIDIA_SM"

_DEFINITIONS = mobile.DEFINITIONS | {
    "round_to_half": """
float round_to_half(float value) {
  ushort bits;
  vstore_half(value, 0, (half*)&bits);
  return vload_half(0, (const half*)&bits);
}""",
    "keep_apart": "#define keep_apart(...)",
    # The value of the thread whose index differs by these bits. Any device can check it, as for `_mma`.
    "shuffle_xor": """
float shuffle_xor(__local void* exchange, float value, int mask) {
#if NVIDIA_SM >= 80
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(mask));
#else
  __local float* shared = exchange;
  barrier(CLK_LOCAL_MEM_FENCE);
  shared[get_local_id(0)] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  value = shared[get_local_id(0) ^ mask];
#endif
  return value;
}""",
    "word_of_halves": """
int word_of_halves(float2 values) {
  int word;
  vstore_half2(values, 0, (half*)&word);
  return word;
}""",
    # Adreno has no fused multiply-add. Products of the 12-bit parts of two floats are exact, unless they underflow.
    "divide_rounded": """
float divide_rounded(float a, float b) {
  float quotient = a / b;
#if NVIDIA_SM || defined(FP_FAST_FMAF)
  float corrected = quotient + fma(-quotient, b, a) / b;
#else
  if (fmin(fmin(fabs(a), fabs(b)), fabs(quotient)) < 0x1p-70f) return quotient;
  float q1 = as_float(as_int(quotient) & -4096), q2 = quotient - q1, b1 = as_float(as_int(b) & -4096), b2 = b - b1;
  float corrected = quotient + (a - q1 * b1 - q1 * b2 - q2 * b1 - q2 * b2) / b;
#endif
  return isnormal(quotient) && isfinite(corrected) ? corrected : quotient;
}""",
    "dot_u8s8": f"""
int dot_u8s8(int sum, int values, int weights) {{
#if NVIDIA_SM >= 61
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(values), "r"(weights));
  return sum;
#elif {_HAS_KHRONOS_DOT}
  return sum + dot_4x8packed_us_int(as_uint(values), as_uint(weights));
#else
  int4 products = convert_int4(as_uchar4(values)) * convert_int4(as_char4(weights));
  return sum + products.x + products.y + products.z + products.w;
#endif
}}""",
    "dot_s8s8": f"""
int dot_s8s8(int sum, int values, int weights) {{
#if {has(ARM_DOT_ACC)}
  return arm_dot_acc(as_char4(values), as_char4(weights), sum);
#elif {has(ARM_DOT)}
  return sum + arm_dot(as_char4(values), as_char4(weights));
#elif {_HAS_KHRONOS_DOT}
  return sum + dot_4x8packed_ss_int(as_uint(values), as_uint(weights));
#else
  int4 products = convert_int4(as_char4(values)) * convert_int4(as_char4(weights));
  return sum + products.x + products.y + products.z + products.w;
#endif
}}""",
    "dot_s16": """
int dot_s16(int sum, int values, int weights) {
  int2 products = convert_int2(as_short2(values)) * convert_int2(as_short2(weights));
  return sum + products.x + products.y;
}""",
}


def _mma(name: str, instruction: str, product: str) -> str:
    """Without tensor cores the warp's threads swap their parts through local memory, so that any device can check it.

    `product` multiplies the words at `a` and `b`. The first barrier is there because TVM may give that memory to
    the staged operands too. The instruction is volatile, so that no compiler moves it into a divergent branch.
    """
    return f"""
float4 {name}(__local void* exchange, float4 sums, int a0, int a1, int a2, int a3, int b0, int b1) {{
  float c[4] = {{sums.x, sums.y, sums.z, sums.w}};
#if NVIDIA_SM >= 80
  asm volatile("mma.sync.aligned.{instruction} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  int thread = get_local_id(0);
  __local int* shared = exchange;
  barrier(CLK_LOCAL_MEM_FENCE);
  vstore3((int3)(a0, a1, a2), 2 * thread, shared);
  vstore3((int3)(a3, b0, b1), 2 * thread + 1, shared);
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int k = 0; k < 8; ++k) {{
    for (int i = 0; i < 4; ++i) {{
      __local const int* a = shared + thread / 4 * 24 + k / 2 * 6 + k % 2 * 2 + i / 2;
      __local const int* b = shared + thread / 32 * 192 + thread % 4 * 48 + i % 2 * 24 + k / 2 * 6 + 4 + k % 2;
      c[i] += {product};
    }}
  }}
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  return (float4)(c[0], c[1], c[2], c[3]);
}}"""


_DEFINITIONS["mma"] = _mma(
    "mma",
    "m16n8k16.row.col.f32.f16.f16.f32",
    "dot(vload_half2(0, (__local const half*)a), vload_half2(0, (__local const half*)b))",
)
_DEFINITIONS["mma_tf32"] = _mma(
    "mma_tf32", "m16n8k8.row.col.f32.tf32.tf32.f32", "as_float(*a & ~0x1FFF) * as_float(*b & ~0x1FFF)"
)


def _accesses(dtype: str, lanes: int) -> dict[str, str]:
    """TVM writes vload4, which promises no alignment, so NVIDIA's compiler splits it into four loads.

    It splits vloada_half4 too, so halves are moved as integers and converted in registers.
    """
    load, store, n = f"load_{dtype}x{lanes}", f"store_{dtype}x{lanes}", lanes if lanes > 1 else ""
    if dtype != "float16":
        place = f"(*(__global {C_TYPES[dtype]}{n}*)(p))"
        return {load: f"#define {load}(p) {place}", store: f"#define {store}(p, v) ({place} = (v))"}
    return {
        load: f"""
float{n} {load}(__global const half* p) {{
{_CONVERTS_HALVES}
  return convert_float{n}(*(__global const half{n}*)p);
#else
  ushort{n} bits = *(__global const ushort{n}*)p;
  return vload_half{n}(0, (const half*)&bits);
#endif
}}""",
        store: f"""
void {store}(__global half* p, float{n} v) {{
{_CONVERTS_HALVES}
  *(__global half{n}*)p = convert_half{n}_rte(v);
#else
  ushort{n} bits;
  vstore_half{n}(v, 0, (half*)&bits);
  *(__global ushort{n}*)p = bits;
#endif
}}""",
    }


def _local_accesses(dtype: str, lanes: int) -> dict[str, str]:
    """For an element of any type at an index into an array of vectors."""
    load, store, n = f"load_local_{dtype}x{lanes}", f"store_local_{dtype}x{lanes}", lanes if lanes > 1 else ""
    bits = C_TYPES.get(dtype, "ushort")
    place = f"(*(__local {bits}{n}*)((__local {bits}*)(p) + (i)))"
    if dtype != "float16":
        return {load: f"#define {load}(p, i) {place}", store: f"#define {store}(p, i, v) ({place} = (v))"}
    return {
        load: f"""
float{n} {load}(__local void* p, int i) {{
  ushort{n} bits = {place};
  return vload_half{n}(0, (const half*)&bits);
}}""",
        store: f"""
void {store}(__local void* p, int i, float{n} v) {{
  ushort{n} bits;
  vstore_half{n}(v, 0, (half*)&bits);
  {place} = bits;
}}""",
    }


for _dtype, _lanes in itertools.product(VECTOR_TYPES, (1, 2, 4, 8)):
    _DEFINITIONS |= _accesses(_dtype, _lanes) | _local_accesses(_dtype, _lanes)


def _is_half(value: Expr) -> bool:
    return str(value.ty.dtype).startswith("float16")


def _as_float(half: Expr) -> Expr:
    if lanes_of(half) > 1:  # only gathered weights: our kernels move other vectors by the functions above
        return pack([_as_float(half.source[lane(half.indices[0], i)]) for i in range(lanes_of(half))])
    if isinstance(half, tirx.Cast):
        return tirx.call_pure_extern("float32", "round_to_half", half.value.astype("float32"))
    if isinstance(half, ir.TensorLoad):
        return tirx.call_extern("float32", "vload_half", 0, tirx.address_of(half))
    return half.astype("float32")


def convert_halves(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes a device function load and store halves through `vload_half` and `vstore_half`."""
    if function.attrs["target"].kind.name != "opencl" or function.attrs["target"].host:
        return function

    def cast(cast: tirx.Cast) -> Expr:
        return _as_float(cast.value).astype(cast.ty) if _is_half(cast.value) else cast

    def store(store: tirx.BufferStore) -> Expr:
        if not _is_half(store.value):
            return store
        named, value = [], store.value
        while isinstance(value, tirx.Let):
            named.append(tirx.Bind(value.var, value.value))
            value = value.body
        value = value.value.astype("float32") if isinstance(value, tirx.Cast) else _as_float(value)
        call = tirx.call_extern("int32", "vstore_half", value, 0, tirx.address_of(store.buffer[tuple(store.indices)]))
        return tirx.stmt_seq(*named, tirx.Evaluate(call))

    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.Cast, cast), (tirx.BufferStore, store)]))


def _exact_literal(literal: tirx.FloatImm) -> Expr:
    """TVM prints seven digits, so a literal that needs more is written as its bits."""
    dtype = str(literal.ty.dtype)
    if dtype not in ("float32", "float64") or not math.isfinite(literal.value):
        return literal
    value, printed = (np.dtype(dtype).type(x) for x in (literal.value, f"{literal.value:e}"))
    if value == printed:
        return literal
    name, bits = ("as_float", "int32") if dtype == "float32" else ("as_double", "int64")
    return tirx.call_pure_extern(dtype, name, tirx.const(int(value.view(bits)), bits))


def _select(select: tirx.Select) -> Expr:
    """OpenCL's `select` takes no booleans."""
    if str(select.ty.dtype) != "bool":
        return select
    return tirx.Or(
        tirx.And(select.condition, select.true_value), tirx.And(tirx.Not(select.condition), select.false_value)
    )


def link(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """The last pass on a device function: mends what TVM would misprint, and adds the definitions that it calls."""
    used: dict[str, None] = {}

    def note(name: ir.StringImm) -> ir.StringImm:
        used[str(name.value)] = None
        return name

    rewrites = [(ir.StringImm, note), (tirx.FloatImm, _exact_literal), (tirx.Select, _select)]
    body = tvm_ffi.structural_map(function.body, rewrites)
    # Several kernels may share one program.
    text = "".join(
        f"#ifndef HAS_{name}\n#define HAS_{name}\n{_DEFINITIONS[name].strip()}\n#endif\n"
        for name in used
        if name in _DEFINITIONS
    )
    extensions = [x for x in (HALVES, ARM_DOT, ARM_DOT_ACC) if x in text]
    text = "".join(f"#if {has(x)}\n#pragma OPENCL EXTENSION {x} : enable\n#endif\n" for x in extensions) + text
    return function.with_body(tirx.AttrStmt(0, "pragma_import_c", ir.StringImm(text), body) if text else body)
