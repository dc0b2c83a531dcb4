"""Pure functions from (target, problem) to a method and a tile config that are fast without tuning."""

from schedules.configs import cpu, gpu
from schedules.kernel import Config, Problem
from schedules.targets import CpuTarget, Target
from schedules.vocabulary import Conv2d, ConvTranspose2d, DepthwiseConv2d, MatMul


def default_method(problem: Problem, target: Target) -> str:
    if isinstance(problem.op, Conv2d) and not isinstance(problem.op, DepthwiseConv2d):
        return cpu.method(problem, target) if isinstance(target, CpuTarget) else gpu.method(problem, target)
    return "gemm" if isinstance(problem.op, MatMul) else "direct"


def default_config(problem: Problem, method: str, target: Target) -> Config | None:
    """None for the roots that have no tiles to choose."""
    if not isinstance(problem.op, Conv2d | ConvTranspose2d | MatMul):
        return None
    return cpu.config(problem, method, target) if isinstance(target, CpuTarget) else gpu.config(problem, method, target)
