"""A team shares the work on one row: the lanes of a CPU's thread, or the threads of a GPU's work-group."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import Array
from tvm_acl_fusion.schedules.codegen.indexing import Expr
from tvm_acl_fusion.schedules.codegen.math import Math
from tvm_acl_fusion.schedules.ops.dims import Size

Vector = Callable[[Expr, int], Expr]  # so many values of a row, from a column on


class Reduction(NamedTuple):
    combine: Callable[[Math, Expr, Expr], Expr]  # of a partial result and a new value
    identity: float


SUM = Reduction(lambda math, total, value: total + value, 0.0)
PEAK = Reduction(lambda math, peak, value: tirx.max(peak, value), -math.inf)  # it may lose NaN
# These test their first operand for NaN, so the new value goes first, which keeps that test off the critical path.
MAXIMUM = Reduction(lambda math, peak, value: math.maximum(value, peak), -math.inf)
MINIMUM = Reduction(lambda math, least, value: math.minimum(value, least), math.inf)
REDUCTIONS = {"sum": SUM, "average": SUM, "max": MAXIMUM, "min": MINIMUM}


class Team(ABC):
    is_first: Expr = True  # whether this is the thread that stores what all of them know

    @abstractmethod
    def columns(self, width: Size, lanes: int = 0, reverse: Expr = 0) -> Iterator[tuple[Expr, int]]:
        """Emits a loop over this thread's share of a row. Yields each (column, lanes). `lanes` must divide `width`.

        With `lanes`, it may run backwards where `reverse` is 1. Sweeps that alternate start on what is still in cache.
        """

    @abstractmethod
    def reduce(self, reduction: Reduction, width: Size, vector: Vector) -> Expr:
        """Reduces a whole row, and gives every thread the result."""

    def sum_and_keep(self, width: Size, vector: Vector) -> tuple[Expr, Vector]:
        """The sum of a row that is costly to compute, and the cheapest way to have it again."""
        return self.reduce(SUM, width, vector), vector

    @abstractmethod
    def array(self, name: str, size: int) -> "SharedRow":
        """Floats that all the team's threads see, after a `barrier`."""

    def barrier(self) -> None:  # noqa: B027
        """Waits for the team's other threads."""


class SharedRow(ABC):
    memory: Array

    @abstractmethod
    def load(self, offset: Expr, lanes: int) -> Expr: ...

    @abstractmethod
    def store(self, offset: Expr, value: Expr) -> None: ...
