"""On a CPU a team is one thread, whose vectors sweep the row."""

from collections.abc import Iterator

from tvm_acl_fusion.schedules.codegen.builder import LONGEST_PLAIN_SUM, Accumulators, Array, let, loop
from tvm_acl_fusion.schedules.codegen.indexing import Expr, adjacent, filled, lanes_of, part_of
from tvm_acl_fusion.schedules.codegen.math import Math
from tvm_acl_fusion.schedules.codegen.teams import SUM, Reduction, SharedRow, Team, Vector
from tvm_acl_fusion.schedules.cpu.rows import vectors
from tvm_acl_fusion.schedules.cpu.shuffles import whole_vector
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, typical

_CHAINS = 4  # independent partial results, which hide an addition's latency
_LONGEST_KEPT = 8192  # floats on the stack


class _StackRow(SharedRow):
    def __init__(self, name: str, size: int) -> None:
        self.memory = Array.allocate(name, size)

    def load(self, offset: Expr, lanes: int) -> Expr:
        return self.memory[adjacent(offset, lanes)]

    def store(self, offset: Expr, value: Expr) -> None:
        self.memory[adjacent(offset, lanes_of(value))] = value


class VectorTeam(Team):
    def __init__(self, math: Math, lanes: int, parallel: bool = False) -> None:
        """With `parallel`, the pool's threads share out the loops that are given their `lanes`."""
        self._math, self._lanes, self._parallel = math, lanes, parallel

    def columns(self, width: Size, lanes: int = 0, reverse: Expr = 0) -> Iterator[tuple[Expr, int]]:
        if not lanes:
            yield from vectors(width, self._lanes)
            return
        with loop(width // lanes, "vector", parallel=self._parallel) as nth:
            own = nth if self._parallel else nth + reverse * (width // lanes - 1 - 2 * nth)
            yield let(own * lanes, "column"), lanes

    def reduce(self, reduction: Reduction, width: Size, vector: Vector) -> Expr:
        def combine(partial: Expr, value: Expr) -> Expr:
            return self._math.let(reduction.combine(self._math, self._math.let(partial), self._math.let(value)))

        def halved(value: Expr, lanes: int) -> Expr:
            while (half := lanes_of(value := self._math.let(value)) // 2) >= lanes:
                value = combine(part_of(value, 0, half), part_of(value, half, half))
            return value

        def start(lanes: int, block: int = 0) -> Accumulators:
            return Accumulators(1, 1, lanes, block=block, initial=lambda m, v: filled(reduction.identity, lanes))

        lanes = self._lanes if is_symbolic(width) else min(self._lanes, 1 << (width - 1).bit_length())
        partial, wide, done = start(lanes), _CHAINS * lanes, 0
        if is_symbolic(width) or width >= 2 * wide:
            is_long = reduction is SUM and (is_symbolic(width) or width > LONGEST_PLAIN_SUM * wide)
            chains = start(wide, is_long * max(LONGEST_PLAIN_SUM, 1 << typical(width // wide).bit_length() // 2))
            with loop(width // wide, "step") as step:
                chains[0, 0] = combine(chains[0, 0], vector(step * wide, wide))
                chains.end_step(step)
            chains.finish()
            partial[0, 0], done = halved(chains[0, 0], lanes), width // wide * wide
        for column, count in vectors(width - done, lanes):
            partial[0, 0] = combine(
                partial[0, 0], whole_vector(vector(done + column, count), lanes, reduction.identity)
            )
        return halved(partial[0, 0], 1)

    def sum_and_keep(self, width: Size, vector: Vector) -> tuple[Expr, Vector]:
        if is_symbolic(width) or width > _LONGEST_KEPT:
            return super().sum_and_keep(width, vector)
        kept = self.array("kept", width)

        def keeping(column: Expr, lanes: int) -> Expr:
            kept.store(column, value := self._math.let(vector(column, lanes)))
            return value

        return self.reduce(SUM, width, keeping), kept.load

    def array(self, name: str, size: int) -> SharedRow:
        return _StackRow(name, size)
