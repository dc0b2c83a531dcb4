"""What fuses and what must not: the numbers, and the kernels that it takes."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from oracle import Net, check, computing, groups, moved
from random_graphs import conv_graphs

ENDS = ["permute_dims", "permute_dims"]  # into channels-last, and out again
PADS = np.array([0, 0, 1, 2, 0, 0, 2, 1])


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def x(net):
    return net.input(1, 6, 5, 6)


def ends(target):
    """A GPU stores a small output transposed."""
    return ENDS if target == "cpu" else ENDS[:1]


def test_residual_and_activation_in_either_order(net, x, target):
    first = net.Relu(net.Add(x, net.conv(x, 6, 6, bias=False)))
    plan = net.check(net.Add(net.Relu(net.conv(first, 6, 6, bias=False)), first), target=target)
    assert groups(plan) == [["conv2d", "add", "relu"], ["conv2d", "relu", "add"]]
    assert moved(plan) == ends(target)


def test_operand_order_is_kept(net, x, target):
    conv = net.conv(x, 6, 6, bias=False)
    assert groups(net.check(net.Div(net.Sub(x, conv), net.Exp(x)), target=target))[-1] == ["conv2d", "sub", "div"]


def test_a_result_that_is_read_twice_or_leaves_the_group(net, x, target):
    conv = net.conv(x, 6, 6, bias=False)
    doubled = net.Add(conv, conv)
    assert groups(net.check(net.Add(doubled, x), conv, target=target)) == [["conv2d", "add", "add"]]


@pytest.mark.parametrize("shape", [(), (6,), (6, 1, 1), (5, 1), (1, 6, 5, 6)], ids=str)
def test_constant_addends_broadcast_as_in_the_model(net, x, shape, target):
    plan = net.check(net.Add(net.conv(x, 6, 6, 1, bias=False, group=3), net.random(*shape)), target=target)
    assert groups(plan) == [["conv2d", "add"]]


def test_an_addend_larger_than_the_conv_does_not_fuse(net, x, target):
    plan = net.check(net.Add(net.Conv(x, net.random(6, 6, 5, 6)), x), target=target)
    assert groups(plan) == [["conv2d"], ["add"]]


def test_the_later_of_two_convs_takes_the_add(net, x, target):
    plan = net.check(
        net.Add(net.conv(x, 6, 6, bias=False, name="a"), net.conv(x, 6, 6, 1, bias=False, name="b"), name="c"),
        target=target,
    )
    assert [group["nodes"] for group in computing(plan)] == [["a"], ["b", "c"]]


def test_an_addend_that_depends_on_the_conv_makes_no_cycle(net, x, target):
    conv = net.conv(x, 6, 6, bias=False)
    pooled = net.Add(conv, net.MaxPool(conv, kernel_shape=[3, 3], pads=[1] * 4))
    plan = net.check(net.Add(pooled, net.Cos(pooled)), target=target)
    assert groups(plan) == [["conv2d"], ["max_pool2d", "add"], ["add"]]


def test_a_residual_that_is_read_again_is_not_overwritten(net, x, target):
    plan = net.check(net.Concat(net.Add(net.conv(x, 6, 6, bias=False), x), x, axis=1), target=target)
    assert groups(plan) == [["conv2d", "add"], ["copy"]]


def test_batch_norm_folds_into_weights_and_bias(net, x, target):
    plan = net.check(net.batch_norm(net.conv(x, 6, 6, group=6), 6), target=target)
    assert groups(plan) == [["depthwise_conv2d", "add"]]
    assert plan["groups"][0]["nodes"] == ["Conv0", "BatchNormalization1"]


def test_shared_weights_get_a_batch_norm_each(net, x, target):
    weights = net.constant(net.random(6, 6, 3, 3))
    first = net.batch_norm(net.Conv(x, weights, pads=[1] * 4), 6)
    assert groups(net.check(net.batch_norm(net.Conv(first, weights), 6), target=target)) == [["conv2d", "add"]] * 2


def test_batch_norm_does_not_fold_into_a_conv_that_is_read_elsewhere(net, x, target):
    conv = net.conv(x, 6, 6)
    assert groups(net.check(net.batch_norm(conv, 6), conv, target=target)) == [["conv2d", "add", "mul", "add"]]


def test_zero_padding_folds_into_convs_and_averages(net, x, target):
    conv = net.conv(net.Pad(x, PADS), 6, 4, strides=[2, 1])
    assert moved(net.check(net.AveragePool(net.Pad(conv, PADS), kernel_shape=[3, 3]), target=target)) == ends(target)


def test_other_padding_does_not_fold(net, x, target):
    before_conv = net.conv(net.Pad(x, PADS, np.float32(0.7)), 6, 4)
    before_max = net.MaxPool(net.Pad(net.Neg(net.Abs(x)), PADS), kernel_shape=[3, 3])
    assert moved(net.check(before_conv, before_max, target=target)).count("pad") == 2


def test_padding_is_zero_after_an_activation_that_does_not_keep_zero(net, x, target):
    plan = net.check(net.conv(net.Sigmoid(net.conv(x, 6, 5, 1, bias=False)), 5, 3, bias=False), target=target)
    assert groups(plan) == [["conv2d", "sigmoid"], ["conv2d"]]


def test_silu_of_extreme_values(net, target):
    conv = net.conv(net.input(value=net.random(1, 6, 5, 6, scale=1e3)), 6, 6, bias=False)
    assert groups(net.check(net.Mul(conv, net.Sigmoid(conv)), target=target)) == [["conv2d", "sigmoid", "mul"]]


@pytest.mark.parametrize("activation", ["HardSwish", "HardSigmoid", "Mish", "Gelu", "LeakyRelu", "Softplus"])
def test_activations_fuse(activation, target):
    net = Net(opset=20)
    plan = net.check(getattr(net, activation)(net.conv(net.input(1, 3, 4, 5), 3, 8)), target=target)
    assert len(groups(plan)) == 1 and moved(plan) == ends(target)[1:]


def test_clip_sum_and_same_padding(net, x, target):
    conv = net.Conv(x, net.random(6, 6, 2, 2), auto_pad="SAME_LOWER")
    plan = net.check(net.Clip(net.Sum(conv, x, x), np.float32(0), np.float32(6)), target=target)
    assert groups(plan) == [["conv2d", "add", "add", "clamp"]]


def test_gemm(net, target):
    gemm = net.Gemm(net.input(5, 7), net.random(9, 7), net.random(9), transB=1)
    plan = net.check(net.PRelu(gemm, net.random(9)), target=target)
    assert len(plan["groups"]) == 1 and moved(plan) == []


@settings(max_examples=10)
@given(conv_graphs)
def test_random_conv_graphs(target, graph):
    check(*graph, target)


def test_what_is_left_to_tvm_may_read_several_outputs_of_several_groups():
    """TVM's fault shows in most compilations of so many."""
    net, tests = Net(), []
    for _ in range(6):
        x = net.Neg(net.input(4, 5))
        tests += [net.Greater(x, np.float32(-2)), net.Less(x, np.float32(2))]
    plan = net.check(functools.reduce(net.And, tests))
    assert groups(plan) == [["neg", "greater", "less"]] * 6
