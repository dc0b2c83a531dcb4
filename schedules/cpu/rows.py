"""Walks along image rows with no padded copy: borders get code of their own, so inner loops test nothing."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import Span
from tvm_acl_fusion.schedules.codegen.builder import if_else, let, loop, when
from tvm_acl_fusion.schedules.codegen.contraction import Axis
from tvm_acl_fusion.schedules.codegen.indexing import Expr, all_of, ceil_div, within
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic


class Band(NamedTuple):
    """Consecutive rows of an image, counted through the whole batch."""

    first: Expr
    rows: Size
    ring: int = 0  # if it is set, the source holds only so many rows, and row i is at i modulo that


def span_runs(width: Axis, m0: int) -> list[tuple[int, int, int, range]]:
    """Runs of spans that meet the padding alike: (first pixel, spans, pixels in each, distances in the image)."""

    def kind(start: int) -> tuple[int, range]:
        count, first = min(m0, width.outputs - start), width.source(start, 0)
        reach = width.source(start + count - 1, width.kernel - 1) - first + 1
        return count, range(max(0, -first), min(reach, width.size - first))

    runs = [(list(starts), key) for key, starts in groupby(range(0, width.outputs, m0), kind)]
    return [(starts[0], len(starts), *key) for starts, key in runs]


def symbolic_spans(width: Axis, m0: int) -> Iterator[tuple[Span, Expr]]:
    """Covers a row of symbolic width with spans that test each pixel. Yields each, and whether all its tests hold."""
    with loop(ceil_div(width.outputs, m0), "span") as index:
        start = index * m0
        first, last = width.source(start, 0), width.source(start + m0 - 1, width.kernel - 1)

        def reads(distance: Expr) -> Expr:
            lowest = distance - width.padding if isinstance(distance, int) else -1
            return within(first + distance, width.size, lowest, width.size)

        is_interior = all_of(first >= 0, last < width.size, start + m0 <= width.outputs)
        yield Span(start, m0, reads, lambda pixel: pixel == 0 or start + pixel < width.outputs), is_interior


def row_spans(width: Axis, m0: int) -> Iterator[Span]:
    if width.is_symbolic:
        for span, condition in symbolic_spans(width, m0):
            for is_interior in if_else(condition):
                yield span._replace(reads=lambda _: True, writes=lambda _: True) if is_interior else span
        return
    for first, spans, count, inside in span_runs(width, m0):
        with loop(spans, "span") as span:
            yield Span(first + span * m0, count, inside.__contains__, lambda pixel: True)


def window_rows(height: Axis, output_y: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Covers the rows of the kernel that fall in the image, each with the input's row."""
    with loop(height.kernel, "r") as r:
        y = let(height.source(output_y, r), "y")
        with when(height.contains(y)):
            yield r, y


def padding_rows(height: Axis, output_y: Expr) -> Iterator[Expr]:
    """Covers the other rows of the kernel."""
    with loop(height.kernel, "r") as r, when(tirx.Not(tirx.convert(height.contains(height.source(output_y, r))))):
        yield r


def vectors(width: Size, lanes: int) -> Iterator[tuple[Expr, int]]:
    """Covers `width` columns with whole vectors and then a short one, or scalars if its length is symbolic.

    Yields each (first column, lanes).
    """
    whole, rest = width // lanes, width % lanes
    if whole:
        with loop(whole, "vector") as vector:
            yield vector * lanes, lanes
    if is_symbolic(rest):
        with loop(rest, "lane") as lane:
            yield whole * lanes + lane, 1
    elif rest:
        yield whole * lanes, rest
