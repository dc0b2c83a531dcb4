"""Runs the kernels for Mali and Adreno against NumPy. `python tests/mobile_kernels.py` runs them on any OpenCL."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import reference
from kernels import SAME, Bench, check_conv, check_half_conv, check_integer_conv, config_of, gpu_config

from tvm_acl_fusion.graph.operator_graph import OperatorGraph
from tvm_acl_fusion.runtime.opencl.devices import find_device

MALI = "mali-g610"


def tile(m0, n0, k0, threads=(2, 2, 1), **fields):
    return gpu_config(m0, n0, k0, threads, **fields)


def half_conv(x, w, method=None, config=None, **window):
    """The result in half arithmetic, and the exact one."""
    bench, problem_of = Bench(), OperatorGraph.problem
    (src, x), (weights, w) = bench.tensor(value=np.float16(x)), bench.tensor(value=np.float16(w), constant=True)
    conv = bench.graph.add_op_conv2d(src, weights, **window)
    if method:
        bench.graph.force_conv2d_method(conv, method)
    with mock.patch.object(OperatorGraph, "problem", lambda *a: replace(problem_of(*a), half_arithmetic=True)):
        workload = bench.build(MALI, config and config | {"dot": "f16"})
    assert config_of(workload)["dot"] == "f16"
    return workload.run(bench.feeds)[0], reference.conv2d(x, w.astype(np.float64), **window)


def check_half_arithmetic(method, image, outputs, kernel=(3, 3), config=None, **window):
    """Any 32 products of these whole numbers have a sum that halves hold, so only the result is rounded."""
    rng, depth = np.random.default_rng(0), image[3] // window.get("groups", 1)
    x, w = rng.integers(-7, 8, image), rng.integers(-8, 9, (outputs, *kernel, depth))
    actual, exact = half_conv(x, w, method, config, **window)
    np.testing.assert_array_equal(actual, np.float16(exact))


def check_half_error():
    """Against sums that stay in halves, on the positive values that follow a ReLU."""
    rng = np.random.default_rng(0)
    x, w = np.float16(rng.random((1, 2, 4, 960))), np.float16(rng.standard_normal((16, 1, 1, 960)) / 30)
    actual, exact = half_conv(x, w)
    plain = np.zeros(exact.shape, np.float16)
    for k in range(960):
        plain = np.float16(plain + np.float64(x[..., k, None]) * w[:, 0, 0, k])
    assert np.abs(np.float16(exact) - exact).mean() < np.abs(actual - exact).mean() < np.abs(plain - exact).mean() / 2


def check_half_extremes():
    """A total may pass the largest half on its way. NaN and infinity stay in their own rows."""
    x = np.repeat([2000.0, -2000.0, 1.0], [64, 64, 32]) * np.ones((1, 1, 5, 1))
    x[0, 0, 1, 3], x[0, 0, 2, 70] = np.nan, np.inf
    actual, _ = half_conv(x, np.ones((4, 1, 1, 160)))
    np.testing.assert_array_equal(actual[0, 0], np.float16([[32], [np.nan], [np.inf], [32], [32]]).repeat(4, 1))


def check_largest_products(target, image, kernel, groups=1):
    bench, depth = Bench(), image[3] // groups
    src, x = bench.quantized(np.full(image, 255, np.uint8), 1, 0)
    values = np.int8([-128, 127, -127, 1]).reshape(4, 1, 1, 1) * np.ones((*kernel, depth), np.int8)
    weights, w = bench.quantized(values, 1, 0 if groups == 1 else 127, constant=True)
    bench.graph.add_op_conv2d(src, weights, groups=groups)
    bench.check(target, np.float32(reference.conv2d(x, w, groups=groups)), tolerance=0)


def check_changing_weights():
    """An image that is a copy must follow its buffer, which the allocator hands out again in each run."""
    bench = Bench()
    (a, x), (b, _) = bench.tensor(2, 5, 8), bench.tensor(2, 8, 8)
    bench.graph.add_op_matmul(a, b)
    workload = bench.build(MALI)
    assert config_of(workload)["image"]
    for _ in range(3):
        y = bench.rng.standard_normal((2, 8, 8)).astype(np.float32)
        np.testing.assert_allclose(workload.run({a: x, b: y})[0], x @ y, atol=1e-5)


POINTWISE, WIDE = (1, 1), (2, 2, 2, 2)
# Rows and columns are below, at and above the tiles of a thread and of a work-group. A row of 64 texels can be a view.
CASES = {
    "one pointer": partial(check_conv, MALI, "gemm", (1, 1, 9, 128), 9, POINTWISE, tile(4, 4, 4, image=True)),
    "fewer rows than a tile": partial(check_conv, MALI, "gemm", (1, 1, 3, 6), 15, POINTWISE, tile(4, 8, 2)),
    "row of zeros": partial(check_conv, MALI, "indirect", (1, 2, 4, 12), 8, config=tile(4, 4, 4), padding=SAME),
    "corners": partial(
        check_conv, MALI, "direct", (2, 5, 4, 3), 17, (2, 3), tile(2, 8, 3, image=True), dilation=(2, 1), padding=WIDE
    ),
    "half texels": partial(check_half_conv, MALI, "direct", (1, 3, 3, 32), 32, padding=SAME),
    "half pairs": partial(check_half_arithmetic, "gemm", (1, 1, 7, 96), 7, POINTWISE, tile(4, 4, 32, image=True)),
    "half pairs in a window": partial(
        check_half_arithmetic, "indirect", (1, 1, 7, 12), 9, config=tile(3, 4, 6), padding=SAME
    ),
    "half scalars": partial(
        check_half_arithmetic, "direct", (1, 2, 2, 3), 33, config=tile(2, 16, 3, image=True), padding=SAME
    ),
    "half depthwise": partial(check_half_arithmetic, None, (1, 3, 5, 16), 16, padding=SAME, groups=16),
    "long half depthwise": partial(check_half_arithmetic, None, (1, 7, 4, 4), 4, (7, 7), padding=(3,) * 4, groups=4),
    "half error": check_half_error,
    "half extremes": check_half_extremes,
    "signed dot": partial(check_integer_conv, MALI, "indirect", (1, 3, 3, 48), 9, source=("int8", -9), padding=SAME),
    "mixed dot": partial(check_integer_conv, "adreno", "direct", (1, 3, 3, 3), 8, source=("uint8", 200), padding=SAME),
    "largest signed products": partial(check_largest_products, MALI, (1, 1, 2, 1024), POINTWISE),
    "largest mixed products": partial(check_largest_products, "adreno", (1, 1, 2, 1024), POINTWISE),
    "largest depthwise products": partial(check_largest_products, "adreno", (1, 5, 6, 4), (5, 5), groups=4),
    "depthwise": partial(
        check_conv, MALI, None, (1, 3, 9, 8), 8, config=gpu_config(4, 4, image=True), padding=SAME, groups=8
    ),
    "changing weights": check_changing_weights,
}

if __name__ == "__main__":
    for case in CASES.values():
        case()
    print("all kernels are right on", find_device().platform)
