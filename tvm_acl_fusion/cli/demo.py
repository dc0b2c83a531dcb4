"""Implements `demo`."""

import time
from collections import Counter

import typer

from tvm_acl_fusion.cli import console, options, report


def command(
    target: options.Target = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Compile, check and time a ResNet-50 that needs no download."""
    from tvm_acl_fusion.api.session import InferenceSession
    from tvm_acl_fusion.cli.sample_model import sample_model
    from tvm_acl_fusion.runtime import metrics

    print("ResNet-50 with seeded random weights\n")
    with console.progress() as step:
        step("Making the weights")
        model = sample_model()
        model.graph.node[-1].output[0] = model.graph.output[0].name = "logits"
        target = target or "cpu"
        start = time.perf_counter()
        session = InferenceSession(model, target, precision=precision, threads=threads, device=device, progress=step)
        ready = time.perf_counter() - start
        step("Running")
        feeds = metrics.random_inputs(session.get_inputs())
        results = {"logits": session.run(None, feeds)[0]}
        latency = metrics.latency(lambda: session.run(None, feeds), seconds=1)
    loaded = session.loaded(feeds)
    kinds = Counter((" → ".join(group["ops"]), group["method"]) for group in loaded.plan["groups"])
    console.print_table([">groups", "operators", "method"], [[count, *kind] for kind, count in kinds.most_common()])
    report.print_summary(loaded.plan)
    print(f"Ready in {ready:.1f} s\n")
    agrees = report.print_agreement(results, model, feeds, loaded.plan)
    print(f"Latency: {latency * 1e3:.2f} ms on {metrics.describe_device(loaded)}")
    report.print_peer(model, feeds, loaded.executor.threads, lambda: session.run(None, feeds))
    if not agrees:
        raise typer.Exit(1)
