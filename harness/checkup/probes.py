"""Designs the checkup's small experiments, and reads each one's outcome from its records."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.load.records import UNKNOWN, Records
from harness.metrics.timing import answered_ns
from harness.results.run import Cell
from workloads.request import Request
from workloads.workload import Workload

FIRST, REPEATED, LONG = "first requests", "repeated prompts", "long prompt"
FILLING, SHORT = "filling the KV cache", "short requests"

SHORT_PROMPT = 8
SIZING_PROMPT = 72
REPLY_SHARE = 0.008  # Of the budget, for one reply of the ramp.
PREFILL_SHARE = 0.25  # Of a reply's time, for its prompt. More would blur the waves.
SLOW_REQUEST_SHARE = 0.04  # If 16 tokens take longer than this, replies have 8.
MOST_INPUT, MOST_OUTPUT = 256, 128

PREFIXES = (0, 0, 0, 1, 1)  # Each request's prefix. The first use of each is cold.
HIT_TIME = 0.5  # Of a cold prompt's TTFT. Less than that is a hit,
MISS_TIME = 0.75  # and more than this a miss,
TELLING_TTFTS = 3  # if a cold prompt takes this many times as long as a short one,
TELLING_S = 0.02  # and this much longer.
HIT_SHARE = 0.2  # Of the probe's prompt tokens. A chat template alone is less.
HOSTED_PREFIX = 1024  # Hosted APIs cache no shorter prefix.

STALL_SHARE = 0.6  # Of the long prompt's TTFT.
STALL_OVER_NEXT = 4  # Chunks would make several gaps of like length.
STALL_GAPS = 8  # Times the stream's usual gap.
LEAST_STALL_S = 0.05

FILLING_STREAMS = 16
FILLING_SHARE = 0.1  # Of the KV cache, for each request.


class Trial(NamedTuple):
    cell: Cell
    records: Records


class Outcome(NamedTuple):
    """Whether a fault is there, and the evidence. None means unknown, and `text` says why."""

    found: bool | None
    text: str = ""


@dataclass(frozen=True)
class Pace:
    """How fast the server is for one request."""

    ttft_s: float  # Of a short prompt.
    tpot_s: float
    prefill_s: float  # Per prompt token.
    most_prefill_s: float  # The same with a request's fixed costs, so noise cannot make it small.
    tokens_per_asked: float = 1.0  # How many prompt tokens it counts for each that we count.

    def seconds(self, workload: Workload, streams: int = 1) -> float:
        """Estimate a load's time, taking prompts in turn and replies side by side."""
        replies_s = len(workload.requests) * self.ttft_s + workload.output_tokens * self.tpot_s
        return workload.input_tokens * self.prefill_s + replies_s / math.sqrt(streams)

    def tokens(self, workload: Workload) -> int:
        return math.ceil(workload.input_tokens * self.tokens_per_asked) + workload.output_tokens


def _requests(name: str, *lengths: tuple[int, int]) -> Workload:
    requests = (Request(input_tokens=prompt, output_tokens=reply) for prompt, reply in lengths)
    return Workload(name=name, description=f"The checkup's {name}.", requests=tuple(requests))


def first_requests() -> Workload:
    return _requests(FIRST, (SHORT_PROMPT, 6), (SIZING_PROMPT, 2), (SHORT_PROMPT, 6))


def _ttfts_s(records: Records) -> dict[int, float]:
    ok = records.ok
    waits_s = (answered_ns(ok) - ok["sent_ns"]) / 1e9
    return dict(zip(ok["request"].tolist(), waits_s.tolist(), strict=True))


def pace_of(first: Records, repeated: Records | None = None) -> Pace | None:
    """Work out the pace from the first requests. The repeated prompts, being longer, refine it."""
    ok, ttfts_s = first.ok, _ttfts_s(first)
    if not len(ok):
        return None
    ttft_s = min(ttfts_s.values())
    short = ok[ok["asked_input_tokens"] == ok["asked_input_tokens"].min()]
    tokens = np.where(
        short["output_tokens"] > 0, short["output_tokens"], short["asked_output_tokens"]
    )
    streamed_s = (short["end_ns"] - answered_ns(short)) / 1e9 / (tokens - 1).clip(min=1)
    whole_s = float(((short["end_ns"] - short["sent_ns"]) / 1e9 / tokens).min())
    # The faster reply counts, as noise only adds time. A gateway that buffers shows only its whole.
    tpot_s = min((s for s in streamed_s if s > whole_s / 20), default=whole_s)
    length, long_s = SIZING_PROMPT, ttfts_s.get(1, ttft_s)
    if repeated and (cold := _cold_and_warm(repeated)[0]):
        length, long_s = int(repeated.ok["asked_input_tokens"].max()), min(cold)
    longest = ok[ok["asked_input_tokens"].argmax()]
    return Pace(
        ttft_s=ttft_s,
        tpot_s=max(float(tpot_s), 1e-5),
        prefill_s=max(long_s - ttft_s, long_s / 10) / length,
        most_prefill_s=long_s / length,
        tokens_per_asked=max(int(longest["input_tokens"]) / int(longest["asked_input_tokens"]), 1),
    )


def request_size(pace: Pace, budget_s: float, room: int) -> tuple[int, int]:
    """Choose the ramp's prompt and reply lengths. Powers of two let like runs be compared."""

    def power_of_two(tokens: float, least: int, most: int) -> int:
        return int(2 ** int(math.log2(max(min(tokens, most), least))))

    fewest = 8 if 16 * pace.tpot_s > SLOW_REQUEST_SHARE * budget_s else 16
    reply = power_of_two(min(REPLY_SHARE * budget_s / pace.tpot_s, room / 2), fewest, MOST_OUTPUT)
    prompt = PREFILL_SHARE * reply * pace.tpot_s / pace.most_prefill_s
    return power_of_two(min(prompt, room - reply), 16, MOST_INPUT), reply


def ramp_request(input_len: int, output_len: int) -> Workload:
    name = f"{input_len} in / {output_len} out"
    request = Request(input_tokens=input_len, output_tokens=output_len)
    return Workload(name=name, description="Sized to the server's speed.", requests=(request,))


def repeated_prompts(length: int) -> Workload:
    shared = (length - SHORT_PROMPT,)
    requests = (
        Request(input_tokens=length, output_tokens=2, blocks=(prefix,), block_tokens=shared)
        for prefix in PREFIXES
    )
    return Workload(name=REPEATED, description="Two prompts, repeated.", requests=tuple(requests))


def _cold_and_warm(records: Records) -> tuple[list[float], list[float]]:
    ttfts_s = _ttfts_s(records)
    firsts = {PREFIXES.index(prefix) for prefix in PREFIXES}
    warm = (s for at, s in ttfts_s.items() if at not in firsts and at - 1 in ttfts_s)
    return [s for at, s in ttfts_s.items() if at in firsts], list(warm)


def prefix_cache_off(trial: Trial, pace: Pace, known_kind: bool) -> Outcome:
    """Judge by the cached tokens that the server counts, or else by the first-token times."""
    cell, records = trial
    cold, warm = _cold_and_warm(records)
    if not cold or len(warm) < 2:
        return Outcome(None, "the repeated prompts failed")
    length = int(records.ok["asked_input_tokens"].max())
    shares = [cell.telemetry.server.cache_hit_share] if cell.telemetry else []
    if cell.cached_tokens is not None and cell.input_tokens:
        shares.append(cell.cached_tokens / cell.input_tokens)
    counted = max((share for share in shares if share is not None), default=None)
    if (counted or 0) > HIT_SHARE or max(warm) < HIT_TIME * min(cold):
        return Outcome(False)
    if not known_kind and length < HOSTED_PREFIX and counted is not None:
        return Outcome(None, f"a prompt of {length:,} tokens may be too short for it to cache")
    times = f"took {1e3 * min(warm):,.0f} ms to start, against {1e3 * min(cold):,.0f} ms when new"
    if counted is not None and known_kind:
        text = f"it counted {counted:.0%} of the tokens as cached when a prompt was repeated"
        return Outcome(True, f"{text}, and that {length:,}-token prompt {times}")
    if min(cold) < max(TELLING_TTFTS * pace.ttft_s, pace.ttft_s + TELLING_S):
        return Outcome(None, "its prompts start too quickly for a cache hit to show")
    if min(warm) > MISS_TIME * min(cold):
        return Outcome(True, f"a repeated prompt of {length:,} tokens {times}")
    if min(warm) < HIT_TIME * min(cold):
        return Outcome(False)
    return Outcome(None, "its first-token times varied too much")


def long_prompt(length: int, pace: Pace) -> Workload:
    """Make a load for two streams. One decodes, and the other soon sends a long prompt."""
    reply = round(min(max(1 / pace.tpot_s, 32), 256, length / 2))
    return _requests(LONG, (SHORT_PROMPT, reply), (SHORT_PROMPT, 4), (length, 2))


def long_prompt_stalls(records: Records) -> Outcome:
    """Find whether a stream got nothing for the whole of another request's prefill."""
    ok = records.ok
    if len(ok) < 3 or ok[2]["first_token_ns"] == UNKNOWN:
        return Outcome(None, "the long prompt or the stream beside it failed")
    start_ns, end_ns = int(ok[2]["sent_ns"]), int(ok[2]["first_token_ns"])
    times_ns = records.chunks["time_ns"][records.chunks["request"] == 0]
    if len(times_ns) < 8 or times_ns[0] > start_ns or times_ns[-1] < (start_ns + end_ns) / 2:
        return Outcome(None, "no stream ran beside the long prompt")
    usual_s = float(np.median(np.diff(times_ns))) / 1e9
    *_, next_s, stall_s = np.sort(np.diff(times_ns.clip(start_ns, end_ns))) / 1e9
    whole = stall_s >= max(STALL_SHARE * (end_ns - start_ns) / 1e9, STALL_OVER_NEXT * next_s)
    if not whole or stall_s < max(STALL_GAPS * usual_s, LEAST_STALL_S):
        return Outcome(False)
    return Outcome(
        True,
        f"a prompt of {int(ok[2]['asked_input_tokens']):,} tokens froze another stream for "
        f"{1e3 * stall_s:,.0f} ms, where its tokens usually come {1e3 * usual_s:,.1f} ms apart",
    )


def filling(pool_tokens: float, room: int) -> Workload:
    """Make requests that together need more than the KV cache holds."""
    length = max(min(round(FILLING_SHARE * pool_tokens), room), 32)
    return _requests(FILLING, *[(length - 16, 16)] * FILLING_STREAMS)


def short_requests(streams: int) -> Workload:
    """Make requests that need little KV memory, so that only a batch limit can hold them back."""
    return _requests(SHORT, *[(4, 12)] * (2 * streams))
