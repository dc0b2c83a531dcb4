"""The command line. Commands import what they need when they run, so that --help is quick."""

import sys

from tvm_acl_fusion.errors import Error


def main() -> None:
    from tvm_acl_fusion.cli.commands import app
    from tvm_acl_fusion.cli.console import printable

    try:
        app(prog_name="tvm-acl-fusion")
    except Error as error:
        sys.exit(f"error: {printable(' '.join(str(error).split()))}")
