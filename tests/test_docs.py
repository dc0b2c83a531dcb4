"""Runs the manual's examples, each page's in order and in one folder, with a small model and on this machine.

Only the ports and the tuner's budget and space are changed. What `NOT_RUN` matches is checked as far as it can be.
"""

import contextlib
import importlib.util
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import psutil
import pytest
from oracle import Net
from PIL import Image
from rpc.servers import COMMAND, free_port, wait_for
from tuning.jobs import first_of_each_method
from typer.testing import CliRunner

import tvm_acl_fusion as acl
from tvm_acl_fusion.cli.app import app
from tvm_acl_fusion.compiler.options import resolve_options
from tvm_acl_fusion.frontend import import_model
from tvm_acl_fusion.rpc.address import Address
from tvm_acl_fusion.rpc.tracker import query_tracker
from tvm_acl_fusion.schedules.ops import Conv, TensorInfo, Window
from tvm_acl_fusion.schedules.ops.kernel import Problem

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
NOT_RUN = {
    "installs": r"sudo apt |pip install ",
    "is a script, which installs, downloads or benchmarks": r"(python )?scripts/",
    "only opens a tunnel": r"ssh -N ",
}


def small_classifier():
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 224, 224, name="input"), 3, 8, strides=[16, 16]))
    return net.model(net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.random(8, 1000))), net.feeds["input"]


def made_quick_and_local(text):
    named, free = sorted(set(re.findall(r"\b9[01]9\d\b", text))), set()
    while len(free) < len(named):
        free.add(free_port())
    ports = dict(zip(named, sorted(free), strict=True))
    text = re.sub(r"\b9[01]9\d\b", lambda port: str(ports[port[0]]), text)
    return re.sub(r"(budget[ =])\d+", r"\g<1>0.01", text)


def check_what_it_names(line):
    """Its extras, its script and that script's options exist."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"\.\[(\w+)\]", line)) <= set(extras)
    if script := re.search(r"scripts/\S+", line):
        source = (ROOT / script[0]).read_text()
        assert [option for option in re.findall(r"(?<= )--[\w-]+", line) if f'"{option}"' not in source] == [], line


class Shell(contextlib.ExitStack):
    """This machine is the laptop and every board. Leaving it stops what still runs."""

    joined = 0

    def run(self, block):
        for line in block.replace("\\\n", " ").splitlines():
            line = re.sub(r"^(board|laptop)\$ +| +#.*", "", line)
            if any(re.match(pattern, line) for pattern in NOT_RUN.values()):
                check_what_it_names(line)
            elif line:
                self._run_line(re.sub(r"ssh [^|]*?@\w+ | &$", "", line))

    def _run_line(self, line):
        if export := re.fullmatch(r"export (\w+)=\$\((.*)\)", line):
            self.enter_context(mock.patch.dict(os.environ, {export[1]: self._run(shlex.split(export[2])).strip()}))
        else:
            piped = None
            for command in line.split(" | "):
                piped = self._run(shlex.split(command), piped)

    def _run(self, words, stdin=None):
        program, *arguments = words
        if program == "python" and arguments[:2] == ["-m", "tvm.exec.rpc_tracker"]:
            return self._start([sys.executable, *arguments])
        assert Path(program).name == "tvm-acl-fusion", f"{words} is neither run nor exempt"
        if arguments[0] == "serve":
            return self._start([*COMMAND, *arguments])
        result = CliRunner().invoke(app, arguments, stdin, catch_exceptions=False)
        assert result.exit_code == 0, f"{words}: {result.output}"
        return result.stdout

    def _start(self, command):
        assert "--bind" not in command and ("serve" in command or "127.0.0.1" in command), "it must stay on loopback"
        process = self.enter_context(subprocess.Popen(command, start_new_session=True))
        self.callback(os.killpg, process.pid, signal.SIGTERM)

        def is_listening():
            assert process.poll() is None, f"{command} has ended"
            family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            return any(end.status == "LISTEN" for member in family for end in member.net_connections())

        wait_for(is_listening)
        if "--tracker" in command:
            self.joined += 1
            tracker = Address.parse(command[command.index("--tracker") + 1])
            wait_for(lambda: query_tracker(tracker).free.total() == self.joined)


def has_examples(page):
    return any(language for language, _ in FENCE.findall(page.read_text()))


@pytest.mark.filterwarnings("ignore::tvm_acl_fusion.RecordsWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first_of_each_method(monkeypatch, 1)
    model, x = small_classifier()
    Path("models").mkdir()
    for path in ("model.onnx", "models/resnet50.onnx"):
        onnx.save(model, path)
    for name in ("calibration.npy", "validation.npy"):
        np.save(name, x)
    np.savez("picture.npz", input=x)
    Image.radial_gradient("L").resize((300, 200)).save("photo.jpg")
    # What a fragment may take for granted. `module` stands in for PyTorch's, which the tests do not install.
    names = {"acl": acl, "np": np, "x": x, "model": model, "module": import_model(model, None)[0]}
    with Shell() as shell:
        for language, block in FENCE.findall(made_quick_and_local(page.read_text())):
            if language == "python":
                code = compile(block, page.name, "exec")
                if "import torch" not in block or importlib.util.find_spec("torch"):
                    exec(code, names)
            elif language == "sh":
                shell.run(block)
            elif language == "json":
                Path("example.jsonl").write_text(json.dumps(json.loads(block)))
                image, weights = TensorInfo((1, 56, 56, 64)), TensorInfo((64, 3, 3, 64))
                problem = Problem(Conv(Window(padding=(1, 1, 1, 1))), (image, weights), image)
                assert resolve_options("cortex-a76", records="example.jsonl").best_configs(problem)
            else:
                assert not language, f"nothing runs {language}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (name or page.name)).read_text())
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in headings]


def test_the_chart_shows_the_tables():
    chart = runpy.run_path(str(ROOT / "scripts/draw_chart.py"))
    panels = list(chart["read_panels"]((ROOT / "docs/performance.md").read_text()))
    assert (ROOT / "docs/speed.svg").read_text() == chart["draw"](panels), "run scripts/draw_chart.py"
