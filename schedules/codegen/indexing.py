"""Index arithmetic that works on Python numbers and on TIR expressions alike."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.ops.dims import Size, Symbol, is_at_least, is_symbolic, of_symbol
from tvm_acl_fusion.schedules.ops.scatter import Run, merged_runs

Expr = Any  # a TIR expression, or a Python number or bool that stands for one


def ceil_div(a: Expr, b: Expr) -> Expr:
    return (a + (b - 1)) // b


def round_up(a: Size, b: int) -> Size:
    return ceil_div(a, b) * b


def divisors(n: int, limit: int) -> list[int]:
    return [d for d in range(1, min(n, limit) + 1) if n % d == 0]


def powers_of_two(total: int) -> list[tuple[int, int]]:
    """Cuts `total` into (offset, size) pieces, the largest first."""
    sizes = [1 << bit for bit in reversed(range(total.bit_length())) if total >> bit & 1]
    return [(sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def as_size(variable: tirx.Var, typical: int) -> Size:
    """A count that a kernel has computed, for code that takes sizes."""
    return of_symbol(Symbol(variable.name, 0, typical, variable))


def as_float(size: Size) -> Expr:
    return size.value.astype("float32") if is_symbolic(size) else float(size)


def clamped(index: Expr, total: Size, tile: int) -> Expr:
    """In the last tile of a symbolic size, an index past the end repeats the last one."""
    return tirx.min(index, total - 1) if is_symbolic(total % tile) else index


def unravel(index: Expr, sizes: Sequence[Size]) -> list[Expr]:
    """The digits of a row-major `index`."""
    # TVM cannot tell that a symbolic size is positive, and would correct each division for the sign.
    truncates = is_symbolic(*sizes[1:]) and not isinstance(index, int)
    digits = []
    for size in reversed(sizes[1:]):
        digits.append(tirx.truncmod(index, size) if truncates else index % size)
        index = tirx.truncdiv(index, size) if truncates else index // size
    return [index, *reversed(digits)][: len(sizes)]


def even_stride(sizes: Sequence[Size], strides: Sequence[Size]) -> Size | None:
    """The distance in memory from each row-major index over `sizes` to the next, if that is always the same."""
    runs = merged_runs(list(zip(sizes, strides, strict=True))) or [(1, 0)]
    return runs[0][1] if len(runs) == 1 else None


def offset_of(index: Expr, sizes: Sequence[Size], strides: Sequence[Size]) -> Expr:
    """Where the row-major `index` over `sizes` lies in memory. Axes that are adjacent there need no division."""
    return offset_in_runs(index, merged_runs(list(zip(sizes, strides, strict=True))))


def offset_in_runs(index: Expr, runs: Sequence[Run]) -> Expr:
    digits = unravel(index, [size for size, _ in runs])
    return sum(digit * stride for digit, (_, stride) in zip(digits, runs, strict=True))


def all_of(*conditions: Expr) -> Expr:
    """The conjunction, as a Python bool where that is known now."""
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return reduce(tirx.And, unknown) if unknown else True


def within(index: Expr, size: Size, lowest: Size, highest: Size) -> Expr:
    """Whether 0 <= index < size, given bounds on the values that `index` takes."""
    return all_of(is_at_least(lowest, 0) or index >= 0, is_at_least(size, highest + 1) or index < size)


def guarded(condition: Expr, value: Expr, otherwise: float = 0) -> Expr:
    """`value` where the condition holds. Elsewhere it is not read."""
    if condition is True:
        return value
    dtype = str(value.ty.dtype.with_lanes(1))
    return tirx.if_then_else(tirx.convert(condition), value, filled(otherwise, lanes_of(value), dtype))


def lanes_of(value: Expr) -> int:
    return len(value) if isinstance(value, tuple) else int(value.ty.dtype.lanes)


def adjacent(start: Expr, lanes: int) -> Expr:
    """The index of so many values from `start` on."""
    return start if lanes == 1 else tirx.Ramp(tirx.convert(start), 1, lanes)


def part_of(vector: Expr, first: int, lanes: int) -> Expr:
    """So many lanes of a vector, from `first` on."""
    return vector if lanes == lanes_of(vector) else tirx.Shuffle([vector], list(range(first, first + lanes)))


def concatenated(vectors: Sequence[Expr]) -> Expr:
    return vectors[0] if len(vectors) == 1 else tirx.Shuffle(vectors, list(range(sum(map(lanes_of, vectors)))))


def is_constant(value: Expr, number: float) -> bool:
    """Whether a value that may be a scalar argument is known to be this number."""
    return isinstance(value, int | float) and value == number


def filled(value: Expr, lanes: int, dtype: str = "float32") -> Expr:
    """A scalar in each of `lanes` lanes. A Python number takes the type `dtype`."""
    if isinstance(value, int | float):
        value = tirx.const(value, dtype)
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)
