"""Implements `quantize`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tvm_acl_fusion.cli import console, options


def command(
    model: options.Model,
    calibration: Annotated[Path, typer.Option(metavar="PATH", help="Typical inputs: .npz, .npy, or a folder of them.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to save the int8 model.")],
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Make an int8 ONNX model from a float32 one."""
    from tvm_acl_fusion.accuracy.quantize import quantize

    options.check_output(output, model, calibration)
    with console.progress() as step:
        quantize(model, calibration, output, keep_fp32=keep_fp32 or (), progress=step)
    check = shlex.join(map(str, ["tvm-acl-fusion", "compare", model, output, "--inputs", calibration]))
    print(
        console.printable(f"Saved {output} ({output.stat().st_size / 1e6:.1f} MB). To check it, best on other inputs:")
    )
    print(console.printable(f"  {check}"))
