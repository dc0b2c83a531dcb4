"""The kernels for Mali and Adreno: their results on three OpenCLs, and the choices that make them fast."""

import os
import platform
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kernels import SAME, Bench, check_integer_conv, config_of, gpu_config
from mobile_kernels import CASES, MALI
from oracle import Net, assert_close, lowered, oracle

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.targets import gpu_for
from tvm_acl_fusion.hardware.description import Device
from tvm_acl_fusion.schedules.ops.dots import FLOAT16
from tvm_acl_fusion.schedules.registry import parse_choice, search_space
from tvm_acl_fusion.tuning.task import extract_tasks

ALL_CASES = [sys.executable, Path(__file__).parents[1] / "mobile_kernels.py"]


@pytest.mark.parametrize("name", CASES)
def test_kernels(name):
    CASES[name]()


def test_oclgrind_reports_nothing(tmp_path):
    command = ["oclgrind", "--data-races", "--check-api", "--log", tmp_path / "log", *ALL_CASES]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "all kernels are right on Oclgrind\n", done.stderr
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's OpenCL is for x86-64")
def test_a_driver_with_half_arithmetic_dot_products_and_views(tmp_path):
    (tmp_path / "intel.icd").write_text(f"{sys.prefix}/lib/libintelocl.so\n")
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}
    done = subprocess.run(ALL_CASES, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert done.stdout == "all kernels are right on Intel(R) OpenCL\n", done.stderr


def separable_block(declared=None):
    """Its first conv reads planes of float32, and the others read halves."""
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 9, 9, declared=declared), 3, 16))
    return net.model(net.conv(net.conv(x, 16, 16, group=16), 16, 24, kernel=1)), net


def test_fp16_fast_serves_every_size():
    model, net = separable_block(["n", 3, "h", "w"])
    compiled = acl.compile(model, MALI, precision="fp16-fast", typical_shapes={"x": [1, 3, 9, 9]})
    assert [group["config"]["dot"] for group in compiled.plan["groups"] if group["config"]] == ["", "f16", "f16"]
    session = acl.InferenceSession(compiled)
    for shape in [(1, 3, 1, 1), (2, 3, 4, 5), (1, 3, 13, 8)]:
        feeds = {"x": net.random(*shape)}
        assert_close(session.run(None, feeds)[0], oracle(model, feeds)[0], 1e-2)


def test_a_sum_of_any_length():
    net = Net()
    model = net.model(net.MatMul(net.input(5, 1, declared=[5, "k"]), net.input(1, 6, declared=["k", 6])))
    session = acl.InferenceSession(model, MALI, typical_shapes={"x": [5, 1], "x1": [1, 6]})
    for k in (1, 7, 2100):
        feeds = {"x": net.random(5, k), "x1": net.random(k, 6)}
        assert_close(session.run(None, feeds)[0], oracle(model, feeds)[0])


def test_only_fp16_fast_has_half_sums_and_only_where_the_device_has():
    model, _ = separable_block()
    for target, precision in [(MALI, "fp16"), ("nvidia", "fp16-fast"), ("generic-gpu", "fp16-fast")]:
        assert FLOAT16 not in [getattr(x.config, "dot", None) for x in lowered(model, target, precision).groups]
    for name, has_halves in [("Mali-G52", True), ("Intel(R) Arc(TM) A770", True), ("NVIDIA A100", False)]:
        device = Device(0, name, "a platform", "GPU", 4, 256, 65536, has_half_arithmetic=True)
        assert (FLOAT16 in gpu_for(device).dots) == has_halves
        assert FLOAT16 not in gpu_for(replace(device, has_half_arithmetic=False)).dots


def conv(target, image, outputs, kernel=1, dtype="float32", groups=1):
    graph, quantization = acl.OperatorGraph(), {"scale": 0.1} if dtype == "int8" else {}
    weights = graph.add_tensor((outputs, kernel, kernel, image[3] // groups), dtype, constant=True, **quantization)
    graph.add_op_conv2d(graph.add_tensor(image, dtype, **quantization), weights, padding=kernel // 2, groups=groups)
    return graph.build(target)


@pytest.mark.parametrize(
    ("target", "float_image", "integer_image", "dot"),
    [("mali-g52", False, False, "s8s8"), (MALI, True, False, "s8s8"), ("adreno", True, True, "u8s8")],
)
def test_defaults(target, float_image, integer_image, dot):
    floats, integers = (config_of(conv(target, (1, 7, 7, 512), 512, dtype=x)) for x in ("float32", "int8"))
    assert (floats["m0"], floats["n0"], floats["image"]) == (4, 4, float_image)
    assert (integers["dot"], integers["image"]) == (dot, integer_image)
    assert config_of(conv(target, (1, 56, 56, 16), 16))["m0"] == 2  # it waits for memory
    assert config_of(conv(target, (1, 14, 14, 96), 96, 3, groups=96))["image"] == float_image


@pytest.mark.parametrize(("side", "depth", "is_winograd"), [(56, 256, True), (7, 512, False), (112, 16, False)])
def test_winograd_is_the_default_only_where_it_repays_its_bytes(side, depth, is_winograd):
    assert (conv(MALI, (1, side, side, depth), depth, 3).groups[0].method == "winograd") == is_winograd


@pytest.mark.parametrize("groups", [1, 32])
def test_the_tuner_searches_images_half_arithmetic_and_small_tiles(groups):
    built = conv(MALI, (1, 14, 14, 32), 32, 3, "float16", groups)
    problem = replace(built.groups[0].problem(built.graph.tensors), half_arithmetic=True)
    space = search_space(problem, built.target)
    fields = [choice.fields(built.target) for choice in space]
    assert len({(x["dot"], x["image"], x["m0"] <= 2) for x in fields}) == 8
    for choice, given in zip(space, fields, strict=True):
        assert parse_choice(problem, choice.algorithm.method, given, built.target) == choice
    without_images = replace(built.target, has_images=False)
    assert not any(choice.fields(without_images)["image"] for choice in search_space(problem, without_images))


def test_the_tuner_lets_half_sums_of_another_length_round_differently():
    net = Net()
    model = net.model(net.conv(net.conv(net.input(1, 4, 4, 4), 4, 64, kernel=1), 64, 8, kernel=1))
    task = extract_tasks([lowered(model, MALI, "fp16-fast")], {})[1]
    limits = {
        (x.config.k0, task.tolerance(x, "fp16-fast"))
        for x in task.space
        if x.config.dot == FLOAT16 and x.algorithm.method == "gemm"
    }
    assert limits == {(32, 1e-4), (16, 5e-2)}


@pytest.mark.parametrize(
    ("target", "config"),
    [
        (MALI, gpu_config(4, 2, 4, image=True)),  # half a texel
        (MALI, gpu_config(4, 4, 1, dot="f16")),  # half a pair
        (MALI, gpu_config(4, 4, 4, (4, 4, 2))),
        ("nvidia", gpu_config(4, 4, 4, image=True)),
    ],
)
def test_illegal_configs_are_refused(target, config):
    built = conv(target, (1, 14, 14, 32), 32, dtype="float16")
    problem = replace(built.groups[0].problem(built.graph.tensors), half_arithmetic=target == MALI)
    assert parse_choice(problem, "gemm", gpu_config(4, 4, 4), built.target)
    assert parse_choice(problem, "gemm", config, built.target) is None


def test_a_depthwise_sum_too_long_for_float32_stays_in_integers():
    for window, packed in [((86, 3), "float32"), ((37, 7), "int32")]:  # 258 and 259 taps
        bench = Bench()
        source, weights = bench.integers((1, *window, 4), "uint8", 0), bench.integers((4, *window, 1), "int8", 0, True)
        bench.graph.add_op_conv2d(source[0], weights[0], groups=4)
        assert bench.build(MALI).units[0].kernel.epilogue.outputs[0].dtype == packed


def test_weights_with_a_zero_point_multiply_in_int16():
    built = check_integer_conv(MALI, None, (1, 3, 3, 6), 5, weights=("uint8", 20), padding=SAME)
    assert config_of(built)["dot"] == "s16"


def test_padding_of_planes_reads_as_zero_beside_nan():
    """Such a kernel reads the first pixel in place of the padding, and must drop it."""
    net = Net()
    value = net.random(1, 3, 6, 6)
    value[0, :, 0, 0] = np.nan
    net.check(net.conv(net.input(value=value), 3, 8), target=MALI)
