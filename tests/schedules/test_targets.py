"""What makes each method, GPU and vector unit its own."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kernels import METHODS, SAME, check_conv, config_of, cpu_config, gpu_config
from oracle import Net

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler import codegen
from tvm_acl_fusion.compiler.targets import resolve
from tvm_acl_fusion.hardware.description import Device, Hardware
from tvm_acl_fusion.rpc import messages
from tvm_acl_fusion.schedules.ops.targets import gpu_named
from tvm_acl_fusion.schedules.registry import parse_choice, search_space


def workload(target, method=None, image=(1, 28, 28, 64), outputs=96, kernel=3):
    graph = acl.OperatorGraph()
    weights = graph.add_tensor((outputs, kernel, kernel, image[3]), constant=True)
    conv = graph.add_op_conv2d(graph.add_tensor(image), weights, padding=kernel // 2)
    if method:
        graph.force_conv2d_method(conv, method)
    return graph.build(target)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("Mali-T860", "midgard"),
        ("Mali-G52", "bifrost"),
        ("Mali-G610 r0p0", "valhall"),
        ("Mali-G71", "bifrost"),
        ("Mali-G710", "valhall"),
        ("Mali-G78AE r0p1", "valhall"),
        ("Mali-G720-Immortalis r0p0", "fifth-generation"),
        ("Mali-G925-Immortalis MC12", "fifth-generation"),
        ("Mali-LODX r0p0", "valhall"),
        ("Mali-TKRX r0p0", "fifth-generation"),
        ("QUALCOMM Adreno(TM) 740", "adreno"),
        ("FD660", "adreno"),
        ("A100-SXM4-40GB", "nvidia"),
        ("NVIDIA H100 80GB HBM3", "nvidia"),
    ],
)
def test_device_names(name, architecture):
    assert gpu_named(name).architecture == architecture


def board_with(device):
    """As it arrives over RPC."""
    board = Hardware("aarch64", "cortex-a76", ("neon",), 8, "elsewhere", device)
    return Hardware.from_message(messages.unpack(messages.pack(board)))


@pytest.mark.parametrize(
    ("name", "vendor", "kind", "target"),
    [
        ("Mali-LODX r0p0", "ARM", "GPU", "mali-g610"),
        ("Mali-G52 r1 (Panfrost)", "Arm", "GPU", "mali-g52"),
        ("G1-Ultra", "ARM", "GPU", "mali"),
        ("FD660", "freedreno", "GPU", "adreno"),
        ("X1-85", "QUALCOMM", "GPU", "adreno"),
        ("GRID A100D-40C", "NVIDIA Corporation", "GPU", "nvidia"),
        ("gfx1100", "Advanced Micro Devices, Inc.", "GPU", "generic-gpu"),
        ("cpu-cortex-a76", "ARM", "CPU", "generic-gpu"),
        ("pthread-kryo", "Qualcomm", "CPU", "generic-gpu"),
        ("cpu-NVIDIA Carmel", "NVIDIA", "CPU", "generic-gpu"),
    ],
)
def test_a_device_is_known_by_its_name_or_vendor(name, vendor, kind, target):
    device = Device(0, name, "a platform", kind, 4, 1024, 49152, vendor=vendor)
    assert resolve("opencl", hardware=board_with(device)).name == target


def test_a_misspelt_mali_is_an_error():
    with pytest.raises(acl.TargetError, match="did you mean mali-g710"):
        resolve("mali-710")


def test_float64_is_refused_when_compiling_only_where_it_cannot_run():
    net = Net()
    model = net.model(net.Sqrt(net.input(value=np.ones(4))))
    for gpu in ("mali-g610", "adreno"):
        with pytest.raises(acl.TargetError, match=f"{gpu} lacks float64.*sqrt"):
            acl.compile(model, gpu, host="aarch64")
    assert acl.compile(model, "nvidia", host="aarch64").requirements.target == "nvidia"
    assert acl.InferenceSession(model, "mali-g610").run(None, net.feeds)[0].tolist() == [1] * 4
    device = Device(0, "Intel(R) Arc(TM) A770", "a platform", "GPU", 4, 1024, 65536, has_float64=False)
    for target in ("opencl", "mali-g610"):
        assert not resolve(target, hardware=board_with(device)).has_float64
        assert resolve(target, hardware=board_with(replace(device, has_float64=True))).has_float64


def test_each_method_has_its_own_units():
    labels = {method: [(u.stage, u.kernel.label) for u in workload("mali-g710", method).units] for method in METHODS}
    assert labels == {
        "direct": [("prepare", "pack_weights"), ("prepare", "zero_row"), ("run", "conv2d_direct")],
        "indirect": [
            *(("prepare", x) for x in ("pack_weights", "indirection_table", "zero_row")),
            ("run", "conv2d_indirect"),
        ],
        "gemm": [("prepare", "pack_weights"), ("run", "im2col"), ("run", "conv2d_gemm")],
        "winograd": [
            ("prepare", "winograd_weights"),
            ("prepare", "pack_weights"),
            *(("run", f"winograd_{x}") for x in ("input", "gemm", "output")),
        ],
    }


def test_the_indirection_table_holds_offsets_and_minus_one_for_padding(target):
    built = check_conv(target, "indirect", (1, 2, 3, 5), 4, padding=SAME)
    (table,) = (tensor.numpy() for tensor in built._runner.packed if tensor.dtype == "int32")
    offsets = np.pad(np.arange(6).reshape(2, 3) * 5, 1, constant_values=-1)
    expected = [offsets[y : y + 3, x : x + 3].ravel() for y in range(2) for x in range(3)]
    np.testing.assert_array_equal(table.transpose(0, 2, 1).reshape(-1, 9)[:6], expected)


def test_mali_tiles_in_registers_and_nvidia_stages():
    mali, nvidia = workload("mali-g710", "direct").source(), workload("nvidia", "direct").source()
    assert "__local" not in mali and "barrier" not in mali and "= load_float32x4(" in mali
    assert "__local" in nvidia and "barrier" in nvidia


@pytest.mark.parametrize("target", ["cpu", "nvidia", "mali-g52"])
def test_the_far_end_of_the_search_space_is_right(target):
    built = check_conv(target, None, (1, 6, 7, 16), 20, padding=SAME)
    space = search_space(built.groups[0].problem(built.graph.tensors), built.target)
    assert space[0] == built.groups[0].choice
    last = {choice.algorithm: choice for choice in space}
    assert {algorithm.method for algorithm in last} == set(METHODS)
    for algorithm, choice in last.items():
        check_conv(target, algorithm.method, (1, 6, 7, 16), 20, padding=SAME, config=choice.fields(built.target))


@pytest.mark.parametrize(
    ("target", "method", "config"),
    [
        ("haswell", "direct", cpu_config(15, 8)),  # more accumulators than registers
        ("haswell", "direct", cpu_config(4, 12)),  # no whole vectors
        ("haswell", "direct", cpu_config(4, 8, patch=4)),
        ("haswell", "direct", cpu_config(4, 8, dot="u8s8")),
        ("haswell", "winograd", cpu_config(4, 8, patch=5)),
        ("mali-g710", "direct", gpu_config(4, 4, 4, (16, 8, 1))),  # too many threads
        ("mali-g710", "direct", gpu_config(4, 4, 4, (8, 4, 1), staged=True)),  # no local memory
        ("mali-g710", "direct", gpu_config(4, 4, 3, (8, 4, 1))),  # k0 does not divide K
        ("nvidia", "direct", gpu_config(2, 8, 16, (8, 4, 1), dot="mma")),  # float32 operands
    ],
)
def test_illegal_configs_are_refused(target, method, config):
    built = workload(target, method)
    problem, default = built.groups[0].problem(built.graph.tensors), built.groups[0].choice
    assert parse_choice(problem, method, config_of(built), built.target) == default
    assert parse_choice(problem, method, config, built.target) is None


@pytest.mark.parametrize(
    ("cpu", "fma", "stack"),
    [("znver4", "vfmadd", "%rsp"), ("haswell", "vfmadd", "%rsp"), ("cortex-a76", "fmla", r"\[sp")],
)
@pytest.mark.parametrize(("method", "kernel"), [("gemm", 1), ("direct", 3), ("indirect", 3)])
def test_inner_loops_are_fmas_with_no_spills(cpu, fma, stack, method, kernel):
    assert_no_spills(workload(cpu, method, kernel=kernel), fma, stack)


@pytest.mark.parametrize(
    ("cpu", "instruction", "stack"),
    [
        ("cascadelake", "vpdpbusd", "%rsp"),
        ("alderlake", "vpdpbusd", "%rsp"),
        ("skylake-avx512", "vpmaddwd", "%rsp"),
        ("haswell", "vpmaddwd", "%rsp"),
        ("cortex-a76", "sdot", r"\[sp"),
    ],
)
@pytest.mark.parametrize("depth", [3, 256])
def test_inner_loops_are_integer_dot_products_with_no_spills(cpu, instruction, stack, depth):
    graph = acl.OperatorGraph()
    image, weights = graph.add_tensor((1, 30, 30, depth), "uint8", scale=1), (96, 7, 7, depth)
    graph.add_op_conv2d(image, graph.add_tensor(weights, "int8", scale=1, constant=True), stride=2)
    assert_no_spills(graph.build(cpu), instruction, stack)


def assert_no_spills(built, fma, stack):
    machine = built.compilation.options.machine
    functions = codegen.generate_all([built.units[-1].kernel], machine)
    assembly = codegen.build_functions(functions, machine).inspect_source("asm")
    blocks = re.split(r"^(?=\.LBB)", assembly, flags=re.MULTILINE)
    loops = [
        found[0]
        for block in blocks
        if (found := re.match(r"(\.LBB\w+):.*?\s\1\n", block, re.DOTALL)) and fma in found[0]
    ]
    assert loops
    for loop in loops:
        vector_lines = [line for line in loop.splitlines() if re.search(r"%[xyz]mm|\s[qv]\d", line)]
        assert not [line for line in vector_lines if re.search(stack, line)]


@pytest.mark.parametrize("gpu", ["mali-g52", "mali-g710", "nvidia"])
def test_oclgrind_reports_nothing(gpu, tmp_path):
    log, tests = tmp_path / "log", Path(__file__).parents[1]
    command = ["oclgrind", "--data-races", "--check-api", "--log", log, sys.executable, tests / "kernels.py", gpu]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"TVM_ACL_FUSION_CACHE": str(tmp_path)}
    )
    assert done.stdout == "all kernels are right on Oclgrind Simulator\n", done.stderr
    assert log.read_text() == ""  # it exits with 0 whatever it finds
