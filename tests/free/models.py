"""Small models with free dimensions. Each draws its inputs for any sizes, and ONNX Runtime says which it can take."""

import sys

import numpy as np
from oracle import Net, assert_close, oracle

import tvm_acl_fusion as acl

INT_MAX = np.iinfo(np.int64).max


def ints(*values):
    return np.array(values, np.int64)


def image(net, channels):
    return net.input(1, channels, 8, 8, declared=["n", channels, "h", "w"])


def convs(net):
    """A stem that reads planes, every kind of border, a residual, and a head."""
    x = net.Relu(net.conv(image(net, 3), 3, 16, 5, strides=[2, 2]))
    y = net.Add(net.conv(net.conv(x, 16, 24), 24, 16, 1), x)
    z = net.conv(y, 16, 20, 3, strides=[1, 2], dilations=[2, 1], pads=[2, 0, 2, 2], group=2)
    return z, net.Gemm(net.Flatten(net.GlobalAveragePool(y)), net.random(16, 70))


def depthwise(net):
    x = net.conv(image(net, 20), 20, 20, 3, group=20)
    return x, net.conv(net.Sigmoid(x), 20, 40, 5, group=20, strides=[2, 2])


def pools(net):
    x = image(net, 20)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    averages = [net.AveragePool(x, **window, ceil_mode=1, count_include_pad=counts) for counts in (0, 1)]
    return net.MaxPool(x, **window), net.MaxPool(x, **window, ceil_mode=1), *averages, net.GlobalMaxPool(x)


def same_padding(net):
    x = image(net, 5)
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    conv = net.Conv(x, net.random(8, 5, 3, 3), **window, auto_pad="SAME_UPPER")
    return conv, net.MaxPool(x, **window, auto_pad="SAME_LOWER"), net.AveragePool(x, **window, auto_pad="SAME_UPPER")


def pyramid(net):
    """Down and up again by each kind of upsampling, with the sizes taken from the skip connection."""
    x = net.conv(image(net, 3), 3, 8)
    small = net.conv(x, 8, 8, strides=[2, 2])
    like = net.Concat(net.Slice(net.Shape(small), ints(0), ints(2)), net.Shape(x, start=2), axis=0)
    joined = net.Concat(x, net.Resize(small, "", "", like, mode="linear"), axis=1)
    doubled = net.Resize(small, "", np.float32([1, 1, 2, 2]))
    grown = net.ConvTranspose(small, net.random(8, 6, 3, 3), strides=[2, 2], pads=[1] * 4)
    return net.conv(joined, 16, 4), doubled, grown, net.Resize(x, "", np.float32([1, 1, 1.5, 1.25]), mode="cubic")


def heads(net):
    """A detector's heads: split channels, flattened pixels, and a concat along a free axis."""
    x = net.conv(image(net, 3), 3, 16)
    first, second = net.Split(x, ints(8, 8), axis=1, outputs=2)
    levels = net.Concat(first, net.conv(second, 8, 8), axis=1), net.conv(x, 16, 16, strides=[2, 2])
    return (net.Concat(*(net.Reshape(level, ints(0, 16, -1)) for level in levels), axis=2),)


def attention(net):
    x = net.Transpose(net.Reshape(image(net, 12), ints(0, 12, -1)), perm=[0, 2, 1])
    x = net.LayerNormalization(x, net.random(12), net.random(12))
    parts = net.Transpose(
        net.Reshape(net.MatMul(x, net.random(12, 36, scale=0.3)), ints(0, -1, 3, 2, 6)), perm=[2, 0, 3, 1, 4]
    )
    q, k, v = (net.Gather(parts, np.int64(i)) for i in range(3))
    return (net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))), v),)


def movement(net):
    x = image(net, 3)
    return (
        net.Slice(x, ints(1, -2), ints(INT_MAX, -INT_MAX), ints(2, 3), ints(2, -1)),
        net.Slice(x, ints(-3), ints(5), ints(3)),
        net.Pad(x, ints(0, 0, 1, 2, 0, 1, 2, 0), np.float32(3)),
        net.Pad(x, ints(0, 0, 1, 2, 0, 0, 2, 0), mode="edge"),
        net.Tile(x, ints(2, 1, 1, 3)),
        net.Gather(x, ints(-1, 0), axis=2),
        net.CumSum(x, np.int64(3), reverse=1),
        net.ArgMax(x, axis=2),
        net.Trilu(x),
        net.LogSoftmax(x),
        net.InstanceNormalization(net.Pad(x, ints(0, 0, 1, 0, 0, 0, 0, 1)), net.random(3), net.random(3)),
    )


def shape_arithmetic(net):
    """Pads to a multiple of 8 through floats, as torchvision does, and adds a grid of positions."""
    x = image(net, 3)
    size = net.Shape(x, start=2)
    rounded = net.Cast(net.Mul(net.Ceil(net.Div(net.Cast(size, to=1), np.float32(8))), np.float32(8)), to=7)
    y = net.conv(net.Pad(x, net.Concat(np.zeros(6, np.int64), net.Sub(rounded, size), axis=0)), 3, 4, strides=[2, 2])
    columns = net.Range(np.int64(0), net.Gather(net.Shape(y), np.int64(3)), np.int64(1))
    return net.Add(y, net.Expand(net.Cast(columns, to=1), net.Shape(y))), net.Mod(size, np.int64(3)), net.Size(y)


def doubled_reductions(net):
    """Reductions whose sizes are multiples of a free dimension, but not of a vector."""
    x = net.Tile(image(net, 3), ints(1, 1, 3, 2))
    sums = [net.ReduceSum(x, ints(axis)) for axis in (1, 2, 3)]
    cubic = net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="cubic")
    return *sums, net.ReduceMax(x, axes=[1]), net.Softmax(x), net.Softmax(x, axis=1), cubic


def recurrent(net):
    x = net.Reshape(net.Transpose(image(net, 4), perm=[3, 0, 2, 1]), ints(0, -1, 4))
    weights = net.random(2, 20, 4), net.random(2, 20, 5, scale=0.3)
    return net.LSTM(x, *weights, hidden_size=5, direction="bidirectional", outputs=3)


MODELS = {
    build.__name__: build
    for build in (
        convs,
        depthwise,
        pools,
        same_padding,
        pyramid,
        heads,
        attention,
        movement,
        shape_arithmetic,
        doubled_reductions,
        recurrent,
    )
}


def model_of(name):
    net = Net()
    return net.model(*MODELS[name](net))


def from_file(model, target, **options):
    """A session that cannot compile anything more."""
    return acl.InferenceSession(acl.compile(model, target, **options).to_bytes())


def feeds_for(session, batch, height, width):
    (spec,) = session.get_inputs()
    shape = (batch, spec.shape[1], height, width)
    return {spec.name: np.random.default_rng(shape).standard_normal(shape, np.float32)}


def check_feeds(session, model, feeds, tolerance=1e-4):
    for actual, expected in zip(session.run(None, feeds), oracle(model, feeds), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, tolerance)


if __name__ == "__main__":  # for use under Oclgrind
    for name in sys.argv[2:] or ("convs", "depthwise", "pools", "pyramid", "attention", "doubled_reductions"):
        session = from_file(model := model_of(name), sys.argv[1])
        for size in [(1, 1, 1), (2, 5, 7)]:
            check_feeds(session, model, feeds_for(session, *size))
    print("all models are right on", session.device.device_name)
