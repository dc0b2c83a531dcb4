"""Computes reference outputs with ONNX Runtime, and the tolerance for each."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_acl_fusion.errors import ModelError, reason_of
from tvm_acl_fusion.frontend.reader import constants_of
from tvm_acl_fusion.precision import LIMITS
from tvm_acl_fusion.runtime.metrics import relative_error

Arrays = Mapping[str, np.ndarray]

_PERTURBATION = "tvm_acl_fusion.perturbation"
# Well past the error of a float32 sum, and yet at most 1/128 of a quantisation step.
_PERTURBATIONS = (2**-16, -(2**-16), 2**-15, -(2**-15))
_MARGIN = 2  # the largest of a few random errors is no bound on the next


def onnx_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the user's model must not be reported to anyone
    import onnxruntime

    return onnxruntime


def onnx_runtime_session(model: Any, options: Any) -> Any:
    """From the class's own module, because a user may have put ours in the place of `onnxruntime.InferenceSession`."""
    session = onnx_runtime().capi.onnxruntime_inference_collection.InferenceSession
    return session(model, options, providers=["CPUExecutionProvider"])


class Oracle:
    """Runs a model in ONNX Runtime, with its graph optimisations off unless `optimised`."""

    def __init__(self, model: onnx.ModelProto | os.PathLike[str], optimised: bool = False, threads: int = 0) -> None:
        onnxruntime = onnx_runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        if not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        try:
            source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
            self._session = onnx_runtime_session(source, options)
        except Exception as error:  # its errors share no base of their own
            raise ModelError(f"ONNX Runtime cannot open the model to check it: {reason_of(error)}") from None

    def run(self, names: Sequence[str], feeds: Arrays) -> dict[str, Any]:
        """With no names, it computes all outputs and returns none."""
        try:
            return dict(zip(names, self._session.run(list(names), dict(feeds)), strict=False))
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot run the model to check it: {reason_of(error)}") from None


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the `relative_error`, but compares 8-bit quantised values as numbers instead of exactly."""
    if actual.dtype == expected.dtype and expected.dtype in (np.int8, np.uint8):
        return relative_error(actual.astype(np.float32), expected.astype(np.float32))
    return relative_error(actual, expected)


def _with_perturbed_scales(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Returns the model with an extra input that multiplies a scale of each quantising node, or None if it has none."""
    scales = {name for name, tensor in constants_of(model).items() if tensor.data_type == onnx.TensorProto.FLOAT}
    rounding = {
        index: position
        for index, node in enumerate(model.graph.node)
        if node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm"))
        and (position := next((i for i, name in enumerate(node.input) if name in scales), None)) is not None
    }
    dynamic = [index for index, node in enumerate(model.graph.node) if node.op_type.startswith("DynamicQuantize")]
    if not (rounding or dynamic):
        return None
    perturbed = onnx.ModelProto()
    perturbed.CopyFrom(model)
    for index, position in rounding.items():
        inputs = perturbed.graph.node[index].input
        perturbed.graph.node.append(
            helper.make_node("Mul", [inputs[position], _PERTURBATION], [f"{_PERTURBATION}{index}"])
        )
        inputs[position] = f"{_PERTURBATION}{index}"
    for index in dynamic:  # its scale follows its input, so each value gets a factor of its own
        inputs, names = perturbed.graph.node[index].input, [f"{_PERTURBATION}{index}.{nth}" for nth in range(5)]
        steps = {
            "Mul": [inputs[0], names[0]],
            "Cos": [names[1]],
            "Pow": [_PERTURBATION, names[2]],
            "Div": [inputs[0], names[3]],
        }
        perturbed.graph.node.append(
            helper.make_node("Constant", [], names[:1], value=numpy_helper.from_array(np.array(1e4, np.float32)))
        )
        perturbed.graph.node.extend(
            helper.make_node(kind, steps[kind], [name]) for kind, name in zip(steps, names[1:], strict=True)
        )
        inputs[0] = names[-1]
    perturbed.graph.input.append(helper.make_tensor_value_info(_PERTURBATION, onnx.TensorProto.FLOAT, ()))
    return perturbed


def _quantization_step(model: onnx.ModelProto, name: str, output: np.ndarray) -> float:
    """Returns the distance between adjacent values of a quantised output, and 0 for any other output."""
    if output.dtype in (np.int8, np.uint8):
        return 1
    constants = constants_of(model)
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and name in node.output and node.input[1] in constants:
            return float(numpy_helper.to_array(constants[node.input[1]]).max(initial=0))
    return 0


def limits(model: onnx.ModelProto, precision: str, feeds: Arrays, expected: Arrays) -> dict[str, float]:
    """Returns for each output the largest `error_of` that a correct result may have.

    In a quantised model a value near a tie may round either way, and that one step moves others past their ties in
    each later layer. How far this spreads depends on the model, so the oracle measures it, by rounding the values near
    ties the other way. Its optimised run would not do: in QOperator form that has the same kernels and results.
    """
    # Two correct float16 results may be one or two ULPs apart.
    found = {name: max(LIMITS[precision], 2e-3 if y.dtype == np.float16 else 0) for name, y in expected.items()}
    if (perturbed := _with_perturbed_scales(model)) is None:
        return found
    oracle = Oracle(perturbed)
    factors = [np.array(1 + x, np.float32) for x in (0, *_PERTURBATIONS)]
    first, *others = (oracle.run(list(expected), {**feeds, _PERTURBATION: factor}) for factor in factors)
    for name, y in expected.items():
        spread = max((error for run in others if (error := error_of(run[name], first[name])) < np.inf), default=0)
        largest = float(np.abs(y.astype(np.float64)).max(initial=0))
        found[name] += max(_MARGIN * spread, _quantization_step(model, name, y) / largest if largest else 0)
    return found
