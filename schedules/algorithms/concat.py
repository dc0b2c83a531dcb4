"""Concatenation of channels: each input passes through the epilogue to its columns."""

import math

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Argument
from tvm_acl_fusion.schedules.codegen.indexing import offset_of
from tvm_acl_fusion.schedules.ops import Concat
from tvm_acl_fusion.schedules.ops.kernel import Kernel


@tir_kernel
def concat(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, **named_parts: Argument) -> None:
    parts, output = list(named_parts.values()), kernel.problem.output
    widths = [part.info.shape[-1] for part in parts]
    for row, column, lanes, segment in codegen.points(math.prod(output.shape[:-1]), widths):
        info = parts[segment].info
        offset = info.offset + offset_of(row, info.shape[:-1], info.strides[:-1]) + column * info.strides[-1]
        value = codegen.load(parts[segment], offset, lanes, info.strides[-1])
        writer.write(row, sum(widths[:segment]) + column, value, lanes)


class ConcatCopy(Algorithm):
    operators = (Concat,)

    def plan(self, plan: Plan, config: None) -> None:
        plan.finish(concat, {f"part{part.number}": part for part in plan.inputs})
