"""Checks whole networks against ONNX Runtime, in this process and from a saved file in a new one.

    python scripts/check_models.py --target opencl models/*.onnx shufflenet densenet121 inception_v1

A name with no .onnx is one of the light models of the `onnx` package, with seeded random weights. It also fails if a
conv, matmul or pool is left to TVM, and lists what is left and the kernels that are element-wise alone.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from engines import model_and_shape

import tvm_acl_fusion as acl
from schedules.vocabulary.elementwise import ARITY
from tvm_acl_fusion.cli.demo import sample_model
from tvm_acl_fusion.cli.running import open_oracle
from tvm_acl_fusion.measuring import TOLERANCE, random_inputs, relative_error


def check(argument: str, target: str, folder: Path) -> bool:
    path, shape = model_and_shape(argument)
    model = path.read_bytes() if ".onnx" in argument else sample_model(argument).SerializeToString()
    oracle = open_oracle(model)
    compiled = acl.compile(model, target, {oracle.get_inputs()[0].name: shape} if shape else None)
    session = acl.InferenceSession(compiled)
    feeds = random_inputs(session.get_inputs())
    compiled.save(folder / "model.so")
    np.savez(folder / "in.npz", allow_pickle=False, **feeds)
    command = [sys.executable, "-m", "tvm_acl_fusion", "run", "model.so", "--inputs", "in.npz", "--outputs", "out.npz"]
    device = session.loaded(feeds).executor.device_name
    printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert f"on {device}" in printed, f"the new process did not use {device}: {printed}"
    expected = oracle.run(None, feeds)
    here, apart = (
        max(map(relative_error, results, expected))
        for results in (session.run(None, feeds), np.load(folder / "out.npz").values())
    )
    left = Counter(entry["op"] for entry in compiled.plan["unfused"])
    alone = sum(group["ops"][0] in ARITY for group in compiled.plan["groups"])
    right = max(here, apart) <= TOLERANCE and not any(word in op for op in left for word in ("conv", "matmul", "pool"))
    print(
        f"{'ok' if right else 'FAILED'} {Path(argument).name} on {device}: error "
        f"{here:.1e}, from the file {apart:.1e}; {alone} element-wise kernels; left to TVM: {dict(left)}",
        flush=True,
    )
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL.onnx[@SHAPE]|NAME")
    parser.add_argument("--target", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = [check(model, arguments.target, Path(folder)) for model in arguments.models]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
