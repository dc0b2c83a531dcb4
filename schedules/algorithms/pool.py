"""Max and average pooling over a sliding window."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import te, tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Emitter, Plan, te_kernel, tir_kernel
from tvm_acl_fusion.schedules.algorithms.depthwise import DepthwiseConfig, cpu_config
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import (
    Accumulators,
    Argument,
    MultiplyAdd,
    let,
    loop,
    summation_block,
    when,
)
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder, reducer
from tvm_acl_fusion.schedules.codegen.contraction import Axis, pixel_offset, window_axes
from tvm_acl_fusion.schedules.codegen.conversion import widen
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, filled, guarded, unravel
from tvm_acl_fusion.schedules.codegen.teams import REDUCTIONS
from tvm_acl_fusion.schedules.ops import Declined, Elementwise, Epilogue, Pool, Step
from tvm_acl_fusion.schedules.ops.dots import FLOAT32
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

_LARGEST_UNROLLED = 25  # taps
_SPAN = 8  # pixels, on a CPU


def _may_be_empty(axis: Axis) -> bool:
    """Whether a window may hold only padding."""
    return axis.dilation > 1 or max(axis.padding, axis.overhang - axis.stride + 1) >= axis.kernel


def _divisor(op: Pool, axes: Sequence[Axis], output: Sequence[Expr]) -> Expr:
    """The number of positions that an average counts in this output pixel's window."""

    def count(axis: Axis, position: Expr, padding_after: int) -> Expr:
        low, high = (-axis.padding, axis.size + padding_after) if op.count_padding else (0, axis.size)
        first, end = (ceil_div(bound - axis.source(position, 0), axis.dilation) for bound in (low, high))
        return tirx.max(tirx.min(end, axis.kernel) - tirx.max(first, 0), 1).astype("float32")

    return functools.reduce(operator.mul, map(count, axes, map(tirx.convert, output), op.window.padding[len(axes) :]))


@te_kernel
def pool(kernel: Kernel, source: Placeholder) -> Element:
    op, (height, width) = kernel.problem.op, window_axes(kernel.problem)
    assert isinstance(op, Pool)
    r, s = te.reduce_axis((0, height.kernel), "r"), te.reduce_axis((0, width.kernel), "s")
    combine, identity = reducer(op.kind)
    # The largest stored value stands for the largest value, so a maximum needs no conversion of each pixel.
    is_narrow = op.kind == "max" and source.math.compares(source.info) and not any(map(_may_be_empty, (height, width)))
    if is_narrow and source.info.quantization:
        combine, identity = te.max, int(np.iinfo(source.info.dtype).min)
    elif op.kind == "max":
        combine = te.comm_reducer(lambda a, b: source.math.maximum(b, a), lambda dtype: tirx.const(identity, dtype))
    read = source.stored if is_narrow else source

    def window(n: Expr, output_y: Expr, output_x: Expr, c: Expr) -> Expr:
        y, x = height.source(output_y, r), width.source(output_x, s)
        return combine(guarded(all_of(height.contains(y), width.contains(x)), read(n, y, x, c), identity), [r, s])

    total = te.compute(kernel.problem.output.shape, window, "window")
    if op.kind == "max":
        return (lambda *index: widen(total(*index), source.info, source.math)) if is_narrow else total
    return lambda n, y, x, c: total(n, y, x, c) / _divisor(op, (height, width), (y, x))


def pool_by_spans(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument) -> None:
    """A small window in the loop nest of a depthwise conv."""
    op, config, (height, width) = kernel.problem.op, kernel.config, window_axes(kernel.problem)
    assert isinstance(op, Pool)
    batch, _, _, channels = kernel.problem.output.shape
    step = Step(Elementwise("max" if op.kind == "max" else "add"), (0, 1))
    combination, identity = Epilogue((), (2,), (source.info,), (step,)), reducer(op.kind)[1]
    combine = MultiplyAdd(add=lambda total, value, _: codegen.evaluate(combination, value, [total])[0])
    for point, span in codegen.spans(batch * height.outputs, width, channels, config.m0, config.n0, 1):
        start = filled(identity, point.lanes)
        tile = Accumulators(span.length, 1, point.lanes, combine, initial=lambda m, v, start=start: start)  # type: ignore[misc]
        image, output_y = unravel(point.row, (batch, height.outputs))
        for _, y, row_exists in codegen.window_rows(height, output_y):
            first = let(codegen.source_offset(source.info, image, y, width.source(span.start, 0)), "first")
            _, _, pixel_stride, stride = source.info.strides
            for distance, uses in width.uses(span.length).items():
                if (exists := all_of(row_exists, span.reads(distance))) is not False:
                    offset = first + distance * pixel_stride + point.column * stride
                    value = let(guarded(exists, codegen.load(source, offset, point.lanes, stride), identity))
                    for pixel, _ in uses:
                        tile.accumulate(pixel, value, [None])
        for pixel in range(span.length):
            with when(span.writes(pixel)):
                value, x = tile[pixel, 0], span.start + pixel
                if op.kind != "max":
                    value = value / filled(_divisor(op, (height, width), (output_y, x)), point.lanes)
                writer.write(point.row * width.outputs + x, point.column, value, point.lanes)


@tir_kernel
def cpu_average_pool(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument) -> None:
    """The borders have code of their own, and neighbours share their loads."""
    pool_by_spans(replace(kernel, config=cpu_span(kernel.problem, codegen.lanes)), codegen, writer, source)


def cpu_span(problem: Problem, lanes: int) -> DepthwiseConfig:
    return cpu_config(problem, _SPAN, lanes, FLOAT32)


@tir_kernel
def clipped_pool(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument) -> None:
    """Loops only over the part of each window that lies in the image."""
    op, axes, (*pixels, channels) = kernel.problem.op, window_axes(kernel.problem), kernel.problem.output.shape
    assert isinstance(op, Pool)
    reduction, stride = REDUCTIONS[op.kind], source.info.strides[-1]

    def taps(axis: Axis, output: Expr) -> tuple[Expr, Expr]:
        """The first position in the image, and how many there are."""
        start = tirx.convert(axis.source(output, 0))
        first, end = tirx.max(ceil_div(-start, axis.dilation), 0), ceil_div(axis.size - start, axis.dilation)
        return let(start + first * axis.dilation, "first"), let(tirx.min(end, axis.kernel) - first, "count")

    def reduced(index: list[Expr], ranges: Sequence[tuple[Expr, Expr]], column: Expr, lanes: int) -> Expr:
        """Each axis has a partial result of its own, which keeps the sums short."""
        if not ranges:
            return codegen.load(source, pixel_offset(source.info, *index) + column * stride, lanes, stride)
        (first, count), *inner = ranges
        block = summation_block(axes[-len(ranges)].kernel) * (op.kind != "max")
        total = Accumulators(1, 1, lanes, block=block, initial=lambda m, v: filled(reduction.identity, lanes))
        with loop(count, "tap") as tap:
            value = reduced([*index, first + tap * axes[-len(ranges)].dilation], inner, column, lanes)
            total[0, 0] = codegen.lanewise(functools.partial(reduction.combine, codegen.math), total[0, 0], value)
            total.end_step(tap)
        total.finish()
        return total[0, 0]

    for row, columns in codegen.widened(4).rows(math.prod(pixels), channels):
        image, *output = (let(digit) for digit in unravel(row, pixels))
        ranges = list(map(taps, axes, output))
        for column, lanes in columns:
            value = reduced([image], ranges, column, lanes)
            value = value if op.kind == "max" else value / filled(_divisor(op, axes, output), lanes)
            writer.write(row, column, value, lanes)


class WindowPool(Algorithm):
    operators = (Pool,)

    def small_window_emitter(self) -> Emitter:
        return pool

    def plan(self, plan: Plan, config: None) -> None:
        op = plan.problem.op
        assert isinstance(op, Pool)
        is_small = op.window.rank == 2 and math.prod(op.kernel) <= _LARGEST_UNROLLED
        plan.finish(self.small_window_emitter() if is_small else clipped_pool, {"source": plan.inputs[0]})


class CpuAveragePool(WindowPool):
    def small_window_emitter(self) -> Emitter:
        return cpu_average_pool

    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        applies = isinstance(target, CpuTarget) and isinstance(problem.op, Pool) and problem.op.kind == "average"
        return None if applies else Declined("it is for averages on a CPU")

    def cost(self, problem: Problem, target: Target) -> float:
        return -1
