"""Tuning layers of narrow types."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from oracle import Net, lowered
from quantizing import quantized
from tuning.jobs import BUDGET, first_of_each_method

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.targets import resolve
from tvm_acl_fusion.hardware import features
from tvm_acl_fusion.records.record_file import key_of
from tvm_acl_fusion.rpc import measurement
from tvm_acl_fusion.schedules.ops import Quantization
from tvm_acl_fusion.tuning.builder import build
from tvm_acl_fusion.tuning.task import extract_tasks, program_of

HAS_BF16 = bool({"avx512bf16", "bf16"} & features.supported())


def residual(is_quantized, *options):
    net = Net()
    x = net.Relu(net.conv(net.input(1, 16, 8, 8), 16, 16, kernel=1))
    y = net.Relu(net.Add(net.conv(x, 16, 16), x))
    model = net.model(net.MaxPool(y, kernel_shape=[2, 2]))
    return quantized(model, *options) if is_quantized else model


def tasks_of(model):
    return extract_tasks([lowered(model)], {})


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("cpu", "int8"),
        ("opencl", "fp16"),
        pytest.param("cpu", "bf16", marks=pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bf16 dot product")),
    ],
)
def test_no_right_candidate_is_dropped(target, kind, tmp_path, monkeypatch, caplog):
    first_of_each_method(monkeypatch, 1)
    model, precision, path = residual(kind == "int8"), None if kind == "int8" else kind, tmp_path / "r.jsonl"
    result = acl.tune(model, target, path, BUDGET, precision=precision)
    assert result.tried >= 2 and result.failed == 0
    assert "Gave up" not in caplog.text and "outputs change" not in caplog.text
    assert acl.compile(model, target, precision=precision, records=path).plan["records"]["applied"] == 2
    assert kind in path.read_text().replace("bfloat", "bf").replace("float", "fp")


@pytest.mark.parametrize("options", [("qdq", "int8"), ("qoperator", "uint8", "uint8", False)])
def test_random_quantized_inputs_give_outputs_across_the_range(options):
    for task in tasks_of(residual(True, *options)):
        workload, generator = task.workload(task.default), np.random.default_rng(0)
        program = program_of(workload, build([unit.kernel for unit in workload.units], resolve("cpu")), 0)
        given = {x.name: tvm.runtime.tensor(x.array(generator)) for x in task.operands}
        values = measurement._LoadedProgram(program, given, (), tvm.cpu()).written[task.outputs[0]].numpy()
        assert len(np.unique(values)) > 64 and np.mean(values == values.max()) < 0.1


def test_tasks_that_differ_in_their_zero_points_share_records():
    problem = tasks_of(residual(True))[1].problem
    source, weights = problem.inputs
    assert key_of([replace(problem, inputs=(replace(source, quantization=Quantization(9, 0.5)), weights))]) == key_of(
        [problem]
    )
    assert key_of([replace(problem, inputs=(replace(source, dtype="float32"), weights))]) != key_of([problem])


@pytest.mark.parametrize(("dtype", "view"), [("uint8", "uint8"), ("float16", "float16"), ("bfloat16", "uint16")])
def test_the_check_allows_one_ulp_of_the_type(dtype, view):
    # As bits, one more is the next value in each type.
    bits = np.array(
        [0, {"uint8": 200, "float16": 0x3C00, "bfloat16": 0x3F80}[dtype]], "uint8" if dtype == "uint8" else "uint16"
    )
    one, two = (measurement.error_beyond_one_ulp((bits + steps).view(view), bits.view(view), dtype) for steps in (1, 2))
    assert one == 0 and two > 1e-4
