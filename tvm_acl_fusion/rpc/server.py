"""TVM's RPC server under a supervisor.

The supervisor holds the port and forks TVM's listener, again whenever that ends. The listener forks a process for
each client, and ends when one of those crashes. Only they touch a driver, so every client gets a fresh one.
"""

import contextlib
import ctypes
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NoReturn

import tvm
from tvm.rpc.server import _listen_loop  # private: `Server` cannot keep its port through a crash

from tvm_acl_fusion.errors import InputError, RpcError, reason_of
from tvm_acl_fusion.rpc import service
from tvm_acl_fusion.rpc.address import Address, check_key
from tvm_acl_fusion.rpc.link import ask_tracker
from tvm_acl_fusion.rpc.worker import end_with_the_peer

_PR_SET_PDEATHSIG = 1
_HANDSHAKE_SECONDS = 2  # a peer that connects and says nothing holds the listener for no longer
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}  # notices a pulled cable


def _limit_reads(connection: socket.socket, seconds: int) -> None:
    """Not `settimeout`, which would make the socket non-blocking under TVM's C++."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


class _Port(socket.socket):
    client: socket.socket

    def accept(self) -> tuple[socket.socket, Any]:
        self.client, address = super().accept()
        _limit_reads(self.client, _HANDSHAKE_SECONDS)
        self.client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
            self.client.setsockopt(socket.IPPROTO_TCP, option, value)
        return self.client, address


def _open_port(bind: str, port: int) -> _Port:
    if not 0 <= port < 65536:
        raise InputError(f"a port is a number from 0 to 65535, not {port}")
    try:
        family, _, _, _, where = socket.getaddrinfo(bind, port, type=socket.SOCK_STREAM)[0]
        return _Port(fileno=socket.create_server(where[:2], family=family).detach())
    except (OSError, UnicodeError) as error:
        raise RpcError(f"cannot listen on {Address(bind, port)}: {getattr(error, 'strerror', None) or error}") from None


def _end_with_the_parent() -> None:
    """With no thread to watch for it, because the listener forks."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _listen(port: _Port, key: str, tracker: Address | None, folder: str) -> None:
    _end_with_the_parent()
    os.setsid()  # Ctrl-C is for the supervisor, which then kills this group
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    tempfile.tempdir = folder
    os.chdir(folder)  # TVM returns to this folder after each client, and fails if it is gone or closed to us
    multiprocessing.set_start_method("fork", force=True)
    logging.getLogger("RPCServer").setLevel(logging.WARNING)

    def start_session() -> None:
        port.close()
        _limit_reads(port.client, 0)
        end_with_the_peer(port.client.fileno())
        _end_with_the_parent()

    tvm.register_global_func("tvm.rpc.server.start", start_session, override=True)
    tvm.register_global_func(service.FUNCTION, service.answer, override=True)
    host, number = port.getsockname()[:2]
    # Of a server on all addresses, the tracker passes on the one that it sees.
    _listen_loop(port, number, key, tracker, None, None if ipaddress.ip_address(host).is_unspecified else host)


def serve(bind: str, port: int, tracker: str | None, key: str, say: Callable[[str], object]) -> NoReturn:
    """Until Ctrl-C or SIGTERM. The port 0 stands for any that is free."""
    check_key(key)
    if tracker and not key:
        raise InputError("a tracker needs a key, under which clients ask for this device")
    registry = Address.parse(tracker) if tracker else None
    if registry:
        ask_tracker(registry)
    listening = _open_port(bind, port)
    address = Address(*listening.getsockname()[:2])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if not ipaddress.ip_address(address.host).is_loopback:
        say(
            f"Warning: whoever can reach {address} can run any code on this machine as you. There is no password and "
            "no encryption, and a key is only a label. Leave out --bind and use an SSH tunnel unless you trust "
            "everyone on the network."
        )
    say(f"Serving on {address}" + f" with the key {key}" * bool(key) + f" for the tracker {registry}" * bool(registry))
    while True:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if not (listener := os.fork()):
                try:
                    _listen(listening, key, registry, folder)
                except Exception as error:
                    say(f"Starting afresh after a fault: {reason_of(error)}")
                finally:
                    os._exit(1)
            try:
                os.waitpid(listener, 0)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(listener, signal.SIGKILL)
        time.sleep(0.1)  # a fault that comes back at once must not take a whole core
