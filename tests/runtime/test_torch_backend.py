"""`torch.compile` with our backend. These run where the extra `torch` is installed."""

import pytest
from oracle import assert_close

import tvm_acl_fusion as acl

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture
def module():
    torch.compiler.reset()
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(*layers).eval()


@torch.no_grad()
def test_results_follow_the_weights_and_the_shapes(module, monkeypatch):
    runs, run = [], acl.InferenceSession.run
    monkeypatch.setattr(acl.InferenceSession, "run", lambda *arguments: runs.append(1) or run(*arguments))
    compiled = torch.compile(module, backend="tvm_acl_fusion", options={"threads": 1})
    changes = [int, lambda: module[0].weight[1, 2].add_(1), lambda: module[1].running_var.data.mul_(3), int, int]
    for change, size in zip(changes, [8, 8, 8, 9, 12], strict=True):
        change()
        x = torch.randn(2, 3, size, size)
        assert_close(compiled(x).numpy(), module(x).numpy())
    assert len(runs) == len(changes)


def test_gradients_are_refused(module):
    with pytest.raises(Exception, match="no_grad"):
        torch.compile(module, backend="tvm_acl_fusion")(torch.randn(1, 3, 8, 8))


@torch.no_grad()
def test_a_graph_with_side_effects_keeps_them(module):
    torch.compile(module.train(), backend="tvm_acl_fusion")(torch.randn(2, 3, 8, 8))
    assert module[1].num_batches_tracked == 1


@torch.no_grad()
def test_a_session_takes_an_onnx_program(module):
    x = torch.randn(1, 3, 8, 8)
    session = acl.InferenceSession(torch.onnx.export(module, (x,), input_names=["x"]))
    assert_close(session.run(None, {"x": x})[0], module(x).numpy())
