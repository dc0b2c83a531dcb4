"""What the commands say about tuning and records."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvm_acl_fusion.cli.console import print_table, printable

if TYPE_CHECKING:
    from tvm_acl_fusion.tuning.tuner import TuningResult


def print_records(plan: dict[str, Any]) -> None:
    records, tuned = plan["records"], sum(group["tuned"] for group in plan["groups"])
    text = f"Applied {records['applied']} record(s) to {tuned} of {len(plan['groups'])} groups"
    if records["device"]:
        text += f", tuned on {records['device']}"
    if others := records["other_devices"]:
        text += f". Left out those made for another device: {', '.join(others)}"
    print(printable(text))


def _gain(before: float, after: float) -> str:
    return f"{before / after:.2f}×" if after else ""


def print_gains(result: "TuningResult", records: Path) -> None:
    rows = [
        [
            x.layer,
            x.count,
            x.trials,
            f"{x.before * 1e6:.1f}",
            f"{x.after * 1e6:.1f}",
            _gain(x.before, x.after),
            x.choice,
        ]
        for x in result.layers
    ]
    if rows:
        print_table(["layer", ">count", ">trials", ">before µs", ">after µs", ">gain", "method and config"], rows)
    else:
        print("The model has no fused conv or matmul, so there is nothing to tune.")
    print(f"\nTried {result.tried} candidates on {printable(result.device)}, and dropped {result.failed} for faults.")
    latencies = f"{result.before * 1e3:.3f} ms before, {result.after * 1e3:.3f} ms after"
    print(f"Whole model: {latencies} ({_gain(result.before, result.after)})")
    print(f"The records are in {printable(records)}, for the target {printable(result.target)}.")
