"""Pinned arrays, and runs whose transfers overlap."""

import gc

import numpy as np
import pytest
import tvm
from oracle import Net

import tvm_acl_fusion as acl

SHAPE = (4, 4096)


@pytest.fixture(params=["cpu", "opencl"], scope="module")
def session(request):
    net = Net()
    return acl.InferenceSession(net.model(net.Add(net.input(*SHAPE), np.float32(1))), request.param)


@pytest.fixture(params=[True, False], ids=["mapped", "copied"], autouse=True)
def shares_host_memory(request, monkeypatch):
    monkeypatch.setattr("tvm_acl_fusion.runtime.tensors._shares_host_memory", lambda index: request.param)


def test_pinned_arrays_are_inputs_and_outputs_and_outlive_their_base(session):
    x, y = session.pinned_array(SHAPE), session.pinned_array((2, *SHAPE))[1]
    gc.collect()
    x[...] = np.arange(x.size).reshape(SHAPE)
    assert session.run(None, {"x": x}, out=[y])[0] is y
    np.testing.assert_array_equal(y, x + 1)
    assert session.pinned_array((0, 3), np.uint8).shape == (0, 3)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((-1, 2), "float32"), ((2.5,), "float32"), ((2,), "text"), ((2,), object)]
)
def test_an_impossible_pinned_array_is_refused(session, shape, dtype):
    with pytest.raises(acl.InputError, match="array"):
        session.pinned_array(shape, dtype)


def test_overlapping_runs_keep_their_results_apart_and_end_in_order(session):
    futures = []
    for i in range(40):
        futures.append(session.run_async(None, {"x": np.full(SHAPE if i != 7 else (1,), i, np.float32)}))
    cancelled = {i for i in (20, 30, 31) if futures[i].cancel()}
    for i, future in reversed(list(enumerate(futures))):
        if i == 7:
            assert isinstance(future.exception(60), acl.InputError)
        elif i not in cancelled:
            np.testing.assert_array_equal(future.result(60)[0], i + 1)
            assert all(earlier.done() for earlier in futures[:i])


@pytest.mark.parametrize("on_device", [False, True])
def test_a_run_may_read_what_the_one_before_writes(session, on_device):
    arrays = [np.zeros(SHAPE, np.float32) for _ in range(2)]
    arrays = [tvm.runtime.tensor(x, session.device) for x in arrays] if on_device else arrays
    futures = [session.run_async(None, {"x": arrays[i % 2]}, out=[arrays[1 - i % 2]]) for i in range(30)]
    (last,) = futures[-1].result(60)
    np.testing.assert_array_equal(last.numpy() if on_device else last, 30)
