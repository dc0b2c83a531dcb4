"""Reads and appends to a file of tuning records. docs/tuning.md describes the format.

Lines are only ever added, each whole and under a lock, so neither a crash nor a second tuner loses one.
"""

import codecs
import fcntl
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from enum import StrEnum
from typing import Annotated, Any

import msgspec

from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.schedules.ops.kernel import Problem
from tvm_acl_fusion.schedules.ops.targets import Target
from tvm_acl_fusion.schedules.registry import Choice, parse_choice

VERSION = 2

RecordsPath = str | os.PathLike[str]


class Status(StrEnum):
    KEPT = "kept"  # it was correct, and beat the best before it
    TRIED = "tried"  # it was correct, but no faster
    FAILED = "failed"
    WITHDRAWN = "withdrawn"  # it was kept, and then did not help the whole model


def _plain(value: Any) -> Any:
    """Without the fields that have their default, so that a new field changes no key."""
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if not is_dataclass(value):
        return value
    return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if getattr(value, f.name) != f.default}


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def key_of(problems: Sequence[Problem]) -> str:
    """Only the first input's layout counts: weights are packed, and the epilogue handles the output's.

    Scales and zero points do not change which choice is fastest, so layers that differ only in them share a key.
    A symbolic problem has the key of its typical size.
    """

    def describe(problem: Problem) -> dict[str, Any]:
        if not problem.op:
            return {}
        inputs = [replace(info, quantization=None) for info in problem.inputs]
        layout = {name: value for name, value in _plain(inputs[0]).items() if name not in ("shape", "dtype")}
        arithmetic = {"half_arithmetic": True} if problem.half_arithmetic else {}
        return {"op": problem.op.name, "inputs": list(map(str, inputs)), **layout, **_plain(problem.op), **arithmetic}

    return _canonical([describe(problem.at_typical_size()) for problem in problems])


def text_of(choices: Sequence[Choice], target: Target) -> str:
    return _canonical([{"method": choice.algorithm.method, "config": choice.fields(target)} for choice in choices])


def text_of_link(fused: bool) -> str:
    """The choice for two problems: whether they share a kernel."""
    return _canonical([{"fused": fused}])


@dataclass(frozen=True)
class Record:
    status: Status
    target: str
    device: str
    problems: str  # from `key_of`
    choices: str  # from `text_of` or `text_of_link`
    ratio: Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)] | None = None  # its time over the default's
    microseconds: float | None = None
    note: str | None = None

    def line(self) -> str:
        entry = asdict(self) | {"problems": json.loads(self.problems), "choices": json.loads(self.choices)}
        return json.dumps({"version": VERSION} | {name: value for name, value in entry.items() if value is not None})

    def choice(self, problem: Problem, target: Target) -> Choice | None:
        """Returns None unless it holds one choice, and that is legal in this release."""
        match json.loads(self.choices):
            case [{"method": str(method), "config": dict(values)}]:
                return parse_choice(problem, method, values, target)
        return None


def _is_torn(line: str, error: json.JSONDecodeError) -> bool:
    """Returns whether invalid JSON may be an interrupted write: the start of a record, or zeros after a power cut."""
    if not line.startswith("{"):
        return not line.strip("\0")
    # A record that is cut after an inner object ends with a brace too, but is valid up to its end.
    ends_early = error.pos == len(line) or error.msg.startswith("Unterminated string")
    return ends_early or "\0" in line or not line.endswith("}")


def _parse(line: str, where: str) -> Record | None:
    try:
        match json.loads(line):  # msgspec's decoder refuses lone surrogates, which a note may hold
            case {"version": int(version)} if version > VERSION:
                raise InputError(
                    f"{where} has format version {version}, and this release reads up to {VERSION}; "
                    "upgrade tvm-acl-fusion"
                )
            case {"version": 1 | 2, "problems": list(problems), "choices": list(choices), **others}:
                keys = {"problems": _canonical(problems), "choices": _canonical(choices)}
                record = msgspec.convert(others | keys, Record)
                if record.ratio or record.status in (Status.FAILED, Status.WITHDRAWN):
                    return record
    except (ValueError, msgspec.ValidationError) as error:
        if isinstance(error, json.JSONDecodeError) and _is_torn(line, error):
            return None
    raise InputError(f"{where} is not a tuning record; mend it, or give another file")


def check_path(path: RecordsPath) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"records must be the path of a file, not {type(path).__name__}")


def _encoding(start: bytes) -> str:
    """Returns UTF-8, unless the file starts with UTF-16's byte order mark, as those from Windows PowerShell do."""
    return {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(start[:2], "utf-8")


def _padding(size: int, encoding: str) -> bytes:
    """Returns the zeros that complete the last UTF-16 code unit of a torn write."""
    return bytes(size % len("\n".encode(encoding)))


def read(path: RecordsPath) -> list[Record]:
    check_path(path)
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise InputError(f"cannot read the records {path}: {error.strerror}") from None
    encoding = _encoding(data)
    lines = re.split(r"\r\n?|\n", (data + _padding(len(data), encoding)).decode(encoding, "replace"))
    # In files joined with `cat`, any line may start with a byte order mark.
    parsed = (_parse(line.lstrip("\ufeff").strip(), f"line {n} of {path}") for n, line in enumerate(lines, 1))
    return [record for record in parsed if record]


def append(path: RecordsPath, records: Iterable[Record]) -> None:
    """Appends in the file's own encoding. The records are on the disk when this returns."""
    text = "".join(f"{record.line()}\n" for record in records)
    try:
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            encoding = _encoding(os.pread(file.fileno(), 2, 0))
            newline, padding = "\n".encode(encoding), _padding(size, encoding)
            if padding or (size and os.pread(file.fileno(), len(newline), size - len(newline)) != newline):
                text = "\n" + text
            file.write(padding + text.encode(encoding))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"cannot write the records {path}: {error.strerror}") from None


class History:
    """Holds the latest record of each choice, for one problem on one device."""

    def __init__(self, problem: Problem, target: Target, records: Iterable[Record]) -> None:
        self._problem, self._target = problem, target
        self.latest: dict[Choice, Record] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        choice = record.choice(self._problem, self._target)
        # A later `tried`, as from a second tuner, does not replace an earlier status.
        if choice and (record.status is not Status.TRIED or choice not in self.latest):
            self.latest[choice] = record

    def kept(self) -> list[Choice]:
        """Returns the kept choices, the fastest first."""
        kept = [choice for choice, record in self.latest.items() if record.status is Status.KEPT]
        return sorted(kept, key=lambda choice: self.latest[choice].ratio or 0)


def by_problem(records: Iterable[Record], target: str, device: str) -> dict[str, list[Record]]:
    """Returns one device's records by the key of their problem."""
    found: dict[str, list[Record]] = {}
    for record in records:
        if (record.target, record.device) == (target, device):
            found.setdefault(record.problems, []).append(record)
    return found
