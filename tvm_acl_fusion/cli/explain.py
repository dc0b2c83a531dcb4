"""Implements `explain`."""

import json
import shutil
import textwrap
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
    keep_fp32: options.KeepFp32 = None,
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
        if source or target or host or device or shapes or typical or precision or keep_fp32 or records:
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

            settings = resolve_options(
                target or "cpu",
                host,
                device,
                precision,
                records,
                step,
                typical_shapes=typical,
                keep_fp32=keep_fp32 or (),
            )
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


def _print_wrapped(label: object, text: str) -> None:
    """A table would fold its seven columns on a terminal, so each step is a few indented lines."""
    first, width = f"{label:>4}  ", shutil.get_terminal_size().columns
    wrapper = textwrap.TextWrapper(width, first, " " * 8, break_long_words=False, break_on_hyphens=False)
    if text:
        print(wrapper.fill(console.printable(text)))


def _print_plan(plan: Mapping[str, Any]) -> None:
    print("step  fused operators (output shape), then method and config, and nodes")
    decisions = defaultdict(list)
    for group in plan["groups"]:
        method = f"{group['method'] or ''}{' (tuned)' if group['tuned'] else ''} {_config(group['config'] or {})}"
        _print_wrapped(group["step"], f"{' → '.join(group['ops'])} ({'×'.join(map(str, group['shape']))})")
        _print_wrapped("", "; ".join(filter(None, [method.strip(), _memory(group["memory"])])))
        _print_wrapped("", ", ".join(group["nodes"]))
        for x in group.get("fusions", ()):  # a compiled file of version 1 has none
            decisions[x["kind"], "yes" if x["fused"] else "no", x["reason"]].append(str(group["step"]))
    if decisions:
        print("\nmade  fusion across layers, and why")
    for (kind, is_made, reason), steps in sorted(decisions.items()):
        _print_wrapped(is_made, f"{kind}: {reason} (step{'s' * (len(steps) > 1)} {', '.join(steps)})")
    if plan["unfused"]:
        print("\nstep  left to TVM and why, then nodes")
    for entry in plan["unfused"]:
        _print_wrapped(entry["step"], f"{entry['op']}: {entry['reason']}")
        _print_wrapped("", ", ".join(entry["nodes"]))
    print()
    report.print_summary(plan)
