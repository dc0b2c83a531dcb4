"""The devices that a tuner holds, and how it gets them back after a fault."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tvm_acl_fusion.errors import Lost, RpcError, TargetError
from tvm_acl_fusion.rpc.link import Link, Site

PATIENCE_SECONDS = 30.0  # how long all the devices may be away, as when a board restarts its server


@dataclass(eq=False)
class Seat:
    """A place for one device. Through a tracker, another device of the pool may take it after a fault."""

    link: Link | None = None
    has_bench: bool = False
    turn: threading.Lock = field(default_factory=threading.Lock)


class Pool:
    def __init__(self, site: Site, opencl: bool, device: int | str | None) -> None:
        self._site, self._wanted, self._is_closed = site, (opencl, device), False
        self.seats = [Seat() for _ in range(site.count())]
        self.seats[0].link = link = site.connect()
        self._last_seen = time.monotonic()
        try:
            self.hardware = link.hardware(*self._wanted)
        except BaseException:
            link.close()
            raise

    @contextmanager
    def using(self, seat: Seat) -> Iterator[Link]:
        """After a fault the seat gets a new process, because a driver that has failed once may go on failing."""
        with seat.turn:
            link = seat.link = seat.link or self._connect()
            try:
                yield link
            except (Lost, TargetError):
                seat.link, seat.has_bench = None, False
                link.close()
                raise
            finally:
                self._last_seen = time.monotonic()

    def any_seat(self) -> Seat:
        return next((seat for seat in self.seats if seat.link), self.seats[0])

    def _connect(self) -> Link:
        while not self._is_closed:
            try:
                link = self._site.connect()
                hardware = link.hardware(*self._wanted)
            except RpcError as error:
                if not self.any_seat().link and time.monotonic() - self._last_seen > PATIENCE_SECONDS:
                    raise RpcError(f"{error}. The finished records are saved; run this again to resume") from None
                time.sleep(0.2)
                continue
            if hardware.name == self.hardware.name and not self._is_closed:
                return link
            link.close()
            if not self._is_closed:
                raise RpcError(
                    f"{link.name} is {hardware.name}, but tuning began on {self.hardware.name}; "
                    "give each kind of device a key of its own"
                )
        raise RpcError("tuning has stopped")

    def close(self) -> None:
        self._is_closed = True
        for seat in self.seats:
            if link := seat.link:
                link.close()
