"""Half arithmetic. A vector of four or eight halves is held as two or four int32 words."""

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import Array, let, vector_type
from tvm_acl_fusion.schedules.codegen.indexing import Expr, filled, lanes_of
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, lane, pack

LANES = 8  # halves in the widest access
LONGEST_SUM = 32  # products that are added in halves, before their sum moves to float32


def spread(words: Expr, index: int, lanes: int) -> Expr:
    """The half at `index` of these words, in each of so many lanes."""
    dtype = vector_type(lanes // 2, "int32")
    return tirx.call_pure_extern(dtype, f"spread_half{lanes}", lane(words, index // 2), index % 2)


def in_fours(words: Expr) -> list[Expr]:
    return [pack([lane(words, i), lane(words, i + 1)]) for i in range(0, lanes_of(words), 2)]


class PartialSums:
    """Vectors of `lanes` sums in halves."""

    def __init__(self, count: int, lanes: int) -> None:
        self._zero = filled(0, lanes // 2, "int32")
        self._sums = Array.allocate("partial", count, lanes // 2, dtype="int32")
        for index in range(count):
            self._sums[index] = self._zero

    def add_product(self, index: int, a: Expr, b: Expr) -> None:
        self._sums[index] = tirx.call_pure_extern(a.ty, f"mad_half{2 * lanes_of(a)}", a, b, self._sums[index])

    def take(self, index: int) -> list[Expr]:
        """One vector of sums as float32, in vectors of four. It starts again from zero."""
        fours = in_fours(let(self._sums[index], "sums"))
        widened = [let(tirx.call_extern(vector_type(VECTOR), "widen_half4", four)) for four in fours]
        self._sums[index] = self._zero
        return widened
