"""The parts of `run`: arrays from and to files, timing, profiling, and the comparison with the oracle."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tvm_acl_fusion.cli.console import print_table, printable
from tvm_acl_fusion.cli.options import write_text
from tvm_acl_fusion.errors import InputError, ModelError, reason_of
from tvm_acl_fusion.measuring import TOLERANCE, relative_error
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


def open_oracle(model: Path | bytes) -> Any:
    """ONNX Runtime with its own rewrites off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # checking a model must not report to anyone
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base of their own
        raise ModelError(f"ONNX Runtime cannot open the model to check it: {reason_of(error)}") from None


def print_agreement(results: Arrays, oracle: Any, feeds: Arrays) -> bool:
    try:
        expected = oracle.run(list(results), dict(feeds))
    except Exception as error:
        raise ModelError(f"ONNX Runtime cannot run the model to check it: {reason_of(error)}") from None
    agrees = True
    for (name, actual), right in zip(results.items(), expected, strict=True):
        # Two right float16 results may be a step or two of that type apart.
        gap, limit = relative_error(actual, right), 2e-3 if right.dtype == np.float16 else TOLERANCE
        verdict = "matches" if gap <= limit else "DIFFERS from"
        print(f"{printable(name)} {verdict} ONNX Runtime: error {gap:.1e} of the largest output (limit {limit:.0e})")
        agrees &= gap <= limit
    return agrees
