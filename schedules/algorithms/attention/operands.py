"""What the CPU's and the GPU's attention share: reading the operands in place, and the arithmetic on a score."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import Codegen
from tvm_acl_fusion.schedules.codegen.builder import Argument, let
from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled, lanes_of, offset_in_runs
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.codegen.math import select
from tvm_acl_fusion.schedules.codegen.teams import Vector
from tvm_acl_fusion.schedules.ops import Attention, Epilogue, TensorInfo
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.scatter import merged_runs

# The running maximum starts here and not at −∞, so that a masked score less the maximum is −∞ and not NaN.
LOWEST = float(np.finfo(np.float32).min)


def matrix_offset(info: TensorInfo, batch: Expr) -> Expr:
    layout = info.layout
    return layout.offset + offset_in_runs(batch, merged_runs([run for runs in layout.axes[:-2] for run in runs]))


class Matrix:
    """One matrix of an operand. Its rows may lie anywhere, and its columns are evenly spaced."""

    def __init__(self, codegen: Codegen, tensor: Argument, batch: Expr, transposed: bool = False) -> None:
        self._rows, columns = tensor.info.layout.axes[-2:][:: -1 if transposed else 1]
        self.width: Any
        self._stride: Any
        ((self.width, self._stride),) = columns or [(1, 1)]
        # The back ends take the last axis for that of a vector when they check its alignment.
        layout = tensor.info.layout
        swapped = layout.transposed([*range(len(layout.axes) - 2), -1, -2])
        self._tensor = copy.copy(tensor)
        self._tensor.info = replace(tensor.info, shape=swapped.shape, scatter=swapped) if transposed else tensor.info
        self._codegen, self._start = codegen, let(matrix_offset(tensor.info, batch), "matrix")

    def lines(self, row: Expr) -> list[tuple[Argument, Expr]]:
        """An element in each cache line of a row, if its columns are adjacent."""
        start, step = (
            self._start + offset_in_runs(row, self._rows),
            64 // TensorInfo((), self._tensor.info.dtype).nbytes,
        )
        return [(self._tensor, start + column) for column in range(0, self.width, step) if self._stride == 1]

    def row(self, row: Expr) -> Vector:
        start = let(self._start + offset_in_runs(row, self._rows), "row")
        return lambda column, lanes: self._codegen.load(
            self._tensor, start + column * self._stride, lanes, self._stride
        )


class Scores:
    """The sizes of a problem, and the operators between its first product and its softmax."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.op, Attention)
        self.op, (queries, keys, values, *masks) = problem.op, problem.inputs
        self.matrices, (self.queries, self.depth) = math.prod(queries.shape[:-2]), queries.shape[-2:]
        self.keys, self.width = keys.shape[-1], values.shape[-1]
        self._steps = Epilogue((), (len(masks) + len(self.op.steps),), tuple(masks), self.op.steps)

    def modified(self, codegen: Codegen, score: Expr, masks: Sequence[Expr]) -> Expr:
        return codegen.evaluate(self._steps, score, masks)[0] if self.op.steps else score

    def weight(self, power: Expr) -> Expr:
        """As a factor of values. In the softmax's sum a NaN stays, and so marks its row."""
        return select(tirx.GE(opaque(power), filled(0.0, lanes_of(power))), power, 0.0) if self.op.clears_nan else power

    def factor(self, total: Expr) -> Expr:
        """For a row whose powers have this sum. Multiplying by 0 keeps the NaN that an infinite value gives."""
        inverse = filled(1.0, lanes_of(total)) / total
        return (
            select(tirx.GT(opaque(total), filled(0.0, lanes_of(total))), inverse, 0.0)
            if self.op.clears_nan
            else inverse
        )
