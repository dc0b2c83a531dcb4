"""Makes int8 or half-precision copies of float32 ONNX models, for the benchmark and the model check.

    python scripts/quantize_models.py --folder models/int8 models/resnet18.onnx
    python scripts/quantize_models.py --folder models/fp16 --form fp16 models/resnet18.onnx

The int8 forms come from ONNX Runtime's `quantize_static`, calibrated on seeded random inputs like those of the
checks. They test an engine; for accuracy on pictures, calibrate on pictures.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

FORMS = {"qdq": quantization.QuantFormat.QDQ, "qoperator": quantization.QuantFormat.QOperator}
TYPES = {"int8": quantization.QuantType.QInt8, "uint8": quantization.QuantType.QUInt8}


class Calibration(quantization.CalibrationDataReader):
    """A few seeded normal inputs. A size that the model leaves open is 1."""

    def __init__(self, model: onnx.ModelProto, count: int = 4) -> None:
        random = np.random.default_rng(1)
        weights = {tensor.name for tensor in model.graph.initializer}
        shapes = {
            entry.name: [size.dim_value or 1 for size in entry.type.tensor_type.shape.dim]
            for entry in model.graph.input
            if entry.name not in weights
        }
        self.feeds = (
            {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(count)
        )

    def get_next(self) -> Any:
        return next(self.feeds, None)


def quantize(
    model: onnx.ModelProto,
    path: Path,
    form: str = "qdq",
    activations: str = "uint8",
    weights: str = "int8",
    per_channel: bool = True,
) -> None:
    quantization.quantize_static(
        model,
        path,
        Calibration(model),
        quant_format=FORMS[form],
        per_channel=per_channel,
        activation_type=TYPES[activations],
        weight_type=TYPES[weights],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--folder", type=Path, required=True, help="where the copies go, under the same names")
    parser.add_argument("--form", choices=[*FORMS, "fp16"], default="qdq")
    parser.add_argument("--activations", choices=TYPES, default="uint8")
    parser.add_argument("--weights", choices=TYPES, default="int8")
    parser.add_argument("--per-tensor", action="store_true", help="one scale for a layer's weights, not one a channel")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for source in arguments.models:
        path = arguments.folder / source.name
        if path.resolve() == source.resolve():
            parser.error(f"the copy would replace {source}; choose another --folder")
        model = onnx.load(source)
        if arguments.form == "fp16":
            onnx.save(convert_float_to_float16(model, keep_io_types=True), path)
        else:
            quantize(model, path, arguments.form, arguments.activations, arguments.weights, not arguments.per_tensor)
        print(path)


if __name__ == "__main__":
    main()
