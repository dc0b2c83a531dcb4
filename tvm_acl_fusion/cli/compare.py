"""Implements `compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tvm_acl_fusion.cli import console, options

if TYPE_CHECKING:
    from tvm_acl_fusion.accuracy.compare import Comparison


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The float32 ONNX model.")],
    inputs: Annotated[Path, typer.Option(metavar="PATH", help="Typical inputs: .npz, .npy, or a folder of them.")],
    quantized: Annotated[Path | None, typer.Argument(metavar="[QUANTIZED]", help="Its quantised copy.")] = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    target: options.Target = None,
    device: options.Device = None,
    threads: options.Threads = None,
    layers: Annotated[int, typer.Option(min=0, metavar="N", help="How many layers to list. 0 skips the ranking.")] = 10,
) -> None:
    """Measure what int8 or a precision costs, and which layers are to blame."""
    from tvm_acl_fusion.accuracy.compare import compare

    with console.progress() as step:
        result = compare(
            model,
            inputs,
            quantized,
            precision=precision,
            keep_fp32=keep_fp32 or (),
            target=target or "cpu",
            device=device,
            threads=threads,
            rank_layers=layers > 0,
            progress=step,
        )
    _print_outputs(result)
    if result.layers and layers:
        print(f"\nThe outputs when one layer alone rounds, for the worst of {len(result.layers)} layers:")
        rows = [[f"{x.share:.1%}", f"{x.snr_db:.1f}", x.operator, x.name] for x in result.layers[:layers]]
        console.print_table([">noise share", ">SNR dB", "operator", "node"], rows)
        print(f"\nTo keep a layer in float32, give --keep-fp32 NODE{' to quantize' if quantized else ''}.")
    elif layers:
        print("\nNo rounded tensor was found in the model, so no layer is ranked.")


def _print_outputs(result: "Comparison") -> None:
    print(f"Against fp32, over {result.inputs} input(s):")
    rows = [
        [
            x.name,
            "" if x.top1 is None else f"{x.top1:.1%}",
            f"{x.cosine:.6f}",
            f"{x.snr_db:.1f}",
            f"{x.worst_snr_db:.1f}",
        ]
        for x in result.outputs
        if x.other_shapes < result.inputs
    ]
    console.print_table(["output", ">top-1 agreement", ">cosine", ">SNR dB", ">worst input's SNR"], rows)
    for x in (x for x in result.outputs if x.other_shapes):
        print(console.printable(f"{x.name} has another shape for {x.other_shapes} input(s), which are left out."))
