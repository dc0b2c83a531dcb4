"""Implements `explain`."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tvm_acl_fusion.cli import console, options, report
from tvm_acl_fusion.cli.svg import draw
from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.precision import check_precision


def command(
    model: options.Model,
    target: options.Target = None,
    host: options.Host = None,
    device: options.Device = None,
    shape: options.Shape = None,
    typical_shape: options.TypicalShape = None,
    precision: options.Precision = None,
    records: options.Records = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the partition.")] = None,
    source: Annotated[bool, typer.Option("--source", help="Print the kernels: OpenCL C, or TIR for a CPU.")] = False,
) -> None:
    """Show what fuses, how, and why the rest does not."""
    from tvm_acl_fusion.runtime.compiled import CompiledModel, is_compiled

    check_precision(precision)
    if svg:
        options.check_output(svg, model, records)
    shapes, typical, code = options.parse_shapes(shape), options.parse_typical_shapes(typical_shape), ""
    if is_compiled(model):
        if source or target or host or device or shapes or typical or precision or records:
            advice = "for --source or other settings, give the ONNX model"
            raise InputError(f"a compiled file holds only its own plan; {advice}")
        plan = CompiledModel.load(model).plan
    else:
        with console.progress() as step:
            from tvm_acl_fusion.compiler import codegen
            from tvm_acl_fusion.compiler.model import lower_model
            from tvm_acl_fusion.compiler.options import resolve_options
            from tvm_acl_fusion.compiler.report import describe
            from tvm_acl_fusion.frontend import read_model

            settings = resolve_options(target or "cpu", host, device, precision, records, step, typical_shapes=typical)
            compilation, _ = lower_model(read_model(model), shapes, settings)
            plan = describe(compilation)
            if source:
                code = codegen.source_of(compilation.kernels, settings.machine)
    if svg:
        options.write_text(svg, draw(plan))
    if as_json:
        print(json.dumps(plan | ({"source": code} if source else {}), indent=2))
    elif source:
        print(code)
    else:
        _print_plan(plan)
        if records:
            report.print_records(plan)


def _config(config: Mapping[str, Any]) -> str:
    shown = {name: "×".join(map(str, value)) if isinstance(value, list) else value for name, value in config.items()}
    return " ".join(name if value is True else f"{name}={value}" for name, value in shown.items() if value)


def _memory(tensors: Sequence[Mapping[str, Any]]) -> str:
    totals: Counter[str] = Counter()
    for tensor in tensors:
        totals[tensor["lifetime"]] += tensor["bytes"]
    return ", ".join(f"{size / 1024:,.0f} KiB {lifetime}" for lifetime, size in totals.items())


def _print_plan(plan: Mapping[str, Any]) -> None:
    rows = []
    for group in plan["groups"]:
        method = f"{group['method']} (tuned)" if group["tuned"] else group["method"]
        details = _config(group["config"]), _memory(group["memory"]), ", ".join(group["nodes"])
        rows.append([group["step"], " → ".join(group["ops"]), "×".join(map(str, group["shape"])), method, *details])
    console.print_table([">step", "fused operators", "output", "method", "config", "auxiliary memory", "nodes"], rows)
    decisions = defaultdict(list)
    for group in plan["groups"]:
        for x in group.get("fusions", ()):  # a compiled file of version 1 has none
            decisions[x["kind"], "yes" if x["fused"] else "no", x["reason"]].append(str(group["step"]))
    if decisions:
        print()
        rows = [[*decision, ", ".join(steps)] for decision, steps in sorted(decisions.items())]
        console.print_table(["fusion across layers", "made", "why", "steps"], rows)
    if plan["unfused"]:
        print()
        rows = [[entry["step"], entry["op"], entry["reason"], ", ".join(entry["nodes"])] for entry in plan["unfused"]]
        console.print_table([">step", "left to TVM", "why", "nodes"], rows)
    print()
    report.print_summary(plan)
