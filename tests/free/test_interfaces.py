"""Free dimensions through the tuner, RPC and `pipeline()`."""

import pytest
import tvm
from free.models import check_feeds, feeds_for
from oracle import Net, assert_close, oracle
from rpc.servers import Server
from tuning.jobs import BUDGET, first_of_each_method, lines
from tvm import relax, tirx

import tvm_acl_fusion as acl

TYPICAL = {"x": [1, 8, 9, 11]}


def test_records_are_measured_at_the_typical_size_and_apply(target, tmp_path, monkeypatch):
    first_of_each_method(monkeypatch, 1)
    net, path = Net(), tmp_path / "r.jsonl"
    model = net.model(net.Relu(net.conv(net.input(1, 8, 9, 9, declared=["n", 8, "h", "w"]), 8, 16)))
    with Server() as server:
        result = acl.tune(model, target, path, BUDGET, server.address, typical_shapes=TYPICAL)
    assert result.tried >= 2 and result.failed == 0 and lines(path)
    compiled = acl.compile(model, target, records=path, typical_shapes=TYPICAL)
    assert compiled.plan["records"]["applied"] == 1
    session = acl.InferenceSession(compiled)
    for size in [(1, 9, 11), (2, 1, 30)]:
        check_feeds(session, model, feeds_for(session, *size))


def test_the_pipeline_fuses_a_module_with_free_dimensions(target):
    net = Net()
    weights = net.random(8, 4, 3, 3)
    model = net.model(net.Relu(net.Conv(net.input(1, 4, 5, 5, declared=["n", 4, "h", "w"]), weights, pads=[1] * 4)))
    n, height, width = (tirx.Var(name, "int64") for name in ("n", "height", "width"))
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((n, 4, height, width), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(weights), padding=1)))
    kind = tvm.target.Target("opencl", "llvm") if target == "opencl" else tvm.target.Target("llvm")
    device = tvm.opencl() if target == "opencl" else tvm.cpu()
    with pytest.raises(acl.InputError, match=r"names \['wdth'\], which no parameter has"):
        acl.pipeline(kind, typical_sizes={"wdth": 12})(builder.get())
    executable = tvm.compile(builder.get(), kind, relax_pipeline=acl.pipeline(kind, typical_sizes={"width": 12}))
    assert "conv2d_direct" in executable.as_text() and "relu" not in executable.as_text()
    main = relax.VirtualMachine(executable, device)["main"]
    for shape in [(1, 4, 1, 1), (2, 4, 7, 19)]:
        data = net.random(*shape)
        assert_close(main(tvm.runtime.tensor(data, device)).numpy(), oracle(model, {"x": data})[0])
