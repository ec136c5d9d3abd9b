"""Runs the sampling process, which reads orders from standard input and writes rows out.

Each source has a thread, so that a server which is slow to answer delays no other reading.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import msgspec

from harness.telemetry.gpu import GpuSource
from harness.telemetry.processes import HostSource, ProcessSource, engine_processes
from harness.telemetry.rows import (
    Done,
    Missing,
    Row,
    SamplingTarget,
    UnavailableError,
    encode_row,
)
from harness.telemetry.scrape import ServerSource

# Short cells need close samples, and long ones do not: periods grow with the time gone by.
STRETCH = 0.05
LONGEST_PERIOD_S = 2.0

Emit = Callable[[Row], None]


class Source(Protocol):
    """Reads one kind of counter for the length of one cell."""

    period_s: float

    def first(self) -> Iterator[Row]:
        """Read before the load, while the engine is idle."""

    def sample(self) -> Iterator[Row]: ...

    def last(self) -> Iterator[Row]:
        """Read after the load."""


class Watch(threading.Thread):
    def __init__(self, what: str, open_source: Callable[[], Source], emit: Emit) -> None:
        super().__init__(name=what, daemon=True)
        self._open_source, self._emit = open_source, emit
        self.ready, self.ending = threading.Event(), threading.Event()

    def run(self) -> None:
        try:
            self._follow(self._open_source())
        except UnavailableError as error:
            self._emit(Missing(what=self.name, reason=str(error)))
        except Exception as error:  # Drivers and sandboxes raise undocumented errors.
            self._emit(Missing(what=self.name, reason=f"Reading it failed: {error!r}."))
        finally:
            self.ready.set()

    def _follow(self, source: Source) -> None:
        self._send(source.first())
        self.ready.set()
        began = time.monotonic()
        while True:
            stretched = min(STRETCH * (time.monotonic() - began), LONGEST_PERIOD_S)
            if self.ending.wait(max(source.period_s, stretched)):
                break
            self._send(source.sample())
        self._send(source.last())

    def _send(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._emit(row)


def start_watches(target: SamplingTarget, emit: Emit) -> list[Watch]:
    engine = engine_processes(target.pid, target.url)
    watches = [
        Watch("gpu", lambda: GpuSource(target, engine), emit),
        Watch("processes", lambda: ProcessSource(target, engine), emit),
        Watch("host", lambda: HostSource(target, engine), emit),
        Watch("server", lambda: ServerSource(target), emit),
    ]
    for watch in watches:
        watch.start()
    for watch in watches:
        watch.ready.wait()
    return watches


def stop_watches(watches: list[Watch]) -> None:
    for watch in watches:
        watch.ending.set()
    for watch in watches:
        watch.join()


def main() -> None:
    orders = sys.stdin.buffer
    target = msgspec.json.decode(orders.readline(), type=SamplingTarget)
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:

        def emit(row: Row) -> None:
            output.write(encode_row(row))  # A buffered writer takes one thread's bytes at a time.
            output.flush()

        watches: list[Watch] = []
        for order in orders:
            stop_watches(watches)
            watches = start_watches(target, emit) if order == b"start\n" else []
            emit(Done())
