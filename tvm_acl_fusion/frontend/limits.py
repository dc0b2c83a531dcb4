"""What the front end accepts at most, and how its parts decline the rest."""

MAX_ELEMENTS = 2**31 - 1  # kernels index in int32
MAX_RANK = 16
MAX_NODES = 100_000  # after functions are inlined and loops unrolled
MAX_NESTING = 32  # of functions and subgraphs
MAX_ENTRIES = 64  # of a tensor whose elements are symbolic sizes
OLDEST_OPSET = 7
NEWEST_OPSET = 29


class Refusal(Exception):
    """Why a node cannot be converted. The importer adds the node's name and raises `ModelError`."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)
