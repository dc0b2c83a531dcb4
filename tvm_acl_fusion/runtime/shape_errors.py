"""Carries the message of a failed shape check through the error that TVM's VM raises for it."""

import json

from tvm_acl_fusion.errors import InputError

_MARKER = "a shape check failed: "


class BrokenAssumption(InputError):
    """The model may be valid for these shapes, but the code for free dimensions is not."""


def encode(message: str, is_assumption: bool) -> str:
    return _MARKER + json.dumps([message, is_assumption])


def decode(error: BaseException, context: str) -> InputError | None:
    """The error to raise in place of the VM's, if that came from a shape check."""
    _, found, rest = str(error).partition(_MARKER)
    if not found:
        return None
    (message, is_assumption), _ = json.JSONDecoder().raw_decode(rest)
    return (BrokenAssumption if is_assumption else InputError)(message + context)
