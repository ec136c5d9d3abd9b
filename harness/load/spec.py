"""Describes how hard and how long to drive a server."""

import math
from typing import Literal

from msgspec import Struct

from tokendyno_errors import UsageError

Arrival = Literal["poisson", "constant", "gamma"]

MAX_CONCURRENCY = 100_000
MAX_REQUESTS = 10_000_000
MAX_SECONDS = 10_000_000
MAX_WORKERS = 1_024


class LoadError(UsageError):
    """A load that cannot be offered as it was described."""


class Load(Struct, frozen=True, kw_only=True):
    """A closed loop (`concurrency`), an open loop (`rate`), or with neither, a replay.

    With neither `requests` nor `duration_s`, the workload is sent once through. A load that needs
    more requests than the workload has goes round again, with fresh tokens.
    """

    concurrency: int | None = None
    rate: float | None = None  # Requests per second.
    arrival: Arrival = "poisson"
    burstiness: float = 1.0  # The gamma shape: 1 is Poisson, and less is burstier.
    requests: int | None = None
    duration_s: float | None = None  # Sending stops then; what is in flight runs to its end.
    timeout_s: float = 600.0  # For one whole request.
    cancel_share: float = 0.0  # The share of requests that hang up midway.
    seed: int = 0
    workers: int | None = None  # None: as many as the load could need.
    ray: str | None = None  # The address of a Ray cluster to run the workers on.

    def __post_init__(self) -> None:
        if self.concurrency is not None and self.rate is not None:
            raise LoadError("Give a concurrency or a rate, not both.")
        if self.requests is not None and self.duration_s is not None:
            raise LoadError("Give a number of requests or a duration, not both.")
        _check("concurrency", self.concurrency, MAX_CONCURRENCY)
        _check("rate", self.rate)
        _check("burstiness", self.burstiness)
        _check("number of requests", self.requests, MAX_REQUESTS)
        _check("duration", self.duration_s, MAX_SECONDS)
        _check("timeout", self.timeout_s, MAX_SECONDS)
        _check("number of workers", self.workers, MAX_WORKERS)
        if self.rate and self.duration_s:
            _check("rate times the duration", self.rate * self.duration_s, MAX_REQUESTS)
        if not 0 <= self.cancel_share < 1:
            raise LoadError(
                f"The share to cancel must be at least 0 and under 1, not {self.cancel_share:g}."
            )

    @property
    def replay(self) -> bool:
        return self.concurrency is None and self.rate is None


def _check(name: str, value: float | None, limit: float = math.inf) -> None:
    if value is None:
        return
    if not 0 < value < math.inf:
        raise LoadError(f"The {name} must be a number above zero, not {value:g}.")
    if value > limit:
        raise LoadError(f"The {name} can be {limit:,} at most, not {value:,.10g}.")
