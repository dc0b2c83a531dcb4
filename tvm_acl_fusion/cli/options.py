"""Declares the options that several commands take, and checks and writes their output files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tvm_acl_fusion.errors import InputError

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model.")]
Target = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="cpu (the default), opencl, a GPU such as mali-g710, or a CPU such as cortex-a76."
    ),
]
Host = Annotated[str | None, typer.Option(metavar="CPU", help="The CPU beside a GPU target.")]
Device = Annotated[str | None, typer.Option(metavar="INDEX|NAME", help="Which OpenCL device, as `devices` lists them.")]
Shape = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME:1x3x224x224", help="An input's shape; -1 leaves a size free. May be repeated."),
]
TypicalShape = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME:1x3x640x640", help="The shape to choose tiles for, if sizes stay free."),
]
Precision = Annotated[
    str | None, typer.Option(metavar="NAME", help="fp32, fp16, fp16-fast or bf16. Default: the model's own.")
]
KeepFp32 = Annotated[
    list[str] | None, typer.Option(metavar="NODE", help="A layer to keep in float32. May be repeated.")
]
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="CPU threads. Default: the big cores, within the CPU quota.")
]
Records = Annotated[Path | None, typer.Option(metavar="FILE", help="Apply what `tune` found.")]
Rpc = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use the device of this `serve`.")]
Tracker = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The address of an RPC tracker.")]
Key = Annotated[str | None, typer.Option(metavar="NAME", help="The label of a kind of device. It is no password.")]
Secret = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT",
        help="The server's secret. Default: $TVM_ACL_FUSION_SECRET, which `ps` does not show, or this account's own.",
    ),
]


def parse_shapes(texts: Sequence[str] | None, option: str = "--shape") -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition(":")  # names have colons too, as in input:0
        parts = sizes.lower().replace(",", "x").split("x")
        if not name or not all(part.strip().isdecimal() or part.strip() == "-1" for part in parts):
            raise InputError(f"{option} {text} is not of the form NAME:1x3x224x224")
        if name in shapes:
            raise InputError(f"{option} is given twice for the input {name!r}; give each input one shape")
        shapes[name] = tuple(map(int, parts))
    return shapes


def parse_typical_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    return parse_shapes(texts, "--typical-shape")


def check_output(path: Path, *sources: Path | None) -> None:
    """Refuses, before any long work, a path that cannot be written or that is one of the command's own sources."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    if path.exists() and any(source and source.exists() and path.samefile(source) for source in sources):
        raise InputError(f"will not write over {path}, which this command reads; choose another name")


def write_text(path: Path, text: str) -> None:
    from tvm_acl_fusion.runtime.files import replacing

    with replacing(path) as file:
        file.write(text.encode())
