"""The parts of `run`: arrays from and to files, timing, profiling, and the comparison with the oracle."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tvm_acl_fusion.cli.console import print_table, printable
from tvm_acl_fusion.cli.options import write_text
from tvm_acl_fusion.errors import InputError, reason_of
from tvm_acl_fusion.precision import precision_of
from tvm_acl_fusion.runtime.compiled import is_compiled
from tvm_acl_fusion.runtime.files import replacing
from tvm_acl_fusion.runtime.profile import KernelTime, chrome_trace

Arrays = Mapping[str, np.ndarray]


def read_inputs(path: Path) -> dict[str, np.ndarray]:
    cure = "save the inputs by name, as in numpy.savez(file, input=x)"
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is not an .npz file; {cure}")
        with np.load(path) as arrays:
            return dict(arrays)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}: {reason_of(error)}; {cure}") from None


def write_outputs(path: Path, arrays: Arrays) -> None:
    """As numpy.savez would, which takes names as keywords and so cannot save one called `file`."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def print_outputs(results: Arrays) -> None:
    rows = [
        [
            name,
            "×".join(map(str, y.shape)),
            y.dtype,
            *(f"{float(f(y)):.6g}" if y.size else "" for f in (np.min, np.max)),
        ]
        for name, y in results.items()
    ]
    print_table(["output", "shape", "type", ">min", ">max"], rows)


def print_profile(times: list[KernelTime], trace: Path) -> None:
    total = sum(kernel.seconds for kernel in times)
    rows = [
        [
            kernel.id,
            f"{kernel.seconds * 1e6:.1f}",
            f"{kernel.seconds / total:.1%}",
            f"{kernel.flops / kernel.seconds / 1e9:.1f}" if kernel.flops and kernel.seconds else "",
            ", ".join(kernel.nodes),
        ]
        for kernel in times
    ]
    print_table(["kernel", ">µs", ">share", ">GFLOP/s", "nodes"], rows)
    write_text(trace, json.dumps(chrome_trace(times)))
    print(f"{len(times)} kernels, {total * 1e3:.3f} ms. Wrote the Chrome trace {trace}")


def model_to_check(model: Path, against: Path | None) -> Path:
    if is_compiled(against or model):
        raise InputError("--check needs the ONNX model, which a compiled file does not hold; add --against MODEL.onnx")
    return against or model


def print_agreement(results: Arrays, model: Any, feeds: Arrays, plan: Mapping[str, Any]) -> bool:
    """`model` is a path or a ModelProto."""
    from tvm_acl_fusion import oracle  # only now, because a board has no onnx
    from tvm_acl_fusion.frontend import read_model

    expected = oracle.Oracle(model).run(list(results), feeds)
    agrees = True
    for name, limit in oracle.limits(read_model(model), precision_of(plan), feeds, expected).items():
        gap = oracle.error_of(results[name], expected[name])
        verdict = "matches" if gap <= limit else "DIFFERS from"
        print(f"{printable(name)} {verdict} ONNX Runtime: error {gap:.1e} of the largest output (limit {limit:.1e})")
        agrees &= gap <= limit
    return agrees
