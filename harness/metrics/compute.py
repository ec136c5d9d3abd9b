"""Computes a cell's figures from its raw records."""

from collections import Counter
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.answers.structured_output import Grade
from harness.load.records import UNKNOWN, Records, Table
from harness.metrics.distortions import distortions
from harness.metrics.slo import Slo, excesses, good_requests
from harness.metrics.timing import (
    NS_PER_MS,
    Floats,
    Latencies,
    Mask,
    latencies,
    steady_window_ns,
    tokens_between,
)
from harness.protocols.outcome import Outcome
from harness.results.metrics import Distribution, Failure, Group, Metrics, Sessions

Figures = TypeVar("Figures", Metrics, Group)

LATE_SHARE = 0.2  # Of the time in which requests were started,
LATE_REQUESTS = 10  # or this many requests, if that is more.

# Tools use the same words for different things, so every report prints ours.
DEFINITIONS = {
    "Start": "When a request was sent in a closed loop; when it was due in an open loop or replay.",
    "TTFT": "From the start to the first generated token, be it text, reasoning or a tool call.",
    "TPOT": "For each request, (last token − first token) ÷ (tokens − 1).",
    "ITL": "The gaps between chunks, pooled over requests. A chunk can hold several tokens.",
    "E2E": "From the start to the end of the stream.",
    "Stall": "Each request's longest gap between chunks.",
    "Token counts": "The server's usage, or else the text tokenised whole. Never what was asked.",
    "Output tok/s": "Output tokens of successful requests ÷ the cell's wall time.",
    "Steady tok/s": "The same without ramp and tail, each token counted when it arrived.",
    "Total tok/s": "Input and output tokens together.",
    "Concurrency": "Requests in flight at the client, or sessions under way where requests are "
    "turns. Batch is the engine's own running count.",
    "Goodput": "Requests per second that met every limit of the SLO, with a valid reply.",
    "Fairness": "Jain's index of the tenants' output tokens per second of waiting.",
}


def measure(records: Records, slo: Slo | None = None) -> Metrics:
    """Compute a cell's figures.

    If the stream hid a figure in a few requests, those are left out of it. If it did so in many,
    the figure is None.
    """
    hidden: dict[str, Mask] = {}
    unknown: set[str] = set()
    for distortion in distortions(records):
        for figure in distortion.figures:
            left_out = distortion.shown | distortion.widespread
            hidden[figure] = hidden.get(figure, left_out) | left_out
        if distortion.widespread:
            unknown.update(distortion.figures)
    times = latencies(records, hidden)
    metrics = _with_speculation(_with_grades(_figures(records, times), records.ok), records.ok)
    good = None
    if slo:
        arrived = latencies(records)
        good = good_requests(slo, metrics, arrived, hidden)
        if good is not None:
            good &= records.requests["grade"] <= Grade.VALID  # An ungraded reply has UNKNOWN.
        metrics = replace(metrics, over_limit=excesses(slo, arrived, hidden))
    tenants = _groups(records, "tenant", records.header.tenants, times, good)
    classes = _groups(records, "request_class", records.header.classes, times, good)
    metrics = replace(
        metrics,
        goodput_per_s=None if good is None else _per(int(good.sum()), metrics.duration_s or 0),
        tenants=tuple(_without(group, unknown) for group in tenants),
        classes=tuple(_without(group, unknown) for group in classes),
    )
    return _without(metrics, unknown)


def _without(figures: Figures, unknown: set[str]) -> Figures:
    numbers = (name for name in unknown if isinstance(getattr(figures, name, None), int | float))
    return replace(figures, **dict.fromkeys(numbers))


def _figures(records: Records, times: Latencies) -> Metrics:
    rows, ok = records.requests, records.ok
    duration_s = (records.end_ns - records.start_ns) / 1e9
    input_tokens, output_tokens = _total(ok["input_tokens"]), _total(ok["output_tokens"]) or None
    total_tokens = input_tokens + output_tokens if input_tokens and output_tokens else None
    hidden_tokens = int(ok["hidden_tokens"].clip(min=0).sum())
    window_s, steady_per_s = _steady(records) if output_tokens else (None, None)
    sent, failures = records.sent, _failures(records)
    source = "tokenizer" if ok["retokenised"].any() else "usage"
    return Metrics(
        requests_ok=len(ok),
        requests_failed=sum(failure.count for failure in failures),
        requests_cancelled=int((rows["outcome"] == Outcome.CANCELLED).sum()),
        failures=failures,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=_total(ok["cached_tokens"][ok["inputs"] < 1]),
        token_source=source if output_tokens else None,
        duration_s=duration_s,
        requests_per_s=_per(len(ok) or None, duration_s),
        input_tokens_per_s=_per(input_tokens, duration_s),
        output_tokens_per_s=_per(output_tokens, duration_s),
        total_tokens_per_s=_per(total_tokens, duration_s),
        steady_output_tokens_per_s=steady_per_s,
        steady_window_s=window_s,
        late_tokens_per_s=_late_rate(records, times),
        achieved_concurrency=float((sent["end_ns"] - sent["sent_ns"]).sum() / 1e9 / duration_s),
        tokens_per_chunk=_per(output_tokens and output_tokens - hidden_tokens, times.chunk_count),
        ttft_ms=distribution(times.ttft),
        tpot_ms=distribution(times.tpot),
        itl_ms=_summary(times.gaps),
        e2e_ms=distribution(times.e2e),
        stall_ms=distribution(times.stall),
        fairness=_fairness(rows, times),
        worst_wait_ms=distribution(times.wait).max,
        inputs_per_s=_per(_total(ok["inputs"]) or None, duration_s),
        sessions=_sessions(records, times),
    )


def _late_rate(records: Records, times: Latencies) -> float | None:
    """Return tokens ÷ E2E of the load's last requests, where a server that wears down shows it."""
    timed = ~np.isnan(times.e2e)
    rows, e2e_ms = records.requests[timed], times.e2e[timed]
    if len(rows) * LATE_SHARE < LATE_REQUESTS:
        return None
    starts_ns = records.starts_ns(rows)
    from_ns = starts_ns.max() - LATE_SHARE * np.ptp(starts_ns)
    late = starts_ns >= min(from_ns, np.sort(starts_ns)[-LATE_REQUESTS])
    tokens = np.where(rows["inputs"] > 0, rows["input_tokens"], rows["output_tokens"])
    return _per(_total(tokens[late]) or None, float(e2e_ms[late].sum()) / 1000)


def _sessions(records: Records, times: Latencies) -> Sessions | None:
    rows, ok, sent = records.requests, records.ok, records.sent
    if not len(sent) or (sent["session"] == UNKNOWN).all():
        return None
    completed = [
        own
        for own in _members(rows, "session").values()
        if times.ok[own].sum() == rows["session_turns"][own[0]]
    ]
    timed = [own for own in completed if not np.isnan(times.e2e[own]).any()]
    waits_ns = [_busy_ns(records.starts_ns(rows[own]), rows["end_ns"][own]) for own in timed]
    loaded_ns = _busy_ns(sent["sent_ns"], sent["end_ns"])
    return Sessions(
        started=len(np.unique(sent["session"])),
        completed=len(completed),
        time_ms=distribution(np.array(waits_ns) / NS_PER_MS),
        first_ttft_ms=distribution(times.ttft[times.first_turn]),
        later_ttft_ms=distribution(times.ttft[~times.first_turn]),
        cache_hit_share=_per(_total(ok["cached_tokens"]), _total(ok["input_tokens"]) or 0),
        ideal_cache_hit_share=_per(
            _total(ok["reusable_tokens"]), _total(ok["asked_input_tokens"]) or 0
        ),
        idle_share=1 - loaded_ns / (records.end_ns - records.start_ns),
    )


def _busy_ns(starts_ns: NDArray[np.int64], ends_ns: NDArray[np.int64]) -> int:
    """Return the time during which at least one of these spans was open."""
    order = np.argsort(starts_ns)
    starts_ns, reached_ns = starts_ns[order], np.maximum.accumulate(ends_ns[order])
    gaps_ns = (starts_ns[1:] - reached_ns[:-1]).clip(min=0)
    return int(reached_ns[-1] - starts_ns[0] - gaps_ns.sum())


def _with_grades(metrics: Metrics, ok: Table) -> Metrics:
    grades = Counter(map(Grade, np.sort(ok["grade"][ok["grade"] != UNKNOWN]).tolist()))
    judged = sum(count for grade, count in grades.items() if grade >= Grade.VALID)
    replies = {str(grade): count for grade, count in grades.items()}
    return replace(metrics, valid_reply_share=_per(grades[Grade.VALID], judged), replies=replies)


def _with_speculation(metrics: Metrics, ok: Table) -> Metrics:
    """Add the figures of speculative decoding. A step yields one token plus accepted drafts."""
    drafted, accepted = (
        int(ok[f"{kind}_tokens"].clip(min=0).sum()) for kind in ("drafted", "accepted")
    )
    if not drafted:
        return metrics
    steps = (metrics.output_tokens or 0) - accepted
    per_step = _per(metrics.output_tokens, max(steps, 0))
    return replace(metrics, acceptance_rate=accepted / drafted, tokens_per_step=per_step)


def distribution(values: Floats) -> Distribution:
    return _summary(values[~np.isnan(values)])


def _summary(values: NDArray[np.floating[Any]]) -> Distribution:
    """Summarise values, reordering them in place: a long run has too many gaps to copy."""
    if not len(values):
        return Distribution()
    mean, std = float(values.mean(dtype=np.float64)), float(values.std())
    p50, p90, p99, top = np.percentile(values, [50, 90, 99, 100], overwrite_input=True).tolist()
    return Distribution(count=len(values), mean=mean, std=std, p50=p50, p90=p90, p99=p99, max=top)


def _total(counts: NDArray[np.int32]) -> int | None:
    return int(counts.sum(dtype=np.int64)) if len(counts) and (counts != UNKNOWN).all() else None


def _per(amount: int | None, divisor: float) -> float | None:
    return None if amount is None or not divisor else amount / divisor


def _steady(records: Records) -> tuple[float | None, float | None]:
    window = steady_window_ns(records)
    if window is None:
        return None, None
    window_s = (window[1] - window[0]) / 1e9
    if (records.ok["first_token_ns"] == UNKNOWN).any():
        return window_s, None  # A reply that came whole does not say when its tokens were made.
    return window_s, tokens_between(records, *window) / window_s


def _failures(records: Records) -> tuple[Failure, ...]:
    failed = records.requests[records.requests["outcome"] > Outcome.CANCELLED]
    refusals = dict(enumerate(records.header.refusals))
    causes = Counter(
        Outcome(outcome).cause(status, refusals.get(refusal, ""))
        for outcome, status, refusal in failed[["outcome", "status", "refusal"]].tolist()
    )
    return tuple(
        Failure(cause=cause, count=count, sample=records.header.samples.get(cause, ""))
        for cause, count in causes.most_common()
    )


def _members(rows: Table, column: str) -> dict[int, NDArray[np.intp]]:
    """Group row numbers by a column's value. It sorts, as a trace can have many tenants."""
    order = np.argsort(rows[column], kind="stable")
    values, starts = np.unique(rows[column][order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:]), strict=False))


def _groups(
    records: Records, column: str, names: tuple[str, ...], times: Latencies, good: Mask | None
) -> tuple[Group, ...]:
    if not any(names):
        return ()
    rows, duration_s = records.requests, (records.end_ns - records.start_ns) / 1e9
    return tuple(
        Group(
            name=names[number] or "(none)",
            requests_ok=int(times.ok[own].sum()),
            requests_failed=int((rows["outcome"][own] > Outcome.CANCELLED).sum()),
            output_tokens_per_s=_per(
                _total(rows["output_tokens"][own][times.ok[own]]) or None, duration_s
            ),
            ttft_ms=distribution(times.ttft[own]),
            tpot_ms=distribution(times.tpot[own]),
            e2e_ms=distribution(times.e2e[own]),
            goodput_per_s=None if good is None else int(good[own].sum()) / duration_s,
            worst_wait_ms=distribution(times.wait[own]).max,
        )
        for number, own in _members(rows, column).items()
    )


def _fairness(rows: Table, times: Latencies) -> float | None:
    """Compute Jain's index of each tenant's tokens per second of waiting.

    Throughput would not do, since it only mirrors how much each tenant asked for.
    """
    if _total(rows["output_tokens"][times.ok]) is None:
        return None
    paces = np.array(
        [
            rows["output_tokens"][own][times.ok[own]].sum() / waited_ms
            for own in _members(rows, "tenant").values()
            if (waited_ms := np.nansum(times.outstanding[own]))
        ]
    )
    if len(paces) < 2 or not paces.any():
        return None
    return float(paces.sum() ** 2 / (len(paces) * (paces**2).sum()))
