"""Transposes and slices on a CPU, as one copy. If the innermost axis changes, squares are transposed in registers."""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Argument, branch_on_tile_size, let, loop
from tvm_acl_fusion.schedules.codegen.indexing import Expr, ceil_div, offset_in_runs, part_of, unravel
from tvm_acl_fusion.schedules.cpu.backend import CpuCodegen
from tvm_acl_fusion.schedules.cpu.rows import vectors
from tvm_acl_fusion.schedules.cpu.shuffles import transposed, whole_vector
from tvm_acl_fusion.schedules.ops import Rearrange, is_symbolic
from tvm_acl_fusion.schedules.ops.dims import Size
from tvm_acl_fusion.schedules.ops.kernel import Kernel
from tvm_acl_fusion.schedules.ops.scatter import Run, merged_runs

_SHORTEST_TRANSPOSED = 3  # along either axis; fewer values are gathered
_LONGEST_PIECE = 1024  # values of a row that are one item of work


def _pieces(codegen: CpuCodegen, outer: Sequence[Run], length: Size, piece: int) -> Iterator[tuple[Expr, Expr, Size]]:
    """Emits a parallel loop over pieces of the output's rows: (row, first column, columns)."""
    sizes = math.prod(size for size, _ in outer), 1 if is_symbolic(length) else ceil_div(length, piece)
    with loop(math.prod(sizes), "item", parallel=codegen.parallel) as item:
        row, nth = (let(digit) for digit in unravel(item, sizes))
        for count in [length] if is_symbolic(length) else branch_on_tile_size(nth, length, piece):
            yield row, nth * piece, count


@tir_kernel
def rearrange(kernel: Kernel, codegen: CpuCodegen, writer: EpilogueWriter, source: Argument) -> None:
    """It has no epilogue, so it can cut the output into the runs of the source."""
    layout, (output,), lanes = source.info.layout, writer.outputs, codegen.lanes
    *outer, (length, stride) = runs = merged_runs([run for own in layout.axes for run in own]) or [(1, 1)]
    adjacent = next((i for i, (_, step) in enumerate(outer) if step == 1), None)
    sides = () if adjacent is None else (outer[adjacent][0], length)
    if adjacent is None or is_symbolic(*sides) or min(sides) < _SHORTEST_TRANSPOSED:
        for row, first, count in _pieces(codegen, outer, length, _LONGEST_PIECE):
            start = let(layout.offset + offset_in_runs(row, outer) + first * stride, "start")
            for column, width in vectors(count, lanes):
                value = codegen.load(source, start + column * stride, width, stride)
                codegen.store(output, row * length + first + column, value)
        return
    steps = [(size, math.prod(size for size, _ in runs[i + 1 :])) for i, (size, _) in enumerate(outer)]
    (height, pitch), _ = steps.pop(adjacent), outer.pop(adjacent)
    for row, first, count in _pieces(codegen, outer, length, lanes):
        start = let(layout.offset + offset_in_runs(row, outer) + first * stride, "start")
        target = let(tirx.convert(offset_in_runs(row, steps) + first), "target")
        for down, width in vectors(height, lanes):
            loaded = [whole_vector(codegen.load(source, start + i * stride + down, width), lanes) for i in range(count)]
            for i, vector in enumerate(transposed(loaded + loaded[:1] * (lanes - count))[:width]):
                codegen.store(output, target + (down + i) * pitch, part_of(vector, 0, count))


class Rearrangement(Algorithm):
    operators = (Rearrange,)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(rearrange, {"source": plan.inputs[0]})
