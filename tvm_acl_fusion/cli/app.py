"""Registers the commands."""

from typing import Annotated

import typer

from tvm_acl_fusion.cli import compare, compile, demo, devices, explain, quantize, run, secret, serve, tune

app = typer.Typer(
    help="Runs ONNX models through fused TVM kernels, on CPUs and OpenCL GPUs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (demo, compile, run, explain, quantize, compare, tune, serve, secret, devices):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"tvm-acl-fusion {metadata.version('tvm-acl-fusion')}, on apache-tvm {metadata.version('apache-tvm')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the release.")] = False,
) -> None:
    """Declares the options that precede a command."""
