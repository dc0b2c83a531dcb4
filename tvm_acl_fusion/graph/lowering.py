"""Selects an algorithm for each operator graph, and lowers a fused graph to a workload."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from tvm_acl_fusion.errors import GraphError
from tvm_acl_fusion.graph.chains import Chains, TunedLinks
from tvm_acl_fusion.graph.epilogue import lower_epilogue
from tvm_acl_fusion.graph.fused_graph import Fallback, FusedGraph
from tvm_acl_fusion.graph.lookup import split_at_lookup
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.graph.workload import Lifetime, Link, Memory, Stage, Unit, Workload, WorkloadTensor
from tvm_acl_fusion.schedules.codegen.scalars import extract_scalars, extract_sizes
from tvm_acl_fusion.schedules.ops import MAX_ELEMENTS, TensorInfo
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import Target
from tvm_acl_fusion.schedules.registry import Choice, check_method, default_choice


def select_algorithms(graph: FusedGraph, target: Target, tuned: Callable[[Problem], Choice | None]) -> FusedGraph:
    """A forced method comes first, then a tuned choice, and then the default."""

    def select(group: OperatorGraph) -> OperatorGraph:
        problem, method = group.problem(graph.tensors), group.forced_method
        if method and (declined := check_method(problem, method, target)):
            raise GraphError(f"{group.root.op.name}: {declined.reason}")
        if not method and (choice := tuned(problem)):
            return replace(group, choice=choice, tuned=True)
        return replace(group, choice=default_choice(problem, target, method))

    return replace(graph, steps=[step if isinstance(step, Fallback) else select(step) for step in graph.steps])


def _weights(graph: FusedGraph) -> set[str]:
    return {name for name, buffer in graph.buffers.items() if buffer.is_weights}


def _plan(
    graph: FusedGraph, groups: Sequence[OperatorGraph], target: Target
) -> tuple[list[Unit], dict[str, TensorInfo]]:
    """The kernels of each operator graph, and all tensors. One that reads only weights goes into the Prepare stage."""
    infos, weights = dict(graph.tensors), _weights(graph)
    units: list[Unit] = []
    prepared: dict[tuple[Kernel, tuple[str, ...]], int] = {}

    def add(stage: Stage, kernel: Kernel, inputs: tuple[str, ...], outputs: tuple[str, ...], group: int) -> None:
        units.append(Unit("", stage, kernel, inputs, outputs, (group,)))

    def add_auxiliary(kernel: Kernel, inputs: tuple[str, ...], group: int) -> str:
        if (index := prepared.get((kernel, inputs))) is not None:  # layers that share weights pack them once
            units[index] = replace(units[index], groups=(*units[index].groups, group))
            return units[index].outputs[0]
        name = f"{kernel.label}:{len(units)}"
        infos[name] = kernel.epilogue.outputs[0]
        is_constant = weights.issuperset(inputs) and not infos[name].is_symbolic
        if infos[name].is_too_large:
            root = groups[group].root
            where = " ".join([root.op.name, *map(repr, root.origins)])
            raise GraphError(f"{where}: too large: {kernel.label} would give over {MAX_ELEMENTS:,} elements")
        if is_constant:
            prepared[kernel, inputs] = len(units)
        add(Stage.PREPARE if is_constant else Stage.RUN, kernel, inputs, (name,), group)
        return name

    for index, group in enumerate(groups):
        assert group.choice
        head, *lookup = split_at_lookup(group, graph.tensors, target) or (group,)
        epilogue, epilogue_inputs = lower_epilogue(head, graph.tensors)
        names = list(group.root.tensors) if group.root.op.is_complex else []
        *auxiliaries, last = group.choice.plan(group.problem(graph.tensors), epilogue, weights.issuperset(names[1:2]))
        for kernel, operands in auxiliaries:
            names.append(add_auxiliary(kernel, tuple(names[i] for i in operands), index))
        kernel, inputs = last.kernel, (*(names[i] for i in last.operands), *epilogue_inputs)
        if lookup:
            kernel, inputs = lookup[1], (add_auxiliary(kernel, inputs, index), add_auxiliary(lookup[0], (), index))
        add(Stage.RUN, kernel, inputs, group.outputs, index)
    return units, infos


def lower(
    graph: FusedGraph, target: Target, tuned: TunedLinks = lambda producer, consumer: None, fuse: bool = True
) -> Workload:
    groups, links = graph.groups, list[Link]()
    units, infos = _plan(graph, groups, target)
    if fuse:
        chains = Chains.best(units, graph, target, tuned)
        if [group.choice for group in chains.groups] != [group.choice for group in groups]:
            units, infos = _plan(graph, chains.groups, target)
        groups, links, units = chains.groups, chains.links, chains.merge(units)
    launches: Counter[str] = Counter()
    is_quantized = [group.is_quantized(graph.tensors) for group in groups]

    def with_arguments(unit: Unit) -> Unit:
        takes_scales = any(
            is_quantized[group] for group in (unit.groups if unit.stage is Stage.RUN else unit.groups[:1])
        )
        kernel, scalars = extract_scalars(unit.kernel) if takes_scales else (unit.kernel, ())
        kernel, sizes = extract_sizes(kernel)
        launches[kernel.name] += 1
        return replace(unit, id=f"{kernel.name}.{launches[kernel.name] - 1}", kernel=kernel, scalars=(*scalars, *sizes))

    units = list(map(with_arguments, units))
    tensors = _describe_tensors(units, infos, graph.tensors, _weights(graph))
    return Workload(target, tuple(groups), tensors, tuple(units), graph, tuple(links))


def _describe_tensors(
    units: Sequence[Unit], infos: Mapping[str, TensorInfo], core: Collection[str], weights: Collection[str]
) -> tuple[WorkloadTensor, ...]:
    read_by_runs = {name for unit in units if unit.stage is Stage.RUN for name in unit.inputs}
    lasting = {*weights, *(name for unit in units if unit.stage is Stage.PREPARE for name in unit.outputs)}

    def describe(name: str) -> WorkloadTensor:
        memory, lifetime = (Memory.CORE, None) if name in core else (Memory.AUXILIARY, Lifetime.TEMPORARY)
        if name in lasting:
            lifetime = Lifetime.PERSISTENT if name in read_by_runs else Lifetime.PREPARE
        return WorkloadTensor(name, infos[name], memory, lifetime)

    return tuple(map(describe, dict.fromkeys(name for unit in units for name in (*unit.inputs, *unit.outputs))))
