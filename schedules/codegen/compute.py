"""Defines a kernel as a TE compute, with its epilogue applied to each element."""

import math
from collections.abc import Callable, Sequence

import tvm_ffi
from tvm import s_tir, te, tirx

from tvm_acl_fusion.schedules.codegen.conversion import narrow, widen
from tvm_acl_fusion.schedules.codegen.epilogue import evaluate
from tvm_acl_fusion.schedules.codegen.indexing import Expr, offset_in_runs
from tvm_acl_fusion.schedules.codegen.intrinsics import maximum, minimum
from tvm_acl_fusion.schedules.codegen.math import Math
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import to_tir
from tvm_acl_fusion.schedules.ops.kernel import Kernel

Element = Callable[..., Expr]  # from an index to the value there

# TE's own max starts from the lowest finite value, which is wrong where every value is −∞. It also loses NaN.
# `maximum` tests its first operand for NaN, so the new value goes first, which keeps that test off the critical path.
_maximum = te.comm_reducer(lambda a, b: maximum(b, a), lambda dtype: tirx.const(-math.inf, dtype), name="maximum")
_minimum = te.comm_reducer(lambda a, b: minimum(b, a), lambda dtype: tirx.const(math.inf, dtype), name="minimum")


def reducer(kind: str) -> tuple[Callable[..., Expr], float]:
    """A TE reduction and its identity element. An average is a sum that is divided later."""
    return {"max": (_maximum, -math.inf), "min": (_minimum, math.inf)}.get(kind, (te.sum, 0.0))


class Placeholder:
    """One input of a TE compute, read by logical index with broadcasting."""

    def __init__(self, name: str, info: TensorInfo, math: Math) -> None:
        self.info, self.math = info, math
        self.tensor = te.placeholder(info.buffer_shape, info.buffer_dtype, name)

    def __call__(self, *index: Expr) -> Expr:
        """The element in the compute type."""
        return widen(self.stored(*index), self.info, self.math)

    def stored(self, *index: Expr) -> Expr:
        """The element in its storage type."""
        own = index[len(index) - len(self.info.shape) :]
        logical = [i if size != 1 else 0 for i, size in zip(own, self.info.shape, strict=True)]
        if self.info.view:
            logical[-1] += self.info.view.offset
        return self.tensor(*(logical[axis] for axis in self.info.memory_order))


def let_expression(math: Math, build: Callable[[Math], Expr]) -> Expr:
    """The expression that `build` returns, inside a `Let` for each value that it names."""
    named: list[tuple[Expr, Expr]] = []

    def let(value: Expr) -> Expr:
        named.append((tirx.Var("v", value.ty), value))
        return named[-1][0]

    result = build(math.binding_with(let))
    for variable, value in reversed(named):
        result = tirx.Let(variable, value, result)
    return result


def define(kernel: Kernel, root: Callable[..., Element | None], math: Math) -> tirx.PrimFunc:
    """The unscheduled function that applies the kernel's epilogue to `root(kernel, **operands)`."""
    epilogue, math = kernel.epilogue, math.binding_with(lambda value: value)
    operands = {name: Placeholder(name, info, math) for name, info in kernel.operands}
    inputs = [Placeholder(f"input{i}", info, math) for i, info in enumerate(epilogue.inputs)]
    element = root(kernel, **operands)

    def result(nth: int, index: Sequence[Expr]) -> Expr:
        def build(math: Math) -> Expr:
            values = evaluate(epilogue, None if element is None else element(*index), [x(*index) for x in inputs], math)
            return narrow(values[nth], epilogue.outputs[nth], math)

        return let_expression(math, build)

    count = len(epilogue.outputs)
    outputs = te.compute(epilogue.outputs[0].shape, lambda *i: [result(nth, i) for nth in range(count)], "out")
    placeholders = [x.tensor for x in (*operands.values(), *inputs)]
    return te.create_prim_func([*placeholders, *(outputs if count > 1 else [outputs])])


def _index_in_buffer(info: TensorInfo, index: Sequence[Expr]) -> list[Expr]:
    if not (scatter := info.scatter):
        return [*index[:-1], index[-1] + info.offset]
    offset = sum(map(offset_in_runs, index, scatter.axes), scatter.offset)
    return [tirx.convert(to_tir(x)) for x in [*[0] * (len(scatter.buffer_shape) - 1), offset]]


def with_placed_outputs(function: tirx.PrimFunc, outputs: Sequence[TensorInfo]) -> tirx.PrimFunc:
    """Makes a scheduled function store through its outputs' views and scatters, which a TE compute cannot express."""
    placed = {
        old: (tirx.decl_buffer(tuple(map(to_tir, info.buffer_shape)), info.buffer_dtype, "placed"), info)
        for old, info in zip(list(function.params)[-len(outputs) :], outputs, strict=True)
        if info != info.dense
    }
    if not placed:
        return function

    def store(old: tirx.BufferStore) -> tirx.BufferStore:
        if old.buffer not in placed:
            return old
        buffer, info = placed[old.buffer]
        return tirx.BufferStore(buffer, old.value, _index_in_buffer(info, list(old.indices)))

    def block(old: s_tir.SBlock) -> s_tir.SBlock:
        writes = [region for region in old.writes if region.source not in placed]
        rest = old.name_hint, old.body, old.init, old.alloc_buffers, old.match_buffers, old.annotations
        return s_tir.SBlock(old.iter_vars, old.reads, writes, *rest)

    body = tvm_ffi.structural_map(function.body, [(tirx.BufferStore, store), (s_tir.SBlock, block)])
    parameters = [placed[x][0] if x in placed else x for x in function.params]
    return tirx.PrimFunc(parameters, body, function.ret_type, attrs=function.attrs)
