"""Checks the candidates of one tuning task on the device, and times them against the incumbent, the best so far.

Inside a model a layer finds its weights cold, because the rest of the model has passed through the caches since
their last use, and its activations warm. So each round first reads as much memory as the model does. Each candidate
then runs twice, on two copies of its weights, and only the second run is timed.
"""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_acl_fusion.hardware.cores import usable_cores
from tvm_acl_fusion.precision import LIMITS, buffer_dtype
from tvm_acl_fusion.runtime import ffi, tensors
from tvm_acl_fusion.runtime.library import open_library
from tvm_acl_fusion.runtime.metrics import relative_error
from tvm_acl_fusion.runtime.threads import caller, thread_count

_WIN_RATIO = 0.99  # a candidate must take less than this share of the incumbent's time to beat it
_SHORTLIST_RATIO = 1.08  # after the first phase, only candidates this close to the fastest are timed further
_PHASE_SECONDS = 1.0  # slow layers get fewer rounds

_ULPS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # relative to the largest value

Calls = list[tuple[Callable[..., object], list[ffi.Tensor]]]

_library = functools.lru_cache(maxsize=64)(open_library)  # the default and the incumbent are in every batch


@dataclass(frozen=True)
class Program:
    """Holds a library and its launches. A launch is a kernel's name, and its scalars and tensors' names."""

    library: bytes
    buffers: Sequence[tuple[str, Sequence[int], str]]  # the name, shape and type of each tensor that it writes
    prepare: Sequence[tuple[str, Sequence[Any]]]
    run: Sequence[tuple[str, Sequence[Any]]]
    tolerance: float = LIMITS["fp32"]  # against the reference, beyond one ULP of an output's type


@dataclass(frozen=True)
class Operand:
    """Describes a tensor that every candidate reads."""

    name: str
    shape: Sequence[int]
    dtype: str
    is_weight: bool
    scale: float = 1  # of its random values
    center: float = 0
    values: np.ndarray | None = None  # if it is not to be random

    def array(self, generator: np.random.Generator) -> np.ndarray:
        if self.values is not None:
            return self.values
        values = np.asarray(generator.standard_normal(self.shape) * self.scale + self.center, np.float32)
        if self.dtype == "bfloat16":
            return np.asarray(values.view(np.uint32) >> 16, np.uint16)
        if self.dtype == "bool":
            return np.asarray(values > 0)
        if "int" in self.dtype:
            low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
            if self.dtype == "int16":  # it holds widened 8-bit values
                low, high = (-255 if self.is_weight else 0), 255
            values = np.clip(np.rint(values), low, high)
        return np.asarray(values, self.dtype)


@dataclass(frozen=True)
class MeasureResult:
    error: str = ""
    seconds: float = 0
    relative: float = 0  # its time over the incumbent's, in the same rounds
    beats_incumbent: bool = False


def _as_float32(buffer: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray((buffer.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else buffer, np.float32)


def error_beyond_one_ulp(actual: np.ndarray, expected: np.ndarray, dtype: str) -> float:
    """Returns the `relative_error` of two buffers, less what one rounding to `dtype` may cause."""
    actual, expected = _as_float32(actual, dtype), _as_float32(expected, dtype)
    if "int" in dtype:  # relative to the range, since the zero point offsets quantised values
        return float(max(np.abs(actual - expected).max() - 1, 0) / max(np.ptp(expected), 1))
    return max(relative_error(actual, expected) - _ULPS.get(dtype, 0), 0)


def _run_calls(calls: Calls) -> None:
    for function, arguments in calls:
        function(*arguments)


class _LoadedProgram:
    """Binds a program to its buffers on the device, with two copies of its weights."""

    def __init__(self, program: Program, inputs: Mapping[str, Any], weights: Sequence[str], device: ffi.Device) -> None:
        library = _library(program.library)
        prepared = {names[-1] for _, names in program.prepare}
        unpacked = {name for _, names in program.run for name in names}.intersection(weights)

        def bind(launches: Sequence[tuple[str, Sequence[Any]]], values: Mapping[str, Any]) -> Calls:
            return [
                (
                    library.get_function(kernel, query_imports=True),
                    [values[x] if isinstance(x, str) else x for x in names],
                )
                for kernel, names in launches
            ]

        self.tolerance = program.tolerance
        buffers = [(name, shape, buffer_dtype(dtype)) for name, shape, dtype in program.buffers]
        # What a kernel fails to write stays NaN.
        self.written = {
            name: tensors.copy_to(device, np.full(shape, np.nan if "float" in dtype else 0, dtype))
            for name, shape, dtype in buffers
            if name not in prepared
        }
        self.copies = []
        for _ in range(2):
            values = {**inputs, **self.written, **{name: ffi.clone(inputs[name], device) for name in unpacked}}
            values |= {name: ffi.empty(shape, dtype, device) for name, shape, dtype in buffers if name in prepared}
            _run_calls(bind(program.prepare, values))
            self.copies.append(bind(program.run, values))
        _run_calls(self.copies[0])


class Measurer:
    """Measures on one device. `cache_flush` reads as much memory as the model; `launch_seconds` is a GPU's overhead."""

    def __init__(self, opencl: int | None, threads: int | None, cache_flush: Program, launch_seconds: float) -> None:
        self._is_gpu, self._launch_seconds = opencl is not None, launch_seconds
        self._device = ffi.device(opencl if self._is_gpu else None)
        self._threads = thread_count(threads)
        self._use_threads()
        self._flush_cache = _LoadedProgram(cache_flush, {}, (), self._device).copies[0]

    def _use_threads(self) -> None:
        if not self._is_gpu:
            caller().use_threads(self._threads)

    def measure(
        self, operands: Sequence[Operand], outputs: Sequence[str], reference: Program, programs: Sequence[Program]
    ) -> list[MeasureResult]:
        """Checks and times the programs. The first is the incumbent; if it is wrong, only its result is returned."""
        self._use_threads()
        generator = np.random.default_rng(0)
        inputs = {x.name: tensors.copy_to(self._device, x.array(generator)) for x in operands}
        weights = [x.name for x in operands if x.is_weight]
        # An OpenCL driver builds a library at its first launch, and builds several at once.
        with ThreadPoolExecutor(usable_cores()) as pool:
            each = pool.map if self._is_gpu else map
            correct, *loaded = each(lambda p: _LoadedProgram(p, inputs, weights, self._device), [reference, *programs])
        expected = {name: tensors.to_numpy(correct.written[name]) for name in outputs}
        types = {name: dtype for name, _, dtype in reference.buffers}

        def check(program: _LoadedProgram) -> str:
            actual = {name: tensors.to_numpy(program.written[name]) for name in outputs}
            error = max(error_beyond_one_ulp(actual[name], expected[name], types[name]) for name in outputs)
            return "" if error <= program.tolerance else f"it gives wrong values (error {error:.1e} of the largest)"

        results = [MeasureResult(check(program)) for program in loaded]
        if results[0].error:
            return results[:1]

        def time_phase(indices: list[int], rounds: int, summary: Callable[[list[float]], float]) -> dict[int, float]:
            times = dict(zip(indices, map(summary, self._sample([loaded[i] for i in indices], rounds)), strict=True))
            for i, seconds in times.items():
                results[i] = MeasureResult("", seconds, seconds / times[0])
            return times

        rough = time_phase([i for i, result in enumerate(results) if not result.error], 5, min)
        cutoff = _SHORTLIST_RATIO * min(rough.values())
        shortlist = [i for i in sorted(rough, key=rough.__getitem__) if i != 0 and rough[i] < cutoff]
        precise = time_phase([0, *shortlist[:4]], 11, statistics.median)
        if (best := min(precise, key=precise.__getitem__)) != 0:
            # The minimum of many noisy times is biased low, so the best is timed again on new samples.
            time_phase([0, best], 25, statistics.median)
            # It is checked again too, because those runs may have exposed a data race.
            is_faster = results[best].relative < _WIN_RATIO
            results[best] = replace(results[best], error=check(loaded[best]), beats_incumbent=is_faster)
        return results

    def _sample(self, loaded: Sequence[_LoadedProgram], rounds: int) -> list[list[float]]:
        samples: list[list[float]] = [[] for _ in loaded]
        deadline = time.perf_counter() + _PHASE_SECONDS
        for number in range(rounds):
            _run_calls(self._flush_cache)
            for index in np.roll(range(len(loaded)), number):  # none is always the first after the flush
                copies = loaded[index].copies
                samples[index].append(self._time(copies[number % 2], copies[1 - number % 2]))
            if time.perf_counter() > deadline and number >= rounds // 10:
                break
        return samples

    def _time(self, warming: Calls, timed: Calls) -> float:
        _run_calls(warming)
        if self._is_gpu:
            launches = ffi.function("acl.opencl.trace")(self._device.index, lambda: _run_calls(timed))
            return float(sum((end - start) / 1e9 + self._launch_seconds for _, start, end in launches))
        start = time.perf_counter()
        _run_calls(timed)
        return time.perf_counter() - start
