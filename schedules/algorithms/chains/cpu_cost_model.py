"""Decides which layers share a kernel on a CPU: those between which a tensor would not stay in the L2 cache."""

from collections.abc import Sequence

from tvm_acl_fusion.schedules.algorithms.chains.cpu import halo, scratch_bytes
from tvm_acl_fusion.schedules.algorithms.chains.layers import Chain, Kind, Run, kind_of
from tvm_acl_fusion.schedules.algorithms.reduce import Chunks
from tvm_acl_fusion.schedules.codegen.contraction import contraction_of
from tvm_acl_fusion.schedules.ops import Declined, MatMul, typical
from tvm_acl_fusion.schedules.ops.kernel import Kernel
from tvm_acl_fusion.schedules.ops.targets import CpuTarget

FUSED = "its input would not stay in the L2 cache"
_MOST_LAYERS = 8


def _has_bands(layer: Kernel) -> bool:
    if isinstance(layer.problem.op, MatMul) and contraction_of(layer.problem).groups != 1:
        return False
    is_legal = kind_of(layer) not in (None, Kind.NORM) and "zero_row" not in dict(layer.operands)
    return is_legal and len(layer.problem.output.shape) == 4


def check_link(producer: Kernel, consumer: Kernel, target: CpuTarget) -> Declined | None:
    if kind_of(producer) is Kind.SUM:
        return Declined("its input is one pixel, and a call costs a CPU next to nothing")
    is_legal = _has_bands(producer) and _has_bands(consumer)
    return None if is_legal else Declined("one of the two kernels cannot compute a band of rows")


def _check_gain(layers: Sequence[Kernel], nbytes: int, target: CpuTarget) -> Declined | None:
    """For a chain whose new link is a tensor of so many bytes."""
    l2_bytes = target.core.l2_bytes
    if nbytes <= l2_bytes * 5 // 4:
        return Declined("most of its input stays in the L2 cache anyway")
    if any(
        kind_of(x) is Kind.POOL and x.problem.op.name == "max_pool2d" and x.problem.inputs[0].quantization
        for x in layers
        if x.problem.op
    ):
        return Declined("a max pool alone compares whole vectors of bytes, and in a chain it would convert each pixel")
    if sum(halo(layer) > 0 for layer in layers[1:]) > 1:
        return Declined("the chain has a halo already, and each thread would compute two again")
    weights = sum(info.nbytes for layer in layers for name, info in layer.operands if name == "weights")
    if scratch_bytes(layers, 1) + weights > l2_bytes * 3 // 4:
        return Declined("the chain's weights and one band would not fit the L2 cache")
    return None


def _chain(run: Run, span: range, target: CpuTarget) -> Chain:
    """Its config is the number of rows in a band. A sum gives a partial sum for each row."""
    layers = run.layers[span.start : span.stop]
    shape = layers[-1 - (kind_of(layers[-1]) is Kind.SUM)].problem.output.shape
    fitting = (x for x in range(1, typical(shape[1]) + 1) if scratch_bytes(layers, x) <= target.core.l2_bytes // 4)
    configs = tuple(Chunks(shape[1]) if kind_of(layer) is Kind.SUM else layer.config for layer in layers)
    return Chain(span, max(fitting, default=1), configs)


def partition(run: Run, target: CpuTarget, launch_price: float) -> tuple[list[Chain], list[Declined | None]]:
    """Links layers across the largest tensors first. Returns the chains, and for each link why it is not made."""
    sizes = [layer.operands[0][1].nbytes for layer in run.layers[1:]]
    spans = [range(nth, nth + 1) for nth in range(len(run.layers))]  # the chain of each layer
    reasons: list[Declined | None] = [None] * len(sizes)
    for nth in sorted(range(len(sizes)), key=lambda nth: (not run.forced[nth], -sizes[nth])):
        joined = range(spans[nth].start, spans[nth + 1].stop)
        if run.forced[nth] is False or len(joined) > _MOST_LAYERS:
            reasons[nth] = Declined(f"a chain has at most {_MOST_LAYERS} layers")
        elif not run.forced[nth]:
            reasons[nth] = _check_gain(run.layers[joined.start : joined.stop], sizes[nth], target)
        if not reasons[nth]:
            spans[joined.start : joined.stop] = [joined] * len(joined)
    return [_chain(run, span, target) for span in dict.fromkeys(spans) if len(span) > 1], reasons
