"""Attention, norms and recurrent layers as exporters spell them. As a program, it checks some on the first device."""

import sys

import numpy as np
from oracle import Net, assert_close, oracle

import tvm_acl_fusion as acl

MASKS = ("none", "bias", "keys", "windows", "where", "cleared")


def ints(*values):
    return np.array(values, np.int64)


def attention(net, batch, heads, queries, keys, depth, width, mask="none", gain=1.0):
    """The queries are a slice of a wider tensor, and every operand has its heads between its tokens."""
    wide = net.Reshape(net.input(batch, queries, 2 * heads * depth), ints(batch, queries, 2, heads, depth))
    q = net.Mul(net.Transpose(net.Gather(wide, np.int64(1), axis=2), perm=[0, 2, 1, 3]), np.float32(gain))
    k = net.Transpose(net.input(batch, keys, heads, depth), perm=[0, 2, 3, 1])
    scores = net.Div(net.MatMul(q, k), np.float32(depth**0.5))
    if mask in ("bias", "windows"):
        scores = net.Add(scores, net.random(heads, queries, keys))
    if mask == "keys":
        scores = net.Add(net.Mul(scores, net.random(heads, 1, 1)), net.input(batch, 1, 1, keys))
    if mask == "windows":
        by_window = net.Add(
            net.Reshape(scores, ints(1, batch, heads, queries, keys)), net.input(batch, 1, queries, keys)
        )
        scores = net.Reshape(by_window, ints(batch, heads, queries, keys))
    if mask in ("where", "cleared"):  # the first row is masked whole, and the others from their start on
        is_kept = np.arange(keys) >= keys - np.arange(queries)[:, None] * 5
        scores = net.Where(net.input(value=is_kept), scores, np.float32(-np.inf))
    weights = net.Softmax(scores, axis=-1)
    if mask == "cleared":
        weights = net.Where(net.IsNaN(weights), np.float32(0), weights)
    y = net.MatMul(weights, net.Transpose(net.input(batch, keys, heads, width), perm=[0, 2, 1, 3]))
    return net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), ints(batch, queries, heads * width))


def half_attention(tokens, heads, depth):
    """Its operands come from a kernel, so a precision can narrow them."""
    net, channels = Net(), heads * depth
    projected = net.MatMul(net.input(2, tokens, 8), net.random(8, 3 * channels, scale=0.4))
    parts = net.Transpose(net.Reshape(projected, ints(2, tokens, 3, heads, depth)), perm=[2, 0, 3, 1, 4])
    q, k, v = (net.Gather(parts, np.int64(i)) for i in range(3))
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), np.float32(depth**-0.5))
    return net.model(net.MatMul(net.Softmax(net.Add(scores, net.random(tokens, tokens))), v)), net.feeds


def recurrent(net, kind, steps, batch, hidden, direction="bidirectional", extras=False, declared=None, **attributes):
    """With `extras` it has lengths, initial states, peepholes and a clip, and gives its last states too."""
    sides, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    inputs = [net.input(steps, batch, 5, declared=declared), net.random(sides, gates * hidden, 5, scale=0.5)]
    inputs += [net.random(sides, gates * hidden, hidden, scale=hidden**-0.5), net.random(sides, 2 * gates * hidden)]
    if extras:
        inputs += [net.input(value=np.arange(batch, dtype=np.int32) * 2 % steps + 1), net.input(sides, batch, hidden)]
        inputs += [net.input(sides, batch, hidden), net.random(sides, 3 * hidden)] if kind == "LSTM" else []
        attributes["clip"] = 1.5
    count = 1 + extras * (1 + (kind == "LSTM"))
    results = getattr(net, kind)(*inputs, outputs=count, hidden_size=hidden, direction=direction, **attributes)
    return results if extras else [results]


def check(model, feeds, target, precision=None, tolerance=2e-5):
    session = acl.InferenceSession(model, target, precision=precision, threads=2)
    for actual, expected in zip(session.run(None, feeds), oracle(model, feeds), strict=True):
        assert_close(actual, expected, tolerance)
    return session


def mixed_layers():
    net = Net(opset=21)
    outputs = [attention(net, 2, 1, 5, 7, 6, 5, "cleared"), attention(net, 1, 2, 9, 19, 8, 4, "bias")]
    outputs += [*recurrent(net, "GRU", 3, 2, 6, extras=True), *recurrent(net, "LSTM", 2, 1, 8)]
    outputs += [net.GroupNormalization(net.input(2, 6, 5, 7), net.random(6), net.random(6), num_groups=2)]
    volume = net.Pad(net.input(1, 4, 3, 4, 5), ints(0, 0, 1, 1, 1, 0, 0, 1, 1, 1), mode="reflect")
    pooled = net.AveragePool(net.Conv(volume, net.random(5, 4, 3, 3, 3)), kernel_shape=[2, 3, 3], pads=[1] * 6)
    wide = net.conv(net.input(1, 4, 3, 14), 4, 4, 11, group=4)
    return net.model(*outputs, pooled, wide, net.ReduceMin(net.input(3, 70), ints(1))), net.feeds


if __name__ == "__main__":
    session = check(*mixed_layers(), sys.argv[1])
    check(*half_attention(17, 1, 8), sys.argv[1], "fp16", 5e-3)
    print("all layers are right on", session.device.device_name)
