"""Fetches and builds the tools, each when it is first needed, under build/. Written for Debian 12 on x86-64."""

import functools
import hashlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
SCRIPTS = SOURCES.parent
CHECKOUT = SCRIPTS.parent
BUILD = CHECKOUT / "build/estimates"

Command = list[str | Path]

_PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--upgrade", "--no-deps"]


def digest(*parts: str | Path) -> str:
    """Of texts, and of the contents of files."""
    hashes = (hashlib.sha256(x.read_bytes() if isinstance(x, Path) else x.encode()).digest() for x in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def _installed(folder: Path, install: Callable[[Path], None], sources: Iterable[str | Path] = ()) -> Path:
    """Calls `install`, unless it has once finished with the same sources."""
    stamp = folder / f"installed-{digest(*sources)}"
    if not stamp.exists():
        progress(f"Setting up {folder.relative_to(CHECKOUT)}")
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("installed-*"):
            stale.unlink()
        install(folder)
        stamp.touch()
    return folder


def _debian(name: str, architecture: str, *packages: str, suite: str = "") -> Path:
    options = ["--suite", suite] if suite else []

    def unpack(folder: Path) -> None:
        _run(SCRIPTS / "unpack_debian", *options, folder, architecture, *packages)

    return _installed(BUILD / name, unpack, packages) / "root"


def _compiled(name: str, compiler: str, source: str, *options: str | Path) -> Path:
    def build(folder: Path) -> None:
        _run(compiler, "-O2", "-Wall", SOURCES / source, "-o", folder / name, *options)

    return _installed(BUILD / name, build, [SOURCES / source]) / name


def _need_emulator() -> None:
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++")):
        _run(SCRIPTS / "setup", "", "qemu-user", "g++-aarch64-linux-gnu")


def with_own_libraries(root: Path) -> Command:
    """The start of a command that runs an x86-64 program on the libraries of an unpacked root, its libc included."""
    folders = [root / "usr/lib/x86_64-linux-gnu", root / "lib/x86_64-linux-gnu"]
    return [folders[1] / "ld-linux-x86-64.so.2", "--library-path", ":".join(map(str, folders))]


@functools.cache
def board() -> Path:
    """The emulated board. It imports the checkout's Python, and is installed again when the C++ runtime changes."""
    _need_emulator()
    script = SCRIPTS / "emulate_board"
    native = sorted((CHECKOUT / "tvm_acl_fusion").rglob("src/*"))
    sources = [script, CHECKOUT / "requirements-board.txt", CHECKOUT / "CMakeLists.txt", *native]
    return _installed(CHECKOUT / "build/board", lambda _: _run(script, "libgomp1"), sources)  # ncnn needs OpenMP


@functools.cache
def rivals() -> Path:
    """The other engines for the board. They stay out of its own packages, which must do without them."""
    version = (board() / "root/usr/bin/python3").readlink().name.removeprefix("python")
    platforms = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("_2_28", "_2_27", "_2_24", "2014")]
    options = ["--only-binary=:all:", f"--python-version={version}", *platforms]
    packages = ["onnxruntime", "ai-edge-litert", "ncnn", "flatbuffers", "packaging"]
    return _installed(BUILD / "rivals", lambda folder: _run(*_PIP, "--target", folder, *options, *packages), packages)


@functools.cache
def converters() -> Path:
    """LiteRT's schema and pnnx. With its dependencies pnnx would bring PyTorch, which ONNX models do not need."""
    packages = ["ai-edge-litert", "pnnx"]
    return _installed(BUILD / "converters", lambda folder: _run(*_PIP, "--target", folder, *packages), packages)


@functools.cache
def trace_plugin() -> Path:
    return _compiled("trace_plugin", "gcc", "trace_plugin.c", "-shared", "-fPIC")


@functools.cache
def llvm(program: str) -> Command:
    root = _debian("llvm", "amd64", "llvm-19")
    return [*with_own_libraries(root), root / "usr/lib/llvm-19/bin" / program]


@functools.cache
def arm_mesa() -> Path:
    """Only Debian sid's arm64 packages have a stand-in for the Mali kernel driver."""
    _need_emulator()
    return _debian("mesa-arm64", "arm64", "mesa-opencl-icd", "mesa-drm-shim", suite="sid")


@functools.cache
def native_mesa() -> Path:
    return _debian("mesa-amd64", "amd64", "mesa-opencl-icd", "mesa-drm-shim", suite="sid")


@functools.cache
def kernel_builder(mesa: Path, compiler: str) -> Path:
    (loader,) = mesa.glob("usr/lib/*/libOpenCL.so.1")
    name = f"build_kernels-{mesa.parent.name}"
    # The loader needs sid's libc, which is there when the program runs.
    return _compiled(name, compiler, "build_kernels.c", loader, "-Wl,--allow-shlib-undefined")
