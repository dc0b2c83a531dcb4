"""Softmax, layer norm and RMS norm, which reduce each row and then rewrite it."""

import math
from collections.abc import Iterator

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Argument
from tvm_acl_fusion.schedules.codegen.indexing import Expr, as_float, filled
from tvm_acl_fusion.schedules.codegen.teams import PEAK, SUM, Team, Vector
from tvm_acl_fusion.schedules.ops import LayerNorm, RmsNorm, Softmax
from tvm_acl_fusion.schedules.ops.kernel import Kernel


def _rows(codegen: Codegen, source: Argument) -> Iterator[tuple[Expr, Team, Vector]]:
    *outer, width = source.info.shape
    for row, team in codegen.teams(math.prod(outer), width):
        yield row, team, codegen.row_reader(source, row)


@tir_kernel
def softmax(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument) -> None:
    width, let = source.info.shape[-1], codegen.math.let
    for row, team, values in _rows(codegen, source):
        peak = team.reduce(PEAK, width, values)

        def power(column: Expr, lanes: int, values: Vector = values, peak: Expr = peak) -> Expr:
            return codegen.lanewise(codegen.math.exp, let(values(column, lanes) - filled(peak, lanes)))

        total, powers = team.sum_and_keep(width, power)
        factor = let(1.0 / total)
        for column, lanes in team.columns(width):
            writer.write(row, column, powers(column, lanes) * filled(factor, lanes), lanes)


@tir_kernel
def layer_norm(
    kernel: Kernel,
    codegen: Codegen,
    writer: EpilogueWriter,
    source: Argument,
    scale: Argument,
    shift: Argument | None = None,
) -> None:
    """Without a shift it is an RMS norm."""
    op, width, let = kernel.problem.op, source.info.shape[-1], codegen.math.let
    assert isinstance(op, LayerNorm | RmsNorm)
    for row, team, values in _rows(codegen, source):
        mean = let(team.reduce(SUM, width, values) / as_float(width)) if shift else None

        def centred(column: Expr, lanes: int, values: Vector = values, mean: Expr = mean) -> Expr:
            return let(values(column, lanes) if mean is None else values(column, lanes) - filled(mean, lanes))

        # A second pass, because the mean square less the squared mean cancels when the mean is large.
        squares = team.reduce(SUM, width, lambda *place, centred=centred: (x := centred(*place)) * x)
        factor = let(1.0 / tirx.sqrt(squares / as_float(width) + op.epsilon))
        for column, lanes in team.columns(width):
            value = centred(column, lanes) * filled(factor, lanes) * codegen.row_reader(scale, 0)(column, lanes)
            writer.write(row, column, value + codegen.row_reader(shift, 0)(column, lanes) if shift else value, lanes)


class RowSoftmax(Algorithm):
    operators = (Softmax,)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(softmax, {"source": plan.inputs[0]})


class RowLayerNorm(Algorithm):
    operators = (LayerNorm, RmsNorm)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(layer_norm, dict(zip(("source", "scale", "shift"), plan.inputs, strict=False)))
