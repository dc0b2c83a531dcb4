"""Sizes, parameters and control flow that depend on data. Each model is compiled once, and fed many times."""

import numpy as np
import onnx
import pytest
from free.models import check_feeds, from_file, ints
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Net, groups, oracle

import tvm_acl_fusion as acl

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.standard_normal(shape, np.float32)


def parse(signature, body, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> g {signature} {{ {body} }}')


X = noise(2, 3, 4, 5)
PARAMETERS = {
    "y = Reshape(x, a)": [{"a": ints(0, -1)}, {"a": ints(8, 15)}],
    "y = Expand(x, a)": [{"a": ints(3, 1, 1, 1, 1)}, {"a": ints(1, 2, 3, 1, 5)}],
    "y = Tile(x, a)": [{"a": ints(1, 2, 1, 3)}, {"a": ints(2, 1, 0, 1)}],
    "y = Slice(x, a, b, c, d)": [
        {"a": ints(1, -1), "b": ints(9, -9), "c": ints(1, 3), "d": ints(1, -2)},
        {"a": ints(0, 3), "b": ints(-1, 2), "c": ints(-2, 0), "d": ints(2, 1)},
    ],
    "y = Pad(x, a)": [{"a": ints(0, 1, 2, 0, 1, 0, 0, 3)}, {"a": ints(0, -1, 0, 1, 0, 0, -2, 0)}],
    'y = Pad<mode="reflect">(x, a)': [{"a": ints(0, 1, 2, 0, 1, 0, 0, 3)}],
    'y = Resize<mode="linear">(x, "", "", a)': [{"a": ints(2, 3, 9, 2)}, {"a": ints(2, 3, 4, 11)}],
    'y = Resize(x, "", a)': [{"a": np.float32([1, 1, 2, 0.6])}, {"a": np.float32([1, 1, 1.3, 3])}],
    "y = ReduceMax(x, a)": [{"a": ints(0, -1)}, {"a": ints(2, 1)}],
    "y = ReduceMean<keepdims=0>(x, a)": [{"a": ints(3)}, {"a": ints(0)}],
    "y, i = TopK<axis=2>(x, a)": [{"a": ints(1)}, {"a": ints(4)}],
    "z = ConstantOfShape(a) s = ReduceSum<keepdims=0>(x) y = Add(z, s)": [{"a": ints(2, 3)}, {"a": ints(0, 7)}],
    "y = Range(a, b, c)": [
        dict(zip("abc", map(np.array, np.float32(row)), strict=True)) for row in [(1, 5, 0.5), (3, -4, -3), (2, 1, 1)]
    ],
}


@pytest.mark.parametrize("body", PARAMETERS)
def test_parameters_at_run_time(body, target):
    types = {"i": "int64", "f": "float"}
    declared = [f"{types[x.dtype.kind]}{list(x.shape) or ''} {name}" for name, x in PARAMETERS[body][0].items()]
    model = parse(f"(float[n, 3, h, 5] x, {', '.join(declared)}) => (y)", body)
    session = from_file(model, target)
    for parameters in PARAMETERS[body]:
        check_feeds(session, model, {"x": X} | parameters)


def test_parameters_that_do_not_fit(target):
    model = parse("(float[n] x, int64[2] shape, int64[1] k) => (y, z)", "y = Reshape(x, shape) z, i = TopK(x, k)")
    session, good = from_file(model, target), {"x": noise(6), "shape": ints(2, -1), "k": ints(2)}
    for bad, node in [
        *(({"shape": ints(*shape)}, "Reshape") for shape in [(4, 2), (-1, -1), (-2, -3), (4, -1), (2**32, 2**32)]),
        *(({"k": ints(k)}, "TopK") for k in (7, -1)),
    ]:
        with pytest.raises(acl.InputError, match=f"{node} node"):
            session.run(None, good | bad)
    check_feeds(session, model, good)


def test_selections(target):
    body = """
        zero = Constant<value_float=0.0>() mask = Greater(x, zero) where = NonZero(mask)
        first = Constant<value_int=0>() row = Gather(mask, first) columns = Compress<axis=1>(x, row)
        values, indices, inverse, counts = Unique(x)
        met, a, b, c = Unique<sorted=0>(x)
    """
    model = parse("(float[n, m] x) => (where, columns, values, indices, inverse, counts, met, b)", body)
    session = from_file(model, target)
    for x in (np.round(noise(3, 50) * 2) + 0.5, -np.ones((2, 3), np.float32), np.ones((1, 1), np.float32)):
        check_feeds(session, model, {"x": x})


def test_reductions_of_an_empty_selection(target):
    body = """
        rows = Compress<axis=0>(x, keep) first = Constant<value_ints=[0]>() columns = Transpose(rows)
        a = ReduceSum(rows, first) b = ReduceMax(rows, first) c = ReduceProd(rows) d = MatMul(columns, rows)
        e = Softmax<axis=0>(rows) zero = Constant<value_int=0>() f = CumSum(rows, zero)
    """
    model = parse("(float[n, 5] x, bool[n] keep) => (a, b, c, d, e, f)", body)
    session = from_file(model, target)
    for keep in (True, False):
        check_feeds(session, model, {"x": noise(3, 5), "keep": np.full(3, keep)})


def test_an_index_into_an_empty_selection(target):
    model = parse(
        "(float[n, 5000] x, bool[n] keep, int64[m] i) => (y)", "a = Compress<axis=0>(x, keep) y = Gather(a, i)"
    )
    session, feeds = from_file(model, target), {"x": noise(2, 5000), "i": ints(0, -1)}
    with pytest.raises(acl.InputError, match="Gather node 'y'"):
        session.run(None, feeds | {"keep": np.full(2, False)})
    check_feeds(session, model, feeds | {"keep": np.full(2, True)})


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", ["float", "int64"])
def test_top_k_breaks_ties_by_index(largest, dtype):
    model = parse(f"({dtype}[n, m] x, int64[1] k) => (y, i)", f"y, i = TopK<largest={largest}>(x, k)")
    session = from_file(model, "cpu")

    @settings(max_examples=60)
    @given(st.integers(1, 40) | st.integers(1, 30_000), st.floats(0, 1), st.sampled_from([1, 1e6]), st.integers(-1, 1))
    def check(length, share, spread, order):
        x = np.round(noise(2, length) * spread).astype("float32" if dtype == "float" else dtype)
        x, k = np.ascontiguousarray(np.sort(x)[:, ::order]) if order else x, round(share**3 * length)
        values, indices = session.run(None, {"x": x, "k": ints(k)})
        expected = np.argsort(-x if largest else x, kind="stable")[:, :k]
        np.testing.assert_array_equal(indices, expected, strict=True)
        np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1), strict=True)

    check()


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_a_large_scatter(target, reduction):
    body = f'y = ScatterElements<reduction="{reduction}">(x, i, u)'
    model, count = parse("(float[n] x, int64[m] i, float[m] u) => (y)", body), 200_000
    indices = RNG.permutation(count) if reduction == "none" else RNG.integers(-count, count, count)
    check_feeds(from_file(model, target), model, {"x": noise(count), "i": indices, "u": noise(count)})


def boxes(*shape):
    corners = RNG.uniform(0, 12, (*shape, 2))
    return np.concatenate([corners, corners + RNG.uniform(-1, 6, corners.shape)], -1).astype(np.float32)


@pytest.mark.parametrize("center", [0, 1])
def test_non_max_suppression(target, center):
    signature = "(float[n, m, 4] boxes, float[n, c, m] scores, int64[1] most, float[1] iou, float[1] least) => (y)"
    model = parse(signature, f"y = NonMaxSuppression<center_point_box={center}>(boxes, scores, most, iou, least)")
    session = from_file(model, target)
    for count, most, iou, least in [(300, 2**62, 0.3, -9), (300, 5, 0.0, 0.5), (1, 3, 1.0, -9), (40, 9, 0.5, 9)]:
        feeds = {"boxes": boxes(2, count), "scores": np.round(noise(2, 3, count), 1), "most": ints(most)}
        feeds["boxes"] = abs(feeds["boxes"]) if center else feeds["boxes"]
        check_feeds(session, model, feeds | {"iou": np.float32([iou]), "least": np.float32([least])})


def test_a_two_stage_detector_stays_fused_and_takes_zero_boxes(target):
    net = Net()
    features = net.Relu(net.conv(net.input(1, 3, 16, 16, declared=[1, 3, "h", "w"]), 3, 8))
    proposals = net.input(name="boxes", value=boxes(1, 30), declared=[1, "m", 4])
    scores = net.input(1, 1, 30, name="scores", declared=[1, 1, "m"])
    kept = net.NonMaxSuppression(proposals, scores, ints(20), np.float32([0.4]), np.float32([0]))
    rois = net.Gather(net.Squeeze(proposals, ints(0)), net.Gather(kept, np.int64(2), axis=1))
    images = net.Gather(kept, np.int64(0), axis=1)
    crops = net.RoiAlign(features, rois, images, output_height=4, output_width=4)
    model = net.model(rois, net.Gemm(net.Flatten(net.Relu(net.conv(crops, 8, 8))), net.random(128, 5)))
    compiled = acl.compile(model, target)
    assert sum("conv2d" in ops and "relu" in ops for ops in groups(compiled.plan)) == 2
    session, nothing = acl.InferenceSession(compiled), net.feeds | {"scores": -abs(net.feeds["scores"])}
    check_feeds(session, model, net.feeds)
    assert [y.shape for y in session.run(None, nothing)] == [(0, 4), (0, 5)]
    assert len(oracle(model, net.feeds)[0]) > 1


def test_branches_of_different_shapes_hold_fused_convs(target):
    model = parse(
        "(float[1, 4, h, w] x, bool c) => (y)",
        """z = If(c) <
            then_branch = a () => (t) { u = Conv<strides=[2, 2]>(x, w) t = Relu(u) },
            else_branch = b () => (e) { e = Concat<axis=2>(x, x) }>
        y = Conv(z, w)""",
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(4, 4, 3, 3), "w"))
    compiled = acl.compile(model, target)
    assert sum("conv2d" in ops for ops in groups(compiled.plan)) == 2
    session = acl.InferenceSession(compiled)
    # The last size is too small for the branch that does not run.
    for size, condition in [((9, 12), True), ((9, 12), False), ((2, 3), False)]:
        check_feeds(session, model, {"x": noise(1, 4, *size), "c": np.array(condition)})


def test_a_loop_with_a_count_and_a_condition_at_run_time(target):
    model = parse(
        "(float[n] x, int64 count, float limit) => (last, grown, sums)",
        """yes = Constant<value=bool {1}>()
        last, grown, sums = Loop(count, yes, x, x) <body = b (int64 i, bool c, float[n] v, float[?] all) =>
            (bool more, float[n] next, float[?] longer, float sum) {
                step = Cast<to=1>(i) next = Add(v, step) longer = Concat<axis=0>(all, next)
                sum = ReduceSum<keepdims=0>(next) more = Less(sum, limit)
        }>""",
    )
    session = from_file(model, target)
    for length, count, limit in [(3, 5, 1e9), (1, 200, 1e9), (4, 2**62, 50), (2, 0, 0)]:
        feeds = {"x": noise(length), "count": np.array(count), "limit": np.array(limit, np.float32)}
        check_feeds(session, model, feeds)
