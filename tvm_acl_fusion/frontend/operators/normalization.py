"""Normalisations and the softmax family."""

import functools
import math
from collections.abc import Callable, Sequence

from tvm import relax

from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import Converter, OnnxNode
from tvm_acl_fusion.frontend.operators.elementwise import absolute, log1p, power, reciprocal
from tvm_acl_fusion.frontend.operators.reduction import position_of
from tvm_acl_fusion.frontend.operators.shapes import as_matrix
from tvm_acl_fusion.frontend.primitives import (
    Run,
    along,
    broadcast,
    pad,
    positions,
    reduce,
    replaced,
    reshape,
    select,
    stretched_to,
)
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, constant, derive, full, where, with_sizes
from tvm_acl_fusion.schedules.ops.dims import is_symbolic

_LONGEST_LRN = 1024  # channels in the window; networks use about five


def _with_channels(x: Tensor, parameter: Tensor) -> Tensor:
    """A free number of channels must be that of the parameters."""
    if x.rank > 1 and is_symbolic(x.shape[1]) and parameter.rank == 1:
        return with_sizes(x, replaced(x.shape, 1, parameter.size), f"its input must have {parameter.size} channels")
    return x


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    require(parameter.shape == x.shape[1:2], f"a parameter of shape {parameter.shape} does not fit {x.shape}")
    return along(cast(parameter, x.dtype), 1, x.rank)


def batch_norm(node: OnnxNode) -> list[Tensor]:
    x, *parameters = node.tensors
    is_training = node.get("training_mode")
    require(is_training or not any(node.wanted[1:]), "training mode is not supported; export the model for inference")
    x = _with_channels(x, parameters[0])
    image = reshape(x, (x.size, 1)) if x.rank == 1 else x
    gain, bias, mean, variance = (_per_channel(parameter, image) for parameter in parameters)
    if not is_training:
        scale = gain / apply("sqrt", variance + node["epsilon"])
        return [reshape(image * scale + (bias - mean * scale), x.shape)]
    axes = [axis for axis in range(image.rank) if axis > 1 or (axis == 0 and image.shape[0] != 1)]
    standard, own_mean, _ = _standardize(image, axes, node["epsilon"])
    own = own_mean, reduce("mean", (image - own_mean) * (image - own_mean), axes)
    running = [
        old * node["momentum"] + new * (1 - node["momentum"]) for old, new in zip((mean, variance), own, strict=True)
    ]
    results = [cast(reshape(new, old.shape), old.dtype) for new, old in zip(running, parameters[2:], strict=True)]
    return [reshape(standard * gain + bias, x.shape), *results]


def _standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1, its mean, and the inverse of its deviation."""
    mean = reduce("mean", x, axes)
    centered = x - mean
    inverse = reciprocal(apply("sqrt", reduce("mean", centered * centered, axes) + epsilon))
    return centered * inverse, mean, inverse


def instance_norm(x: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    require(x.rank >= 3, f"its input of shape {x.shape} has no spatial axis")
    x = _with_channels(x, gain)
    y, gain, bias = _standardize(x, range(2, x.rank), epsilon)[0], _per_channel(gain, x), _per_channel(bias, x)
    # PyTorch exports a group norm as an instance norm with such parameters, between two reshapes.
    is_identity = gain.array is not None and bias.array is not None and (gain.array == 1).all() and not bias.array.any()
    return y if is_identity else y * gain + bias


def group_norm(node: OnnxNode) -> Tensor:
    (x, gain, bias), groups = node.tensors, node["num_groups"]
    require(x.rank >= 2 and groups > 0 and x.shape[1] % groups == 0, f"{groups} groups do not fit {x.shape}")
    grouped = reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    y = _standardize(grouped, [2], node["epsilon"])[0]
    if node.version >= 21:  # Before that, the parameters were per group.
        y = reshape(y, x.shape)
    return reshape(y * _per_channel(gain, y) + _per_channel(bias, y), x.shape)


def layer_norm(node: OnnxNode) -> list[Tensor]:
    x, gain, epsilon = node.input(0), node.input(1), node["epsilon"]
    bias = node.optional(2) or full((), 0, x.dtype)
    x, gain = stretched_to(x, gain, reason := f"its parameters do not fit {x.shape}")
    x, bias = stretched_to(x, bias, reason)
    axis = x.axis(node["axis"])
    standard, mean, inverse = _standardize(x, range(axis, x.rank), epsilon)
    if x.is_fusable and axis == x.rank - 1 and gain.rank <= 1 and bias.rank <= 1:
        inputs = [x, broadcast(gain, x.shape[-1:]), broadcast(bias, x.shape[-1:])]
        y = derive(lambda *values: relax.op.nn.layer_norm(*values, [axis], epsilon), inputs, x.shape)
    else:
        y = standard * gain + bias
    return [y, cast(mean, "float32"), cast(inverse, "float32")]


def rms_norm(node: OnnxNode) -> Tensor:
    x, gain = node.tensors
    x, gain = stretched_to(x, gain, f"its scale does not fit {x.shape}")
    square = reduce("mean", x * x, range(x.axis(node["axis"]), x.rank))
    return cast(x / apply("sqrt", square + node["epsilon"]), gain.dtype) * gain


def lp_norm(x: Tensor, axis: int, p: int) -> Tensor:
    total = reduce("sum", absolute(x) if p == 1 else x * x, [x.axis(axis)])
    norm = total if p == 1 else apply("sqrt", total)
    return where(apply("equal", norm, 0), 0, x / norm)


def local_response_norm(x: Tensor, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    require(x.rank >= 3 and size > 0, "it needs an input with a spatial axis and a positive size")
    require(size <= _LONGEST_LRN, f"its size may be at most {_LONGEST_LRN}")
    # A sum of slices, because that is one kernel in any layout.
    squares = pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)])
    total = functools.reduce(Tensor.__add__, (select(squares, {1: Run(i, x.shape[1])}) for i in range(size)))
    return x / power(total * (alpha / size) + bias, constant(beta, x.dtype))


def over_axis(function: Callable[[Tensor, int], Tensor]) -> Converter:
    """An operator of the softmax family. Before opset 13 it covered all the axes from `axis` on."""

    def convert(node: OnnxNode) -> Tensor:
        x = node.input()
        axis = x.axis(node["axis"])
        if node.version >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
            return function(x, axis)
        return reshape(function(as_matrix(x, axis), 1), x.shape)

    return convert


def softmax(x: Tensor, axis: int) -> Tensor:
    return derive(lambda value: relax.op.nn.softmax(value, axis), [x], x.shape)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - reduce("max", x, [axis])
    # The largest term is exactly 1. Leaving it out of the sum keeps the digits of a probability near 1.
    is_peak = apply("equal", shifted, 0)
    ties = reduce("sum", cast(is_peak, x.dtype), [axis]) - 1
    return shifted - log1p(reduce("sum", where(is_peak, 0, apply("exp", shifted)), [axis]) + ties)


def hardmax(x: Tensor, axis: int) -> Tensor:
    return cast(apply("equal", positions(x.shape, axis), position_of("max", x, axis)), x.dtype)
