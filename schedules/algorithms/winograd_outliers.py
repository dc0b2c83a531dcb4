"""Keeps float Winograd from spreading an outlier to outputs whose window does not hold it.

Winograd's rounding error follows the largest pixel of an input tile, and the direct method's that of one window. So the
input transform compares each tile's energy with that of its central pixels, one of which is in every window. It marks a
tile that fails with a NaN, which the GEMM carries to every output channel. The output transform then computes that
tile directly.

In half arithmetic a tile's largest magnitude stands for its energy, which would overflow. The transforms may overflow
too, so a tile is computed directly if any of its outputs is not finite.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import Codegen
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, Array, let, loop, when, while_loop
from tvm_acl_fusion.schedules.codegen.contraction import Convolution, pixel_offset
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, filled, guarded, lanes_of, part_of, unravel, within
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque, opaque_if_computed
from tvm_acl_fusion.schedules.codegen.math import Math, convert

# A channel's energy over a tile may be this many times a central pixel's energy over all channels.
_LARGEST_RATIO = 2.0**11
_LARGEST_ENERGY = 2.0**100  # no transform of such a tile overflows
_PEAK_TO_ENERGY = 8.0  # about the ratio of a tile's energy to its largest square, where it has no outlier
_CHANNELS_IN_A_STEP = 16
# Large terms may cancel here, so the order of the sum shows. Ours is ONNX Runtime's: by channel, in such blocks.
_BLOCK = 128


def sum_of_squares(values: Sequence[Expr]) -> Expr:
    return let(
        opaque_if_computed(functools.reduce(lambda total, x: x * x + total, values[1:], values[0] * values[0])),
        "energy",
    )


def energy(values: Sequence[Expr], math: Math) -> Expr:
    """A part of a tile's energy, for `Detector.is_safe`."""
    if values[0].ty.dtype.bits == 32:
        return sum_of_squares(values)
    return let(functools.reduce(math.maximum, map(tirx.abs, values)), "peak")


def _sum_of_lanes(vector: Expr) -> Expr:
    vector, lanes = let(opaque_if_computed(vector)), lanes_of(vector)
    if lanes > 4 and lanes % 2 == 0:
        low, high = (tirx.Shuffle([vector], list(range(start, start + lanes // 2))) for start in (0, lanes // 2))
        return _sum_of_lanes(low + high)
    return vector if lanes == 1 else functools.reduce(operator.add, [tirx.Shuffle([vector], [i]) for i in range(lanes)])


class Detector:
    """Tests one input tile, whose top left pixel is at `corner`."""

    def __init__(
        self,
        codegen: Codegen,
        conv: Convolution,
        size: int,
        source: Argument,
        plane: Sequence[Expr],
        corner: Sequence[Expr],
    ) -> None:
        self._codegen, self._source, self._channels = codegen, source, conv.k
        centres = []
        for axis, start in zip((conv.height, conv.width), corner, strict=True):
            positions = [start + i for i in sorted({2, size - 1})]
            # With padding of 3 or more a window may hold no pixel, and then none can stand for it.
            has_empty_windows = axis.mode == "zeros" and (axis.padding > 2 or axis.highest(0) >= axis.size)
            centres.append(
                [
                    (
                        tirx.min(tirx.max(axis.folded(x), 0), axis.size - 1),
                        not has_empty_windows or within(x, axis.size, -1, axis.size),
                    )
                    for x in positions
                ]
            )
        self._centres = [
            (let(pixel_offset(source.info, *plane, y, x), "centre"), all_of(has_row, has_column))
            for (y, has_row), (x, has_column) in itertools.product(*centres)
        ]
        self._energies, self._limit = Array.allocate("energies", len(self._centres)), Array.allocate("limit", 1)
        self._scanned = Array.allocate("scanned", 1, dtype="int32")
        for i in range(len(self._centres)):
            self._energies[i] = filled(0, 1)
        self._scanned[0] = filled(0, 1, "int32")
        self._scan()

    def _scan(self) -> None:
        """Adds a few more channels to the central pixels' energies. The first few nearly always suffice."""
        step, stride = math.gcd(self._channels, _CHANNELS_IN_A_STEP), self._source.info.strides[-1]
        lanes, first = math.gcd(step, self._codegen.lanes), let(self._scanned[0], "first")
        for i, (offset, exists) in enumerate(self._centres):
            offsets = [offset + (first + k) * stride for k in range(0, step, lanes)]
            values = [let(guarded(exists, self._codegen.load(self._source, x, lanes, stride))) for x in offsets]
            self._energies[i] += _sum_of_lanes(sum_of_squares(values))
        least = functools.reduce(tirx.min, [self._energies[i] for i in range(len(self._centres))])
        self._limit[0] = tirx.min(least * _LARGEST_RATIO, _LARGEST_ENERGY)
        self._scanned[0] = first + step

    def is_safe(self, energies: Sequence[Expr]) -> Expr:
        """`energies` are vectors whose sum is the tile's energy in some channels. NaN is not safe."""
        if energies[0].ty.dtype.bits == 32:
            total = functools.reduce(operator.add, energies)
        else:
            peak = convert(functools.reduce(self._codegen.math.maximum, energies), "float32")
            total = sum_of_squares([let(opaque(peak))]) * _PEAK_TO_ENERGY
        mean = let(opaque_if_computed(_sum_of_lanes(total) * (1 / lanes_of(total))), "mean")
        with while_loop(tirx.And(self._limit[0] < mean, self._scanned[0] < self._channels)):
            self._scan()
        return mean <= self._limit[0]


def _is_marked(outputs: Accumulators) -> Expr:
    first = outputs[0, 0]
    if first.ty.dtype.bits == 32:
        return tirx.isnan(part_of(first, 0, 1))
    # A sum of finite outputs may overflow too, which only costs time.
    total = let(opaque_if_computed(functools.reduce(operator.add, [outputs[m, 0] for m in range(outputs.rows)])))
    return tirx.Not(opaque(tirx.abs(_sum_of_lanes(total).astype("float32")) < math.inf))


def recompute_if_marked(
    codegen: Codegen,
    conv: Convolution,
    outputs: Accumulators,
    source: Argument,
    weights: Argument,
    corner: Sequence[Expr],
    column: Expr,
) -> None:
    """Replaces a marked tile's `outputs` by the direct method's. `corner` is the batch, row and column of the first."""
    (batch, top, left), panel = corner, weights.info.shape[3]
    with when(_is_marked(outputs)):
        direct = Accumulators(outputs.rows, 1, outputs.lanes, block=_BLOCK)
        with loop(conv.k * conv.taps, "term") as term:
            k, tap = (let(digit) for digit in unravel(term, (conv.k, conv.taps)))
            z, r, s = (let(digit) for digit in unravel(tap, (conv.taps // 9, 3, 3)))
            offset = column // panel * weights.info.strides[1] + (tap * conv.k + k) * panel + column % panel
            vector, (plane, has_plane) = let(codegen.load(weights, offset, outputs.lanes), "w"), conv.plane(batch, z)
            side, y, x = range(math.isqrt(outputs.rows)), conv.height.source(top, r), conv.width.source(left, s)
            has_row, has_column = (
                [axis.mode != "zeros" or let(all_of(has_plane, start + i >= 0, start + i < axis.size)) for i in side]
                for start, axis in ((y, conv.height), (x, conv.width))
            )
            starts = [
                let(pixel_offset(source.info, *plane, conv.height.folded(y + i)) + k * conv.k_stride) for i in side
            ]
            for m, (i, j) in enumerate(itertools.product(side, repeat=2)):
                pixel = codegen.load(source, starts[i] + conv.width.folded(x + j) * source.info.strides[-2], 1)
                direct.accumulate(m, guarded(all_of(has_row[i], has_column[j]), pixel), [vector])
            direct.end_step(term)
        direct.finish()
        for m in range(outputs.rows):
            outputs[m, 0] = direct[m, 0].astype(outputs[m, 0].ty)
