"""What the front end accepts at most, and how its parts decline the rest."""

import math
from collections.abc import Sequence

MAX_ELEMENTS = 2**31 - 1  # kernels index in int32
MAX_RANK = 16
MAX_NODES = 100_000  # after functions are inlined and loops unrolled
MAX_NESTING = 32  # of functions and subgraphs
MAX_COMPARISONS = 2**33  # of a TopK or scatter at run time, which compare all pairs
OLDEST_OPSET = 7
NEWEST_OPSET = 29


class Refusal(Exception):
    """Why a node cannot be converted. The importer adds the node's name and raises `ModelError`."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def limit_comparisons(count: int) -> None:
    require(count <= MAX_COMPARISONS, f"it needs {count:,} comparisons, past the limit of {MAX_COMPARISONS:,}")


def checked_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    """`sizes` as Python integers, if a tensor may have that shape."""
    shape = tuple(int(size) for size in sizes)
    if len(shape) > MAX_RANK:
        raise Refusal(f"a tensor of rank {len(shape)} is past the limit of {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise Refusal(f"the shape {shape} has a negative size")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise Refusal(f"a tensor of shape {shape} is past the limit of {MAX_ELEMENTS:,} elements")
    return shape
