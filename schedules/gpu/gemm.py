"""The GEMM micro-kernels for GPUs, and their loop nest.

work-group for group, panel of weights, block of rows:
    thread for part of K (split-K), rows, columns:
        acc[m0][n0] = 0                                  in registers
        for step:  acc += rows[m0][k0] × panel[k0][n0]   from global memory, or staged through local memory
        add up the parts of K through local memory, if there are several
        epilogue

A thread's rows and vectors are interleaved with its neighbours', so that a warp's accesses are adjacent.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter, GemmOperands
from tvm_acl_fusion.schedules.codegen.builder import (
    Accumulators,
    Argument,
    Array,
    let,
    loop,
    summation_block,
    when,
)
from tvm_acl_fusion.schedules.codegen.contraction import Contraction, MatrixProduct
from tvm_acl_fusion.schedules.codegen.conversion import widen
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    all_of,
    ceil_div,
    filled,
    guarded,
    lanes_of,
    round_up,
    unravel,
)
from tvm_acl_fusion.schedules.gpu.backend import GpuCodegen
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, as_type, barrier, lane, load_aligned, pack
from tvm_acl_fusion.schedules.gpu.prologue import Prologue
from tvm_acl_fusion.schedules.ops import Declined
from tvm_acl_fusion.schedules.ops.dims import is_symbolic, to_tir
from tvm_acl_fusion.schedules.ops.dots import FLOAT32, Dot
from tvm_acl_fusion.schedules.ops.targets import GpuTarget, Target

Sum = tuple[Expr, Expr, Expr]  # a row and a vector of the work-group's tile, and their accumulator


@dataclass(frozen=True)
class RegisterTile:
    """A micro-kernel whose threads read their operands from global memory."""

    m0: int  # pixels in a thread's tile
    n0: int  # output channels in a thread's tile
    k0: int = 1  # input channels that a thread takes in one step
    threads: tuple[int, int, int] = (1, 1, 1)  # the work-group, over M, N and K (split-K)
    dot: Dot = FLOAT32
    is_staged: ClassVar[bool] = False

    @property
    def height(self) -> int:
        """The number of rows in a work-group's tile."""
        return self.m0 * self.threads[0]

    @property
    def panel(self) -> int:
        return self.n0 * self.threads[1]

    @property
    def k_step(self) -> int:
        return self.k0 * self.threads[2] if self.is_staged else 1

    @property
    def pitch(self) -> int:
        """Vectors in a staged input row. It is odd, so that the rows that a warp reads are in different banks."""
        return self.k_step // VECTOR | 1

    def staged_weights_offset(self, vector: Expr) -> Expr:
        return self.height * self.pitch + vector

    @property
    def prefetched_vectors(self) -> float:
        """The number of vectors that a thread holds for the next step while staging."""
        return (self.height + self.panel) * self.k_step / VECTOR / math.prod(self.threads)

    @property
    def local_floats(self) -> int:
        """The size of a work-group's local memory, which serves first for staging and then for the split-K sum."""
        staging = VECTOR * self.staged_weights_offset(self.k_step * self.panel // VECTOR) if self.is_staged else 0
        return max(staging, self.threads[2] * self.height * self.panel if self.threads[2] > 1 else 0)

    @property
    def word(self) -> str:
        """The type of the operands, and of local memory."""
        return "int32" if self.dot.is_packed else "float32"

    @property
    def local_arrays(self) -> dict[tuple[str, str], int]:
        """The vectors in each of its local arrays, by name and type."""
        return {("local", self.word): self.local_floats // VECTOR} if self.local_floats else {}

    def fields(self) -> dict[str, Any]:
        sizes = {"m0": self.m0, "n0": self.n0, "k0": self.k0, "threads": self.threads}
        return sizes | {"staged": self.is_staged, "dot": self.dot.name}

    def check(self, contraction: Contraction, target: Target) -> Declined | None:
        if self.n0 not in (1, 2, 4, 8, 16) or self.m0 * self.n0 > 128 or self.k0 > 32:
            return Declined("n0 must be a power of two up to 16, the tile at most 128 values, and k0 at most 32")
        if self.is_staged and (self.n0 % VECTOR or self.k0 % VECTOR):
            return Declined(f"staging needs n0 and k0 in whole vectors of {VECTOR}")
        if not self.is_staged and contraction.k % self.k0:
            return Declined(f"k0 must divide the {contraction.k} input channels")
        return self.check_resources(target)

    def check_resources(self, target: Target, more_local_floats: int = 0) -> Declined | None:
        if not isinstance(target, GpuTarget):
            return Declined("the tile is for a GPU")
        if math.prod(self.threads) > target.work_group:
            return Declined(f"a work-group has at most {target.work_group} threads")
        if 4 * (self.local_floats + more_local_floats) > target.local_memory:
            return Declined(f"it needs more than {target.local_memory} bytes of local memory")
        return None

    def emit(self, contraction: Contraction, operands: GemmOperands, writer: EpilogueWriter) -> None:
        WorkGroupLoopNest(contraction, self, operands, writer).emit()


class StagedTile(RegisterTile):
    """A micro-kernel whose work-group stages its operands through local memory."""

    is_staged = True


class WorkGroupLoopNest:
    def __init__(
        self, contraction: Contraction, config: RegisterTile, operands: GemmOperands, writer: EpilogueWriter
    ) -> None:
        assert isinstance(writer.codegen, GpuCodegen)
        self._whole = contraction
        self.codegen, contraction = writer.codegen, writer.codegen.own_rows(contraction, operands.source)
        self.contraction, self.config, self.operands, self.writer = contraction, config, operands, writer
        self.source, self.weights, self.rows = (
            operands.source,
            operands.weights,
            operands.indirection or contraction.row,
        )
        self.lanes = min(config.n0, VECTOR)
        self.height, self.width = config.height, config.panel // self.lanes  # of a work-group's tile
        self.word = config.word
        self.size = math.prod(config.threads)
        self.padded_k = round_up(contraction.taps * contraction.k, config.k_step)

    def emit(self) -> None:
        contraction, config = self.contraction, self.config
        panels = ceil_div(contraction.n, config.panel)
        for place in self.codegen.gemm_blocks(contraction, self.height, config.panel, self.size):
            self.thread, self.group, panel, block = place
            self.first_row, self.first_column = block * self.height, panel * config.panel
            self.panel_start = let((self.group * panels + panel) * (self.padded_k * config.panel), "panel")
            if size := config.local_floats // self.lanes:
                self.local = self.codegen.local_array("local", size, self.lanes, self.word)
            for row, vector, value in self._totals(self._accumulate()):
                self._finish(row, vector, value)

    def _accumulate(self) -> list[Sum]:
        """Emits the sums over this thread's part of K."""
        down, across, split_k = self.config.threads
        self.k_part, row, vector = (let(digit) for digit in unravel(self.thread, (split_k, down, across)))
        self.own_rows = [row + m * down for m in range(self.config.m0)]
        self.own_vectors = [vector + v * across for v in range(self.config.n0 // self.lanes)]
        multiply_add = self.writer.codegen.multiply_add(self.config.dot)
        tile = Accumulators(
            self.config.m0, len(self.own_vectors), self.lanes, multiply_add, summation_block(self.padded_k // split_k)
        )
        (self._multiply_staged if self.config.is_staged else self._multiply_direct)(tile)
        tile.finish()
        return [
            (row, vector, tile[m, v])
            for m, row in enumerate(self.own_rows)
            for v, vector in enumerate(self.own_vectors)
        ]

    def _load(self, tensor: Argument, offset: Expr, lanes: int) -> Expr:
        return widen(load_aligned(tensor, offset, lanes), tensor.info, self.writer.codegen.math)

    def _load_weights(self, k: Expr, vector: Expr, offset: Expr) -> Expr:
        """A vector of a row of the work-group's panel, which if it is packed lies at this offset within that."""
        if not self.operands.unpacked:
            return self._load(self.weights, self.panel_start + offset, self.lanes)
        product, right, dot = self.contraction, self.weights, self.config.dot
        assert isinstance(self._whole, MatrixProduct)
        (depth, _), (down, across) = right.info.shape[-2:], right.info.strides[-2:]
        start, column = self._whole.right_offset(right.info, self.group), self.first_column + vector * self.lanes
        lanes = self.lanes if product.n % self.lanes == 0 else 1
        columns = [tirx.min(tirx.convert(column + i), to_tir(product.n - lanes)) for i in range(0, self.lanes, lanes)]

        def row(k: Expr) -> list[Expr]:
            exists = self.padded_k * dot.pack == depth or k < depth
            parts = [
                let(guarded(exists, self.codegen.load(right, start + k * down + x * across, lanes, across)))
                for x in columns
            ]
            return [lane(part, i) for part in parts for i in range(lanes)]

        if dot.pack == 1:
            return as_type(pack(row(k)), self.word)
        pairs = zip(row(2 * k), row(2 * k + 1), strict=True)
        return pack([tirx.call_pure_extern("int32", "word_of_halves", pack(pair)) for pair in pairs])

    def _load_source(self, offset: Expr, lanes: int, exists: Expr) -> Expr:
        if exists is True or not isinstance(self.source, Prologue):
            return guarded(exists, self._load(self.source, offset, lanes), self.operands.padding)
        computed = Array.allocate("computed", 1, lanes, dtype=self.word)
        computed[0] = filled(self.operands.padding, lanes, self.word)
        with when(exists):
            computed[0] = self._load(self.source, offset, lanes)
        return computed[0]

    def _locate(self, row: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """Rows past the end repeat the last one. Their results are never stored."""
        m = self.first_row + row
        if self.contraction.m % self.height:
            m = tirx.min(m, self.contraction.m - 1)
        return self.rows(self.group, m, tap)

    def _step(self, tile: Accumulators, values: Sequence[Expr], weight: Callable[[int, Expr], Expr]) -> None:
        """Multiplies a vector from each row by as many rows of the panel."""
        values = [let(value) for value in values]
        for k in range(lanes_of(values[0])):
            weights = [let(weight(k, vector), "w") for vector in self.own_vectors]
            for m, value in enumerate(values):
                tile.accumulate(m, lane(value, k), weights)

    def _multiply_direct(self, tile: Accumulators) -> None:
        contraction, k0, split_k = self.contraction, self.config.k0, self.config.threads[2]
        lanes = VECTOR if k0 % VECTOR == 0 and contraction.reads_vectors(VECTOR) else 1
        steps = contraction.k // k0
        with loop(contraction.taps, "tap") as tap:
            rows = [[let(part) for part in self._locate(row, tap)] for row in self.own_rows]
            with loop(ceil_div(steps, split_k), "step") as turn:
                step = turn * split_k + self.k_part
                with when(steps % split_k == 0 or step < steps):
                    for offset in range(0, k0, lanes):
                        k = step * k0 + offset
                        start = let((tap * contraction.k + k) * self.config.panel, "start")
                        self._step(
                            tile,
                            [self._load_source(row + k * contraction.k_stride, lanes, exists) for row, exists in rows],
                            lambda i, vector, k=k, start=start: self._load_weights(  # type: ignore[misc]
                                k + i, vector, start + i * self.config.panel + vector * self.lanes
                            ),
                        )
                tile.end_step(tap * ceil_div(steps, split_k) + turn, k0)

    def _shares(self, count: int) -> Iterator[tuple[Expr, Expr]]:
        """This thread's share of `count` items: each one's index, and whether there is one."""
        for first in range(0, count, self.size):
            yield first + self.thread, first + self.size <= count or self.thread < count - first

    def _fetch_input(self, row: Expr, first: Expr) -> Expr:
        """A vector of one row, from the position `first` of the reduction over all taps."""
        contraction = self.contraction
        lanes, total = VECTOR if contraction.reads_vectors(VECTOR) else 1, contraction.taps * contraction.k
        parts = []
        for position in (first + i for i in range(0, VECTOR, lanes)):
            tap, k = unravel(position, (contraction.taps, contraction.k)) if contraction.taps > 1 else (0, position)
            offset, exists = self._locate(row, tap if total == self.padded_k else tirx.min(tap, contraction.taps - 1))
            exists = all_of(exists, total == self.padded_k or position < total)
            parts.append(let(self._load_source(offset + k * contraction.k_stride, lanes, exists)))
        return pack(parts)

    def _stages(self) -> Iterator[Expr]:
        """Emits the loop over steps, with each one's operands in local memory. The next one's are prefetched."""
        k_step, pitch = self.config.k_step, self.config.pitch
        per_row = k_step // VECTOR
        inputs, weights = list(self._shares(self.height * per_row)), list(self._shares(k_step * self.width))
        offsets = [(i // per_row * pitch + i % per_row, needed) for i, needed in inputs]
        offsets += [(self.config.staged_weights_offset(i), needed) for i, needed in weights]
        prefetched = Array.allocate("prefetched", len(offsets), VECTOR, dtype=self.word)

        def fetch(step: Expr) -> None:
            for slot, (i, needed) in enumerate(inputs):
                with when(needed):
                    prefetched[slot] = self._fetch_input(i // per_row, step * k_step + i % per_row * VECTOR)
            for slot, (i, needed) in enumerate(weights, len(inputs)):
                with when(needed):
                    offset = (step * (k_step * self.width) + i) * VECTOR
                    prefetched[slot] = self._load_weights(step * k_step + i // self.width, i % self.width, offset)

        steps = self.padded_k // k_step
        with when(not is_symbolic(steps) or steps.value > 0):
            fetch(0)
        with loop(steps, "step") as step:
            for slot, (local_offset, needed) in enumerate(offsets):
                with when(needed):
                    self.local[local_offset] = prefetched[slot]
            barrier()
            if steps != 1:
                with when(step + 1 < steps):
                    fetch(step + 1)
            yield step
            barrier()

    def _staged_input(self, row: Expr, k: Expr) -> Expr:
        return self.local[row * self.config.pitch + k // VECTOR]

    def _staged_weights(self, k: Expr, vector: Expr) -> Expr:
        return self.local[self.config.staged_weights_offset(k * self.width + vector)]

    def _multiply_staged(self, tile: Accumulators) -> None:
        for step in self._stages():
            for offset in range(0, self.config.k0, VECTOR):
                k = self.k_part * self.config.k0 + offset
                values = [self._staged_input(row, k) for row in self.own_rows]
                self._step(tile, values, lambda i, vector, k=k: self._staged_weights(k + i, vector))  # type: ignore[misc]
            tile.end_step(step, self.config.k0)

    def _totals(self, own: Sequence[Sum]) -> Iterator[Sum]:
        """Adds up the parts of K. Yields the results to which this thread applies the epilogue."""
        split_k, area = self.config.threads[2], self.height * self.width
        if split_k == 1:
            yield from own
            return
        for row, vector, value in own:
            self.local[self.k_part * area + row * self.width + vector] = as_type(value, self.word)
        barrier()
        for i, needed in self._shares(area):
            with when(needed):
                parts = [as_type(self.local[part * area + i], self.config.dot.accumulator) for part in range(split_k)]
                yield i // self.width, i % self.width, let(reduce(operator.add, parts), "total")

    def _finish(self, row: Expr, vector: Expr, value: Expr) -> None:
        contraction = self.contraction
        m, n = let(self.first_row + row, "m"), let(self.first_column + vector * self.lanes, "n")
        has_row = contraction.m % self.height == 0 or m < contraction.m
        has_columns = contraction.n % self.config.panel == 0
        write_result(contraction, self.operands, self.writer, (self.group, m, n), value, has_row, has_columns)


def write_result(
    contraction: Contraction,
    operands: GemmOperands,
    writer: EpilogueWriter,
    place: tuple[Expr, Expr, Expr],
    sums: Expr,
    has_row: Expr,
    has_columns: bool,
) -> None:
    """Applies the epilogue to a vector of sums at (group, row, column). With `has_columns`, none is past the last."""
    (group, m, n), width = place, lanes_of(sums)
    output_row, first_column, exists = contraction.result(group, m)
    value = let(operands.dequantize(sums, group, n))
    lanes = width if contraction.n % width == 0 else 1
    with when(all_of(exists, has_row)):
        for i in range(0, width, lanes):
            with when(has_columns or n + i < contraction.n):
                writer.write(output_row, first_column + n + i, value if lanes == width else lane(value, i), lanes)
