"""TVM's compiler keeps global state (the block builder in use, LLVM's options), so threads take turns at it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tvm_acl_fusion.runtime.threads import caller

_LOCK = threading.RLock()


@contextmanager
def one_at_a_time() -> Iterator[None]:
    with caller(), _LOCK:
        yield
