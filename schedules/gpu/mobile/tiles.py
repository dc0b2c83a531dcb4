"""Chooses the tiles of GEMMs, within the 64 registers of a Mali thread. With 32 or fewer a core holds twice as many."""

import itertools
from dataclasses import replace

from tvm_acl_fusion.schedules.codegen.builder import summation_block
from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div, divisors, round_up
from tvm_acl_fusion.schedules.gpu.mobile import halves
from tvm_acl_fusion.schedules.gpu.mobile.gemm import PointerTile, shares_a_pointer, source_lanes
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR
from tvm_acl_fusion.schedules.ops.dims import is_symbolic, known_divisor, typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, Dot
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

FEWEST_THREADS = 512  # that keep a GPU of a few cores busy while their loads are in flight
_MOST_IDLE = 1 / 16  # of the threads, past the last column


def prefers_image(target: GpuTarget, is_integer: bool) -> bool:
    """Adreno reads images through a cache of their own. Compute Library has float weights so since Valhall."""
    is_valhall = target.architecture in ("valhall", "fifth-generation")
    return target.has_images and (target.architecture == "adreno" or (is_valhall and not is_integer))


def cycles(macs: int, nbytes: int, target: GpuTarget) -> float:
    """The time for this much arithmetic and traffic to main memory, in units of one float32 multiply-add."""
    return macs + nbytes * target.macs_per_byte


def _k0(gemm: Contraction, most: int) -> int:
    """The longest step that divides K, and that takes the widest loads."""
    return max(divisors(known_divisor(gemm.k), most), key=lambda k0: (source_lanes(gemm, k0), k0))


def _threads(gemm: Contraction, m0: int, n0: int, target: GpuTarget) -> tuple[int, int, int]:
    """A work-group that is as near to square as the columns allow, because its threads share what they load."""
    rows, vectors = ceil_div(typical(gemm.m), m0), ceil_div(typical(gemm.n), n0)
    widths = [x for x in (8, 4, 2, 1) if x <= target.work_group]
    across = next(x for x in widths if round_up(vectors, x) <= vectors * (1 + _MOST_IDLE))
    down = min(1 << (rows - 1).bit_length(), target.work_group // across)
    while down * across * 2 <= target.work_group and vectors >= 16 * across:  # few rows leave room for more columns
        across *= 2
    return down, across, 1


def _waits_for_memory(gemm: Contraction, target: GpuTarget) -> bool:
    """Whether float32 rows take twice as long to read and write as to multiply, so a smaller tile costs nothing."""
    k, n = typical(gemm.k), typical(gemm.n)
    return gemm.source.dtype == "float32" and cycles(0, 4 * (k + n), target) > 2 * gemm.taps * k * n


def _shape(gemm: Contraction, dot: Dot, target: GpuTarget) -> tuple[int, int, int]:
    """(m0, n0, k0) for a problem with plenty of rows."""
    if dot == FLOAT16:  # each half sum has a float32 total beside it
        k0 = _k0(gemm, halves.LONGEST_SUM)
        return (2, 8, k0) if k0 % 2 else (4 if shares_a_pointer(gemm, 4) else 3, 4, k0)
    is_short = not is_symbolic(gemm.k) and gemm.k < 2 * VECTOR
    k0 = gemm.k if is_short else _k0(gemm, max(source_lanes(gemm, halves.LANES), VECTOR))
    if typical(gemm.n) <= 2:
        return 4, 2, k0
    # Midgard has 16 vector registers for full speed, and a long sum keeps totals beside its accumulators.
    if target.architecture == "midgard" or (dot.accumulator != "int32" and summation_block(gemm.taps * gemm.k)):
        return 2, 4, k0
    # More threads hide more of that wait. This tile fits 32 registers, if an image frees the weights' pointer.
    if shares_a_pointer(gemm, 2) and _waits_for_memory(gemm, target):
        return 2, 4, _k0(gemm, VECTOR if prefers_image(target, False) else 2)
    # A scalar from the input takes one register and a whole address, so it should feed more columns.
    return (2, 8, k0) if source_lanes(gemm, k0) == 1 and typical(gemm.n) % 8 == 0 else (4, 4, k0)


def default(gemm: Contraction, dot: Dot, target: GpuTarget) -> PointerTile:
    m0, n0, k0 = _shape(gemm, dot, target)
    m0, columns = min(m0, max(typical(gemm.m), 1)), typical(gemm.groups) * ceil_div(typical(gemm.n), n0)
    if m0 > 2 and ceil_div(typical(gemm.m), m0) * columns < FEWEST_THREADS:
        m0 = 2
    tile = PointerTile(m0, n0, k0, _threads(gemm, m0, n0, target), dot)
    # With one row, no weight is read twice, and a cache gains nothing.
    with_image = replace(tile, image=prefers_image(target, dot.is_packed) and typical(gemm.m) > 1)
    return tile if with_image.check(gemm, target) else with_image


def candidates(gemm: Contraction, dot: Dot, target: GpuTarget) -> list[PointerTile]:
    """Tiles for the tuner, the most promising first. Eight sums and a short step allow full occupancy."""
    first = default(gemm, dot, target)
    if dot == FLOAT16:
        shapes, steps = [(4, 4), (3, 8), (2, 4), (2, 8), (5, 4), (3, 4), (1, 8), (1, 4)], [first.k0, _k0(gemm, 16)]
    else:
        shapes = [(4, 4), (2, 4), (5, 4), (3, 8), (2, 8), (6, 4), (4, 8), (3, 4), (1, 4), (1, 8), (4, 2)]
        steps = [first.k0, _k0(gemm, 4), _k0(gemm, 8), _k0(gemm, 2), _k0(gemm, 16)]
    groups = [None, (16, 4, 1), (4, 16, 1), (8, 4, 1), (4, 4, 1)]
    choices = itertools.product(groups, dict.fromkeys(steps), shapes, (first.image, not first.image))
    return [
        PointerTile(m0, n0, k0, threads or _threads(gemm, m0, n0, target), dot, image)
        for threads, k0, (m0, n0), image in choices
        if m0 <= max(typical(gemm.m), first.m0)
    ]
