"""Chooses a GPU's GEMM tiles: staged through local memory where that is on the chip, and in registers elsewhere."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div
from tvm_acl_fusion.schedules.gpu import cost_model, tensor_core_cost_model
from tvm_acl_fusion.schedules.gpu.cost_model import TileTable
from tvm_acl_fusion.schedules.gpu.gemm import RegisterTile, StagedTile
from tvm_acl_fusion.schedules.gpu.mobile import tiles as mobile_tiles
from tvm_acl_fusion.schedules.gpu.mobile.gemm import PointerTile
from tvm_acl_fusion.schedules.gpu.tensor_cores import StagedTensorCoreTile, TensorCoreTile
from tvm_acl_fusion.schedules.ops import Conv, ConvTranspose, Operator, TensorInfo
from tvm_acl_fusion.schedules.ops.dots import DOTS, FLOAT16, FLOAT32, TENSOR_CORE_DOTS, Dot
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

_BYTES_A_CYCLE = 9  # that one core moves to or from memory
_MOST_RANKED = 120
_LONGEST_STEP = 256  # unrolled products on an unknown GPU; PoCL takes seconds to compile more
_BLOCK = 100  # cycles between two blocks of one work-group


def _follows_pointers(dot: Dot, target: GpuTarget) -> bool:
    """Only that micro-kernel has half arithmetic."""
    return dot == FLOAT16 or not (target.local_memory or dot in TENSOR_CORE_DOTS)


def from_fields(fields: Mapping[str, Any], target: GpuTarget) -> list[RegisterTile]:
    """A tile of each class that the target has, with a record's sizes."""
    dot = DOTS[fields["dot"]]
    sizes = fields["m0"], fields["n0"], fields["k0"], fields["threads"]
    if _follows_pointers(dot, target):
        return [PointerTile(*sizes, dot, fields["image"])]
    kinds = (TensorCoreTile, StagedTensorCoreTile) if dot in TENSOR_CORE_DOTS else (RegisterTile, StagedTile)
    return [kind(*sizes, dot) for kind in kinds]


def needs_zero_row(tile: object, op: Operator | None, gemm: Contraction, is_indirect: bool) -> bool:
    """Whether the micro-kernel may find a row of the input in the padding, and then points to a row of zeros."""
    is_padded = isinstance(op, ConvTranspose) or (isinstance(op, Conv) and any(op.window.padding))
    is_found = gemm.row_stride is None and (is_indirect or is_padded)
    return isinstance(tile, PointerTile) and is_found and gemm.k_stride == 1


def traffic_cycles(tensors: Sequence[TensorInfo], target: GpuTarget) -> float:
    return sum(tensor.nbytes for tensor in tensors) / _BYTES_A_CYCLE / target.cores


def launch_cycles(tensors: Sequence[TensorInfo], target: GpuTarget) -> float:
    """The cost of one more kernel, which reads or writes these tensors."""
    return cost_model.LAUNCH + traffic_cycles(tensors, target)


def _model(dot: Dot) -> Any:
    return tensor_core_cost_model if dot in TENSOR_CORE_DOTS else cost_model


@cache
def _table(dot: Dot, target: GpuTarget, threads: int | None = None) -> TileTable:
    legal = [x for x in _model(dot).legal_tiles(dot, target) if threads in (None, math.prod(x.threads))]
    return TileTable([x for x in legal if target.architecture != "generic" or x.m0 * x.n0 * x.k0 <= _LONGEST_STEP])


def blocks_per_core(gemm: Contraction, tile: RegisterTile | TileTable, target: GpuTarget) -> Any:
    return ceil_div(gemm.groups * ceil_div(gemm.m, tile.height) * ceil_div(gemm.n, tile.panel), target.cores)


def tile_cycles(gemm: Contraction, tile: RegisterTile, target: GpuTarget) -> float:
    return float(_model(tile.dot).cycles(gemm, TileTable([tile]), blocks_per_core(gemm, tile, target))[0])


def _ranked(gemm: Contraction, dot: Dot, target: GpuTarget) -> list[tuple[float, RegisterTile]]:
    gemm, table = gemm.at_typical_size(), _table(dot, target)
    estimates = _model(dot).cycles(gemm, table, blocks_per_core(gemm, table, target))
    return [(float(estimates[i]), table.tiles[i]) for i in np.argsort(estimates, kind="stable")[:_MOST_RANKED]]


def best_in_region(
    gemm: Contraction, dot: Dot, target: GpuTarget, m: int, n: int, per_core: int, local_bytes: int
) -> tuple[float, RegisterTile] | None:
    """For work-groups of the largest size that each compute m rows by n columns, one block after another."""
    table = _table(dot, target, target.work_group)
    if not table.tiles:
        return None
    blocks, panels = ceil_div(m, table.height), ceil_div(n, table.panel)
    in_slices = (n % table.panel == 0) & (ceil_div(gemm.n, table.panel) % panels == 0)
    is_legal = (table.local_bytes <= local_bytes) & (in_slices | (n >= gemm.n))
    estimates = blocks * panels * (_model(dot).cycles(gemm, table, per_core) + _BLOCK)
    best = int(np.argmin(np.where(is_legal, estimates, np.inf)))
    return (float(estimates[best]), table.tiles[best]) if is_legal[best] else None


def cycles(gemm: Contraction, target: GpuTarget, dot: Dot = FLOAT32) -> float:
    """The estimate for the best tile, on a target with local memory."""
    return _ranked(gemm, dot, target)[0][0]


def default(gemm: Contraction, dot: Dot, target: GpuTarget) -> RegisterTile:
    if _follows_pointers(dot, target):
        return mobile_tiles.default(gemm, dot, target)
    return _ranked(gemm, dot, target)[0][1]


def candidates(gemm: Contraction, dot: Dot, target: GpuTarget) -> Sequence[RegisterTile]:
    """Tiles for the tuner, the most promising first."""
    if _follows_pointers(dot, target):
        return mobile_tiles.candidates(gemm, dot, target)
    if dot in TENSOR_CORE_DOTS:
        return [tile for _, tile in _ranked(gemm, dot, target)]
    best = [tile for _, tile in _ranked(gemm, dot, target)[: _MOST_RANKED // 2]]
    # A cache can serve as well as staging, and needs no barriers.
    return [kind(x.m0, x.n0, x.k0, x.threads, dot) for x in best for kind in (StagedTile, RegisterTile)]
