"""Random tensors, from a hash of each element's position and of a key."""

import math
from typing import Any

import numpy as np
from tvm import te, tirx

from tvm_acl_fusion.frontend import dtypes
from tvm_acl_fusion.frontend.dynamic import on_host
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.elementwise import convert_type
from tvm_acl_fusion.frontend.primitives import reshape
from tvm_acl_fusion.frontend.sizes import checked_shape
from tvm_acl_fusion.frontend.tensor import Tensor, apply, compute, constant
from tvm_acl_fusion.schedules.host.scans import random_words

_WORDS = 4  # of a key: two for each of two streams
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # of the hash lowbias32
_BITS = 23  # with a half added, a float32 holds so many exactly


def _key(node: OnnxNode) -> Tensor:
    """With a seed, every run gives the same values, as in ONNX's evaluator."""
    if "seed" in node.attributes:
        return constant(np.random.SeedSequence(int(np.float32(node["seed"]).view("uint32"))).generate_state(_WORDS))
    return on_host(random_words(), [], ((_WORDS,), "uint32"))[0]


def _uniform(node: OnnxNode, key: Tensor, stream: int) -> Tensor:
    """Strictly between 0 and 1."""
    shape = checked_shape(node["shape"]) if "shape" in node.attributes else node.input().shape

    def word(value: int) -> Any:
        return tirx.const(value, "uint32")

    def element(index: Any, words: te.Tensor) -> Any:
        x = index[0].astype("uint32")
        for nth in (2 * stream, 2 * stream + 1):
            x ^= words[nth]
            for shift, multiplier in zip((16, 15), _MULTIPLIERS, strict=True):
                x = (x ^ (x >> word(shift))) * word(multiplier)
        return ((x >> word(32 - _BITS)).astype("float32") + 0.5) * 2.0**-_BITS

    return reshape(compute("uniform", element, [key], [math.prod(shape)], "float32"), shape)


def _typed(node: OnnxNode, x: Tensor) -> Tensor:
    return convert_type(x, dtypes.from_code(node.get("dtype") or dtypes.CODES[node.input().dtype], dtypes.FLOATS))


def uniform(node: OnnxNode) -> Tensor:
    return _typed(node, _uniform(node, _key(node), 0) * (node["high"] - node["low"]) + node["low"])


def normal(node: OnnxNode) -> Tensor:
    """By the Box-Muller transform."""
    key = _key(node)
    radius = apply("sqrt", apply("log", _uniform(node, key, 0)) * -2)
    return _typed(node, radius * apply("cos", _uniform(node, key, 1) * math.tau) * node["scale"] + node["mean"])
