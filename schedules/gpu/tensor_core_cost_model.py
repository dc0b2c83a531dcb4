"""Estimates the cycles of tiles for NVIDIA's tensor cores."""

import itertools
import math
from functools import cache

import numpy as np

from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div
from tvm_acl_fusion.schedules.gpu.cost_model import TileTable, resident_groups
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR
from tvm_acl_fusion.schedules.gpu.tensor_cores import CHUNK, WARP, StagedTensorCoreTile, TensorCoreTile
from tvm_acl_fusion.schedules.ops.dots import Dot
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

# Costs in cycles of one core: a least-squares fit to 3,300 timed kernels on an H100.
# Pairs are without staging and with it.
_STEP = 378, 162  # the wait for memory that no other group hides
_LOAD = 8.2, 4.9  # one vector for a warp
_WORD = 0.0084, 0.048  # from L2
_MULTIPLY = 4.9  # one sum of one chunk
_WINDOW_LOAD = 36  # finding and testing a vector's offset in the window
_STORE = 0.12  # one value
_SPLIT_K = 0.06  # one term of the split-K sum
_CODE = 7  # fetching the instructions for one sum of one chunk
_GROUP = 38


@cache
def legal_tiles(dot: Dot, target: GpuTarget) -> list[TensorCoreTile]:
    shapes = itertools.product((8, 16, 32), (4, 8, 16), (1, 2, 4, 8))
    sizes = itertools.product((2, 4, 8), (8, 16), (16, 32, 48, 64), shapes)
    every = [kind(*size, dot) for size in sizes for kind in (TensorCoreTile, StagedTensorCoreTile)]
    return [tile for tile in every if not tile.check(None, target)]


def cycles(contraction: Contraction, tile: TileTable, per_core: np.ndarray | int) -> np.ndarray:
    """For a core that runs so many work-groups."""
    threads, height, split_k, chunks = math.prod(tile.threads), tile.height, tile.threads[2], tile.k0 // CHUNK
    warps, sums = per_core * threads // math.prod(WARP), chunks * tile.m0 * tile.n0
    waves = ceil_div(per_core, resident_groups(tile, tile.registers))
    fetched = np.where(tile.is_staged, height * tile.k_step / VECTOR / threads, chunks * tile.m0)
    wait, load, word = (np.where(tile.is_staged, staged, plain) for plain, staged in (_STEP, _LOAD, _WORD))
    step = (
        waves * (wait + sums * _MULTIPLY + fetched * (contraction.taps > 1) * _WINDOW_LOAD)
        + warps * tile.loads * load
        + per_core * (height + tile.panel) * tile.k_step * word
    )
    ending = per_core * (_GROUP + height * tile.panel * (_STORE + _SPLIT_K * split_k * (split_k > 1)))
    steps = ceil_div(contraction.taps * contraction.k, tile.k_step)
    return np.asarray(steps * step + ending + sums * _CODE)
