"""The interface of a back end, through which one emitter serves both CPU and GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, Self

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import Argument, MultiplyAdd, let
from tvm_acl_fusion.schedules.codegen.contraction import Axis, Contraction, broadcast_strides, pixel_offset
from tvm_acl_fusion.schedules.codegen.conversion import widen
from tvm_acl_fusion.schedules.codegen.epilogue import is_addend, suits_halves, without_bias
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, offset_in_runs, offset_of
from tvm_acl_fusion.schedules.codegen.math import Math, convert
from tvm_acl_fusion.schedules.codegen.teams import Team, Vector
from tvm_acl_fusion.schedules.ops import Declined, Epilogue, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size
from tvm_acl_fusion.schedules.ops.dots import Dot
from tvm_acl_fusion.schedules.ops.kernel import Kernel
from tvm_acl_fusion.schedules.ops.targets import Target


class Point(NamedTuple):
    """`lanes` adjacent columns of one row, within one segment of the columns."""

    row: Expr
    column: Expr
    lanes: int
    segment: int = 0


class Span(NamedTuple):
    """`length` adjacent pixels of one output row."""

    start: Expr
    length: int
    reads: Callable[[int], Expr]  # whether the input pixel at this distance from the span's first is in the image
    writes: Callable[[int], Expr]  # whether this pixel of the span is in the output

    def pixel(self, width: Axis, distance: Expr) -> tuple[Expr, Expr]:
        """As `reads`, and the distance of the pixel to read there, which differs in reflect and edge padding."""
        if (exists := self.reads(distance)) is True or width.mode == "zeros":
            return exists, distance
        first = width.source(self.start, 0)
        return True, width.folded(first + distance) - first


class GemmOperands(NamedTuple):
    source: Argument
    weights: Argument  # packed in panels
    indirection: Callable[[Expr, Expr, Expr], tuple[Expr, Expr]] | None = None  # replaces `Contraction.row`
    zero_row: Argument | None = None  # read in place of padding; with it, a CPU finds each row by a pointer
    padding: Expr = 0  # the word that padding reads as
    dequantize: Callable[[Expr, Expr, Expr], Expr] = lambda accumulator, group, column: accumulator
    wraps: bool = False  # whether integer accumulators may overflow, and must then wrap
    compensation: Argument | None = None  # for the source's zero point, if the accumulators start from it
    unpacked: bool = False  # whether `weights` is a matmul's right operand as it lies, and not panels


class Codegen(ABC):
    """Emits the loads, stores and parallel loops of one kernel."""

    math: Math
    lanes: int  # float32 values in the widest load
    shares_terms = False  # whether Winograd's transforms gain from fewer operations in longer chains
    starts_from_bias = False  # whether loading a bias into the accumulators is cheaper than adding it afterwards

    @abstractmethod
    def fetch(self, tensor: Argument, offset: Expr, lanes: int, stride: int = 1) -> Expr:
        """Loads `lanes` values in their storage type, from a column that is a multiple of `lanes`."""

    def load(self, tensor: Argument, offset: Expr, lanes: int, stride: int = 1) -> Expr:
        """Loads values as `fetch` does, and widens them to the compute type."""
        return widen(self.fetch(tensor, offset, lanes, stride), tensor.info, self.math)

    def row_reader(self, tensor: Argument, row: Expr) -> Vector:
        """`row` is the flat index over all axes but the last, which must have one stride."""
        layout = tensor.info.layout
        ((_, stride),), start = layout.columns, let(layout.offset + offset_in_runs(row, layout.rows), "start")
        return lambda column, lanes: self.load(tensor, start + column * stride, lanes, stride)

    def load_addend(self, tensor: Argument, offset: Expr, lanes: int, stride: int = 1) -> Expr:
        """As `load`, for values that an FMA overwrites."""
        return self.load(tensor, offset, lanes, stride)

    @abstractmethod
    def store(self, tensor: Argument, offset: Expr, value: Expr) -> None:
        """Narrows values to the tensor's storage type, and stores them."""

    @abstractmethod
    def scatter(self, tensor: Argument, start: Expr, column: Expr, value: Expr) -> None:
        """As `store`, for a tensor with a scatter. `start` is the offset of the row."""

    def source_offset(self, source: TensorInfo, *index: Expr) -> Expr:
        """The offset of a pixel that a window reads."""
        return pixel_offset(source, *index)

    def computing_in(self, dtype: str) -> "Codegen":
        """A code generator whose loops yield whole vectors of this type."""
        return self

    def widened(self, vectors: int) -> "Codegen":
        """A code generator whose loops yield several vectors as one, where that hides the latency of a serial sum."""
        return self

    def initial_sums(self, bias: Argument, column: Expr, lanes: int, dtype: str) -> Callable[[int, int], Expr]:
        """For `Accumulators` whose first column is this one."""
        return lambda m, v: convert(self.load(bias, column + v * lanes, lanes), dtype)

    def definitions(self, kernel: Kernel) -> AbstractContextManager[None]:
        """Encloses the kernel's loop nest, and defines the helper functions that it may call."""
        return nullcontext()

    @abstractmethod
    def multiply_add(self, dot: Dot) -> MultiplyAdd:
        """The instruction for a dot product."""

    @abstractmethod
    def evaluate(self, epilogue: Epilogue, root: Expr, inputs: Sequence[Expr]) -> list[Expr]:
        """The epilogue's results for one vector of the root's results."""

    @abstractmethod
    def points(self, rows: Size, widths: Sequence[Size]) -> Iterator[Point]:
        """Emits a parallel loop over all rows and, for each of the `widths`, that many columns."""

    def holding(self, vectors: int) -> Self:
        """The back end for code that keeps so many vectors live at each point. It may make the vectors narrower."""
        return self

    def rows(self, rows: Size, width: Size) -> Iterator[tuple[Expr, Iterable[tuple[Expr, int]]]]:
        """As `points`, but yields each row with its (column, lanes), so that work can be done once for a row."""
        for row, column, lanes, _ in self.points(rows, [width]):
            yield row, [(column, lanes)]

    @abstractmethod
    def spans(
        self, rows: Size, width: Axis, channels: int, m0: int, n0: int, splits: int
    ) -> Iterator[tuple[Point, Span]]:
        """Emits a parallel loop over spans of m0 pixels by n0 channels. A CPU cuts the channels into `splits`."""

    @abstractmethod
    def window_rows(self, height: Axis, output_y: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Emits a loop over a window's rows: the kernel's row, the input's row, and whether that is in the image."""

    def window_lines(self, axes: Sequence[Axis], output: Sequence[Expr]) -> Iterator[tuple[Expr, list[Expr], Expr]]:
        """As `window_rows`, over all these axes. `output` and the yielded positions start with the batch."""
        if not axes:
            yield 0, [output[0]], True
            return
        for outer, index, has_plane in self.window_lines(axes[:-1], output[:-1]):
            for r, y, has_row in self.window_rows(axes[-1], output[-1]):
                yield outer * axes[-1].kernel + r, [*index, axes[-1].folded(y)], all_of(has_plane, has_row)

    @abstractmethod
    def teams(self, count: Size, width: Size, cooperate: bool = False) -> Iterator[tuple[Expr, Team]]:
        """Emits a parallel loop over items, each with a team for rows of about this width.

        With `cooperate`, it has several threads wherever barriers allow that.
        """

    def lanewise(self, function: Callable[..., Expr], *vectors: Expr) -> Expr:
        """Applies a function of `math` to each lane."""
        return function(*vectors)

    @abstractmethod
    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """Applies the fallback schedule, which suits any function that TE makes, ours or TVM's."""


class EpilogueWriter:
    """Applies the epilogue to a root's results while they are in registers, and stores its outputs."""

    def __init__(self, codegen: Codegen, epilogue: Epilogue, inputs: Sequence[Argument], outputs: Sequence[Argument]):
        self.codegen, self.epilogue, self.inputs, self.outputs = codegen, epilogue, inputs, outputs

    def _offset_and_stride(self, tensor: Argument, row: Expr, column: Expr) -> tuple[Expr, Size]:
        shape = self.epilogue.outputs[0].shape
        *outer, stride = broadcast_strides(tensor.info, len(shape))
        return tensor.info.offset + offset_of(row, shape[:-1], outer) + column * stride, stride

    def split_bias(self) -> tuple[Argument | None, "EpilogueWriter"]:
        """A bias for the accumulators to start from, if that pays, and a writer that does not add it again."""
        split = self.codegen.starts_from_bias and without_bias(self.epilogue)
        if not split:
            return None, self
        return self.inputs[split[0]], EpilogueWriter(self.codegen, split[1], self.inputs, self.outputs)

    def results(self, row: Expr, column: Expr, value: Expr, lanes: int) -> list[Expr]:
        """The value for each output. `row` is the flat index over all axes of the output but the last."""
        in_halves = str(value.ty.dtype).startswith("float16")
        if in_halves and not (self.codegen.math.takes_halves and suits_halves(self.epilogue)):
            value, in_halves = convert(value, "float32"), False
        operands = []
        for index, tensor in enumerate(self.inputs):
            offset, stride = self._offset_and_stride(tensor, row, column)
            if in_halves:
                operands.append(convert(self.codegen.fetch(tensor, offset, lanes, stride), "float16"))
            else:
                load = self.codegen.load_addend if is_addend(self.epilogue, index) else self.codegen.load
                operands.append(load(tensor, offset, lanes, stride))
        return self.codegen.evaluate(self.epilogue, value, operands)

    def write(self, row: Expr, column: Expr, value: Expr, lanes: int) -> None:
        for tensor, result in zip(self.outputs, self.results(row, column, value, lanes), strict=True):
            self._store(tensor, row, column, result)

    def _store(self, tensor: Argument, row: Expr, column: Expr, value: Expr) -> None:
        if scatter := tensor.info.scatter:
            self.codegen.scatter(tensor, scatter.offset + offset_in_runs(row, scatter.rows), column, value)
        else:
            self.codegen.store(tensor, self._offset_and_stride(tensor, row, column)[0], value)


class GemmTile(Protocol):
    """The config of a GEMM micro-kernel. Each kind of micro-kernel has a class of its own."""

    @property
    def m0(self) -> int: ...

    @property
    def dot(self) -> Dot: ...

    @property
    def panel(self) -> int:
        """The number of output channels whose weights are packed side by side."""

    @property
    def k_step(self) -> int:
        """Packed weights are padded to a multiple of this along K."""

    def fields(self) -> dict[str, Any]:
        """Its fields as tuning records name them."""

    def check(self, contraction: Contraction, target: Target) -> Declined | None: ...

    def emit(self, contraction: Contraction, operands: GemmOperands, writer: EpilogueWriter) -> None: ...
