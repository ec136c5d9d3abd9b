"""Offers a load to simulated replicas behind a router, as the client would to real ones.

The outcome becomes raw records, so that the code for measured cells gives its figures.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from harness.load.records import CHUNK, REQUEST, UNKNOWN, Header, Records, Table
from harness.load.schedule import Schedule
from harness.load.spec import Load
from harness.metrics.compute import measure
from harness.metrics.slo import Limit, Slo
from harness.metrics.timing import NS_PER_MS
from harness.protocols.outcome import Outcome
from harness.results.metrics import Distribution, Metrics
from harness.results.sizing import Delays, Figures, Routing, ServerModel, SlotModel
from harness.size.simulator.replicas import BatchingReplica, Job, SlotReplica
from workloads.reuse import prefix_blocks
from workloads.workload import Workload

Replica = BatchingReplica | SlotReplica

# A prefix-aware router gives up a prefix's replica once that is this much busier than the mean.
MOST_IMBALANCE = 1.25
SLACK_REQUESTS = 2

# At one instant a replica finishes before the next request is sent, or queued.
WAKE, SEND, QUEUE = range(3)
MOST_CHUNKS = 300_000  # Past this, the gaps between tokens come from a sample of the requests.
# Multiples of these spread evenly over 0 to 1, so a short load has its share of late requests too.
FIRST_STRIDE, LATER_STRIDE = (5**0.5 - 1) / 2, 2**0.5 - 1
LEAST_LATE = 2  # One late request may be an accident of the machine.
_COLUMNS = {
    "request": "index",
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cached_tokens",
    "due_ns": "sent_ms",
    "sent_ns": "sent_ms",
    "first_token_ns": "first_ms",
    "last_token_ns": "last_ms",
    "end_ns": "end_ms",
}


class Router:
    def __init__(self, routing: Routing, replicas: int) -> None:
        self._routing = routing if replicas > 1 else "round-robin"
        self.in_flight = [0] * replicas
        self._turn = 0
        self._homes: dict[int, int] = {}  # Where each prefix went last.

    def route(self, job: Job) -> int:
        loads = self.in_flight
        chosen = self._turn = (self._turn + 1) % len(loads)
        if self._routing != "round-robin" and loads[chosen] > (least := min(loads)):
            chosen = loads.index(least)
        if self._routing == "prefix-aware" and job.blocks:
            known = (self._homes[node] for node, _ in reversed(job.blocks) if node in self._homes)
            home = next(known, chosen)
            if loads[home] <= MOST_IMBALANCE * sum(loads) / len(loads) + SLACK_REQUESTS:
                chosen = home
            self._homes.update((node, chosen) for node, _ in job.blocks)
        loads[chosen] += 1
        return chosen


class Simulation:
    """A simulation runs when it is constructed. The load's seed is its only randomness."""

    def __init__(
        self,
        server: ServerModel,
        workload: Workload,
        load: Load,
        replicas: int = 1,
        routing: Routing = "round-robin",
    ) -> None:
        self.workload, self.load = workload, load
        self._tails = server.tails
        self._schedule = Schedule(workload, load)
        self._shares = server.caches_prefixes and (
            workload.has_own_text or any(request.blocks for request in workload.requests)
        )
        self.replicas = [self._replica(server) for _ in range(replicas)]
        self.jobs: list[Job] = []  # In the order in which they end.
        self._router = Router(routing, replicas)
        self._conversations = self._schedule.split(1)[0]
        self._stop_ms = (load.duration_s or 0) * 1e3 if self._schedule.endless else float("inf")
        self._events: list[tuple[float, int, int, Job | None]] = []  # A heap.
        # For each request: the turns that wait for it, and how many turns it still waits for.
        self._followers: dict[int, list[int]] = {}
        self._awaited: Counter[int] = Counter()
        self._run()

    @property
    def waited_for(self) -> Counter[str]:
        return sum((replica.waited_for for replica in self.replicas), Counter())

    def _replica(self, server: ServerModel) -> Replica:
        if isinstance(server, SlotModel):
            return SlotReplica(server, self._shares)
        return BatchingReplica(server, self._shares)

    def _run(self) -> None:
        events, replicas = self._events, self.replicas
        for offset_ns in self._schedule.stream_offsets_ns(0, 1) or [0]:
            self._begin_conversation(offset_ns / 1e6)
        while events:
            now_ms, kind, number, job = heapq.heappop(events)
            if job and kind == SEND:
                self._send(job)
                continue
            number = job.replica if job else number
            replica = replicas[number]
            was_ms = replica.wake_ms
            if job:
                replica.add(job, now_ms)
            elif now_ms == was_ms:  # Otherwise a new request has made this event stale.
                for ended in replica.wake():
                    self._end(ended)
            if replica.wake_ms != was_ms or (not job and now_ms == was_ms):
                self._wake_later(number)

    def _wake_later(self, number: int) -> None:
        if (wake_ms := self.replicas[number].wake_ms) < float("inf"):
            heapq.heappush(self._events, (wake_ms, WAKE, number, None))

    def _begin_conversation(self, free_ms: float) -> None:
        """Start the next conversation. As in the client, the main agent waits for sub-agents."""
        conversation = next(self._conversations, None)
        if conversation is None or free_ms >= self._stop_ms:
            return
        first, ends = conversation[0], conversation[:1]
        for _, turns in groupby(conversation[1:], key=lambda index: self._agent(index) > 0):
            before, ends = ends, []
            for _, own in groupby(turns, key=self._agent):
                previous = before
                for index in own:
                    self._follow(previous, index)
                    previous = [index]
                ends += previous
        if self.load.concurrency:
            self._follow(ends, ~first)  # A negative index starts the stream's next conversation.
        self._due(first, free_ms, opens=True)

    def _agent(self, index: int) -> int:
        return self.workload.at(index).agent

    def _follow(self, before: list[int], index: int) -> None:
        self._awaited[index] = len(before)
        for earlier in before:
            self._followers.setdefault(earlier, []).append(index)

    def _due(self, index: int, free_ms: float, opens: bool = False) -> None:
        request = self.workload.at(index)
        due_ms = max(free_ms + request.think_ms, self._schedule.offset_ns(index) / 1e6)
        if due_ms < self._stop_ms:
            blocks = prefix_blocks(request) if self._shares else ()
            job = Job(index, max(request.input_tokens, 1), max(request.output_tokens, 1), blocks)
            job.sent_ms, job.opens = due_ms, opens
            heapq.heappush(self._events, (due_ms, SEND, index, job))

    def _send(self, job: Job) -> None:
        job.replica = self._router.route(job)
        queued_ms = self.replicas[job.replica].queued_ms(job)
        queued_ms += _delay_ms(self._tails.first_token, job, FIRST_STRIDE)
        heapq.heappush(self._events, (queued_ms, QUEUE, job.index, job))
        if job.opens and not self.load.concurrency:
            self._begin_conversation(job.sent_ms)

    def _end(self, job: Job) -> None:
        job.blocks = ()
        if job.output_tokens > 1 and (
            late := _delay_ms(self._tails.later_tokens, job, LATER_STRIDE)
        ):
            job.last_ms, job.end_ms = job.last_ms + late, job.end_ms + late
        self.jobs.append(job)
        self._router.in_flight[job.replica] -= 1
        for index in self._followers.pop(job.index, ()):
            self._awaited[index] -= 1
            if self._awaited[index]:
                continue
            del self._awaited[index]
            if index < 0:
                self._begin_conversation(job.end_ms)
            else:
                self._due(index, job.end_ms)


def _delay_ms(delays: Delays, job: Job, stride: float) -> float:
    """Return a job's extra time, so that as many are late as were measured to be."""
    if delays.late < LEAST_LATE or not delays.ms:
        return 0.0
    place = (job.index + 1) * stride % 1 * delays.requests / delays.late
    return delays.ms[int(place * len(delays.ms))] if place < 1 else 0.0


def metrics_of(simulation: Simulation, slo: Slo | None = None) -> Metrics:
    jobs = simulation.jobs
    every = math.ceil(sum(job.output_tokens for job in jobs) / MOST_CHUNKS)
    if every == 1:
        return measure(records_of(simulation, jobs), slo)
    picked = np.random.default_rng(0).choice(len(jobs), math.ceil(len(jobs) / every), replace=False)
    sample = measure(records_of(simulation, [jobs[place] for place in picked]), slo)
    whole = measure(outline_of(simulation), slo)
    return replace(whole, itl_ms=sample.itl_ms, stall_ms=sample.stall_ms)


def figures_of(metrics: Metrics) -> Figures:
    return Figures(**{name: getattr(metrics, name) for name in Figures.__struct_fields__})


def is_predictable(limit: Limit) -> bool:
    """Return whether a limit's figure is predicted. Long gaps between tokens are not."""
    is_gap = limit.name.startswith(("itl_ms.", "stall_ms."))
    return not is_gap or limit.name in ("itl_ms.mean", "itl_ms.p50")


def predicted_figures(metrics: Metrics, slo: Slo | None) -> Figures:
    """Keep the simulated figures that can be trusted.

    The longest gaps depend on how an engine splits prompts among steps, which the fit can get
    wrong by a factor of three. Goodput holds each request's longest gap to any limit on gaps.
    """
    gaps = metrics.itl_ms
    limits_gaps = slo and any(each.name.startswith(("itl_ms.", "stall_ms.")) for each in slo.limits)
    return replace(
        figures_of(metrics),
        itl_ms=Distribution(count=gaps.count, mean=gaps.mean, p50=gaps.p50),
        stall_ms=Distribution(),
        goodput_per_s=None if limits_gaps else metrics.goodput_per_s,
    )


def records_of(simulation: Simulation, jobs: Sequence[Job]) -> Records:
    """Make records of these jobs, with one chunk per token."""
    by_replica: dict[int, list[Job]] = {}
    for job in jobs:
        by_replica.setdefault(job.replica, []).append(job)
    rows = _rows([job for own in by_replica.values() for job in own])
    times_ms = [
        simulation.replicas[number].token_times_ms(own) for number, own in by_replica.items()
    ]
    chunks = np.zeros(rows["output_tokens"].sum(), CHUNK)
    chunks["request"] = np.repeat(rows["request"], rows["output_tokens"])
    chunks["tokens"] = 1
    chunks["time_ns"] = np.concatenate(times_ms) * NS_PER_MS
    return _records(simulation, rows, chunks)


def outline_of(simulation: Simulation) -> Records:
    """Make cheap records of all jobs, with one chunk for the first token and one for the rest."""
    rows = _rows(simulation.jobs)
    chunks = np.zeros((len(rows), 2), CHUNK)
    chunks["request"] = rows["request"][:, None]
    chunks["tokens"] = np.column_stack([np.ones(len(rows)), rows["output_tokens"] - 1])
    chunks["time_ns"] = np.column_stack([rows["first_token_ns"], rows["last_token_ns"]])
    return _records(simulation, rows, chunks[chunks["tokens"] > 0])


def _rows(jobs: Sequence[Job]) -> Table:
    rows = np.full(len(jobs), UNKNOWN, REQUEST)
    rows["outcome"], rows["choices"] = Outcome.OK, 1
    for column, name in _COLUMNS.items():
        values = np.fromiter(map(attrgetter(name), jobs), float, len(jobs))
        rows[column] = values * NS_PER_MS if column.endswith("_ns") else values
    return rows


def _records(simulation: Simulation, rows: Table, chunks: Table) -> Records:
    header = Header(load=simulation.load, start_ns=0, end_ns=max(int(rows["end_ns"].max()), 1))
    return Records(header, rows[np.argsort(rows["request"])], chunks)
