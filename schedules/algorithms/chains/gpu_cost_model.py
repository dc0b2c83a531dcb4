"""Decides which layers share a kernel on a GPU with local memory, and with what tiles, by estimated cycles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tvm_acl_fusion.schedules.algorithms.chains.gpu import GpuChainConfig, image_shape, scratch_vectors
from tvm_acl_fusion.schedules.algorithms.chains.gpu_reductions import LOADS_IN_FLIGHT, norm_threads, sum_threads
from tvm_acl_fusion.schedules.algorithms.chains.layers import Chain, Kind, Run, as_image, axes_of, kind_of
from tvm_acl_fusion.schedules.algorithms.depthwise import DepthwiseConfig
from tvm_acl_fusion.schedules.algorithms.reduce import Chunks, partial_reduce
from tvm_acl_fusion.schedules.codegen import k_packing
from tvm_acl_fusion.schedules.codegen.contraction import Contraction, contraction_of
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div, divisors
from tvm_acl_fusion.schedules.gpu import tiles
from tvm_acl_fusion.schedules.gpu.gemm import RegisterTile
from tvm_acl_fusion.schedules.gpu.mobile.gemm import PointerTile
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, VECTOR_TYPES
from tvm_acl_fusion.schedules.gpu.regions import VECTOR_BYTES, pitch_of
from tvm_acl_fusion.schedules.ops import Conv, Declined, Epilogue, MatMul, is_symbolic, typical
from tvm_acl_fusion.schedules.ops.dots import TENSOR_CORE_DOTS
from tvm_acl_fusion.schedules.ops.kernel import Config, Kernel
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

FUSED = "the launch and the traffic that it saves are estimated to outweigh the work that it repeats"
_NO_GAIN = Declined("the work that it would repeat is estimated to outweigh the launch and the traffic that it saves")
_NO_ROOM = Declined("no tile of the two layers fits local memory")

# Costs in cycles of one core, beside those of the GEMMs' own models: a least-squares fit to 780 kernels on an H200.
_ENQUEUE = 9900  # the host's time for one kernel
_GAP = 6300  # the GPU's, from the end of one kernel to the work of the next
_WEIGHT = 0.03  # one word, which no other work-group of the core shares
_WAIT = 250  # for a batch of loads from global memory, or for one sum across the threads
_CORE_BYTES_A_CYCLE = 80  # that one work-group reads from L2
_CORE_OPERATIONS = 110  # in a cycle
_HIDDEN_TAPS = 9
_MOST_HELD = 32  # vectors of a layer norm in one thread
_COSTLY = ("div", "exp", "log", "erf", "tanh", "sigmoid", "softplus", "silu", "gelu", "gelu_tanh")
_MOST_LAYERS, _MOST_ARGUMENTS = 4, 64
_SIDES, _SLICES = (1, 2, 4, 7, 8, 14, 16), (8, 16, 32, 64, 128)
_FINALISTS = 6  # of the tiles that a rough estimate ranks


# The host and the GPU work at once, so what a launch costs depends on which of them the whole model waits for.
LAUNCH_PRICES = (4000, _GAP, _ENQUEUE, 14_000, 20_000)
_NEAR = 1.03  # estimates are no more accurate than this


class _Estimate(NamedTuple):
    work: float
    launches: int = 1
    config: GpuChainConfig | None = None
    layer_configs: tuple[Config, ...] = ()

    def cycles(self, launch_price: float = _ENQUEUE) -> float:
        return self.work + self.launches * launch_price


def _has_regions(layer: Kernel) -> bool:
    """Whether it can compute any region of its output."""
    kind, problem = kind_of(layer), layer.problem
    if len(problem.output.shape) != 4 or is_symbolic(problem.output.shape[3]) or kind in (None, Kind.ELEMENTWISE):
        return False
    if kind is not Kind.GEMM:
        return problem.inputs[0].shape[3] == problem.output.shape[3]
    gemm = contraction_of(problem)
    is_plain = gemm.groups == 1 and not is_symbolic(gemm.k) and len(problem.inputs[0].shape) == 4
    return isinstance(problem.op, Conv | MatMul) and is_plain and "indirection" not in dict(layer.operands)


def check_link(producer: Kernel, consumer: Kernel, target: GpuTarget) -> Declined | None:
    if not target.local_memory:
        return Declined("this GPU has no local memory on the chip, so each thread would repeat the step before")
    if any(isinstance(x.config, PointerTile) for x in (producer, consumer)):
        return Declined("the micro-kernel with half arithmetic reads only global memory")
    if producer.epilogue.outputs[0].dtype not in VECTOR_TYPES:
        return Declined("its input has a type that kernels do not move in vectors")
    if kind_of(producer) is Kind.ELEMENTWISE:
        takes_prologue = kind_of(consumer) is Kind.GEMM and not is_symbolic(producer.problem.output.shape[-1])
        return None if takes_prologue else Declined("only a GEMM has a prologue")
    is_legal = _has_regions(as_image(producer)) and _has_regions(as_image(consumer))
    is_legal = is_legal and (kind_of(producer) is not Kind.SUM or kind_of(consumer) is Kind.GEMM)
    return None if is_legal else Declined("one of the two kernels cannot compute a tile of an image")


def _operations(epilogue: Epilogue) -> int:
    """For each value."""
    return sum(12 if step.op.name in _COSTLY else 1 for step in epilogue.steps) + len(epilogue.inputs)


@lru_cache(maxsize=1024)
def _gemm_of(layer: Kernel) -> Contraction:
    return contraction_of(k_packing.k_packed(layer.problem, layer.config.dot)).at_typical_size()


@lru_cache(maxsize=1024)
def _work(layer: Kernel, target: GpuTarget) -> float:
    """Of a layer in a kernel of its own."""
    if kind_of(layer) is Kind.GEMM and not isinstance(layer.config, PointerTile):
        return tiles.tile_cycles(_gemm_of(layer), layer.config, target)
    return tiles.traffic_cycles(layer.arguments, target) + layer.flops / _CORE_OPERATIONS / target.cores


def _prologue_cycles(prologue: Kernel, gemm: Contraction, tile: RegisterTile, blocks: int) -> float:
    """For so many blocks on one core. Without staging, each warp or thread across the panel computes its own copy."""
    copies = 1 if tile.is_staged else tile.threads[1] // (VECTOR if tile.dot in TENSOR_CORE_DOTS else 1)
    values = blocks * copies * tile.height * gemm.taps * gemm.k * tile.dot.pack
    return values * (_operations(prologue.epilogue) + 3) / _CORE_OPERATIONS


def _sum_cycles(items: int, channels: int, threads: int) -> float:
    """For a work-group that adds up items in global memory."""
    lanes, columns, parts = sum_threads(channels, channels, threads)
    waits = ceil_div(channels, lanes * columns) * ceil_div(items, LOADS_IN_FLIGHT * parts)
    return waits * _WAIT + items * channels * 4 / _CORE_BYTES_A_CYCLE


def _window_waits(layer: Kernel) -> float:
    """Too few threads share a core to hide the latency of a large window's loads from global memory."""
    return max(math.prod(axis.kernel for axis in axes_of(layer)) - _HIDDEN_TAPS, 0) * _WAIT


def _span(layer: Kernel, size: tuple[int, int, int], threads: int) -> tuple[float, DepthwiseConfig]:
    """The best span for a depthwise conv or a pool, with a work-group's cycles."""
    (height, width), (rows, columns, channels) = axes_of(layer), size

    def cycles(m0: int, n0: int) -> float:
        loads = height.kernel * (len(width.uses(m0)) + width.kernel)
        each = 60 + 5 * loads + m0 * n0 * (height.kernel * width.kernel + _operations(layer.epilogue) + 4)
        items = rows * (columns // m0) * (channels // n0)
        return max(ceil_div(items, threads) * 4, 1.7 * items / _CORE_OPERATIONS) * each

    lanes = divisors(math.gcd(channels, layer.problem.output.shape[3], VECTOR), VECTOR)
    cost, m0, n0 = min((cycles(m0, n0), m0, n0) for m0 in divisors(columns, 4) for n0 in lanes)
    return cost, DepthwiseConfig(m0, n0)


class _Tiling:
    """Layers with a tile of the last one: what each work-group computes, and what that costs."""

    def __init__(self, run: Run, tile: tuple[int, int, int], target: GpuTarget) -> None:
        self.run, self.layers, self.tile, self.target = run, run.layers, tile, target
        self.shape = [typical(size) for size in image_shape(self.layers)]
        self.groups = self.shape[0] * math.prod(map(ceil_div, self.shape[1:], tile))
        self.sizes = [tile]
        for producer, consumer in zip(self.layers[-2::-1], self.layers[::-1], strict=False):
            (height, width), (rows, columns, channels) = axes_of(consumer), self.sizes[0]
            channels = producer.problem.output.shape[3] if kind_of(consumer) is Kind.GEMM else channels
            self.sizes.insert(0, (height.reach(rows), width.reach(columns), channels))
        self.free_bytes = target.local_memory - sum(
            rows * columns * pitch_of(channels, layer.epilogue.outputs[0].dtype) * VECTOR_BYTES
            for layer, (rows, columns, channels) in zip(self.layers[:-1], self.sizes, strict=False)
            if kind_of(layer) is not Kind.ELEMENTWISE
        )

    @property
    def per_core(self) -> int:
        return int(ceil_div(self.groups, self.target.cores))

    def rough_cycles(self) -> float:
        """The arithmetic and the weights of one core."""
        total = 0.0
        for layer, (rows, columns, channels) in zip(self.layers, self.sizes, strict=True):
            if kind_of(layer) is Kind.GEMM:
                gemm, rate = _gemm_of(layer), 400 if layer.config.dot in TENSOR_CORE_DOTS else 64
                total += gemm.taps * gemm.k * channels * (rows * columns / rate + 3 * _WEIGHT)
            total += rows * columns * channels * 0.2 * (kind_of(layer) is not Kind.ELEMENTWISE)
        return self.per_core * (total + 2 * _WAIT)

    def _after_sum(self) -> tuple[float, int, Chunks]:
        """The work and the launches that are left of a sum that ends the chain."""
        shape = image_shape(self.layers)
        chunks = math.prod(map(ceil_div, shape[1:3], self.tile))
        if self.run.continues:
            return _sum_cycles(typical(chunks), shape[3], self.target.work_group), 0, Chunks(chunks)
        return (0, 0, Chunks(None)) if chunks == 1 else (20 * typical(chunks), 1, Chunks(chunks))

    def estimate(self) -> _Estimate | None:
        threads, cycles, later = self.target.work_group, 0.0, 0
        configs, spans = list[Config](), list[DepthwiseConfig | None]()
        for nth, (layer, size) in enumerate(zip(self.layers, self.sizes, strict=True)):
            kind, config, span = kind_of(layer), layer.config, None
            if kind is Kind.GEMM:
                gemm, pixels = _gemm_of(layer), size[0] * size[1]
                found = tiles.best_in_region(
                    gemm, layer.config.dot, self.target, pixels, size[2], self.per_core, self.free_bytes
                )
                if not found:
                    return None
                cycles += found[0] + self.per_core * gemm.taps * gemm.k * size[2] * _WEIGHT
                config = found[1]
                if nth and kind_of(self.layers[nth - 1]) is Kind.ELEMENTWISE:
                    blocks = self.per_core * ceil_div(pixels, config.height) * ceil_div(size[2], config.panel)
                    cycles += _prologue_cycles(self.layers[0], gemm, config, blocks)
            elif kind is Kind.SUM and nth:
                rest, later, config = self._after_sum()
                cycles += rest + self.per_core * 3 * _WAIT
            elif kind is Kind.SUM:
                cycles += self.per_core * _sum_cycles(self.run.summed_items, size[2], threads)
            elif kind is Kind.NORM:
                _, parts, held = norm_threads(size[0] * size[1], size[2], threads)
                if held > _MOST_HELD or size[2] != layer.problem.output.shape[3]:
                    return None
                cycles += self.per_core * ceil_div(size[0] * size[1] * parts, threads) * (4 * _WAIT + 100 * held)
            elif kind is not Kind.ELEMENTWISE:
                work, span = _span(layer, size, threads)
                cycles += self.per_core * (work + (nth == 0) * _window_waits(layer))
            configs.append(config)
            spans.append(span)
        retiled = [replace(layer, config=config) for layer, config in zip(self.layers, configs, strict=True)]
        if VECTOR_BYTES * sum(scratch_vectors(retiled, threads).values()) > self.free_bytes:
            return None
        return _Estimate(cycles, 1 + later, GpuChainConfig(*self.tile, tuple(spans)), tuple(configs))


def _tiles(layers: Sequence[Kernel]) -> Iterator[tuple[int, int, int]]:
    _, height, width, channels = map(typical, image_shape(layers))
    last = next((kind for kind in map(kind_of, reversed(layers)) if kind in (Kind.GEMM, Kind.NORM)), None)
    slices = [*(x for x in _SLICES if x < channels and last is not Kind.NORM), channels]
    heights, widths = (sorted({min(side, size) for side in _SIDES}) for size in (height, width))
    for rows, columns in itertools.product(heights, widths):
        if rows <= columns <= 4 * rows or min(height, width) < _SIDES[-1]:
            yield from ((rows, columns, x) for x in slices)


@lru_cache(maxsize=1024)  # networks repeat their blocks
def _best(run: Run, target: GpuTarget) -> _Estimate | None:
    """For all the layers of a run as one kernel."""
    layers, kinds = run.layers, list(map(kind_of, run.layers))
    if len(layers) == 1:
        if kinds[0] is not Kind.SUM:
            return _Estimate(_work(layers[0], target))
        channels, is_partial = layers[0].problem.output.shape[3], layers[0].emitter is partial_reduce
        if run.summed_items:
            return _Estimate(_WAIT)
        shape = layers[0].epilogue.outputs[0].shape[:1] if is_partial else layers[0].problem.inputs[0].shape[1:3]
        rest = _sum_cycles(typical(math.prod(shape)), channels, target.work_group) if run.continues else _WAIT
        return _Estimate(rest + is_partial * _work(layers[0], target), is_partial + (not run.continues))
    if sum(len(layer.arguments) for layer in layers) > _MOST_ARGUMENTS:
        return None
    if kinds == [Kind.ELEMENTWISE, Kind.GEMM]:
        gemm, tile = _gemm_of(layers[1]), layers[1].config
        extra = _prologue_cycles(layers[0], gemm, tile, tiles.blocks_per_core(gemm, tile, target))
        return _Estimate(_work(layers[1], target) + extra, 1, None, (None, tile))
    if kinds[0] is Kind.ELEMENTWISE and len(layers[0].problem.output.shape) != 4:
        return None
    tilings = [_Tiling(run, tile, target) for tile in _tiles(layers)]
    ranked = sorted((x for x in tilings if x.free_bytes > 0), key=_Tiling.rough_cycles)
    whole_images = [x for x in ranked if kinds[-1] is Kind.SUM and list(x.tile[:2]) == x.shape[1:3]]
    finalists = [
        estimate
        for candidates in (ranked[: 4 * _FINALISTS], whole_images)
        for estimate in itertools.islice(filter(None, map(_Tiling.estimate, candidates)), _FINALISTS)
    ]
    return min(finalists, key=_Estimate.cycles, default=None)


def best_of(plans: Sequence[Sequence[Chain]], kernels: Sequence[Kernel], target: GpuTarget) -> int:
    """Which set of chains suits a whole model of these kernels.

    Some hosts take twice as long to enqueue a kernel. So if the model would wait for the host without chains, it is the
    one with the fewest kernels among near equals.
    """
    work = sum(_work(kernel, target) for kernel in kernels)
    launches = [len(kernels) + sum(chain.more_launches for chain in chains) for chains in plans]
    times = [
        np.linalg.norm([count * _ENQUEUE, count * _GAP + work + sum(chain.more_work for chain in chains)], 8)
        for count, chains in zip(launches, plans, strict=True)
    ]
    limit = min(times) * (_NEAR if len(kernels) * (_ENQUEUE - _GAP) > work else 1)
    return min((nth for nth, time in enumerate(times) if time <= limit), key=launches.__getitem__)


def _with_own_sizes(found: _Estimate, layers: Sequence[Kernel]) -> tuple[Config, ...]:
    """A cached estimate may hold another model's symbols."""
    if not (found.config and isinstance(last := found.layer_configs[-1], Chunks) and last.count is not None):
        return found.layer_configs
    return *found.layer_configs[:-1], Chunks(math.prod(found.config.tiles(image_shape(layers))))


def _segment(run: Run, start: int, stop: int) -> Run:
    """Without what does not bear on its cost, so that equal blocks share an estimate."""
    return Run(
        tuple(run.layers[start:stop]), (), run.summed_items * (start == 0), run.continues and stop == len(run.layers)
    )


def partition(run: Run, target: GpuTarget, launch_price: float) -> tuple[list[Chain], list[Declined | None]]:
    """The cheapest chains that break the fewest of the forced choices, and for each link why it is not made."""
    run = run._replace(layers=list(map(as_image, run.layers)))
    best: list[tuple[tuple[int, float], list[Chain]]] = [((0, 0.0), [])]  # for each number of leading layers
    for stop in range(1, len(run.layers) + 1):
        options = []
        for start in range(max(stop - _MOST_LAYERS, 0), stop):
            if False in run.forced[start : stop - 1] or not (found := _best(_segment(run, start, stop), target)):
                continue
            (broken, cycles), chains = best[start]
            apart = [x for nth in range(start, stop) if (x := _best(_segment(run, nth, nth + 1), target))]
            changes = found.work - sum(x.work for x in apart), found.launches - sum(x.launches for x in apart)
            configs = _with_own_sizes(found, run.layers[start:stop])
            own = [Chain(range(start, stop), found.config, configs, *changes)] * (stop - start > 1)
            options.append(
                ((broken + bool(start and run.forced[start - 1]), cycles + found.cycles(launch_price)), chains + own)
            )
        best.append(min(options, key=lambda option: option[0]))
    chains = best[-1][1]
    return chains, [
        None
        if any(nth in x.layers[:-1] for x in chains)
        else _NO_GAIN
        if _best(_segment(run, nth, nth + 2), target)
        else _NO_ROOM
        for nth in range(len(run.forced))
    ]
