"""Confines a layer's loop nest to one work-group's region of its output, and keeps regions in local memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter, Point, Span
from tvm_acl_fusion.schedules.codegen.builder import Argument, Array, let, loop, run, vector_type, when
from tvm_acl_fusion.schedules.codegen.contraction import Axis, Contraction, pixel_offset
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, lanes_of, unravel, within
from tvm_acl_fusion.schedules.gpu.backend import GemmBlock, GpuCodegen
from tvm_acl_fusion.schedules.gpu.opencl import VirtualTensor, barrier, held_as
from tvm_acl_fusion.schedules.ops import ChannelView, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size
from tvm_acl_fusion.schedules.ops.targets import GpuTarget

VECTOR_BYTES = 16


class Interval(NamedTuple):
    """A work-group's positions along an axis of this size. They may reach past either end."""

    start: Expr
    length: int
    size: Size
    lowest: Size  # over all work-groups
    highest: Size

    @classmethod
    def tile(cls, index: Expr, length: int, size: Size) -> "Interval":
        return cls(let(index * length, "start"), length, size, 0, ceil_div(size, length) * length - 1)

    def contains(self, position: Expr) -> Expr:
        """Whether one of its positions lies within the axis."""
        return within(position, self.size, self.lowest, self.highest)

    def source(self, axis: Axis) -> "Interval":
        """The positions that the windows at these read."""
        bounds = axis.source(self.lowest, 0), axis.source(self.highest, axis.kernel - 1)
        return Interval(let(axis.source(self.start, 0), "start"), axis.reach(self.length), axis.size, *bounds)


class Region(NamedTuple):
    image: Expr
    y: Interval
    x: Interval
    channels: Interval

    @property
    def pixels(self) -> int:
        return self.y.length * self.x.length

    def pixel(self, index: Expr) -> tuple[Expr, Expr]:
        down, across = unravel(index, (self.y.length, self.x.length))
        return self.y.start + down, self.x.start + across

    def contains(self, y: Expr, x: Expr) -> Expr:
        return all_of(self.y.contains(y), self.x.contains(x))


def pitch_of(channels: int, dtype: str) -> int:
    """The vectors from one pixel to the next in local memory. The number is odd, to spread pixels over the banks."""
    return ceil_div(TensorInfo((channels,), dtype).nbytes, VECTOR_BYTES) | 1


@dataclass(frozen=True)
class LocalTensor(VirtualTensor):
    """A region of a tensor in local memory, in its storage type. Pixels outside the image are never written."""

    memory: Array
    region: Region
    pitch: int
    whole: TensorInfo

    @classmethod
    def of(cls, whole: TensorInfo, region: Region) -> "LocalTensor":
        pitch = pitch_of(region.channels.length, whole.dtype)
        return cls(Array.allocate("region", region.pixels * pitch, 4, "shared", "int32"), region, pitch, whole)

    @property
    def info(self) -> TensorInfo:  # type: ignore[override]
        stride = self.pitch * VECTOR_BYTES // TensorInfo((), self.whole.dtype).nbytes
        shape = (1, self.region.y.length, self.region.x.length, self.whole.shape[-1])
        return replace(self.whole.dense, shape=shape, view=ChannelView(0, stride))

    def seen_as(self, info: TensorInfo) -> "LocalTensor":
        return replace(self, whole=info)

    def pixel_offset(self, y: Expr, x: Expr) -> Expr:
        """Where the pixel's channel 0 would be."""
        _, rows, columns, channels = self.region
        return pixel_offset(self.info, 0, y - rows.start, x - columns.start) - channels.start

    def load(self, offset: Expr, lanes: int) -> Expr:
        name, dtype = f"load_local_{self.whole.dtype}x{lanes}", vector_type(lanes, held_as(self.whole.dtype))
        return tirx.call_extern(dtype, name, self.memory.address(0), offset)

    def store(self, offset: Expr, value: Expr) -> None:
        name = f"store_local_{self.whole.dtype}x{lanes_of(value)}"
        run(tirx.call_extern("int32", name, self.memory.address(0), offset, value))


class _Patch(Contraction):
    """A conv whose rows are the pixels of a region."""

    def __init__(self, whole: Contraction, codegen: "RegionCodegen", source: Argument) -> None:
        self.groups, self.m, self.n, self.taps, self.k = 1, codegen.region.pixels, whole.n, whole.taps, whole.k
        self.source, self._tensor, self._codegen = source.info, source, codegen

    def row(self, g: Expr, m: Expr, tap: Expr) -> tuple[Expr, Expr]:
        (height, width), region = self._codegen.axes, self._codegen.region
        output_y, output_x = region.pixel(m)
        y, x = height.source(output_y, tap // width.kernel), width.source(output_x, tap % width.kernel)
        exists = self._codegen.source_region.contains(y, x)
        if not isinstance(self._tensor, LocalTensor):
            return pixel_offset(self.source, region.image, y, x), exists
        is_padded = height.padding or width.padding or height.overhang or width.overhang
        # Without padding, a pixel outside the image only reaches rows that are not stored.
        return self._tensor.pixel_offset(y, x), exists if is_padded else True

    def weight(self, g: Expr, tap: Expr, k: Expr, n: Expr) -> tuple[list[Expr], Expr]:
        raise NotImplementedError("the whole contraction packs the weights")

    def result(self, g: Expr, m: Expr) -> tuple[Expr, Expr, Expr]:
        region = self._codegen.region
        y, x = region.pixel(m)
        return (region.image * region.y.size + y) * region.x.size + x, 0, region.contains(y, x)


@dataclass
class WorkGroup:
    thread: Expr
    size: int
    scratch: Mapping[tuple[str, str], Array]  # local memory that the layers use in turn, by name and type

    def shares(self, count: int) -> Iterator[Expr]:
        """Emits a loop over this thread's share of so many items."""
        with loop(ceil_div(count, self.size), "turn") as turn:
            item = let(turn * self.size + self.thread, "item")
            with when(count % self.size == 0 or item < count):
                yield item


class RegionCodegen(GpuCodegen):
    def __init__(
        self, target: GpuTarget, group: WorkGroup, region: Region, axes: Sequence[Axis], source: Argument
    ) -> None:
        super().__init__(target)
        self.group, self.region, self.axes, self._source = group, region, axes, source
        self.source_region = region._replace(y=region.y.source(axes[0]), x=region.x.source(axes[1]))

    def local_array(self, name: str, size: int, lanes: int, dtype: str) -> Array:
        return self.group.scratch[name, dtype]

    def own_rows(self, contraction: Contraction, source: Argument) -> Contraction:
        return _Patch(contraction, self, source)

    def gemm_blocks(self, contraction: Contraction, height: int, panel: int, threads: int) -> Iterator[GemmBlock]:
        channels = self.region.channels
        sizes = ceil_div(channels.length, panel), ceil_div(contraction.m, height)
        with loop(math.prod(sizes), "block") as index:
            nth, block = (let(digit) for digit in unravel(index, sizes))
            yield GemmBlock(self.group.thread, 0, channels.start // panel + nth, block)
            if math.prod(sizes) > 1:
                barrier()  # the next block reuses the scratch memory

    def _store(self, tensor: Argument, offset: Expr, value: Expr) -> None:
        if isinstance(tensor, LocalTensor):
            tensor.store(offset, self._narrowed(value, tensor))
        else:
            super()._store(tensor, offset, value)

    def source_offset(self, source: TensorInfo, *index: Expr) -> Expr:
        _, y, x = index
        if isinstance(self._source, LocalTensor):
            return self._source.pixel_offset(y, x)
        return pixel_offset(source, self.region.image, y, x)

    def spans(
        self, rows: Size, width: Axis, channels: int, m0: int, n0: int, splits: int
    ) -> Iterator[tuple[Point, Span]]:
        """m0 must divide the region's width, and n0 its channels."""
        region = self.region
        sizes = region.y.length, region.x.length // m0, region.channels.length // n0
        for item in self.group.shares(math.prod(sizes)):
            down, across, vector = unravel(item, sizes)
            y, x = let(region.y.start + down, "y"), let(region.x.start + across * m0, "x")
            column, first = let(region.channels.start + vector * n0, "column"), width.source(x, 0)
            with when(all_of(region.y.contains(y), region.channels.contains(column))):
                yield (
                    Point(region.image * region.y.size + y, column, n0),
                    Span(
                        x,
                        m0,
                        lambda distance, first=first: self.source_region.x.contains(first + distance),  # type: ignore[misc]
                        lambda pixel, x=x: region.x.contains(x + pixel),  # type: ignore[misc]
                    ),
                )


class RegionWriter(EpilogueWriter):
    def _store(self, tensor: Argument, row: Expr, column: Expr, value: Expr) -> None:
        if not isinstance(tensor, LocalTensor):
            return super()._store(tensor, row, column, value)
        image, y, x, _ = tensor.region
        pixel = unravel(let(row - image * y.size * x.size, "pixel"), (y.size, x.size))
        return self.codegen.store(tensor, tensor.pixel_offset(*pixel) + column, value)
