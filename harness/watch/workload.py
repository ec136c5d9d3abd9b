"""Derives a workload from the watched servers' histograms of lengths. It holds no prompt."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.results.watch import DerivedWorkload
from harness.watch.histogram import Bin, Histogram
from harness.watch.span import Span
from workloads.generate.lengths import MAX_TOKENS

ASSUMED_LEN = 256
LEAST_PREFIX_SHARE = 0.05
FEW_REQUESTS = 100
HEADER = (
    "Derived from /metrics, which shows no text, no bursts, and not which prompts go with which "
    "answers."
)

Bins = dict[tuple[int, int], float]  # The requests from each shortest to each longest length.


class Watched(NamedTuple):
    span: Span
    model: str | None = None
    context: int | None = None
    balanced: bool = False


def derive(servers: Sequence[Watched]) -> tuple[DerivedWorkload, str] | None:
    """Return the workload's description and its TOML, or None if no request was seen to end."""
    counted = [server for server in servers if server.span.requests]
    if not counted:
        return _from_token_counts([server.span for server in servers])
    spans = [server.span for server in counted]
    known = all(server.span.requests is not None and not server.balanced for server in servers)
    rate = sum(_arrivals_per_s(server.span) for server in servers) if known else None
    requests = sum(span.requests or 0.0 for span in spans)
    input_len, output_len = (
        sum(span.lengths(which).total for span in spans) / requests
        for which in ("input_len", "output_len")
    )
    shared = _cached_share(spans)
    prefix_len = min(round(shared * input_len), MAX_TOKENS)
    inputs, outputs = _bins(counted, "input_len", 1 - shared), _bins(counted, "output_len", 1)
    if not inputs:
        return None
    longest = prefix_len + _longest(inputs) + _longest(outputs)
    derived = DerivedWorkload(
        rate=rate,
        replicas=len(counted),
        concurrency=_in_flight(spans),
        input_len=input_len,
        output_len=output_len,
        may_overflow=any(longest > (server.context or math.inf) for server in counted),
        notes=tuple(_notes(counted, requests, rate, prefix_len)),
    )
    lines = [f"prefix_len = {prefix_len}"] if prefix_len else []
    lines += [*_histogram("input_len", inputs), *_histogram("output_len", outputs)]
    return derived, _toml(derived, lines)


def _from_token_counts(spans: Sequence[Span]) -> tuple[DerivedWorkload, str] | None:
    """Keep the ratio of input to output, which is all that a server without histograms shows."""
    busy = [span for span in spans if span.count(span.dialect.traffic.output_tokens)]
    if not busy or any(span.requests is not None for span in busy):
        return None
    inputs = sum(span.count(span.dialect.traffic.input_tokens) or 0.0 for span in busy)
    outputs = sum(span.count(span.dialect.traffic.output_tokens) or 0.0 for span in busy)
    # The longer side gets the assumed length, so that a request fits any context.
    input_len, output_len = (
        max(round(ASSUMED_LEN * tokens / max(inputs, outputs)), 1) for tokens in (inputs, outputs)
    )
    derived = DerivedWorkload(
        rate=None,
        replicas=len(busy),
        concurrency=_in_flight(busy),
        input_len=input_len,
        output_len=output_len,
        lengths_assumed=True,
        notes=(
            "The server counts no requests, so the rate is unknown and the lengths are assumed. "
            "Only the ratio of input to output tokens was measured. Edit the lengths if you know "
            "them.",
        ),
    )
    return derived, _toml(derived, [f"input_len = {input_len}", f"output_len = {output_len}"])


def _arrivals_per_s(span: Span) -> float:
    """Count the requests that ended, and a backlog that grew: an overloaded server ends too few."""
    arrivals = (span.requests or 0.0) + (span.backlog if span.fell_behind else 0.0)
    return span.per_second(arrivals) or 0.0


def _cached_share(spans: Sequence[Span]) -> float:
    tokens = [span.lengths("input_len").total for span in spans]
    hits = (n * (span.use().cache_hit_share or 0.0) for n, span in zip(tokens, spans, strict=True))
    share = sum(hits) / (sum(tokens) or 1)
    return share if share >= LEAST_PREFIX_SHARE else 0.0


def _in_flight(spans: Sequence[Span]) -> float:
    uses = [span.use() for span in spans]
    return sum((use.batch or 0.0) + (use.queue or 0.0) for use in uses) / len(uses)


def _bins(servers: Sequence[Watched], which: str, scale: float) -> Bins:
    """Pool the servers' buckets, fit them to the mean length, and scale them."""
    histograms = [server.span.lengths(which) for server in servers]
    alike: dict[tuple[float, float], float] = defaultdict(float)
    for low, high, samples in (bucket for each in histograms for bucket in each.buckets):
        alike[low, high] += samples
    buckets = tuple(Bin(*edges, samples) for edges, samples in sorted(alike.items()))
    histogram = Histogram(buckets, sum(each.total for each in histograms))
    top = max(server.context or math.inf for server in servers) - 1
    pooled: Bins = defaultdict(float)
    for low, high, samples in histogram.fitted(step=1, top=top):
        shortest, longest = (min(max(round(n * scale), 1), MAX_TOKENS) for n in (low, high))
        pooled[shortest, longest] += samples
    return pooled


def _longest(bins: Bins) -> int:
    return max(high for _, high in bins)


def _notes(
    servers: Sequence[Watched], requests: float, rate: float | None, prefix_len: int
) -> Iterator[str]:
    if rate is None:
        yield (
            "Not every server's requests could be counted. The rate is unknown, and the lengths "
            "are those of the requests that were."
        )
    elif any(server.span.fell_behind for server in servers):
        yield "More requests arrived than ended, so the rate includes those still in flight."
    if requests < FEW_REQUESTS:
        yield f"Only {requests:,.0f} requests ended. A longer watch gives a truer workload."
    if len({server.model for server in servers} - {None}) > 1:
        yield "The servers run different models, and the workload pools their traffic."
    if prefix_len:
        yield (
            f"Cache hits are imitated by one prefix of {prefix_len:,} tokens that all prompts "
            "share. Real prefixes differ, and need more cache."
        )


def _histogram(key: str, bins: Bins) -> list[str]:
    rows = [f"  [{low}, {high}, {samples:.0f}]," for (low, high), samples in sorted(bins.items())]
    return [
        f"\n[classes.{key}]",
        'distribution = "histogram"',
        f"min = {min(low for low, _ in bins)}",
        f"max = {_longest(bins)}",
        "bins = [  # The shortest, the longest, and the number of requests.",
        *rows,
        "]",
    ]


def _toml(derived: DerivedWorkload, class_lines: Sequence[str]) -> str:
    description = "Like the traffic that was watched"
    description += (
        f", which came at {derived.rate:.3g} requests per second." if derived.rate else "."
    )
    if derived.lengths_assumed:
        description += " Its lengths are assumed."
    lines = [f"# {note}" for note in (HEADER, *derived.notes)]
    lines.append(f"description = {json.dumps(description)}")
    lines += [f"rate = {derived.rate:.6g}"] if derived.rate else []
    return "\n".join([*lines, "\n[[classes]]", *class_lines, ""])
