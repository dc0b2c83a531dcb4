"""Arithmetic and conditions on sizes, which may be symbolic.

A condition that cannot be decided at import becomes a run-time check. A result that is no polynomial becomes a symbol
with a definition. Both are recorded in the current `Region`.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from tvm_acl_fusion.frontend.limits import MAX_ELEMENTS, MAX_RANK, Refusal, require
from tvm_acl_fusion.graph.shape_checks import TOO_LARGE, ShapeCheck
from tvm_acl_fusion.schedules.ops import Shape
from tvm_acl_fusion.schedules.ops.dims import (
    Dim,
    Size,
    Symbol,
    exact_quotient,
    is_symbolic,
    lower_bound,
    new_symbol,
    symbols_of,
    to_tir,
)


@dataclass
class Symbols:
    """What the regions of one model share."""

    names: set[str] = field(default_factory=set)
    definitions: dict[tirx.Var, Any] = field(default_factory=dict)
    interned: dict[object, Dim] = field(default_factory=dict)
    from_data: set[Symbol] = field(default_factory=set)
    wanted: dict[Symbol, int] = field(default_factory=dict)  # values that the model asks of its inputs' symbols
    node: str = "the model"  # that is being converted

    def new(self, hint: str, least: int | None, typical: int, is_from_data: bool = False) -> Dim:
        """`hint` may be any text from the model."""
        base = re.sub(r"[^a-z0-9]+", "_", hint.lower()).strip("_0123456789")[:16] or "size"
        numbered = (f"{base}{number}" for number in itertools.count(len(self.names)))
        self.names.add(name := next(x for x in itertools.chain([base], numbered) if x not in self.names))
        size = new_symbol(name, least, typical)
        self.from_data.update(size.symbols if is_from_data else ())
        return size


@dataclass(eq=False)
class Region:
    """The main graph, or a subgraph that runs only if its node decides so at run time."""

    symbols: Symbols = field(default_factory=Symbols)
    parent: Region | None = None
    known: list[Dim] = field(default_factory=list)  # the symbols without a definition that it can see
    shape_checks: dict[ShapeCheck, None] = field(default_factory=dict)
    bounds: ChainMap[Dim, int] = field(default_factory=ChainMap)  # lower ones, which its checks establish
    effects: list[Any] = field(default_factory=list)  # the tensors that give symbols their values
    memo: ChainMap[object, Any] = field(default_factory=ChainMap)

    def child(self) -> Region:
        return Region(self.symbols, self, list(self.known), bounds=self.bounds.new_child(), memo=self.memo.new_child())

    def is_within(self, other: Region | None) -> bool:
        return self.parent is not None and (self.parent is other or self.parent.is_within(other))


_current: ContextVar[Region] = ContextVar("region")


def region() -> Region:
    return _current.get()


@contextmanager
def entered(inner: Region) -> Iterator[Region]:
    token = _current.set(inner)
    try:
        yield inner
    finally:
        _current.reset(token)


def depends_on_data(*sizes: Size) -> bool:
    return not region().symbols.from_data.isdisjoint(symbols_of(sizes))


def guess(size: Size) -> int:
    """The value at the typical size, of any sign."""
    return size.typical if isinstance(size, Dim) else int(size)


def _least(size: Size) -> int | None:
    if not isinstance(size, Dim):
        return int(size)
    constant = size.terms.get((), 0)
    checked = region().bounds.get(size - constant)
    return max(
        (x for x in (lower_bound(size), None if checked is None else checked + constant) if x is not None), default=None
    )


def at_least(a: Size, b: Size) -> bool:
    """Whether a ≥ b is known, from the symbols' bounds or from a check."""
    return (least := _least(a - b)) is not None and least >= 0


def _add_check(kind: Any, sizes: Shape, reason: str, is_assumption: bool = False) -> None:
    region().shape_checks.setdefault(ShapeCheck(kind, sizes, f"{region().symbols.node}: {reason}", is_assumption))


def require_at_least(a: Size, b: Size, reason: str, is_assumption: bool = False) -> None:
    if not at_least(a, b):
        require(is_symbolic(margin := a - b), reason)
        _add_check("non-negative", (margin,), reason, is_assumption)
        constant = margin.terms.get((), 0)
        region().bounds[margin - constant] = -constant


def require_equal(a: Size, b: Size, reason: str, is_assumption: bool = False) -> None:
    if a != b:
        require(is_symbolic(a - b), reason)
        note_wanted(a, b)
        _add_check("zero", (a - b,), reason, is_assumption)


def note_wanted(*sizes: Size) -> None:
    """Notes that a lone symbol among these sizes should typically be the number among them."""
    for size, number in itertools.permutations(sizes, 2):
        if isinstance(size, Dim) and not is_symbolic(number) and list(size.terms) == [tuple(size.symbols)[:1]]:
            region().symbols.wanted.setdefault(next(iter(size.symbols)), number // sum(size.terms.values()))


def checked_shape(sizes: Sequence[Size]) -> Shape:
    """`sizes` as Python integers and `Dim`s, if a tensor may have that shape."""
    shape = tuple(size if isinstance(size, Dim) else int(size) for size in sizes)
    if len(shape) > MAX_RANK:
        raise Refusal(f"a tensor of rank {len(shape)} is past the limit of {MAX_RANK}")
    fixed = [size for size in shape if not isinstance(size, Dim)]
    if min(fixed, default=0) < 0:
        raise Refusal(f"the shape {shape} has a negative size")
    if math.prod(max(size, 1) for size in fixed) > MAX_ELEMENTS:
        raise Refusal(f"a tensor of shape {shape} is past the limit of {MAX_ELEMENTS:,} elements")
    if len(fixed) < len(shape) and shape not in region().memo:
        region().memo[shape] = True
        for size in shape:
            require_at_least(size, 0, "a size would be negative")
        _add_check("fits", shape, TOO_LARGE)
    return shape


def define(key: object, value: Any, typical: int, operands: Sequence[Size], least: int | None = None) -> Dim:
    """The symbol for an int64 expression over `operands`. Equal keys give one symbol."""
    symbols = region().symbols
    if (key, least) not in symbols.interned:
        size = symbols.interned[key, least] = symbols.new("size", least, typical, depends_on_data(*operands))
        symbols.definitions[size.value] = value
    return symbols.interned[key, least]


def in_tir(size: Size) -> Any:
    return to_tir(size) if isinstance(size, Dim) else tirx.const(size, "int64")


def _lowest(*sizes: Size) -> int | None:
    bounds: list[Any] = list(map(_least, sizes))
    return None if None in bounds else min(bounds)


def minimum(a: Size, b: Size) -> Size:
    if at_least(a, b) or at_least(b, a):
        return b if at_least(a, b) else a
    value = tirx.min(in_tir(a), in_tir(b))
    return define(("min", frozenset((a, b))), value, min(guess(a), guess(b)), (a, b), _lowest(a, b))


def maximum(a: Size, b: Size) -> Size:
    if at_least(a, b) or at_least(b, a):
        return a if at_least(a, b) else b
    least = max((x for x in map(_least, (a, b)) if x is not None), default=None)
    return define(("max", frozenset((a, b))), tirx.max(in_tir(a), in_tir(b)), max(guess(a), guess(b)), (a, b), least)


def _flag(key: object, condition: Any, typically: bool, operands: Sequence[Size]) -> Dim:
    return define(key, tirx.Select(condition, in_tir(1), in_tir(0)), int(typically), operands, 0)


def is_less(a: Size, b: Size) -> Size:
    """1 or 0."""
    if at_least(a, b) or at_least(b, a + 1):
        return int(not at_least(a, b))
    return _flag(("<", a - b), in_tir(a) < in_tir(b), guess(a) < guess(b), (a, b))


def is_equal(a: Size, b: Size) -> Size:
    """1 or 0."""
    if a == b or at_least(a, b + 1) or at_least(b, a + 1):
        return int(a == b)
    return _flag(("=", a - b), tirx.EQ(in_tir(a), in_tir(b)), guess(a) == guess(b), (a, b))


def choose(flag: Size, yes: Size, no: Size) -> Size:
    if not is_symbolic(flag) or yes == no:
        return yes if flag else no
    value = tirx.Select(in_tir(flag) > 0, in_tir(yes), in_tir(no))
    return define(("?", flag, yes, no), value, guess(yes if guess(flag) else no), (flag, yes, no), _lowest(yes, no))


def quotient(a: Size, b: Size) -> Size:
    """The floor of a / b, where b is positive. Any other b counts as 1, unless it divides a as a polynomial."""
    if not is_symbolic(b):
        return a // max(b, 1)
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    value = in_tir(a) // tirx.max(in_tir(b), 1)
    return define(("//", a, b), value, guess(a) // max(guess(b), 1), (a, b), 0 if at_least(a, 0) else None)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)
