"""Locates and trims the disk cache, and writes files atomically or in memory."""

import ctypes
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeGuard

import platformdirs

from tvm_acl_fusion.errors import InputError

_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create  # some builds of Python lack os.memfd_create
_MFD_CLOEXEC = 1


def cache_folder() -> Path:
    return Path(os.environ.get("TVM_ACL_FUSION_CACHE") or platformdirs.user_cache_path("tvm-acl-fusion")).absolute()


def is_debugging() -> bool:
    return os.environ.get("TVM_ACL_FUSION_DEBUG", "") not in ("", "0")


def is_readable_file(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """False for a pipe, which can be read only once."""
    return isinstance(source, str | os.PathLike) and os.path.isfile(source) and os.access(source, os.R_OK)


def trim(folder: Path, limit: int) -> None:
    """Deletes the oldest files of a cache until it holds at most `limit` bytes."""
    with suppress(OSError):  # there is no cache yet, or another process is trimming it
        files = sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda item: -item[0].st_mtime)
        for status, path in files:
            limit -= status.st_size
            if limit < 0:
                path.unlink()


@contextmanager
def replacing(path: str | os.PathLike[str], sync: bool = True) -> Iterator[BinaryIO]:
    """Yields a new file that atomically replaces `path` on success. A failure leaves the old file unchanged."""
    target = Path(path).resolve()
    temporary = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        with temporary.open("xb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


@contextmanager
def memory_file(content: bytes = b"") -> Iterator[Path]:
    """Yields the path of an in-memory file, whose name is its descriptor. It needs no temporary folder."""
    descriptor = _memfd_create(b"tvm-acl-fusion", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        yield Path(f"/proc/self/fd/{descriptor}")
