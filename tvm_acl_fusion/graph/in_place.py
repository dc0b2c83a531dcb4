"""Removes concats and shuffles: the kernels that make their operands store straight into the result.

A buffer then has several writers, each for its own elements.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import ir

from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback, FusedGraph, Step
from tvm_acl_fusion.graph.fusion import remove_dead_code
from tvm_acl_fusion.graph.lookup import split_at_lookup
from tvm_acl_fusion.graph.operator_graph import MAX_OPERATORS, Decision, OperatorGraph
from tvm_acl_fusion.relay_patterns.blocks import is_float, is_output, op_name, origins_of, permutation_of, shape_of
from tvm_acl_fusion.relay_patterns.canonical_forms import RESHAPES
from tvm_acl_fusion.relay_patterns.partition import info_of
from tvm_acl_fusion.schedules.ops import (
    ChannelView,
    Concat,
    Copy,
    Declined,
    Dequantize,
    Node,
    Operator,
    Quantize,
    TensorInfo,
    is_symbolic,
    typical,
)
from tvm_acl_fusion.schedules.ops.scatter import Scatter
from tvm_acl_fusion.schedules.ops.targets import GpuTarget, Target

_VECTOR_BYTES = 16  # a view that is not aligned to this would cost its readers their vector loads
_LONGEST_CHEAP_STRIDE = 16  # elements; further apart, each store takes a cache line of its own
_LAUNCH_BOUND_BYTES = 2 << 20  # a large GPU scatters so much in less time than a launch takes


class _Part(NamedTuple):
    """A tensor, and where it goes in the result."""

    buffer: Buffer
    info: TensorInfo
    scatter: Scatter


class _Result(NamedTuple):
    buffer: Buffer
    info: TensorInfo
    origins: tuple[str, ...]
    requantization: tuple[Node, ...] = ()  # that each part passes through


def _placed(info: TensorInfo, scatter: Scatter) -> TensorInfo:
    """The simplest descriptor for a tensor of this type there. Kernels can read a view, but only write a scatter."""
    info, shape = replace(info, shape=scatter.shape, order=None, view=None), scatter.buffer_shape
    if scatter == Scatter.dense(shape):
        return info
    is_fixed = shape[:-1] == info.shape[:-1] and not is_symbolic(scatter.offset, shape[-1])
    if is_fixed and scatter == Scatter.dense(shape).part(len(shape) - 1, scatter.offset, info.shape[-1]):
        return replace(info, view=ChannelView(scatter.offset, shape[-1]))
    return replace(info, scatter=scatter)


def _joined(parts: Sequence[tuple[Buffer, TensorInfo]]) -> list[tuple[Buffer, TensorInfo]]:
    """Joins the parts of a concat that lie side by side in one buffer already."""
    joined: list[tuple[Buffer, TensorInfo]] = []
    for buffer, info in parts:
        if joined and joined[-1][0] is buffer and (last := joined[-1][1]).view and info.view:
            follows = info.view.offset == last.view.offset + last.shape[-1]
            if follows and replace(info, shape=last.shape, view=last.view) == last:
                width = last.shape[-1] + info.shape[-1]
                view = None if width == last.view.stride else last.view
                joined[-1] = buffer, replace(last, shape=(*last.shape[:-1], width), view=view)
                continue
        joined.append((buffer, info))
    return joined


def _is_concat(step: Step | None) -> bool:
    if isinstance(step, Fallback):
        call = step.source.binding.value
        is_known = op_name(call) == "concat" and isinstance(call.args[0], ir.Tuple) and call.attrs.axis is not None
        shapes = [shape_of(x) for x in (call, *call.args[0].fields)] if is_known else [None]
        return all(shape and 0 not in shape for shape in shapes) and is_float(call) and not info_of(call).is_too_large
    return step is not None and isinstance(step.root.op, Concat)


def _movement(step: Step | None) -> str | None:
    """The name of a reshape or a transpose."""
    name = op_name(step.source.binding.value) if isinstance(step, Fallback) and step.source.is_movement else None
    return name if name in (*RESHAPES, "permute_dims") else None


class _Placer:
    def __init__(self, graph: FusedGraph, target: Target) -> None:
        self.target, self.tensors, self.buffers = target, dict(graph.tensors), dict(graph.buffers)
        self.graph = FusedGraph((), self.tensors, self.buffers)
        self.split: set[int] = set()  # the slots that hold a concat and then its epilogue
        self.slots = [self._split(index, step) for index, step in enumerate(graph.steps)]
        self.writers = {buffer: index for index, slot in enumerate(self.slots) for buffer in self.graph.writes(slot[0])}
        self.writers |= {x: index for index in self.split for x in self.graph.writes(self.slots[index][1])}
        self.pinned = {x for step in graph.steps if isinstance(step, Fallback) for x in step.inputs}
        self.names: defaultdict[Buffer, list[str]] = defaultdict(list)
        for name, buffer in self.buffers.items():
            self.names[buffer].append(name)

    def _split(self, index: int, step: Step) -> list[Step]:
        """Separates a concat of floats from its epilogue, which can then be the next layer's prologue."""
        if isinstance(step, Fallback) or not _is_concat(step) or len(step.nodes) == 1 or self._requantizes(step):
            return [step]
        raw, parts = step.root.output, [self.tensors[name] for name in step.root.tensors]
        if any(part.quantization for part in parts):
            return [step]
        if raw not in step.outputs and len({part.dtype for part in parts}) == 1:
            self.tensors[raw] = replace(self.tensors[raw], dtype=parts[0].dtype)
        self.split.add(index)
        rest = tuple(name for name in step.outputs if name != raw)
        return [OperatorGraph(step.nodes[:1], (raw,)), OperatorGraph(step.nodes[1:], rest)]

    def _requantizes(self, group: OperatorGraph) -> bool:
        last = group.nodes[-1]
        is_in_line = all(after.tensors == (before.output,) for before, after in itertools.pairwise(group.nodes))
        return is_in_line and isinstance(last.op, Quantize) and group.outputs == (last.output,)

    def _writer(self, buffer: Buffer) -> tuple[list[Step], int] | None:
        """The slot and the position in it of the one step that writes the whole buffer."""
        slot = self.slots[self.writers[buffer]] if buffer in self.writers else []
        return next(((slot, i) for i, step in enumerate(slot) if buffer in self.graph.writes(step)), None)

    def _step_writing(self, buffer: Buffer) -> Step | None:
        return found[0][found[1]] if (found := self._writer(buffer)) else None

    def _operands(self, concat: Step) -> tuple[list[tuple[Buffer, TensorInfo]], int]:
        """The parts of a concat, and its axis."""
        if isinstance(concat, OperatorGraph):
            parts = _joined([(self.buffers[name], self.tensors[name]) for name in concat.root.tensors])
            return parts, len(parts[0][1].shape) - 1
        call, known = concat.source.binding.value, {buffer.value: buffer for buffer in concat.inputs}
        parts = [(known.get(x) or Buffer(x, is_weights=True), info_of(x)) for x in call.args[0].fields]
        return parts, call.attrs.axis % call.ty.ndim

    def _through(self, step: Step, info: TensorInfo, scatter: Scatter) -> list[_Part] | None:
        """The operands of a step whose result has this type and goes there."""
        if isinstance(step, Fallback) and (name := _movement(step)):
            call = step.source.binding.value
            shape = info_of(call.args[0]).shape
            moved = (
                scatter.before_reshape(shape) if name in RESHAPES else scatter.before_transpose(permutation_of(call))
            )
            return [_Part(step.inputs[0], replace(info, shape=shape), moved)] if moved and shape else None
        operands, axis = self._operands(step)
        sizes = [own.shape[axis] for _, own in operands]
        places = [scatter.part(axis, *pair) for pair in zip(itertools.accumulate([0, *sizes]), sizes, strict=False)]
        parts = [_Part(*x, place) for x, place in zip(operands, places, strict=True) if place]
        return parts if len(parts) == len(operands) and all(x.info.shape == x.scatter.shape for x in parts) else None

    def _leaves(self, parts: Sequence[_Part]) -> Iterator[_Part]:
        """Follows each part back through reshapes, transposes and concats."""
        for part in parts:
            step = None if part.info.view or part.info.order else self._step_writing(part.buffer)
            is_plain = _is_concat(step) and (isinstance(step, Fallback) or (step and len(step.nodes) == 1))
            is_passed = _movement(step) or (is_plain and not part.info.quantization)
            operands = self._through(step, part.info, part.scatter) if step and is_passed else None
            yield from self._leaves(operands) if operands else [part]

    def _can_store(self, part: _Part, result: _Result) -> bool:
        """Whether the kernel that makes the part can store it once more."""
        group = self._step_writing(part.buffer)
        if not isinstance(group, OperatorGraph) or part.info.view or part.info.order:
            return False
        has_room = len(group.nodes) + len(result.requantization) + 2 <= MAX_OPERATORS
        return has_room and not split_at_lookup(group, self.tensors, self.target)

    def _is_cheap(self, scatter: Scatter) -> bool:
        is_large_gpu = isinstance(self.target, GpuTarget) and self.target.local_memory
        if is_large_gpu and 4 * typical(math.prod(scatter.buffer_shape)) <= _LAUNCH_BOUND_BYTES:
            return True
        stride = scatter.columns[-1][1]
        return not is_symbolic(stride) and stride <= _LONGEST_CHEAP_STRIDE

    def _name(self, buffer: Buffer, info: TensorInfo) -> str:
        name = f"placed:{len(self.tensors)}"
        self.tensors[name], self.buffers[name] = info, buffer
        self.names[buffer].append(name)
        return name

    def _move_readers(self, buffer: Buffer, to: Buffer, view: ChannelView | None) -> None:
        """Makes every tensor in a buffer a view of another."""
        for name in self.names.pop(buffer):
            info = self.tensors[name]
            if view:
                info = replace(info, view=replace(view, offset=view.offset + (info.view.offset if info.view else 0)))
            self.tensors[name], self.buffers[name] = info, to
            self.names[to].append(name)

    def _can_move_readers(self, buffer: Buffer, place: TensorInfo) -> bool:
        infos = [self.tensors[name] for name in self.names[buffer]]
        if buffer in self.pinned or is_output(buffer.value) or place.scatter:
            return False
        item = replace(place, shape=(), view=None).nbytes
        is_aligned = not place.view or math.gcd(place.view.offset, place.view.stride) * item % _VECTOR_BYTES == 0
        return is_aligned and all(x.dtype == place.dtype and not (x.order or x.scatter) for x in infos)

    def _store_nodes(self, source: str, result: _Result, place: TensorInfo, dequantize: Operator | None) -> list[Node]:
        """The operators from a part to its place in the result. Each reads one tensor."""
        nodes = [Node(op, (source,), source) for op in [dequantize] if op]
        nodes += result.requantization or [Node(Copy(), (source,), source)]
        for nth, node in enumerate(nodes):
            inputs = tuple(source if isinstance(x, str) else x for x in node.inputs)
            if nth == len(nodes) - 1:
                source = self._name(result.buffer, place)
            else:
                info = self.tensors[node.output] if node in result.requantization else TensorInfo(())
                source = self._name(Buffer(result.buffer.value), TensorInfo(place.shape, info.dtype))
            nodes[nth] = Node(node.op, inputs, source, result.origins)
        return nodes

    def _store_from_producer(self, part: _Part, result: _Result) -> None:
        found, place = self._writer(part.buffer), _placed(result.info, part.scatter)
        group = self._step_writing(part.buffer)
        assert found and isinstance(group, OperatorGraph)
        node = next(x for x in group.nodes if x.output in group.outputs and self.buffers[x.output] is part.buffer)
        dequantize = None
        if part.info.quantization:
            unshifted = part.info.stored_as(node.op.dtype) if isinstance(node.op, Quantize) else part.info
            assert unshifted.quantization
            dequantize = Dequantize(unshifted.quantization)
        if not (dequantize or result.requantization) and place.view and self._can_move_readers(part.buffer, place):
            self._move_readers(part.buffer, result.buffer, place.view)
            nodes = tuple(replace(x, origins=(*x.origins, *result.origins)) if x is node else x for x in group.nodes)
            group = replace(group, nodes=nodes)
        else:
            added = self._store_nodes(node.output, result, place, dequantize)
            group = replace(group, nodes=(*group.nodes, *added), outputs=(*group.outputs, added[-1].output))
        made = Decision("in place", True, "it stores into the result of a concat, a shuffle or a transpose")
        found[0][found[1]] = group.deciding(made)

    def _copy(self, part: _Part, result: _Result) -> OperatorGraph:
        nodes = self._store_nodes(self._name(part.buffer, part.info), result, _placed(result.info, part.scatter), None)
        reason = "none of our kernels makes this part of a concat, so it is copied"
        return OperatorGraph(tuple(nodes), (nodes[-1].output,)).deciding(Decision("in place", False, reason))

    def _result_of(self, step: Step) -> _Result:
        if isinstance(step, OperatorGraph):
            origins = tuple(name for node in step.nodes for name in node.origins)
            return _Result(self.buffers[step.outputs[0]], self.tensors[step.outputs[0]], origins, step.nodes[1:])
        source, call = step.output, step.source.binding.value
        while isinstance(writer := self._step_writing(source), Fallback) and writer.source.is_movement:
            source = writer.inputs[0]  # a movement passes on the type in which its operand is stored
        dtype = self.tensors[self.names[source][0]].dtype if self.names[source] else info_of(source.value).dtype
        return _Result(step.output, replace(info_of(call), dtype=dtype), origins_of(call))

    def _replacement(self, step: Step, may_copy: bool) -> list[Step] | Declined:
        """Makes the producers store the step's result, and returns the copy that is left to do, if any.

        One copy takes the place of the concat's kernel, unless its epilogue does.
        """
        if isinstance(step, OperatorGraph) and len(step.nodes) > 1 and not self._requantizes(step):
            return Declined("its epilogue does more than requantise its parts, or another concat is made from it")
        result = self._result_of(step)
        if isinstance(step, OperatorGraph) and not result.requantization and len(parts := self._operands(step)[0]) == 1:
            buffer, info = parts[0]
            is_same = not (info.order or info.quantization) and self._can_move_readers(result.buffer, info)
            if is_same and not result.info.view:
                self._move_readers(result.buffer, buffer, info.view)
                return []
        if result.info.view or result.info.scatter:
            return Declined("it is itself stored in place")
        operands = self._through(step, result.info, Scatter.dense(result.info.shape))
        if not operands or not all(self._is_cheap(x.scatter) for x in self._leaves(operands)):
            return Declined("its parts would be stored too far apart")
        stored, copied = dict[int, _Part](), []
        for part in self._leaves(operands):  # a kernel takes each buffer once
            if self._can_store(part, result) and self.writers[part.buffer] not in stored:
                stored[self.writers[part.buffer]] = part
            else:
                copied.append(part)
        if not stored or len(copied) > may_copy:
            return Declined("too many of its parts come from no kernel of ours, and each would need a copy")
        copies = [self._copy(part, result) for part in copied]  # first, because what they read may move
        for part in stored.values():
            self._store_from_producer(part, result)
        self.writers.pop(result.buffer)
        return [*copies]

    def place(self) -> FusedGraph:
        """The last step goes first, so that a concat which a later one contains becomes a view of that."""
        for index in reversed(range(len(self.slots))):
            slot = self.slots[index]
            if not (_is_concat(step := slot[0]) or _movement(step) == "permute_dims"):
                continue
            outcome = self._replacement(step, may_copy=index not in self.split)
            if not isinstance(outcome, Declined):
                slot[:1] = outcome
            elif isinstance(step, OperatorGraph):
                rest = [x for x in slot[1:] if isinstance(x, OperatorGraph)]
                nodes, outputs = (sum((getattr(x, name) for x in (step, *rest)), ()) for name in ("nodes", "outputs"))
                whole = replace(step, nodes=nodes, outputs=outputs)
                slot[:] = [whole.deciding(Decision("in place", False, outcome.reason))]
        return remove_dead_code(replace(self.graph, steps=[step for slot in self.slots for step in slot]))


def store_in_place(graph: FusedGraph, target: Target) -> FusedGraph:
    return _Placer(graph, target).place()
