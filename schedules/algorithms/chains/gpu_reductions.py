"""The layers of a GPU's chain in which a work-group's threads add up values together."""

from functools import reduce
from operator import add

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.reduce import final_reduce
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, let, loop, summation_block, when
from tvm_acl_fusion.schedules.codegen.contraction import pixel_offset
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, as_float, ceil_div, filled, guarded, unravel
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, barrier, lane, pack
from tvm_acl_fusion.schedules.gpu.regions import LocalTensor, RegionCodegen
from tvm_acl_fusion.schedules.ops import LayerNorm, Reduce
from tvm_acl_fusion.schedules.ops.dims import is_symbolic
from tvm_acl_fusion.schedules.ops.kernel import Kernel

SUMS = "local", "float32"  # the scratch memory of a sum, which is that of a float GEMM
LOADS_IN_FLIGHT = 8
_MOST_PARTS = 16  # of one sum, which one thread then adds up


def sum_threads(channels: int, total: int, threads: int) -> tuple[int, int, int]:
    """How a work-group shares a sum over so many of a tensor's channels: (lanes, columns, parts of the items)."""
    lanes = VECTOR if total % VECTOR == channels % VECTOR == 0 else 1
    columns = min(max(1 << (channels // lanes - 1).bit_length(), threads // _MOST_PARTS), threads)
    return lanes, columns, threads // columns


def emit_sum(layer: Kernel, codegen: RegionCodegen, writer: EpilogueWriter, source: Argument, row: Expr) -> None:
    """Adds up a region's pixels, a whole image's, or the partial sums of an earlier kernel."""
    group, region, (_, height, width, _) = codegen.group, codegen.region, layer.problem.inputs[0].shape
    is_final, is_region = layer.emitter is final_reduce, isinstance(source, LocalTensor)
    count = source.info.shape[0] if is_final else region.pixels if is_region else height * width
    lanes, columns, parts = sum_threads(region.channels.length, region.channels.size, group.size)
    part, vector = (let(digit) for digit in unravel(group.thread, (parts, columns)))
    unrolled = LOADS_IN_FLIGHT if is_symbolic(count) else min(LOADS_IN_FLIGHT, ceil_div(count, parts))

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
        column, sums = region.channels.start + own, group.scratch[SUMS]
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


def norm_threads(pixels: int, channels: int, threads: int) -> tuple[int, int, int]:
    """How a work-group shares a layer norm: (lanes, threads for a pixel, vectors that each of them holds)."""
    lanes = VECTOR if channels % VECTOR == 0 else 1
    parts = min(max(threads >> (pixels - 1).bit_length(), _MOST_PARTS // 2), 2 * _MOST_PARTS)
    return lanes, parts, ceil_div(channels // lanes, parts)


def emit_layer_norm(
    layer: Kernel, codegen: RegionCodegen, writer: EpilogueWriter, source: Argument, scale: Argument, shift: Argument
) -> None:
    op, group, region, channels = layer.problem.op, codegen.group, codegen.region, layer.problem.output.shape[3]
    assert isinstance(op, LayerNorm)
    lanes, parts, count = norm_threads(region.pixels, channels, group.size)
    slot, part = (let(digit) for digit in unravel(group.thread, (group.size // parts, parts)))
    columns = [(i * parts + part) * lanes for i in range(count)]
    has_columns = [(i + 1) * parts * lanes <= channels or column < channels for i, column in enumerate(columns)]

    def load(tensor: Argument, start: Expr, column: Expr) -> Expr:
        return codegen.load(tensor, start + column * tensor.info.strides[-1], lanes, tensor.info.strides[-1])

    def mean(values: list[Expr]) -> Expr:
        sums = group.scratch[SUMS]
        sums[group.thread] = filled(reduce(add, values), VECTOR)
        barrier()
        total = let(reduce(add, [sums[slot * parts + i] for i in range(parts)]), "total")
        barrier()
        return let(reduce(add, [lane(total, i) for i in range(lanes)]) / float(channels), "mean")

    with loop(ceil_div(region.pixels, group.size // parts), "turn") as turn:
        y, x = region.pixel(pixel := let(turn * (group.size // parts) + slot, "pixel"))
        exists = let(all_of(pixel < region.pixels, region.contains(y, x)), "exists")
        start = let(codegen.source_offset(source.info, region.image, y, x), "start")
        masks = [all_of(exists, has_column) for has_column in has_columns]
        values = [let(guarded(mask, load(source, start, column))) for mask, column in zip(masks, columns, strict=True)]
        centre = filled(mean(values), lanes)
        # A second pass, because the mean square less the squared mean cancels when the mean is large.
        values = [let(guarded(mask, value - centre)) for mask, value in zip(masks, values, strict=True)]
        factor = filled(let(1.0 / tirx.sqrt(mean([value * value for value in values]) + op.epsilon)), lanes)
        for mask, value, column in zip(masks, values, columns, strict=True):
            with when(mask):
                result = value * factor * load(scale, scale.info.offset, column) + load(
                    shift, shift.info.offset, column
                )
                writer.write((region.image * region.y.size + y) * region.x.size + x, column, result, lanes)
