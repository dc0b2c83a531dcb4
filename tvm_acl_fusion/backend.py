"""ONNX's backend interface, for its conformance suite and for the tools that are written against it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import tvm_acl_fusion as acl
from tvm_acl_fusion.errors import InputError, TargetError


class PreparedModel(base.BackendRep):
    def __init__(self, session: "acl.InferenceSession") -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes one array, arrays in the model's order, or arrays by name. Outputs go by position or name."""
        if not isinstance(inputs, Mapping):
            names = [spec.name for spec in self.session.get_inputs()]
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, {names}, but {len(arrays)} are given")
            inputs = dict(zip(names, arrays, strict=True))
        results = self.session.run(None, {name: np.asarray(value) for name, value in inputs.items()})
        return base.namedtupledict("Outputs", [spec.name for spec in self.session.get_outputs()])(*results)


class Backend(base.Backend):
    """Its one device is `CPU`. Keywords go to `InferenceSession`, so `target="opencl"` reaches a GPU."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise TargetError(f"unknown device {device!r}: use 'CPU', with target='opencl' for a GPU")
        # ONNX's test runner passes its tolerances along.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(acl.InferenceSession(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on arrays for its inputs, in the opset `opset_version` or the newest."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [
                onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in arrays.items()
            ],
            [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = onnx.helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)


# ONNX's tools take a module with these names as readily as a class.
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
