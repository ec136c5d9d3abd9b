"""Works out the load that a fleet must serve, and the most that one replica can serve."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from harness.load.spec import Load
from harness.metrics.timing import Floats
from harness.results.sizing import Calibration
from harness.size.simulator.simulation import Simulation
from workloads.fitting import keep
from workloads.workload import Workload

PEAK_S = 60.0
BURST_S = 5.0
SATURATING_ROUNDS = 8
LEAST_SATURATING_REQUESTS = 512


@dataclass(frozen=True)
class Demand:
    workload: Workload
    load: Load  # An open loop, or the replay of one peak.
    rate: float
    peak_s: tuple[float, float] | None = None

    def times(self, factor: float) -> "Demand":
        """Return the same requests, arriving `factor` times as often."""
        rate = self.rate * factor
        if self.load.rate:
            load = replace(self.load, rate=rate, requests=None, duration_s=None)
            return Demand(self.workload, load, rate)
        requests = tuple(
            replace(request, arrival_s=(request.arrival_s or 0) / factor)
            for request in self.workload.requests
        )
        return Demand(replace(self.workload, requests=requests), self.load, rate, self.peak_s)


def demands(workload: Workload, load: Load) -> list[Demand]:
    """Return the loads to size for: the steady rate, or else a trace's peaks.

    The peaks are the busiest minutes by requests, input and output, and the sharpest burst's.
    """
    if load.rate:  # Turns that waited for each other would hold a short load far below its rate.
        return [Demand(independent(workload), load, load.rate)]
    requests = workload.requests
    arrivals_s = np.array([request.arrival_s or 0.0 for request in requests])
    tokens = np.array([(1, request.input_tokens, request.output_tokens) for request in requests])
    length_s = min(PEAK_S, arrivals_s[-1])
    sums = np.vstack([np.zeros(3), tokens.cumsum(axis=0)])

    def within(seconds: float) -> Floats:
        """Sum the requests and tokens that arrive within this long after each request."""
        ends = np.searchsorted(arrivals_s, arrivals_s + seconds, "right")
        totals: Floats = sums[ends] - sums[:-1]
        return totals

    burst_s = arrivals_s[(within(BURST_S) / sums[-1].clip(min=1)).sum(axis=1).argmax()]
    starts_s = [*arrivals_s[within(length_s).argmax(axis=0)], burst_s - (length_s - BURST_S) / 2]
    found = []
    for start_s in dict.fromkeys(np.clip(starts_s, 0, arrivals_s[-1] - length_s).tolist()):
        inside = np.flatnonzero((arrivals_s >= start_s) & (arrivals_s <= start_s + length_s))
        kept = keep(
            (index, replace(requests[index], arrival_s=float(arrivals_s[index] - start_s)))
            for index in inside.tolist()
        )
        peak = replace(workload, requests=tuple(kept))
        replay = replace(load, requests=None, duration_s=None)
        span_s = start_s, start_s + float(length_s)
        found.append(Demand(peak, replay, len(kept) / float(length_s), span_s))
    return found


def independent(workload: Workload) -> Workload:
    """Let no turn wait for another, so that a closed loop keeps all of its streams busy."""
    requests = (replace(each, after=None, agent=0, think_ms=0) for each in workload.requests)
    return replace(workload, requests=tuple(requests))


def capacity_per_s(calibration: Calibration, workload: Workload) -> float:
    """Return the requests per second that one replica completes when it always has a queue."""
    limit = calibration.server.batch_limit
    streams = 2 * limit if limit else calibration.probed.streams
    rounds = max(SATURATING_ROUNDS, LEAST_SATURATING_REQUESTS // streams)
    load = Load(concurrency=streams, requests=streams * rounds)
    sample = independent(workload.take(min(len(workload.requests), streams * rounds)))
    ends_ms = [job.end_ms for job in Simulation(calibration.server, sample, load).jobs]
    first, last = streams - 1, streams * (rounds - 1) - 1  # Without the ramp and the tail.
    return 1e3 * (last - first) / max(ends_ms[last] - ends_ms[first], 1e-3)
