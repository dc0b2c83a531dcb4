"""The depthwise conv.

for output row, span of pixels, vector of channels:      in the back end's own order
    for row of the kernel:
        load its weights, and each input pixel once for all the outputs that use it
    epilogue
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, te_kernel, tir_kernel
from tvm_acl_fusion.schedules.algorithms.depthwise_mobile import LONGEST_UNROLLED_ROW, MobileDepthwise
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter, Point, Span
from tvm_acl_fusion.schedules.codegen.builder import (
    Accumulators,
    Argument,
    branch_on_tile_size,
    if_else,
    let,
    loop,
    summation_block,
    when,
)
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder
from tvm_acl_fusion.schedules.codegen.contraction import Axis, contraction_of, window_axes
from tvm_acl_fusion.schedules.codegen.conversion import centred, scaled, widen
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, guarded, round_up, unravel, within
from tvm_acl_fusion.schedules.codegen.k_packing import accumulator_scale, is_integer
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR
from tvm_acl_fusion.schedules.ops import Declined, DepthwiseConv, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import is_symbolic, typical
from tvm_acl_fusion.schedules.ops.dots import DOTS, FLOAT16, FLOAT32, S16, Dot
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CACHE_LINE, CpuTarget, GpuTarget, Target

_SYMBOLIC_SPAN = 8  # pixels; on a CPU a longer span would leave more of a narrow image to the slower border code


@dataclass(frozen=True)
class DepthwiseConfig:
    m0: int  # pixels in a span
    n0: int  # channels in a vector
    channel_splits: int = 1  # parts of the channels that a CPU's threads share out
    dot: Dot = FLOAT32  # unless it is another, the kernel computes in 32 bits

    def fields(self) -> dict[str, Any]:
        sizes = {"m0": self.m0, "n0": self.n0, "dot": self.dot.name}
        return sizes | ({"block": self.channel_splits} if self.channel_splits != 1 else {})


@te_kernel
def pack_depthwise_weights(kernel: Kernel, weights: Placeholder) -> Element:
    """An integer weight becomes a word of two int16, the second 0, so that one instruction multiplies and adds."""
    channels = weights.info.shape[0]
    if kernel.epilogue.outputs[0].dtype == "int32":
        return lambda *i: centred(weights.stored(i[-1] % channels, *i[:-1], 0), weights.info) & 0xFFFF
    return lambda *i: weights(i[-1] % channels, *i[:-1], 0)


def fetch_pixel(codegen: Codegen, source: Argument, channels: int, offset: Expr, point: Point, step: int = 1) -> Expr:
    """The stored values that a point's output channels read, of so many in all. Its column is a multiple of `step`."""
    multiplier, stride = channels // source.info.shape[-1], source.info.strides[-1]
    if multiplier == 1 or point.lanes == 1:
        return codegen.fetch(source, offset + point.column // multiplier * stride, point.lanes, stride)
    if step % multiplier == point.lanes % multiplier == 0:
        values = let(
            codegen.fetch(source, offset + point.column // multiplier * stride, point.lanes // multiplier, stride)
        )
        return tirx.Shuffle([values] * multiplier, [lane // multiplier for lane in range(point.lanes)])
    return source[offset + tirx.Ramp(tirx.convert(point.column), 1, point.lanes) // multiplier * stride]


def _taps_in_a_step(taps: int) -> int:
    return ceil_div(taps, ceil_div(taps, LONGEST_UNROLLED_ROW))


def _steps(width: Axis, span: Span) -> Iterator[tuple[Expr, Axis, Span]]:
    """Covers a row of the window. A wide one is a loop over runs of taps, which keeps the code short.

    Yields each run's first tap, its window, and the span with distances counted from that tap.
    """
    step = _taps_in_a_step(width.kernel)
    if step == width.kernel:
        yield 0, width, span
        return
    with loop(ceil_div(width.kernel, step), "step") as nth:
        for taps in branch_on_tile_size(nth, width.kernel, step):
            run = replace(width, kernel=taps, padding=width.padding - nth * (step * width.dilation))
            first, reach = let(run.source(span.start, 0), "x"), run.reach(span.length)
            for is_interior in if_else(all_of(first >= 0, first + reach <= width.size)):
                with when(is_interior or width.mode != "zeros" or all_of(first + reach > 0, first < width.size)):

                    def reads(distance: int, first: Expr = first, is_interior: bool = is_interior) -> Expr:
                        return is_interior or within(first + distance, width.size, -1, width.size)

                    yield nth * step, run, span._replace(reads=reads)


@tir_kernel
def depthwise(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument, weights: Argument) -> None:
    config, (*outer, width) = kernel.config, window_axes(kernel.problem)
    *lines, _, channels = kernel.problem.output.shape
    in_integers, step = (
        is_integer(kernel.problem),
        math.gcd(config.n0, channels // math.gcd(config.channel_splits, channels)),
    )
    multiply_add = codegen.multiply_add(S16 if in_integers else config.dot)
    bias, writer = (None, writer) if in_integers else writer.split_bias()

    def operand(stored: Expr, info: TensorInfo) -> Expr:
        return stored if config.dot == FLOAT16 else widen(stored, info, codegen.math)

    def load_pixel(offset: Expr, point: Point) -> Expr:
        stored = fetch_pixel(codegen, source, channels, offset, point, step)
        return centred(stored, source.info) if in_integers else operand(stored, source.info)

    def load_weights(tap: Expr, point: Point) -> Expr:
        return let(
            operand(codegen.fetch(weights, tap * weights.info.shape[-1] + point.column, point.lanes), weights.info), "w"
        )

    for point, span in codegen.spans(math.prod(lines), width, channels, config.m0, config.n0, config.channel_splits):
        initial = codegen.initial_sums(bias, point.column, point.lanes, multiply_add.dtype) if bias else None
        tile = Accumulators(span.length, 1, point.lanes, multiply_add, initial=initial)
        for r, line, row_exists in codegen.window_lines(outer, unravel(point.row, lines)):
            for tap, run, own in _steps(width, span):
                first = let(codegen.source_offset(source.info, *line, run.source(span.start, 0)), "first")
                taps = [load_weights(r * width.kernel + tap + s, point) for s in range(run.kernel)]
                for distance, uses in run.uses(span.length).items():
                    has_column, distance = own.pixel(run, distance)
                    if (exists := all_of(row_exists, has_column)) is not False:
                        value = let(guarded(exists, load_pixel(first + distance * source.info.strides[-2], point)))
                        for pixel, s in uses:
                            tile.accumulate(pixel, value, [taps[s]])
        for pixel in range(span.length):
            with when(span.writes(pixel)):
                value = tile[pixel, 0]
                value = scaled(value, accumulator_scale(kernel.problem)) if in_integers else value
                writer.write(point.row * width.outputs + span.start + pixel, point.column, value, point.lanes)


def _widest_gpu_vector(problem: Problem) -> int:
    """With a channel multiplier, adjacent outputs do not read adjacent channels."""
    channels = problem.output.shape[-1]
    return math.gcd(channels, VECTOR) if channels == problem.inputs[0].shape[-1] else 1


def cpu_config(problem: Problem, longest: int, lanes: int, dot: Dot, multiple: int = 1) -> DepthwiseConfig:
    """Cuts a row into even spans of at most `longest` pixels, whose length is rounded up to a `multiple`."""
    width, channels = problem.output.shape[-2:]
    # The convs around a small image share out its channels among the threads, so this does the same.
    by_channels = typical(problem.output.size) < channels**2 // 6 and channels % (2 * lanes) == 0
    m0 = min(longest, _SYMBOLIC_SPAN) if is_symbolic(width) else ceil_div(width, ceil_div(width, longest))
    return DepthwiseConfig(round_up(m0, multiple), lanes, 2 if by_channels else 1, dot)


def _cpu_dots(problem: Problem, target: CpuTarget) -> list[Dot]:
    """A large kernel has too long a sum for halves."""
    is_short = not summation_block(contraction_of(problem).taps, "float16")
    in_halves = problem.half_arithmetic and FLOAT16 in target.dots and problem.inputs[0].dtype == "float16"
    return [FLOAT16, FLOAT32] if in_halves and is_short else [FLOAT32]


def _collides(problem: Problem) -> bool:
    """Whether the taps of a large window, in the input and in dense weights, map to the same few sets of a cache."""
    return problem.output.shape[-1] % 512 == 0 and math.prod(problem.inputs[1].shape[1:]) > 9


def _cpu_config(problem: Problem, target: CpuTarget) -> DepthwiseConfig:
    taps = _taps_in_a_step(problem.inputs[1].shape[-2])
    # Eight accumulators hide the latency of an FMA, which matters more than keeping a row's weights in registers.
    longest = min(10 if target.core.is_in_order else 14, max(target.registers - taps - 2, 8))
    dot = _cpu_dots(problem, target)[0]
    config = cpu_config(problem, longest, target.lanes_for(dot), dot)
    return replace(config, channel_splits=8) if _collides(problem) and taps > 7 else config


def _gpu_config(problem: Problem, target: GpuTarget) -> DepthwiseConfig:
    (source, weights), widest = problem.inputs, _widest_gpu_vector(problem)
    shares_pixels = window_axes(problem)[-1].stride == 1 and weights.shape[-2] > 1
    if typical(problem.output.size) < 32 * target.cores * target.work_group:  # occupancy matters more than reuse
        return DepthwiseConfig(2, 1)
    pixels = 4 if problem.output.shape[-2] % 7 else 7
    return DepthwiseConfig(pixels if shares_pixels else 2, min(widest, 2 if source.dtype == "float32" else VECTOR))


class Depthwise(Algorithm):
    operators = (DepthwiseConv,)

    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        return None if MobileDepthwise().check(problem, target) else Declined("this GPU has a loop nest of its own")

    def default_config(self, problem: Problem, target: Target) -> DepthwiseConfig:
        return _cpu_config(problem, target) if isinstance(target, CpuTarget) else _gpu_config(problem, target)

    def search_space(self, problem: Problem, target: Target) -> Iterable[DepthwiseConfig]:
        if isinstance(target, CpuTarget):
            spans, dots = (8, 7, 14, 4, 12, 6, 16, 5, 10, 3, 2, 1), _cpu_dots(problem, target)
            return [DepthwiseConfig(m0, target.lanes_for(dot), dot=dot) for dot in dots for m0 in spans]
        return [DepthwiseConfig(m0, n0) for n0 in (4, 2, 1) for m0 in (1, 2, 4, 7, 8)]

    def check_config(self, problem: Problem, config: DepthwiseConfig, target: Target) -> Declined | None:
        if isinstance(target, CpuTarget):
            if config.dot not in (dots := _cpu_dots(problem, target)):
                return Declined(f"for these types on this target, dot is one of {[dot.name for dot in dots]}")
            return target.check_tile(config.m0, config.n0, config.dot)
        widest = _widest_gpu_vector(problem)
        if config.dot != FLOAT32:
            return Declined("a GPU's depthwise conv has no dot")
        return Declined(f"n0 must divide {widest}") if widest % config.n0 else None

    def configs_from(self, fields: Mapping[str, Any], target: Target) -> Iterable[DepthwiseConfig]:
        return [DepthwiseConfig(fields["m0"], fields["n0"], fields.get("block", 1), DOTS[fields["dot"]])]

    def plan(self, plan: Plan, config: DepthwiseConfig) -> None:
        source, weights = plan.inputs
        channels, *kernel, _ = weights.info.shape
        padding = CACHE_LINE if config.n0 > VECTOR and _collides(plan.problem) else 0
        packed = TensorInfo((*kernel, channels + padding), "int32" if is_integer(plan.problem) else config.dot.weights)
        weights = plan.add(pack_depthwise_weights, {"weights": weights}, packed, problem=Problem(None, (), packed))
        plan.finish(depthwise, {"source": source, "weights": weights}, config, contraction_of(plan.problem).flops)
