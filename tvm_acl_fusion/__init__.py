"""Operator fusion for Apache TVM: runs ONNX models on CPUs and OpenCL GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from tvm_acl_fusion.errors import Error, GraphError, InputError, ModelError, RecordsWarning, RpcError, TargetError

if TYPE_CHECKING:
    from tvm_acl_fusion import backend
    from tvm_acl_fusion.accuracy.compare import compare
    from tvm_acl_fusion.accuracy.quantize import quantize
    from tvm_acl_fusion.api.graph_builder import OperatorGraphBuilder as OperatorGraph
    from tvm_acl_fusion.api.pipeline import pipeline
    from tvm_acl_fusion.api.session import InferenceSession
    from tvm_acl_fusion.compiler.model import compile
    from tvm_acl_fusion.graph.workload import Workload
    from tvm_acl_fusion.runtime.compiled import CompiledModel
    from tvm_acl_fusion.tuning.tuner import tune

__all__ = [
    "CompiledModel",
    "Error",
    "GraphError",
    "InferenceSession",
    "InputError",
    "ModelError",
    "OperatorGraph",
    "RecordsWarning",
    "RpcError",
    "TargetError",
    "Workload",
    "backend",
    "compare",
    "compile",
    "pipeline",
    "quantize",
    "tune",
]

# Imported on first use: a compiled model needs neither onnx nor TVM's compiler, and tvm itself imports this package.
_HOMES = {
    "CompiledModel": "runtime.compiled.CompiledModel",
    "InferenceSession": "api.session.InferenceSession",
    "OperatorGraph": "api.graph_builder.OperatorGraphBuilder",
    "Workload": "graph.workload.Workload",
    "compare": "accuracy.compare.compare",
    "compile": "compiler.model.compile",
    "pipeline": "api.pipeline.pipeline",
    "quantize": "accuracy.quantize.quantize",
    "tune": "tuning.tuner.tune",
}


def __getattr__(name: str) -> Any:
    if name == "backend":
        return importlib.import_module(f"{__name__}.backend")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "OperatorGraph":
        importlib.import_module(f"{__name__}.compiler")  # which imports TVM without PyTorch
    module, _, attribute = _HOMES[name].rpartition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
