"""Files as ONNX Runtime's optimiser and quantisers, and other tools, write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from frontend.onnx_models import build, check, noise, run
from onnx import helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from oracle import Net, assert_close, groups, oracle
from quantizing import quantized
from sequence_layers import ints, recurrent

import tvm_acl_fusion as acl
from tvm_acl_fusion.validation.comparison import Reference

LEVELS = onnxruntime.GraphOptimizationLevel
BYTES = np.random.default_rng(0).integers(0, 256, (2, 3, 9, 11), np.uint8)
INPUTS = {
    "x": noise(2, 4, 6, 5),
    "b": BYTES,
    "o": noise(2, 24, 3, 4) * 2,
    "m": noise(2, 12, 3, 4),
    "c": noise(1, 12, 9),
}
CONSTANTS = {"w": noise(6, 2, 3, 2), "g": noise(4), "v": noise(4) ** 2, "size": [2, 3, 14, 7], "three": 3, "last": -1}
CONSTANTS |= {"image": [5, 4], "block": [2, 3], "shift": noise(6), "h": noise(4, seed=1)}
SPELLINGS = [
    'y = Conv<auto_pad="", pads=[1, 0, 1, 1], group=2>(x, w)',
    'y = MaxPool<auto_pad="SAME_UPPER", pads=[1, 1, 1, 1], kernel_shape=[3, 3]>(x)',
    "n, a, d = BatchNormalization<training_mode=1>(x, g, g, h, v) e = Mul(a, d) f = ReduceSum(e) y = Add(n, f)",
    "s = SplitToSequence<axis=1>(x, three) e = SequenceAt(s, last) "
    "t = SequenceInsert(s, e, last) y = ConcatFromSequence<axis=1>(t)",
    "s = SplitToSequence<axis=3, keepdims=0>(x) t = SequenceErase(s) y = ConcatFromSequence<axis=0, new_axis=1>(t)",
    'y = Resize<mode="linear">(b, , , size)',
    "y = DeformConv<group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 0, 0]>(x, w, o, shift, m)",
    "p, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x) s = Shape(x) "
    "y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i, s)",
    "y = Col2Im<strides=[2, 1], pads=[1, 1, 0, 0]>(c, image, block)",
]


@pytest.mark.parametrize("nodes", SPELLINGS)
def test_spellings(nodes):
    check(build(nodes, INPUTS, CONSTANTS), INPUTS)


def test_pads_that_contradict_auto_pad_are_refused():
    model = build('y = MaxPool<auto_pad="VALID", pads=[1, 1, 1, 1], kernel_shape=[3, 3]>(x)', INPUTS)
    with pytest.raises(acl.ModelError, match="they disagree"):
        run(model, INPUTS)


def test_operators_that_onnx_does_not_define():
    nodes = "s = ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]>(x) y = LayerNormalization<axis=3>(s, g)"
    check(build(nodes, INPUTS, {"g": noise(5)}, opset=9), INPUTS)


def test_outputs_that_are_no_tensors_are_left_out():
    model = build("y = Relu(x) s = SplitToSequence(x)", INPUTS)
    model.graph.output.insert(0, helper.make_tensor_sequence_value_info("s", onnx.TensorProto.FLOAT, None))
    session = acl.InferenceSession(model)
    assert [spec.name for spec in session.get_outputs()] == ["y"]
    np.testing.assert_array_equal(session.run(["y"], INPUTS)[0], np.maximum(INPUTS["x"], 0))


def test_noise_has_its_distribution_and_is_new_in_each_run_unless_seeded(target):
    nodes = "y = RandomNormalLike<mean=2.0, scale=3.0>(x) u = RandomUniform<shape=[100000], low=-1.0, seed=7.0>()"
    feeds = {"x": noise(1000, 100)}
    session = acl.InferenceSession(build(nodes, feeds, outputs=["y", "u"]), target)
    (first, uniform), (second, again) = session.run(None, feeds), session.run(None, feeds)
    np.testing.assert_allclose([first.mean(), first.std(), (abs(first - 2) < 3).mean()], [2, 3, 0.683], atol=0.06)
    pairs = [(first.ravel(), second.ravel()), (first.ravel()[1:], first.ravel()[:-1]), (uniform[1:], uniform[:-1])]
    assert max(abs(np.corrcoef(*pair)[0, 1]) for pair in pairs) < 0.02
    np.testing.assert_array_equal(uniform, again)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 1]), [-1, -0.5, 1], atol=0.02)


def network(with_lstm=False):
    """It has what the optimiser fuses."""
    net = Net()
    x = net.Clip(net.conv(net.input(1, 3, 10, 10), 3, 16), np.float32(0), np.float32(6))
    x = net.MaxPool(net.LeakyRelu(net.Add(net.conv(x, 16, 16), x)), kernel_shape=[2, 2], strides=[2, 2])
    x = net.conv(net.Mul(x, net.Sigmoid(x)), 16, 16, group=16)
    tokens = net.Transpose(net.Reshape(x, ints(1, 16, 25)), perm=[0, 2, 1])
    hidden = net.Add(net.MatMul(tokens, net.random(16, 16, scale=0.3)), net.random(16))
    gelu = net.Mul(
        net.Mul(hidden, net.Add(net.Erf(net.Div(hidden, np.float32(2**0.5))), np.float32(1))), np.float32(0.5)
    )
    normal = net.LayerNormalization(net.Add(gelu, tokens), net.random(16), net.random(16))
    scores = net.Mul(net.MatMul(normal, net.Transpose(tokens, perm=[0, 2, 1])), np.float32(0.25))
    logits = net.Relu(net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.random(16, 7), net.random(7)))
    return net.model(scores, logits, *(recurrent(net, "LSTM", 12, 1, 8) if with_lstm else ())), net.feeds


def optimized(model, folder, level=LEVELS.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(folder / "optimized.onnx")
    options.log_severity_level = 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "optimized.onnx")


def dynamically_quantized(model, folder, weights=QuantType.QUInt8, **settings):
    quantize_dynamic(model, folder / "dynamic.onnx", weight_type=weights, **settings)
    return onnx.load(folder / "dynamic.onnx")


def check_as_run_does(model, feeds, target="cpu"):
    session = acl.InferenceSession(model, target)
    names = [spec.name for spec in session.get_outputs()]
    results = dict(zip(names, session.run(None, feeds), strict=True))
    for verdict in Reference(model, "fp32", feeds, names).compare(results).values():
        assert verdict.matches and verdict.limit < 0.05, verdict
    return session.loaded(feeds).plan


@pytest.mark.parametrize(
    ("convert", "kinds"),
    [
        (lambda model, folder: model, "FusedConv FusedGemm FusedMatMul QuickGelu SkipLayerNormalization"),
        (lambda model, folder: quantized(model, "qdq"), "QLinearConv"),
        (dynamically_quantized, "ConvInteger DynamicQuantizeMatMul DynamicQuantizeLSTM"),
    ],
)
def test_what_the_optimiser_saves(convert, kinds, tmp_path):
    model, feeds = network(with_lstm="LSTM" in kinds)
    model = optimized(convert(model, tmp_path), tmp_path)
    assert set(kinds.split()) <= {node.op_type for node in model.graph.node}
    check_as_run_does(model, feeds)


def test_integer_convs_that_the_optimiser_has_put_in_channels_last(tmp_path):
    net = Net()
    x = net.MaxPool(net.conv(net.conv(net.input(1, 3, 9, 9), 3, 8), 8, 8), kernel_shape=[2, 2])
    model = quantized(net.model(net.GlobalAveragePool(net.conv(x, 8, 8))), "qdq")
    model = optimized(model, tmp_path, LEVELS.ORT_ENABLE_ALL)
    assert any(attribute.name == "channels_last" for node in model.graph.node for attribute in node.attribute)
    assert all(x["config"]["dot"] for x in check_as_run_does(model, net.feeds)["groups"] if x["ops"][0] == "conv2d")


def contrib(kind, inputs, constants, **attributes):
    node = helper.make_node(kind, [*inputs, *constants], ["y"], domain="com.microsoft", **attributes)
    model = build([node], inputs, {name: value for name, value in constants.items() if name})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, inputs


PACKED = BYTES.ravel()[:160].reshape(5, 2, 16)


@pytest.mark.parametrize(
    "case",
    [
        contrib("Attention", {"x": noise(2, 5, 8)}, {"w": noise(8, 24), "b": noise(24)}, num_heads=2),
        contrib(
            "MultiHeadAttention",
            {"q": noise(2, 5, 8), "k": noise(2, 7, 8), "v": noise(2, 7, 6)},
            {"b": noise(22)},
            num_heads=2,
        ),
        contrib(
            "MatMulNBits",
            {"x": noise(3, 50)},
            {"w": PACKED, "s": noise(10), "z": BYTES.ravel()[:5]},
            K=50,
            N=5,
            bits=4,
            block_size=32,
        ),
        contrib("FastGelu", {"x": noise(3, 5)}, {"b": noise(5)}),
        contrib(
            "SkipSimplifiedLayerNormalization", {"x": noise(2, 3, 5), "s": noise(2, 3, 5, seed=1)}, {"g": noise(5)}
        ),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_other_fused_operators(case):
    check(*case)


@pytest.mark.parametrize("where", ["cpu", "haswell", "opencl"])
def test_dynamic_quantisation_runs_in_integers_and_is_exact(where, tmp_path):
    net = Net()
    outputs = [net.conv(net.input(2, 6, 7, 9), 6, 10, group=2, strides=[1, 2]), net.conv("x", 6, 4, 1)]
    outputs += [net.MatMul(net.input(3, 20), net.random(20, 9))] if where != "opencl" else []
    model = dynamically_quantized(net.model(*outputs), tmp_path, per_channel=True)
    session = acl.InferenceSession(model, where)
    for change in (lambda x: x, np.abs, lambda x: -np.abs(x), np.zeros_like):
        feeds = {name: change(x) for name, x in net.feeds.items()}
        for actual, expected in zip(session.run(None, feeds), oracle(model, feeds), strict=True):
            assert_close(actual, expected, 1e-6)
    plan = session.loaded(feeds).plan
    assert sum(x["config"].get("dot") in ("s16", "u8s8") for x in plan["groups"]) == len(outputs), groups(plan)


def test_a_sequence_that_starts_empty_or_is_constructed():
    nodes = """e = SequenceEmpty() a = SequenceInsert(e, x) s = SequenceConstruct(x, x, x)
        y = ConcatFromSequence<axis=0>(a) z = ConcatFromSequence<axis=1>(s) n = SequenceLength(s)"""
    check(build(nodes, INPUTS, {}, "yzn"), INPUTS)
