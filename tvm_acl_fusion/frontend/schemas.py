"""Holds a node against its ONNX schema and against the table. Whatever they do not allow is refused."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx.defs import OpSchema

from tvm_acl_fusion.frontend import dtypes, microsoft
from tvm_acl_fusion.frontend.limits import NEWEST_OPSET, OLDEST_OPSET, Refusal, require
from tvm_acl_fusion.frontend.node import OperatorSpec
from tvm_acl_fusion.frontend.table import OPERATORS
from tvm_acl_fusion.frontend.tensor import Tensor

_TYPE_STRINGS = {name: f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" for name, code in dtypes.CODES.items()}
_FOR_ONE_CPU = (
    "ONNX Runtime has reordered its weights for one CPU, and the file does not say how; "
    "save the model with ORT_ENABLE_EXTENDED, not ORT_ENABLE_ALL"
)


def look_up(node: onnx.NodeProto, opset: int | None) -> tuple[OperatorSpec, OpSchema]:
    require(node.domain != "com.microsoft.nchwc", _FOR_ONE_CPU)
    if node.domain == microsoft.DOMAIN or (node.domain in ("", "ai.onnx") and microsoft.is_stray(node.op_type, opset)):
        operator, schema = microsoft.look_up(node.op_type, node.domain == microsoft.DOMAIN)
    else:
        require(node.domain in ("", "ai.onnx"), f"operators of the domain {node.domain!r} are not supported")
        require(node.op_type in OPERATORS, "the operator is not supported")
        if opset is None:
            raise Refusal("the model imports no opset for ONNX's own operators")
        operator, schema = OPERATORS[node.op_type], _schema(node.op_type, opset)
    require(schema.min_input <= len(node.input) <= schema.max_input, f"it cannot have {len(node.input)} inputs")
    require(schema.min_output <= len(node.output) <= schema.max_output, f"it cannot have {len(node.output)} outputs")
    return operator, schema


@cache
def _schema(op_type: str, opset: int) -> OpSchema:
    outside = f"opset {opset} is not supported; export the model with an opset from {OLDEST_OPSET} to {NEWEST_OPSET}"
    require(0 < opset <= NEWEST_OPSET, outside)
    require(onnx.defs.has(op_type, opset), f"the operator does not exist in opset {opset}")
    schema = onnx.defs.get_schema(op_type, opset)
    # An older opset will do for the operators that had not changed by the oldest one that we know.
    require(schema.since_version == onnx.defs.get_schema(op_type, max(opset, OLDEST_OPSET)).since_version, outside)
    return schema


def with_defaults(given: Mapping[str, onnx.AttributeProto], schema: OpSchema) -> dict[str, onnx.AttributeProto]:
    defaults = {name: entry.default_value for name, entry in schema.attributes.items() if entry.default_value.type}
    return defaults | dict(given)


def read_attributes(
    given: Mapping[str, onnx.AttributeProto], operator: OperatorSpec, schema: OpSchema
) -> dict[str, Any]:
    declared = schema.attributes
    for name, attribute in given.items():
        require(name in declared and name in operator.allowed, f"attribute {name!r} is not supported")
        expected = declared[name].type.value  # type: ignore[attr-defined]
        require(attribute.type == expected, f"attribute {name!r} has the wrong type")
    for name, entry in declared.items():
        require(name in given or not entry.required, f"attribute {name!r} is missing")
    values = {name: _value(attribute) for name, attribute in with_defaults(given, schema).items()}
    if values.get("auto_pad") == "":  # some converters write that, and runtimes take it so
        values["auto_pad"] = "NOTSET"
    for name, value in values.items():
        choices = operator.allowed.get(name)
        if choices and str(value) not in choices:
            raise Refusal(f"{name}={value!r} is not supported, only {', '.join(choices)}")
    return values


def _value(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == onnx.AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    return onnx.helper.get_attribute_value(attribute)


def check_inputs(inputs: Sequence[Tensor | None], operator: OperatorSpec, schema: OpSchema) -> None:
    formals = schema.inputs
    bound: dict[str, str] = {}
    for index, x in enumerate(inputs):
        formal = formals[min(index, len(formals) - 1)]
        if x is None:
            require(formal.option == OpSchema.FormalParameterOption.Optional, f"input {formal.name!r} is missing")
            continue
        if x.items is not None:
            require(f"seq({_TYPE_STRINGS[x.dtype]})" in formal.types, f"input {formal.name!r} cannot be a sequence")
        elif x.dtype not in operator.types or _TYPE_STRINGS[x.dtype] not in formal.types:
            raise Refusal(f"data type {x.dtype} is not supported for input {formal.name!r}")
        if formal.is_homogeneous and bound.setdefault(formal.type_str, x.dtype) != x.dtype:
            raise Refusal(f"input {formal.name!r} is {x.dtype}, but must be {bound[formal.type_str]} like the others")
