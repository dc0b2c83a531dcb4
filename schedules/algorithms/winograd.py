"""Winograd's F(p×p, 3×3): three transforms around a batched GEMM.

output tile = Aᵀ [ (G w Gᵀ) ⊙ (Bᵀ d B) ] A,  summed over the input channels
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tvm_acl_fusion.schedules.algorithms import packing
from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Operand, Plan, interleaved, tir_kernel
from tvm_acl_fusion.schedules.algorithms.gemm import check_auxiliary_size, tiles_from
from tvm_acl_fusion.schedules.algorithms.winograd_arithmetic import LONGEST_INTEGER_K, dot_for, tile_sizes
from tvm_acl_fusion.schedules.algorithms.winograd_transforms import (
    batched_gemm,
    summed_channels,
    tile_grid,
    winograd_input,
    winograd_output,
    winograd_weights,
    wrapping_definitions,
)
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter, GemmOperands, GemmTile
from tvm_acl_fusion.schedules.codegen.builder import Argument
from tvm_acl_fusion.schedules.codegen.contraction import Convolution, MatrixProduct
from tvm_acl_fusion.schedules.codegen.k_packing import is_integer
from tvm_acl_fusion.schedules.cpu import cost_model as cpu_costs
from tvm_acl_fusion.schedules.cpu.gemm import CpuTile
from tvm_acl_fusion.schedules.gpu import tiles as gpu_tiles
from tvm_acl_fusion.schedules.gpu.mobile import tiles as mobile_tiles
from tvm_acl_fusion.schedules.ops import Conv, Declined, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, FLOAT32
from tvm_acl_fusion.schedules.ops.kernel import Config, Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import AVX512, CACHE_LINE, CpuTarget, GpuTarget, Target

_TRANSFORM_INSTRUCTIONS = 1.4  # for each transformed vector, and each point along one side of its tile
_HEADROOM = 4  # a symbolic image may well have so many times the typical pixels


@dataclass(frozen=True)
class WinogradConfig:
    tile_size: int  # the side p of an output tile
    gemm: GemmTile

    def fields(self) -> dict[str, Any]:
        return self.gemm.fields() | {"patch": self.tile_size}


def emit_gemm(problem: Problem, tile: GemmTile, source: Argument, weights: Argument, writer: EpilogueWriter) -> None:
    tile.emit(MatrixProduct(problem), GemmOperands(source, weights, wraps=True), writer)


@tir_kernel
def winograd_gemm(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, tiles: Argument, weights: Argument) -> None:
    with wrapping_definitions(codegen, kernel.config.dot.is_packed):
        emit_gemm(kernel.problem, kernel.config, tiles, weights, writer)


def cpu_gemm_tiles(problem: Problem, size: int, target: CpuTarget) -> list[tuple[float, CpuTile]]:
    """Tiles for the batched GEMM, with its cycles, the fastest first."""
    gemm = batched_gemm(problem, size)
    ranked = cpu_costs.ranked(MatrixProduct(gemm), dot_for(problem), target)
    return [(cpu_costs.with_cold_weights(cycles, gemm.inputs[1].nbytes, target), tile) for cycles, tile in ranked]


def scratch_bytes(problem: Problem, size: int) -> int:
    """The size of the transformed inputs and outputs together."""
    gemm = batched_gemm(problem, size)
    return gemm.inputs[0].nbytes + gemm.output.nbytes


def neon_transform_cycles(problem: Problem, size: int, target: CpuTarget) -> float:
    """With vectors as short as Neon's, the transforms' arithmetic may take longer than their loads and stores."""
    vectors = scratch_bytes(problem, size) / (4 * target.lanes)
    return vectors * _TRANSFORM_INSTRUCTIONS * (size + 2) / target.core.fma_pipes if target.is_neon else 0


def cpu_transform_cycles(problem: Problem, size: int, target: CpuTarget) -> float:
    """Both transforms are bound by memory, and take longer once their scratch tensors leave the caches."""
    scratch = scratch_bytes(problem, size)
    is_cached = scratch * (_HEADROOM if problem.output.is_symbolic else 1) <= 4 * target.core.l2_bytes
    return max(
        scratch / target.core.warm_bytes_a_cycle * (1 if is_cached else 3), neon_transform_cycles(problem, size, target)
    )


class Winograd(Algorithm):
    """Four kernels: one transforms the weights, one the input, one multiplies, and one transforms the output."""

    operators, method = (Conv,), "winograd"

    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        conv = Convolution(problem)
        height, width = conv.height, conv.width
        if (height.kernel, width.kernel) != (3, 3):
            return Declined(f"winograd needs a 3×3 kernel, not {height.kernel}×{width.kernel}")
        if {height.stride, width.stride, height.dilation, width.dilation, conv.groups} != {1}:
            return Declined("winograd needs a stride of 1, a dilation of 1 and one group")
        if is_integer(problem) and isinstance(target, GpuTarget):
            return Declined(f"on a GPU winograd accepts floats, not {conv.source.type_name}")
        k = summed_channels(problem.inputs[1])
        if is_integer(problem) and (conv.k % 2 or k > LONGEST_INTEGER_K or conv.n % AVX512.lanes):
            return Declined(
                f"in integers winograd needs an even number of input channels, at most {LONGEST_INTEGER_K}, "
                f"and a multiple of {AVX512.lanes} output channels"
            )
        tiles = typical(math.prod(tile_grid(problem, 2)))
        return check_auxiliary_size(self.method, 36 * max(tiles, k) * max(k, conv.n))

    def is_preferred(self, problem: Problem, target: Target) -> bool:
        conv = Convolution(problem)
        if isinstance(target, CpuTarget):
            return conv.k_stride == 1
        # Transformed float16 weights would take eight times the bytes.
        if conv.k < 8 or conv.n <= 8 or problem.inputs[1].dtype == "float16":
            return False
        direct = mobile_tiles.cycles(conv.flops // 2, problem.inputs[1].nbytes, target)
        return bool(target.local_memory) or _mobile_cycles(problem, _gpu_tile_size(problem, target), target) < direct

    def cpu_configs(self, problem: Problem, size: int, target: CpuTarget) -> list[tuple[float, Config]]:
        """Configs for one tile size, with their cycles, the fastest first."""
        transforms = cpu_transform_cycles(problem, size, target)
        return [
            (cycles + transforms, WinogradConfig(size, tile)) for cycles, tile in cpu_gemm_tiles(problem, size, target)
        ]

    def _ranked_on_cpu(self, problem: Problem, target: CpuTarget) -> list[tuple[float, Config]]:
        configs = [pair for size in tile_sizes(problem, target) for pair in self.cpu_configs(problem, size, target)]
        return sorted(configs, key=lambda pair: pair[0])

    def cost(self, problem: Problem, target: Target) -> float:
        if isinstance(target, CpuTarget):
            return min((cycles for cycles, _ in self._ranked_on_cpu(problem, target)), default=math.inf)
        if not target.local_memory:
            return 0
        gemm = batched_gemm(problem, _gpu_tile_size(problem, target))
        # The two transforms overlap in part, so they count as one launch.
        transforms = gpu_tiles.launch_cycles([problem.inputs[0], *gemm.inputs, gemm.output, problem.output], target)
        return gpu_tiles.cycles(MatrixProduct(gemm), target) + transforms

    def default_config(self, problem: Problem, target: Target) -> Config:
        if isinstance(target, CpuTarget):
            return next((config for _, config in self._ranked_on_cpu(problem, target)), None)
        size = _gpu_tile_size(problem, target)
        return WinogradConfig(size, gpu_tiles.default(MatrixProduct(batched_gemm(problem, size)), FLOAT32, target))

    def search_space(self, problem: Problem, target: Target) -> Iterable[Config]:
        def configs(size: int) -> list[WinogradConfig]:
            if isinstance(target, CpuTarget):
                tiles: Iterable[GemmTile] = cpu_costs.with_other_blocks(
                    [x for _, x in cpu_gemm_tiles(problem, size, target)]
                )
            else:
                tiles = gpu_tiles.candidates(MatrixProduct(batched_gemm(problem, size)), FLOAT32, target)
            return [WinogradConfig(size, tile) for tile in tiles]

        return interleaved(map(configs, tile_sizes(problem, target)))

    def check_config(self, problem: Problem, config: Config, target: Target) -> Declined | None:
        dot = dot_for(problem) if isinstance(target, CpuTarget) else FLOAT32
        if config.tile_size not in (sizes := tile_sizes(problem, target)) or config.gemm.dot != dot:
            return Declined(f"winograd's tile size is one of {sizes}, and its dot here {dot.name!r}")
        return config.gemm.check(MatrixProduct(batched_gemm(problem, config.tile_size)), target)

    def configs_from(self, fields: Mapping[str, Any], target: Target) -> Iterable[Config]:
        return [WinogradConfig(fields["patch"], tile) for tile in tiles_from(fields, target)]

    def plan_weights(self, plan: Plan, config: WinogradConfig) -> tuple[Operand, dict[str, Operand]]:
        """Adds the Prepare kernels. Returns the transformed weights, and the operand for recomputing outliers."""
        problem, weights, tile = plan.problem, {"weights": plan.inputs[1]}, config.gemm
        gemm, reduced = batched_gemm(problem, config.tile_size), packing.weights_only(problem)
        panels = TensorInfo(packing.panels_shape(MatrixProduct(gemm), tile.panel, tile.k_step), gemm.output.dtype)
        transformed = plan.add(winograd_weights, weights, panels, config.tile_size, reduced)
        if is_integer(problem):
            return transformed, {}
        plain = TensorInfo(packing.panels_shape(Convolution(problem), CACHE_LINE), problem.inputs[1].value_type)
        return transformed, {"plain_weights": plan.add(packing.pack_weights, weights, plain, FLOAT32, reduced)}

    def plan(self, plan: Plan, config: Config) -> None:
        plan.problem = replace(plan.problem, half_arithmetic=config.gemm.dot == FLOAT16)
        source, size, gemm = plan.inputs[0], config.tile_size, batched_gemm(plan.problem, config.tile_size)
        weights, for_outliers = self.plan_weights(plan, config)
        tiles = plan.add(winograd_input, {"source": source}, gemm.inputs[0], size)
        flops = MatrixProduct(gemm).flops * config.gemm.dot.pack
        products = plan.add(winograd_gemm, {"tiles": tiles, "weights": weights}, gemm.output, config.gemm, gemm, flops)
        for_outliers = {"source": source, **for_outliers} if for_outliers else {}
        plan.finish(winograd_output, {"products": products, **for_outliers}, size, label="winograd_output")


def _mobile_cycles(problem: Problem, size: int, target: GpuTarget) -> float:
    """The scratch tensors are written and read again. The transforms' own arithmetic hides behind that."""
    gemm = batched_gemm(problem, size)
    traffic = gemm.inputs[1].nbytes + 2 * scratch_bytes(problem, size)
    return mobile_tiles.cycles(MatrixProduct(gemm).flops // 2, traffic, target)


def _gpu_tile_size(problem: Problem, target: GpuTarget) -> int:
    if not target.local_memory:
        return min((4, 2), key=lambda size: _mobile_cycles(problem, size, target))
    return 4 if min(map(typical, problem.output.shape[-3:-1])) > 4 else 2
