"""Real servers and trackers on loopback, and a relay that can cut their connections."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from tvm.rpc.tracker import Tracker

from tvm_acl_fusion.rpc.address import Address
from tvm_acl_fusion.rpc.tracker import query_tracker

ROOT = Path(__file__).parents[2]
BOARD = ROOT / "build/board"
COMMAND = [sys.executable, "-m", "tvm_acl_fusion"]
# As on a board: importing any of these fails, and TVM loads no compiler.
_ON_A_BOARD = """
import os, sys
os.environ["TVM_USE_RUNTIME_LIB"] = "1"
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "psutil", "cloudpickle", "tornado"]))
from tvm_acl_fusion.cli import main
main()
"""


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


class Server(contextlib.AbstractContextManager):
    def __init__(self, *options, port=0, command=(sys.executable, "-c", _ON_A_BOARD), **environment):
        self._folder = tempfile.TemporaryDirectory()  # a server that is killed leaves its own behind
        self.process = subprocess.Popen(
            [*command, "serve", "--port", str(port), *options],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": self._folder.name} | environment,
        )
        self.folder = Path(self._folder.name)
        self.greeting = self.process.stdout.readline()
        self.address = self.greeting.split()[2]
        self.port = Address.parse(self.address).port

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __exit__(self, *error):
        self.process.terminate()
        self.process.wait(60)
        self.process.stdout.close()
        self._folder.cleanup()


@contextlib.contextmanager
def tracked(count, key="board"):
    """Yields a tracker's address, and the servers that have joined it."""
    tracker = Tracker("127.0.0.1", port := free_port(), port + 50, silent=True)
    address = Address("127.0.0.1", tracker.port)
    with contextlib.ExitStack() as stack:
        stack.callback(tracker.terminate)
        servers = [stack.enter_context(Server("--tracker", str(address), "--key", key)) for _ in range(count)]
        wait_for(lambda: query_tracker(address).free[key] == count)
        yield str(address), servers


class Relay(contextlib.AbstractContextManager):
    """Stands between clients and a server, as a tunnel does. It records the traffic, after `edit` has changed it."""

    def __init__(self, port, edit=lambda data: data):
        self._edit, self.traffic = edit, bytearray()
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._trigger, self._is_silent, self.cuts = [self._listener], None, False, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_at(self, trigger, silently=False):
        """Cuts the next connection to carry these bytes. If silently, the client is not told."""
        self._trigger, self._is_silent = trigger, silently

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [client, server]
                told = {client, server}
                for ends in [(client, server), (server, client)]:
                    threading.Thread(target=self._carry, args=[*ends, told], daemon=True).start()

    def _carry(self, source, sink, told):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if self._trigger and self._trigger in data:
                    self._trigger, self.cuts = None, self.cuts + 1
                    if self._is_silent:
                        told.remove(source)
                    break
                self.traffic += (data := self._edit(data))
                sink.sendall(data)
        _shut(told)

    def __exit__(self, *error):
        _shut(self._sockets)
        for end in self._sockets:
            end.close()


def _shut(sockets):
    for end in list(sockets):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def emulated_board(cpu="cortex-a76"):
    """A server under QEMU, which raises SIGILL for an instruction that this CPU lacks."""
    if not (BOARD / "python").exists():
        subprocess.run([ROOT / "scripts/emulate_board"], check=True)
    assert not [*BOARD.glob("site/**/libtvm_compiler*"), *BOARD.glob("site/onnx*")]
    return Server(command=[BOARD / "python", "-m", "tvm_acl_fusion"], QEMU_CPU=cpu)
