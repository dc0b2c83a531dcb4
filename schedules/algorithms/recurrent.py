"""A recurrent layer as one kernel, whose code does not depend on the number of steps.

team for direction, block of sequences:
    for step:
        gates = hidden × weights + bias
        the cell, which gives the new state and the output
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvm_acl_fusion.schedules.algorithms.base import Algorithm, Plan, te_kernel, tir_kernel
from tvm_acl_fusion.schedules.codegen.backend import Codegen, EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Accumulators, Argument, let, loop, when
from tvm_acl_fusion.schedules.codegen.compute import Element, Placeholder
from tvm_acl_fusion.schedules.codegen.indexing import Expr, ceil_div, divisors, guarded, round_up, unravel
from tvm_acl_fusion.schedules.codegen.teams import SharedRow, Team
from tvm_acl_fusion.schedules.gpu.opencl import VECTOR
from tvm_acl_fusion.schedules.ops import Recurrent, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import to_tir, typical
from tvm_acl_fusion.schedules.ops.kernel import Kernel, Problem
from tvm_acl_fusion.schedules.ops.recurrent import CELLS, gru_gate
from tvm_acl_fusion.schedules.ops.targets import CpuTarget, Target

_MOST_SEQUENCES = 6  # that share each loaded weight on a CPU
_LOADS_IN_FLIGHT = 16  # of a GPU's thread


@dataclass(frozen=True)
class RecurrentConfig:
    m0: int  # sequences of a team
    n0: int  # columns of the gates that a thread computes together
    panel: int
    k0: int = 1

    def fields(self) -> dict[str, Any]:
        return {"m0": self.m0, "n0": self.n0}


def _phases(op: Recurrent) -> list[range]:
    """The gates that are multiplied together. A GRU's last gate may need the one before it."""
    gates = CELLS[op.name].gates
    return [range(2), range(2, 3)] if op.name == "gru" and not op.linear_before_reset else [range(gates)]


@te_kernel
def pack_recurrent_weights(kernel: Kernel, weights: Placeholder, bias: Placeholder) -> Element:
    """Writes (direction, panel, k, column) from the column in the config on. The last k is the bias."""
    (_, columns, hidden), width = weights.info.shape, kernel.epilogue.outputs[0].shape[3]

    def element(direction: Expr, panel: Expr, k: Expr, n: Expr) -> Expr:
        column = tirx.min(kernel.config + panel * width + n, columns - 1)
        return tirx.if_then_else(k < hidden, weights(direction, column, k), bias(direction, column))

    return element


class _Sequences:
    """A team's sequences in one direction. While it runs a cell, it is the `Layer` for one vector of one sequence."""

    def __init__(self, kernel: Kernel, codegen: Codegen, team: Team, item: Expr, operands: dict[str, Argument]) -> None:
        assert isinstance(kernel.problem.op, Recurrent)
        self.op, self.config, self.codegen, self.team = kernel.problem.op, kernel.config, codegen, team
        self.operands, self.cell, self.phases = operands, CELLS[self.op.name], _phases(self.op)
        (self.steps, self.batch, _), self.hidden = operands["inputs"].info.shape, kernel.problem.inputs[1].shape[2]
        self.linear_before_reset, self.pitch = self.op.linear_before_reset, round_up(self.hidden, VECTOR)
        self.direction, block = (let(x) for x in unravel(item, _grid(kernel)))
        self.first = block * self.config.m0
        self.states = [team.array("state", self.config.m0 * self.pitch) for _ in range(self.cell.states)]
        self.widths = [round_up(len(gates) * self.hidden, self.config.n0) for gates in self.phases]
        self.products = [team.array("products", self.config.m0 * width) for width in self.widths]

    def vectors(self) -> Iterator[Expr]:
        """Emits a loop over each vector of each sequence, and yields its offset within a state."""
        with loop(self.config.m0, "sequence") as self.row:
            self.has_sequence = self.batch % self.config.m0 == 0 or self.first + self.row < self.batch
            self.sequence = let(tirx.min(tirx.convert(self.first + self.row), to_tir(self.batch - 1)), "sequence")
            for self.column, self.lanes in self.team.columns(self.hidden):  # noqa: B020
                yield self.row * self.pitch + self.column
        self.team.barrier()

    def read(self, name: str, row: Expr, first: Expr) -> Expr:
        return self.codegen.row_reader(self.operands[name], row)(first + self.column, self.lanes)

    def recur(self, gate: int, hidden: Expr) -> Expr:
        nth = next(nth for nth, gates in enumerate(self.phases) if gate in gates)
        offset = self.row * self.widths[nth] + (gate - self.phases[nth].start) * self.hidden + self.column
        return self.products[nth].load(offset, self.lanes)

    def peep(self, gate: int, x: Expr, cell: Expr) -> Expr:
        return x + cell * self.read("peepholes", self.direction, gate * self.hidden) if self.op.has_peepholes else x

    def activate(self, which: int, x: Expr, clip: bool = True) -> Expr:
        math, limit = self.codegen.math, self.op.clip if clip else None

        def function(value: Expr) -> Expr:
            value = math.let(value if limit is None else math.clamp(math.let(value), -limit, limit))
            return math.let(math.apply(self.op.activations[which], [value]))

        return self.codegen.lanewise(function, x)

    def multiply(self, phase: int, source: SharedRow, step: Expr) -> None:
        config, weights, width = self.config, self.operands[f"weights{phase}"], self.widths[phase]
        for column, lanes in self.team.columns(width, config.n0, reverse=step % 2):
            panel = self.direction * weights.info.shape[1] + column // config.panel
            start = let(panel * weights.info.strides[1] + column % config.panel, "start")

            def row(k: Expr, start: Expr = start, lanes: int = lanes) -> Expr:
                return let(self.codegen.load(weights, start + k * config.panel, lanes))

            tile = Accumulators(config.m0, 1, lanes, initial=lambda m, v, bias=row(self.hidden): bias)  # type: ignore[misc]  # noqa: B008
            with loop(self.hidden // config.k0, "k") as k:
                for i, vector in enumerate([row(k * config.k0 + i) for i in range(config.k0)]):
                    for m in range(config.m0):
                        tile.accumulate(m, source.load(m * self.pitch + k * config.k0 + i, 1), [vector])
            for m in range(config.m0):
                self.products[phase].store(m * width + column, tile[m, 0])
        self.team.barrier()

    def emit(self, writer: EpilogueWriter) -> None:
        first, named = self.direction * self.hidden, self.codegen.math.let
        reset = self.team.array("reset", self.config.m0 * self.pitch) if len(self.phases) > 1 else None

        def gates(time: Expr) -> list[Expr]:
            row, count = time * self.batch + self.sequence, self.cell.gates
            return [self.read("inputs", row, first * count + gate * self.hidden) for gate in range(count)]

        def write(time: Expr, value: Expr) -> None:
            with when(self.has_sequence):
                writer.write(time * self.batch + self.sequence, first + self.column, value, self.lanes)

        for offset in self.vectors():
            for nth, state in enumerate(self.states):
                state.store(offset, self.read("initial", nth * self.batch + self.sequence, first))
        with loop(self.steps, "step") as step:
            is_backwards = tirx.convert(self.direction + int(self.op.backwards[0])) > 0
            time = let(tirx.Select(is_backwards, tirx.convert(self.steps - 1 - step), tirx.convert(step)), "time")
            self.multiply(0, self.states[0], step)
            if reset:
                for offset in self.vectors():
                    hidden = self.states[0].load(offset, self.lanes)
                    reset.store(offset, hidden * gru_gate(self, 1, gates(time), hidden))
                self.multiply(1, reset, step)
            for offset in self.vectors():
                before = [let(state.load(offset, self.lanes)) for state in self.states]
                after, is_running = list(map(named, self.cell.step(self, gates(time), before))), True
                if self.op.has_lengths:  # a sequence that has ended keeps its state, and puts out zeros
                    length = self.codegen.row_reader(self.operands["lengths"], 0)(self.sequence, 1)
                    is_running = tirx.convert(time).astype("float32") < length
                with when(is_running):
                    for state, value in zip(self.states, after, strict=True):
                        state.store(offset, value)
                write(time, guarded(is_running, after[0]))
        for offset in self.vectors() if self.op.keeps_state else ():
            for nth, state in enumerate(self.states):
                write(self.steps + nth, state.load(offset, self.lanes))


def _grid(kernel: Kernel) -> tuple[Expr, Expr]:
    return kernel.problem.inputs[1].shape[0], ceil_div(kernel.problem.output.shape[1], kernel.config.m0)


@tir_kernel
def recurrent(kernel: Kernel, codegen: Codegen, writer: EpilogueWriter, **operands: Argument) -> None:
    for item, team in codegen.teams(math.prod(_grid(kernel)), kernel.problem.inputs[1].shape[1], cooperate=True):
        _Sequences(kernel, codegen, team, item, operands).emit(writer)


class RecurrentLoop(Algorithm):
    operators = (Recurrent,)

    def default_config(self, problem: Problem, target: Target) -> RecurrentConfig:
        batch, (_, columns, hidden) = typical(problem.output.shape[1]), problem.inputs[1].shape
        if not isinstance(target, CpuTarget):
            return RecurrentConfig(1, VECTOR, 32 * VECTOR, divisors(hidden, _LOADS_IN_FLIGHT)[-1])
        m0 = ceil_div(batch, ceil_div(batch, _MOST_SEQUENCES))
        vectors = min(
            8 if m0 == 1 else 4 if target.registers > 16 else 2, 1 << ((columns - 1) // target.lanes).bit_length()
        )
        return RecurrentConfig(m0, vectors * target.lanes, vectors * target.lanes)

    def plan(self, plan: Plan, config: RecurrentConfig) -> None:
        (inputs, weights, bias, initial, *rest), op = plan.inputs, plan.problem.op
        assert isinstance(op, Recurrent)
        names = ["peepholes"] * op.has_peepholes + ["lengths"] * op.has_lengths
        operands = {"inputs": inputs, "initial": initial, **dict(zip(names, rest, strict=True))}
        directions, _, hidden = weights.info.shape
        for nth, gates in enumerate(_phases(op)):
            packed = TensorInfo((directions, ceil_div(len(gates) * hidden, config.panel), hidden + 1, config.panel))
            sources, problem = {"weights": weights, "bias": bias}, Problem(None, (), packed)
            operands[f"weights{nth}"] = plan.add(pack_recurrent_weights, sources, packed, gates.start * hidden, problem)
        plan.finish(recurrent, operands, config, typical(2 * inputs.info.size * hidden))
