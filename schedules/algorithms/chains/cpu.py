"""Several layers in one kernel on a CPU, band by band, so that the tensors between them never leave a core's cache.

for thread:
    for band of its rows of the last layer's output:
        for layer:  compute the rows that the next layer needs, and that the band before did not leave

Each layer keeps its own emitter, which sees a band's scratch memory as if it were part of the whole tensor.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import ir, tirx

from tvm_acl_fusion.schedules.algorithms.base import tir_kernel
from tvm_acl_fusion.schedules.algorithms.chains.layers import Kind, axes_of, emit_layer, inputs_by_layer, kind_of
from tvm_acl_fusion.schedules.algorithms.pool import cpu_span
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import (
    Accumulators,
    Argument,
    Array,
    let,
    loop,
    pragma,
    run,
    scratch,
    summation_block,
    when,
    while_loop,
)
from tvm_acl_fusion.schedules.codegen.contraction import pixel_offset
from tvm_acl_fusion.schedules.codegen.indexing import Expr, as_float, as_size, filled, unravel
from tvm_acl_fusion.schedules.cpu.backend import CpuCodegen
from tvm_acl_fusion.schedules.cpu.rows import Band, vectors
from tvm_acl_fusion.schedules.ops import Reduce, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import to_tir, typical
from tvm_acl_fusion.schedules.ops.kernel import Kernel

# LLVM must not know that the pointer is outside its allocation, nor move accesses from one layer to another.
_HELPERS = """
define ptr @moved_back(ptr %pointer, i32 %count, i32 %size) {
  %rows = sext i32 %count to i64
  %row = sext i32 %size to i64
  %bytes = mul i64 %rows, %row
  %address = ptrtoint ptr %pointer to i64
  %moved = sub i64 %address, %bytes
  %unknown = call ptr asm sideeffect "", "=r,0,~{memory}"(i64 %moved)
  ret ptr %unknown
}
define void @compiler_barrier() {
  call void asm sideeffect "", "~{memory}"()
  ret void
}
"""


def halo(kernel: Kernel) -> int:
    """The input rows that two adjacent bands of this layer share."""
    height = axes_of(kernel)[0]
    return max(height.reach(1) - height.stride, 0)


def _held_rows(layers: Sequence[Kernel], rows: int) -> list[int]:
    """For a band of so many rows, the most rows that each layer computes or that the next one reads."""
    held = [rows]
    for layer in reversed(layers[1:]):
        held.insert(0, axes_of(layer)[0].reach(held[0]))
    return held


def _row_bytes(tensor: TensorInfo) -> int:
    return tensor.nbytes // max(typical(math.prod(tensor.shape[:2])), 1)


def scratch_bytes(layers: Sequence[Kernel], rows: int) -> int:
    pairs = zip(layers[:-1], _held_rows(layers, rows), strict=False)
    return sum(held * _row_bytes(layer.epilogue.outputs[0]) for layer, held in pairs)


class _Pointer(NamedTuple):
    data: Expr


class _Rows:
    """A thread's scratch memory for some consecutive rows of the tensor between two layers.

    Where bands share a halo, it is a ring buffer, so that the rows which the next band needs stay where they are.
    """

    def __init__(self, info: TensorInfo, count: int, is_ring: bool) -> None:
        self._info, self.ring = info, count if is_ring else 0
        self._memory = scratch("rows", replace(info, shape=(count, *info.shape[2:])))
        self._computed = Array.allocate("computed", 1, dtype="int32")  # the end of the rows that it holds
        self._computed[0] = filled(0, 1, "int32")

    def missing(self, first: Expr, end: Expr) -> Iterator[tuple[Expr, Expr, Argument]]:
        """Emits a loop over the runs of these rows that it lacks. Yields their bounds, and where to write them."""
        if not self.ring:
            yield first, end, self._as_tensor(first)
            return
        self._computed[0] = tirx.max(self._computed[0], first)
        with while_loop(self._computed[0] < end):
            start = let(self._computed[0], "start")
            lap = let(start - tirx.truncmod(start, self.ring), "lap")
            self._computed[0] = stop = let(tirx.min(end, lap + self.ring), "stop")
            yield start, stop, self._as_tensor(lap)

    def to_read(self, first: Expr) -> Argument:
        return self._as_tensor(filled(0, 1, "int32") if self.ring else first)

    def _as_tensor(self, first: Expr) -> Argument:
        """The whole tensor, as if its row `first` were at the start of the scratch memory."""
        start = self._memory.address(0)
        row_bytes = to_tir(math.prod(self._info.shape[2:]) * replace(self._info, shape=()).nbytes)
        operands = [ir.StringImm("moved_back"), start, first, tirx.convert(row_bytes)]
        pointer = let(ir.Call("tirx.call_extern", operands, ret_ty=start.ty), "moved")
        return Argument("band", _Pointer(pointer), self._info)


def _emit_row_sums(layer: Kernel, codegen: CpuCodegen, writer: EpilogueWriter, source: Argument) -> None:
    """Each row of the band is a chunk of the partial sums."""
    assert codegen.band and isinstance(layer.problem.op, Reduce)
    batch, height, width, channels = source.info.shape
    with loop(codegen.band.rows, "row") as row:
        image, y = (let(digit) for digit in unravel(codegen.band.first + row, (batch, height)))
        for column, lanes in vectors(channels, 4 * codegen.lanes):
            total = Accumulators(1, 1, lanes, block=summation_block(width))
            with loop(width, "x") as x:
                total[0, 0] += codegen.load(source, pixel_offset(source.info, image, y, x) + column, lanes)
                total.end_step(x)
            total.finish()
            count = as_float(height * width if layer.problem.op.kind == "average" else 1)
            writer.write(y * batch + image, column, total[0, 0] / filled(count, lanes), lanes)


def _emit_layer(layer: Kernel, codegen: CpuCodegen, inputs: Sequence[Argument], outputs: Sequence[Argument]) -> None:
    writer, kind = EpilogueWriter(codegen, layer.epilogue, inputs[len(layer.operands) :], outputs), kind_of(layer)
    run(tirx.call_extern("void", "compiler_barrier"))
    if kind is Kind.ELEMENTWISE:
        assert codegen.band
        width, channels = layer.problem.output.shape[2:]
        for pixel, column, lanes, _ in codegen.points(codegen.band.rows * width, [channels]):
            writer.write(codegen.band.first * width + pixel, column, filled(0, lanes), lanes)
    elif kind is Kind.SUM:
        _emit_row_sums(layer, codegen, writer, inputs[0])
    else:
        span = cpu_span(layer.problem, codegen.lanes) if kind is Kind.POOL else None
        emit_layer(layer, writer, inputs, span)
    run(tirx.call_extern("void", "compiler_barrier"))


@tir_kernel
def cpu_chain(kernel: Kernel, codegen: CpuCodegen, writer: EpilogueWriter, **operands: Argument) -> None:
    """Rows are counted through the whole batch. A band lies within one image."""
    rows, *layers = kernel.config
    inputs = inputs_by_layer(layers, operands.values())
    summing = layers.pop() if kind_of(layers[-1]) is Kind.SUM else None  # it reads the rows where they are stored
    held, (batch, height) = _held_rows(layers, rows), layers[-1].problem.output.shape[:2]

    def compute(nth: int, image: Expr, top: Expr, bottom: Expr, outputs: Sequence[Argument]) -> None:
        layer, source, ring = layers[nth], [], 0
        with when(top < bottom):
            if nth:
                axis, between = axes_of(layer)[0], scratches[nth - 1]
                origin, reach = (
                    let(image * axis.size, "origin"),
                    (axis.source(top, 0), axis.source(bottom - 1, axis.kernel - 1) + 1),
                )
                first, end = (let(origin + tirx.min(tirx.max(y, 0), axis.size), "row") for y in reach)
                for start, stop, tensor in between.missing(first, end):
                    compute(nth - 1, image, let(start - origin, "top"), let(stop - origin, "bottom"), [tensor])
                source, ring = [between.to_read(first).seen_as(layer.operands[0][1])], between.ring
            count = as_size(let(bottom - top, "rows"), held[nth])
            band = Band(let(image * layer.problem.output.shape[1] + top, "band"), count, ring)
            _emit_layer(layer, codegen.within(band), [*source, *inputs[nth]], outputs)

    with pragma("import_llvm", _HELPERS), codegen.share_of(batch * height) as (next_row, end_row):
        scratches = [
            _Rows(layer.epilogue.outputs[0], count, halo(reader) > 0)
            for layer, reader, count in zip(layers, layers[1:], held, strict=False)
        ]
        with while_loop(next_row[0] < end_row):
            image = let(tirx.truncdiv(next_row[0], to_tir(height)), "image")
            top = let(next_row[0] - image * height, "top")
            bottom = let(tirx.min(top + tirx.min(end_row - next_row[0], rows), height), "bottom")
            compute(len(layers) - 1, image, top, bottom, writer.outputs[: 1 if summing else None])
            if summing:
                band = Band(let(next_row[0], "band"), as_size(let(bottom - top, "rows"), rows))
                source = writer.outputs[0].seen_as(summing.operands[0][1])
                _emit_layer(summing, codegen.within(band), [source], writer.outputs[1:])
            next_row[0] = image * height + bottom
