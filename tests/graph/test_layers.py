"""Operator graphs of several layers, against NumPy."""

import numpy as np
import pytest
import reference
from oracle import assert_close

import tvm_acl_fusion as acl


class Graph(acl.OperatorGraph):
    def __init__(self):
        super().__init__(chain=True)
        self.feeds, self.rng = {}, np.random.default_rng(0)

    def given(self, *shape, constant=True):
        tensor = self.add_tensor(shape, constant=constant)
        self.feeds[tensor] = self.rng.standard_normal(shape, np.float32) * (np.prod(shape[1:]) ** -0.5) ** constant
        self.feeds[tensor] = self.feeds[tensor].astype(np.float32)
        return tensor


def labels(workload):
    return [unit.kernel.label for unit in workload.units if unit.stage == "run"]


@pytest.mark.parametrize("fused", [True, False])
def test_an_inverted_residual(target, fused):
    graph = Graph()
    x, weights = (
        graph.given(1, 6, 7, 8, constant=False),
        [graph.given(*x) for x in [(16, 1, 1, 8), (16, 3, 3, 1), (8, 1, 1, 16)]],
    )
    expanded = graph.add_op_elementwise("relu", graph.add_op_conv2d(x, weights[0]))
    filtered = graph.add_op_depthwise_conv2d(expanded, weights[1], padding=1)
    result = graph.add_op_elementwise_add(graph.add_op_conv2d(filtered, weights[2]), x)
    for tensor in (filtered, result):
        graph.force_fusion(tensor, fused)
    workload, (source, first, second, third) = graph.build(target), graph.feeds.values()
    assert labels(workload) == (
        ["chain_gemm_depthwise_gemm"] if fused else ["conv2d_gemm", "depthwise_conv2d", "conv2d_gemm"]
    )
    middle = reference.conv2d(np.maximum(reference.conv2d(source, first), 0), second, padding=[1] * 4, groups=16)
    assert_close(workload.run(graph.feeds)[0], reference.conv2d(middle, third) + source)


def test_a_mean_and_a_prologue(target):
    graph = Graph()
    x, weights = graph.given(2, 5, 4, 8, constant=False), graph.given(8, 1, 1, 8)
    y = graph.add_op_conv2d(x, weights)
    mean = graph.add_op_global_pool(y)
    result = graph.add_op_conv2d(graph.add_op_elementwise("mul", y, mean), weights)
    graph.add_output(mean)
    for tensor in (mean, result):
        graph.force_fusion(tensor)
    workload, (source, w) = graph.build(target), graph.feeds.values()
    assert labels(workload)[0] == "chain_gemm_sum" and labels(workload)[-1] == "chain_elementwise_gemm"
    first = reference.conv2d(source, w)
    expected = first.mean((1, 2), keepdims=True)
    for actual, right in zip(workload.run(graph.feeds), [expected, reference.conv2d(first * expected, w)], strict=True):
        assert_close(actual, right)


def test_a_concat_and_shuffles_take_no_kernel(target):
    graph = Graph()
    x, weights = graph.given(2, 3, 5, 4, constant=False), [graph.given(6, 1, 1, 4) for _ in range(2)]
    joined = graph.add_op_concat([graph.add_op_conv2d(x, w) for w in weights])
    graph.add_op_channel_shuffle(joined, 2)
    workload, (source, *given) = graph.build(target), graph.feeds.values()
    expected = np.stack([reference.conv2d(source, w) for w in given], -1).reshape(2, 3, 5, 12)
    assert labels(workload) == ["conv2d_gemm"] * 2
    assert_close(workload.run(graph.feeds)[0], expected)

    graph = Graph()
    graph.add_op_pixel_shuffle(
        graph.add_op_conv2d(graph.given(2, 3, 5, 4, constant=False), graph.given(12, 1, 1, 4)), 2
    )
    planes = reference.conv2d(*graph.feeds.values()).reshape(2, 3, 5, 3, 2, 2)
    assert_close(graph.build(target).run(graph.feeds)[0], planes.transpose(0, 1, 4, 2, 5, 3).reshape(2, 6, 10, 3))


def test_layers_pass_integers(target):
    graph, rng = acl.OperatorGraph(chain=True), np.random.default_rng(0)
    x = graph.add_tensor((1, 4, 4, 8), "uint8", scale=0.5, zero_point=3)
    w = graph.add_tensor((8, 1, 1, 8), "int8", constant=True, scale=0.25)
    middle = graph.add_op_dequantize(graph.add_op_quantize(graph.add_op_conv2d(x, w), 1, 7, "uint8"), 1, 7)
    graph.force_fusion(graph.add_op_conv2d(middle, w))
    feeds = {x: rng.integers(0, 9, x.shape, np.uint8), w: rng.integers(-9, 9, w.shape, np.int8)}
    first = np.clip(np.round(reference.conv2d((feeds[x] - 3.0) * 0.5, feeds[w] * 0.25)), -7, 248)
    workload = graph.build(target)
    assert [group.config.dot.accumulator for group in workload.groups] == ["int32"] * 2
    np.testing.assert_array_equal(workload.run(feeds)[0], reference.conv2d(first, feeds[w] * 0.25))


def test_what_cannot_be_done_says_why():
    graph = Graph()
    x, weights = graph.given(1, 4, 4, 8, constant=False), graph.given(8, 1, 1, 8)
    first = graph.add_op_conv2d(x, weights)
    graph.force_fusion(graph.add_op_conv2d(first, weights))
    with pytest.raises(acl.GraphError, match="a cycle"):
        graph.add_op_conv2d(first, weights, dst=x)
    with pytest.raises(acl.GraphError, match="no 3 equal groups"):
        graph.add_op_channel_shuffle(first, 3)
    graph.add_output(first)
    with pytest.raises(acl.GraphError, match="another reader needs"):
        graph.build("cpu")
    single = acl.OperatorGraph()
    with pytest.raises(acl.GraphError, match=r"chain=True"):
        single.add_op_pixel_shuffle(single.add_tensor((1, 2, 2, 4)), 2)
