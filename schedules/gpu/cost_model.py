"""Estimates the cycles of tiles that are staged through local memory."""

import itertools
import math
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div
from tvm_acl_fusion.schedules.gpu.gemm import RegisterTile, StagedTile
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR
from tvm_acl_fusion.schedules.ops.dots import Dot
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

# Costs in cycles of one core: a least-squares fit to 3,200 timed kernels on an H100.
LAUNCH = 11_000
_LOCAL_LOAD = 0.23  # one value for a warp
_WINDOW_LOAD = 17  # finding and testing a vector's offset in the window
_SCALAR_LOAD = 150  # gathering a vector from four offsets
_GLOBAL_LOAD = 0.05  # one value
_STEP = 180  # two barriers, and the wait for memory that no other group hides
_STORE = 0.2  # one value
_NARROW_STORE = 0.14  # each value that a row lacks of a whole 128-byte line
_SPLIT_K = 36  # one term of the split-K sum

_WARP, _SCHEDULERS, _REGISTERS, _GROUPS_A_CORE = 32, 4, 65536, 32
_CORE_LOCAL_FLOATS = 57 * 1024
_MOST_PREFETCHED = 10  # vectors that a thread holds for the next step
_TILES = [(1, 4), (2, 4), (4, 4), (7, 4), (8, 4), (4, 8), (8, 8)]


class TileTable:
    """The sizes of many tiles as arrays, so that a cost model estimates them all at once."""

    def __init__(self, tiles: Sequence[RegisterTile]) -> None:
        self.tiles = tiles

    def __getattr__(self, name: str) -> np.ndarray:
        self.__dict__[name] = column = np.array([getattr(tile, name) for tile in self.tiles]).T
        return column

    @cached_property
    def local_bytes(self) -> np.ndarray:
        return np.array([4 * VECTOR * sum(tile.local_arrays.values()) for tile in self.tiles])


def resident_groups(tile: TileTable, registers: np.ndarray) -> np.ndarray:
    """The number of work-groups that a core holds at once, if each thread has so many registers."""
    by_registers = _REGISTERS // (registers * math.prod(tile.threads))
    by_memory = _CORE_LOCAL_FLOATS // np.maximum(tile.local_floats, 1)
    return np.clip(np.minimum(by_registers, by_memory), 1, _GROUPS_A_CORE)


@cache
def legal_tiles(dot: Dot, target: GpuTarget) -> list[RegisterTile]:
    sides = [1 << power for power in range(7)]
    shapes = [(down, across, split_k) for down in sides for across in sides[:-1] for split_k in sides]
    shapes = [shape for shape in shapes if min(2 * _WARP, target.work_group) <= math.prod(shape) <= target.work_group]
    candidates = [
        StagedTile(m0, n0, k0, shape, dot)
        for (m0, n0), k0, shape in itertools.product(_TILES, (4, 8, 16, 32), shapes)
        if m0 * n0 * k0 <= 1024  # a longer loop body overflows the instruction cache
    ]
    return [
        c for c in candidates if 4 * c.local_floats <= target.local_memory and c.prefetched_vectors <= _MOST_PREFETCHED
    ]


def cycles(contraction: Contraction, tile: TileTable, per_core: np.ndarray | int) -> np.ndarray:
    """For a core that runs so many work-groups."""
    threads, height = math.prod(tile.threads), tile.height
    warps = per_core * ceil_div(threads, _WARP)
    registers = tile.m0 * tile.n0 + VECTOR * (tile.m0 + tile.n0 + 2 * tile.prefetched_vectors) + 32
    waves = ceil_div(per_core, resident_groups(tile, registers))
    finding = _WINDOW_LOAD * (contraction.taps > 1) + _SCALAR_LOAD * (not contraction.reads_vectors(VECTOR))
    instructions = tile.k0 * tile.m0 * tile.n0 + finding * ceil_div(height * tile.k_step // VECTOR, threads)
    step = (
        ceil_div(warps, _SCHEDULERS) * instructions
        + warps * tile.k0 * (tile.m0 + tile.n0) * _LOCAL_LOAD
        + per_core * (height + tile.panel) * tile.k_step * _GLOBAL_LOAD
        + waves * _STEP
    )
    storing = per_core * height * (tile.panel * _STORE + np.maximum(0, _WARP - tile.panel) * _NARROW_STORE)
    steps = ceil_div(contraction.taps * contraction.k, tile.k_step)
    return np.asarray(steps * step + storing + waves * tile.threads[2] * _SPLIT_K)
