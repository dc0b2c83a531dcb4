"""RNN, GRU and LSTM: as one kernel, or where that cannot serve as a loop over the kernels of one step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm_acl_fusion.frontend import sizes
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import Converter, OnnxNode
from tvm_acl_fusion.frontend.operators.control import iterate
from tvm_acl_fusion.frontend.operators.elementwise import clamp, relu
from tvm_acl_fusion.frontend.operators.quantization import fake_quantized
from tvm_acl_fusion.frontend.primitives import (
    along,
    concat,
    item,
    matmul,
    move_axis,
    reshape,
    select,
    split,
    stack,
    transpose,
)
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, derive, full, guard, where, with_sizes
from tvm_acl_fusion.relay_patterns.blocks import tensor_of
from tvm_acl_fusion.relay_patterns.patterns import own_call
from tvm_acl_fusion.schedules.ops import Recurrent, TensorInfo
from tvm_acl_fusion.schedules.ops.dims import Size
from tvm_acl_fusion.schedules.ops.recurrent import CELLS, LARGEST_HIDDEN_SIZE

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda x: apply("sigmoid", x),
    "tanh": lambda x: apply("tanh", x),
    "relu": relu,
}
_LONGEST_EXACT = 2**24  # steps; the kernel compares lengths as floats


@dataclass
class _Layer:
    """One direction of a recurrent node. The lists have one entry a gate."""

    op: Recurrent
    weights: Sequence[Tensor]  # that multiply the hidden state
    biases: Sequence[Tensor]
    peepholes: Sequence[Tensor]
    rounded: Callable[[Tensor], Tensor]
    linear_before_reset: bool

    def recur(self, gate: int, hidden: Tensor) -> Tensor:
        return matmul(self.rounded(hidden), self.weights[gate]) + self.biases[gate]

    def peep(self, gate: int, x: Tensor, cell: Tensor) -> Tensor:
        return x + cell * self.peepholes[gate] if self.peepholes else x

    def activate(self, which: int, x: Tensor, clip: bool = True) -> Tensor:
        limit = self.op.clip if clip else None
        return _ACTIVATIONS[self.op.activations[which]](x if limit is None else clamp(x, -limit, limit))


def _parameter(node: OnnxNode, index: int, shape: tuple[Size, ...]) -> Tensor:
    x = node.optional(index) or full(shape, 0, node.input().dtype)
    return with_sizes(x, shape, f"input {node.schema.inputs[index].name!r} must have the shape {shape}, not {x.shape}")


def _advance(
    layer: _Layer, projected: Tensor, lengths: Tensor | None, iteration: Size, state: Sequence[Tensor]
) -> list[Tensor]:
    """The next state, and the output. A sequence that has ended keeps its state, and puts out zeros."""
    time = projected.shape[0] - 1 - iteration if layer.op.backwards[0] else iteration
    gates = split(item(projected, time), [state[0].shape[1]] * len(layer.weights), 1)
    updated = CELLS[layer.op.name].step(layer, gates, state)
    if not lengths:
        return [*updated, updated[0]]
    is_running = along(lengths, 0, 2) > time
    kept = [where(is_running, new, old) for new, old in zip(updated, state, strict=True)]
    return [*kept, where(is_running, updated[0], 0)]


def _as_a_loop(op: Recurrent, operands: Sequence[Tensor], rounded: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """For one direction. The operands and the two results are as in `_as_a_kernel`."""
    (projected, weights, bias, initial, *rest), gates = operands, CELLS[op.name].gates
    size = weights.shape[2]
    layer = _Layer(
        op,
        split(transpose(item(weights, 0), (1, 0)), [size] * gates, 1),
        split(item(bias, 0), [size] * gates, 0),
        split(item(rest[0], 0), [size] * 3, 0) if op.has_peepholes else (),
        rounded,
        op.linear_before_reset,
    )
    advance = partial(_advance, layer, projected, rest[-1] if op.has_lengths else None)
    state = [item(initial, nth) for nth in range(initial.shape[0])]
    *state, outputs = iterate(projected.shape[0], state, advance, op.backwards.__getitem__)
    return [outputs, stack(state, 0)]


def _as_a_kernel(op: Recurrent, operands: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of all steps, and the last states."""
    steps, initial = operands[0].shape[0], operands[3]
    operands = [*operands[:-1], cast(operands[-1], "float32")]
    shape = (steps + initial.shape[0] * op.keeps_state, *initial.shape[1:])
    y = derive(lambda *values: own_call(op, values, tensor_of(shape, "float32")), operands, shape)
    return split(y, [steps, initial.shape[0]], 0) if op.keeps_state else [y, initial]


def _convert(name: str, node: OnnxNode, rounded: Callable[[Tensor], Tensor] | None = None) -> list[Tensor]:
    """`rounded` is applied to each operand of a product with the weights."""
    require(node.input(0).rank == node.input(2).rank == 3, "its input and weights must have three axes")
    cell, batch_axis = CELLS[name], 0 if node.get("layout") else 1  # of the input and of the states
    x = move_axis(node.input(), batch_axis, 1)
    size = int(node.get("hidden_size", node.input(2).shape[2]))
    (length, batch, _), columns, features = x.shape, cell.gates * size, node.input(1).shape[-1]
    require(length != 0, "its sequence has no steps")
    backwards = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}[node["direction"]]
    count = len(backwards)
    names = tuple(name.lower() for name in node.get("activations", cell.activations * count))
    require(set(names) <= set(_ACTIVATIONS), f"the activations {list(names)} are not all among {list(_ACTIVATIONS)}")
    activations = [names[side * len(cell.activations) :][: len(cell.activations)] for side in range(count)]
    require(len(activations[-1]) == len(cell.activations), f"it needs {len(cell.activations) * count} activations")

    input_weights, weights = (
        _parameter(node, 1, (count, columns, features)),
        _parameter(node, 2, (count, columns, size)),
    )
    input_bias, bias = split(_parameter(node, 3, (count, 2 * columns)), [columns] * 2, 1)
    lengths = node.optional(4) and _parameter(node, 4, (batch,))
    if lengths:
        lengths = guard(lengths, (lengths < 0) | (lengths > length), f"a length is out of range for {length} steps")
    state_shape = (count, batch, size) if batch_axis else (batch, count, size)
    initial = stack([move_axis(_parameter(node, 5 + i, state_shape), batch_axis, 0) for i in range(cell.states)], 0)
    peepholes = node.optional(7) and _parameter(node, 7, (count, 3 * size))
    settings = node.get("clip"), bool(node.get("linear_before_reset")), bool(peepholes), bool(lengths)
    op = Recurrent(name, backwards, activations[0], *settings, keeps_state=any(node.wanted[1:]))

    is_large = size > LARGEST_HIDDEN_SIZE or TensorInfo((length, batch, count * columns)).is_too_large
    has_a_kernel = x.is_fusable and not (rounded or is_large) and sizes.guess(length) < _LONGEST_EXACT
    x, results = rounded(x) if rounded else x, []
    for sides in (
        [range(count)] if has_a_kernel and len(set(activations)) == 1 else [range(i, i + 1) for i in range(count)]
    ):
        own = replace(op, backwards=backwards[sides.start : sides.stop], activations=activations[sides.start])
        matrix = transpose(reshape(select(input_weights, {0: sides}), (len(sides) * columns, features)), (1, 0))
        operands = [
            matmul(x, matrix) + reshape(select(input_bias, {0: sides}), [len(sides) * columns]),
            select(weights, {0: sides}),
            select(bias, {0: sides}),
            reshape(select(initial, {2: sides}), (cell.states, batch, len(sides) * size)),
            *([select(peepholes, {0: sides})] if peepholes else []),
            *filter(None, [lengths]),
        ]
        results.append(
            _as_a_kernel(own, operands) if has_a_kernel else _as_a_loop(own, operands, rounded or (lambda x: x))
        )
    y, last = (
        reshape(concat(parts, 2), (parts[0].shape[0], batch, count, size)) for parts in zip(*results, strict=True)
    )
    states = [move_axis(item(last, nth), 0, batch_axis) for nth in range(cell.states)]
    return [move_axis(y, 1, 2 * batch_axis), *states]


def recurrent(name: str) -> Converter:
    return partial(_convert, name)


def dynamic_quantized_lstm(node: OnnxNode) -> list[Tensor]:
    """Its weights are transposed. The input is quantised as a whole, and the hidden state in each step."""

    def weights(index: int, scale: Tensor, zero: Tensor) -> Tensor:
        x = node.input(index)
        require(
            x.rank == 3 and scale.shape == zero.shape and scale.rank in (1, 2), "its weights do not fit their scales"
        )
        scale, zero = (cast(reshape(y, (y.shape[0], 1, y.size // y.shape[0])), "float32") for y in (scale, zero))
        return transpose((cast(x, "float32") - zero) * scale, (0, 2, 1))

    inputs = [weights(nth, node.input(6 + 2 * nth), node.input(7 + 2 * nth)) for nth in (1, 2)]
    return _convert(
        "lstm", replace(node, inputs=[node.input(), *inputs, *node.inputs[3:8]]), functools.cache(fake_quantized)
    )
