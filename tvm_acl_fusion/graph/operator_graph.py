"""The operator graph, which is the unit of fusion, and the rules for what it may hold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm_acl_fusion.schedules.ops import MAX_ELEMENTS, Declined, Dequantize, Literal, Node, Quantize, TensorInfo
from tvm_acl_fusion.schedules.ops.kernel import Config, Problem
from tvm_acl_fusion.schedules.registry import Choice

MAX_OPERATORS = 48  # keeps an epilogue, which is unrolled over its tile, quick to compile
MAX_INPUTS = 52  # with an output for each operator, that is within the 1,024 bytes of arguments that OpenCL promises


class Decision(NamedTuple):
    """Whether a fusion across layers is made, and why, worded for the user."""

    kind: str  # chain, prologue, reduction or in place
    fused: bool
    reason: str


@dataclass(frozen=True)
class OperatorGraph:
    """A root operator, and the element-wise operators that follow it in the same kernel."""

    nodes: tuple[Node, ...] = ()
    outputs: tuple[str, ...] = ()  # the tensors that it stores
    choice: Choice | None = None  # set by `select_algorithms`
    tuned: bool = False  # whether a tuning record gave the choice
    forced_method: str | None = None
    forced_link: bool | None = None  # whether it must share a kernel with the step before, or must not
    half_arithmetic: bool = False  # set by `choose_half_types`
    decisions: tuple[Decision, ...] = ()

    def deciding(self, decision: Decision) -> "OperatorGraph":
        return replace(self, decisions=tuple(dict.fromkeys([*self.decisions, decision])))

    @property
    def root(self) -> Node:
        return self.nodes[0]

    @property
    def results(self) -> set[str]:
        return {node.output for node in self.nodes}

    @property
    def inputs(self) -> list[str]:
        """The tensors that it loads, in the order of their first use."""
        results = self.results
        return list(dict.fromkeys(name for node in self.nodes for name in node.tensors if name not in results))

    @property
    def method(self) -> str | None:
        return self.choice.algorithm.method if self.choice else None

    @property
    def config(self) -> Config:
        return self.choice.config if self.choice else None

    def is_quantized(self, tensors: Mapping[str, TensorInfo]) -> bool:
        converts = any(isinstance(node.op, Quantize | Dequantize) for node in self.nodes)
        return converts or any(tensors[name].quantization for name in self.inputs)

    def problem(self, tensors: Mapping[str, TensorInfo]) -> Problem:
        if not self.root.op.is_complex:
            return Problem(None, (), tensors[self.root.output].dense)
        inputs = tuple(tensors[name] for name in self.root.tensors)
        return Problem(self.root.op, inputs, tensors[self.root.output].dense, self.half_arithmetic)

    def check(self, node: Node, tensors: Mapping[str, TensorInfo]) -> TensorInfo | Declined:
        """Returns the output of `node` if it may be appended to this graph, or else the rule that it breaks."""
        if declined := self._check_structure(node):
            return declined
        is_half = any(tensors[name].dtype == "float16" for name in node.tensors)
        scalar = TensorInfo((), "float16" if is_half else "float32")
        inputs = [scalar if isinstance(operand, Literal) else tensors[operand] for operand in node.inputs]
        if any(info.size == 0 for info in inputs):
            return Declined("impossible shapes: a tensor is empty")
        output = node.op.infer(inputs)
        if isinstance(output, Declined):
            return output
        if not output.shape:
            return Declined("impossible shapes: a kernel's output needs at least one axis")
        if any(info.is_too_large for info in (*inputs, output)):
            return Declined(f"too large: a tensor may have {MAX_ELEMENTS:,} elements")
        if self.nodes and output.shape != (space := tensors[self.root.output].shape):
            return Declined(f"a changed execution space: it gives {output.shape}, but the root gives {space}")
        return output

    def check_names(self, node: Node) -> Declined | None:
        if any(node.output in other.tensors for other in (*self.nodes, node)):
            return Declined("a cycle: its output is a tensor that it, or an operator before it, reads")
        if node.output in self.results:
            return Declined("a second writer: another operator gives that tensor already")
        return None

    def _check_structure(self, node: Node) -> Declined | None:
        results, read = self.results, {name for other in (*self.nodes, node) for name in other.tensors}
        if declined := self.check_names(node):
            return declined
        if self.nodes and results.isdisjoint(node.tensors):
            return Declined(f"a second root: it reads nothing that {self.root.op.name} or an operator after it gives")
        if self.nodes and node.op.is_complex:
            if self.root.op.is_complex:
                return Declined(f"a second complex operator: the graph has {self.root.op.name} already")
            return Declined("a second root: a complex operator must come first")
        if len(self.nodes) >= MAX_OPERATORS or len(read - results) >= MAX_INPUTS:
            return Declined(f"too large: a graph holds {MAX_OPERATORS} operators and {MAX_INPUTS} inputs")
        return None
