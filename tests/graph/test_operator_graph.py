import numpy as np
import pytest
import reference
import tvm
from kernels import SAME, Bench
from oracle import assert_close

import tvm_acl_fusion as acl


def conv_add(method=None, channels=8):
    graph = acl.OperatorGraph()
    x = graph.add_tensor((1, 6, 7, channels), name="x")
    w = graph.add_tensor((channels, 3, 3, channels), name="w", constant=True)
    conv = graph.add_op_conv2d(x, w, graph.add_tensor((channels,), name="b", constant=True), padding=1)
    if method:
        graph.force_conv2d_method(conv, method)
    return graph, graph.add_op_elementwise_add(conv, x)


def data(seed):
    generator = np.random.default_rng(seed)
    return {
        name: generator.standard_normal(shape, np.float32)
        for name, shape in [("x", (1, 6, 7, 8)), ("w", (8, 3, 3, 8)), ("b", (8,))]
    }


def expected(x, w, b):
    return reference.conv2d(x, w, padding=SAME) + b + x


def test_workloads_compare_and_print():
    workload = conv_add("winograd")[0].build()
    assert workload == conv_add("winograd")[0].build()
    assert workload not in (
        conv_add("direct")[0].build(),
        conv_add("winograd")[0].build("mali-g52"),
        conv_add("winograd", 9)[0].build(),
    )
    assert "conv2d → add → add: winograd" in str(workload)
    assert all(unit.id in str(workload) for unit in workload.units)


def test_memory_is_reported():
    workload = conv_add("winograd")[0].build("mali-g710")
    assert [(t.lifetime, t.alignment) for t in workload.auxiliary_memory] == [
        ("persistent", 64),
        ("persistent", 64),
        ("temporary", 64),
        ("temporary", 64),
    ]
    assert workload.auxiliary_memory[2].size == 36 * 4 * 8 * 4  # points × patches × channels × bytes
    assert {t.name: t.lifetime for t in workload.tensors if t.name in "xwb"} == {
        "x": None,
        "w": "prepare",
        "b": "persistent",
    }


def test_weights_are_prepared_once_and_again_when_replaced(target, monkeypatch):
    workload, first, second = conv_add("direct")[0].build(target), data(0), data(1)
    with pytest.raises(acl.InputError, match="'w' have not been given"):
        workload.run({"x": first["x"]})
    executor, prepared = workload._runner.executor, []
    original = executor.prepare
    monkeypatch.setattr(
        executor, "prepare", lambda recipe, weights: prepared.append(recipe.kernel) or original(recipe, weights)
    )
    assert_close(workload.run(first)[0], expected(**first))
    kept = first["w"].copy()
    first["w"][:] = 0  # the workload has its own copy
    assert_close(workload.run({"x": second["x"]})[0], expected(second["x"], kept, first["b"]))
    assert sum(map(bool, prepared)) == 1
    workload.prepare({"b": second["b"]})
    assert sum(map(bool, prepared)) == 1
    assert_close(workload.run({"x": second["x"], "w": second["w"]})[0], expected(**second))
    assert sum(map(bool, prepared)) == 2


def test_tensors_may_change_between_runs_and_stay_on_the_device(target):
    workload, device = conv_add()[0].build(target), tvm.opencl() if target == "opencl" else tvm.cpu()
    for seed in (0, 1):
        out = tvm.runtime.empty((1, 6, 7, 8), "float32", device)
        feeds = {name: tvm.runtime.tensor(value, device) for name, value in data(seed).items()}
        assert workload.run(feeds, out=[out])[0] is out
        assert_close(out.numpy(), expected(**data(seed)))


def test_several_outputs(target):
    bench = Bench()
    (a, x), (b, y) = bench.tensor(5, 3), bench.tensor(3, 4)
    product = bench.graph.add_op_matmul(a, b)
    bench.graph.add_output(product)
    bench.graph.add_op_elementwise("greater", product, 0)
    bench.graph.add_op_elementwise("mul", product, bench.graph.add_op_elementwise("tanh", product))
    assert len(bench.check(target, x @ y, x @ y > 0, x @ y * np.tanh(x @ y)).stage("run")) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, y: ("elementwise_add", [y, 1.0], {"dst": "x"}), "add: a cycle"),
        (lambda g, y: ("elementwise", ["relu", "x"], {}), "relu: a second root"),
        (lambda g, y: ("conv2d", ["x", "w"], {}), "conv2d: a second root"),
        (lambda g, y: ("pool2d", [y, "max", 2], {}), "max_pool2d: a second complex operator"),
        (lambda g, y: ("elementwise_add", [y, g.add_tensor((2, 1, 1, 1))], {}), "add: a changed execution space"),
        (lambda g, y: ("elementwise_add", [y, g.add_tensor((8,), "int32")], {}), "add: mixed data types"),
        (lambda g, y: ("elementwise_add", [y, g.add_tensor((7,))], {}), "add: impossible shapes"),
        (lambda g, y: ("elementwise", ["cosh", y], {}), "cosh: unknown operator"),
        (lambda g, y: ("elementwise_add", [y, conv_add()[1]], {}), "not a tensor of this graph"),
    ],
)
def test_a_broken_rule_is_named_and_the_graph_stays_usable(call, message):
    graph, y = conv_add()
    name, operands, settings = call(graph, y)
    with pytest.raises(acl.GraphError, match=message):
        graph.validate(name, *operands, **settings)
    with pytest.raises(acl.GraphError, match=message):
        getattr(graph, f"add_op_{name}")(*operands, **settings)
    graph.validate("elementwise", "relu", y)
    graph.validate()
    assert graph.build() == conv_add()[0].build()


@pytest.mark.parametrize(
    ("weights", "settings", "message"),
    [
        ((4, 3, 3, 5), {}, "do not fit"),
        ((4, 9, 9, 8), {}, "no output pixel"),
        ((4, 3, 3, 8), {"stride": 0}, "strides and dilations start at 1"),
        ((4, 3, 3, 8), {"padding": (1, 2, 3)}, "padding must be"),
        ((4, 3, 3, 8), {"bias": "x"}, "add: impossible shapes"),
    ],
)
def test_a_refused_root_leaves_the_graph_empty(weights, settings, message):
    graph = acl.OperatorGraph()
    with pytest.raises(acl.GraphError, match=message):
        graph.add_op_conv2d(graph.add_tensor((1, 6, 7, 8), name="x"), graph.add_tensor(weights), **settings)
    with pytest.raises(acl.GraphError, match="no root"):
        graph.validate()


@pytest.mark.parametrize(
    ("weights", "settings", "method", "reason"),
    [
        ((4, 5, 5, 8), {}, "winograd", "3×3 kernel, not 5×5"),
        ((4, 3, 3, 8), {"stride": 2}, "winograd", "stride of 1"),
        ((8, 3, 3, 1), {"groups": 8}, "gemm", "depthwise"),
        ((4, 3, 3, 8), {}, "fft", "unknown method"),
    ],
)
def test_a_method_that_cannot_apply_says_why(weights, settings, method, reason):
    graph = acl.OperatorGraph()
    conv = graph.add_op_conv2d(graph.add_tensor((1, 6, 7, 8)), graph.add_tensor(weights), **settings)
    with pytest.raises(acl.GraphError, match=reason):
        graph.force_conv2d_method(conv, method)


def test_packed_weights_that_int32_cannot_index_are_refused():
    graph = acl.OperatorGraph()
    graph.add_op_matmul(graph.add_tensor((1, 1 << 30)), graph.add_tensor((1 << 30, 1), constant=True))
    with pytest.raises(acl.GraphError, match="matmul: too large: pack_weights"):
        graph.build("mali-g710")  # which pads the one column to a vector
