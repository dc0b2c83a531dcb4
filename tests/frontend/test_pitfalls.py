"""The kinds of node that importers are known to get silently wrong."""

import numpy as np
import pytest
from frontend.onnx_models import assert_same, build, check, free_dimensions, noise, run

IMAGE = {"x": noise(1, 2, 5, 7)}
PITFALLS = {
    "same_lower_pool": ('y = MaxPool<kernel_shape=[2, 4], strides=[1, 2], auto_pad="SAME_LOWER">(x)', {}, 17),
    "resize_keeps_the_given_scale": ('y = Resize<mode="linear">(x, "", s)', {"s": [1, 1, 0.5, 0.5]}, 17),
    "nearest_by_a_fraction": ('y = Resize(x, "", s)', {"s": [1, 1, 1.5, 2.5]}, 17),
    "antialias": ('y = Resize<mode="linear", antialias=1>(x, "", "", n)', {"n": [1, 2, 2, 3]}, 18),
    "resize_of_chosen_axes": ('y = Resize<axes=[3, 1]>(x, "", s)', {"s": [2.0, 3.0]}, 18),
    "resize_of_opset_10": ("y = Resize(x, s)", {"s": [1.0, 1, 3, 2]}, 10),
    "empty_scales_of_opset_11": ("y = Resize(x, none, none, n)", {"none": [], "n": [1, 2, 8, 9]}, 11),
    "upsample_of_opset_9": ('y = Upsample<mode="linear">(x, s)', {"s": [1.0, 1, 2, 3]}, 9),
    "upsample_of_opset_7": ("y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)", {}, 7),
    "transposed_output_shape": (
        "y = ConvTranspose<strides=[2, 3], output_shape=[10, 22]>(x, w)",
        {"w": noise(2, 3, 3, 3)},
        17,
    ),
    "tile": ("y = Tile(x, n)", {"n": [2, 9, 4, 2]}, 17),
    "constant_from_a_list": ("n = Constant<value_ints=[7, -1]>() y = Reshape(x, n)", {}, 17),
    "expand_to_a_lower_rank": ("y = Expand(x, n)", {"n": [5, 1]}, 17),
    "softmax_over_trailing_axes": ("y = Softmax<axis=2>(x)", {}, 11),
    "clip_with_crossed_bounds": ("y = Clip(x, low, high)", {"low": 0.5, "high": -0.5}, 17),
    "slice_backwards": ("y = Slice(x, a, b, c, d)", {"a": [-9, 9], "b": [-99, -99], "c": [2, 3], "d": [-1, -2]}, 17),
}


@pytest.mark.parametrize("name", PITFALLS)
def test_matches_onnx_runtime(name, target):
    nodes, constants, opset = PITFALLS[name]
    check(build(nodes, IMAGE, constants, opset=opset), IMAGE, target)


def test_same_padding_counts_the_dilation(target):
    # ONNX Runtime leaves the dilation out here, so the values are worked out from the specification.
    inputs = {"x": np.array([[[[1, 2, 4, 8, 16, 32]]]], "float32")}
    model = build('y = AveragePool<kernel_shape=[1, 2], dilations=[1, 3], auto_pad="SAME_UPPER">(x)', inputs)
    assert_same(run(model, inputs, target), [np.array([[[[4, 4.5, 9, 18, 8, 16]]]], "float32")])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nan_passes_through_bounds(dtype, target):
    x = np.array([-3, np.nan, 0.5, np.inf], dtype)
    nodes = "a = Relu(x) b = Clip(x, low, high) c = Max(low, x) d = Min(x, high)"
    model = build(nodes, {"x": x}, {"low": np.array(-1, dtype), "high": np.array(1, dtype)}, "abcd")
    assert_same(run(model, {"x": x}, target), [np.maximum(x, 0), x.clip(-1, 1), np.maximum(-1, x), np.minimum(x, 1)])


def test_same_padding_follows_free_dimensions(target):
    nodes = """c = Conv<strides=[2, 3], auto_pad="SAME_UPPER">(x, w)
               y = MaxPool<kernel_shape=[2, 3], auto_pad="SAME_LOWER">(c)"""
    model = free_dimensions(build(nodes, IMAGE, {"w": noise(3, 2, 3, 4)}), 0, 2, 3)
    for shape in (2, 2, 8, 9), (1, 2, 7, 10):
        check(model, {"x": noise(*shape)}, target)


def test_sizes_computed_from_a_shape(target):
    nodes = 's = Shape(x) n = Mul(s, factors) y = Resize(x, "", "", n)'
    check(free_dimensions(build(nodes, IMAGE, {"factors": [1, 1, 2, 3]}), 0, 2), {"x": noise(3, 2, 4, 7)}, target)
