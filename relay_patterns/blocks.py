"""Reading and writing dataflow blocks. Rewrites keep a block's variables, so nothing after it has to change."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from tvm import ir, relax
from tvm.relax.dpl import DFPattern

from tvm_acl_fusion.schedules.ops import Shape, from_tir, is_symbolic, to_tir

Expr = Any  # a Relax expression


def op_name(expr: Expr) -> str | None:
    """As in `nn.conv2d`."""
    is_op = isinstance(expr, ir.Call) and isinstance(expr.op, ir.Op)
    return str(expr.op.name).removeprefix("relax.") if is_op else None


def shape_of(expr: Expr) -> Shape | None:
    """None unless it is a tensor whose sizes are all known, as numbers or as symbols."""
    shape = expr.ty.shape if isinstance(expr.ty, relax.TensorType) else None
    return tuple(map(from_tir, shape.values)) if isinstance(shape, relax.ShapeExpr) else None


def known_shape(expr: Expr) -> Shape:
    shape = shape_of(expr)
    assert shape is not None
    return shape


def shape_expr(shape: Shape) -> relax.ShapeExpr:
    return relax.ShapeExpr(list(map(to_tir, shape)))


def tensor_of(shape: Shape, dtype: str) -> relax.TensorType:
    return relax.TensorType(shape_expr(shape), dtype)


def has_symbolic_shape(expr: Expr) -> bool:
    return is_symbolic(*shape_of(expr) or ())


def with_type(call: Expr, ty: ir.Type) -> Expr:
    """Relax would infer a symbolic size in a form of its own, and later fail to prove it equal to ours."""
    return ir.Call(call.op, call.args, call.attrs, call.ty_args, call.span, ret_ty=ty)


def tensor_shapes(call: Expr) -> list[Shape | None]:
    """Those of the call's result and operands, with the operands in a tuple counted one by one."""
    operands = [part for arg in call.args for part in (arg.fields if isinstance(arg, ir.Tuple) else [arg])]
    return [shape_of(expr) for expr in [call, *operands] if isinstance(expr.ty, relax.TensorType)]


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def is_float(expr: Expr) -> bool:
    """Of the floats that kernels take."""
    return dtype_of(expr) in ("float32", "float16")


def ints(values: Iterable[Expr]) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def is_constant(expr: Expr) -> bool:
    return isinstance(expr, ir.GenericConst) and isinstance(expr.ty, relax.TensorType)


def data_of(expr: Expr) -> np.ndarray:
    """A constant's data. Weights are not copied."""
    return np.from_dlpack(expr.value) if dtype_of(expr) == "float32" else expr.value.numpy()


def constant(array: np.ndarray) -> Expr:
    return relax.const(np.array(array, order="C", copy=None), str(array.dtype))


def permutation_of(call: Expr) -> list[int]:
    """The axes of a permute_dims, spelled out."""
    rank = call.args[0].ty.ndim
    return list(reversed(range(rank))) if call.attrs.axes is None else [axis % rank for axis in ints(call.attrs.axes)]


def origins_of(*exprs: Expr) -> tuple[str, ...]:
    """The names that the model has for these operators."""
    spans = [expr.span for expr in exprs if expr.span is not None]
    parts = [part for span in spans for part in (span.spans if isinstance(span, ir.SequentialSpan) else [span])]
    return tuple(dict.fromkeys(str(part.source_name.name) for part in parts if part.source_name is not None))


def traced(call: Expr, *sources: Expr) -> Expr:
    """The call, marked as coming from the same operators of the model as `sources`."""
    spans = [ir.Span(ir.SourceName(name), 0, 0, 0, 0) for name in origins_of(*sources)]
    span = ir.SequentialSpan(spans) if len(spans) > 1 else spans[0] if spans else None
    return ir.Call(call.op, call.args, call.attrs, call.ty_args, span)


def with_args(call: Expr, args: Sequence[Expr]) -> Expr:
    return ir.Call(call.op, list(args), call.attrs, call.ty_args, call.span)


def attributes(call: Expr, *names: str) -> dict[str, Any]:
    return {name: getattr(call.attrs, name) for name in names}


def reads(binding: relax.Binding) -> list[relax.Var]:
    return list(relax.analysis.free_vars(binding.value))


def is_output(var: relax.Var) -> bool:
    return not isinstance(var, relax.DataflowVar)


def relax_functions(module: ir.IRModule) -> list[tuple[ir.GlobalVar, relax.Function]]:
    """In the order of their names."""
    return [(name, function) for name, function in module.functions_items() if isinstance(function, relax.Function)]


def dataflow_blocks(module: ir.IRModule) -> list[tuple[str, relax.DataflowBlock]]:
    """Each with the name of its function."""
    blocks = [(name.name_hint, block) for name, function in relax_functions(module) for block in function.body.blocks]
    return [(name, block) for name, block in blocks if isinstance(block, relax.DataflowBlock)]


def map_blocks(
    function: relax.Function, rewrite: Callable[[relax.DataflowBlock], relax.DataflowBlock]
) -> relax.Function:
    blocks = [rewrite(block) if isinstance(block, relax.DataflowBlock) else block for block in function.body.blocks]
    body = relax.SeqExpr(blocks, function.body.body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def count_uses(block: relax.DataflowBlock) -> Counter[relax.Var]:
    """How many bindings read each variable, under its own name or another."""
    uses = Counter(binding.var for binding in block.bindings if is_output(binding.var))
    for binding in reversed(block.bindings):
        is_alias = isinstance(binding, relax.VarBinding) and isinstance(binding.value, relax.Var)
        for var in reads(binding):
            uses[var] += uses[binding.var] if is_alias else 1
    return uses


class Writer:
    """Collects the bindings of a new block."""

    def __init__(self) -> None:
        self.values: dict[relax.Var, Expr] = {}
        self.bindings: list[relax.Binding] = []
        self._normalize: Callable[[Expr], Expr] = relax.BlockBuilder().normalize

    def emit(self, expr: Expr, var: relax.Var | None = None) -> relax.Var:
        """Binds `expr`, whose arguments must be variables or constants, to `var` or to a new variable."""
        keeps_type = var is not None and op_name(expr) and has_symbolic_shape(var)
        value = with_type(expr, var.ty) if var is not None and keeps_type else self._normalize(expr)
        var = relax.DataflowVar("v", value.ty) if var is None else var
        self.keep(relax.VarBinding(var, value))
        return var

    def keep(self, binding: relax.Binding) -> None:
        self.bindings.append(binding)
        if isinstance(binding, relax.VarBinding):
            self.values[binding.var] = binding.value

    def value_of(self, expr: Expr) -> Expr:
        return self.values.get(expr, expr) if isinstance(expr, relax.Var) else expr

    def match(self, pattern: DFPattern, call: Expr) -> dict[DFPattern, Expr] | None:
        """Matches up to three calls deep. TVM copies the bindings that it is given, so it gets only those."""
        near: dict[relax.Var, Expr] = {}
        frontier = [call]
        for _ in range(2):
            found = {
                arg: self.values[arg] for expr in frontier for arg in getattr(expr, "args", ()) if arg in self.values
            }
            near |= found
            frontier = list(found.values())
        return pattern.extract_matched_expr(call, near)

    def finish(self) -> relax.DataflowBlock:
        """The block, less the bindings that nothing reads."""
        needed: set[relax.Var] = set()
        kept = []
        for binding in reversed(self.bindings):
            if binding.var in needed or is_output(binding.var) or isinstance(binding, relax.MatchCast):
                needed.update(reads(binding))
                kept.append(binding)
        return relax.DataflowBlock(kept[::-1])
