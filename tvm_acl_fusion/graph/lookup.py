"""Finds the end of an epilogue that a lookup table can replace."""

from collections.abc import Mapping
from dataclasses import replace

from tvm_acl_fusion.graph.epilogue import lower_steps
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.schedules.algorithms.lookup import ENTRIES, look_up, lookup_table
from tvm_acl_fusion.schedules.ops import Epilogue, Quantize, TensorInfo, typical
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

_LEAST_SIZE = 4 * ENTRIES  # values that repay one more kernel


def split_at_lookup(
    group: OperatorGraph, tensors: Mapping[str, TensorInfo], target: Target
) -> tuple[OperatorGraph, Kernel, Kernel] | None:
    """If the group ends with a function from one 8-bit value to another, such as a quantised SiLU: the group up to that
    value, the kernel that makes the table, and the kernel that reads it.

    On Neon the table is ten times as fast as the arithmetic.
    """
    last, output = group.nodes[-1], tensors[group.outputs[0]]
    ends_in_bytes = isinstance(last.op, Quantize) and group.outputs == (last.output,) and output.dtype != "int16"
    ends_in_bytes = ends_in_bytes and output == output.dense
    if not (isinstance(target, CpuTarget) and target.is_neon and ends_in_bytes and typical(output.size) >= _LEAST_SIZE):
        return None
    for end, node in enumerate(group.nodes[:-1], 1):
        tail = group.nodes[end:]
        if isinstance(node.op, Quantize) and OperatorGraph(tail).inputs == [node.output]:
            entries, indices = TensorInfo((ENTRIES,), output.dtype), TensorInfo(output.shape, node.op.dtype)
            shaped = {x.output: replace(tensors[x.output], shape=entries.shape) for x in tail}
            epilogue, _ = lower_steps(tail, node.output, group.outputs, shaped)
            table = Kernel("lookup_table", lookup_table, Problem(None, (), entries), (), epilogue, node.op.dtype)
            operands, plain = (("source", indices), ("table", entries)), TensorInfo(output.shape, output.dtype)
            reader = Kernel("look_up", look_up, Problem(None, (), plain), operands, Epilogue((plain,)))
            return replace(group, nodes=group.nodes[:end], outputs=(node.output,)), table, reader
    return None
