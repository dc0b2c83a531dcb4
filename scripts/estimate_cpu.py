"""Estimates our cycles on Arm cores beside those of ONNX Runtime, XNNPACK and ncnn, and prints tables in Markdown.

    python scripts/estimate_cpu.py [--folder models]
    python scripts/estimate_cpu.py models/resnet18.onnx --core cortex-a76 cortex-a72 --precision fp32 int8
    python scripts/estimate_cpu.py models/mobilenetv2.onnx --engines ours --hot 3

Each engine runs one inference on one thread under QEMU, which counts its instructions exactly. llvm-mca estimates the
cycles from a sample of the trace, as if every load hit L1 and every branch were predicted. The Cortex-A55 and A53 get
counts only. Without models, the rows are a standard set, on the files of export_models.py.

For int8 a model's quantised copy is in int8/ beside it. We and ONNX Runtime run that file, and XNNPACK runs the model
quantised anew. The rivals' fp16 sums in halves, so it is compared with our fp16-fast. An error is a share of the
largest output, against ONNX Runtime in float32 on the ONNX file that the engine started from.

The tools are kept in build/estimates, and the rivals' results in its runs/, by model, core and package version. Delete
those results after a change to the method. This needs Debian 12 on x86-64.
"""

import argparse
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmark import print_header, print_row
from estimates import tools
from estimates.cases import PRECISIONS, Case, cases_of, weight_bytes
from estimates.cores import CORES, Core
from estimates.cpu import Estimate, estimate_ours, estimate_rival
from estimates.cycles import describe_hottest
from estimates.rivals import RIVALS, Unsupported, arithmetic_of
from estimates.traces import VECTOR_STACK, read_trace

OURS = "ours"
ENGINES = [OURS, *RIVALS]
# The rows of the standard tables: cores, models and precisions.
TUNED_TO = [
    ("cortex-a76", "mobilenetv2", PRECISIONS),
    ("cortex-a76", "resnet18", PRECISIONS),
    ("cortex-a72", "mobilenetv2", ["fp32", "int8"]),
    ("neoverse-v1", "mobilenetv2", ["fp32", "int8"]),
]
HELD_OUT = [("cortex-a76", model, ["fp32", "int8"]) for model in ("resnet50", "efficientnet_b0")]


@dataclass(frozen=True)
class Row:
    core: Core
    case: Case
    estimates: dict[str, Estimate]  # by engine

    @property
    def label(self) -> str:
        return f"{self.core.name} {self.case.name} {self.case.precision}"

    @property
    def speed_up(self) -> float | None:
        """The best rival's cycles over ours."""
        cycles = {engine: estimate.cycles for engine, estimate in self.estimates.items() if estimate.cycles}
        ours = cycles.pop(OURS, None)
        return min(cycles.values()) / ours if ours and cycles else None


def title_of(engine: str) -> str:
    return engine if engine == OURS else RIVALS[engine].name


def estimate_row(core: Core, case: Case, engines: Sequence[str]) -> Row:
    estimates = {OURS: estimate_ours(case, core)} if OURS in engines else {}
    for engine, rival in RIVALS.items():
        # No rival has the float32 sums of our fp16.
        if engine in engines and arithmetic_of(case) in rival.arithmetics and case.precision != "fp16":
            try:
                estimates[engine] = estimate_rival(rival, case, core)
            except Unsupported as reason:
                tools.progress(f"{rival.name} is left out for {case.job.model}: {reason}")
    return Row(core, case, estimates)


def millions(count: float | None) -> str:
    return "" if count is None else f"{count / 1e6:.1f}"


def print_cycles(rows: Sequence[Row], engines: Sequence[str]) -> None:
    print()
    print_header("estimated million cycles", *map(title_of, engines), "speed-up over the best rival", "our weights, MB")
    for row in rows:
        cycles = [millions(row.estimates[engine].cycles) if engine in row.estimates else "" for engine in engines]
        speed_up = f"{row.speed_up:.2f}×" if row.speed_up else ""
        print_row(row.label, *cycles, speed_up, millions(weight_bytes(row.case.lower(row.core.name))))
    if speed_ups := [row.speed_up for row in rows if row.speed_up]:
        mean = f"**{statistics.geometric_mean(speed_ups):.2f}×**"
        print_row(f"geometric mean of {len(speed_ups)}", *[""] * len(engines), mean, "")


def print_details(rows: Sequence[Row]) -> None:
    print()
    counts = "million instructions", "million vector stack accesses"
    print_header("row", "engine", "estimated million cycles", "sampling error", *counts, "error of the output")
    for row in rows:
        for engine, estimate in row.estimates.items():
            sampling_error = "" if estimate.sampling_error is None else f"±{estimate.sampling_error:.1%}"
            counts = millions(estimate.instructions), f"{estimate.mix.get(VECTOR_STACK, 0) / 1e6:.2f}"
            cycles, error = millions(estimate.cycles), f"{estimate.error:.1e}"
            print_row(row.label, title_of(engine), cycles, sampling_error, *counts, error)


def print_hottest(row: Row, count: int) -> None:
    for engine, estimate in row.estimates.items():
        mix = ", ".join(f"{kind} {millions(number)}" for kind, number in Counter(estimate.mix).most_common(12))
        print(f"\n{row.label}, {title_of(engine)}. Million instructions: {mix}\n")
        print(*describe_hottest(read_trace(tools.BUILD / estimate.trace), row.core.model, count), sep="\n\n")


Table = tuple[list[tuple[Core, Case]], list[str]]  # its rows and its engines


def tables_of(arguments: argparse.Namespace) -> Iterator[Table]:
    if arguments.models:
        cases = [case for model in arguments.models for case in cases_of(model, arguments.precision or ["fp32"])]
        yield [(CORES[core], case) for core in arguments.core or ["cortex-a76"] for case in cases], arguments.engines
        return
    for listed, engines in [(TUNED_TO, ENGINES), (HELD_OUT, [OURS, "onnxruntime"])]:
        rows = [
            (CORES[core], case)
            for core, model, precisions in listed
            if core in (arguments.core or CORES)
            for case in cases_of(str(arguments.folder / f"{model}.onnx"), precisions)
            if case.precision in (arguments.precision or PRECISIONS)
        ]
        yield rows, [engine for engine in engines if engine in arguments.engines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL.onnx[@SHAPE]")
    parser.add_argument("--folder", type=Path, default=Path("models"), help="of the standard rows' models")
    parser.add_argument("--core", nargs="+", choices=list(CORES), help="default: cortex-a76, or all standard rows")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, help="default: fp32, or all standard rows")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--hot", type=int, default=0, metavar="N", help="show each engine's N hottest loops")
    arguments = parser.parse_args()
    tables = [table for table in tables_of(arguments) if all(table)]
    if not tables:
        parser.error("no standard row has that core and precision; name a model")
    estimated: list[Row] = []
    for listed, engines in tables:
        rows = [estimate_row(core, case, engines) for core, case in listed]
        print_cycles(rows, engines)
        estimated += rows
    print_details(estimated)
    if versions := [f"{rival.package} {rival.version}" for name, rival in RIVALS.items() if name in arguments.engines]:
        print("\nThe rivals' packages:", ", ".join(versions))
    if arguments.hot:
        for row in estimated:
            print_hottest(row, arguments.hot)


if __name__ == "__main__":
    main()
