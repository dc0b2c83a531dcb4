"""Measures the error that each layer adds, by running the float32 model with only that layer's tensors rounded.

One ONNX Runtime session serves all layers. Rounded weights are fed in place of their initializers, and an `If` after
each activation rounds it when its layer's flag is set.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvm_acl_fusion.accuracy.layers import Layers
from tvm_acl_fusion.accuracy.samples import Feeds
from tvm_acl_fusion.frontend.reader import constants_of
from tvm_acl_fusion.frontend.toposort import node_name
from tvm_acl_fusion.validation.oracle import Oracle

_PREFIX = "tvm_acl_fusion."
_HALVES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}

Rounder = Callable[[str, str], list[onnx.NodeProto]]  # the nodes that round one tensor into another


@dataclass
class Roundings:
    """What a narrow type does to the tensors of one layer."""

    weights: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    activations: dict[str, Rounder] = field(default_factory=dict)


def _through_half(dtype: str, x: str, y: str) -> list[onnx.NodeProto]:
    narrow = helper.make_node("Cast", [x], [f"{y}.half"], to=_HALVES[dtype])
    return [narrow, helper.make_node("Cast", narrow.output, [y], to=TensorProto.FLOAT)]


def _through_integers(parameters: Sequence[TensorProto], x: str, y: str) -> list[onnx.NodeProto]:
    """With no scale and zero point, they are computed from the tensor."""
    names = [f"{y}.integers", f"{y}.scale", f"{y}.zero"]
    nodes = [helper.make_node("Constant", [], [name], value=x) for name, x in zip(names[1:], parameters, strict=False)]
    if parameters:
        nodes.append(helper.make_node("QuantizeLinear", [x, *names[1:]], names[:1]))
    else:
        nodes.append(helper.make_node("DynamicQuantizeLinear", [x], names))
    return [*nodes, helper.make_node("DequantizeLinear", names, [y])]


def _half_weights(dtype: str, tensor: TensorProto) -> np.ndarray:
    return numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(_HALVES[dtype])).astype(np.float32)


def _dequantized_weights(*tensors: TensorProto) -> np.ndarray:
    """A QOperator file does not name the axis of its scales, so it is the one that gives the weights back best."""
    exact, integers, scale, zero = (numpy_helper.to_array(x).astype(np.float32) for x in tensors)
    axes = [axis for axis, size in enumerate(exact.shape) if size == scale.size > 1]
    shapes = [[-1] + [1] * (exact.ndim - 1 - axis) for axis in axes] or [[]]
    results = [(integers - zero.reshape(shape if zero.size > 1 else [])) * scale.reshape(shape) for shape in shapes]
    return np.asarray(min(results, key=lambda x: float(np.abs(x - exact).sum())))


def _float_constants(model: onnx.ModelProto) -> dict[str, TensorProto]:
    return {name: x for name, x in constants_of(model).items() if x.data_type == TensorProto.FLOAT}


def of_precision(model: onnx.ModelProto, plan: Mapping[str, Any]) -> dict[str, Roundings]:
    """The tensors that a plan stores in halves, by the first node of their group."""
    layers, weights, found = Layers(model), _float_constants(model), defaultdict[str, Roundings](Roundings)
    nodes = {node_name(node): node for node in model.graph.node}
    for group in plan["groups"]:
        own = [nodes[name] for name in group["nodes"] if name in nodes]
        if not own:
            continue
        root = next((x for x in own if x.op_type.startswith(("Conv", "Gemm", "MatMul"))), own[0])
        if group["weights_dtype"] in _HALVES and root.input[1:] and root.input[1] in weights:
            narrowed = partial(_half_weights, group["weights_dtype"], weights[root.input[1]])
            found[node_name(root)].weights[root.input[1]] = narrowed
        for result in (node.output[0] for node in own if group["dtype"] in _HALVES):
            if any(node_name(reader) not in group["nodes"] for reader in layers.readers(result)):
                found[node_name(root)].activations[result] = partial(_through_half, group["dtype"])
    return found


def of_quantized(model: onnx.ModelProto, quantized: onnx.ModelProto) -> dict[str, Roundings]:
    """The tensors that a quantised file rounds. ONNX Runtime's quantiser names their parameters after them."""
    layers, weights, found = Layers(model), _float_constants(model), defaultdict[str, Roundings](Roundings)
    constants = constants_of(quantized)
    dynamic = {node.input[0] for node in quantized.graph.node if node.op_type == "DynamicQuantizeLinear"}
    activations = [name for node in model.graph.node for name in node.output if name not in weights]
    for name in [*weights, *(value.name for value in model.graph.input if value.name not in weights), *activations]:
        integers, *parameters = (constants.get(f"{name}_{part}") for part in ("quantized", "scale", "zero_point"))
        known = [x for x in parameters if x is not None]
        if (owner := layers.owner(name)) is None:
            continue
        if name in weights and integers is not None and len(known) == 2 and integers.dims == weights[name].dims:
            found[owner].weights[name] = partial(_dequantized_weights, weights[name], integers, *known)
        elif name not in weights and (len(known) == 2 or name in dynamic):
            found[owner].activations[name] = partial(_through_integers, known)
    return found


def _branch(nodes: list[onnx.NodeProto]) -> onnx.GraphProto:
    return helper.make_graph(nodes, "branch", [], [helper.make_tensor_value_info(nodes[-1].output[0], 1, None)])


def _switchable(source: onnx.ModelProto, roundings: Mapping[str, Roundings]) -> onnx.ModelProto:
    model = copy.deepcopy(source)
    graph, model.ir_version = model.graph, max(model.ir_version, 7)
    fed = {name for layer in roundings.values() for name in layer.weights}
    for node in [node for node in graph.node if node.op_type == "Constant" and node.output[0] in fed]:
        graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(node.attribute[0].t), node.output[0]))
        graph.node.remove(node)
    graph.input.extend(
        helper.make_tensor_value_info(x.name, x.data_type, x.dims)
        for x in graph.initializer
        if x.name in fed.difference(value.name for value in source.graph.input)
    )
    switches, renamed = [], {}
    for index, layer in enumerate(roundings.values()):
        graph.input.append(helper.make_tensor_value_info(flag := f"{_PREFIX}{index}", TensorProto.BOOL, ()))
        for name, rounder in layer.activations.items():
            if name not in renamed:
                result = renamed[name] = f"{_PREFIX}{index}.{name}"
                rounded, exact = (
                    rounder(name, f"{result}.then"),
                    [helper.make_node("Identity", [name], [f"{result}.else"])],
                )
                switches.append(
                    helper.make_node("If", [flag], [result], then_branch=_branch(rounded), else_branch=_branch(exact))
                )
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for value in graph.output:
        value.name = renamed.get(value.name, value.name)
    graph.node.extend(switches)
    return model


def outputs_by_layer(
    model: onnx.ModelProto, roundings: Mapping[str, Roundings], samples: Sequence[Feeds], outputs: Sequence[str]
) -> Iterator[tuple[str, list[tuple[np.ndarray, np.ndarray]]]]:
    """Yields each layer, with the outputs for all samples when it alone rounds, each beside the exact one."""
    switchable = _switchable(model, roundings)
    renamed = {x.name: y.name for x, y in zip(model.graph.output, switchable.graph.output, strict=True)}
    oracle, names = Oracle(switchable), [renamed[name] for name in outputs]

    def run(chosen: int, weights: Feeds) -> list[np.ndarray]:
        flags = {f"{_PREFIX}{index}": np.array(index == chosen) for index in range(len(roundings))}
        return [y for feeds in samples for y in oracle.run(names, feeds | flags | weights).values()]

    exact = run(-1, {})
    for index, (name, layer) in enumerate(roundings.items()):
        yield name, list(zip(run(index, {x: make() for x, make in layer.weights.items()}), exact, strict=True))
