"""The parts of OpenCL C that TVM's code generator does not reach by itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import ir, tirx

from tvm_acl_fusion.schedules.codegen.builder import Argument, Array, loop, run, vector_type
from tvm_acl_fusion.schedules.codegen.indexing import Expr, lanes_of

VECTOR = 4  # values in the widest access

C_TYPES = {"float32": "float", "int32": "int", "int16": "short", "int8": "char", "uint8": "uchar"}
VECTOR_TYPES = (*C_TYPES, "float16")

# The extensions that kernels use where a device has them. The runtime has the same list.
HALVES, KHRONOS_DOT = "cl_khr_fp16", "cl_khr_integer_dot_product"
ARM_DOT, ARM_DOT_ACC = "cl_arm_integer_dot_product_int8", "cl_arm_integer_dot_product_accumulate_int8"


def has(extension: str) -> str:
    """The preprocessor's condition. Clang may define the macro though the device lacks it, so the runtime says too."""
    return f"defined({extension}) && !defined(LACKS_{extension})"


@contextmanager
def work_groups(count: int, size: int) -> Iterator[tuple[Expr, Expr]]:
    with loop(count, "group", thread="blockIdx.x") as group, loop(size, "thread", thread="threadIdx.x") as thread:
        yield group, thread


def barrier() -> None:
    run(tirx.call_intrin("int32", "tirx.tvm_storage_sync", ir.StringImm("shared")))


def keep_apart(arrays: Sequence[Array]) -> None:
    """Uses each local array. TVM merges those whose uses do not overlap, whether or not a barrier lies between."""
    run(tirx.call_extern("int32", "keep_apart", *(array.address(0) for array in arrays)))


def load_at(address: Expr, dtype: str, lanes: int) -> Expr:
    """An aligned vector. Halves arrive as float32."""
    return tirx.call_extern(vector_type(lanes, held_as(dtype)), f"load_{dtype}x{lanes}", address)


def store_at(address: Expr, dtype: str, value: Expr) -> None:
    """An aligned vector. Halves are given as float32."""
    run(tirx.call_extern("int32", f"store_{dtype}x{lanes_of(value)}", address, value))


class VirtualTensor(Argument, ABC):
    """Stands in for a kernel's argument, though it is not in global memory."""

    @abstractmethod
    def load(self, offset: Expr, lanes: int) -> Expr:
        """As `load_aligned`. It may emit statements."""


def load_aligned(tensor: Argument, offset: Expr, lanes: int) -> Expr:
    if isinstance(tensor, VirtualTensor):
        return tensor.load(offset, lanes)
    dtype = tensor.info.dtype
    return tensor[offset].astype(held_as(dtype)) if lanes == 1 else load_at(tensor.address(offset), dtype, lanes)


def held_as(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def as_type(value: Expr, dtype: str) -> Expr:
    """The same bits."""
    lanes = lanes_of(value)
    if str(value.ty.dtype) == vector_type(lanes, dtype):
        return value
    return tirx.call_pure_extern(vector_type(lanes, dtype), f"as_{C_TYPES[dtype]}{lanes}", value)


def pack(values: Sequence[Expr]) -> Expr:
    """A vector of scalars."""
    dtype, lanes = str(values[0].ty.dtype), len(values)
    if lanes == 1:
        return values[0]
    if dtype not in C_TYPES:
        return tuple(values)  # other types are never moved as vectors
    return tirx.call_pure_extern(vector_type(lanes, dtype), f"({C_TYPES[dtype]}{lanes})", *values)


def lane(value: Expr, index: int) -> Expr:
    if isinstance(value, tuple):
        return value[index]
    return value if lanes_of(value) == 1 else tirx.Shuffle([value], [index])
