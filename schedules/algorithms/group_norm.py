"""Group norm and instance norm of channels-last images.

for chunk of pixels, channel:  its mean, and its sum of squared deviations
for channel:                   merge the chunks
for group:                     merge the channels
for pixel, channel:            standardise, and apply the epilogue
"""

import math
from collections.abc import Callable
from functools import partial

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, let, loop
from tvm_acl_fusion.schedules.codegen.indexing import Expr, as_float, ceil_div, filled, unravel
from tvm_acl_fusion.schedules.codegen.teams import SUM
from tvm_acl_fusion.schedules.ops import GroupNorm, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, to_tir, typical
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem

_SHORTEST_CHUNK, _LONGEST_CHUNK = 16, 256  # pixels
_BLOCK = 128  # terms of a serial sum


def _pixels(problem: Problem) -> Size:
    return math.prod(problem.output.shape[1:-1])


def _chunk(problem: Problem) -> int:
    """A chunk is read twice, so it must stay in cache. Near the square root, a GPU's threads have the least to do."""
    return min(max(math.isqrt(typical(_pixels(problem))), _SHORTEST_CHUNK), _LONGEST_CHUNK)


def _length(problem: Problem, chunk: Expr) -> Expr:
    size, pixels = _chunk(problem), _pixels(problem)
    return size if pixels % size == 0 else tirx.min(tirx.convert(pixels - chunk * size), size)


def _float(count: Expr) -> Expr:
    return tirx.convert(to_tir(count)).astype("float32")


def _moments(
    codegen: Codegen, lanes: int, count: Expr, total: Expr, part: Callable[[Expr], tuple[Expr, Expr, Expr]]
) -> tuple[Expr, Expr]:
    """Merges `count` parts of `total` values, each a (size, mean, sum of squared deviations), where None is 1 or 0.

    The second pass sums the deviations too, which corrects the rounding of the first.
    """
    is_long = not isinstance(count, int) or count > _LONGEST_CHUNK
    total, sums = filled(_float(total), lanes), Accumulators(2, 1, lanes, block=_BLOCK * is_long)
    rough = Accumulators(1, 1, lanes, block=_BLOCK * is_long)
    with loop(count, "part") as nth:
        size, mean, _ = part(nth)
        rough[0, 0] += mean if size is None else mean * size
        rough.end_step(nth)
    rough.finish()
    centre = codegen.math.let(rough[0, 0] / total)
    with loop(count, "part") as nth:
        size, mean, squares = part(nth)
        deviation = codegen.math.let(mean - centre)
        weighted = deviation if size is None else codegen.math.let(deviation * size)
        sums[0, 0] += weighted
        sums[1, 0] += weighted * deviation if squares is None else weighted * deviation + squares
        sums.end_step(nth)
    sums.finish()
    shift = codegen.math.let(sums[0, 0] / total)
    return centre + shift, codegen.lanewise(codegen.math.relu, codegen.math.let(sums[1, 0] - shift * sums[0, 0]))


def _factor(kernel: Kernel, squares: Expr, count: Size) -> Expr:
    assert isinstance(kernel.problem.op, GroupNorm)
    return 1.0 / tirx.sqrt(squares / as_float(count) + kernel.problem.op.epsilon)


@tir_kernel
def chunk_moments(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument) -> None:
    """Writes (image, chunk, 2, channel)."""
    problem, (batch, chunks, _, channels) = kernel.problem, kernel.epilogue.outputs[0].shape
    for row, column, lanes, _ in codegen.widened(4).points(batch * chunks, [channels]):
        image, chunk = unravel(row, (batch, chunks))
        first, length = let(image * _pixels(problem) + chunk * _chunk(problem)), let(_length(problem, chunk))

        def pixel(nth: Expr, first: Expr = first, place: tuple[Expr, int] = (column, lanes)) -> tuple[None, Expr, None]:
            return None, codegen.row_reader(source, first + nth)(*place), None

        for nth, value in enumerate(_moments(codegen, lanes, length, length, pixel)):
            writer.write(2 * row + nth, column, value, lanes)


@tir_kernel
def channel_moments(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, moments: Argument) -> None:
    """Writes (image, 2, channel). If the config says that each channel is a group, the second row is the factor."""
    problem, (batch, chunks, _, channels) = kernel.problem, moments.info.shape
    for image, column, lanes, _ in codegen.points(batch, [channels]):

        def chunk(nth: Expr, image: Expr = image, place: tuple[Expr, int] = (column, lanes)) -> tuple[Expr, Expr, Expr]:
            mean, squares = (codegen.row_reader(moments, 2 * (image * chunks + nth) + i)(*place) for i in (0, 1))
            return filled(_float(_length(problem, nth)), place[1]), mean, squares

        mean, squares = _moments(codegen, lanes, chunks, _pixels(problem), chunk)
        writer.write(2 * image, column, mean, lanes)
        if kernel.config:
            squares = codegen.lanewise(lambda x: _factor(kernel, x, _pixels(problem)), squares)
        writer.write(2 * image + 1, column, squares, lanes)


@tir_kernel
def group_moments(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, moments: Argument) -> None:
    """Writes each group's mean and factor to all its channels."""
    op = kernel.problem.op
    assert isinstance(op, GroupNorm)
    (batch, _, channels), pixels, let_float = moments.info.shape, _pixels(kernel.problem), codegen.math.let
    width = channels // op.groups
    for item, team in codegen.teams(batch * op.groups, width):
        image, group = unravel(item, (batch, op.groups))

        def read(nth: int, column: Expr, lanes: int, image: Expr = image, first: Expr = group * width) -> Expr:
            return codegen.row_reader(moments, 2 * image + nth)(first + column, lanes)

        mean = let_float(team.reduce(SUM, width, partial(read, 0)) / float(width))

        def squares(column: Expr, lanes: int, mean: Expr = mean) -> Expr:
            deviation = let_float(read(0, column, lanes) - filled(mean, lanes))
            return deviation * deviation * filled(as_float(pixels), lanes) + read(1, column, lanes)

        factor = let_float(_factor(kernel, team.reduce(SUM, width, squares) / float(width), pixels))
        for column, lanes in team.columns(width):
            for nth, value in enumerate((mean, factor)):
                writer.write(2 * image + nth, group * width + column, filled(value, lanes), lanes)


@tir_kernel
def group_norm(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, source: Argument, moments: Argument) -> None:
    (batch, *_, channels), pixels = source.info.shape, _pixels(kernel.problem)
    for row, columns in codegen.rows(batch * pixels, channels):
        image = 0 if batch == 1 else unravel(row, (batch, pixels))[0]
        values, means, factors = (
            codegen.row_reader(*x) for x in [(source, row), (moments, 2 * image), (moments, 2 * image + 1)]
        )
        for place in columns:
            writer.write(row, place[0], codegen.math.let(values(*place) - means(*place)) * factors(*place), place[1])


class ChunkedGroupNorm(Algorithm):
    operators = (GroupNorm,)

    def plan(self, plan: Plan, config: None) -> None:
        (source,), problem = plan.inputs, plan.problem
        assert isinstance(problem.op, GroupNorm)
        batch, *_, channels = problem.output.shape
        chunks, by_channel = ceil_div(_pixels(problem), _chunk(problem)), TensorInfo((batch, 2, channels))
        moments = plan.add(chunk_moments, {"source": source}, TensorInfo((batch, chunks, 2, channels)))
        moments = plan.add(channel_moments, {"moments": moments}, by_channel, problem.op.groups == channels)
        if problem.op.groups != channels:
            moments = plan.add(group_moments, {"moments": moments}, by_channel)
        plan.finish(group_norm, {"source": source, "moments": moments})
