"""Offers a load to simulated replicas behind a router, as the client would to real ones."""

import heapq
from collections import Counter
from itertools import groupby

from harness.load.schedule import Schedule
from harness.load.spec import Load
from harness.results.sizing import Routing, ServerModel, SlotModel
from harness.size.simulator.batching import BatchingReplica
from harness.size.simulator.jobs import Job
from harness.size.simulator.slots import SlotReplica
from workloads.reuse import prefix_blocks
from workloads.workload import Workload

Replica = BatchingReplica | SlotReplica

# A prefix-aware router gives up a prefix's replica once that is this much busier than the mean.
MOST_IMBALANCE = 1.25
SLACK_REQUESTS = 2

# At one instant a replica finishes before the next request is sent, or queued.
WAKE, SEND, QUEUE = range(3)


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
        heapq.heappush(self._events, (queued_ms, QUEUE, job.index, job))
        if job.opens and not self.load.concurrency:
            self._begin_conversation(job.sent_ms)

    def _end(self, job: Job) -> None:
        job.blocks = ()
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
