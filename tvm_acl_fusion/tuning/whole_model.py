"""Times whole models on a device, by turns, so that a change in its load or its clock hits all alike."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_acl_fusion.measuring import random_inputs
from tvm_acl_fusion.rpc.link import Link
from tvm_acl_fusion.rpc.remote import RemoteModel
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.tuning.layers import Layer, layer_seconds

_TURNS = 3  # of the profile; the latency gets five times as many
_MOST_RUNS = 2000


@dataclass(frozen=True)
class Timing:
    seconds: float
    layers: list[float]  # the seconds of each
    launch_seconds: float  # what a run takes beside its kernels, for each kernel
    outputs: Mapping[str, np.ndarray]


def time_models(
    link: Link,
    models: Sequence[CompiledModel],
    layers: Sequence[Layer],
    device: int | str | None,
    threads: int | None,
    seconds: float,
) -> list[Timing]:
    """Runs each for about `seconds`, and a slow one as often as a median needs."""
    loaded = [RemoteModel(link, model, device, threads, slot=str(place)) for place, model in enumerate(models)]
    feeds = random_inputs(models[0].signature.inputs)
    outputs = [model.run(feeds) for model in loaded]
    once = loaded[0].latency(0)
    seconds = min(seconds, _MOST_RUNS * once)
    runs = int(seconds / 2 / once)
    turns = min(max(runs // 2, _TURNS), 5 * _TURNS)
    latencies = [[model.latency(seconds / 2 / turns) for model in loaded] for _ in range(turns)]
    profiles = [[model.profile(min(runs // _TURNS + 1, 30)) for model in loaded] for _ in range(_TURNS)]
    first = statistics.median(turn[0] for turn in latencies)
    timings = []
    for place, model in enumerate(models):
        latency = first * statistics.median(turn[place] / turn[0] for turn in latencies)
        by_layer = np.min([layer_seconds(layers, model.plan, turn[place]) for turn in profiles], 0)
        busy = statistics.median(sum(kernel.seconds for kernel in turn[place]) for turn in profiles)
        launch_seconds = max(latency - busy, 0) / max(len(profiles[0][place]), 1)
        timings.append(Timing(latency, by_layer.tolist(), launch_seconds, outputs[place]))
    return timings
