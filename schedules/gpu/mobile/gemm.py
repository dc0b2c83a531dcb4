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
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter, GemmOperands
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, let, loop, summation_block, when
from tvm_acl_fusion.schedules.codegen.contraction import Contraction, Convolution, pixel_offset
from tvm_acl_fusion.schedules.codegen.conversion import widen
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, filled, lanes_of, unravel
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.gpu.gemm import RegisterTile, write_result
from tvm_acl_fusion.schedules.gpu.mobile import halves
from tvm_acl_fusion.schedules.gpu.mobile.addressing import Pointer, WeightReader, address_of, either, fits_an_offset
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, lane, work_groups
from tvm_acl_fusion.schedules.ops import Declined
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, to_tir, typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, FLOAT32
from tvm_acl_fusion.schedules.ops.targets import GpuTarget, Target

_MOST_UNROLLED = 2  # steps

Row = Callable[[Size, str, int], Expr]  # loads from one row of the input, as `Pointer.load` does


@dataclass(frozen=True)
class PointerTile(RegisterTile):
    image: bool = False  # whether the weights are an image, on a device that has such

    @property
    def pairs_weights(self) -> bool:
        """Whether a load of eight halves holds four columns of two input channels."""
        return self.dot == FLOAT16 and self.n0 == VECTOR

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"image": self.image}

    def check(self, contraction: Contraction, target: Target) -> Declined | None:
        if self.threads[2] != 1:
            return Declined("this micro-kernel does not split K among threads")
        if self.dot == FLOAT16 and self.n0 * math.gcd(self.k0, 2) % halves.LANES:
            return Declined(f"half arithmetic loads {halves.LANES} weights at once, from one or two input channels")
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
        self.lanes = min(config.n0, halves.LANES if self.is_half else VECTOR)  # adjacent columns in one load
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
        pair, stride = 2 if config.pairs_weights else 1, config.k0 * contraction.k_stride

        def load_weights(k: int) -> list[Expr]:
            return [let(weights.load(k * config.panel + x, self.lanes * pair), "w") for x in self.offsets]

        for tap, places in self._taps(own_rows[:1] if self.shares_a_pointer else own_rows):
            pointers, rows = self._point_to(places)
            weights.seek(self.numbers, panel * contraction.taps + tap, self.column * pair)
            with loop(_hidden(steps), "step") as step:
                # One 32-bit offset that advances costs less than a 64-bit addition to each of several pointers.
                if len(pointers) > 1 and fits_an_offset(contraction.k * contraction.k_stride):
                    pointers, rows = [], [_shifted(row, step * stride) for row in rows]
                (self._half_step if self.is_half else self._step)(tile, rows, load_weights)
                tile.end_step(tap * steps + step, config.k0)
                for pointer in pointers:
                    pointer.advance(stride)
                weights.advance(config.k0 * config.panel)
        tile.finish()
        return tile

    def _taps(self, rows: Sequence[Expr]) -> Iterator[tuple[Expr, list[tuple[Expr, Expr]]]]:
        """Emits the loop over taps. Yields each with the offset of each row, and whether that exists."""
        conv, table = self.contraction, None if self.shares_a_pointer else self.operands.indirection
        is_short = isinstance(conv, Convolution) and conv.k == self.config.k0 and conv.taps > 1
        if table or not (is_short and isinstance(conv, Convolution) and conv.is_plain_2d):
            with loop(_hidden(conv.taps), "tap") as tap:
                yield tap, [(table or conv.row)(self.group, m, tap) for m in rows]
            return
        # A tap of one step is too short to find its rows anew, so the windows' corners stay in registers.
        corners = [[*map(_kept, conv.pixel(m, 0)[0])] for m in rows]
        starts = [_kept(pixel_offset(conv.source, *corner) + conv.group_offset(self.group)) for corner in corners]
        with loop(_hidden(conv.height.kernel), "r") as r:
            down = r * conv.height.dilation
            has_row = [_kept(conv.height.contains(y + down)) for _, y, _ in corners]
            # A row of taps that have one load each is short enough to unroll.
            with loop(conv.width.kernel if conv.k == 1 else _hidden(conv.width.kernel), "s") as s:
                right = s * conv.width.dilation
                distance = _kept(down * conv.source.strides[1] + right * conv.source.strides[2])
                exist = [
                    all_of(a, conv.width.contains(x + right)) for a, (_, _, x) in zip(has_row, corners, strict=True)
                ]
                yield r * conv.width.kernel + s, [(x + distance, e) for x, e in zip(starts, exist, strict=True)]

    def _point_to(self, places: Sequence[tuple[Expr, Expr]]) -> tuple[list[Pointer], list[Row]]:
        """Emits the pointers to one tap of the input. Returns them, and the function that loads from each row."""
        source, zeros = self.operands.source, self.operands.zero_row
        pointers, rows = [], []
        for offset, exists in ((let(offset), _kept(exists)) for offset, exists in places):
            # Where a row of zeros would be as long as the whole image, it reads the first pixel and drops that.
            is_masked = exists is not True and not zeros
            address = address_of(source, tirx.Select(exists, offset, 0) if is_masked else offset)
            address = either(exists, address, zeros.address(0)) if zeros else address
            pointers.append(pointer := Pointer(self.numbers, address, source.info.dtype))
            rows.append(_masked(pointer.load, exists, self._padding()) if is_masked else pointer.load)
        if self.shares_a_pointer and (stride := self.contraction.row_stride) is not None:
            rows = [_shifted(rows[0], i * stride) for i in range(self.config.m0)]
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

    def _half_weights(self, load_weights: Callable[[int], list[Expr]]) -> Iterator[list[Expr]]:
        """Loads the weights of each input channel of a step, when they are asked for."""
        if not self.config.pairs_weights:
            yield from map(load_weights, range(self.config.k0))
            return
        for k in range(0, self.config.k0, 2):
            yield from ([four] for four in halves.in_fours(load_weights(k)[0]))

    def _half_step(self, tile: Accumulators, rows: Sequence[Row], load_weights: Callable[[int], list[Expr]]) -> None:
        k0, vectors = self.config.k0, len(self.offsets)
        panel = self._half_weights(load_weights)
        lanes, sums = source_lanes(self.contraction, k0), halves.PartialSums(len(rows) * vectors, self.lanes)
        for first in range(0, k0, lanes):
            offset = first * self.contraction.k_stride
            loads = [row(offset, "int32", lanes // 2) if lanes > 1 else row(offset, "int16", 1) for row in rows]
            words = [let(x if lanes > 1 else x.astype("int32")) for x in loads]
            for k in range(lanes):
                for v, weights in enumerate(next(panel)):
                    for m, word in enumerate(words):
                        sums.add_product(m * vectors + v, halves.spread(word, k, self.lanes), weights)
        for m in range(len(rows)):
            for v, partial in enumerate(x for i in range(vectors) for x in sums.take(m * vectors + i)):
                tile[m, v] += partial


def _kept(value: Expr) -> Expr:
    """Computes it once, here. TVM would put its expression in place of each use."""
    value = to_tir(value)
    return value if isinstance(value, int) else let(opaque(value))


def _hidden(count: Size) -> Expr:
    """A loop's count that the driver cannot see. Mesa ignores `#pragma unroll 1`, and spills in what it unrolls."""
    if not isinstance(count, int) or count <= _MOST_UNROLLED:
        return count
    return let(tirx.call_extern("int32", "(int)get_group_id", 1) + count, "count")  # our grids have one axis


def _shifted(row: Row, distance: Size) -> Row:
    return lambda offset, dtype, lanes: row(offset + distance, dtype, lanes)


def _masked(row: Row, exists: Expr, padding: Expr) -> Row:
    def load(offset: Size, dtype: str, lanes: int) -> Expr:
        value = let(row(offset, dtype, lanes))
        scalar = filled(padding, 1, "int32").astype(value.ty.dtype.with_lanes(1))
        return _kept(tirx.if_then_else(exists, value, filled(scalar, lanes_of(value))))

    return load
