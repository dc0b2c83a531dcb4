"""The walk over a model's nodes, through its functions and subgraphs."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx

from tvm_acl_fusion.errors import ModelError, NeedsFixedShapes
from tvm_acl_fusion.frontend import dtypes, schemas
from tvm_acl_fusion.frontend.limits import MAX_NESTING, MAX_NODES, Refusal, require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.reader import tensor_outputs
from tvm_acl_fusion.frontend.sizes import region
from tvm_acl_fusion.frontend.tensor import Tensor, from_proto, full
from tvm_acl_fusion.frontend.toposort import node_name, schedule
from tvm_acl_fusion.schedules.ops.dims import NotStatic, is_symbolic

INTERFACE_TYPES = dtypes.COMPUTED - {"bfloat16"}  # NumPy has no bfloat16 of its own
_NAMES_SHOWN = 5  # of the nodes that are refused for one reason
_TOO_MANY_NODES = f"the model is past the limit of {MAX_NODES:,} nodes, with functions inlined and loops unrolled"


class _AlreadyRefused(Exception):
    """A value is missing because of a refusal that is already on the list."""


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph or function body can see."""

    opset: int | None
    values: ChainMap[str, Tensor | None] = field(default_factory=ChainMap)  # None: an omitted argument
    refused: set[str] = field(default_factory=set)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # of the function's caller
    caller: tuple[str, str] | None = None  # type and name of the node that a standard function stands for
    depth: int = 0

    def read(self, name: str) -> Tensor | None:
        if name in self.refused:
            raise _AlreadyRefused
        require(not name or name in self.values, f"nothing writes {name!r}")
        return self.values.get(name)


def _opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), None)


class Walk:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.functions = {(body.domain, body.name, body.overload): body for body in model.functions}
        self.refusals: dict[tuple[str, str], dict[str, None]] = {}  # (kind, reason) -> names, in order
        self.visited = 0
        self.needs_fixed_shapes: NeedsFixedShapes | None = None
        self.has_free_inputs = False

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        if len(self.model.graph.node) > MAX_NODES:
            raise ModelError(_TOO_MANY_NODES)
        scope = _Scope(_opset(self.model.opset_import))
        self.has_free_inputs = any(is_symbolic(*x.shape) for x in inputs.values())
        for name, x in inputs.items():
            if x.dtype not in INTERFACE_TYPES:
                self._refuse("input", name, f"data type {x.dtype} is not supported")
                scope.refused.add(name)
            else:
                scope.values[name] = x if x.size else full(x.shape, 0, x.dtype)
        try:
            with np.errstate(all="ignore"):
                return self._graph(self.model.graph, scope, tensor_outputs(self.model))
        except Refusal as refusal:
            raise ModelError(f"the model is invalid: {refusal}") from None
        except _AlreadyRefused:
            if self.needs_fixed_shapes and not self.refusals:
                raise self.needs_fixed_shapes from None
            raise ModelError(self._report()) from None

    def _refuse(self, kind: str, name: str, reason: str) -> None:
        self.refusals.setdefault((kind, reason), {})[name] = None

    def _report(self) -> str:
        lines = []
        for (kind, reason), names in self.refusals.items():
            shown = ", ".join(map(repr, list(names)[:_NAMES_SHOWN]))
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"{kind} {shown}{more}: {reason}")
        return "cannot import the model:" + (" " if len(lines) == 1 else "\n  ") + "\n  ".join(lines)

    def _graph(self, graph: onnx.GraphProto, scope: _Scope, outputs: Iterable[onnx.ValueInfoProto]) -> list[Tensor]:
        require(not graph.sparse_initializer, "sparse initializers are not supported")
        results = self._body(graph.node, graph.initializer, [value.name for value in outputs], scope)
        require(all(results), "an output of a graph is omitted")
        return [x for x in results if x]

    def _subgraph(self, outer: _Scope, graph: onnx.GraphProto, arguments: Sequence[Tensor]) -> list[Tensor]:
        require(len(graph.input) == len(arguments), f"its subgraph must have {len(arguments)} inputs")
        values = outer.values.new_child({value.name: x for value, x in zip(graph.input, arguments, strict=True)})
        node = region().symbols.node
        results = self._graph(graph, replace(outer, values=values, depth=outer.depth + 1), graph.output)
        region().symbols.node = node
        return results

    def _body(
        self,
        nodes: Sequence[onnx.NodeProto],
        initializers: Iterable[onnx.TensorProto],
        outputs: Sequence[str],
        scope: _Scope,
    ) -> list[Tensor | None]:
        if scope.depth > MAX_NESTING:
            raise ModelError(f"the model is past the limit of {MAX_NESTING} nested functions and subgraphs")
        order, read = schedule(nodes, outputs)
        self.visited += max(len(order), 1)
        if self.visited > MAX_NODES:
            raise ModelError(_TOO_MANY_NODES)
        for proto in initializers:
            if proto.name in read and (scope.depth or proto.name not in scope.values):
                try:
                    scope.values[proto.name] = from_proto(proto)
                except Refusal as refusal:
                    self._refuse("initializer", proto.name, str(refusal))
                    scope.refused.add(proto.name)
        for node in order:
            self._visit(node, read, scope)
        return [scope.read(name) for name in outputs]

    def _visit(self, node: onnx.NodeProto, read: set[str], scope: _Scope) -> None:
        """Converts one node. After a refusal the walk goes on, to report every node that it can at once."""
        kind, name = scope.caller or (node.op_type, node_name(node))
        wanted = [bool(output) and output in read for output in node.output]
        region().symbols.node, effects = f"{kind} node {name!r}", len(region().effects)
        try:
            results = self._convert(node, wanted, scope)
            for effect in region().effects[effects:]:
                _name_steps(effect, name)
            for index, output in enumerate(node.output):
                if wanted[index]:
                    require(index < len(results) and results[index], f"output {index} is not supported")
                    require(output not in scope.values.maps[0], f"it writes {output!r}, which is already written")
                    scope.values[output] = result = results[index]
                    assert result
                    _name_steps(result, name)
                    result.is_declared_half |= result.dtype == "float16" and not scope.caller
            return
        except _AlreadyRefused:
            pass
        except (Refusal, NotStatic, ValueError, LookupError, ArithmeticError) as error:  # NumPy's and Python's too
            is_ours = isinstance(error, Refusal | NotStatic)
            reason = str(error) if is_ours else f"its inputs or attributes are invalid ({error})"
            inputs = [x for input_name in node.input if (x := scope.values.get(input_name))]
            is_free = isinstance(error, NotStatic) or any(is_symbolic(*x.shape) for x in inputs)
            if is_free and self.has_free_inputs and not self._is_unsupported(node, scope):
                cause = NeedsFixedShapes(f"{kind} node {name!r}: {reason}", not isinstance(error, NotStatic))
                self.needs_fixed_shapes = self.needs_fixed_shapes or cause
            else:
                self._refuse(f"{kind} node", name, reason)
        except MemoryError:
            self._refuse(f"{kind} node", name, "its constants do not fit in memory")
        scope.refused.update(filter(None, node.output))
        self._refuse_within(node, scope)

    def _is_unsupported(self, node: onnx.NodeProto, scope: _Scope) -> Refusal | None:
        """Why the table refuses the node's operator or attributes, whatever its inputs."""
        if (node.domain, node.op_type, node.overload) in self.functions:
            return None
        try:
            operator, schema = schemas.look_up(node, scope.opset)
            if not any(attribute.ref_attr_name for attribute in node.attribute):
                schemas.read_attributes({attribute.name: attribute for attribute in node.attribute}, operator, schema)
        except Refusal as refusal:
            return refusal
        return None

    def _refuse_within(self, node: onnx.NodeProto, scope: _Scope) -> None:
        """Lists the unsupported operators in the subgraphs of a node that failed, which the walk may not have seen."""
        for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
            if refusal := self._is_unsupported(inner, scope):
                self._refuse(f"{inner.op_type} node", node_name(inner), str(refusal))
            self._refuse_within(inner, scope)

    def _convert(self, node: onnx.NodeProto, wanted: Sequence[bool], scope: _Scope) -> Sequence[Tensor | None]:
        given = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                given[attribute.name] = attribute
            elif attribute.ref_attr_name in scope.attributes:
                given[attribute.name] = scope.attributes[attribute.ref_attr_name]

        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._inline(function, node, wanted, defaults | given, scope)

        operator, schema = schemas.look_up(node, scope.opset)
        attributes = schemas.read_attributes(given, operator, schema)
        inputs = [scope.read(name) for name in node.input]
        schemas.check_inputs(inputs, operator, schema)
        view = OnnxNode(schema, inputs, attributes, wanted, partial(self._subgraph, scope))
        if operator.convert is None or not operator.converts(view):
            given = schemas.with_defaults(given, schema)
            function = _standard_function(node, given, inputs, schema)
            caller = scope.caller or (node.op_type, node_name(node))
            return self._inline(function, node, wanted, given, replace(scope, caller=caller))
        results = operator.convert(view)
        return [results] if isinstance(results, Tensor) else results

    def _inline(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        wanted: Sequence[bool],
        attributes: Mapping[str, onnx.AttributeProto],
        outer: _Scope,
    ) -> list[Tensor | None]:
        require(len(call.input) <= len(function.input), f"its function has only {len(function.input)} inputs")
        opset = _opset(function.opset_import) or outer.opset
        scope = _Scope(opset, attributes=attributes, caller=outer.caller, depth=outer.depth + 1)
        scope.values.update(dict.fromkeys(function.input))
        scope.values.update(zip(function.input, map(outer.read, call.input), strict=False))
        outputs = [name if needed else "" for name, needed in zip(function.output, wanted, strict=False)]
        return self._body(function.node, (), outputs, scope)


def _name_steps(result: Tensor, name: str) -> None:
    """Gives the node's name to the steps behind `result` that are new."""
    pending = [result]
    while pending:
        if (step := pending.pop()).make and step.origin is None:
            step.origin = name
            pending += step.inputs
        pending += [*(step.items or ()), *filter(None, [step.as_float32])]


def _standard_function(
    node: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    inputs: Sequence[Tensor | None],
    schema: onnx.defs.OpSchema,
) -> onnx.FunctionProto:
    """The simpler operators by which ONNX defines `node`."""
    if schema.has_function:  # type: ignore[attr-defined]
        return schema.function_body
    call = onnx.helper.make_node(node.op_type, [f"x{i}" if x else "" for i, x in enumerate(inputs)], node.output)
    for name, attribute in attributes.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    types = [
        onnx.helper.make_tensor_type_proto(dtypes.CODES[x.dtype], [None if is_symbolic(n) else n for n in x.shape])
        if x
        else onnx.TypeProto()
        for x in inputs
    ]
    body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        max(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
        call.SerializeToString(),
        [entry.SerializeToString() for entry in types],
    )
    require(body, "its inputs or attributes are invalid")
    return onnx.FunctionProto.FromString(body)
