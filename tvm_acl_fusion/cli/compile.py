"""Implements `compile`."""

from pathlib import Path
from typing import Annotated

import typer

from tvm_acl_fusion.cli import console, options, report


def command(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to save it.")],
    target: options.Target = None,
    host: options.Host = None,
    device: options.Device = None,
    shape: options.Shape = None,
    typical_shape: options.TypicalShape = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    records: options.Records = None,
) -> None:
    """Compile an ONNX model into one file."""
    from tvm_acl_fusion.compiler.model import compile

    options.check_output(output, model, records)
    with console.progress() as step:
        compiled = compile(
            model,
            target or "cpu",
            options.parse_shapes(shape),
            precision,
            records,
            host=host,
            device=device,
            typical_shapes=options.parse_typical_shapes(typical_shape),
            keep_fp32=keep_fp32 or (),
            progress=step,
        )
        step("Saving")
        compiled.save(output)
    if records:
        report.print_records(compiled.plan)
    print(f"Saved {output} for {compiled.requirements.target} ({output.stat().st_size / 1e6:.1f} MB)")
