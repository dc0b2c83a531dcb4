"""Kahan summation for the long float32 sums of TE computes, ours and TVM's."""

import math

import tvm_ffi
from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import LONGEST_PLAIN_DOT, LONGEST_PLAIN_SUM
from tvm_acl_fusion.schedules.codegen.indexing import Expr
from tvm_acl_fusion.schedules.codegen.intrinsics import is_opaque
from tvm_acl_fusion.schedules.ops import MAX_ELEMENTS

_MOST_ACCUMULATORS = 256  # that one loop nest updates side by side; each needs a compensation on the stack


def _bare(value: Expr) -> Expr:
    return _bare(value.args[0]) if is_opaque(value) else value


def _innermost(statement: Expr) -> tuple[list[tirx.For], Expr]:
    """The last statement of a loop nest, and the loops around it. An initialisation or a predicate may come first."""
    loops = []
    while True:
        if isinstance(statement, tirx.For):
            loops.append(statement)
            statement = statement.body
        elif isinstance(statement, tirx.SeqStmt):
            statement = statement.seq[-1]
        elif isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
            statement = statement.then_case
        else:
            return loops, statement


def _term(store: Expr) -> Expr | None:
    """What the statement adds to a float32 accumulator, if it is such an update."""
    if not isinstance(store, tirx.BufferStore) or str(store.value.ty.dtype) != "float32":
        return None
    total = _bare(store.value)
    is_update = isinstance(total, tirx.Add) and tvm_ffi.structural_equal(
        _bare(total.a), store.buffer[tuple(store.indices)]
    )
    return total.b if is_update else None


def _longest_plain(term: Expr) -> int:
    product = _bare(term)
    is_dot = isinstance(product, tirx.Mul) and not tvm_ffi.structural_equal(_bare(product.a), _bare(product.b))
    return LONGEST_PLAIN_DOT if is_dot else LONGEST_PLAIN_SUM


def _most_iterations(loop: tirx.For) -> int:
    return int(loop.extent) if isinstance(loop.extent, tirx.IntImm) else MAX_ELEMENTS


def _compensate(outermost: tirx.For) -> Expr:
    loops, store = _innermost(outermost)
    if (term := _term(store)) is None:
        return outermost
    in_the_index = {var for index in store.indices for var in tirx.analysis.undefined_vars(index)}
    spatial = [loop for loop in loops if loop.loop_var in in_the_index]
    terms = math.prod(_most_iterations(loop) for loop in loops if loop.loop_var not in in_the_index)
    width = math.prod(map(_most_iterations, spatial))
    is_reducing = outermost.loop_var not in in_the_index and outermost.kind in (
        tirx.ForKind.SERIAL,
        tirx.ForKind.UNROLLED,
    )
    if not is_reducing or terms <= _longest_plain(term) or width > _MOST_ACCUMULATORS:
        return outermost

    lane: Expr = 0
    for loop in spatial:
        lane = lane * int(loop.extent) + (loop.loop_var - loop.min).astype("int32")
    # Values pass through buffers, because the simplifier would cancel (sum + term) − sum.
    buffers = [tirx.decl_buffer((width,), "float32", name, scope="local") for name in ("error", "term", "before")]
    error, corrected, before = buffers
    total, zero = store.buffer[tuple(store.indices)], tirx.const(0, "float32")
    update = tirx.stmt_seq(
        tirx.BufferStore(corrected, term - error[lane], [lane]),
        tirx.BufferStore(before, total, [lane]),
        tirx.BufferStore(store.buffer, before[lane] + corrected[lane], store.indices),
        tirx.BufferStore(error, total - before[lane], [lane]),
        tirx.BufferStore(error, error[lane] - corrected[lane], [lane]),
        # An infinite sum leaves NaN here, and must stay infinite.
        tirx.BufferStore(error, tirx.Select(tirx.abs(error[lane]) < math.inf, error[lane], zero), [lane]),
    )
    nest = tvm_ffi.structural_map(
        outermost, (tirx.BufferStore, lambda other: update if other.same_as(store) else other)
    )
    on_the_stack = {"disable_lower_builtin": tirx.const(True, "bool")}
    each = tirx.Var("lane", "int32")
    clear = tirx.For(each, 0, width, tirx.ForKind.SERIAL, tirx.BufferStore(error, zero, [each]))
    return tirx.stmt_seq(*(tirx.AllocBuffer(buffer, annotations=on_the_stack) for buffer in buffers), clear, nest)


def compensate_long_sums(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """For a function whose blocks are lowered to loops."""
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, _compensate), order="pre"))
