"""The commands and their options."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tvm_acl_fusion.cli import console
from tvm_acl_fusion.cli.options import Device, Host, Model, Precision, Shape, Target, Threads, parse_shapes, write_text

app = typer.Typer(
    help="Runs ONNX models through fused TVM kernels, on CPUs and OpenCL GPUs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(target: Target = None, device: Device = None, threads: Threads = None) -> None:
    """Compile, check and time a ResNet-50 that needs no download."""
    from tvm_acl_fusion.cli.demo import run_demo

    run_demo(target or "cpu", device, threads)


@app.command()
def compile(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to save it.")],
    target: Target = None,
    host: Host = None,
    device: Device = None,
    shape: Shape = None,
    precision: Precision = None,
) -> None:
    """Compile an ONNX model into one file."""
    from tvm_acl_fusion.cli.options import check_output
    from tvm_acl_fusion.compiler.model import compile

    check_output(output, model)
    with console.progress() as step:
        compiled = compile(
            model, target or "cpu", parse_shapes(shape), precision, host=host, device=device, progress=step
        )
        step("Saving")
        compiled.save(output)
    print(f"Saved {output} for {compiled.requirements.target} ({output.stat().st_size / 1e6:.1f} MB)")


@app.command()
def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL_OR_FILE", help="An ONNX model or a compiled one.")],
    target: Target = None,
    host: Host = None,
    device: Device = None,
    shape: Shape = None,
    precision: Precision = None,
    threads: Threads = None,
    inputs: Annotated[Path | None, typer.Option(metavar="NPZ", help="Inputs by name. Default: seeded random.")] = None,
    outputs: Annotated[Path | None, typer.Option(metavar="NPZ", help="Save the outputs by name.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compare with ONNX Runtime; exit with 1 on a mismatch.")
    ] = False,
    against: Annotated[
        Path | None, typer.Option(metavar="ONNX", help="For --check of a compiled file: its model.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel, and write a Chrome trace.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="JSON", help="Where. Default: MODEL.trace.json, here.")] = None,
) -> None:
    """Run a model, and print its outputs' ranges and its latency."""
    from tvm_acl_fusion.cli import running
    from tvm_acl_fusion.cli.options import check_output
    from tvm_acl_fusion.session import InferenceSession

    if profile and not trace:
        trace = Path(f"{model.stem}.trace.json")
    for path in filter(None, (outputs, trace)):
        check_output(path, model, inputs, against)
    oracle_model = running.model_to_check(model, against) if check or against else None
    feeds, shapes = running.read_inputs(inputs) if inputs else None, parse_shapes(shape)
    with console.progress() as step:
        session = InferenceSession(
            model, target, shapes, precision, threads=threads, device=device, host=host, progress=step
        )
        feeds = running.random_inputs(session.get_inputs()) if feeds is None else feeds
        step("Running")
        results = dict(zip((spec.name for spec in session.get_outputs()), session.run(None, feeds), strict=True))
        latency = running.latency(lambda: session.run(None, feeds))
    if outputs:
        running.write_outputs(outputs, results)
    running.print_outputs(results)
    print(f"Latency: {latency * 1e3:.3f} ms on {running.describe_device(session.loaded(feeds))}")
    if trace:
        running.print_profile(session.loaded(feeds), feeds, trace)
    if oracle_model and not running.print_agreement(results, running.open_oracle(oracle_model), feeds):
        raise typer.Exit(1)


@app.command()
def explain(
    model: Model,
    target: Target = None,
    host: Host = None,
    device: Device = None,
    shape: Shape = None,
    precision: Precision = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the partition.")] = None,
    source: Annotated[bool, typer.Option("--source", help="Print the kernels: OpenCL C, or TIR for a CPU.")] = False,
) -> None:
    """Show what fuses, how, and why the rest does not."""
    from tvm_acl_fusion.cli import explaining
    from tvm_acl_fusion.cli.drawing import draw
    from tvm_acl_fusion.cli.options import check_output
    from tvm_acl_fusion.precision import check_precision

    check_precision(precision)
    if svg:
        check_output(svg, model)
    with console.progress() as step:
        step("Fusing operators")
        plan, code = explaining.explain(model, target, host, device, parse_shapes(shape), with_source=source)
    if svg:
        write_text(svg, draw(plan))
    if as_json:
        print(json.dumps(plan | ({"source": code} if source else {}), indent=2))
    elif source:
        print(code)
    else:
        explaining.print_plan(plan)


@app.command()
def devices() -> None:
    """List this machine's CPU and OpenCL devices. The target opencl takes the first of those."""
    from tvm_acl_fusion.cli.explaining import print_devices

    print_devices()
