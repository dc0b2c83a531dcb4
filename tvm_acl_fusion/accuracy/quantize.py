"""Quantises a model with ONNX Runtime's quantiser, in the form that our kernels run fastest."""

import contextlib
import copy
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from onnx import version_converter

from tvm_acl_fusion.accuracy.layers import Layers
from tvm_acl_fusion.accuracy.samples import Feeds, read_samples
from tvm_acl_fusion.compiler.options import Progress, quietly
from tvm_acl_fusion.errors import Error, InputError, ModelError, reason_of
from tvm_acl_fusion.frontend.reader import checked_node_names, constants_of, own_precision, read_model, signature
from tvm_acl_fusion.frontend.toposort import node_name
from tvm_acl_fusion.precision import node_names
from tvm_acl_fusion.runtime.compiled import CompiledModel, is_compiled
from tvm_acl_fusion.runtime.files import replacing
from tvm_acl_fusion.validation.oracle import onnx_runtime, onnx_runtime_session

_PER_CHANNEL_OPSET = 13


def is_quantized(model: onnx.ModelProto) -> bool:
    return any("uantize" in x.op_type or x.op_type.startswith(("QLinear", "QGemm")) for x in model.graph.node)


def read_float_model(source: Any) -> onnx.ModelProto:
    if isinstance(source, CompiledModel) or is_compiled(source):
        raise InputError("this needs the float32 ONNX model, which a compiled file does not hold")
    model = read_model(source)
    if is_quantized(model):
        raise InputError("the model is quantised already; give its float32 original")
    return model


@contextlib.contextmanager
def _quantizer_errors() -> Iterator[None]:
    """The quantiser logs its advice through the root logger, and its errors share no base."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"ONNX Runtime cannot quantise the model: {reason_of(error)}") from error
    finally:
        logging.disable(level)


def preprocessed(source: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its constants and batch norms folded and its nodes named, as the quantiser wants it."""
    model, runtime = copy.deepcopy(source), onnx_runtime()
    for node in model.graph.node:
        node.name = node_name(node)
    constants = constants_of(model)
    inputs = [value for value in model.graph.input if value.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    with _quantizer_errors(), tempfile.TemporaryDirectory() as folder:
        if any(x.version < _PER_CHANNEL_OPSET for x in model.opset_import if x.domain in ("", "ai.onnx")):
            model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        options = runtime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = (
            runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
            4,
        )
        options.optimized_model_filepath = f"{folder}/model.onnx"
        onnx_runtime_session(model.SerializeToString(), options)
        model = onnx.load(options.optimized_model_filepath)
    used = {node.domain for node in model.graph.node} | {"", "ai.onnx"}
    opsets = [x for x in model.opset_import if x.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    return model


def _kept_nodes(source: onnx.ModelProto, model: onnx.ModelProto, names: Iterable[str]) -> set[str]:
    """A node that the preprocessing folded away, such as a batch norm, stands for the layer that took it in."""
    layers, results = Layers(model), {node_name(node): node.output[0] for node in source.graph.node}
    present = {node_name(node) for node in model.graph.node}
    names = checked_node_names(names, source, model)
    return layers.with_readers(x if x in present else layers.owner(results.get(x, "")) or x for x in names)


def quantize(
    model: Any,
    calibration: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    keep_fp32: Iterable[str] = (),
    progress: Progress = quietly,
) -> onnx.ModelProto:
    """Returns the int8 model, and saves it if `output` is given.

    It is in QDQ form, with unsigned activations and with signed weights that have a scale for each channel.
    `calibration` is an .npz or .npy file, a folder of them, an array, or an iterable of arrays or of feeds.
    The nodes that `keep_fp32` names keep their weights and results in float32.
    """
    progress("Reading the model")
    source = read_float_model(model)
    if own_precision(source) != "fp32":
        raise InputError("the model's weights are float16; give its float32 original")
    if output and isinstance(model, str | os.PathLike) and os.path.exists(output) and os.path.samefile(model, output):
        raise InputError(f"will not write over {output}, which is the float32 model; choose another name")
    samples = read_samples(calibration, signature(source).inputs)
    waiting = [next(samples)]  # so that wrong inputs are refused at once
    ready, count = preprocessed(source), 0
    kept = _kept_nodes(source, ready, node_names(keep_fp32))

    def next_feeds() -> Feeds | None:
        nonlocal count
        progress(f"Calibrating: {count} inputs")
        count += 1
        return waiting.pop() if waiting else next(samples, None)

    from onnxruntime import quantization

    with _quantizer_errors(), tempfile.TemporaryDirectory() as folder:
        onnx.save(ready, path := Path(folder, "model.onnx"))
        quantization.quantize_static(
            path,
            path.with_name("int8.onnx"),
            SimpleNamespace(get_next=next_feeds),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_exclude=sorted(kept),
        )
        result = onnx.load(path.with_name("int8.onnx"))
    if output:
        with replacing(output) as file:
            file.write(result.SerializeToString())
    return result
