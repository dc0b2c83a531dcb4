"""Ranks the CPU's GEMM tiles by estimated cycles, from the core's registers, pipes, caches and memory."""

from collections.abc import Sequence
from dataclasses import replace

from tvm_acl_fusion.schedules.codegen.builder import summation_block
from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div, round_up
from tvm_acl_fusion.schedules.cpu.gemm import LEAST_WIDENED_ROWS, CpuTile
from tvm_acl_fusion.schedules.cpu.micro_kernels import MicroKernel, micro_kernel
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, typical
from tvm_acl_fusion.schedules.ops.dots import FLOAT16, Dot
from tvm_acl_fusion.schedules.ops.targets import CpuTarget

_LEAST_BLOCK_ROWS = 64  # each block fetches the weights again, so a smaller one would wait for them
_ROW_POINTERS = 8  # that fit in general-purpose registers
_LEAST_SYMBOLIC = 24
_SPILLED_TOTALS = 1.04  # the cost of blocked sums of halves whose totals are on the stack
_EMULATED_DOT_COST = 3  # instructions for a dot product that the CPU lacks


def _step_cycles(kernel: MicroKernel, rows: int, vectors: int, is_blocked: bool) -> float:
    """One step of the micro-kernel is bound by its FMAs, by its loads or by latency, and a little by all."""
    core, loads, arithmetic = kernel.target.core, kernel.loads(rows, vectors), kernel.arithmetic(rows, vectors)
    if is_blocked and kernel.registers(rows, vectors) + rows * vectors > kernel.target.tile_registers:
        arithmetic *= _SPILLED_TOTALS
    return max(arithmetic / core.fma_pipes, loads / core.load_pipes, kernel.latency) + loads / 16


def _tile_counts(total: Size, size: int) -> list[tuple[float, int]]:
    """(count, size) of the full tiles and of the remainder. Of a symbolic total, half a tile is lost on average."""
    if is_symbolic(total):
        return [((_planned(total) + (size - 1) / 2) / size * typical(total) / _planned(total), size)]
    return [(count, piece) for count, piece in [(total // size, size), (1, total % size)] if count and piece]


def _planned(total: Size) -> int:
    """The size to choose a tile for. A symbolic one that is typically tiny, such as a batch, may not always be."""
    return max(typical(total), _LEAST_SYMBOLIC) if is_symbolic(total) else total


def _register_tiles(m: Size, gemm: Contraction, largest_m0: int, kernel: MicroKernel) -> list[tuple[float, int, int]]:
    """(cycles for one step along K, m0, n0) of each tile that fits the registers, the fastest first."""
    target, dot, choices = kernel.target, kernel.dot, []
    n_vectors = ceil_div(gemm.n, kernel.lanes)
    is_blocked = dot == FLOAT16 and bool(summation_block(gemm.taps * gemm.k, dot.accumulator))
    # Neon narrows two vectors of integers at a time.
    multiple = 2 if target.is_neon and dot.accumulator == "int32" else 1
    widest = min(round_up(typical(n_vectors), multiple), 8 if target.is_neon and not target.core.is_in_order else 4)
    for vectors in range(multiple, widest + 1, multiple):
        for m0 in range(1, min(_planned(m), largest_m0) + 1):
            if kernel.registers(m0, vectors) <= target.tile_registers:
                cycles = sum(
                    down * across * _step_cycles(kernel, rows, width, is_blocked)
                    for down, rows in _tile_counts(m, m0)
                    for across, width in _tile_counts(n_vectors, vectors)
                )
                choices.append((cycles, m0, vectors * kernel.lanes))
    return sorted(choices, key=lambda choice: (choice[0], -choice[2]))


def _cache_blocks(gemm: Contraction, target: CpuTarget) -> int | None:
    """The number of blocks along M. None if the weights stay in cache anyway: the output is then written in order."""
    share = target.core.l2_bytes // 16  # words of one operand that stay in L2 beside the other's
    weights = gemm.taps * gemm.k * gemm.n
    if gemm.groups * weights <= share // 4:
        return None
    blocks = min(ceil_div(gemm.m * gemm.k, share), ceil_div(gemm.m, _LEAST_BLOCK_ROWS))
    # Threads that split M, and not N, read what they themselves wrote. But each then fetches all the weights.
    return round_up(blocks, 2) if weights < gemm.m * (gemm.k + gemm.n) else blocks


def ranked(
    gemm: Contraction, dot: Dot, target: CpuTarget, row_length: Size = 0, widens_panels: bool = False
) -> list[tuple[float, CpuTile]]:
    """Tiles with their cycles, the fastest first. With a `row_length`, a tile lies within one output row."""
    slowness = _EMULATED_DOT_COST if dot.pack > 1 and dot not in target.dots else 1
    length, largest_m0 = row_length or gemm.m, target.registers if row_length else _ROW_POINTERS
    candidates = _register_tiles(length, gemm, largest_m0, micro_kernel(dot, target))
    least_block_rows = LEAST_WIDENED_ROWS if widens_panels else _LEAST_BLOCK_ROWS if is_symbolic(gemm.m) else 1
    gemm, estimates = gemm.at_typical_size(), []
    k, blocks = gemm.taps * gemm.k, _cache_blocks(gemm, target)
    for cycles, m0, n0 in candidates:
        rows = typical(row_length) or m0
        tiles = ceil_div(gemm.m, rows)
        # Prefetching the next panel would evict this one.
        if tiles > 1 and 2 * (2 if dot == FLOAT16 else 4) * k * n0 > target.core.l2_bytes * 7 // 8:
            cycles *= 1.1
        block = (
            max(ceil_div(tiles, blocks or tiles), ceil_div(least_block_rows, rows)) if blocks or widens_panels else 1
        )
        cycles *= k * gemm.groups * max(gemm.m // typical(length), 1) * slowness
        estimates.append((cycles, CpuTile(m0, n0, block, dot, target.is_neon)))
    return sorted(estimates, key=lambda estimate: estimate[0])


def with_cold_weights(cycles: float, weight_bytes: int, target: CpuTarget) -> float:
    """Adds the time to fetch the weights. Prefetching hides most of the shorter of the two times."""
    waiting = weight_bytes / target.core.cold_bytes_a_cycle
    return max(cycles, waiting) + min(cycles, waiting) / 8


def with_other_blocks(tiles: Sequence[CpuTile]) -> list[CpuTile]:
    """The best of these ranked tiles, each with several block sizes, the most promising first."""
    variants = [
        (rank + 3 * nth, replace(tile, block=block))
        for rank, tile in enumerate(tiles[:16])
        for nth, block in enumerate(dict.fromkeys([tile.block, 1, 4 * tile.block, ceil_div(tile.block, 2)]))
    ]
    return [tile for _, tile in sorted(variants, key=lambda variant: variant[0])]
