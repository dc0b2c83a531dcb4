"""Runs a session's requests in the background, in order. On a GPU, one run's transfers overlap another's kernels."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from tvm_acl_fusion.runtime.executor import Turn

_STAGES = 3  # an upload, kernels and a download can be under way at once


class _Order:
    """Lets requests through one at a time, by their tickets."""

    def __init__(self) -> None:
        self._waiting: list[int] = []
        self._changed = threading.Condition()

    def add(self, ticket: int) -> None:
        with self._changed:
            self._waiting.append(ticket)

    def wait(self, ticket: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: ticket not in self._waiting[1:])

    def remove(self, ticket: int) -> None:
        with self._changed:
            self._waiting = [other for other in self._waiting if other != ticket]
            self._changed.notify_all()


class AsyncRuns:
    def __init__(self, is_gpu: bool) -> None:
        self._is_gpu = is_gpu
        self._threads = ThreadPoolExecutor(_STAGES if is_gpu else 1, "tvm-acl-fusion")
        self._kernels, self._results = _Order(), _Order()
        self._tickets, self._submitting = itertools.count(), threading.Lock()
        self._targets: dict[int, list[Any]] = {}  # the tensors that each unfinished run writes

    def submit(
        self, run: Callable[[Turn | None], list[Any]], feeds: Mapping[str, Any], out: Sequence[Any] | None
    ) -> Future[list[Any]]:
        """A run overlaps others only if it has NumPy arrays alone, none of which an unfinished run writes."""
        arrays = [*feeds.values(), *(out if isinstance(out, list | tuple) else ())]
        with self._submitting:
            ticket, written = next(self._tickets), [x for own in list(self._targets.values()) for x in own]
            may_overlap = self._is_gpu and all(isinstance(x, np.ndarray) for x in (*arrays, *written))
            may_overlap = may_overlap and not any(np.may_share_memory(x, y) for x in arrays for y in written)
            self._targets[ticket] = arrays[len(feeds) :]
            self._kernels.add(ticket)
            self._results.add(ticket)
            future = self._threads.submit(self._run, run, ticket, may_overlap)
        future.add_done_callback(lambda _: self._finish(ticket))  # also if it is cancelled
        return future

    def _run(self, run: Callable[[Turn | None], list[Any]], ticket: int, may_overlap: bool) -> list[Any]:
        @contextlib.contextmanager
        def turn() -> Iterator[None]:
            self._kernels.wait(ticket)
            yield
            self._kernels.remove(ticket)

        if not may_overlap:
            self._results.wait(ticket)
        try:
            return run(turn if may_overlap else None)
        finally:
            self._results.wait(ticket)

    def _finish(self, ticket: int) -> None:
        self._targets.pop(ticket)
        self._kernels.remove(ticket)
        self._results.remove(ticket)
