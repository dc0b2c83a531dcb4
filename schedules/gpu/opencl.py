"""The parts of OpenCL C that TVM's code generator does not reach by itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import ir, tirx

from schedules.indexing import Expr, lanes_of
from schedules.tir import Array, loop, pragma, run, vector_type

VECTOR = 4  # float32 values in the widest access

# TVM writes vload4, which promises no alignment, so NVIDIA's compiler splits it into four loads.
_ALIGNED_ACCESS = "".join(
    f"#define load{n}(p) (*(__global const float{n}*)(p))\n#define store{n}(p, v) (*(__global float{n}*)(p) = (v))\n"
    for n in (2, 4)
)


@contextmanager
def work_groups(count: int, size: int) -> Iterator[tuple[Expr, Expr]]:
    with (
        loop(count, "group", thread="blockIdx.x") as group,
        loop(size, "thread", thread="threadIdx.x") as thread,
        pragma("import_c", _ALIGNED_ACCESS),
    ):
        yield group, thread


def barrier() -> None:
    run(tirx.call_intrin("int32", "tirx.tvm_storage_sync", ir.StringImm("shared")))


def load_aligned(tensor: Array, offset: Expr, lanes: int) -> Expr:
    if lanes == 1:
        return tensor[offset]
    return tirx.call_extern(vector_type(lanes), f"load{lanes}", tensor.address(offset))


def store_aligned(tensor: Array, offset: Expr, value: Expr) -> None:
    run(tirx.call_extern("int32", f"store{lanes_of(value)}", tensor.address(offset), value))


def pack(values: Sequence[Expr]) -> Expr:
    """A vector of scalars."""
    if len(values) == 1:
        return values[0]
    if values[0].ty.dtype != "float32":
        return tuple(values)  # only float32 is ever moved as a vector
    return tirx.call_pure_extern(vector_type(len(values)), f"(float{len(values)})", *values)


def lane(value: Expr, index: int) -> Expr:
    if isinstance(value, tuple):
        return value[index]
    return value if lanes_of(value) == 1 else tirx.Shuffle([value], [index])
