"""The micro-kernel for NVIDIA's tensor cores, within the loop nest of `gpu.gemm`.

A warp is 8 rows of 4 threads, and one instruction multiplies 16 rows by 8 columns over 8 words, each thread holding
parts of the operands. Which positions of the reduction and which columns those parts are is ours to choose. So each
thread loads whole vectors, from global memory or staged, and ends with whole vectors of adjacent columns.
"""

import itertools
import math
from collections.abc import Iterator

from tvm import tirx

from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter, GemmOperands
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, let, loop, summation_block
from tvm_acl_fusion.schedules.codegen.contraction import Contraction
from tvm_acl_fusion.schedules.codegen.indexing import Expr, unravel
from tvm_acl_fusion.schedules.gpu.gemm import RegisterTile, Sum, WorkGroupLoopNest
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR, lane, pack
from tvm_acl_fusion.schedules.ops import Declined
from tvm_acl_fusion.schedules.ops.targets import Target

WARP = (8, 4)  # threads over rows and over columns
CHUNK = WARP[1] * VECTOR  # words of the reduction that a warp loads at once
COLUMNS = 2 * VECTOR  # that a thread ends with, for each block of columns
EXCHANGE = 6  # words of local memory for each thread, where the instruction is emulated
_MOST_REGISTERS = 220  # of a thread


class TensorCoreTile(RegisterTile):
    """A tensor-core micro-kernel whose warps read their operands from global memory."""

    @property
    def k_step(self) -> int:
        return self.k0 * self.threads[2]

    @property
    def pitch(self) -> int:
        """Four threads read four vectors of a row."""
        return self.k_step // VECTOR | 4

    def staged_weights_offset(self, vector: Expr) -> Expr:
        """Threads read rows that are four apart, so those are padded into different banks."""
        return super().staged_weights_offset(vector) + vector // self.panel

    @property
    def loads(self) -> int:
        """The number of vectors that a thread loads in one step."""
        return self.k0 // CHUNK * (self.m0 + self.n0 // 2)

    @property
    def registers(self) -> int:
        vectors = self.prefetched_vectors + self.loads * CHUNK / self.k0 if self.is_staged else self.loads
        return self.m0 * self.n0 + math.ceil(VECTOR * vectors) + 24

    @property
    def local_arrays(self) -> dict[tuple[str, str], int]:
        return super().local_arrays | {("exchange", self.word): math.prod(self.threads) * EXCHANGE // VECTOR}

    def check(self, contraction: Contraction | None, target: Target) -> Declined | None:
        down, across, _ = self.threads
        if self.m0 % 2 or self.n0 % COLUMNS or self.k0 % CHUNK or down % WARP[0] or across % WARP[1]:
            return Declined(f"tensor cores take whole warps of {WARP}, and tiles in steps of 2, {COLUMNS} and {CHUNK}")
        if self.registers > _MOST_REGISTERS:
            return Declined(f"a thread has at most {_MOST_REGISTERS} registers")
        return self.check_resources(target, EXCHANGE * math.prod(self.threads))

    def emit(self, contraction: Contraction, operands: GemmOperands, writer: EpilogueWriter) -> None:
        _WarpLoopNest(contraction, self, operands, writer).emit()


class StagedTensorCoreTile(TensorCoreTile):
    """A tensor-core micro-kernel whose work-group stages its operands through local memory."""

    is_staged = True


class _WarpLoopNest(WorkGroupLoopNest):
    def _steps(self) -> Iterator[Expr]:
        with loop(self.padded_k // self.config.k_step, "step") as step:
            yield step

    def _accumulate(self) -> list[Sum]:
        config, (down, across, split_k) = self.config, self.config.threads
        warps = (split_k, down // WARP[0], across // WARP[1])
        self.k_part, warp_row, warp_column, g, t = (let(digit) for digit in unravel(self.thread, (*warps, *WARP)))
        rows = [warp_row * WARP[0] + g + m * down for m in range(config.m0)]
        blocks = [(warp_column + b * warps[2]) * WARP[0] for b in range(config.n0 // COLUMNS)]  # in vectors
        exchange = self.codegen.local_array("exchange", self.size * EXCHANGE // VECTOR, VECTOR, self.word)
        # For each pair of rows, each block and each lane of its vectors: two rows of two columns.
        tile = Accumulators(
            len(rows) // 2, len(blocks) * VECTOR, VECTOR, block=summation_block(self.padded_k // split_k)
        )

        def load_weights(k: Expr, vector: Expr) -> Expr:
            return self._load_weights(k, vector, k * config.panel + vector * VECTOR)

        def load(k: Expr) -> tuple[list[Expr], list[list[Expr]]]:
            inputs, weights = (
                (self._staged_input, self._staged_weights) if config.is_staged else (self._fetch_input, load_weights)
            )
            own = g // 2 + g % 2 * WARP[1]
            return (
                [let(inputs(row, k), "a") for row in rows],
                [[let(weights(k + i, own + block), "w") for i in range(VECTOR)] for block in blocks],
            )

        for step in self._stages() if config.is_staged else self._steps():
            first = (0 if config.is_staged else step * config.k_step) + self.k_part * config.k0 + t * VECTOR
            chunks = (load(let(first + k, "k")) for k in range(0, config.k0, CHUNK))
            # The wait for global memory is long, so all of a step's loads go first.
            for values, weights in chunks if config.is_staged else list(chunks):
                for i, pair, v in itertools.product((0, 2), range(tile.rows), range(tile.vectors)):
                    a = [lane(values[2 * pair + m], word) for word in (i, i + 1) for m in (0, 1)]
                    b = [lane(weights[v // VECTOR][word], v % VECTOR) for word in (i, i + 1)]
                    tile[pair, v] = tirx.call_extern(
                        "float32x4", config.dot.name, exchange.address(0), tile[pair, v], *a, *b
                    )
            tile.end_step(step, config.k0)
        tile.finish()
        return [
            (
                row,
                block + t + e * WARP[1],
                pack([lane(tile[m // 2, b * VECTOR + j], m % 2 * 2 + e) for j in range(VECTOR)]),
            )
            for m, row in enumerate(rows)
            for b, block in enumerate(blocks)
            for e in (0, 1)
        ]
