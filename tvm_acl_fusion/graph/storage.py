"""Passes that choose the type in which each buffer is stored.

Kernels compute in float32 and convert as they load and store, so only tensor descriptors change here. A buffer that a
fallback or the caller reads keeps the model's type.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import TypeGuard

import ml_dtypes
import numpy as np

from tvm_acl_fusion.errors import TargetError
from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback, FusedGraph
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.relay_patterns.blocks import Expr, constant, data_of, is_constant, is_output
from tvm_acl_fusion.schedules.codegen.contraction import contraction_of
from tvm_acl_fusion.schedules.codegen.k_packing import integer_dot
from tvm_acl_fusion.schedules.ops import (
    DepthwiseConv,
    Dequantize,
    Elementwise,
    Node,
    Quantization,
    Quantize,
    Reduce,
    TensorInfo,
)
from tvm_acl_fusion.schedules.ops.dots import BF16, FLOAT16
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

_HALVES = {"fp16": np.dtype(np.float16), "fp16-fast": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}


class _Editor:
    """A mutable copy of a graph, with the users of each buffer."""

    def __init__(self, graph: FusedGraph) -> None:
        self.steps, self.tensors, self.buffers = list(graph.steps), dict(graph.tensors), dict(graph.buffers)
        self._pinned: set[Buffer] = set()
        self._movements: defaultdict[Buffer, list[int]] = defaultdict(list)  # steps that pass on any type
        self._views: defaultdict[Buffer, list[str]] = defaultdict(list)
        self._readers: defaultdict[str, list[tuple[OperatorGraph, Node]]] = defaultdict(list)
        for index, step in reversed(list(enumerate(graph.steps))):
            if isinstance(step, Fallback) and step.source.is_movement and self.is_free(step.output):
                self._movements[step.inputs[0]].append(index)
            elif isinstance(step, Fallback):
                self._pinned.update(step.inputs)
        for name, buffer in graph.buffers.items():
            self._views[buffer].append(name)
        for group in graph.groups:
            results = group.results
            for node in group.nodes:
                for name in set(node.tensors) - results:
                    self._readers[name].append((group, node))

    def is_free(self, buffer: Buffer) -> bool:
        """Whether only our kernels read it, so that its type may change."""
        return buffer not in self._pinned and not is_output(buffer.value)

    def views(self, buffer: Buffer) -> list[str]:
        """The tensors in the buffer, and in its reshaped, transposed and sliced copies."""
        copies = [step.output for i in self._movements[buffer] if isinstance(step := self.steps[i], Fallback)]
        return [*self._views[buffer], *(name for copy in copies for name in self.views(copy))]

    def readers(self, buffer: Buffer) -> list[tuple[OperatorGraph, Node]]:
        return [reader for name in self.views(buffer) for reader in self._readers[name]]

    def retype(self, buffer: Buffer, change: Callable[[TensorInfo], TensorInfo]) -> None:
        self.tensors.update({name: change(self.tensors[name]) for name in self.views(buffer)})

    def redirect(self, old: Buffer, new: Buffer, dtype: str, quantization: Quantization | None = None) -> None:
        """Makes the readers of `old` read `new`, which has this type."""
        self.retype(old, lambda info: replace(info, dtype=dtype, quantization=quantization))
        if old is not new:
            self.buffers.update(dict.fromkeys(self._views[old], new))
            for index in self._movements[old]:
                step = self.steps[index]
                assert isinstance(step, Fallback)
                self.steps[index] = replace(step, inputs=(new,))
            self._views[new] += self._views.pop(old)
            self._movements[new] += self._movements.pop(old)

    def finish(self) -> FusedGraph:
        return FusedGraph(self.steps, self.tensors, self.buffers)


def _can_fold(editor: _Editor, group: OperatorGraph, node: Node) -> bool:
    """Whether the node is a conversion to float32 that the loads of its consumers can do."""
    is_cast = node.op == Elementwise("cast", "float32") and len(group.nodes) == 1
    if not (is_cast or isinstance(node.op, Dequantize)) or node.output not in group.outputs:
        return False
    info, source, result = editor.tensors[node.tensors[0]], editor.buffers[node.tensors[0]], editor.buffers[node.output]
    if info != TensorInfo(info.shape, info.dtype) or not editor.is_free(result):
        return False
    if isinstance(node.op, Dequantize) and info.dtype == "int16" and is_constant(source.value):
        # Only weights may need nine bits: kernels count on an activation having at most 256 values.
        is_small = np.abs(data_of(source.value).astype(int) - node.op.quantization.zero).max() <= 255
        views, readers = editor.views(result), editor.readers(result)
        return is_small and all([x in views for x in reader.tensors] == [False, True] for _, reader in readers)
    return info.dtype in ("float16", "int8", "uint8")


def fold_conversions(graph: FusedGraph) -> FusedGraph:
    """Folds dequantise nodes and widening casts into loads, so that the narrow type is what crosses memory."""
    editor = _Editor(graph)
    for index, group in enumerate(graph.steps):
        if isinstance(group, Fallback):
            continue
        outputs = list(group.outputs)
        for node in (node for node in group.nodes if _can_fold(editor, group, node)):
            source = node.tensors[0]
            dtype = editor.tensors[source].dtype
            quantization = None if dtype == "float16" else getattr(node.op, "quantization", Quantization())
            if quantization and is_constant(value := editor.buffers[source].value):
                extremes = [int(f(data_of(value))) - quantization.zero for f in (np.min, np.max)]
                quantization = replace(quantization, is_narrow_range=max(map(abs, extremes)) <= 127)
            editor.redirect(editor.buffers[node.output], editor.buffers[source], dtype, quantization)
            outputs.remove(node.output)
            if source in group.results and source not in outputs:
                outputs.append(source)
        editor.steps[index] = replace(group, outputs=tuple(outputs))
    return editor.finish()


def _packs_weights(node: Node) -> bool:
    return node.op.has_weights and not isinstance(node.op, DepthwiseConv)


def _is_neon(target: Target) -> bool:
    return isinstance(target, CpuTarget) and target.is_neon


def choose_quantized_types(graph: FusedGraph, target: Target) -> FusedGraph:
    """Stores each quantised buffer in the type that its first conv multiplies, so that this needs no copy."""
    editor = _Editor(graph)
    for group in graph.groups:
        for name in (x.output for x in group.nodes if isinstance(x.op, Quantize) and x.output in group.outputs):
            buffer = graph.buffers[name]
            readers = [node for _, node in editor.readers(buffer)]
            raw = {view for view in editor.views(buffer) if not editor.tensors[view].quantization}
            if not editor.is_free(buffer) or any(raw.intersection(node.tensors) for node in readers):
                continue
            weights = [editor.tensors[node.tensors[1]] for node in readers if _packs_weights(node)]
            sources = (integer_dot(info, target).source for info in weights if info.quantization)
            dtype = next(sources, "int8" if _is_neon(target) else "uint8")
            editor.retype(buffer, partial(TensorInfo.stored_as, dtype=dtype))
    return editor.finish()


def _largest(graph: FusedGraph, name: str) -> float:
    """The largest magnitude in a float32 constant, and 0 for any other tensor."""
    value = graph.buffers[name].value
    if not is_constant(value) or graph.tensors[name].dtype != "float32":
        return 0
    return max(float(data_of(value).max()), -float(data_of(value).min()))


def _needs_float32(graph: FusedGraph, group: OperatorGraph, half: np.dtype) -> bool:
    """A long sum or a large constant would overflow, and tiny weights would lose their digits."""
    root, limits = group.root, ml_dtypes.finfo(half)
    if isinstance(root.op, Reduce) and root.op.kind == "sum":
        return True
    largest = {name: _largest(graph, name) for name in group.inputs}
    if root.op.has_weights and 0 < largest[root.tensors[1]] < float(limits.smallest_normal):
        return True
    return not all(value <= float(limits.max) for value in largest.values())


def _has_float_weights(step: OperatorGraph | Fallback, editor: _Editor) -> TypeGuard[OperatorGraph]:
    return isinstance(step, OperatorGraph) and step.root.op.has_weights and not step.is_quantized(editor.tensors)


def _narrow_bias(editor: _Editor, group: OperatorGraph) -> None:
    """Accumulators of halves start from the bias, so it is rounded either way."""
    sums_in_halves = group.half_arithmetic and contraction_of(group.problem(editor.tensors)).m != 1
    first = group.nodes[1] if sums_in_halves and len(group.nodes) > 1 else None
    for name in first.tensors if first and first.op == Elementwise("add") else ():
        buffer = editor.buffers.get(name)
        if buffer and is_constant(buffer.value) and len(editor.readers(buffer)) == 1:
            editor.redirect(
                buffer, Buffer(constant(data_of(buffer.value).astype("float16")), buffer.is_weights), "float16"
            )


def choose_half_types(
    graph: FusedGraph,
    target: Target,
    precision: str | None,
    declared: Collection[Expr] | None,
    kept: Collection[str] = (),
) -> FusedGraph:
    """Stores activations and packed weights in 16 bits.

    The operands and results of a group stay wide if it needs float32 or has a node in `kept`. So does a tensor that
    only reductions read, which is often a square. With `declared`, only those variables are narrowed, and weights only
    if that is exact and their conv reads halves.
    """
    if precision not in _HALVES:
        return graph
    if precision == "bf16" and BF16 not in target.dots:
        raise TargetError(
            "the precision bf16 needs a CPU with a bf16 dot product (avx512_bf16 on x86, bf16 on Arm), "
            "and this target has none; use fp16 or fp32"
        )
    editor, half = _Editor(graph), _HALVES[precision]
    half_arithmetic = precision == "fp16-fast" and FLOAT16 in target.dots
    # Neon takes as long to convert a vector as to multiply two, which only weights repay.
    narrows_activations = half_arithmetic or precision == "bf16" or not _is_neon(target)
    wide = {
        group.root
        for group in graph.groups
        if _needs_float32(graph, group, half) or any(name in kept for node in group.nodes for name in node.origins)
    }

    def may_narrow(name: str) -> bool:
        readers = editor.readers(editor.buffers[name])
        return editor.tensors[name].dtype == "float32" and not any(group.root in wide for group, _ in readers)

    for group in (group for group in graph.groups if group.root not in wide):
        operands = group.root.tensors
        if _packs_weights(group.root) and may_narrow(operands[1]) and editor.buffers[operands[1]].is_weights:
            buffer, reads_halves = editor.buffers[operands[1]], editor.tensors[operands[0]].dtype == half.name
            weights = data_of(buffer.value).astype(half)
            is_exact = declared is not None and np.array_equal(weights, data_of(buffer.value))
            if declared is None or (is_exact and (reads_halves or not narrows_activations)):
                narrow = constant(weights.view(TensorInfo((), half.name).buffer_dtype))
                editor.redirect(buffer, Buffer(narrow, is_weights=True), half.name)
        for buffer in (editor.buffers[name] for name in group.outputs if narrows_activations and may_narrow(name)):
            is_only_reduced = all(isinstance(node.op, Reduce) for _, node in editor.readers(buffer))
            if editor.is_free(buffer) and not is_only_reduced and (declared is None or buffer.value in declared):
                editor.redirect(buffer, buffer, half.name)
    if half_arithmetic:
        editor.steps = [
            replace(step, half_arithmetic=True) if _has_float_weights(step, editor) and step.root not in wide else step
            for step in editor.steps
        ]
        for group in editor.finish().groups if _is_neon(target) else ():
            _narrow_bias(editor, group)
    return editor.finish()
