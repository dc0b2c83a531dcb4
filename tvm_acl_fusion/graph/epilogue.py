"""Lowers the element-wise operators of an operator graph to an epilogue."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.schedules.ops import (
    Copy,
    Dequantize,
    Elementwise,
    Epilogue,
    Literal,
    Node,
    Quantization,
    Quantize,
    Step,
    TensorInfo,
)


def lower_epilogue(group: OperatorGraph, tensors: Mapping[str, TensorInfo]) -> tuple[Epilogue, list[str]]:
    """Returns the epilogue and the names of its inputs."""
    return lower_steps(
        [node for node in group.nodes if not node.op.is_complex], group.root.output, group.outputs, tensors
    )


def lower_steps(
    nodes: Sequence[Node], root: str, outputs: Sequence[str], tensors: Mapping[str, TensorInfo]
) -> tuple[Epilogue, list[str]]:
    """As `lower_epilogue`, for the nodes after the value `root`. Quantise and dequantise nodes become arithmetic."""
    results = {root, *(node.output for node in nodes)}
    inputs = list(dict.fromkeys(name for node in nodes for name in node.tensors if name not in results))
    values = {name: number for number, name in enumerate([root, *inputs])}
    centred: dict[tuple[str, int], int] = {}  # a quantised tensor less a zero point, as float32
    stores: dict[str, tuple[int, TensorInfo]] = {}
    steps: list[Step] = []

    def step(op: Elementwise, *operands: int | Literal) -> int:
        steps.append(Step(op, operands))
        return len(inputs) + len(steps)

    def scalar_step(name: str, value: int, scalar: float, identity: float) -> int:
        return value if scalar == identity else step(Elementwise(name), value, Literal.of(scalar))

    for node in nodes:
        op, name = node.op, node.output
        if isinstance(op, Quantize):
            zero, bounds = op.quantization.zero, op.quantization.centred_range(op.dtype)
            ratio = scalar_step("div", values[node.tensors[0]], op.quantization.scale, 1)
            clamped = step(Elementwise("clamp"), ratio, *map(Literal.of, bounds))
            centred[name, zero] = step(Elementwise("round"), clamped)
            values[name] = step(Elementwise("cast", op.dtype), scalar_step("add", centred[name, zero], zero, 0))
            # The store rounds and saturates, which only for int16 is to a wider range.
            info = TensorInfo(tensors[name].shape, op.dtype, quantization=Quantization(zero))
            stores[name] = clamped if tensors[name].dtype == "int16" else ratio, info.stored_as(tensors[name].dtype)
        elif isinstance(op, Copy):
            values[name] = values[source := node.tensors[0]]
            stores |= {name: stores[source]} if source in stores else {}
        elif isinstance(op, Dequantize):
            source, zero = node.tensors[0], op.quantization.zero
            if (source, zero) not in centred:
                widened = step(Elementwise("cast", "float32"), values[source])
                centred[source, zero] = scalar_step("sub", widened, zero, 0)
            values[name] = scalar_step("mul", centred[source, zero], op.quantization.scale, 1)
        else:
            assert isinstance(op, Elementwise)
            values[name] = step(op, *(x if isinstance(x, Literal) else values[x] for x in node.inputs))

    def store(name: str) -> tuple[int, TensorInfo]:
        value, info = stores.get(name, (values[name], tensors[name]))
        return value, replace(info, view=tensors[name].view, scatter=tensors[name].scatter)

    stored, infos = zip(*map(store, outputs), strict=True)
    return _without_dead_steps(Epilogue(infos, stored, tuple(tensors[x] for x in inputs), tuple(steps))), inputs


def _without_dead_steps(epilogue: Epilogue) -> Epilogue:
    first = 1 + len(epilogue.inputs)
    live: set[int | Literal] = {*range(first), *epilogue.results}
    for number, step in reversed(list(enumerate(epilogue.steps, first))):
        live.update(step.operands if number in live else ())
    kept = [number for number in range(first + len(epilogue.steps)) if number in live]
    steps = [
        replace(step, operands=tuple(x if isinstance(x, Literal) else kept.index(x) for x in step.operands))
        for step in (epilogue.steps[number - first] for number in kept[first:])
    ]
    return replace(epilogue, results=tuple(map(kept.index, epilogue.results)), steps=tuple(steps))
