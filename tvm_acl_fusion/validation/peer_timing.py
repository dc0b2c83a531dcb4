"""Times a model in ONNX Runtime beside ours."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tvm_acl_fusion.runtime.metrics import latency
from tvm_acl_fusion.validation.oracle import Oracle

_ROUNDS, _SECONDS = 3, 0.15


class PeerTiming(NamedTuple):
    seconds: float
    threads: int
    ratio: float  # its time over ours


def time_onnx_runtime(model: Any, feeds: Mapping[str, Any], threads: int, ours: Callable[[], object]) -> PeerTiming:
    """The engines take turns, so that a change in load affects both alike."""
    peer = Oracle(model, optimised=True, threads=threads)
    peer.run([], feeds)
    rounds = [(latency(ours, _SECONDS), latency(lambda: peer.run([], feeds), _SECONDS)) for _ in range(_ROUNDS)]
    return PeerTiming(statistics.median(x for _, x in rounds), threads, statistics.median(x / own for own, x in rounds))
