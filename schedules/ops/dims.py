"""Symbolic dimensions: sizes that are known only at run time.

A `Dim` is a polynomial over symbols and over floor divisions by constants, in a canonical form. It mixes with Python's
integers and with TIR expressions, so the code that computes with fixed sizes serves symbolic ones too.

`==` and `bool` are structural: a `Dim` equals only the same polynomial, and is never known to be zero. An ordering that
the symbols' lower bounds do not decide raises `NotStatic`, as does any use that needs an integer.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NoReturn

import tvm_ffi
from tvm import ir, sym, tirx

Size = Any  # an int or a Dim

_UNKNOWN_TYPICAL = 64
_ANNOTATED = re.compile(r"\w+_from(n?\d+|any)_about(n?\d+)")


class NotStatic(TypeError):
    """Raised where the value of a symbolic dimension is needed at compile time."""


@dataclass(frozen=True)
class Symbol:
    name: str
    least: int | None  # its lower bound, if it has one
    typical: int  # the value for which tiles are chosen
    value: Any = field(default=None, compare=False, repr=False)  # in TIR

    def __str__(self) -> str:
        return self.name.rpartition("_from")[0] or self.name


@dataclass(frozen=True)
class _Quotient:
    dividend: Dim
    divisor: int

    @property
    def name(self) -> str:
        return f"({self.dividend.text(lambda atom: atom.name)})//{self.divisor}"

    @property
    def least(self) -> int | None:
        bound = lower_bound(self.dividend)
        return None if bound is None else bound // self.divisor

    @property
    def typical(self) -> int:
        return self.dividend.typical // self.divisor

    @property
    def value(self) -> Any:
        return self.dividend.value // self.divisor

    def __str__(self) -> str:
        dividend = f"({self.dividend})" if len(self.dividend.terms) > 1 else self.dividend
        return f"({dividend}//{self.divisor})"


_Monomial = tuple[Symbol | _Quotient, ...]  # sorted by name; the constant term's is empty
_Terms = Mapping[_Monomial, int]


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, Dim) else {(): operator.index(size)}


def _polynomial(terms: _Terms) -> Size:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Dim(kept) if any(kept) else kept.get((), 0)


def _mixing_with_tir(on_tir: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Makes a method of `Dim` give a TIR expression when its other operand is one."""

    def decorate(method: Callable[[Dim, Size], Any]) -> Callable[[Dim, Any], Any]:
        @functools.wraps(method)
        def mixed(self: Dim, other: Any) -> Any:
            if isinstance(other, ir.Expr):
                return on_tir(self.value, other)
            return method(self, other) if hasattr(other, "__index__") else self.__index__()

        return mixed

    return decorate


class Dim:
    __array_ufunc__ = None  # so that NumPy's scalars defer to the methods here

    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [atom.name for atom in term[0]])))
        self._hash = hash(tuple(self.terms.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.terms,)  # the hash of a name differs between processes

    def _total(self, of_atom: Callable[[Any], Any]) -> Any:
        return sum(math.prod(map(of_atom, monomial)) * factor for monomial, factor in self.terms.items())

    @functools.cached_property
    def typical(self) -> int:
        return int(self._total(lambda atom: atom.typical))

    @functools.cached_property
    def value(self) -> Any:
        """The TIR expression. Equal dimensions give structurally equal expressions."""
        return self._total(lambda atom: atom.value)

    def __tvm_ffi_object__(self) -> Any:
        return self.value

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = [atom for monomial in self.terms for atom in monomial]
        return frozenset().union(*({x} if isinstance(x, Symbol) else x.dividend.symbols for x in atoms))

    def substitute(self, size_of: Callable[[Symbol], Size]) -> Size:
        return self._total(
            lambda atom: (
                size_of(atom) if isinstance(atom, Symbol) else atom.dividend.substitute(size_of) // atom.divisor
            )
        )

    def text(self, show: Callable[[Any], str]) -> str:
        terms = [
            "*".join([*([str(factor)] if factor != 1 or not monomial else []), *map(show, monomial)])
            for monomial, factor in self.terms.items()
        ]
        return "+".join(terms).replace("+-", "-")

    def __repr__(self) -> str:
        return self.text(str)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __index__(self, *others: object) -> NoReturn:
        raise NotStatic(f"the size {self} is known only at run time")

    __int__ = __float__ = __truediv__ = __rtruediv__ = __index__

    @_mixing_with_tir(operator.add)
    def __add__(self, other: Size) -> Size:
        total = Counter(self.terms)
        total.update(_terms(other))
        return _polynomial(total)

    @_mixing_with_tir(operator.mul)
    def __mul__(self, other: Size) -> Size:
        product: Counter[_Monomial] = Counter()
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                product[tuple(sorted(left + right, key=lambda atom: atom.name))] += a * b
        return _polynomial(product)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    @_mixing_with_tir(operator.floordiv)
    def __floordiv__(self, divisor: Size) -> Size:
        if isinstance(divisor, Dim):
            quotient = exact_quotient(self, divisor)
            return divisor.__index__() if quotient is None else quotient
        if divisor <= 0:
            return -self // -divisor if divisor else 1 // divisor
        inexact = [factor for monomial, factor in self.terms.items() if monomial and factor % divisor]
        if inexact and inexact[0] < 0:
            return -((divisor - 1 - self) // divisor)
        whole = _polynomial({monomial: factor // divisor for monomial, factor in self.terms.items()})
        if not inexact:
            return whole
        common = math.gcd(divisor, *inexact)
        rest = _polynomial({monomial: factor % divisor // common for monomial, factor in self.terms.items()})
        divisor //= common
        for monomial, factor in rest.terms.items():
            if factor == len(monomial) == 1 and isinstance(inner := monomial[0], _Quotient):
                others = rest - Dim({monomial: 1})
                return whole + (inner.dividend + others * inner.divisor) // (inner.divisor * divisor)
        return whole + Dim({(_Quotient(rest, divisor),): 1})

    def __rfloordiv__(self, dividend: int) -> int:
        return self.__index__() if dividend else 0

    def __mod__(self, divisor: Size) -> Size:
        return self - self // divisor * divisor

    @_mixing_with_tir(operator.ge)
    def __ge__(self, other: Size) -> bool:
        if is_at_least(self, other) or is_at_least(other, self + 1):
            return is_at_least(self, other)
        raise NotStatic(f"whether {self} is at least {other} is known only at run time")

    def __gt__(self, other: Any) -> Any:
        return self >= other + 1

    def __le__(self, other: Any) -> Any:
        return -self >= -other

    def __lt__(self, other: Any) -> Any:
        return -self >= 1 - other


def of_symbol(symbol: Symbol) -> Dim:
    return Dim({(symbol,): 1})


def annotated(name: str, least: int | None, typical: int) -> Symbol:
    """A symbol whose name holds its bound and its typical value, so that they survive in TVM's variables."""
    return Symbol(f"{name}_from{'any' if least is None else least}_about{typical}".replace("-", "n"), least, typical)


def new_symbol(name: str, least: int | None, typical: int) -> Dim:
    """A symbol with a variable for Relax."""
    symbol = annotated(name, least, typical)
    return of_symbol(replace(symbol, value=tirx.Var(symbol.name, "int64")))


def is_annotated(variable: tirx.Var) -> bool:
    """Whether it stands for one of our symbols."""
    return ir.is_prim_var(variable) and bool(_ANNOTATED.fullmatch(variable.name))


def is_symbolic(*sizes: Size) -> bool:
    return any(isinstance(size, Dim) for size in sizes)


def typical(size: Size) -> int:
    """A fixed size itself, and for a symbolic one its typical value, which is at least 1."""
    return max(size.typical, 1) if isinstance(size, Dim) else size


def to_tir(size: Any) -> Any:
    return size.value if isinstance(size, Dim) else size


def known_divisor(size: Size) -> int:
    """The largest number that is known to divide the size."""
    return math.gcd(*_terms(size).values())


def lower_bound(size: Size) -> int | None:
    terms = _terms(size)
    by_terms: int | None = 0
    for monomial, factor in terms.items():
        bounds: list[Any] = [atom.least for atom in monomial]
        is_bounded = None not in bounds and (len(bounds) == 1 or min(bounds, default=0) >= 0)
        if by_terms is None or not is_bounded or (monomial and factor < 0):
            by_terms = None
        else:
            by_terms += factor * math.prod(bounds)
    if by_terms is not None:
        return by_terms
    for monomial, factor in terms.items():
        if len(monomial) == 1 and isinstance(atom := monomial[0], _Quotient):
            # p // d lies between (p − d + 1) / d and p / d, which lets it cancel against other terms.
            scaled = (size - Dim({monomial: factor})) * atom.divisor + atom.dividend * factor
            bound = lower_bound(scaled - max(factor, 0) * (atom.divisor - 1))
            return None if bound is None else math.ceil(Fraction(bound, atom.divisor))
    return None


def is_at_least(a: Size, b: Size) -> bool:
    """Whether a ≥ b is known to hold."""
    bound = lower_bound(a - b)
    return bound is not None and bound >= 0


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if polynomial division leaves no remainder."""

    def leading(size: Size) -> tuple[_Monomial, int]:
        return min(_terms(size).items(), key=lambda term: (-len(term[0]), [atom.name for atom in term[0]]))

    (lead, lead_factor), quotient = leading(divisor), 0
    while dividend != 0:
        monomial, factor = leading(dividend)
        if not lead_factor or factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        term = _polynomial({tuple((Counter(monomial) - Counter(lead)).elements()): factor // lead_factor})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def variables_in(node: Any) -> dict[tirx.Var, None]:
    """The variables of our symbols in any piece of IR, in the order in which they appear."""
    found: dict[tirx.Var, None] = {}
    tvm_ffi.structural_walk(node, (ir.Var, lambda x: found.setdefault(x) if is_annotated(x) else None))
    return found


def symbols_of(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Dim)))


_ARITHMETIC = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_DIVISIONS = {tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod}


def from_tir(value: Any) -> Size:
    """The size that an integer expression stands for. A part that is no polynomial becomes a symbol of its own."""
    if isinstance(value, int | tirx.IntImm):
        return int(value)
    if type(value) in _ARITHMETIC or (type(value) in _DIVISIONS and isinstance(value.b, tirx.IntImm)):
        return (_ARITHMETIC | _DIVISIONS)[type(value)](from_tir(value.a), from_tir(value.b))
    if not isinstance(value, ir.Var):
        at_typical = (ir.Var, lambda variable: tirx.const(from_tir(variable).typical, variable.ty.dtype))
        estimate = sym.Analyzer().simplify(tvm_ffi.structural_map(value, at_typical))
        guess = int(estimate) if isinstance(estimate, tirx.IntImm) else _UNKNOWN_TYPICAL
        return of_symbol(Symbol(str(value), None, guess, value))
    if match := _ANNOTATED.fullmatch(value.name):
        least, usual = (None if text == "any" else int(text.replace("n", "-")) for text in match.groups())
        return of_symbol(Symbol(value.name, least, usual or 0, value))
    return of_symbol(Symbol(f"{value.name}_from{hash(value)}", 0, _UNKNOWN_TYPICAL, value))
