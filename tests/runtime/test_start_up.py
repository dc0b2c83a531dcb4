"""A compiled file or a cached model runs without TVM's compiler, `onnx` or PyTorch, and is never stale."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from oracle import Net, assert_close, oracle

import tvm_acl_fusion as acl

PROGRAM = """
import sys, numpy as np, tvm_acl_fusion as acl
for path in sys.argv[2:]:
    np.save(path + ".npy", acl.InferenceSession(path, sys.argv[1]).run(None, dict(np.load("inputs.npz")))[0])
import tvm_acl_fusion.cli.app, tvm_acl_fusion.cli.execution, tvm_acl_fusion.rpc.server
assert not {"tvm", "onnx", "torch", "ml_dtypes"} & set(sys.modules)
assert "libtvm_compiler" not in open("/proc/self/maps").read()
session = acl.InferenceSession(path, sys.argv[1], shapes={"x": [1, 3, 5, 5]})  # the compiler can still come later
assert session.device.exist
import ml_dtypes, tvm
assert tvm.runtime.tensor(np.ones(2, ml_dtypes.bfloat16)).numpy().tolist() == [1, 1]
"""


def save(path, seed=0):
    net = Net(seed=seed)
    model = net.model(net.Relu(net.conv(net.input(1, 3, 5, 5, declared=["n", 3, 5, 5]), 3, 8)))
    feeds = {"x": np.linspace(-1, 1, 75, dtype="float32").reshape(1, 3, 5, 5)}
    (expected,) = oracle(model, feeds)
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return feeds, expected


def test_nothing_heavy_is_imported(target, tmp_path):
    feeds, expected = save(path := tmp_path / "model.onnx")
    acl.InferenceSession(path, target)
    acl.compile(path, target).save(tmp_path / "model.so")
    np.savez(tmp_path / "inputs.npz", **feeds)
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    command = [sys.executable, "-c", PROGRAM, target, "model.so", "model.onnx"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    for name in ("model.so.npy", "model.onnx.npy"):
        assert_close(np.load(tmp_path / name), expected)


def test_new_external_data_or_other_arguments_are_not_served_from_the_index(tmp_path):
    path, files = tmp_path / "model.onnx", set()
    for seed in (1, 2, 1):
        feeds, expected = save(path, seed)
        files.add(path.read_bytes())
        assert_close(acl.InferenceSession(path).run(None, feeds)[0], expected)
    assert len(files) == 1
    assert acl.InferenceSession(path, precision="fp16").loaded(feeds).plan["precision"] == "fp16"
    (tmp_path / "weights").unlink()
    with pytest.raises(acl.ModelError, match="external data"):
        acl.InferenceSession(path)


def test_a_session_from_the_index_still_compiles_variants(tmp_path):
    feeds, _ = save(path := tmp_path / "model.onnx", 3)
    _, first, second = (acl.InferenceSession(path) for _ in range(3))
    assert first.run(None, {"x": feeds["x"][:0]})[0].shape == (0, 8, 5, 5)
    save(path, 4)
    with pytest.raises(acl.Error, match="has changed"):
        second.run(None, {"x": feeds["x"][:0]})
