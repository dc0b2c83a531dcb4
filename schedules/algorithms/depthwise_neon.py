"""The depthwise conv in integers on Neon, which multiplies the stored bytes of eight channels at a time.

Padding reads as the zero point, and the accumulators start from the compensation for it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tvm import te, tirx

from tvm_acl_fusion.schedules.algorithms import depthwise, packing
from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, te_kernel, tir_kernel
from tvm_acl_fusion.schedules.algorithms.depthwise import DepthwiseConfig
from tvm_acl_fusion.schedules.algorithms.depthwise_mobile import check_small_window
from tvm_acl_fusion.schedules.codegen import k_packing
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter, Point, Span
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, MultiplyAdd, let, when
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder
from tvm_acl_fusion.schedules.codegen.contraction import Axis, contraction_of, window_axes
from tvm_acl_fusion.schedules.codegen.conversion import centred, scaled
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    adjacent,
    ceil_div,
    concatenated,
    filled,
    guarded,
    part_of,
    unravel,
)
from tvm_acl_fusion.schedules.codegen.math import convert
from tvm_acl_fusion.schedules.cpu import neon
from tvm_acl_fusion.schedules.cpu.rows import padding_rows, window_rows
from tvm_acl_fusion.schedules.ops import Declined, DepthwiseConv, Quantization, TensorInfo
from tvm_acl_fusion.schedules.ops.dots import DOTS, S8S8, S16, SMULL, Dot
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

_CHANNELS = 8
_LONGEST_SPAN = 10  # pixels; each has two accumulators

Pixels = Callable[[int], Expr]  # loads the channels of the pixel at this distance from a span's first
Weights = Callable[[int], Expr]  # loads the channels of one group of a row's packed weights


def _shifts(width: Axis) -> int:
    """With `sdot`, two adjacent outputs share their interleaved pixels: the second has its weights shifted by one."""
    return 2 if width.stride % 2 and width.dilation == 1 else 1


def _groups(width: Axis, dot: Dot) -> tuple[int, int]:
    """For one row of the kernel: the number of groups of packed weights, and the taps in each."""
    if dot != S8S8:
        return width.kernel, 1
    return _shifts(width) * ceil_div(width.kernel + _shifts(width) - 1, 4), 4


def _multiply_by_dots(tile: Accumulators, width: Axis, pixels: Pixels, weights: Weights) -> None:
    """Interleaves four pixels, so that each word holds one channel's taps."""
    shifts, step = _shifts(width), width.dilation
    last = (tile.rows - 1) * width.stride + (width.kernel - 1) * step

    def zipped(a: Expr, b: Expr) -> Expr:
        return let(tirx.Shuffle([a, b], [i + j for i in range(_CHANNELS) for j in (0, _CHANNELS)]), "zipped")

    @functools.cache
    def pair(first: int) -> Expr:
        """The weights of pixels past the last are 0."""
        return neon.as_vector_of("int16", zipped(*(pixels(min(first + i, last)) for i in (0, step))))

    @functools.cache
    def words(first: int) -> Expr:
        return neon.as_vector_of("int32", zipped(pair(first), pair(first + 2 * step)))

    for m in range(tile.rows):
        shift = m % shifts
        for group, v in itertools.product(range(ceil_div(width.kernel + shift, 4)), (0, 1)):
            operands = words(m * width.stride - shift + 4 * group * step), weights(group * shifts + shift)
            tile[m, v] = neon.sdot(tile[m, v], part_of(operands[0], 4 * v, 4), part_of(operands[1], 16 * v, 16))


def _multiply_bytes(tile: Accumulators, width: Axis, pixels: Pixels, weights: Weights) -> None:
    """Adds two products in 16 bits before it widens them."""
    for m, first in itertools.product(range(tile.rows), range(0, width.kernel, 2)):
        taps = range(first, min(first + 2, width.kernel))
        products = let(
            neon.sum_of_products([(pixels(m * width.stride + s * width.dilation), weights(s)) for s in taps])
        )
        for v in (0, 1):
            tile[m, v] += convert(part_of(products, 4 * v, 4), "int32")


def _multiply_shorts(tile: Accumulators, width: Axis, pixels: Pixels, weights: Weights) -> None:
    for m, s, v in itertools.product(range(tile.rows), range(width.kernel), (0, 1)):
        operands = pixels(m * width.stride + s * width.dilation), weights(s)
        tile[m, v] += neon.sum_of_products([(part_of(operands[0], 4 * v, 4), part_of(operands[1], 4 * v, 4))])


_MULTIPLY = {S8S8: _multiply_by_dots, SMULL: _multiply_bytes, S16: _multiply_shorts}


@te_kernel
def pack_integer_depthwise_weights(kernel: Kernel, weights: Placeholder) -> Element:
    """Writes (row, group, channel, tap of the group). The config is the number of shifts."""
    (channels, _, width, _), shifts, taps = weights.info.shape, kernel.config, kernel.epilogue.outputs[0].shape[3]

    def element(r: Expr, group: Expr, c: Expr, tap: Expr) -> Expr:
        s = tirx.convert(group // shifts * taps + tap - group % shifts)
        return guarded(tirx.And(s >= 0, s < width), weights(tirx.min(c, channels - 1), r, s, 0))

    return element


@te_kernel
def depthwise_compensation(kernel: Kernel, weights: Placeholder) -> Element:
    """For each channel, minus the source's zero point times the sum of the weights, plus the float offset."""
    (channels, height, width, _), zero = weights.info.shape, k_packing.zero_point(kernel.problem, kernel.config)
    r, s = te.reduce_axis((0, height), "r"), te.reduce_axis((0, width), "s")

    def total(c: Expr) -> Expr:
        return te.sum(centred(weights.stored(tirx.min(c, channels - 1), r, s, 0), weights.info) * (0 - zero), [r, s])

    totals = te.compute(kernel.epilogue.outputs[0].shape, total, "total")
    return lambda c: totals(c) + neon.float_offset(height * width, kernel.config)


@tir_kernel
def integer_depthwise(
    kernel: Kernel,
    codegen: Codegen,
    writer: EpilogueWriter,
    source: Argument,
    weights: Argument,
    compensation: Argument,
) -> None:
    config, (height, width) = kernel.config, window_axes(kernel.problem)
    batch, _, _, channels = kernel.problem.output.shape
    dtype, (_, groups, padded_channels, taps) = config.dot.source, weights.info.shape
    zero = filled(convert(filled(k_packing.zero_point(kernel.problem, config.dot), 1, "int32"), dtype), _CHANNELS)

    def load_pixel(offset: Expr, point: Point) -> Expr:
        stored = neon.padded(depthwise.fetch_pixel(codegen, source, channels, offset, point), _CHANNELS)
        if (source.info.dtype, dtype) == ("uint8", "int8"):
            return neon.as_vector_of(dtype, stored ^ filled(128, _CHANNELS, "uint8"))
        return convert(stored, dtype)

    def multiply(tile: Accumulators, point: Point, r: Expr, pixels: Pixels) -> None:
        def load(group: int) -> Expr:
            offset = ((r * groups + group) * padded_channels + point.column) * taps
            return let(weights[adjacent(offset, _CHANNELS * taps)], "w")

        _MULTIPLY[config.dot](tile, width, functools.cache(pixels), functools.cache(load))

    def compute(point: Point, span: Span) -> Accumulators:
        tile = Accumulators(
            span.length,
            2,
            4,
            MultiplyAdd("int32"),
            initial=lambda m, v: neon.reload(compensation, point.column + 4 * v, "int32"),
        )
        image, output_y = unravel(point.row, (batch, height.outputs))
        for r, y in window_rows(height, output_y):
            first = let(codegen.source_offset(source.info, image, y, width.source(span.start, 0)), "first")

            def pixels(distance: int, first: Expr = first) -> Expr:
                if (exists := span.reads(distance)) is False:
                    return zero
                value = load_pixel(first + distance * source.info.strides[2], point)
                return let(value if exists is True else tirx.if_then_else(exists, value, zero), "pixel")

            multiply(tile, point, r, pixels)
        for r in padding_rows(height, output_y):
            row = Accumulators(1, 2, 4, MultiplyAdd("int32"))
            multiply(row, point, r, lambda distance: zero)
            for m, v in itertools.product(range(span.length), (0, 1)):
                tile[m, v] += row[0, v]
        return tile

    rows, has_offset = batch * height.outputs, neon.float_offset(height.kernel * width.kernel, config.dot)
    for point, span in codegen.spans(rows, width, channels, config.m0, _CHANNELS, config.channel_splits):
        tile = compute(point, span)
        for m in range(span.length):
            with when(span.writes(m)):
                sums = part_of(concatenated([tile[m, 0], tile[m, 1]]), 0, point.lanes)
                sums = neon.offset_to_float(sums) if has_offset else sums
                value = scaled(sums, k_packing.accumulator_scale(kernel.problem))
                writer.write(point.row * width.outputs + span.start + m, point.column, value, point.lanes)


def _dot(problem: Problem, target: Target) -> Dot:
    return S16 if problem.inputs[0].dtype == "int16" else k_packing.integer_dot(problem.inputs[1], target)


class NeonIntegerDepthwise(Algorithm):
    operators = (DepthwiseConv,)

    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        applies = isinstance(target, CpuTarget) and target.is_neon and k_packing.is_integer(problem)
        return check_small_window(problem) if applies else Declined("it needs integers and an Arm CPU")

    def default_config(self, problem: Problem, target: Target) -> DepthwiseConfig:
        dot, width = _dot(problem, target), window_axes(problem)[1]
        # Beside the accumulators, registers hold a row of weights, and pixels or products.
        assert isinstance(target, CpuTarget)
        free = target.tile_registers - (2 * _groups(width, dot)[0] + 6 if dot == S8S8 else width.kernel + 13)
        longest = min(max(free // 2, 4), _LONGEST_SPAN)
        return depthwise.cpu_config(problem, longest, _CHANNELS, dot, multiple=_shifts(width) if dot == S8S8 else 1)

    def search_space(self, problem: Problem, target: Target) -> Iterable[DepthwiseConfig]:
        return [DepthwiseConfig(m0, _CHANNELS, dot=_dot(problem, target)) for m0 in (8, 10, 6, 7, 4, 12, 2)]

    def check_config(self, problem: Problem, config: DepthwiseConfig, target: Target) -> Declined | None:
        assert isinstance(target, CpuTarget)
        if (config.n0, config.dot) != (_CHANNELS, dot := _dot(problem, target)):
            return Declined(f"n0 is here {_CHANNELS}, and dot {dot.name!r}")
        return target.check_tile(config.m0, config.n0)

    def configs_from(self, fields: Mapping[str, Any], target: Target) -> Iterable[DepthwiseConfig]:
        return [DepthwiseConfig(fields["m0"], fields["n0"], fields.get("block", 1), DOTS[fields["dot"]])]

    def plan(self, plan: Plan, config: DepthwiseConfig) -> None:
        (source, weights), problem, dot = plan.inputs, plan.problem, config.dot
        width, (channels, rows, _, _) = window_axes(problem)[1], weights.info.shape
        assert weights.info.quantization
        groups, taps = _groups(width, dot)
        padded = channels + _CHANNELS  # a last, short vector is loaded whole
        quantization = Quantization(0, weights.info.quantization.scale)
        packed = TensorInfo((rows, groups, padded, taps), dot.weights, quantization=quantization)
        shifts, nothing = _shifts(width) if dot == S8S8 else 1, Problem(None, (), packed)
        operands = {
            "source": source,
            "weights": plan.add(pack_integer_depthwise_weights, {"weights": weights}, packed, shifts, nothing),
            "compensation": plan.add(
                depthwise_compensation,
                {"weights": weights},
                TensorInfo((padded,), "int32"),
                dot,
                packing.with_source_zero_point(problem),
            ),
        }
        plan.finish(integer_depthwise, operands, config, contraction_of(problem).flops)
