"""Concats and shuffles that their operands' kernels store into, against ONNX Runtime."""

import math

import numpy as np
import pytest
from blocks import check, decisions, dense_block, in_precision, kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Net, assert_close, moved, oracle

import tvm_acl_fusion as acl
from tvm_acl_fusion.schedules.ops.scatter import Scatter


def plan_after_check(model, feeds, target, precision="fp32"):
    model, setting = in_precision(model, precision)
    check(compiled := acl.compile(model, target, precision=setting), model, feeds, precision)
    return compiled.plan


def offsets(scatter):
    total = np.array(scatter.offset)
    for size, stride in (run for runs in scatter.axes for run in runs):
        total = total[..., None] + np.arange(size) * stride
    return total.reshape(scatter.shape)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4), st.data())
def test_a_scatter_follows_numpy(shape, data):
    scatter, expected = Scatter.dense(tuple(shape)), np.arange(math.prod(shape)).reshape(shape)
    for step in data.draw(st.lists(st.sampled_from(["transpose", "reshape", "part"]), max_size=4)):
        axis = data.draw(st.integers(0, expected.ndim - 1))
        if step == "transpose":
            order = data.draw(st.permutations(range(expected.ndim)))
            scatter, expected = scatter.before_transpose(order), expected.transpose(np.argsort(order))
        elif step == "reshape":
            first = data.draw(st.sampled_from([x for x in range(1, 13) if expected.size % x == 0]))
            expected = expected.reshape(first, -1)
            scatter = scatter.before_reshape(expected.shape)
        else:
            start = data.draw(st.integers(0, expected.shape[axis] - 1))
            size = data.draw(st.integers(1, expected.shape[axis] - start))
            scatter, expected = scatter.part(axis, start, size), expected.take(range(start, start + size), axis)
        if scatter is None:
            return
        np.testing.assert_array_equal(offsets(scatter), expected, strict=True)


PRODUCERS = {
    "conv": lambda net, x, n: net.Relu(net.conv(x, 8, n)),
    "pointwise": lambda net, x, n: net.conv(x, 8, n, 1),
    "depthwise": lambda net, x, n: net.conv(net.conv(x, 8, n, 1), n, n, group=n),
    "pool": lambda net, x, n: net.MaxPool(net.conv(x, 8, n, 1), kernel_shape=[3, 3], pads=[1] * 4),
    "softmax": lambda net, x, n: net.Softmax(net.conv(x, 8, n, 1), axis=1),
}


def shuffled(net, x, groups, shape):
    split = net.Reshape(x, np.array([shape[0], groups, -1, *shape[2:]]))
    return net.Reshape(net.Transpose(split, perm=[0, 2, 1, 3, 4]), np.array(shape))


@settings(max_examples=5)
@given(
    st.lists(st.tuples(st.sampled_from(list(PRODUCERS)), st.sampled_from([16, 3, 8, 18])), min_size=2, max_size=3),
    st.sampled_from(["shuffle", "conv", "output"]),
    st.booleans(),
    st.sampled_from(["fp32", "fp16", "int8"]),
)
@pytest.mark.parametrize("device", ["cpu", "nvidia", "mali-g610"])
def test_any_concat(device, parts, ending, has_second_reader, precision):
    net = Net()
    x = net.conv(net.input(2, 3, 5, 7), 3, 8, 1)
    widths = [parts[0][1] if ending == "shuffle" else width for _, width in parts]
    made = [PRODUCERS[kind](net, x, width) for (kind, _), width in zip(parts, widths, strict=True)]
    y = net.Concat(*made, axis=1)
    y = shuffled(net, y, len(parts), (2, sum(widths), 5, 7)) if ending == "shuffle" else y
    y = y if ending == "output" else net.conv(y, sum(widths), 4, 1)
    model = net.model(y, *[net.conv(made[-1], widths[-1], 4)] * has_second_reader)
    plan = plan_after_check(model, net.feeds, device, precision)
    assert precision == "int8" or "concat" not in kernels(plan)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_concats_that_contain_each_other_share_a_buffer(target, precision):
    plan = plan_after_check(*dense_block(), target, precision)
    assert "concat" not in kernels(plan) and moved(plan) == ["permute_dims"]  # that of the input
    assert [group["ops"].count("copy") for group in plan["groups"][:-1]] == [0] * (len(plan["groups"]) - 1)


def test_free_dimensions(target):
    model, _ = dense_block(declared=["n", 16, "h", "w"])
    compiled, rng = acl.compile(model, target), np.random.default_rng(0)
    assert "concat" not in kernels(compiled.plan)
    session = acl.InferenceSession(compiled)
    for batch, height, width in [(1, 1, 1), (3, 2, 30), (2, 17, 5)]:
        feeds = {"x": rng.standard_normal((batch, 16, height, width), np.float32)}
        assert_close(session.run(None, feeds)[0], oracle(model, feeds)[0])


def test_quantised_parts_are_requantised_by_their_own_kernels(target):
    net = Net()
    x = net.input(1, 3, 6, 5)
    parts = [net.Relu(net.conv(x, 3, 16)), net.conv(x, 3, 32, 1)]
    model = net.model(net.conv(net.Concat(*parts, axis=1), 48, 4, 1))
    assert "concat" not in kernels(plan_after_check(model, net.feeds, target, "int8"))


def test_a_split_a_repeated_part_and_a_concat_of_pixels(target):
    net = Net()
    x = net.conv(net.input(1, 3, 4, 6), 3, 16)
    first, second = net.Split(x, np.array([8, 8]), axis=1, outputs=2)
    refined = net.conv(second, 8, 8)
    joined = net.Concat(first, second, refined, refined, axis=1)
    levels = [net.conv(joined, 32, 5, strides=[step, step]) for step in (1, 2)]
    model = net.model(net.Concat(*(net.Reshape(y, np.array([1, 5, -1])) for y in levels), axis=2))
    plan = plan_after_check(model, net.feeds, target)
    assert "concat" not in kernels(plan) + moved(plan)
    assert [x["fused"] for x in decisions(plan, "in place")].count(False) == 1


def test_a_concat_of_several_inputs_stays_one_kernel(target):
    net = Net()
    parts = [net.input(2, 5), net.input(2, 3), net.MatMul(net.input(2, 4), net.random(4, 6))]
    plan = plan_after_check(net.model(net.Concat(*parts, axis=1)), net.feeds, target)
    assert kernels(plan) == ["matmul_gemm", "concat"]
    assert "each would need a copy" in decisions(plan, "in place")[0]["reason"]


def test_a_cpu_does_not_scatter_channels_into_planes():
    net = Net()
    assert moved(plan_after_check(net.model(net.conv(net.input(1, 3, 8, 8), 3, 32)), net.feeds, "cpu")) == [
        "permute_dims"
    ]
