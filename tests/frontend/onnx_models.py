"""Small models for the front end's tests, and their comparison with ONNX Runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from oracle import assert_close, oracle

import tvm_acl_fusion as acl

Arrays = Mapping[str, Any]


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), "float32")


def _array(value: Any) -> np.ndarray:
    """Python's floats become float32, and its integers int64."""
    array = np.asarray(value)
    is_literal = not isinstance(value, np.ndarray | np.generic)
    return array.astype("float32") if is_literal and array.dtype.kind == "f" else array


def build(
    nodes: str | Sequence[onnx.NodeProto],
    inputs: Arrays,
    constants: Arrays | None = None,
    outputs: Sequence[str] = ("y",),
    opset: int = 19,
) -> onnx.ModelProto:
    """A model that takes arrays like `inputs`. `nodes` may be in ONNX's text syntax."""
    if isinstance(nodes, str):
        nodes = onnx.parser.parse_graph(f"g () => () {{ {nodes} }}").node
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(_array(value), name) for name, value in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def free_dimensions(model: onnx.ModelProto, *axes: int) -> onnx.ModelProto:
    for axis in axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    return model


def run(model: Any, inputs: Arrays, target: str = "cpu") -> list[np.ndarray]:
    return acl.InferenceSession(model, target=target).run(None, dict(inputs))


def assert_same(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    """Integers must be equal, and floats agree to 1e-5 of the largest."""
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype
        assert_close(result, wanted, 1e-5)


def check(model: onnx.ModelProto, inputs: Arrays, target: str = "cpu") -> None:
    assert_same(run(model, inputs, target), oracle(model, inputs))
