"""What cannot be converted faithfully is refused, by node name and quickly."""

import cProfile
import os
import pstats

import numpy as np
import onnx
import pytest
from frontend.onnx_models import build, noise, run
from onnx import helper

import tvm_acl_fusion as acl
from tvm_acl_fusion.errors import ModelError
from tvm_acl_fusion.frontend import import_model, read_model
from tvm_acl_fusion.frontend.limits import MAX_NODES
from tvm_acl_fusion.frontend.table import OPERATORS

INPUTS = {"x": noise(1, 2, 4, 4), "n": np.array([4, 8])}
CONSTANTS = {"w": noise(3, 5, 1, 1), "huge": [2**15, 2**16], "nine": [9], "zero": [0], "c": noise(2)}
REFUSED = {
    "y = Det(x)": "Det node 'y': the operator is not supported",
    "y = own.Relu(x)": "Relu node 'y': operators of the domain 'own'",
    "y = Relu<leak=0.1>(x)": "attribute 'leak' is not supported",
    "y = Softmax<axis=1.0>(x)": "attribute 'axis' has the wrong type",
    "y = MaxPool(x)": "attribute 'kernel_shape' is missing",
    'y = DepthToSpace<blocksize=1, mode="RCD">(x)': "mode='RCD' is not supported, only DCR, CRD",
    "a, y = BatchNormalization(x, c, c, c, c)": "training mode",
    "y = Cast<to=17>(x)": "data type float8_e4m3fn is not supported",
    "y = Sqrt(n)": "data type int64 is not supported for input 'X'",
    "y = Add(x, n)": "input 'B' is int64, but must be float32",
    "y = Add(x, c)": r"\(1, 2, 4, 4\) and \(2,\) do not broadcast",
    "y = Conv(x, w)": "2 input channels do not fit",
    "y = MaxPool<kernel_shape=[5, 5]>(x)": "larger than the padded input",
    "y = MaxPool<kernel_shape=[1, 1], strides=[0, 1]>(x)": "strides=.* is out of range",
    "y = MaxPool<kernel_shape=[1, 1], pads=[1, 1, 1, 1]>(x)": "a window holds only padding",
    "y = AveragePool<kernel_shape=[2, 2], dilations=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)": (
        "runtimes disagree"
    ),
    "y = Gather(x, nine)": "an index is out of range",
    "y = Div(n, zero)": "divides an integer by zero",
    "y = ConstantOfShape(huge)": "past the limit of 2,147,483,647 elements",
    "y = Relu(nowhere)": "nothing writes 'nowhere'",
    "y = Relu(x) y = Abs(x)": "already written",
    "a = Relu(y) y = Abs(a)": "depends on a cycle",
}


@pytest.mark.parametrize("nodes", REFUSED)
def test_refusal_names_the_cause(nodes):
    with pytest.raises(ModelError, match=REFUSED[nodes]):
        import_model(build(nodes, INPUTS, CONSTANTS))


def test_all_unsupported_nodes_are_reported_at_once():
    nodes = "a = Det(x) b = Relu(a) c = Det(b) d = Elu<beta=1.0>(c) e = Sqrt(n) y = Add(d, e)"
    with pytest.raises(ModelError) as caught:
        import_model(build(nodes, INPUTS))
    _, *lines = str(caught.value).splitlines()
    assert [line.split(":")[0].strip() for line in lines] == ["Det node 'a', 'c'", "Elu node 'd'", "Sqrt node 'e'"]


@pytest.mark.parametrize("opset", [6, 99])
def test_opsets_outside_the_range(opset):
    with pytest.raises(ModelError, match=f"opset {opset} is not supported; export"):
        import_model(build("y = Add(x, x)", INPUTS, opset=opset))


def test_the_table_names_only_real_attributes():
    real = {(s.name, name) for s in onnx.defs.get_all_schemas_with_history() for name in s.attributes if not s.domain}
    assert {(op_type, name) for op_type, operator in OPERATORS.items() for name in operator.allowed} <= real


def chain(length):
    nodes = [helper.make_node("Conv" if i % 2 else "Add", [f"t{i}", "w"], [f"t{i + 1}"]) for i in range(length)]
    return build(nodes, {"t0": noise(1, 1, 4, 4)}, {"w": noise(1, 1, 1, 1)}, [f"t{length}"])


def test_graph_limits():
    with pytest.raises(ModelError, match="past the limit of 100,000 nodes"):
        import_model(chain(MAX_NODES + 1))
    endless = build("y = own.Again(x)", INPUTS)
    endless.functions.append(helper.make_function("own", "Again", ["x"], ["y"], endless.graph.node, []))
    with pytest.raises(ModelError, match="nested functions"):
        import_model(endless)


def test_importing_takes_steps_in_proportion_to_the_depth():
    def calls(model):
        with cProfile.Profile() as profile:
            import_model(model)
        return pstats.Stats(profile).total_calls

    deep = calls(chain(2000))
    assert deep < 10.5 * calls(chain(200))


def test_damaged_files_end_in_a_result_or_an_error():
    """Set DAMAGED_RUNS to run more of the copies that import; compiling them takes most of the time."""
    nodes = """p = Pad(x, pads) c = Conv<strides=[2, 1], group=2>(p, w, b) n = BatchNormalization(c, b, b, b, v)
               r = Relu(n) u = Resize<mode="linear">(r, "", scales) m = MaxPool<kernel_shape=[2, 2]>(u)
               j = Concat<axis=1>(m, m) g = GlobalAveragePool(j) f = Reshape(g, size) y = Softmax<axis=1>(f)"""
    constants = {"pads": [0, 0, 1, 1] * 2, "w": noise(2, 1, 2, 2), "b": noise(2), "v": noise(2) ** 2}
    inputs = {"x": noise(1, 2, 4, 4)}
    whole = build(nodes, inputs, constants | {"scales": [1.0, 1, 2, 2], "size": [1, -1]}).SerializeToString()
    rng = np.random.default_rng(0)
    runs_left, results, errors = int(os.environ.get("DAMAGED_RUNS", 8)), 0, 0
    for _ in range(1000):
        data = bytearray(whole)
        for position in rng.integers(len(data) - 3, size=rng.choice([1, 1, 1, 2, 3])):
            flipped, random = bytes([data[position] ^ 1 << rng.integers(8)]), rng.bytes(1)
            data[position : position + 1] = [flipped, flipped, flipped, random, random, b"", random * 2][
                rng.integers(7)
            ]
        try:
            import_model(read_model(bytes(data)))
            if runs_left:
                runs_left -= 1
                run(bytes(data), inputs)
            results += 1
        except acl.Error:
            errors += 1
    print(f"{results} results, {errors} errors")
    assert results > 20 and errors > 500
