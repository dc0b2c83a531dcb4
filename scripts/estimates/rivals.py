"""The engines beside us, and the file that each runs."""

import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from estimates import tools
from estimates.cases import Case

UNSUPPORTED = 3  # the exit status of tflite.py for a model that it cannot write


class Unsupported(Exception):
    """The model has no file in the engine's format."""


def arithmetic_of(case: Case) -> str:
    """The rivals have one fp16, which multiplies and sums in halves."""
    return case.precision.removesuffix("-fast")


def _onnx_file(case: Case, folder: Path) -> Path:
    return case.job.model


def _tflite_file(case: Case, folder: Path) -> Path:
    path = folder / "model.tflite"
    command: tools.Command = [sys.executable, "-m", "estimates.tflite", case.given.model, path, arithmetic_of(case)]
    environment = os.environ | {"PYTHONPATH": f"{tools.SCRIPTS}:{tools.converters()}"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode == UNSUPPORTED:
        raise Unsupported(done.stdout.strip())
    done.check_returncode()
    return path


def _ncnn_file(case: Case, folder: Path) -> Path:
    (folder / "model.onnx").symlink_to(case.given.model.resolve())  # pnnx writes many files beside its input
    command: tools.Command = [
        tools.converters() / "pnnx/pnnx",
        "model.onnx",
        f"inputshape={list(case.job.shape)}",
        "fp16=0",
    ]
    if (done := subprocess.run(command, cwd=folder, capture_output=True)).returncode:
        raise Unsupported(f"pnnx ended with {done.returncode}")
    return folder / "model.ncnn.param"


@dataclass(frozen=True)
class Rival:
    name: str
    package: str
    arithmetics: tuple[str, ...]
    convert: Callable[[Case, Path], Path]
    reads_onnx: bool = False  # the others start from the float32 model, for int8 too

    @property
    def version(self) -> str:
        (found,) = importlib.metadata.distributions(name=self.package, path=[str(tools.rivals())])
        return found.version


RIVALS = {
    "onnxruntime": Rival("ONNX Runtime", "onnxruntime", ("fp32", "int8"), _onnx_file, reads_onnx=True),
    "xnnpack": Rival("XNNPACK", "ai_edge_litert", ("fp32", "fp16", "int8"), _tflite_file),
    "ncnn": Rival("ncnn", "ncnn", ("fp32", "fp16"), _ncnn_file),
}
