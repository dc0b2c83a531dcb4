"""Finds the kernels that could be one, has the target's cost model choose among them, and merges them."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tvm_acl_fusion.errors import GraphError
from tvm_acl_fusion.graph.fused_graph import Fallback, FusedGraph
from tvm_acl_fusion.graph.operator_graph import Decision, OperatorGraph
from tvm_acl_fusion.graph.workload import Link, Stage, Unit
from tvm_acl_fusion.relay_patterns.blocks import is_output
from tvm_acl_fusion.schedules.algorithms.chains import cpu_cost_model, gpu_cost_model
from tvm_acl_fusion.schedules.algorithms.chains.cpu import cpu_chain
from tvm_acl_fusion.schedules.algorithms.chains.gpu import gpu_chain
from tvm_acl_fusion.schedules.algorithms.chains.layers import Chain, Kind, Run, chained, kind_of
from tvm_acl_fusion.schedules.algorithms.reduce import Chunks, reduce
from tvm_acl_fusion.schedules.ops import Declined, typical
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

TunedLinks = Callable[[Problem, Problem], bool | None]  # whether a record says that two layers are faster as one

_TUNED = {True: "it was measured to be faster so", False: "it was measured to be faster apart"}


class _Chain(NamedTuple):
    groups: tuple[int, ...]
    chosen: Chain
    stores_summed: bool


class Chains:
    """Decides on the units of a first plan. `groups` then has the configs with which to plan again, for `merge`."""

    def __init__(
        self, units: Sequence[Unit], graph: FusedGraph, target: Target, tuned: TunedLinks, launch_price: float = 0
    ) -> None:
        self._graph, self._target, self._tuned, self._launch_price = graph, target, tuned, launch_price
        self._model: Any = cpu_cost_model if isinstance(target, CpuTarget) else gpu_cost_model
        self.groups, self.links, self._chains = graph.groups, list[Link](), list[_Chain]()
        self._units = _by_group(units)
        self._reads = Counter(graph.buffers.get(x) for own in self._units.values() for y in own for x in y.inputs)
        self._reads.update(buffer for step in graph.steps if isinstance(step, Fallback) for buffer in step.inputs)
        runs = list(self._runs())
        for run, following in itertools.pairwise([*runs, range(0)]):
            self._decide(run, continues=bool(following) and following.start == run[-1])
        for group in (group for group in self.groups if group.forced_link):
            link = next((x for x in group.decisions if x.kind != "in place"), None)
            if not (link and link.fused):
                reason = link.reason if link else "that does not write its first input"
                raise GraphError(f"{group.root.op.name}: it cannot share a kernel with the step before: {reason}")

    @classmethod
    def best(cls, units: Sequence[Unit], graph: FusedGraph, target: Target, tuned: TunedLinks) -> "Chains":
        if isinstance(target, CpuTarget) or not target.local_memory:
            return cls(units, graph, target, tuned)
        kernels = [unit.kernel for unit in units if unit.stage is Stage.RUN]
        options = [cls(units, graph, target, tuned, price) for price in gpu_cost_model.LAUNCH_PRICES]
        return options[gpu_cost_model.best_of([[x.chosen for x in own._chains] for own in options], kernels, target)]

    def _decided(self, consumer: int, fused: bool, reason: str) -> None:
        kinds = kind_of(self._units[consumer - 1][-1].kernel), kind_of(self._units[consumer][0].kernel)
        kind = "prologue" if kinds[0] is Kind.ELEMENTWISE else "reduction" if kinds[1] is Kind.SUM else "chain"
        self.groups[consumer] = self.groups[consumer].deciding(Decision(kind, fused, reason))

    def _has_other_readers(self, producer: Unit) -> bool:
        buffer = self._graph.buffers[producer.outputs[0]]
        return self._reads[buffer] > 1 or is_output(buffer.value)

    def _check_link(self, producer: Unit, consumer: Unit) -> Declined | None:
        """Says why two kernels cannot be one, where the first writes the second's input."""
        written, read = producer.kernel.epilogue.outputs, consumer.kernel.operands[0][1]
        is_summed = kind_of(consumer.kernel) is Kind.SUM and kind_of(producer.kernel) is not Kind.SUM
        if len(written) > 1 or (self._has_other_readers(producer) and not is_summed):
            return Declined("another reader needs what the step before writes")
        if read.shape != written[0].shape or any(x != x.dense for x in (read, written[0])):
            return Declined("it reads its input through a view")
        if len(self._units[consumer.groups[0]]) > 1 and not is_summed:
            return Declined("it takes several kernels")
        declined: Declined | None = self._model.check_link(producer.kernel, consumer.kernel, self._target)
        return declined

    def _is_linked(self, consumer: int) -> bool:
        first, second = self._units[consumer - 1][-1], self._units[consumer][0]
        source = self._graph.buffers.get(second.inputs[0]) if second.kernel.operands else None
        if source is None or source not in map(self._graph.buffers.get, first.outputs):
            return False
        if declined := self._check_link(first, second):
            self._decided(consumer, False, declined.reason)
        return not declined

    def _runs(self) -> Iterator[range]:
        """The longest runs of groups that are legal to link. A sum ends one, and may start the next."""
        steps = self._graph.steps
        positions = [position for position, step in enumerate(steps) if isinstance(step, OperatorGraph)]
        start = 0
        for index in range(1, len(positions) + 1):
            is_linked = index < len(positions) and positions[index] == positions[index - 1] + 1
            is_linked = is_linked and self._is_linked(index)
            if not is_linked or kind_of(self._units[index - 1][-1].kernel) is Kind.SUM:
                yield from [range(start, index)] * (index - start > 1)
                start = index - is_linked

    def _summed_items(self, group: int) -> int:
        """How many items the last kernel of a sum adds up, or 0 for any other group."""
        kernel, config = self._units[group][-1].kernel, self.groups[group].config
        if kind_of(kernel) is not Kind.SUM:
            return 0
        shape = kernel.operands[0][1].shape
        return typical(config.count if config else math.prod(shape[1:3]) if kernel.emitter is reduce else shape[0])

    def _decide(self, groups: range, continues: bool) -> None:
        layers = [self._units[index][-1 if index == groups.start else 0].kernel for index in groups]
        problems = list(itertools.pairwise(self.groups[index].problem(self._graph.tensors) for index in groups))
        asked = [self.groups[index].forced_link for index in groups[1:]]
        forced = [self._tuned(*pair) if own is None else own for own, pair in zip(asked, problems, strict=True)]
        run = Run(layers, forced, self._summed_items(groups.start), continues)
        chains, reasons = self._model.partition(run, self._target, self._launch_price)
        for consumer, pair, wanted, declined in zip(groups[1:], problems, forced, reasons, strict=True):
            reason = declined.reason if declined else self._model.FUSED
            if wanted == (not declined):
                reason = _TUNED[not declined] if self.groups[consumer].forced_link is None else "it is forced"
            self._decided(consumer, not declined, reason)
            self.links.append(Link(consumer, pair, not declined))
        for chain in chains:
            span, layer_configs = chain.layers, chain.layer_configs
            members = tuple(groups[span.start : span.stop])
            for index, layer, own in zip(members, layers[span.start : span.stop], layer_configs, strict=True):
                if own != layer.config and (choice := self.groups[index].choice):
                    self.groups[index] = replace(self.groups[index], choice=choice._replace(config=own))
            # A CPU sums the rows where the layer before has stored them.
            is_stored = isinstance(self._target, CpuTarget) or self._has_other_readers(self._units[members[-2]][-1])
            self._chains.append(_Chain(members, chain, isinstance(layer_configs[-1], Chunks) and is_stored))

    def merge(self, units: Sequence[Unit]) -> list[Unit]:
        by_group, emitter = _by_group(units), cpu_chain if isinstance(self._target, CpuTarget) else gpu_chain
        for groups, chain, stores_summed in self._chains:
            members = [by_group[groups[0]].pop(), *(by_group[index].pop(0) for index in groups[1:])]
            merged = replace(
                members[-1],
                kernel=chained(emitter, [unit.kernel for unit in members], chain.config, stores_summed),
                inputs=tuple(name for nth, unit in enumerate(members) for name in unit.inputs[nth > 0 :]),
                outputs=tuple(name for unit in members[-1 - stores_summed :] for name in unit.outputs),
                groups=groups,
            )
            by_group[groups[0]].append(merged)
        return [*(unit for unit in units if unit.stage is Stage.PREPARE), *itertools.chain(*by_group.values())]


def _by_group(units: Sequence[Unit]) -> dict[int, list[Unit]]:
    """The Run stage."""
    by_group = defaultdict(list)
    for unit in units:
        if unit.stage is Stage.RUN:
            by_group[unit.groups[0]].append(unit)
    return by_group
