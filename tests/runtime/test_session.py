import os

import numpy as np
import pytest
import tvm
from oracle import Net, assert_close, oracle, residual_block, run_python

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler import model as compiler
from tvm_acl_fusion.runtime import cache

MODEL, FEEDS = residual_block()
X = FEEDS["x"]


@pytest.fixture
def session(target):
    return acl.InferenceSession(MODEL, target)


def test_arrays_as_users_have_them(session):
    (expected,) = session.run(None, FEEDS)
    assert_close(expected, oracle(MODEL, FEEDS)[0])
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)  # and read-only
    for x in (np.asfortranarray(X), X[..., ::-1].copy()[..., ::-1], unaligned, X.astype(">f4"), tvm.runtime.tensor(X)):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)


def test_large_arrays_are_read_in_place_on_the_cpu_at_any_alignment(target):
    net = Net()
    x = net.input(1, 32, 1, 512)
    model = net.model(net.Relu(x), net.Floor(x), net.conv(x, 32, 32, 1), x)
    session = acl.InferenceSession(model, target)
    context, addresses = session.loaded(net.feeds).executor.context(), []
    main = context.main

    def recording_main(x, *params):
        addresses.append(np.from_dlpack(x).ctypes.data if target == "cpu" else None)
        return main(x, *params)

    context.main = recording_main
    shifted = np.empty(32 * 512 + 3, np.float32)[3:].reshape(1, 32, 1, 512)
    shifted[...] = net.feeds["x"]
    results = session.run(None, {"x": shifted[:, :, ::-1]})
    session.run(None, {"x": shifted[..., ::-1]})  # not contiguous, so it must be copied
    assert [address == shifted.ctypes.data for address in addresses] == [target == "cpu", False]
    shifted[...] = 0
    for actual, expected in zip(results, oracle(model, net.feeds), strict=True):
        assert_close(actual, expected)


def test_results_are_the_callers_own(session):
    (first,) = session.run(None, FEEDS)
    kept = first.copy()
    (second,) = session.run(None, {"x": -X})
    second[:] = 0
    np.testing.assert_array_equal(first, kept)
    assert session.run_async(None, FEEDS).result(60)[0].tobytes() == kept.tobytes()


def test_outputs_into_the_callers_tensors(session):
    (expected,), strided = session.run(None, FEEDS), np.zeros((1, 10), np.float32)[:, ::2]
    assert session.run(None, FEEDS, out=[strided])[0] is strided
    np.testing.assert_array_equal(strided, expected)
    on_device = tvm.runtime.empty((1, 5), "float32", session.device)
    session.run(None, {"x": tvm.runtime.tensor(X, session.device)}, out=[on_device])
    np.testing.assert_array_equal(on_device.numpy(), expected)


def test_outputs_by_name_and_outputs_that_are_inputs_or_constants(target):
    net = Net()
    x, k = net.input(2, 3), net.constant(np.arange(3))
    names = [net.Relu(x), x, net.Identity(k), net.Flatten(x, axis=0)]
    session = acl.InferenceSession(net.model(*names), target)
    assert [spec.name for spec in session.get_outputs()] == names
    constant, same = session.run([names[2], x], net.feeds)
    constant += 1
    np.testing.assert_array_equal(session.run([names[2]], {"x": same * 2})[0], np.arange(3))
    np.testing.assert_array_equal(same, net.feeds["x"])


@pytest.mark.parametrize(
    ("names", "feeds", "out", "message"),
    [
        (None, {}, None, "'x' is missing"),
        (None, {"x": X, "y": X}, None, "no input 'y'"),
        (None, [X], None, "must be a dict"),
        (None, {"x": X[0]}, None, r"shape \(1, 3, 9, 9\), not \(3, 9, 9\)"),
        (None, {"x": X.astype(np.float64)}, None, "float32, not float64"),
        (None, {"x": "text"}, None, "must be a NumPy array"),
        (["z"], FEEDS, None, "output names"),
        (None, FEEDS, [], "one for each output"),
        (None, FEEDS, [np.zeros((1, 4), np.float32)], r"shape \(1, 5\)"),
        (None, FEEDS, [np.broadcast_to(np.float32(0), (1, 5))], "read-only"),
    ],
)
def test_bad_arguments_are_named(names, feeds, out, message):
    with pytest.raises(acl.InputError, match=message):
        acl.InferenceSession(MODEL).run(names, feeds, out=out)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "cuda"}, "unknown target 'cuda'"),
        ({"target": "haswel"}, "did you mean haswell"),
        ({"target": "opencl", "host": "z80"}, "unknown host"),
        ({"target": "opencl", "device": 99}, "no OpenCL device 99; choose from 0"),
        ({"threads": 0}, "threads must be"),
        ({"precision": "fp4"}, "precision 'fp4'"),
        ({"shapes": {"y": (1,)}}, "'y'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(acl.Error, match=message):
        acl.InferenceSession(MODEL, **settings)


def test_no_c_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_ACL_FUSION_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(acl.TargetError, match="apt install gcc"):
        acl.compile(MODEL)


def test_the_disk_cache_goes_by_content_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_ACL_FUSION_CACHE", str(tmp_path))
    compiled, original, path = [], compiler.compile_model, tmp_path / "model.onnx"
    monkeypatch.setattr(compiler, "compile_model", lambda *a, **k: compiled.append(1) or original(*a, **k))

    def compilations(seed, target="cpu"):
        model, feeds = residual_block(seed)
        path.write_bytes(model.SerializeToString())
        assert_close(acl.InferenceSession(path, target).run(None, feeds)[0], oracle(model, feeds)[0])
        return len(compiled)

    assert [compilations(0), compilations(0), compilations(1), compilations(0, "llvm")] == [1, 1, 2, 3]
    for file in (tmp_path / "models").iterdir():
        os.truncate(file, 1000)
    monkeypatch.setitem(cache.LIMIT_BYTES, "models", 1)
    assert compilations(0) == 4 and not list((tmp_path / "models").iterdir())
    monkeypatch.setenv("TVM_ACL_FUSION_CACHE", str(path))  # no folder can be made there
    assert compilations(0) == 5


def test_nothing_is_printed_and_the_affinity_stays():
    code = """
        import os, sys
        sys.stderr = sys.stdout
        os.dup2(1, 2)
        import tvm_acl_fusion as acl
        from oracle import residual_block
        model, feeds = residual_block(seed=5, size=40)
        cores = os.sched_getaffinity(0)
        for threads in (1, None):
            acl.InferenceSession(model, threads=threads).run(None, feeds)
        assert os.sched_getaffinity(0) == cores
    """
    assert run_python(code) == ""


def test_a_session_outlives_another_with_the_same_code(target):
    model, feeds = residual_block()
    compiled, (expected,) = acl.compile(model, target), oracle(model, feeds)
    for _ in range(3):
        session = acl.InferenceSession(compiled)  # the one before is dropped only after this load
        assert_close(session.run(None, feeds)[0], expected)
