"""Implements `run`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from tvm_acl_fusion.cli import console, options, report
from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.precision import check_precision


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL_OR_FILE", help="An ONNX model or a compiled one.")],
    target: options.Target = None,
    host: options.Host = None,
    device: options.Device = None,
    shape: options.Shape = None,
    typical_shape: options.TypicalShape = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    records: options.Records = None,
    threads: options.Threads = None,
    rpc: options.Rpc = None,
    tracker: options.Tracker = None,
    key: options.Key = None,
    secret: options.Secret = None,
    inputs: Annotated[Path | None, typer.Option(metavar="NPZ", help="Inputs by name. Default: seeded random.")] = None,
    outputs: Annotated[Path | None, typer.Option(metavar="NPZ", help="Save the outputs by name.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compare with ONNX Runtime and time it; exit with 1 on a mismatch.")
    ] = False,
    against: Annotated[
        Path | None, typer.Option(metavar="ONNX", help="For --check of a compiled file: its model.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel, and write a Chrome trace.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="JSON", help="Where. Default: MODEL.trace.json, here.")] = None,
) -> None:
    """Run a model, and print its outputs' ranges and its latency."""
    from tvm_acl_fusion.api import npz
    from tvm_acl_fusion.cli import execution
    from tvm_acl_fusion.cli.profile import print_profile
    from tvm_acl_fusion.rpc.connection import Endpoint
    from tvm_acl_fusion.runtime.compiled import is_compiled
    from tvm_acl_fusion.runtime.profile import chrome_trace

    check_precision(precision)
    if profile and not trace:
        trace = Path(f"{model.stem}.trace.json")
    for path in filter(None, (outputs, trace)):
        options.check_output(path, model, inputs, against, records)
    oracle_model = against or (model if check else None)
    if is_compiled(oracle_model):
        raise InputError("--check needs the ONNX model, which a compiled file does not hold; add --against MODEL.onnx")
    feeds, shapes = npz.read_inputs(inputs) if inputs else None, options.parse_shapes(shape)
    endpoint = Endpoint.parse(rpc, tracker, key, secret)
    with console.progress() as step:
        request = execution.Request(
            model,
            target,
            host,
            device,
            shapes,
            options.parse_typical_shapes(typical_shape),
            precision,
            keep_fp32 or (),
            records,
            threads,
            feeds,
            bool(trace),
            step,
        )
        done = execution.run(request, endpoint)
    if outputs:
        npz.write_outputs(outputs, done.results)
    if records:
        report.print_records(done.plan)
    _print_outputs(done.results)
    print(f"Latency: {done.latency * 1e3:.3f} ms on {console.printable(done.device)}")
    if trace:
        print_profile(done.kernels, done.plan)
        options.write_text(trace, json.dumps(chrome_trace(done.kernels)))
        milliseconds = sum(kernel.seconds for kernel in done.kernels) * 1e3
        print(f"{len(done.kernels)} kernels, {milliseconds:.3f} ms. Wrote the Chrome trace {trace}")
    if oracle_model and not report.print_agreement(done.results, oracle_model, done.feeds, done.plan):
        raise typer.Exit(1)
    if oracle_model and (session := done.session):
        threads = session.loaded(done.feeds).executor.threads
        report.print_peer(oracle_model, done.feeds, threads, lambda: session.run(None, done.feeds))


def _print_outputs(results: Mapping[str, Any]) -> None:
    rows = []
    for name, y in results.items():
        extremes = [f"{float(y.min()):.6g}", f"{float(y.max()):.6g}"] if y.size else ["", ""]
        rows.append([name, "×".join(map(str, y.shape)), y.dtype, *extremes])
    console.print_table(["output", "shape", "type", ">min", ">max"], rows)
