"""Programs that were written for ONNX Runtime's session give the same results with ours."""

import io
import queue
import time

import numpy as np
import onnxruntime
import pytest
from oracle import Net, assert_close, oracle

import tvm_acl_fusion as acl
from tvm_acl_fusion.api import notice

ENGINES = pytest.mark.parametrize(
    "engine", [onnxruntime.InferenceSession, acl.InferenceSession], ids=["theirs", "ours"]
)


@pytest.fixture(scope="module")
def case():
    net = Net()
    model = net.model(net.Relu(net.conv(net.input(1, 3, 4, 4, declared=["batch", 3, 4, 4]), 3, 8)))
    model.metadata_props.add(key="character", value="a\n字")
    return model.SerializeToString(), net.feeds, oracle(model, net.feeds)[0]


def options(threads):
    result = onnxruntime.SessionOptions()
    result.intra_op_num_threads = threads
    return result


@ENGINES
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_forms_of_the_constructor_and_of_run(engine, case):
    data, feeds, expected = case
    for session in [
        engine(data, options(1), ["CPUExecutionProvider"], [{}]),
        engine(data, None, ["CUDAExecutionProvider", "CPUExecutionProvider"]),
        engine(path_or_bytes=data, sess_options=options(0), providers=[("CPUExecutionProvider", {})]),
        engine(data, disabled_optimizers=["ConstantFolding"]),
    ]:
        session.disable_fallback()
        assert session.get_providers() == ["CPUExecutionProvider"]
        assert_close(session.run([], feeds, onnxruntime.RunOptions())[0], expected)
        assert_close(
            session.run(output_names=None, input_feed={"x": feeds["x"].tolist()}, run_options=None)[0], expected
        )
    (spec,) = session.get_inputs()
    assert isinstance(spec.shape, list) and spec.shape == ["batch", 3, 4, 4] and spec.shape[2:] == [4, 4]
    assert session.get_modelmeta().custom_metadata_map == {"character": "a\n字"}


@ENGINES
def test_a_callback_gets_the_outputs_or_the_error(engine, case):
    data, feeds, expected = case
    session, calls = engine(data, options(2)), queue.Queue()
    for given in feeds, {"x": feeds["x"][:, :2].copy()}:
        session.run_async([session.get_outputs()[0].name], given, lambda *arguments: calls.put(arguments), "mine")
        outputs, user_data, error = calls.get(timeout=60)
        assert user_data == "mine" and bool(error) == (given is not feeds) and len(outputs) == (given is feeds)
        for output in outputs:
            assert_close(output, expected)


def test_the_thread_count_and_the_provider_are_honoured(case):
    data, feeds, expected = case
    assert acl.InferenceSession(data, options(1)).loaded(feeds).executor.threads == 1
    session = acl.InferenceSession(data, providers=["OpenCLExecutionProvider"])
    assert session.get_providers() == ["OpenCLExecutionProvider", "CPUExecutionProvider"]
    assert session.loaded(feeds).executor.is_gpu
    assert_close(session.run(None, feeds)[0], expected)


def test_a_shape_still_serves_as_a_tuple(case):
    shape = acl.InferenceSession(case[0], shapes={"x": [2, 3, 4, 4]}).get_inputs()[0].shape
    assert shape == np.zeros(shape).shape == (2, 3, 4, 4) and {(2, 3, 4, 4): 1}[shape] and shape != [2, 3]
    assert (5,) + shape[1:] + (1,) == (5, 3, 4, 4, 1)  # noqa: RUF005


def test_wrong_arguments(case):
    data, feeds, _ = case
    session, stopped = acl.InferenceSession(data), onnxruntime.RunOptions()
    stopped.terminate = True
    for call, cause in [
        (lambda: acl.InferenceSession(data, providers="CPUExecutionProvider"), "a list of names"),
        (lambda: acl.InferenceSession(data, sess_options=4), "SessionOptions"),
        (lambda: session.run(None, {"x": [[1], [2, 3]]}), "is no tensor of float32"),
        (lambda: session.run(None, feeds, [np.zeros(1)]), "RunOptions"),
        (lambda: session.run(None, feeds, stopped), "terminate"),
    ]:
        with pytest.raises(acl.InputError, match=cause):
            call()
    with pytest.raises(TypeError, match="'thread'"):
        acl.InferenceSession(data, thread=1)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_compile_says_so_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    monkeypatch.setattr(notice, "_SECONDS", 0)
    stream.isatty = lambda: is_terminal
    with notice.compile_notice(True):
        while is_terminal and not stream.getvalue():
            time.sleep(0.01)
    assert ("compiling the model" in stream.getvalue()) == is_terminal
