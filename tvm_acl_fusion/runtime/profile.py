"""Times each kernel inside the model, with the caches as the kernels before it left them."""

import itertools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm_acl_fusion.runtime import ffi, tensors
from tvm_acl_fusion.runtime.executor import ordered_feeds
from tvm_acl_fusion.runtime.loaded import LoadedModel

_RUN, _SKIP = 0, 1  # what an instrument tells the VM to do with a call

Launches = list[tuple[str, int, int]]  # a kernel's name, and its start and end in nanoseconds


@dataclass(frozen=True)
class KernelTime:
    id: str
    nodes: tuple[str, ...]  # the model's names for the operators of its group
    start: float  # seconds from the start of the first kernel
    seconds: float
    flops: int


def profile(model: LoadedModel, feeds: Mapping[str, Any], runs: int = 20) -> list[KernelTime]:
    """Returns each kernel's median time over `runs` runs, in execution order."""
    executor = model.executor
    executor.run(None, feeds, model.packed_params, None)
    context = executor.context()
    given = [tensors.checked(spec, value) for spec, value in ordered_feeds(executor.signature, feeds)]
    arguments = [*map(tensors.InputBuffer.bind, context.input_buffers, given), *model.packed_params]
    if executor.is_gpu:
        trace = ffi.function("acl.opencl.trace")
        recorded = [trace(executor.device.index, lambda: context.main(*arguments)) for _ in range(runs)]
        samples = [[(str(name).removesuffix("_kernel"), start, end) for name, start, end in run] for run in recorded]
    else:
        samples = _trace_cpu(executor.new_context().vm, arguments, runs)

    nodes, flops = defaultdict[str, list[str]](list), Counter[str]()
    for group in model.plan["groups"]:
        for kernel in group["kernels"]:  # a chain is a kernel of each of its groups
            nodes[kernel["name"]] += group["nodes"]
            flops[kernel["name"]] = kernel["flops"]
    launched: Counter[str] = Counter()
    times = []
    for position, (name, _, _) in enumerate(samples[0]):
        unit = f"{name}.{launched[name]}"
        launched[name] += 1
        start = statistics.median(run[position][1] - run[0][1] for run in samples) / 1e9
        seconds = statistics.median(run[position][2] - run[position][1] for run in samples) / 1e9
        times.append(KernelTime(unit, tuple(nodes[unit]), start, seconds, flops[unit]))
    return times


def _trace_cpu(vm: Any, arguments: list[Any], runs: int) -> list[Launches]:
    """Calls each kernel in the VM's place, to time it with the buffers that a run gives it."""
    samples: list[Launches] = []

    def timed(function: Any, name: str, before: bool, result: Any, *operands: Any) -> int:
        if not before or name.startswith(("vm.builtin.", "acl.", "shape_func", "compute_symbolic_expr")):
            return _RUN
        start = time.perf_counter_ns()
        function(*operands)
        samples[-1].append((str(name), start, time.perf_counter_ns()))
        return _SKIP

    vm["set_instrument"](timed)
    for _ in range(runs):
        samples.append([])
        vm["main"](*arguments)
    return [_back_to_back(launches) for launches in samples]


def _back_to_back(launches: Launches) -> Launches:
    """Without the time that the instrument takes between the kernels."""
    ends = itertools.accumulate(end - start for _, start, end in launches)
    return [(name, total - (end - start), total) for (name, start, end), total in zip(launches, ends, strict=True)]


def chrome_trace(times: list[KernelTime]) -> dict[str, Any]:
    """Returns the times in the trace format of chrome://tracing and Perfetto."""
    events = []
    for kernel in times:
        span = {"ph": "X", "pid": 0, "tid": 0, "ts": kernel.start * 1e6, "dur": kernel.seconds * 1e6}
        events.append({"name": kernel.id, **span, "args": {"nodes": kernel.nodes, "flops": kernel.flops}})
    return {"traceEvents": events}
