"""On a GPU a team is a work-group, which reduces through local memory, or a single thread."""

import functools
from collections.abc import Iterator, Sequence

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import LONGEST_PLAIN_SUM, Accumulators, Array, let, loop, run, when
from tvm_acl_fusion.schedules.codegen.indexing import Expr, ceil_div, filled, lanes_of
from tvm_acl_fusion.schedules.codegen.math import Math
from tvm_acl_fusion.schedules.codegen.teams import SUM, Reduction, SharedRow, Team, Vector
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, barrier, keep_apart, lane
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, typical

_MOST_UNROLLED = 4  # turns, whose loads are then in flight together


class LocalRow(SharedRow):
    def __init__(self, name: str, size: int) -> None:
        self.memory = Array.allocate(name, ceil_div(size, VECTOR), VECTOR, "shared")

    def load(self, offset: Expr, lanes: int) -> Expr:
        dtype = filled(0, lanes).ty
        return tirx.call_extern(dtype, f"load_local_float32x{lanes}", self.memory.address(0), offset)

    def store(self, offset: Expr, value: Expr) -> None:
        run(tirx.call_extern("int32", f"store_local_float32x{lanes_of(value)}", self.memory.address(0), offset, value))


class ThreadTeam(Team):
    def __init__(self, math: Math, thread: Expr = 0, size: int = 1) -> None:
        self._math, self._thread, self._size = math, thread, size
        self.is_first = size == 1 or thread < 1
        self.arrays: list[Array] = []

    def _turns(self, width: Size, lanes: int) -> Iterator[tuple[Expr, Expr]]:
        step = lanes * self._size

        def own(turn: Expr, is_whole: bool) -> Iterator[tuple[Expr, Expr]]:
            column = let(turn * step + self._thread * lanes, "column")
            with when(is_whole or column < width):
                yield turn, column

        if is_symbolic(width) or ceil_div(width, step) > _MOST_UNROLLED:
            with loop(ceil_div(width, step), "turn") as turn:
                yield from own(turn, width % step == 0)
        else:
            for turn in range(ceil_div(width, step)):
                yield from own(turn, (turn + 1) * step <= width)

    def columns(self, width: Size, lanes: int = 0, reverse: Expr = 0) -> Iterator[tuple[Expr, int]]:
        lanes = lanes or vector_lanes(width)
        return ((column, lanes) for _, column in self._turns(width, lanes))

    def _combined(self, reduction: Reduction, values: Sequence[Expr]) -> Expr:
        """All their lanes, as a tree."""
        scalars = [lane(value, i) for value in map(self._math.let, values) for i in range(lanes_of(value))]
        combine = functools.partial(reduction.combine, self._math)
        while len(scalars) > 1:
            scalars = [self._math.let(functools.reduce(combine, scalars[i : i + 2])) for i in range(0, len(scalars), 2)]
        return scalars[0]

    def reduce(self, reduction: Reduction, width: Size, vector: Vector) -> Expr:
        lanes = vector_lanes(width)
        turns = ceil_div(width, lanes * self._size)
        is_long = reduction is SUM and (is_symbolic(turns) or turns > LONGEST_PLAIN_SUM)
        block = is_long * max(LONGEST_PLAIN_SUM, 1 << typical(turns).bit_length() // 2)
        own = Accumulators(1, 1, 1, block=block, initial=lambda m, v: filled(reduction.identity, 1))
        for turn, column in self._turns(width, lanes):
            value = self._combined(reduction, [vector(column, lanes)])
            own[0, 0] = reduction.combine(self._math, own[0, 0], value)
            own.end_step(turn)
        own.finish()
        if self._size == 1:
            return self._math.let(own[0, 0])
        parts = self.array("parts", self._size)
        parts.store(self._thread, own[0, 0])
        barrier()
        return self._combined(reduction, [parts.load(i, VECTOR) for i in range(0, self._size, VECTOR)])

    def array(self, name: str, size: int) -> SharedRow:
        self.arrays.append((row := LocalRow(name, size)).memory)
        return row

    def barrier(self) -> None:
        barrier()

    def finish(self) -> None:
        if self.arrays:
            keep_apart(self.arrays)


def vector_lanes(width: Size) -> int:
    return VECTOR if width % VECTOR == 0 else 1
