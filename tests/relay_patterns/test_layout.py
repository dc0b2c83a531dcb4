"""One layout from the first conv to the last."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Net, check, groups, moved

import tvm_acl_fusion as acl


def pooled(net, x):
    return net.Flatten(net.GlobalAveragePool(x))


def test_the_first_conv_reads_the_image_as_it_comes(target):
    net = Net()
    assert moved(net.check(pooled(net, net.conv(net.input(2, 3, 9, 8), 3, 8, strides=[2, 2])), target=target)) == []


def test_a_model_that_transposes_around_every_conv_moves_nothing(target):
    net = Net()
    x = net.input(1, 6, 7, 8)
    for _ in range(2):
        padded = net.Pad(x, np.array([0, 0, 0, 0, 0, 1, 1, 0]))
        x = net.Transpose(net.conv(net.Transpose(padded, perm=[0, 3, 1, 2]), 8, 8, bias=False), perm=[0, 2, 3, 1])
        x = net.Relu(net.Add(x, net.random(8)))
    plan = net.check(x, target=target)
    assert groups(plan) == [["conv2d", "add", "relu"]] * 2 and moved(plan) == []


def test_split_slice_and_concat_keep_the_layout(target):
    net = Net()
    left, right = net.Split(net.conv(net.input(1, 3, 6, 5), 3, 13), np.array([5, 8]), axis=1, outputs=2)
    joined = net.Concat(left, net.Add(net.conv(right, 8, 8), right), net.conv(left, 5, 5, group=5), axis=1)
    assert moved(net.check(pooled(net, net.conv(net.Relu(joined), 18, 4, 1)), target=target)) == []


def test_a_channel_shuffle_is_the_indexing_of_a_store(target):
    net = Net()
    x = net.Reshape(net.conv(net.input(1, 3, 4, 5), 3, 12), np.array([1, 3, 4, 4, 5]))
    x = net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3, 4]), np.array([1, 12, 4, 5]))
    assert moved(net.check(pooled(net, net.conv(x, 12, 6, group=3)), target=target)) == []


def test_one_dimension_uses_the_same_kernels(target):
    net = Net()
    x = net.Relu(net.Conv(net.input(2, 3, 21), net.random(8, 3, 4), net.random(8), pads=[2, 1], strides=[2]))
    x = net.ConvTranspose(net.MaxPool(x, kernel_shape=[2]), net.random(8, 5, 3), strides=[2])
    plan = net.check(pooled(net, net.AveragePool(x, kernel_shape=[3])), target=target)
    assert groups(plan)[:4] == [["conv2d", "add", "relu"], ["max_pool2d"], ["conv2d_transpose"], ["average_pool2d"]]
    assert moved(plan) == []


def test_layer_norm_and_matmul_between_convs_move_nothing(target):
    net = Net()
    x = net.conv(net.input(1, 3, 4, 5), 3, 8)
    y = net.LayerNormalization(net.Transpose(x, perm=[0, 2, 3, 1]), net.random(8), net.random(8))
    y = net.Add(x, net.Transpose(net.MatMul(y, net.random(8, 8)), perm=[0, 3, 1, 2]))
    plan = net.check(pooled(net, net.Softmax(y, axis=1)), target=target)
    assert groups(plan)[1:4] == [["layer_norm"], ["matmul", "add"], ["softmax"]] and moved(plan) == []


@settings(max_examples=40)
@given(st.data())
def test_any_rearrangement_after_a_conv(data):
    net = Net()
    shape = [data.draw(st.sampled_from([1, 2])), *(data.draw(st.sampled_from([1, 2, 3, 4, 6])) for _ in range(3))]
    x = net.conv(net.input(shape[0], 2, *shape[2:]), 2, shape[1])
    for action in data.draw(
        st.lists(st.sampled_from(["transpose", "reshape", "add", "mean", "slice", "concat"]), min_size=2, max_size=5)
    ):
        axis = data.draw(st.integers(0, len(shape) - 1))
        if action == "transpose":
            order = data.draw(st.permutations(range(len(shape))))
            x, shape = net.Transpose(x, perm=order), [shape[i] for i in order]
        elif action == "reshape":
            rest, shape = int(np.prod(shape)), []
            for _ in range(data.draw(st.integers(0, 4))):
                shape.append(data.draw(st.sampled_from([d for d in range(1, rest + 1) if rest % d == 0])))
                rest //= shape[-1]
            shape.append(rest)
            x = net.Reshape(x, np.array(shape))
        elif action == "add":
            other = [data.draw(st.sampled_from([1, size if size > 1 else 2])) for size in shape[axis:]]
            x = net.Add(x, net.input(*other) if data.draw(st.booleans()) else net.random(*other))
            shape = list(np.broadcast_shapes(shape, other))
        elif action == "mean":
            keep = len(shape) == 1 or data.draw(st.booleans())
            x, shape[axis : axis + 1] = net.ReduceMean(x, axes=[axis], keepdims=int(keep)), [1] * keep
        elif action == "slice":
            x = net.Slice(x, [shape[axis] // 2], [99], [axis])
            shape[axis] -= shape[axis] // 2
        else:
            x = net.Concat(x, net.Exp(net.Sigmoid(x)), axis=axis)
            shape[axis] *= 2
    net.check(x)


@pytest.mark.parametrize("axis", [0, 1])
def test_no_kernel_has_more_arguments_than_opencl_promises(axis):
    net = Net()
    model = net.model(net.Concat(*(net.input(2, 3) for _ in range(140)), axis=axis))
    check(model, net.feeds, "opencl")
    kernels = re.findall(rb"__kernel void[^\n]*", acl.compile(model, "opencl").library)
    assert max(kernel.count(b"__global") for kernel in kernels) <= 128
