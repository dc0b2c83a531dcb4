"""Operators that make constants, or rearrange a tensor. Their parameters may be symbolic or come at run time."""

import itertools
import math

from tvm import relax

from tvm_acl_fusion.frontend import dtypes, primitives, sizes
from tvm_acl_fusion.frontend.dynamic import read_sizes
from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS, require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.axes import flags_of, spread, with_ones_at, without
from tvm_acl_fusion.frontend.operators.elementwise import absolute, clamp, divide, modulo, sign
from tvm_acl_fusion.frontend.primitives import Run, broadcast, positions, reshape, select, take, transpose
from tvm_acl_fusion.frontend.tensor import (
    Tensor,
    apply,
    broadcast_size,
    cast,
    constant,
    derive,
    from_entries,
    from_proto,
    guard,
    scalar,
    where,
)
from tvm_acl_fusion.schedules.ops.dims import NotStatic, Size, is_symbolic


def literal(node: OnnxNode) -> Tensor:
    require(len(node.attributes) == 1, "it must have exactly one value")
    ((name, value),) = node.attributes.items()
    return from_proto(value) if name == "value" else constant(value, "int64" if "int" in name else "float32")


def constant_of_shape(node: OnnxNode) -> Tensor:
    value = from_proto(node["value"]) if "value" in node.attributes else constant(0, "float32")
    return broadcast(reshape(value, ()), read_sizes(node.input()))


def shape(node: OnnxNode) -> Tensor:
    return from_entries(node.input().shape[node.get("start") : node.get("end")], "int64")


def size(node: OnnxNode) -> Tensor:
    return scalar(node.input().size, "int64")


def arange(node: OnnxNode) -> Tensor:
    start, limit, delta = (reshape(x, ()) for x in node.tensors)
    delta = guard(delta, apply("equal", delta, 0), "its step is zero")
    is_constant = all(x.array is not None for x in (start, limit, delta))
    wide = "int64" if start.dtype in dtypes.INTEGERS else "float64" if is_constant else start.dtype
    span, step = cast(limit, wide) - cast(start, wide), cast(delta, wide)
    steps = divide(span + step - sign(step), step) if wide == "int64" else apply("ceil", span / step)
    if wide != "int64":
        steps = cast(clamp(where(steps > 0, steps, 0), 0, 2.0 * MAX_ELEMENTS), "int64")
    count = sizes.checked_shape([sizes.maximum(read_sizes(steps)[0], 0)])
    return cast(cast(start, wide) + positions(count, 0, wide) * step, start.dtype)


def eye_like(node: OnnxNode) -> Tensor:
    x = node.input()
    require(x.rank == 2, "its input must be a matrix")
    dtype = dtypes.from_code(node["dtype"]) if "dtype" in node.attributes else x.dtype
    return cast(apply("equal", positions(x.shape, 1), positions(x.shape, 0) + node["k"]), dtype)


def _reshaped_size(size: Size, present: Size | None, allows_zero: bool) -> Size:
    """Without `allowzero`, a 0 stands for the `present` size of that axis."""
    if size == present or (allows_zero and sizes.at_least(size, 0)):
        return size
    if is_symbolic(size) and not sizes.depends_on_data(size):
        sizes.require_at_least(size, 1, f"the size {size} is not positive", is_assumption=True)
    if allows_zero or present is None:
        sizes.require_equal(0 if allows_zero else sizes.is_equal(size, 0), 0, "a size of 0 has no axis to copy")
        return size
    return sizes.choose(sizes.is_equal(size, 0), present, size)


def reshape_to(node: OnnxNode) -> Tensor:
    x, given = node.input(), read_sizes(node.input(1))
    presents, reason = [*x.shape, *[None] * len(given)], f"cannot reshape {x.shape} to {given}"
    shape = [_reshaped_size(*pair, bool(node.get("allowzero"))) for pair in zip(given, presents, strict=False)]
    are_inferred = [sizes.is_equal(size, -1) for size in shape]
    if any(are_inferred):
        sizes.require_at_least(1, sum(are_inferred), reason)
        known = math.prod(
            sizes.checked_shape([sizes.choose(flag, 1, n) for flag, n in zip(are_inferred, shape, strict=True)])
        )
        require(known, reason)
        shape = [
            sizes.choose(flag, sizes.quotient(x.size, known), n) for flag, n in zip(are_inferred, shape, strict=True)
        ]
    sizes.require_equal(math.prod(sizes.checked_shape(shape)), x.size, reason)
    return reshape(x, shape)


def as_matrix(x: Tensor, axis: int) -> Tensor:
    """The axes before `axis` become rows, the others columns."""
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(node: OnnxNode) -> Tensor:
    x, axes = node.input(), node.sizes(1, "axes")
    if not axes:
        if any(is_symbolic(size) and not sizes.at_least(size, 2) for size in x.shape):
            raise NotStatic("without axes, the rank of its output depends on which sizes are 1")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    for flag, size in zip(flags_of(axes, x.rank), x.shape, strict=True):
        sizes.require_equal(sizes.choose(flag, size, 1), 1, f"the axes {axes} of {x.shape} are not all of size 1")
    return reshape(x, without(x.shape, axes))


def unsqueeze(node: OnnxNode) -> Tensor:
    return reshape(node.input(), with_ones_at(node.input().shape, node.sizes(1, "axes") or []))


def permute(node: OnnxNode) -> Tensor:
    x = node.input()
    return transpose(x, node.get("perm", range(x.rank)[::-1]))


def concat(node: OnnxNode) -> Tensor:
    return primitives.concat(node.tensors, node.input().axis(node["axis"]))


def split(node: OnnxNode) -> list[Tensor]:
    x, count = node.input(), len(node.wanted)
    axis, lengths = x.axis(node["axis"]), node.sizes(1, "split")
    if not lengths:
        length = x.shape[axis]
        if node.version < 18:
            sizes.require_equal(length % count, 0, f"{length} does not divide into {count} parts")
        part = -(-length // count)
        lengths = [part if node.version < 18 else sizes.clamp(length - i * part, 0, part) for i in range(count)]
    require(len(lengths) == count == node.get("num_outputs", count), f"it does not describe {count} outputs")
    return primitives.split(x, lengths, axis)


def _run(length: Size, start: Size, end: Size, step: Size) -> Run:
    sizes.require_equal(sizes.is_equal(step, 0), 0, "a step is zero")
    is_backwards = sizes.is_less(step, 0)

    def bound(index: Size, lowest: Size) -> Size:
        if not is_symbolic(index) and abs(index) >= MAX_ELEMENTS:  # how exporters say "to the end"
            index = length if index > 0 else -1
        else:
            index += sizes.choose(sizes.is_less(index, 0), length, 0)
        return sizes.clamp(index, lowest, length - is_backwards)

    start, end = bound(start, 0), bound(end, -is_backwards)
    step = step if is_symbolic(step) else max(min(step, MAX_ELEMENTS), -MAX_ELEMENTS)
    distance, stride = (sizes.choose(is_backwards, -x, x) for x in (end - start, step))
    return Run(start, sizes.quotient(sizes.maximum(distance, 0) + stride - 1, stride), step)


def strided_slice(node: OnnxNode) -> Tensor:
    x, starts, ends = node.input(), node.sizes(1, "starts") or [], node.sizes(2, "ends") or []
    axes, steps = node.sizes(3, "axes") or range(len(starts)), node.sizes(4) or [1] * len(starts)
    by_axis = [spread(axes, *pair) for pair in [(starts, [0] * x.rank), (ends, x.shape), (steps, [1] * x.rank)]]
    return select(x, dict(enumerate(map(_run, x.shape, *by_axis))))


def expand(node: OnnxNode) -> Tensor:
    x, wanted = node.input(), sizes.checked_shape(read_sizes(node.input(1)))
    pairs = list(itertools.zip_longest(x.shape[::-1], wanted[::-1], fillvalue=1))[::-1]
    shape = list(map(broadcast_size, pairs))
    for (_, size), result in zip(pairs, shape, strict=True):
        fits = sizes.is_equal(size, result) + (size != result and sizes.is_equal(size, 1))
        sizes.require_at_least(fits, 1, f"cannot broadcast {x.shape} to {wanted}")
    return broadcast(x, shape)


def tile(node: OnnxNode) -> Tensor:
    x, repeats = node.input(), read_sizes(node.input(1))
    require(len(repeats) == x.rank, f"it needs {x.rank} repeats")
    sizes.checked_shape([size * count for size, count in zip(x.shape, repeats, strict=True)])
    for axis, (size, count) in enumerate(zip(x.shape, repeats, strict=True)):
        if count != 1:
            x = take(x, apply("mod", positions([size * count], 0, "int32"), sizes.maximum(size, 1)), axis)
    return x


def _padding_sources(mode: str, size: Size, begin: Size, end: Size) -> Tensor:
    """For each element of a padded axis, the one that it copies. For the mode `edge`, `take` clamps them."""
    sizes.require_at_least(size, sizes.minimum(begin + end, 1), "an input is empty")
    position = positions(sizes.checked_shape([begin + size + end]), 0) - begin
    if mode == "reflect":
        period = sizes.maximum(2 * size - 2, 1)
        return -absolute(apply("mod", absolute(position), period) - (size - 1)) + (size - 1)
    return modulo(position, scalar(sizes.maximum(size, 1), "int64"), fmod=0) if mode == "wrap" else position


def pad(node: OnnxNode) -> Tensor:
    x, pads = node.input(), node.sizes(1, "pads") or []
    axes = node.sizes(3) or range(x.rank)
    require(len(pads) == 2 * len(axes), f"it needs {2 * len(axes)} pads, not {len(pads)}")
    widths = list(
        zip(*(spread(axes, part, [0] * x.rank) for part in (pads[: len(axes)], pads[len(axes) :])), strict=True)
    )
    if node["mode"] == "constant":
        value = node.optional(2)
        return primitives.pad(x, widths, value if value and value.size else constant(node.get("value", 0), x.dtype))
    crops = [(sizes.minimum(begin, 0), sizes.minimum(end, 0)) for begin, end in widths]
    x = primitives.pad(x, crops)
    widths = [(begin - crop[0], end - crop[1]) for (begin, end), crop in zip(widths, crops, strict=True)]
    flat, mode = (
        [width for pair in widths for width in pair],
        {"reflect": "reflect", "edge": "replicate"}.get(node["mode"]),
    )
    if mode and x.is_fusable and x.array is None and not is_symbolic(*flat) and any(flat):
        # A conv can do this padding as it loads, if one reflection gives it.
        needs = [
            (size, max(pair) + 1 if mode == "reflect" else 1)
            for size, pair in zip(x.shape, widths, strict=True)
            if any(pair)
        ]
        if all(sizes.guess(size) >= least and not sizes.depends_on_data(size) for size, least in needs):
            for size, least in needs:
                sizes.require_at_least(size, least, "its input is no larger than its padding", is_assumption=True)
            shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
            return derive(lambda value: relax.op.nn.pad(value, flat, mode), [x], shape)
    for axis, width in enumerate(widths):
        if width != (0, 0):
            x = take(x, _padding_sources(node["mode"], x.shape[axis], *width), axis)
    return x


def center_crop_pad(node: OnnxNode) -> Tensor:
    x = node.input()
    widths = [(0, 0)] * x.rank
    for axis, length in zip(x.axes(node.get("axes", range(x.rank))), read_sizes(node.input(1)), strict=True):
        growth = length - x.shape[axis]
        half = (growth + sizes.is_less(growth, 0)) // 2  # rounded towards zero
        widths[axis] = (half, growth - half)
    return primitives.pad(x, widths)


def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    require(x.rank == 4 and blocksize > 0, "it needs a 4-D input and a positive block size")
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    parts, order = ((*block, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (0, 1, 4, 2, 5, 3))
    blocks = transpose(reshape(x, (batch, *parts, height, width)), order)
    return reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    require(x.rank == 4 and blocksize > 0, "it needs a 4-D input and a positive block size")
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    blocks = transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(blocks, (batch, channels * blocksize**2, rows, columns))


def triangle(node: OnnxNode) -> Tensor:
    x = node.input()
    require(x.rank >= 2, "its input must have at least two axes")
    diagonal = positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)
    offset = reshape(node.optional(1) or constant(0, "int64"), ())
    return where(apply("greater_equal" if node["upper"] else "less_equal", diagonal, offset), x, 0)
