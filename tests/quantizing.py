"""Small models in narrow types, made as scripts/quantize_models.py makes the large ones."""

import runpy
import tempfile
from pathlib import Path

import onnx

_SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "quantize_models.py"))


def quantized(model, *options):
    with tempfile.TemporaryDirectory() as folder:
        _SCRIPT["quantize"](model, Path(folder) / "model.onnx", *options)
        return onnx.load(Path(folder) / "model.onnx")


def halved(model, keep_io_types=True):
    return _SCRIPT["convert_float_to_float16"](model, keep_io_types=keep_io_types)
