"""How the CPU's GEMM reads its input: in place, through a row of zeros, or from a padded copy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import ir, tirx

from tvm_acl_fusion.schedules.codegen.backend import GemmOperands, Span
from tvm_acl_fusion.schedules.codegen.builder import (
    Argument,
    Array,
    if_else,
    let,
    loop,
    scratch,
    when,
)
from tvm_acl_fusion.schedules.codegen.contraction import Contraction, Convolution
from tvm_acl_fusion.schedules.codegen.conversion import narrow, widen
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    adjacent,
    filled,
)
from tvm_acl_fusion.schedules.cpu.backend import CpuCodegen
from tvm_acl_fusion.schedules.cpu.rows import row_spans, symbolic_spans, vectors
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, Dot

# What TIR cannot say: a choice between two pointers, and a number that LLVM does not know. LLVM inlines them.
HELPERS = """
define i32 @opaque(i32 %number) {
  %same = call i32 asm "", "=r,0"(i32 %number)
  ret i32 %same
}
define ptr @choose_pointer(i1 %condition, ptr %yes, ptr %no) {
  %chosen = select i1 %condition, ptr %yes, ptr %no
  ret ptr %chosen
}
"""

Reader = Callable[[Expr, int], Expr]  # so many values of one row of the input, from the k-th on
Line = Sequence[Expr]  # a row of an image, by the batch and all its coordinates but the last
_RowReader = Callable[[Expr], Reader]  # for the pixel at this distance from a span's first


@dataclass(frozen=True)
class Source:
    contraction: Contraction
    operands: GemmOperands
    dot: Dot
    codegen: CpuCodegen

    def row(self, offset: Expr, exists: Expr = True) -> Reader:
        """For the row at this offset. One that does not exist reads the row of zeros."""
        source, step, offset = self.operands.source, self.contraction.k_stride, let(offset, "row")
        if exists is True:
            return lambda k, lanes: self.operand(self.codegen.fetch(source, offset + k * step, lanes), source)
        assert self.operands.zero_row
        exists = let(tirx.convert(exists), "exists")
        row = self._either(exists, source.address(offset), self.operands.zero_row.address(0), self.contraction.k * step)
        return self._row_reader(row, 0, 1 if step == 1 else let(tirx.Select(exists, step, 0)))

    def spans(self, conv: Convolution, group: Expr, m0: int) -> Iterator[tuple[Span, Callable[[Line], _RowReader]]]:
        """Yields each span of an output row, with a function that prepares to read one row of the input."""
        width, pixel = conv.width, conv.source.strides[-2]

        def start(span: Span, line: Line) -> Expr:
            x = width.source(span.start, 0)
            return let(self.codegen.source_offset(conv.source, *line, x) + conv.group_offset(group), "first")

        def in_place(span: Span, line: Line) -> _RowReader:
            first, is_interior = start(span, line), all(map(span.reads, range(width.reach(span.length))))
            outside = span._replace(reads=lambda _: is_interior)
            return lambda distance: self.row(first + outside.pixel(width, distance)[1] * pixel)

        def through_a_copy(span: Span, is_interior: Expr, line: Line) -> _RowReader:
            return self._padded_row(conv, span, is_interior, start(span, line))

        if width.is_symbolic:
            for span, is_interior in symbolic_spans(width, m0):
                yield span._replace(reads=lambda _: True), partial(through_a_copy, span, is_interior)
        else:
            for span in row_spans(width, m0):
                yield span if width.mode == "zeros" else span._replace(reads=lambda _: True), partial(in_place, span)

    def _padded_row(self, conv: Convolution, span: Span, is_interior: Expr, first: Expr) -> _RowReader:
        """A span at the border of a symbolic width reads a padded copy, so that one micro-kernel serves all spans."""
        source, (pixel, step), order = self.operands.source, conv.source.strides[-2:], conv.source.memory_order
        reach = conv.width.reach(span.length)
        own_step = step if order.index(len(order) - 1) > order.index(len(order) - 2) else reach * pixel
        size = (reach - 1) * pixel + (conv.k - 1) * own_step + 1
        # The copy is written through `row` too, because TVM tells LLVM that two buffers never alias.
        copy = scratch("padded", TensorInfo((size,), source.info.dtype))
        row = self._either(is_interior, source.address(first), copy.address(0), size)
        if self.dot.is_packed:
            zero = filled(self.operands.padding, 1, "int32")
        else:
            zero = narrow(filled(0, 1), source.info, self.codegen.math)
        with when(tirx.Not(is_interior)), loop(reach, "pixel") as distance:
            exists, own = span.pixel(conv.width, distance)
            for is_inside in [True] if exists is True else if_else(exists):
                for k, lanes in vectors(conv.k, self.codegen.lanes if step == 1 else 1):
                    value = source[adjacent(first + own * pixel + k * step, lanes)] if is_inside else zero
                    row[adjacent(distance * pixel + k * own_step, lanes)] = filled(value, lanes)
        stride = step if step == own_step else let(tirx.Select(is_interior, step, own_step), "stride")
        return lambda distance: self._row_reader(row, distance * pixel, stride)

    def _either(self, condition: Expr, yes: Expr, no: Expr, size: Size) -> Array:
        """The source's values behind one of two pointers."""
        operands = [ir.StringImm("choose_pointer"), let(tirx.convert(condition), "condition"), yes, no]
        pointer = let(ir.Call("tirx.call_pure_extern", operands, ret_ty=yes.ty), "pointer")
        return Array.at("values", pointer, size, self.operands.source.info.buffer_dtype)

    def _row_reader(self, row: Array, offset: Expr, stride: Expr) -> Reader:
        return lambda k, lanes: self.operand(row[adjacent(offset + k * stride, lanes)], self.operands.source)

    def operand(self, stored: Expr, tensor: Argument) -> Expr:
        """Stored values in the type that the micro-kernel multiplies."""
        return stored if self.dot == FLOAT16 else widen(stored, tensor.info, self.codegen.math)
