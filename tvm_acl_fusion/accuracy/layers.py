"""Finds the layers of an ONNX model. A layer is a node, with the activations and data movement that follow it."""

from collections import defaultdict
from collections.abc import Iterable

import onnx

from tvm_acl_fusion.frontend.toposort import node_name

# A quantiser gives their results the range of their inputs, or folds them into the rounding.
_FOLLOWERS = frozenset(
    {
        "Relu",
        "Clip",
        "MaxPool",
        "Reshape",
        "Flatten",
        "Transpose",
        "Squeeze",
        "Unsqueeze",
        "Identity",
        "Resize",
        "Split",
    }
)


class Layers:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._nodes = {node_name(node): node for node in model.graph.node}
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)

    def readers(self, tensor: str) -> list[onnx.NodeProto]:
        return self._readers[tensor]

    def owner(self, tensor: str) -> str | None:
        """The layer whose result this is. Weights, and an input of the model, belong to the first that reads them."""
        node = self._producers.get(tensor)
        while node and node.op_type in _FOLLOWERS and node.input[0] in self._producers:
            node = self._producers[node.input[0]]
        if not node or node.op_type == "Constant":
            node = next(iter(self._readers[tensor]), None)
        return node_name(node) if node else None

    def operator(self, name: str) -> str:
        return str(self._nodes[name].op_type)

    def with_readers(self, names: Iterable[str]) -> set[str]:
        """These layers and the nodes that read their results, each of which would round them."""
        found, waiting = set[str](), [self._nodes[name] for name in names if name in self._nodes]
        while waiting:
            found.add(node_name(node := waiting.pop()))
            for reader in (reader for name in node.output for reader in self._readers[name]):
                found.add(node_name(reader))
                waiting += [reader] * (reader.op_type in _FOLLOWERS)
        return found
