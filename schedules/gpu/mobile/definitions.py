"""The OpenCL C that these kernels call. The preprocessor picks what the device has, so any device runs any kernel."""

from tvm_acl_fusion.schedules.gpu.opencl import HALVES, has

# TVM cannot declare a pointer that changes, so these macros number theirs.
_POINTERS = {
    "new_pointer": "#define new_pointer(i, p) __global const char* pointer##i = (__global const char*)(p)",
    "advance": "#define advance(i, bytes) (pointer##i += (bytes))",
    "after": "#define after(i, bytes) ((__global const void*)(pointer##i + (bytes)))",
    "either": "#define either(condition, p, q) ((condition) ? (__global const void*)(p) : (__global const void*)(q))",
    "element": "#define element(p, i, bytes) ((__global void*)((__global char*)(p) + (uint)(i) * (uint)(bytes)))",
}

# The runtime finds the call of `image_of_…`, wraps the type of that parameter in `IMAGE_OR`, and defines `READS_IMAGE`
# if the device has such images. That is decided for each kernel, so the last line lets the next one define these anew.
_IMAGES = {
    **{f"image_of_{x}": f"#define image_of_{x}(p, width, height)" for x in ("float32", "float16", "int32")},
    "image_or_buffer": """
#undef IMAGE_OR
#undef image_or_buffer
#ifdef READS_IMAGE
#define IMAGE_OR(buffer) __read_only image2d_t
#define image_or_buffer(image, buffer) image
#else
#define IMAGE_OR(buffer) buffer
#define image_or_buffer(image, buffer) buffer
#endif
#undef HAS_image_or_buffer""",
}


def _half_arithmetic(lanes: int) -> dict[str, str]:
    """Halves travel as the bits of ints. Without `cl_khr_fp16`, each result is computed in float32 and rounded."""
    words = f"int{lanes // 2}"
    return {
        f"mad_half{lanes}": f"""
{words} mad_half{lanes}({words} a, {words} b, {words} sums) {{
#if {has(HALVES)}
  return as_{words}(as_half{lanes}(a) * as_half{lanes}(b) + as_half{lanes}(sums));
#else
  float{lanes} products = vload_half{lanes}(0, (const half*)&a) * vload_half{lanes}(0, (const half*)&b);
  vstore_half{lanes}(products + vload_half{lanes}(0, (const half*)&sums), 0, (half*)&sums);
  return sums;
#endif
}}""",
        f"spread_half{lanes}": f"""
{words} spread_half{lanes}(int word, int is_high) {{
  return as_{words}((ushort{lanes})(is_high ? as_ushort2(word).y : as_ushort2(word).x));
}}""",
    }


_WIDEN = f"""
float4 widen_half4(int2 bits) {{
#if {has(HALVES)}
  return convert_float4(as_half4(bits));
#else
  return vload_half4(0, (const half*)&bits);
#endif
}}"""

DEFINITIONS = _POINTERS | _IMAGES | _half_arithmetic(4) | _half_arithmetic(8) | {"widen_half4": _WIDEN}
