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

# Costs in cycles of one core: a least-squares fit to 2,200 timed kernels on an H100. The multiplying is hidden.
_STEP = 466  # the wait for memory that no other group hides
_LOAD = 9.6  # one vector for a warp
_WORD = 0.012  # from the distant cache
_WINDOW_LOAD = 8.5  # finding and testing a vector's place in the window
_STORE = 0.098  # one value
_SLICE = 0.049  # one term of the final sum
_CODE = 14  # fetching the instructions for one sum of one chunk
_GROUP = 22

_SCHEDULERS = 4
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


def _cycles(contraction: Contraction, tiles: GpuConfig, target: GpuTarget) -> float:
    threads, height, slices = math.prod(tiles.threads), tiles.m0 * tiles.threads[0], tiles.threads[2]
    groups = contraction.groups * ceil_div(contraction.rows, height) * ceil_div(contraction.columns, tiles.panel)
    per_core, chunks = ceil_div(groups, target.cores), tiles.k0 // CHUNK
    warps = per_core * threads // math.prod(WARP)
    waves = ceil_div(per_core, max(_REGISTERS // (_registers(tiles) * threads), 1))
    step = (
        waves * _STEP
        + warps * _loads(tiles) * _LOAD
        + per_core * (height + tiles.panel) * tiles.depth_step * _WORD
        + ceil_div(warps, _SCHEDULERS) * chunks * tiles.m0 * (contraction.taps > 1) * _WINDOW_LOAD
    )
    ending = per_core * (_GROUP + height * tiles.panel * (_STORE + _SLICE * slices * (slices > 1)))
    steps = ceil_div(contraction.taps * contraction.depth, tiles.depth_step)
    return float(steps * step + ending + chunks * tiles.m0 * tiles.n0 * _CODE)


def ranked(contraction: Contraction, target: GpuTarget) -> list[GpuConfig]:
    """The fastest first."""
    return sorted(_fitting(target), key=lambda tiles: _cycles(contraction, tiles, target))
