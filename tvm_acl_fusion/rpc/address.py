"""HOST:PORT, and whether anything listens there."""

import socket
from typing import NamedTuple

from tvm_acl_fusion.errors import InputError, RpcError

REACH_SECONDS = 4


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = str(text).rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise InputError(f"the address {text!r} is not of the form HOST:PORT, as in 127.0.0.1:9090")
        return cls(host.removeprefix("[").removesuffix("]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def reach(self, what: str) -> "Address":
        """The numeric address that answered. TVM's own client waits for minutes, and then names no cause."""
        try:
            with socket.create_connection(self, REACH_SECONDS) as probe:
                return Address(*probe.getpeername()[:2])
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise RpcError(f"cannot reach the {what} at {self}: {reason}") from None


def check_key(key: str) -> None:
    """TVM's handshake ends a key at the first blank, and counts its characters as bytes."""
    if not isinstance(key, str) or not (key.isascii() and key.isprintable()) or " " in key:
        raise InputError(f"a key is ASCII text with no blanks, not {key!r}")
