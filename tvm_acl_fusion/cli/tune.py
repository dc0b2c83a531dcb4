"""Implements `tune`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tvm_acl_fusion.cli import console, options
from tvm_acl_fusion.cli.console import print_table, printable

if TYPE_CHECKING:
    from tvm_acl_fusion.tuning.tuner import TuningResult

_NEGLIGIBLE_SHARE = 0.1


def command(
    model: options.Model,
    records: Annotated[Path, typer.Option(metavar="FILE", help="Where the records go. Tuning resumes from it.")],
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="The time for all of it.")] = 300,
    target: options.Target = None,
    host: options.Host = None,
    device: options.Device = None,
    shape: options.Shape = None,
    typical_shape: options.TypicalShape = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    threads: options.Threads = None,
    rpc: options.Rpc = None,
    tracker: options.Tracker = None,
    key: options.Key = None,
    secret: options.Secret = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="When a candidate counts as hung.")] = 30,
) -> None:
    """Search each layer's method and tiles on the device."""
    from tvm_acl_fusion.tuning.tuner import tune

    options.check_output(records, model)
    try:
        with console.progress(log_seconds=min(budget / 10, 10)) as step:
            result = tune(
                model,
                target or "cpu",
                records,
                budget,
                rpc,
                tracker=tracker,
                key=key,
                secret=secret,
                shapes=options.parse_shapes(shape),
                typical_shapes=options.parse_typical_shapes(typical_shape),
                precision=precision,
                host=host,
                device=device,
                threads=threads,
                timeout=timeout,
                keep_fp32=keep_fp32 or (),
                progress=step,
            )
    except KeyboardInterrupt:
        print("Stopped. The finished records are saved; run this again to resume.", file=sys.stderr)
        raise
    print_gains(result, records)


def _gain(before: float, after: float, noise: float) -> str:
    """Empty for a change that is within the noise."""
    return f"{before / after:.2f}×" if after and abs(before / after - 1) > noise else ""


def print_gains(result: "TuningResult", records: Path) -> None:
    rows = []
    for x in result.layers:
        times = f"{x.before * 1e6:.1f}", f"{x.after * 1e6:.1f}", _gain(x.before, x.after, x.noise)
        rows.append([x.layer, x.count, x.trials, *times, x.choice])
    if rows:
        print_table(["layer", ">count", ">trials", ">before µs", ">after µs", ">gain", "method and config"], rows)
    else:
        print("The model has no fused conv or matmul, so there is nothing to tune.")
    print(f"\nTried {result.tried} candidates on {printable(result.device)}, and dropped {result.failed} for faults.")
    if result.links is not None:
        print(f"Tried layers as one kernel and apart, and kept {result.links} choices.")
    latencies = f"{result.before * 1e3:.3f} ms before, {result.after * 1e3:.3f} ms after"
    gain = _gain(result.before, result.after, result.noise) or f"no gain beyond the noise of {result.noise:.0%}"
    print(f"Whole model: {latencies} ({gain})")
    if result.untried > _NEGLIGIBLE_SHARE:
        print(
            f"The budget was too small: layers that take {result.untried:.0%} of the model's time were not tried. "
            "Run this again with a larger --budget, and it resumes."
        )
    print(f"The records are in {printable(records)}, for the target {printable(result.target)}.")
