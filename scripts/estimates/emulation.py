"""Traces one inference on the emulated board."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from estimates import tools
from estimates.cores import Core

TRACE, OUTPUT = "trace.txt", "output.npy"


def trace_inference(model: Path, image: np.ndarray, core: Core, precision: str, folder: Path) -> None:
    """Writes TRACE into the folder, and last of all OUTPUT."""
    board = tools.board()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)  # QEMU looks for each file here first
        for name in ("lib", "usr"):
            (root / name).symlink_to(board / "root" / name)
        (root / "sys/devices/system/cpu").mkdir(parents=True)
        (root / "proc").mkdir()
        (root / "proc/cpuinfo").write_text(core.cpuinfo)
        np.save(root / "input.npy", image)
        settings = {
            "BOARD_ROOT": temporary,
            "BOARD_PYTHONPATH": f"{tools.SCRIPTS}:{tools.rivals()}",
            "QEMU_CPU": core.qemu,
            "QEMU_PLUGIN": f"{tools.trace_plugin()},out={folder / TRACE}",
            "OMP_NUM_THREADS": "1",
        }
        arguments: tools.Command = [model.resolve(), root / "input.npy", folder / OUTPUT, precision]
        command: tools.Command = [board / "python", "-m", "estimates.infer", *arguments]
        done = subprocess.run(command, env=os.environ | settings, cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{model.name} failed on the emulated {core.name}, with {done.returncode}:\n{done.stderr}")
