"""Summarises a workload's totals, lengths, arrivals and prefix reuse in one streaming pass."""

import math
import struct
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from workloads.build import build, open_source
from workloads.counting import TokenCounter
from workloads.readers.trace import Trace
from workloads.request import Request
from workloads.reuse import PrefixCache
from workloads.spec import WorkloadSpec
from workloads.workload import Workload

BINS = 12
_BLOCK_BYTES = 2**18
_ROUND_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)


class Bin(Struct, frozen=True):
    low: int
    high: int  # Inclusive.
    requests: int


class LengthSummary(Struct, frozen=True, kw_only=True):
    min: int
    mean: float
    p50: int
    p90: int
    p99: int
    max: int
    histogram: tuple[Bin, ...]


class Period(Struct, frozen=True):
    start_s: float
    requests_per_s: float


class Summary(Struct, frozen=True, kw_only=True):
    name: str = ""
    description: str = ""
    hash: str | None = None  # A file that is only streamed has none.
    requests: int
    input_tokens: int
    output_tokens: int
    sessions: int  # A request that stands alone counts as a session.
    think_s: float
    duration_s: float | None
    reusable_tokens: int
    reuse_share: float
    input_lengths: LengthSummary
    output_lengths: LengthSummary
    arrival_rate: tuple[Period, ...]
    tenants: dict[str, int]
    classes: dict[str, int]
    notes: tuple[str, ...] = ()
    fitted: "Summary | None" = None  # The requests that would be sent, if they differ.


def inspect(spec: WorkloadSpec, count: int | None, seed: int, tokenizer: Path | None) -> Summary:
    """Summarise the whole file or mix and, if they differ, the requests that would be sent."""
    source = open_source(spec, TokenCounter(tokenizer))
    if not isinstance(source, Trace):
        sent = build(spec, count, None, seed, tokenizer)
        whole = build(replace(spec, context=None), count, None, seed, tokenizer)
        return replace(_describe(whole), fitted=None if sent == whole else _describe(sent))
    summary = _summarise(request for _, request in source)
    summary = replace(
        summary, name=Path(spec.name).name, description=f"{source.format.name}.", notes=source.notes
    )
    if count is None and not replace(spec, turns="first").settings:
        return summary
    return replace(summary, fitted=_describe(build(spec, count, None, seed, tokenizer)))


def _describe(workload: Workload) -> Summary:
    return replace(
        _summarise(workload.requests),
        name=workload.name,
        description=workload.description,
        hash=workload.hash,
        notes=workload.notes,
    )


def _summarise(requests: Iterable[Request]) -> Summary:
    """Summarise requests. Memory grows only with distinct lengths, sessions and hash ids."""
    inputs, outputs = Counter[int](), Counter[int]()
    tenants, classes, cache, reusable = Counter[str](), Counter[str](), PrefixCache(), 0
    named_sessions, other_sessions, think_ms = set[tuple[int, int]](), 0, 0
    with tempfile.TemporaryFile() as arrivals:
        for request in requests:
            inputs[request.input_tokens] += 1
            outputs[request.output_tokens] += 1
            think_ms += request.think_ms
            if request.session is not None:
                named_sessions.add((request.lap, request.session))
            elif request.after is None:
                other_sessions += 1
            if request.arrival_s is not None:
                arrivals.write(struct.pack("d", request.arrival_s))
            if request.tenant:
                tenants[request.tenant] += 1
            if request.request_class:
                classes[request.request_class] += 1
            if request.blocks or request.messages or request.text or request.body:
                reusable += cache.admit(request)
        duration_s, rate = _duration_and_rate(arrivals)
    return Summary(
        requests=inputs.total(),
        input_tokens=_sum(inputs),
        output_tokens=_sum(outputs),
        sessions=len(named_sessions) + other_sessions,
        think_s=think_ms / 1e3,
        duration_s=duration_s,
        reusable_tokens=reusable,
        reuse_share=reusable / _sum(inputs),
        input_lengths=_lengths(inputs),
        output_lengths=_lengths(outputs),
        arrival_rate=rate,
        tenants=dict(tenants.most_common()),
        classes=dict(classes.most_common()),
    )


def _sum(tally: Counter[int]) -> int:
    return sum(length * count for length, count in tally.items())


def _lengths(tally: Counter[int]) -> LengthSummary:
    lengths, weights = np.array(sorted(tally.items())).T
    low, high = min(tally), max(tally)
    ranks = np.array((50, 90, 99)) * tally.total() / 100
    p50, p90, p99 = lengths[np.searchsorted(weights.cumsum(), ranks)].tolist()
    if high > 16 * low:  # Heavy tails show only in bins that double.
        edges = [low, *(2**power for power in range(low.bit_length(), high.bit_length()))]
    else:
        edges = list(range(low, high + 1, math.ceil((high + 1 - low) / BINS)))
    edges.append(high + 1)
    counts = np.histogram(lengths, edges, weights=weights)[0].tolist()
    return LengthSummary(
        min=low,
        mean=_sum(tally) / tally.total(),
        p50=p50,
        p90=p90,
        p99=p99,
        max=high,
        histogram=tuple(Bin(edges[i], edges[i + 1] - 1, count) for i, count in enumerate(counts)),
    )


def _blocks(arrivals: IO[bytes]) -> Iterator[NDArray[np.float64]]:
    arrivals.seek(0)
    while data := arrivals.read(_BLOCK_BYTES):
        yield np.frombuffer(data)


def _duration_and_rate(arrivals: IO[bytes]) -> tuple[float | None, tuple[Period, ...]]:
    """Compute the arrival rate in periods of a round length. The last includes the remainder."""
    extremes = [float(end) for times in _blocks(arrivals) for end in (times.min(), times.max())]
    if not extremes:
        return None, ()
    first_s = min(extremes)
    if not (duration_s := round(max(extremes) - first_s, 6)):
        return duration_s, ()
    days = math.ceil(duration_s / BINS / 86400) * 86400
    step_s = next((step for step in _ROUND_STEPS_S if step * BINS >= duration_s), days)
    starts = [float(step_s * number) for number in range(max(1, round(duration_s / step_s)))]
    edges = [*starts, math.inf]
    parts = [np.histogram((times - first_s).round(6), edges)[0] for times in _blocks(arrivals)]
    counts = np.sum(parts, axis=0).tolist()
    widths = np.diff([*starts, duration_s]).tolist()
    return duration_s, tuple(
        Period(start, count / width)
        for start, count, width in zip(starts, counts, widths, strict=True)
    )
