"""Winograd that transforms its weights in registers in every run, for small images on a CPU.

There, fetching four times the bytes of weights would take longer than transforming them again.

parallel for vector of output channels, m0 tiles:
    for row of points:
        for input channel:  transform the nine weights to this row; accumulators[points][m0] += input × weight
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms import packing, winograd
from tvm_acl_fusion.schedules.algorithms.base import Plan, te_kernel, tir_kernel
from tvm_acl_fusion.schedules.algorithms.winograd_arithmetic import TILE_SIZES, arithmetic, dot_for, multiply
from tvm_acl_fusion.schedules.algorithms.winograd_transforms import (
    batched_gemm,
    point_offset,
    tile_grid,
    unused_points,
    winograd_input,
    winograd_output,
)
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import (
    Accumulators,
    Argument,
    branch_on_tile_size,
    let,
    loop,
    summation_block,
)
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder
from tvm_acl_fusion.schedules.codegen.contraction import Convolution, MatrixProduct
from tvm_acl_fusion.schedules.codegen.indexing import Expr, ceil_div, clamped, round_up, unravel
from tvm_acl_fusion.schedules.cpu import cost_model, neon
from tvm_acl_fusion.schedules.cpu.gemm import prefetch
from tvm_acl_fusion.schedules.ops import Declined, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT32
from tvm_acl_fusion.schedules.ops.kernel import Config, Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CACHE_LINE, CpuTarget, GpuTarget, Target


@dataclass(frozen=True)
class OnTheFlyWinogradConfig:
    tile_size: int
    m0: int  # Winograd tiles that share each transformed weight
    n0: int  # output channels, which are one vector
    by_lane: bool = False  # whether the tiles are interleaved, so that Neon loads several as one vector
    unused: tuple[tuple[int, int], ...] = ()  # (point, tile) pairs to skip, which the plan finds

    def fields(self) -> dict[str, Any]:
        return {"m0": self.m0, "n0": self.n0, "patch": self.tile_size, "plain_weights": True}


@te_kernel
def interleave_tiles(kernel: Kernel, tiles: Placeholder) -> Element:
    """Writes (group of tiles, input channel, point, tile of the group). The config is the size of a group."""
    return lambda group, k, point, m: tiles(point, tirx.min(group * kernel.config + m, tiles.info.shape[1] - 1), k)


@tir_kernel
def winograd_plain_gemm(
    kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, tiles: Argument, weights: Argument
) -> None:
    config, (products,) = kernel.config, writer.outputs
    (_, count, channels), lanes = kernel.problem.inputs[0].shape, config.n0
    side, numbers = config.tile_size + 2, arithmetic("float32", config.tile_size)
    # Rows that start with 1 save a multiplication. The accumulators are scaled back when they are stored.
    scales = [next(filter(None, row)) for row in numbers.weights]
    matrix = [[value / scale for value in row] for row, scale in zip(numbers.weights, scales, strict=True)]
    combine = numbers.combiner(matrix, codegen.math)
    sizes, panel_size = (ceil_div(products.info.shape[2], lanes), ceil_div(count, config.m0)), 9 * channels * lanes
    step = ceil_div(9 * lanes, side * typical(sizes[1]))  # of the next panel, to prefetch for each input channel

    def inputs(point: int, group: Expr, own: Sequence[Expr], k: Expr) -> list[Expr]:
        if not config.by_lane:
            return [tiles[point_offset(tiles, point, tile) + k] for tile in own]
        first = sum(index * stride for index, stride in zip((group, k, point), tiles.info.strides, strict=False))
        vectors = [let(codegen.fetch(tiles, first + m, lanes), "a") for m in range(0, len(own), lanes)]
        return [neon.shuffled(vectors[m // lanes], [m % lanes] * lanes) for m in range(len(own))]

    with loop(math.prod(sizes), "item", parallel=True) as item:
        panel, group = (let(digit) for digit in unravel(item, sizes))
        for m0 in branch_on_tile_size(group, count, config.m0):
            own = [let(clamped(group * config.m0 + m, count, config.m0)) for m in range(m0)]
            for i, row in enumerate(matrix):
                tile = Accumulators(side * m0, 1, lanes, block=summation_block(channels))
                with loop(channels, "k") as k:
                    ahead = (panel + 1) * panel_size + ((group * side + i) * channels + k) * step
                    for line in range(0, step, CACHE_LINE):
                        prefetch(weights, ahead + line)
                    first = panel * panel_size + k * lanes
                    taps = [
                        [codegen.load(weights, first + (3 * r + s) * channels * lanes, lanes) for r in range(3)]
                        for s in range(3)
                    ]
                    transformed = multiply(
                        matrix, [combine(row, column) for column in taps], combine, codegen.shares_terms
                    )
                    for j, weight in enumerate(transformed):
                        for m, value in enumerate(inputs(i * side + j, group, own, k)):
                            if (i * side + j, m) not in config.unused:
                                tile.accumulate(j * m0 + m, value, [weight])
                    tile.end_step(k)
                tile.finish()
                for j, m in itertools.product(range(side), range(m0)):
                    offset = point_offset(products, i * side + j, own[m])
                    codegen.store(products, offset + panel * lanes, tile[j * m0 + m, 0] * (scales[i] * scales[j]))


def _unused(problem: Problem, size: int, m0: int) -> tuple[tuple[int, int], ...]:
    """The products to skip. The code knows its tiles only if it holds them all."""
    return tuple(sorted(unused_points(problem, size))) if math.prod(tile_grid(problem, size)) == m0 else ()


class OnTheFlyWinograd(winograd.Winograd):
    def check(self, problem: Problem, target: Target | None) -> Declined | None:
        applies = not isinstance(target, GpuTarget) and dot_for(problem) == FLOAT32 and Convolution(problem).taps == 9
        return super().check(problem, target) or (
            None if applies else Declined("it needs float32 arithmetic, nine taps and a CPU")
        )

    def cpu_configs(self, problem: Problem, size: int, target: CpuTarget) -> list[tuple[float, Config]]:
        conv, count, side = Convolution(problem), typical(math.prod(tile_grid(problem, size))), size + 2
        if (m0 := min((target.tile_registers - 8) // side, count)) <= 1 or size not in TILE_SIZES:
            return []
        groups = ceil_div(count, m0)
        operations = side * side * count - len(_unused(problem, size, m0)) + 2 * groups * side * (side + 1)
        computing = operations / target.core.fma_pipes * conv.k * ceil_div(conv.n, target.lanes) * 1.1
        cycles = cost_model.with_cold_weights(computing, 36 * conv.k * conv.n, target)
        cycles += winograd.cpu_transform_cycles(problem, size, target)
        return [(cycles, OnTheFlyWinogradConfig(size, ceil_div(count, groups), target.lanes, target.is_neon))]

    def search_space(self, problem: Problem, target: Target) -> Iterable[Config]:
        assert isinstance(target, CpuTarget)
        return [config for size in TILE_SIZES for _, config in self.cpu_configs(problem, size, target)]

    def check_config(self, problem: Problem, config: Config, target: Target) -> Declined | None:
        assert isinstance(target, CpuTarget)
        if config.tile_size not in TILE_SIZES or config.n0 != target.lanes:
            return Declined(f"winograd's tile size is one of {TILE_SIZES}, and n0 is here one vector")
        return target.check_tile(config.m0 * (config.tile_size + 2), config.n0)

    def configs_from(self, fields: Mapping[str, Any], target: Target) -> Iterable[Config]:
        is_neon = isinstance(target, CpuTarget) and target.is_neon
        return [OnTheFlyWinogradConfig(fields["patch"], fields["m0"], fields["n0"], is_neon)]

    def plan(self, plan: Plan, config: Config) -> None:
        (source, weights), problem, size = plan.inputs, plan.problem, config.tile_size
        gemm, panels = batched_gemm(problem, size, padded=True), packing.panels_shape(Convolution(problem), config.n0)
        weights = plan.add(
            packing.pack_weights, {"weights": weights}, TensorInfo(panels), FLOAT32, packing.weights_only(problem)
        )
        tiles = plan.add(winograd_input, {"source": source}, gemm.inputs[0], size)
        if config.by_lane:
            (points, count, channels), m0 = tiles.info.shape, config.m0
            interleaved = TensorInfo((ceil_div(count, m0), channels, points, round_up(m0, config.n0)))
            tiles = plan.add(interleave_tiles, {"tiles": tiles}, interleaved, m0, gemm)
        operands = {"tiles": tiles, "weights": weights}
        config = replace(config, unused=_unused(problem, size, config.m0))
        products = plan.add(winograd_plain_gemm, operands, gemm.output, config, gemm, MatrixProduct(gemm).flops)
        operands = {"products": products, "source": source, "plain_weights": weights}
        plan.finish(winograd_output, operands, size, label="winograd_output")
