"""Several layers in one kernel on a GPU, with the tensors between them in local memory.

work-group for image, tile of the last layer's pixels, slice of its channels:
    for layer:  compute the region that the next layer reads, with its halo;  barrier

A GEMM reads every channel, so only the last GEMM and the layers after it are cut into slices.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from tvm_acl_fusion.schedules.algorithms.base import tir_kernel
from tvm_acl_fusion.schedules.algorithms.chains.layers import Kind, axes_of, emit_layer, inputs_by_layer, kind_of
from tvm_acl_fusion.schedules.algorithms.depthwise import DepthwiseConfig
from tvm_acl_fusion.schedules.algorithms.reduce import final_reduce
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, Array, let, loop, summation_block, when
from tvm_acl_fusion.schedules.codegen.contraction import pixel_offset
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, as_float, ceil_div, filled, guarded, unravel
from tvm_acl_fusion.schedules.gpu.backend import GpuCodegen
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, barrier, lane, pack, work_groups
from tvm_acl_fusion.schedules.gpu.prologue import Prologue
from tvm_acl_fusion.schedules.gpu.regions import Interval, LocalTensor, Region, RegionCodegen, RegionWriter, WorkGroup
from tvm_acl_fusion.schedules.ops import Epilogue, Reduce
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic
from tvm_acl_fusion.schedules.ops.kernel import Kernel

_SUMS = "local", "float32"  # the scratch memory of a sum, which is that of a float GEMM
_LOADS_IN_FLIGHT = 8
_MOST_PARTS = 16  # of one sum, which one thread then adds up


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
    sizes = [(_SUMS, threads) for layer in layers if kind_of(layer) is Kind.SUM]
    sizes += [pair for layer in layers if kind_of(layer) is Kind.GEMM for pair in layer.config.local_arrays.items()]
    return {key: max(size for other, size in sizes if other == key) for key, _ in sizes}


def sum_threads(channels: int, total: int, threads: int) -> tuple[int, int, int]:
    """How a work-group shares a sum over so many of a tensor's channels: (lanes, columns, parts of the items)."""
    lanes = VECTOR if total % VECTOR == channels % VECTOR == 0 else 1
    columns = min(max(1 << (channels // lanes - 1).bit_length(), threads // _MOST_PARTS), threads)
    return lanes, columns, threads // columns


def _emit_sum(layer: Kernel, codegen: RegionCodegen, writer: EpilogueWriter, source: Argument, row: Expr) -> None:
    """Adds up a region's pixels, a whole image's, or the partial sums of an earlier kernel."""
    group, region, (_, height, width, _) = codegen.group, codegen.region, layer.problem.inputs[0].shape
    is_final, is_region = layer.emitter is final_reduce, isinstance(source, LocalTensor)
    count = source.info.shape[0] if is_final else region.pixels if is_region else height * width
    lanes, columns, parts = sum_threads(region.channels.length, region.channels.size, group.size)
    part, vector = (let(digit) for digit in unravel(group.thread, (parts, columns)))
    unrolled = _LOADS_IN_FLIGHT if is_symbolic(count) else min(_LOADS_IN_FLIGHT, ceil_div(count, parts))

    def item(index: Expr, column: Expr) -> Expr:
        exists = (not is_symbolic(count) and count % (parts * unrolled) == 0) or index < count
        if is_final:
            offset = index * source.info.strides[0] + region.image * source.info.strides[1]
        elif isinstance(source, LocalTensor):
            y, x = region.pixel(index)
            offset, exists = source.pixel_offset(y, x), all_of(exists, region.contains(y, x))
        else:
            offset = pixel_offset(source.info, region.image, *unravel(index, (height, width)))
        stride = source.info.strides[-1]
        return let(guarded(exists, codegen.load(source, offset + column * stride, lanes, stride)))

    with loop(ceil_div(region.channels.length, columns * lanes), "columns") as nth:
        own = let((nth * columns + vector) * lanes, "own")
        column, sums = region.channels.start + own, group.scratch[_SUMS]
        has_column = all_of(own < region.channels.length, region.channels.contains(column))
        total = Accumulators(1, 1, lanes, block=summation_block(ceil_div(count, parts)))
        with when(has_column), loop(ceil_div(count, parts * unrolled), "turn") as turn:
            items = [item(let((turn * unrolled + i) * parts + part), column) for i in range(unrolled)]
            total[0, 0] = total[0, 0] + reduce(add, items)
            total.end_step(turn, unrolled)
        total.finish()
        if parts > 1:
            sums[group.thread] = filled(total[0, 0], VECTOR)
            barrier()
        with when(all_of(has_column, parts == 1 or part < 1)):
            value = let(reduce(add, [sums[i * columns + vector] for i in range(parts)]) if parts > 1 else total[0, 0])
            value = pack([lane(value, i) for i in range(lanes)])
            assert isinstance(layer.problem.op, Reduce)
            if layer.problem.op.kind == "average" and not is_final:
                value = value / filled(as_float(height * width), lanes)
            writer.write(row, column, value, lanes)
        if parts > 1:
            barrier()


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
        source: list[Argument] = []
        for nth, (layer, region) in enumerate(zip(layers, regions, strict=True)):
            own, epilogue = [*(x.seen_as(layer.operands[0][1]) for x in source), *inputs[nth]], layer.epilogue
            if nth == len(layers) - 1:
                outputs = list(writer.outputs[stored_count:])
            else:
                source = [LocalTensor.of(epilogue.outputs[0], region)]
                outputs = [*source, *writer.outputs[: stored_count * (nth == len(layers) - 2)]]
                epilogue = _repeated(epilogue, len(outputs))
            inner = RegionCodegen(codegen.target, WorkGroup(thread, threads, scratch), region, axes_of(layer), own[0])
            layer_writer = RegionWriter(inner, epilogue, own[len(layer.operands) :], outputs)
            if kind_of(layer) is Kind.SUM:  # a tile's partial sums are a row of their own
                _emit_sum(layer, inner, layer_writer, own[0], (down * grid[2] + across) * shape[0] + image)
            else:
                emit_layer(layer, layer_writer, own, spans[nth])
            if nth < len(layers) - 1:
                barrier()
    return None


def _repeated(epilogue: Epilogue, count: int) -> Epilogue:
    return replace(epilogue, outputs=epilogue.outputs * count, results=epilogue.results * count)
