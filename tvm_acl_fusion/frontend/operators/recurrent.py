"""RNN, GRU and LSTM. A fixed number of steps is unrolled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import Converter, OnnxNode
from tvm_acl_fusion.frontend.operators.control import iterate
from tvm_acl_fusion.frontend.operators.elementwise import clamp, relu
from tvm_acl_fusion.frontend.primitives import along, item, matmul, move_axis, split, stack, transpose
from tvm_acl_fusion.frontend.tensor import Tensor, apply, full, guard, where, with_sizes
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic

MAX_STEPS = 4096
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda x: apply("sigmoid", x),
    "tanh": lambda x: apply("tanh", x),
    "relu": relu,
}


@dataclass(frozen=True)
class _Layer:
    """One direction of a recurrent node. The lists have one entry a gate."""

    node: OnnxNode
    weights: Sequence[Tensor]  # that multiply the hidden state
    biases: Sequence[Tensor]
    peepholes: Sequence[Tensor]
    activations: Sequence[str]

    def recur(self, gate: int, hidden: Tensor) -> Tensor:
        return matmul(hidden, self.weights[gate]) + self.biases[gate]

    def peep(self, gate: int, x: Tensor, cell: Tensor) -> Tensor:
        return x + cell * self.peepholes[gate] if self.peepholes else x

    def activate(self, which: int, x: Tensor, clip: bool = True) -> Tensor:
        limit = self.node.get("clip") if clip else None
        return _ACTIVATIONS[self.activations[which]](x if limit is None else clamp(x, -limit, limit))


def _rnn_step(layer: _Layer, gates: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    return [layer.activate(0, gates[0] + layer.recur(0, state[0]))]


def _gru_step(layer: _Layer, gates: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    (hidden,) = state
    update, reset = (layer.activate(0, gates[gate] + layer.recur(gate, hidden)) for gate in range(2))
    memory = layer.recur(2, hidden) * reset if layer.node["linear_before_reset"] else layer.recur(2, hidden * reset)
    return [(-update + 1) * layer.activate(1, gates[2] + memory) + update * hidden]


def _lstm_step(layer: _Layer, gates: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    hidden, cell = state
    input_gate, output_gate, forget_gate, candidate = (x + layer.recur(gate, hidden) for gate, x in enumerate(gates))
    input_gate, forget_gate = (
        layer.activate(0, layer.peep(0, input_gate, cell)),
        layer.activate(0, layer.peep(2, forget_gate, cell)),
    )
    cell = forget_gate * cell + input_gate * layer.activate(1, candidate)
    return [layer.activate(0, layer.peep(1, output_gate, cell)) * layer.activate(2, cell, clip=False), cell]


def _parameter(node: OnnxNode, index: int, shape: tuple[Size, ...]) -> Tensor:
    x = node.optional(index) or full(shape, 0, node.input().dtype)
    return with_sizes(x, shape, f"input {node.schema.inputs[index].name!r} must have the shape {shape}, not {x.shape}")


def _advance(
    step: Callable[..., list[Tensor]],
    layer: _Layer,
    projected: Tensor,
    lengths: Tensor | None,
    is_backwards: bool,
    iteration: Size,
    state: Sequence[Tensor],
) -> list[Tensor]:
    """The next state, and the output. A sequence that has ended keeps its state, and puts out zeros."""
    time = projected.shape[0] - 1 - iteration if is_backwards else iteration
    updated = step(layer, split(item(projected, time), [state[0].shape[1]] * len(layer.weights), 1), state)
    if not lengths:
        return [*updated, updated[0]]
    is_running = lengths > time
    kept = [where(is_running, new, old) for new, old in zip(updated, state, strict=True)]
    return [*kept, where(is_running, updated[0], 0)]


def _recurrent(step: Callable[..., list[Tensor]], gates: int, states: int, defaults: list[str]) -> Converter:
    def convert(node: OnnxNode) -> list[Tensor]:
        require(node.input(0).rank == node.input(2).rank == 3, "its input and weights must have three axes")
        batch_axis = 0 if node.get("layout") else 1  # of the input and of the states
        x = move_axis(node.input(), batch_axis, 1)
        (length, batch, features), size = x.shape, node.get("hidden_size", node.input(2).shape[2])
        require(
            is_symbolic(length) or 0 < length <= MAX_STEPS,
            f"a sequence of {length} steps is outside the limit of 1 to {MAX_STEPS}",
        )
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[node["direction"]]
        count = len(backwards)
        names = [name.lower() for name in node.get("activations", defaults * count)]
        require(set(names) <= set(_ACTIVATIONS), f"the activations {names} are not all among {list(_ACTIVATIONS)}")

        input_weights = _parameter(node, 1, (count, gates * size, features))
        hidden_weights = _parameter(node, 2, (count, gates * size, size))
        biases = _parameter(node, 3, (count, 2 * gates * size))
        lengths = node.optional(4) and along(_parameter(node, 4, (batch,)), 0, 2)
        if lengths:
            lengths = guard(lengths, (lengths < 0) | (lengths > length), f"a length is out of range for {length} steps")
        state_shape = (count, batch, size) if batch_axis else (batch, count, size)
        initial = [_parameter(node, 5 + index, state_shape) for index in range(states)]
        peepholes = node.optional(7) and _parameter(node, 7, (count, 3 * size))

        sequences, finals = [], []
        for side, is_backwards in enumerate(backwards):
            input_bias, *hidden_biases = split(item(biases, side), [gates * size] + [size] * gates, 0)
            layer = _Layer(
                node,
                split(transpose(item(hidden_weights, side), (1, 0)), [size] * gates, 1),
                hidden_biases,
                split(item(peepholes, side), [size] * 3, 0) if peepholes else (),
                names[side * len(defaults) :],
            )
            projected = matmul(x, transpose(item(input_weights, side), (1, 0))) + input_bias
            state = [item(value, side, 1 - batch_axis) for value in initial]
            advance = partial(_advance, step, layer, projected, lengths, is_backwards)
            *state, outputs = iterate(length, state, advance, [is_backwards].__getitem__)
            sequences.append(outputs)
            finals.append(state)
        y = move_axis(stack(sequences, 1), 2, 2 * batch_axis)
        return [y, *(stack(values, 1 - batch_axis) for values in zip(*finals, strict=True))]

    return convert


rnn = _recurrent(_rnn_step, gates=1, states=1, defaults=["tanh"])
gru = _recurrent(_gru_step, gates=3, states=1, defaults=["sigmoid", "tanh"])
lstm = _recurrent(_lstm_step, gates=4, states=2, defaults=["sigmoid", "tanh", "tanh"])
