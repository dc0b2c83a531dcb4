"""One compiled file serves every size of a model's free dimensions."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tvm_ffi
from free.models import MODELS, check_feeds, feeds_for, from_file, image, model_of
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import Net, assert_close, groups, oracle, residual_block
from quantizing import quantized
from tvm import tirx

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler import objects, tir_passes
from tvm_acl_fusion.hardware import features

SIDES = st.integers(1, 9) | st.integers(1, 40)


def for_all_sizes(check):
    given_sizes = given(st.integers(1, 3), SIDES, SIDES)(example(1, 1, 1)(check))
    settings(max_examples=30)(given_sizes)()


@pytest.mark.parametrize("name", MODELS)
def test_every_size_is_right_or_refused_as_in_onnx_runtime(name, target):
    model = model_of(name)
    session = from_file(model, target, typical_shapes={"x": [1, None, 12, 20]})

    def check(batch, height, width):
        feeds = feeds_for(session, batch, height, width)
        try:
            oracle(model, feeds)
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument:
            with pytest.raises(acl.InputError):
                session.run(None, feeds)
        else:
            check_feeds(session, model, feeds)

    for_all_sizes(check)


def test_winograd_takes_every_size(target):
    net = Net()
    x = image(net, 64)
    model = net.model(net.Relu(net.Add(net.conv(x, 64, 64), x)))
    compiled = acl.compile(model, target, typical_shapes={"x": [1, 64, 56, 56]})
    assert target != "cpu" or "winograd" in [group["method"] for group in compiled.plan["groups"]]
    session = acl.InferenceSession(compiled)
    for_all_sizes(lambda batch, height, width: check_feeds(session, model, feeds_for(session, batch, height, width)))


def mobile_block(declared):
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 8, 8, declared=declared), 3, 16, strides=[2, 2]))
    y = net.conv(net.Relu(net.conv(net.Relu(net.conv(x, 16, 24)), 24, 24, group=24)), 24, 16, 1)
    y = net.MaxPool(net.Add(x, y), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    return net.model(y, net.Gemm(net.Flatten(net.GlobalAveragePool(y)), net.random(16, 10)))


def test_integers_give_what_a_fixed_build_gives(target):
    model = with_free_dimensions(quantized(mobile_block(None)))
    compiled = acl.compile(model, target)
    session = acl.InferenceSession(compiled)
    for size in [(1, 5, 6), (2, 13, 22)]:
        feeds = feeds_for(session, *size)
        fixed = acl.InferenceSession(model, target, {"x": feeds["x"].shape})
        assert groups(compiled.plan) == groups(fixed.loaded(feeds).plan)
        for actual, expected in zip(session.run(None, feeds), fixed.run(None, feeds), strict=True):
            np.testing.assert_array_equal(actual, expected)
    steps = [float(x.float_data[0] if x.float_data else np.frombuffer(x.raw_data, "f4")[0]) for x in scales(model)]

    def check(batch, height, width):
        feeds = feeds_for(session, batch, height, width)
        for actual, expected, step in zip(session.run(None, feeds), oracle(model, feeds), steps, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=2.01 * step)

    for_all_sizes(check)


def test_integer_convs_with_same_padding_stay_integer(target):
    net = Net()
    x = net.conv(net.input(1, 3, 8, 8), 3, 16)
    model = quantized(net.model(net.Conv(x, net.random(8, 16, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")))
    compiled = acl.compile(with_free_dimensions(model), target)
    assert all(group["config"]["dot"] for group in compiled.plan["groups"] if "conv2d" in group["ops"])
    session = acl.InferenceSession(compiled)
    for size in [(1, 1, 2), (2, 13, 22)]:
        check_feeds(session, model, feeds_for(session, *size), 0.02)


def with_free_dimensions(model):
    for axis, name in {0: "n", 2: "h", 3: "w"}.items():
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return model


def scales(model):
    """Of the outputs."""
    producers = {node.output[0]: node for node in model.graph.node}
    initializers = {x.name: x for x in model.graph.initializer}
    return [initializers[producers[output.name].input[1]] for output in model.graph.output]


@pytest.mark.parametrize(
    ("target", "precision", "tolerance"), [("cpu", "fp16", 1e-2), ("opencl", "fp16", 1e-2), ("cpu", "bf16", 5e-2)]
)
def test_16_bit_floats(target, precision, tolerance):
    if precision == "bf16" and not {"avx512bf16", "bf16"} & features.supported():
        pytest.skip("this CPU has no bf16 dot product")
    model = mobile_block(["n", 3, "h", "w"])
    session = from_file(model, target, precision=precision)
    for_all_sizes(lambda n, height, width: check_feeds(session, model, feeds_for(session, n, height, width), tolerance))


def test_free_dimensions_fuse_as_fixed_ones_do(target):
    model = model_of("convs")
    free, fixed = (acl.compile(model, target, shapes).plan for shapes in (None, {"x": [1, 3, 224, 224]}))
    assert groups(free) == groups(fixed)


def test_accumulators_take_a_tile_of_memory(target, monkeypatch):
    sizes, lower = [], tir_passes._lower_blocks

    def record(function):
        function = lower(function)
        tvm_ffi.structural_walk(function.body, (tirx.AllocBuffer, lambda x: sizes.extend(x.buffer.shape)))
        return function

    monkeypatch.setenv("TVM_ACL_FUSION_CACHE", "/dev/null/none")
    monkeypatch.setattr(objects, "_MAX_WORKERS", 0)
    monkeypatch.setattr(tir_passes, "_lower_blocks", record)
    acl.compile(model_of("doubled_reductions"), target)
    assert 0 < max(int(size) for size in sizes if isinstance(size, tirx.IntImm)) <= 4096
    assert all(isinstance(size, tirx.IntImm) or "Select" not in str(size) for size in sizes)


def test_shapes_fix_some_dimensions(target):
    model, _ = residual_block(declared=["N", 3, "H", None])
    session = acl.InferenceSession(model, target, {"x": [2, None, -1, None]})
    assert session.get_inputs()[0].shape == (2, 3, "H", None)
    first, second = (feeds_for(session, 2, *size) for size in [(4, 5), (7, 2)])
    check_feeds(session, model, first)
    check_feeds(session, model, second)
    assert session.loaded(first) is session.loaded(second)
    with pytest.raises(acl.InputError, match=r"must have the shape \(2, 3, H, \?\)"):
        session.run(None, feeds_for(session, 1, 4, 5))


def test_results_outlive_later_runs_and_may_be_written_in_place(target):
    model = model_of("heads")
    session = from_file(model, target)
    small, large = feeds_for(session, 1, 3, 4), feeds_for(session, 2, 9, 9)
    (first,), (expected,) = session.run(None, small), oracle(model, large)
    out = np.empty_like(expected)
    session.run(None, large, out=[out])
    assert_close(first, oracle(model, small)[0])
    assert_close(out, expected)
    with pytest.raises(acl.InputError, match="shape"):
        session.run(None, small, out=[out])


def test_an_empty_batch(target):
    model = model_of("depthwise")
    feeds = feeds_for(session := acl.InferenceSession(model, target), 0, 6, 4)
    assert [y.shape for y in session.run(None, feeds)] == [(0, 20, 6, 4), (0, 40, 3, 2)]
    with pytest.raises(acl.InputError, match="'x' is empty"):
        from_file(model, target).run(None, feeds)


@pytest.mark.parametrize("gpu", ["mali", "nvidia"])
def test_oclgrind_reports_nothing(gpu, tmp_path):
    log, tests = tmp_path / "log", Path(__file__).parents[1]
    command = ["oclgrind", "--data-races", "--check-api", "--local-mem-size", str(48 << 10), "--log", log]
    command += [sys.executable, "-m", "free.models", gpu]
    done = subprocess.run(command, cwd=tests, capture_output=True, text=True, timeout=400)
    assert log.read_text() == ""
    assert done.stdout == "all models are right on Oclgrind Simulator\n", done.stderr


def test_models_whose_dimensions_have_the_same_names_compile_in_one_process(target):
    for seed in range(2):
        net = Net(seed=seed)
        y = net.conv(image(net, 8), 8, 8)
        model = net.model(
            y, net.GlobalAveragePool(net.Sin(y)), net.Gemm(net.Flatten(net.GlobalAveragePool(y)), net.random(8, 4))
        )
        session = acl.InferenceSession(model, target, typical_shapes={"x": [1, 8, 14, 14]})
        check_feeds(session, model, feeds_for(session, 2, 9, 11))
