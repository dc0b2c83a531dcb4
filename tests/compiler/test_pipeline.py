"""`pipeline()` on Relax modules that did not come from our front end."""

import os
import tempfile

import numpy as np
import reference
import tvm
from oracle import assert_close
from tvm import relax, te

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.fallback import lower_fallbacks
from tvm_acl_fusion.compiler.targets import resolve

RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.standard_normal(shape, np.float32)


def run(build, target, *arrays, shapes=None, precision=None):
    builder, device = relax.BlockBuilder(), tvm.opencl() if target == "opencl" else tvm.cpu()
    shapes = shapes or [array.shape for array in arrays]
    parameters = [relax.Var("x", relax.TensorType(shape, "float32")) for shape in shapes]
    with builder.function("main", parameters):
        builder.emit_func_output(builder.emit(build(builder, *parameters)))
    target = tvm.target.Target("opencl", "llvm") if target == "opencl" else tvm.target.Target("llvm")
    cores = os.sched_getaffinity(0)
    executable = tvm.compile(builder.get(), target, relax_pipeline=acl.pipeline(target, precision=precision))
    assert os.sched_getaffinity(0) == cores
    with tempfile.TemporaryDirectory() as folder:
        executable.export_library(f"{folder}/model.so")
        exported = tvm.runtime.load_module(f"{folder}/model.so")
    tensors = [tvm.runtime.tensor(array, device) for array in arrays]
    result, again = (relax.VirtualMachine(code, device)["main"](*tensors).numpy() for code in (executable, exported))
    np.testing.assert_array_equal(result, again)
    return result, executable.as_text()


def conv(x, w):
    return reference.conv2d(x.transpose(0, 2, 3, 1), w.transpose(0, 2, 3, 1), padding=(1, 1, 1, 1)).transpose(
        0, 3, 1, 2
    )


def test_precision(target):
    x, first, second = random(1, 8, 6, 5), random(8, 8, 3, 3), random(4, 8, 3, 3)

    def build(builder, x):
        y = relax.op.nn.conv2d(x, relax.const(first), padding=1)
        return relax.op.nn.conv2d(y, relax.const(second), padding=1)

    actual, expected = run(build, target, x, precision="fp16")[0], conv(conv(x, first), second)
    assert_close(actual, expected, 1e-2)
    assert abs(actual - expected).max() > 1e-5 * abs(expected).max()


def test_constant_weights_are_packed_when_compiling(target):
    x, w, statistics = random(1, 3, 6, 5), random(8, 3, 3, 3), [random(8) ** 2 + 0.5 for _ in range(4)]

    def build(builder, x):
        y = relax.op.nn.conv2d(x, relax.const(w), padding=1)
        y = relax.op.nn.batch_norm(y, *map(relax.const, statistics), axis=1, training=False)[0]
        return relax.op.nn.adaptive_avg_pool2d(relax.op.nn.relu(y), 1)

    actual, listing = run(build, target, x)
    gamma, beta, mean, variance = (values.reshape(8, 1, 1) for values in statistics)
    normal = (conv(x, w) - mean) / np.sqrt(variance + 1e-5) * gamma + beta
    assert_close(actual, np.maximum(normal, 0).mean((2, 3), keepdims=True))
    assert "_direct_" in listing and "pack_weights" not in listing and "batch_norm" not in listing


def test_weights_that_are_parameters_are_packed_in_each_run(target):
    x, w, b = random(1, 3, 6, 5), random(8, 3, 3, 3), random(8)

    def build(builder, x, w, b):
        return relax.op.nn.conv2d(x, w, padding=1) + relax.op.reshape(b, (1, 8, 1, 1))

    actual, listing = run(build, target, x, w, b)
    assert_close(actual, conv(x, w) + b.reshape(8, 1, 1))
    assert "pack_weights" in listing


def test_free_dimensions_go_to_tvm(target):
    x = random(5, 3)
    actual, _ = run(lambda builder, x: relax.op.nn.relu(x), target, x, shapes=[(tvm.tirx.Var("n", "int64"), 3)])
    assert_close(actual, np.maximum(x, 0))


def test_indices_that_wrap_around_are_not_miscompiled(target):
    """By LLVM's loop vectoriser, or by TVM's flattening of buffers."""
    x = random(3, 4, 4)

    def wrap(data):
        return te.compute((18, 16, 4), lambda a, i, k: data[a % 3, i % 4, k % 2])

    def shift(data):
        return te.compute((4, 4), lambda g, t: data[0, t // 2 * 2 + (g // 2 + 1) % 2, t % 2 * 2 + (g % 2 + 1) % 2])

    a, i, k = np.indices((18, 16, 4))
    assert_close(run(lambda builder, x: builder.call_te(wrap, x), target, x)[0], x[a % 3, i % 4, k % 2])
    g, t = np.indices((4, 4))
    expected = x[0, t // 2 * 2 + (g // 2 + 1) % 2, t % 2 * 2 + (g % 2 + 1) % 2]
    assert_close(run(lambda builder, x: builder.call_te(shift, x), target, x)[0], expected)


def test_a_long_chain_that_tvm_fuses_gets_a_short_kernel_name(target):
    """PoCL makes a file's name of a kernel's, and aborts if that is too long."""

    def chain(builder, x):
        for _ in range(60):
            x = builder.emit(relax.op.floor(x))
        return x

    x = random(4, 5)
    np.testing.assert_array_equal(run(chain, target, x)[0], np.floor(x))


def test_the_rest_is_parallel_and_vectorised_or_bound():
    def script(target):
        builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((256, 256), "float32"))
        with builder.function("main", [x]):
            builder.emit_func_output(builder.emit(relax.op.floor(x)))
        return lower_fallbacks(builder.get(), resolve(target)).script()

    assert "T.parallel" in script("cpu") and "T.vectorized" in script("cpu")
    assert "blockIdx.x" in script("nvidia") and "threadIdx.x" in script("nvidia")
