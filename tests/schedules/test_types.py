"""Halves and integers in the same kernels, against NumPy in float64."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import (
    METHODS,
    SAME,
    TWO_VECTORS,
    Bench,
    check_half_conv,
    check_integer_conv,
    config_of,
    cpu_config,
    gpu_config,
)

import tvm_acl_fusion as acl

EXACT_METHODS = METHODS[:3]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("where", ["cpu", "llvm", "opencl", "mali-g710"])
def test_half_convs(where, method):
    check_half_conv(where, method, (2, 5, 7, 12), 20, padding=SAME)


@pytest.mark.parametrize(("method", "depth"), [("direct", 6), ("direct", 144), ("indirect", 24), ("indirect", 256)])
def test_halves_are_widened_in_chunks(method, depth):
    check_half_conv("cpu", method, (1, 3, 9, 2 * depth), 40, padding=SAME, groups=2)


def test_winograd_gathers_many_half_weights_in_vectors():
    check_half_conv("mali-g710", "winograd", (1, 5, 5, 64), 64, padding=SAME)


@pytest.mark.parametrize("gpu", ["mali-g52", "mali-midgard", "mali-g720", "adreno", "nvidia"])
def test_each_gpu_has_tiles_for_halves(gpu):
    half = check_half_conv(gpu, None, (1, 9, 8, 16), 24, (1, 1)).groups[0].config
    graph = acl.OperatorGraph()
    graph.add_op_conv2d(graph.add_tensor((1, 9, 8, 16)), graph.add_tensor((24, 1, 1, 16)))
    assert half != graph.build(gpu).groups[0].config


@pytest.mark.parametrize(
    ("method", "pixels", "depth", "outputs", "config"),
    [
        ("direct", 15, 24, 31, gpu_config(2, 8, 16, (8, 4, 1))),
        ("indirect", 16, 32, 32, gpu_config(2, 8, 16, (8, 4, 1))),
        ("gemm", 17, 40, 33, gpu_config(2, 8, 16, (8, 4, 2))),
        ("direct", 35, 8, 68, gpu_config(2, 8, 16, (16, 8, 1))),
    ],
)
@pytest.mark.parametrize("staged", [False, True])
def test_tensor_cores(method, pixels, depth, outputs, config, staged):
    config = config | {"dot": "mma", "staged": staged}
    workload = check_half_conv("nvidia", method, (1, 1, pixels, depth), outputs, (1, 3), config, padding=(0, 1, 0, 1))
    assert "mma.sync" in workload.source()


@pytest.mark.parametrize(("method", "depth", "groups"), [("direct", 3, 1), ("indirect", 4, 2), ("gemm", 5, 2)])
def test_tensor_cores_on_channels_that_are_no_whole_vector(method, depth, groups):
    config, window = gpu_config(2, 8, 16, (8, 4, 1), True, dot="mma_tf32"), {"stride": (2, 2), "padding": SAME}
    workload = check_half_conv("nvidia", method, (1, 7, 9, depth * groups), 18, (3, 3), config, groups=groups, **window)
    assert "f32.tf32.tf32.f32" in workload.source()


@pytest.mark.parametrize("channels", [3, 16, 20])
def test_half_depthwise(target, channels):
    check_half_conv(target, None, (1, 5, 9, channels), channels, padding=SAME, groups=channels)


def test_a_mean_of_halves_is_summed_in_float32(target):
    bench = Bench()
    src, x = bench.tensor(value=bench.rng.uniform(5e4, 6e4, (1, 40, 40, 5)).astype(np.float16))
    bench.graph.add_op_global_pool(src)
    bench.check(target, x.astype(np.float64).mean((1, 2), keepdims=True), tolerance=1e-3)


def test_a_cast_to_half_rounds_like_numpy(target):
    edges = [0.0, -0.0, 65504, 65519.9, 65520, -1e38, np.inf, np.nan, 2**-25, 1.5 * 2**-24, 1 + 2**-11, 1 + 3 * 2**-11]
    bench = Bench()
    values = np.append(edges, bench.rng.standard_normal(500) * 10 ** bench.rng.uniform(-9, 5, 500)).astype(np.float32)
    half = bench.graph.add_op_cast(bench.tensor(value=values)[0], np.float16)
    bench.graph.add_output(half)
    bench.graph.add_op_cast(half, np.float32)
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16)
    for actual in bench.graph.build(target).run(bench.feeds):
        np.testing.assert_array_equal(actual, expected)
        assert np.signbit(actual[1])


@pytest.mark.parametrize("method", EXACT_METHODS)
@pytest.mark.parametrize("where", ["cpu", "haswell", "llvm", "opencl", "mali-g710"])
def test_integer_convs(where, method):
    check_integer_conv(where, method, (2, 5, 7, 12), 20, source=("uint8", 131), padding=SAME)


@pytest.mark.parametrize(("width", "depth", "outputs"), [(3, 3, 15), (4, 4, 32), (5, 5, 33)])
@pytest.mark.parametrize("source", [("uint8", 0), ("int8", -7)])
def test_integer_tiles(width, depth, outputs, source):
    image = (1, 3, width, depth)
    dot = config_of(check_integer_conv("cpu", "direct", image, outputs, source=source, padding=SAME))["dot"]
    check_integer_conv(
        "cpu", "indirect", image, outputs, (3, 3), cpu_config(4, TWO_VECTORS, dot=dot), source, padding=SAME
    )


@pytest.mark.parametrize("where", ["cpu", "haswell", "opencl"])
def test_the_largest_products_do_not_saturate(where):
    bench = Bench()
    src, _ = bench.quantized(np.full((1, 1, 2, 4096), 255, np.uint8), 1, 0)
    weights, _ = bench.quantized(np.repeat(np.int8([-128, 127]), 4096).reshape(2, 1, 1, 4096), 1, 0, constant=True)
    bench.graph.add_op_conv2d(src, weights)
    bench.check(where, np.tile([-128.0, 127.0], (1, 1, 2, 1)) * 255 * 4096, tolerance=0)


types = st.sampled_from([("uint8", 0), ("uint8", 200), ("uint8", 128), ("int8", 0), ("int8", -128), ("int8", 90)])


@settings(max_examples=12)
@given(
    types, types, st.integers(1, 9), st.integers(1, 19), st.integers(1, 3), st.sampled_from(EXACT_METHODS), st.data()
)
def test_any_integer_conv(target, source, weights, depth, columns, groups, method, data):
    pair = st.tuples(st.integers(1, 3), st.integers(1, 2))
    window = {"stride": data.draw(pair), "padding": data.draw(st.tuples(*[st.integers(0, 2)] * 4)), "groups": groups}
    method = None if depth == 1 else method
    image = (1, 6, 9, depth * groups)
    check_integer_conv(target, method, image, columns * groups, data.draw(pair), None, source, weights, **window)


@pytest.mark.parametrize(("channels", "source"), [(3, ("uint8", 9)), (16, ("int8", -128)), (36, ("uint8", 0))])
def test_integer_depthwise(target, channels, source):
    window = {"padding": SAME, "groups": channels}
    check_integer_conv(target, None, (1, 5, 9, channels), channels, source=source, weights=("uint8", 20), **window)


@pytest.mark.parametrize("depth", [6, 8])
def test_integer_transposed_conv_and_matmul(target, depth):
    bench, window = Bench(), {"stride": (2, 2), "padding": SAME}
    (src, x), (weights, w) = bench.integers((1, 4, 5, depth), "uint8", 77), bench.integers((depth, 3, 3, 5), "int8", 0)
    bench.graph.add_op_conv2d_transpose(src, weights, **window)
    bench.check(target, reference.conv2d_transpose(x, w, **window), tolerance=1e-6)
    bench = Bench()
    (a, x), (b, y) = bench.integers((2, 5, depth), "int8", 3), bench.integers((2, depth, 7), "uint8", 100)
    bench.graph.add_op_matmul(a, b)
    bench.check(target, x @ y, tolerance=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_quantised_image_with_float_weights(target, method):
    bench = Bench()
    (src, x), (weights, w) = bench.integers((1, 5, 6, 8), "uint8", 50), bench.tensor(9, 3, 3, 8, constant=True)
    bench.graph.force_conv2d_method(bench.graph.add_op_conv2d(src, weights, padding=1), method)
    bench.check(target, reference.conv2d(x, w, padding=SAME))


@pytest.mark.parametrize(
    ("cpu", "dot"), [("cascadelake", "u8s8"), ("cortex-a76", "s8s8"), ("cortex-a53", "s16"), ("neoverse-v1", "smmla")]
)
def test_each_cpu_takes_its_own_instruction(cpu, dot):
    bench = Bench()
    bench.graph.add_op_conv2d(bench.integers((1, 4, 4, 8), "uint8", 0)[0], bench.integers((8, 1, 1, 8), "int8", 0)[0])
    assert config_of(bench.graph.build(cpu))["dot"] == dot


def test_types_are_refused_by_name():
    graph = acl.OperatorGraph()
    image = graph.add_tensor((1, 8, 8, 8), "uint8", scale=0.1)
    for dtype, cause in [("float16", "mixed data types: float32 and float16"), ("int8", "float32 and int8")]:
        with pytest.raises(acl.Error, match=cause):
            graph.add_op_conv2d(image, graph.add_tensor((8, 3, 3, 8), dtype))
    with pytest.raises(acl.Error, match="unsupported data type: float64; it accepts float32, float16, quantised int8"):
        graph.add_op_softmax(graph.add_tensor((4,), "float64"))
    for settings_, cause in [({"scale": 0}, "scale must be"), ({"scale": 1, "zero_point": 128}, "within int8")]:
        with pytest.raises(acl.Error, match=cause):
            graph.add_tensor((4,), "int8", **settings_)
    conv = graph.add_op_conv2d(image, graph.add_tensor((8, 3, 3, 8), "int8", scale=0.1))
    with pytest.raises(acl.Error, match=r"in integers winograd needs .* a multiple of 16 output channels"):
        graph.force_conv2d_method(conv, "winograd")
    with pytest.raises(acl.Error, match="on a GPU winograd accepts floats, not quantised uint8"):
        check_integer_conv("opencl", "winograd", (1, 8, 8, 8), 16)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("where", ["cpu", "haswell", "opencl"])
def test_every_zero_point_pads_and_saturates(where, dtype):
    """Zero points are scalar arguments, so TVM's simplifier sees arithmetic on them that it must not overflow."""
    limits = np.iinfo(dtype)
    extremes = np.float32([0, 0, 0, 1e7, 2e7, 1e10, 3e38, np.inf])
    for zero in [*range(limits.min, limits.max, 15), limits.min + 1, limits.min + 128, limits.max]:
        bench = Bench()
        src, x = bench.integers((1, 3, 4, 4), dtype, zero)
        weights, w = bench.integers((16, 3, 3, 4), "int8", 0, constant=True)
        bias, b = bench.tensor(value=np.concatenate([extremes, -extremes]), constant=True)
        bench.graph.add_op_quantize(bench.graph.add_op_conv2d(src, weights, bias, padding=1), 0.125, zero, dtype)
        expected = np.clip((reference.conv2d(x, w, padding=SAME) + b) * 8 + zero, limits.min, limits.max)
        assert np.abs(bench.build(where).run(bench.feeds)[0] - expected).max() <= 0.501, zero

        bench = Bench()  # as a TE kernel
        src, x = bench.tensor(value=np.concatenate([extremes, -extremes]) + np.arange(16, dtype="float32"))
        bench.graph.add_op_quantize(src, 0.125, zero, dtype)
        expected = np.clip(x.astype("float64") * 8 + zero, limits.min, limits.max)
        np.testing.assert_array_equal(bench.build(where).run(bench.feeds)[0], expected)
