"""Finds matmul → element-wise operators → softmax → matmul, and makes it one root that reads its operands in place."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm_acl_fusion.graph.epilogue import lower_steps
from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback, FusedGraph, Step, TensorTable
from tvm_acl_fusion.graph.fusion import remove_dead_code
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.graph.views import moved
from tvm_acl_fusion.relay_patterns.blocks import data_of, is_constant, is_output, op_name
from tvm_acl_fusion.relay_patterns.canonical_forms import RESHAPES
from tvm_acl_fusion.relay_patterns.partition import info_of
from tvm_acl_fusion.schedules.ops import Attention, Elementwise, Literal, MatMul, Node, Shape, Softmax
from tvm_acl_fusion.schedules.ops.scatter import Scatter

_MOST_STEPS = 12


class _View(NamedTuple):
    """A tensor is `scale` times these elements of a buffer."""

    buffer: Buffer
    layout: Scatter
    scale: float = 1.0


def _is_reshape(step: Step | None) -> bool:
    return isinstance(step, Fallback) and step.source.is_movement and op_name(step.source.binding.value) in RESHAPES


class _Matcher:
    """For a graph whose groups have one node each."""

    def __init__(self, graph: FusedGraph) -> None:
        self.graph, self.table = graph, TensorTable(graph)
        self.writers = {buffer: step for step in graph.steps for buffer in graph.writes(step)}
        self.readers = defaultdict[Buffer, list[Step]](list)
        for step in graph.steps:
            for buffer in dict.fromkeys(graph.reads(step)):
                self.readers[buffer].append(step)

    def _only_reader(self, buffer: Buffer) -> Step | None:
        return self.readers[buffer][0] if len(self.readers[buffer]) == 1 and not is_output(buffer.value) else None

    def _number(self, operand: str | Literal) -> float | None:
        if isinstance(operand, Literal):
            return operand.value
        value = self.graph.buffers[operand].value
        return float(data_of(value).item()) if is_constant(value) and self.graph.tensors[operand].size == 1 else None

    def _scaled(self, node: Node) -> tuple[str, float] | None:
        """The tensor and the factor, if the node multiplies or divides by a moderate number."""
        orders = {"mul": [node.inputs, node.inputs[::-1]], "div": [node.inputs]}.get(node.op.name, [])
        for x, other in orders:
            number = self._number(other)
            is_whole = isinstance(x, str) and self.graph.tensors[x] == self.graph.tensors[node.output]
            if isinstance(x, str) and is_whole and number and 2**-20 < abs(number) < 2**20:
                return x, number if node.op.name == "mul" else 1 / number
        return None

    def _views(self, buffer: Buffer, may_scale: bool) -> Iterator[_View]:
        """The ways to read the tensor in a buffer, the one that skips the most steps first."""
        step = self.writers.get(buffer)
        if isinstance(step, Fallback) and step.source.is_movement:
            for view in self._views(step.inputs[0], may_scale):
                yield from [view._replace(layout=layout)] if (layout := moved(view.layout, step.source)) else []
        elif isinstance(step, OperatorGraph) and may_scale and (scaled := self._scaled(step.root)):
            views = self._views(self.graph.buffers[scaled[0]], may_scale)
            yield from (view._replace(scale=view.scale * scaled[1]) for view in views)
        if not (info := info_of(buffer.value)).is_too_large:
            yield _View(buffer, info.layout)

    def _operand(self, name: str, own: Shape, batch: Shape, axis: int, may_scale: bool) -> _View | None:
        """An operand of a matmul with its `own` batch. Along `axis` it is read in vectors."""
        matrix, views = self.graph.tensors[name].shape[-2:], []
        for view in self._views(self.graph.buffers[name], may_scale):
            layout = view.layout.broadcast((*own, *matrix)).before_reshape((*batch, *matrix))
            views += [view._replace(layout=layout)] if layout and len(layout.axes[axis]) <= 1 else []
        return min(views, key=lambda view: any(x != 1 for _, x in view.layout.axes[axis]), default=None)

    def _before(self, buffer: Buffer, shape: Shape, limit: int = _MOST_STEPS) -> list[Node] | None:
        """The matmul and the element-wise nodes that give the scores in this buffer, which nothing else may read."""
        step, own = self.writers.get(buffer), info_of(buffer.value).shape
        if (
            not (step and limit and self._only_reader(buffer))
            or own[-2:] != shape[-2:]
            or math.prod(own) != math.prod(shape)
        ):
            return None
        if isinstance(step, Fallback):
            return self._before(step.inputs[0], shape, limit - 1) if _is_reshape(step) else None
        if isinstance(step.root.op, MatMul):
            return [step.root]
        if not isinstance(step.root.op, Elementwise) or self.graph.tensors[step.root.output].dtype != "float32":
            return None
        paths = (self._before(source, shape, limit - 1) for source in self.graph.reads(step))
        return next(([*path, step.root] for path in paths if path), None)

    def _cleared(self, buffer: Buffer) -> list[Node]:
        """The nodes of where(p ≠ p, 0, p), if they are all that read p."""
        nodes = [step.root for step in self.readers[buffer] if isinstance(step, OperatorGraph)]
        if (
            is_output(buffer.value)
            or len(self.readers[buffer]) != 2
            or [x.op.name for x in nodes] != ["not_equal", "where"]
        ):
            return []
        (test, choice), p = nodes, nodes[0].inputs[0]
        is_match = (
            test.inputs == (p, p) and choice.inputs[::2] == (test.output, p) and self._number(choice.inputs[1]) == 0
        )
        return nodes if is_match and self._only_reader(self.graph.buffers[test.output]) else []

    def _after(self, softmax: Node) -> list[Node] | None:
        """The nodes after a softmax, up to the matmul whose left operand it is."""
        shape, nodes = self.graph.tensors[softmax.output].shape, self._cleared(self.graph.buffers[softmax.output])
        buffer = self.graph.buffers[(nodes[-1] if nodes else softmax).output]
        while _is_reshape(step := self._only_reader(buffer)) and isinstance(step, Fallback):
            buffer = step.output
        if not isinstance(step, OperatorGraph) or not isinstance(step.root.op, MatMul):
            return None
        left, right = (self.graph.buffers[name] for name in step.root.tensors)
        rows = self.graph.tensors[step.root.output].shape[:-1]
        is_same = info_of(left.value).shape[-2:] == shape[-2:] and math.prod(rows) == math.prod(shape[:-1])
        return [*nodes, step.root] if left is buffer is not right and is_same else None

    def _name(self, view: _View) -> str:
        info = replace(info_of(view.buffer.value), shape=view.layout.shape)
        return self.table.name(view.buffer, info if view.layout == info.layout else replace(info, scatter=view.layout))

    def _on_scores(self, nodes: Sequence[Node], shape: Shape) -> tuple[list[Node], list[_View | None]]:
        """Renames the operands of the nodes after the matmul, so that no reshape lies between them."""
        renamed, masks = list[Node](), dict[str, _View | None]()
        for before, node in itertools.pairwise(nodes):
            inputs = list(node.inputs)
            for i, x in enumerate(node.inputs):
                if isinstance(x, str) and self._reshaped(self.graph.buffers[x]) is self.graph.buffers[before.output]:
                    inputs[i] = before.output
                elif isinstance(x, str):
                    own = self.graph.tensors[x].layout.broadcast(self.graph.tensors[node.output].shape)
                    inputs[i], layout = f"mask{len(masks)}", own.before_reshape(shape)
                    masks[f"mask{len(masks)}"] = _View(self.graph.buffers[x], layout) if layout else None
            renamed.append(replace(node, inputs=tuple(inputs)))
        return renamed, list(masks.values())

    def _reshaped(self, buffer: Buffer) -> Buffer:
        while _is_reshape(step := self.writers.get(buffer)) and isinstance(step, Fallback):
            buffer = step.inputs[0]
        return buffer

    def attention(self, softmax: Node) -> Node | None:
        tensors, shape = self.graph.tensors, self.graph.tensors[softmax.output].shape
        before = self._before(self.graph.buffers[softmax.tensors[0]], shape)
        if not before or not (after := self._after(softmax)):
            return None
        first, last, batch = before[0], after[-1], tensors[after[-1].output].shape[:-2]
        views = [
            self._operand(product.tensors[i], tensors[product.output].shape[:-2], batch, axis, product is first)
            for product, i, axis in [(first, 0, -1), (first, 1, -2), (last, 1, -1)]
        ]
        nodes, masks = self._on_scores(before, (*batch, *shape[-2:]))
        if len(found := [view for view in (*views, *masks) if view]) < len(views) + len(masks):
            return None
        names, result = list(map(self._name, found)), before[-1].output
        infos = {**tensors, **{f"mask{i}": self.table.tensors[name] for i, name in enumerate(names[3:])}}
        steps = lower_steps(nodes, first.output, [result], infos)[0].steps
        op = Attention(found[0].scale * found[1].scale, steps, len(after) > 1)
        origins = tuple(dict.fromkeys(name for node in (*before, softmax, *after) for name in node.origins))
        node = Node(op, tuple(names), last.output, origins)
        return node if OperatorGraph().check(node, self.table.tensors) == tensors[last.output] else None


def fuse_attention(graph: FusedGraph) -> FusedGraph:
    if not (softmaxes := [group.root for group in graph.groups if isinstance(group.root.op, Softmax)]):
        return graph
    matcher = _Matcher(graph)
    fused = {node.output: node for node in map(matcher.attention, softmaxes) if node}
    steps = [
        replace(step, nodes=(fused.get(step.root.output, step.root),)) if isinstance(step, OperatorGraph) else step
        for step in graph.steps
    ]
    return remove_dead_code(FusedGraph(steps, matcher.table.tensors, matcher.table.buffers))
