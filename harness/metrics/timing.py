"""Derives times from raw records: each request's latencies, gaps, and the steady window."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness import thresholds
from harness.load.records import UNKNOWN, Records, Table
from harness.protocols.outcome import Outcome

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
NS_PER_MS = 1e6


@dataclass(frozen=True)
class Latencies:
    """One entry for each row of the requests, in milliseconds. NaN where there is no figure."""

    ok: Mask
    first_turn: Mask
    ttft: Floats
    tpot: Floats
    e2e: Floats
    stall: Floats  # The longest gap between chunks.
    wait: Floats  # Like ttft, but of failed requests too, up to their end if no token came.
    outstanding: Floats  # Like e2e, but of failed requests too.
    gaps: NDArray[np.float32]  # Every gap of every successful request.
    chunk_count: int  # Of successful requests.


@dataclass(frozen=True)
class Bursts:
    """How each request's chunks bunched up on arrival. The counts are those of one choice."""

    tokens: Floats
    first_tokens: Floats  # Those that came together with the first.
    chunks: Floats
    count: Floats

    @property
    def mean_chunks(self) -> Floats:
        return self.chunks / self.count


def latencies(records: Records, spoiled: Mapping[str, Mask] | None = None) -> Latencies:
    """Compute each request's latencies. `spoiled` marks the requests to leave out of a figure."""
    rows = records.requests
    ok = rows["outcome"] == Outcome.OK

    def sound(figure: str, among: Mask = ok) -> Mask:
        return among & ~spoiled[figure] if spoiled and figure in spoiled else among

    counted = (rows["sent_ns"] != UNKNOWN) & (rows["outcome"] != Outcome.CANCELLED)
    start_ns, first_ns = records.starts_ns(rows), rows["first_token_ns"]
    waited_ns = answered_ns(rows) - start_ns
    gaps, stall = _gaps(records, ok)
    # Choices grow side by side. Beams come whole, with no gaps, and so have no time per token.
    steps = (rows["output_tokens"] - rows["hidden_tokens"].clip(min=0)) / rows["choices"] - 1
    paced = sound("tpot_ms") & (steps > 0) & ~np.isnan(stall)
    if (sound("itl_ms") != ok).any():
        gaps, stall = _gaps(records, sound("itl_ms"))
    return Latencies(
        ok=ok,
        first_turn=rows["turn"] == 0,
        ttft=_ms(first_ns - start_ns, sound("ttft_ms") & (first_ns != UNKNOWN)),
        tpot=_ms(rows["last_token_ns"] - first_ns, paced) / np.where(paced, steps, 1),
        e2e=_ms(rows["end_ns"] - start_ns, sound("e2e_ms")),
        stall=stall,
        wait=_ms(waited_ns, sound("worst_wait_ms", counted)),
        outstanding=_ms(rows["end_ns"] - start_ns, counted),
        gaps=gaps,
        chunk_count=sum(
            int(ok[_rows_of(records, block)].sum()) for block in records.chunk_blocks()
        ),
    )


def answered_ns(rows: Table) -> NDArray[np.int64]:
    """Return when each first token came, or when the request ended if none was streamed."""
    return np.where(rows["first_token_ns"] == UNKNOWN, rows["end_ns"], rows["first_token_ns"])


def steady_window_ns(records: Records) -> tuple[int, int] | None:
    """Find the part of a cell that is under full load, between the ramp and the tail."""
    sent, ok = records.sent, records.ok
    if not len(ok):
        return None
    start_ns, end_ns = int(ok["end_ns"].min()), int(sent["sent_ns"].max())
    if records.header.load.concurrency:
        # The load is full from when every stream has a token until one ends and is not replaced.
        first_wave = ok[ok["sent_ns"] < start_ns]
        start_ns = min(start_ns, int(answered_ns(first_wave).max(initial=0)))
        end_ns = int(sent["end_ns"][sent["end_ns"] > end_ns].min(initial=records.end_ns))
    return (start_ns, end_ns) if end_ns > start_ns else None


def tokens_between(records: Records, start_ns: int, end_ns: int) -> int:
    """Count the tokens of successful requests that arrived between two moments."""
    ok, tokens = records.requests["outcome"] == Outcome.OK, 0
    for block in records.chunk_blocks():
        inside = (block["time_ns"] > start_ns) & (block["time_ns"] <= end_ns)
        tokens += int(block["tokens"][inside & ok[_rows_of(records, block)]].sum())
    return tokens


def bursts(records: Records) -> Bursts:
    size = len(records.requests)
    first_end_ns, pauses = records.requests["last_token_ns"].copy(), np.zeros(size)
    for rows, began_ns, gaps_ms in _gap_blocks(records):
        paused = gaps_ms > thresholds.BURST_GAP_MS
        np.minimum.at(first_end_ns, rows[paused], began_ns[paused])
        pauses += np.bincount(rows[paused], minlength=size)
    chunks, tokens, first_tokens = np.zeros((3, size))
    for block in records.chunk_blocks():
        rows = _rows_of(records, block)
        first = block["time_ns"] <= first_end_ns[rows]
        chunks += np.bincount(rows, minlength=size)
        tokens += np.bincount(rows, block["tokens"], size)
        first_tokens += np.bincount(rows[first], block["tokens"][first], size)
    choices = records.requests["choices"].clip(min=1)
    return Bursts(tokens / choices, first_tokens / choices, chunks / choices, pauses / choices + 1)


def _gaps(records: Records, wanted: Mask) -> tuple[NDArray[np.float32], Floats]:
    gaps = np.empty(len(records.chunks), np.float32)
    stall, count = np.full(len(wanted), -1.0), 0
    for rows, _, gaps_ms in _gap_blocks(records):
        found = gaps_ms[wanted[rows]]
        np.maximum.at(stall, rows[wanted[rows]], found)
        gaps[count : count + len(found)] = found
        count += len(found)
    return gaps[:count], np.where(stall < 0, np.nan, stall)


def _gap_blocks(records: Records) -> Iterator[tuple[NDArray[np.intp], NDArray[np.int64], Floats]]:
    """Yield the gaps between chunks of one choice: each one's request row, start and length."""
    for block in records.chunk_blocks(overlap=1):
        rows, times_ns = _rows_of(records, block), block["time_ns"]
        same = (rows[1:] == rows[:-1]) & (block["choice"][1:] == block["choice"][:-1])
        yield rows[1:][same], times_ns[:-1][same], np.diff(times_ns)[same] / NS_PER_MS


def _rows_of(records: Records, chunks: Table) -> NDArray[np.intp]:
    return np.searchsorted(records.requests["request"], chunks["request"])


def _ms(spans_ns: NDArray[np.int64], known: Mask) -> Floats:
    return np.where(known, spans_ns / NS_PER_MS, np.nan)


def sustained_rate(records: Records) -> float | None:
    """Estimate the output tok/s that a slice's load would sustain if it went on.

    The tail runs at a shrinking batch, and is left out. The steady window alone would miss the
    first prompts' prefill, so it is given as much of the opening ramp as restores the workload's
    own ratio of prompts to output.
    """
    ok, streams = records.ok, records.header.load.concurrency
    window = steady_window_ns(records)
    if window is None or len(ok) <= (streams or 0):
        return None  # A single wave is the workload, ramps and all.
    start_ns, end_ns = window
    steady, ramp = (tokens_between(records, *span) for span in (window, (0, start_ns)))
    weight = 0.0
    if streams:
        answers = (ramp + steady) / float(ok["output_tokens"].mean())
        waits_ns = (answered_ns(ok) - ok["sent_ns"]).clip(min=1)
        prompts = float(((end_ns - ok["sent_ns"]) / waits_ns).clip(0, 1).sum()) - streams
        weight = min(max((answers - prompts) / streams, 0.0), 1.0)
    span_ns = end_ns - start_ns + weight * (start_ns - records.start_ns)
    return (steady + weight * ramp) / span_ns * 1e9 or None
