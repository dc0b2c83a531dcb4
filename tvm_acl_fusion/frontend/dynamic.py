"""Sizes that depend on data: reading them from tensors, and the host kernels whose results have them."""

from collections.abc import Sequence
from typing import Any

from tvm import relax, tirx

from tvm_acl_fusion.frontend import dtypes, sizes
from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS, MAX_ENTRIES, require
from tvm_acl_fusion.frontend.primitives import item, reshape
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, entries_of, full
from tvm_acl_fusion.relay_patterns.blocks import shape_expr, tensor_of
from tvm_acl_fusion.schedules.ops import Shape
from tvm_acl_fusion.schedules.ops.dims import Dim, Size, typical

_TYPICAL_VALUE = 16  # of a parameter that comes at run time
TYPICAL_COUNT = 256  # of the boxes or other elements that are selected at run time


def _bind(builtin: str, x: Tensor, pattern: Sequence[Size]) -> None:
    """Gives the symbols in `pattern` the values of the shape that a built-in of the VM makes of `x`."""

    def emit(emitter: Any, value: Any) -> Any:
        unknown = relax.ShapeType(ndim=len(pattern))
        shape = emitter.builder.emit(relax.call_pure_packed(builtin, value, ty_args=unknown))
        return emitter.builder.match_cast(shape, relax.ShapeType(shape_expr(tuple(pattern)).values))

    sizes.region().effects.append(Tensor((), "int64", inputs=(x,), make=emit, is_raw=True))
    sizes.region().known += pattern


def _read(x: Tensor, least: int | None, guess: int) -> list[Dim]:
    symbols = [sizes.region().symbols.new("n", least, guess, is_from_data=True) for _ in range(x.size)]
    _bind("vm.builtin.tensor_to_shape", reshape(x, [x.size]), symbols)
    return symbols


def read_count(count: Tensor, capacity: Size) -> Dim:
    """The number of results that a kernel of ours has written."""
    return _read(count, 0, min(typical(capacity), TYPICAL_COUNT))[0]


def read_sizes(x: Tensor) -> list[Size]:
    """The elements of a small integer tensor. One that is past what any size can be reads as the nearest limit."""
    if (entries := entries_of(x)) is not None:
        return [size if isinstance(size, Dim) else int(size) for size in entries.ravel()]
    if x.parts:
        return [size for part in x.parts for size in read_sizes(part)]
    if (key := ("read", x)) not in (memo := sizes.region().memo):
        require(x.size <= MAX_ENTRIES, f"it has over {MAX_ENTRIES} parameters that come at run time")
        bounded = apply("minimum", apply("maximum", cast(x, "int64"), -MAX_ELEMENTS - 1), MAX_ELEMENTS + 1)
        memo[key] = _read(bounded, None, _TYPICAL_VALUE)
    return list(memo[key])


def elements(x: Tensor) -> list[Tensor]:
    """The scalars of a small tensor. Those that are known at import stay so, even beside others that are not."""
    if x.parts and entries_of(x) is None:
        return [scalar for part in x.parts for scalar in elements(part)]
    flat = reshape(x, [x.size])
    return [item(flat, index) for index in range(x.size)]


def viewed_as(x: Tensor, shape: Shape) -> Tensor:
    """The first elements of `x`, with no copy."""
    shape = sizes.checked_shape(shape)
    if 0 in shape:
        return full(shape, 0, x.dtype)
    ty = tensor_of(shape, dtypes.held_as(x.dtype))
    return Tensor(
        shape,
        x.dtype,
        inputs=(x,),
        make=lambda value: relax.call_pure_packed("vm.builtin.reshape", value, shape_expr(shape), ty_args=ty),
    )


def with_run_time_shape(x: Tensor, known: Sequence[Size | None], guesses: Sequence[Size]) -> Tensor:
    """`x`, whose Relax type has only a rank, with a new symbol for each of its sizes that is not known."""
    if None in known:
        new = [sizes.region().symbols.new("n", 0, typical(size), is_from_data=True) for size in guesses]
        _bind("vm.builtin.shape_of", x, new)
        known = [symbol if size is None else size for size, symbol in zip(known, new, strict=True)]
    return viewed_as(x, tuple(known))


def fields(call: Tensor, results: Sequence[tuple[Shape, str]]) -> list[Tensor]:
    """The tensors in the tuple that a call returns, by their shapes and types."""
    return [
        Tensor(shape, dtype, inputs=(call,), make=lambda value, index=index: relax.TupleGetItem(value, index))
        for index, (shape, dtype) in enumerate(results)
    ]


def on_host(kernel: tirx.PrimFunc, inputs: Sequence[Tensor], *results: tuple[Shape, str]) -> list[Tensor]:
    """Calls one of `schedules.host`."""
    types = [tensor_of(sizes.checked_shape(shape), dtypes.held_as(dtype)) for shape, dtype in results]

    def emit(emitter: Any, *values: Any) -> Any:
        emitter.module[name := str(kernel.attrs["global_symbol"])] = kernel
        return relax.call_dps_packed(name, values, types)

    call = Tensor(*results[0], inputs=tuple(inputs), make=emit, is_raw=True)
    outputs = [call] if len(results) == 1 else fields(call, results)
    return [x if x.size else full(x.shape, 0, x.dtype) for x in outputs]
