"""The values that converters compute with: constants, or deferred Relax calls.

An operation on constants is done at once in NumPy, so shape arithmetic and weight preparation fold
with no pass of their own. Arithmetic on symbolic sizes folds too, into `entries`.
Anything else is recorded, and `frontend.emitter` emits what the outputs need.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from tvm import relax, te, tirx

from tvm_acl_fusion.frontend import dtypes, scalars, sizes
from tvm_acl_fusion.frontend.limits import MAX_ENTRIES, Refusal, require
from tvm_acl_fusion.frontend.sizes import checked_shape
from tvm_acl_fusion.relay_patterns.blocks import shape_expr
from tvm_acl_fusion.schedules.ops import Quantization, Shape
from tvm_acl_fusion.schedules.ops.dims import Dim, Size, is_symbolic, symbols_of, to_tir


@dataclass(frozen=True, eq=False)
class Affine:
    """Records that a tensor equals `integers × scale + offset`."""

    integers: Tensor
    scale: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True, eq=False)
class Centred:
    """Records that a tensor equals the 8-bit `source` less a zero point."""

    source: Tensor
    zero: int
    dequantized: dict[float, Tensor] = field(default_factory=dict)  # by scale, so that each is computed once

    @property
    def range(self) -> tuple[int, int]:
        return Quantization(self.zero).centred_range(self.source.dtype)


@dataclass(frozen=True, eq=False)
class Check:
    """A run-time error: a run fails with `message` if any element of `is_invalid` is true."""

    is_invalid: Tensor
    message: str
    node: str


@dataclass(eq=False, repr=False)
class Tensor:
    """A tensor of known rank. Its elements have the type `dtypes.held_as(dtype)`."""

    shape: Shape
    dtype: str
    array: np.ndarray | None = None  # of a constant
    inputs: tuple[Tensor, ...] = ()
    make: Callable[..., Any] | None = None  # from the inputs' Relax values to a call
    kernel: str | None = None  # if set, `make` works on TE tensors, and this names its function
    is_raw: bool = False  # if set, `make` takes the emitter first, and may add bindings and functions
    entries: np.ndarray | None = None  # its elements as `scalars`, if they are computed from shapes
    parts: tuple[Tensor, ...] = ()  # of a short vector that is their concatenation
    limit: Size | None = None  # if set, it holds indices from 0 to below this
    region: sizes.Region = field(default_factory=sizes.region)
    serial: int = field(default_factory=itertools.count().__next__)
    origin: str | None = None  # the name of the ONNX node
    affine: Affine | None = None  # `frontend.quantized` writes and reads these three
    centred: Centred | None = None
    terms: tuple[Affine, Affine] | None = None  # whose sum it is
    check: Check | None = None
    items: tuple[Tensor, ...] | None = None  # if it is no tensor, but a sequence of these
    as_float32: Tensor | None = None  # a faster way to its cast to float32
    is_declared_half: bool = False  # whether the model itself has this tensor, as float16

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_fusable(self) -> bool:
        return dtypes.held_as(self.dtype) == "float32"

    def axis(self, axis: int, extra: int = 0) -> int:
        """`axis` counted from the front, among this tensor's axes and `extra` new ones."""
        rank = self.rank + extra
        require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def axes(self, axes: Sequence[int], extra: int = 0) -> list[int]:
        result = [self.axis(axis, extra) for axis in axes]
        require(len(set(result)) == len(result), f"the axes {list(axes)} name one axis twice")
        return result

    def __add__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply("subtract", self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        """Integers are divided towards zero."""
        return apply("divide", self, other)

    def __neg__(self) -> Tensor:
        return apply("negative", self)

    def __lt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return apply("less", self, other)

    def __gt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return apply("greater", self, other)

    def __and__(self, other: Operand) -> Tensor:
        return apply("logical_and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return apply("logical_or", self, other)


Operand = Tensor | np.ndarray | float | Dim


def in_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    """In the order in which they were made, so each after its inputs."""
    return sorted(tensors, key=lambda x: x.serial)


def constant(value: Any, dtype: str | None = None) -> Tensor:
    array = np.asarray(value)
    dtype = dtype or array.dtype.name
    return Tensor(checked_shape(array.shape), dtype, array.astype(dtypes.held_as(dtype), copy=False))


def from_proto(proto: TensorProto) -> Tensor:
    require(
        proto.data_location != TensorProto.EXTERNAL,
        f"tensor {proto.name!r} is stored in another file; pass the path of the model, not its contents",
    )
    dtypes.from_code(proto.data_type, dtypes.COMPUTED | dtypes.STORED)
    checked_shape(proto.dims)
    try:
        return constant(numpy_helper.to_array(proto))
    except ValueError as error:
        raise Refusal(f"the data of tensor {proto.name!r} does not fit its shape ({error})") from None


def full(shape: Sequence[Size], value: Any, dtype: str) -> Tensor:
    shape, array = checked_shape(shape), np.asarray(value, dtypes.held_as(dtype))
    if not is_symbolic(*shape):
        return constant(np.broadcast_to(array, shape), dtype)
    return Tensor(shape, dtype, None, (constant(array, dtype),), lambda x: relax.op.broadcast_to(x, shape_expr(shape)))


def entries_of(x: Tensor) -> np.ndarray | None:
    """The elements of a small tensor as `scalars`, if they need no kernel."""
    is_small = x.array is not None and x.array.size <= MAX_ENTRIES
    return x.array.astype(object) if x.array is not None and is_small else x.entries


def from_entries(entries: Any, dtype: str) -> Tensor:
    """A tensor of `scalars`. A kernel makes it only if another reads it."""
    entries = np.array(entries, object)
    if all(map(scalars.is_number, entries.flat)):
        return constant(entries.astype(dtypes.held_as(dtype)), dtype)

    def element(index: Sequence[Any]) -> Any:
        *others, (_, value) = ((at, scalars.in_tir(x, dtype)) for at, x in np.ndenumerate(entries))
        for position, other in others:
            value = tirx.Select(tirx.all(*(i.equal(at) for i, at in zip(index, position, strict=True))), other, value)
        return value

    result = compute("sizes", element, [], entries.shape, dtype)
    result.entries = entries
    return result


def scalar(value: Any, dtype: str) -> Tensor:
    """A constant, or a symbolic size as a scalar."""
    return cast(from_entries(value, "int64"), dtype) if isinstance(value, Dim) else constant(value, dtype)


def _on_entries(function: Callable[..., Any], inputs: Sequence[Tensor], dtype: str) -> Tensor | None:
    """`function` of the inputs' entries, if they have them and some are symbolic."""
    if dtype in scalars.TYPES and any(x.entries is not None for x in inputs):
        arrays = [entries_of(x) for x in inputs]
        if all(array is not None and x.dtype in scalars.TYPES for x, array in zip(inputs, arrays, strict=True)):
            with contextlib.suppress(scalars.NoScalarForm):
                if (entries := np.asarray(function(*arrays), object)).size <= MAX_ENTRIES:
                    return from_entries(entries, dtype)
    return None


def _on_each_entry(function: Callable[..., Any], inputs: Sequence[Tensor], dtype: str) -> Tensor | None:
    return _on_entries(lambda *arrays: np.frompyfunc(function, len(arrays), 1)(*arrays), inputs, dtype)


def derive(
    make: Callable[..., Any],
    inputs: Sequence[Tensor],
    shape: Sequence[Size],
    dtype: str | None = None,
    *,
    fold: Callable[..., Any] | None = None,
    kernel: str | None = None,
    moves: bool = False,
) -> Tensor:
    """The result of `make`, which `fold` computes in NumPy. By default it has the type of the first input.

    With `moves`, its elements are those of the first input or of all, so `fold` applies to entries too.
    """
    shape, dtype = checked_shape(shape), dtype or inputs[0].dtype
    if 0 in shape:  # No kernel ever meets a tensor that is known to be empty.
        return full(shape, 0, dtype)
    if fold and not is_symbolic(*shape):
        if all(x.array is not None for x in inputs):
            return constant(fold(*(x.array for x in inputs)), dtype)
        if moves and math.prod(shape) <= MAX_ENTRIES and (result := _on_entries(fold, inputs, dtype)):
            return result
    if not all(x.size for x in inputs):
        sizes.require_equal(math.prod(shape), 0, "an input is empty")
        return full(shape, 0, dtype)
    return Tensor(shape, dtype, None, tuple(inputs), make, kernel)


def compute(
    name: str,
    element: Callable[..., Any],
    inputs: Sequence[Tensor],
    shape: Sequence[Size],
    dtype: str | None = None,
    fold: Callable[..., Any] | None = None,
    moves: bool = False,
) -> Tensor:
    """A kernel of our own, for what Relax lacks: `element(index, *inputs)` is one element of the result."""

    def make(*tensors: te.Tensor) -> te.Tensor:
        return te.compute(tuple(map(to_tir, shape)), lambda *index: element(index, *tensors), name=name)

    return derive(make, inputs, shape, dtype, fold=fold, kernel=name, moves=moves)


def guard(x: Tensor, is_invalid: Tensor, message: str) -> Tensor:
    """`x`, in a model that fails if any of `is_invalid` is true: at import for a constant, and otherwise when it runs.

    The run goes on to its end first, so `x` must be harmless even then.
    """
    if is_invalid.array is not None:
        require(not is_invalid.array.any(), message)
        return x
    if is_invalid.entries is not None:
        sizes.require_equal(sum(is_invalid.entries.flat), 0, message)
        return x
    check = Check(is_invalid, message, sizes.region().symbols.node)
    return Tensor(x.shape, x.dtype, inputs=(x,), make=lambda value: value, check=check)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# Relax's element-wise operators, each with its twin in NumPy.
_PREDICATES: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for names in ("equal not_equal less less_equal greater greater_equal", "logical_and logical_or logical_not isnan")
    for name in names.split()
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for names in (
        "add subtract multiply negative abs minimum maximum power sqrt exp log floor ceil round",
        "sin cos tan atan tanh bitwise_and bitwise_or bitwise_xor bitwise_not left_shift right_shift",
    )
    for name in names.split()
} | {
    "divide": _divide,
    "mod": np.fmod,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def same_type(*operands: Operand) -> list[Tensor]:
    """The operands as tensors; numbers and arrays take the type of the tensors among them."""
    types = {x.dtype for x in operands if isinstance(x, Tensor)}
    if len(types) != 1:
        raise Refusal(f"the operands have different types: {', '.join(sorted(types))}")
    (dtype,) = types
    return [x if isinstance(x, Tensor) else scalar(x, dtype) for x in operands]


def _with_size(x: Tensor, axis: int, size: Size) -> Tensor:
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return x if shape == x.shape else derive(lambda value: relax.op.reshape(value, shape_expr(shape)), [x], shape)


def with_sizes(x: Tensor, shape: Sequence[Size], reason: str, is_assumption: bool = False) -> Tensor:
    """`x` with other expressions for its sizes, which must have the same values.

    It changes one axis at a time, so that layout propagation sees that no data moves.
    """
    require(x.rank == len(shape), reason)
    for axis, size in enumerate(shape):
        sizes.require_equal(x.shape[axis], size, reason, is_assumption)
        x = _with_size(x, axis, size)
    return x


def common_size(tensors: Sequence[Tensor], axis: int) -> Size:
    """Among sizes that must be equal, a number, or else that of the last tensor, whose kernel may take an epilogue."""
    return max(tensors, key=lambda x: (not is_symbolic(x.shape[axis]), x.serial)).shape[axis]


def stretched(x: Tensor, axis: int, size: Size, reason: str) -> Tensor:
    """`x` with an axis broadcast to `size`, where only a run knows whether that axis has the size 1."""
    own = x.shape[axis]
    if own in (1, size):
        return x
    sizes.note_wanted(own, size)
    sizes.require_at_least(sizes.is_equal(own, 1) + sizes.is_equal(own, size), 1, reason)
    if not is_symbolic(own):
        return _with_size(x, axis, size)

    def element(index: Sequence[Any], data: te.Tensor) -> Any:
        return data[(*index[:axis], tirx.min(index[axis], own - 1), *index[axis + 1 :])]

    return compute("broadcast", element, [x], (*x.shape[:axis], size, *x.shape[axis + 1 :]))


def broadcast_size(candidates: Iterable[Size]) -> Size:
    """The size that these broadcast to, if they do."""
    first, *others = sorted(set(candidates) - {1}, key=lambda size: (is_symbolic(size), repr(size))) or [1]
    for other in others:
        first = sizes.choose(sizes.is_equal(first, 1), other, first)
    return first


def aligned(*tensors: Tensor, skip: int = 0) -> tuple[list[Tensor], Shape]:
    """The tensors with equal expressions for the sizes that broadcast together, and their common shape.

    The last `skip` axes take no part. Sizes that come from the same free dimensions, as at the joins of a feature
    pyramid, are assumed to be equal, which needs no copy.
    """
    results, shape = list(tensors), []
    for axis in range(-max(x.rank for x in tensors), -skip):
        present = {i: x for i, x in enumerate(results) if -axis <= x.rank and x.shape[axis] != 1}
        found = {x.shape[axis] for x in present.values()}
        if len(found) > 1:
            reason = f"the shapes {' and '.join(str(x.shape) for x in tensors)} do not broadcast"
            require(sum(not is_symbolic(size) for size in found) <= 1, reason)
            is_alike = len({symbols_of([size]) for size in found}) == 1 and not sizes.depends_on_data(*found)
            found = {size := common_size(list(present.values()), axis) if is_alike else broadcast_size(found)}
            for i, x in present.items():
                if is_alike:
                    sizes.require_equal(x.shape[axis], size, reason, is_assumption=True)
                results[i] = (
                    _with_size(x, x.rank + axis, size) if is_alike else stretched(x, x.rank + axis, size, reason)
                )
        shape.append(next(iter(found), 1))
    return results, tuple(shape)


def apply(name: str, *operands: Operand) -> Tensor:
    """The element-wise Relax operator `name`, with broadcasting."""
    inputs, shape = aligned(*same_type(*operands))
    fold, dtype = (_PREDICATES[name], "bool") if name in _PREDICATES else (_FUNCTIONS[name], inputs[0].dtype)
    if result := _on_each_entry(functools.partial(scalars.apply, name, inputs[0].dtype), inputs, dtype):
        return result
    if name in ("equal", "not_equal") and inputs[0].dtype == "bool":  # TVM compares booleans as floats, and fails.
        inputs = [cast(x, "uint8") for x in inputs]
    return derive(getattr(relax.op, name), inputs, shape, dtype, fold=fold)


def where(condition: Tensor | np.ndarray, if_true: Operand, if_false: Operand) -> Tensor:
    flags = condition if isinstance(condition, Tensor) else constant(condition)
    inputs, shape = aligned(flags, *same_type(if_true, if_false))
    dtype = inputs[1].dtype
    if result := _on_each_entry(functools.partial(scalars.apply, "where", dtype), inputs, dtype):
        return result
    return derive(relax.op.where, inputs, shape, dtype, fold=np.where, moves=flags.array is not None)


def cast(x: Tensor, dtype: str) -> Tensor:
    """`x` as another type. A 16-bit float is not rounded: it is held in float32."""
    if dtype == x.dtype:
        return x
    if dtype == "float32" and x.as_float32:
        return x.as_float32
    if dtype == "bool":
        return apply("not_equal", x, 0)
    if result := _on_each_entry(lambda entry: scalars.cast(entry, x.dtype, dtype), [x], dtype):
        return result
    held = dtypes.held_as(dtype)
    result = derive(
        lambda value: value if held == dtypes.held_as(x.dtype) else relax.op.astype(value, held),
        [x],
        x.shape,
        dtype,
        fold=lambda array: array,
    )
    result.parts = tuple(cast(part, dtype) for part in x.parts)
    return result
