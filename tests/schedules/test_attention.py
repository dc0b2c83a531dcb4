"""Attention as one kernel, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest
import sequence_layers
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Net, assert_close, groups, lowered, moved, oracle
from sequence_layers import MASKS, attention, check, half_attention, ints

import tvm_acl_fusion as acl


def roots(session, feeds):
    return [ops[0] for ops in groups(session.loaded(feeds).plan)]


@pytest.mark.parametrize("where", ["cpu", "haswell", "opencl", "mali-g710"])
def test_sizes_around_the_tiles_with_each_mask(where):
    """Vectors have 16 queries and blocks 64; a block has up to 54 keys; a GPU's slice has 64 or 16 columns."""
    net, sizes = (
        Net(),
        [(15, 53, 16, 17), (16, 54, 3, 64), (17, 55, 68, 5), (65, 1, 15, 16), (64, 170, 17, 68), (3, 9, 8, 8)],
    )
    outputs = [attention(net, 2, 2, *size, mask) for size, mask in zip(sizes, MASKS, strict=True)]
    session = check(net.model(*outputs), net.feeds, where)
    assert roots(session, net.feeds).count("attention") == len(MASKS)
    assert "strided_slice" not in moved(session.loaded(net.feeds).plan)


@settings(max_examples=8)
@given(st.tuples(*(st.integers(2, most) for most in (3, 3, 70, 200, 40, 40))), st.sampled_from(MASKS))
def test_any_attention(sizes, mask):
    net = Net()
    assert roots(check(net.model(attention(net, *sizes, mask)), net.feeds, "cpu"), net.feeds) == ["attention"]


def test_extreme_scores_and_values(target):
    net = Net()
    model = net.model(attention(net, 1, 3, 20, 100, 8, 4, "keys", gain=2.0**19))
    q, _, mask, v = net.feeds.values()
    mask[..., :90], q[0, 7, 30], v[0, 95, 2, 1] = -np.inf, np.nan, np.nan
    (expected,) = oracle(model, net.feeds)
    assert 0.05 < np.isnan(expected).mean() < 0.2
    assert_close(acl.InferenceSession(model, target).run(None, net.feeds)[0], expected)


@pytest.mark.parametrize(("tokens", "depth"), [(16, 16), (15, 36), (70, 64), (33, 6)])
def test_tensor_cores(tokens, depth):
    model, feeds = half_attention(tokens, 2, depth)
    plan = check(model, feeds, "nvidia", "fp16", 5e-3).loaded(feeds).plan
    assert [x["config"]["dot"] for x in plan["groups"] if x["ops"][0] == "attention"] == ["mma_tf32"]


def test_oclgrind_reports_nothing(tmp_path):
    command = ["oclgrind", "--data-races", "--check-api", "--log", tmp_path / "log", sys.executable]
    done = subprocess.run([*command, sequence_layers.__file__, "nvidia"], capture_output=True, text=True)
    assert done.stdout == "all layers are right on Oclgrind Simulator\n", done.stderr
    assert (tmp_path / "log").read_text() == ""


def self_attention(opset=23, **attributes):
    net = Net(opset=opset)
    x = net.input(1, 2, 5, 8, declared=["batch", 2, "tokens", 8])
    return net.model(net.Attention(x, net.Neg(x), x, **attributes))


@pytest.mark.parametrize("is_causal", [0, 1])
def test_the_operator_with_a_free_length(target, is_causal):
    model, rng = self_attention(is_causal=is_causal), np.random.default_rng(0)
    session = acl.InferenceSession(acl.compile(model, target))
    for batch, tokens in [(1, 1), (3, 17), (1, 300)]:
        feeds = {"x": rng.standard_normal((batch, 2, tokens, 8), np.float32)}
        assert_close(session.run(None, feeds)[0], oracle(model, feeds)[0])
    assert "attention" in roots(session, feeds)


@pytest.mark.parametrize("where", ["haswell", "nvidia", "mali-g710"])
def test_no_tensor_grows_with_the_square_of_the_length(where):
    net = Net()
    workload = lowered(net.model(attention(net, 1, 2, 20_000, 20_000, 16, 16)), where)
    assert max(tensor.size for tensor in workload.tensors) == 20_000 * 64 * 4


def test_a_long_sum_does_not_drift(target):
    net = Net()
    model = net.model(attention(net, 1, 1, 2, 200_000, 4, 4, gain=2.0**-18))
    net.feeds["x2"][:] = 0.1
    assert_close(acl.InferenceSession(model, target).run(None, net.feeds)[0], np.full((1, 2, 4), 0.1, "float32"), 1e-4)


def test_weights_that_others_read_are_not_fused():
    net = Net()
    weights = net.Softmax(net.MatMul(net.input(2, 9, 8), net.Reshape(net.input(2, 56), ints(2, 8, 7))))
    model = net.model(net.MatMul(weights, net.input(2, 7, 8)), weights)
    assert roots(check(model, net.feeds, "cpu"), net.feeds) == ["matmul", "softmax", "matmul"]
