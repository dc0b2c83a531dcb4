"""Loads, stores and parallel loops on the CPU."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from math import gcd

import numpy as np
from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import Codegen, Point, Span
from tvm_acl_fusion.schedules.codegen.builder import Argument, Array, MultiplyAdd, if_else, let, loop, pragma
from tvm_acl_fusion.schedules.codegen.contraction import Axis
from tvm_acl_fusion.schedules.codegen.conversion import narrow
from tvm_acl_fusion.schedules.codegen.epilogue import evaluate
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    adjacent,
    concatenated,
    filled,
    lanes_of,
    offset_in_runs,
    unravel,
)
from tvm_acl_fusion.schedules.codegen.math import PolynomialMath
from tvm_acl_fusion.schedules.codegen.teams import Team
from tvm_acl_fusion.schedules.cpu import dot_intrinsics, fallback, neon
from tvm_acl_fusion.schedules.cpu.rows import Band, row_spans, vectors, window_rows
from tvm_acl_fusion.schedules.cpu.teams import VectorTeam
from tvm_acl_fusion.schedules.ops import Epilogue, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, is_at_least, to_tir
from tvm_acl_fusion.schedules.ops.dots import BF16, Dot
from tvm_acl_fusion.schedules.ops.kernel import Kernel
from tvm_acl_fusion.schedules.ops.targets import CpuTarget

_PARALLEL_CYCLES = 12_000  # a shorter kernel is done before other threads and their caches could help


class CpuCodegen(Codegen):
    def __init__(self, target: CpuTarget, parallel: bool) -> None:
        self.target, self.parallel, self.lanes = target, parallel, target.lanes
        self.math = (neon.NeonMath if target.is_neon else PolynomialMath)(let)
        self.starts_from_bias = self.shares_terms = target.is_neon
        self.band: Band | None = None  # if it is set, a conv computes only these rows of its output

    @classmethod
    def for_kernel(cls, target: CpuTarget, kernel: Kernel | None) -> "CpuCodegen":
        if kernel is None:
            return cls(target, parallel=True)
        cycles = kernel.flops / (2 * target.lanes * target.core.fma_pipes)
        cycles += sum(tensor.nbytes for tensor in kernel.arguments) / target.core.warm_bytes_a_cycle
        return cls(target, parallel=cycles >= _PARALLEL_CYCLES)

    def serial(self) -> "CpuCodegen":
        """A code generator for loop nests inside a parallel loop."""
        inner = copy.copy(self)
        inner.parallel = False
        return inner

    def within(self, band: Band) -> "CpuCodegen":
        inner = self.serial()
        inner.band = band
        return inner

    @contextmanager
    def share_of(self, count: Size) -> Iterator[tuple[Array, Expr]]:
        """Encloses what each thread runs once. Yields a variable with the first of its items, and their end."""
        is_shared = self.parallel and count != 1
        with pragma("parallel_launch_point", "") if is_shared else nullcontext():
            first, end = (Array.allocate(name, 1, dtype="int32") for name in ("first", "end"))
            first[0], end[0] = tirx.convert(to_tir(count)), filled(0, 1, "int32")
            with loop(count, "item", parallel=self.parallel) as item:
                first[0], end[0] = tirx.min(first[0], item), tirx.convert(item + 1)
            yield first, let(end[0], "end")

    def source_offset(self, source: TensorInfo, *index: Expr) -> Expr:
        if self.band and self.band.ring:
            batch, y, x = index
            index = 0, tirx.truncmod(tirx.convert(batch * source.shape[1] + y), self.band.ring), x
        return super().source_offset(source, *index)

    def computing_in(self, dtype: str) -> "CpuCodegen":
        inner = copy.copy(self)
        inner.lanes = self.target.lanes * (2 if dtype == "float16" else 1)
        return inner

    def widened(self, vectors: int) -> "CpuCodegen":
        inner = copy.copy(self)
        inner.lanes = self.target.lanes * vectors
        return inner

    def fetch(self, tensor: Argument, offset: Expr, lanes: int, stride: int = 1) -> Expr:
        if lanes == 1 or stride == 0:
            return filled(tensor[offset], lanes)
        return tensor[tirx.Ramp(tirx.convert(offset), to_tir(stride), lanes)]

    def load_addend(self, tensor: Argument, offset: Expr, lanes: int, stride: int = 1) -> Expr:
        if self.target.is_neon and (tensor.info.dtype, stride, lanes % 4) == ("float32", 1, 0):
            return concatenated([neon.reload(tensor, offset + i, "float32") for i in range(0, lanes, 4)])
        return super().load_addend(tensor, offset, lanes, stride)

    def store(self, tensor: Argument, offset: Expr, value: Expr) -> None:
        tensor[adjacent(offset, lanes_of(value))] = self._narrowed(value, tensor.info)

    def _narrowed(self, value: Expr, info: TensorInfo) -> Expr:
        has_an_instruction = info.dtype == "bfloat16" and lanes_of(value) == self.target.lanes
        return dot_intrinsics.to_bfloat(value) if has_an_instruction else narrow(value, info, self.math)

    def scatter(self, tensor: Argument, start: Expr, column: Expr, value: Expr) -> None:
        assert tensor.info.scatter
        runs, lanes = tensor.info.scatter.columns, lanes_of(value)
        (length, step), stored = runs[-1], let(self._narrowed(value, tensor.info), "stored")
        start, column = let(start, "start"), tirx.convert(let(column, "column"))
        first = tirx.convert(start + offset_in_runs(column, runs))
        if len(runs) == 1 or lanes == 1:
            tensor[first if lanes == 1 else tirx.Ramp(first, to_tir(step), lanes)] = stored
            return
        may_fit = step == 1 and is_at_least(length, lanes)
        for fits in if_else(tirx.truncmod(column, to_tir(length)) + lanes <= length) if may_fit else [False]:
            if fits:
                tensor[adjacent(first, lanes)] = stored
            for i in range(0 if fits else lanes):
                tensor[start + offset_in_runs(column + i, runs)] = tirx.Shuffle([stored], [i])

    def initial_sums(self, bias: Argument, column: Expr, lanes: int, dtype: str) -> Callable[[int, int], Expr]:
        if self.target.is_neon and bias.info.dtype == dtype and lanes * np.dtype(dtype).itemsize == 16:
            return lambda m, v: neon.reload(bias, column + v * lanes, dtype)
        return super().initial_sums(bias, column, lanes, dtype)

    @contextmanager
    def definitions(self, kernel: Kernel) -> Iterator[None]:
        has_bfloats = any(tensor.dtype == "bfloat16" for tensor in kernel.arguments) and BF16 in self.target.dots
        with (
            dot_intrinsics.bfloat_definitions(self.target) if has_bfloats else nullcontext(),
            neon.definitions() if self.target.is_neon else nullcontext(),
        ):
            yield

    def multiply_add(self, dot: Dot) -> MultiplyAdd:
        return dot_intrinsics.multiply_add(dot, self.target)

    def evaluate(self, epilogue: Epilogue, root: Expr, inputs: Sequence[Expr]) -> list[Expr]:
        return evaluate(epilogue, root, inputs, self.math, lanes_of(root))

    def points(self, rows: Size, widths: Sequence[Size]) -> Iterator[Point]:
        with loop(rows, "row", parallel=self.parallel) as row:
            for segment, width in enumerate(widths):
                for column, lanes in vectors(width, self.lanes):
                    yield Point(row, column, lanes, segment)

    def rows(self, rows: Size, width: Size) -> Iterator[tuple[Expr, Iterable[tuple[Expr, int]]]]:
        with loop(rows, "row", parallel=self.parallel) as row:
            yield row, vectors(width, self.lanes)

    def spans(
        self, rows: Size, width: Axis, channels: int, m0: int, n0: int, splits: int
    ) -> Iterator[tuple[Point, Span]]:
        (first, rows), parts = (self.band[:2], 1) if self.band else ((0, rows), gcd(splits, channels))
        with loop(parts * rows, "item", parallel=self.parallel) as item:
            part, row = unravel(item, (parts, rows))
            for span in row_spans(width, m0):
                for column, lanes in vectors(channels // parts, n0):
                    yield Point(first + row, part * (channels // parts) + column, lanes), span

    def window_rows(self, height: Axis, output_y: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        return ((r, y, True) for r, y in window_rows(height, output_y))

    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        return fallback.schedule(function, self.target)

    def teams(self, count: Size, width: Size, cooperate: bool = False) -> Iterator[tuple[Expr, Team]]:
        with loop(count, "item", parallel=self.parallel) as item:
            yield item, VectorTeam(self.math, self.lanes, cooperate and self.parallel and count == 1)
