"""Attention on a CPU. The lanes of a vector are queries, so the softmax needs no operation across lanes.

parallel for matrix, block of queries:
    transpose the queries
    for block of keys:
        scores[key][query] = keys × queries             each key's values are broadcast
        raise the running maxima, and turn the scores into powers
        sums[column][query] = sums × correction + values × powers
    transpose the sums, and apply the epilogue
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.attention.operands import LOWEST, Matrix, Scores, matrix_offset
from tvm_acl_fusion.schedules.algorithms.base import Operand, Plan, te_kernel, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import (
    Accumulators,
    Argument,
    Array,
    branch_on_tile_size,
    let,
    loop,
    scratch,
)
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    adjacent,
    ceil_div,
    filled,
    offset_in_runs,
    part_of,
    round_up,
    unravel,
)
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.codegen.math import select
from tvm_acl_fusion.schedules.cpu.backend import CpuCodegen
from tvm_acl_fusion.schedules.cpu.gemm import prefetch
from tvm_acl_fusion.schedules.cpu.rows import vectors
from tvm_acl_fusion.schedules.cpu.shuffles import transposed, whole_vector
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import is_symbolic, to_tir, typical
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget

_MOST_ROWS = 12  # of a register tile
_MOST_KEYS = 54  # in a block, whose scores then stay in the L1 cache


@dataclass(frozen=True)
class CpuAttentionConfig:
    lanes: int
    vectors: int  # of queries in a block
    keys: int  # in a block

    def fields(self) -> dict[str, Any]:
        return {"m0": self.keys, "n0": self.vectors * self.lanes}


def _tile_rows(vectors: int, target: CpuTarget) -> int:
    return min((target.tile_registers - vectors - 1) // vectors, _MOST_ROWS, 24 // vectors)


def config_for(problem: Problem, target: CpuTarget) -> CpuAttentionConfig:
    scores = Scores(problem)
    vectors = min(4 if target.registers > 16 else 3, ceil_div(typical(scores.queries), target.lanes))
    keys = _MOST_KEYS if is_symbolic(scores.keys) else ceil_div(scores.keys, ceil_div(scores.keys, _MOST_KEYS))
    return CpuAttentionConfig(target.lanes, vectors, round_up(keys, _tile_rows(vectors, target)))


@te_kernel
def transpose_mask(kernel: Kernel, mask: Placeholder) -> Element:
    """Writes (matrix, key, query), with whole blocks of queries."""
    *batch, queries, _ = mask.info.shape
    return lambda n, key, query: mask(*unravel(n, batch), tirx.min(query, to_tir(queries - 1)), key)


def _varies_by_query(mask: TensorInfo) -> bool:
    return any(stride != 0 for _, stride in mask.layout.axes[-2])


def plan_mask(plan: Plan, mask: Operand, config: CpuAttentionConfig) -> Operand:
    """A constant mask is transposed once, in the Prepare stage."""
    if not _varies_by_query(mask.info):
        return mask
    *batch, queries, keys = mask.info.buffer_shape
    whole = Operand(mask.number, replace(mask.info.dense, shape=mask.info.buffer_shape))
    shape = math.prod(batch), keys, round_up(queries, config.vectors * config.lanes)
    transposed = TensorInfo(shape, "bool" if mask.info.dtype == "bool" else "float32")
    return plan.add(transpose_mask, {"mask": whole}, transposed, problem=Problem(None, (), transposed))


class _Block:
    """A block of queries of one matrix, so many vectors wide."""

    def __init__(self, kernel: Kernel, codegen: CpuCodegen, batch: Expr, first: Expr, width: int) -> None:
        self.problem, self.config, self.codegen = kernel.problem, kernel.config, codegen
        self.sizes, self.batch, self.first, self.vectors = Scores(kernel.problem), batch, first, range(width)
        self.lanes, self.rows = codegen.lanes, _tile_rows(width, codegen.target)
        self.peaks, self.totals = self._vectors(LOWEST), self._vectors(0)
        self.queries, self.sums, self.scores = (
            scratch(name, TensorInfo((round_up(rows, multiple) * width * self.lanes,)))
            for name, rows, multiple in [
                ("queries", self.sizes.depth, self.lanes),
                ("sums", self.sizes.width, self.lanes),
                ("scores", self.config.keys, self.rows),
            ]
        )
        rows = round_up(self.config.keys, self.rows)
        self.copy = scratch("copy", TensorInfo((rows * max(self.sizes.depth, self.sizes.width),)))
        with loop(round_up(self.sizes.width, self.lanes) * width, "vector") as nth:
            self.sums[adjacent(nth * self.lanes, self.lanes)] = filled(0, self.lanes)

    def _vectors(self, initial: float) -> Accumulators:
        return Accumulators(1, len(self.vectors), self.lanes, initial=lambda m, v: filled(initial, self.lanes))

    def _at(self, row: Expr, v: Expr) -> Expr:
        return adjacent((row * len(self.vectors) + v) * self.lanes, self.lanes)

    def load_queries(self, queries: Matrix) -> None:
        lanes = self.lanes
        with loop(len(self.vectors), "v") as v:
            last = to_tir(self.sizes.queries - 1)
            rows = [queries.row(tirx.min(self.first + v * lanes + i, last)) for i in range(lanes)]
            for column, count in vectors(self.sizes.depth, lanes):
                for i, vector in enumerate(transposed([whole_vector(x(column, count), lanes) for x in rows])):
                    self.queries[self._at(column + i, v)] = vector * filled(self.sizes.op.scale, lanes)

    def _copy(self, matrix: Matrix, first: Expr, count: Expr, rows: Expr) -> None:
        """Widens the rows and puts them side by side, which also keeps them from sharing a few cache sets."""
        with loop(rows, "key") as key:
            row = matrix.row(first + tirx.min(key, count - 1))
            for column, lanes in vectors(matrix.width, self.lanes):
                self.copy[adjacent(key * matrix.width + column, lanes)] = row(column, lanes)

    def _product(self, rows: int, length: Expr, left: Callable[[int, Expr], Expr], right: Array) -> Accumulators:
        tile = Accumulators(rows, len(self.vectors), self.lanes)
        with loop(length, "k") as k:
            operands = [let(right[self._at(k, v)]) for v in self.vectors]
            for m in range(rows):
                tile.accumulate(m, self.copy[left(m, k)], operands)
        return tile

    def _mask(self, info: TensorInfo, mask: Argument) -> Callable[[Expr, int], Expr]:
        """Reads a key's entries for one vector of queries. `info` describes the mask before it was transposed."""
        start, lanes = matrix_offset(info, self.batch), self.lanes
        if not _varies_by_query(info):
            start = let(start, "mask")
            return lambda key, v: self.codegen.load(mask, start + offset_in_runs(key, info.layout.axes[-1]), lanes, 0)
        (_, keys, pitch), queries = mask.info.shape, info.buffer_shape[-2]
        start = let(tirx.truncdiv(tirx.convert(start), to_tir(queries * keys)) * (keys * pitch) + self.first, "mask")
        return lambda key, v: self.codegen.load(mask, start + key * (pitch if keys != 1 else 0) + v * lanes, lanes)

    def _softmax(
        self, masks: Sequence[Argument], first: Expr, count: Expr, upcoming: Sequence[tuple[Matrix, Expr]]
    ) -> list[Expr]:
        """Turns the scores into powers, and meanwhile prefetches the `upcoming` rows.

        Returns the factors that bring the earlier sums to the new maxima.
        """
        math, readers = self.codegen.math, list(map(self._mask, self.problem.inputs[3:], masks))
        before = [math.let(opaque(self.peaks[0, v])) for v in self.vectors]
        with loop(count, "key") as key:
            for v in self.vectors:
                entries = [read(first + key, v) for read in readers]
                score = math.let(self.sizes.modified(self.codegen, self.scores[self._at(key, v)], entries))
                if self.sizes.op.steps:
                    self.scores[self._at(key, v)] = score
                self.peaks[0, v] = select(score > self.peaks[0, v], score, self.peaks[0, v])
        totals = self._vectors(0)
        with loop(count, "key") as key:
            for matrix, start in upcoming:
                for line in matrix.lines(start + key):
                    prefetch(*line)
            for v in self.vectors:
                power = math.let(math.exp_of_negative(math.let(self.scores[self._at(key, v)] - self.peaks[0, v])))
                self.scores[self._at(key, v)] = self.sizes.weight(power)
                totals[0, v] += power
        corrections = [math.let(math.exp_of_negative(math.let(before[v] - self.peaks[0, v]))) for v in self.vectors]
        for v in self.vectors:
            self.totals[0, v] = self.totals[0, v] * corrections[v] + totals[0, v]
        return [math.let(self.sizes.weight(correction)) for correction in corrections]

    def attend(self, keys: Matrix, values: Matrix, masks: Sequence[Argument]) -> None:
        sizes, size, rows = self.sizes, self.config.keys, self.rows
        with loop(ceil_div(sizes.keys, size), "keys") as block:
            first = block * size
            count = let(tirx.min(tirx.convert(sizes.keys - first), size), "count")
            self._copy(keys, first, count, round_up(count, rows))
            with loop(ceil_div(count, rows), "tile") as nth:
                tile = self._product(rows, sizes.depth, lambda m, k: (nth * rows + m) * sizes.depth + k, self.queries)
                for m, v in itertools.product(range(rows), self.vectors):
                    self.scores[self._at(nth * rows + m, v)] = tile[m, v]
            corrections = self._softmax(masks, first, count, [(values, first), (keys, first + size)])
            self._copy(values, first, count, count)
            with loop(ceil_div(sizes.width, rows), "tile") as nth:
                for height in branch_on_tile_size(nth, sizes.width, rows):
                    tile = self._product(height, count, lambda m, k: k * sizes.width + nth * rows + m, self.scores)
                    for m, v in itertools.product(range(height), self.vectors):
                        place = self._at(nth * rows + m, v)
                        self.sums[place] = self.sums[place] * corrections[v] + tile[m, v]

    def write(self, writer: EpilogueWriter) -> None:
        sizes, lanes = self.sizes, self.lanes
        factors, square = (
            Array.allocate(name, n, lanes) for name, n in [("factors", len(self.vectors)), ("square", lanes)]
        )
        for v in self.vectors:
            factors[v] = sizes.factor(self.codegen.math.let(self.totals[0, v]))
        with loop(len(self.vectors), "v") as v:
            first = let(self.first + v * lanes, "first")
            for column, count in vectors(sizes.width, lanes):
                for i, row in enumerate(
                    transposed([self.sums[self._at(column + i, v)] * factors[v] for i in range(lanes)])
                ):
                    square[i] = row
                with loop(tirx.min(tirx.convert(sizes.queries - first), lanes), "query") as i:
                    writer.write(
                        self.batch * sizes.queries + first + i, column, part_of(let(square[i]), 0, count), count
                    )


@tir_kernel
def cpu_attention(
    kernel: Kernel,
    codegen: CpuCodegen,
    writer: EpilogueWriter,
    queries: Argument,
    keys: Argument,
    values: Argument,
    **masks: Argument,
) -> None:
    sizes, width = Scores(kernel.problem), kernel.config.vectors
    count = ceil_div(sizes.queries, codegen.lanes)
    grid = sizes.matrices, ceil_div(count, width)
    with loop(math.prod(grid), "item", parallel=codegen.parallel) as item:
        batch, nth = (let(digit) for digit in unravel(item, grid))
        for own in branch_on_tile_size(nth, count, width):
            block = _Block(kernel, codegen, batch, nth * (width * codegen.lanes), own)
            block.load_queries(Matrix(codegen, queries, batch))
            block.attend(
                Matrix(codegen, keys, batch, transposed=True), Matrix(codegen, values, batch), [*masks.values()]
            )
            block.write(writer)
