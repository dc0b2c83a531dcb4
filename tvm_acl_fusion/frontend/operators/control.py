"""Control flow. What is known at import is resolved there: branches are chosen and loops unrolled."""

from collections.abc import Callable, Sequence

from tvm_acl_fusion.frontend import sizes, subgraphs
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.primitives import Run, item, move_axis, reshape, select, stack
from tvm_acl_fusion.frontend.tensor import Tensor, constant, scalar
from tvm_acl_fusion.schedules.ops.dims import Size, is_symbolic

_LONGEST_UNROLLED = 64  # iterations of a Loop; more would take longer to compile than they could save
_LONGEST_UNROLLED_SCAN = 8


def branch(node: OnnxNode) -> list[Tensor]:
    condition = reshape(node.input(), ())
    if condition.array is not None:
        return node.run_graph(node["then_branch" if condition.array else "else_branch"], [])
    return subgraphs.choose_branch(
        condition, lambda: node.run_graph(node["then_branch"], []), lambda: node.run_graph(node["else_branch"], [])
    )


def loop(node: OnnxNode) -> list[Tensor]:
    (count,) = node.sizes(0) or [None]
    first = (given := node.optional(1)) and reshape(given, ())
    initial = [node.input(index) for index in range(2, len(node.inputs))]

    def body(iteration: Size, state: Sequence[Tensor]) -> list[Tensor]:
        return node.run_graph(node["body"], [scalar(iteration, "int64"), constant(True), *state])

    condition, state, steps = first or constant(True), initial, list[list[Tensor]]()
    while not is_symbolic(count) and (first is None or condition.array is not None):
        if (count is not None and len(steps) >= count) or (first and not condition.array):
            if not steps:  # only the body knows the shapes of the scan outputs
                break
            return state + [stack(values, 0) for values in zip(*steps, strict=True)]
        if len(steps) == _LONGEST_UNROLLED or (not first and (count is None or count > _LONGEST_UNROLLED)):
            break
        condition, *results = body(len(steps), state)
        steps.append(results[len(state) :])
        state = results[: len(state)]
    require(first or count is not None, "it has neither a trip count nor a condition, so it never ends")
    return subgraphs.repeat(count, first, initial, body)


def iterate(
    length: Size,
    state: Sequence[Tensor],
    step: Callable[[Size, Sequence[Tensor]], Sequence[Tensor]],
    is_backwards: Callable[[int], bool],
) -> list[Tensor]:
    """The last state, and the other results of each `step` stacked, some of them from the last to the first."""
    if is_symbolic(length) or length > _LONGEST_UNROLLED_SCAN:
        results = subgraphs.repeat(length, None, state, lambda *given: [constant(True), *step(*given)])
        flip = {0: Run(length - 1, length, -1)}
        stacked = [select(y, flip if is_backwards(i) else {}) for i, y in enumerate(results[len(state) :])]
        return [*results[: len(state)], *stacked]
    require(length > 0, "it has no iterations")
    steps = []
    for time in range(length):
        results = list(step(time, state))
        steps.append(results[len(state) :])
        state = results[: len(state)]
    return [*state, *(stack(y[:: -1 if is_backwards(i) else 1], 0) for i, y in enumerate(zip(*steps, strict=True)))]


def scan(node: OnnxNode) -> list[Tensor]:
    require(node.version >= 9, "the form of opset 8 is not supported")
    count = node["num_scan_inputs"]
    require(0 < count <= len(node.inputs), f"num_scan_inputs={count} does not fit its inputs")
    state, sequences = node.tensors[:-count], node.tensors[-count:]
    axes = [x.axis(axis) for x, axis in zip(sequences, node.get("scan_input_axes", [0] * count), strict=True)]
    length = sequences[0].shape[axes[0]]
    for x, axis in zip(sequences, axes, strict=True):
        sizes.require_equal(x.shape[axis], length, "its sequences differ in length")
    sources = list(zip(sequences, axes, node.get("scan_input_directions", [0] * count), strict=True))

    def step(time: Size, state: Sequence[Tensor]) -> list[Tensor]:
        items = [item(x, length - 1 - time if is_backwards else time, axis) for x, axis, is_backwards in sources]
        return node.run_graph(node["body"], [*state, *items])

    defaults = [0] * (len(node["body"].output) - len(state))
    results = iterate(length, state, step, node.get("scan_output_directions", defaults).__getitem__)
    stacked = zip(results[len(state) :], node.get("scan_output_axes", defaults), strict=True)
    return [*results[: len(state)], *(move_axis(y, 0, y.axis(axis)) for y, axis in stacked)]
