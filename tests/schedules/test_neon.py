"""Each Neon micro-kernel against ONNX Runtime, on an emulated CPU that has its instructions and no newer ones."""

import random
from contextlib import ExitStack, closing
from unittest import mock

import numpy as np
import pytest
from oracle import Net, assert_close, computing, inverted_residual, oracle
from quantizing import quantized
from rpc.servers import emulated_board

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.model import compile_model
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.graph import lowering
from tvm_acl_fusion.rpc.connection import Endpoint
from tvm_acl_fusion.rpc.remote import RemoteModel
from tvm_acl_fusion.schedules.registry import default_choice, search_space

NEWEST = "cortex-a76+i8mm+bf16"
QEMU_CPUS = {"cortex-a53": "cortex-a53", "cortex-a76": "cortex-a76", NEWEST: "max"}

# (channels, height, width), output channels, and the window: sizes below, at and above the tiles and the steps along K
CONVS = [
    ((3, 9, 23), 20, {"kernel": 5, "strides": [2, 2]}),
    ((8, 3, 7), 8, {"kernel": 1}),
    ((76, 3, 5), 43, {"kernel": 1}),
    ((136, 1, 1), 32, {"kernel": 1}),
    ((16, 7, 7), 32, {}),
    ((24, 5, 12), 26, {"group": 2, "dilations": [2, 2], "pads": [2, 0, 3, 2]}),
    ((20, 5, 13), 20, {"group": 20}),
    ((16, 6, 22), 16, {"group": 16, "kernel": 5, "strides": [2, 2]}),
    ((3, 4, 9), 6, {"group": 3, "dilations": [1, 2], "pads": [0, 3, 1, 1]}),
]


@pytest.fixture(scope="module")
def run():
    """Compiles a model for a CPU and runs it there. Returns the outputs for each of the feeds, and the groups."""
    connections = {}

    def run(cpu, model, *feeds, precision=None, choose=default_choice):
        if cpu not in connections:
            board = boards.enter_context(emulated_board(QEMU_CPUS[cpu]))
            connections[cpu] = boards.enter_context(closing(Endpoint.parse(board.address, None, None).connect()))
        with mock.patch.object(lowering, "default_choice", choose):
            compiled = compile_model(model, {}, resolve_options(cpu, precision=precision))
        remote = RemoteModel(connections[cpu], compiled, None, None)
        return *(list(remote.run(x).values()) for x in feeds), compiled.plan["groups"]

    with ExitStack() as boards:
        yield run


def from_the_search_space(seed):
    """Seed 0 takes the defaults. Any other draws a kind of config, and then one of that kind."""
    rng = random.Random(seed)

    def choose(problem, target, method):
        if not seed or not default_choice(problem, target, method).config:
            return default_choice(problem, target, method)
        kinds = {}
        for choice in search_space(problem, target):
            kinds.setdefault((type(choice.algorithm).__name__, choice.fields(target)["dot"]), []).append(choice)
        return rng.choice(kinds[rng.choice(sorted(kinds))])

    return choose


def dots(groups):
    return {group["config"]["dot"] for group in groups if group["config"]}


def float_layers(free=False):
    net, outputs = Net(), []
    for nth, ((channels, *size), columns, window) in enumerate(CONVS):
        x = net.input(1, channels, *size, declared=[1, channels, f"h{nth}", f"w{nth}"] if free else None)
        x = net.conv(x, channels, channels, 1) if channels > 3 else x  # so that the layer reads our layout and type
        y = net.Clip(net.conv(x, channels, columns, **window), np.float32(-1), np.float32(1.5))
        y = net.MaxPool(y, kernel_shape=[2, 2], pads=[0, 0, 1, 1]) if nth % 3 == 0 else y
        outputs.append(
            net.Sigmoid(y) if nth % 4 == 2 else net.Mul(y, y) if nth % 4 == 3 else net.conv(y, columns, 5, 1)
        )
    weights = net.random(8, 12, 3, 3, scale=0.2)
    outputs.append(net.ConvTranspose(net.input(1, 8, 3, 4), weights, net.random(12), strides=[2, 2]))
    outputs.append(net.MatMul(net.input(2, 5, 7), net.input(2, 7, 9)))
    return net.model(*outputs), net.feeds


@pytest.mark.parametrize(
    ("cpu", "precision", "expected_dots", "tolerance", "seed"),
    [
        ("cortex-a53", "fp32", {""}, 2e-5, 0),
        ("cortex-a76", "fp32", {""}, 2e-5, 1),
        ("cortex-a53", "fp16-fast", {""}, 2e-3, 0),  # which is fp16 there
        ("cortex-a76", "fp16-fast", {"", "f16"}, 1e-2, 0),
        (NEWEST, "bf16", {"", "bf16", "bfmmla"}, 3e-2, 0),
    ],
)
def test_floats(run, cpu, precision, expected_dots, tolerance, seed):
    model, feeds = float_layers()
    results, groups = run(cpu, model, feeds, precision=precision, choose=from_the_search_space(seed))
    assert dots(groups) == expected_dots
    for actual, expected in zip(results, oracle(model, feeds), strict=True):
        assert_close(actual, expected, tolerance)


def integer_layers(lowest_weight, free=False):
    """Scales are powers of two, so every result is exact, ties included."""
    net, outputs = Net(), []

    def centred(values, zero):
        return net.DequantizeLinear(values, np.float32(1), zero)

    def weights(*shape):
        values = net.rng.integers(lowest_weight, 128, shape, np.int8)
        values[0], values[-1] = lowest_weight, 127
        return centred(values, np.int8(0))

    for nth, ((channels, *size), columns, window) in enumerate(CONVS):
        zero = [np.int8(-128), np.uint8(131), np.int8(0), np.uint8(255)][nth % 4]
        limits, window = np.iinfo(zero), dict(window)
        image = net.rng.integers(limits.min, limits.max + 1, (1, *size, channels), zero.dtype)
        image[:, 0] = limits.max if zero == limits.min else limits.min
        x = net.input(value=image, declared=[1, f"h{nth}", f"w{nth}", channels] if free else None)
        kernel = window.pop("kernel", 3)
        filters = weights(columns, channels // window.get("group", 1), kernel, kernel)
        window.setdefault("pads", [kernel // 2] * 4)
        sums = net.Conv(centred(net.Transpose(x, perm=[0, 3, 1, 2]), zero), filters, **window)
        scale, biased = np.float32(256), net.Add(sums, np.rint(net.random(columns, 1, 1, scale=3000)))
        y = net.QuantizeLinear(biased, scale, zero)
        pooled = net.MaxPool(net.DequantizeLinear(y, scale, zero), kernel_shape=[2, 2], pads=[0, 0, 1, 1])
        outputs += [net.Transpose(x, perm=[0, 2, 3, 1]) for x in (sums, pooled if nth % 3 == 0 else y)]
    x = net.input(value=net.rng.integers(0, 256, (1, 8, 3, 4), np.uint8))
    outputs.append(net.ConvTranspose(centred(x, np.uint8(7)), weights(8, 12, 3, 3), strides=[2, 2]))
    return net.model(*outputs), net.feeds


@pytest.mark.parametrize(
    ("cpu", "lowest_weight", "dot", "seed"),
    [
        ("cortex-a53", -127, "smull", 0),
        ("cortex-a53", -128, "s16", 0),  # two products of −128 × −128 would overflow `smull`'s 16 bits
        ("cortex-a76", -128, "s8s8", 0),
        (NEWEST, -128, "smmla", 0),
        (NEWEST, -127, "smmla", 1),
    ],
)
def test_integers_are_exact(run, cpu, lowest_weight, dot, seed):
    model, feeds = integer_layers(lowest_weight)
    results, groups = run(cpu, model, feeds, choose=from_the_search_space(seed))
    assert dot in dots(groups) and (dot != "s16" or dots(groups) == {dot})
    for actual, expected in zip(results, oracle(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("cpu", "precision"), [("cortex-a76", "fp16-fast"), (NEWEST, None)])
def test_free_dimensions(run, cpu, precision):
    model, feeds = float_layers(free=True) if precision else integer_layers(-127, free=True)
    axes = (2, 3) if precision else (1, 2)
    larger = {
        name: x.repeat(2, axes[0]).repeat(3, axes[1]) if nth < len(CONVS) else x
        for nth, (name, x) in enumerate(feeds.items())
    }
    *results, _ = run(cpu, model, feeds, larger, precision=precision)
    for outputs, inputs in zip(results, (feeds, larger), strict=True):
        for actual, expected in zip(outputs, oracle(model, inputs), strict=True):
            assert_close(actual, expected, 1e-2 if precision else 0)


def test_requantisation_saturates_and_clamps_keep_nan(run):
    net = Net()
    edges = np.float32([0.5, 1.5, 2.5, 127.5, 255.5, 32767.5, 7e4, 3e9, 3e38, np.inf, 1e-40])
    x = net.input(value=np.concatenate([edges, -edges, [0]], dtype="float32"))
    zeros = [np.int8(-128), np.int8(3), np.int8(127), np.uint8(0), np.uint8(255)]
    y = net.input(value=np.float32([np.nan, -np.inf, -2, 0.5, 7, np.inf, np.nan]))
    clamps = [net.Relu(y), net.Clip(y, np.float32(0), np.float32(6)), net.Max(y, np.float32(1))]
    model = net.model(*(net.QuantizeLinear(x, np.float32(1), zero) for zero in zeros), *clamps)
    results, _ = run("cortex-a53", model, net.feeds)
    x, y = net.feeds[x].astype("float64"), net.feeds[y]
    expected = [np.clip(np.rint(x) + int(zero), np.iinfo(zero).min, np.iinfo(zero).max) for zero in zeros]
    for actual, values in zip(results, [*expected, np.maximum(y, 0), np.clip(y, 0, 6), np.maximum(y, 1)], strict=True):
        np.testing.assert_array_equal(actual, values)


@pytest.mark.parametrize(("height", "free"), [(5, False), (23, False), (23, True)])
def test_a_quantised_activation_is_a_lookup_table(run, height, free):
    net, outputs = Net(), []
    image = net.rng.integers(0, 256, (1, 8, height, 25), np.uint8)
    x = net.input(value=image, declared=[1, 8, "h", "w"] if free else None)

    def requantized(x, scale, zero):
        return net.DequantizeLinear(net.QuantizeLinear(x, np.float32(scale), zero), np.float32(scale), zero)

    for first, last in [(np.int8(5), np.uint8(30)), (np.uint8(99), np.int8(-100))]:
        weights = net.DequantizeLinear(net.rng.integers(-9, 9, (9, 8, 1, 1), np.int8), np.float32(1))
        y = requantized(net.Conv(net.DequantizeLinear(x, np.float32(2**-8), np.uint8(128)), weights), 2**-4, first)
        y = net.Mul(y, requantized(net.Clip(y, np.float32(-1), np.float32(3)), 2**-3, first))
        outputs.append(net.QuantizeLinear(y, np.float32(2**-3), last))
    model = net.model(*outputs)
    results, groups = run("cortex-a53", model, net.feeds)
    assert [x["name"].startswith("look_up") for group in groups for x in group["kernels"]].count(True) == 2
    for actual, expected in zip(results, oracle(model, net.feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 2e-3), ("fp16-fast", 1e-2), (None, 2e-2)]
)
def test_a_block_is_one_kernel(run, precision, tolerance):
    model, feeds = inverted_residual(90)
    model = model if precision else quantized(model, "qdq")
    (y,), groups = run("cortex-a76", model, feeds, precision=precision)
    assert any(x["name"].startswith("chain_gemm_depthwise_gemm") for group in groups for x in group["kernels"])
    assert_close(y, oracle(model, feeds)[0], tolerance)


def test_long_sums_of_halves_are_blocked(run):
    """A serial sum of halves would stop growing at 2,048."""
    net = Net()
    model = net.model(net.MatMul(net.input(value=np.ones((3, 4096), "float32")), np.ones((4096, 8), "float32")))
    (sums,), groups = run("cortex-a76", model, net.feeds, precision="fp16-fast")
    assert dots(groups) == {"f16"}
    np.testing.assert_array_equal(sums, 4096)


@pytest.mark.parametrize(
    ("precision", "kind", "patch", "tolerance"),
    [("fp32", "Winograd", 5, 1e-5), ("fp32", "OnTheFlyWinograd", 4, 1e-5), ("fp16-fast", "Winograd", 4, 1e-2)],
)
def test_winograd_keeps_outliers_within_their_windows(run, precision, kind, patch, tolerance):
    net, size = Net(), 7 if kind == "OnTheFlyWinograd" else 12
    x = net.input(1, 16, size, size)
    weights = net.random(24, 16, 3, 3, scale=0.005)
    y = net.Conv(net.Conv(x, np.ones((16, 1, 1, 1), "float32"), group=16), weights, pads=[1] * 4)
    model, images = net.model(y), [net.feeds[x]]
    for nth, value in enumerate(
        [np.nan, np.inf, 1e9, 1e5, 3e38] if precision == "fp32" else [np.nan, np.inf, 6e4, -999]
    ):
        images.append(net.random(1, 16, size, size))
        images[-1][0, :, nth + 1, 5 - nth] = value

    images.append(np.clip(net.random(1, 16, size, size, scale=3e4), -6e4, 6e4))  # which overflows a transform of halves

    def choose(problem, target, method):
        wanted = (x for x in search_space(problem, target) if type(x.algorithm).__name__ == kind)
        return next((x for x in wanted if x.config.tile_size == patch), default_choice(problem, target, method))

    *results, groups = run("cortex-a76", model, *({x: y} for y in images), precision=precision, choose=choose)
    assert computing({"groups": groups})[-1]["config"]["patch"] == patch
    for (actual,), image in zip(results, images, strict=True):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(image[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
        with np.errstate(invalid="ignore"):
            terms = weights[:, :, None, None].astype("float64") * windows
            expected, magnitudes = terms.sum((1, 4, 5)), abs(terms).sum((1, 4, 5))
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[0][~finite], expected[~finite])
        assert (abs(actual[0][finite] - expected[finite]) <= tolerance * magnitudes[finite]).all()


def test_fp16_fast_is_fp16_without_half_arithmetic():
    net = Net()
    model = net.model(net.conv(net.input(1, 8, 4, 4), 8, 8))
    for cpu, precision in [("cortex-a76", "fp16-fast"), ("cortex-a72", "fp16"), ("haswell", "fp16")]:
        assert acl.compile(model, cpu, precision="fp16-fast").plan["precision"] == precision
    assert "f16" not in dots(acl.compile(model, "cortex-a76", precision="fp16").plan["groups"])
