"""Finds, from the client's records alone, how many requests a server runs at once.

A server with a full batch answers in waves: some requests stream, and the others get no first
token until one of those ends. Slow prefill delays first tokens too, but they then keep coming. So
the rules count the chunks that came while a request waited, which a busy machine does not change.
"""

import numpy as np
from numpy.typing import NDArray

from harness.load.records import UNKNOWN, Records, Table

LEAST_STEPS = 5  # Chunks per running request, in a span in which no waiting request was let in.
LEAST_SPANS = 2  # One could be a request that was lost for a while.
PREFILLS = 1.5  # Around a span, first tokens must pause for this many of the longest prefills.
LEAST_HELD_SHARE = 0.5  # Of the chunks that came while a request waited.
# Two connections' chunks can be read out of order, so a reply's last part is not counted as
# overlapping with another's start.
COUNTED_SHARE = 0.8

Times = NDArray[np.int64]


def running_limit(records: Records) -> int | None:
    """Return the most requests that ran at once, if others had to wait for one of them to end."""
    rows = records.ok[records.ok["first_token_ns"] != UNKNOWN]
    if len(rows) <= LEAST_SPANS or (rows["choices"] > 1).any():
        return None
    sent, first, last = rows["sent_ns"], rows["first_token_ns"], rows["last_token_ns"]
    limit = most_at_once(records)
    edges = np.unique(np.concatenate([first, last]))
    running = _open_at(edges[:-1], first, last)
    waited = _open_at((edges[:-1] + edges[1:]) // 2, sent, first) > 0
    chunks = _chunks_between(records, edges)
    starts = np.sort(first)
    pauses_ns = np.diff(starts, append=starts[-1])[np.searchsorted(starts, edges[:-1], "right") - 1]
    outlasts_prefill = pauses_ns > PREFILLS * _longest_prefill_ns(rows)
    held = waited & (running == limit) & (chunks >= LEAST_STEPS * limit) & outlasts_prefill
    if not limit or held.sum() < LEAST_SPANS:
        return None
    return limit if chunks[held].sum() >= LEAST_HELD_SHARE * chunks[waited].sum() else None


def most_at_once(records: Records) -> int:
    """Return the most requests that were streaming at one moment."""
    rows = records.ok[records.ok["first_token_ns"] != UNKNOWN]
    first, last = rows["first_token_ns"], rows["last_token_ns"]
    counted_end = first + (COUNTED_SHARE * (last - first)).astype(np.int64)
    return int(_open_at(first, first, counted_end).max(initial=0))


def mean_running(records: Records, start_ns: int, end_ns: int) -> float | None:
    """Return how many requests were streaming, on average, between two moments."""
    rows = records.requests[records.requests["first_token_ns"] != UNKNOWN]
    first, last = (rows[key].clip(start_ns, end_ns) for key in ("first_token_ns", "last_token_ns"))
    return float((last - first).sum()) / max(end_ns - start_ns, 1) or None


def _open_at(moments: Times, starts: Times, ends: Times) -> Times:
    """Count the intervals that have begun and not ended at each moment."""
    begun, ended = (np.searchsorted(np.sort(each), moments, "right") for each in (starts, ends))
    return begun - ended


def _chunks_between(records: Records, edges: Times) -> Times:
    counts = np.zeros(len(edges) + 1, np.int64)
    for block in records.chunk_blocks():
        counts += np.bincount(np.searchsorted(edges, block["time_ns"]), minlength=len(counts))
    return counts[1:-1]


def _longest_prefill_ns(rows: Table) -> float:
    """Bound the longest prompt's prefill by the best pace at which the server took prompts in."""
    ordered = rows[np.argsort(rows["first_token_ns"])]
    tokens = ordered["asked_input_tokens"].clip(min=1)
    ns_per_token = (ordered["first_token_ns"] - rows["sent_ns"].min()) / np.cumsum(tokens)
    return float(ns_per_token.min() * tokens.max())
