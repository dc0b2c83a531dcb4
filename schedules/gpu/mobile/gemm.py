"""The GEMM micro-kernel whose threads follow pointers.

thread for group, m0 adjacent rows, n0 columns:
    acc[m0][n0] = 0
    for tap:
        point to each row of the input, or to a row of zeros in the padding
        for step:
            acc += rows[m0][k0] × panel[k0][n0]      in half arithmetic, a step's sums then move to float32
            advance the pointers
    epilogue

A thread's vectors of columns are interleaved with its neighbours', so that a warp reads adjacent weights.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter, GemmOperands
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, let, loop, summation_block, when
from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.conversion import widen
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, filled, lanes_of, unravel
from tvm_acl_fusion.schedules.gpu.gemm import RegisterTile, write_result
from tvm_acl_fusion.schedules.gpu.mobile import halves
from tvm_acl_fusion.schedules.gpu.mobile.addressing import Pointer, WeightReader, address_of, either
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, lane, work_groups
from tvm_acl_fusion.schedules.ops import Declined
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, FLOAT32
from tvm_acl_fusion.schedules.ops.targets import GpuTarget, Target

Row = Callable[[Size, str, int], Expr]  # loads from one row of the input, as `Pointer.load` does


@dataclass(frozen=True)
class PointerTile(RegisterTile):
    image: bool = False  # whether the weights are an image, on a device that has such

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"image": self.image}

    def check(self, contraction: Contraction, target: Target) -> Declined | None:
        if self.threads[2] != 1:
            return Declined("this micro-kernel does not split K among threads")
        if self.dot == FLOAT16 and self.n0 % halves.LANES:
            return Declined(f"half arithmetic needs n0 in whole vectors of {halves.LANES}")
        if self.image and not (isinstance(target, GpuTarget) and target.has_images):
            return Declined("the device has no images")
        if self.image and (self.n0 % VECTOR or is_symbolic(contraction.groups, contraction.n, contraction.k)):
            return Declined(f"an image needs n0 in whole texels of {VECTOR}, and weights of a fixed shape")
        return super().check(contraction, target)

    def emit(self, contraction: Contraction, operands: GemmOperands, writer: EpilogueWriter) -> None:
        _ThreadLoopNest(contraction, self, operands, writer).emit()


def shares_a_pointer(contraction: Contraction, m0: int) -> bool:
    """Whether one pointer serves a thread's rows. They must be evenly spaced, and a short last tile must fit before."""
    is_whole = contraction.m % m0 == 0 or (not is_symbolic(contraction.m) and contraction.m >= m0)
    return isinstance(contraction.row_stride, int) and is_whole


def source_lanes(contraction: Contraction, k0: int) -> int:
    """The number of values in one load from a row of the input."""
    widest = halves.LANES if contraction.source.dtype == "float16" else VECTOR
    return next(n for n in (8, 4, 2, 1) if n == 1 or (n <= widest and k0 % n == 0 and contraction.reads_vectors(n)))


class _ThreadLoopNest:
    def __init__(
        self, contraction: Contraction, config: PointerTile, operands: GemmOperands, writer: EpilogueWriter
    ) -> None:
        self.contraction, self.config, self.operands, self.writer = contraction, config, operands, writer
        self.is_half = config.dot == FLOAT16
        self.lanes = halves.LANES if self.is_half else min(config.n0, VECTOR)  # weights in one load
        self.offsets = range(0, config.panel, self.lanes * config.threads[1])  # of a thread's loads from its first
        self.shares_a_pointer = shares_a_pointer(contraction, config.m0)
        self.numbers = itertools.count()

    def emit(self) -> None:
        contraction, config, (down, across, _) = self.contraction, self.config, self.config.threads
        blocks, panels = ceil_div(contraction.m, config.height), ceil_div(contraction.n, config.panel)
        with work_groups(contraction.groups * blocks * panels, down * across) as (index, thread):
            # Successive work-groups sweep the smaller operand, which the cache may hold, and share the larger.
            if typical(contraction.taps * contraction.n) <= typical(contraction.m):
                self.group, block, panel = map(let, unravel(index, (contraction.groups, blocks, panels)))
            else:
                self.group, panel, block = map(let, unravel(index, (contraction.groups, panels, blocks)))
            first_row, self.column = (block * down + thread // across) * config.m0, thread % across * self.lanes
            first_column = panel * config.panel + self.column
            has_rows = contraction.m % config.height == 0 or first_row < contraction.m
            with when(all_of(has_rows, contraction.n % config.panel == 0 or first_column < contraction.n)):
                rows = self._own_rows(first_row)
                tile = self._accumulate([m for m, _ in rows], self.group * panels + panel)
                columns = [first_column + x + i for x in self.offsets for i in range(0, self.lanes, tile.lanes)]
                for row, (m, is_own) in enumerate(rows):
                    with when(is_own):
                        for v, n in enumerate(columns):
                            is_inside = contraction.n % config.panel == 0 or (not v and contraction.n % tile.lanes == 0)
                            place = self.group, m, let(n, "n")
                            write_result(contraction, self.operands, self.writer, place, tile[row, v], True, is_inside)

    def _own_rows(self, first: Expr) -> list[tuple[Expr, Expr]]:
        """The rows that a thread computes, and whether it stores each. The last tile repeats rows that exist."""
        m, m0 = self.contraction.m, self.config.m0
        if m % m0 == 0:
            return [(first + i, True) for i in range(m0)]
        if self.shares_a_pointer:
            start = let(tirx.min(first, m - m0), "start")
            return [(start + i, i >= -m % m0 or first + m0 <= m) for i in range(m0)]
        return [(first, True), *((tirx.min(first + i, m - 1), first + i < m) for i in range(1, m0))]

    def _accumulate(self, own_rows: Sequence[Expr], panel: Expr) -> Accumulators:
        contraction, config = self.contraction, self.config
        lanes, steps = min(config.n0, VECTOR), contraction.k // config.k0
        multiply_add = self.writer.codegen.multiply_add(FLOAT32 if self.is_half else config.dot)
        block = 0 if self.is_half else summation_block(contraction.taps * contraction.k)
        tile = Accumulators(config.m0, config.n0 // lanes, lanes, multiply_add, block)
        weights = WeightReader(self.operands.weights, contraction.k * config.panel, config.image, self.is_half)
        with loop(contraction.taps, "tap") as tap:
            pointers, rows = self._point_to(own_rows, tap)
            weights.seek(self.numbers, panel * contraction.taps + tap, self.column)
            with loop(steps, "step") as step:

                def load_weights(k: int) -> list[Expr]:
                    advanced = step * (config.k0 * config.panel)
                    return [let(weights.load(k * config.panel + x, self.lanes, advanced), "w") for x in self.offsets]

                (self._half_step if self.is_half else self._step)(tile, rows, load_weights)
                tile.end_step(tap * steps + step, config.k0)
                for pointer in pointers:
                    pointer.advance(config.k0 * contraction.k_stride)
                weights.advance(config.k0 * config.panel)
        tile.finish()
        return tile

    def _point_to(self, own_rows: Sequence[Expr], tap: Expr) -> tuple[list[Pointer], list[Row]]:
        """Emits the pointers to one tap of the input. Returns them, and the function that loads from each row."""
        contraction, source, zeros = self.contraction, self.operands.source, self.operands.zero_row
        locate, dtype = self.operands.indirection or contraction.row, source.info.dtype
        if self.shares_a_pointer:
            pointer = Pointer(self.numbers, address_of(source, contraction.row(self.group, own_rows[0], tap)[0]), dtype)
            return [pointer], [_shifted(pointer.load, i * contraction.row_stride) for i in range(len(own_rows))]
        pointers, rows = [], []
        for m in own_rows:
            offset, exists = map(let, locate(self.group, m, tap))
            if exists is True or zeros:
                address = either(exists, address_of(source, offset), zeros and zeros.address(0))
                pointers.append(pointer := Pointer(self.numbers, address, dtype))
                rows.append(pointer.load)
            else:  # a row of zeros would be as long as the whole image, so it reads the first pixel and drops that
                address = either(exists, address_of(source, offset), source.address(0))
                pointers.append(pointer := Pointer(self.numbers, address, dtype))
                rows.append(_masked(pointer.load, exists, self._padding()))
        return pointers, rows

    def _padding(self) -> Expr:
        quantization = self.operands.source.info.quantization
        return quantization.zero if quantization else self.operands.padding

    def _step(self, tile: Accumulators, rows: Sequence[Row], load_weights: Callable[[int], list[Expr]]) -> None:
        info, k0 = self.operands.source.info, self.config.k0
        lanes = source_lanes(self.contraction, k0)
        for first in range(0, k0, lanes):
            stored = [row(first * self.contraction.k_stride, info.dtype, lanes) for row in rows]
            values = [let(widen(x, info, self.writer.codegen.math)) for x in stored]
            for k in range(lanes):
                weights = load_weights(first + k)
                for m, value in enumerate(values):
                    tile.accumulate(m, lane(value, k), weights)

    def _half_step(self, tile: Accumulators, rows: Sequence[Row], load_weights: Callable[[int], list[Expr]]) -> None:
        k0, vectors = self.config.k0, len(self.offsets)
        lanes, sums = source_lanes(self.contraction, k0), halves.PartialSums(len(rows) * vectors, self.lanes)
        for first in range(0, k0, lanes):
            offset = first * self.contraction.k_stride
            loads = [row(offset, "int32", lanes // 2) if lanes > 1 else row(offset, "int16", 1) for row in rows]
            words = [let(x if lanes > 1 else x.astype("int32")) for x in loads]
            for k in range(lanes):
                for v, weights in enumerate(load_weights(first + k)):
                    for m, word in enumerate(words):
                        sums.add_product(m * vectors + v, halves.spread(word, k, self.lanes), weights)
        for m in range(len(rows)):
            for v, partial in enumerate(x for i in range(vectors) for x in sums.take(m * vectors + i)):
                tile[m, v] += partial


def _shifted(row: Row, distance: Size) -> Row:
    return lambda offset, dtype, lanes: row(offset + distance, dtype, lanes)


def _masked(row: Row, exists: Expr, padding: Expr) -> Row:
    def load(offset: Size, dtype: str, lanes: int) -> Expr:
        value = let(row(offset, dtype, lanes))
        scalar = filled(padding, 1, "int32").astype(value.ty.dtype.with_lanes(1))
        return tirx.if_then_else(exists, value, filled(scalar, lanes_of(value)))

    return load
