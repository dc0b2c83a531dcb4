"""Several layers in one kernel on a GPU, with the tensors between them in local memory.

work-group for image, tile of the last layer's pixels, slice of its channels:
    for layer:  compute the region that the next layer reads, with its halo;  barrier

A GEMM and a layer norm read every channel, so only the last GEMM and the layers after it are cut into slices.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm_acl_fusion.schedules.algorithms.base import tir_kernel
from tvm_acl_fusion.schedules.algorithms.chains.gpu_reductions import SUMS, emit_layer_norm, emit_sum
from tvm_acl_fusion.schedules.algorithms.chains.layers import (
    Kind,
    as_image,
    axes_of,
    emit_layer,
    inputs_by_layer,
    kind_of,
    outer_inputs,
)
from tvm_acl_fusion.schedules.algorithms.depthwise import DepthwiseConfig
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Argument, Array, let
from tvm_acl_fusion.schedules.codegen.indexing import ceil_div, unravel
from tvm_acl_fusion.schedules.gpu.backend import GpuCodegen
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, barrier, keep_apart, work_groups
from tvm_acl_fusion.schedules.gpu.prologue import Prologue
from tvm_acl_fusion.schedules.gpu.regions import Interval, LocalTensor, Region, RegionCodegen, RegionWriter, WorkGroup
from tvm_acl_fusion.schedules.ops import Epilogue
from tvm_acl_fusion.schedules.ops.dims import Size
from tvm_acl_fusion.schedules.ops.kernel import Kernel


@dataclass(frozen=True)
class GpuChainConfig:
    height: int  # of a work-group's tile
    width: int
    channels: int  # in a slice
    spans: tuple[DepthwiseConfig | None, ...]  # for each depthwise conv and pool

    def tiles(self, shape: Sequence[Size]) -> tuple[Size, Size]:
        return ceil_div(shape[1], self.height), ceil_div(shape[2], self.width)


def image_shape(layers: Sequence[Kernel]) -> Sequence[Size]:
    """The shape that the work-groups share out."""
    return layers[-1 - (kind_of(layers[-1]) is Kind.SUM)].problem.output.shape


def scratch_vectors(layers: Sequence[Kernel], threads: int) -> dict[tuple[str, str], int]:
    """The local arrays that the layers use in turn, by name and type."""
    sizes = [(SUMS, threads) for layer in layers if kind_of(layer) in (Kind.SUM, Kind.NORM)]
    sizes += [pair for layer in layers if kind_of(layer) is Kind.GEMM for pair in layer.config.local_arrays.items()]
    return {key: max(size for other, size in sizes if other == key) for key, _ in sizes}


def _regions(layers: Sequence[Kernel], last: Region) -> list[Region]:
    regions = [last]
    for producer, consumer in zip(layers[-2::-1], layers[::-1], strict=False):
        (height, width), (image, y, x, channels) = axes_of(consumer), regions[0]
        if kind_of(consumer) is Kind.GEMM:
            channels = Interval.tile(0, *[producer.problem.output.shape[-1]] * 2)
        regions.insert(0, Region(image, y.source(height), x.source(width), channels))
    return regions


def _with_prologue(
    codegen: GpuCodegen, layers: Sequence[Kernel], inputs: list[list[Argument]]
) -> tuple[Sequence[Kernel], list[list[Argument]]]:
    """Makes an element-wise first layer the source of the second."""
    if kind_of(layers[0]) is not Kind.ELEMENTWISE:
        return layers, inputs
    source = Prologue(EpilogueWriter(codegen, layers[0].epilogue, inputs[0], ()), layers[1].operands[0][1])
    return layers[1:], [[source, *inputs[1]], *inputs[2:]]


@tir_kernel
def gpu_chain(kernel: Kernel, codegen: GpuCodegen, writer: EpilogueWriter, **operands: Argument) -> None:
    """With no config it is one GEMM with a prologue, which keeps its own grid."""
    config, *given = kernel.config
    layers, inputs = _with_prologue(codegen, given, inputs_by_layer(given, operands.values()))
    if not config:
        own = inputs[0][len(layers[0].operands) :]
        return emit_layer(layers[0], EpilogueWriter(codegen, layers[0].epilogue, own, writer.outputs), inputs[0])
    layers = list(map(as_image, layers))
    inputs = [
        [x.seen_as(info) for x, info in zip(own, outer_inputs(layer, nth), strict=True)]
        for nth, (layer, own) in enumerate(zip(layers, inputs, strict=True))
    ]
    shape, threads, spans = image_shape(layers), codegen.target.work_group, config.spans[-len(layers) :]
    grid = (ceil_div(shape[3], config.channels), *config.tiles(shape), shape[0])
    stored_count = len(writer.outputs) - len(layers[-1].epilogue.outputs)
    with work_groups(math.prod(grid), threads) as (index, thread):
        scratch = {
            (name, dtype): Array.allocate(name, size, VECTOR, "shared", dtype)
            for (name, dtype), size in scratch_vectors(layers, threads).items()
        }
        part, down, across, image = (let(digit) for digit in unravel(index, grid))
        sizes = config.height, config.width, config.channels
        regions = _regions(layers, Region(image, *map(Interval.tile, (down, across, part), sizes, shape[1:])))
        held = [LocalTensor.of(x.epilogue.outputs[0], region) for x, region in zip(layers[:-1], regions, strict=False)]
        arrays, source = [*scratch.values(), *(tensor.memory for tensor in held)], list[Argument]()
        keep_apart(arrays)
        for nth, (layer, region) in enumerate(zip(layers, regions, strict=True)):
            own, epilogue = [*(x.seen_as(layer.operands[0][1]) for x in source), *inputs[nth]], layer.epilogue
            if nth == len(layers) - 1:
                outputs = list(map(Argument.seen_as, writer.outputs[stored_count:], epilogue.outputs))
            else:
                source = [held[nth]]
                outputs = [*source, *writer.outputs[: stored_count * (nth == len(layers) - 2)]]
                epilogue = _repeated(epilogue, len(outputs))
            inner = RegionCodegen(codegen.target, WorkGroup(thread, threads, scratch), region, axes_of(layer), own[0])
            layer_writer = RegionWriter(inner, epilogue, own[len(layer.operands) :], outputs)
            if kind_of(layer) is Kind.SUM:  # a tile's partial sums are a row of their own
                emit_sum(layer, inner, layer_writer, own[0], (down * grid[2] + across) * shape[0] + image)
            elif kind_of(layer) is Kind.NORM:
                emit_layer_norm(layer, inner, layer_writer, *own[:3])
            else:
                emit_layer(layer, layer_writer, own, spans[nth])
            if nth < len(layers) - 1:
                barrier()
        keep_apart(arrays)
    return None


def _repeated(epilogue: Epilogue, count: int) -> Epilogue:
    return replace(epilogue, outputs=epilogue.outputs * count, results=epilogue.results * count)
