"""What ONNX's node cases leave out: wide ranges of values, optional inputs, folding and the OpenCL target."""

import numpy as np
import pytest
from frontend.onnx_models import assert_same, build, check, noise, run
from oracle import oracle

from tvm_acl_fusion.frontend import import_model

X = noise(2, 3, 4, 5)
BYTES = np.random.default_rng(0).integers(0, 256, (1, 4, 5, 5)).astype("uint8")
WEIGHTS = np.random.default_rng(1).integers(-60, 60, (6, 2, 3, 3)).astype("int8")


def recurrent(gates, directions):
    shapes = {"w": (gates * 4, 5), "r": (gates * 4, 4), "b": (gates * 8,), "h": (2, 4), "p": (12,)}
    return {name: noise(directions, *shape) / 2 for name, shape in shapes.items()} | {"n": np.array([3, 1], "int32")}


# name: nodes, the input `x`, constants, outputs
FOLDABLE = {
    "einsum": ('y = Einsum<equation="...ij,jkk,...il->l...k">(x, a, x)', X, {"a": noise(5, 2, 2)}, "y"),
    "gather": ("y = Gather<axis=-1>(x, i) z = Gather<axis=2>(x, j)", X, {"i": [[4, -5], [1, 1]], "j": [1, 2]}, "yz"),
    "gather_nd": ("y = GatherND<batch_dims=1>(x, i)", X, {"i": [[[2, -1]], [[0, 1]]]}, "y"),
    "scatter": (
        'y = ScatterND(x, i, u) z = ScatterElements<axis=1, reduction="max">(x, j, v)',
        X,
        {"i": [[1, 2], [0, -3]], "u": noise(2, 4, 5), "j": [[[[0, 2]], [[0, 1]]]], "v": noise(1, 2, 1, 2)},
        "yz",
    ),
    "top_k_with_ties": (
        "a, b = TopK<axis=2>(x, k) c, d = TopK<largest=0>(x, k) e = ArgMax<axis=1, select_last_index=1>(x)",
        X.round(),
        {"k": [3]},
        "abcde",
    ),
    "running_sum": ("y = CumSum<exclusive=1, reverse=1>(x, axis)", X, {"axis": 3}, "y"),
    "reductions": (
        "a = ReduceMin(x, i) b = ReduceProd<keepdims=0>(x, i) c = ReduceLogSumExp(x) d = LogSoftmax<axis=1>(x)",
        X,
        {"i": [0, -2]},
        "abcd",
    ),
    "integer_division": (
        "a = Div(x, d) b = Mod(x, d) c = Mod<fmod=1>(x, d) e = Pow(x, p) f = Abs(x)",
        np.array([[7], [-7], [0], [9]], "int32"),
        {"d": np.array([2, -2, -1, 3], "int32"), "p": [0, 1, 5, 9]},
        "abcef",
    ),
    "casts": (
        "a = Cast<to=9>(x) b = Cast<to=1>(a) c = Cast<to=3>(x) d = Equal(a, a) e = Cast<to=7>(a) f = Xor(a, d)",
        np.array([0, -0.5, 2.7, -2.7], "float32"),
        {},
        "abcdef",
    ),
    "loop": (
        """y, z = Loop(count, "", x) <body = b (int64 i, bool go, float[] s) => (bool on, float[] t, float[] f) {
               on = Identity(go) f = Cast<to=1>(i) u = Add(s, f) t = Mul(u, x) }>""".replace("float[]", "float"),
        np.array(1.5, "float32"),
        {"count": 3},
        "yz",
    ),
    "branch": (
        """s = ReduceSum<keepdims=0>(x) c = Less(s, k) y = If(c) <
               then_branch = a () => (float[2, 3, 4, 5] t) { t = Neg(x) },
               else_branch = b () => (float[2, 3, 4, 5] e) { e = Abs(x) }>""",
        X,
        {"k": 100.0},
        "y",
    ),
    "lstm": (
        'y, z, c = LSTM<direction="bidirectional", hidden_size=4, clip=1.0>(x, w, r, b, n, h, h, p)',
        noise(3, 2, 5),
        recurrent(4, 2),
        "yzc",
    ),
    "gru": (
        'y, z = GRU<direction="reverse", hidden_size=4, linear_before_reset=1>(x, w, r, b, n, h)',
        noise(3, 2, 5),
        recurrent(3, 1),
        "yz",
    ),
    "quantize": (
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
        X,
        {"s": [0.01, 0.02, 0.5], "z": np.array([0, -5, 9], "int8")},
        "qy",
    ),
}
OTHERS = {
    "quantized_conv": (
        "y = QLinearConv<group=2, pads=[1, 1, 1, 1]>(x, s, z, w, t, none, u, z, b)",
        BYTES,
        {"s": 0.02, "z": np.uint8(120), "w": WEIGHTS, "t": abs(noise(6)) / 50, "none": np.zeros(6, "int8"), "u": 0.1}
        | {"b": np.arange(6, dtype="int32") * 300},
        "y",
    ),
    "grid_sample": (
        """a = GridSample(x, g) b = GridSample<padding_mode="reflection">(x, g)
           c = GridSample<mode="nearest", padding_mode="border", align_corners=1>(x, g)""",
        X,
        {"g": noise(2, 3, 6, 2) * 2},
        "abc",
    ),
    "normalizations": (
        "a = LRN<size=3, alpha=0.5>(x) b = InstanceNormalization(x, g, g) c, d, e = LayerNormalization<axis=2>(x, h)",
        X,
        {"g": noise(3), "h": noise(4, 5)},
        "abcde",
    ),
    "pool_of_bytes": ("y, i = MaxPool<kernel_shape=[2, 3], pads=[1, 0, 0, 1]>(x)", BYTES // 64, {}, "yi"),
}


@pytest.mark.parametrize("name", FOLDABLE | OTHERS)
def test_matches_onnx_runtime(name, target):
    nodes, x, constants, outputs = (FOLDABLE | OTHERS)[name]
    check(build(nodes, {"x": x}, constants, outputs), {"x": x}, target)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_recurrent_layer_of_constants_runs(name):
    nodes, x, constants, outputs = FOLDABLE[name]
    check(build(nodes, {}, constants | {"x": x}, outputs), {})


@pytest.mark.parametrize("name", sorted(FOLDABLE.keys() - {"lstm", "gru"}))
def test_constants_fold_to_the_same_values(name):
    nodes, x, constants, outputs = FOLDABLE[name]
    module = import_model(build(nodes, {}, constants | {"x": x}, outputs)).module
    (binding,) = module["main"].body.blocks[0].bindings
    expected = oracle(build(nodes, {"x": x}, constants, outputs), {"x": x})
    assert_same([constant.value.numpy() for constant in binding.value.fields], expected)


def test_functions_are_accurate_over_their_range(target):
    names = ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan"]
    names += ["Expm1", "Log1p", "Round", "Sign"]
    magnitudes = np.concatenate([np.geomspace(1e-12, 89, 200), [0, 0.5, 0.999999, 1, 2.5, 1e30, np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype("float32")
    model = build(" ".join(f"{name} = {name}(x)" for name in names), {"x": x}, outputs=names, opset=29)
    for name, result in zip(names, run(model, {"x": x}, target), strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(np, name.lower())(x.astype("float64")).astype("float32")
        np.testing.assert_allclose(result, expected, rtol=1e-5, err_msg=name)


def test_reductions_keep_infinities(target):
    x = np.array([[-np.inf, -np.inf], [np.inf, np.inf], [1, np.nan]], "float32")
    model = build("a = ReduceMax(x, i) b = ReduceMin(x, i)", {"x": x}, {"i": [1]}, "ab")
    assert_same(run(model, {"x": x}, target), [x.max(1, keepdims=True), x.min(1, keepdims=True)])


def test_a_quotient_that_overflows_does_not_trap(target):
    inputs = {"x": np.array([-(2**63), 5, 7]), "n": np.array([-1, 1, 2**40])}
    assert run(build("y = Div(x, n)", inputs), inputs, target)[0].tolist() == [-(2**63), 5, 0]


def test_casts_to_16_bits_round(target):
    x = np.concatenate([noise(500) * 10.0 ** np.linspace(-9, 6, 500), [65519, 65520, 2049, 2051, np.nan]])
    x = x.astype("float32")
    model = build("h = Cast<to=10>(x) a = Cast<to=1>(h) g = Cast<to=16>(x) b = Cast<to=1>(g)", {"x": x}, outputs="ab")
    with np.errstate(over="ignore"):
        expected = [x.astype(dtype).astype("float32") for dtype in ("float16", "bfloat16")]
    np.testing.assert_array_equal(run(model, {"x": x}, target), expected)


def test_a_scalar_is_cast_to_float16(target):
    inputs = {"x": np.array(2049, "float32")}
    assert run(build("h = Cast<to=10>(x) y = Cast<to=1>(h)", inputs), inputs, target) == [2048]


def test_float16_is_summed_in_float32():
    inputs = {"x": np.ones((1, 5000), "float16")}  # A float16 sum stops growing at 2048.
    model = build("a = ReduceSum(x) b = MatMul(x, w)", inputs, {"w": np.ones((5000, 1), "float16")}, "ab")
    assert_same(run(model, inputs), [np.full((1, 1), 5000, "float16")] * 2)


def test_empty_tensors(target):
    inputs = {"x": noise(2, 0), "z": noise(2, 3)}
    check(build("a = Concat<axis=1>(x, z) b = Relu(x) c = ReduceSum(x, i)", inputs, {"i": [1]}, "abc"), inputs, target)
