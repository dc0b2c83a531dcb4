"""Data movement, reductions and matrix products on `Tensor`s. All of them fold constants."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, te, tirx

from tvm_acl_fusion.frontend import dtypes, sizes
from tvm_acl_fusion.frontend.limits import MAX_ENTRIES, require
from tvm_acl_fusion.frontend.sizes import checked_shape
from tvm_acl_fusion.frontend.tensor import (
    Tensor,
    aligned,
    apply,
    cast,
    common_size,
    compute,
    constant,
    derive,
    full,
    same_type,
    stretched,
    where,
    with_sizes,
)
from tvm_acl_fusion.relay_patterns.blocks import shape_expr
from tvm_acl_fusion.schedules.ops import TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic

_OPERATORS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_FLAG_COLUMNS = 256


def replaced(shape: Sequence[Any], axis: int, *sizes: Any) -> tuple[Any, ...]:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _moved(result: Tensor, source: Tensor) -> Tensor:
    """`result`, which has only elements of `source`."""
    result.limit = source.limit
    return result


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = checked_shape(shape)
    if shape == x.shape:
        return x
    sizes.require_equal(math.prod(shape), x.size, f"cannot reshape {x.shape} to {shape}")
    result = derive(
        lambda value: relax.op.reshape(value, shape_expr(shape)),
        [x],
        shape,
        fold=lambda a: a.reshape(shape),
        moves=True,
    )
    result.parts = x.parts
    return _moved(result, x)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Shapes `x` so that, broadcast against a tensor of `rank`, its first axis meets `axis`."""
    return reshape(x, (1,) * axis + x.shape + (1,) * (rank - axis - x.rank))


def positions(shape: Sequence[Size], axis: int, dtype: str = "int64") -> Tensor:
    """Each element's position on `axis`, to be broadcast against `shape`."""
    if is_symbolic(shape[axis]):
        return along(
            compute("iota", lambda index: index[0].astype(dtypes.held_as(dtype)), [], [shape[axis]], dtype),
            axis,
            len(shape),
        )
    return along(constant(np.arange(shape[axis]), dtype), axis, len(shape))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = list(order)
    require(sorted(order) == list(range(x.rank)), f"{order} is not a permutation of {x.rank} axes")
    if order == sorted(order):
        return x
    shape = [x.shape[axis] for axis in order]
    make = functools.partial(relax.op.permute_dims, axes=order)
    return _moved(derive(make, [x], shape, fold=lambda array: array.transpose(order), moves=True), x)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def broadcasts_to(x: Tensor, shape: Sequence[Size]) -> bool:
    """Whether that is known at import."""
    return x.rank <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))


def stretched_to(x: Tensor, parameter: Tensor, reason: str) -> tuple[Tensor, Tensor]:
    """Both with the sizes by which the parameter broadcasts to `x`, and not the other way."""
    require(parameter.rank <= x.rank, reason)
    for axis, size in enumerate(parameter.shape, x.rank - parameter.rank):
        if is_symbolic(size):
            parameter = stretched(parameter, axis + parameter.rank - x.rank, x.shape[axis], reason)
        elif size != 1:
            x = with_sizes(x, replaced(x.shape, axis, size), reason)
    return x, parameter


def broadcast(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape, source = checked_shape(shape), x
    require(x.rank <= len(shape), reason := f"cannot broadcast {x.shape} to {shape}")
    for axis, size in enumerate(shape[len(shape) - x.rank :]):
        x = stretched(x, axis, size, reason)
    if math.prod(shape) == x.size:
        return _moved(reshape(x, shape), source)
    make = functools.partial(relax.op.broadcast_to, shape=shape_expr(shape))
    return _moved(derive(make, [x], shape, fold=lambda array: np.broadcast_to(array, shape), moves=True), source)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = same_type(*parts)
    if len({(x.rank, replaced(x.shape, axis)) for x in parts}) > 1:
        reason = f"the shapes {[x.shape for x in parts]} differ on another axis than {axis}"
        require(len({x.rank for x in parts}) == 1, reason)
        common = [common_size(parts, other) for other in range(parts[0].rank)]
        parts = [with_sizes(x, replaced(common, axis, x.shape[axis]), reason) for x in parts]
    shape = replaced(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
    parts = [x for x in parts if x.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    result = derive(
        lambda *values: relax.op.concat(values, axis), parts, shape, fold=lambda *a: np.concatenate(a, axis), moves=True
    )
    if len(shape) == 1 and not is_symbolic(*shape) and result.size <= MAX_ENTRIES and result.array is None:
        result.parts = tuple(parts)
    return result


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    require(all(x.items is None for x in parts), "sequences cannot be stacked")
    return concat([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


class Run(NamedTuple):
    """Positions along an axis, like a `range` whose fields may be symbolic."""

    start: Size
    length: Size
    step: Size = 1


def _select_run(x: Tensor, axis: int, run: Run) -> Tensor:
    if run == (0, x.shape[axis], 1):
        return x

    def element(index: Sequence[Any], data: te.Tensor) -> Any:
        return data[replaced(index, axis, index[axis] * run.step + run.start)]

    return compute("slice", element, [x], replaced(x.shape, axis, run.length))


def select(x: Tensor, runs: Mapping[int, range | Run]) -> Tensor:
    """Keeps, of each axis in `runs`, those positions. They must be within the axis."""
    source, kept = x, {}
    for axis, run in runs.items():
        start, length, step = run = Run(run.start, len(run), run.step) if isinstance(run, range) else run
        if length in (0, 1):  # Its step, which may not fit in 32 bits, means nothing.
            start, length, step = run = run._replace(step=1)
        if is_symbolic(*run, x.shape[axis]):
            x = _select_run(x, axis, run)
        elif step < 0:
            x = take(x, start + np.arange(length) * step, axis)
        elif length != x.shape[axis]:
            kept[axis] = slice(start, start + (length - 1) * step + 1, step)
    if not kept:
        return _moved(x, source)
    bounds = [[getattr(span, bound) for span in kept.values()] for bound in ("start", "stop", "step")]
    result = derive(
        lambda value: relax.op.strided_slice(value, list(kept), *bounds),
        [x],
        [len(range(size)[kept[axis]]) if axis in kept else size for axis, size in enumerate(x.shape)],
        fold=lambda array: array[tuple(kept.get(axis, slice(None)) for axis in range(array.ndim))],
        moves=True,
    )
    return _moved(result, source)


def split(x: Tensor, lengths: Sequence[Size], axis: int) -> list[Tensor]:
    reason = f"cannot split {x.shape[axis]} into {list(lengths)}"
    for length in lengths:
        sizes.require_at_least(length, 0, reason)
    sizes.require_equal(sum(lengths), x.shape[axis], reason)
    return [select(x, {axis: Run(*pair)}) for pair in zip(itertools.accumulate([0, *lengths]), lengths, strict=False)]


def item(x: Tensor, position: Size, axis: int = 0) -> Tensor:
    """One position of `axis`, which is dropped."""
    return reshape(select(x, {axis: Run(position, 1)}), replaced(x.shape, axis))


def take(x: Tensor, indices: Tensor | np.ndarray, axis: int) -> Tensor:
    """Gathers along `axis`. An index out of range is clamped, so no input can read outside `x`."""
    if not isinstance(indices, Tensor):
        indices = constant(indices, "int32")
    rank, last = indices.rank, x.shape[axis] - 1
    may_be_empty = is_symbolic(last) and not sizes.at_least(last, 0) and indices.limit != x.shape[axis]

    def element(index: Sequence[Any], data: te.Tensor, chosen: te.Tensor) -> Any:
        position = tirx.max(tirx.min(chosen[index[axis : axis + rank]].astype("int64"), last), 0)
        value = data[(*index[:axis], position, *index[axis + rank :])]
        return tirx.if_then_else(last.value >= 0, value, tirx.const(0, data.dtype)) if may_be_empty else value

    def fold(array: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return np.take(array, chosen.astype("int64", copy=False), axis, mode="clip")

    shape = replaced(x.shape, axis, *indices.shape)
    return _moved(compute("take", element, [x, indices], shape, fold=fold, moves=indices.array is not None), x)


def _pad_at_run_time(x: Tensor, widths: Sequence[tuple[Size, Size]], value: Tensor, shape: Sequence[Size]) -> Tensor:
    def element(index: Sequence[Any], data: te.Tensor, fill: te.Tensor) -> Any:
        source = [i - begin for i, (begin, _) in zip(index, widths, strict=True)]
        padded = [(i, size) for i, size, width in zip(source, x.shape, widths, strict=True) if width != (0, 0)]
        return tirx.if_then_else(tirx.all(*(tirx.all(i >= 0, i < n) for i, n in padded)), data[tuple(source)], fill[()])

    return compute("pad", element, [x, value], shape)


def pad(x: Tensor, widths: Sequence[tuple[Size, Size]], value: Tensor | None = None) -> Tensor:
    """Pads with a scalar, zero by default. A negative width crops."""
    pairs = list(zip(x.shape, widths, strict=True))
    shape = checked_shape([size + begin + end for size, (begin, end) in pairs])
    value = reshape(value, ()) if value else constant(0, x.dtype)
    if x.size and any(is_symbolic(*width) or (is_symbolic(size) and min(width) < 0) for size, width in pairs):
        return _pad_at_run_time(x, widths, value, shape)
    if x.size:
        cropped = {axis: (size, b, e) for axis, (size, (b, e)) in enumerate(pairs) if min(b, e) < 0}
        x = select(x, {axis: range(max(-b, 0), size - max(-e, 0)) for axis, (size, b, e) in cropped.items()})
    if not x.size:
        return broadcast(value, shape)
    widths = [(max(begin, 0), max(end, 0)) for begin, end in widths]
    flat = [width for pair in widths for width in pair]
    if not any(flat):
        return x
    if value.array is None or (value.array != 0 and not x.is_fusable and x.array is None):  # nn.pad takes a double
        return _pad_at_run_time(x, widths, value, shape)
    fill = value.array
    return derive(
        lambda data: relax.op.nn.pad(data, flat, "constant", float(fill)),
        [x],
        shape,
        fold=lambda array: np.pad(array, widths, constant_values=fill),
    )


def identity_of(kind: str, dtype: str) -> Any:
    """What a reduction of nothing gives."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype in dtypes.FLOATS:
        return -math.inf if kind == "max" else math.inf
    return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max


def reducer(kind: str, dtype: str) -> Callable[..., Any]:
    """A TE reduction. TVM's own maximum and minimum start from a finite value, and so lose infinities."""
    combine = {"sum": tirx.Add, "prod": tirx.Mul, "max": tirx.Max, "min": tirx.Min}[kind]
    return te.comm_reducer(lambda a, b: combine(a, b), lambda held: tirx.const(identity_of(kind, dtype), held), kind)


def _integer_mean(x: Tensor, axes: Sequence[int], keepdims: bool, count: Size) -> Tensor:
    """Exact, and rounded towards zero, even where the sum overflows the type."""
    if x.dtype not in ("int64", "uint64"):
        return cast(reduce("sum", cast(x, "int64"), axes, keepdims) / count, x.dtype)
    remainders = reduce("sum", apply("mod", x, count), axes, keepdims)
    mean, rest = reduce("sum", x / count, axes, keepdims) + remainders / count, apply("mod", remainders, count)
    return where((mean > 0) & (rest < 0), mean - 1, where((mean < 0) & (rest > 0), mean + 1, mean))


def _never_empty(x: Tensor, axes: Sequence[int], identity: Any) -> Tensor:
    """Pads those of the axes that are empty at run time, because a TIR reduction initialises in its first iteration."""
    widths = [(0, sizes.is_equal(size, 0) if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return pad(x, widths, constant(identity, x.dtype)) if any(end != 0 for _, end in widths) else x


def reduce(kind: str, x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """The `sum`, `prod`, `max`, `min` or `mean` over `axes`."""
    axes = sorted(axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        return reshape(x, shape)
    if x.entries is not None and x.size == count and kind in _OPERATORS and x.dtype != "bool":
        scalars = [item(reshape(x, [count]), index) for index in range(count)]
        return reshape(functools.reduce(functools.partial(apply, _OPERATORS[kind]), scalars), shape)
    if x.dtype == "bool":
        return cast(reduce(kind, cast(x, "uint8"), axes, keepdims), "bool")
    if kind == "mean" and x.dtype in dtypes.INTEGERS:
        return _integer_mean(x, axes, keepdims, sizes.maximum(count, 1)) if count else full(shape, 0, x.dtype)
    if kind == "mean" and not (x.is_fusable and all(sizes.at_least(x.shape[axis], 1) for axis in axes)):
        return reduce("sum", x, axes, keepdims) / count
    if count == 0:
        return full(shape, identity_of(kind, x.dtype), x.dtype)
    x = x if kind == "mean" else _never_empty(x, axes, identity_of(kind, x.dtype))

    def fold(array: np.ndarray) -> np.ndarray:
        wide = array.astype("float64") if array.dtype.kind == "f" else array  # so that a long sum does not drift
        return getattr(np, kind)(wide, tuple(axes), keepdims=keepdims)

    has_a_kernel = x.is_fusable and kind != "prod" and not TensorInfo(x.shape).is_too_large
    if kind in ("sum", "mean") or has_a_kernel:
        return derive(lambda value: getattr(relax.op, kind)(value, axes, keepdims), [x], shape, fold=fold)

    def element(index: Sequence[Any], data: te.Tensor) -> Any:
        loops = {axis: te.reduce_axis((0, x.shape[axis]), f"k{axis}") for axis in axes}
        outer = (i for axis, i in enumerate(index) if not (keepdims and axis in loops))
        source = tuple(loops[axis] if axis in loops else next(outer) for axis in range(x.rank))
        return reducer(kind, x.dtype)(data[source], axis=list(loops.values()))

    return compute(f"reduce_{kind}", element, [x], shape, fold=fold)


def any_true(flags: Tensor) -> Tensor:
    """One `uint8` that is 1 if any of these booleans is true. Two rounds let a GPU's threads share the work."""
    if not flags.size:
        return constant([0], "uint8")
    columns = _FLAG_COLUMNS if is_symbolic(flags.size) else math.isqrt(flags.size)
    flat = pad(cast(reshape(flags, [flags.size]), "uint8"), [(0, -flags.size % columns)])
    return reduce("max", reduce("max", reshape(flat, (flat.size // columns, columns)), [0], keepdims=False), [0])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `numpy.matmul`."""
    same_type(a, b)
    require(a.rank and b.rank, reason := f"cannot multiply {a.shape} by {b.shape}")
    left, right = reshape(a, (1, *a.shape)) if a.rank == 1 else a, reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    depth = left.shape[-1] if is_symbolic(right.shape[-2]) else right.shape[-2]
    left = with_sizes(left, (*left.shape[:-1], depth), reason)
    (left, right), batch = aligned(
        left, with_sizes(right, replaced(right.shape, right.rank - 2, depth), reason), skip=2
    )
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.rank > 1 else ())
    if depth == 0:
        return full(shape, 0, a.dtype)
    left, right = _never_empty(left, [left.rank - 1], 0), _never_empty(right, [right.rank - 2], 0)
    product = derive(relax.op.matmul, [left, right], (*batch, left.shape[-2], right.shape[-1]), fold=np.matmul)
    return reshape(product, shape)
