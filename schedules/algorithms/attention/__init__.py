"""Attention as one kernel with an online softmax, so that no matrix of scores is ever stored."""

import math

from tvm_acl_fusion.schedules.algorithms.attention import cpu, gpu
from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan
from tvm_acl_fusion.schedules.ops import Attention, typical
from tvm_acl_fusion.schedules.ops.kernel import Config, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target


class FlashAttention(Algorithm):
    operators = (Attention,)

    def default_config(self, problem: Problem, target: Target) -> Config:
        return cpu.config_for(problem, target) if isinstance(target, CpuTarget) else gpu.config_for(problem, target)

    def plan(self, plan: Plan, config: Config) -> None:
        queries, keys, values, *masks = plan.inputs
        is_cpu = isinstance(config, cpu.CpuAttentionConfig)
        masks = [cpu.plan_mask(plan, mask, config) for mask in masks] if is_cpu else masks
        operands = {"queries": queries, "keys": keys, "values": values} | {f"mask{i}": x for i, x in enumerate(masks)}
        scores = math.prod(queries.info.shape[:-1]) * keys.info.shape[-1]
        flops = typical(2 * scores * (queries.info.shape[-1] + values.info.shape[-1]))
        plan.finish(cpu.cpu_attention if is_cpu else gpu.gpu_attention, operands, config, flops)
