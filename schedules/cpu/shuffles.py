"""Rearranges the lanes of vectors within registers."""

from collections.abc import Sequence

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import let
from tvm_acl_fusion.schedules.codegen.indexing import Expr, concatenated, filled, lanes_of


def whole_vector(part: Expr, lanes: int, padding: float = 0) -> Expr:
    missing = lanes - lanes_of(part)
    return concatenated([part, filled(padding, missing)]) if missing else part


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """A square of vectors, in as many rounds of interleaving as its side has bits."""
    side, half = len(rows), len(rows) // 2
    orders = [[lane + other for lane in range(first, first + half) for other in (0, side)] for first in (0, half)]
    rows = list(map(let, rows))
    for _ in range(half.bit_length()):
        rows = [let(tirx.Shuffle([rows[i], rows[i + half]], order)) for i in range(half) for order in orders]
    return rows
