"""Control flow that is decided at run time. A branch or a loop body becomes a function, which the runtime calls."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, relax

from tvm_acl_fusion.frontend import sizes
from tvm_acl_fusion.frontend.dynamic import fields, read_sizes, with_run_time_shape
from tvm_acl_fusion.frontend.emitter import Subgraph, needed_for, unknown_sizes
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.primitives import any_true, reshape
from tvm_acl_fusion.frontend.sizes import Region, entered, region
from tvm_acl_fusion.frontend.tensor import Tensor, entries_of, full, in_order
from tvm_acl_fusion.relay_patterns.blocks import shape_expr
from tvm_acl_fusion.schedules.ops.dims import Size, symbols_of, variables_in

_TYPICAL_ITERATION = 8
_NO_SEQUENCES = "a sequence cannot pass through a branch or a loop that is decided at run time"


def _close(symbols: Sequence[Size], parameters: Sequence[Tensor], outputs: Sequence[Tensor]) -> Subgraph:
    """Ends the current region. Its checks on data are made before it returns, since only `main` returns flags."""
    inner = region()
    require(all(x.items is None for x in outputs), _NO_SEQUENCES)
    for step in in_order(needed_for([*outputs, *inner.effects], inner)):
        if step.check and not inner.is_within(step.region):
            inner.symbols.node = step.check.node
            sizes.require_equal(read_sizes(any_true(step.check.is_invalid))[0], 0, step.check.message)
    return Subgraph(inner, list(symbols), list(parameters), list(outputs))


def _outside(size: Size, outer: Region) -> Size | None:
    """The size, if the outer region can compute it too."""
    visible, pending = {x.value for x in outer.known}, [symbol.value for symbol in symbols_of([size])]
    while pending:
        if (variable := pending.pop()) not in visible:
            if variable not in outer.symbols.definitions:
                return None
            visible.add(variable)
            pending += variables_in(outer.symbols.definitions[variable])
    return size


def _call(
    builtin: str, inputs: Sequence[Tensor], like: Sequence[Tensor], operands: Callable[..., list[Any]]
) -> list[Tensor]:
    """The results of a built-in, with the ranks and types of `like`. Their Relax types have no sizes yet."""

    def emit(emitter: Any, *values: Any) -> Any:
        results = ir.TupleType([unknown_sizes(x) for x in like])
        return relax.op.call_builtin_with_ctx(builtin, operands(emitter, *values), ty_args=results)

    call = Tensor((), "int64", inputs=tuple(inputs), make=emit, is_raw=True)
    return fields(call, [(x.shape, x.dtype) for x in like])


def choose_branch(
    condition: Tensor, if_true: Callable[[], list[Tensor]], if_false: Callable[[], list[Tensor]]
) -> list[Tensor]:
    outer, symbols, branches = region(), list(region().known), []
    node = outer.symbols.node
    for convert in (if_true, if_false):
        with entered(outer.child()):
            branches.append(_close(symbols, [], convert()))
    outer.symbols.node = node
    pairs = list(zip(*(branch.outputs for branch in branches), strict=True))
    require(all(a.dtype == b.dtype for a, b in pairs), "its branches give different types")
    flag = None if (entries := entries_of(condition)) is None else entries.item()
    if flag is not None and any(a.rank != b.rank for a, b in pairs):
        int(flag)  # which asks for fixed shapes
    require(all(a.rank == b.rank for a, b in pairs), "the rank of an output depends on the branch")
    captured = list(dict.fromkeys(x for branch in branches for x in branch.captured))

    def operands(emitter: Any, *values: Any) -> list[Any]:
        functions = [emitter.subgraph(branch, captured) for branch in branches]
        test = values[-1] if flag is None else flag.value
        return [test, *functions, shape_expr(tuple(symbols)), *values[: len(captured)]]

    results = _call("acl.if", [*captured, *[condition] * (flag is None)], branches[0].outputs, operands)
    return [
        with_run_time_shape(
            result,
            [_outside(m, outer) if m == n else None for m, n in zip(a.shape, b.shape, strict=True)],
            [max(map(sizes.guess, pair)) for pair in zip(a.shape, b.shape, strict=True)],
        )
        for result, (a, b) in zip(results, pairs, strict=True)
    ]


Body = Callable[[Size, Sequence[Tensor]], Sequence[Tensor]]  # from the iteration and the state to a loop body's outputs


def _convert_body(body: Body, state: Sequence[Tensor]) -> tuple[Subgraph, list[list[Size | None]]]:
    """Also returns the state's sizes, with None for those that change. It converts the body until no more do."""
    outer = region()
    require(all(x.items is None for x in state), _NO_SEQUENCES)
    invariant: list[list[Size | None]] = [list(x.shape) for x in state]
    while True:
        with entered(outer.child()) as inner:
            inner.known.append(iteration := inner.symbols.new("iteration", 0, _TYPICAL_ITERATION, is_from_data=True))
            symbols, parameters = list(inner.known), [Tensor(x.shape, x.dtype) for x in state]
            given = [with_run_time_shape(x, known, x.shape) for x, known in zip(parameters, invariant, strict=True)]
            again, *outputs = body(iteration, given)
            pairs = list(zip(given, outputs, strict=False))
            same_kind = len(pairs) == len(state) and all((a.rank, a.dtype) == (b.rank, b.dtype) for a, b in pairs)
            require(same_kind, "its body changes the rank or the type of a carried value")
            kept = [
                [size if size == after else None for size, after in zip(known, x.shape, strict=True)]
                for known, x in zip(invariant, outputs, strict=False)
            ]
            if kept == invariant:
                return _close(symbols, parameters, [reshape(again, ()), *outputs]), invariant
            invariant = kept


def repeat(count: Size | None, condition: Tensor | None, state: Sequence[Tensor], body: Body) -> list[Tensor]:
    """ONNX's Loop. Returns the last state, and the stacked scan outputs."""
    outer, symbols = region(), list(region().known)
    node = outer.symbols.node
    subgraph, known = _convert_body(body, state)
    outer.symbols.node = node
    captured, scanned = subgraph.captured, subgraph.outputs[1 + len(state) :]
    steps = None if condition or count is None else sizes.maximum(count, 0)
    known += [[steps, *(_outside(size, outer) for size in x.shape)] for x in scanned]
    empties = [
        full((0, *(size or 0 for size in shape[1:])), 0, x.dtype)
        for x, shape in zip(scanned, known[len(state) :], strict=True)
    ]
    like = [*state, *empties]

    def operands(emitter: Any, *values: Any) -> list[Any]:
        emit, nothing = emitter.builder.emit, emitter.builder.emit(relax.op.null_value())
        carried, blank = (emit(ir.Tuple(list(x))) for x in (values[: len(state)], values[len(state) : len(like)]))
        limits = [nothing if count is None else sizes.in_tir(count), values[-1] if condition else nothing]
        arguments = [shape_expr(tuple(symbols)), *values[len(like) : len(like) + len(captured)]]
        return [emitter.subgraph(subgraph, captured), ir.StringImm(node), *limits, carried, blank, *arguments]

    results = _call("acl.loop", [*like, *captured, *filter(None, [condition])], like, operands)
    guesses = [*(x.shape for x in state), *((_TYPICAL_ITERATION, *x.shape) for x in scanned)]
    return list(map(with_run_time_shape, results, known, guesses))
