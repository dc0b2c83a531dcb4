"""Reports what fused, how, and why the rest did not, as data that JSON can hold."""

import json
from collections import defaultdict
from typing import Any

from tvm_acl_fusion.compiler.passes import Compilation
from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback
from tvm_acl_fusion.graph.workload import Memory, Unit, Workload
from tvm_acl_fusion.relay_patterns.blocks import op_name, origins_of
from tvm_acl_fusion.schedules.ops import Copy, typical


def _describe_fallback(step: Fallback) -> dict[str, Any]:
    call = step.source.binding.value
    name = str(op_name(call)).removeprefix("nn.")
    if name.startswith("call_"):
        name = str(getattr(call.args[0], "name_hint", None) or getattr(call.args[0], "global_symbol", name))
    return {"op": name, "nodes": origins_of(call), "reason": step.source.reason}


def describe(compilation: Compilation) -> dict[str, Any]:
    """Each entry has a `step`, its position in the execution order, and `after`, the steps that it reads from.

    The steps of branches and loop bodies follow those of the main graph.
    """
    options = compilation.options
    groups: list[dict[str, Any]] = []
    unfused: list[dict[str, Any]] = []
    for workload in compilation.regions:
        _describe_steps(workload, groups, unfused)
    tuned = [x.problem(region.graph.tensors) for region in compilation.regions for x in region.groups if x.tuned]
    plan = {"target": options.machine.name, "groups": groups, "unfused": unfused, "precision": options.precision}
    return dict(json.loads(json.dumps(plan | {"records": options.best_configs.summary(tuned)})))


def _describe_steps(workload: Workload, groups: list[dict[str, Any]], unfused: list[dict[str, Any]]) -> None:
    graph, earlier = workload.graph, len(groups)
    tensors = {tensor.name: tensor for tensor in workload.tensors}
    units: dict[int, list[Unit]] = defaultdict(list)
    for unit in workload.units:
        for index in unit.groups:
            units[index].append(unit)

    def describe_group(index: int) -> dict[str, Any]:
        group = workload.groups[index]
        written = [tensors[name] for unit in units[index] for name in unit.outputs]
        return {
            "ops": [node.op.name for node in group.nodes if node is group.root or node.op != Copy()],
            "nodes": list(dict.fromkeys(name for node in group.nodes for name in node.origins)),
            "shape": list(map(typical, graph.tensors[group.outputs[0]].shape)),
            "dtype": graph.tensors[group.outputs[0]].dtype,
            "weights_dtype": graph.tensors[group.root.tensors[1]].dtype if group.root.op.has_weights else None,
            "method": group.method,
            "config": group.choice and group.choice.fields(workload.target),
            "tuned": group.tuned,
            "fusions": [decision._asdict() for decision in group.decisions],
            "kernels": [{"name": unit.id, "stage": unit.stage, "flops": unit.kernel.flops} for unit in units[index]],
            "memory": [
                {"name": tensor.name, "bytes": tensor.size, "alignment": tensor.alignment, "lifetime": tensor.lifetime}
                for tensor in written
                if tensor.memory is Memory.AUXILIARY
            ],
        }

    producers: dict[Buffer, set[int]] = defaultdict(set)
    for step in graph.steps:
        after, position = set().union(*(producers[x] for x in graph.reads(step))), len(groups) + len(unfused)
        order = {"step": position, "after": sorted(after)}
        if not isinstance(step, Fallback):
            groups.append(describe_group(len(groups) - earlier) | order)
        elif step.source.reason:
            unfused.append(_describe_fallback(step) | order)
        is_listed = len(groups) + len(unfused) > position
        for buffer in graph.writes(step):
            producers[buffer] |= {position} if is_listed else after
