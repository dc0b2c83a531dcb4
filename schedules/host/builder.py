"""The means to write a host kernel."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.codegen import builder
from tvm_acl_fusion.schedules.codegen.builder import Array, while_loop
from tvm_acl_fusion.schedules.codegen.indexing import Expr, as_size, filled
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size

LANES = 16  # LLVM splits such a vector into those that the CPU has


def is_host_function(function: Any) -> bool:
    return isinstance(function, tirx.PrimFunc) and bool(function.attrs.get("is_host_kernel"))


def host_kernel(name: str, tensors: Mapping[str, str], body: Callable[..., None]) -> tirx.PrimFunc:
    """Each of the `tensors` is described as in `float32 rows 4`. `body` takes them, and their sizes, by name."""
    sizes: dict[str, Size] = {}
    infos = []
    for dtype, *axes in map(str.split, tensors.values()):
        shape = (int(x) if x.isdecimal() else sizes.setdefault(x, as_size(tirx.Var(x, "int32"), 1)) for x in axes)
        infos.append(TensorInfo(tuple(shape), dtype))
    result: list[tirx.PrimFunc] = []
    with builder.function(infos, result) as arguments:
        body(**dict(zip(tensors, arguments, strict=True)), **{name: size.value for name, size in sizes.items()})
    return result[0].with_attrs({"global_symbol": name, "is_host_kernel": True})


class Variable:
    """A scalar that changes. `value` is read where the expression is used, unless `let` names it first."""

    def __init__(self, name: str, initial: Expr = 0, dtype: str = "int32") -> None:
        self._slot, self._dtype = Array.allocate(name, 1, dtype=dtype), dtype
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._slot[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._slot[0] = filled(value, 1, self._dtype)


@contextmanager
def steps(name: str, start: Expr, stop: Expr, step: Expr = 1) -> Iterator[Expr]:
    """A loop whose bounds and step are known only at run time."""
    position = Variable(name, start)
    with while_loop(position.value < stop):
        yield (current := builder.let(position.value, name))
        position.value = current + tirx.min(step, stop - current)


def across_lanes(kind: str, vector: Expr) -> Expr:
    """The `smin` or `smax` of an integer vector."""
    return tirx.call_llvm_pure_intrin(str(vector.ty.dtype.with_lanes(1)), f"llvm.vector.reduce.{kind}", vector)
