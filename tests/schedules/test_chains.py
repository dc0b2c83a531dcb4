"""Several layers in one kernel, against ONNX Runtime."""

import re
import subprocess
import sys

import blocks
import numpy as np
import pytest
from blocks import WINDOW, block, check, decisions, in_precision, kernels, on_cpu, on_gpu, squeeze_excite
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Net, assert_close, inverted_residual, oracle

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.model import lower_model
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.compiler.report import describe

WINDOWS = st.fixed_dictionaries(
    {
        "kernel": st.sampled_from([3, 1, 2, 5]),
        "strides": st.lists(st.sampled_from([1, 1, 2, 3]), min_size=2, max_size=2),
        "dilations": st.sampled_from([[1, 1], [1, 1], [2, 1]]),
        "pads": st.lists(st.integers(0, 4), min_size=4, max_size=4),
    }
)
KINDS = st.sampled_from(["depthwise", "pointwise", "depthwise", "conv", "max", "average", "gate", "mlp"])
LAYERS = st.lists(st.tuples(KINDS, WINDOWS, st.integers(1, 9)), min_size=1, max_size=3)
SIZES = st.tuples(st.integers(1, 2), st.integers(1, 23), st.integers(1, 19))
PRECISIONS = st.sampled_from(["fp32", "fp16", "int8"])
TILES = st.tuples(st.sampled_from([4, 1, 2, 7]), st.sampled_from([4, 1, 7, 8]), st.sampled_from([8, 16, 32]))
EXAMPLES = 10


@settings(max_examples=EXAMPLES)
@given(LAYERS, SIZES, st.sampled_from([64, 1 << 15, 1 << 20]), PRECISIONS)
def test_any_block_on_a_cpu(layers, size, cache_bytes, precision):
    """Convs in a chain compute what they do alone, in the same order, so the two agree to the last bit."""
    model, feeds = block(layers, size)
    model, setting = in_precision(model, precision)
    results = check(on_cpu(model, setting, cache_bytes), model, feeds, precision, threads=3)
    if all(kind not in ("average", "gate") for kind, *_ in layers):
        alone = acl.InferenceSession(on_cpu(model, setting, cache_bytes, fused=False)).run(None, feeds)
        for actual, same in zip(results, alone, strict=True):
            np.testing.assert_array_equal(actual, same)


@settings(max_examples=EXAMPLES)
@given(LAYERS, SIZES, TILES, PRECISIONS)
def test_any_block_on_a_gpu(layers, size, tile, precision):
    model, feeds = block(layers, size)
    model, setting = in_precision(model, precision)
    check(on_gpu(model, setting, tile), model, feeds, precision)


def test_oclgrind_reports_nothing(tmp_path):
    command = ["oclgrind", "--data-races", "--check-api", "--log", tmp_path / "log", sys.executable, blocks.__file__]
    done = subprocess.run([*command, "nvidia"], capture_output=True, text=True)
    assert done.stdout == "all blocks are right on Oclgrind Simulator\n", done.stderr
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.parametrize(
    ("compile_", "labels"),
    [
        (on_cpu, ["chain_gemm_gemm_depthwise_sum", "global_average_pool", "chain_gemm_gemm"]),
        (on_gpu, ["chain_gemm_gemm_depthwise_sum", "chain_sum_gemm_gemm"]),
    ],
)
def test_free_dimensions(compile_, labels):
    layers = [("pointwise", WINDOW, 6), ("depthwise", WINDOW | {"strides": [2, 1]}, 1), ("gate", WINDOW, 4)]
    model, _ = block([*layers, ("max", WINDOW | {"strides": [1, 2]}, 1)], (1, 8, 8), ["n", 8, "h", "w"])
    compiled = compile_(model)
    assert kernels(compiled.plan) == [*labels, "chain_elementwise_gemm_max_pool2d_gemm"]
    session, rng = acl.InferenceSession(compiled, threads=2), np.random.default_rng(0)
    for batch, height, width in [(1, 1, 1), (3, 2, 30), (2, 37, 5), (1, 64, 33)]:
        feeds = {"x": rng.standard_normal((batch, 8, height, width), np.float32)}
        assert_close(session.run(None, feeds)[0], oracle(model, feeds)[0])


@pytest.mark.parametrize("compile_", [on_cpu, on_gpu])
def test_padding_is_not_given_to_the_step_before_and_nan_stays_in_its_window(compile_):
    """Padding is zero after the prologue's shift, and below any value for the pool."""
    net = Net()
    x = net.input(1, 8, 9, 10)
    net.feeds[x][0, 3, 7, 8] = np.nan
    shifted = net.Sub(net.Mul(net.MaxPool(x, kernel_shape=[1, 1]), net.input(1, 8, 1, 1)), np.float32(3))
    y = net.Sub(net.conv(shifted, 8, 8, strides=[1, 2]), np.float32(100))
    model = net.model(net.AveragePool(y, kernel_shape=[2, 2], pads=[1, 1, 0, 0]))
    (result,) = check(compile_(model), model, net.feeds)
    assert 0 < np.isnan(result).mean() < 0.3


def test_a_gpu_chain_keeps_its_local_arrays_apart():
    """The emulated tensor-core instruction has barriers, so on any other device a shared array would go unnoticed."""
    graph = acl.OperatorGraph(chain=True)
    x, weights = graph.add_tensor((1, 7, 7, 256)), graph.add_tensor((32, 1, 1, 256), constant=True)
    filters = graph.add_tensor((32, 3, 3, 1), constant=True)
    graph.force_fusion(graph.add_op_depthwise_conv2d(graph.add_op_conv2d(x, weights), filters))
    assert re.findall(r"__local \w+ ([a-z]+)\w*\[", graph.build("nvidia").source()) == ["local", "region"]


def plan_of(model, target):
    return describe(lower_model(model, None, resolve_options(target))[0])


def gated(size, reader="conv"):
    net = Net()
    x = squeeze_excite(net, net.conv(net.conv(net.input(1, 16, size, size), 16, 32, 1), 32, 32, group=32), 32)
    return net.model(net.conv(x, 32, 32, 1) if reader == "conv" else net.conv(x, 32, 32, group=32))


def pooled(kind):
    net = Net()
    return net.model(getattr(net, kind)(net.conv(net.input(1, 64, 7, 7), 64, 256, 1)))


def wide_mlp():
    net = Net()
    return net.model(net.conv(net.Relu(net.conv(net.input(1, 768, 7, 7), 768, 3072, 1)), 3072, 768, 1))


@pytest.mark.parametrize(
    ("target", "make", "kind", "fused", "reason"),
    [
        ("haswell", lambda: inverted_residual(64)[0], "chain", True, "would not stay in the L2 cache"),
        ("haswell", lambda: inverted_residual(8)[0], "chain", False, "stays in the L2 cache anyway"),
        ("haswell", lambda: inverted_residual(64, True)[0], "chain", False, "another reader"),
        ("haswell", lambda: gated(128), "reduction", True, "would not stay in the L2 cache"),
        ("haswell", lambda: gated(128), "prologue", True, "would not stay in the L2 cache"),
        ("nvidia", lambda: inverted_residual(14)[0], "chain", True, "outweigh the work that it repeats"),
        ("nvidia", lambda: inverted_residual(14, True)[0], "chain", False, "another reader"),
        ("nvidia", wide_mlp, "chain", False, "the work that it would repeat"),
        ("nvidia", lambda: gated(14), "prologue", True, "outweigh the work that it repeats"),
        ("nvidia", lambda: gated(14, "depthwise"), "prologue", False, "only a GEMM has a prologue"),
        ("nvidia", lambda: pooled("GlobalAveragePool"), "reduction", True, "outweigh the work that it repeats"),
        ("nvidia", lambda: pooled("GlobalMaxPool"), "chain", False, "cannot compute a tile"),
        ("mali-g610", lambda: inverted_residual(14)[0], "chain", False, "no local memory"),
    ],
)
def test_the_cost_model_decides_and_says_why(target, make, kind, fused, reason):
    assert any(x["fused"] == fused and reason in x["reason"] for x in decisions(plan_of(make(), target), kind))


def test_a_squeeze_excite_block_is_three_kernels_on_a_gpu():
    labels = ["chain_gemm_depthwise_sum", "chain_sum_gemm_gemm", "chain_elementwise_gemm"]
    assert kernels(plan_of(gated(56), "nvidia"))[-3:] == labels


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_layer_norm_of_tokens_shares_a_kernel_with_its_matmul(precision):
    net = Net()
    rows = net.LayerNormalization(net.input(2, 11, 16), net.random(16), net.random(16))
    model = net.model(
        net.Transpose(net.Add(net.MatMul(rows, net.random(16, 24)), net.input(2, 11, 24)), perm=[1, 0, 2])
    )
    check(compiled := on_gpu(model, precision, (1, 8, 32)), model, net.feeds, precision)
    assert kernels(compiled.plan) == ["chain_layer_norm_matmul_gemm"]
