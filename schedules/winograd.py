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
from schedules.tir import Argument, let, when
from schedules.vocabulary import MatMul, TensorInfo

Matrix = Sequence[Sequence[float]]

# By patch size, the points to interpolate at, beside ∞. These give a third of the error of the usual ±1 and ±2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.75, -0.75, 1.5, -1.5)}


def _input_matrix(patch: int) -> Matrix:
    """Bᵀ: for each point, the polynomial that vanishes at all the others."""
    points = _POINTS[patch]
    return [*([*polyfromroots([q for q in points if q != p]), 0] for p in points), list(polyfromroots(points))]


def _weight_matrix(patch: int) -> Matrix:
    """G: the filter's value at each point, over that polynomial's."""
    points = _POINTS[patch]
    return [*([p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points), [0, 0, 1]]


def _output_matrix(patch: int) -> Matrix:
    """Aᵀ: the powers of the points."""
    return [[*(p**power for p in _POINTS[patch]), power == patch - 1] for power in range(patch)]


def patch_grid(problem: Problem, patch: int) -> tuple[int, int, int]:
    batch, height, width, _ = problem.output.shape
    return batch, ceil_div(height, patch), ceil_div(width, patch)


def products(problem: Problem, patch: int) -> Problem:
    """The batch of matrix products in the middle. A patch's values lie together, as the transforms want them."""
    points, patches = (patch + 2) ** 2, math.prod(patch_grid(problem, patch))
    depth, columns, dtype = problem.inputs[0].shape[3], problem.output.shape[3], problem.output.dtype
    inputs = TensorInfo((points, patches, depth), dtype, (1, 0, 2)), TensorInfo((points, depth, columns), dtype)
    return Problem(MatMul(), inputs, TensorInfo((points, patches, columns), dtype, (1, 0, 2)))


def _combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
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
        halves.append([_combine(coefficients, row) for coefficients in matrix])
    for j, column in enumerate(zip(*halves, strict=True)):
        for i, coefficients in enumerate(matrix):
            yield i, j, _combine(coefficients, column)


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
        elements = [[guarded(exists, weights[n * strides[0] + offset]) for offset in line] for line in offsets]
        for i, j, value in _transform(_weight_matrix(patch), elements):
            backend.store(packed, (i * (patch + 2) + j) * packed.info.strides[0] + row * width + column, value)


def transform_input(kernel: Kernel, backend: Backend, arguments: Sequence[Argument]) -> None:
    assert kernel.config
    (source, target), patch = arguments, kernel.config.patch
    axes, grid, step = window_axes(kernel.problem), patch_grid(kernel.problem, patch), source.info.strides[3]
    point_stride, patch_stride, _ = target.info.strides
    for row, column, lanes, _ in backend.points(math.prod(grid), [source.info.shape[3]]):
        batch, *cells = unravel(row, grid)
        corner = [let(cell * patch - axis.padding) for cell, axis in zip(cells, axes, strict=True)]
        first = let(pixel_offset(source.info, batch, *corner) + column * step, "first")
        rows, columns = (
            [
                within(start + i, axis.size, i - axis.padding, (count - 1) * patch + i - axis.padding)
                for i in range(patch + 2)
            ]
            for start, axis, count in zip(corner, axes, grid[1:], strict=True)
        )
        elements = [
            [
                guarded(
                    all_of(y, x),
                    backend.load(source, first + i * source.info.strides[1] + j * source.info.strides[2], lanes, step),
                )
                for j, x in enumerate(columns)
            ]
            for i, y in enumerate(rows)
        ]
        for i, j, value in _transform(_input_matrix(patch), elements):
            backend.store(target, (i * (patch + 2) + j) * point_stride + row * patch_stride + column, value)


def transform_output(kernel: Kernel, backend: Backend, arguments: Sequence[Argument]) -> None:
    assert kernel.config
    source, sink, patch = arguments[0], Sink(backend, kernel, arguments), kernel.config.patch
    grid, (_, height, width, channels) = patch_grid(kernel.problem, patch), kernel.problem.output.shape
    point_stride, patch_stride, _ = source.info.strides
    side = range(patch + 2)
    for row, column, lanes, _ in backend.points(math.prod(grid), [channels]):
        batch, top, left = (let(digit) for digit in unravel(row, grid))
        first = let(row * patch_stride + column, "first")
        elements = [
            [backend.load(source, first + (i * len(side) + j) * point_stride, lanes) for j in side] for i in side
        ]
        for i, j, value in _transform(_output_matrix(patch), elements):
            y, x = top * patch + i, left * patch + j
            with when(all_of(i <= (height - 1) % patch or y < height, j <= (width - 1) % patch or x < width)):
                sink.put((batch * height + y) * width + x, column, value, lanes)
