"""Sequences of tensors whose length is known at import. They exist only there."""

from collections.abc import Iterable

from tvm_acl_fusion.frontend import dtypes, primitives
from tvm_acl_fusion.frontend.limits import MAX_NODES, require
from tvm_acl_fusion.frontend.node import OnnxNode
from tvm_acl_fusion.frontend.tensor import Tensor, constant


def _sequence(items: Iterable[Tensor], dtype: str) -> Tensor:
    sequence = Tensor((), dtype, items=tuple(items))
    require(all(x.dtype == dtype for x in sequence.items or ()), f"the tensors of its sequence must all be {dtype}")
    return sequence


def _items(node: OnnxNode) -> list[Tensor]:
    return list(node.input().items or ())


def _position(node: OnnxNode, index: int, last: int) -> int:
    """`last` is the highest position, and the default."""
    (position,), length = node.values(index) or [last], len(_items(node))
    require(-length <= position <= last and last >= 0, f"position {position} is out of range for {length} tensors")
    return int(position + length * (position < 0))


def empty(node: OnnxNode) -> Tensor:
    return _sequence((), dtypes.from_code(node.get("dtype", dtypes.CODES["float32"])))


def construct(node: OnnxNode) -> Tensor:
    return _sequence(node.tensors, node.input().dtype)


def length(node: OnnxNode) -> Tensor:
    return constant(len(_items(node)), "int64")


def at(node: OnnxNode) -> Tensor:
    return _items(node)[_position(node, 1, len(_items(node)) - 1)]


def insert(node: OnnxNode) -> Tensor:
    items = _items(node)
    items.insert(_position(node, 2, len(items)), node.input(1))
    return _sequence(items, node.input().dtype)


def erase(node: OnnxNode) -> Tensor:
    items = _items(node)
    del items[_position(node, 1, len(items) - 1)]
    return _sequence(items, node.input().dtype)


def split(node: OnnxNode) -> Tensor:
    x, given = node.input(), node.optional(1)
    axis, lengths = x.axis(node["axis"]), node.sizes(1) if given else [1]
    if not (given and given.rank):
        (part,), total = map(int, lengths or ()), int(x.shape[axis])
        require(part > 0 and total <= MAX_NODES * part, f"it cannot split {total} into parts of {part}")
        lengths = [min(part, total - start) for start in range(0, total, part)]
    parts = primitives.split(x, lengths or [], axis)
    if not (given or node["keepdims"]):
        parts = [primitives.item(part, 0, axis) for part in parts]
    return _sequence(parts, x.dtype)


def concat(node: OnnxNode) -> Tensor:
    require(items := _items(node), "its sequence is empty")
    join = primitives.stack if node["new_axis"] else primitives.concat
    return join(items, items[0].axis(node["axis"], node["new_axis"]))
