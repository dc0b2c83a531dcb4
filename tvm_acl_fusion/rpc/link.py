"""The client's end: a link to the service on one device, and the ways to get one."""

import contextlib
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import rpc

from tvm_acl_fusion import errors
from tvm_acl_fusion.errors import InputError, Lost, RpcError, reason_of
from tvm_acl_fusion.rpc import messages, service
from tvm_acl_fusion.rpc.address import REACH_SECONDS, Address, check_key
from tvm_acl_fusion.rpc.hardware import Hardware
from tvm_acl_fusion.rpc.worker import Worker

CONNECT_SECONDS = 8
LONG_SECONDS = 600.0  # enough to upload a model to a slow board, and for its driver to build the kernels
_GRACE_SECONDS = 5  # past a request's limit, for its way there and back


class Link(ABC):
    """One request at a time. After `Lost`, it is of no more use."""

    name: str

    def ask(self, name: str, limit: float = LONG_SECONDS, **arguments: Any) -> Any:
        """Calls a method of `service.Service`. Past `limit` seconds, the process that runs it ends itself."""
        request = messages.pack({"protocol": messages.PROTOCOL, "name": name, "limit": limit, "arguments": arguments})
        start = time.monotonic()
        try:
            reply = messages.unpack(self._exchange(request, limit + _GRACE_SECONDS))
        except Lost as error:
            reason = f"no answer came in {limit:.0f} s" if time.monotonic() - start >= limit else error
            raise Lost(f"lost {self.name}: {reason}") from None
        if "error" in reply:
            kinds = (errors.InputError, errors.ModelError, errors.TargetError)
            kind = next((kind for kind in kinds if kind.__name__ == reply["error"]), RpcError)
            raise kind(f"on {self.name}: {reply['message']}")
        return reply["result"]

    def hardware(self, opencl: bool, device: int | str | None) -> Hardware:
        return Hardware.from_message(self.ask("describe", 60, opencl=opencl, device=device))

    @abstractmethod
    def _exchange(self, request: bytes, limit: float) -> bytes: ...

    @abstractmethod
    def close(self) -> None:
        """From any thread. A request that is under way ends with `Lost`."""


class LocalLink(Link):
    """Through a pipe, so that no port is opened."""

    name = "the local worker"

    def __init__(self) -> None:
        self._worker = Worker(service.__name__)

    def _exchange(self, request: bytes, limit: float) -> bytes:
        return bytes(self._worker.call(limit, service.answer, request))

    def close(self) -> None:
        self._worker.close()


class _Conversation:
    """TVM's client has no time limits and ignores Ctrl-C, so it lives in a thread that can be left behind."""

    def __init__(self, begin: Callable[[], Callable[[bytes], bytes]]) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._talk, args=[begin], daemon=True)
        self._thread.start()

    def _talk(self, begin: Callable[[], Callable[[bytes], bytes]]) -> None:
        try:
            exchange = begin()
            self._replies.put(None)
            while (request := self._requests.get()) is not None:
                self._replies.put(exchange(request))
            # Freeing a remote function waits for the server with the GIL held, unless the server has hung up.
            exchange(service.GOODBYE)
        except Exception as error:
            self._replies.put(Lost(reason_of(error)))

    def send(self, request: bytes) -> None:
        self._requests.put(request)

    def wait(self, limit: float) -> Any:
        try:
            reply = self._replies.get(timeout=limit)
        except queue.Empty:
            reply = Lost(_SILENCE)
        if isinstance(reply, Lost):
            self.end()
            raise reply
        return reply

    def end(self) -> None:
        self._requests.put(None)
        self._replies.put(Lost("the connection is closed"))
        self._thread.join(0.5)  # so that the server is free when we return


_SILENCE = "no answer came"
_CAUSES = {
    _SILENCE: f"no answer came in {CONNECT_SECONDS} s; it may be busy with another client",
    "matches key": "it has another key, or serves through a tracker",
    service.FUNCTION: "it is a plain TVM server; start it with `tvm-acl-fusion serve`",
    "Check failed": "what listens there is not an RPC server, or is a tunnel with no server behind it",
}


class RemoteLink(Link):
    def __init__(self, name: str, connect: Callable[[], rpc.RPCSession]) -> None:
        self.name = name
        self._conversation = _Conversation(lambda: connect().get_function(service.FUNCTION))
        try:
            self._conversation.wait(CONNECT_SECONDS)
        except Lost as error:
            cause = next((cause for sign, cause in _CAUSES.items() if sign in str(error)), error)
            raise RpcError(f"cannot connect to {name}: {cause}") from None

    def _exchange(self, request: bytes, limit: float) -> bytes:
        self._conversation.send(request)
        try:
            return bytes(self._conversation.wait(limit))
        except Lost:
            raise Lost("its process died, or the connection was cut") from None

    def close(self) -> None:
        self._conversation.end()


def ask_tracker(tracker: Address) -> tuple[Counter[str], Counter[str]]:
    """By key, how many servers it has, and how many of those are free."""
    where = tracker.reach("tracker")
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask() -> None:
        try:
            replies.put(rpc.connect_tracker(*where).summary())
        except (OSError, RuntimeError):
            replies.put(None)

    threading.Thread(target=ask, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        if (summary := replies.get(timeout=REACH_SECONDS)) is not None:
            servers = Counter(server["key"].removeprefix("server:") for server in summary["server_info"])
            return servers, Counter({key: entry["free"] for key, entry in summary["queue_info"].items()})
    raise RpcError(f"what listens at {tracker} does not answer as a tracker does")


@dataclass(frozen=True)
class Site:
    """Where devices are: at one server, behind a tracker, or with neither in this machine."""

    server: Address | None = None
    tracker: Address | None = None
    key: str = ""

    @classmethod
    def parse(cls, server: str | None, tracker: str | None, key: str | None) -> "Site":
        check_key(key or "")
        if server is not None and tracker is not None:
            raise InputError("give the address of a server (rpc) or of a tracker, not both")
        if tracker is not None and not key:
            raise InputError("a tracker needs a key, which says which of its devices to use")
        if key and server is None and tracker is None:
            raise InputError("a key goes with the address of a tracker or of a server (rpc)")
        if tracker is not None:
            return cls(None, Address.parse(tracker), key or "")
        return cls(None if server is None else Address.parse(server), None, key or "")

    def count(self) -> int:
        """How many devices there are, free or not."""
        if not self.tracker:
            return 1
        keys = ask_tracker(self.tracker)[0]
        if self.key not in keys:
            known = f"its keys are {', '.join(sorted(keys))}" if keys else "no server has joined it"
            raise RpcError(f"the tracker at {self.tracker} has no device with the key {self.key!r}; {known}")
        return keys[self.key]

    def check_free(self) -> None:
        """A request that a tracker cannot meet stays in its queue, ahead of other clients'."""
        if self.tracker and not ask_tracker(self.tracker)[1][self.key]:
            raise RpcError(f"the tracker at {self.tracker} has no free device with the key {self.key!r}")

    def connect(self) -> Link:
        if self.tracker:
            self.count()
            where = self.tracker.reach("tracker")
            name = f"a device with the key {self.key!r} of the tracker at {self.tracker}"
            return RemoteLink(name, lambda: rpc.connect_tracker(*where).request(self.key))
        if self.server:
            where = self.server.reach("server")
            name = f"the server at {self.server}" + f" with the key {self.key!r}" * bool(self.key)
            return RemoteLink(name, lambda: rpc.connect(*where, self.key))
        return LocalLink()
