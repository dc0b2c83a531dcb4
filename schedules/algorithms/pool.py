"""Max and average pooling over a sliding window."""

import numpy as np
from tvm import te, tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, te_kernel
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder, reducer
from tvm_acl_fusion.schedules.codegen.contraction import Axis, window_axes
from tvm_acl_fusion.schedules.codegen.conversion import widen
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, guarded
from tvm_acl_fusion.schedules.ops import Pool2d
from tvm_acl_fusion.schedules.ops.kernel import Kernel


def _may_be_empty(axis: Axis) -> bool:
    """Whether a window may hold only padding."""
    return axis.dilation > 1 or max(axis.padding, axis.overhang - axis.stride + 1) >= axis.kernel


@te_kernel
def pool(kernel: Kernel, source: Placeholder) -> Element:
    op, (height, width) = kernel.problem.op, window_axes(kernel.problem)
    assert isinstance(op, Pool2d)
    r, s = te.reduce_axis((0, height.kernel), "r"), te.reduce_axis((0, width.kernel), "s")
    combine, identity = reducer(op.kind)
    # The largest stored value stands for the largest value, so a maximum needs no conversion of each pixel.
    is_narrow = op.kind == "max" and source.math.compares(source.info) and not any(map(_may_be_empty, (height, width)))
    if is_narrow and source.info.quantization:
        combine, identity = te.max, int(np.iinfo(source.info.dtype).min)
    elif op.kind == "max":
        combine = te.comm_reducer(lambda a, b: source.math.maximum(b, a), lambda dtype: tirx.const(identity, dtype))
    read = source.stored if is_narrow else source

    def window(n: Expr, output_y: Expr, output_x: Expr, c: Expr) -> Expr:
        y, x = height.source(output_y, r), width.source(output_x, s)
        return combine(guarded(all_of(height.contains(y), width.contains(x)), read(n, y, x, c), identity), [r, s])

    def count(axis: Axis, output: Expr, padding_after: int) -> Expr:
        low, high = (-axis.padding, axis.size + padding_after) if op.count_padding else (0, axis.size)
        first, end = (ceil_div(bound - axis.source(output, 0), axis.dilation) for bound in (low, high))
        return tirx.max(tirx.min(end, axis.kernel) - tirx.max(first, 0), 1).astype("float32")

    total = te.compute(kernel.problem.output.shape, window, "window")
    if op.kind == "max":
        return (lambda *index: widen(total(*index), source.info, source.math)) if is_narrow else total
    bottom, right = op.window.padding[2:]
    return lambda n, y, x, c: total(n, y, x, c) / (count(height, y, bottom) * count(width, x, right))


class WindowPool(Algorithm):
    operators = (Pool2d,)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(pool, {"source": plan.inputs[0]})
