"""Latency limits, as in `ttft.p99=500ms,tpot.p99=50ms`."""

import re

from msgspec import Struct

from harness.results.metrics import Metrics
from tokendyno_errors import UsageError

METRICS = ("ttft", "tpot", "itl", "e2e", "stall")
STATISTICS = ("mean", "p50", "p90", "p99", "max")
ALIASES = {"e2el": "e2e", "median": "p50"}  # As `vllm bench serve` spells them.
UNITS_MS = {"us": 1e-3, "µs": 1e-3, "ms": 1.0, "s": 1e3}

_LIMIT = re.compile(r"(\w+)(?:\.(\w+))?\s*(?:<=|[=<:])\s*(\d+\.?\d*|\.\d+)\s*(\w*)")


class SloError(UsageError):
    """An SLO that cannot be read."""


class Limit(Struct, frozen=True):
    metric: str
    statistic: str
    limit_ms: float

    def __str__(self) -> str:
        return f"{self.metric}.{self.statistic}={self.limit_ms:g}ms"


class Slo(Struct, frozen=True):
    limits: tuple[Limit, ...]

    def __str__(self) -> str:
        return ",".join(map(str, self.limits))

    def breaches(self, metrics: Metrics) -> list[str]:
        """Says which limits a cell broke. A figure that does not exist breaks none."""
        if not metrics.requests_ok:
            return ["no request succeeded"]
        broken = []
        for limit in self.limits:
            value_ms = getattr(getattr(metrics, f"{limit.metric}_ms"), limit.statistic)
            if value_ms is not None and value_ms > limit.limit_ms:
                name = f"{limit.metric}.{limit.statistic}"
                broken.append(f"{name} was {value_ms:,.1f} ms, over {limit.limit_ms:,g} ms")
        return broken


def parse_slo(text: str) -> Slo:
    parts = [part.strip() for part in text.lower().split(",") if part.strip()]
    return Slo(tuple(_parse_limit(part) for part in parts or [text]))


def _parse_limit(text: str) -> Limit:
    match = _LIMIT.fullmatch(text)
    if not match:
        raise SloError(f"{text!r} is not an SLO limit. Write them as ttft.p99=500ms,tpot.p99=50ms.")
    metric, statistic, number, unit = match.groups()
    if unit not in UNITS_MS:
        raise SloError(f"The SLO limit {text!r} needs a unit: ms or s.")
    if not float(number):
        raise SloError(f"The SLO limit {text!r} must be above zero.")
    return Limit(
        _one_of(METRICS, metric, "metric"),
        _one_of(STATISTICS, statistic or "p99", "statistic"),
        float(number) * UNITS_MS[unit],
    )


def _one_of(known: tuple[str, ...], name: str, noun: str) -> str:
    name = ALIASES.get(name, name)
    if name not in known:
        raise SloError(f"An SLO has no {noun} {name!r}. Use one of: {', '.join(known)}.")
    return name
