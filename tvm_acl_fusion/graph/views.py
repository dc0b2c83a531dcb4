"""Describes the result of reshapes, transposes and slices by where it lies in the first operand's buffer."""

from dataclasses import replace

from tvm import ir, tirx

from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback, FusedGraph, Step, TensorTable
from tvm_acl_fusion.graph.fusion import remove_dead_code
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.relay_patterns.blocks import ints, known_shape, op_name, origins_of, permutation_of
from tvm_acl_fusion.relay_patterns.canonical_forms import RESHAPES
from tvm_acl_fusion.relay_patterns.partition import Unmatched, info_of
from tvm_acl_fusion.schedules.ops import Node, Rearrange, is_symbolic
from tvm_acl_fusion.schedules.ops.scatter import Scatter
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target


def moved(layout: Scatter, movement: Unmatched) -> Scatter | None:
    """`layout` is that of the operand. None if strides cannot describe the result."""
    call = movement.binding.value
    shape = known_shape(call)
    if op_name(call) in RESHAPES:
        return layout.before_reshape(shape)  # a reshape is its own inverse
    if op_name(call) == "permute_dims":
        return layout.transposed(permutation_of(call))
    if not all(isinstance(x, ir.Tuple) and all(isinstance(y, tirx.IntImm) for y in x.fields) for x in call.args[1:]):
        return None
    axes, begin, _, *strides = (ints(arg.fields) for arg in call.args[1:])
    if any(stride != 1 for own in strides for stride in own) or is_symbolic(*(layout.shape[axis] for axis in axes)):
        return None
    result: Scatter | None = layout
    for axis, start in zip(axes, begin, strict=True):
        first = slice(start, None).indices(layout.shape[axis])[0]
        result = result and result.part(axis % len(shape), first, shape[axis])
    return result


def rearrange_views(graph: FusedGraph, target: Target) -> FusedGraph:
    """On a CPU, makes one kernel of each run of transposes and slices of float32 that is left."""
    if not isinstance(target, CpuTarget):
        return graph
    table, views = TensorTable(graph), dict[Buffer, tuple[Buffer, Scatter]]()
    narrow = {graph.buffers[name] for name, info in graph.tensors.items() if info.dtype != "float32"}

    def rewrite(step: Step) -> Step:
        if not (isinstance(step, Fallback) and step.source.is_movement):
            return step
        call, (operand,) = step.source.binding.value, step.inputs[:1]
        info, result = info_of(call.args[0]), info_of(call)
        if (
            operand in narrow
            or info.dtype != "float32"
            or info.is_too_large
            or 0 in (info.size, result.size)
            or not info.shape
        ):
            narrow.add(step.output)
            return step
        for source, layout in filter(None, [views.get(operand), (operand, info.layout)]):
            if own := moved(layout, step.source):
                views[step.output] = source, own
                if op_name(call) not in RESHAPES:
                    name, output = table.name(source, replace(result, scatter=own)), table.name(step.output, result)
                    return OperatorGraph((Node(Rearrange(), (name,), output, origins_of(call)),), (output,))
                break
        return step

    return remove_dead_code(FusedGraph(list(map(rewrite, graph.steps)), table.tensors, table.buffers))
