"""Places the definitions of symbols and the checks on them in a module, each as early as its operands allow."""

from collections.abc import Iterable, Sequence

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tvm_acl_fusion.graph.shape_checks import ShapeCheck, ShapeProgram, kernel_checks, without_implied
from tvm_acl_fusion.graph.workload import Workload
from tvm_acl_fusion.relay_patterns.blocks import Expr, Writer, reads, relax_functions
from tvm_acl_fusion.runtime.shape_errors import encode

_ASSERT_EQUAL = 0  # the code of `vm.builtin.match_shape` for a comparison with a constant


def _sizes_in(node: object) -> set[tirx.Var]:
    found: set[tirx.Var] = set()
    callee = ((ir.GlobalVar, relax.FuncType), lambda function: tvm_ffi.WalkResult.SKIP)  # it has symbols of its own
    tvm_ffi.structural_walk(
        node, [callee, (ir.Var, lambda x: found.add(x) if ir.is_prim_var(x) else None)], order="pre"
    )
    return found


class _Binder:
    def __init__(
        self, module: tvm.IRModule, function: relax.Function, program: ShapeProgram, checks: Iterable[ShapeCheck]
    ) -> None:
        self._module, self._function, self._writer = module, function, Writer()
        self._known = _sizes_in([*function.params, *(parameter.ty for parameter in function.params)])
        self._checks = [(check, _sizes_in(check.condition)) for check in without_implied(checks)]
        needed = _sizes_in(function.body).union(*(sizes for _, sizes in self._checks))
        self._definitions = []
        for symbol, value in reversed(program.definitions.items()):
            if symbol in needed:
                self._definitions.insert(0, (symbol, value, _sizes_in(value)))
                needed |= self._definitions[0][2]

    def _check(self, check: ShapeCheck) -> None:
        """Through a built-in of TVM's, so that a module from `pipeline()` needs no runtime of ours."""
        outcome = relax.ShapeExpr([tirx.Select(check.condition, tirx.const(1, "int64"), tirx.const(0, "int64"))])
        pattern = [tirx.const(x, "int64") for x in (1, _ASSERT_EQUAL, 1)]
        heap, message = self._writer.emit(relax.op.null_value()), encode(check.message, check.is_assumption)
        self._writer.emit(
            relax.call_pure_packed("vm.builtin.match_shape", outcome, heap, *pattern, message, ty_args=[])
        )

    def _computed(self, value: Expr) -> Expr:
        """Relax takes no intrinsic in a shape, so float arithmetic gets a host function."""
        if not tvm_ffi.structural_walk(value, (ir.Call, lambda call: tvm_ffi.VisitInterrupt())):
            return value
        operands, name = tirx.analysis.undefined_vars(value), f"shape_func_of_floats{len(self._module.functions)}"
        own = {x: tirx.Var(x.name, x.ty) for x in operands}
        body = tirx.Return(tvm_ffi.structural_map(value, (ir.Var, own.__getitem__)))
        function = tirx.PrimFunc(list(own.values()), body, value.ty)
        self._module[name] = function.with_attrs({"tirx.is_host_func": True, "s_tir": True})
        relax.expr._update_type(self._module.get_global_var(name), function.ty)  # private to TVM
        call = ir.Call(self._module.get_global_var(name), list(operands), ret_ty=value.ty)
        self._writer.keep(relax.VarBinding(result := relax.Var("size", value.ty), call))
        return result

    def _settle(self) -> None:
        """Emits all that depends only on the symbols known so far."""
        while True:
            for check, _ in (x for x in self._checks if x[1] <= self._known):
                self._check(check)
            self._checks = [x for x in self._checks if not x[1] <= self._known]
            ready = {symbol: value for symbol, value, operands in self._definitions if operands <= self._known}
            if not ready:
                return
            values, pattern = (
                self._writer.emit(relax.ShapeExpr(list(map(self._computed, ready.values())))),
                relax.ShapeType([*ready]),
            )
            self._writer.keep(relax.MatchCast(relax.DataflowVar("sizes", pattern), values, pattern))
            self._definitions = [x for x in self._definitions if x[0] not in ready]
            self._known.update(ready)

    def _define(self, binding: relax.Binding) -> bool:
        """Notes the symbols that a binding defines, and returns whether there are any."""
        defined = _sizes_in(binding.ty if isinstance(binding, relax.MatchCast) else []) | _sizes_in(binding.var)
        is_definition = isinstance(binding, relax.MatchCast) or ir.is_prim_var(binding.var)
        self._known.update(defined if is_definition else ())
        return is_definition

    def _block(self, block: relax.BindingBlock) -> relax.BindingBlock:
        """TVM's passes order bindings by their tensors alone, so one may have to wait here for its sizes."""
        if not isinstance(block, relax.DataflowBlock):
            for binding in block.bindings:
                self._define(binding)
            return block
        self._writer = Writer()
        self._settle()
        waiting: list[relax.Binding] = []
        pending = list(block.bindings)[::-1]
        late: set[Expr] = set()
        while pending:
            binding = pending.pop()
            if not _sizes_in(binding.value) <= self._known or (late and not late.isdisjoint(reads(binding))):
                waiting.append(binding)
                late.add(binding.var)
                continue
            self._writer.keep(binding)
            if self._define(binding):
                self._settle()
                pending += waiting[::-1]
                waiting, late = [], set()
        assert not waiting, f"{_sizes_in(waiting[0].value) - self._known} have no definition"
        return relax.DataflowBlock(self._writer.bindings)

    def bind(self) -> relax.Function:
        old = self._function
        body = relax.SeqExpr([self._block(block) for block in old.body.blocks], old.body.body)
        return relax.Function(old.params, body, old.ret_ty, old.is_pure, old.attrs)


def bind_shapes(
    module: tvm.IRModule, program: ShapeProgram, owners: Sequence[str], workloads: Sequence[Workload]
) -> tvm.IRModule:
    """`owners` names the function of each workload."""
    module = module.clone()
    for name, function in relax_functions(module):
        checks = list(program.checks.get(name.name_hint, ()))
        checks += [
            x
            for owner, workload in zip(owners, workloads, strict=True)
            if owner == name.name_hint
            for x in kernel_checks(workload)
        ]
        module[name] = _Binder(module, function, program, checks).bind()
    return module
