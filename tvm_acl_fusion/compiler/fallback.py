"""TVM's own lowering, for the operators that no group took."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax.backend.cpu_generic import pipeline as stock

from tvm_acl_fusion.compiler.strict_arithmetic import LEGALIZERS, hide_from_simplifier
from tvm_acl_fusion.compiler.targets import Machine
from tvm_acl_fusion.relay_patterns.blocks import Writer, map_blocks, op_name, with_args
from tvm_acl_fusion.schedules.algorithms.base import codegen_for
from tvm_acl_fusion.schedules.host.builder import is_host_function

_LONGEST_NAME = 64  # PoCL names files after kernels, and aborts where a name is too long for that
# OpenCL promises a kernel only 128 arguments, so these limit what TVM fuses.
_MOST_FUSED, _MOST_OPERANDS = 32, 3
_OPAQUE = 8  # TVM's op pattern for a function that it does not fuse


def _opaque_if_it_has_many_operands(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return function.with_attr("op_pattern", _OPAQUE) if len(function.params) > _MOST_OPERANDS + 1 else function


def _with_short_names(module: tvm.IRModule) -> tvm.IRModule:
    """TVM names a fused function after every operator in it. Public functions keep their names."""
    names: dict[ir.GlobalVar, ir.GlobalVar] = {}
    for old, function in module.functions_items():
        if len(old.name_hint) > _LONGEST_NAME and "global_symbol" not in function.attrs:
            name = f"{old.name_hint[: _LONGEST_NAME - 8]}_{len(names)}"
            names[old] = ir.GlobalVar(name)
            relax.expr._update_type(names[old], old.ty)  # private to TVM
    if not names:
        return module
    rename = (ir.GlobalVar, lambda old: names.get(old, old))
    functions = {names.get(old, old): tvm_ffi.structural_map(body, rename) for old, body in module.functions_items()}
    return tvm.IRModule(functions, module.attrs, module.global_infos)


def _fence_tuple_items(block: relax.DataflowBlock) -> relax.DataflowBlock:
    """Where TVM fuses items of several tuples into one function, it loses some of them, at random.

    So each item passes through an identity that TVM does not fuse.
    """
    writer = Writer()
    for binding in block.bindings:
        is_item = isinstance(binding, relax.VarBinding) and isinstance(binding.value, relax.TupleGetItem)
        if is_item and isinstance(binding.var.ty, relax.TensorType):
            writer.emit(relax.op.builtin.stop_lift_params(writer.emit(binding.value)), binding.var)
        else:
            writer.keep(binding)
    return writer.finish()


def _remove_fences(block: relax.DataflowBlock) -> relax.DataflowBlock:
    writer = Writer()
    for binding in block.bindings:
        is_fence = op_name(binding.value) == "builtin.stop_lift_params"
        if is_fence and isinstance(item := writer.value_of(binding.value.args[0]), relax.TupleGetItem):
            writer.emit(item, binding.var)
        else:
            writer.keep(binding)
    return writer.finish()


def _on_blocks(rewrite: Callable[[relax.DataflowBlock], relax.DataflowBlock]) -> tvm.transform.Pass:
    return relax.transform.function_pass(
        lambda function, module, context: map_blocks(function, rewrite), opt_level=0, name=rewrite.__name__
    )


def _split_off_host_kernels(module: tvm.IRModule, machine: Machine) -> tuple[tvm.IRModule, dict[str, tirx.PrimFunc]]:
    """They need no lowering or schedule. Beside a GPU, the runtime copies their tensors to the host and back."""
    kernels = {name.name_hint: x for name, x in module.functions_items() if is_host_function(x)}

    def through_the_runtime(block: relax.DataflowBlock) -> relax.DataflowBlock:
        writer = Writer()
        for binding in block.bindings:
            if op_name(call := binding.value) == "call_dps_packed" and call.args[0].global_symbol in kernels:
                operands = ir.Tuple([call.args[0], tirx.const(len(call.args[1].fields), "int64"), *call.args[1].fields])
                writer.emit(with_args(call, [relax.ExternFunc("acl.call_on_host"), operands]), binding.var)
            else:
                writer.keep(binding)
        return writer.finish()

    for name in kernels:
        del module[name]
    return _on_blocks(through_the_runtime)(module) if kernels and machine.is_gpu else module, kernels


def lower_fallbacks(module: tvm.IRModule, machine: Machine) -> tvm.IRModule:
    """Turns every remaining operator into a function with a fallback schedule."""
    passes = relax.transform
    module, host_kernels = _split_off_host_kernels(module.clone(), machine)
    with machine.tvm_target, tvm.transform.PassContext(config={"relax.FuseOps.max_depth": _MOST_FUSED}):
        module = tvm.transform.Sequential(
            [
                *stock.library_dispatch_passes(machine.tvm_target),
                passes.LegalizeOps(LEGALIZERS),
                passes.AnnotateTIROpPattern(),
                tirx.transform.Apply(hide_from_simplifier),
                tirx.transform.Apply(_opaque_if_it_has_many_operands),
                _on_blocks(_fence_tuple_items),
                passes.FuseOps(),
                passes.FuseTIR(),
                _on_blocks(_remove_fences),
                passes.RewriteDataflowReshape(),
                passes.DeadCodeElimination(),
            ]
        )(module)
    module, codegen = _with_short_names(module), codegen_for(machine.device_spec)
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc) and not function.attrs.get("tirx.is_scheduled"):
            module[name] = codegen.schedule(function)
    module.update(host_kernels)
    return module
