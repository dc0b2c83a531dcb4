"""The disk cache of compiled models, their index, and kernels' object code.

Files appear whole or not at all and carry a checksum, so processes share the folder with no lock, and a damaged entry
is a miss. A cache that cannot be written costs only time.
"""

import contextlib
import functools
import glob
import hashlib
import os
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

from tvm_acl_fusion.errors import Error
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.files import cache_folder, replacing, trim

LIMIT_BYTES = {
    "models": 4 << 30,
    "kernels": 64 << 20,
    "index": 4 << 20,
}  # past this, the least recently used entries go
_CHECKSUM_BYTES = 32


@functools.cache
def _compiler_version() -> str:
    """Our source itself, since a checkout changes under one version number, and the libraries that shape the code."""
    digest = hashlib.sha256()
    package = Path(__file__).parents[1]
    for path in sorted(glob.glob("**/*.py", root_dir=package, recursive=True)):
        digest.update((package / path).read_bytes())
    return " ".join([digest.hexdigest(), *map(metadata.version, ("apache-tvm", "apache-tvm-ffi", "onnx", "numpy"))])


def _path(folder: str, key: str) -> Path:
    return cache_folder() / folder / hashlib.sha256(f"{key} {_compiler_version()}".encode()).hexdigest()


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _write(path: Path, write: Callable[[BinaryIO], object]) -> None:
    with contextlib.suppress(Error, OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, sync=False) as file:  # the checksum finds what a power cut leaves
            write(file)


def trim_cache(folder: str) -> None:
    trim(cache_folder() / folder, LIMIT_BYTES[folder])


def load_model(key: str) -> CompiledModel | None:
    path = _path("models", key).with_suffix(".so")
    with contextlib.suppress(Error):
        compiled = CompiledModel.load(path)
        _touch(path)
        return compiled
    return None


def cached_model(key: str, make: Callable[[], CompiledModel]) -> CompiledModel:
    if not (compiled := load_model(key)):
        compiled = make()
        _write(_path("models", key).with_suffix(".so"), compiled.write)
        trim_cache("models")
    return compiled


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def load_entry(folder: str, key: str) -> bytes | None:
    path = _path(folder, key)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(path, data := entry[_CHECKSUM_BYTES:]):
            _touch(path)
            return data
    return None


def store_entry(folder: str, key: str, data: bytes) -> None:
    path = _path(folder, key)
    _write(path, lambda file: file.write(_checksum(path, data) + data))
