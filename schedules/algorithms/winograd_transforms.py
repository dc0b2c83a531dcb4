"""The kernels of Winograd's three transforms. The config of each is the side of an output tile."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms import winograd_outliers as outliers
from tvm_acl_fusion.schedules.algorithms.base import tir_kernel
from tvm_acl_fusion.schedules.algorithms.winograd_arithmetic import (
    Combine,
    Matrix,
    arithmetic,
    arithmetic_for,
    multiply,
)
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, MultiplyAdd, let, when
from tvm_acl_fusion.schedules.codegen.contraction import Axis, Convolution, pixel_offset
from tvm_acl_fusion.schedules.codegen.indexing import Expr, adjacent, all_of, ceil_div, filled, guarded, unravel, within
from tvm_acl_fusion.schedules.codegen.intrinsics import opaque
from tvm_acl_fusion.schedules.codegen.k_packing import is_integer
from tvm_acl_fusion.schedules.cpu import dot_intrinsics
from tvm_acl_fusion.schedules.ops import ChannelView, MatMul, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.targets import CACHE_LINE


def tile_grid(problem: Problem, size: int) -> tuple[Size, Size, Size]:
    """Each plane of a 3-D output counts as an image."""
    *images, height, width, _ = problem.output.shape
    return math.prod(images), ceil_div(height, size), ceil_div(width, size)


def _last(outputs: Size, size: int) -> int:
    """The least that the position of an axis's last output within its tile may be."""
    position = (outputs - 1) % size
    return 0 if is_symbolic(position) else position


def unused_points(problem: Problem, size: int) -> frozenset[tuple[int, int]]:
    """The (point, tile) pairs that only outputs past the image's edge need. The last output alone needs ∞."""
    grid, (*_, height, width, _) = tile_grid(problem, size), problem.output.shape
    if is_symbolic(*grid):
        return frozenset()
    side = range(size + 2)
    return frozenset(
        (i * len(side) + j, tile)
        for tile, (_, y, x) in enumerate(itertools.product(*map(range, grid)))
        for i, j in itertools.product(side, side)
        if (i == side[-1] and (y + 1) * size > height) or (j == side[-1] and (x + 1) * size > width)
    )


def summed_channels(weights: TensorInfo) -> int:
    """The taps along the depth of a 3-D conv are not transformed, and count as more input channels."""
    return math.prod(weights.shape[1:-3]) * int(weights.shape[-1])


def batched_gemm(problem: Problem, size: int, tiles: Size | None = None, padded: bool = False) -> Problem:
    """The GEMM between the transforms, with one matrix for each point of a tile, for all tiles or for so many.

    The values of one tile are contiguous, which suits the transforms. `padded` rows hold whole vectors, and do not all
    map to one cache set. K is counted in words.
    """
    points, tiles = (size + 2) ** 2, tiles or math.prod(tile_grid(problem, size))
    numbers = arithmetic_for(problem, size)
    k, n = summed_channels(problem.inputs[1]) // numbers.pack, problem.output.shape[-1]

    def transformed(width: int) -> TensorInfo:
        view = ChannelView(0, (ceil_div(width, CACHE_LINE) | 1) * CACHE_LINE) if padded else None
        return TensorInfo((points, tiles, width), numbers.dtype, order=(1, 0, 2), view=view)

    return Problem(MatMul(), (transformed(k), TensorInfo((points, k, n), numbers.dtype)), transformed(n))


def point_offset(transformed: Argument, point: int, tile: Expr) -> Expr:
    return point * transformed.info.strides[0] + tile * transformed.info.strides[1]


def wrapping_definitions(codegen: Codegen, in_integers: bool) -> AbstractContextManager[None]:
    return dot_intrinsics.wrapping_definitions(codegen.lanes) if in_integers else nullcontext()


def _transform(
    matrix: Matrix, elements: Iterable[Sequence[Expr]], combine: Combine, codegen: Codegen
) -> Iterator[tuple[int, int, Expr]]:
    """Yields each (i, j, value) of  matrix × elements × matrixᵀ."""
    transformed_rows = [
        multiply(matrix, [let(load) for load in loads], combine, codegen.shares_terms) for loads in elements
    ]
    for j, column in enumerate(zip(*transformed_rows, strict=True)):
        for i, value in enumerate(multiply(matrix, column, combine, codegen.shares_terms)):
            yield i, j, value


@tir_kernel
def winograd_weights(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, weights: Argument) -> None:
    """Writes (point, panel, K, column), which are the packed weights of the batched GEMM."""
    (packed,), size = writer.outputs, kernel.config
    numbers, (_, panels, padded_k, width) = arithmetic(packed.info.dtype, size), packed.info.shape
    (outputs, *_, inputs), strides, pack = weights.info.shape, weights.info.strides, numbers.pack
    channels = summed_channels(weights.info)
    with wrapping_definitions(codegen, numbers.is_exact):
        for row, column, lanes, _ in codegen.holding((size + 2) ** 2).points(panels * padded_k, [width]):
            panel, word = unravel(row, (panels, padded_k))
            values = adjacent(tirx.convert((panel * width + column) * pack), lanes * pack)
            n, k = tirx.min(values // pack, outputs - 1), word if pack == 1 else word * pack + values % pack
            exists = padded_k * pack == channels or k < channels
            first = k * strides[-1] if channels == inputs else k // inputs * strides[1] + k % inputs * strides[-1]
            offsets = [
                [weights.info.offset + first + r * strides[-3] + s * strides[-2] for s in range(3)] for r in range(3)
            ]
            stored = [[weights[n * strides[0] + offset] for offset in line] for line in offsets]
            elements = [
                [guarded(exists, numbers.read_weights(x, weights.info, codegen.math)) for x in line] for line in stored
            ]
            for i, j, value in _transform(
                numbers.weights, elements, numbers.combiner(numbers.weights, codegen.math), codegen
            ):
                offset = (i * (size + 2) + j) * packed.info.strides[0] + row * width + column
                codegen.store(packed, offset, numbers.k_packed(value))


def emit_input_transform(
    problem: Problem, size: int, codegen: Codegen, source: Argument, tiles: Argument, first: Expr = 0
) -> None:
    """Fills `tiles` with the transformed input tiles, from the tile `first` on."""
    conv, image, grid, side = Convolution(problem), source.info, tile_grid(problem, size), range(size + 2)
    axes, numbers = (conv.height, conv.width), arithmetic_for(problem, size)

    def read(offset: Expr, words: int) -> Expr:
        return numbers.read(codegen.fetch(source, offset, words * numbers.pack, image.strides[-1]), image, codegen.math)

    def pixels(origin: Expr, places: Sequence[Sequence[Any]], lanes: int, energies: list[Expr]) -> Iterator[list[Expr]]:
        """Loads the rows one by one, as the transform takes them."""
        for has_row, down in places[0]:
            line = [
                let(guarded(all_of(has_row, has_column), read(origin + down + across, lanes)))
                for has_column, across in places[1]
            ]
            if not numbers.is_exact:
                energies.append(outliers.energy(line, codegen.math))
            yield line

    def place(axis: Axis, stride: Size, start: Expr, has_plane: Expr, i: int) -> tuple[Expr, Expr]:
        """Whether a tile's i-th row or column exists, and its distance from the corner."""
        if axis.mode != "zeros":
            return True, let((axis.folded(start + i) - start) * stride)
        highest = axis.highest(0) - _last(axis.outputs, size) + i
        return let(all_of(has_plane, within(start + i, axis.size, i - axis.padding, highest))), i * stride

    threads, words = codegen.computing_in(numbers.dtype).holding(len(side) ** 2), conv.k // numbers.pack
    counts = tiles.info.shape[1], tiles.info.shape[2] // words
    for item, columns in threads.rows(math.prod(counts), words):
        row, tap = unravel(item, counts)
        batch, *cells = unravel(first + row, grid)
        plane, has_plane = conv.plane(batch, tap)
        corner = [let(cell * size - axis.padding) for cell, axis in zip(cells, axes, strict=True)]
        places = [
            [place(*own, i) for i in side]
            for own in zip(axes, image.strides[-3:], corner, (has_plane, True), strict=False)
        ]
        detector = None if numbers.is_exact else outliers.Detector(codegen, conv, size, source, plane, corner)
        for column, lanes in columns:
            origin = let(pixel_offset(image, *plane, *corner) + column * (numbers.pack * image.strides[-1]), "origin")
            energies: list[Expr] = []
            combine, k = numbers.combiner(numbers.inputs, codegen.math), tap * words + column
            for i, j, value in _transform(numbers.inputs, pixels(origin, places, lanes, energies), combine, codegen):
                codegen.store(tiles, point_offset(tiles, i * len(side) + j, row) + k, numbers.k_packed(value))
            if detector:
                with when(tirx.Not(opaque(detector.is_safe(energies)))):
                    codegen.store(tiles, point_offset(tiles, 0, row) + k, filled(math.nan, lanes, numbers.dtype))


def emit_output_transform(
    problem: Problem,
    size: int,
    writer: EpilogueWriter,
    products: Argument,
    source: Argument | None = None,
    plain_weights: Argument | None = None,
    first: Expr = 0,
) -> None:
    """`products` holds the tiles from `first` on. In floats, tiles with outliers are recomputed from the other two."""
    codegen, (*_, height, width, channels) = writer.codegen, problem.output.shape
    grid, side, numbers = tile_grid(problem, size), range(size + 2), arithmetic_for(problem, size)
    threads = codegen.computing_in(numbers.dtype).holding(len(side) ** 2)
    for row, column, lanes, _ in threads.points(products.info.shape[1], [channels]):
        batch, top, left = (let(digit) for digit in unravel(first + row, grid))
        offsets = [[point_offset(products, i * len(side) + j, row) + column for j in side] for i in side]
        elements = [[numbers.rescaled(i, j, codegen.fetch(products, offsets[i][j], lanes)) for j in side] for i in side]
        results: Iterable[tuple[int, int, Expr]] = _transform(
            numbers.outputs, elements, numbers.product_combiner(codegen.math), codegen
        )
        if source and plain_weights:
            tile = Accumulators(size * size, 1, lanes, MultiplyAdd(numbers.dtype))
            for i, j, value in results:
                tile[i * size + j, 0] = value
            corner = batch, top * size, left * size
            outliers.recompute_if_marked(codegen, Convolution(problem), tile, source, plain_weights, corner, column)
            results = [(i, j, tile[i * size + j, 0]) for j in range(size) for i in range(size)]
        has_row, has_column = (
            [i <= _last(extent, size) or let(cell * size + i < extent) for i in range(size)]
            for cell, extent in ((top, height), (left, width))
        )
        starts = [let((batch * height + top * size + i) * width + left * size, "start") for i in range(size)]
        for i, j, value in results:
            with when(all_of(has_row[i], has_column[j])):
                writer.write(starts[i] + j, column, numbers.result(value, problem, codegen.math), lanes)


@tir_kernel
def winograd_input(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument) -> None:
    with wrapping_definitions(codegen, is_integer(kernel.problem)):
        emit_input_transform(kernel.problem, kernel.config, codegen, source, writer.outputs[0])


@tir_kernel
def winograd_output(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, **operands: Argument) -> None:
    with wrapping_definitions(codegen, is_integer(kernel.problem)):
        emit_output_transform(kernel.problem, kernel.config, writer, **operands)
