"""Tiles for NVIDIA's tensor cores, ranked by an estimate of their cycles."""

import itertools
import math
from functools import cache

from schedules.definitions.contraction import Contraction
from schedules.gpu.contraction import local_floats
from schedules.gpu.tensor_cores import CHUNK, COLUMNS, EXCHANGE, WARP
from schedules.indexing import ceil_div
from schedules.kernel import GpuConfig
from schedules.targets import GpuTarget
from schedules.vocabulary import Declined

_REGISTERS, _MOST_REGISTERS = 65536, 220  # of a core, and of a thread


def _loads(tiles: GpuConfig) -> int:
    """Vectors that a thread loads in one step."""
    return tiles.k0 // CHUNK * (tiles.m0 + tiles.n0 // 2)


def _registers(tiles: GpuConfig) -> int:
    return tiles.m0 * tiles.n0 + 4 * _loads(tiles) + 24


def check(tiles: GpuConfig, target: GpuTarget) -> Declined | None:
    down, across, _ = tiles.threads
    if tiles.staged or tiles.m0 % 2 or tiles.n0 % COLUMNS or tiles.k0 % CHUNK or down % WARP[0] or across % WARP[1]:
        return Declined(f"tensor cores take whole warps of {WARP}, and tiles in steps of 2, {COLUMNS} and {CHUNK}")
    if _registers(tiles) > _MOST_REGISTERS or (threads := math.prod(tiles.threads)) > target.work_group:
        return Declined(f"a work-group has at most {target.work_group} threads, of {_MOST_REGISTERS} registers")
    if 4 * (local_floats(tiles) + EXCHANGE * threads) > target.local_memory:
        return Declined(f"it needs more than {target.local_memory} bytes of local memory")
    return None


@cache
def _fitting(target: GpuTarget) -> list[GpuConfig]:
    shapes = itertools.product((8, 16, 32), (4, 8, 16), (1, 2, 4, 8))
    sizes = itertools.product((2, 4, 8), (8, 16), (16, 32, 48, 64), shapes)
    return [tiles for size in sizes if not check(tiles := GpuConfig(*size, dot="mma"), target)]


def features(contraction: Contraction, tiles: GpuConfig, target: GpuTarget) -> list[float]:
    threads, height = math.prod(tiles.threads), tiles.m0 * tiles.threads[0]
    groups = contraction.groups * ceil_div(contraction.rows, height) * ceil_div(contraction.columns, tiles.panel)
    per_core = ceil_div(groups, target.cores)
    warps, steps = per_core * threads // 32, ceil_div(contraction.taps * contraction.depth, tiles.depth_step)
    waves = ceil_div(per_core, max(_REGISTERS // (_registers(tiles) * threads), 1))
    return [
        waves * steps,
        warps * steps * _loads(tiles),
        per_core * (height + tiles.panel) * steps * tiles.depth_step,
        ceil_div(warps, 4) * steps * tiles.k0 // CHUNK * tiles.m0 * tiles.n0 / 2,
        ceil_div(warps, 4) * steps * tiles.k0 // CHUNK * tiles.m0 * (contraction.taps > 1),
        per_core * height * tiles.panel,
        waves * tiles.m0 * tiles.n0 / tiles.threads[2],
        per_core * height * tiles.panel * tiles.threads[2] * (tiles.threads[2] > 1),
        tiles.k0 // CHUNK * tiles.m0 * tiles.n0,
        per_core,
    ]


def cycles(contraction: Contraction, tiles: GpuConfig, target: GpuTarget) -> float:
    costs = [500, 8, 0.06, 16, 20, 0.2, 20, 0.06, 3, 30]
    return sum(a * b for a, b in zip(features(contraction, tiles, target), costs, strict=True))


def ranked(contraction: Contraction, target: GpuTarget) -> list[GpuConfig]:
    """The fastest first."""
    return sorted(_fitting(target), key=lambda tiles: cycles(contraction, tiles, target))
