"""Lowers and fuses the fallbacks that have symbolic sizes.

TVM's own passes would infer each size anew, and match the results by their structure, which fails on compound sizes.
Here each size is one scalar argument, so equal operators also share their code whatever their sizes are made of.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from tvm_acl_fusion.compiler.strict_arithmetic import LEGALIZERS
from tvm_acl_fusion.relay_patterns.blocks import (
    Expr,
    Writer,
    count_uses,
    is_output,
    known_shape,
    map_blocks,
    op_name,
    relax_functions,
    shape_expr,
    tensor_shapes,
)
from tvm_acl_fusion.relay_patterns.canonical_forms import RESHAPES
from tvm_acl_fusion.schedules.codegen.loop_nests import is_plain
from tvm_acl_fusion.schedules.ops.dims import (
    Dim,
    from_tir,
    is_annotated,
    known_divisor,
    new_symbol,
    to_tir,
    typical,
    variables_in,
)

_MOST_FUSED, _MOST_OPERANDS = 32, 16  # OpenCL promises a kernel only 1,024 bytes of arguments
_SIZE_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod)
_VIEW = "vm.builtin.reshape"


@dataclass
class _Stage:
    """One operator as TIR, over copies of the model's symbols."""

    name: str
    function: tirx.PrimFunc
    operands: dict[Any, Expr]  # by each buffer that it reads
    result: relax.Var

    @property
    def reduces(self) -> bool:
        kinds = []
        tvm_ffi.structural_walk(self.function.body, (tirx.IterVar, lambda axis: kinds.append(axis.iter_type)))
        return tirx.IterVar.CommReduce in kinds


def _legalized(call: Expr) -> tuple[tirx.PrimFunc, list[Expr]] | None:
    """TVM's function for an operator, and its arguments, if that is all that it needs."""
    legalize = LEGALIZERS.get(call.op.name) or call.op.get_attr("FLegalize")
    if not legalize or None in tensor_shapes(call) or not isinstance(call.ty, relax.TensorType):
        return None
    builder = relax.BlockBuilder()  # a shared one would merge functions that differ only in their symbols
    builder.begin_scope([])
    builder._begin_binding_block()  # private to TVM
    result = legalize(builder, call)
    if builder._end_block().bindings or op_name(result) != "call_tir":
        return None
    return builder.get()[result.args[0]], list(result.args[1].fields)


def _is_size(node: Expr) -> bool:
    if isinstance(node, _SIZE_ARITHMETIC):
        return _is_size(node.a) and _is_size(node.b)
    return isinstance(node, tirx.IntImm) or (isinstance(node, ir.Var) and is_annotated(node))


def _fuse(stages: list[_Stage]) -> tuple[tirx.PrimFunc, list[Dim], list[Expr]]:
    """One function for all the stages, with the sizes and the tensors to call it on."""
    scalars: dict[Dim, Dim] = {}
    buffers: dict[Expr, Any] = {}  # by the value that each holds
    renamed: dict[Any, Any] = {}

    def as_scalar(node: Expr) -> Expr:
        if not _is_size(node) or not isinstance(size := from_tir(node), Dim):
            return node
        factor = known_divisor(size)
        if size // factor not in scalars:
            scalars[size // factor] = new_symbol(f"size{len(scalars)}", None, typical(size // factor))
        return (scalars[size // factor] * factor).value

    def rewrite(node: Expr, mutator: Any) -> Expr:
        """From the outside in, so that a size is replaced whole."""
        if isinstance(node, ir.Var) and node in renamed:
            return renamed[node]
        return as_scalar(node) if _is_size(node) else mutator.default_mutate(node)

    def declare(old: Any, shape: Any) -> Any:
        return tirx.decl_buffer([as_scalar(tirx.convert(to_tir(x))) for x in shape], old.dtype, old.name)

    inputs, temporaries, bodies = [], [], []
    for stage in stages:
        root, output = stage.function.body.block, stage.function.params[-1]
        for old, value in stage.operands.items():
            if value not in buffers:
                buffers[value] = declare(old, known_shape(value))
                inputs.append(value)
            renamed[old] = buffers[value]
        renamed |= {old: declare(old, old.shape) for old in root.alloc_buffers}
        renamed[output] = buffers[stage.result] = declare(output, known_shape(stage.result))
        temporaries += [renamed[old] for old in (*root.alloc_buffers, output)]
        bodies.append(tvm_ffi.structural_mutate(root.body, (ir.Expr, rewrite)))
    block = s_tir.SBlock([], [], [], "root", tirx.stmt_seq(*bodies), None, temporaries[:-1])
    parameters = [*(x.value for x in scalars.values()), *(buffers[x] for x in inputs), temporaries[-1]]
    function = tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, block), attrs=stages[-1].function.attrs)
    return function, list(scalars), inputs


class _Lowering:
    def __init__(self, module: tvm.IRModule) -> None:
        self.module = module
        self._computes = {
            name.name_hint: function
            for name, function in module.functions_items()
            if isinstance(function, tirx.PrimFunc) and function.attrs.get("is_over_symbols")
        }
        for name in self._computes:
            del module[name]
        self._names: dict[int, list[tuple[tirx.PrimFunc, str]]] = {}

    def _stage(self, binding: relax.Binding) -> _Stage | None:
        call, name = binding.value, op_name(binding.value)
        if name == "call_dps_packed" and (symbol := getattr(call.args[0], "global_symbol", "")) in self._computes:
            name, function, arguments = symbol.rpartition("_")[0], self._computes[symbol], list(call.args[1].fields)
        elif name and variables_in([call, binding.var.ty]) and (found := _legalized(call)):
            function, arguments = found
        else:
            return None
        operands = {x: value for x, value in zip(function.params, arguments, strict=False) if not ir.is_prim_var(x)}
        if any(ir.is_prim_var(x) and not is_annotated(x) for x in function.params):
            return None
        return _Stage(name.rpartition(".")[2], function, operands, binding.var)

    def _name(self, function: tirx.PrimFunc, hint: str) -> str:
        """Adds the function to the module, unless an equal one is there."""
        equals = self._names.setdefault(tvm_ffi.structural_hash(function), [])
        for other, name in equals:
            if tvm_ffi.structural_equal(function, other):
                return name
        name = f"{hint}_symbolic{len(self.module.functions)}"
        equals.append((function, name))
        self.module[name] = function.with_attr("global_symbol", name)
        return name

    def block(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        writer, uses = Writer(), count_uses(block)
        outer = {x.name: from_tir(x) for x in variables_in([block, *self._computes.values()])}
        inlinable: dict[relax.Var, list[_Stage]] = {}
        groups: dict[relax.Var, list[_Stage]] = {}
        for binding in block.bindings:
            if op_name(binding.value) not in RESHAPES and (stage := self._stage(binding)):
                group = groups[binding.var] = [stage]
                if not is_plain(stage.function):
                    continue
                reads, reduces = Counter(stage.operands.values()), stage.reduces
                for value in reads if not reduces or len(reads) == 1 else ():
                    joined = inlinable.get(value, []) + group
                    operands = {x for part in joined for x in part.operands.values()} - {x.result for x in joined}
                    if value in inlinable and len(joined) <= _MOST_FUSED and len(operands) <= _MOST_OPERANDS:
                        group[:] = joined
                        del groups[value]
                if not reduces and uses[binding.var] == 1 and not is_output(binding.var):
                    inlinable[binding.var] = group
        for binding in block.bindings:
            call = binding.value
            if binding.var in groups:
                function, sizes, tensors = _fuse(groups[binding.var])
                scalars = [size.substitute(lambda symbol: outer[symbol.name]).value for size in sizes]
                name = self._name(function, groups[binding.var][-1].name)
                writer.emit(relax.call_dps_packed(name, [*scalars, *tensors], binding.var.ty), binding.var)
            elif op_name(call) in RESHAPES and None not in tensor_shapes(call) and variables_in([call, binding.var.ty]):
                source = writer.value_of(call.args[0])
                is_view = op_name(source) == "call_pure_packed" and source.args[0].global_symbol == _VIEW
                viewed = source.args[1] if is_view else call.args[0]
                shape = shape_expr(known_shape(binding.var))
                writer.emit(relax.call_pure_packed(_VIEW, viewed, shape, ty_args=binding.var.ty), binding.var)
            else:
                writer.keep(binding)
        return writer.finish()


def lower_symbolic_fallbacks(module: tvm.IRModule) -> tvm.IRModule:
    """A reshape becomes a view, and any other such operator an unscheduled function."""
    lowering = _Lowering(module.clone())
    for name, function in relax_functions(module):
        lowering.module[name] = map_blocks(function, lowering.block)
    return lowering.module
