"""The data types that the front end knows, by their NumPy names."""

import onnx

from tvm_acl_fusion.frontend.limits import Refusal

HALVES = frozenset({"float16", "bfloat16"})
FLOATS = HALVES | {"float32", "float64"}
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOATS | INTEGERS
COMPUTED = NUMBERS | {"bool"}
# Weights may be stored in these, as long as they are widened at import.
STORED = frozenset(
    {"int2", "uint2", "int4", "uint4", "float4_e2m1fn"}
    | {"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"}
)

NAMES = {code: onnx.helper.tensor_dtype_to_np_dtype(code).name for code in onnx.helper.get_all_tensor_dtypes()}
NAMES[onnx.TensorProto.STRING] = "str"
CODES = {name: code for code, name in NAMES.items()}


def from_code(code: int, allowed: frozenset[str] = COMPUTED) -> str:
    """The name of one of ONNX's `TensorProto.DataType` values."""
    name = NAMES.get(code, f"number {code}")
    if name not in allowed:
        raise Refusal(f"data type {name} is not supported")
    return name


def held_as(dtype: str) -> str:
    """16-bit floats are computed in float32: not every device has them, and sums in them lose too much."""
    return "float32" if dtype in HALVES else dtype
