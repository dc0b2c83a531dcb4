"""Finds a model in the cache from its file and the caller's arguments, with neither `onnx` nor TVM's compiler.

The cache's own keys need both. So an index maps what a session is given to the entry that it compiled or found.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tvm_acl_fusion.hardware import features
from tvm_acl_fusion.runtime import cache
from tvm_acl_fusion.runtime.compiled import CompiledModel
from tvm_acl_fusion.runtime.files import is_debugging, is_readable_file
from tvm_acl_fusion.runtime.opencl.devices import find_device

_CPU_MODEL = re.compile(r"^(?:vendor_id|cpu family|model|stepping|CPU implementer|CPU part)\s*:.*", re.MULTILINE)


def _digest(source: str | os.PathLike[str] | bytes) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class IndexEntry:
    """One model with one set of arguments, on this kind of machine."""

    def __init__(self, model: Any, target: str, device: int | str | None, records: Any, others: str) -> None:
        self._model = (
            model if isinstance(model, bytes) else Path(os.path.abspath(model))
        )  # as the reader finds its folder
        self._digests = {"": _digest(model)}  # of the model, and of its external data by location
        machine = sorted({*_CPU_MODEL.findall(Path("/proc/cpuinfo").read_text()), *features.supported()})
        gpu = find_device(device) if target == "opencl" else device
        self._records, self._records_digest = records, records and _digest(records)
        self._key = repr((self._digests, target, machine, gpu, self._records_digest, others))

    @classmethod
    def of(cls, model: Any, target: Any, host: Any, device: Any, records: Any, *others: Any) -> "IndexEntry | None":
        """None for arguments that only the compiler can tell apart, or report errors in."""
        has_files = (isinstance(model, bytes) or is_readable_file(model)) and (
            records is None or is_readable_file(records)
        )
        if is_debugging() or not (has_files and isinstance(target, str) and isinstance(host, str | None)):
            return None
        try:
            return cls(model, target, device, records, json.dumps([host, *others]))
        except TypeError:
            return None

    def _path(self, location: str) -> Path | bytes:
        return self._model.parent / location if location and isinstance(self._model, Path) else self._model

    def is_unchanged(self) -> bool:
        """Whether the model's files are as they were."""
        with contextlib.suppress(OSError):
            return all(_digest(self._path(location)) == digest for location, digest in self._digests.items())
        return False

    def look_up(self) -> CompiledModel | None:
        if found := cache.load_entry("index", self._key):
            key, external = json.loads(found)
            with contextlib.suppress(OSError):
                if all(_digest(self._path(location)) == digest for location, digest in external.items()):
                    self._digests |= external
                    return cache.load_model(key)
        return None

    def note_external_data(self, locations: Iterable[str]) -> None:
        """Call this before the data is read, so that a later change of it shows."""
        with contextlib.suppress(OSError):  # the reader reports it
            self._digests = {"": self._digests[""]} | {
                x: _digest(self._path(x)) for x in locations if is_readable_file(self._path(x))
            }

    def store(self, key: str) -> None:
        """Points to the cached model with this key, unless a file changed while that was compiled."""
        records_digest = _digest(self._records) if is_readable_file(self._records) else None
        if self.is_unchanged() and records_digest == self._records_digest:
            external = {location: digest for location, digest in self._digests.items() if location}
            cache.store_entry("index", self._key, json.dumps([key, external]).encode())
            cache.trim_cache("index")
