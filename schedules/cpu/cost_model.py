"""Ranks the CPU's GEMM tiles by estimated cycles, from the vector width and the number of registers."""

from collections.abc import Sequence
from dataclasses import replace

from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div, round_up
from tvm_acl_fusion.schedules.cpu.gemm import CpuTile
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic, typical
from tvm_acl_fusion.schedules.ops.dots import S16, Dot
from tvm_acl_fusion.schedules.ops.targets import CpuTarget

L2_BYTES = 1 << 20
WARM_BYTES_A_CYCLE = 16  # for what the previous kernel wrote
_COLD_BYTES_A_CYCLE = 6  # from DRAM or the last-level cache, where weights are within a model
_L2_SHARE = 64 * 1024  # float32 values of one operand that stay in L2 beside the other's
_LEAST_BLOCK_ROWS = 64  # each block fetches the weights again, so a smaller one would wait for them
_ROW_POINTERS = 8  # that fit in general-purpose registers
_LEAST_SYMBOLIC = 24
_FMA_LATENCY = 4  # cycles; two issue in each cycle
_EMULATED_DOT_COST = 3  # instructions for a dot product that the CPU lacks


def _step_cycles(rows: int, vectors: int) -> float:
    """One step of the micro-kernel is bound by its FMAs, by its loads or by latency, and a little by all."""
    loads = rows + vectors + 1
    return max(rows * vectors / 2, loads / 2, _FMA_LATENCY) + loads / 16


def _tile_counts(total: Size, size: int) -> list[tuple[float, int]]:
    """(count, size) of the full tiles and of the remainder. Of a symbolic total, half a tile is lost on average."""
    if is_symbolic(total):
        return [((_planned(total) + (size - 1) / 2) / size * typical(total) / _planned(total), size)]
    return [(count, piece) for count, piece in [(total // size, size), (1, total % size)] if count and piece]


def _planned(total: Size) -> int:
    """The size to choose a tile for. A symbolic one that is typically tiny, such as a batch, may not always be."""
    return max(typical(total), _LEAST_SYMBOLIC) if is_symbolic(total) else total


def _register_tiles(m: Size, n: Size, largest_m0: int, lanes: int, registers: int) -> list[tuple[float, int, int]]:
    """(cycles for one step along K, m0, n0) of each tile that fits the registers, the fastest first."""
    n_vectors, choices = ceil_div(n, lanes), []
    for vectors in range(1, min(typical(n_vectors), 4) + 1):
        # Beside the accumulators, registers hold a row of weights and one broadcast input.
        for m0 in range(1, min(_planned(m), largest_m0, (registers - 1) // vectors - 1) + 1):
            cycles = sum(
                down * across * _step_cycles(rows, width)
                for down, rows in _tile_counts(m, m0)
                for across, width in _tile_counts(n_vectors, vectors)
            )
            choices.append((cycles, m0, vectors * lanes))
    return sorted(choices, key=lambda choice: (choice[0], -choice[2]))


def _cache_blocks(gemm: Contraction) -> int | None:
    """The number of blocks along M. None if the weights stay in cache anyway: the output is then written in order."""
    weights = gemm.taps * gemm.k * gemm.n
    if gemm.groups * weights <= _L2_SHARE // 4:
        return None
    blocks = min(ceil_div(gemm.m * gemm.k, _L2_SHARE), ceil_div(gemm.m, _LEAST_BLOCK_ROWS))
    # Threads that split M, and not N, read what they themselves wrote. But each then fetches all the weights.
    return round_up(blocks, 2) if weights < gemm.m * (gemm.k + gemm.n) else blocks


def ranked(gemm: Contraction, dot: Dot, target: CpuTarget, row_length: Size = 0) -> list[tuple[float, CpuTile]]:
    """Tiles with their cycles, the fastest first. With a `row_length`, a tile lies within one output row."""
    registers = target.registers - (1 if dot == S16 else 0)  # its products wait in a register to be added
    slowness = _EMULATED_DOT_COST if dot.is_packed and dot not in target.dots else 1
    length, largest_m0 = row_length or gemm.m, registers if row_length else _ROW_POINTERS
    candidates = _register_tiles(length, gemm.n, largest_m0, target.lanes, registers)
    least_block_rows = _LEAST_BLOCK_ROWS if is_symbolic(gemm.m) else 1
    gemm, estimates = gemm.at_typical_size(), []
    k = gemm.taps * gemm.k
    for cycles, m0, n0 in candidates:
        rows = typical(row_length) or m0
        tiles = ceil_div(gemm.m, rows)
        if tiles > 1 and 2 * 4 * k * n0 > L2_BYTES * 7 // 8:  # prefetching the next panel would evict this one
            cycles *= 1.1
        blocks = _cache_blocks(gemm)
        block = max(ceil_div(tiles, blocks), ceil_div(least_block_rows, rows)) if blocks else 1
        cycles *= k * gemm.groups * max(gemm.m // typical(length), 1) * slowness
        estimates.append((cycles, CpuTile(m0, n0, block, dot)))
    return sorted(estimates, key=lambda estimate: estimate[0])


def with_cold_weights(cycles: float, weight_bytes: int) -> float:
    """Adds the time to fetch the weights. Prefetching hides most of the shorter of the two times."""
    waiting = weight_bytes / _COLD_BYTES_A_CYCLE
    return max(cycles, waiting) + min(cycles, waiting) / 8


def with_other_blocks(tiles: Sequence[CpuTile]) -> list[CpuTile]:
    """The best of these ranked tiles, each with several block sizes, the most promising first."""
    variants = [
        (rank + 3 * nth, replace(tile, block=block))
        for rank, tile in enumerate(tiles[:16])
        for nth, block in enumerate(dict.fromkeys([tile.block, 1, 4 * tile.block, ceil_div(tile.block, 2)]))
    ]
    return [tile for _, tile in sorted(variants, key=lambda variant: variant[0])]
