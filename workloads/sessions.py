"""Selects sessions and sets their history and pauses. A session is a chain of requests."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from tokendyno_errors import WorkloadError
from workloads.fitting import keep
from workloads.generate.mix import MAX_REQUESTS
from workloads.request import Request
from workloads.workload import Workload

_FIRST_NEW_BLOCK = 2**61  # Past the ids that files have.


def sessions_of(requests: Iterable[Request]) -> list[list[int]]:
    """Group the requests' indexes by session."""
    sessions: list[list[int]] = []
    session_at: list[list[int]] = []
    for index, request in enumerate(requests):
        if request.after is None:
            sessions.append([])
        session_at.append(sessions[-1] if request.after is None else session_at[request.after])
        session_at[index].append(index)
    return sessions


def with_sessions(workload: Workload, count: int) -> Workload:
    """Take the first `count` whole sessions, and start the workload over if it has fewer."""
    laps = math.ceil(count / workload.conversations)
    if laps * len(workload.requests) > MAX_REQUESTS:
        raise WorkloadError(f"{count:,} sessions would have over {MAX_REQUESTS:,} requests.")
    requests = workload.take(laps * len(workload.requests)).requests
    indexes = sorted(index for session in sessions_of(requests)[:count] for index in session)
    notes = workload.notes
    if laps > 1:
        notes += (
            f"It has {workload.conversations:,} of the {count:,} sessions asked for, and so "
            "starts over with fresh prefixes.",
        )
    chosen = keep((index, requests[index]) for index in indexes)
    return replace(workload, requests=tuple(chosen), notes=notes)


def with_history(workload: Workload) -> Workload:
    """Start each turn with the previous turn's prompt and a generated answer to it."""
    if workload.has_own_text or workload.conversations == len(workload.requests):
        raise WorkloadError("history=true needs rows of lengths that have a session_id.")
    turns: list[Request] = []
    for index, request in enumerate(workload.requests):
        rest = request.input_tokens - sum(request.block_tokens)
        blocks = [*request.sized_blocks(), (_FIRST_NEW_BLOCK + 2 * index, rest)]
        if request.after is not None:
            before = turns[request.after]
            answer = _FIRST_NEW_BLOCK + 2 * index + 1, before.output_tokens
            blocks = [*before.sized_blocks(), answer, *blocks]
        ids, sizes = zip(*(block for block in blocks if block[1]), strict=True)
        turns.append(replace(request, input_tokens=sum(sizes), blocks=ids, block_tokens=sizes))
    return replace(workload, requests=tuple(turns))


def with_think_times(workload: Workload, factor: float, cap_s: float | None) -> Workload:
    """Multiply each think time by `factor`, and then limit it to `cap_s`."""
    if not any(request.think_ms for request in workload.requests):
        return workload
    cap_ms, notes = math.inf if cap_s is None else cap_s * 1e3, workload.notes
    requests = tuple(
        replace(request, think_ms=round(min(request.think_ms * factor, cap_ms)))
        for request in workload.requests
    )
    if over := sum(request.think_ms * factor > cap_ms for request in workload.requests):
        notes += (f"Think times cut to {cap_s:g} s: {over:,}.",)
    return replace(workload, requests=requests, notes=notes)
