"""Generates random inputs, and measures latency and numerical error."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.runtime.loaded import LoadedModel
from tvm_acl_fusion.runtime.signature import TensorSpec


def random_inputs(specs: Sequence[TensorSpec], seed: int = 0) -> dict[str, np.ndarray]:
    """Returns seeded inputs of typical shapes: normal floats, and 0 or 1 for other types, which may be indices."""
    generator, feeds = np.random.default_rng(seed), {}
    for spec in specs:
        shape: Any = spec.shape if spec.is_static else spec.typical
        if shape is None:
            raise InputError(f"the input {spec.name!r} has free dimensions; give --inputs or --shape")
        values = generator.standard_normal(shape) if spec.dtype.startswith("float") else generator.integers(0, 2, shape)
        feeds[spec.name] = np.asarray(values, spec.dtype)
    return feeds


def latency(run: Callable[[], object], seconds: float = 0.5) -> float:
    """Returns the median time of the runs that fit in `seconds`."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or (time.perf_counter() < deadline and len(times) < 1000):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def describe_device(model: LoadedModel) -> str:
    executor = model.executor
    return executor.device_name + ("" if executor.is_gpu else f" with {executor.threads} thread(s)")


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference over the largest output. Integers, NaN and infinities must match exactly."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return np.inf
    inexact = np.isfinite(expected) & np.isfinite(actual) & (expected.dtype.kind == "f")
    if not np.array_equal(actual[~inexact], expected[~inexact], equal_nan=True):
        return np.inf
    actual, expected = actual[inexact].astype(np.float64), expected[inexact].astype(np.float64)
    difference, largest = np.abs(actual - expected).max(initial=0), np.abs(expected).max(initial=0)
    return float(difference / largest if largest else np.inf if difference else 0)
