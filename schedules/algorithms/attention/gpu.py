"""Attention on a GPU. Each thread keeps running maxima and sums in registers, and reads its operands in place.

work-group for matrix, block of queries, slice of the output's columns:
    thread for part of the keys, query:
        for step of keys:  scores; raise the maxima; sums = sums × correction + powers × values
    merge the parts through local memory, and apply the epilogue
"""

import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.attention.operands import LOWEST, Matrix, Scores, matrix_offset
from tvm_acl_fusion.schedules.algorithms.base import tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, Array, let, loop, when
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    all_of,
    ceil_div,
    filled,
    guarded,
    offset_in_runs,
    round_up,
    unravel,
)
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.codegen.math import select
from tvm_acl_fusion.schedules.codegen.teams import Vector
from tvm_acl_fusion.schedules.gpu.backend import GpuCodegen
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, barrier, keep_apart, lane, pack, work_groups
from tvm_acl_fusion.schedules.gpu.tensor_cores import CHUNK, EXCHANGE, WARP
from tvm_acl_fusion.schedules.ops.dims import is_symbolic, to_tir, typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT32, MMA_TF32, Dot
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

_WARP_QUERIES, _WARP_KEYS, _WARP_COLUMNS = 16, 8, 32  # of one instruction, and of one vector in each thread
_WIDEST_SLICE, _WIDEST_MOBILE_SLICE = 64, 16  # columns whose sums fit the registers
_STEPS_IN_A_BLOCK = 512  # of a blocked sum; a longer serial one could drift
_DEEPEST_HELD = 64  # values of a query that stay in registers


@dataclass(frozen=True)
class GpuAttentionConfig:
    queries: int  # of a work-group
    parts: int  # into which its threads cut the keys
    columns: int  # of the output
    keys: int  # in a thread's step
    dot: Dot = FLOAT32

    @property
    def threads(self) -> int:
        return self.queries * self.parts * (2 if self.dot == MMA_TF32 else 1)

    def fields(self) -> dict[str, Any]:
        return {"n0": self.columns, "k0": self.keys, "threads": (self.queries, 1, self.parts), "dot": self.dot.name}


def config_for(problem: Problem, target: GpuTarget) -> GpuAttentionConfig:
    """A work-group takes fewer queries, and cuts the keys into more parts, until every core has one."""
    sizes = Scores(problem)
    queries, keys = typical(sizes.queries), typical(sizes.keys)
    has_halves = all(x.dtype == "float16" for x in problem.inputs[:3]) and sizes.depth <= 2 * _DEEPEST_HELD
    dot = MMA_TF32 if has_halves and MMA_TF32 in target.dots else FLOAT32
    widest = _WIDEST_SLICE if target.local_memory else _WIDEST_MOBILE_SLICE
    multiple, least, step = (_WARP_COLUMNS, _WARP_QUERIES, 2 * _WARP_KEYS) if dot == MMA_TF32 else (VECTOR, 4, 2)
    columns = round_up(ceil_div(sizes.width, ceil_div(sizes.width, widest)), multiple)
    rows = target.work_group // 2 if target.local_memory else target.work_group  # queries × parts
    slices, parts = typical(sizes.matrices) * ceil_div(sizes.width, columns), 1
    while rows // parts > least:
        has_idle_cores = target.local_memory and slices * ceil_div(queries, rows // parts) < 2 * target.cores
        if not (has_idle_cores or 2 * queries <= rows // parts) or parts * step >= keys:
            break
        parts *= 2
    return GpuAttentionConfig(min(rows // parts, round_up(queries, least)), parts, columns, step, dot)


def _sum(values: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.add, values)


def _highest(values: Sequence[Expr]) -> Expr:
    """The first is no NaN, and OpenCL's `fmax` ignores any other that is."""
    return functools.reduce(lambda a, b: tirx.call_pure_extern("float32", "fmax", a, b), values)


class _Sums:
    """A thread's weighted values, and for each of its rows the maximum and the sum of the powers below that."""

    def __init__(self, tile: Accumulators, rows: int) -> None:
        self.tile, self.totals = tile, Accumulators(rows, 1, 1)
        self.peaks = Accumulators(rows, 1, 1, initial=lambda m, v: filled(LOWEST, 1))
        self.places = list(itertools.product(range(tile.rows), range(tile.vectors)))

    def add(self, other: "_Sums") -> None:
        """For sums with the same maxima."""
        for place in self.places:
            self.tile[place] += other.tile[place]
        for m in range(self.totals.rows):
            self.totals[m, 0] += other.totals[m, 0]

    def clear(self) -> None:
        for place in self.places:
            self.tile[place] = filled(0, VECTOR)
        for m in range(self.totals.rows):
            self.totals[m, 0] = filled(0, 1)


class _LoopNest(ABC):
    """A subclass has the two products. A thread holds some `rows` of the work-group's queries."""

    rows: list[Expr]
    part: Expr
    tile: Accumulators

    def __init__(self, kernel: Kernel, codegen: GpuCodegen, operands: Sequence[Argument], index: Expr, thread: Expr):
        self.sizes, self.config, self.codegen, self.thread = Scores(kernel.problem), kernel.config, codegen, thread
        self.batch, block, nth = (let(digit) for digit in unravel(index, _grid(kernel)))
        self.first_query, self.first_column = block * self.config.queries, nth * self.config.columns
        self.queries, self.keys, self.values = (Matrix(codegen, operands[i], self.batch, i == 1) for i in range(3))
        self.masks = [(mask, let(matrix_offset(mask.info, self.batch), "mask")) for mask in operands[3:]]
        self.arrays: list[Array] = []

    def local_array(self, name: str, size: int, lanes: int, dtype: str = "float32") -> Array:
        self.arrays.append(self.codegen.local_array(name, size, lanes, dtype))
        return self.arrays[-1]

    def query(self, row: Expr) -> Expr:
        """Rows past the end repeat the last one. Their results are never stored."""
        return tirx.min(tirx.convert(self.first_query + row), to_tir(self.sizes.queries - 1))

    def key(self, key: Expr) -> Expr:
        return tirx.min(tirx.convert(key), to_tir(self.sizes.keys - 1))

    def has_key(self, key: Expr) -> Expr:
        return self.sizes.keys % (self.config.keys * self.config.parts) == 0 or key < self.sizes.keys

    @staticmethod
    def vector(row: Vector, column: Expr, width: int, multiple: int, exists: Expr = True) -> Expr:
        """Zeros stand for what is past the `width`. The threads read up to the next `multiple`."""
        if width % VECTOR:
            return let(pack([guarded(all_of(exists, column + i < width), row(column + i, 1)) for i in range(VECTOR)]))
        return let(guarded(all_of(exists, width % multiple == 0 or column < width), row(column, VECTOR)))

    def value_vectors(self, key: Expr, columns: Sequence[Expr]) -> list[Expr]:
        row, sizes = self.values.row(self.key(key)), (self.sizes.width, self.config.columns)
        return [self.vector(row, tirx.convert(self.first_column + x), *sizes, self.has_key(key)) for x in columns]

    @abstractmethod
    def scores(self, first: Expr) -> tuple[list[Expr], list[list[Expr]]]:
        """The keys that this thread has of a step, and for each of its rows their products with the query."""

    @abstractmethod
    def accumulate(self, keys: Sequence[Expr], powers: Sequence[Sequence[Expr]]) -> None:
        """Adds the weighted values to the tile."""

    @abstractmethod
    def by_lane(self, factors: Sequence[Expr]) -> Expr:
        """One for each of its rows, as the lanes of the tile's vectors need them."""

    @abstractmethod
    def results(self) -> Iterator[tuple[int, Expr, Expr]]:
        """Yields each of its rows with each vector that it has of that: (row, column, sums)."""

    def across_the_row(self, combine: Any, value: Expr) -> Expr:
        """Combines a value with those of the other threads that share its row."""
        return value

    def _modified(self, row: Expr, key: Expr, product: Expr) -> Expr:
        entries = []
        for mask, start in self.masks:
            offsets = map(offset_in_runs, (self.query(row), self.key(key)), mask.info.layout.axes[-2:])
            entries.append(self.codegen.load(mask, sum(offsets, start), 1))
        score = self.sizes.modified(self.codegen, self.codegen.math.let(product * self.sizes.op.scale), entries)
        return self.codegen.math.let(score if (has := self.has_key(key)) is True else select(has, score, -math.inf))

    def _raise(self, sums: _Sums, peaks: Sequence[Expr]) -> None:
        """Brings the sums to these maxima."""
        named = self.codegen.math.let
        corrections = [named(tirx.exp(named(sums.peaks[m, 0] - peak))) for m, peak in enumerate(peaks)]
        factor = let(self.by_lane([named(self.sizes.weight(correction)) for correction in corrections]))
        for place in sums.places:
            sums.tile[place] *= factor
        for m, peak in enumerate(peaks):
            sums.peaks[m, 0], sums.totals[m, 0] = peak, sums.totals[m, 0] * corrections[m]

    def emit(self, writer: EpilogueWriter) -> None:
        config, named, rows = self.config, self.codegen.math.let, range(len(self.rows))
        own, steps = _Sums(self.tile, len(rows)), ceil_div(self.sizes.keys, config.keys * config.parts)
        is_long = is_symbolic(steps) or steps > _STEPS_IN_A_BLOCK
        earlier = _Sums(Accumulators(self.tile.rows, self.tile.vectors, VECTOR), len(rows)) if is_long else None
        with loop(steps, "step") as step:
            keys, products = self.scores(let((step * config.parts + self.part) * config.keys, "first"))
            scores = [list(map(functools.partial(self._modified, self.rows[m]), keys, products[m])) for m in rows]
            peaks = [named(self.across_the_row(_highest, named(_highest([own.peaks[m, 0], *scores[m]])))) for m in rows]
            self._raise(own, peaks)
            powers = [[named(tirx.exp(named(score - peaks[m]))) for score in scores[m]] for m in rows]
            for m in rows:
                own.totals[m, 0] += _sum(powers[m])
            self.accumulate(keys, [[named(self.sizes.weight(power)) for power in powers[m]] for m in rows])
            if earlier:
                with when(step % _STEPS_IN_A_BLOCK >= _STEPS_IN_A_BLOCK - 1):
                    self._raise(earlier, peaks)
                    earlier.add(own)
                    own.clear()
        peaks = [named(opaque(own.peaks[m, 0])) for m in rows]
        if earlier:
            self._raise(earlier, peaks)
            own.add(earlier)
        sums = [named(self.across_the_row(_sum, named(opaque(own.totals[m, 0])))) for m in rows]
        if config.parts > 1:
            self._merge(writer, peaks, sums)
            return
        factors = [filled(named(self.sizes.factor(total)), VECTOR) for total in sums]
        for m, column, value in self.results():
            self._write(writer, self.rows[m], column, value * factors[m])

    def _merge(self, writer: EpilogueWriter, peaks: Sequence[Expr], totals: Sequence[Expr]) -> None:
        config, named, width = self.config, self.codegen.math.let, self.config.columns // VECTOR
        pitch = width + 1  # a row ends with its maximum and its sum, which also staggers the rows over the banks
        merged = self.local_array("merged", config.parts * config.queries * pitch, VECTOR)
        starts = [let((self.part * config.queries + row) * pitch, "start") for row in self.rows]
        for m, column, value in self.results():
            merged[starts[m] + column // VECTOR] = value
        with when(self.is_first_of_the_row):
            for start, peak, total in zip(starts, peaks, totals, strict=True):
                merged[start + width] = pack([peak, total, peak, total])
        barrier()
        with loop(ceil_div(config.queries * width, config.threads), "turn") as turn:
            row, vector = (let(digit) for digit in unravel(turn * config.threads + self.thread, (0, width)))
            with when(config.queries * width % config.threads == 0 or row < config.queries):
                own = [(part * config.queries + row) * pitch for part in range(config.parts)]
                ends = [let(merged[start + width]) for start in own]
                peak = named(_highest([lane(end, 0) for end in ends]))
                weights = [named(tirx.exp(named(lane(end, 0) - peak))) for end in ends]
                total = named(_sum([lane(end, 1) * weight for end, weight in zip(ends, weights, strict=True)]))
                terms = (
                    merged[x + vector] * filled(self.sizes.weight(w), VECTOR) for x, w in zip(own, weights, strict=True)
                )
                self._write(writer, row, vector * VECTOR, _sum(list(terms)) * filled(self.sizes.factor(total), VECTOR))
        keep_apart(self.arrays)

    @property
    def is_first_of_the_row(self) -> Expr:
        return True

    def _write(self, writer: EpilogueWriter, row: Expr, column: Expr, value: Expr) -> None:
        sizes, value = self.sizes, let(value)
        query, column = tirx.convert(self.first_query + row), tirx.convert(self.first_column + column)
        lanes = 1 if sizes.width % VECTOR else VECTOR
        with when(sizes.queries % self.config.queries == 0 or query < sizes.queries):
            for i in range(0, VECTOR, lanes):
                with when(sizes.width % self.config.columns == 0 or column + i < sizes.width):
                    writer.write(
                        self.batch * sizes.queries + query, column + i, value if lanes > 1 else lane(value, i), lanes
                    )


class _ThreadLoopNest(_LoopNest):
    """A thread has one query, and multiplies with FMAs."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.part, *self.rows = (let(x) for x in unravel(self.thread, (self.config.parts, self.config.queries)))
        self.tile = Accumulators(1, self.config.columns // VECTOR, VECTOR)
        self._query, depth = self.queries.row(self.query(self.rows[0])), self.sizes.depth
        is_held = self.codegen.target.local_memory and depth <= _DEEPEST_HELD
        self._held = [self._of(self._query, x) for x in range(0, depth, VECTOR)] if is_held else []

    def _of(self, row: Vector, column: Expr) -> Expr:
        return self.vector(row, tirx.convert(column), self.sizes.depth, VECTOR)

    def _query_vectors(self) -> Iterator[tuple[Expr, Expr]]:
        yield from ((nth * VECTOR, vector) for nth, vector in enumerate(self._held))
        if not self._held:
            with loop(ceil_div(self.sizes.depth, VECTOR), "vector") as nth:
                yield nth * VECTOR, self._of(self._query, nth * VECTOR)

    def scores(self, first: Expr) -> tuple[list[Expr], list[list[Expr]]]:
        keys = [first + i for i in range(self.config.keys)]
        rows, sums = [self.keys.row(self.key(key)) for key in keys], Accumulators(len(keys), 1, VECTOR)
        for column, query in self._query_vectors():
            for i, row in enumerate(rows):
                sums.accumulate(i, query, [self._of(row, column)])
        return keys, [[_sum([lane(let(sums[i, 0]), j) for j in range(VECTOR)]) for i in range(len(keys))]]

    def accumulate(self, keys: Sequence[Expr], powers: Sequence[Sequence[Expr]]) -> None:
        for key, power in zip(keys, powers[0], strict=True):
            self.tile.accumulate(0, power, self.value_vectors(key, range(0, self.config.columns, VECTOR)))

    def by_lane(self, factors: Sequence[Expr]) -> Expr:
        return filled(factors[0], VECTOR)

    def results(self) -> Iterator[tuple[int, Expr, Expr]]:
        return ((0, v * VECTOR, self.tile[0, v]) for v in range(self.tile.vectors))


class _WarpLoopNest(_LoopNest):
    """A warp has 16 queries, and multiplies on tensor cores.

    With tf32 a word is one value, so the scores are the next instruction's operand as they lie in the registers, and
    the values need no transpose. Thread (g, t) has the rows g and g + 8, and of each 8 keys the pair 2t and 2t + 1.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config = self.config
        sizes = config.parts, config.queries // _WARP_QUERIES, *WARP
        self.part, warp, self.g, self.t = (let(digit) for digit in unravel(self.thread, sizes))
        self.rows = [warp * _WARP_QUERIES + self.g + i for i in (0, WARP[0])]
        self.tile = Accumulators(config.columns // _WARP_COLUMNS, VECTOR, VECTOR)
        self._exchange = self.local_array("exchange", config.threads * EXCHANGE // VECTOR, VECTOR, "int32").address(0)
        self._held = [self._vectors(self.queries.row(self.query(row))) for row in self.rows]

    def _vectors(self, row: Vector) -> list[Expr]:
        depth = self.sizes.depth
        return [self.vector(row, first + self.t * VECTOR, depth, CHUNK) for first in range(0, depth, CHUNK)]

    def _mma(self, sums: Expr, *operands: Expr) -> Expr:
        words = [tirx.call_pure_extern("int32", "as_int", operand) for operand in operands]
        return tirx.call_extern("float32x4", MMA_TF32.name, self._exchange, sums, *words)

    @property
    def is_first_of_the_row(self) -> Expr:
        return self.t < 1

    def across_the_row(self, combine: Any, value: Expr) -> Expr:
        for mask in (1, 2):
            other = let(tirx.call_extern("float32", "shuffle_xor", self._exchange, value, mask))
            value = self.codegen.math.let(combine([value, other]))
        return value

    def scores(self, first: Expr) -> tuple[list[Expr], list[list[Expr]]]:
        starts = [first + i for i in range(0, self.config.keys, _WARP_KEYS)]
        loaded, sums = (
            [self._vectors(self.keys.row(self.key(x + self.g))) for x in starts],
            Accumulators(len(starts), 1, VECTOR),
        )
        for chunk, i, n in itertools.product(range(len(loaded[0])), (0, 2), range(len(starts))):
            a = [lane(held[chunk], word) for word in (i, i + 1) for held in self._held]
            sums[n, 0] = self._mma(sums[n, 0], *a, lane(loaded[n][chunk], i), lane(loaded[n][chunk], i + 1))
        tiles = [let(sums[n, 0]) for n in range(len(starts))]
        keys = [let(start + 2 * self.t + i, "key") for start in starts for i in (0, 1)]
        return keys, [[lane(tile, 2 * m + i) for tile in tiles for i in (0, 1)] for m in (0, 1)]

    def accumulate(self, keys: Sequence[Expr], powers: Sequence[Sequence[Expr]]) -> None:
        columns = [first + self.g * VECTOR for first in range(0, self.config.columns, _WARP_COLUMNS)]
        values = [self.value_vectors(key, columns) for key in keys]
        for block, e in itertools.product(range(self.tile.rows), range(VECTOR)):
            for n in range(0, len(keys), 2):
                a = [powers[m][n + i] for i in (0, 1) for m in (0, 1)]
                self.tile[block, e] = self._mma(
                    self.tile[block, e], *a, *(lane(values[n + i][block], e) for i in (0, 1))
                )

    def by_lane(self, factors: Sequence[Expr]) -> Expr:
        return pack([factors[m] for m in (0, 0, 1, 1)])

    def results(self) -> Iterator[tuple[int, Expr, Expr]]:
        for block, m, i in itertools.product(range(self.tile.rows), (0, 1), (0, 1)):
            value = pack([lane(self.tile[block, e], 2 * m + i) for e in range(VECTOR)])
            yield m, block * _WARP_COLUMNS + (2 * self.t + i) * VECTOR, value


def _grid(kernel: Kernel) -> tuple[Expr, ...]:
    sizes, config = Scores(kernel.problem), kernel.config
    return sizes.matrices, ceil_div(sizes.queries, config.queries), ceil_div(sizes.width, config.columns)


@tir_kernel
def gpu_attention(kernel: Kernel, codegen: GpuCodegen, writer: EpilogueWriter, **operands: Argument) -> None:
    kind = _WarpLoopNest if kernel.config.dot == MMA_TF32 else _ThreadLoopNest
    with work_groups(math.prod(_grid(kernel)), kernel.config.threads) as (index, thread):
        kind(kernel, codegen, list(operands.values()), index, thread).emit(writer)
