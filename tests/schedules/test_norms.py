"""Norms, however they are spelled, and reductions along rows."""

import numpy as np
import pytest
from oracle import Net, assert_close, groups, moved
from sequence_layers import check, ints

import tvm_acl_fusion as acl


def standardized(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def spelled_out(net, x, axes, is_centred=True):
    x = net.Sub(x, net.ReduceMean(x, axes=axes)) if is_centred else x
    return net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, np.float32(2)), axes=axes), np.float32(1e-5))))


def as_pytorch_exports_a_group_norm(net, x):
    grouped = net.InstanceNormalization(net.Reshape(x, ints(0, 3, -1)), np.ones(3, "float32"), np.zeros(3, "float32"))
    return net.Mul(net.Reshape(grouped, net.Shape(x)), net.random(12, 1, 1))


SPELLINGS = {
    "layer_norm": lambda net, x: spelled_out(net, x, [1]),
    "rms_norm": lambda net, x: spelled_out(net, x, [1], is_centred=False),
    "group_norm by channel": lambda net, x: net.InstanceNormalization(x, net.random(12), net.random(12)),
    "group_norm of all channels": lambda net, x: spelled_out(net, x, [1, 2, 3]),
    "group_norm": as_pytorch_exports_a_group_norm,
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("declared", [None, ["n", 4, "h", "w"]])
def test_a_norm_between_convs_is_one_root_in_their_layout(name, declared):
    net = Net()
    x = net.conv(net.input(2, 4, 9, 7, declared=declared), 4, 12)
    y = net.Relu(SPELLINGS[name](net, net.Add(net.conv(x, 12, 12), x)))
    plan = check(net.model(net.conv(y, 12, 4)), net.feeds, "cpu").loaded(net.feeds).plan
    assert [(ops[0], ops[-1]) for ops in groups(plan)][2:3] == [(name.split()[0], "relu")]
    assert moved(plan) == ["permute_dims"]  # that of the output


@pytest.mark.parametrize("where", ["cpu", "opencl", "mali-g710"])
def test_group_norms_with_a_large_mean(where):
    """Chunks have 16 pixels or more, and a CPU takes 64 channels at a time."""
    net, cases = Net(opset=21), [((2, 65, 3, 5), 65), ((1, 64, 4, 4), 4), ((2, 6, 17, 1), 1), ((1, 3, 300, 301), 3)]
    outputs = []
    for shape, count in cases:
        ones = np.ones(shape[1], "float32")
        outputs.append(
            net.GroupNormalization(net.input(value=net.random(*shape) + 300), ones, 0 * ones, num_groups=count)
        )
    net.feeds["x"][1, 2, 0, 0], net.feeds["x3"][0, 1, 0, 0] = np.inf, 1e4
    results = acl.InferenceSession(net.model(*outputs), where).run(None, net.feeds)
    for actual, x, (shape, count) in zip(results, net.feeds.values(), cases, strict=True):
        with np.errstate(invalid="ignore"):
            assert_close(actual, standardized(x.reshape(shape[0], count, -1), 2).reshape(shape), 2e-5)


def test_rows_of_any_length(target):
    net, lengths = Net(opset=18), (2, 17, 127, 129, 70_001) if target == "cpu" else (17, 36, 70_001)
    outputs = []
    for length in lengths:
        x = net.input(value=net.random(3, length) * 3)
        net.feeds[x][1, length // 2] = -np.inf
        outputs += [net.Softmax(x), net.ReduceMin(x, ints(1)), net.ReduceMean(x, ints(1))]
    check(net.model(*outputs), net.feeds, target)


def test_a_whole_tensor_is_reduced_in_chunks_and_keeps_nan(target):
    net = Net(opset=18)
    x = net.input(2, 3, 64, 64)
    session = acl.InferenceSession(net.model(net.ReduceMax(x), net.ReduceSum(net.Abs(x))), target)
    values = net.feeds[x]
    assert_close(
        np.ravel(session.run(None, net.feeds)), np.float32([values.max(), np.abs(values).sum(dtype=float)]), 1e-6
    )
    values[1, 1, 7, 9] = np.nan
    assert np.isnan(session.run(None, net.feeds)).all()
