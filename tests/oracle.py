"""Builds small ONNX models, and checks us against ONNX Runtime with its optimisations off."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.model import lower_model
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.validation.unsigned import with_unsigned_weights


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the largest finite output. NaN and infinities must be in the same places."""
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, strict=True)
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def oracle(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = with_unsigned_weights(model) or model
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def check(model, feeds, target="cpu"):
    """Asserts that every output is right, and returns the fusion plan."""
    session = acl.InferenceSession(model, target)
    for actual, expected in zip(session.run(None, feeds), oracle(model, feeds), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)
    return session.loaded(feeds).plan


def computing(plan):
    """The groups other than the transposes and slices of a CPU."""
    return [group for group in plan["groups"] if group["ops"] != ["rearrange"]]


def groups(plan):
    return [group["ops"] for group in computing(plan)]


def moved(plan):
    """The operators left to TVM that run a kernel, and our own copies, which count as transposes."""
    copies = [group | {"op": "permute_dims"} for group in plan["groups"] if group["ops"] == ["rearrange"]]
    return [x["op"] for x in sorted([*plan["unfused"], *copies], key=lambda x: x["step"]) if x["op"] != "reshape"]


class Net:
    """`net.Relu(x)` adds a node and returns its output's name. An array among the inputs becomes an initializer."""

    def __init__(self, seed=0, opset=17):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.inputs, self.initializers, self.feeds = [], [], [], {}

    def random(self, *shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def input(self, *shape, name=None, value=None, declared=None):
        name = name or ("x" if not self.inputs else f"x{len(self.inputs)}")
        self.feeds[name] = self.random(*shape) if value is None else value
        kind = helper.np_dtype_to_tensor_dtype(self.feeds[name].dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, declared or self.feeds[name].shape))
        return name

    def constant(self, value):
        self.initializers.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, name=None, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            results = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(kind, names, results, name or f"{kind}{len(self.nodes)}", **attributes))
            return results[0] if outputs == 1 else results

        return add

    def conv(self, x, inputs, outputs, kernel=3, bias=True, group=1, **attributes):
        """Padded to keep its size, with weights that keep the output's scale."""
        depth = inputs // group
        weights = self.random(outputs, depth, kernel, kernel, scale=(depth * kernel * kernel) ** -0.5)
        attributes.setdefault("pads", [kernel // 2] * 4)
        return self.Conv(x, weights, *[self.random(outputs)] * bias, group=group, **attributes)

    def batch_norm(self, x, channels):
        return self.BatchNormalization(x, *(self.random(channels) for _ in range(3)), self.random(channels) ** 2 + 0.2)

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes, "test", self.inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.initializers
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        return onnx.shape_inference.infer_shapes(model)

    def check(self, *outputs, target="cpu"):
        return check(self.model(*outputs), self.feeds, target)


def residual_block(seed=0, size=9, declared=None):
    """A small model with each common kind of layer, and inputs for it."""
    net = Net(seed)
    x = net.Relu(net.conv(net.input(1, 3, size, size, declared=declared), 3, 8))
    y = net.Relu(net.Add(net.batch_norm(net.conv(x, 8, 8), 8), x))
    return net.model(net.Gemm(net.Flatten(net.GlobalAveragePool(y)), net.random(8, 5), net.random(5))), net.feeds


def inverted_residual(size, has_second_reader=False):
    net = Net()
    x = net.conv(net.input(1, 3, size, size), 3, 16, 1)
    expanded = net.Relu(net.conv(x, 16, 96, 1))
    y = net.Add(net.conv(net.Relu(net.conv(expanded, 96, 96, group=96)), 96, 16, 1), x)
    return net.model(y, *[net.GlobalMaxPool(expanded)] * has_second_reader), net.feeds


def run_python(code, cwd=None, **environment):
    """Runs code in a fresh process that can import these helpers, and returns what it printed."""
    environment = os.environ | {"PYTHONPATH": os.path.dirname(__file__)} | environment
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def lowered(model, target="cpu", precision=None, records=None):
    """The model's workload."""
    return lower_model(model, None, resolve_options(target, precision=precision, records=records))[0].regions[0]
