"""Blocks of layers, compiled with every fusion that is legal. As a program, it checks some on the first device."""

import sys
from dataclasses import dataclass, replace
from unittest import mock

from oracle import Net, assert_close, oracle
from quantizing import quantized

import tvm_acl_fusion as acl
from tvm_acl_fusion.compiler.model import compile_model
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.records.database import BestConfigs
from tvm_acl_fusion.schedules.algorithms.chains import gpu_cost_model
from tvm_acl_fusion.schedules.cpu import backend

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "int8": 3e-2}
WINDOW = {"kernel": 3, "strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4}


@dataclass(frozen=True)
class EveryLink(BestConfigs):
    fused: bool = True

    def link(self, producer, consumer):
        return self.fused


def on_cpu(model, precision="fp32", cache_bytes=1 << 15, fused=True):
    """With threads. A smaller cache gives lower bands."""
    options = replace(resolve_options("cpu", precision=precision), best_configs=EveryLink(fused=fused))
    spec = options.machine.device_spec
    machine = replace(options.machine, device_spec=replace(spec, core=replace(spec.core, l2_bytes=cache_bytes)))
    with mock.patch.object(backend, "_PARALLEL_CYCLES", 0):
        return compile_model(model, {}, replace(options, machine=machine))


def on_gpu(model, precision="fp32", tile=(4, 4, 16), target="nvidia"):
    """`tile` is a work-group's height, width and channels. With too few channels for any panel, it takes them all."""
    options = replace(resolve_options(target, precision=precision), best_configs=EveryLink())

    def tiles(layers):
        channels = gpu_cost_model.image_shape(layers)[3]
        return [(*tile[:2], min(tile[2], channels)), (*tile[:2], channels)]

    def first_that_fits(run, target, best=gpu_cost_model._best.__wrapped__):
        for own in tiles(run.layers) if len(run.layers) > 1 else [None]:
            with mock.patch.object(gpu_cost_model, "_tiles", return_value=[own]):
                if found := best(run, target):
                    return found
        return None

    with mock.patch.object(gpu_cost_model, "_best", first_that_fits):
        return compile_model(model, {}, options)


def in_precision(model, precision):
    """The model, and the precision to compile it with."""
    return (quantized(model, "qdq"), None) if precision == "int8" else (model, precision)


def decisions(plan, kind):
    return [x for group in plan["groups"] for x in group["fusions"] if x["kind"] == kind]


def kernels(plan):
    """The labels of those that each run launches, but for copies."""
    names = [x["name"] for group in plan["groups"] for x in group["kernels"] if x["stage"] == "run"]
    return [name.rpartition("_")[0] for name in dict.fromkeys(names) if not name.startswith("rearrange")]


def squeeze_excite(net, x, channels, squeezed=4):
    gate = net.conv(net.Relu(net.conv(net.GlobalAveragePool(x), channels, squeezed, 1)), squeezed, channels, 1)
    return net.Mul(x, net.Sigmoid(gate))


def block(layers, size, declared=None):
    """Starts and ends with a pointwise conv. Each layer is (kind, window, width)."""
    net, channels = Net(), 8
    x = net.conv(net.input(*size[:1], channels, *size[1:], declared=declared), channels, channels, 1)
    x, outputs = net.Relu(x), []
    for nth, (kind, window, width) in enumerate(layers):
        reach = [(window["kernel"] - 1) * dilation for dilation in window["dilations"]]
        pads = [max(pad, (reach[axis % 2] + 1) // 2) for axis, pad in enumerate(window["pads"])]
        if kind == "pointwise":
            x, channels = net.conv(x, channels, 4 * width + (width == 1), 1), 4 * width + (width == 1)
        elif kind == "mlp":
            rows = net.LayerNormalization(
                net.Transpose(x, perm=[0, 2, 3, 1]), net.random(channels), net.random(channels)
            )
            x = net.Transpose(net.MatMul(rows, net.random(channels, channels, scale=0.3)), perm=[0, 3, 1, 2])
        elif kind == "gate":
            x = net.conv(squeeze_excite(net, x, channels, width), channels, channels, 1)
        elif kind in ("max", "average"):
            pads = [min(pad, window["kernel"] - 1) for pad in pads]
            settings = {"kernel_shape": [window["kernel"]] * 2, "strides": window["strides"], "pads": pads}
            x = (
                net.MaxPool(x, **settings)
                if kind == "max"
                else net.AveragePool(x, **settings, count_include_pad=width % 2)
            )
        else:
            group = channels if kind == "depthwise" else 1
            x = net.Relu(net.conv(x, channels, channels, **window | {"pads": pads}, group=group))
        outputs += [x] * (width == 9 and nth > 0)  # a second reader
    return net.model(net.conv(x, channels, 12, 1), *outputs), net.feeds


def check(compiled, model, feeds, precision="fp32", **settings):
    results = acl.InferenceSession(compiled, **settings).run(None, feeds)
    for actual, expected in zip(results, oracle(model, feeds), strict=True):
        assert_close(actual, expected, TOLERANCES[precision])
    return results


def dense_block(size=(2, 5, 7), declared=None):
    """Each layer reads a concat of all before it, and the result is shuffled into pixels."""
    net = Net()
    parts = [net.MaxPool(net.input(size[0], 16, *size[1:], declared=declared), kernel_shape=[1, 2], pads=[0, 0, 0, 1])]
    for channels in (16, 24, 32):
        x = net.Relu(net.batch_norm(net.Concat(*parts, axis=1), channels))
        parts.append(net.conv(x, channels, 8, 3 if channels == 24 else 1))
    x = net.conv(net.Concat(*parts, axis=1), 40, 12, 1)
    return net.model(net.DepthToSpace(x, blocksize=2, mode="CRD")), net.feeds


if __name__ == "__main__":
    strided = WINDOW | {"strides": [2, 1], "pads": [2, 1, 0, 3]}
    mixed = [("depthwise", strided, 1), ("gate", WINDOW, 4), ("max", WINDOW, 1)]
    for precision, (model, feeds) in [
        ("fp32", block([("pointwise", WINDOW, 5), *mixed], (2, 5, 6))),
        ("int8", block([("conv", strided, 1), ("average", WINDOW, 1)], (1, 5, 3))),
        ("fp16", block(mixed[:2], (1, 3, 3))),
        ("fp32", block([("depthwise", WINDOW, 1), ("mlp", WINDOW, 1), mixed[0]], (1, 3, 5))),
        ("fp32", dense_block((1, 3, 3))),
    ]:
        model, setting = in_precision(model, precision)
        check(compiled := on_gpu(model, setting, (2, 4, 16), sys.argv[1]), model, feeds, precision)
    print("all blocks are right on", acl.InferenceSession(compiled).device.device_name)
