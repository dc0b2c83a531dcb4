"""CPU tiles, derived from the vector width and the number of registers."""

from dataclasses import replace

from schedules import winograd
from schedules.cpu.rows import span_runs
from schedules.definitions.contraction import Contraction, Convolution, contraction_of
from schedules.indexing import ceil_div
from schedules.kernel import CpuConfig, Problem
from schedules.methods import check_method
from schedules.targets import CpuTarget
from schedules.vocabulary import DepthwiseConv2d

_CACHE_SHARE = 64 * 1024  # float32 values of one operand that stay in a core's L2 beside the other's
_POINTERS = 8  # rows whose addresses fit in general registers
_LATENCY = 4  # cycles of an FMA, of which two issue in each cycle
_COLD_BYTES_A_CYCLE = 10  # from memory or a distant cache, as weights come inside a model
_WARM_BYTES_A_CYCLE = 16  # for what the previous kernel wrote


def _step_cycles(rows: int, vectors: int) -> float:
    """One step of the micro-kernel is bound by its FMAs, by its loads or by latency, and a little by all."""
    loads = rows + vectors + 1
    return max(rows * vectors / 2, loads / 2, _LATENCY) + loads / 16


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    return [(count, piece) for count, piece in [(total // size, size), (1, total % size)] if count and piece]


def _best_tile(length: int, columns: int, most_rows: int, target: CpuTarget) -> tuple[float, int, int]:
    """The cycles of one step over `length` rows and all columns, with the m0 and n0 that take the fewest."""
    needed = ceil_div(columns, target.lanes)
    choices = []
    for vectors in range(1, min(needed, 4) + 1):
        # Beside the sums, registers hold a row of weights and one broadcast input.
        for m0 in range(1, min(length, most_rows, (target.registers - 1) // vectors - 1) + 1):
            tiles = [(a * b, rows, width) for a, rows in _pieces(length, m0) for b, width in _pieces(needed, vectors)]
            cycles = sum(count * _step_cycles(rows, width) for count, rows, width in tiles)
            choices.append((cycles, -vectors, m0))
    cycles, vectors, m0 = min(choices)
    return cycles, m0, -vectors * target.lanes


def _tiles(contraction: Contraction, sweeps_rows: bool, target: CpuTarget) -> tuple[float, CpuConfig]:
    """A config and its cycles."""
    depth = contraction.taps * contraction.depth
    if sweeps_rows:
        assert isinstance(contraction, Convolution)
        length = rows_a_tile = contraction.width.outputs
        cycles, m0, n0 = _best_tile(length, contraction.columns, target.registers, target)
    else:
        length = contraction.rows
        cycles, m0, n0 = _best_tile(length, contraction.columns, _POINTERS, target)
        rows_a_tile = m0
    tiles = ceil_div(contraction.rows, rows_a_tile)
    if contraction.groups * depth * contraction.columns <= _CACHE_SHARE // 4:
        block = 1  # the weights stay in cache, so the output is written in order
    else:
        block = ceil_div(tiles, ceil_div(contraction.rows * contraction.depth, _CACHE_SHARE))
    return cycles * depth * contraction.groups * (contraction.rows // length), CpuConfig(m0, n0, block)


def _with_weights(cycles: float, weights: int) -> float:
    """Prefetching hides most of the shorter of computing and waiting for weights."""
    waiting = 4 * weights / _COLD_BYTES_A_CYCLE
    return max(cycles, waiting) + min(cycles, waiting) / 8


def _winograd(problem: Problem, target: CpuTarget) -> tuple[float, CpuConfig]:
    choices = []
    for patch in (4, 2):
        middle = winograd.products(problem, patch)
        cycles, tiles = _tiles(contraction_of(middle), False, target)
        transforms = 2 * (middle.inputs[0].nbytes + middle.output.nbytes) / _WARM_BYTES_A_CYCLE
        choices.append((_with_weights(cycles, middle.inputs[1].size) + transforms, replace(tiles, patch=patch)))
    return min(choices, key=lambda choice: choice[0])


def method(problem: Problem, target: CpuTarget) -> str:
    conv = Convolution(problem)
    if conv.is_pointwise:
        return "gemm"
    direct_cycles, direct = _tiles(conv, True, target)
    cycles = {"direct": direct_cycles}
    if not check_method(problem, "indirect"):
        # Each tap costs a few cycles of pointer work for each row and panel.
        pointers = 2 * conv.groups * conv.rows * conv.taps * ceil_div(conv.columns, direct.n0)
        cycles["indirect"] = _tiles(conv, False, target)[0] * 1.05 + pointers
        if len(span_runs(conv.width, direct.m0)) > 4:  # each kind of border is a copy of the code
            del cycles["direct"]
    cycles = {name: _with_weights(value, problem.inputs[1].size) for name, value in cycles.items()}
    if not check_method(problem, "winograd") and conv.source.strides[3] == 1:
        cycles["winograd"] = _winograd(problem, target)[0]
    return min(cycles, key=cycles.__getitem__)


def config(problem: Problem, method: str, target: CpuTarget) -> CpuConfig:
    if isinstance(problem.op, DepthwiseConv2d):
        width = problem.output.shape[2]
        most = max(1, min(8, target.registers - problem.inputs[1].shape[2] - 2))
        return CpuConfig(ceil_div(width, ceil_div(width, most)), target.lanes)
    if method == "winograd":
        return _winograd(problem, target)[1]
    contraction = contraction_of(problem, method)
    sweeps_rows = method == "direct" and isinstance(contraction, Convolution) and not contraction.is_pointwise
    return _tiles(contraction, sweeps_rows, target)[1]
