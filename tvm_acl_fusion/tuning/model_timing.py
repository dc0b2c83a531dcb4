"""Times whole models on a device in interleaved rounds, so that a change in load or clock affects all alike."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from tvm_acl_fusion.rpc.connection import Connection
from tvm_acl_fusion.rpc.remote import RemoteModel
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.metrics import random_inputs
from tvm_acl_fusion.tuning.task import TuningTask, group_seconds, task_seconds

_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_MAX_RUNS = 2000


@dataclass(frozen=True)
class ModelTiming:
    seconds: float
    tasks: dict[TuningTask, float]  # the seconds of each
    launch_seconds: float  # a run's overhead per kernel
    outputs: Mapping[str, np.ndarray]
    groups: Sequence[float] = ()  # the seconds of each group of the plan
    noise: float = 0  # the uncertainty of its ratio to the first model that was timed with it
    task_noise: Mapping[TuningTask, float] = field(default_factory=dict)


def _paired(samples: ArrayLike) -> np.ndarray:
    """Reduces times by round and model to one per model: the first model's median times the median ratio to it."""
    times = np.asarray(samples)
    first = np.maximum(times[:, :1], 1e-12)  # a task that no run needs takes no time
    return np.asarray(np.median(first, 0) * np.median(times / first, 0))


def _noise(samples: ArrayLike) -> np.ndarray:
    """Two standard errors of the ratios that `_paired` takes, relative to them. A median's is 1.25 times a mean's."""
    times = np.maximum(np.asarray(samples), 1e-12)
    return np.asarray(2.5 * np.log(times / times[:, :1]).std(0, ddof=1) / np.sqrt(len(times)))


def _unchecked(model: CompiledModel) -> CompiledModel:
    """Removes the run-time checks, which random indices or divisors may fail. That changes no timing."""
    return replace(model, signature=replace(model.signature, checks=()))


def time_models(
    connection: Connection,
    models: Sequence[CompiledModel],
    tasks: Sequence[TuningTask],
    device: int | str | None,
    threads: int | None,
    seconds: float,
) -> list[ModelTiming]:
    """Runs each model for about `seconds`, and a slow one as often as a median needs."""
    loaded = [RemoteModel(connection, _unchecked(model), device, threads, str(i)) for i, model in enumerate(models)]
    feeds = random_inputs(models[0].signature.inputs)
    outputs = [model.run(feeds) for model in loaded]
    once = loaded[0].latency(0)
    seconds = min(seconds, _MAX_RUNS * once)
    runs = int(seconds / 2 / once)
    rounds = min(max(runs // 2, _MIN_ROUNDS), _MAX_ROUNDS)
    latencies = [[model.latency(seconds / 2 / rounds) for model in loaded] for _ in range(rounds)]
    profiles = [[model.profile(min(runs // rounds + 1, 10)) for model in loaded] for _ in range(rounds)]
    samples = [[group_seconds(model.plan, row[i]) for i, model in enumerate(models)] for row in profiles]
    task_samples = [[task_seconds(tasks, x) for x in row] for row in samples]
    by_task, by_group = _paired(task_samples), _paired(samples)
    timings = []
    for i, latency in enumerate(_paired(latencies).tolist()):
        busy = statistics.median(sum(kernel.seconds for kernel in row[i]) for row in profiles)
        launch_seconds = max(latency - busy, 0) / max(len(profiles[0][i]), 1)
        task_times = dict(zip(tasks, by_task[i].tolist(), strict=True))
        noise = float(_noise(latencies)[i]), dict(zip(tasks, _noise(task_samples)[i].tolist(), strict=True))
        timings.append(ModelTiming(latency, task_times, launch_seconds, outputs[i], by_group[i].tolist(), *noise))
    return timings
