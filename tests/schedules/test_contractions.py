"""Convs and matrix products against NumPy, at sizes below, at and above each tile."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import (
    METHODS,
    SAME,
    TWO_VECTORS,
    check_conv,
    check_conv_transpose,
    check_matmul,
    config_of,
    cpu_config,
    gpu_config,
)
from oracle import Net
from sequence_layers import check

# One GPU for each set of rules. Valhall, the 5th generation and Adreno share theirs.
GPUS = ["mali-midgard", "mali-g52", "mali-g710", "nvidia", "generic-gpu"]


def patch(method, size=4):
    return size if method == "winograd" else 0


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("width", "outputs"), [(3, 15), (4, 32), (5, 33), (13, 67)])
def test_cpu_tiles(method, width, outputs):
    config = cpu_config(m0=4, n0=TWO_VECTORS, block=3, patch=patch(method, 2 if width == 5 else 4))
    check_conv("cpu", method, (1, 1 + width % 2 * 4, width, 6), outputs, padding=SAME, config=config)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(("patches", "outputs"), [(1, 1), (3, 3), (4, 4), (9, 9)])
@pytest.mark.parametrize("form", [{"band": 4}, {"plain_weights": True}], ids=str)
def test_cpu_winograd_forms(form, patches, outputs, size):
    config = cpu_config(m0=2 if "plain_weights" in form else 3, n0=4, patch=size, **form)
    check_conv("llvm", "winograd", (1, size - 1, patches * size, 6), outputs, padding=SAME, config=config)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("cpu", ["haswell", "llvm"])
def test_narrower_vector_units(method, cpu):
    check_conv(cpu, method, (2, 7, 11, 9), 29, padding=SAME)


# The GPUs share their loop nests, so they take the methods by turns.
@pytest.mark.parametrize(("gpu", "method"), [(gpu, x) for i, gpu in enumerate(GPUS) for x in METHODS[i % 2 :: 2]])
def test_gpu_defaults_around_their_own_tiles(method, gpu):
    """The default for one problem, on problems one short of its work-group's tile, equal to it and one over."""
    config = config_of(check_conv(gpu, method, (1, 9, 10, 16), 24, padding=SAME))
    rows, columns = config["m0"] * config["threads"][0], config["n0"] * config["threads"][1]
    for extra in (-1, 0, 1):
        side = config["patch"] or 1
        image = (1, side, max(rows + extra, 1) * side, 16)
        check_conv(gpu, method, image, max(columns + extra, 1), padding=SAME, config=config)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("depth", [12, 16, 20])
def test_gpu_reduction_split_among_threads(staged, depth):
    config = gpu_config(m0=3, n0=8, k0=4, threads=(3, 2, 4), staged=staged)
    check_conv("opencl", "gemm", (1, 2, 5, depth), 20, (1, 1), config=config)


sizes = st.integers(1, 3)
windows = st.fixed_dictionaries(
    {
        "stride": st.tuples(sizes, sizes),
        "dilation": st.tuples(st.integers(1, 2), sizes),
        "padding": st.tuples(*[st.integers(0, 3)] * 4),
        "groups": sizes,
    }
)
kernels = st.tuples(st.integers(1, 4), st.integers(1, 4))


@settings(max_examples=15)
@given(windows, kernels, st.integers(1, 9), st.integers(1, 21), st.integers(0, 9), st.sampled_from(METHODS[:3]))
def test_any_conv(target, window, kernel, depth, columns, extra, method):
    height, width = ((k - 1) * d + 1 + extra for k, d in zip(kernel, window["dilation"], strict=True))
    method = None if depth == 1 else method  # that is a depthwise conv, with a multiplier
    check_conv(
        target,
        method,
        (1 + extra % 2, height, width, depth * window["groups"]),
        columns * window["groups"],
        kernel,
        **window,
    )


@settings(max_examples=10)
@given(windows, kernels, st.integers(1, 8), st.integers(1, 18), st.integers(0, 2))
def test_any_transposed_conv(target, window, kernel, depth, columns, extra):
    window["output_padding"] = (extra % window["stride"][0], 0)
    check_conv_transpose(target, (2, 7, 8, depth * window["groups"]), columns * window["groups"], kernel, **window)


@pytest.mark.parametrize(
    ("width", "channels", "kernel", "stride"),
    [(1, 3, 3, 1), (7, 16, 5, 1), (8, 17, 3, 2), (41, 40, 3, 1), (19, 15, 7, 2)],
)
def test_depthwise(target, width, channels, kernel, stride):
    window = {"stride": (stride, stride), "padding": (kernel // 2,) * 4, "groups": channels}
    check_conv(target, None, (2, 5, width, channels), channels, (kernel, kernel), **window)


@pytest.mark.parametrize("width", [3, 4, 5])
def test_gpu_depthwise_spans(width):
    check_conv("opencl", None, (1, 3, width, 8), 8, padding=SAME, groups=8, config=gpu_config(m0=4, n0=4))


@pytest.mark.parametrize(
    ("left", "right", "constant"),
    [
        ((1, 70), (70, 33), True),
        ((2, 3, 7, 8), (8, 20), True),
        ((3, 1, 5, 9), (2, 9, 6), False),
        ((5, 4), (3, 4, 1), False),
    ],
)
def test_matmul(target, left, right, constant):
    check_matmul(target, left, right, constant)


@pytest.mark.parametrize("where", ["cpu", "haswell"])
@pytest.mark.parametrize(
    ("method", "depth", "outputs", "kernel"),
    [("gemm", 96, 20, 1), ("direct", 32, 3, 3), ("indirect", 16, 1, 3), ("gemm", 24, 2, 3), ("direct", 6, 4, 5)],
)
def test_few_output_channels_split_k_among_the_lanes(where, method, depth, outputs, kernel):
    workload = check_conv(where, method, (2, 5, 11, depth), outputs, (kernel, kernel), padding=(kernel // 2,) * 4)
    assert config_of(workload)["dot"].startswith("f32x")


@pytest.mark.parametrize(
    ("where", "precision"), [("cpu", "fp32"), ("haswell", "fp16"), ("opencl", "fp32"), ("nvidia", "fp16")]
)
def test_a_right_operand_that_comes_at_run_time_needs_no_packing_kernel(where, precision):
    net = Net()
    outputs = [
        net.MatMul(net.Neg(net.input(2, 3, 200, 24)), net.Neg(net.input(3, 24, 67))),
        net.MatMul(net.Neg(net.input(2, 40, 32)), net.Transpose(net.Neg(net.input(2, 4, 32)), perm=[0, 2, 1])),
        net.MatMul(net.Neg(net.input(5, 7)), net.Neg(net.input(7, 64))),
    ]
    session = check(net.model(*outputs), net.feeds, where, precision, 2e-5 if precision == "fp32" else 2e-3)
    assert "pack_weights" not in str(session.loaded(net.feeds).plan)
