"""Runs single kernels against NumPy. `python tests/kernels.py TARGET` runs them all, for use under Oclgrind."""

import sys
from unittest import mock

import numpy as np
import reference
from oracle import assert_close

import tvm_acl_fusion as acl
from tvm_acl_fusion.graph import lowering
from tvm_acl_fusion.hardware.features import supported
from tvm_acl_fusion.runtime.opencl.devices import find_device
from tvm_acl_fusion.schedules.registry import default_choice, parse_choice

TWO_VECTORS = 32 if "avx512f" in supported() else 16  # of this CPU's floats


def cpu_config(m0, n0, **fields):
    """A config as tuning records spell it."""
    return {"m0": m0, "n0": n0, **fields}


def gpu_config(m0, n0, k0=1, threads=(1, 1, 1), staged=False, **fields):
    return {"m0": m0, "n0": n0, "k0": k0, "threads": threads, "staged": staged, **fields}


def config_of(workload):
    return workload.groups[0].choice.fields(workload.target)


class Bench:
    """An operator graph with random data for its tensors."""

    def __init__(self, seed=0):
        self.graph, self.feeds, self.rng = acl.OperatorGraph(), {}, np.random.default_rng(seed)

    def tensor(self, *shape, constant=False, value=None):
        value = self.rng.standard_normal(shape).astype(np.float32) if value is None else value
        tensor = self.graph.add_tensor(value.shape, value.dtype, constant=constant)
        self.feeds[tensor] = value
        return tensor, value

    def quantized(self, value, scale, zero, constant=False):
        """The tensor, and the numbers that it stands for."""
        tensor = self.graph.add_tensor(value.shape, value.dtype, constant=constant, scale=scale, zero_point=zero)
        self.feeds[tensor] = value
        return tensor, (value.astype(np.float64) - zero) * scale

    def integers(self, shape, dtype, zero, constant=False):
        limits = np.iinfo(dtype)
        return self.quantized(self.rng.integers(limits.min, limits.max + 1, shape, dtype), 3 / 256, zero, constant)

    def build(self, target, config=None):
        def choose(problem, target, method):
            default = default_choice(problem, target, method)
            choice = parse_choice(problem, default.algorithm.method, config, target) if config else default
            assert choice, f"{config} is not legal"
            return choice

        with mock.patch.object(lowering, "default_choice", choose):
            return self.graph.build(target)

    def check(self, target, *expected, config=None, tolerance=2e-5):
        workload = self.build(target, config)
        for actual, value in zip(workload.run(self.feeds), expected, strict=True):
            assert_close(actual, value, tolerance)
        return workload

    def check_with_epilogue(self, target, root, expected, **options):
        """Adds a bias, a residual and a ReLU to the root."""
        (bias, b), (residual, r) = self.tensor(expected.shape[-1], constant=True), self.tensor(*expected.shape)
        total = self.graph.add_op_elementwise_add(self.graph.add_op_elementwise_add(root, bias), residual)
        self.graph.add_op_elementwise("relu", total)
        return self.check(target, np.maximum(expected + b + r, 0), **options)


def check_conv(target, method, image, outputs, kernel=(3, 3), config=None, **window):
    bench = Bench()
    (src, x), (weights, w) = (
        bench.tensor(*image),
        bench.tensor(outputs, *kernel, image[3] // window.get("groups", 1), constant=True),
    )
    conv = bench.graph.add_op_conv2d(src, weights, **window)
    if method:
        bench.graph.force_conv2d_method(conv, method)
    return bench.check_with_epilogue(target, conv, reference.conv2d(x, w, **window), config=config)


def check_half_conv(target, method, image, outputs, kernel=(3, 3), config=None, **window):
    """Sums are float32, so only the result is rounded."""
    bench, depth = Bench(), image[3] // window.get("groups", 1)

    def halves(*shape, constant=False):
        return bench.tensor(value=bench.rng.standard_normal(shape).astype(np.float16), constant=constant)

    (src, x), (weights, w) = halves(*image), halves(outputs, *kernel, depth, constant=True)
    conv = bench.graph.add_op_conv2d(src, weights, **window)
    if method:
        bench.graph.force_conv2d_method(conv, method)
    expected = reference.conv2d(x, w.astype(np.float64), **window)
    residual, r = halves(*expected.shape)
    bench.graph.add_op_elementwise("max", bench.graph.add_op_elementwise_add(conv, residual), -1)
    return bench.check(target, np.maximum(expected + r, -1), config=config, tolerance=2**-11 + 2e-5)


def check_integer_conv(
    target, method, image, outputs, kernel=(3, 3), config=None, source=("uint8", 0), weights=("int8", 0), **window
):
    """The sums are exact. With a residual and quantised again, they are within one step."""
    bench, shape = Bench(), (outputs, *kernel, image[3] // window.get("groups", 1))
    (src, x), (filters, w) = bench.integers(image, *source), bench.integers(shape, *weights, constant=True)
    conv = bench.graph.add_op_conv2d(src, filters, **window)
    if method:
        bench.graph.force_conv2d_method(conv, method)
    bench.graph.add_output(conv)
    sums = reference.conv2d(x, w, **window)
    residual, r = bench.integers(sums.shape, *source)
    step = float(np.abs(sums + r).max() / 150)
    bench.graph.add_op_quantize(bench.graph.add_op_elementwise_add(conv, residual), step, -5)
    workload = bench.build(target, config)
    actual, quantised = workload.run(bench.feeds)
    assert_close(actual, sums, 1.2e-7)
    assert np.abs(quantised - np.clip((sums + r) / step - 5, -128, 127)).max() <= 0.501
    return workload


def check_conv_transpose(target, image, outputs, kernel, **window):
    bench = Bench()
    (src, x), (weights, w) = (
        bench.tensor(*image),
        bench.tensor(image[3], *kernel, outputs // window.get("groups", 1), constant=True),
    )
    conv = bench.graph.add_op_conv2d_transpose(src, weights, **window)
    return bench.check_with_epilogue(target, conv, reference.conv2d_transpose(x, w, **window))


def check_matmul(target, left, right, constant=True):
    bench = Bench()
    (a, x), (b, y) = bench.tensor(*left), bench.tensor(*right, constant=constant)
    return bench.check_with_epilogue(target, bench.graph.add_op_matmul(a, b), x.astype(np.float64) @ y)


def check_pool(target, image, kind, kernel, **window):
    bench = Bench()
    src, x = bench.tensor(*image)
    pool = bench.graph.add_op_pool2d(src, kind, kernel, **window)
    return bench.check_with_epilogue(target, pool, reference.pool2d(x, kind, kernel, **window))


def check_global_pool(target, image, kind):
    bench = Bench()
    src, x = bench.tensor(*image)
    expected = {"max": np.max, "average": np.mean, "sum": np.sum}[kind](x.astype(np.float64), (1, 2), keepdims=True)
    return bench.check_with_epilogue(target, bench.graph.add_op_global_pool(src, kind), expected)


def check_softmax(target, shape):
    bench = Bench()
    src, x = bench.tensor(value=(bench.rng.standard_normal(shape) * 3 + 500).astype(np.float32))
    bench.graph.add_op_softmax(src)
    powers = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return bench.check(target, powers / powers.sum(-1, keepdims=True))


def check_layer_norm(target, shape):
    bench = Bench()
    src, x = bench.tensor(value=(bench.rng.standard_normal(shape) + 30).astype(np.float32))
    (scale, g), (shift, b), x = bench.tensor(shape[-1]), bench.tensor(shape[-1]), x.astype(np.float64)
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g + b
    return bench.check_with_epilogue(target, bench.graph.add_op_layer_norm(src, scale, shift), expected)


def check_concat(target, rows, widths):
    bench = Bench()
    parts, values = zip(*(bench.tensor(rows, width) for width in widths), strict=True)
    return bench.check_with_epilogue(target, bench.graph.add_op_concat(parts), np.concatenate(values, 1))


SAME = (1, 1, 1, 1)
METHODS = ("direct", "indirect", "gemm", "winograd")


def main(target):
    """Every kind of kernel, with ragged tiles and with whole ones."""
    for method in METHODS:
        check_conv(target, method, (2, 5, 7, 5), 7, padding=SAME)
        check_conv(target, method, (1, 9, 8, 16), 20, padding=SAME)
    check_conv(
        target, "direct", (1, 9, 8, 12), 6, (2, 3), stride=(2, 1), dilation=(1, 2), padding=(0, 2, 1, 1), groups=3
    )
    check_conv(target, None, (1, 23, 37, 40), 40, padding=SAME, groups=40)
    check_conv(target, None, (1, 6, 7, 3), 6, stride=(2, 2), padding=SAME, groups=3)
    for depth in (3, 16):
        check_half_conv(target, None, (1, 5, 7, depth), 20, padding=SAME)
        check_half_conv(target, None, (1, 5, 7, depth), depth, padding=SAME, groups=depth)
        check_integer_conv(target, None, (1, 5, 7, depth), 20, source=("int8", 9), padding=SAME)
        check_integer_conv(target, None, (1, 5, 7, depth), depth, source=("int8", 9), padding=SAME, groups=depth)
    for dot, depth in [("mma", 8), ("mma_tf32", 3)] * (target == "nvidia"):
        for slices in (1, 2):
            config = gpu_config(2, 8, 16, (8, 4, slices), staged=True, dot=dot)
            check_half_conv(target, "direct", (1, 3, 7, depth), 20, (slices**2, 3), config, padding=SAME)
    check_conv_transpose(target, (1, 4, 5, 8), 6, (3, 3), stride=(2, 2), padding=SAME)
    check_matmul(target, (1, 300), (300, 10))
    check_matmul(target, (2, 5, 9), (2, 9, 7), constant=False)
    check_pool(target, (1, 7, 6, 5), "average", (3, 3), stride=(2, 2), padding=SAME)
    check_global_pool(target, (1, 19, 23, 3), "average")
    check_softmax(target, (3, 45))
    check_layer_norm(target, (3, 300))
    check_concat(target, 700, (8, 4, 12))
    print("all kernels are right on", "the CPU" if target == "cpu" else find_device().name)


if __name__ == "__main__":
    main(sys.argv[1])
