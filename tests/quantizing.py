"""Small models in narrow types, in each form that ONNX Runtime's tools write."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

FORMS = {"qdq": quantization.QuantFormat.QDQ, "qoperator": quantization.QuantFormat.QOperator}
TYPES = {"int8": quantization.QuantType.QInt8, "uint8": quantization.QuantType.QUInt8}


def quantized(model, form="qdq", activations="uint8", weights="int8", per_channel=True):
    """Calibrated on four seeded inputs. A size that the model leaves open is 1."""
    random, constants = np.random.default_rng(1), {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    shapes = {x.name: [size.dim_value or 1 for size in x.type.tensor_type.shape.dim] for x in inputs}
    feeds = ({name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(4))
    with tempfile.TemporaryDirectory() as folder:
        quantization.quantize_static(
            model,
            path := Path(folder) / "model.onnx",
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=FORMS[form],
            per_channel=per_channel,
            activation_type=TYPES[activations],
            weight_type=TYPES[weights],
        )
        return onnx.load(path)


def halved(model, keep_io_types=True):
    return convert_float_to_float16(model, keep_io_types=keep_io_types)
