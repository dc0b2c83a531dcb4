"""Conversions between a tensor's storage type and the compute type: float32, or int32 for integer accumulators."""

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled, is_constant, lanes_of
from tvm_acl_fusion.schedules.codegen.intrinsics import divide
from tvm_acl_fusion.schedules.codegen.math import Math, convert
from tvm_acl_fusion.schedules.ops import TensorInfo

_QUIET_NAN = 0x7FC0  # in bfloat16


def centred(stored: Expr, info: TensorInfo, dtype: str = "int32") -> Expr:
    """A quantised value less its zero point."""
    assert info.quantization
    return convert(stored, dtype) - filled(info.quantization.zero, 1, "int32").astype(dtype)


def scaled(integer: Expr, scale: Expr) -> Expr:
    """The float32 that an integer stands for."""
    value = convert(integer, "float32")
    return value if is_constant(scale, 1) else value * filled(scale, lanes_of(value))


def widen(stored: Expr, info: TensorInfo, math: Math) -> Expr:
    if info.quantization:
        return scaled(centred(stored, info), info.quantization.scale)
    if info.dtype == "bfloat16":
        return math.from_bits(convert(stored, "int32") << 16)
    return convert(stored, "float32") if info.dtype == "float16" else stored


def narrow(value: Expr, info: TensorInfo, math: Math) -> Expr:
    """Rounds to the nearest. A quantised value saturates."""
    lanes = lanes_of(value)
    if info.quantization:
        if not is_constant(info.quantization.scale, 1):
            value = divide(value, filled(info.quantization.scale, lanes))
        return math.quantize(value, info.quantization.zero, info.dtype)
    if info.dtype == "bfloat16":
        # Ties go away from zero, which saves three operations. The carry would turn some NaNs into numbers.
        bits = math.to_bits(value)
        is_nan = bits & 0x7FFFFFFF > 0x7F800000  # TVM cannot vectorise its own test
        return convert(tirx.Select(is_nan, filled(_QUIET_NAN, lanes, "int32"), (bits + 0x8000) >> 16), "uint16")
    return convert(value, "float16") if info.dtype == "float16" else value
