"""Decides which consecutive kernels become one, and merges them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback, FusedGraph
from tvm_acl_fusion.graph.workload import Stage, Unit
from tvm_acl_fusion.relay_patterns.blocks import is_output
from tvm_acl_fusion.schedules.algorithms import chain
from tvm_acl_fusion.schedules.ops import Declined
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target


def _check_link(producer: Unit, consumer: Unit, graph: FusedGraph, reads: Counter[Buffer | None]) -> Declined | None:
    """Says why two kernels cannot be one, where the first writes the second's input."""
    written, read = producer.kernel.epilogue.outputs, consumer.kernel.operands[0][1]
    buffer = graph.buffers[consumer.inputs[0]]
    if len(written) > 1 or reads[buffer] > 1 or is_output(buffer.value):
        return Declined("another reader needs what the step before writes")
    if not (chain.can_join(producer.kernel) and chain.can_join(consumer.kernel)):
        return Declined("one of the two kernels cannot compute a band of rows")
    if read.shape != written[0].shape or any(x.order or x.view for x in (read, written[0])):
        return Declined("it reads its input through a view")
    return None


def _check_gain(units: Sequence[Unit], nbytes: int, target: CpuTarget) -> Declined | None:
    """The cost model, for a chain whose new link is a tensor of so many bytes."""
    layers, l2_bytes = [unit.kernel for unit in units], target.core.l2_bytes
    if nbytes <= l2_bytes * 5 // 4:
        return Declined("most of its input stays in the L2 cache anyway")
    if sum(chain.halo(layer) > 0 for layer in layers[1:]) > 1:
        return Declined("the chain has a halo already, and each thread would compute two again")
    weights = sum(info.nbytes for layer in layers for name, info in layer.operands if name == "weights")
    if chain.scratch_bytes(layers, 1) + weights > l2_bytes * 3 // 4:
        return Declined("the chain's weights and one band would not fit the L2 cache")
    return None


def merge_chains(
    units: Sequence[Unit], graph: FusedGraph, target: Target
) -> tuple[list[Unit], dict[int, Declined | None]]:
    """Links layers across the largest tensors first.

    Returns the units, and for each group that reads the step before it, why it did not join that step, or None.
    """
    if not isinstance(target, CpuTarget):
        return list(units), {}
    running = [unit for unit in units if unit.stage is Stage.RUN]
    reads = Counter(graph.buffers.get(name) for unit in running for name in unit.inputs)
    reads.update(buffer for step in graph.steps if isinstance(step, Fallback) for buffer in step.inputs)
    positions = [position for position, step in enumerate(graph.steps) if not isinstance(step, Fallback)]
    sizes = {
        nth: consumer.kernel.operands[0][1].nbytes
        for nth, (producer, consumer) in enumerate(itertools.pairwise(running))
        if positions[consumer.groups[0]] - positions[producer.groups[0]] == 1
        and consumer.kernel.operands
        and graph.buffers.get(consumer.inputs[0]) in [graph.buffers.get(name, name) for name in producer.outputs]
    }
    chains, links = [range(nth, nth + 1) for nth in range(len(running))], {}  # a chain by each unit in it
    for nth in sorted(sizes, key=lambda nth: -sizes[nth]):
        (producer, consumer), joined = running[nth : nth + 2], range(chains[nth].start, chains[nth + 1].stop)
        declined = _check_link(producer, consumer, graph, reads)
        declined = links[consumer.groups[0]] = declined or _check_gain([running[i] for i in joined], sizes[nth], target)
        if not declined:
            chains[joined.start : joined.stop] = [joined] * len(joined)
    merged = [_merged(running[x.start : x.stop], target) for x in dict.fromkeys(chains)]
    return [*(unit for unit in units if unit.stage is Stage.PREPARE), *merged], links


def _merged(units: Sequence[Unit], target: CpuTarget) -> Unit:
    if len(units) == 1:
        return units[0]
    return replace(
        units[-1],
        kernel=chain.chained([unit.kernel for unit in units], target),
        inputs=tuple(name for nth, unit in enumerate(units) for name in unit.inputs[nth > 0 :]),
        groups=tuple(unit.groups[0] for unit in units),
    )
