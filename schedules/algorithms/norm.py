"""Softmax and layer norm, which reduce each row and then rewrite it."""

from collections.abc import Callable
from functools import partial

from tvm import te, tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, te_kernel
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder, let_expression
from tvm_acl_fusion.schedules.codegen.indexing import Expr, as_float
from tvm_acl_fusion.schedules.ops import LayerNorm, Softmax, TensorInfo
from tvm_acl_fusion.schedules.ops.kernel import Kernel

row_kernel = partial(te_kernel, by_rows=True)


def _reduce_rows(info: TensorInfo, combine: Callable[..., Expr], element: Element, name: str) -> Element:
    """Reduces the last axis. The result takes a full index, and ignores its last coordinate."""
    k = te.reduce_axis((0, info.shape[-1]), "k")
    total = te.compute((*info.shape[:-1], 1), lambda *i: combine(element(*i[:-1], k), k), name)
    return lambda *index: total(*index[:-1], 0)


@row_kernel
def softmax(kernel: Kernel, source: Placeholder) -> Element:
    largest = _reduce_rows(source.info, te.max, source, "largest")

    def power(*index: Expr) -> Expr:
        return let_expression(source.math, lambda math: math.exp(math.let(source(*index) - largest(*index))))

    total = _reduce_rows(source.info, te.sum, power, "total")
    return lambda *index: power(*index) / total(*index)


@row_kernel
def layer_norm(kernel: Kernel, source: Placeholder, scale: Placeholder, shift: Placeholder) -> Element:
    op, length = kernel.problem.op, as_float(source.info.shape[-1])
    assert isinstance(op, LayerNorm)
    total = _reduce_rows(source.info, te.sum, source, "total")

    def centred(*index: Expr) -> Expr:
        return source(*index) - total(*index) / length

    # A second pass, because the mean square less the squared mean cancels when the mean is large.
    squares = _reduce_rows(source.info, te.sum, lambda *i: centred(*i) * centred(*i), "squares")
    return lambda *i: centred(*i) * (1.0 / tirx.sqrt(squares(*i) * (1 / length) + op.epsilon)) * scale(*i) + shift(*i)


class RowSoftmax(Algorithm):
    operators = (Softmax,)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(softmax, {"source": plan.inputs[0]})


class RowLayerNorm(Algorithm):
    operators = (LayerNorm,)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(layer_norm, dict(zip(("source", "scale", "shift"), plan.inputs, strict=True)))
