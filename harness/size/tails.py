"""Finds the rare long waits that the simulator's costs do not explain, so that it can add them."""

from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from harness.load.records import Records
from harness.metrics.timing import NS_PER_MS, Floats, answered_ns
from harness.results.sizing import Delays, ServerModel, Tails
from harness.size.simulator.simulation import Simulation, outline_of
from workloads.workload import Workload

# A time is late if it is over this many times the simulated one, plus this long.
LATE_FACTOR, LATE_MS = 2.0, 100.0
MOST_LATE_SHARE = 0.15  # More than this is a poor fit of the whole load, and not a tail.
MOST_KEPT = 32


def tails_in(server: ServerModel, workload: Workload, records: Records) -> Tails:
    """Compare a load's measured times with its simulated ones, slowest with slowest."""
    load = records.header.load
    queues = (load.concurrency or 0) > (server.batch_limit or np.inf)  # That would hide a delay.
    if queues or len(records.ok) < len(records.requests):
        return Tails()
    simulated = outline_of(Simulation(replace(server, tails=Tails()), workload, load))
    if len(simulated.ok) != len(records.ok):
        return Tails()
    first, rest = map(_delays, _times_ms(records), _times_ms(simulated))
    return Tails(first_token=first, later_tokens=rest)


def pooled(tails: Sequence[Tails]) -> Tails:
    return Tails(
        first_token=_pooled([each.first_token for each in tails]),
        later_tokens=_pooled([each.later_tokens for each in tails]),
    )


def _times_ms(records: Records) -> tuple[Floats, Floats]:
    ok = records.ok
    first_ns = answered_ns(ok)
    return (first_ns - records.starts_ns(ok)) / NS_PER_MS, (ok["end_ns"] - first_ns) / NS_PER_MS


def _delays(measured_ms: Floats, simulated_ms: Floats) -> Delays:
    measured_ms, expected_ms = np.sort(measured_ms), np.sort(simulated_ms)
    expected_ms += max(float(np.median(measured_ms - expected_ms)), 0.0)
    late_ms = (measured_ms - expected_ms)[measured_ms > LATE_FACTOR * expected_ms + LATE_MS]
    if len(late_ms) > max(MOST_LATE_SHARE * len(measured_ms), 1):
        return Delays()
    return Delays(requests=len(measured_ms), late=len(late_ms), ms=_thinned(late_ms))


def _pooled(parts: Sequence[Delays]) -> Delays:
    return Delays(
        requests=sum(each.requests for each in parts),
        late=sum(each.late for each in parts),
        ms=_thinned(ms for each in parts for ms in np.resize(each.ms, each.late)),
    )


def _thinned(delays_ms: Iterable[float]) -> tuple[float, ...]:
    ranked = sorted(delays_ms)
    places = np.linspace(0, len(ranked) - 1, min(len(ranked), MOST_KEPT))
    return tuple(round(float(ranked[round(place)]), 1) for place in places)
