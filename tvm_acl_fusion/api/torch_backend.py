"""The backend of `torch.compile(module, backend="tvm_acl_fusion")`. PyTorch finds it through an entry point."""

import contextlib
import logging
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import get_static_address_type

from tvm_acl_fusion.api.session import InferenceSession
from tvm_acl_fusion.api.variants import VARIANTS_KEPT
from tvm_acl_fusion.errors import InputError

_OPTIONS = ("target", "precision", "records", "threads", "device")
_SAMPLES = 8

log = logging.getLogger("tvm_acl_fusion")


class _WithWeights(torch.nn.Module):
    """Dynamo passes a module's weights as arguments. Here they are buffers, so that they export as constants."""

    def __init__(self, graph: Any, arguments: Sequence[Any], fed: Sequence[int], weights: Sequence[int]) -> None:
        super().__init__()
        self.graph, self._fed, self._weights = graph, fed, weights
        self._others = [None if i in fed or i in weights else x for i, x in enumerate(arguments)]
        for i in weights:
            self.register_buffer(f"weight{i}", arguments[i].detach())

    def forward(self, *inputs: Any) -> Any:
        given = dict(zip(self._fed, inputs, strict=True)) | {i: getattr(self, f"weight{i}") for i in self._weights}
        return self.graph(*(given.get(i, x) for i, x in enumerate(self._others)))


class _Weights:
    """Notices that weights were replaced or changed, since the compiled model holds a copy of them."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._tensors = [x.detach() for x in tensors]  # which keeps their addresses from being reused
        self._state = self.state_of(tensors)
        # A write through `.data` raises no version, so a few values of each are watched too.
        flat = (x.as_strided([x.numel()], [1]) if x.is_contiguous() else x[(0,) * (x.ndim - 1)] for x in self._tensors)
        self._watched = [x[:: max(len(x) // _SAMPLES, 1)].numpy() for x in flat]
        self._values = self._read()

    @staticmethod
    def state_of(tensors: Sequence[Any]) -> list[int]:
        return [0 if x.is_inference() else x._version for x in tensors]

    def _read(self) -> list[bytes]:
        return list(map(np.ndarray.tobytes, self._watched))

    def are_current(self, tensors: Sequence[Any]) -> bool:
        return self.state_of(tensors) == self._state and self._read() == self._values


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


class _CompiledGraph:
    """Compiles at the first call, when Dynamo is no longer tracing, and again for new weights or shapes."""

    def __init__(self, graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._graph, self._options, self._lock = graph, options, threading.Lock()
        tensors = {i: x for i, x in enumerate(example_inputs) if isinstance(x, torch.Tensor)}
        self._weights = [
            i for i, x in tensors.items() if isinstance(x, torch.nn.Parameter) or get_static_address_type(x)
        ]
        self._fed = [i for i in tensors if i not in self._weights]
        self._scalars = [i for i in range(len(example_inputs)) if i not in tensors]
        self._sessions: OrderedDict[object, tuple[_Weights, InferenceSession | None]] = OrderedDict()

    def _compile(self, arguments: Sequence[Any]) -> InferenceSession | None:
        """None for a graph with side effects, such as a batch norm in training, which ONNX cannot express."""
        module = _WithWeights(self._graph, arguments, self._fed, self._weights)
        with _quiet_exporter():
            program = torch.export.export(module, tuple(arguments[i].clone() for i in self._fed)).run_decompositions({})
            effects = program.graph_signature.buffers_to_mutate or program.graph_signature.user_inputs_to_mutate
            (results,) = program.graph.output_node().args
            if effects or not all(isinstance(getattr(x, "meta", {}).get("val"), torch.Tensor) for x in results):
                log.warning("PyTorch runs a graph that changes its inputs or weights, or returns what is no tensor")
                return None
            exported = torch.onnx.export(program, input_names=[f"input{i}" for i in self._fed], verbose=False)
        return InferenceSession(exported, **self._options)

    def _session(self, arguments: Sequence[Any]) -> InferenceSession | None:
        weights = [arguments[i] for i in self._weights]
        shapes, scalars = [arguments[i].shape for i in self._fed], [arguments[i] for i in self._scalars]
        key = (*shapes, *scalars, *(x.data_ptr() for x in weights))  # modules of one class share a graph
        with self._lock:
            known = self._sessions.get(key)
            if not known or (known[1] and not known[0].are_current(weights)):
                known = self._sessions[key] = _Weights(weights), self._compile(arguments)
            self._sessions.move_to_end(key)
            if len(self._sessions) > VARIANTS_KEPT:
                self._sessions.popitem(last=False)
        return known[1]

    def __call__(self, *arguments: Any) -> Any:
        if not (session := self._session(arguments)):
            return self._graph(*arguments)
        given = {f"input{i}": arguments[i].detach().numpy() for i in self._fed}
        return tuple(map(torch.from_numpy, session.run(None, {x.name: given[x.name] for x in session.get_inputs()})))


def compile_graph(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are arguments of `InferenceSession`."""
    if unknown := set(options or ()) - set(_OPTIONS):
        raise InputError(f"the backend has no option {', '.join(sorted(unknown))}; it takes {', '.join(_OPTIONS)}")
    tensors = [x for x in example_inputs if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise InputError("the backend computes no gradients; call the module under torch.no_grad()")
    if any(x.device.type != "cpu" or x.dtype == torch.bfloat16 for x in tensors):
        raise InputError(
            "the backend takes CPU tensors, and none of bfloat16; use its options `target` and `precision`"
        )
    return _CompiledGraph(graph, example_inputs, options or {})
