"""Compiles here and runs on an emulated Cortex-A76, whose TVM has no compiler library."""

import tomllib
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper
from oracle import Net, assert_close, oracle
from quantizing import quantized
from rpc.servers import ROOT, emulated_board
from tuning.jobs import first_of_each_method

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.targets import resolve
from tvm_acl_fusion.hardware.description import Device, Hardware
from tvm_acl_fusion.rpc.connection import Endpoint
from tvm_acl_fusion.rpc.remote import RemoteModel
from tvm_acl_fusion.runtime.discovery import arm_core
from tvm_acl_fusion.schedules.ops import targets
from tvm_acl_fusion.schedules.ops.dots import S8S8, S16, SMULL


def mobile_network():
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 30, 27), 3, 32, strides=[2, 2]))
    y = net.HardSwish(net.conv(net.conv(x, 32, 32), 32, 32, group=32))
    y = net.MaxPool(net.Add(net.conv(y, 32, 32, kernel=1), x), kernel_shape=[2, 2], strides=[2, 2])
    logits = net.Gemm(net.Flatten(net.GlobalAveragePool(y)), net.random(32, 10), net.random(10))
    return net.model(y, net.Softmax(logits), net.Sin(logits)), net.feeds


def test_a_board_runs_integers_and_halves():
    net = Net()
    x, wide = net.input(1, 3, 9, 7), net.input(1, 20, 5, 6)
    layers = [net.conv(x, 3, 9), net.conv(wide, 20, 13), net.conv(wide, 20, 20, group=20)]
    layers += [net.MatMul(net.input(3, 10), net.random(10, 7)), net.conv(net.input(1, 32, 11, 12), 32, 32)]
    floats = net.model(*layers)
    integers = quantized(floats, "qdq")
    scales = {tensor.name: numpy_helper.to_array(tensor) for tensor in integers.graph.initializer}
    steps = {node.output[0]: scales[node.input[1]] for node in integers.graph.node if node.output[0] in layers}
    with emulated_board() as board, closing(Endpoint.parse(board.address, None, None).connect()) as connection:
        for cpu, dot in [("cortex-a76", "s8s8"), ("cortex-a53", "smull")]:
            compiled = acl.compile(integers, cpu)
            assert [group["config"].get("dot") for group in compiled.plan["groups"]].count(dot) >= 4
            results = RemoteModel(connection, compiled, None, None).run(net.feeds)
            for name, expected in zip(layers, oracle(integers, net.feeds), strict=True):
                assert np.abs(np.rint((results[name] - expected) / steps[name])).max() <= 1
        model, feeds = mobile_network()
        results = RemoteModel(connection, acl.compile(model, "cortex-a76", precision="fp16"), None, None).run(feeds)
        assert_close(next(iter(results.values())), oracle(model, feeds)[0], 1e-2)


def test_a_board_runs_and_tunes_through_serve(tmp_path, monkeypatch):
    model, feeds = mobile_network()
    with emulated_board() as board:
        with closing(Endpoint.parse(board.address, None, None).connect()) as connection:
            hardware = connection.hardware(False, None)
            assert hardware.architecture == "aarch64"
            assert {"neon", "dotprod"} <= set(hardware.features)
            remote = RemoteModel(connection, acl.compile(model, "cortex-a76"), None, None)
            for actual, expected in zip(remote.run(feeds).values(), oracle(model, feeds), strict=True):
                assert_close(actual, expected)
            with pytest.raises(acl.TargetError, match="this CPU lacks"):
                RemoteModel(connection, acl.compile(model, "cortex-a710"), None, None)

        first_of_each_method(monkeypatch, 1)
        net = Net()
        small = net.model(net.Relu(net.conv(net.input(1, 8, 7, 7), 8, 8)))
        result = acl.tune(small, "cpu", tmp_path / "r.jsonl", 600, board.address)
    assert (result.tried, result.failed) == (3, 0)
    compiled = acl.compile(small, result.target, records=tmp_path / "r.jsonl")
    assert (compiled.requirements.architecture, compiled.plan["records"]["applied"]) == ("aarch64", 1)


def test_the_target_and_its_host_are_read_from_the_device():
    gpu = Device(0, "Mali-G610 r0p0", "ARM Platform", "GPU", 4, 1024, 32768)
    board = Hardware("aarch64", "cortex-a76", ("neon", "dotprod"), 8, "elsewhere", gpu)
    mali = resolve("opencl", hardware=board)
    assert (mali.name, mali.device, mali.device_spec.cores) == ("mali-g610", "Mali-G610 r0p0", 4)
    assert (mali.processor.name, mali.processor.architecture) == ("cortex-a76", "aarch64")
    cpu = resolve("cpu", hardware=board)
    assert (cpu.name, cpu.device_spec, cpu.processor.features) == (
        "cortex-a76",
        replace(targets.NEON, dots=(S8S8, SMULL, S16)),
        ("dotprod", "neon"),
    )
    unknown = resolve("cpu", hardware=replace(board, cpu="a-core-of-next-year"))
    assert (unknown.name, unknown.device_spec) == ("aarch64", cpu.device_spec)
    assert resolve("aarch64+dotprod").requirements == unknown.requirements
    assert resolve("aarch64").device_spec.dots == (SMULL, S16)
    for name in ("aarch64+avx2", "haswell+dotprod", "a76+dotprod"):
        with pytest.raises(acl.TargetError, match="takes dotprod, i8mm, fullfp16, bf16"):
            resolve(name)
    assert resolve("cortex-a55", hardware=board).name == "cortex-a55"
    server = Hardware("x86_64", "x86-64-v3", resolve("haswell").processor.features, 4, "elsewhere", None)
    assert resolve("cpu", hardware=server).device_spec == replace(targets.AVX2, dots=(S16,))


def test_mali_kernels_get_an_arm_host():
    compiled = acl.compile(mobile_network()[0], "mali-g710", host="cortex-a76")
    assert compiled.requirements.opencl
    assert int.from_bytes(compiled.library[18:20], "little") == 183  # ELF's number for aarch64


def test_the_biggest_core_names_the_cpu():
    def cores(*parts, maker="0x41"):
        entry = "processor\t: 0\nCPU implementer\t: {}\nCPU architecture: 8\nCPU variant\t: 0x2\nCPU part\t: {}\n\n"
        return "".join(entry.format(maker, part) for part in parts)

    assert arm_core(cores("0xd05", "0xd0b", "0xd05")) == "cortex-a76"
    assert arm_core(cores("0xd03")) == "cortex-a53"
    assert arm_core(cores("0xd0b", maker="0x51")) == "aarch64"


def test_a_board_installs_the_projects_own_versions():
    everything = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    on_the_board = [line for line in (ROOT / "requirements-board.txt").read_text().splitlines() if line[0] != "#"]
    assert on_the_board == [need for need in everything if not need.startswith(("onnx", "msgspec", "pygraphviz"))]
