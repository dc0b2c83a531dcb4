"""Implements the wire protocol: a challenge and response, and then messages that each carry a MAC.

1. Both ends send a hello: the magic bytes, the protocol version and a random nonce.
2. Both derive a session key from the secret and the two hellos. The client sends a MAC as its proof.
3. The server sends REFUSED and hangs up, or ACCEPTED and a first message, whose MAC is the server's proof.

The secret never travels. A MAC covers the sender and a sequence number, so a peer that relays a handshake between a
real client and a real server cannot add, change or replay a message. Nothing is encrypted.
"""

import hmac
import os
import secrets
import socket
import struct
import time

PROTOCOL = 5
MAGIC = b"acl-rpc\n"
HELLO = struct.Struct("<8sI32s")  # the same in every version, so that a mismatch can be reported
MAC_SIZE = 32
REFUSED, ACCEPTED = b"\0", b"\1"

_LENGTH = struct.Struct("<Q")
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}  # detects a dead peer


class BadMac(ConnectionError):
    """A message does not come from a peer that knows the secret."""


def new_hello() -> bytes:
    return HELLO.pack(MAGIC, PROTOCOL, secrets.token_bytes(32))


def configure(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _set_deadline(connection: socket.socket, deadline: float | None) -> None:
    if deadline is not None and deadline <= time.monotonic():
        raise TimeoutError
    connection.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-3))


def receive_exactly(connection: socket.socket, size: int, deadline: float | None) -> bytes:
    """Raises OSError if the peer hangs up first, or if `time.monotonic` passes the deadline."""
    chunks = []
    while size:
        _set_deadline(connection, deadline)
        if not (chunk := connection.recv(min(size, 1 << 20))):
            raise ConnectionResetError("the peer hung up")
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


class Channel:
    """Sends and receives authenticated messages. Every failure is an OSError, after which the channel is unusable."""

    def __init__(
        self, connection: socket.socket, secret: str, client_hello: bytes, server_hello: bytes, is_server: bool
    ) -> None:
        self.socket = connection
        self._key = hmac.digest(os.fsencode(secret), client_hello + server_hello, "sha256")
        self._ours, self._theirs = (b"server", b"client") if is_server else (b"client", b"server")
        self._sent = self._received = 0

    def client_proof(self) -> bytes:
        return hmac.digest(self._key, b"proof", "sha256")

    def _mac(self, sender: bytes, number: int, data: bytes) -> bytes:
        mac = hmac.new(self._key, sender + _LENGTH.pack(number), "sha256")
        mac.update(data)
        return mac.digest()

    def send(self, message: bytes, deadline: float | None = None) -> None:
        # The length has its own MAC, so that a forged one cannot make the receiver fill its memory.
        for part in (_LENGTH.pack(len(message)), message):
            for data in (part, self._mac(self._ours, self._sent, part)):
                _set_deadline(self.socket, deadline)
                self.socket.sendall(data)
            self._sent += 1

    def receive(self, deadline: float | None = None) -> bytes:
        (size,) = _LENGTH.unpack(self._receive_part(_LENGTH.size, deadline))
        return self._receive_part(size, deadline)

    def _receive_part(self, size: int, deadline: float | None) -> bytes:
        part, mac = (receive_exactly(self.socket, count, deadline) for count in (size, MAC_SIZE))
        if not hmac.compare_digest(mac, self._mac(self._theirs, self._received, part)):
            raise BadMac("a message failed authentication")
        self._received += 1
        return part
