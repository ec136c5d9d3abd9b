"""Works out the load that a fleet must serve, and simulates how many replicas meet an SLO."""

import itertools
import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
from msgspec.structs import replace

from harness.load.spec import Load
from harness.metrics.catalog import find_metric
from harness.metrics.slo import Limit, Slo, SloStatus, screen_slo
from harness.metrics.timing import Floats
from harness.results.metrics import Metrics
from harness.results.sizing import Calibration, Figures, Fleet, Routing, Tails
from harness.size.simulator.simulation import (
    Simulation,
    is_predictable,
    metrics_of,
    outline_of,
    predicted_figures,
)
from harness.verdict.rules.steadiness import queue_growth
from workloads.fitting import keep
from workloads.request import Request
from workloads.sampling import sample
from workloads.workload import Workload

MOST_SIMULATED = 16  # At a steady rate, a larger fleet is scaled down to this many replicas.
# For queues to settle, a simulation lasts this many seconds, and this many mean request times.
STEADY_S = 60.0
STEADY_LATENCIES = 20
REQUESTS = (2_000, 12_000)
IDLE_REQUESTS = 1_000
MOST_DOUBLINGS = 10
HEADROOM_HALVINGS = 7
THROUGHPUT = "throughput"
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
    if load.rate:
        return [Demand(workload, load, load.rate)]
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
    """Let no turn wait for another, so that a load keeps its rate or all of its streams."""
    requests = (replace(each, after=None, agent=0, think_ms=0) for each in workload.requests)
    return replace(workload, requests=tuple(requests))


def capacity_per_s(calibration: Calibration, workload: Workload) -> float:
    """Return the requests per second that one replica completes when it always has a queue."""
    limit = calibration.server.batch_limit
    streams = 2 * limit if limit else calibration.probed.streams
    rounds = max(SATURATING_ROUNDS, LEAST_SATURATING_REQUESTS // streams)
    load = Load(concurrency=streams, requests=streams * rounds)
    drawn = independent(sample(workload, min(len(workload.requests), streams * rounds)))
    server = replace(calibration.server, tails=Tails())  # A late request would idle its stream.
    ends_ms = [job.end_ms for job in Simulation(server, drawn, load).jobs]
    first, last = streams - 1, streams * (rounds - 1) - 1  # Without the ramp and the tail.
    return 1e3 * (last - first) / max(ends_ms[last] - ends_ms[first], 1e-3)


def figure_ms(figures: Figures | Metrics, limit: Limit) -> float | None:
    """Read a limit's figure for planning. Where TTFT is hidden, the whole time stands in for it."""
    if limit.name.startswith("ttft_ms.") and not figures.ttft_ms.count:
        return find_metric(limit.name.replace("ttft", "e2e")).read(figures)
    return limit.metric.read(figures)


def can_predict(slo: Slo) -> bool:
    return all(map(is_predictable, slo.limits))


def tightest(figures: Figures | Metrics, slo: Slo) -> tuple[Limit, float]:
    """Return the limit that the figures come closest to, and figure ÷ limit. Over 1 misses it."""
    shares = [(limit, (figure_ms(figures, limit) or 0) / limit.limit_ms) for limit in slo.limits]
    return max(shares, key=lambda share: share[1])


class Outcome(NamedTuple):
    fleet: Fleet
    binding: str  # The limit that the fleet misses, or "".
    streams: float  # The mean number of requests in flight on one replica.


class FleetSearch:
    def __init__(self, calibration: Calibration, demand: Demand, slo: Slo) -> None:
        self.demand, self.slo = demand, slo
        self._server = calibration.server
        self._capacity_per_s = capacity_per_s(calibration, demand.workload)
        self._outcomes: dict[tuple[int, Routing, float], Outcome] = {}
        self._drawn: dict[tuple[int, int], Workload] = {}
        alone = Simulation(self._server, self.drawn(IDLE_REQUESTS), Load(concurrency=1))
        idle = metrics_of(alone, slo)
        self.idle = predicted_figures(idle, slo)
        self.idle_slow_share = max(limit.tally(idle).share for limit in slo.limits)
        self.latency_s = (self.idle.e2e_ms.mean or 0) / 1e3

    def drawn(self, count: int, seed: int = 0) -> Workload:
        """Draw requests from the whole of the demand's workload."""
        if (count, seed) not in self._drawn:
            self._drawn[count, seed] = independent(sample(self.demand.workload, count, seed))
        return self._drawn[count, seed]

    @property
    def least(self) -> int:
        """The fewest replicas whose queues do not grow without bound."""
        return math.floor(self.demand.rate / self._capacity_per_s) + 1

    def capacity_share(self, replicas: int) -> float:
        return self.demand.rate / replicas / self._capacity_per_s

    def fewest(self, routing: Routing) -> int | None:
        def meets(replicas: int) -> bool:
            return not self.outcome(replicas, routing).binding

        if tightest(self.idle, self.slo)[1] > 1:
            return None
        low = high = self.least
        for doubling in range(MOST_DOUBLINGS):
            if meets(high):
                return bisect_left(range(high), True, low, key=meets)
            low, high = high + 1, high + math.ceil(self.least / 8) * 2**doubling
        return None

    def curves(self, replicas: int) -> tuple[Fleet, ...]:
        """Simulate every routing near this many replicas, and at the fewest that it needs."""
        routings, stride = get_args(Routing), math.ceil(replicas / 10)
        counts = {replicas + stride * place for place in range(-2, 4)}
        counts |= {self.fewest(routing) or replicas for routing in routings}
        wanted = sorted(count for count in counts if count >= max(self.least - stride, 1))
        return tuple(self.outcome(count, each).fleet for each in routings for count in wanted)

    def headroom(self, replicas: int, routing: Routing) -> tuple[float, str]:
        """Return the share by which the load can grow, and the limit that it then misses."""
        low, high = 1.0, max(1 / self.capacity_share(replicas), 1.0)
        for _ in range(HEADROOM_HALVINGS):
            middle = math.sqrt(low * high)
            if not self.outcome(replicas, routing, middle).binding:
                low = middle
            else:
                high = middle
        return low - 1, self.outcome(replicas, routing, high * (1 + 1e-9)).binding

    def outcome(self, replicas: int, routing: Routing, growth: float = 1.0) -> Outcome:
        key = replicas, routing, growth
        if routing == "prefix-aware" and not self.demand.workload.reusable_tokens:
            alike = self.outcome(replicas, "least-loaded", growth)
            self._outcomes[key] = alike._replace(fleet=replace(alike.fleet, routing=routing))
        if key not in self._outcomes:
            simulation = self._simulate(self.demand.times(growth), replicas, routing)
            metrics = metrics_of(simulation, self.slo)
            figures = predicted_figures(metrics, self.slo)
            limit, used = tightest(figures, self.slo)
            binding = limit.metric.short_name if used > 1 else ""
            overloaded = growth * self.capacity_share(replicas) >= 1
            if overloaded or (not binding and queue_growth(outline_of(simulation))):
                binding = THROUGHPUT
            unmeasured = screen_slo(self.slo, metrics).status is SloStatus.UNKNOWN
            unknown = not binding and (unmeasured or not can_predict(self.slo))
            fleet = Fleet(
                routing=routing,
                replicas=replicas,
                predicted=_scaled(figures, replicas / len(simulation.replicas)),
                meets_slo=None if unknown else not binding,
            )
            streams = (metrics.achieved_concurrency or 0) / len(simulation.replicas)
            self._outcomes[key] = Outcome(fleet, _explained(binding, simulation), streams)
        return self._outcomes[key]

    def _simulate(
        self,
        demand: Demand,
        replicas: int,
        routing: Routing,
        count: int | None = None,
        seed: int = 0,
    ) -> Simulation:
        """Simulate a fleet, with `count` requests per replica or enough for a steady state."""
        if not demand.load.rate:
            replicas = min(replicas, len(demand.workload.requests))
            return Simulation(self._server, demand.workload, demand.load, replicas, routing)
        simulated = min(replicas, MOST_SIMULATED)
        rate = demand.rate * simulated / replicas
        steady = min(
            max(rate * max(STEADY_S, STEADY_LATENCIES * self.latency_s), REQUESTS[0]), REQUESTS[1]
        )
        requests = count * simulated if count else round(steady)
        load = replace(demand.load, rate=rate, requests=requests, duration_s=None)
        load = replace(load, seed=load.seed + seed)
        # Rounding up lets simulations of nearby rates share one draw.
        workload = self.drawn(
            count * simulated if count else math.ceil(requests / 1000) * 1000, seed
        )
        return Simulation(self._server, workload, load, simulated, routing)

    def share(
        self, replicas: int, routing: Routing, count: int, seed: int = 0
    ) -> tuple[Workload, Load]:
        """Return one replica's load, of about `count` requests. Each seed gives another draw."""
        workload, load = self.demand.workload, self.demand.load
        plain = workload.conversations == len(workload.requests) and not workload.reusable_tokens
        if load.rate and (replicas == 1 or (plain and routing == "round-robin")):
            # Every Nth of gamma arrivals is gamma again, with N times the shape.
            return self.drawn(count, seed), replace(
                load,
                rate=load.rate / replicas,
                arrival="constant" if load.arrival == "constant" else "gamma",
                burstiness=replicas * (load.burstiness if load.arrival == "gamma" else 1.0),
                requests=count,
                duration_s=None,
                seed=load.seed + seed,
            )
        shares = _shares(self._simulate(self.demand, replicas, routing, count, seed))
        if peak_s := self.demand.peak_s:
            seconds = count * replicas / self.demand.rate
            requests = _in_turn(shares, peak_s[1] - peak_s[0], seconds)
        else:
            requests = shares[0]
        name = f"{workload.name}, 1 of {replicas} at {self.demand.rate:.4g} req/s by {routing}"
        load = replace(
            load, rate=None, requests=len(requests), duration_s=None, seed=load.seed + seed
        )
        return independent(replace(workload, name=name, requests=tuple(requests))), load


def _shares(simulation: Simulation) -> list[list[Request]]:
    """Return the requests that each replica was sent, with their times, busiest replica first."""
    tokens, shares = Counter[int](), dict[int, list[Request]]()
    for job in sorted(simulation.jobs, key=lambda job: (job.sent_ms, job.index)):
        tokens[job.replica] += job.input_tokens - job.cached_tokens + job.output_tokens
        request = replace(simulation.workload.at(job.index), arrival_s=job.sent_ms / 1e3)
        shares.setdefault(job.replica, []).append(request)
    return [_moved(shares[replica], 0.0, 0) for replica, _ in tokens.most_common()]


def _in_turn(shares: list[list[Request]], period_s: float, seconds: float) -> list[Request]:
    """Play one replica's share of a peak after another's, to fill this many seconds."""
    requests: list[Request] = []
    start_s, laps = 0.0, 1 + max(request.lap for share in shares for request in share)
    for turn, share in enumerate(itertools.cycle(shares)):
        if start_s >= seconds:
            break
        requests += _moved(share, start_s, turn * laps)
        start_s = max(start_s + period_s, requests[-1].arrival_s or 0)
    return [each for at, each in enumerate(requests) if at < 2 or (each.arrival_s or 0) < seconds]


def _moved(requests: list[Request], start_s: float, laps: int) -> list[Request]:
    """Start the requests at another time. A later lap gives them fresh prefixes."""
    shift_s = start_s - (requests[0].arrival_s or 0)
    return [
        replace(each, arrival_s=round((each.arrival_s or 0) + shift_s, 6), lap=each.lap + laps)
        for each in requests
    ]


def _scaled(figures: Figures, factor: float) -> Figures:
    rates = ("requests_per_s", "goodput_per_s", "output_tokens_per_s")
    known = {name: rate for name in rates if (rate := getattr(figures, name)) is not None}
    return replace(figures, **{name: rate * factor for name, rate in known.items()})


def _explained(binding: str, simulation: Simulation) -> str:
    """Add to a missed limit what requests waited for, if over 1% of them waited."""
    waits = simulation.waited_for.most_common(1)
    if binding.startswith(("ttft", "e2e", THROUGHPUT)) and waits:
        ((wanted, count),) = waits
        if count > len(simulation.jobs) / 100:
            return f"{binding}, as requests wait for {wanted}"
    return binding
