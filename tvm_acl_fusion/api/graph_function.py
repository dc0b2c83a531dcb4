"""Gives a hand-built graph the form in which the compiler's passes take a model."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tvm
from tvm import ir, relax

from tvm_acl_fusion.compiler.parameters import tensor_type
from tvm_acl_fusion.graph.fused_graph import Buffer, Fallback, FusedGraph, Step
from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.relay_patterns.blocks import Writer
from tvm_acl_fusion.relay_patterns.partition import Unmatched, partition
from tvm_acl_fusion.schedules.ops import Shape, TensorInfo


class Shuffle(NamedTuple):
    """A reshape to `sizes`, a transpose, and a reshape to the output's shape."""

    source: str
    output: str
    sizes: Shape
    order: tuple[int, ...]


Layer = OperatorGraph | Shuffle


def _movements(shuffle: Shuffle, shape: Shape, buffers: Mapping[str, Buffer]) -> list[Fallback]:
    writer, (source, result) = Writer(), (buffers[name] for name in shuffle[:2])
    split = writer.emit(relax.op.reshape(source.value, shuffle.sizes))
    moved = writer.emit(relax.op.permute_dims(split, shuffle.order))
    writer.emit(relax.op.reshape(moved, shape), result.value)
    parts, passed = partition(relax.DataflowBlock(writer.bindings)), [source, Buffer(split), Buffer(moved), result]
    return [Fallback(part, (passed[i],), passed[i + 1]) for i, part in enumerate(parts) if isinstance(part, Unmatched)]


def as_function(
    layers: Sequence[Layer],
    tensors: Mapping[str, TensorInfo],
    inputs: Sequence[str],
    weights: Collection[str],
    outputs: Sequence[str],
) -> tuple[tvm.IRModule, FusedGraph]:
    """Returns a Relax function with the graph's interface, and the fused graph that is to be its body."""
    buffers = {
        name: Buffer((relax.Var if name in inputs else relax.DataflowVar)("v", tensor_type(info)), name in weights)
        for name, info in tensors.items()
    }
    steps: list[Step] = []
    for layer in layers:
        steps += _movements(layer, tensors[layer.output].shape, buffers) if isinstance(layer, Shuffle) else [layer]
    results = tuple(buffers[name] for name in outputs)
    result = relax.Var("results", ir.TupleType([output.value.ty for output in results]))
    binding = relax.VarBinding(result, ir.Tuple([output.value for output in results]))
    parameters = [buffers[name].value for name in inputs if name not in weights]
    main = relax.Function(parameters, relax.SeqExpr([relax.DataflowBlock([binding])], result), result.ty)
    module = tvm.IRModule({"main": main.with_attrs({"global_symbol": "main", "num_input": 0})})
    return module, FusedGraph([*steps, Fallback(Unmatched(binding), results, Buffer(result))], dict(tensors), buffers)
