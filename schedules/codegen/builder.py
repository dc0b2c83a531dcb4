"""Helpers for writing TIR from Python, where schedule primitives cannot say what a kernel needs.

Loops and branches are context managers or generators: Python code inside them emits the body.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, is_annotated, is_symbolic, to_tir, typical

_FEW_TILES = 4


def named(name: str, value: Expr) -> Expr:
    return IRBuilder.name(name, value)


def let(value: Expr, name: str = "v") -> Expr:
    """Computes `value` once, here."""
    value = to_tir(value)
    if isinstance(value, int | tuple | tirx.Var | tirx.IntImm | tirx.FloatImm):
        return value
    if str(getattr(value.ty, "dtype", "")) in ("int32", "bool") and any(
        map(is_annotated, tirx.analysis.undefined_vars(value))
    ):
        value = opaque(value)  # or the simplifier analyses it again at each use, to no gain
    return named(name, T.Bind(value))


def run(call: Expr) -> None:
    T.evaluate(call)


@contextmanager
def loop(extent: Expr, name: str, parallel: bool = False, thread: str | None = None) -> Iterator[Expr]:
    if isinstance(extent, int) and extent == 1 and not thread:
        yield 0
        return
    extent = to_tir(extent)
    frame = T.thread_binding(0, extent, thread) if thread else (T.parallel if parallel else T.serial)(0, extent)
    with frame as variable:
        yield named(name, variable)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
        return
    with T.If(tirx.convert(condition)), T.Then():
        yield


@contextmanager
def pragma(name: str, text: str) -> Iterator[None]:
    with T.attr(0, f"pragma_{name}", ir.StringImm(text)):
        yield


@contextmanager
def while_loop(condition: Expr) -> Iterator[None]:
    with T.While(condition):
        yield


def if_else(condition: Expr) -> Iterator[bool]:
    """Emits both branches, and yields the condition's value in each."""
    with T.If(condition):
        with T.Then():
            yield True
        with T.Else():
            yield False


def branch_on_tile_size(index: Expr, total: Size, size: int) -> Iterator[int]:
    """Emits an if-else on whether the tile `index` is full or the remainder, and yields its size in each branch.

    The tiles of a symbolic total may reach past its end. A short tile gets code only if there are typically few.
    """
    whole, rest = divmod(typical(total), size)
    if is_symbolic(total):
        is_worth_code = whole < _FEW_TILES and size > 1 and is_symbolic(total % size)
        rest = rest or size // 2
        yield from (size if x else rest for x in if_else(index * size + rest < total)) if is_worth_code else [size]
    elif whole and rest:
        yield from (size if is_full else rest for is_full in if_else(index < whole))
    else:
        yield rest or size


def vector_type(lanes: int, dtype: str = "float32") -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


class Array:
    """A flat buffer."""

    def __init__(self, buffer: Expr) -> None:
        self.buffer = buffer

    @classmethod
    def allocate(cls, name: str, size: int, lanes: int = 1, scope: str = "local", dtype: str = "float32") -> "Array":
        on_the_stack = {"disable_lower_builtin": True}  # on a CPU, TVM would take it from the heap
        return cls(
            named(name, T.alloc_buffer((size,), vector_type(lanes, dtype), scope=scope, annotations=on_the_stack))
        )

    @classmethod
    def at(cls, name: str, pointer: Expr, size: Size, dtype: str = "float32") -> "Array":
        return cls(named(name, T.decl_buffer((to_tir(size),), dtype, data=pointer)))

    def __getitem__(self, index: Expr) -> Expr:
        return self.buffer[to_tir(index)]

    def __setitem__(self, index: Expr, value: Expr) -> None:
        T.buffer_store(self.buffer, value, [to_tir(index)])

    def address(self, index: Expr) -> Expr:
        return tirx.address_of(self[index])


class Argument(Array):
    """One of a kernel's tensors."""

    def __init__(self, name: str, parameter: Expr, info: TensorInfo) -> None:
        super().__init__(Array.at(name, parameter.data, math.prod(info.buffer_shape), info.buffer_dtype).buffer)
        self.info, self._parameter = info, parameter

    def seen_as(self, info: TensorInfo) -> "Argument":
        """The same memory, with another type and shape."""
        return self if info == self.info else Argument("packed", self._parameter, info)


def scratch(name: str, info: TensorInfo) -> Argument:
    """On a CPU, a tensor from the thread's own pool of memory."""
    size = to_tir(math.prod(info.buffer_shape))
    return Argument(name, named(name, T.alloc_buffer((size,), info.buffer_dtype)), info)


@contextmanager
def function(tensors: Sequence[TensorInfo], result: list[tirx.PrimFunc]) -> Iterator[list[Argument]]:
    """Opens a function over these tensors, and appends it to `result` when it is complete."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"tirx.noalias": True})
        types = [T.Buffer(tuple(map(to_tir, info.buffer_shape)), info.buffer_dtype) for info in tensors]
        parameters = [T.arg(f"t{i}", buffer) for i, buffer in enumerate(types)]
        yield [Argument(f"t{i}", *pair) for i, pair in enumerate(zip(parameters, tensors, strict=True))]
    result.append(builder.get())


class MultiplyAdd(NamedTuple):
    """The part of the micro-kernel that varies by type: `add(accumulator, values, weights)` on vectors."""

    dtype: str = "float32"  # of the accumulators
    add: Callable[[Expr, Expr, Expr], Expr] = lambda accumulator, values, weights: values * weights + accumulator


FMA = MultiplyAdd()
LONGEST_PLAIN_DOT = 8192  # products; a longer serial float32 sum could drift by more than 1e-4
LONGEST_PLAIN_SUM = 128  # terms; norms divide a mean's error by a deviation that may be small
_HALF_BLOCK = 64  # products; serial float16 sums of a whole layer have three to four times the error


def summation_block(terms: Size, dtype: str = "float32") -> int:
    """The block size for a dot product of this length: near its square root, or 0 if a serial sum will do."""
    if dtype == "float16":
        return _HALF_BLOCK if terms > _HALF_BLOCK else 0
    is_long = is_symbolic(terms) or terms > LONGEST_PLAIN_DOT
    return 1 << max(typical(terms).bit_length() // 2, 10) if is_long else 0


class Accumulators:
    """A micro-kernel's tile of rows × vectors accumulators. Every index is a constant, so they live in registers.

    With a `block`, float products are summed in blocks of that many terms, by `end_step` and `finish`.
    `initial` gives the value that the sum at a (row, vector) starts from.
    """

    def __init__(
        self,
        rows: int,
        vectors: int,
        lanes: int,
        multiply_add: MultiplyAdd = FMA,
        block: int = 0,
        initial: Callable[[int, int], Expr] | None = None,
    ) -> None:
        self.rows, self.vectors, self.lanes, self.add = rows, vectors, lanes, multiply_add.add
        self._zero, self._block = filled(0, lanes, multiply_add.dtype), block
        has_totals = block and multiply_add.dtype != "int32"
        self._sums = self._allocate("sums", None if has_totals else initial)
        self._totals = self._allocate("totals", initial) if has_totals else None

    def _allocate(self, name: str, initial: Callable[[int, int], Expr] | None) -> Array:
        array = Array.allocate(name, self.rows * self.vectors, self.lanes, dtype=str(self._zero.ty.dtype.with_lanes(1)))
        for i in range(self.rows * self.vectors):
            array[i] = initial(*divmod(i, self.vectors)) if initial else self._zero
        return array

    def end_step(self, step: Expr, terms_in_a_step: int = 1) -> None:
        """After the last step of each block, moves the accumulators into the totals."""
        if self._totals:
            steps = max(self._block // terms_in_a_step, 1)
            with when(tirx.convert(step % steps) >= steps - 1):
                for i in range(self.rows * self.vectors):
                    self._totals[i] += self._sums[i]
                for i in range(self.rows * self.vectors):
                    self._sums[i] = self._zero

    def finish(self) -> None:
        if self._totals:
            for i in range(self.rows * self.vectors):
                self._sums[i] += self._totals[i]

    def __getitem__(self, position: tuple[int, int]) -> Expr:
        return self._sums[position[0] * self.vectors + position[1]]

    def __setitem__(self, position: tuple[int, int], sums: Expr) -> None:
        self._sums[position[0] * self.vectors + position[1]] = sums

    def accumulate(self, row: int, value: Expr, weights: Sequence[Expr]) -> None:
        """Adds `value` times each vector of weights to one row."""
        value = let(filled(value, self.lanes), "a")
        for vector, weight in enumerate(weights):
            self[row, vector] = self.add(self[row, vector], value, weight)
