"""Writes a plain float32 ONNX classifier, such as a ResNet or MobileNetV2, as a .tflite file, without TensorFlow.

    python -m estimates.tflite MODEL.onnx OUTPUT.tflite fp32|fp16|int8

It needs LiteRT's schema. int8 is calibrated on the same inputs as our file.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from engines import calibration_feeds
from onnx import helper, numpy_helper

from estimates.rivals import UNSUPPORTED, Unsupported
from tvm_acl_fusion.frontend.reader import constants_of
from tvm_acl_fusion.validation.oracle import Oracle

ACTIVATIONS = {"Relu": schema.ActivationFunctionType.RELU, "Clip": schema.ActivationFunctionType.RELU6}


class File:
    """A .tflite file of one subgraph. Tensors are known by their numbers."""

    def __init__(self) -> None:
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []

    def buffer(self, data: bytes) -> int:
        self.model.buffers.append(buffer := schema.BufferT())
        buffer.data = np.frombuffer(data, np.uint8)
        return len(self.model.buffers) - 1

    def tensor(self, shape: Sequence[int], dtype: str = "float32", quantization: Any = None, buffer: int = 0) -> int:
        tensor, number = schema.TensorT(), len(self.graph.tensors)
        tensor.name, tensor.shape, tensor.type = f"t{number}", list(shape), getattr(schema.TensorType, dtype.upper())
        tensor.quantization, tensor.buffer = quantization, buffer
        self.graph.tensors.append(tensor)
        return number

    def constant(self, values: Any, dtype: str, quantization: Any = None) -> int:
        array = np.ascontiguousarray(values, dtype)
        return self.tensor(array.shape, dtype, quantization, self.buffer(array.tobytes()))

    def like(self, source: int, shape: Sequence[int]) -> int:
        quantization = self.graph.tensors[source].quantization
        return self.tensor(shape, "int8" if quantization else "float32", quantization)

    def operator(self, name: str, inputs: Sequence[int], output: int, options: str = "", **fields: Any) -> int:
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        operator.opcodeIndex, operator.inputs, operator.outputs = len(self.model.operatorCodes), list(inputs), [output]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")(**fields)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return output

    def allow_half_arithmetic(self) -> None:
        self.model.metadata = [note := schema.MetadataT()]
        note.name, note.buffer = "reduced_precision_support", self.buffer(b"fp16accfp16")

    def to_bytes(self) -> bytes:
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def _quantization(scales: Any, zero_point: int = 0, axis: int = 0) -> Any:
    parameters = schema.QuantizationParametersT()
    parameters.scale, parameters.quantizedDimension = np.ravel(scales).tolist(), axis
    parameters.zeroPoint = [zero_point] * len(parameters.scale)
    return parameters


def _calibrate(model: onnx.ModelProto, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The values of the input and of each named tensor, with the calibration inputs along a new first axis."""
    present = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    oracle = Oracle(model)
    runs = [
        feeds | oracle.run(names, feeds)
        for feeds in calibration_feeds(
            model.graph.input[0].name, [size.dim_value or 1 for size in model.graph.input[0].type.tensor_type.shape.dim]
        )
    ]
    return {name: np.stack([run[name] for run in runs]) for name in runs[0]}


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Converter:
    """Each operator is taken in the form that those networks have. The estimate's error column shows any other."""

    def __init__(self, model: onnx.ModelProto, arithmetic: str) -> None:
        self.arithmetic, self.file = arithmetic, File()
        self.constants = {name: numpy_helper.to_array(tensor) for name, tensor in constants_of(model).items()}
        for node in model.graph.node:
            if node.op_type == "Identity" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
        self.nodes = [node for node in model.graph.node if node.output[0] not in self.constants]
        self.writers = {
            "Conv": self._conv,
            "Gemm": self._gemm,
            "Add": self._add,
            "MaxPool": self._max_pool,
            **dict.fromkeys(["GlobalAveragePool", "ReduceMean"], self._mean),
            **dict.fromkeys(["Flatten", "Reshape"], lambda node, source, *_: source),  # the mean is flat already
        }
        if unknown := {node.op_type for node in self.nodes} - {*self.writers, *ACTIVATIONS}:
            raise Unsupported(f"our converter to .tflite lacks {', '.join(sorted(unknown))}")
        if not all(size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim):
            raise Unsupported("our converter to .tflite lacks free dimensions")
        self.input, self.output = model.graph.input[0].name, model.graph.output[0].name
        self.values = _calibrate(model, [node.output[0] for node in self.nodes])
        self.tensors: dict[str, int] = {}

    def convert(self) -> bytes:
        file, is_int8 = self.file, self.arithmetic == "int8"
        source = file.tensor(self._shape(self.input))
        self.tensors[self.input] = file.operator("QUANTIZE", [source], self._result(self.input)) if is_int8 else source
        activations = {node.input[0]: node for node in self.nodes if node.op_type in ACTIVATIONS}
        for node in self.nodes:
            if node.op_type not in ACTIVATIONS:
                last = activations.get(node.output[0], node)
                name, activation = last.output[0], ACTIVATIONS.get(last.op_type, schema.ActivationFunctionType.NONE)
                self.tensors[name] = self.writers[node.op_type](node, self.tensors[node.input[0]], name, activation)
        result = self.tensors[self.output]
        if is_int8:
            result = file.operator("DEQUANTIZE", [result], file.tensor(self._shape(self.output)))
        if self.arithmetic == "fp16":
            file.allow_half_arithmetic()
        file.graph.inputs, file.graph.outputs = [source], [result]
        return file.to_bytes()

    def _shape(self, name: str) -> tuple[int, ...]:
        batch, channels, *image = self.values[name].shape[1:]
        return batch, *image, channels

    def _result(self, name: str, shape: Sequence[int] = ()) -> int:
        shape = shape or self._shape(name)
        if self.arithmetic != "int8":
            return self.file.tensor(shape)
        low, high = min(float(self.values[name].min()), 0), max(float(self.values[name].max()), 1e-20)
        scale = (high - low) / 255
        return self.file.tensor(shape, "int8", _quantization(scale, round(-128 - low / scale)))

    def _parameters(self, source: int, weights: np.ndarray, bias: np.ndarray, axis: int) -> list[int]:
        """`axis` is that of the weights' output channels."""
        file = self.file
        if self.arithmetic == "fp32":
            return [file.constant(x, "float32") for x in (weights, bias)]
        if self.arithmetic == "fp16":
            halves = [(file.constant(x, "float16"), file.tensor(x.shape)) for x in (weights, bias)]
            return [file.operator("DEQUANTIZE", [half], widened) for half, widened in halves]
        others = tuple(i for i in range(weights.ndim) if i != axis)
        scales = np.abs(weights).max(others, keepdims=True) / 127 + 1e-12
        bias_scales = scales.ravel() * file.graph.tensors[source].quantization.scale[0]
        return [
            file.constant(np.round(weights / scales), "int8", _quantization(scales, axis=axis)),
            file.constant(np.round(bias / bias_scales), "int32", _quantization(bias_scales)),
        ]

    def _window(self, node: onnx.NodeProto, source: int) -> tuple[int, dict[str, int]]:
        """ONNX pads evenly, which SAME does not with a stride. XNNPACK fuses the PAD into a conv."""
        attributes = _attributes(node)
        pad, stride = attributes.get("pads", [0])[0], attributes.get("strides", [1])[0]
        padding = schema.Padding.SAME if pad and stride == 1 else schema.Padding.VALID
        if pad and stride > 1:
            batch, height, width, channels = self.file.graph.tensors[source].shape
            amounts = self.file.constant([[0, 0], [pad, pad], [pad, pad], [0, 0]], "int32")
            padded = self.file.like(source, (batch, height + 2 * pad, width + 2 * pad, channels))
            source = self.file.operator("PAD", [source, amounts], padded, "PadOptions")
        return source, {"padding": padding, "strideW": stride, "strideH": stride}

    def _conv(self, node: onnx.NodeProto, source: int, name: str, activation: int) -> int:
        weights, bias = (self.constants[x] for x in node.input[1:])
        source, fields = self._window(node, source)
        fields["fusedActivationFunction"], result = activation, self._result(name)
        if _attributes(node).get("group", 1) == 1:
            inputs = [source, *self._parameters(source, weights.transpose(0, 2, 3, 1), bias, 0)]
            return self.file.operator("CONV_2D", inputs, result, "Conv2DOptions", **fields)
        if weights.shape[1] > 1:
            raise Unsupported("our converter to .tflite lacks grouped convs")
        inputs = [source, *self._parameters(source, weights.transpose(1, 2, 3, 0), bias, 3)]
        fields["depthMultiplier"] = 1
        return self.file.operator("DEPTHWISE_CONV_2D", inputs, result, "DepthwiseConv2DOptions", **fields)

    def _gemm(self, node: onnx.NodeProto, source: int, name: str, activation: int) -> int:
        weights, bias = (self.constants[x] for x in node.input[1:])
        inputs, result = [source, *self._parameters(source, weights, bias, 0)], self._result(name)
        fields = {"fusedActivationFunction": activation}
        return self.file.operator("FULLY_CONNECTED", inputs, result, "FullyConnectedOptions", **fields)

    def _add(self, node: onnx.NodeProto, source: int, name: str, activation: int) -> int:
        inputs = [source, self.tensors[node.input[1]]]
        return self.file.operator("ADD", inputs, self._result(name), "AddOptions", fusedActivationFunction=activation)

    def _max_pool(self, node: onnx.NodeProto, source: int, name: str, activation: int) -> int:
        """It follows a ReLU, so zeros pad it properly."""
        source, fields = self._window(node, source)
        fields["filterHeight"], fields["filterWidth"] = _attributes(node)["kernel_shape"]
        result = self.file.like(source, self._shape(name))
        return self.file.operator("MAX_POOL_2D", [source], result, "Pool2DOptions", **fields)

    def _mean(self, node: onnx.NodeProto, source: int, name: str, activation: int) -> int:
        shape = self._shape(name)
        inputs = [source, self.file.constant([1, 2], "int32")]
        return self.file.operator("MEAN", inputs, self._result(name, (shape[0], shape[-1])), "ReducerOptions")


def main(source: str, result: str, arithmetic: str) -> None:
    try:
        Path(result).write_bytes(Converter(onnx.load(source), arithmetic).convert())
    except Unsupported as reason:
        print(reason)
        sys.exit(UNSUPPORTED)


if __name__ == "__main__":
    main(*sys.argv[1:])
