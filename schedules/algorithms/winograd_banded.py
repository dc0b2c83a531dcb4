"""Winograd in one kernel, for large images on a CPU: the transformed tiles never leave a core's cache.

parallel for band of tiles:  transform the input; multiply; transform the output, with the epilogue
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms import winograd
from tvm_acl_fusion.schedules.algorithms.base import Plan, tir_kernel
from tvm_acl_fusion.schedules.algorithms.gemm import tiles_from
from tvm_acl_fusion.schedules.algorithms.winograd_arithmetic import tile_sizes
from tvm_acl_fusion.schedules.algorithms.winograd_transforms import (
    batched_gemm,
    emit_input_transform,
    emit_output_transform,
    tile_grid,
    wrapping_definitions,
)
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Argument, let, loop, scratch
from tvm_acl_fusion.schedules.codegen.contraction import MatrixProduct
from tvm_acl_fusion.schedules.codegen.indexing import as_size, ceil_div, round_up
from tvm_acl_fusion.schedules.cpu import cost_model
from tvm_acl_fusion.schedules.cpu.backend import CpuCodegen
from tvm_acl_fusion.schedules.ops import Declined, Epilogue
from tvm_acl_fusion.schedules.ops.dims import is_symbolic, typical
from tvm_acl_fusion.schedules.ops.kernel import Config, Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, GpuTarget, Target

_LEAST_BAND = 24  # tiles, which repay fetching the weights from beyond L2
_STREAMING_RATIO = 8  # of the transformed tiles' bytes to the weights'


@dataclass(frozen=True)
class BandedWinogradConfig(winograd.WinogradConfig):
    band: int  # Winograd tiles that go through all three steps together

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"band": self.band}


@tir_kernel
def winograd_bands(
    kernel: Kernel,
    codegen: CpuCodegen,
    writer: EpilogueWriter,
    source: Argument,
    weights: Argument,
    plain_weights: Argument | None = None,
) -> None:
    problem, size, serial = kernel.problem, kernel.config.tile_size, codegen.serial()
    count = math.prod(tile_grid(problem, size))
    m0, band = kernel.config.gemm.m0, kernel.config.band if is_symbolic(count) else min(kernel.config.band, count)
    whole = batched_gemm(problem, size, round_up(band, m0) if is_symbolic(count) else band)
    with (
        wrapping_definitions(codegen, kernel.config.gemm.dot.is_packed),
        loop(ceil_div(count, band), "band", parallel=True) as index,
    ):
        tiles, products = scratch("tiles", whole.inputs[0]), scratch("products", whole.output)
        if is_symbolic(count):  # the last band is shorter, and the GEMM computes a few rows that nothing reads
            first = index * band
            rows = as_size(let(tirx.min(count - first, band), "rows"), band)
            used, gemm = batched_gemm(problem, size, rows), batched_gemm(problem, size, round_up(rows, m0))
        else:  # the last band overlaps the one before it
            first, used, gemm = let(tirx.min(index * band, count - band), "first"), whole, whole
        emit_input_transform(problem, size, serial, source, tiles.seen_as(used.inputs[0]), first)
        to_products = EpilogueWriter(serial, Epilogue((gemm.output,)), [], [products])
        winograd.emit_gemm(gemm, kernel.config.gemm, tiles, weights, to_products)
        to_outputs = EpilogueWriter(serial, kernel.epilogue, writer.inputs, writer.outputs)
        emit_output_transform(problem, size, to_outputs, products.seen_as(used.output), source, plain_weights, first)


class BandedWinograd(winograd.Winograd):
    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        return super().check(problem, target) or (Declined("it needs a CPU") if isinstance(target, GpuTarget) else None)

    def cpu_configs(self, problem: Problem, size: int, target: CpuTarget) -> list[tuple[float, Config]]:
        """Each band reads all the weights, so they must be small. There must be bands for every thread."""
        cycles, tile = winograd.cpu_gemm_tiles(problem, size, target)[0]
        count, scratch_bytes = typical(math.prod(tile_grid(problem, size))), winograd.scratch_bytes(problem, size)
        weight_bytes, l2_bytes = batched_gemm(problem, size).inputs[1].nbytes, target.core.l2_bytes
        least_band = _LEAST_BAND if weight_bytes > 3 * l2_bytes // 4 and not target.is_neon else 1
        may_stream = not target.is_neon and scratch_bytes >= _STREAMING_RATIO * weight_bytes
        if (weight_bytes > 3 * l2_bytes // 2 and not may_stream) or count < 16 * tile.m0:
            return []
        block = max(ceil_div(least_band, tile.m0), l2_bytes // 4 * count // (scratch_bytes * tile.m0))
        config = BandedWinogradConfig(size, replace(tile, block=block), block * tile.m0)
        moving = scratch_bytes / target.core.warm_bytes_a_cycle * 1.2
        return [(cycles + max(moving, winograd.neon_transform_cycles(problem, size, target)), config)]

    def search_space(self, problem: Problem, target: Target) -> Iterable[Config]:
        assert isinstance(target, CpuTarget)
        for size in tile_sizes(problem, target):
            for _, default in self.cpu_configs(problem, size, target):
                tiles = [
                    replace(x, block=ceil_div(default.band, x.m0))
                    for _, x in winograd.cpu_gemm_tiles(problem, size, target)
                ]
                yield from (BandedWinogradConfig(size, x, x.block * x.m0) for x in cost_model.with_other_blocks(tiles))

    def configs_from(self, fields: Mapping[str, Any], target: Target) -> Iterable[Config]:
        band = fields.get("band", 0)
        return [BandedWinogradConfig(fields["patch"], tile, band) for tile in tiles_from(fields, target) if band > 0]

    def plan(self, plan: Plan, config: Config) -> None:
        weights, for_outliers = self.plan_weights(plan, config)
        flops = MatrixProduct(batched_gemm(plan.problem, config.tile_size)).flops * config.gemm.dot.pack
        operands = {"source": plan.inputs[0], "weights": weights, **for_outliers}
        plan.finish(winograd_bands, operands, config, flops, "winograd_bands")
