"""Recurrent layers. Their cells are written once, for the front end's tensors and for a kernel's vectors alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tvm_acl_fusion.schedules.ops.tensors import Declined, Operator, TensorInfo

Value = Any  # whatever has arithmetic operators
LARGEST_HIDDEN_SIZE = 1024  # whose gates fit a GPU's local memory


class Layer(Protocol):
    """One direction of a recurrent layer, in one time step."""

    linear_before_reset: bool

    def recur(self, gate: int, hidden: Value) -> Value:
        """`hidden` times the gate's recurrent weights, plus their bias."""

    def peep(self, gate: int, x: Value, cell: Value) -> Value: ...

    def activate(self, which: int, x: Value, clip: bool = True) -> Value: ...


def _rnn_step(layer: Layer, gates: Sequence[Value], state: Sequence[Value]) -> list[Value]:
    return [layer.activate(0, gates[0] + layer.recur(0, state[0]))]


def gru_gate(layer: Layer, gate: int, gates: Sequence[Value], hidden: Value) -> Value:
    return layer.activate(0, gates[gate] + layer.recur(gate, hidden))


def _gru_step(layer: Layer, gates: Sequence[Value], state: Sequence[Value]) -> list[Value]:
    (hidden,) = state
    update, reset = (gru_gate(layer, gate, gates, hidden) for gate in range(2))
    memory = layer.recur(2, hidden) * reset if layer.linear_before_reset else layer.recur(2, hidden * reset)
    return [(update * -1.0 + 1.0) * layer.activate(1, gates[2] + memory) + update * hidden]


def _lstm_step(layer: Layer, gates: Sequence[Value], state: Sequence[Value]) -> list[Value]:
    hidden, cell = state
    input_gate, output_gate, forget_gate, candidate = (x + layer.recur(gate, hidden) for gate, x in enumerate(gates))
    input_gate = layer.activate(0, layer.peep(0, input_gate, cell))
    cell = layer.activate(0, layer.peep(2, forget_gate, cell)) * cell + input_gate * layer.activate(1, candidate)
    return [layer.activate(0, layer.peep(1, output_gate, cell)) * layer.activate(2, cell, clip=False), cell]


class Cell(NamedTuple):
    step: Callable[[Layer, Sequence[Value], Sequence[Value]], list[Value]]  # from the inputs' products and the state
    gates: int
    states: int
    activations: tuple[str, ...]  # by default


CELLS = {
    "rnn": Cell(_rnn_step, 1, 1, ("tanh",)),
    "gru": Cell(_gru_step, 3, 1, ("sigmoid", "tanh")),
    "lstm": Cell(_lstm_step, 4, 2, ("sigmoid", "tanh", "tanh")),
}


@dataclass(frozen=True)
class Recurrent(Operator):
    """All time steps of a layer, in D directions. The output is (steps, batch, D × hidden).

    Inputs: the input's products (steps, batch, D × gates × hidden), the recurrent weights (D, gates × hidden, hidden),
    their bias (D, gates × hidden), the initial states (states, batch, D × hidden), and then those that it has of the
    peepholes (D, 3 × hidden) and the sequences' lengths (batch). With `keeps_state`, the last states follow the steps.
    """

    name: str
    backwards: tuple[bool, ...]  # for each direction
    activations: tuple[str, ...]
    clip: float | None = None
    linear_before_reset: bool = False
    has_peepholes: bool = False
    has_lengths: bool = False
    keeps_state: bool = False

    def infer(self, inputs: Sequence[TensorInfo]) -> TensorInfo | Declined:
        steps, (states, *rest) = inputs[0].shape[0], inputs[3].shape
        return self.check_types(inputs) or TensorInfo((steps + states * self.keeps_state, *rest))
