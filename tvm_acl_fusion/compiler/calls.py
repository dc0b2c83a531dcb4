"""Writes workloads back into a Relax module, as calls to their kernels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tvm_acl_fusion.compiler.in_place_calls import call_kernel
from tvm_acl_fusion.compiler.parameters import PackedParameters, tensor_type
from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback
from tvm_acl_fusion.graph.workload import Stage, Unit, Workload
from tvm_acl_fusion.relay_patterns.blocks import (
    Expr,
    Writer,
    dtype_of,
    is_constant,
    map_blocks,
    op_name,
    relax_functions,
    shape_of,
    with_args,
)
from tvm_acl_fusion.schedules.ops.dims import is_symbolic


class _CallWriter(Writer):
    def __init__(self, workload: Workload, parameters: PackedParameters) -> None:
        super().__init__()
        self._buffers, self._parameters = workload.graph.buffers, parameters
        self._infos = {tensor.name: tensor.info for tensor in workload.tensors}
        self._auxiliary = parameters.packed(workload)
        # The variables of buffers whose storage type is not the model's, or that have more writers to come.
        self._latest: dict[Buffer, relax.Var] = {}
        self._writers = Counter(self._buffers.get(name) for unit in workload.stage(Stage.RUN) for name in unit.outputs)

    def _operand(self, name: str) -> Expr:
        if name in self._auxiliary:
            return self._auxiliary[name]
        buffer = self._buffers[name]
        return self._parameters.plain(buffer.value) if buffer.is_weights else self._latest.get(buffer, buffer.value)

    def call(self, unit: Unit) -> None:
        types = [tensor_type(self._infos[name]) for name in unit.outputs]
        scalars = [x.value if is_symbolic(x) else tirx.const(x, "int64") for x in unit.scalars]
        operands, buffers = [*scalars, *map(self._operand, unit.inputs)], list(map(self._buffers.get, unit.outputs))
        call = call_kernel(unit.kernel.name, operands, types, [x and self._latest.pop(x, None) for x in buffers])
        results = self.emit(call) if len(types) > 1 else None
        for index, (name, buffer) in enumerate(zip(unit.outputs, buffers, strict=True)):
            value = call if results is None else relax.TupleGetItem(results, index)
            self._writers[buffer] -= 1
            if not buffer:
                self._auxiliary[name] = self.emit(value)
            elif dtype_of(buffer.value) == str(types[index].dtype) and not self._writers[buffer]:
                self.emit(value, buffer.value)
            else:
                self._latest[buffer] = self.emit(value)

    def fallback(self, step: Fallback) -> None:
        binding = step.source.binding
        source = self._latest.get(step.inputs[0], step.inputs[0].value) if step.source.is_movement else None
        if source is None or source.same_as(binding.value.args[0]):
            self.keep(binding)
        else:
            self._latest[step.output] = self.emit(with_args(binding.value, [source, *binding.value.args[1:]]))


def _run_stage(workload: Workload, parameters: PackedParameters) -> relax.DataflowBlock:
    writer, units = _CallWriter(workload, parameters), defaultdict[int, list[Unit]](list)
    for unit in workload.stage(Stage.RUN):
        units[unit.groups[0]].append(unit)
    groups = iter(range(len(workload.groups)))
    for step in workload.graph.steps:
        if isinstance(step, Fallback):
            writer.fallback(step)
        else:
            for unit in units[next(groups)]:
                writer.call(unit)
    return writer.finish()


def _rewrite(module: tvm.IRModule, rewrite: Callable[[relax.DataflowBlock], relax.DataflowBlock]) -> tvm.IRModule:
    module = module.clone()
    for name, function in relax_functions(module):
        module[name] = map_blocks(function, rewrite)
    return module


def _subgraphs(value: Expr) -> list[ir.GlobalVar]:
    """The branches or the loop body that a call runs."""
    operands = value.args[1].fields if op_name(value) == "call_builtin_with_ctx" else ()
    return [operand for operand in operands if isinstance(operand, ir.GlobalVar)]


def _pass_parameters(module: tvm.IRModule, parameters: PackedParameters) -> tvm.IRModule:
    """Appends the new parameters to those of `main`, and passes each subgraph the ones that it reads."""
    if not parameters.variables:
        return module
    lacking: dict[ir.GlobalVar, list[relax.Var]] = {}

    def extend(name: ir.GlobalVar, variables: Sequence[relax.Var]) -> None:
        old = module[name]
        module[name] = relax.Function([*old.params, *variables], old.body, old.ret_ty, old.is_pure, old.attrs)

    def pass_on(block: relax.DataflowBlock) -> relax.DataflowBlock:
        writer = Writer()
        for binding in block.bindings:
            if callees := _subgraphs(call := binding.value):
                needed = list(dict.fromkeys(x for callee in callees for x in lacking[callee]))
                for callee in callees:
                    own = {x: relax.Var(x.name, x.ty) for x in needed}  # no two functions may define one variable
                    module[callee] = tvm_ffi.structural_map(module[callee], (ir.Var, lambda x, own=own: own.get(x, x)))
                    extend(callee, list(own.values()))
                writer.emit(with_args(call, [call.args[0], ir.Tuple([*call.args[1].fields, *needed])]), binding.var)
            else:
                writer.keep(binding)
        return writer.finish()

    packed = set(parameters.variables)
    for name, function in relax_functions(module)[:0:-1]:  # a subgraph's name starts with its caller's
        module[name] = map_blocks(function, pass_on)
        lacking[name] = [x for x in relax.analysis.free_vars(module[name]) if x in packed]
    name, main = relax_functions(module)[0]
    module[name] = map_blocks(main, pass_on) if lacking else main
    present = set(main.params)
    extend(name, [x for x in parameters.variables if x not in present])
    return module


def call_kernels(module: tvm.IRModule, workloads: Sequence[Workload], parameters: PackedParameters) -> tvm.IRModule:
    """Replaces each dataflow block by the Run stage of its workload."""
    remaining = iter(workloads)
    return _pass_parameters(_rewrite(module, lambda block: _run_stage(next(remaining), parameters)), parameters)


def lift_constants(module: tvm.IRModule, parameters: PackedParameters) -> tvm.IRModule:
    """Makes parameters of the fallback kernels' constants, so that they bypass LLVM and threads share them."""

    def lift(operand: Expr) -> Expr:
        return parameters.plain(operand) if is_constant(operand) and shape_of(operand) is not None else operand

    def rewrite(block: relax.DataflowBlock) -> relax.DataflowBlock:
        writer = Writer()
        for binding in block.bindings:
            if op_name(call := binding.value) in ("call_tir", "call_dps_packed") and any(
                map(is_constant, call.args[1].fields)
            ):
                operands = ir.Tuple(list(map(lift, call.args[1].fields)))
                writer.emit(with_args(call, [call.args[0], operands, *call.args[2:]]), binding.var)
            else:
                writer.keep(binding)
        return writer.finish()

    return _pass_parameters(_rewrite(module, rewrite), parameters)
