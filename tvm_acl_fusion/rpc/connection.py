"""Connects a client to the service on one device: in a local worker, at a server, or through a tracker."""

import contextlib
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from tvm_acl_fusion import errors
from tvm_acl_fusion.errors import ConnectionLost, InputError, RpcError
from tvm_acl_fusion.hardware.description import Hardware
from tvm_acl_fusion.rpc import channel, messages, service
from tvm_acl_fusion.rpc.address import Address, check_key
from tvm_acl_fusion.rpc.channel import BadMac, Channel, receive_exactly
from tvm_acl_fusion.rpc.secret import HOW_TO_GIVE_IT, default_source, find_secret
from tvm_acl_fusion.runtime.worker import Worker

CONNECT_SECONDS = 8  # how long a client waits for a busy server
_HANDSHAKE_SECONDS = 8
_REQUEST_SECONDS = 600.0  # enough to upload a model to a slow board, and for its driver to build the kernels
_GRACE_SECONDS = 5  # added to a request's time limit, for the network round trip


class AuthenticationError(RpcError):
    """The client and the server do not have the same secret."""


class _Busy(RpcError):
    """The server has another client."""


class Connection(ABC):
    """Carries one request at a time to a device's service. It is unusable after `ConnectionLost`."""

    name: str
    address: Address | None = None

    def call(self, name: str, limit: float = _REQUEST_SECONDS, **arguments: Any) -> Any:
        """Calls a method of `service.Service`. Past `limit` seconds, the process that runs it ends itself."""
        request = messages.pack({"name": name, "limit": limit, "arguments": arguments})
        start = time.monotonic()
        try:
            reply = messages.unpack(self._exchange(request, limit + _GRACE_SECONDS))
        except ConnectionLost as error:
            reason = f"no answer came in {limit:.0f} s" if time.monotonic() - start >= limit else error
            raise ConnectionLost(f"lost {self.name}: {reason}") from None
        if "error" in reply:
            kinds = (errors.InputError, errors.ModelError, errors.TargetError)
            kind = next((kind for kind in kinds if kind.__name__ == reply["error"]), RpcError)
            raise kind(f"on {self.name}: {reply['message']}")
        return reply["result"]

    def hardware(self, opencl: bool, device: int | str | None) -> Hardware:
        return Hardware.from_message(self.call("describe", 60, opencl=opencl, device=device))

    @abstractmethod
    def _exchange(self, request: bytes, limit: float) -> bytes: ...

    @abstractmethod
    def close(self) -> None:
        """Closes the connection. Any thread may call this, and a request in progress raises `ConnectionLost`."""


class LocalConnection(Connection):
    """Connects to a local worker process through a pipe, so that no port is opened."""

    name = "the local worker"

    def __init__(self) -> None:
        self._worker = Worker(service.__name__)

    def _exchange(self, request: bytes, limit: float) -> bytes:
        return bytes(self._worker.call(limit, service.handle_request, request))

    def close(self) -> None:
        self._worker.close()


class RemoteConnection(Connection):
    """Connects to a `serve` and authenticates. With no `secret`, it takes that of the variable or the file."""

    def __init__(self, address: Address, key: str, secret: str | None) -> None:
        self.address = address
        self.name = f"the server at {address}" + (f" with the key {key!r}" if key else "")
        self._in_use = threading.Lock()
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(address.connect("server"))
            try:
                self._channel = _handshake(sock, key, secret)
            except RpcError as error:
                raise type(error)(f"cannot connect to {self.name}: {error}") from None
            on_failure.pop_all()

    def _exchange(self, request: bytes, limit: float) -> bytes:
        deadline = time.monotonic() + limit
        try:
            with self._in_use:
                self._channel.send(request, deadline)
                return self._channel.receive(deadline)
        except OSError as error:
            self.close()
            reason = error if isinstance(error, BadMac) else "its process died, or the connection was cut"
            raise ConnectionLost(reason) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that waits for a reply
        with self._in_use:
            self._channel.socket.close()


def _exchange_hellos(sock: socket.socket, deadline: float) -> tuple[bytes, bytes]:
    """Returns the client's hello and the server's."""
    channel.configure(sock)
    sock.sendall(ours := channel.new_hello())
    theirs = receive_exactly(sock, channel.HELLO.size, deadline)
    magic, version, _ = channel.HELLO.unpack(theirs)
    if magic != channel.MAGIC:
        raise RpcError("what listens there is not `tvm-acl-fusion serve`")
    if version != channel.PROTOCOL:
        raise RpcError(
            f"the server speaks protocol version {version}, and the client {channel.PROTOCOL}; "
            "install the same release of tvm-acl-fusion on both"
        )
    return ours, theirs


def _handshake(sock: socket.socket, key: str, given: str | None) -> Channel:
    """Performs the client's side of the handshake that `channel` describes."""
    deadline = time.monotonic() + _HANDSHAKE_SECONDS
    try:
        hellos = _exchange_hellos(sock, deadline)
        if not (secret := given or find_secret()):
            raise AuthenticationError(f"it needs its secret, and none was given. {HOW_TO_GIVE_IT}")
        server = Channel(sock, secret, *hellos, is_server=False)
        sock.sendall(server.client_proof())
        if receive_exactly(sock, 1, deadline) != channel.ACCEPTED:
            source = "that was given" if given else f"in {default_source()}"
            raise AuthenticationError(f"the secret {source} is not this server's. {HOW_TO_GIVE_IT}")
        status = messages.unpack(server.receive(deadline))
    except BadMac:
        raise AuthenticationError("what listens there does not know the secret, so nothing was sent to it") from None
    except TimeoutError:
        raise RpcError(f"no answer came in {_HANDSHAKE_SECONDS} s") from None
    except OSError:
        raise RpcError(
            "it hung up, as does a plain TVM server, the `serve` of release 0.1.0, or a tunnel with no server behind "
            "it; start this release's `tvm-acl-fusion serve` there"
        ) from None
    if status["key"] != key:
        raise RpcError(f"it has another key, {status['key']!r}")
    if status["is_busy"]:
        raise _Busy("it is busy with another client")
    if status["error"]:
        raise RpcError(status["error"])
    return server


@dataclass(frozen=True)
class Endpoint:
    """Says where the devices are: at one server, behind a tracker, or with neither on this machine."""

    server: Address | None = None
    tracker: Address | None = None
    key: str = ""
    secret: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, server: str | None, tracker: str | None, key: str | None, secret: str | None = None) -> "Endpoint":
        check_key(key or "")
        if server is not None and tracker is not None:
            raise InputError("give the address of a server (rpc) or of a tracker, not both")
        if tracker is not None and not key:
            raise InputError("a tracker needs a key, which says which of its devices to use")
        if key and server is None and tracker is None:
            raise InputError("a key goes with the address of a tracker or of a server (rpc)")
        if secret is not None:
            if not isinstance(secret, str) or not (secret := secret.strip()):
                raise InputError(f"a secret must be a string that is not empty. {HOW_TO_GIVE_IT}")
            if server is None and tracker is None:
                raise InputError("a secret goes with the address of a tracker or of a server (rpc)")
        if tracker is not None:
            return cls(None, Address.parse(tracker), key or "", secret)
        return cls(None if server is None else Address.parse(server), None, key or "", secret)

    def _servers(self) -> list[Address]:
        if not self.tracker:
            return [self.server] if self.server else []
        from tvm_acl_fusion.rpc.tracker import query_tracker  # only now, because it imports all of TVM

        servers = query_tracker(self.tracker).servers
        if self.key not in servers:
            known = f"its keys are {', '.join(sorted(servers))}" if servers else "no server has joined it"
            raise RpcError(f"the tracker at {self.tracker} has no device with the key {self.key!r}; {known}")
        return servers[self.key]

    def count(self) -> int:
        """Returns how many devices there are, free or busy."""
        return len(self._servers()) or 1

    def connect(self, held: Collection[Connection] = ()) -> Connection:
        """Connects to the first free device that is not among `held`. Waits for a busy one up to CONNECT_SECONDS."""
        if not (self.server or self.tracker):
            return LocalConnection()
        deadline, taken = time.monotonic() + CONNECT_SECONDS, {connection.address for connection in held}
        while True:
            failures = []
            for address in self._servers():
                try:
                    if address not in taken:
                        return RemoteConnection(address, self.key, self.secret)
                except RpcError as error:
                    failures.append(error)
            if not failures:
                raise RpcError(f"the tracker at {self.tracker} has no other device with the key {self.key!r}")
            busy = [error for error in failures if isinstance(error, _Busy)]
            if not busy or time.monotonic() > deadline:
                refusals = [error for error in failures if isinstance(error, AuthenticationError)]
                raise (busy or refusals or failures)[0]
            time.sleep(0.05)
