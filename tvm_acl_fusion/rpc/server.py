"""Implements `serve`: a supervisor holds the port, authenticates peers, and forks for one client at a time.

Only that process parses a request or touches a driver, so every client gets a fresh driver and may crash it. TVM's
own RPC protocol is not served, because it lets any peer call every global function.
"""

import contextlib
import ctypes
import hmac
import ipaddress
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from tvm_acl_fusion.errors import InputError, RpcError, reason_of
from tvm_acl_fusion.rpc import channel, messages, service
from tvm_acl_fusion.rpc.address import Address, check_key
from tvm_acl_fusion.rpc.channel import Channel
from tvm_acl_fusion.rpc.secret import default_source, server_secret
from tvm_acl_fusion.runtime.discovery import this_hardware
from tvm_acl_fusion.runtime.worker import exit_on_disconnect

if TYPE_CHECKING:
    from tvm_acl_fusion.rpc.tracker import Registration

MAX_HANDSHAKES = 256  # well under the usual limit of 1,024 open files
_HANDSHAKE_SECONDS = 8
_HANDSHAKE_SIZE = channel.HELLO.size + channel.MAC_SIZE
_POLL_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


@dataclass
class _Handshake:
    """Tracks a peer that has not proved yet that it knows the secret."""

    server_hello: bytes
    deadline: float
    received: bytes = b""


class _Child(NamedTuple):
    """Identifies the process that serves the current client, and its temporary folder."""

    pid: int
    folder: str


class _Supervisor:
    """Runs an event loop that never blocks on a peer. It has no threads, because it forks."""

    def __init__(
        self, port: socket.socket, key: str, secret: str, entry: "Registration | None", log: Callable[[str], object]
    ) -> None:
        self._port, self._key, self._secret, self._registration, self._log = port, key, secret, entry, log
        self._handshakes: dict[socket.socket, _Handshake] = {}  # the oldest first
        self._child: _Child | None = None

    def run(self) -> NoReturn:
        self._port.setblocking(False)
        next_refresh = 0.0
        try:
            while True:
                if self._registration and time.monotonic() >= next_refresh:
                    self._registration.refresh(is_free=not self._child)
                    next_refresh = time.monotonic() + _POLL_SECONDS
                self._poll()
        finally:
            self._end_child()

    def _poll(self) -> None:
        ready = select.select([*self._handshakes, self._port], [], [], _POLL_SECONDS)[0]
        if self._child and os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self._end_child()
        for peer, handshake in list(self._handshakes.items()):
            try:
                is_over = self._advance(peer, handshake) if peer in ready else time.monotonic() > handshake.deadline
            except OSError:
                is_over = True
            if is_over:
                self._drop(peer)
        if self._port in ready:
            with contextlib.suppress(OSError):  # the peer has gone already
                self._accept()

    def _accept(self) -> None:
        if len(self._handshakes) >= MAX_HANDSHAKES:
            self._drop(next(iter(self._handshakes)))
        peer = self._port.accept()[0]
        self._handshakes[peer] = _Handshake(channel.new_hello(), time.monotonic() + _HANDSHAKE_SECONDS)
        peer.setblocking(False)
        channel.configure(peer)
        peer.sendall(self._handshakes[peer].server_hello)

    def _drop(self, peer: socket.socket) -> None:
        del self._handshakes[peer]
        peer.close()

    def _advance(self, peer: socket.socket, handshake: _Handshake) -> bool:
        """Reads what the peer has sent, and returns whether its handshake is over."""
        handshake.received += (data := peer.recv(_HANDSHAKE_SIZE - len(handshake.received)))
        if not data or not channel.MAGIC.startswith(handshake.received[: len(channel.MAGIC)]):
            return True
        if len(handshake.received) < _HANDSHAKE_SIZE:
            return time.monotonic() > handshake.deadline
        hello, proof = handshake.received[: channel.HELLO.size], handshake.received[channel.HELLO.size :]
        client = Channel(peer, self._secret, hello, handshake.server_hello, is_server=True)
        if not hmac.compare_digest(proof, client.client_proof()):
            peer.sendall(channel.REFUSED)
            return True
        peer.sendall(channel.ACCEPTED)
        if self._child:
            self._send_status(client, is_busy=True)
            return True
        try:
            self._start_child(client)
        except OSError as error:
            self._send_status(client, error=f"it cannot start a process with a temporary folder: {error}")
        return True

    def _send_status(self, client: Channel, is_busy: bool = False, error: str = "") -> None:
        client.send(messages.pack({"key": self._key, "is_busy": is_busy, "error": error}))

    def _start_child(self, client: Channel) -> None:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(os.rmdir, folder := tempfile.mkdtemp())
            pid = os.fork()
            on_failure.pop_all()
        if pid:
            self._child = _Child(pid, folder)
            return
        try:
            self._serve_client(client, folder)
        except ConnectionError:
            pass  # the client has left
        except Exception as error:
            self._log(f"Dropped a client after a fault: {reason_of(error)}")
        finally:
            os._exit(0)

    def _serve_client(self, client: Channel, folder: str) -> NoReturn:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setsid()  # Ctrl-C is for the supervisor, which then kills this group
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for inherited in (self._port, self._registration, *self._handshakes):
            if inherited and inherited is not client.socket:
                inherited.close()
        tempfile.tempdir = folder
        os.chdir(folder)  # the folder that `serve` started in may be gone
        exit_on_disconnect(client.socket.fileno())
        self._send_status(client)
        while True:
            client.send(service.handle_request(client.receive()))

    def _end_child(self) -> None:
        if not self._child:
            return
        (pid, folder), self._child = self._child, None
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # such as a driver's compiler
        os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)


def _open_port(bind: str, port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise InputError(f"a port is a number from 0 to 65535, not {port}")
    try:
        family, _, _, _, where = socket.getaddrinfo(bind, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where[:2], family=family)
    except (OSError, UnicodeError) as error:
        raise RpcError(f"cannot listen on {Address(bind, port)}: {getattr(error, 'strerror', None) or error}") from None


def serve(bind: str, port: int, tracker: str | None, key: str, log: Callable[[str], object]) -> NoReturn:
    """Serves until Ctrl-C or SIGTERM. The port 0 stands for any that is free."""
    check_key(key)
    if tracker and not key:
        raise InputError("a tracker needs a key, under which clients ask for this device")
    registry = Address.parse(tracker) if tracker else None
    if registry:
        from tvm_acl_fusion.rpc.tracker import Registration, query_tracker  # only now, because it imports all of TVM

        query_tracker(registry)
    secret = server_secret()
    this_hardware(False, None)  # naming an x86 CPU loads LLVM, which each client's process would otherwise do again
    listening = _open_port(bind, port)
    address = Address(*listening.getsockname()[:2])
    ip = ipaddress.ip_address(address.host)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if not ip.is_loopback:
        log(
            f"Warning: {address} is open to the network, and models and tensors travel unencrypted. Leave out --bind "
            "and use an SSH tunnel unless everyone on the network may see them."
        )
    with_key = f" with the key {key}" if key else ""
    log(f"Serving on {address}{with_key}" + (f" for the tracker {registry}" if registry else ""))
    log(f"Clients need the secret in {default_source()}, which `tvm-acl-fusion secret` prints")
    entry = Registration(registry, key, None if ip.is_unspecified else address.host, address.port) if registry else None
    _Supervisor(listening, key, secret, entry, log).run()
