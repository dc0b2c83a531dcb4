"""Windows in three dimensions, large windows, and padding that repeats the image."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import check_conv, check_integer_conv
from oracle import Net, assert_close, groups, lowered, moved, oracle
from quantizing import quantized
from sequence_layers import check, ints

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler import codegen
from tvm_acl_fusion.compiler.model import compile_model, lower_model
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.graph import lowering
from tvm_acl_fusion.schedules.registry import check_method, default_choice


def conv(net, x, inputs, outputs, kernel, mode=None, group=1, **attributes):
    """It is padded to keep its size: with zeros, or by a Pad of this mode."""
    pads = [size // 2 for size in kernel]
    if mode:
        x = net.Pad(x, ints(0, 0, *pads, 0, 0, *pads), mode=mode)
    weights = net.random(outputs, inputs // group, *kernel, scale=(inputs // group * np.prod(kernel)) ** -0.5)
    return net.Conv(x, weights, net.random(outputs), group=group, **({} if mode else {"pads": pads * 2}) | attributes)


def by_method(model, where, method):
    def choose(problem, target, _):
        return default_choice(problem, target, None if check_method(problem, method, target) else method)

    with mock.patch.object(lowering, "default_choice", choose):
        return acl.InferenceSession(compile_model(model, {}, resolve_options(where)))


@pytest.mark.parametrize(
    ("where", "method"),
    [
        *(("cpu", method) for method in ("direct", "indirect", "gemm", "winograd")),
        *(("opencl", method) for method in ("direct", "winograd")),
        ("mali-g710", "direct"),
    ],
)
def test_each_method_in_3d_and_with_each_padding(where, method):
    net = Net()
    volume, image = net.input(2, 8, 3, 5, 9), net.input(1, 4, 6, 17)
    outputs = [conv(net, volume, 8, 20, (3, 3, 3), strides=[2, 1, 1]), conv(net, image, 4, 17, (3, 3), "reflect")]
    outputs += [conv(net, volume, 8, 5, (3, 3, 3), "edge")] if where == "cpu" else []
    model = net.model(*outputs)
    session = by_method(model, where, method)
    assert "pad" not in moved(session.loaded(net.feeds).plan)
    for outlier in (0, np.inf):  # Winograd computes its tiles directly
        net.feeds[volume][1, 2, 0, 1, 1] = net.feeds[image][0, 1, 1, 15] = outlier
        for actual, expected in zip(session.run(None, net.feeds), oracle(model, net.feeds), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize("method", ["direct", "indirect", "winograd"])
def test_free_sizes(method):
    net = Net()
    x = conv(net, net.input(1, 3, 2, 4, 4, declared=["n", 3, "d", "h", "w"]), 3, 16, (1, 3, 3), "reflect")
    model, rng = net.model(conv(net, conv(net, x, 16, 16, (3, 3, 3)), 16, 16, (3, 3, 3), "edge", 16)), net.rng
    session = by_method(model, "cpu", method)
    for shape in [(1, 3, 1, 2, 2), (2, 3, 4, 7, 31)]:
        feeds = {"x": rng.standard_normal(shape, np.float32)}
        assert_close(session.run(None, feeds)[0], oracle(model, feeds)[0])


def triples(least, most):
    return st.lists(st.integers(least, most), min_size=3, max_size=3)


@settings(max_examples=6)
@given(triples(1, 3), triples(1, 2), triples(0, 2), st.sampled_from([1, 2, 6]), st.booleans())
def test_any_3d_layers(kernel, strides, pads, group, in_integers):
    net = Net()
    x = conv(net, net.input(2, 6, 3, 4, 5), 6, 12, kernel, group=group, strides=strides, pads=pads + pads[::-1])
    x = net.ConvTranspose(x, net.random(12, 4, *kernel, scale=0.3), strides=strides[::-1], output_padding=[0, 0, 0])
    window = {"kernel_shape": [2, 3, 2], "pads": [1, 1, 0, 0, 1, 1], "strides": strides}
    model = net.model(net.MaxPool(x, **window), net.AveragePool(x, **window, count_include_pad=group % 2))
    model = quantized(model, "qdq") if in_integers else model
    plan = check(model, net.feeds, "cpu", tolerance=3e-2 if in_integers else 2e-5).loaded(net.feeds).plan
    assert sum("3d" in ops[0] for ops in groups(plan)) == 4


@pytest.mark.parametrize("where", ["cpu", "opencl", "mali-g710"])
def test_large_and_3d_depthwise_convs_and_pools(where):
    net = Net(opset=19)
    x, volume = net.input(2, 20, 9, 33), net.input(1, 8, 3, 4, 5)
    outputs = [conv(net, x, 20, 20, (11, 31), group=20), conv(net, x, 20, 20, (3, 10), "reflect", 20, strides=[2, 3])]
    outputs += [
        conv(net, volume, 8, 8, (3, 3, 3), group=8),
        net.ConvTranspose(volume, net.random(8, 3, 2, 3, 2), strides=[2] * 3),
    ]
    outputs += [net.MaxPool(x, kernel_shape=[4, 9], dilations=[2, 3], pads=[3, 5, 2, 8])]
    outputs += [net.AveragePool(x, kernel_shape=[900, 800], strides=[900, 800], ceil_mode=1, count_include_pad=1)]
    check(net.model(*outputs), net.feeds, where)


def test_taps_that_meet_only_padding_are_dropped_unless_they_are_infinite():
    net = Net()
    weights = net.random(4, 2, 3, 3)
    model = net.model(net.Conv(net.input(1, 2, 5, 13), weights, dilations=[6, 6], pads=[6] * 4))
    check(model, net.feeds, "cpu")
    assert lowered(model).units[0].kernel.problem.inputs[1].shape == (4, 1, 3, 2)
    weights[0, 0, 0, 0] = np.inf
    model = net.model(net.Conv("x", weights, dilations=[6, 6], pads=[6] * 4))
    assert lowered(model).units[0].kernel.problem.inputs[1].shape == (4, 3, 3, 2)


@pytest.mark.parametrize("where", ["nvidia", "mali-g710"])
def test_a_depthwise_kernel_of_31_has_bounded_code(where):
    net, options = Net(), resolve_options(where)
    compilation, _ = lower_model(
        net.model(conv(net, net.input(1, 32, 56, 56), 32, 32, (31, 31), group=32)), None, options
    )
    assert len(codegen.source_of(compilation.kernels, options.machine)) < 60_000


@pytest.mark.parametrize("kernel", [5, 9])
def test_a_large_depthwise_window_whose_weights_are_padded_apart(kernel):
    image, window = (1, 5, 11, 512), {"padding": (kernel // 2,) * 4, "groups": 512}
    check_conv("cpu", None, image, 512, (kernel, kernel), **window)
    check_integer_conv("cpu", None, image, 512, (kernel, kernel), **window)
