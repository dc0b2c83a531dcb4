"""Prints what several commands say about a plan, its records and its outputs."""

from collections.abc import Callable, Mapping
from typing import Any

from tvm_acl_fusion.cli.console import printable
from tvm_acl_fusion.precision import precision_of


def print_summary(plan: Mapping[str, Any]) -> None:
    operators = sum(len(group["ops"]) for group in plan["groups"])
    kernels = len({x["name"] for group in plan["groups"] for x in group["kernels"] if x["stage"] == "run"})
    print(
        f"For {plan['target']} in {precision_of(plan)}: {operators} operators in {len(plan['groups'])} fused groups,\n"
        f"which run as {kernels} kernels; {len(plan['unfused'])} left to TVM."
    )


def print_records(plan: Mapping[str, Any]) -> None:
    records, tuned = plan["records"], sum(group["tuned"] for group in plan["groups"])
    text = f"Applied {records['applied']} record(s) to {tuned} of {len(plan['groups'])} groups"
    if records["device"]:
        text += f", tuned on {records['device']}"
    if others := records["other_devices"]:
        text += f". Left out those made for another device: {', '.join(others)}"
    print(printable(text))


def print_peer(model: Any, feeds: Mapping[str, Any], threads: int, ours: Callable[[], object]) -> None:
    from tvm_acl_fusion.validation.peer_timing import time_onnx_runtime

    peer = time_onnx_runtime(model, feeds, threads, ours)
    print(f"ONNX Runtime: {peer.seconds * 1e3:.3f} ms on {peer.threads} CPU thread(s). Speed-up: {peer.ratio:.2f}×")


def print_agreement(results: Mapping[str, Any], model: Any, feeds: Mapping[str, Any], plan: Mapping[str, Any]) -> bool:
    """Prints each output's verdict, and returns whether all match. `model` is a path or a ModelProto."""
    from tvm_acl_fusion.validation.comparison import Reference  # only now, because a board has no onnx

    verdicts = Reference(model, precision_of(plan), feeds, list(results)).compare(results)
    for name, verdict in verdicts.items():
        print(printable(f"{name} {verdict}"))
    return all(verdict.matches for verdict in verdicts.values())
