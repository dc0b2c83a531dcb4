"""Estimates how fast our kernels multiply on a Mali-G610, from Mesa's code for them, and prints tables in Markdown.

    python scripts/estimate_mali.py models/resnet50.onnx --precision fp32 fp16-fast int8 [--kernels]
    python scripts/estimate_mali.py models/resnet50.onnx --check mali-g52 adreno-660
    python scripts/estimate_mali.py --llvmpipe -m pytest tests/schedules

The estimate is a ceiling. Of each kernel that multiplies it counts the arithmetic in the innermost loop, or all of it
if there is no loop. It leaves out loads, latency and all other kernels, such as Winograd's transforms. A core's peak is
64 MACs a cycle in fp32. Arm's own compiler may do better or worse than Mesa's. For int8 a model's quantised copy is in
int8/ beside it.

The tools and the compilers' output are kept in build/estimates. This needs Debian 12 on x86-64.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from benchmark import print_header, print_row
from estimates import gpus, tools
from estimates.cases import HOST, PRECISIONS, Case, cases_of, run_units, weight_bytes
from estimates.rusticl import run_python_on_llvmpipe
from estimates.valhall import Shader, macs_per_cycle, read_shader

from tvm_acl_fusion.schedules.ops.kernel import Kernel


@dataclass(frozen=True)
class KernelEstimate:
    kernel: Kernel
    launches: int
    build: gpus.Build
    shader: Shader

    @property
    def macs(self) -> int:
        """In one inference."""
        return self.kernel.flops // 2 * self.launches

    @property
    def rate(self) -> float:
        """MACs a cycle and core, or 0 if it has none in its loop."""
        return macs_per_cycle(self.kernel, self.shader) if self.macs else 0

    @property
    def cycles(self) -> float:
        return self.macs / self.rate if self.rate else 0


@dataclass(frozen=True)
class ModelEstimate:
    label: str
    kernels: list[KernelEstimate]
    weight_bytes: int

    @property
    def cycles(self) -> float:
        return sum(x.cycles for x in self.kernels)


def failures_of(builds: dict[str, gpus.Build]) -> list[str]:
    return [f"{name} does not compile: see {build.log}" for name, build in builds.items() if not build.succeeded]


def estimate(case: Case) -> ModelEstimate:
    compilation = case.lower(gpus.G610.target, HOST)
    launches = Counter(unit.kernel for unit in run_units(compilation))
    builds = gpus.build_all(gpus.G610, gpus.sources_of(launches, compilation.options.machine))
    if failures := failures_of(builds):
        raise SystemExit("\n".join(failures))
    kernels = [
        KernelEstimate(kernel, count, builds[kernel.name], read_shader(builds[kernel.name].log.read_text()))
        for kernel, count in launches.items()
    ]
    return ModelEstimate(f"{case.name} {case.precision}", kernels, weight_bytes(compilation))


def print_summary(models: Sequence[ModelEstimate]) -> None:
    counts = "kernels", "at half occupancy", "spilling", "multiplying and spilling"
    print_header(gpus.G610.name, "estimated MACs a cycle and core", "million MACs", *counts, "weights, MB")
    for model in models:
        macs, spilling = sum(x.macs for x in model.kernels if x.rate), [x for x in model.kernels if x.shader.spills]
        halved = sum(x.shader.has_half_the_threads for x in model.kernels)
        numbers = len(model.kernels), halved, len(spilling), sum(x.macs > 0 for x in spilling)
        rate = f"{macs / model.cycles:.1f}" if macs else ""
        print_row(model.label, rate, round(macs / 1e6), *numbers, f"{model.weight_bytes / 1e6:.1f}")
    for model in models:
        if unread := [x.kernel.name for x in model.kernels if x.macs and not x.rate]:
            print(f"\n{model.label} leaves out these kernels, whose loops show no MACs:", ", ".join(unread))


def print_labels(model: ModelEstimate) -> None:
    """Counts the kernels that spill or run at half occupancy, by their kind."""
    spilling = Counter(x.kernel.label for x in model.kernels if x.shader.spills)
    halved = Counter(x.kernel.label for x in model.kernels if x.shader.has_half_the_threads)
    for title, labels in [("spilling", spilling), ("at half occupancy", halved)]:
        if labels:
            print(f"- {model.label}, {title}:", ", ".join(f"{count} {label}" for label, count in labels.most_common()))


def print_kernels(model: ModelEstimate) -> None:
    print()
    estimates = "estimated MACs a cycle", "share of the cycles"
    print_header(model.label, "launches", *estimates, "instructions counted", "registers", "spills", "code")
    for x in sorted(model.kernels, key=lambda x: -x.cycles):
        estimates = (f"{x.rate:.1f}", f"{x.cycles / model.cycles:.1%}") if x.rate else ("", "")
        counts = x.shader.opcodes.total(), x.shader.registers, x.shader.spills
        print_row(x.kernel.name, x.launches, *estimates, *counts, x.build.log.relative_to(tools.CHECKOUT))


def check(gpu: gpus.Gpu, case: Case) -> bool:
    """Whether all of our kernels compile, those that pack the weights too."""
    compilation = case.lower(gpu.target, HOST)
    builds = gpus.build_all(gpu, gpus.sources_of(compilation.kernels, compilation.options.machine))
    failures = failures_of(builds)
    summary = f"{len(builds) - len(failures)} of {len(builds)} kernels compile for {gpu.name}"
    print(f"{case.name} {case.precision}: {summary}", *failures, sep="\n")
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL.onnx[@SHAPE]")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["fp32"])
    parser.add_argument("--kernels", action="store_true", help="add a table of each model's kernels")
    parser.add_argument("--check", nargs="+", choices=list(gpus.OTHERS), help="only check that the kernels compile")
    parser.add_argument(
        "--llvmpipe",
        nargs=argparse.REMAINDER,
        help="run Python with these arguments, with Rusticl's llvmpipe as OpenCL",
    )
    arguments = parser.parse_args()
    if bool(arguments.models) == bool(arguments.llvmpipe):
        parser.error("give either models, or --llvmpipe and Python's arguments")
    if arguments.llvmpipe:
        sys.exit(run_python_on_llvmpipe(arguments.llvmpipe))
    cases = [case for model in arguments.models for case in cases_of(model, arguments.precision)]
    if arguments.check:
        results = [check(gpus.OTHERS[name], case) for name in arguments.check for case in cases]
        sys.exit(0 if all(results) else 1)
    models = [estimate(case) for case in cases]
    print_summary(models)
    print()
    for model in models:
        print_labels(model)
    if arguments.kernels:
        for model in models:
            print_kernels(model)


if __name__ == "__main__":
    main()
