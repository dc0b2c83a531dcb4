"""The file of records, and how compiling applies it."""

import json
import threading
from dataclasses import replace

import numpy as np
import onnx
import pytest
import tvm
from oracle import Net, assert_close, computing, lowered, oracle
from tuning.jobs import check_tuned, m0_of, one_conv, with_m0
from tvm import relax
from typer.testing import CliRunner

import tvm_acl_fusion as acl
from tvm_acl_fusion.cli.app import app
from tvm_acl_fusion.compiler import codegen
from tvm_acl_fusion.compiler.targets import resolve
from tvm_acl_fusion.frontend import import_model
from tvm_acl_fusion.records import record_file
from tvm_acl_fusion.records.record_file import Record, Status


def record(m0, ratio=0.5, status=Status.KEPT, target="cpu", device=None):
    """For `one_conv`."""
    machine = resolve(target)
    workload = lowered(one_conv()[0], target)
    problem = next(x for x in workload.groups if x.root.op.has_weights).problem(workload.graph.tensors)
    choices = record_file.text_of([with_m0(problem, machine.device_spec, m0, "indirect")], machine.device_spec)
    device = device or machine.device or machine.name
    return Record(status, machine.name, device, record_file.key_of([problem]), choices, ratio)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "r.jsonl"


def winning_m0(path, target="cpu"):
    return [m0_of(group.config) for group in lowered(one_conv()[0], target, records=path).groups if group.tuned]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_other_models_and_epilogues_share_a_record(path, target):
    record_file.append(path, [record(3, target=target)])
    net = Net(seed=1)
    x = net.input(1, 8, 9, 9)
    first, second = net.Sigmoid(net.conv(x, 8, 16, bias=False)), net.conv(x, 8, 16)
    plan = check_tuned(net.model(net.GlobalAveragePool(first), second), net.feeds, target, path)
    assert [group["config"]["m0"] for group in plan["groups"] if group["method"] == "indirect"] == [3, 3]
    assert plan["records"]["applied"] == 1


# As release 0.1.0 wrote them, for `one_conv`. Users have such files, so this text must never change.
VERSION_1 = (
    '{"version": 1, "status": "kept", "target": "haswell", "device": "haswell", "problems": [{"inputs": '
    '["float32[1, 9, 9, 8]", "float32[16, 3, 3, 8]"], "op": "conv2d", "window": {"padding": [1, 1, 1, 1]}}], '
    '"choices": [{"config": {"band": 0, "block": 1, "m0": 3, "n0": 16, "patch": 0, "plain_weights": false}, '
    '"method": "indirect"}], "ratio": 0.5, "microseconds": 12.5}\n'
    '{"version": 1, "status": "kept", "target": "mali-g710", "device": "Mali-G710 r0p0", "problems": [{"inputs": '
    '["float32[1, 9, 9, 8]", "float32[16, 3, 3, 8]"], "op": "conv2d", "window": {"padding": [1, 1, 1, 1]}}], '
    '"choices": [{"config": {"k0": 4, "m0": 3, "n0": 4, "patch": 0, "staged": false, "threads": [16, 4, 1]}, '
    '"method": "indirect"}], "ratio": 0.5, "microseconds": 12.5}\n'
)


@pytest.mark.parametrize(
    ("target", "config"), [("haswell", {"m0": 3, "n0": 16}), ("mali-g710", {"m0": 3, "n0": 4, "k0": 4})]
)
def test_a_version_1_file_is_applied(path, target, config):
    path.write_text(VERSION_1)
    (group,) = computing(check_tuned(*one_conv(), target, path))
    assert group["method"] == "indirect" and config.items() <= group["config"].items()


def test_the_fastest_record_that_stands_wins(path):
    record_file.append(path, [record(2, 0.8), record(3, 0.5), record(4, 0.6), record(5, 0.1, Status.TRIED)])
    assert winning_m0(path) == [3]
    record_file.append(path, [record(3, 0.9, Status.TRIED)])
    assert winning_m0(path) == [3]
    record_file.append(path, [record(3, None, Status.WITHDRAWN), record(4, None, Status.FAILED)])
    assert winning_m0(path) == [2]


def test_the_cache_follows_the_records(path):
    model, feeds = one_conv()

    def m0(given):
        group = computing(acl.InferenceSession(model, "cpu", None, None, given, 1).loaded(feeds).plan)[0]
        return group["tuned"] and group["config"]["m0"]

    record_file.append(path, [record(2)])
    assert (m0(None), m0(path)) == (False, 2)
    record_file.append(path, [record(3, 0.4)])
    assert (m0(path), m0(None)) == (3, False)


def test_the_pipeline_applies_records(path, monkeypatch):
    (model, feeds), generated, generate = one_conv(), [], codegen.generate
    record_file.append(path, [record(3)])
    monkeypatch.setattr(
        codegen, "generate", lambda kernel, target: generated.append(kernel) or generate(kernel, target)
    )
    built = tvm.compile(import_model(model, None)[0], "llvm", relax_pipeline=acl.pipeline("cpu", path))
    results = relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.tensor(feeds["x"]))
    assert_close(np.from_dlpack(results[0]), oracle(model, feeds)[0])
    assert [m0_of(kernel.config) for kernel in generated if kernel.label == "conv2d_indirect"] == [3]


@pytest.mark.filterwarnings("ignore::tvm_acl_fusion.RecordsWarning")
def test_commands_say_what_they_applied(path, tmp_path):
    onnx.save(one_conv()[0], model := tmp_path / "m.onnx")
    record_file.append(path, [record(3, target="mali-g710", device="Mali-G710 r0p0")])
    text = command("compile", model, "-o", tmp_path / "m.so", "--records", path)
    assert "Applied 0 record(s)" in text
    assert "made for another device: mali-g710 on Mali-G710 r0p0" in text
    text = command("compile", model, "-o", tmp_path / "m.so", "--records", path, "--target", "mali-g710")
    assert "Applied 1 record(s) to 1 of 1 groups, tuned on Mali-G710 r0p0\n" in text
    record_file.append(path, [record(3)])
    assert "Applied 1 record(s)" in command("run", model, "--records", path)
    assert computing(json.loads(command("explain", model, "--records", path, "--json")))[0]["tuned"]
    with pytest.raises(acl.InputError, match="will not write over"):
        command("compile", model, "-o", path, "--records", path)
    with pytest.raises(acl.InputError, match="compiled already"):
        command("run", tmp_path / "m.so", "--records", path)
    with pytest.raises(acl.InputError, match="needs the ONNX model"):
        command("tune", tmp_path / "m.so", "--records", path)


def test_the_tune_command_prints_the_gains(path, tmp_path):
    onnx.save(one_conv()[0], model := tmp_path / "m.onnx")
    text = command("tune", model, "--records", path, "--budget", 0.01)
    for part in ("Tuning: ", "before µs", "conv2d 1×9×9×8 by 16×3×3×8", "Whole model: ", f"The records are in {path}"):
        assert part in text


def test_records_of_another_gpu_are_not_applied(path):
    record_file.append(path, [record(3, target="opencl", device="Another GPU")])
    with pytest.warns(acl.RecordsWarning, match="made for another device .*Another GPU"):
        assert winning_m0(path, "opencl") == []


@pytest.mark.parametrize("m0", ["0", "4000", "2.5", '"3"', "true", "[3]", '3, "from_next_year": 1'])
def test_an_impossible_config_is_not_applied(path, m0):
    path.write_text(record(3).line().replace('"m0": 3', f'"m0": {m0}'))
    record_file.append(path, [record(2, 0.9)])
    assert winning_m0(path) == [2]


def test_a_line_torn_anywhere_does_no_harm(path):
    first, torn, later = record(2), replace(record(3), note="{a}").line(), record(4)
    for tail in [*(torn[:end] for end in range(len(torn))), "\0" * 99]:
        path.write_text(f"{first.line()}\n{tail}")
        assert record_file.read(path) == [first]
        record_file.append(path, [later])
        assert record_file.read(path) == [first, later]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
def test_a_file_saved_by_another_system_reads_and_grows_as_a_clean_one(path, bom, encoding, newline):
    path.write_text(VERSION_1)
    clean, later = record_file.read(path), replace(record(4), note="☃\u2028")
    assert [entry.target for entry in clean] == ["haswell", "mali-g710"]
    saved = (bom + VERSION_1.replace("\n", newline)).encode(encoding)
    torn = later.line().encode(encoding)
    for data, expected in [
        (saved, clean),
        (saved.removesuffix(newline.encode(encoding)), clean),
        (saved + saved, clean + clean),  # joined with `cat`
        (bom.encode(encoding), []),
        *((saved + torn[:end], clean) for end in (1, 2, 31, 32)),
    ]:
        path.write_bytes(data)
        assert record_file.read(path) == expected
        record_file.append(path, [later])
        record_file.append(path, [later])
        assert record_file.read(path) == [*expected, later, later]
        assert path.read_bytes().startswith(data)
    path.write_bytes(saved + "my notes".encode(encoding))
    with pytest.raises(acl.InputError, match=r"line 3 of .* is not a tuning record"):
        record_file.read(path)


def test_writers_do_not_mix_their_lines(path):
    entries = [[replace(record(2), note=f"{n} ☃\n" * 3000)] * 3 for n in range(4)]
    writers = [threading.Thread(target=lambda e=e: [record_file.append(path, e) for _ in range(10)]) for e in entries]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(entry.note for entry in record_file.read(path)) == [e[0].note for e in entries for _ in range(30)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1 + '{"version": 3}\n', r"line 3 of .*r\.jsonl has format version 3.*upgrade tvm-acl-fusion"),
        ("\nmy notes\n", "line 2 of .* is not a tuning record"),
        ('{"version": 1, "status": "kept"}\n', "not a tuning record"),
        ("[1, 2]\n", "not a tuning record"),
        (VERSION_1.replace("12.5}", "12.5,}"), "line 1 of .* is not a tuning record"),
        (VERSION_1.replace('"ratio": 0.5, ', ""), "not a tuning record"),
        *((VERSION_1.replace("0.5", ratio), "not a tuning record") for ratio in ("0", "NaN", "Infinity", '"1"')),
    ],
)
def test_other_files_are_refused_and_left_alone(path, text, cause):
    path.write_text(text)
    for use in (acl.compile, acl.tune):
        with pytest.raises(acl.InputError, match=cause):
            use(one_conv()[0], records=path)
    assert path.read_text() == text


def test_a_missing_file_is_named(path):
    with pytest.raises(acl.InputError, match=r"cannot read the records .*r\.jsonl: No such file"):
        acl.InferenceSession(one_conv()[0], records=path)
