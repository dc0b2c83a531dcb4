"""Times models with free dimensions on shapes that no engine has seen, and TopK. Prints Markdown tables.

    python scripts/benchmark_shapes.py det.onnx@1x3x320-960/32x320-960/32 ... [--threads 2] [--memory] [--top-k]

A size is a number, or LEAST-MOST[/STEP]. Each new shape is run once by each engine in turn, so every timed call is a
first call. The fixed build is compiled for the middle shape, and there both builds are timed by turns.
"""

import argparse
import multiprocessing
import os
import random
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmark import print_row

Shape = tuple[int, ...]


def model_and_sizes(argument: str) -> tuple[Path, list[range]]:
    path, _, text = argument.rpartition("@")
    bounds = (re.split("[-/]", size) for size in text.split("x"))
    return Path(path), [range(int(x[0]), int(x[:2][-1]) + 1, int(x[2]) if x[2:] else 1) for x in bounds]


def different_shapes(sizes: Sequence[range], count: int) -> list[Shape]:
    extents = [len(x) for x in sizes]
    drawn = random.Random(0).sample(range(total := int(np.prod(extents))), min(count, total))
    return [tuple(x[i] for x, i in zip(sizes, np.unravel_index(flat, extents), strict=True)) for flat in drawn]


def open_session(engine: str, model: Any, threads: int) -> Any:
    if engine == "ours":
        import tvm_acl_fusion as acl

        return acl.InferenceSession(model, threads=threads)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options)


def feeds_for(session: Any, shape: Shape, seed: int = 0) -> dict[str, np.ndarray]:
    return {session.get_inputs()[0].name: np.random.default_rng(seed).standard_normal(shape, np.float32)}


def seconds(call: Callable[[], object], threads: int = 1) -> float:
    if threads > 1:
        time.sleep(0.1)  # until the other engine's threads stop spinning
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def by_turns(sessions: Sequence[Any], shape: Shape, threads: int = 1, **others: np.ndarray) -> list[float]:
    """Each round has new data, or the branch predictor would learn to sort it."""
    inputs = (feeds_for(sessions[0], shape, seed) | others for seed in range(21))
    rounds = [[seconds(partial(x.run, None, feeds), threads) for x in sessions] for feeds in inputs]
    return list(np.median(rounds, axis=0))


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compile_seconds(model: Path, shape: Shape | None, output: Path) -> float:
    """With an empty cache, after the imports."""
    os.environ["TVM_ACL_FUSION_CACHE"] = f"{output}.cache"
    import onnx

    from tvm_acl_fusion import compile

    shapes = {onnx.load(model).graph.input[0].name: shape} if shape else None
    return seconds(lambda: compile(model, "cpu", shapes).save(output))


def resident_megabytes(engine: str, model: Path, shapes: Sequence[Shape], threads: int) -> float:
    session = open_session(engine, model, threads)
    for shape in shapes:
        session.run(None, feeds_for(session, shape))
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def measure(model: Path, sizes: Sequence[range], arguments: argparse.Namespace, folder: Path) -> list[float]:
    middle, threads = tuple(x[(len(x) - 1) // 2] for x in sizes), arguments.threads
    files = folder / "free.so", folder / "fixed.so"
    compiling = [in_new_process(compile_seconds, model, *x) for x in zip((None, middle), files, strict=True)]
    free, fixed = (open_session("ours", file, threads) for file in files)
    peer, ratios = open_session("peer", model, threads), []
    for shape in different_shapes(sizes, arguments.shapes):
        own, theirs = (seconds(partial(x.run, None, feeds_for(x, shape)), threads) for x in (free, peer))
        ratios.append(theirs / own)
    own, when_fixed = by_turns((free, fixed), middle, threads)
    row = [statistics.geometric_mean(ratios), when_fixed / own, compiling[0] / compiling[1]]
    if arguments.memory:
        shapes = different_shapes(sizes, 1000)
        own, theirs = (
            in_new_process(resident_megabytes, *x, shapes, threads) for x in [("ours", files[0]), ("peer", model)]
        )
        row.append(own / theirs)
    return row


def time_top_k() -> None:
    import onnx

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]> g (float[n] x, int64[1] k) => (float[?] y, int64[?] i) '
        "{ y, i = TopK(x, k) }"
    ).SerializeToString()
    sessions = [open_session(engine, model, 1) for engine in ("ours", "peer")]
    print_row("TopK of", "k", "Ours, ms", "ONNX Runtime, ms")
    print_row(*["---"] * 4)
    for length in (1000, 24_000, 1_000_000):
        for k in (1, 300, length):
            times = by_turns(sessions, (length,), k=np.array([k]))
            print_row(f"{length:,}", f"{k:,}", *(f"{x * 1e3:.3f}" for x in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=model_and_sizes)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--shapes", type=int, default=20, help="how many new shapes to time")
    parser.add_argument("--memory", action="store_true", help="compare resident memory after 1,000 different shapes")
    parser.add_argument("--top-k", action="store_true")
    arguments = parser.parse_args()
    header = ["Model", "Speed over ONNX Runtime", "Speed over the fixed build", "Compile time over the fixed build"]
    header += ["Memory over ONNX Runtime"] * arguments.memory
    rows: list[list[float]] = []
    for model, sizes in arguments.models:
        if not rows:
            print_row(*header)
            print_row(*["---"] * len(header))
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(model, sizes, arguments, Path(folder)))
        print_row(model.stem, *(f"{x:.2f}×" for x in rows[-1]))
    if rows:
        print_row("Geometric mean", *(f"{statistics.geometric_mean(x):.2f}×" for x in zip(*rows, strict=True)))
    if arguments.top_k:
        time_top_k()


if __name__ == "__main__":
    main()
