"""`quantize` and `compare`, on a network with one layer that is sensitive on purpose."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic
from oracle import Net, oracle
from quantizing import halved, quantized

import tvm_acl_fusion as acl

INPUTS = np.random.default_rng(3).standard_normal((6, 3, 8, 8)).astype("float32")


def network():
    net = Net()
    x = net.Relu(net.conv(net.Relu(net.conv(net.input(1, 3, 8, 8), 3, 16)), 16, 16))
    return net.model(net.Gemm(net.Flatten(net.conv(net.conv(x, 16, 16, 1), 16, 4)), net.random(256, 10)))


def test_the_quantised_model_runs_in_integers_and_the_figures_are_right(tmp_path):
    model = network()
    before, int8 = model.SerializeToString(), acl.quantize(model, INPUTS, tmp_path / "int8.onnx")
    assert model.SerializeToString() == before and onnx.load(tmp_path / "int8.onnx") == int8
    assert [x["weights_dtype"] for x in acl.compile(int8).plan["groups"] if x["weights_dtype"]] == ["int8"] * 5
    result = acl.compare(model, INPUTS, int8)
    x, y = (np.concatenate([oracle(m, {"x": one[None]})[0] for one in INPUTS]).astype(float) for m in (int8, model))
    (output,) = result.outputs
    assert result.inputs == 6 and output.top1 == np.mean(x.argmax(1) == y.argmax(1))
    assert output.snr_db == pytest.approx(10 * np.log10(np.sum(y**2) / np.sum((x - y) ** 2)), abs=0.5)
    assert output.cosine == pytest.approx(np.sum(x * y) / np.linalg.norm(x) / np.linalg.norm(y), abs=1e-4)
    assert 25 < output.worst_snr_db <= output.snr_db and sum(x.share for x in result.layers) == pytest.approx(1)


@pytest.mark.parametrize("opset", [11, 17])
def test_int8_blames_the_sensitive_layer_and_keeping_it_restores_the_accuracy(opset):
    model = outlier(opset)
    model.ir_version = 6
    result = acl.compare(model, INPUTS, acl.quantize(model, INPUTS))
    assert result.outputs[0].snr_db < 15 and result.layers[0].name == "sensitive"
    kept = acl.compare(model, INPUTS, acl.quantize(model, INPUTS, keep_fp32=["sensitive"]))
    assert kept.outputs[0].snr_db > 25 and "sensitive" not in [x.name for x in kept.layers]


def overflowing():
    """The second conv's result is past the range of float16, though no constant is."""
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 8, 8), 3, 16, name="first"))
    x = net.Relu(net.Conv(x, net.random(16, 16, 3, 3, scale=1e4), pads=[1] * 4, name="sensitive"))
    return net.model(net.Conv(x, net.random(8, 16, 1, 1, scale=1e-3), name="third"))


def test_fp16_blames_the_sensitive_layer_and_keeping_it_restores_the_accuracy(target):
    result = acl.compare(overflowing(), INPUTS, precision="fp16", target=target)
    assert result.outputs[0].snr_db < 0 and (result.layers[0].name, result.layers[0].share) == ("sensitive", 1)
    kept = acl.compare(overflowing(), INPUTS, precision="fp16", keep_fp32="sensitive", target=target)
    assert 55 < kept.outputs[0].snr_db < 100


def outlier(opset=17):
    """One channel of the second conv is large, and nothing uses it."""
    net = Net(opset=opset)
    x = net.Relu(net.conv(net.input(1, 3, 8, 8), 3, 16, name="first"))
    x = net.Conv(x, net.random(16, 16, 3, 3, scale=0.1), np.float32([300] + [0] * 15), name="sensitive")
    weights = net.random(8, 16, 1, 1) * (np.arange(16) > 0)[:, None, None]
    return net.model(net.Conv(net.MaxPool(net.Relu(x), kernel_shape=[2, 2]), weights, name="third"))


@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
def test_files_from_onnx_runtimes_own_quantiser_are_ranked(form, tmp_path):
    quantize_dynamic(outlier(), tmp_path / "int8.onnx")
    int8 = tmp_path / "int8.onnx" if form == "dynamic" else quantized(outlier(), form)
    worst = acl.compare(outlier(), INPUTS, int8).layers[0]
    assert (worst.name, worst.operator) == ("sensitive", "Conv") and worst.share > 0.9


def test_the_commands(tmp_path):
    onnx.save(outlier(), tmp_path / "model.onnx")
    np.save(tmp_path / "inputs.npy", INPUTS.astype(float))

    def run(line):
        command = [sys.executable, "-m", "tvm_acl_fusion", *line.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    done = run("quantize model.onnx --calibration inputs.npy -o int8.onnx")
    assert not done.stderr
    lines = run(done.stdout.splitlines()[-1].split(maxsplit=1)[1]).stdout.splitlines()
    first = next(i for i, line in enumerate(lines) if "noise share" in line) + 2
    assert lines[0] == "Against fp32, over 6 input(s):" and lines[first].endswith("sensitive")


def test_refusals(tmp_path):
    model, path = outlier(), tmp_path / "model.onnx"
    onnx.save(model, path)
    for call, cause in [
        (lambda: acl.quantize(quantized(outlier()), INPUTS), "quantised already"),
        (lambda: acl.quantize(halved(outlier()), INPUTS), "float16"),
        (lambda: acl.quantize(path, INPUTS, path), "will not write over"),
        (lambda: acl.quantize(model, [INPUTS, INPUTS[..., 1:]], path), "input 1: .* has the shape"),
        (lambda: acl.quantize(model, INPUTS, keep_fp32=["sensitiv"]), "did you mean 'sensitive'"),
        (lambda: acl.compile(model, precision="fp16", keep_fp32=["sensitiv"]), "did you mean 'sensitive'"),
        (lambda: acl.InferenceSession(acl.compile(model), keep_fp32=["first"]), "compiled already"),
        (lambda: acl.compare(model, INPUTS), "either a quantised model or a precision"),
        (lambda: acl.compare(model, INPUTS, network()), "same inputs and outputs"),
    ]:
        with pytest.raises(acl.InputError, match=cause):
            call()
    assert onnx.load(path) == model
