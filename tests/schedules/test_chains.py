"""Chains of layers in one kernel on a CPU, against ONNX Runtime."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Net, assert_close, inverted_residual, oracle
from quantizing import quantized

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.model import compile_model
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.graph import chains
from tvm_acl_fusion.schedules.cpu import backend


def chained(model, cache_bytes, precision=None):
    """Compiles with every legal link, and with threads. A smaller cache gives lower bands."""
    options = resolve_options("cpu", precision=precision)
    spec = options.machine.device_spec
    machine = replace(options.machine, device_spec=replace(spec, core=replace(spec.core, l2_bytes=cache_bytes)))
    with mock.patch.object(chains, "_check_gain", return_value=None), mock.patch.object(backend, "_PARALLEL_CYCLES", 0):
        return compile_model(model, {}, replace(options, machine=machine))


def fused(plan):
    return [bool(group["chain"] and group["chain"]["fused"]) for group in plan["groups"]]


WINDOWS = st.fixed_dictionaries(
    {
        "kernel": st.sampled_from([1, 2, 3, 5]),
        "strides": st.lists(st.sampled_from([1, 1, 2, 3]), min_size=2, max_size=2),
        "dilations": st.sampled_from([[1, 1], [1, 1], [2, 1]]),
        "pads": st.lists(st.integers(0, 4), min_size=4, max_size=4),
    }
)
LAYERS = st.tuples(st.sampled_from(["pointwise", "depthwise", "depthwise", "conv"]), WINDOWS, st.integers(1, 9))


def random_block(layers, size, declared=None):
    """Starts and ends with a pointwise conv."""
    net, channels = Net(), 8
    x = net.conv(net.input(*size[:1], channels, *size[1:], declared=declared), channels, channels, 1)
    x, outputs = net.Relu(x), []
    for nth, (kind, window, width) in enumerate(layers):
        if kind == "pointwise":
            x, channels = net.conv(x, channels, 4 * width, 1), 4 * width
            continue
        reach = [(window["kernel"] - 1) * dilation for dilation in window["dilations"]]
        pads = [max(pad, (reach[axis % 2] + 1) // 2) for axis, pad in enumerate(window["pads"])]
        group = channels if kind == "depthwise" else 1
        x = net.Relu(net.conv(x, channels, channels, **window | {"pads": pads}, group=group))
        outputs += [x] * (width == 9 and nth > 0)  # a second reader
    return net.model(net.conv(x, channels, 12, 1), *outputs), net.feeds


SIZES = st.tuples(st.integers(1, 2), st.integers(1, 23), st.integers(1, 19))
CACHES = st.sampled_from([64, 1 << 15, 1 << 20])


@settings(max_examples=14)
@given(st.lists(LAYERS, min_size=1, max_size=3), SIZES, CACHES, st.sampled_from(["fp32", "fp16", "int8"]))
def test_any_block(layers, size, cache_bytes, precision):
    """A chain computes what its layers do alone, in the same order, so the two agree to the last bit."""
    model, feeds = random_block(layers, size)
    if precision == "int8":
        model, precision = quantized(model, "qdq"), None
    results = acl.InferenceSession(chained(model, cache_bytes, precision), threads=3).run(None, feeds)
    with mock.patch.object(chains, "_check_link", return_value=chains.Declined("")):
        alone = acl.InferenceSession(chained(model, cache_bytes, precision)).run(None, feeds)
    for actual, same, expected in zip(results, alone, oracle(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, same)
        assert_close(actual, expected, {"fp32": 1e-4, "fp16": 1e-2, None: 3e-2}[precision])


@pytest.mark.parametrize("cache_bytes", [64, 1 << 22])
def test_free_dimensions(cache_bytes):
    window = {"kernel": 3, "strides": [2, 1], "dilations": [1, 1], "pads": [1] * 4}
    layers = [("pointwise", window, 6), ("depthwise", window, 1), ("depthwise", window | {"strides": [1, 2]}, 1)]
    model, _ = random_block(layers, (1, 8, 8), ["n", 8, "h", "w"])
    compiled = chained(model, cache_bytes)
    assert sum(fused(compiled.plan)) == 4
    session, rng = acl.InferenceSession(compiled, threads=2), np.random.default_rng(0)
    for batch, height, width in [(1, 1, 1), (3, 2, 30), (2, 37, 5), (1, 64, 33)]:
        feeds = {"x": rng.standard_normal((batch, 8, height, width), np.float32)}
        assert_close(session.run(None, feeds)[0], oracle(model, feeds)[0])


@pytest.mark.parametrize(
    ("size", "has_second_reader", "links", "reason"),
    [
        (64, False, [False, False, True, True], "would not stay in the L2 cache"),
        (8, False, [False] * 4, "stays in the L2 cache anyway"),
        (64, True, [False, False, False, True, False], "another reader"),
    ],
)
def test_the_cost_model_decides_and_says_why(size, has_second_reader, links, reason):
    model, feeds = inverted_residual(size, has_second_reader)
    session = acl.InferenceSession(model)
    plan = session.loaded(feeds).plan
    assert fused(plan) == links and reason in plan["groups"][2]["chain"]["reason"]
    for actual, expected in zip(session.run(None, feeds), oracle(model, feeds), strict=True):
        assert_close(actual, expected)


def test_a_scale_before_a_conv_joins_it():
    net = Net()
    x = net.conv(net.input(2, 3, 9, 7), 3, 20, 1)
    model = net.model(net.conv(net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x))), 20, 8, 1))
    compiled = chained(model, 1 << 13)
    assert compiled.plan["groups"][-1]["kernels"][-1]["name"].startswith("chain_elementwise_gemm")
    assert_close(acl.InferenceSession(compiled, threads=2).run(None, net.feeds)[0], oracle(model, net.feeds)[0])
