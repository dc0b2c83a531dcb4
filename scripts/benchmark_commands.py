"""Times each command and public call in a new process, on a one-conv model and on yours. Prints a Markdown table.

    python scripts/benchmark_commands.py models/resnet50.onnx [--target opencl] [--rounds 3] [--only run explain]

A figure is the median wall time from the process's start to its end. `benchmark.py --costs` times sessions.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from benchmark import print_row
from engines import describe, loopback_server

PROGRAM = str(Path(sys.executable).with_name("tvm-acl-fusion"))
TINY = """
    <ir_version: 9, opset_import: ["" : 17]>
    tiny (float[1, 1, 8, 8] x) => (float[1, 1, 6, 6] y) <float[1, 1, 3, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}> {
        c = Conv(x, w)
        y = Relu(c)
    }
"""


@dataclass(frozen=True)
class Case:
    """Options, which may hold {model}, {target}, {server} and {inputs}; or code, which has the first two."""

    label: str
    options: str = ""
    code: str = ""
    is_cached: bool = False  # whether the caches hold the model already


ON_THE_MODEL = "{model} --target {target}"
CASES = [
    Case("`--help`", "--help"),
    Case("`devices`", "devices"),
    Case("`demo`", "demo --target {target}"),
    Case("`explain`", f"explain {ON_THE_MODEL}"),
    Case("`compile`", f"compile {ON_THE_MODEL} -o model.so"),
    Case("`run`, empty cache", f"run {ON_THE_MODEL}"),
    Case("`run`, cached", f"run {ON_THE_MODEL}", is_cached=True),
    Case("`run --check --profile`, cached", f"run {ON_THE_MODEL} --check --profile", is_cached=True),
    Case("`run --rpc` on loopback, cached", f"run {ON_THE_MODEL} --rpc {{server}}", is_cached=True),
    Case("`quantize`, 16 inputs", "quantize {model} --calibration {inputs} -o int8.onnx"),
    Case("`compare` in fp16, cached", f"compare {ON_THE_MODEL} --inputs {{inputs}} --precision fp16", is_cached=True),
    Case("`explain --svg`", f"explain {ON_THE_MODEL} --svg plan.svg"),
    Case("`tune` with the least budget", f"tune {ON_THE_MODEL} --records records.jsonl --budget 0.01"),
    Case("`import tvm_acl_fusion`", code="pass"),
    Case("`backend.prepare`, cached", code="acl.backend.prepare(model, target=target)", is_cached=True),
    Case(
        "`pipeline`, with the import from ONNX",
        code="import tvm; from tvm_acl_fusion.frontend import import_model, read_model\n"
        "module, kind = import_model(read_model(model), None)[0], 'llvm' if target == 'cpu' else target\n"
        "tvm.compile(module, kind, relax_pipeline=acl.pipeline(target))",
    ),
    Case(
        "`OperatorGraph`: build and run a conv",
        code="import numpy as np; graph = acl.OperatorGraph()\n"
        "shapes = (1, 56, 56, 64), (64, 3, 3, 64); x, w = map(graph.add_tensor, shapes); graph.add_op_conv2d(x, w)\n"
        "graph.build(target).run({x: np.ones(shapes[0], 'float32'), w: np.ones(shapes[1], 'float32')})",
    ),
]


def _caches(folder: str) -> dict[str, str]:
    return os.environ | {"TVM_ACL_FUSION_CACHE": folder, "POCL_CACHE_DIR": f"{folder}/pocl"}


def _seconds(case: Case, model: Path, target: str, server: str, cache: str) -> float:
    if case.code:
        start = f"import tvm_acl_fusion as acl; model, target = {str(model)!r}, {target!r}\n"
        command = [sys.executable, "-c", start + case.code]
    else:
        values = {"model": model, "target": target, "server": server, "inputs": f"{cache}/inputs.npy"}
        command = [PROGRAM, *(word.format(**values) for word in case.options.split())]
        if "{inputs}" in case.options:
            np.save(
                f"{cache}/inputs.npy",
                np.random.default_rng(0).standard_normal((16, *describe(str(model))[2]), np.float32),
            )
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=_caches(cache), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{case.label} failed on {model}:\n{done.stderr}")
        return time.perf_counter() - began


@contextlib.contextmanager
def _serving(cache: str) -> Iterator[tuple[str, float]]:
    """The server's address, and the seconds until it listened."""
    began = time.perf_counter()
    with loopback_server([PROGRAM], _caches(cache)) as address:
        yield address, time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, metavar="MODEL.onnx", help="with static shapes")
    parser.add_argument("--target", choices=["cpu", "opencl"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the rows whose label holds one")
    arguments = parser.parse_args()
    if not arguments.model.is_file() or arguments.rounds < 1:
        parser.error("the model must be a file, and the rounds at least 1")
    print_row("Seconds", "One conv", arguments.model.stem)
    print_row(*["---"] * 3)
    with tempfile.TemporaryDirectory() as warm, _serving(warm) as (server, until_listening):
        onnx.save(onnx.parser.parse_model(TINY), tiny := Path(warm, "tiny.onnx"))
        filled: set[Path] = set()

        def seconds(case: Case, model: Path) -> float:
            if case.is_cached and model not in filled:
                _seconds(case, model, arguments.target, server, warm)
                filled.add(model)
            with tempfile.TemporaryDirectory() as empty:
                return _seconds(case, model, arguments.target, server, warm if case.is_cached else empty)

        for case in CASES:
            if any(text in case.label for text in arguments.only):
                takes_a_model = "model" in case.options + case.code
                models = [tiny, arguments.model.absolute()] if takes_a_model else [tiny]
                times = [statistics.median(seconds(case, model) for _ in range(arguments.rounds)) for model in models]
                print_row(case.label, *(f"{x:.2f}" for x in times), *[""] * (2 - len(times)))
        print_row("`serve`, until it listens", f"{until_listening:.2f}", "")


if __name__ == "__main__":
    main()
