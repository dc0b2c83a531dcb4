"""The depthwise conv's loop nest, in float32 or in half arithmetic.

thread for output row, span of m0 pixels, n0 channels:
    for row of the kernel, unless it is padding:
        load its weights, and each input pixel once for all the outputs that use it
    epilogue

Quantised values are multiplied as float32 too. That is exact, and Mali multiplies int32 at a quarter of the rate.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter, Point, Span
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, let, when
from tvm_acl_fusion.schedules.codegen.contraction import pixel_offset, window_axes
from tvm_acl_fusion.schedules.codegen.conversion import centred, scaled
from tvm_acl_fusion.schedules.codegen.indexing import Expr, guarded, unravel
from tvm_acl_fusion.schedules.codegen.k_packing import accumulator_scale, is_integer
from tvm_acl_fusion.schedules.gpu.mobile import halves
from tvm_acl_fusion.schedules.gpu.mobile.addressing import WeightReader, address_of
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, load_at
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, FLOAT32, Dot
from tvm_acl_fusion.schedules.ops.kernel import Problem

LONGEST_EXACT_SUM = 2**24 // 255**2  # products of quantised values whose sum float32 holds exactly


@dataclass(frozen=True)
class SpanTile:
    m0: int  # pixels in a span
    n0: int  # channels in a vector
    dot: Dot = FLOAT32
    image: bool = False  # whether the weights are an image, on a device that has such

    def fields(self) -> dict[str, Any]:
        return {"m0": self.m0, "n0": self.n0, "dot": self.dot.name, "image": self.image}


class SpanLoopNest:
    def __init__(
        self, problem: Problem, config: SpanTile, source: Argument, weights: Argument, writer: EpilogueWriter
    ) -> None:
        self.problem, self.config, self.source, self.writer = problem, config, source, writer
        self.height, self.width = window_axes(problem)
        self.batch, _, _, self.channels = problem.output.shape
        self.is_half, self.is_integer = config.dot == FLOAT16, is_integer(problem)
        self.packed_weights, self.numbers = weights, itertools.count()

    def emit(self) -> None:
        config, width, rows = self.config, self.width, self.batch * self.height.outputs
        for point, span in self.writer.codegen.spans(rows, width, self.channels, config.m0, config.n0, 1):
            for pixel, vectors in enumerate(self._sums(point, span)):
                with when(span.writes(pixel)):
                    row, lanes = point.row * width.outputs + span.start + pixel, min(point.lanes, VECTOR)
                    for v, value in enumerate(vectors):
                        value = scaled(value, accumulator_scale(self.problem)) if self.is_integer else value
                        self.writer.write(row, point.column + v * lanes, value, lanes)

    def _load_pixel(self, offset: Expr, point: Point) -> Expr:
        source, codegen, stride = self.source, self.writer.codegen, self.source.info.strides[3]
        offset += point.column // (self.channels // source.info.shape[3]) * stride
        if self.is_half:
            return load_at(address_of(source, offset), "int32", point.lanes // 2)
        if self.is_integer:
            return centred(codegen.fetch(source, offset, point.lanes, stride), source.info, "float32")
        return codegen.load(source, offset, point.lanes, stride)

    def _sums(self, point: Point, span: Span) -> list[list[Expr]]:
        """Emits the sums. Returns each pixel's, in vectors of at most four float32."""
        height, width, info, lanes = self.height, self.width, self.source.info, min(point.lanes, VECTOR)
        tile = Accumulators(span.length, point.lanes // lanes, lanes)
        partial = halves.PartialSums(span.length, point.lanes) if self.is_half else None
        rows_in_a_sum = max(halves.LONGEST_SUM // width.kernel, 1)
        weights = WeightReader(self.packed_weights, width.kernel * self.channels, self.config.image, self.is_half)
        image, output_y = unravel(point.row, (self.batch, height.outputs))
        for r, y, row_exists in self.writer.codegen.window_rows(height, output_y):
            with when(row_exists):  # one branch costs less than a test in each load
                first = let(pixel_offset(info, image, y, width.source(span.start, 0)), "first")
                weights.seek(self.numbers, r, point.column)
                taps = [let(weights.load(s * self.channels, point.lanes), "w") for s in range(width.kernel)]
                for distance, uses in width.uses(span.length).items():
                    if (exists := span.reads(distance)) is False:
                        continue
                    value = let(guarded(exists, self._load_pixel(first + distance * info.strides[2], point)))
                    for pixel, s in uses:
                        if partial:
                            partial.add_product(pixel, value, taps[s])
                        else:
                            tile.accumulate(pixel, value, [taps[s]])
            if partial and ((r + 1) % rows_in_a_sum == 0 or r + 1 == height.kernel):
                for pixel in range(span.length):
                    for v, sums in enumerate(partial.take(pixel)):
                        tile[pixel, v] = sums if r < rows_in_a_sum else tile[pixel, v] + sums
        return [[tile[pixel, v] for v in range(tile.vectors)] for pixel in range(span.length)]
