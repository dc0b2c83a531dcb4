"""Saves and loads compiled models. docs/formats.md describes the file format."""

import contextlib
import hashlib
import io
import json
import os
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, BinaryIO

import numpy as np

from tvm_acl_fusion.errors import ModelError
from tvm_acl_fusion.hardware.features import Requirements
from tvm_acl_fusion.runtime.executor import PrepackStep
from tvm_acl_fusion.runtime.files import is_readable_file, replacing
from tvm_acl_fusion.runtime.signature import ModelMetadata, Signature, TensorSpec

FORMAT_VERSION = 3
ELF_MAGIC = b"\x7fELF"
_MAGIC = b"tvm-acl-fusion\n\0"
_TRAILER = struct.Struct(f"<Q32sI{len(_MAGIC)}s")  # the manifest's size, SHA-256 of all before, version, magic
_ALIGNMENT = 64
_CHUNK = 1 << 18


@dataclass(frozen=True, eq=False)
class CompiledModel:
    """Holds a model's code and weights, for `InferenceSession` or `save`. `plan` is what `explain --json` prints."""

    requirements: Requirements
    signature: Signature
    prepack_steps: tuple[PrepackStep, ...] = field(repr=False)
    plan: dict[str, Any] = field(repr=False)
    library: bytes = field(repr=False)
    weights: list[np.ndarray] = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model to one file. If that fails, an existing file is left unchanged."""
        with replacing(path) as file:
            self.write(file)

    def to_bytes(self) -> bytes:
        """Returns the bytes that `save` would write."""
        self.write(file := io.BytesIO())
        return file.getvalue()

    def write(self, file: BinaryIO) -> None:
        digest = hashlib.sha256()
        for part in self._parts():
            digest.update(part)
            file.write(part)
        file.write(_TRAILER.pack(len(part), digest.digest(), FORMAT_VERSION, _MAGIC))

    def _parts(self) -> Iterator[bytes | memoryview]:
        """Yields the library, the weights and the manifest, in file order."""
        yield self.library
        position, entries = len(self.library), []
        for array in self.weights:
            yield (padding := bytes(-position % _ALIGNMENT))
            entries.append({"offset": position + len(padding), "shape": array.shape, "dtype": array.dtype.name})
            yield array.reshape(-1).view(np.uint8).data
            position += len(padding) + array.nbytes
        manifest = {
            "requirements": asdict(self.requirements),
            **asdict(self.signature),
            "library_bytes": len(self.library),
            "weights": entries,
            "recipes": [asdict(step) for step in self.prepack_steps],
            "plan": self.plan,
        }
        yield json.dumps(manifest).encode()

    @classmethod
    def load(cls, source: str | os.PathLike[str] | bytes) -> "CompiledModel":
        """Reads and checks a saved model. None of its code runs yet."""
        name = "the compiled model" if isinstance(source, bytes) else os.fspath(source)
        try:
            with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
                return cls._read(file, _checked_manifest(file, name))
        except OSError as error:
            raise ModelError(f"cannot read {name}: {error.strerror}") from error

    @classmethod
    def _read(cls, file: Any, manifest: dict[str, Any]) -> "CompiledModel":
        weights = []
        for entry in manifest["weights"]:  # an array each, so that each can be freed once it is packed
            weights.append(np.empty(entry["shape"], entry["dtype"]))
            file.seek(entry["offset"])
            file.readinto(weights[-1].reshape(-1).view(np.uint8))
        file.seek(0)
        inputs, outputs = (tuple(_from_fields(TensorSpec, x) for x in manifest[side]) for side in ("inputs", "outputs"))
        return cls(
            _from_fields(Requirements, manifest["requirements"]),
            Signature(
                inputs,
                outputs,
                tuple(manifest.get("checks", ())),  # version 2 added these two
                tuple(manifest.get("owned_outputs", ())),
                manifest.get("is_dynamic", False),  # version 3 added these three
                tuple(manifest.get("constant_inputs", ())),
                ModelMetadata(**manifest.get("metadata", {})),
            ),
            tuple(_from_fields(PrepackStep, step) for step in manifest["recipes"]),
            manifest["plan"],
            file.read(manifest["library_bytes"]),
            weights,
        )


def _checked_manifest(file: BinaryIO, name: str) -> dict[str, Any]:
    advice = "copy it or compile it again"
    length = file.seek(max(file.seek(0, os.SEEK_END) - _TRAILER.size, 0))
    size, checksum, version, magic = _TRAILER.unpack(file.read().rjust(_TRAILER.size))
    if magic != _MAGIC:
        raise ModelError(f"{name} is truncated, or was not made by tvm-acl-fusion; {advice}")
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{name} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade tvm-acl-fusion"
        )
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, length, _CHUNK):
        digest.update(file.read(min(_CHUNK, length - start)))
    if digest.digest() == checksum and size <= length:
        file.seek(length - size)
        with contextlib.suppress(ValueError):  # the size is outside the checksum
            return dict(json.loads(file.read(size)))
    raise ModelError(f"{name} is damaged: its checksum does not match; {advice}")


def _from_fields(kind: type, fields: dict[str, Any]) -> Any:
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})


def is_compiled(source: object) -> bool:
    """Returns whether a path or bytes start as a compiled model does. An unreadable path gives False."""
    if is_readable_file(source):
        with open(source, "rb") as file:
            source = file.read(len(ELF_MAGIC))
    return isinstance(source, bytes) and source.startswith(ELF_MAGIC)
