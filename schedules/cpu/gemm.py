"""The GEMM micro-kernel for the CPU, and its loop nest.

parallel for block of tiles, group, panel of weights, tile in the block:
    acc[m0][n0] = 0                                   in registers
    for tap, k:  acc += broadcast(input) × panel      the next panel is prefetched meanwhile
    epilogue
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import Any, ClassVar, TypeGuard

import numpy as np
from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter, GemmOperands
from tvm_acl_fusion.schedules.codegen.builder import (
    Accumulators,
    Argument,
    Array,
    MultiplyAdd,
    branch_on_tile_size,
    if_else,
    let,
    loop,
    pragma,
    run,
    scratch,
    summation_block,
    when,
)
from tvm_acl_fusion.schedules.codegen.contraction import Contraction, Convolution, MatrixProduct
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    adjacent,
    all_of,
    as_size,
    ceil_div,
    clamped,
    concatenated,
    divisors,
    part_of,
    powers_of_two,
    unravel,
)
from tvm_acl_fusion.schedules.cpu import neon
from tvm_acl_fusion.schedules.cpu.backend import CpuCodegen
from tvm_acl_fusion.schedules.cpu.gemm_source import HELPERS, Reader, Source
from tvm_acl_fusion.schedules.cpu.micro_kernels import Initial, micro_kernel
from tvm_acl_fusion.schedules.cpu.rows import Band, vectors
from tvm_acl_fusion.schedules.ops import Declined, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, is_at_least, is_symbolic, known_divisor, to_tir, typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, FLOAT32, Dot
from tvm_acl_fusion.schedules.ops.targets import CACHE_LINE, CpuTarget, Target

_L1_WORDS = 6144  # that a panel may take of that cache
_L1_DISTANCE = 8  # steps along K
_WIDENED = 128  # values of each row
LEAST_WIDENED_ROWS = 192  # that share the packing or the widening of a panel


def prefetch(array: Array, index: Expr, level: int = 2) -> None:
    """Prefetches into this level of cache. An index past the end does no harm."""
    run(tirx.call_llvm_intrin("void", "llvm.prefetch", array.address(index), 0, 4 - level, 1))


def sweeps_rows(contraction: Contraction, has_zero_row: bool) -> TypeGuard[Convolution]:
    """Whether tiles lie within output rows and skip the padding. Their compensation is then one for each tap."""
    return isinstance(contraction, Convolution) and not contraction.is_pointwise and not has_zero_row


def widens_panels(weights: TensorInfo, dot: Dot, target: CpuTarget) -> bool:
    """Whether a panel of halves is widened once for a block of tiles. On Neon a conversion costs two FMAs."""
    return target.is_neon and weights.dtype == "float16" and dot == FLOAT32


@dataclass
class _Work:
    """One tile's position, and the weights that it reads and prefetches."""

    group: Expr
    tile: Expr
    column: Expr
    width: int
    weights: Argument
    panel_start: Expr
    prefetch_start: Expr


@dataclass(frozen=True)
class CpuTile:
    m0: int  # pixels in a register tile
    n0: int  # output channels in a register tile
    block: int = 1  # tiles that use one panel of weights before the next panel
    dot: Dot = FLOAT32
    by_lane: bool = False  # whether it loads vectors of each row, as on Neon
    k_step: ClassVar[int] = 1

    @property
    def panel(self) -> int:
        return self.n0

    def fields(self) -> dict[str, Any]:
        return {"m0": self.m0, "n0": self.n0, "block": self.block, "dot": self.dot.name}

    def source_for(self, source: TensorInfo) -> TensorInfo:
        """The source as this micro-kernel needs it, before any K-packing."""
        dtype = self.dot.source if self.dot == FLOAT16 else source.dtype
        is_strided = self.by_lane and not self.dot.is_packed and source.strides[-1] != 1
        return replace(source, dtype=dtype, order=None, view=None) if is_strided or dtype != source.dtype else source

    def check(self, contraction: Contraction, target: Target) -> Declined | None:
        if not isinstance(target, CpuTarget):
            return Declined("the tile is for a CPU")
        return target.check_tile(self.m0, self.n0, self.dot)

    def emit(self, contraction: Contraction, operands: GemmOperands, writer: EpilogueWriter) -> None:
        _LoopNest(contraction, self, operands, writer).emit()


class _LoopNest:
    def __init__(self, contraction: Contraction, config: CpuTile, operands: GemmOperands, writer: EpilogueWriter):
        codegen = writer.codegen
        assert isinstance(codegen, CpuCodegen)
        self.contraction, self.config, self.operands, self.codegen = contraction, config, operands, codegen
        self.kernel = micro_kernel(config.dot, codegen.target, operands.wraps)
        self.source = Source(contraction, operands, config.dot, codegen)
        self.lanes, self.parallel = self.kernel.lanes, codegen.parallel
        # A bias is not padded, so only whole vectors of it can be loaded.
        takes_bias = config.dot.accumulator != "int32" and not is_symbolic(contraction.n)
        self.bias, self.writer = (
            writer.split_bias() if takes_bias and contraction.n % self.lanes == 0 else (None, writer)
        )

    def emit(self) -> None:
        conv = self.contraction
        with pragma("import_llvm", HELPERS):
            if sweeps_rows(conv, self.operands.zero_row is not None):
                self._tiles_within_image_rows(conv)
            else:
                self._tiles_of_any_rows()

    def _tiles_of_any_rows(self) -> None:
        """A tile is any m0 consecutive rows. For each tap, each has a pointer: into the input, or to zeros."""
        contraction = self.contraction
        rows = self.operands.indirection or contraction.row
        for work, own in self._rows_of_tiles():
            tile = self._tile(len(own), work)
            with loop(contraction.taps, "tap") as tap:
                readers = {m: self.source.row(*rows(work.group, row, tap)) for m, row in enumerate(own)}
                self._multiply(tile, work, tap * contraction.k, contraction.k, readers)
            self._finish(tile, work, own)

    def _rows_of_tiles(self) -> Iterator[tuple[_Work, list[Expr]]]:
        contraction, m0, band = self.contraction, self.config.m0, self.codegen.band
        if not band:
            for work in self._parallel_tiles(ceil_div(contraction.m, m0)):
                for height in branch_on_tile_size(work.tile, contraction.m, m0):
                    yield work, [clamped(work.tile * m0 + m, contraction.m, m0) for m in range(height)]
            return
        width = self.writer.epilogue.outputs[0].shape[2]
        first, count = let(band.first * width, "first"), band.rows * width
        for work in self._parallel_tiles(ceil_div(count, m0)):
            if is_at_least(width, m0):  # the last tile overlaps the one before it, so its rows stay evenly spaced
                start = let(first + tirx.min(work.tile * m0, count - m0), "start")
                yield work, [start + m for m in range(m0)]
            else:
                yield work, [first + clamped(work.tile * m0 + m, count, m0) for m in range(m0)]

    def _tiles_within_image_rows(self, conv: Convolution) -> None:
        """A tile is m0 pixels of one output row, read at fixed distances from one pointer. Padding is skipped."""
        width = conv.width
        # Where adjacent taps read adjacent memory, one vector of a row may hold several.
        is_contiguous = conv.source.strides[-2:] == (conv.k, 1) and width.dilation == 1 and width.mode == "zeros"
        merges_taps = self.codegen.target.is_neon and is_contiguous
        first_row, rows, _ = self.codegen.band or Band(0, math.prod(conv.pixels[:-1]))
        for work in self._parallel_tiles(rows):
            output = unravel(first_row + work.tile, conv.pixels[:-1])
            for span, locate in self.source.spans(conv, work.group, self.config.m0):
                pixels_by_tap = [
                    [m for m in range(span.length) if span.reads(m * width.stride + s * width.dilation)]
                    for s in range(width.kernel)
                ]
                tile = self._tile(span.length, work, self._compensation_of_taps(conv, work, output, pixels_by_tap))
                for r, line, _ in self.codegen.window_lines(conv.axes[:-1], output):
                    first_tap, reader = 0, locate(line)
                    for pixels, run_of_taps in groupby(pixels_by_tap):
                        taps = len(list(run_of_taps))
                        count, length = (1, taps * conv.k) if merges_taps else (taps, conv.k)
                        # Unrolled, short taps would share their pixels, for which there are no registers.
                        count = tirx.call_pure_extern("int32", "opaque", count) if count > 1 and conv.k < 3 else count
                        with loop(count, "s") as nth:
                            s = first_tap + nth
                            readers = {m: reader(s * width.dilation + m * width.stride) for m in pixels}
                            self._multiply(tile, work, (r * width.kernel + s) * conv.k, length, readers)
                        first_tap += taps
                first = (first_row + work.tile) * width.outputs + span.start
                self._finish(tile, work, [first + m for m in range(span.length)], span.writes)

    def _compensation_of_taps(
        self, conv: Convolution, work: _Work, output: Sequence[Expr], pixels_by_tap: Sequence[Sequence[int]]
    ) -> Initial | None:
        """Adds up the compensation of the taps that each pixel reads. Pixels that read the same taps share the sum."""
        if not (compensation := self.operands.compensation):
            return None

        def taps_of(m: int) -> tuple[int, ...]:
            return tuple(s for s, pixels in enumerate(pixels_by_tap) if m in pixels)

        kinds = list(dict.fromkeys(map(taps_of, range(self.config.m0))))
        sums = Accumulators(len(kinds), ceil_div(work.width, self.lanes), self.lanes, MultiplyAdd("int32"))
        for r, *_ in self.codegen.window_lines(conv.axes[:-1], output):
            for (kind, taps), v in product(enumerate(kinds), range(sums.vectors)):
                rows = [work.group * conv.taps + r * conv.width.kernel + s for s in taps]
                offsets = [row * compensation.info.shape[1] + work.column + v * self.lanes for row in rows]
                sums[kind, v] = sum((self.codegen.fetch(compensation, x, self.lanes) for x in offsets), sums[kind, v])
        return lambda m, v: sums[kinds.index(taps_of(m)), v]

    def _tile(self, rows: int, work: _Work, initial: Initial | None = None) -> Accumulators:
        contraction, dtype = self.contraction, self.config.dot.accumulator
        if not initial and (compensation := self.operands.compensation):
            first = work.group * compensation.info.shape[1] + work.column
            initial = self.codegen.initial_sums(compensation, first, self.lanes, dtype)
        elif self.bias:
            first = contraction.result(work.group, 0)[1] + work.column
            initial = self.codegen.initial_sums(self.bias, first, self.lanes, dtype)
        block = summation_block(contraction.taps * contraction.k, dtype)
        return self.kernel.start(rows, ceil_div(work.width, self.lanes), block, initial)

    def _parallel_tiles(self, tiles: Size) -> Iterator[_Work]:
        """Threads take consecutive runs of the work, so each keeps a panel or a block in its own cache."""
        contraction, n0 = self.contraction, self.config.n0
        unpacked = self.operands.unpacked
        longest = max(self.config.block, unpacked * ceil_div(LEAST_WIDENED_ROWS, self.config.m0))
        block = min(longest, typical(tiles))
        if unpacked and not is_symbolic(tiles):
            block = ceil_div(tiles, ceil_div(tiles, block))
        panels, length = ceil_div(contraction.n, n0), contraction.taps * contraction.k
        self._prefetch_step = ceil_div(n0, block) if block * CACHE_LINE >= n0 else 0
        if unpacked or (self.codegen.target.is_neon and block == 1 < typical(tiles)):  # the weights stay in cache
            self._prefetch_step = 0
        if is_symbolic(tiles) and longest > 1:  # blocks of equal size, so that the threads get equal work
            blocks = let(tirx.max((tiles + longest // 2) // longest, 1), "blocks")
            size = as_size(let(tirx.truncdiv(tiles + blocks - 1, blocks), "block"), block)
            sizes = (as_size(blocks, 1), contraction.groups, panels, size)
        else:
            sizes = (ceil_div(tiles, block), contraction.groups, panels, block)
        widens = unpacked or (
            block > 1 and widens_panels(self.operands.weights.info, self.config.dot, self.codegen.target)
        )
        for (outer, group, panel, inner), widened in self._widening(sizes) if widens else self._items(sizes):
            tile, start = let(outer * sizes[3] + inner, "tile"), let((group * panels + panel) * (length * n0), "panel")
            weights, first = (widened, 0) if widened else (self.operands.weights, start)
            with when(sizes[0] * sizes[3] == tiles or tile < tiles):
                for width in [n0] if is_symbolic(contraction.n) else branch_on_tile_size(panel, contraction.n, n0):
                    ahead = start + length * n0 + inner * (length * self._prefetch_step)
                    yield _Work(group, tile, panel * n0, width, weights, first, ahead)

    def _items(self, sizes: Sequence[Size]) -> Iterator[tuple[list[Expr], Argument | None]]:
        """Emits the loops over these sizes. Fusing symbolic ones costs divisions, which only threads repay."""
        with ExitStack() as loops:
            if self.parallel or not is_symbolic(*sizes):
                item = loops.enter_context(loop(math.prod(sizes), "item", parallel=self.parallel))
                yield [let(digit) for digit in unravel(item, sizes)], None
            else:
                yield [loops.enter_context(loop(size, "item")) for size in sizes], None

    def _widening(self, sizes: Sequence[Size]) -> Iterator[tuple[list[Expr], Argument | None]]:
        """As `_items`, with each panel packed or widened to float32 before the tiles of a block read it."""
        size = self.contraction.taps * self.contraction.k * self.config.n0
        for (outer, group, panel), _ in self._items(sizes[:3]):
            widened, start = scratch("widened", TensorInfo((size,))), (group * sizes[2] + panel) * size
            if self.operands.unpacked:
                self._pack(widened, group, panel * self.config.n0)
            else:
                for i, lanes in vectors(size, self.config.n0):
                    widened[adjacent(i, lanes)] = self.codegen.load(self.operands.weights, start + i, lanes)
            with loop(sizes[3], "inner") as inner:
                yield [outer, group, panel, inner], widened

    def _pack(self, panel: Array, group: Expr, first: Expr) -> None:
        """Columns past the last repeat it. Their results are never stored."""
        product, right, n0, kr = self.contraction, self.operands.weights, self.config.n0, max(self.config.dot.kr, 1)
        assert isinstance(product, MatrixProduct)
        start, (down, across) = let(product.right_offset(right.info, group), "right"), right.info.strides[-2:]
        is_whole = kr == 1 and (product.n % n0 == 0 or tirx.convert(first + n0 <= product.n))
        for in_vectors in [is_whole] if isinstance(is_whole, bool) else if_else(is_whole):
            lanes = self.lanes if in_vectors else 1
            with loop(product.k, "k") as k, loop(n0 // lanes, "vector") as vector:
                column = first + vector * lanes
                column = column if in_vectors else tirx.min(tirx.convert(column), to_tir(product.n - 1))
                value = self.codegen.load(right, start + k * down + column * across, lanes, across)
                panel[adjacent((k // kr * n0 + vector * lanes) * kr + k % kr, lanes)] = value

    def _multiply(
        self, tile: Accumulators, work: _Work, first: Expr, length: Size, readers: Mapping[int, Reader]
    ) -> None:
        if not readers:
            return
        n0, weights = self.config.n0, work.weights
        widest = self.kernel.words(self.config.m0, n0 // self.lanes) if self.contraction.k_stride == 1 else 1
        for k, words, read in self._steps(length, widest, readers):
            start = work.panel_start + (first + k) * n0

            def load(offset: int, start: Expr = start) -> Expr:
                stored = self.codegen.fetch(weights, start + offset, self.kernel.weight_lanes)
                return self.source.operand(stored, weights)

            line = CACHE_LINE * (2 if self.operands.weights.info.dtype == "float16" else 1)
            for ahead in range(0, words * self._prefetch_step, line):
                prefetch(self.operands.weights, work.prefetch_start + (first + k) * self._prefetch_step + ahead)
            for ahead in self._l1_prefetches(len(readers), tile.vectors):
                prefetch(weights, start + ahead, level=1)
            self.kernel.step(tile, {m: read(m) for m in readers}, words, load, n0)
            tile.end_step((first + k) // widest, widest)

    def _l1_prefetches(self, rows: int, vectors: int) -> range:
        """A panel that exceeds the L1 cache streams from L2, faster than the hardware's prefetcher follows."""
        n0, dtype = self.config.n0, self.operands.weights.info.dtype
        lines = vectors * self.kernel.weight_lanes // CACHE_LINE
        is_long = typical(self.contraction.taps * self.contraction.k) * n0 > _L1_WORDS and dtype != "float16"
        has_spare_loads = rows + vectors + lines + 1 < rows * vectors * 3 // 4
        if self.codegen.target.is_neon or not (is_long and has_spare_loads):
            return range(0)
        return range(_L1_DISTANCE * n0, _L1_DISTANCE * n0 + lines * CACHE_LINE, CACHE_LINE)

    def _steps(
        self, length: Size, widest: int, readers: Mapping[int, Reader]
    ) -> Iterator[tuple[Expr, int, Callable[[int], Expr]]]:
        """Emits the loop over K. Yields k, a number of words, and a function that reads so many of a row from there.

        For steps of one word, halves are widened a few vectors at a time onto the stack, because one by one they
        would hold up the FMAs.
        """
        lanes = math.gcd(known_divisor(length), self.lanes)
        is_half = self.operands.source.info.dtype == "float16" and self.config.dot == FLOAT32
        if not is_half or widest > 1 or self.contraction.k_stride != 1 or lanes < 4:
            for k, words in neon.steps(length, widest) if self.config.by_lane else vectors(length, widest):
                yield k, words, lambda m, k=k, words=words: readers[m](k, words)  # type: ignore[misc]
            return
        chunk = lanes * divisors(known_divisor(length // lanes), _WIDENED // lanes)[-1]
        widened = Array.allocate("widened", (max(readers) + 1) * chunk)
        with loop(length // chunk, "chunk") as nth:
            with loop(chunk // lanes, "vector") as vector:
                for m, read in readers.items():
                    widened[adjacent(m * chunk + vector * lanes, lanes)] = read(nth * chunk + vector * lanes, lanes)
            with loop(chunk, "k") as k:
                yield nth * chunk + k, 1, lambda m: widened[m * chunk + k]

    def _finish(
        self, tile: Accumulators, work: _Work, rows: Sequence[Expr], writes: Callable[[int], Expr] = lambda m: True
    ) -> None:
        tile.finish()
        for m, own in enumerate(rows):
            row, column, exists = self.contraction.result(work.group, own)
            with when(all_of(exists, writes(m))):
                sums = [
                    self.operands.dequantize(value, work.group, work.column + v * self.lanes)
                    for v, value in enumerate(self.kernel.results(tile, m))
                ]
                for offset, lanes, value in self._within_columns(sums, work):
                    self.writer.write(row, column + work.column + offset, value, lanes)

    def _within_columns(self, sums: Sequence[Expr], work: _Work) -> Iterator[tuple[Expr, int, Expr]]:
        """Yields the parts of one row of a tile that lie in the output: (offset, lanes, value)."""
        if is_symbolic(self.contraction.n):
            spilled = Array.allocate("spilled", work.width, dtype=str(sums[0].ty.dtype.with_lanes(1)))
            for v, value in enumerate(sums):
                spilled[adjacent(v * self.lanes, self.lanes)] = value
            width = as_size(let(tirx.min(self.contraction.n - work.column, work.width), "width"), work.width)
            yield from ((x, lanes, spilled[adjacent(x, lanes)]) for x, lanes in vectors(width, self.lanes))
            return
        # Neon narrows several vectors into one, which it then stores whole.
        narrowest = min(np.dtype(tensor.info.buffer_dtype).itemsize for tensor in self.writer.outputs)
        together = max((16 // narrowest if self.codegen.target.is_neon else self.codegen.lanes) // self.lanes, 1)
        for first in range(0, len(sums), together):
            for offset, count in powers_of_two(min(together, len(sums) - first)):
                v = first + offset
                lanes = min(count * self.lanes, work.width - v * self.lanes)
                yield v * self.lanes, lanes, part_of(concatenated(sums[v : v + count]), 0, lanes)
