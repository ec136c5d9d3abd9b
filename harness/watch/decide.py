"""Works out a watched server's figures and diagnosis, and says what they leave out."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.budget import in_words
from harness.engines.registry import adapter_or_generic
from harness.results.engines import EngineRecord
from harness.results.findings import Diagnosis, Verdict
from harness.results.run import Cell
from harness.results.telemetry import Telemetry
from harness.results.watch import Watch
from harness.verdict.diagnosis import UNCLEAR, diagnose
from harness.watch.span import Span
from harness.watch.tracker import Tracker

PEAK_S = 60.0  # A queue or a burst of traffic must last about this long to count as a peak.


def summarise(tracker: Tracker, engine: EngineRecord, models: Collection[str] = ()) -> Watch:
    """Describe a settled tracker. `models` are those that its pages named."""
    span, points = tracker.whole, tracker.points
    means, requests = span.moment(span.duration_s), span.requests
    ends_s = accumulate(point.duration_s for point in points)
    return Watch(
        engine=engine.label,
        duration_s=span.duration_s,
        seen_s=span.seen_s,
        requests=None if requests is None else round(requests),
        requests_per_s=means.requests_per_s,
        input_tokens_per_s=means.input_tokens_per_s,
        output_tokens_per_s=means.output_tokens_per_s,
        input_len=span.lengths("input_len").distribution(step=1),
        output_len=span.lengths("output_len").distribution(step=1),
        ttft_ms=span.times_ms("ttft").distribution(),
        tpot_ms=replace(span.times_ms("tpot").distribution(), mean=span.tpot_ms),
        itl_ms=span.times_ms("itl").distribution(),
        e2e_ms=span.times_ms("e2e").distribution(),
        server=span.use(),
        diagnosis=_diagnosis(span, points, engine),
        slo=tracker.slo.result() if tracker.slo else None,
        restarts=tracker.restarts,
        missed_scrapes=tracker.missed_scrapes,
        balanced=bool(tracker.balanced_s),
        warnings=tuple(_warnings(tracker, span, models)),
        notes=tuple(_notes(span)),
        timeline=tuple(point.moment(end_s) for point, end_s in zip(points, ends_s, strict=True)),
    )


def _diagnosis(span: Span, points: Iterable[Span], engine: EngineRecord) -> tuple[Diagnosis, ...]:
    """Diagnose the whole watch, or else its longest queue, which a day's means would hide."""
    if not span.seen_s or span.is_idle:
        return ()
    if limits := _limits(span, engine):
        return limits
    start_s, worst = max(_stretches(points), key=lambda each: each[1].areas.get("queue", 0.0))
    if worst.seen_s >= PEAK_S / 2 and (limits := _limits(worst, engine)):
        stretch = f"from {in_words(start_s)} to {in_words(start_s + worst.duration_s)}"
        when = f"That was when the queue was longest, {stretch} into the watch."
        return tuple(replace(limit, message=f"{limit.message} {when}") for limit in limits)
    use = span.use()
    seen = "the server reports no queue"
    if use.batch is not None and use.queue is not None:
        seen = f"on average {use.batch:,.1f} requests ran and {use.queue:,.1f} waited"
    if (use.queue or 0.0) >= 1:
        return (
            Diagnosis(
                bound=UNCLEAR,
                message=f"Requests queued, and the metrics do not show why: {seen}.",
                advice="Replay the workload with `tokendyno bench`, which also sees the device.",
            ),
        )
    return (Diagnosis(bound=UNCLEAR, message=f"No limit was found: {seen}."),)


def _limits(span: Span, engine: EngineRecord) -> tuple[Diagnosis, ...]:
    use = span.use()
    cell = Cell(
        engine=engine.label,
        workload="watched",
        concurrency=None,
        rate=span.per_second(span.requests),
        repeat=0,
        verdict=Verdict.VALID,
        duration_s=span.seen_s,
        achieved_concurrency=(use.batch or 0.0) + (use.queue or 0.0),
        telemetry=Telemetry(server=use),
    )
    found = diagnose(cell, engine, adapter_or_generic(engine.kind).advice)
    return tuple(limit for limit in found if limit.bound != UNCLEAR)


def _stretches(points: Iterable[Span]) -> list[tuple[float, Span]]:
    """Join the points into stretches of at least PEAK_S, each with its start."""
    joined: list[tuple[float, Span]] = []
    time_s = 0.0
    for point in points:
        if not joined or joined[-1][1].duration_s >= PEAK_S:
            joined.append((time_s, Span(point.dialect)))
        joined[-1][1].add(point)
        time_s += point.duration_s
    return joined


def _warnings(tracker: Tracker, span: Span, models: Collection[str]) -> Iterator[str]:
    if tracker.balanced_s:
        yield (
            f"Several replicas answered at this URL for {in_words(tracker.balanced_s)}, as behind "
            "a load balancer. Their counters cannot be subtracted, so that time has no figures. "
            "Give each replica's own URL."
        )
    if tracker.restarts:
        times = "once" if tracker.restarts == 1 else f"{tracker.restarts:,} times"
        yield f"It restarted or was replaced {times}. The figures add up the time before and after."
    if missed := tracker.missed_scrapes:
        yield f"{missed:,} scrape{'' if missed == 1 else 's'} failed. {tracker.failure}"
    if not span.duration_s:
        yield "The watch ended before a second scrape, so there are no figures."
    elif span.seen_s and span.duration_s - span.seen_s >= 1:
        yield f"The figures cover {in_words(span.seen_s)} of the {in_words(span.duration_s)}."
    if span.is_idle:
        yield "It was idle: it had no request during the watch."
    elif span.seen_s and _ended_none(span):
        yield "It held requests, but none ended. Watch for longer, or see whether it hangs."
    if count := round(span.unfinished):
        yield f"{count:,} of its requests failed, were refused or were given up by their clients."
    if len(models) > 1:
        yield (
            f"Its page has several models: {', '.join(sorted(models))}. The figures and the "
            "workload are of all of them together."
        )


def _ended_none(span: Span) -> bool:
    tokens = span.count(span.dialect.traffic.output_tokens)
    return (tokens if span.requests is None else span.requests) == 0


def _notes(span: Span) -> Iterator[str]:
    if not span.seen_s or span.is_idle:
        return
    traffic = span.dialect.traffic
    if span.requests is None:
        yield "Its /metrics counts no requests, and has no lengths or TTFT."
    elif not traffic.unfinished:
        yield "It does not show which requests failed, so an SLO covers only their latencies."
    if traffic.decode_s:
        yield "It counts an answer's tokens when the answer ends, and no cached prompt tokens."
    if span.tpot_ms and span.count(f"{traffic.tpot}_sum") is None:
        yield "It reports no TPOT per request, so its TPOT is the mean over all tokens."


def peak_to_mean(watches: Sequence[Watch]) -> float:
    """Return the request rate of the busiest minute, over all servers, divided by the mean rate."""
    ends_s = np.unique([0.0, *(moment.time_s for each in watches for moment in each.timeline)])
    mean = sum(each.requests_per_s or 0 for each in watches)
    if not mean:
        return 1.0

    def requests_until(times_s: NDArray[np.float64]) -> NDArray[np.float64]:
        total = np.zeros(len(times_s))
        for each in watches:
            edges_s = [0.0, *(moment.time_s for moment in each.timeline)]
            counts = np.diff(edges_s) * [moment.requests_per_s or 0 for moment in each.timeline]
            total += np.interp(times_s, edges_s, [0.0, *counts.cumsum()])
        return total

    busiest = (requests_until(ends_s) - requests_until(ends_s - PEAK_S)).max()
    return max(float(busiest) / PEAK_S / mean, 1.0)
