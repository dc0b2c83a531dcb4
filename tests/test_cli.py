import io
import json
import re
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from oracle import Net, assert_close, computing, oracle, residual_block, run_python
from rpc.servers import Server

import tvm_acl_fusion as acl
from tvm_acl_fusion import cli
from tvm_acl_fusion.api.npz import read_inputs
from tvm_acl_fusion.compiler.targets import resolve

AWKWARD = '</title>[bold]"a/b.c"\x1b[2J */ 層'


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds model.onnx. Returns what it exited with, and what it printed."""
    monkeypatch.chdir(tmp_path)
    onnx.save(residual_block()[0], "model.onnx")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tvm-acl-fusion", *line.split()])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, capsys.readouterr().out

    return run


def test_compile_then_run(command, target):
    model, feeds = residual_block(declared=["N", 3, "H", "W"])
    onnx.save(model, "free.onnx")
    np.savez("in.npz", **feeds)
    assert command(f"compile free.onnx -o model.so --target {target} --shape x:1x3x9x9")[0] == 0
    code, printed = command("run model.so --inputs in.npz --outputs out.npz --check --against free.onnx")
    assert code == 0 and "matches ONNX Runtime" in printed and "Latency" in printed
    assert_close(np.load("out.npz")[model.graph.output[0].name], oracle(model, feeds)[0])
    assert json.loads(command("explain model.so --json")[1])["groups"]


def test_one_file_runs_every_size_here_and_over_rpc(command, target):
    model, _ = residual_block(declared=["N", 3, "H", "W"])
    onnx.save(model, "free.onnx")
    options = "--shape x:2x3x-1x-1 --typical-shape x:2x3x12x10"
    assert command(f"compile free.onnx -o model.so --target {target} {options}")[0] == 0
    assert command("run model.so --check --against free.onnx --profile")[0] == 0
    assert json.loads(command("explain model.so --json")[1])["groups"] and command("explain free.onnx")[0] == 0
    np.savez("in.npz", x=(x := Net().random(2, 3, 5, 17)))
    with Server() as server:
        for where in ("", f"--rpc {server.address}"):
            assert command(f"run model.so --inputs in.npz --outputs out.npz --profile {where}")[0] == 0
            assert_close(np.load("out.npz")[model.graph.output[0].name], oracle(model, {"x": x})[0])


def test_the_check_takes_its_limit_from_the_precision(command):
    assert command("compile model.onnx -o model.so --precision fp16")[0] == 0
    assert (
        "in fp16" in command("explain model.so")[1] and "in fp16" in command("explain model.onnx --precision fp16")[1]
    )
    for line in ("run model.so --against model.onnx", "run model.onnx --check --precision fp16"):
        code, printed = command(line)
        assert code == 0 and "limit 1.0e-02" in printed


def test_check_fails_on_a_mismatch(command):
    onnx.save(residual_block(seed=1)[0], "other.onnx")
    code, printed = command("run model.onnx --check --against other.onnx")
    assert code == 1 and "DIFFERS" in printed


def test_the_profile_uses_the_ids_of_explain(command, target):
    plan = json.loads(command(f"explain model.onnx --json --target {target}")[1])
    ids = [kernel["name"] for group in plan["groups"] for kernel in group["kernels"] if kernel["stage"] == "run"]
    ids = list(dict.fromkeys(ids))  # a chain is a kernel of each of its groups
    code, printed = command(f"run model.onnx --profile --target {target}")
    with open("model.trace.json") as file:
        events = json.load(file)["traceEvents"]
    assert code == 0 and "GFLOP/s" in printed and all(name in printed for name in ids)
    assert [event["name"] for event in events] == ids
    assert events[0]["args"]["flops"] == 2 * 9 * 9 * 8 * 27 and all(event["dur"] > 0 for event in events)
    rows = [line.split() for line in printed.splitlines() if line.startswith(tuple(ids))]
    assert [float(row[2]) for row in rows] == sorted((float(row[2]) for row in rows), reverse=True)
    for name, steps, *_ in rows:
        assert steps == ",".join(str(x["step"]) for x in plan["groups"] if name in [y["name"] for y in x["kernels"]])
    assert any(line.startswith("conv2d ") for line in printed.split("operator")[-1].splitlines())


def test_explain_fits_80_columns_and_draws_arrows(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert max(map(len, command("explain model.onnx --svg a.svg")[1].splitlines())) <= 80
    edges = ElementTree.parse("a.svg").findall(".//{*}g[@class='edge']")
    assert edges and all(edge.find("{*}polygon") is not None for edge in edges)


def test_a_check_times_onnx_runtime_too(command):
    assert re.search(r"ONNX Runtime: [\d.]+ ms on 1 CPU thread.*×", command("run model.onnx --check --threads 1")[1])


def test_explain_keeps_names_as_text(command):
    net = Net()
    onnx.save(net.model(net.Cos(net.Relu(net.conv(net.input(1, 3, 4, 4), 3, 4, name=AWKWARD)), name=AWKWARD)), "a.onnx")
    plan = json.loads(command("explain a.onnx --json --svg a.svg")[1])
    (group,) = computing(plan)
    assert group["ops"] == ["conv2d", "add", "relu"] and group["nodes"] == [AWKWARD, "Relu1"]
    assert group["method"] == "direct" and group["config"]["m0"] and group["memory"] and not group["tuned"]
    assert {"op": "cos", "reason": "no fused kernel computes it"}.items() <= plan["unfused"][-1].items()
    shown = AWKWARD.replace("\x1b", r"\x1b")
    tooltips = [
        link.get("{http://www.w3.org/1999/xlink}title") for link in ElementTree.parse("a.svg").iterfind(".//{*}a")
    ]
    assert sum(shown in tooltip for tooltip in tooltips) >= 2
    assert command("explain a.onnx")[1].count(shown) >= 2
    source = command("explain a.onnx --source --target mali-g710")[1]
    assert "__kernel void conv2d_direct" in source and "a/b.c" not in source


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.onnx", "No such file"),
        ("run text.txt", "not an ONNX model"),
        ("compile half.onnx -o x.so", "truncated"),
        ("compile model.onnx -o x.so --target cuda", "unknown target 'cuda'"),
        ("compile model.onnx -o nowhere/x.so", "folder does not exist"),
        ("compile model.onnx -o model.onnx", "will not write over"),
        ("compile model.onnx -o x.so --shape 1x3", "NAME:1x3x224x224"),
        ("compile model.onnx -o x.so --shape x:1x3x9x9 --shape x:1x3x8x8", "given twice for the input 'x'"),
        ("run model.onnx --shape x:1x3x9x9 --shape x:1x3x9x9", "given twice"),
        ("explain model.onnx --shape x:1x3x9x9 --shape x:1x3x9x9", "given twice"),
        ("tune model.onnx --records r.jsonl --shape x:1x3x9x9 --shape x:1x3x9x9", "given twice"),
        ("run model.onnx --inputs missing.npz", "No such file"),
        ("run model.onnx --inputs text.txt", "not an .npz file"),
        ("run model.onnx --inputs wrong.npz", "'x' is missing"),
        ("run model.onnx --threads 0", "threads must be"),
    ],
)
def test_bad_input_gets_one_line(command, tmp_path, line, message):
    (tmp_path / "text.txt").write_text("hello")
    (tmp_path / "half.onnx").write_bytes((tmp_path / "model.onnx").read_bytes()[:900])
    np.savez("wrong.npz", y=0)
    code, _ = command(line)
    assert code.startswith("error: ") and message in code and "\n" not in code


def test_a_big_endian_npz_reads_as_a_clean_one(command):
    model, feeds = residual_block()
    np.savez("in.npz", x=feeds["x"].astype(">f4"))
    with Server() as server:
        for where in ("", f"--rpc {server.address}"):
            code, printed = command(f"run model.onnx --inputs in.npz --outputs out.npz --check {where}")
            assert code == 0 and "matches ONNX Runtime" in printed
            assert_close(np.load("out.npz")[model.graph.output[0].name], oracle(model, feeds)[0])


def npz(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def zipped(member):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", member)
    return file.getvalue()


def test_a_corrupt_npz_gets_one_line(command, tmp_path):
    x = np.arange(9000, dtype=np.float32)
    plain, packed = npz(x=x), npz(np.savez_compressed, x=x)
    member = zipfile.ZipFile(io.BytesIO(plain)).read("x.npy")
    for data, cause in [
        (b"", "not an .npz file"),
        (plain[:-30], "truncated"),
        (plain[:900] + b"\xff" + plain[901:], "Bad CRC"),
        (packed[:55] + b"\xff" * 9 + packed[64:], "decompressing"),
        (plain.replace(b"(9000,)", b"(1000,)"), "more data than its header declares"),
        (zipped(member.replace(b"(9000,)", b"(9000, ")), "in.npz"),
        (zipped(member.replace(b"(9000,), }" + b" " * 14, b"(900000000000000000,), }")), "allocate"),
        (zipped(member[:-4]), "EOF"),
        (zipped(b"some text"), "magic string"),
        (npz(x=np.array([{}])), "Object arrays"),
    ]:
        (tmp_path / "in.npz").write_bytes(data)
        code, _ = command("run model.onnx --inputs in.npz")
        assert code.startswith("error: cannot read in.npz: ") and cause in code and "\n" not in code


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_damaged_byte_of_an_npz_changes_its_values(save, tmp_path):
    x, refused = np.arange(6, dtype=np.float32), 0
    data = npz(save, x=x)
    for at in range(len(data)):
        for bits in (0x01, 0xFF):
            (tmp_path / "in.npz").write_bytes(data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :])
            try:
                arrays = read_inputs(tmp_path / "in.npz")
            except acl.InputError:
                refused += 1
            else:
                assert {name: y.tolist() for name, y in arrays.items()} in ({"x": x.tolist()}, {})
    assert refused > len(data)


def test_devices(command):
    printed = command("devices")[1]
    assert "Portable Computing Language" in printed and resolve("cpu").name in printed


def test_version(command):
    code, printed = command("--version")
    assert code == 0 and re.fullmatch(r"tvm-acl-fusion [\d.]+, on apache-tvm \S+\n", printed)


def test_help_loads_no_tvm():
    code = """
        import contextlib, sys
        from tvm_acl_fusion import cli
        sys.argv[1:] = ["--help"]
        with contextlib.suppress(SystemExit):
            cli.main()
        assert not {"tvm", "onnx", "numpy"} & set(sys.modules)
    """
    assert "explain" in run_python(code)


def test_the_demo():
    done = subprocess.run([sys.executable, "-m", "tvm_acl_fusion", "demo"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "conv2d → add → add → relu" in done.stdout and "matches ONNX Runtime" in done.stdout
