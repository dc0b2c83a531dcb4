"""Reads an ONNX model, and what it declares about its inputs and outputs."""

import difflib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import external_data_helper

from tvm_acl_fusion.errors import InputError, ModelError
from tvm_acl_fusion.frontend import dtypes
from tvm_acl_fusion.frontend.limits import Refusal
from tvm_acl_fusion.frontend.sizes import checked_shape
from tvm_acl_fusion.frontend.toposort import node_name
from tvm_acl_fusion.runtime.signature import ModelMetadata, Shapes, Signature, TensorSpec

_EXPORT_AGAIN = "it is truncated, damaged or in another format; export or download it again"


def read_model(source: Any, before_external_data: Callable[[set[str]], object] = set) -> onnx.ModelProto:
    """The model with its external data. A `ModelProto` is returned as it is, and never changed later.

    `before_external_data` is called with the locations of that data.
    """
    source = getattr(source, "model_proto", source)  # of the ONNXProgram that `torch.onnx.export` returns
    if isinstance(source, onnx.ModelProto):
        model, label = source, "the ModelProto"
    elif isinstance(source, bytes):
        model, label = _parse(source, "the data"), "the data"
    elif isinstance(source, str | os.PathLike):
        label = os.fspath(source)
        model = _read_file(label, before_external_data)
    else:
        raise InputError(f"a model is a path, bytes, an onnx.ModelProto or an ONNXProgram, not {type(source).__name__}")
    if not (model.graph.output and model.opset_import):
        raise ModelError(f"{label} is not a whole ONNX model: {_EXPORT_AGAIN}")
    return model


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise ModelError(f"{label} is not an ONNX model: {_EXPORT_AGAIN}") from None


def _read_file(path: str, before_external_data: Callable[[set[str]], object]) -> onnx.ModelProto:
    try:
        with open(path, "rb") as file:
            model = _parse(file.read(), path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path") from None
    tensors = filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model))
    before_external_data({x.value for tensor in tensors for x in tensor.external_data if x.key == "location"})
    try:
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    except (OSError, ValueError, TypeError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"cannot read the external data of {path}: {error}; keep the data file, whole, beside the model"
        ) from None
    return model


def constants_of(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The main graph's initializers and constant tensors, by name."""
    nodes = [node for node in model.graph.node if node.op_type == "Constant" and node.output]
    literals = {node.output[0]: entry.t for node in nodes for entry in node.attribute if entry.name == "value"}
    return {tensor.name: tensor for tensor in model.graph.initializer} | literals


def checked_node_names(names: Iterable[str], *models: onnx.ModelProto) -> tuple[str, ...]:
    """The nodes of `keep_fp32`, each of which one of the models must have. A node with no name has its output's."""
    known = {node_name(node) for model in models for node in model.graph.node}
    names = tuple(names)
    for name in (name for name in names if name not in known):
        close = difflib.get_close_matches(name, known, n=3)
        hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise InputError(f"the model has no node {name!r} to keep in fp32{hint}")
    return names


def own_precision(model: onnx.ModelProto) -> str:
    """fp16 if most weights of convs and matmuls are stored so. Converters leave some in float32."""
    products = [node for node in model.graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")]
    names = {name for node in products for name in node.input[:2]}
    weights = [tensor for name, tensor in constants_of(model).items() if name in names]
    halves, singles = (
        sum(math.prod(tensor.dims) for tensor in weights if tensor.data_type == kind)
        for kind in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
    )
    return "fp16" if halves > singles else "fp32"


def overridable_inputs(model: onnx.ModelProto) -> tuple[TensorSpec, ...]:
    """The inputs that have an initializer."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return tuple(_declared(value, "input") for value in model.graph.input if value.name in constants)


def tensor_outputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Leaves out sequences and maps, unless there is nothing else."""
    tensors = [value for value in model.graph.output if value.type.WhichOneof("value") in ("tensor_type", None)]
    return tensors or list(model.graph.output)


def signature(model: onnx.ModelProto, shapes: Shapes | None = None) -> Signature:
    """The inputs and outputs as the model declares them, and as far as `shapes` fixes them.

    An input with an initializer is a constant, unless `shapes` names it.
    """
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}.difference(shapes or ())
    inputs = tuple(_declared(value, "input") for value in graph.input if value.name not in constants)
    if len({spec.name for spec in inputs}) < len(inputs):
        raise ModelError("the model is invalid: two of its inputs have the same name")
    outputs = tuple(_declared(value, "output") for value in tensor_outputs(model))
    return Signature(with_shapes(inputs, shapes or {}), outputs, metadata=_metadata(model))


def _metadata(model: onnx.ModelProto) -> ModelMetadata:
    def text(value: str | bytes) -> str:  # protobuf gives bytes for a string that is no UTF-8
        return value if isinstance(value, str) else value.decode(errors="replace")

    return ModelMetadata(
        producer_name=text(model.producer_name),
        graph_name=text(model.graph.name),
        graph_description=text(model.graph.doc_string),
        domain=text(model.domain),
        description=text(model.doc_string),
        version=model.model_version,
        custom_metadata_map={text(entry.key): text(entry.value) for entry in model.metadata_props},
    )


def _declared(value: onnx.ValueInfoProto, role: str) -> TensorSpec:
    # Protobuf hands over bytes for a string that is not UTF-8.
    if not value.name or not isinstance(value.name, str):
        raise ModelError(f"the model is invalid: the name of an {role} is {value.name!r}")
    kind = value.type.WhichOneof("value")
    if kind not in ("tensor_type", None):
        raise ModelError(f"{role} {value.name!r} is of {kind.replace('_', ' ')}, and only tensors are supported")
    tensor = value.type.tensor_type
    shape = tuple(_dimension(size) for size in tensor.shape.dim) if tensor.HasField("shape") else None
    return TensorSpec(value.name, shape, dtypes.NAMES.get(tensor.elem_type, "undefined"))


def _dimension(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None  # Paddle writes -1
    return str(size.dim_param) or None


def with_shapes(inputs: Sequence[TensorSpec], shapes: Shapes) -> tuple[TensorSpec, ...]:
    """The inputs with the sizes that the user gives. None and −1 leave a dimension as it is declared."""
    names = [spec.name for spec in inputs]
    for name in shapes:
        if name not in names:
            raise InputError(f"a shape is given for {name!r}, but the model's inputs are {names}")
    return tuple(_with_shape(spec, shapes.get(spec.name)) for spec in inputs)


def _with_shape(spec: TensorSpec, given: Sequence[int | None] | None) -> TensorSpec:
    shape: Any = spec.shape
    if given is not None:
        if not hasattr(given, "__len__") or not all(size is None or isinstance(size, Integral) for size in given):
            raise InputError(f"the shape of input {spec.name!r} must be a sequence of integers, not {given!r}")
        declared = (None,) * len(given) if spec.shape is None else spec.shape
        shape = tuple(old if new in (None, -1) else int(new or 0) for old, new in zip(declared, given, strict=False))
        if len(given) != len(declared) or not spec.accepts(shape):
            raise InputError(f"input {spec.name!r} must have the shape {spec.shape_text}, not {list(given)}")
    try:
        checked_shape([size if isinstance(size, int) else 1 for size in shape or ()])
    except Refusal as refusal:
        raise InputError(f"input {spec.name!r}: {refusal}") from None
    return replace(spec, shape=shape)
