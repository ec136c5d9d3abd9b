"""Decides from a checkup's cells and records which faults a server has. All of it is pure."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.checkup import probes
from harness.checkup.probes import Outcome, Pace, Trial
from harness.checkup.ramp import Ramp, is_rate_limited, streams_of
from harness.engines.spec_fields import GENERIC_KIND
from harness.results.engines import EngineRecord
from harness.results.run import Cell
from harness.verdict.diagnosis import slots_of

SMALL_POOL = 4096  # Tokens: four requests of an ordinary length.
BLOCK_TOKENS = 16  # The usual size of the blocks in which KV memory is taken.
FEW_AT_ONCE = 2  # Such a limit is a fault whatever the throughput did, since a third user waits.
MORE_AT_ONCE = 1.5  # Times a limit. Running that many shows that it was not the limit.
OUT_OF_KV = re.compile(r"kv.cache|context size has been exceeded|memory slot", re.IGNORECASE)
NOT_REACHED = "the load did not get high enough"


@dataclass(frozen=True)
class Evidence:
    """All that a checkup has seen so far."""

    engine: EngineRecord
    ramp: Ramp
    trials: Mapping[str, Sequence[Trial]]  # By the name of the probe.

    def last(self, probe: str) -> Trial | None:
        return next(reversed(self.trials.get(probe, ())), None)

    @property
    def cells(self) -> list[Cell]:
        return [*self.ramp.cells, *(each.cell for own in self.trials.values() for each in own)]

    @property
    def pace(self) -> Pace | None:
        first, repeated = self.last(probes.FIRST), self.last(probes.REPEATED)
        return probes.pace_of(first.records, repeated and repeated.records) if first else None

    @property
    def pool_tokens(self) -> float | None:
        """Estimate the KV cache's size from the share of it that the fullest level took."""
        used = {}
        for cell in self.ramp.levels:
            server = cell.telemetry.server if cell.telemetry else None
            if server and server.peak_kv_usage and server.peak_batch and cell.input_tokens:
                each = (cell.input_tokens + (cell.output_tokens or 0)) / cell.requests_ok
                each = BLOCK_TOKENS * math.ceil(each / BLOCK_TOKENS)
                used[server.peak_kv_usage] = each * server.peak_batch / server.peak_kv_usage
        return used[max(used)] if used else None

    @property
    def running_limit(self) -> int | None:
        """The most requests that it runs at once, if the heaviest level had to wait for that."""
        if not (levels := self.ramp.levels):
            return None
        top, slots = levels[-1], slots_of(self.engine)
        if top.running_limit:
            return top.running_limit
        if slots and streams_of(top) > slots:
            return slots
        # Noise may blur the top level's waves. It is enough that it ran no more than a lower one.
        if any(cell.running_limit == top.most_streaming for cell in levels if cell.running_limit):
            return top.most_streaming
        # A gateway that buffers hides the waves, but the server's own counts remain.
        server = top.telemetry.server if top.telemetry and top.ttft_ms.p50 is None else None
        if server and server.peak_batch and bound_by(top, "batch_limit"):
            return round(server.peak_batch)
        return None

    @property
    def batches_are_static(self) -> bool:
        """Whether requests wait for a batch to end, although the batch grows with the load."""
        limits = [cell.running_limit for cell in self.ramp.levels if cell.running_limit]
        return len(limits) > 1 and limits[-1] >= MORE_AT_ONCE * limits[-2]


def bound_by(cell: Cell, bound: str) -> str | None:
    return next((each.message for each in cell.diagnosis if each.bound == bound), None)


def _holds(pool_tokens: float) -> str:
    return f"it holds about {float(f'{pool_tokens:.2g}'):,.0f} tokens"


def rate_limit(seen: Evidence) -> Outcome:
    limited = next(filter(is_rate_limited, seen.cells), None)
    if limited is None:
        return Outcome(False) if seen.ramp.levels else Outcome(None, NOT_REACHED)
    served = sum(cell.requests_ok for cell in seen.cells)
    seconds = sum(cell.duration_s or 0 for cell in seen.cells)
    return Outcome(
        True,
        f"it answered HTTP 429 with {streams_of(limited):,} in flight, after {served:,} requests "
        f"in {seconds:,.0f} s of load",
    )


def kv_capacity(seen: Evidence) -> Outcome:
    """Look for a full KV cache in the server's counters and errors, and in what ran at once."""
    ramp, pool, limit = seen.ramp, seen.pool_tokens, seen.running_limit
    for cell in seen.cells:
        said = (each.sample for each in cell.failures if OUT_OF_KV.search(each.sample))
        if streams_of(cell) > 1 and ramp.levels and (sample := next(said, None)):
            return Outcome(True, f"at {streams_of(cell):,} streams it failed with: {sample}")
    for cell in seen.cells:
        server = cell.telemetry.server if cell.telemetry else None
        message = bound_by(cell, "kv_capacity")
        if not (pool and server and server.peak_batch and message):
            continue
        if pool < SMALL_POOL or ramp.was_growing_at(round(server.peak_batch)):
            signs = message.partition(": ")[2].rstrip(".")
            return Outcome(True, f"{_holds(pool)}, and at {streams_of(cell):,} streams {signs}")
    short = seen.last(probes.SHORT)
    more = (short.cell.most_streaming or 0) if short else 0
    if limit and more >= MORE_AT_ONCE * limit and not seen.batches_are_static:
        return Outcome(
            True, f"it runs {limit:,} of the requests at once, but {more:,} shorter ones"
        )
    if pool and pool < SMALL_POOL and not seen.last(probes.FILLING):
        return Outcome(
            True, f"by the server's own counters {_holds(pool)}, for all requests together"
        )
    if pool or ramp.has_levelled_off:
        return Outcome(False)
    return Outcome(None, NOT_REACHED)


def batch_limit(seen: Evidence) -> Outcome:
    """Find a limit on the batch that costs throughput. Every server has some limit."""
    ramp, limit = seen.ramp, seen.running_limit
    out_of_kv = kv_capacity(seen).found
    if seen.batches_are_static and not out_of_kv:
        return Outcome(True, "a new request waits until the whole running batch has ended")
    if limit is None:
        hidden = any(cell.ttft_ms.p50 is None for cell in ramp.levels[-1:])
        if hidden and not slots_of(seen.engine):
            return Outcome(None, "its stream hides when each request starts")
        if not ramp.has_levelled_off:
            return Outcome(None, NOT_REACHED)
        top = ramp.levels[-1]
        if (ran := top.most_streaming) and MORE_AT_ONCE * ran <= streams_of(top):
            why = f"only {ran:,} of {streams_of(top):,} ran at once, which slow prefill may explain"
            return Outcome(None, why)
        return Outcome(False)
    if out_of_kv or (limit > FEW_AT_ONCE and not ramp.was_growing_at(limit)):
        return Outcome(False)
    told = " (its own count of slots)" if limit == slots_of(seen.engine) else ""
    if limit == 1:
        return Outcome(True, f"it runs 1 request at a time{told}, and the others wait their turn")
    growing = ", although throughput was still growing" if ramp.was_growing_at(limit) else ""
    return Outcome(True, f"it runs {limit:,} requests at once{told} and the others wait{growing}")


def prefix_cache(seen: Evidence) -> Outcome | None:
    trial, first = seen.last(probes.REPEATED), seen.last(probes.FIRST)
    if not (trial and first and (pace := probes.pace_of(first.records))):
        return None
    return probes.prefix_cache_off(trial, pace, seen.engine.kind != GENERIC_KIND)


def long_prompts(seen: Evidence) -> Outcome | None:
    """Judge by the last trial that could tell. A stall is tried twice, where time allows."""
    outcomes = [probes.long_prompt_stalls(t.records) for t in seen.trials.get(probes.LONG, ())]
    known = [each for each in outcomes if each.found is not None]
    return next(reversed(known or outcomes), None)
