"""The depthwise conv on GPUs such as Mali and Adreno, and in half arithmetic on any GPU."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, te_kernel, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Argument
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder
from tvm_acl_fusion.schedules.codegen.contraction import Convolution, contraction_of, is_aligned
from tvm_acl_fusion.schedules.codegen.conversion import centred
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div, round_up
from tvm_acl_fusion.schedules.codegen.k_packing import is_integer
from tvm_acl_fusion.schedules.gpu.mobile import halves, tiles
from tvm_acl_fusion.schedules.gpu.mobile.depthwise import LONGEST_EXACT_SUM, SpanLoopNest, SpanTile
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR
from tvm_acl_fusion.schedules.ops import Declined, DepthwiseConv, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import typical
from tvm_acl_fusion.schedules.ops.dots import DOTS, FLOAT16, FLOAT32, Dot
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import GpuTarget, Target

LONGEST_UNROLLED_ROW = 9  # taps of a window


@te_kernel
def pack_span_weights(kernel: Kernel, weights: Placeholder) -> Element:
    """The config says whether quantised weights stay whole numbers."""
    if kernel.config:
        return lambda r, s, c: centred(weights.stored(c, r, s, 0), weights.info, "float32")
    return lambda r, s, c: weights(c, r, s, 0)


@tir_kernel
def depthwise_spans(
    kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument, weights: Argument
) -> None:
    SpanLoopNest(kernel.problem, kernel.config, source, weights, writer).emit()


def _vector_widths(problem: Problem, dot: Dot) -> list[int]:
    """The legal n0, the widest first. With a channel multiplier, adjacent outputs do not read adjacent channels."""
    source, channels = problem.inputs[0], problem.output.shape[3]
    widest = math.gcd(channels, halves.LANES) if channels == source.shape[3] else 1
    if dot != FLOAT16:
        return [n for n in (VECTOR, 2, 1) if n <= widest and dot == FLOAT32]
    is_half = problem.half_arithmetic and source.dtype == "float16"
    return [n for n in (halves.LANES, VECTOR) if is_half and n <= widest and is_aligned(source, n)]


def check_small_window(problem: Problem) -> Declined | None:
    """For the loop nests that unroll a whole row of the window."""
    conv = Convolution(problem)
    is_small = conv.is_plain_2d and conv.width.kernel <= LONGEST_UNROLLED_ROW
    return None if is_small else Declined("this loop nest needs a small 2-D window, and padding with zeros")


class MobileDepthwise(Algorithm):
    operators = (DepthwiseConv,)

    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        if declined := check_small_window(problem):
            return declined
        if not isinstance(target, GpuTarget) or (target.local_memory and not _vector_widths(problem, FLOAT16)):
            return Declined("this loop nest is for mobile GPUs and for half arithmetic")
        if is_integer(problem) and contraction_of(problem).taps > LONGEST_EXACT_SUM:
            return Declined(f"float32 holds an exact sum of at most {LONGEST_EXACT_SUM} products")
        return None

    def default_config(self, problem: Problem, target: Target) -> SpanTile:
        assert isinstance(target, GpuTarget)
        dot = FLOAT16 if _vector_widths(problem, FLOAT16) else FLOAT32
        _, height, width, _ = problem.inputs[1].shape
        # A wide kernel's row of weights, and the totals of a long half sum, leave fewer registers for the span.
        n0 = min(_vector_widths(problem, dot)[0], halves.LANES if height * width <= halves.LONGEST_SUM else VECTOR)
        pixels, vectors = typical(problem.output.shape[2]), typical(problem.output.size) // n0
        longest = 2 if width > 5 or vectors < 4 * tiles.FEWEST_THREADS else 5 if width <= 3 else 4
        spans = range(longest, max(longest - 3, 1), -1)
        m0 = min(spans, key=lambda m0: round_up(pixels, m0) + ceil_div(pixels, m0))  # each span loads the weights
        tile = SpanTile(min(m0, max(pixels, 1)), n0, dot)
        with_image = replace(tile, image=tiles.prefers_image(target, is_integer(problem)) and height * width > 1)
        return tile if self.check_config(problem, with_image, target) else with_image

    def search_space(self, problem: Problem, target: Target) -> Iterable[SpanTile]:
        """A span of one pixel allows full occupancy."""
        vectors = [(n0, dot) for dot in (FLOAT16, FLOAT32) for n0 in _vector_widths(problem, dot)]
        choices = itertools.product(vectors, (4, 2, 7, 1, 3, 8), (True, False))
        return [SpanTile(m0, n0, dot, image) for (n0, dot), m0, image in choices]

    def check_config(self, problem: Problem, config: SpanTile, target: Target) -> Declined | None:
        if config.n0 not in (widths := _vector_widths(problem, config.dot)):
            return Declined(f"with the dot {config.dot.name!r}, n0 is one of {widths}")
        texel = halves.LANES if config.dot == FLOAT16 else VECTOR
        if config.image and not (isinstance(target, GpuTarget) and target.has_images and config.n0 == texel):
            return Declined(f"an image needs a device that has them, and n0 = {texel}")
        return None

    def configs_from(self, fields: Mapping[str, Any], target: Target) -> Iterable[SpanTile]:
        is_gpu = isinstance(target, GpuTarget)
        return [SpanTile(fields["m0"], fields["n0"], DOTS[fields["dot"]], fields["image"])] if is_gpu else []

    def plan(self, plan: Plan, config: SpanTile) -> None:
        (source, weights), problem = plan.inputs, plan.problem
        channels, height, width, _ = weights.info.shape
        packed = TensorInfo((height, width, channels), config.dot.weights)
        weights = plan.add(
            pack_span_weights, {"weights": weights}, packed, is_integer(problem), Problem(None, (), packed)
        )
        plan.finish(depthwise_spans, {"source": source, "weights": weights}, config, contraction_of(problem).flops)
