"""TVM's thread pool. Each calling thread has its own, which must be sized before its first use."""

import operator
import os
import threading

import tvm

from tvm_acl_fusion.errors import InputError

_SHARE_THESE_CORES = -3  # TVM's mode that pins no thread to one core
_configure = tvm.get_global_func("runtime.config_threadpool")
_this_thread = threading.local()


def thread_count(wanted: int | None) -> int:
    """By default, and at most, the cores that this process may use."""
    cores = len(os.sched_getaffinity(0))
    if wanted is None:
        return cores
    if not hasattr(wanted, "__index__") or wanted < 1:
        raise InputError(f"threads must be a whole number from 1 up, not {wanted!r}")
    return min(operator.index(wanted), cores)


def use_threads(count: int) -> None:
    if getattr(_this_thread, "count", None) != count:
        # All the cores, because the pool never grows and TVM confines the caller to the cores that it is given.
        _configure(_SHARE_THESE_CORES, count, [str(core) for core in sorted(os.sched_getaffinity(0))])
        _this_thread.count = count
