"""A compiled model, and its file. docs/formats.md describes the format."""

import hashlib
import json
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tvm_acl_fusion.errors import ModelError
from tvm_acl_fusion.runtime.executor import Recipe
from tvm_acl_fusion.runtime.files import replacing
from tvm_acl_fusion.runtime.host import Requirements
from tvm_acl_fusion.runtime.signature import Signature, TensorSpec

FORMAT_VERSION = 1
ELF_MAGIC = b"\x7fELF"
_MAGIC = b"tvm-acl-fusion\n\0"
_TRAILER = struct.Struct(f"<Q32sI{len(_MAGIC)}s")  # the manifest's size, SHA-256 of all before, version, magic
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class CompiledModel:
    """Give it to `InferenceSession`, or `save` it. `plan` is what `explain --json` prints."""

    requirements: Requirements
    signature: Signature
    recipes: tuple[Recipe, ...] = field(repr=False)
    plan: dict[str, Any] = field(repr=False)
    library: bytes = field(repr=False)
    weights: tuple[np.ndarray, ...] = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file. If that fails, a file that was there stays as it was."""
        with replacing(path) as file:
            digest = hashlib.sha256()
            for part in self._parts():
                digest.update(part)
                file.write(part)
            file.write(_TRAILER.pack(len(part), digest.digest(), FORMAT_VERSION, _MAGIC))

    def _parts(self) -> Iterator[bytes | memoryview]:
        """The library, the weights and the manifest."""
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
            "recipes": [asdict(recipe) for recipe in self.recipes],
            "plan": self.plan,
        }
        yield json.dumps(manifest).encode()

    @classmethod
    def load(cls, source: str | os.PathLike[str] | bytes) -> "CompiledModel":
        """Reads and checks a saved model. None of its code runs yet."""
        name = "the compiled model" if isinstance(source, bytes) else os.fspath(source)
        try:
            data = memoryview(source if isinstance(source, bytes) else np.fromfile(source, np.uint8).data)
        except OSError as error:
            raise ModelError(f"cannot read {name}: {error.strerror}") from error
        if len(data) < _TRAILER.size or data[-len(_MAGIC) :] != _MAGIC:
            raise ModelError(f"{name} is truncated, or was not made by tvm-acl-fusion; copy it or compile it again")
        body, (size, digest, version, _) = data[: -_TRAILER.size], _TRAILER.unpack(data[-_TRAILER.size :])
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{name} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade tvm-acl-fusion"
            )
        damaged = ModelError(f"{name} is damaged: its checksum does not match; copy it or compile it again")
        if hashlib.sha256(body).digest() != digest:
            raise damaged
        try:
            manifest = json.loads(bytes(body[-size:]))
        except ValueError:
            raise damaged from None
        return cls(
            _record(Requirements, manifest["requirements"]),
            Signature(*(tuple(_record(TensorSpec, spec) for spec in manifest[side]) for side in ("inputs", "outputs"))),
            tuple(_record(Recipe, recipe) for recipe in manifest["recipes"]),
            manifest["plan"],
            bytes(body[: manifest["library_bytes"]]),
            tuple(
                np.frombuffer(body, entry["dtype"], math.prod(entry["shape"]), entry["offset"]).reshape(entry["shape"])
                for entry in manifest["weights"]
            ),
        )


def _record(kind: type, fields: dict[str, Any]) -> Any:
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})


def is_compiled(source: object) -> bool:
    """Whether a path or bytes start as a compiled model does. What cannot be read is left to the ONNX reader."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(source) and os.access(source, os.R_OK):
        with open(source, "rb") as file:
            source = file.read(len(ELF_MAGIC))
    return isinstance(source, bytes) and source.startswith(ELF_MAGIC)
