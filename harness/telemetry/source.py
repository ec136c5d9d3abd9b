"""Defines what the collector is told to watch, and the interface of each source that it reads."""

from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct

from harness.engines.prometheus_names import Dialect
from harness.telemetry.rows import Row


class SamplingTarget(Struct, frozen=True, kw_only=True):
    pid: int | None  # None for a server that someone else started.
    url: str
    headers: dict[str, str]
    dialects: tuple[Dialect, ...]
    run_pid: int  # The harness. Nothing below it counts as another program.


class UnavailableError(Exception):
    """A source has nothing to give. The message is the reason that the results show."""


class Source(Protocol):
    """Reads one kind of counter for the length of one cell."""

    period_s: float

    def first(self) -> Iterator[Row]:
        """Read before the load, while the engine is idle."""

    def sample(self) -> Iterator[Row]: ...

    def last(self) -> Iterator[Row]:
        """Read after the load."""
