"""Chooses a GPU's GEMM tiles: staged through local memory where that is on the chip, and in registers elsewhere."""

import math
from collections.abc import Sequence

from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div
from tvm_acl_fusion.schedules.gpu import cost_model, tensor_core_cost_model
from tvm_acl_fusion.schedules.gpu.gemm import RegisterTile, StagedTile
from tvm_acl_fusion.schedules.gpu.tensor_cores import StagedTensorCoreTile, TensorCoreTile
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import known_divisor
from tvm_acl_fusion.schedules.ops.dots import FLOAT32, TENSOR_CORE_DOTS, Dot
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

_BYTES_A_CYCLE = 9  # that one core moves to or from memory


def classes_for(dot: Dot) -> tuple[type[RegisterTile], ...]:
    return (TensorCoreTile, StagedTensorCoreTile) if dot in TENSOR_CORE_DOTS else (RegisterTile, StagedTile)


def launch_cycles(tensors: Sequence[TensorInfo], target: GpuTarget) -> float:
    """The cost of one more kernel, which reads or writes these tensors."""
    return cost_model.LAUNCH + sum(tensor.nbytes for tensor in tensors) / _BYTES_A_CYCLE / target.cores


def _ranked(gemm: Contraction, dot: Dot, target: GpuTarget) -> list[tuple[float, RegisterTile]]:
    model = tensor_core_cost_model if dot in TENSOR_CORE_DOTS else cost_model
    gemm = gemm.at_typical_size()
    return sorted(
        ((model.cycles(gemm, x, target), x) for x in model.legal_tiles(dot, target)), key=lambda pair: pair[0]
    )


def cycles(gemm: Contraction, target: GpuTarget, dot: Dot = FLOAT32) -> float:
    """The estimate for the best tile, on a target with local memory."""
    return _ranked(gemm, dot, target)[0][0]


def default(
    gemm: Contraction, dot: Dot, target: GpuTarget, is_half: bool = False, is_indirect: bool = False
) -> RegisterTile:
    if target.local_memory or dot in TENSOR_CORE_DOTS:
        return _ranked(gemm, dot, target)[0][1]
    k, gemm = known_divisor(gemm.k), gemm.at_typical_size()
    m0, n0, k0 = (_half_tile if is_half else _float_tile)(gemm, is_indirect, target)
    across = min(_next_power_of_two(ceil_div(gemm.n, n0)), 8, target.work_group)
    down = min(_next_power_of_two(ceil_div(gemm.m, m0)), target.work_group // across)
    return RegisterTile(m0, n0, math.gcd(k0, k), (down, across, 1), dot)


def _float_tile(gemm: Contraction, is_indirect: bool, target: GpuTarget) -> tuple[int, int, int]:
    """(m0, n0, k0) for fp32 in registers, after Arm Compute Library's defaults."""
    if gemm.n <= 4:
        return 1, 2, 16
    if target.architecture in ("midgard", "bifrost"):
        return (2 if gemm.n > 16 else 1), 4, 8
    if is_indirect:
        return (5 if gemm.m >= 16000 else 4), 4, 4
    if gemm.m < 64:
        return (4, 2, 8) if target.name == "mali-g57" and gemm.m > 1 else (1, 1, 16)
    return 4, 4, 4


def _half_tile(gemm: Contraction, is_indirect: bool, target: GpuTarget) -> tuple[int, int, int]:
    """(m0, n0, k0) for fp16. Our accumulators are float32, so the library's tiles of 40 values have 32 here."""
    if gemm.n <= 4:
        return 1, _next_power_of_two(gemm.n), 16
    if target.architecture in ("midgard", "bifrost"):
        return (4 if gemm.n > 16 else 1), 4, 8
    if is_indirect:
        return (8, 4, 4) if gemm.m >= 16000 and gemm.k < 4 else (5, 4, 8)
    if gemm.m < 64:
        return (4, 2, 8) if target.name == "mali-g57" and gemm.m > 1 else (1, 1, 16)
    return (4, 8, 4) if gemm.n >= 16 else (2, 8, 16)


def _next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def candidates(gemm: Contraction, dot: Dot, target: GpuTarget) -> list[RegisterTile]:
    """Tiles for the tuner, the most promising first."""
    if dot in TENSOR_CORE_DOTS:
        return [tile for _, tile in _ranked(gemm, dot, target)[:120]]
    if target.local_memory:  # a cache can serve as well as staging, and needs no barriers
        best = [tile for _, tile in _ranked(gemm, dot, target)[:60]]
        return [kind(x.m0, x.n0, x.k0, x.threads, dot) for x in best for kind in (StagedTile, RegisterTile)]
    return [
        RegisterTile(m0, n0, math.gcd(k0, known_divisor(gemm.k)), (down, across, 1), dot)
        for down, across in [(8, 8), (16, 4), (4, 16), (8, 4), (4, 4)]
        for k0 in (4, 8, 16)
        for m0, n0 in [(4, 4), (2, 4), (5, 4), (4, 8), (2, 8), (1, 4), (4, 2), (1, 1)]
    ]
