"""Rules that check that a cell was steady and long enough for its figures to mean something."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from harness import thresholds
from harness.load.records import Records
from harness.metrics.timing import NS_PER_MS, answered_ns, latencies
from harness.results.findings import Finding, Severity
from harness.results.metrics import Distribution, Metrics


class Silence(NamedTuple):
    """A time in which requests were in flight and none of them got a token."""

    length_ms: float
    began_ns: int

    @property
    def ended_ns(self) -> int:
        return self.began_ns + round(self.length_ms * NS_PER_MS)


def cold_start(records: Records, metrics: Metrics) -> Finding | None:
    """Flag a long silence during the first requests, as when the server compiles a new shape.

    The first wave is slow for an innocent reason too: its prompts come together, and wait for each
    other's prefill. It is allowed that long, at the pace that later requests show.
    """
    rows, times = records.requests, latencies(records)
    if not times.ok.any() or np.isnan(times.ttft[times.ok]).any():
        return None
    first = times.ok & (rows["sent_ns"] < rows["end_ns"][times.ok].min())
    later = times.ok & ~first
    if not first.any():
        return None
    if later.sum() < 3:
        return _stalled_single_wave(records, metrics)
    if records.header.intended_reuse != 0 and metrics.cached_tokens is None:
        return None  # Later prompts may be cached, and then say nothing about prefill.
    computed = (rows["asked_input_tokens"] - rows["cached_tokens"].clip(min=0)).clip(min=1)
    prefill_ms = computed[first].sum() * np.median(times.ttft[later] / computed[later])
    worst_ms = _silences_ms(
        records, rows["sent_ns"][first].min(), rows["end_ns"][first].max()
    ).max()
    usual_ms = np.percentile(np.fmax(times.ttft, times.stall)[later], 90)
    allowed_ms = max(
        thresholds.PREFILL_ALLOWANCE * prefill_ms, thresholds.COLD_START_FACTOR * usual_ms
    )
    if worst_ms - allowed_ms <= _noticeable_ms(records):
        return None
    return Finding(
        code="cold_start",
        severity=Severity.SUSPECT,
        message=f"The server sent no token for {worst_ms:,.0f} ms during the first requests. Later "
        f"ones waited about {usual_ms:,.0f} ms.",
        advice="The server was probably compiling or loading. Raise --warmup.",
    )


def _stalled_single_wave(records: Records, metrics: Metrics) -> Finding | None:
    """Flag a cold start without later requests to compare: prefill is never slower than decode."""
    per_chunk, outputs = metrics.tokens_per_chunk or 0, metrics.output_tokens or 0
    paced = metrics.ttft_ms.count and metrics.itl_ms.count and outputs
    if not paced or per_chunk > thresholds.MAX_TOKENS_PER_CHUNK:
        return None  # Then the stream says nothing about the pace of decoding.
    start_ns, end_ns = records.sent["sent_ns"].min(), records.sent["end_ns"].max()
    silences_ms = _silences_ms(records, start_ns, end_ns)
    long_ms = max(thresholds.MIN_STALL_MS, thresholds.PAUSE_FACTOR * (metrics.itl_ms.p50 or 0))
    silent_ms = silences_ms[silences_ms > long_ms].sum()
    decode_ms = ((end_ns - start_ns) / NS_PER_MS - silent_ms) / outputs
    prefill_ms = decode_ms * records.sent["asked_input_tokens"].sum()
    if silent_ms - thresholds.PREFILL_ALLOWANCE * prefill_ms <= _noticeable_ms(records):
        return None
    return Finding(
        code="cold_start",
        severity=Severity.SUSPECT,
        message=f"The server sent no token for {silent_ms:,.0f} ms. At its pace of decoding, all "
        f"the prompts would have taken {prefill_ms:,.0f} ms.",
        advice="The server was probably compiling or loading. Raise --warmup.",
    )


def server_paused(records: Records, metrics: Metrics) -> Finding | None:
    """Flag a silence on every stream at once that is too long for prefill to explain."""
    pause = _pause_beyond_any_prefill(records, metrics) or _lone_pause(records, metrics)
    if pause is None:
        return None
    return Finding(
        code="server_paused",
        severity=Severity.SUSPECT,
        message=f"The server stalled: no stream got a token for {pause.length_ms:,.0f} ms, "
        f"{(pause.began_ns - records.start_ns) / 1e9:,.1f} s into the cell.",
        advice="It may have compiled for a new batch size. Raise --warmup.",
    )


def _pause_beyond_any_prefill(records: Records, metrics: Metrics) -> Silence | None:
    """Find a gap within a reply that no engine could have spent on the waiting prompts."""
    worst_ms, usual_ms = metrics.stall_ms.max or 0, metrics.itl_ms.p50 or 0
    if worst_ms <= max(_noticeable_ms(records), thresholds.PAUSE_FACTOR * usual_ms):
        return None
    if _client_froze(records, worst_ms):
        return None
    request = records.requests["request"][np.nanargmax(latencies(records).stall)]
    own = [block["time_ns"][block["request"] == request] for block in records.chunk_blocks()]
    times_ns = np.sort(np.concatenate(own))
    gaps_ns = np.diff(times_ns)
    began_ns, gap_ns = times_ns[gaps_ns.argmax()], gaps_ns.max()
    # The middle of the gap: one step's tokens do not all arrive at the same instant.
    start_ns, end_ns = began_ns + gap_ns // 10, began_ns + gap_ns - gap_ns // 10
    sent = records.sent
    waiting = sent[(sent["sent_ns"] < start_ns) & (sent["first_token_ns"] > start_ns)]
    # No engine takes longer over a prompt's token than over a whole step of decoding.
    prefill_ms = usual_ms * np.maximum(waiting["asked_input_tokens"], waiting["input_tokens"]).sum()
    unexplained_ms = worst_ms - thresholds.PREFILL_ALLOWANCE * prefill_ms
    if unexplained_ms <= _noticeable_ms(records) or any(
        ((block["time_ns"] > start_ns) & (block["time_ns"] < end_ns)).any()
        for block in records.chunk_blocks()
    ):
        return None
    return Silence(gap_ns / NS_PER_MS, began_ns)


def _lone_pause(records: Records, metrics: Metrics) -> Silence | None:
    """Find a silence far longer than the cell's others, and than its own pace of prefill allows.

    A busy server always has prompts waiting, which would excuse any stall at the pace of decoding.
    """
    if not metrics.ttft_ms.count or not metrics.itl_ms.p50:
        return None  # Then the stream does not show when tokens were made.
    if records.header.intended_reuse != 0 and metrics.cached_tokens is None:
        return None  # Some prompts may be cached, and then say nothing about prefill.
    noticeable_ms = _noticeable_ms(records)
    silences = _long_silences(records, noticeable_ms / thresholds.STANDS_OUT_FACTOR)
    usual_ms = silences[2].length_ms if len(silences) > 2 else 0
    least_ms = max(
        thresholds.LONE_PAUSE_FACTOR * metrics.itl_ms.p50, thresholds.STANDS_OUT_FACTOR * usual_ms
    )
    for silence in silences[:2]:
        unexplained_ms = silence.length_ms - _prefill_allowed_ms(records, silence)
        if silence.length_ms > least_ms and unexplained_ms > noticeable_ms:
            explained = _client_froze(records, silence.length_ms) or cold_start(records, metrics)
            return None if explained else silence
    return None


def _long_silences(records: Records, least_ms: float) -> list[Silence]:
    """List the silences over `least_ms`, longest first. Time with no request is no silence."""
    ok = records.ok
    seen_ms = [np.unique(block["time_ns"] // NS_PER_MS) for block in records.chunk_blocks()]
    times_ns = np.unique(np.concatenate([[records.start_ns // NS_PER_MS], *seen_ms])) * NS_PER_MS
    found = []
    for at in np.flatnonzero(np.diff(times_ns) > least_ms * NS_PER_MS):
        began_ns, ended_ns = times_ns[at : at + 2]
        sent_ns = ok["sent_ns"][(ok["sent_ns"] < ended_ns) & (ok["end_ns"] >= ended_ns)]
        began_ns = max(began_ns, sent_ns.min(initial=ended_ns))
        found.append(Silence((ended_ns - began_ns) / NS_PER_MS, int(began_ns)))
    return sorted((each for each in found if each.length_ms > least_ms), reverse=True)


def _prefill_allowed_ms(records: Records, silence: Silence) -> float:
    """Return how much of a silence prefill may explain, going by the cell's quickest prompts.

    It may have gone on the prompts whose first tokens ended it, and on part of one more.
    """
    rows = records.ok[records.ok["first_token_ns"] > records.ok["sent_ns"]]
    waiting = (rows["sent_ns"] < silence.ended_ns) & (rows["first_token_ns"] >= silence.ended_ns)
    if not waiting.any():
        return 0.0
    if (~waiting).sum() < 3:
        return np.inf
    length = np.maximum(rows["asked_input_tokens"], rows["input_tokens"])
    computed = (length - rows["cached_tokens"].clip(min=0)).clip(min=1)
    work = computed * (1 + length / thresholds.ATTENTION_TOKENS)
    ttft_ms = (rows["first_token_ns"] - rows["sent_ns"]) / NS_PER_MS
    pace_ms = np.percentile((ttft_ms / work)[~waiting], 10)
    after_ms = (rows["first_token_ns"] - silence.ended_ns) / NS_PER_MS
    ended_it = waiting & (after_ms <= thresholds.SAME_STEP_SHARE * silence.length_ms)
    prefill_ms = pace_ms * (work[ended_it].sum() + work[waiting & ~ended_it].max(initial=0))
    quick_ms = np.percentile(ttft_ms[~waiting], 10)
    return float(thresholds.PREFILL_ALLOWANCE * max(prefill_ms, quick_ms))


def _client_froze(records: Records, silence_ms: float) -> bool:
    return any(worker.max_loop_lag_ms > silence_ms / 2 for worker in records.header.workers)


def queue_growth(records: Records) -> Finding | None:
    """Flag a queue that kept growing, since latency then depends on the length of the run."""
    ok = records.ok
    if records.header.load.rate is None or len(ok) < thresholds.MIN_REQUESTS_FOR_TREND:
        return None
    thirds = np.array_split(ok[np.argsort(ok["due_ns"])], 3)
    early, middle, late = (
        float(np.median(answered_ns(third) - third["due_ns"])) / NS_PER_MS for third in thirds
    )
    span_ms = float(np.median(thirds[2]["due_ns"]) - np.median(thirds[0]["due_ns"])) / NS_PER_MS
    tolerable_ms = max(
        thresholds.MAX_WAIT_SLOPE * span_ms,
        thresholds.MIN_WAIT_GROWTH * early,
        thresholds.MIN_WAIT_GROWTH_MS,
    )
    # A burst's queue drains again. An overload's is still growing at the end.
    if late - early <= tolerable_ms or late - middle <= tolerable_ms / 2:
        return None
    return Finding(
        code="queue_growing",
        severity=Severity.SUSPECT,
        message=f"The queue kept growing: the median wait rose from {early:,.0f} ms in the first "
        f"third of the run to {late:,.0f} ms in the last.",
        advice="This rate is past the server's capacity. `tokendyno capacity` finds the limit.",
    )


def mostly_ramp(records: Records, metrics: Metrics) -> Finding | None:
    load = records.header.load
    if metrics.output_tokens is None or metrics.duration_s is None or load.replay:
        return None
    if len(records.requests) <= (load.concurrency or 0):
        return None  # All at once: the burst and its tail are the workload.
    share = (metrics.steady_window_s or 0) / metrics.duration_s
    if share >= thresholds.MIN_STEADY_SHARE:
        return None
    return Finding(
        code="mostly_ramp",
        severity=Severity.NOTE,
        message=f"The server had its full load for only {share:.0%} of the cell.",
        advice="For its sustained throughput, send more requests or read the steady figure.",
        figures=("output_tokens_per_s", "total_tokens_per_s"),
    )


def few_samples(records: Records, metrics: Metrics) -> Finding | None:
    figures = tuple(
        f"{name}.{statistic}"
        for name, spread in asdict(metrics).items()
        for statistic, needed in thresholds.MIN_SAMPLES.items()
        if isinstance(spread, Distribution) and 0 < spread.count < needed
    )
    if not figures:
        return None
    which = "p90 or p99" if any(figure.endswith("p90") for figure in figures) else "p99"
    requests = f"{metrics.requests_ok:,} request{' is' if metrics.requests_ok == 1 else 's are'}"
    return Finding(
        code="few_samples",
        severity=Severity.NOTE,
        message=f"{requests} too few for a {which}.",
        advice=f"Send at least {thresholds.MIN_SAMPLES['p99']} if the tail matters.",
        figures=figures,
    )


def _silences_ms(records: Records, start_ns: int, end_ns: int) -> NDArray[np.float64]:
    """Return the gaps between tokens over all streams together, so that queueing is no silence."""
    times_ns = [block["time_ns"][block["time_ns"] <= end_ns] for block in records.chunk_blocks()]
    return np.diff(np.sort(np.concatenate([[start_ns], *times_ns]))) / float(NS_PER_MS)


def _noticeable_ms(records: Records) -> float:
    duration_ms = (records.end_ns - records.start_ns) / NS_PER_MS
    return max(thresholds.MIN_STALL_MS, thresholds.MIN_STALL_SHARE * duration_ms)
