import numpy as np
import pytest
import reference
from kernels import Bench, check_concat, check_global_pool, check_layer_norm, check_pool, check_softmax
from oracle import Net, groups


@pytest.mark.parametrize(
    ("channels", "kind", "kernel", "window"),
    [
        (15, "max", (3, 3), {"stride": (2, 2), "padding": (1, 1, 1, 1)}),
        (64, "max", (2, 3), {"dilation": (2, 1), "padding": (1, 0, 0, 2)}),
        (67, "average", (3, 2), {"stride": (1, 2), "padding": (2, 1, 0, 1)}),
        (1, "average", (3, 3), {"padding": (1, 1, 1, 1), "count_padding": True}),
    ],
)
def test_pool(target, channels, kind, kernel, window):
    check_pool(target, (2, 7, 9, channels), kind, kernel, **window)


@pytest.mark.parametrize("count_padding", [0, 1])
def test_ceil_mode(target, count_padding):
    net = Net()
    settings = {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    x = net.input(1, 4, 8, 8)
    net.check(
        net.AveragePool(x, count_include_pad=count_padding, **settings), net.MaxPool(x, **settings), target=target
    )


@pytest.mark.parametrize(
    ("image", "kind"), [((2, 7, 7, 33), "max"), ((1, 16, 16, 8), "sum"), ((1, 31, 29, 5), "average")]
)
def test_global_pool(target, image, kind):
    check_global_pool(target, image, kind)


def test_a_long_mean_does_not_drift(target):
    bench = Bench()
    bench.graph.add_op_global_pool(bench.tensor(value=np.full((1, 1000, 1000, 1), 0.1, np.float32))[0])
    bench.check(target, np.full((1, 1, 1, 1), 0.1))


@pytest.mark.parametrize("target", ["cpu", "opencl", "mali-g710"])
@pytest.mark.parametrize("shape", [(1,), (3, 31), (2, 3, 32), (2, 1000)])
def test_softmax_and_layer_norm(target, shape):
    check_softmax(target, shape)
    check_layer_norm(target, shape)


@pytest.mark.parametrize("widths", [(1,), (3, 16, 17), (8, 4, 32)])
def test_concat(target, widths):
    check_concat(target, 300, widths)


@pytest.mark.parametrize(
    ("mode", "coordinates"),
    [
        ("nearest", "asymmetric"),
        ("linear", "half_pixel"),
        ("linear", "align_corners"),
        ("linear", "pytorch_half_pixel"),
    ],
)
def test_resize(target, mode, coordinates):
    net = Net()
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    resized = net.Resize(net.input(1, 5, 4, 6), "", "", np.array([1, 5, 8, 3]), **settings)
    assert groups(net.check(net.Relu(resized), target=target)) == [["resize", "relu"]]


def test_depthwise_and_resize_through_the_operator_graph():
    bench = Bench()
    (src, x), (weights, w) = bench.tensor(1, 4, 5, 3), bench.tensor(6, 2, 2, 1, constant=True)
    bench.graph.add_op_depthwise_conv2d(src, weights)
    bench.check("cpu", reference.conv2d(x, w, groups=3))
    bench = Bench()
    src, x = bench.tensor(1, 4, 5, 3)
    bench.graph.add_op_resize(src, (8, 10))
    bench.check("cpu", x.repeat(2, 1).repeat(2, 2))


@pytest.mark.parametrize("where", ["cpu", "haswell"])
def test_transposes_and_slices_are_one_kernel(where):
    net = Net()
    outputs = [
        net.Transpose(net.input(*shape), perm=order)
        for shape, order in [
            ((2, 15, 17), [0, 2, 1]),
            ((16, 3, 32), [2, 1, 0]),
            ((1100, 2), [1, 0]),
            ((3, 5, 2, 33), [2, 3, 0, 1]),
        ]
    ]
    part = net.Slice(net.input(2, 9, 40), *(np.array(x) for x in ([1, 4], [9, 40], [1, 2])))
    outputs.append(net.Transpose(net.Reshape(part, np.array([2, 8, 4, 9])), perm=[2, 0, 3, 1]))
    assert [group["ops"] for group in net.check(*outputs, target=where)["groups"]] == [["rearrange"]] * 5


def test_bilinear_samples_at_and_past_the_border(target):
    net = Net(opset=20)
    grid = net.random(2, 5, 7, 2)
    grid[0, 0, :, 0], grid[1, 0, :3] = [-1, 1, -1.2, 1.2, 1e4, -1e4, 0], [[-1, -1], [1, 1], [0, 3]]
    outputs = [net.GridSample(net.input(2, n, 4, 5), net.input(value=grid), align_corners=n % 2) for n in (1, 16)]
    assert [ops[0] for ops in groups(net.check(*outputs, target=target))].count("sample") == 2
