"""Binds the thread pool that runs our kernels (src/thread_pool.cc), and makes it safe to fork."""

import ctypes
import functools
import operator
import os
import threading
import weakref
from importlib import metadata

from tvm_acl_fusion.errors import InputError
from tvm_acl_fusion.hardware.cores import big_cores, budget, default_threads, speed_tiers
from tvm_acl_fusion.runtime import ffi  # noqa: F401  (the pool finds TVM's symbols in the process)

_path = metadata.distribution("tvm-acl-fusion").locate_file("tvm_acl_fusion/runtime/libacl_threads.so")
_native = ctypes.PyDLL(str(_path))  # keeps the GIL: no call blocks
_native.acl_create_pool.restype = _native.acl_redirect_flag.restype = ctypes.c_void_p
_native.acl_register_pool()


def thread_count(wanted: int | None) -> int:
    """Returns `wanted`, or the default for None, limited to the cores in this thread's affinity mask."""
    cores = os.sched_getaffinity(0)
    if wanted is None:
        return default_threads(cores)
    if not hasattr(wanted, "__index__") or wanted < 1:
        raise InputError(f"threads must be a whole number from 1 up, not {wanted!r}")
    return min(operator.index(wanted), len(cores))


def attach_to_pool(path: str) -> None:
    """Makes the library that TVM has just loaded from this path run on our pool."""
    _native.acl_attach_library(os.fsencode(path))


@functools.cache
def _pool(cores: frozenset[int]) -> ctypes.c_void_p:
    """Returns the pool of an affinity mask. Each mask has its own, so that workers run only where their callers may."""
    tiers = speed_tiers(cores)
    fastest_first = (ctypes.c_int * len(cores))(*(core for tier in tiers for core in tier))
    big, unequal = len(big_cores(tiers)), len(tiers) > 1
    return ctypes.c_void_p(_native.acl_create_pool(fastest_first, len(cores), big, unequal, budget(cores)))


class Caller:
    """Holds the state of one thread that calls kernels.

    A fork waits while any is inside `with`, so that no child inherits a lock that is held. All kernels called there use
    our pool, even those of JIT modules, which cannot be attached.
    """

    def __init__(self) -> None:
        self.threads = 0
        self.busy = threading.RLock()
        self._depth = 0
        self._redirects_all = ctypes.c_bool.from_address(_native.acl_redirect_flag())

    def __enter__(self) -> "Caller":
        if not self._depth:
            with _fork_lock:
                self.busy.acquire()
            self._redirects_all.value = True
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._redirects_all.value = False
            self.busy.release()

    def use_threads(self, count: int) -> None:
        """Sets how many threads, this one included, run the kernels that it calls."""
        with self, _pool_lock:
            _native.acl_use_pool(_pool(frozenset(os.sched_getaffinity(0))), count)
        self.threads = count


_pool_lock = threading.Lock()  # so that threads that start together share one
_fork_lock = threading.RLock()
_callers: weakref.WeakSet[Caller] = weakref.WeakSet()
_held_for_fork: list[Caller] = []
_this_thread = threading.local()


def caller() -> Caller:
    try:
        own: Caller = _this_thread.caller
    except AttributeError:
        own = _this_thread.caller = Caller()
        with _fork_lock:
            _callers.add(own)
    return own


def _before_fork() -> None:
    _fork_lock.acquire()
    _held_for_fork.extend(_callers)
    for other in _held_for_fork:
        other.busy.acquire()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().busy.release()
    _fork_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
