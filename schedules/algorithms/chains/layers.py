"""What the CPU's and the GPU's chains share. A layer is the kernel that it would be alone."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from tvm_acl_fusion.schedules.algorithms.base import Emitter
from tvm_acl_fusion.schedules.algorithms.depthwise import DepthwiseConfig, depthwise
from tvm_acl_fusion.schedules.algorithms.depthwise_neon import integer_depthwise
from tvm_acl_fusion.schedules.algorithms.elementwise import elementwise
from tvm_acl_fusion.schedules.algorithms.gemm import implicit_gemm
from tvm_acl_fusion.schedules.algorithms.norm import layer_norm
from tvm_acl_fusion.schedules.algorithms.pool import cpu_average_pool, pool, pool_by_spans
from tvm_acl_fusion.schedules.codegen.backend import EpilogueWriter
from tvm_acl_fusion.schedules.codegen.builder import Argument
from tvm_acl_fusion.schedules.codegen.contraction import Axis, window_axes
from tvm_acl_fusion.schedules.ops import Epilogue, LayerNorm, MatMul, Reduce, RmsNorm, TensorInfo
from tvm_acl_fusion.schedules.ops.kernel import Config, Kernel
from tvm_acl_fusion.schedules.ops.operators import GroupedConv


class Kind(Enum):
    ELEMENTWISE = auto()
    GEMM = auto()
    DEPTHWISE = auto()
    POOL = auto()
    NORM = auto()
    SUM = auto()  # a global sum or mean. Its first kernel can end a chain, and its last can start one


def kind_of(kernel: Kernel) -> Kind | None:
    """None for a kernel that no chain can hold."""
    op = kernel.problem.op
    if isinstance(op, RmsNorm) or (isinstance(op, GroupedConv) and op.window.mode != "zeros"):
        return None
    if isinstance(op, Reduce):
        is_global = op.axes == (1, 2) and len(shape := kernel.problem.output.shape) == 4 and shape[3] != 1
        return Kind.SUM if op.kind in ("sum", "average") and is_global else None
    kinds = {elementwise: Kind.ELEMENTWISE, implicit_gemm: Kind.GEMM, layer_norm: Kind.NORM, pool: Kind.POOL}
    kinds[cpu_average_pool] = Kind.POOL
    return Kind.DEPTHWISE if kernel.emitter in (depthwise, integer_depthwise) else kinds.get(kernel.emitter)


def as_image(layer: Kernel) -> Kernel:
    """A layer on a sequence of tokens, as one on an image with one row. Any other stays as it is."""

    def lifted(info: TensorInfo) -> TensorInfo:
        if len(info.shape) != 3:
            return info
        scatter = info.scatter and replace(info.scatter, axes=(info.scatter.axes[0], (), *info.scatter.axes[1:]))
        return replace(info, shape=(info.shape[0], 1, *info.shape[1:]), scatter=scatter)

    problem, epilogue = layer.problem, layer.epilogue
    if kind_of(layer) not in (Kind.GEMM, Kind.NORM) or len(problem.output.shape) != 3:
        return layer
    if any(info.order and len(info.shape) == 3 for info in layer.arguments):
        return layer
    return replace(
        layer,
        problem=replace(problem, inputs=tuple(map(lifted, problem.inputs)), output=lifted(problem.output)),
        operands=tuple((name, lifted(info)) for name, info in layer.operands),
        epilogue=replace(
            epilogue, inputs=tuple(map(lifted, epilogue.inputs)), outputs=tuple(map(lifted, epilogue.outputs))
        ),
    )


def axes_of(layer: Kernel) -> tuple[Axis, ...]:
    """A layer with no window reads the pixel that it writes."""
    if layer.problem.op is None or isinstance(layer.problem.op, MatMul | Reduce | LayerNorm):
        shape = (layer.problem.inputs or (layer.problem.output,))[0].shape
        return tuple(Axis(size, size, 1, 1, 1, 0, 0) for size in shape[1:3])
    return window_axes(layer.problem)


class Chain(NamedTuple):
    """Some consecutive layers that are to be one kernel."""

    layers: range
    config: Config
    layer_configs: tuple[Config, ...]  # each layer's config within the chain
    more_work: float = 0  # on a GPU, estimated cycles beyond those of the layers apart
    more_launches: int = 0


class Run(NamedTuple):
    """Layers of which each could be in one kernel with the next."""

    layers: Sequence[Kernel]
    forced: Sequence[bool | None]  # for each link, what a tuning record says
    summed_items: int = 0  # if it starts with a sum: how many items that has to add up
    continues: bool = False  # if it ends with a sum: whether another run starts with that


def outer_inputs(layer: Kernel, nth: int) -> tuple[TensorInfo, ...]:
    return layer.arguments[nth > 0 : -len(layer.epilogue.outputs)]


def chained(emitter: Emitter, layers: Sequence[Kernel], config: Config, stores_summed: bool) -> Kernel:
    """One kernel for these, of which each but the first reads the output of the one before as its first operand.

    With `stores_summed`, its first output is the tensor that the last layer sums.
    """
    infos = [info for nth, layer in enumerate(layers) for info in outer_inputs(layer, nth)]
    operands = tuple((f"operand{nth}", info) for nth, info in enumerate(infos))
    outputs = tuple(x for layer in layers[-1 - stores_summed :] for x in layer.epilogue.outputs)
    names = [
        "sum" if kind_of(x) is Kind.SUM else x.label.removesuffix("_conv2d").rpartition("conv2d_")[2] for x in layers
    ]
    label, flops = "_".join(["chain", *names])[:64], sum(layer.flops for layer in layers)
    return Kernel(label, emitter, layers[-1].problem, operands, Epilogue(outputs), (config, *layers), flops)


def inputs_by_layer(layers: Sequence[Kernel], operands: Iterable[Argument]) -> list[list[Argument]]:
    remaining = iter(operands)
    return [[next(remaining) for _ in outer_inputs(layer, nth)] for nth, layer in enumerate(layers)]


def emit_layer(
    layer: Kernel, writer: EpilogueWriter, inputs: Sequence[Argument], span: DepthwiseConfig | None = None
) -> None:
    """Emits a conv or a pool with its own emitter. `span` replaces the config of a depthwise conv or a pool."""
    body = pool_by_spans if kind_of(layer) is Kind.POOL else inspect.unwrap(layer.emitter)
    operands = dict(zip(dict(layer.operands), inputs, strict=False))
    with writer.codegen.definitions(layer):
        body(replace(layer, config=span or layer.config), writer.codegen, writer, **operands)
