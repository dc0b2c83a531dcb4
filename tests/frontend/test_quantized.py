"""Models as ONNX Runtime's quantiser writes them, and the forms that they take in Relax."""

import numpy as np
import pytest
from frontend.onnx_models import assert_same, build, check, noise, run
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from oracle import Net, oracle
from quantizing import quantized
from tvm import relax

import tvm_acl_fusion as acl
from tvm_acl_fusion.frontend import import_model, microsoft
from tvm_acl_fusion.relay_patterns.blocks import is_constant

FORMS = ["qdq", "qoperator"]
SIGNS = [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8")]


def image(net):
    return net.input(1, 4, 6, 6)


PRODUCTS = {
    "conv": lambda net: net.Relu(net.conv(image(net), 4, 5)),
    "depthwise": lambda net: net.conv(image(net), 4, 4, group=4, bias=False, strides=[2, 2]),
    "conv1d": lambda net: net.Conv(net.input(1, 4, 9), net.random(5, 4, 3), net.random(5), pads=[1, 1]),
    "gemm": lambda net: net.Gemm(net.input(3, 8), net.random(5, 8), net.random(5), transB=1),
    "gemm_scaled": lambda net: net.Gemm(net.input(8, 3), net.random(8, 5), net.random(5), transA=1, alpha=0.5),
    "matmul": lambda net: net.MatMul(net.input(2, 3, 8), net.random(8, 5)),
}
OTHERS = {
    "QLinearAdd": lambda net: net.Add(image(net), net.input(1, 4, 1, 1)),
    "QLinearMul": lambda net: net.Mul(image(net), net.random(4, 1, 1)),
    "QLinearSigmoid": lambda net: net.Sigmoid(image(net)),
    "QLinearLeakyRelu": lambda net: net.LeakyRelu(image(net), alpha=0.2),
    "QLinearAveragePool": lambda net: net.AveragePool(image(net), kernel_shape=[3, 3], pads=[1] * 4),
    "QLinearGlobalAveragePool": lambda net: net.GlobalAveragePool(net.LeakyRelu(image(net))),
    "QLinearConcat": lambda net: net.Concat(image(net), net.input(1, 2, 6, 6), axis=1),
    "QLinearSoftmax": lambda net: net.Softmax(image(net), axis=1),
}


def quantized_net(layer, *options):
    net = Net()
    return quantized(net.model(layer(net)), *options), net.feeds


def assert_within_a_step(model, feeds, target="cpu"):
    (last,) = (node for node in model.graph.node if node.output[0] == model.graph.output[0].name)
    (step,) = (numpy_helper.to_array(x) for x in model.graph.initializer if x.name == last.input[1])
    (result,), (expected,) = run(model, feeds, target), oracle(model, feeds)
    steps = np.rint((result - expected) / step)
    assert abs(steps).max() <= 1
    assert np.count_nonzero(steps) <= 1 + steps.size // 20, "only values near a tie may round the other way"


def calls(model):
    bindings = import_model(model)[0]["main"].body.blocks[0].bindings
    return [binding.value for binding in bindings if isinstance(binding.value, relax.Call)]


def integer_weights(model):
    return sum(call.op.name == "relax.dequantize" and is_constant(call.args[0]) for call in calls(model))


def names(model):
    return " ".join(call.op.name.rpartition(".")[2] for call in calls(model))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("activations", "weights"), SIGNS)
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_conv_is_integers_then_one_scale_and_bias(form, activations, weights, per_channel):
    model, feeds = quantized_net(PRODUCTS["conv"], form, activations, weights, per_channel)
    assert names(model) == "divide quantize dequantize dequantize conv2d multiply add quantize dequantize"
    # The quantiser centres unsigned weights on 128 when it goes by channel.
    assert calls(model)[3].args[0].ty.dtype == ("int16" if weights == "uint8" and not per_channel else "int8")
    assert_within_a_step(model, feeds)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layer", sorted(set(PRODUCTS) - {"conv"}))
def test_other_products(layer, form):
    model, feeds = quantized_net(PRODUCTS[layer], form)
    assert integer_weights(model) == names(model).count("divide") == 1
    assert_within_a_step(model, feeds)


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_conv(groups):
    model, feeds = quantized_net(lambda net: net.ConvTranspose(image(net), net.random(4, 3, 2, 2), group=groups))
    assert "dequantize dequantize conv2d_transpose multiply quantize" in names(model)
    assert_within_a_step(model, feeds)


@pytest.mark.parametrize("operator", OTHERS)
def test_operators_of_onnx_runtime(operator):
    model, feeds = quantized_net(OTHERS[operator], "qoperator", "int8" if len(operator) % 2 else "uint8")
    assert operator in [node.op_type for node in model.graph.node]
    assert "astype" not in names(model)
    assert_within_a_step(model, feeds)


@pytest.mark.parametrize("form", FORMS)
def test_a_network_keeps_its_weights_in_integers(form, target):
    def network(net):
        x = net.MaxPool(net.Relu(net.conv(image(net), 4, 8)), kernel_shape=[2, 2], strides=[2, 2])
        x = net.GlobalAveragePool(net.Add(net.conv(x, 8, 8), x))
        return net.Gemm(net.Flatten(x), net.random(8, 5), net.random(5))

    model, feeds = quantized_net(network, form)
    assert integer_weights(model) == 3 and "astype" not in names(model)
    assert_within_a_step(model, feeds, target)


PARAMETERS = {"s": 0.02, "z": np.uint8(101), "s2": 0.03, "z2": np.uint8(7)}
QUANTIZE, DEQUANTIZE = "q = QuantizeLinear(x, s, z)", "y = DequantizeLinear(r, s, z)"


def test_operators_on_quantized_tensors_run_on_centred_values():
    nodes = f"""{QUANTIZE}
        a = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 0, 0]>(q)  b = Pad(a, pads)  c = Pad(b, pads, z2)
        d = Resize<mode = "nearest">(c, , scales)  e, f = Split<axis = 1, num_outputs = 2>(d)
        g = Concat<axis = 2>(f, e)  h = Transpose<perm = [0, 2, 3, 1]>(g)  r = Flatten(h)  {DEQUANTIZE}"""
    feeds = {"x": noise(1, 4, 3, 3) * 2}
    model = build(nodes, feeds, PARAMETERS | {"pads": [0, 0, 1, 0, 0, 0, 0, 1], "scales": [1.0, 1.0, 2.0, 2.0]})
    assert "astype" not in names(model)
    check(model, feeds)


def test_interpolated_codes_are_rounded_as_onnx_does():
    feeds = {"x": noise(1, 2, 4, 4)}
    nodes = f'{QUANTIZE} y = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(q, , scales)'
    model = build(nodes, feeds, PARAMETERS | {"scales": [1.0, 1.0, 2.0, 2.0]})
    assert_same(run(model, feeds), ReferenceEvaluator(model).run(None, feeds))


def test_equal_parameters_quantise_and_multiply_once():
    nodes = f"""{QUANTIZE} a = DequantizeLinear(q, s, z)  r = QuantizeLinear(a, s, z)  b = DequantizeLinear(r, s, z)
        y = Add(a, b)"""
    assert names(build(nodes, {"x": noise(3)}, PARAMETERS)) == "divide quantize dequantize add"


def test_other_parameters_and_codes_as_input_or_output(target):
    nodes = f"""{QUANTIZE} a = DequantizeLinear(q, s, z2)  b = QuantizeLinear(a, s, z)  c = QuantizeLinear(a, s2, z2)
        d = DequantizeLinear(codes, s, z)  e = DequantizeLinear(codes, s2, z2)  f = Concat<axis = 0>(c, codes, q)"""
    feeds = {"x": noise(256) * 3, "codes": np.arange(256, dtype="uint8")}
    check(build(nodes, feeds, PARAMETERS, "qabcdef"), feeds, target)


WEIGHTS = {"w": (noise(4, 4) * 40).astype("int8"), "scales": [0.1, 0.2, 0.3, 0.4], "bias": noise(4)}


@pytest.mark.parametrize(
    ("operand", "axis", "expected"),
    [
        ("a", 1, "divide quantize dequantize dequantize matmul multiply add quantize dequantize"),
        ("a", 0, "divide quantize dequantize matmul add divide quantize dequantize"),  # scales along the sum
        ("x", 1, "matmul add divide quantize dequantize"),  # float activations
    ],
)
def test_a_matmul_keeps_its_integers_only_if_it_can(operand, axis, expected):
    nodes = f"""{QUANTIZE} a = DequantizeLinear(q, s, z)  b = DequantizeLinear<axis = {axis}>(w, scales)
        c = MatMul({operand}, b)  d = Add(bias, c)  r = QuantizeLinear(d, s2, z)  y = DequantizeLinear(r, s2, z)"""
    feeds = {"x": noise(20, 4) / 10}
    model = build(nodes, feeds, PARAMETERS | WEIGHTS)
    assert names(model) == expected
    assert_within_a_step(model, feeds)


@pytest.mark.parametrize("name", microsoft.ROWS)
def test_every_operator_of_the_domain_has_a_schema(name):
    operator, schema = microsoft.look_up(name)
    assert set(operator.allowed) <= set(schema.attributes)


def with_domain(nodes, feeds):
    model = build(nodes, feeds, PARAMETERS | WEIGHTS | {"signed": np.int8(0)})
    model.opset_import.append(helper.make_opsetid(microsoft.DOMAIN, 1))
    return model


def test_what_the_quantiser_writes_only_on_request():
    nodes = """q = com.microsoft.QuantizeLinear(x, s, z)  r = com.microsoft.QLinearAdd(q, s, z2, q, s2, z, s2)
        c = com.microsoft.QLinearWhere(mask, q, s, z, r, s2, z2, s2, z2)
        a = com.microsoft.DequantizeLinear(r, s2)  y = com.microsoft.QGemm(c, s, z, w, s2, signed)"""
    feeds = {"x": noise(3, 4), "mask": noise(4) > 0}
    model = with_domain(nodes, feeds)
    model.graph.output.add().name = "a"
    check(model, feeds)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("Tokenizer(q)", "Tokenizer node 'y': the operator of the domain 'com.microsoft' is not supported"),
        ("QLinearGlobalAveragePool<channels_last = 2>(q, s, z, s, z)", "channels_last=2 is not supported"),
        ("QLinearSigmoid<alpha = 1.0>(q, s, z, s, z)", "attribute 'alpha' is not supported"),
        ("QLinearSigmoid(x, s, z, s, z)", "float32 is not supported for input 'x'"),
        ("QLinearSigmoid(q, s, z)", "cannot have 3 inputs"),
        ("QLinearSigmoid(q, scales, z, s, z)", "one scale and zero point"),
        ("QLinearMul(q, s, z, w, s, z, s, z)", "input 'b' is int8, but must be uint8"),
        ("QLinearSoftmax<opset = 0>(q, s, z, s, z)", "opset=0 is not supported"),
        ("QLinearConcat<axis = 0>(s, z, q, s)", "each part must be uint8 data"),
        ("QGemm<beta = 2.0>(q, s, z, w, s, signed)", "attribute 'beta' is not supported"),
    ],
)
def test_refusals(node, reason):
    with pytest.raises(acl.ModelError, match=reason):
        import_model(with_domain(f"{QUANTIZE} y = com.microsoft.{node}", {"x": noise(3, 4)}))
