"""Loads, stores and thread grids in OpenCL."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import Codegen, Point, Span
from tvm_acl_fusion.schedules.codegen.builder import FMA, Argument, Array, MultiplyAdd, let, loop, when
from tvm_acl_fusion.schedules.codegen.contraction import Axis, Contraction, is_aligned
from tvm_acl_fusion.schedules.codegen.conversion import narrow
from tvm_acl_fusion.schedules.codegen.epilogue import evaluate
from tvm_acl_fusion.schedules.codegen.indexing import Expr, ceil_div, lanes_of, offset_in_runs, unravel, within
from tvm_acl_fusion.schedules.codegen.math import Math
from tvm_acl_fusion.schedules.codegen.teams import Team
from tvm_acl_fusion.schedules.gpu import fallback
from tvm_acl_fusion.schedules.gpu.opencl import (
    VECTOR,
    VECTOR_TYPES,
    lane,
    load_aligned,
    pack,
    store_at,
    work_groups,
)
from tvm_acl_fusion.schedules.gpu.teams import ThreadTeam, vector_lanes
from tvm_acl_fusion.schedules.ops import Epilogue
from tvm_acl_fusion.schedules.ops.dims import Size, typical
from tvm_acl_fusion.schedules.ops.dots import Dot
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

_WARP = 32
_LONGEST_OWN_ROW = 8  # vectors
_MOST_UNROLLED_ROWS = 9


class GemmBlock(NamedTuple):
    """The block of rows and the panel that a work-group is to compute, for one of its threads."""

    thread: Expr
    group: Expr
    panel: Expr
    block: Expr


def _is_vector(tensor: Argument, lanes: int) -> bool:
    return lanes > 1 and tensor.info.dtype in VECTOR_TYPES and is_aligned(tensor.info, lanes)


class GpuCodegen(Codegen):
    lanes = VECTOR
    point_lanes = VECTOR  # the most columns that `points` gives a thread

    def __init__(self, target: GpuTarget) -> None:
        self.target, self.math = target, Math(let)

    def _load(self, tensor: Argument, offset: Expr, lanes: int) -> Expr:
        return load_aligned(tensor, offset, lanes)

    def _narrowed(self, value: Expr, tensor: Argument) -> Expr:
        """As `store_at` takes it."""
        return value if tensor.info.dtype == "float16" else narrow(value, tensor.info, self.math)

    def _store(self, tensor: Argument, offset: Expr, value: Expr) -> None:
        if lanes_of(value) == 1:
            tensor[offset] = narrow(value, tensor.info, self.math)
        else:
            store_at(tensor.address(offset), tensor.info.dtype, self._narrowed(value, tensor))

    def fetch(self, tensor: Argument, offset: Expr, lanes: int, stride: int = 1) -> Expr:
        if stride == 1 and _is_vector(tensor, lanes):
            return self._load(tensor, offset, lanes)
        return pack([self._load(tensor, offset + i * stride, 1) for i in range(lanes)])

    def store(self, tensor: Argument, offset: Expr, value: Expr) -> None:
        if _is_vector(tensor, lanes_of(value)):
            self._store(tensor, offset, value)
        else:
            for i in range(lanes_of(value)):
                self._store(tensor, offset + i, lane(value, i))

    def scatter(self, tensor: Argument, start: Expr, column: Expr, value: Expr) -> None:
        assert tensor.info.scatter
        start, lanes = let(start, "start"), lanes_of(value)
        for i, part in enumerate([value] if _is_vector(tensor, lanes) else [lane(value, i) for i in range(lanes)]):
            self._store(tensor, start + offset_in_runs(column + i, tensor.info.scatter.columns), part)

    def multiply_add(self, dot: Dot) -> MultiplyAdd:
        def add(*operands: Expr) -> Expr:
            by_lane = ([lane(operand, i) for operand in operands] for i in range(lanes_of(operands[0])))
            return pack([tirx.call_pure_extern("int32", f"dot_{dot.name}", *words) for words in by_lane])

        return MultiplyAdd("int32", add) if dot.is_packed else FMA

    def evaluate(self, epilogue: Epilogue, root: Expr, inputs: Sequence[Expr]) -> list[Expr]:
        """Lane by lane, because OpenCL's vectors have −1 for true where TVM expects 1."""
        root, *inputs = (let(value) for value in (root, *inputs))
        by_lane = [
            evaluate(epilogue, lane(root, i), [lane(value, i) for value in inputs], self.math)
            for i in range(lanes_of(root))
        ]
        return [pack(values) for values in zip(*by_lane, strict=True)]

    def local_array(self, name: str, size: int, lanes: int, dtype: str) -> Array:
        return Array.allocate(name, size, lanes, "shared", dtype)

    def own_rows(self, contraction: Contraction, source: Argument) -> Contraction:
        """The part of a GEMM that `gemm_blocks` covers."""
        return contraction

    def gemm_blocks(self, contraction: Contraction, height: int, panel: int, threads: int) -> Iterator[GemmBlock]:
        grid = (contraction.groups, ceil_div(contraction.n, panel), ceil_div(contraction.m, height))
        with work_groups(math.prod(grid), threads) as (index, thread):
            yield GemmBlock(thread, *(let(digit) for digit in unravel(index, grid)))

    @contextmanager
    def _threads(self, count: Size) -> Iterator[Expr]:
        size = fallback.work_group_size(count, self.target)
        with work_groups(ceil_div(count, size), size) as (group, thread):
            index = let(group * size + thread, "index")
            with when(count % size == 0 or index < count):
                yield index

    def points(self, rows: Size, widths: Sequence[Size]) -> Iterator[Point]:
        total = sum(widths)
        plenty = (
            typical(rows * total) >= VECTOR * self.target.cores * self.target.work_group
        )  # else threads matter more
        lanes = self.point_lanes if plenty and all(width % self.point_lanes == 0 for width in widths) else 1
        with self._threads(rows * total // lanes) as index:
            row, vector = (let(digit) for digit in unravel(index, (rows, total // lanes)))
            for segment, width in enumerate(widths):
                start = sum(widths[:segment])
                column = vector * lanes - start
                with when(within(column, width, -start, total - start - 1)):
                    yield Point(row, column, lanes, segment)

    def spans(
        self, rows: Size, width: Axis, channels: int, m0: int, n0: int, splits: int
    ) -> Iterator[tuple[Point, Span]]:
        spans = ceil_div(width.outputs, m0)
        sizes = (rows, spans, channels // n0)
        with self._threads(rows * spans * sizes[2]) as index:
            row, span, vector = (let(digit) for digit in unravel(index, sizes))
            first, last = width.source(span * m0, 0), width.source((spans - 1) * m0, 0)
            yield (
                Point(row, vector * n0, n0),
                Span(
                    span * m0,
                    m0,
                    lambda distance: within(first + distance, width.size, distance - width.padding, last + distance),
                    lambda pixel: within(span * m0 + pixel, width.outputs, 0, (spans - 1) * m0 + pixel),
                ),
            )

    def window_rows(self, height: Axis, output_y: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Unrolled, with no branch, so that a thread's loads are all in flight at once. A tall window is a loop."""
        if height.kernel > _MOST_UNROLLED_ROWS:
            with loop(height.kernel, "r") as r:
                y = let(height.source(output_y, r), "y")
                with when(height.contains(y)):
                    yield r, y, True
            return
        for r in range(height.kernel):
            y = let(height.source(output_y, r), "y")
            yield r, y, height.mode != "zeros" or within(y, height.size, height.source(0, r), height.highest(r))

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return fallback.schedule(function, self.target)

    def teams(self, count: Size, width: Size, cooperate: bool = False) -> Iterator[tuple[Expr, Team]]:
        """Where local memory is ordinary memory, a thread keeps a row to itself, unless there are few rows."""
        vectors = ceil_div(typical(width), vector_lanes(width))
        has_enough_rows = not self.target.local_memory and typical(count) >= self.target.cores * self.target.work_group
        if not cooperate and (vectors <= _LONGEST_OWN_ROW or has_enough_rows):
            with self._threads(count) as index:
                yield index, ThreadTeam(self.math)
            return
        size = self.target.work_group if cooperate else _WARP if vectors <= 4 * _WARP else 4 * _WARP
        with work_groups(count, size := min(size, self.target.work_group)) as (index, thread):
            yield index, (team := ThreadTeam(self.math, thread, size))
            team.finish()

    def lanewise(self, function: Callable[..., Expr], *vectors: Expr) -> Expr:
        values = list(map(self.math.let, vectors))
        return pack([function(*(lane(x, i) for x in values)) for i in range(lanes_of(values[0]))])
