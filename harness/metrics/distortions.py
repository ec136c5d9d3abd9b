"""Finds the ways in which a stream hides the model's timing, and the figures that each spoils.

compute.py leaves those figures out, and verdict/rules/stream.py explains why to the user.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import thresholds
from harness.load.records import Records
from harness.metrics.timing import NS_PER_MS, Bursts, Floats, Mask, bursts
from harness.protocols.outcome import Outcome

FIRST_TOKEN = ("ttft_ms", "worst_wait_ms")
GAPS = ("itl_ms", "stall_ms")
PACE = ("tpot_ms", *GAPS)
STEADY = ("steady_output_tokens_per_s",)
OUTPUT_RATES = ("output_tokens_per_s", "total_tokens_per_s", "late_tokens_per_s", *STEADY)
COUNTS = ("output_tokens", "tokens_per_chunk", "tpot_ms", "fairness", *OUTPUT_RATES)
ENDS = ("e2e_ms", "requests_per_s", "input_tokens_per_s", "goodput_per_s", *OUTPUT_RATES)


@dataclass(frozen=True)
class Distortion:
    code: str
    shown: Mask  # The successful requests that show it.
    sizes: NDArray[np.number[Any]]  # Its size in each: tokens, chunks or milliseconds.
    figures: tuple[str, ...]
    tolerated: int  # Up to this many requests are left out. With more, the figures are unknown.

    @property
    def widespread(self) -> bool:
        return bool(self.shown.sum() > self.tolerated)


def distortions(records: Records) -> list[Distortion]:
    rows, arrivals = records.requests, bursts(records)
    ok = rows["outcome"] == Outcome.OK
    some = int(thresholds.MAX_DISTORTED_SHARE * ok.sum())
    few = int(thresholds.MAX_MISCOUNTED_SHARE * ok.sum())

    claimed, hidden, most = rows["output_tokens"], rows["hidden_tokens"], rows["most_output_tokens"]
    too_low = ok & (claimed > 0) & (claimed < rows["least_output_tokens"])
    too_high = ok & (most > 0) & (claimed > most)
    first_tokens = _held_with_the_first(records, arrivals) * (ok & ~too_high)
    # Accepted draft tokens arrive together even without a buffer.
    buffered = first_tokens - rows["accepted_tokens"].clip(min=0) > thresholds.MAX_BURST_TOKENS
    one_burst = ~buffered & (first_tokens > arrivals.tokens / 2)
    in_blocks = ok & ~buffered & _in_blocks(records, arrivals)
    # Tokens without text can explain a late finish reason, but only if the usage is credible.
    finished_ns = np.where(too_high, rows["last_token_ns"], rows["finished_ns"])
    lingered_ms = (rows["end_ns"] - finished_ns) / NS_PER_MS
    negligible_ms = _negligible_linger_ms(records, arrivals)
    lingered = ok & (finished_ns > 0) & (lingered_ms > negligible_ms)
    # However few they are, streams that linger for long hold up the load.
    brief = lingered_ms[lingered].sum() <= negligible_ms[ok].sum()
    lingerers = some if brief else 0
    candidates = [
        Distortion("buffered_stream", buffered, first_tokens, FIRST_TOKEN + PACE + STEADY, some),
        Distortion("single_burst", one_burst, first_tokens, PACE, some),
        Distortion("buffered_tail", in_blocks, arrivals.mean_chunks, GAPS, some),
        Distortion("hidden_reasoning", ok & (hidden > 0), hidden, FIRST_TOKEN + STEADY, some),
        Distortion("lingering_stream", lingered, lingered_ms, ENDS, lingerers),
        Distortion("usage_too_low", too_low, claimed, COUNTS, few),
        Distortion("usage_too_high", too_high, claimed, COUNTS + FIRST_TOKEN + GAPS, few),
    ]
    return [distortion for distortion in candidates if distortion.shown.any()]


def _held_with_the_first(records: Records, arrivals: Bursts) -> Floats:
    """Count the tokens in each first burst, or 0 if they needed no noticeable time to make."""
    rows = records.requests
    first, later = arrivals.first_tokens, arrivals.tokens - arrivals.first_tokens
    span_ms = _span_ms(records)
    waited_ms = (rows["first_token_ns"] - rows["sent_ns"]) / NS_PER_MS
    at_once = span_ms < thresholds.BURST_GAP_MS * (arrivals.tokens - 1)
    first = np.where(at_once, arrivals.tokens, first)
    # A reply that came whole has no pace of its own: at worst it took all of the wait.
    slowest_ms = waited_ms / first.clip(min=1)
    pace_ms = np.where(at_once, slowest_ms, np.minimum(span_ms / later.clip(min=1), slowest_ms))
    held = _took_time(records, first - 1, pace_ms) & (not records.header.beams)
    return np.where(held, first, 0.0)


def _in_blocks(records: Records, arrivals: Bursts) -> Mask:
    """Mark requests whose later chunks came in larger bursts than speculation can explain."""
    pace_ms = _span_ms(records) / arrivals.tokens.clip(min=1)
    many = arrivals.mean_chunks > thresholds.MAX_BURST_CHUNKS
    return many & _took_time(records, arrivals.mean_chunks, pace_ms)


def _took_time(records: Records, tokens: Floats, pace_ms: Floats) -> Mask:
    """Mark bursts too long to be explained by a very fast server or by a busy client."""
    noticeable_ms = thresholds.MIN_HELD_MS + _client_delay_ms(records)
    return (pace_ms >= thresholds.MIN_PACE_MS) & (tokens * pace_ms > noticeable_ms)


def _negligible_linger_ms(records: Records, arrivals: Bursts) -> Floats:
    """Return how long each stream may stay open after its reply without distorting E2E.

    An end token that the usage does not count takes one more step.
    """
    rows = records.requests
    e2e_ms = (rows["end_ns"] - rows["sent_ns"]) / NS_PER_MS
    step_ms = _span_ms(records) / (arrivals.tokens - 1).clip(min=1)
    own_ms = np.fmax(thresholds.MAX_LINGER_SHARE * e2e_ms, 2 * step_ms)
    negligible_ms: Floats = own_ms.clip(min=thresholds.MIN_HELD_MS) + _client_delay_ms(records)
    return negligible_ms


def _span_ms(records: Records) -> Floats:
    rows = records.requests
    span_ms: Floats = (rows["last_token_ns"] - rows["first_token_ns"]) / NS_PER_MS
    return span_ms


def _client_delay_ms(records: Records) -> float:
    """Estimate a worker's usual delay in reading. One rare freeze does not count."""
    delays = (min(4 * each.loop_lag_ms, each.max_loop_lag_ms) for each in records.header.workers)
    return max(delays, default=0.0)
