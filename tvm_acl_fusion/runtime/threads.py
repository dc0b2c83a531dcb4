"""TVM's thread pool, and forks. Each calling thread has a pool of its own, which is sized before its first use."""

import ctypes
import operator
import os
import threading
import weakref

import tvm

from tvm_acl_fusion.errors import InputError

_SHARE_THESE_CORES = -3  # TVM's mode that pins no thread to one core
_configure = tvm.get_global_func("runtime.config_threadpool")
restart_pool = ctypes.CDLL(None)["_ZN3tvm7runtime9threading15ResetThreadPoolEv"]  # private to TVM


def thread_count(wanted: int | None) -> int:
    """By default, and at most, the cores that this process may use."""
    cores = len(os.sched_getaffinity(0))
    if wanted is None:
        return cores
    if not hasattr(wanted, "__index__") or wanted < 1:
        raise InputError(f"threads must be a whole number from 1 up, not {wanted!r}")
    return min(operator.index(wanted), cores)


class Caller:
    """One calling thread. A fork waits while any is inside `with`, so that no child inherits a lock that is held."""

    def __init__(self) -> None:
        self.threads = 0
        self.busy = threading.RLock()
        self._depth = 0

    def __enter__(self) -> "Caller":
        if not self._depth:
            with _turnstile:
                self.busy.acquire()
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.busy.release()

    def use_threads(self, count: int, cores: set[int] | None = None) -> None:
        if cores or count != self.threads:
            # All the cores, because the pool never grows and TVM confines the caller to the cores that it is given.
            _configure(_SHARE_THESE_CORES, count, [str(core) for core in sorted(cores or os.sched_getaffinity(0))])
            self.threads = count

    def renew_pool(self) -> None:
        if self.threads:
            cores = os.sched_getaffinity(0)
            restart_pool()
            self.use_threads(self.threads, cores)


_turnstile = threading.RLock()
_callers: weakref.WeakSet[Caller] = weakref.WeakSet()
_held_for_fork: list[Caller] = []
_this_thread = threading.local()


def caller() -> Caller:
    try:
        own: Caller = _this_thread.caller
    except AttributeError:
        own = _this_thread.caller = Caller()
        with _turnstile:
            _callers.add(own)
    return own


def _before_fork() -> None:
    _turnstile.acquire()
    _held_for_fork.extend(_callers)
    for other in _held_for_fork:
        other.busy.acquire()
    # A child can never dispose of workers that were asleep at the fork. New ones spin for a while first.
    caller().renew_pool()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().busy.release()
    _turnstile.release()


def _in_child() -> None:
    _after_fork()
    caller().renew_pool()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
