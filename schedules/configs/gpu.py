"""GPU tiles: staged through local memory where that is on the chip, and in registers alone elsewhere."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from schedules import winograd
from schedules.definitions.contraction import Contraction, Convolution, contraction_of
from schedules.gpu.contraction import local_floats
from schedules.gpu.opencl import VECTOR
from schedules.indexing import ceil_div
from schedules.kernel import GpuConfig, Problem
from schedules.methods import check_method
from schedules.targets import GpuTarget
from schedules.vocabulary import Declined, DepthwiseConv2d


def method(problem: Problem, target: GpuTarget) -> str:
    conv = Convolution(problem)
    if conv.is_pointwise:
        return "gemm"
    suits_winograd = not check_method(problem, "winograd") and conv.depth >= 8 and conv.columns > 8
    if target.local_memory:
        # Its two more launches pay only when there is much to multiply.
        return (
            "winograd"
            if suits_winograd and min(conv.depth, conv.columns) >= 64 and conv.flops > 1e7 * target.cores
            else "direct"
        )
    if suits_winograd:
        return "winograd"
    return (
        "direct"
        if conv.depth < VECTOR or target.architecture in ("midgard", "bifrost") or check_method(problem, "indirect")
        else "indirect"
    )


def config(problem: Problem, method: str, target: GpuTarget) -> GpuConfig:
    if isinstance(problem.op, DepthwiseConv2d):
        return _depthwise(problem, target)
    patch = 0
    if method == "winograd":
        patch = 4 if min(problem.output.shape[1:3]) > 4 else 2
        problem = winograd.products(problem, patch)
    contraction = contraction_of(problem, method)
    tiles = _staged(contraction, target) if target.local_memory else _in_registers(contraction, method, target)
    return replace(tiles, patch=patch)


def _depthwise(problem: Problem, target: GpuTarget) -> GpuConfig:
    assert isinstance(problem.op, DepthwiseConv2d)
    output = problem.output
    n0 = math.gcd(output.shape[3], VECTOR) if problem.op.groups == output.shape[3] else 1
    shares_pixels = problem.op.window.stride[1] == 1 and problem.inputs[1].shape[2] > 1
    plenty = output.size >= 4 * n0 * target.cores * target.work_group
    return GpuConfig(2 if shares_pixels and plenty else 1, n0)


def _in_registers(contraction: Contraction, method: str, target: GpuTarget) -> GpuConfig:
    """After Arm Compute Library's defaults."""
    if contraction.columns <= 4:
        m0, n0, k0 = 1, 2, 16
    elif target.architecture in ("midgard", "bifrost"):
        m0, n0, k0 = (2 if contraction.columns > 16 else 1), 4, 8
    elif method == "indirect":
        m0, n0, k0 = (5 if contraction.rows >= 16000 else 4), 4, 4
    elif contraction.rows < 64:
        m0, n0, k0 = (4, 2, 8) if target.name == "mali-g57" and contraction.rows > 1 else (1, 1, 16)
    else:
        m0, n0, k0 = 4, 4, 4
    across = min(_power_of_two(ceil_div(contraction.columns, n0)), 8, target.work_group)
    down = min(_power_of_two(ceil_div(contraction.rows, m0)), target.work_group // across)
    return GpuConfig(m0, n0, math.gcd(k0, contraction.depth), (down, across, 1))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@cache
def staged_configs(target: GpuTarget) -> list[GpuConfig]:
    """Every staged config that fits the target."""

    def candidates() -> Iterator[GpuConfig]:
        tiles = [(1, 4), (2, 4), (4, 4), (8, 4), (4, 8), (8, 8)]
        for (m0, n0), k0, *threads in itertools.product(
            tiles, (4, 8, 16), (1, 2, 4, 8, 16, 32), (1, 2, 4, 8, 16), (1, 2, 4, 8, 16, 32)
        ):
            yield GpuConfig(m0, n0, k0, (threads[0], threads[1], threads[2]), staged=True)

    return [
        tiles
        for tiles in candidates()
        if min(64, target.work_group) <= math.prod(tiles.threads) <= target.work_group
        and 4 * local_floats(tiles) <= target.local_memory
        and _fetches(tiles) <= 12
    ]


def _fetches(tiles: GpuConfig) -> float:
    """Vectors that each thread holds in flight."""
    return (tiles.m0 * tiles.threads[0] + tiles.panel) * tiles.depth_step / VECTOR / math.prod(tiles.threads)


def staged_cycles(contraction: Contraction, tiles: GpuConfig, target: GpuTarget) -> float:
    threads, height = math.prod(tiles.threads), tiles.m0 * tiles.threads[0]
    groups = contraction.groups * ceil_div(contraction.rows, height) * ceil_div(contraction.columns, tiles.panel)
    steps = ceil_div(contraction.taps * contraction.depth, tiles.depth_step)
    per_core = ceil_div(groups, target.cores)
    issue = tiles.k0 * (tiles.m0 * tiles.n0 + 2 * (tiles.m0 + tiles.n0)) + 25 * _fetches(tiles) + 20
    finish = tiles.m0 * tiles.n0 * 6 + 60
    traffic = (height + tiles.panel) * tiles.depth_step * 4 / 32
    return (
        steps * (max(per_core * threads / 128 * issue, per_core * traffic, issue) + 300)
        + per_core * threads / 128 * finish
    )


def _staged(contraction: Contraction, target: GpuTarget) -> GpuConfig:
    return min(staged_configs(target), key=lambda tiles: staged_cycles(contraction, tiles, target))


def alternatives(problem: Problem, method: str, target: GpuTarget) -> Iterator[GpuConfig]:
    """The most promising first."""
    if isinstance(problem.op, DepthwiseConv2d):
        yield from (GpuConfig(m0, n0) for n0 in (4, 2, 1) for m0 in (1, 2, 4, 7, 8))
        return
    ranked = []
    for patch in (4, 2) if method == "winograd" else (0,):
        contraction = contraction_of(winograd.products(problem, patch) if patch else problem, method)
        if target.local_memory:
            choices = sorted(staged_configs(target), key=lambda tiles: staged_cycles(contraction, tiles, target))[:60]
        else:
            choices = [
                GpuConfig(m0, n0, math.gcd(k0, contraction.depth), (down, across, 1))
                for down, across in [(8, 8), (16, 4), (4, 16), (8, 4), (4, 4)]
                for k0 in (4, 8, 16)
                for m0, n0 in [(4, 4), (2, 4), (5, 4), (4, 8), (2, 8), (1, 4), (4, 2), (1, 1)]
            ]
        ranked += [(place, replace(tiles, patch=patch)) for place, tiles in enumerate(choices)]
    yield from (tiles for _, tiles in sorted(ranked, key=lambda entry: entry[0]))


def check(problem: Problem, method: str, config: GpuConfig, target: GpuTarget) -> Declined | None:
    if isinstance(problem.op, DepthwiseConv2d):
        lanes = math.gcd(problem.output.shape[3], VECTOR) if problem.op.groups == problem.output.shape[3] else 1
        return Declined(f"n0 must divide {lanes}") if lanes % config.n0 else None
    contraction = contraction_of(winograd.products(problem, config.patch) if config.patch else problem, method)
    if config.n0 not in (1, 2, 4, 8, 16) or config.m0 * config.n0 > 128 or config.k0 > 32:
        return Declined("n0 must be a power of two up to 16, the tile at most 128 values, and k0 at most 32")
    if config.staged and (config.n0 % VECTOR or config.k0 % VECTOR):
        return Declined(f"staging needs n0 and k0 in whole vectors of {VECTOR}")
    if not config.staged and contraction.depth % config.k0:
        return Declined(f"k0 must divide the {contraction.depth} input channels")
    if math.prod(config.threads) > target.work_group:
        return Declined(f"a work-group has at most {target.work_group} threads")
    if 4 * local_floats(config) > target.local_memory:
        return Declined(f"it needs more than {target.local_memory} bytes of local memory")
    return None
