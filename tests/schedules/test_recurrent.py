"""Recurrent layers as one kernel, against ONNX Runtime."""

import numpy as np
import pytest
from oracle import Net, assert_close, lowered, oracle
from sequence_layers import check, recurrent

import tvm_acl_fusion as acl


@pytest.mark.parametrize("where", ["cpu", "haswell", "opencl"])
def test_each_cell_around_the_tiles(where):
    """A CPU's tile has up to 6 sequences, and 64 or 128 columns of the gates."""
    net = Net()
    outputs = [
        *recurrent(net, "LSTM", 5, 7, 33, extras=True),
        *recurrent(net, "LSTM", 3, 1, 32, "reverse"),
        *recurrent(net, "GRU", 4, 6, 31, extras=True),
        *recurrent(net, "GRU", 4, 1, 300, "forward", linear_before_reset=1),
        *recurrent(net, "RNN", 1, 2, 1, activations=["Tanh", "Relu"]),
    ]
    check(net.model(*outputs), net.feeds, where)


def test_a_free_length_and_batch(target):
    net = Net()
    model = net.model(*recurrent(net, "LSTM", 2, 1, 20, declared=["steps", "batch", 5]))
    session = acl.InferenceSession(acl.compile(model, target))
    for shape in [(1, 1, 5), (9, 7, 5), (300, 2, 5)]:
        feeds = {"x": net.random(*shape, scale=3)}
        assert_close(session.run(None, feeds)[0], oracle(model, feeds)[0])


def test_the_kernels_do_not_depend_on_the_length():
    def labels(steps):
        net = Net()
        return [unit.kernel.label for unit in lowered(net.model(*recurrent(net, "GRU", steps, 1, 8))).stage("run")]

    assert labels(2) == labels(50_000) == ["matmul_gemm", "gru"]


def test_a_hidden_state_too_large_for_the_kernel_is_a_loop():
    net = Net()
    session = check(net.model(*recurrent(net, "RNN", 12, 2, 1025, "reverse", extras=True)), net.feeds, "cpu")
    assert len(session.loaded(net.feeds).plan["groups"]) < 10


def test_nan_stays_in_its_sequence(target):
    net = Net()
    model = net.model(*recurrent(net, "LSTM", 4, 2, 8, "forward"))
    net.feeds["x"][2, 1, 0] = np.nan
    (y,) = acl.InferenceSession(model, target).run(None, net.feeds)
    assert np.isnan(y[2:, 0, 1]).all() and np.isnan(y).sum() == 16
