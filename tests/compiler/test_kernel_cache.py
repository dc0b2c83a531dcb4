"""Each kernel is compiled once: on all cores, and through the disk cache."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest
from oracle import Net, assert_close, lowered, oracle, residual_block
from quantizing import quantized

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler import objects
from tvm_acl_fusion.runtime.worker import Worker


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The names that this process compiles, starting from an empty cache."""
    monkeypatch.setenv("TVM_ACL_FUSION_CACHE", str(tmp_path))
    names, compile_one = [], objects.compile_one
    monkeypatch.setattr(objects, "compile_one", lambda name, *rest: names.append(name) or compile_one(name, *rest))
    return names


def check(model, feeds, target="cpu"):
    assert_close(acl.InferenceSession(acl.compile(model, target)).run(None, feeds)[0], oracle(model, feeds)[0])


def chain(layers, seed=0):
    """Each layer has kernels of its own, and the last one is a fallback."""
    net = Net(seed=seed)
    x = net.input(1, 2, 5, 5)
    for channels in range(2, 2 + layers):
        x = net.Tanh(net.conv(x, channels, channels + 1, kernel=1))
    return net.model(net.Sin(x)), net.feeds


def test_new_weights_need_no_new_kernel(compiled, target):
    check(*chain(2, seed=1), target)
    assert compiled
    compiled.clear()
    check(*chain(2, seed=2), target)
    assert not compiled


def test_another_target_gets_its_own_code(compiled):
    check(*chain(1), "haswell")
    count = len(compiled)
    check(*chain(1), "x86-64-v3")  # the same kernels, for another CPU
    assert compiled[count:] == compiled[:count]


def test_scales_and_zero_points_are_no_part_of_a_kernel(compiled):
    def run(scale, zero):
        graph = acl.OperatorGraph()
        source = graph.add_tensor((3, 16), "uint8", scale=scale, zero_point=zero)
        weights = graph.add_tensor((16, 4), "int8", constant=True, scale=0.25)
        graph.add_op_quantize(graph.add_op_matmul(source, weights), 8 * scale, zero - 100)
        x, w = np.arange(48, dtype="uint8").reshape(3, 16) * 5, np.arange(64, dtype="int8").reshape(16, 4) % 5 - 2
        expected = np.clip(np.round((x.astype(int) - zero) @ w / 32) + zero - 100, -128, 127)
        np.testing.assert_array_equal(graph.build("cpu").run({source: x, weights: w})[0], expected)

    run(0.5, 7)
    compiled.clear()
    run(4.0, 201)
    assert not compiled


def test_quantized_layers_of_one_shape_share_their_kernels():
    net = Net()
    x = net.input(1, 16, 6, 6)
    for _ in range(5):
        x = net.conv(x, 16, 16, kernel=1)
    units = lowered(quantized(net.model(x))).stage("run")[2:5]
    assert len({unit.kernel for unit in units}) == 1 and len({unit.scalars for unit in units}) > 1


def test_packing_ignores_the_size_of_the_image():
    small, large = (lowered(residual_block(size=size)[0], "mali-g52").stage("prepare") for size in (64, 128))
    assert {unit.kernel.name for unit in small} == {unit.kernel.name for unit in large}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-99] + bytes(b ^ 1 for b in data[-99:])],
    ids=["empty", "half-written", "changed"],
)
def test_a_damaged_entry_is_made_again(compiled, tmp_path, damage):
    check(*chain(1))
    names = sorted(compiled)
    for path in [*tmp_path.glob("kernels/*"), *tmp_path.glob("models/*")]:
        path.write_bytes(damage(path.read_bytes()))
    compiled.clear()
    check(*chain(1))
    check(*chain(1, seed=1))
    assert sorted(compiled) == names


@pytest.mark.parametrize("dies", [False, True])
def test_workers_share_the_kernels(compiled, monkeypatch, target, dies):
    calls = []

    class Ready(Worker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.wait_until_started()

        def call(self, limit, function, *arguments):
            calls.extend(arguments[:1])
            if dies and arguments:
                self.close()
            return super().call(limit, function, *arguments)

    monkeypatch.setattr(objects, "Worker", Ready)
    monkeypatch.setattr(objects, "usable_cores", lambda: 2)
    monkeypatch.setattr(objects, "_KERNELS_PER_WORKER", 4)
    check(*chain(7), target)
    assert calls and set(calls).issubset(compiled) == dies


def test_workers_build_fallbacks(compiled, monkeypatch, capfd, target):
    """Here a fallback is the first thing that a new worker gets."""

    def in_a_worker(*arguments):
        with closing(Worker(objects.__name__, objects._SLOW_IMPORTS)) as worker:
            return worker.call(None, objects._try_to_compile, *arguments)

    net = Net()
    model = net.model(net.Cos(net.Sin(net.input(3, 5))))
    monkeypatch.setattr(objects, "compile_one", in_a_worker)
    check(model, net.feeds, target)
    assert not capfd.readouterr().err


def test_a_script_needs_no_main_guard(tmp_path):
    model, feeds = chain(12)
    onnx.save(model, tmp_path / "m.onnx")
    script = "import sys, tvm_acl_fusion as acl; print('once'); acl.compile('m.onnx').save('m.so')"
    (tmp_path / "script.py").write_text(script)
    environment = os.environ | {"TVM_ACL_FUSION_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("once\n", "")
    assert_close(acl.InferenceSession(tmp_path / "m.so").run(None, feeds)[0], oracle(model, feeds)[0])
