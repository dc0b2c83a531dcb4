"""The register tiles of the CPU's GEMM: how each dot product multiplies a few words of each row by a panel."""

import functools
import itertools
from collections.abc import Callable, Mapping

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.builder import Accumulators, MultiplyAdd, let, vector_type
from tvm_acl_fusion.schedules.codegen.indexing import Expr, ceil_div, concatenated, filled, lanes_of, part_of
from tvm_acl_fusion.schedules.cpu import dot_intrinsics, neon
from tvm_acl_fusion.schedules.ops.dots import BFMMLA, S16, SMMLA, SMULL, SPLIT_K_DOTS, Dot
from tvm_acl_fusion.schedules.ops.targets import CpuTarget

Weights = Callable[[int], Expr]  # loads the vector at this distance, in words, from the step's first weight
Initial = Callable[[int, int], Expr]  # the value that the sums at a (row, vector) start from

_FMA_LATENCY = 4


class MicroKernel:
    """Broadcasts one word of each row from memory, which x86 does for free."""

    def __init__(self, dot: Dot, target: CpuTarget, wraps: bool = False) -> None:
        self.dot, self.target, self.wraps = dot, target, wraps
        self.lanes = self.weight_lanes = target.lanes_for(dot)
        self.latency: float = _FMA_LATENCY  # cycles for each word along K

    def registers(self, rows: int, vectors: int) -> int:
        """Beside the accumulators, they hold a row of weights, a broadcast input, and for S16 a product."""
        return (rows + 1) * vectors + 1 + (self.dot == S16)

    def arithmetic(self, rows: int, vectors: int) -> float:
        """The work of one word along K, counted in FMAs."""
        return rows * vectors

    def loads(self, rows: int, vectors: int) -> float:
        """Of one word along K, with the prefetch."""
        return rows + vectors + 1

    def words(self, rows: int, vectors: int) -> int:
        """The most words along K that one step takes."""
        return 1

    def start(self, rows: int, vectors: int, block: int, initial: Initial | None) -> Accumulators:
        multiply_add = dot_intrinsics.multiply_add(self.dot, self.target, self.wraps)
        return Accumulators(rows, vectors, self.lanes, multiply_add, block, initial)

    def step(self, tile: Accumulators, values: Mapping[int, Expr], words: int, weights: Weights, n0: int) -> None:
        """Adds the products of `words` words. `values` has that many of each row that takes part."""
        row = [let(weights(v * self.lanes), "w") for v in range(tile.vectors)]
        for m, value in values.items():
            tile.accumulate(m, value, row)

    def results(self, tile: Accumulators, row: int) -> list[Expr]:
        return [tile[row, v] for v in range(tile.vectors)]


class SplitK(MicroKernel):
    """Broadcasts kr values of each row. A column then has kr partial sums, in adjacent lanes."""

    def __init__(self, dot: Dot, target: CpuTarget, wraps: bool = False) -> None:
        super().__init__(dot, target, wraps)
        self.weight_lanes, self.latency = target.lanes, self.latency / dot.kr

    def arithmetic(self, rows: int, vectors: int) -> float:
        return super().arithmetic(rows, vectors) / self.dot.kr

    def loads(self, rows: int, vectors: int) -> float:
        return super().loads(rows, vectors) / self.dot.kr

    def words(self, rows: int, vectors: int) -> int:
        return self.dot.kr

    def start(self, rows: int, vectors: int, block: int, initial: Initial | None) -> Accumulators:
        return Accumulators(rows, vectors, self.weight_lanes, block=block)

    def step(self, tile: Accumulators, values: Mapping[int, Expr], words: int, weights: Weights, n0: int) -> None:
        floats = vector_type(self.weight_lanes)
        row = [let(tirx.reinterpret(floats, weights(v * self.weight_lanes)), "w") for v in range(tile.vectors)]
        for m, value in values.items():
            tile.accumulate(m, tirx.reinterpret(floats, concatenated([let(value, "a")] * self.lanes)), row)

    def results(self, tile: Accumulators, row: int) -> list[Expr]:
        def folded(sums: Expr) -> Expr:
            """As shuffles it would become `vhaddps`, which keeps the accumulators out of the upper 16 registers."""
            while (half := lanes_of(sums) // 2) >= self.lanes:
                pairs = let(tirx.reinterpret(vector_type(half, "uint64"), sums))
                odd = tirx.reinterpret(sums.ty, pairs >> filled(32, half, "uint64"))
                even = tirx.reinterpret(pairs.ty, sums + odd).astype(vector_type(half, "uint32"))
                sums = let(tirx.reinterpret(vector_type(half), even))
            return sums

        return list(map(folded, super().results(tile, row)))


def _in_registers(values: Mapping[int, Expr]) -> dict[int, Expr]:
    return {m: let(neon.scalar_register(x) if lanes_of(x) == 1 else x, "a") for m, x in values.items()}


def _splat(value: Expr, lane: int, lanes: int) -> Expr:
    return neon.shuffled(value, [lane] * lanes)


class ByLane(MicroKernel):
    """Loads a vector of each row, and multiplies by its lanes in turn: `fmla`, `sdot` and `bfdot`."""

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + rows + min(vectors, 3)

    def loads(self, rows: int, vectors: int) -> float:
        return vectors + (rows + 1) / self.lanes

    def words(self, rows: int, vectors: int) -> int:
        return self.lanes if self.registers(rows, vectors) <= self.target.registers else self.dot.vector

    def step(self, tile: Accumulators, values: Mapping[int, Expr], words: int, weights: Weights, n0: int) -> None:
        values = _in_registers(values)
        for word, v in itertools.product(range(words), range(tile.vectors)):
            weight = let(weights(word * n0 + v * self.lanes), "w")
            for m, value in values.items():
                # The instructions take a lane only of their last operand.
                tile[m, v] = tile.add(tile[m, v], weight, _splat(value, word, self.lanes))


class WideningBytes(ByLane):
    """Without `sdot`: `smull` and `smlal` add two products in 16 bits, and `sadalp` adds two such sums in 32."""

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + 3 * rows + 8

    def arithmetic(self, rows: int, vectors: int) -> float:
        """The multiplications bound it, unless the broadcasts do."""
        return max(2 * vectors * self.target.core.widening_cost, 1.5 * vectors + 1) * rows + 0.3 * rows

    def step(self, tile: Accumulators, values: Mapping[int, Expr], words: int, weights: Weights, n0: int) -> None:
        pairs = {m: neon.as_vector_of("int16", value) for m, value in _in_registers(values).items()}
        for word in range(words):
            inputs = {
                m: [let(neon.as_vector_of("int8", _splat(value, 2 * word + i, 8)), "pair") for i in (0, 1)]
                for m, value in pairs.items()
            }
            for first in range(0, tile.vectors, 2):
                offsets = [word * n0 + i * n0 // 2 + 2 * first for i in (0, 1)]
                columns = [let(neon.as_vector_of("int8", weights(offset)), "w") for offset in offsets]
                for m, v in itertools.product(inputs, range(first, min(first + 2, tile.vectors))):
                    halves = [[part_of(x, 8 * (v - first), 8) for x in xs] for xs in (inputs[m], columns)]
                    products = neon.sum_of_products(list(zip(*halves, strict=True)))
                    tile[m, v] += neon.instruction("saddlp", "int32", 4, products)


class WideningShorts(ByLane):
    """`smlal` on pairs of int16. The two values of a word have an accumulator each, which are added at the end."""

    def registers(self, rows: int, vectors: int) -> int:
        return 2 * rows * vectors + 2 * rows + 2

    def arithmetic(self, rows: int, vectors: int) -> float:
        return (2 * vectors * self.target.core.widening_cost + 0.25) * rows

    def start(self, rows: int, vectors: int, block: int, initial: Initial | None) -> Accumulators:
        def spread(m: int, half: int) -> Expr:
            assert initial
            first = 2 * (half % 2)
            return tirx.Shuffle([initial(m, half // 2), filled(0, 4, "int32")], [first, 4, first + 1, 4])

        return Accumulators(rows, 2 * vectors, 4, MultiplyAdd("int32"), initial=spread if initial else None)

    def _add(self, total: Expr, value: Expr) -> Expr:
        return dot_intrinsics.wrapping_sum(total, value) if self.wraps else total + value

    def step(self, tile: Accumulators, values: Mapping[int, Expr], words: int, weights: Weights, n0: int) -> None:
        values = _in_registers(values)
        for word in range(words):
            inputs = {m: let(neon.as_vector_of("int16", _splat(x, word, 4)), "pair") for m, x in values.items()}
            for v in range(tile.vectors // 2):
                columns = let(neon.as_vector_of("int16", weights(word * n0 + 4 * v)), "w")
                for m, half in itertools.product(inputs, (0, 1)):
                    products = neon.sum_of_products([(part_of(inputs[m], 4 * half, 4), part_of(columns, 4 * half, 4))])
                    tile[m, 2 * v + half] = self._add(tile[m, 2 * v + half], products)

    def results(self, tile: Accumulators, row: int) -> list[Expr]:
        return [neon.instruction("addp", "int32", 4, tile[row, v], tile[row, v + 1]) for v in range(0, tile.vectors, 2)]


class MatrixMultiply(ByLane):
    """`smmla` and `bfmmla`: an accumulator is 2 rows by 2 columns, and an operand two words of two rows or columns."""

    def registers(self, rows: int, vectors: int) -> int:
        return 2 * ceil_div(rows, 2) * (vectors + 1) + 3

    def arithmetic(self, rows: int, vectors: int) -> float:
        return ceil_div(rows, 2) * (vectors + 0.5)

    def start(self, rows: int, vectors: int, block: int, initial: Initial | None) -> Accumulators:
        loaded = functools.cache(lambda m, v: let(initial(min(m, rows - 1), v)) if initial else None)

        def for_both_rows(pair: int, half: int) -> Expr:
            lanes = [2 * (half % 2) + i for i in (0, 1, 4, 5)]
            return tirx.Shuffle([loaded(2 * pair + i, half // 2) for i in (0, 1)], lanes)

        multiply_add = MultiplyAdd(self.dot.accumulator, self._add)
        return Accumulators(ceil_div(rows, 2), 2 * vectors, 4, multiply_add, block, for_both_rows if initial else None)

    def _add(self, sums: Expr, rows: Expr, columns: Expr) -> Expr:
        if self.dot == BFMMLA:
            return tirx.call_pure_extern(vector_type(4), "matrix_bf16", sums, rows, columns)
        return neon.instruction("smmla", "int32", 4, sums, *(neon.as_vector_of("int8", x) for x in (rows, columns)))

    def step(self, tile: Accumulators, values: Mapping[int, Expr], words: int, weights: Weights, n0: int) -> None:
        loaded = {m: let(value, "a") for m, value in values.items()}
        zeros = filled(0, words, "int32")
        for word in range(0, words, 2):
            lanes = [word, word + 1, words + word, words + word + 1]
            pairs = {
                pair: let(tirx.Shuffle([loaded.get(2 * pair + i, zeros) for i in (0, 1)], lanes), "rows")
                for pair in sorted({m // 2 for m in loaded})
            }
            for v in range(tile.vectors):
                columns = let(weights(word * n0 + 4 * v), "w")
                for pair, rows in pairs.items():
                    tile[pair, v] = tile.add(tile[pair, v], rows, columns)

    def results(self, tile: Accumulators, row: int) -> list[Expr]:
        lanes = [2 * (row % 2) + i for i in (0, 1, 4, 5)]
        return [tirx.Shuffle([tile[row // 2, v], tile[row // 2, v + 1]], lanes) for v in range(0, tile.vectors, 2)]


_NEON: dict[Dot, type[MicroKernel]] = {
    SMULL: WideningBytes,
    S16: WideningShorts,
    SMMLA: MatrixMultiply,
    BFMMLA: MatrixMultiply,
}


def micro_kernel(dot: Dot, target: CpuTarget, wraps: bool = False) -> MicroKernel:
    kind = _NEON.get(dot, ByLane) if target.is_neon else SplitK if dot in SPLIT_K_DOTS else MicroKernel
    return kind(dot, target, wraps)
