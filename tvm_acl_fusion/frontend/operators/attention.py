"""The attention operators, in the spelling that the compiler fuses."""

import math

from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.operators.linear import matrix_product
from tvm_acl_fusion.frontend.operators.normalization import softmax
from tvm_acl_fusion.frontend.primitives import matmul, move_axis, positions, reduce, reshape, split, stretched_to
from tvm_acl_fusion.frontend.tensor import Tensor, apply, cast, constant, where
from tvm_acl_fusion.schedules.ops.dims import is_symbolic

_NO_DECODER = "masks by index and past states are not supported"


def _in_heads(x: Tensor, heads: int) -> Tensor:
    """From (batch, tokens, heads × depth) to (batch, heads, tokens, depth)."""
    require(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, f"{heads} heads do not fit {x.shape}")
    return move_axis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _joined(x: Tensor) -> Tensor:
    return reshape(move_axis(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def _scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    return matmul(q * (1 / math.sqrt(q.shape[3]) if scale is None else scale), move_axis(k, 3, 2))


def is_plain(node: OnnxNode) -> bool:
    """Whether `attention` takes it. ONNX's own function takes any, but stores a score for each query and key."""
    q, k, v, mask = (node.optional(index) for index in range(4))
    assert q and k and v
    has_extras = (
        any(node.inputs[4:]) or any(node.wanted[1:]) or node["softcap"] or "softmax_precision" in node.attributes
    )
    has_window = any(node.get(f"{side}_window_size", -1) != -1 for side in ("left", "right"))
    same_heads = q.shape[1] == k.shape[1] if q.rank == 4 else node.get("q_num_heads") == node.get("kv_num_heads")
    has_whole_mask = not mask or (mask.shape[-1:] == k.shape[-2:-1] and mask.dtype in ("bool", q.dtype))
    is_regular = q.rank == k.rank == v.rank > 2 and q.dtype == v.dtype and not is_symbolic(q.shape[-1])
    return is_regular and same_heads and has_whole_mask and not (has_extras or has_window)


def attention(node: OnnxNode) -> Tensor:
    parts, mask = [node.input(index) for index in range(3)], node.optional(3)
    q, k, v = (_in_heads(x, node.get("q_num_heads", 0)) if x.rank == 3 else x for x in parts)
    scores, zero = _scores(q, k, node.get("scale")), constant(0, q.dtype)
    bias = where(mask, zero, -math.inf) if mask and mask.dtype == "bool" else mask
    if bias:
        scores, bias = stretched_to(scores, bias, f"a mask of shape {bias.shape} does not fit {scores.shape}")
    if node["is_causal"]:
        causal = where(positions(scores.shape, 2, "int32") < positions(scores.shape, 3, "int32"), -math.inf, zero)
        bias = bias + causal if bias else causal
    if mask and bias:  # a row that is masked whole gives zeros
        is_masked = apply("equal", reduce("max", bias, [bias.rank - 1]), -math.inf)
        y = matmul(softmax(where(is_masked, zero, scores + bias), 3), v) * where(is_masked, zero, 1)
    else:
        y = matmul(softmax(scores + bias if bias else scores, 3), v)
    return _joined(y) if parts[0].rank == 3 else y


def _multi_head(node: OnnxNode, parts: list[Tensor]) -> Tensor:
    (q, k, v), bias = (_in_heads(x, node["num_heads"]) for x in parts), node.optional(5)
    scores = _scores(q, k, node.get("scale") or None)
    return _joined(matmul(softmax(scores + cast(bias, q.dtype) if bias else scores, 3), v))


def projected_attention(node: OnnxNode) -> Tensor:
    """ONNX Runtime's Attention."""
    require(not (node.optional(3) or node.optional(4)), _NO_DECODER)
    projected, bias = matrix_product(node.input(0), node.input(1)), node.optional(2)
    widths = node.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    return _multi_head(node, split(projected + bias if bias else projected, widths, projected.rank - 1))


def multi_head_attention(node: OnnxNode) -> Tensor:
    require(not node.optional(4), _NO_DECODER)
    parts, bias = [node.input(index) for index in range(3)], node.optional(3)
    if bias:
        parts = list(map(Tensor.__add__, parts, split(bias, [x.shape[-1] for x in parts], 0)))
    return _multi_head(node, parts)
