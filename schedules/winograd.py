"""Winograd's F(p×p, 3×3), for both back ends: three transforms around a batch of matrix products.

output patch = Aᵀ [ (G w Gᵀ) ⊙ (Bᵀ d B) ] A,  summed over the input channels
"""

import math
from collections.abc import Iterator, Sequence

from numpy.polynomial.polynomial import polyfromroots
from tvm import tirx

from schedules.backend import Backend, Sink
from schedules.definitions.contraction import pixel_offset, window_axes
from schedules.indexing import Expr, all_of, ceil_div, filled, guarded, lanes_of, unravel, within
from schedules.keep import keep
from schedules.kernel import Kernel, Problem
from schedules.storage import widen
from schedules.targets import CACHE_LINE
from schedules.tir import Argument, let, when
from schedules.vocabulary import ChannelView, MatMul, TensorInfo

Matrix = Sequence[Sequence[float]]

# By patch size, the points to interpolate at, beside ∞. Those for 4 give a third of the error of the usual ±1 and ±2.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 0.75, -0.75, 1.5, -1.5)}


PATCHES = (4, 3, 2)


def _input_matrix(patch: int) -> Matrix:
    """Bᵀ: for each point, the polynomial that vanishes at all the others."""
    points = _POINTS[patch]
    return [*([*polyfromroots([q for q in points if q != p]), 0] for p in points), list(polyfromroots(points))]


def weight_matrix(patch: int) -> Matrix:
    """G: the filter's value at each point, over that polynomial's."""
    points = _POINTS[patch]
    return [*([p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points), [0, 0, 1]]


def _output_matrix(patch: int) -> Matrix:
    """Aᵀ: the powers of the points."""
    return [[*(p**power for p in _POINTS[patch]), power == patch - 1] for power in range(patch)]


def patch_grid(problem: Problem, patch: int) -> tuple[int, int, int]:
    batch, height, width, _ = problem.output.shape
    return batch, ceil_div(height, patch), ceil_div(width, patch)


def products(problem: Problem, patch: int, patches: int | None = None, padded: bool = False) -> Problem:
    """The batch of matrix products in the middle, for all patches or for so many.

    A patch's values lie together, as the transforms want them. `padded` rows hold whole vectors, and do not all
    fall in one set of a cache. They are float32 for any input, because the transforms magnify rounding errors.
    """
    points, patches = (patch + 2) ** 2, patches or math.prod(patch_grid(problem, patch))
    depth, columns = problem.inputs[0].shape[3], problem.output.shape[3]

    def transformed(width: int) -> TensorInfo:
        view = ChannelView(0, (ceil_div(width, CACHE_LINE) | 1) * CACHE_LINE) if padded else None
        return TensorInfo((points, patches, width), order=(1, 0, 2), view=view)

    return Problem(MatMul(), (transformed(depth), TensorInfo((points, depth, columns))), transformed(columns))


def place(transformed: Argument, point: int, patch: Expr) -> Expr:
    return point * transformed.info.strides[0] + patch * transformed.info.strides[1]


def combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    # A term with the coefficient 1 goes first, so that each other term is one add or one FMA.
    terms = sorted(
        ((float(c), value) for c, value in zip(coefficients, values, strict=True) if c), key=lambda t: t[0] != 1
    )
    total = terms[0][1] * terms[0][0] if terms[0][0] != 1 else terms[0][1]
    for c, value in terms[1:]:
        total = total + value if c == 1 else total - value if c == -1 else value * filled(c, lanes_of(value)) + total
    return let(keep(total))


def _transform(matrix: Matrix, elements: Sequence[Sequence[Expr]]) -> Iterator[tuple[int, int, Expr]]:
    """Yields (i, j, value) of  matrix × elements × matrixᵀ."""
    halves = []
    for loads in elements:
        row = [let(load) for load in loads]
        halves.append([combine(coefficients, row) for coefficients in matrix])
    for j, column in enumerate(zip(*halves, strict=True)):
        for i, coefficients in enumerate(matrix):
            yield i, j, combine(coefficients, column)


def transform_weights(kernel: Kernel, backend: Backend, arguments: Sequence[Argument]) -> None:
    """Writes (point, panel, depth, column), as `pack_weights` would for the products."""
    assert kernel.config
    (weights, packed), patch = arguments, kernel.config.patch
    _, panels, padded_depth, width = packed.info.shape
    (columns, _, _, depth), strides = weights.info.shape, weights.info.strides
    for row, column, lanes, _ in backend.points(panels * padded_depth, [width]):
        panel, k = unravel(row, (panels, padded_depth))
        first = tirx.convert(panel * width + column)
        n = tirx.min(first if lanes == 1 else tirx.Ramp(first, 1, lanes), columns - 1)
        exists = padded_depth == depth or k < depth
        offsets = [[pixel_offset(weights.info, 0, r, s) + k * strides[3] for s in range(3)] for r in range(3)]
        stored = [[weights[n * strides[0] + offset] for offset in line] for line in offsets]
        elements = [[guarded(exists, widen(x, weights.info, backend.math(let))) for x in line] for line in stored]
        for i, j, value in _transform(weight_matrix(patch), elements):
            backend.store(packed, (i * (patch + 2) + j) * packed.info.strides[0] + row * width + column, value)


def emit_input(kernel: Kernel, backend: Backend, source: Argument, target: Argument, first: Expr = 0) -> None:
    """Fills `target` with the patches from `first` on."""
    assert kernel.config
    patch, image = kernel.config.patch, source.info
    axes, grid, side = window_axes(kernel.problem), patch_grid(kernel.problem, patch), range(patch + 2)
    for row, column, lanes, _ in backend.points(target.info.shape[1], [image.shape[3]]):
        batch, *cells = unravel(first + row, grid)
        corner = [let(cell * patch - axis.padding) for cell, axis in zip(cells, axes, strict=True)]
        origin = let(pixel_offset(image, batch, *corner) + column * image.strides[3], "origin")
        rows, columns = (
            [within(start + i, axis.size, i - axis.padding, (count - 1) * patch + i - axis.padding) for i in side]
            for start, axis, count in zip(corner, axes, grid[1:], strict=True)
        )
        offsets = [[origin + i * image.strides[1] + j * image.strides[2] for j in side] for i in side]
        elements = [
            [
                guarded(all_of(rows[i], columns[j]), backend.load(source, offsets[i][j], lanes, image.strides[3]))
                for j in side
            ]
            for i in side
        ]
        for i, j, value in _transform(_input_matrix(patch), elements):
            backend.store(target, place(target, i * len(side) + j, row) + column, value)


def emit_output(kernel: Kernel, backend: Backend, source: Argument, sink: Sink, first: Expr = 0) -> None:
    """`source` holds the patches from `first` on."""
    assert kernel.config
    patch, (_, height, width, channels) = kernel.config.patch, kernel.problem.output.shape
    grid, side = patch_grid(kernel.problem, patch), range(patch + 2)
    for row, column, lanes, _ in backend.points(source.info.shape[1], [channels]):
        batch, top, left = (let(digit) for digit in unravel(first + row, grid))
        elements = [
            [backend.load(source, place(source, i * len(side) + j, row) + column, lanes) for j in side] for i in side
        ]
        for i, j, value in _transform(_output_matrix(patch), elements):
            y, x = top * patch + i, left * patch + j
            with when(all_of(i <= (height - 1) % patch or y < height, j <= (width - 1) % patch or x < width)):
                sink.put((batch * height + y) * width + x, column, value, lanes)


def transform_input(kernel: Kernel, backend: Backend, arguments: Sequence[Argument]) -> None:
    emit_input(kernel, backend, *arguments)


def transform_output(kernel: Kernel, backend: Backend, arguments: Sequence[Argument]) -> None:
    emit_output(kernel, backend, arguments[0], Sink(backend, kernel.epilogue, arguments))
