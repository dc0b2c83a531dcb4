"""Runs programs on Rusticl, Mesa's OpenCL, from an unpacked Debian sid."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from estimates import tools

_LIBCLC = "/usr/lib/clc/spirv64-mesa3d-.spv"


def environment(driver: str, icd: Path) -> dict[str, str]:
    settings = {"RUSTICL_ENABLE": driver, "OCL_ICD_VENDORS": str(icd), "MESA_SHADER_CACHE_DISABLE": "true"}
    return dict(os.environ) | settings


@contextlib.contextmanager
def native_icd() -> Iterator[Path]:
    """The path of libclc is compiled into Rusticl, so a copy of it is given another path of the same length."""
    root = tools.native_mesa()
    if not (clang := root / "usr/lib/lib").exists():  # Rusticl looks for Clang's headers under it
        (llvm,) = root.glob("usr/lib/llvm-*")
        clang.symlink_to(f"{llvm.name}/lib")
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:  # TMPDIR may be too long
        libclc = f"{temporary}/".ljust(len(_LIBCLC), "_")
        Path(libclc).symlink_to(root / _LIBCLC.lstrip("/"))
        code = (root / "usr/lib/x86_64-linux-gnu/libRusticlOpenCL.so.1").read_bytes()
        library, icd = Path(temporary, "libRusticlOpenCL.so.1"), Path(temporary, "rusticl.icd")
        library.write_bytes(code.replace(_LIBCLC.encode(), libclc.encode()))
        icd.write_text(f"{library}\n")
        yield icd


def run_python_on_llvmpipe(arguments: Sequence[str]) -> int:
    """Rusticl needs sid's libc. So that child processes get it too, `sys.executable` is a script that loads it."""
    with native_icd() as icd:
        folder = icd.parent  # it becomes a twin of this virtual environment
        for name in ("lib", "pyvenv.cfg"):
            (folder / name).symlink_to(Path(sys.prefix, name))
        (python := folder / "bin/python").parent.mkdir()
        command = [*tools.with_own_libraries(tools.native_mesa()), "--argv0", python, Path(sys.executable).resolve()]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        python.chmod(0o755)
        return subprocess.run([python, *arguments], env=environment("llvmpipe", icd)).returncode
