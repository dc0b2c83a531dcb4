"""Turns the recorded `Tensor`s into a Relax module."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from tvm_acl_fusion.errors import ModelError
from tvm_acl_fusion.frontend import dtypes
from tvm_acl_fusion.frontend.sizes import Region
from tvm_acl_fusion.frontend.tensor import Tensor, in_order
from tvm_acl_fusion.graph.shape_checks import ShapeProgram
from tvm_acl_fusion.relay_patterns.blocks import shape_expr, shape_of, tensor_of, with_type
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, variables_in


def needed_for(outputs: Iterable[Tensor], region: Region) -> set[Tensor]:
    """The tensors behind the outputs, as far back as those that belong to a region around this one."""
    needed: set[Tensor] = set()
    pending = list(outputs)
    while pending:
        if (x := pending.pop()) not in needed:
            needed.add(x)
            pending += () if _is_captured(x, region) else x.inputs
    return needed


def _is_captured(x: Tensor, region: Region) -> bool:
    """Constants stay visible as such, so that weights are packed. So do the conversions of quantised weights."""
    is_constant = x.array is not None or (
        x.make is not None and not x.is_raw and all(y.array is not None for y in x.inputs)
    )
    return region.is_within(x.region) and not is_constant


def unknown_sizes(x: Tensor) -> relax.TensorType:
    return relax.TensorType(dtype=dtypes.held_as(x.dtype), ndim=x.rank)


@dataclass(frozen=True)
class Subgraph:
    """Its function takes the `symbols` as one shape, the `parameters`, and then the captured tensors."""

    region: Region
    symbols: list[Size]
    parameters: list[Tensor]
    outputs: list[Tensor]

    @property
    def captured(self) -> list[Tensor]:
        needed = needed_for([*self.outputs, *self.region.effects], self.region)
        return [x for x in in_order(needed) if _is_captured(x, self.region)]


def emit_module(
    region: Region, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[tvm.IRModule, set[relax.Var], ShapeProgram | None]:
    """The module with the function `main`, its variables declared as float16, and what it needs if it is dynamic."""
    emitter = _Emitter("main", region, tvm.IRModule(), set(), ShapeProgram(region.symbols.definitions))
    needed = needed_for([*outputs, *region.effects], region)
    parameters = [relax.Var(f"input{number}", tensor_of(x.shape, x.dtype)) for number, x in enumerate(inputs)]
    with emitter.builder.function("main", parameters):
        with emitter.builder.dataflow():
            for x, parameter in zip(inputs, parameters, strict=True):
                if x in needed:
                    emitter.values[x] = emitter.convert(parameter, x, dtypes.held_as(x.dtype))
            emitter.compute_all(needed)
            result = emitter.builder.emit_output(relax.Tuple([emitter.output(x) for x in outputs]), "outputs")
        emitter.builder.emit_func_output(result)
    emitter.finish()
    is_dynamic = region.symbols.names or len(emitter.program.checks) > 1
    return emitter.module, emitter.halves, emitter.program if is_dynamic else None


class _Emitter:
    """Emits one function. The module, the halves and the program are shared with the other functions."""

    def __init__(
        self, name: str, region: Region, module: tvm.IRModule, halves: set[relax.Var], program: ShapeProgram
    ) -> None:
        self.name, self.region, self.module, self.halves, self.program = name, region, module, halves, program
        self.builder = relax.BlockBuilder()
        self.values: dict[Tensor, Any] = {}
        self._numbers = itertools.count()

    def finish(self) -> None:
        self.module.update(self.builder.get())
        self.halves.update(value for x, value in self.values.items() if x.is_declared_half)
        self.program.checks[self.name] = list(self.region.shape_checks)

    def subgraph(self, graph: Subgraph, captured: Sequence[Tensor]) -> tvm.ir.GlobalVar:
        name = f"{self.name}_{next(self._numbers)}"
        inner = _Emitter(name, graph.region, self.module, self.halves, self.program)
        symbols = relax.Var("symbols", relax.ShapeType(shape_expr(tuple(graph.symbols)).values))
        parameters = {x: relax.Var("given", unknown_sizes(x)) for x in (*graph.parameters, *captured)}
        with inner.builder.function(name, [symbols, *parameters.values()]):
            with inner.builder.dataflow():
                inner.values |= parameters
                for x in captured:
                    ty = tensor_of(x.shape, dtypes.held_as(x.dtype))
                    inner.values[x] = inner._bind(
                        relax.call_pure_packed("vm.builtin.copy", parameters[x], ty_args=ty), x
                    )
                inner.compute_all(needed_for([*graph.outputs, *graph.region.effects], graph.region))
                result = inner.builder.emit_output(relax.Tuple(list(map(inner.value, graph.outputs))), "outputs")
            inner.builder.emit_func_output(result)
        inner.finish()
        return self.module.get_global_var(name)

    def value(self, x: Tensor) -> Any:
        if x not in self.values:
            self.values[x] = self._constant(x, dtypes.held_as(x.dtype))
        return self.values[x]

    def output(self, x: Tensor) -> Any:
        if x.dtype in dtypes.HALVES and x.array is not None:
            return self._constant(x, x.dtype)
        return self.convert(self.value(x), x, x.dtype)

    def convert(self, value: Any, x: Tensor, dtype: str) -> Any:
        """Widens a 16-bit input, or narrows such an output."""
        return self._bind(relax.op.astype(value, dtype), x) if x.dtype in dtypes.HALVES else value

    def compute_all(self, needed: set[Tensor]) -> None:
        for step in in_order(needed):
            if step.make and step not in self.values:
                self._compute(step)

    def _compute(self, step: Tensor) -> None:
        assert step.make is not None
        arguments = [self.value(x) for x in step.inputs]
        if step.kernel:
            call = self._call_te(step, arguments)
        else:
            call = step.make(self, *arguments) if step.is_raw else step.make(*arguments)
        if isinstance(call, relax.TupleGetItem):
            call = self.builder.emit(call)
        value = self.values[step] = self._bind(call, step) if isinstance(call, relax.Call) else call
        if (shape := shape_of(value)) not in (step.shape, None):
            raise ModelError(f"node {step.origin!r}: ONNX gives the shape {step.shape}, but TVM computes {shape}")

    def _call_te(self, step: Tensor, arguments: Sequence[Any]) -> relax.Call:
        """A compute over symbols keeps the model's own variables, for `compiler.symbolic_fallback` to replace."""
        assert step.make is not None
        if self.region.symbols.names:
            tensors = [te.placeholder(x.ty.shape.values, str(x.ty.dtype)) for x in arguments]
            function = te.create_prim_func([*tensors, result := step.make(*tensors)], "int64")
            if variables_in(function):
                name = f"{step.kernel}_{len(self.module.functions)}"
                self.module[name] = function.without_attr("global_symbol").with_attr("is_over_symbols", True)
                return relax.call_dps_packed(name, arguments, tensor_of(step.shape, str(result.dtype)))
        hint = step.kernel if self.name == "main" else f"{step.kernel}_{self.name}_"
        return self.builder.call_te(step.make, *arguments, primfunc_name_hint=hint)

    def _constant(self, x: Tensor, dtype: str) -> Any:
        if not x.size:  # TVM cannot serialise an empty constant.
            return self._bind(relax.op.zeros(x.shape, dtype), x)
        return relax.const(tvm.runtime.tensor(np.asarray(x.array, dtype, order="C")))

    def _bind(self, call: relax.Call, x: Tensor) -> relax.Var:
        span = tvm.ir.Span(tvm.ir.SourceName(x.origin or ""), 0, 0, 0, 0)
        named = relax.Call(call.op, call.args, call.attrs, call.ty_args, span)
        if is_symbolic(*x.shape) and isinstance((named := self.builder.normalize(named)).ty, relax.TensorType):
            named = with_type(named, tensor_of(x.shape, str(named.ty.dtype)))
        return self.builder.emit(named, f"v{next(self._numbers)}")
