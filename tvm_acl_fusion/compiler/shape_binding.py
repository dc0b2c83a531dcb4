"""Places the definitions of symbols and the checks on them in a module, each as early as its operands allow."""

from collections.abc import Iterable, Mapping, Sequence

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tvm_acl_fusion.graph.shape_checks import ShapeCheck, ShapeProgram, kernel_checks, without_implied
from tvm_acl_fusion.graph.workload import Workload
from tvm_acl_fusion.relay_patterns.blocks import Expr, Writer, reads, relax_functions
from tvm_acl_fusion.runtime.shape_errors import encode


def _sizes_in(node: object) -> set[tirx.Var]:
    found: set[tirx.Var] = set()
    callee = ((ir.GlobalVar, relax.FuncType), lambda function: tvm_ffi.WalkResult.SKIP)  # it has symbols of its own
    tvm_ffi.structural_walk(
        node, [callee, (ir.Var, lambda x: found.add(x) if ir.is_prim_var(x) else None)], order="pre"
    )
    return found


def _shape_function(
    operands: Sequence[tirx.Var], definitions: Mapping[tirx.Var, Expr], checks: Sequence[ShapeCheck]
) -> tirx.PrimFunc:
    """Writes the defined symbols into its last argument. A failed check raises an error with its message."""
    results = tirx.decl_buffer((max(len(definitions), 1),), "int64", "results")
    parameters = {symbol: tirx.Var(symbol.name, symbol.ty) for symbol in operands}
    values = parameters | {symbol: results[index] for index, symbol in enumerate(definitions)}

    def own(value: Expr) -> Expr:
        return tvm_ffi.structural_map(value, (ir.Var, lambda x: values.get(x, x)))

    body = [tirx.BufferStore(results, own(value), [index]) for index, value in enumerate(definitions.values())]
    for check in checks:
        message = ir.StringImm(encode(check.message, check.is_assumption))
        body.append(tirx.AssertStmt(own(check.condition), ir.StringImm("RuntimeError"), [message]))
    function = tirx.PrimFunc([*parameters.values(), results], tirx.stmt_seq(*body))
    return function.with_attrs({"tirx.is_host_func": True, "s_tir": True})


class _Binder:
    def __init__(
        self, module: tvm.IRModule, function: relax.Function, program: ShapeProgram, checks: Iterable[ShapeCheck]
    ) -> None:
        self._module, self._function, self._writer = module, function, Writer()
        self._known = _sizes_in([*function.params, *(parameter.ty for parameter in function.params)])
        self._checks = [(check, _sizes_in(check.condition)) for check in without_implied(checks)]
        needed = _sizes_in(function.body).union(*(sizes for _, sizes in self._checks))
        self._definitions: list[tuple[tirx.Var, ir.Expr, set[tirx.Var]]] = []
        for symbol, value in reversed(program.definitions.items()):
            if symbol in needed:
                self._definitions.insert(0, (symbol, value, _sizes_in(value)))
                needed |= self._definitions[0][2]

    def _settle(self) -> None:
        """Computes and checks all that depends only on the symbols known so far, in one host function.

        Relax would simplify these expressions as if no symbol could be negative.
        """
        given, defined = set(self._known), {}
        for symbol, value, needed in self._definitions:
            if needed <= self._known:
                defined[symbol] = value
                self._known.add(symbol)
        checks = [check for check, operands in self._checks if operands <= self._known]
        self._definitions = [x for x in self._definitions if x[0] not in defined]
        self._checks = [x for x in self._checks if not x[1] <= self._known]
        if not (defined or checks):
            return
        used = _sizes_in([*defined.values(), *(check.condition for check in checks)]) & given
        operands, emit = sorted(used, key=lambda symbol: symbol.name), self._writer.emit
        name = f"shape_func_checked{len(self._module.functions)}"
        self._module[name] = _shape_function(operands, defined, checks).with_attr("global_symbol", name)
        count, vector = tirx.const(max(len(defined), 1), "int64"), relax.TensorType(dtype="int64", ndim=1)
        results = emit(relax.op.call_builtin_with_ctx("vm.builtin.alloc_shape_heap", [count], ty_args=vector))
        emit(ir.Call(relax.ExternFunc(name), [*operands, results], ty_args=[ir.TupleType([])]))
        if defined:
            unknown, pattern = relax.ShapeType(ndim=len(defined)), relax.ShapeType([*defined])
            shape = emit(relax.call_pure_packed("vm.builtin.tensor_to_shape", results, ty_args=unknown))
            self._writer.keep(relax.MatchCast(relax.DataflowVar("sizes", pattern), shape, pattern))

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
