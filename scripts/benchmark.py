"""Times us beside the peers, and prints tables in Markdown.

    python scripts/benchmark.py models/resnet18.onnx models/ocr.onnx@1x3x48x320 [--threads 1 2] [--also unfused]
    python scripts/benchmark.py models/resnet18.onnx --target opencl --device-name H100 [--also numpy pinned async]
    python scripts/benchmark.py models/resnet18.onnx --precision bf16 [--also fp32]
    python scripts/benchmark.py models/resnet18.onnx --precision fp16-fast --threads 4 [--target opencl]
    python scripts/benchmark.py models/resnet50.onnx --costs
    python scripts/benchmark.py models/mobilenetv2.onnx --contention

The peers are ONNX Runtime and OpenVINO on the CPU, which read the same file, quantised or not. On a GPU they are
PyTorch with cuDNN and with torch.compile, each in a CUDA graph, in strict fp32 or with --precision fp16 in that. For
bf16 on the CPU the peer is OpenVINO in bf16. A peer that is not installed is left out, as is PyTorch on other makers'
GPUs. If none is left, as on an Arm board, the peer is ONNX Runtime on the CPU.

In --also, fp32 is ours, and tf32 and fp16 are cuDNN's. Our GPU inputs and outputs are on the device, or in NumPy arrays
(numpy), in pinned ones (pinned), or in those with three calls of run_async in flight (async).

Idle threads spin, so each engine has a process of its own, and they take turns in rounds. A figure is the median of the
rounds' medians.
"""

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import engines
import numpy as np
from engines import Job, Run

ENGINES: dict[str, Callable[[Job], Run]] = {
    "ours": engines.ours,
    "tuned": functools.partial(engines.ours, tuned=True),
    "unfused": functools.partial(engines.ours, fused=False),
    **{inputs: functools.partial(engines.ours, inputs=inputs) for inputs in ("numpy", "pinned", "async")},
    "ours fp32": functools.partial(engines.ours, precision="fp32"),
    "ONNX Runtime": engines.onnx_runtime,
    "OpenVINO": engines.open_vino,
    "OpenVINO bf16": functools.partial(engines.open_vino, hint="bf16"),
    "cuDNN fp32": engines.cudnn,
    "cuDNN tf32": functools.partial(engines.cudnn, precision="tf32"),
    "cuDNN fp16": functools.partial(engines.cudnn, precision="fp16"),
    "torch.compile fp32": functools.partial(engines.cudnn, compiled=True),
    "torch.compile fp16": functools.partial(engines.cudnn, precision="fp16", compiled=True),
}
PEERS = {"cpu": ["ONNX Runtime", "OpenVINO"], "opencl": ["cuDNN fp32", "torch.compile fp32"]}
PEERS_BY_PRECISION: dict[tuple[str, str | None], list[str]] = {
    ("cpu", "bf16"): ["OpenVINO bf16"],
    ("opencl", "fp16"): ["cuDNN fp16", "torch.compile fp16"],
    ("opencl", "fp16-fast"): ["cuDNN fp16", "torch.compile fp16"],
}
ALSO = {name: name for name in ("unfused", "numpy", "pinned", "async")}
ALSO |= {"fp32": "ours fp32", "tf32": "cuDNN tf32", "fp16": "cuDNN fp16"}
SETTLE = 0.15  # seconds for the last engine's threads to stop spinning

_loaded: list[Run] = []  # in each worker: its engine


def _load(engine: str, job: Job) -> None:
    _loaded[:] = [ENGINES[engine](job)]
    _loaded[0]()


def _time(seconds: float) -> float:
    """With no import of ours, so that a peer's process holds only the peer."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        _loaded[0]()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def race(workers: dict[str, ProcessPoolExecutor], job: Job, rounds: int, seconds: float = 0.25) -> dict[str, float]:
    loads = [process.submit(_load, engine, job) for engine, process in workers.items()]
    for load in loads:
        load.result()
    samples: dict[str, list[float]] = {engine: [] for engine in workers}
    for _ in range(rounds):
        for engine, process in workers.items():
            time.sleep(SETTLE * (job.threads > 1))
            samples[engine].append(process.submit(_time, seconds).result())
    return {engine: statistics.median(times) for engine, times in samples.items()}


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def _can_run(peer: str) -> bool:
    if peer.startswith(("cuDNN", "torch")):
        return _apart(_opencl_device).capability > 0 and importlib.util.find_spec("torch") is not None
    return not peer.startswith("OpenVINO") or importlib.util.find_spec("openvino") is not None


def peers_of(job: Job) -> list[str]:
    peers = PEERS_BY_PRECISION.get((job.target, job.precision), PEERS[job.target])
    return [peer for peer in peers if _can_run(peer)] or ["ONNX Runtime"]


def latencies(jobs: Sequence[Job], names: list[str], rounds: int) -> None:
    peers, ours = peers_of(jobs[0]), [name for name in names if name in ("ours", "tuned")]
    print_header("model", "input", *(f"{name}, ms" for name in names), *(f"speed-up, {name}" for name in ours))
    workers, ratios = {name: worker() for name in names}, []
    for job in jobs:
        times = race(workers, job, rounds)
        ratios.append([min(times[peer] for peer in peers) / times[name] for name in ours])
        label, shape = job.model.stem.partition("@")[0], "×".join(map(str, job.shape))
        print_row(label, shape, *(times[name] * 1e3 for name in names), *(f"{ratio:.2f}×" for ratio in ratios[-1]))
    means = [f"**{statistics.geometric_mean(column):.2f}×**" for column in zip(*ratios, strict=True)]
    print_row("geometric mean", *[""] * (1 + len(names)), *means)
    for process in workers.values():
        process.shutdown()


_FIRST_RESULT = """
import re, sys, time, numpy as np
model, name, shape, target, precision, threads = {arguments!r}
if target:
    import tvm_acl_fusion as acl
    session = acl.InferenceSession(model, target, {{name: shape}}, precision, threads=threads)
else:
    import onnxruntime
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
session.run(None, {{name: np.ones(shape, np.float32)}})
print(time.time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _cost(engine: str, job: Job) -> tuple[float, float]:
    """Seconds from the start of a process to its first result, and its peak memory in MB."""
    arguments = str(job.model), job.input, job.shape, job.target * (engine == "ours"), job.precision, job.threads
    start = time.time()
    end, kilobytes = subprocess.check_output([sys.executable, "-c", _FIRST_RESULT.format(arguments=arguments)]).split()
    return float(end) - start, int(kilobytes) / 1024


def _compile(job: Job, path: Path) -> float:
    import tvm_acl_fusion as acl

    compile_model = acl.compile
    start = time.perf_counter()
    compile_model(job.model, job.target, {job.input: job.shape}, job.precision).save(path)
    return time.perf_counter() - start


def _chain(layers: int, path: Path) -> None:
    """Convs with residuals on a small image. One alone is the one-layer model."""
    from onnx import TensorProto, helper, numpy_helper, save

    nodes, weights = [], []
    for i in range(layers):
        weights.append(numpy_helper.from_array(np.full((16, 16, 3, 3), 1 / (300 + i), np.float32), f"w{i}"))
        nodes.append(helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"], pads=[1] * 4))
        nodes.append(helper.make_node("Add", [f"c{i}", f"x{i}"], [f"s{i}"]))
        nodes.append(helper.make_node("Relu", [f"s{i}"], [f"x{i + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, (1, 16, 8, 8))] for i in (0, layers)]
    graph = helper.make_graph(nodes, "chain", ends[0], ends[1], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def _with_new_weights(source: Path, path: Path) -> None:
    """Changes every float32 initializer, quantisation scales included."""
    import onnx

    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and (tensor.dims or "scale" in tensor.name):
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(0.99), tensor.name)
            )
    onnx.save(model, path)


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with worker() as process:
        return process.submit(function, *arguments).result()


def costs(job: Job, folder: Path) -> None:
    print_header(f"{job.model.stem}, in a new process", "seconds to the first result", "peak memory, MB")
    saved = replace(job, model=folder / "model.so")
    os.environ["TVM_ACL_FUSION_CACHE"] = str(folder / "other")
    _apart(_compile, job, saved.model)
    os.environ["TVM_ACL_FUSION_CACHE"] = str(folder)
    _apart(_with_new_weights, job.model, retrained := folder / "retrained.onnx")
    starts = [
        ("ours", "from ONNX, empty cache", job),
        ("ours", "from ONNX with new weights", replace(job, model=retrained)),
        ("ours", "from ONNX, cached", job),
        ("ours", "compiled file", saved),
    ]
    starts += [("ONNX Runtime", "ONNX Runtime", job)] * (job.target == "cpu")
    # The first two fill the cache, and so can run only once.
    samples = [[_cost(engine, start)] for engine, _, start in starts]
    for _round in range(6):
        for own, (engine, _, start) in list(zip(samples, starts, strict=True))[2:]:
            own.append(_cost(engine, start))
    for own, (_, label, _) in zip(samples, starts, strict=True):
        seconds, megabytes = np.median(own, axis=0).tolist()
        print_row(label, seconds, round(megabytes))
    chain = replace(job, model=folder / "chain.onnx", input="x0", shape=(1, 16, 8, 8))
    for layers in (100, 1000):
        _chain(layers, chain.model)
        print(f"\nA chain of {layers} convs compiles in {_apart(_compile, chain, saved.model):.2f} s")
    if job.target == "cpu":
        _chain(1, chain.model)
        with worker() as first, worker() as second:
            times = race({"ours": first, "ONNX Runtime": second}, chain, rounds=5)
        print("\nOne call of one conv:", ", ".join(f"{name} {seconds * 1e6:.1f} µs" for name, seconds in times.items()))


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"  # ends even if we are killed
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


def _cpu_seconds(new_threads: bool, requests: int = 20) -> float:
    """The process's CPU time for one request, with the spinning that follows it."""
    start = time.process_time()
    for _ in range(requests):
        if new_threads:
            thread = threading.Thread(target=_loaded[0])
            thread.start()
            thread.join()
        else:
            _loaded[0]()
        time.sleep(SETTLE)
    return (time.process_time() - start) / requests


def contention(jobs: Sequence[Job], rounds: int) -> None:
    """Latency beside two busy processes, and the CPU time of a request from an old and from a new thread."""
    columns = ["idle", "beside two busy processes", "CPU from an old thread", "CPU from a new thread"]
    print_header("model", "engine", *(f"{column}, ms" for column in columns))
    for job in jobs:
        with worker() as first, worker() as second:
            workers = {"ours": first, "ONNX Runtime": second}
            idle = race(workers, job, rounds)
            cpu = {name: [w.submit(_cpu_seconds, new).result() for new in (False, True)] for name, w in workers.items()}
            with _busy_processes(2):
                busy = race(workers, job, rounds, seconds=1)
        for name in workers:
            print_row(job.model.stem, name, *(seconds * 1e3 for seconds in (idle[name], busy[name], *cpu[name])))


def _default_threads() -> int:
    from tvm_acl_fusion.runtime.threads import thread_count

    return thread_count(None)


def _opencl_device() -> Any:
    from tvm_acl_fusion.runtime.opencl.devices import find_device

    return find_device()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL.onnx[@SHAPE]")
    parser.add_argument("--target", choices=list(PEERS), default="cpu")
    parser.add_argument("--device-name", default="", help="text that the GPU's name must have")
    parser.add_argument("--threads", type=int, nargs="+", help="default: 1, or with --contention a session's default")
    parser.add_argument("--records", type=Path, help="adds a column for the tuned model")
    parser.add_argument("--also", nargs="+", default=[], choices=list(ALSO))
    parser.add_argument(
        "--precision", choices=["fp32", "fp16", "fp16-fast", "bf16"], help="ours; by default the model's own"
    )
    parser.add_argument(
        "--int8", action="store_true", help="time quantised copies, which it saves in int8/ beside them"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--costs", action="store_true", help="compiling, starting, memory and one call, for one model")
    parser.add_argument("--contention", action="store_true", help="beside busy processes, and from new threads")
    arguments = parser.parse_args()
    models: list[tuple[Path, str, tuple[int, ...]]] = [_apart(engines.describe, model) for model in arguments.models]
    for index, (path, _, _) in enumerate(models if arguments.int8 else ()):
        _apart(engines.save_quantized, Job(*models[index]), copy := path.parent / "int8" / path.name)
        models[index] = (copy, *models[index][1:])
    device = f"{_apart(_opencl_device).name}; on the CPU, " if arguments.target == "opencl" else ""
    for threads in arguments.threads or [_apart(_default_threads) if arguments.contention else 1]:
        settings = arguments.target, threads, arguments.records, arguments.device_name, arguments.precision
        jobs = [Job(*model, *settings) for model in models]
        print(f"\n{device}{threads} thread(s)\n")
        if arguments.costs:
            with tempfile.TemporaryDirectory() as folder:
                costs(jobs[0], Path(folder))
        elif arguments.contention:
            contention(jobs, arguments.rounds)
        else:
            names = [
                "ours",
                *["tuned"] * bool(arguments.records),
                *peers_of(jobs[0]),
                *map(ALSO.__getitem__, arguments.also),
            ]
            latencies(jobs, list(dict.fromkeys(names)), arguments.rounds)


if __name__ == "__main__":
    main()
