"""Reads and writes NumPy's files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tvm_acl_fusion.errors import InputError, reason_of
from tvm_acl_fusion.runtime.files import replacing


def read_inputs(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of an .npz file by name, in this machine's byte order."""
    advice = "save the inputs by name, as in numpy.savez(file, input=x)"
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with file:
        try:
            arrays = _load_npz(file)
        except Exception as error:  # those of zipfile, its decompressors and NumPy's header parser share no base
            raise InputError(f"cannot read {path}: {reason_of(error)}; {advice}") from None
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def read_array(path: Path) -> np.ndarray:
    """Maps an .npy file, which may be larger than memory."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # those of NumPy's header parser share no base
        raise InputError(f"cannot read {path}: {reason_of(error)}; save an array of numbers with numpy.save") from None


def _load_npz(file: BinaryIO) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is not an .npz file, or is truncated")
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as member:
                arrays[entry.filename.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
                # numpy.load stops where the header says, so it misses a damaged shape and the CRC with it.
                if member.read(1):
                    raise ValueError(f"{entry.filename!r} holds more data than its header declares")
    return arrays


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Saves arrays by name. numpy.savez takes names as keywords, and so cannot save one called `file`."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
