"""Measures the tuner, for the figures in docs/tuning.md. All four parts take about 17 minutes on two cores.

    model         tunes the model through a `serve` on loopback
    bad           tunes it again, from a default of one vector in a tile and no Winograd (CPU only)
    exhaustive    tries every candidate of three sampled tasks, and compares the best with what those two found
    metaschedule  gives the same three tasks to TVM's own tuner (CPU only; needs the extra `metaschedule`)

With no model, it takes the ResNet-50 of `tvm-acl-fusion demo`.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import onnx
from engines import loopback_server
from tvm import te, topi

import tvm_acl_fusion as acl
from tvm_acl_fusion.cli import console
from tvm_acl_fusion.cli.sample_model import sample_model
from tvm_acl_fusion.cli.tune import print_gains
from tvm_acl_fusion.compiler.model import lower_model
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.compiler.targets import resolve
from tvm_acl_fusion.graph import lowering
from tvm_acl_fusion.rpc.connection import Endpoint
from tvm_acl_fusion.rpc.measurement import MeasureResult
from tvm_acl_fusion.runtime.threads import thread_count
from tvm_acl_fusion.schedules.ops import Conv
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.targets import CpuTarget
from tvm_acl_fusion.schedules.registry import Choice, default_choice, parse_choice
from tvm_acl_fusion.tuning.task import TuningTask, extract_tasks
from tvm_acl_fusion.tuning.tuner import TuneContext, open_context

PARTS = ("model", "bad", "exhaustive", "metaschedule")
REPEATS = 21  # of the last comparisons of the exhaustive search


def tune_afresh(model: onnx.ModelProto, options: argparse.Namespace, records: Path) -> None:
    records.unlink(missing_ok=True)
    with loopback_server() as address, console.progress(log_seconds=30) as step:
        start = time.monotonic()
        result = acl.tune(model, options.target, records, options.budget, address, device=options.device, progress=step)
        seconds = time.monotonic() - start
    print_gains(result, records)
    print(f"It took {seconds:.0f} s.", flush=True)


@contextmanager
def bad_default() -> Iterator[None]:
    def one_vector(problem: Problem, target: CpuTarget, method: str | None) -> Choice:
        choice = parse_choice(problem, "gemm", {"m0": 1, "n0": target.lanes}, target)
        return choice or default_choice(problem, target, method)

    with mock.patch.object(lowering, "default_choice", one_vector):
        yield


def sample_tasks(tasks: Sequence[TuningTask]) -> list[TuningTask]:
    """Picks, by a fixed seed, two convs with a window and one pointwise conv, as far as the model has them."""
    convs = [task for task in tasks if type(task.problem.op) is Conv and task.problem.op.groups == 1]
    pointwise = [task for task in convs if task.problem.inputs[1].shape[1:3] == (1, 1)]
    windowed, generator = [task for task in convs if task not in pointwise], random.Random(0)
    return generator.sample(windowed, min(2, len(windowed))) + generator.sample(pointwise, min(1, len(pointwise)))


def measure(
    context: TuneContext, task: TuningTask, incumbent: Choice, others: Sequence[Choice]
) -> dict[Choice, MeasureResult]:
    batches = context.runner.run(task, incumbent, others, lambda: True)
    return {choice: result for results in batches for choice, result in results.items() if not result.error}


def compare(context: TuneContext, task: TuningTask, incumbent: Choice, other: Choice) -> MeasureResult:
    """Returns the result of `other`, measured against the incumbent."""
    return measure(context, task, incumbent, [] if other == incumbent else [other])[other]


def fastest_candidates(context: TuneContext, task: TuningTask, limit: int | None) -> tuple[list[Choice], int]:
    """Returns the task's five fastest candidates, and how many were measured."""
    space, size = [choice for choice in task.space if choice != task.default][:limit], 12
    times = {task.default: 1.0}
    for start in range(0, len(space), size):
        results = measure(context, task, task.default, space[start : start + size])
        times |= {choice: result.relative for choice, result in results.items()}
    return sorted(times, key=times.__getitem__)[:5], len(times)


def search_exhaustively(model: onnx.ModelProto, options: argparse.Namespace, files: dict[str, Path]) -> None:
    """Times the fastest candidates and the tuner's choices against the default, interleaved, since load varies."""
    files = {name: path for name, path in files.items() if path.exists()}
    with open_context(
        model, options.target, options.folder / "none.jsonl", Endpoint(), device=options.device
    ) as context:
        tasks = sample_tasks(context.tasks)
        searched = {task: fastest_candidates(context, task, options.limit) for task in tasks}
        recorded = [resolve_options(options.target, None, options.device, None, x).best_configs for x in files.values()]
        found = {task: [look_up(task.problem) for look_up in recorded] for task in tasks}
        samples: dict[TuningTask, dict[Choice, list[MeasureResult]]] = {
            task: {choice: [] for choice in [task.default, *searched[task][0], *found[task]] if choice}
            for task in tasks
        }
        for _, task in itertools.product(range(REPEATS), tasks):
            for choice, results in samples[task].items():
                results.append(compare(context, task, task.default, choice))
    rows = []
    for task in tasks:
        times = {choice: statistics.median(x.relative for x in results) for choice, results in samples[task].items()}
        best = min(times, key=times.__getitem__)
        microseconds = statistics.median(result.seconds for result in samples[task][best]) * 1e6
        gaps = [f"{times[x] / times[best] - 1:+.1%}" if x else "no record" for x in [task.default, *found[task]]]
        rows.append([task, searched[task][1], f"{microseconds:.1f}", *gaps, best])
    console.print_table(["layer", ">candidates", ">best µs", ">default", *(f">{name}" for name in files), "best"], rows)


def run_metaschedule(problem: Problem, folder: str) -> None:
    from tvm.s_tir import meta_schedule, tensor_intrin  # noqa: F401  (slow, so before its time starts)

    logging.disable(logging.INFO)
    assert isinstance(problem.op, Conv)
    window, (outputs, *kernel) = problem.op.window, problem.inputs[1].shape
    image, weights = te.placeholder(problem.inputs[0].shape), te.placeholder((*kernel, outputs))
    conv = topi.nn.conv2d_nhwc(image, weights, window.stride, window.padding, window.dilation)
    function = te.create_prim_func([image, weights, conv]).with_attr("layout_free_buffers", [1])
    cores = thread_count(None)
    target = {**resolve("cpu").processor.llvm.export(), "num-cores": cores}
    # Small batches, or its first result would come after the time is up.
    meta_schedule.tune_tir(function, target, folder, 100_000, num_trials_per_iter=8, num_tuning_cores=cores, seed=0)


def compare_with_metaschedule(model: onnx.ModelProto, options: argparse.Namespace) -> None:
    """Prints MetaSchedule's best times, by its own clock: with warm caches, and no bias or activation."""
    rows = []
    for task in sample_tasks(extract_tasks(lower_model(model, None, resolve_options("cpu"))[0].regions, {})):
        with tempfile.TemporaryDirectory() as folder:
            process = multiprocessing.get_context("spawn").Process(target=run_metaschedule, args=[task.problem, folder])
            process.start()
            database = Path(folder, "database_tuning_record.json")
            while process.is_alive() and not database.exists():  # its imports are not counted
                time.sleep(0.1)
            process.join(options.layer_budget)
            if not process.is_alive():
                sys.exit("MetaSchedule stopped before its time was up")
            process.kill()
            times = [statistics.mean(json.loads(line)[1][1]) for line in database.read_text().split("\n")[:-1]]
        rows.append([task, f"{options.layer_budget:.0f}", len(times), f"{min(times) * 1e6:.1f}" if times else "none"])
    console.print_table(["layer", ">seconds", ">trials", ">best µs"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device", help="text in the OpenCL device's name")
    parser.add_argument("--budget", type=float, default=300, help="seconds for the model")
    parser.add_argument("--layer-budget", type=float, default=50, help="MetaSchedule's seconds for each task")
    parser.add_argument("--limit", type=int, help="cuts the exhaustive search short, to try this script")
    parser.add_argument("--folder", type=Path, default=Path("build/tuning"), help="keeps the records between parts")
    options = parser.parse_args()
    if options.target != "cpu" and {"bad", "metaschedule"} & set(options.parts):
        parser.error("the parts bad and metaschedule are for the target cpu")
    options.folder.mkdir(parents=True, exist_ok=True)
    model = onnx.load(options.model) if options.model else sample_model()
    files = {"tuned": options.folder / "tuned.jsonl", "from the bad default": options.folder / "bad.jsonl"}
    for part in (part for part in PARTS if part in options.parts):
        print(f"\n== {part}", flush=True)
        if part == "model":
            tune_afresh(model, options, files["tuned"])
        elif part == "bad":
            with bad_default():
                tune_afresh(model, options, files["from the bad default"])
        elif part == "exhaustive":
            search_exhaustively(model, options, files)
        else:
            compare_with_metaschedule(model, options)


if __name__ == "__main__":
    main()
