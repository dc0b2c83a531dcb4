"""Exports networks of many families, checks each, and prints its ratio to the CPU's peers, the worst first.

    python scripts/sweep.py [--folder models/sweep] [--threads 1] [NAME ...]

Exporting needs the `export` extra, and is skipped for the files that are in the folder. The exit status is 1 if a
network is wrong or refused.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import benchmark
import engines

FAMILIES = {
    "convolutional": (
        "squeezenet regnety_008 ghostnet_100 repvgg_a0 mixnet_s tf_efficientnetv2_b0 res2net50_26w_4s hrnet_w18_small "
        "dla34 inception_v3 resnetv2_50d_gn nf_regnet_b0 mobilenetv4_conv_small repvit_m0_9 convnextv2_atto "
        "convmixer_1024_20_ks9_p14"
    ),
    "transformer or mixer": (
        "deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224 pit_ti_224 pvt_v2_b0 xcit_nano_12_p16_224 "
        "poolformer_s12 resmlp_12_224"
    ),
    "hybrid": (
        "levit_128s efficientformer_l1 edgenext_xx_small fastvit_t8 tiny_vit_5m_224 maxvit_pico_rw_256 efficientvit_b0 "
        "coat_lite_tiny mobilevitv2_050"
    ),
    "segmentation": "lraspp deeplabv3",
    "video": "mc3_18 r2plus1d_18 s3d",
    "other": "raft_small whisper_encoder detr",
}
_NEEDS_TORCH_EXPORT = ("eva02_tiny_patch14_224",)  # the older exporter is five times as fast


class Row(NamedTuple):
    speed_up: float
    name: str
    cells: tuple[object, ...]


def _export(name: str, folder: Path) -> None:
    from export_models import export

    export(name, folder, pretrained=False, torchscript=name not in _NEEDS_TORCH_EXPORT)


def _check(job: engines.Job) -> tuple[float, float]:
    """The largest error, and the share of the time in kernels that TVM lowers itself."""
    import tvm_acl_fusion as acl
    from tvm_acl_fusion.runtime.profile import profile
    from tvm_acl_fusion.validation.comparison import Reference

    session, feeds = acl.InferenceSession(job.model, shapes={job.input: job.shape}, threads=job.threads), job.feeds()
    names = [spec.name for spec in session.get_outputs()]
    results = dict(zip(names, session.run(None, feeds), strict=True))
    verdicts = Reference(job.model, "fp32", feeds, names).compare(results).values()
    if wrong := [verdict for verdict in verdicts if not verdict.matches]:
        raise acl.Error(str(wrong[0]))
    model = session.loaded(feeds)
    ours, times = {x["name"] for group in model.plan["groups"] for x in group["kernels"]}, profile(model, feeds, runs=3)
    share = sum(x.seconds for x in times if x.id not in ours) / sum(x.seconds for x in times)
    return max(verdict.error for verdict in verdicts), share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=" ".join(FAMILIES.values()).split())
    parser.add_argument("--folder", type=Path, default=Path("models/sweep"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    paths = {name: arguments.folder / f"{name}.onnx" for name in arguments.names}
    with benchmark.worker() as exporter:
        for name in (name for name, path in paths.items() if not path.exists()):
            exporter.submit(_export, name, arguments.folder).result()

    from tvm_acl_fusion import Error

    jobs = [engines.Job(*engines.describe(str(path)), threads=arguments.threads) for path in paths.values()]
    workers, rows = {name: benchmark.worker() for name in ["ours", *benchmark.peers_of(jobs[0])]}, []
    for name, job in zip(paths, jobs, strict=True):
        try:
            error, share = workers["ours"].submit(_check, job).result()
        except Error as failure:
            rows.append(Row(0, name, (*[""] * len(workers), f"FAILED: {' '.join(str(failure).split())}")))
        else:
            ours, *peers = times = list(benchmark.race(workers, job, arguments.rounds).values())
            cells = *(seconds * 1e3 for seconds in times), f"{min(peers) / ours:.2f}×", f"{share:.1%}", f"{error:.0e}"
            rows.append(Row(min(peers) / ours, name, cells))
        print(name, *rows[-1].cells[len(workers) :], file=sys.stderr, flush=True)
    benchmark.print_header("model", *(f"{name}, ms" for name in workers), "speed-up", "TVM's fallback", "error")
    for row in sorted(rows):
        benchmark.print_row(row.name, *row.cells)
    for worker in workers.values():
        worker.shutdown()
    sys.exit(not all(row.speed_up for row in rows))


if __name__ == "__main__":
    main()
