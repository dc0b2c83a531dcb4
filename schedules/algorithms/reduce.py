"""Reductions over whole axes, such as global pooling."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import te

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, te_kernel, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import LONGEST_PLAIN_SUM, Argument, let, when
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder, reducer
from tvm_acl_fusion.schedules.codegen.indexing import (
    Expr,
    as_float,
    ceil_div,
    divisors,
    guarded,
    offset_in_runs,
    unravel,
)
from tvm_acl_fusion.schedules.codegen.teams import REDUCTIONS
from tvm_acl_fusion.schedules.ops import Reduce, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, known_divisor, typical
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.scatter import merged_runs
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

_LONGEST_SINGLE_PASS = 256  # a longer reduction takes two kernels, which keeps the threads busy
_MANY_ROWS, _SHORTEST_CHUNK = 64, 4096  # fewer rows are cut into chunks, for the same reason


@dataclass(frozen=True)
class Chunks:
    """The number of partial results that a chain leaves, or None if it gives the result itself."""

    count: Size | None

    def fields(self) -> dict[str, Any]:
        return {}


def _reduce_chunks(problem: Problem, source: Placeholder, chunks: Size) -> Element:
    op = problem.op
    assert isinstance(op, Reduce)
    sizes = [source.info.shape[axis] for axis in op.axes]
    count = math.prod(sizes)
    combine, identity = reducer(op.kind)

    def chunk(nth: Expr, *index: Expr) -> Expr:
        if chunks in (1, sizes[0]):
            loops = [te.reduce_axis((0, size), "k") for size in sizes[chunks != 1 :] or [1]]
            digits, exists = [nth] * (chunks != 1) + loops, True
        else:
            length = ceil_div(count, chunks)
            loops = [te.reduce_axis((0, length), "k")]
            flat = nth * length + loops[0]
            digits, exists = unravel(flat, sizes), count % chunks == 0 or flat < count
        position = dict(enumerate(index)) | dict(zip(op.axes, digits, strict=False))
        return combine(guarded(exists, source(*position.values()), identity), loops)

    total = te.compute((chunks, *problem.output.shape), lambda *i: chunk(*i), "chunk")
    return (lambda *i: total(*i) / as_float(count)) if op.kind == "average" else total


@te_kernel
def reduce(kernel: Kernel, source: Placeholder) -> Element:
    whole = _reduce_chunks(kernel.problem, source, 1)
    return lambda *index: whole(0, *index)


@te_kernel
def partial_reduce(kernel: Kernel, source: Placeholder) -> Element:
    """Reduces each of several equal chunks. The output's first axis counts the chunks."""
    return _reduce_chunks(kernel.problem, source, kernel.epilogue.outputs[0].shape[0])


@te_kernel
def final_reduce(kernel: Kernel, partials: Placeholder) -> Element:
    assert isinstance(kernel.problem.op, Reduce)
    k = te.reduce_axis((0, partials.info.shape[0]), "k")
    combine, _ = reducer(kernel.problem.op.kind)
    return te.compute(kernel.problem.output.shape, lambda *i: combine(partials(k, *i), k), "total")


def _trailing_run(problem: Problem) -> Size | None:
    """The number of values in each result, if they lie side by side."""
    (source,), op = problem.inputs, problem.op
    assert isinstance(op, Reduce)
    first = min(op.axes)
    is_trailing = all(size == 1 for size in problem.output.shape[first:])
    runs = merged_runs([run for runs in source.layout.axes[first:] for run in runs])
    return runs[0][0] if is_trailing and len(runs) == 1 and runs[0][1] == 1 else None


@tir_kernel
def reduce_rows(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument) -> None:
    """For `_trailing_run`. The config is the number of equal chunks of each row, which have a result each."""
    op, chunks, layout = kernel.problem.op, kernel.config, source.info.layout
    length = _trailing_run(kernel.problem)
    assert isinstance(op, Reduce) and length
    rows, width = math.prod(kernel.problem.output.shape), length // chunks
    outer = merged_runs([run for runs in layout.axes[: min(op.axes)] for run in runs])
    for item, team in codegen.teams(rows * chunks, width):
        chunk, row = unravel(item, (chunks, rows)) if chunks > 1 else (0, item)
        start = let(layout.offset + offset_in_runs(row, outer) + chunk * width, "start")
        total = team.reduce(REDUCTIONS[op.kind], width, lambda x, n, start=start: codegen.load(source, start + x, n))  # type: ignore[misc]
        with when(team.is_first):
            writer.write(item, 0, total / as_float(length) if op.kind == "average" else total, 1)


class AxisReduction(Algorithm):
    operators = (Reduce,)

    def default_config(self, problem: Problem, target: Target) -> Chunks | None:
        """A second call costs a CPU less than Kahan summation does."""
        assert isinstance(problem.op, Reduce)
        rows, *others = (problem.inputs[0].shape[axis] for axis in problem.op.axes)
        is_compensated = LONGEST_PLAIN_SUM < typical(rows * math.prod(others)) <= _LONGEST_SINGLE_PASS
        return Chunks(rows) if isinstance(target, CpuTarget) and others and is_compensated else None

    def plan(self, plan: Plan, config: Chunks | None) -> None:
        (source,), op, output = plan.inputs, plan.problem.op, plan.problem.output
        assert isinstance(op, Reduce)
        sizes = [source.info.shape[axis] for axis in op.axes]
        count, rows = typical(math.prod(sizes)), typical(sizes[0])
        if (length := _trailing_run(plan.problem)) and output.shape[-1] == 1:
            most = min(_MANY_ROWS // typical(output.size), typical(length) // _SHORTEST_CHUNK)
            if (splits := divisors(known_divisor(length), max(most, 1))[-1]) == 1:
                plan.finish(reduce_rows, {"source": source}, 1)
                return
            partials = plan.add(reduce_rows, {"source": source}, TensorInfo((splits, *output.shape)), splits)
            plan.finish(final_reduce, {"partials": partials})
            return
        if config.count is None if config else count <= _LONGEST_SINGLE_PASS:
            plan.finish(reduce, {"source": source})
            return
        # A chunk is one row where that is about as even, because rows need no division and no bounds check.
        by_rows = max(rows, count // rows) <= 4 * math.isqrt(count) or (is_symbolic(*sizes[1:]) and rows > 1)
        chunks = config.count if config else sizes[0] if by_rows else math.isqrt(count)
        partials = plan.add(partial_reduce, {"source": source}, TensorInfo((chunks, *output.shape)))
        plan.finish(final_reduce, {"partials": partials})
