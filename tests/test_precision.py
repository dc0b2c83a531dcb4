"""Whole models in 16-bit floats and in integers, and the limits at which they are checked."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Net, assert_close, lowered, oracle, residual_block
from quantizing import halved, quantized
from random_graphs import conv_graphs

import tvm_acl_fusion as acl
from tvm_acl_fusion.frontend import own_precision
from tvm_acl_fusion.hardware import features
from tvm_acl_fusion.validation.oracle import Oracle, error_of, limits


def run(model, feeds, target="cpu", precision=None):
    session = acl.InferenceSession(model, target, precision=precision)
    (result,) = session.run(None, feeds)
    return result, session.loaded(feeds).plan["precision"]


def test_fp16_is_close_and_is_cached_apart(target):
    model, feeds = residual_block()
    (expected,) = oracle(model, feeds)
    (single, default), (half, asked) = run(model, feeds, target), run(model, feeds, target, "fp16")
    assert (default, asked, half.dtype) == ("fp32", "fp16", np.float32)
    assert_close(half, expected, 1e-2)
    assert not np.array_equal(half, single)


@pytest.mark.parametrize("io_type", [np.float32, np.float16])
def test_a_model_stored_in_fp16_runs_so_and_keeps_its_types(target, io_type):
    model, feeds = residual_block()
    (expected,) = oracle(model, feeds)
    result, precision = run(halved(model, io_type is np.float32), {"x": feeds["x"].astype(io_type)}, target)
    assert (precision, result.dtype) == ("fp16", io_type)
    assert_close(result, expected, 1e-2)


def test_a_few_halves_do_not_make_a_model_fp16():
    net = Net()
    x = net.MatMul(net.input(2, 8), net.random(8, 8))
    assert own_precision(net.model(net.Mul(x, net.Cast(np.ones((1, 8), np.float16), to=1)))) == "fp32"


def test_bf16_runs_where_the_cpu_has_its_dot_product():
    model, feeds = residual_block()
    if not {"avx512bf16", "bf16"} & features.supported():
        with pytest.raises(acl.TargetError, match="bf16"):
            run(model, feeds, precision="bf16")
        return
    result, precision = run(model, feeds, precision="bf16")
    assert precision == "bf16"
    assert_close(result, oracle(model, feeds)[0], 5e-2)


@pytest.mark.skipif(not {"avx512bf16", "bf16"} & features.supported(), reason="this CPU has no bf16 dot product")
@pytest.mark.parametrize(("width", "depth", "outputs"), [(5, 3, 15), (6, 4, 64), (7, 5, 65)])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 2)])
def test_bf16_sums_are_float32_around_each_tile(width, depth, outputs, kernel, stride):
    """Values that bf16 holds exactly leave only the error of the sums."""
    net = Net()
    x, weights = (
        (net.random(*shape).view(np.int32) & -0x10000).view(np.float32)
        for shape in [(1, depth, 3, width * stride), (outputs, depth, kernel, kernel)]
    )
    y = net.Conv(net.input(value=x), weights, net.random(outputs), strides=[stride] * 2, pads=[kernel // 2] * 4)
    compiled = acl.compile(model := net.model(y), precision="bf16")
    assert compiled.plan["groups"][0]["config"]["dot"] == "bf16"
    assert_close(acl.InferenceSession(compiled).run(None, net.feeds)[0], oracle(model, net.feeds)[0], 1e-6)


@pytest.mark.parametrize("name", ["haswell", "mali-g710"])
def test_bf16_is_refused_elsewhere(name):
    with pytest.raises(acl.TargetError, match="bf16 dot product"):
        acl.compile(residual_block()[0], name, precision="bf16")


def test_a_squeeze_excite_sum_past_the_largest_half_stays_finite(target):
    net = Net()
    x = net.Relu(net.Conv(net.input(1, 4, 32, 32), net.random(8, 4, 1, 1), np.full(8, 200, np.float32)))
    gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(x), net.random(8, 8, 1, 1, scale=1e-3)))
    model = net.model(net.conv(net.Mul(x, gate), 8, 4, kernel=1))
    assert_close(run(model, net.feeds, target, "fp16")[0], oracle(model, net.feeds)[0], 1e-2)  # 1,024 times 200


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_weights_that_do_not_fit_in_half_keep_their_layer_in_fp32(target, scale):
    net = Net()
    x = net.Conv(net.conv(net.input(1, 4, 5, 5), 4, 8), net.random(8, 8, 1, 1, scale=scale))
    model = net.model(net.conv(x, 8, 4, bias=False))
    assert_close(run(model, net.feeds, target, "fp16")[0], oracle(model, net.feeds)[0], 1e-2)


def test_a_bias_that_does_not_fit_in_half_keeps_its_layer_in_fp32(target):
    net = Net()
    x = net.Conv(net.input(1, 4, 5, 5), net.random(8, 4, 1, 1), np.full(8, 1e5, np.float32))
    model = net.model(net.MaxPool(x, kernel_shape=[2, 2]))
    assert_close(run(model, net.feeds, target, "fp16")[0], oracle(model, net.feeds)[0], 1e-2)


def stored_types(model, precision=None, target="cpu"):
    """For each kernel that computes, the types of its first operand and of its result."""
    units = lowered(model, target, precision).stage("run")
    return [
        f"{unit.kernel.arguments[0].dtype} {unit.kernel.arguments[-1].dtype}"
        for unit in units
        if unit.kernel.label != "rearrange"
    ]


def shuffled():
    net = Net()
    x = net.Reshape(net.conv(net.input(1, 8, 4, 5), 8, 12, kernel=1), np.array([1, 3, 4, 4, 5]))
    x = net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3, 4]), np.array([1, 12, 4, 5]))
    x = net.Flatten(net.GlobalMaxPool(net.conv(x, 12, 8, kernel=1)))
    return net.model(net.MatMul(x, net.random(8, 5))), net.feeds


def test_halves_pass_through_rearrangements_and_casts_need_no_kernel(target):
    model, feeds = shuffled()
    expected = ["float16 float16", "float16 float32", "float32 float16", "float16 float16"]
    assert stored_types(halved(model, False)) == expected
    assert_close(run(model, feeds, target, "fp16")[0], oracle(model, feeds)[0], 1e-2)


@pytest.mark.parametrize(("cpu", "codes"), [("cascadelake", "uint8"), ("cortex-a76", "int8"), ("haswell", "int16")])
@pytest.mark.parametrize("activations", ["uint8", "int8"])
def test_levels_are_stored_as_the_cpu_multiplies_them(cpu, codes, activations):
    net = Net()
    model = quantized(net.model(net.conv(net.Relu(net.conv(net.input(1, 8, 5, 5), 8, 8)), 8, 8)), "qdq", activations)
    assert stored_types(model, target=cpu) == [f"float32 {codes}", f"{codes} {codes}", f"{codes} float32"]


def test_quantised_tensors_saturate_on_any_input(target):
    net = Net()
    model = quantized(net.model(net.conv(net.input(1, 4, 4, 16), 4, 4, kernel=1)), "qdq")
    far = np.float32([1e3, 1e5, 4e6, 2e7, 1e10, 3e38, np.inf, 0])
    results = [run(model, {"x": np.resize([x, -x], (1, 4, 4, 16))}, target)[0] for x in (far, np.minimum(far, 100))]
    np.testing.assert_array_equal(*results)


def test_a_float_model_that_clamps_and_rounds_keeps_nan():
    net = Net()
    x = net.input(value=np.full((1, 4, 3, 3), np.nan, np.float32))
    net.check(net.conv(net.Round(net.Clip(x, np.float32(0), np.float32(255))), 4, 4, kernel=1))


def test_a_compiled_file_keeps_its_precision(tmp_path):
    (model, feeds), path = residual_block(), tmp_path / "model.so"
    acl.compile(model, precision="fp16").save(path)
    assert run(path, feeds)[1] == run(path, feeds, precision="fp16")[1] == "fp16"
    with pytest.raises(acl.InputError, match="compiled in fp16, not in fp32"):
        run(path, feeds, precision="fp32")


def limit_of(model, feeds, precision="fp32"):
    expected = Oracle(model).run([model.graph.output[0].name], feeds)
    return *limits(model, precision, feeds, expected).values(), *expected.values()


def test_a_float_model_has_the_limit_of_its_precision():
    assert [limit_of(*residual_block(), name)[0] for name in ("fp32", "fp16", "bf16")] == [1e-4, 1e-2, 5e-2]


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_a_quantised_model_may_differ_by_the_spread_of_its_roundings_and_no_more(form):
    net = Net()
    x = net.input(1, 16, 16, 16)
    for _ in range(6):
        x = net.Relu(net.conv(x, 16, 16))
    model = quantized(net.model(x), form)
    limit, expected = limit_of(model, net.feeds)
    assert 2 / 255 < limit < 0.1
    assert error_of(run(model, net.feeds)[0], expected) <= limit < error_of(expected * np.float32(0.85), expected)


@settings(max_examples=10)
@given(conv_graphs, st.sampled_from(["fp16", "stored in fp16", "qdq", "qoperator"]), st.sampled_from(["uint8", "int8"]))
def test_random_conv_graphs_in_narrow_types(target, graph, form, activations):
    model, feeds = graph
    if form != "fp16":
        model = halved(model) if "fp16" in form else quantized(model, form, activations)
    precision = "fp16" if "fp16" in form else "fp32"
    expected = Oracle(model).run([output.name for output in model.graph.output], feeds)
    results = acl.InferenceSession(model, target, precision=precision).run(None, feeds)
    for result, right, limit in zip(
        results, expected.values(), limits(model, precision, feeds, expected).values(), strict=True
    ):
        assert error_of(result, right) <= limit


def half_layer(net):
    """An fp16 matmul whose weights outnumber all others, cast to float32."""
    x = net.input(value=net.random(8, 64).astype("float16"))
    return net.Cast(net.MatMul(x, net.random(64, 64, scale=1 / 8).astype("float16")), to=onnx.TensorProto.FLOAT)


def test_float32_parts_of_a_half_model_stay_float32(target):
    net = Net()
    large = net.Mul(half_layer(net), np.float32(1e5))
    weights = net.random(64, 8)
    outputs = [large, net.MatMul(net.Relu(net.MatMul(large, weights)), net.random(8, 4))]
    scores = net.MatMul(net.Relu(large), net.Transpose(net.Abs(large)))
    model = net.model(*outputs, net.Softmax(scores))
    source, result, probabilities = acl.InferenceSession(model, target).run(None, net.feeds)
    last = onnx.numpy_helper.to_array(net.initializers[-1])
    assert_close(result, np.maximum(source.astype("float64") @ weights, 0) @ last, 1e-5)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)


def test_float32_indices_in_a_half_model_stay_exact(target):
    net = Net()
    ids = net.input(value=np.arange(60_001, 60_065, dtype="float32").reshape(1, 1, 8, 8))
    pooled = net.MaxPool(net.MaxPool(ids, kernel_shape=[2, 2]), kernel_shape=[2, 2])
    model = net.model(net.Cast(pooled, to=onnx.TensorProto.INT64), half_layer(net))
    np.testing.assert_array_equal(
        acl.InferenceSession(model, target).run(None, net.feeds)[0], net.feeds["x"][..., 2:, 2:]
    )
