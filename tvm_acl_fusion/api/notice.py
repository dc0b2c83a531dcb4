"""Tells a user at a terminal why making a session takes long."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_SECONDS = 1.5
_TEXT = "tvm-acl-fusion: compiling the model. Later sessions load it from the cache."


@contextlib.contextmanager
def compile_notice(is_wanted: bool) -> Iterator[None]:
    timer = threading.Timer(_SECONDS, print, [_TEXT], {"file": sys.stderr, "flush": True})
    if is_wanted and sys.stderr and sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
