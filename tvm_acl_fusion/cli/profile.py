"""Prints the times of a model's kernels, and their totals by operator."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tvm_acl_fusion.cli import console
from tvm_acl_fusion.runtime.profile import KernelTime


def print_profile(times: Sequence[KernelTime], plan: Mapping[str, Any]) -> None:
    """The slowest first. A kernel's steps are those that `explain` lists."""
    groups = defaultdict(list)
    for group in plan["groups"]:
        for kernel in group["kernels"]:
            groups[kernel["name"]].append(group)
    total = sum(kernel.seconds for kernel in times) or 1
    rows, seconds, counts = [], defaultdict[str, float](float), Counter[str]()
    for kernel in sorted(times, key=lambda kernel: -kernel.seconds):
        own = groups[kernel.id]
        rate = f"{kernel.flops / kernel.seconds / 1e9:.1f}" if kernel.flops and kernel.seconds else ""
        steps = ",".join(str(group["step"]) for group in own)
        node = kernel.nodes[0] if kernel.nodes else ""
        rows.append([kernel.id, steps, f"{kernel.seconds * 1e6:.1f}", f"{kernel.seconds / total:.1%}", rate, node])
        operator = " + ".join(group["ops"][0] for group in own) or "left to TVM"
        seconds[operator] += kernel.seconds
        counts[operator] += 1
    console.print_table(["kernel", ">step", ">µs", ">share", ">GFLOP/s", "first node"], rows)
    print()
    ranked = sorted(seconds.items(), key=lambda item: -item[1])
    rows = [[name, str(counts[name]), f"{own * 1e6:.1f}", f"{own / total:.1%}"] for name, own in ranked]
    console.print_table(["operator", ">kernels", ">µs", ">share"], rows)
