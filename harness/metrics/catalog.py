"""The catalog of metrics: each one's name, unit, direction, format and reader.

SLOs, the gate, `tune`, `history` and the reports all look metrics up here. To add a metric, add
one entry to CATALOG.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from harness.metrics.timing import Floats, Latencies
from harness.results.findings import Finding, Severity
from harness.results.metrics import Group, Metrics
from harness.results.run import Cell
from harness.results.sizing import Figures
from tokendyno_errors import UsageError, suggest

Format = Literal["number", "two decimals", "percent"]
PerRequest = Callable[[Latencies], Floats]

THROUGHPUT, GOODPUT = "output_tokens_per_s", "goodput_per_s"
STATISTICS = ("mean", "p50", "p90", "p99", "max")
DEFAULT_STATISTIC = "p99"
# `vllm bench serve` writes e2el and median.
SYNONYMS = {"e2el": "e2e", "median": "p50", "throughput": THROUGHPUT, "goodput": GOODPUT}


@dataclass(frozen=True)
class Metric:
    """One figure of a cell that can be limited, compared or followed over time."""

    name: str  # Its path in a cell of results.json, such as "ttft_ms.p99".
    heading: str  # What a report calls it.
    unit: str  # "ms" for a latency, something ending in "/s" for a rate, or "" for a ratio.
    higher_is_better: bool
    format: Format = "number"
    meaning: str = ""  # A sentence for a caption, where the heading is not enough.
    reader: Callable[[Any], float | None] | None = None  # For a figure derived from stored ones.
    per_request: PerRequest | None = None  # Each request's own value, which goodput needs.
    between_tokens: bool = False  # A reply of one token has no such figure.

    @property
    def short_name(self) -> str:
        """The name without its unit, as in "ttft.p99"."""
        return _without_unit(self.name)

    @property
    def is_latency(self) -> bool:
        return self.unit == "ms"

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    @property
    def median(self) -> "Metric":
        """The p50 of the same distribution, or this metric if it is not part of one."""
        wanted = f"{self.name.rpartition('.')[0]}.p50"
        return next((each for each in CATALOG if each.name == wanted), self)

    def read(self, cell: Metrics | Figures | Group) -> float | None:
        """Return the metric's value in a cell, or None if it was not measured."""
        return self.reader(cell) if self.reader else read_path(cell, self.name)


def read_path(cell: object, path: str) -> float | None:
    """Return the figure at a dotted path, or None if any part of the path was not measured."""
    found: Any = cell
    for key in path.split("."):
        found = getattr(found, key, None)
    return None if found is None else float(found)


def rate(name: str, heading: str, unit: str, meaning: str = "") -> Metric:
    return Metric(name, heading, unit, higher_is_better=True, meaning=meaning)


def ratio(name: str, heading: str, format: Format, meaning: str = "") -> Metric:
    return Metric(name, heading, "", higher_is_better=True, format=format, meaning=meaning)


def latency(
    key: str,
    heading: str,
    meaning: str,
    per_request: PerRequest | None,
    between_tokens: bool = False,
) -> list[Metric]:
    """Return a metric for each statistic of a distribution of times."""
    return [
        Metric(
            f"{key}.{statistic}",
            f"{heading} {statistic}",
            "ms",
            higher_is_better=False,
            meaning=meaning,
            per_request=per_request,
            between_tokens=between_tokens,
        )
        for statistic in STATISTICS
    ]


CATALOG = [
    rate(
        THROUGHPUT,
        "output tok/s",
        "tok/s",
        "Output tok/s: output tokens of successful requests ÷ wall time.",
    ),
    rate(
        "steady_output_tokens_per_s",
        "steady output tok/s",
        "tok/s",
        "Steady: measured without the ramp-up and ramp-down of the load.",
    ),
    rate(
        "input_tokens_per_s",
        "input tok/s",
        "tok/s",
        "Input tok/s: prompt tokens of successful requests ÷ wall time.",
    ),
    rate("total_tokens_per_s", "total tok/s", "tok/s", "Total tok/s: input and output together."),
    rate(
        "late_tokens_per_s",
        "late tok/s per request",
        "tok/s",
        "Late: tokens ÷ E2E of the requests that started in the last fifth of the load.",
    ),
    rate("requests_per_s", "completed req/s", "req/s"),
    rate(
        GOODPUT,
        "goodput req/s",
        "req/s",
        "Goodput: requests per second that met every limit of the SLO.",
    ),
    rate(
        "inputs_per_s",
        "inputs/s",
        "inputs/s",
        "Inputs/s: texts embedded by successful requests ÷ wall time.",
    ),
    *latency(
        "ttft_ms",
        "TTFT",
        "TTFT: time to first token.",
        lambda times: times.wait,
    ),
    *latency(
        "tpot_ms",
        "TPOT",
        "TPOT: time per output token after the first.",
        lambda times: times.tpot,
        between_tokens=True,
    ),
    *latency(
        "itl_ms",
        "ITL",
        "ITL: time between streamed chunks.",
        lambda times: times.stall,  # A request meets a limit on gaps if its longest gap does.
        between_tokens=True,
    ),
    *latency("e2e_ms", "E2E", "E2E: time for the whole request.", lambda times: times.e2e),
    *latency(
        "stall_ms",
        "stall",
        "Stall: a request's longest gap between chunks.",
        lambda times: times.stall,
        between_tokens=True,
    ),
    *latency(
        "sessions.time_ms",
        "session",
        "Session: a session's duration, without the pauses between turns.",
        None,
    ),
    *latency(
        "sessions.first_ttft_ms",
        "first TTFT",
        "First TTFT: of the turn that starts an agent's context.",
        lambda times: np.where(times.first_turn, times.wait, 0),
    ),
    *latency(
        "sessions.later_ttft_ms",
        "later TTFT",
        "Later TTFT: of all other turns.",
        lambda times: np.where(times.first_turn, 0, times.wait),
    ),
    ratio(
        "valid_reply_share",
        "valid replies",
        "percent",
        "Valid replies: tool calls and JSON that fit the request's schema.",
    ),
    ratio("acceptance_rate", "drafts accepted", "percent"),
    ratio(
        "tokens_per_step",
        "tokens per step",
        "two decimals",
        "Tokens per step: llama.cpp counts all steps, and other engines only steps with a draft.",
    ),
    ratio(
        "fairness",
        "fairness",
        "two decimals",
        "Fairness: Jain's index over tenants, where 1 means equal service.",
    ),
]


def find_metric(spelling: str) -> Metric:
    """Look up a metric by any spelling: ttft_ms.p99, TTFT.p99 and ttft are all the same one."""
    for metric in CATALOG:
        if metric.name == spelling:
            return metric
    words = _without_unit(spelling.strip().lower()).split(".")
    name = ".".join(SYNONYMS.get(word, word) for word in words)
    known = {metric.short_name: metric for metric in CATALOG}
    if found := known.get(name) or known.get(f"{name}.{DEFAULT_STATISTIC}"):
        return found
    stem, _, statistic = name.rpartition(".")
    if f"{stem}.{DEFAULT_STATISTIC}" in known:
        raise UsageError(
            f"{stem} has no statistic {statistic!r}. Choose from: {', '.join(STATISTICS)}."
        )
    stems = dict.fromkeys(re.sub(rf"\.({'|'.join(STATISTICS)})$", "", each) for each in known)
    advice = suggest(name, known if statistic in STATISTICS else stems)
    raise UsageError(f"There is no metric {spelling!r}. {advice}")


def find_speed(spelling: str) -> Metric:
    """Look up a rate or a latency. Other metrics cannot be said to be faster or slower."""
    metric = find_metric(spelling)
    if not (metric.is_rate or metric.is_latency):
        raise UsageError(
            f"{metric.name} is not a rate or a latency, so it cannot be compared for speed. "
            f"The gate can hold it to a floor, as in --floor {metric.name}=0.9."
        )
    return metric


def metrics_for(cell: Metrics, names: Iterable[str]) -> list[str]:
    """Return these metric names for a cell. Embeddings count input in place of output."""
    return list(dict.fromkeys(cell.headline if name == THROUGHPUT else name for name in names))


def _without_unit(name: str) -> str:
    return re.sub(r"_ms\b", "", name)


def spoiled_by(cells: Iterable[Cell], name: str) -> Finding | None:
    """Return the first finding that makes a metric unusable in one of these cells.

    A note only does so if the figure is missing too.
    """
    metric = find_metric(name)
    for cell in cells:
        missing = metric.read(cell) is None
        for finding in cell.findings:
            if finding.marks(metric.name) and (missing or finding.severity is not Severity.NOTE):
                return finding
    return None
