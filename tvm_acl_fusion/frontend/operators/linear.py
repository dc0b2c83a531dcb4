"""Matrix products."""

import math
import re
from collections import Counter

import numpy as np

from tvm_acl_fusion.frontend import dtypes, quantized
from tvm_acl_fusion.frontend.limits import require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.primitives import (
    broadcast,
    matmul,
    reduce,
    reshape,
    stretched_to,
    take,
    transpose,
)
from tvm_acl_fusion.frontend.tensor import Tensor, broadcast_size


def _scaled(x: Tensor, factor: float) -> Tensor:
    require(x.dtype in dtypes.FLOATS or factor.is_integer(), f"integers cannot be scaled by {factor}")
    return x if factor == 1 else quantized.times(x, factor)


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    return quantized.product(matmul, a, b, -1, -1)


def gemm(node: OnnxNode) -> Tensor:
    a, b, addend = node.input(0), node.input(1), node.optional(2)
    require(b.rank == 2 and (a.rank == 2 or node.version >= 29), f"it multiplies matrices, not {a.shape} by {b.shape}")
    a = quantized.transposed(a, (*range(a.rank - 2), a.rank - 1, a.rank - 2)) if node["transA"] and a.rank > 1 else a
    b = quantized.transposed(b, (1, 0)) if node["transB"] else b
    y = _scaled(matrix_product(a, b), node["alpha"])
    if addend is None or node["beta"] == 0:
        return y
    y, addend = stretched_to(y, addend, f"an addend of shape {addend.shape} does not broadcast to {y.shape}")
    return quantized.add(y, _scaled(addend, node["beta"]))


def _labels(term: str, ellipsis_rank: int) -> list[str]:
    """One label an axis. Those of an ellipsis are numbered from its end, as broadcasting aligns them."""
    before, dots, after = term.partition("...")
    return [*before, *(f".{axis}" for axis in range(ellipsis_rank)[::-1] if dots), *after]


def _arranged(x: Tensor, labels: list[str], *groups: list[str]) -> Tensor:
    """`x` with one axis for each group of labels."""
    sizes = [math.prod(x.shape[labels.index(label)] for label in group) for group in groups]
    return reshape(transpose(x, [labels.index(label) for group in groups for label in group]), sizes)


def _simplified(x: Tensor, labels: list[str], needed: set[str]) -> tuple[Tensor, list[str]]:
    """Takes the diagonal of a repeated label, and sums over those that are not needed."""
    distinct = list(dict.fromkeys(labels))
    if distinct != labels:
        grid = np.indices([x.shape[labels.index(label)] for label in distinct], sparse=True)
        x = take(reshape(x, [x.size]), np.ravel_multi_index([grid[distinct.index(k)] for k in labels], x.shape), 0)
    summed = [axis for axis, label in enumerate(distinct) if label not in needed]
    return reduce("sum", x, summed, keepdims=False), [label for label in distinct if label in needed]


def einsum(node: OnnxNode) -> Tensor:
    """As a chain of batched matrix products."""
    sources, arrow, target = node["equation"].replace(" ", "").partition("->")
    terms = sources.split(",")
    valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, target))
    require(valid and len(terms) == len(node.inputs), f"the equation {node['equation']!r} is invalid")
    operands = [(x, _labels(term, x.rank - len(term) + 3)) for x, term in zip(node.tensors, terms, strict=True)]
    require(all(x.rank == len(labels) for x, labels in operands), "the equation does not fit the inputs' ranks")
    sizes: dict[str, int] = {}
    for x, labels in operands:
        sizes |= {label: size for label, size in zip(labels, x.shape, strict=True) if label not in sizes}
        sizes |= {label: broadcast_size([sizes[label], size]) for label, size in zip(labels, x.shape, strict=True)}
    if not arrow:
        target = "..." + "".join(sorted(k for k, count in Counter(sources).items() if count == 1 and k.isalpha()))
    result = _labels(target, sum(label.startswith(".") for label in sizes))
    operands = [(broadcast(x, [sizes[label] for label in labels]), labels) for x, labels in operands]

    (a, left), *others = operands
    for index, (b, right) in enumerate(others, 1):
        later = set(result).union(*(labels for _, labels in others[index:]))
        a, left = _simplified(a, left, later.union(right))
        b, right = _simplified(b, right, later.union(left))
        batch = [label for label in left if label in right and label in later]
        inner = [label for label in left if label in right and label not in later]
        rows, columns = [k for k in left if k not in right], [k for k in right if k not in left]
        product = matmul(_arranged(a, left, batch, rows, inner), _arranged(b, right, batch, inner, columns))
        left = batch + rows + columns
        a = reshape(product, [sizes[label] for label in left])
    a, left = _simplified(a, left, set(result))
    return transpose(a, [left.index(label) for label in result])
