"""Passes that change a fused graph's structure: epilogue fusion, view folding and dead-code elimination."""

from dataclasses import replace

from tvm import relax

from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback, FusedGraph, Step, TensorTable
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.relay_patterns.blocks import ints, is_output, op_name
from tvm_acl_fusion.relay_patterns.partition import info_of
from tvm_acl_fusion.schedules.ops import Attention, Literal, Node, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import is_at_least
from tvm_acl_fusion.schedules.ops.operators import GroupedConv

_PAD_MODES = {"reflect": "reflect", "replicate": "edge"}  # by Relax's names
_FEW_CHANNELS = 4  # up to this many, strided loads of channels are cheaper than a transpose kernel


def fuse_epilogues(graph: FusedGraph) -> FusedGraph:
    """Appends each element-wise operator to the latest operator graph that produces one of its operands.

    No cycle can form. That graph either comes after all else that the operator needs, or it has no consumer yet and
    can be moved there.
    """
    steps: list[Step] = []
    producers: dict[Buffer, int] = {}  # these three hold indices into `steps`
    positions: dict[int, int] = {}
    consumed: set[int] = set()

    def append_to_producer(step: OperatorGraph, needs: list[int]) -> int | None:
        for index in needs:
            host, can_move = steps[index], index == needs[0] or index not in consumed
            if isinstance(host, Fallback) or not can_move:
                continue
            if len(step.nodes) == 1 and isinstance(host.check(step.root, graph.tensors), TensorInfo):
                steps[index] = replace(host, nodes=host.nodes + step.nodes, outputs=host.outputs + step.outputs)
                return index
        return None

    for position, step in enumerate(graph.steps):
        needs = sorted({producers[x] for x in graph.reads(step) if x in producers}, key=lambda i: -positions[i])
        index = append_to_producer(step, needs) if isinstance(step, OperatorGraph) else None
        if index is None:
            index = len(steps)
            steps.append(step)
        if index not in consumed:
            positions[index] = position
        consumed.update(other for other in needs if other != index)
        producers.update(dict.fromkeys(graph.writes(step), index))
    return replace(graph, steps=[steps[index] for index in sorted(positions, key=positions.__getitem__)])


def fold_padding(graph: FusedGraph) -> FusedGraph:
    """Makes reflect and edge padding part of the loads of the convs that read it."""
    table = TensorTable(graph)
    pads = {x.output: x for x in graph.steps if isinstance(x, Fallback) and op_name(x.source.binding.value) == "nn.pad"}

    def fold(node: Node) -> Node:
        op = node.op
        if not isinstance(op, GroupedConv) or any(op.window.padding) or graph.buffers[node.tensors[0]] not in pads:
            return node
        step = pads[graph.buffers[node.tensors[0]]]
        call = step.source.binding.value
        mode, widths, source = _PAD_MODES.get(call.attrs.pad_mode), ints(call.attrs.pad_width), info_of(call.args[0])
        if not (mode and step.inputs) or any((*widths[:2], *widths[-2:])) or min(widths) < 0:
            return node
        window = replace(op.window, padding=(*widths[2:-2:2], *widths[3:-2:2]), mode=mode)
        return replace(node, op=replace(op, window=window), inputs=(table.name(step.inputs[0], source), node.inputs[1]))

    steps = [x if isinstance(x, Fallback) else replace(x, nodes=tuple(map(fold, x.nodes))) for x in graph.steps]
    return remove_dead_code(FusedGraph(steps, table.tensors, table.buffers)) if pads else graph


def fold_views(graph: FusedGraph) -> FusedGraph:
    """Lets kernels read a transpose or a slice of channels in place, from the buffer that it was made of."""
    table = TensorTable(graph)
    views = {step.output: step for step in graph.steps if isinstance(step, Fallback) and step.source.view}

    def fold(operand: str | Literal, is_packed: bool) -> str | Literal:
        if isinstance(operand, Literal) or graph.tensors[operand].order or graph.buffers[operand] not in views:
            return operand
        step = views[graph.buffers[operand]]
        view = step.source.view
        assert view
        is_cheap = is_packed or view.strides[-1] == 1 or is_at_least(_FEW_CHANNELS, view.shape[-1])
        return table.name(step.inputs[0], view) if is_cheap and not view.is_too_large else operand

    def rewrite(node: Node) -> Node:
        if isinstance(node.op, Attention):  # it has its views already
            return node
        return replace(node, inputs=tuple(fold(x, i == 1 and node.op.has_weights) for i, x in enumerate(node.inputs)))

    steps = [x if isinstance(x, Fallback) else replace(x, nodes=tuple(map(rewrite, x.nodes))) for x in graph.steps]
    return FusedGraph(steps, table.tensors, table.buffers)


def remove_dead_code(graph: FusedGraph) -> FusedGraph:
    """Removes the stores, operators and steps whose results nothing reads."""
    live: set[Buffer] = set()
    steps: list[Step] = []

    def is_live(buffer: Buffer) -> bool:
        return buffer in live or is_output(buffer.value)

    for step in reversed(graph.steps):
        if isinstance(step, OperatorGraph):
            outputs = tuple(name for name in step.outputs if is_live(graph.buffers[name]))
            needed = set(outputs)
            for node in reversed(step.nodes):
                needed.update(node.tensors if node.output in needed else ())
            step = replace(step, nodes=tuple(node for node in step.nodes if node.output in needed), outputs=outputs)
        has_effect = isinstance(step, Fallback) and isinstance(step.source.binding, relax.MatchCast)
        if has_effect or any(map(is_live, graph.writes(step))):
            live.update(graph.reads(step))
            steps.append(step)
    return replace(graph, steps=steps[::-1])
