"""Sends one engine rounds of probes: alone, then among the workload's requests, then again alone.

`take_dose` is the whole check of one running engine under one load.
"""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

from harness.budget import Budget
from harness.plan.schedule import PlannedCell
from harness.progress import Progress
from harness.results.verification import Condition, Verification
from harness.run.runner import Runner
from harness.run.server import Server
from harness.telemetry.rows import Samples
from harness.telemetry.summary import ServerSeries
from harness.verify.decide import can_recall, decide
from harness.verify.evidence import Evidence, Reply, Symptom
from harness.verify.examiner import Control, Examiner
from harness.verify.probes import Depth

PROBES = 3000  # They catch a fault that hits one request in a thousand, 95% of the time.
FIRST_ROUND = 8  # Probes in each of a round's four parts, or enough to fill the streams.
LARGEST_ROUND = 128
LEAST_CONTROLS = 12
ENOUGH_PAIRS = 48  # For a model that cannot repeat a code, and so cannot pass.
LAUNCHING_SHARE = 0.85  # Of the budget. The rest is for replies to end, and to be checked again.
FIRST_CONTROL_SHARE = 0.2

Job = Callable[[], Awaitable[list[Reply]]]


async def take_dose(
    runner: Runner,
    planned: PlannedCell,
    seconds: float,
    probes: int = PROBES,
    evidence: Evidence | None = None,
    after_round: Callable[[], None] = lambda: None,
    reasoning_s: float | None = None,
) -> Verification:
    """Probe an engine under a cell's load, starting it if needed, and decide. No cell is recorded.

    It ends at a fault, or with a pass after `probes` under load, or `seconds` after the engine is
    up. `evidence` is what an earlier dose found, and is added to. A model that takes longer
    than `reasoning_s` over its first replies gets probes with no room to reason.
    """
    server, step = await runner.servers.ready_for(planned), planned.step
    evidence = evidence or no_evidence(runner, planned)
    evidence.obstacle = server.obstacle(step)
    if not evidence.obstacle:
        seed = f"{runner.journal.results.environment.nonce}/{planned}/{len(evidence.replies)}"
        async with aclosing(Examiner(server, step, evidence, seed, _rate(planned))) as examiner:
            dose = _Dose(server, examiner, evidence, Budget(seconds))
            stage = planned.doing("verifying")
            runner.journal.tell(Progress(stage=stage, left_s=seconds))
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await examiner.get_to_know(reasoning_s)
                    async for found in dose.rounds(probes):
                        after_round()
                        share = max(found.probes / probes, dose.budget.spent_s / seconds)
                        left_s = dose.budget.left_s
                        runner.journal.tell(
                            Progress(stage=stage, cell_share=min(share, 1.0), left_s=left_s)
                        )
        if server.engine and server.engine.record.error:
            runner.journal.set_engine(server.engine.record)
    return decide(evidence)


def no_evidence(runner: Runner, planned: PlannedCell) -> Evidence:
    step = planned.step
    return Evidence(
        engine=planned.engine.label,
        workload=step.workload.name,
        load=str(step.point).removeprefix(f"{step.workload.name} · "),
        streams=step.load.concurrency or runner.schedule.limits_of(planned.engine).slots,
        longest_context=step.workload.longest_context,
    )


def _rate(planned: PlannedCell) -> float | None:
    """Return the load's requests per second. A replay is sent evenly, at its mean rate."""
    load, workload = planned.step.load, planned.step.workload
    if load.replay and workload.duration_s:
        return len(workload.requests) / workload.duration_s
    return load.rate


@dataclass
class _Part:
    """A stretch of a round's load. The server's counters say whether it preempted meanwhile."""

    jobs: deque[Job]
    replies: list[Reply]
    start_ns: int = 0
    end_ns: int = 0


@dataclass
class _Dose:
    server: Server
    examiner: Examiner
    evidence: Evidence
    budget: Budget

    async def rounds(self, probes: int) -> AsyncIterator[Verification]:
        """Run rounds of growing size, and yield the decision after each."""
        evidence, budget = self.evidence, self.budget
        smallest = size = max(FIRST_ROUND, (evidence.streams + 3) // 4)
        control_s = FIRST_CONTROL_SHARE * budget.total_s
        while True:
            began_s = budget.spent_s
            controls = await self._alone(max(size, LEAST_CONTROLS), control_s)
            loaded_s = budget.spent_s
            await self._under_load(size, controls)
            control_s = budget.spent_s - loaded_s
            await self._check_health()
            if not evidence.died and decide(evidence).outcome != "fail":
                await self.server.come_to_rest()
                await self.examiner.send_again_alone(can_recall(evidence), size)
            yield (found := decide(evidence))
            enough = found.outcome == "pass" and found.probes >= probes
            if found.outcome == "fail" or enough or self._is_hopeless(found, probes):
                return
            affordable = size * LAUNCHING_SHARE * self._launching_s / (budget.spent_s - began_s)
            if affordable < smallest / 2:
                return
            wanted = max((probes - found.probes + 3) // 4, smallest)
            size = int(min(2 * size, affordable, wanted, max(LARGEST_ROUND, smallest)))

    @property
    def _launching_s(self) -> float:
        """How much longer new probes may be sent."""
        return LAUNCHING_SHARE * self.budget.total_s - self.budget.spent_s

    def _is_hopeless(self, found: Verification, probes: int) -> bool:
        """Say whether more probes are unlikely to turn an unknown into an answer."""
        if not can_recall(self.evidence):
            return len(self.evidence.pairs) >= ENOUGH_PAIRS or found.probes >= 8 * ENOUGH_PAIRS
        return found.probes >= 4 * probes

    async def _alone(self, count: int, seconds: float) -> list[Control]:
        """Send the control: probes of each depth in turn, one at a time."""
        depths, clock = self.examiner.depths, Budget(seconds)
        controls: list[Control] = []
        for depth in itertools.islice(itertools.cycle(depths), count):
            if len(controls) >= len(depths) and not clock.left_s:
                break
            controls.append(await self.examiner.control(depth))
        return controls

    def _parts(self, size: int, controls: list[Control]) -> Iterator[_Part]:
        """Plan the probes of a round. Cancels come last, so that they affect no other part."""
        examiner, depths = self.examiner, self.examiner.depths

        def each_depth(count: int) -> list[Depth]:
            return list(itertools.islice(itertools.cycle(depths), count))

        repeats = controls[: size // 2] if can_recall(self.evidence) else controls
        plain = [partial(examiner.fresh, depth) for depth in each_depth(size)]
        cached: list[Job] = [partial(examiner.repeat, control) for control in repeats]
        for _ in range((size + 7) // 8):
            cached += [examiner.siblings, *examiner.neighbouring_siblings()]
        longest = [partial(examiner.fresh, depths[-2])] * size
        cancels = [partial(examiner.after_cancel, depth) for depth in each_depth(size)]
        for jobs in (plain, cached, longest, cancels):
            yield _Part(deque(jobs), [])

    async def _under_load(self, size: int, controls: list[Control]) -> None:
        parts, sampler = list(self._parts(size, controls)), self.server.sampler
        if sampler:
            await sampler.start()
        try:
            await self._keep_streams_busy(parts)
            self.evidence.finished_round |= not any(part.jobs for part in parts)
        finally:
            if sampler:
                self._note_counters(await sampler.stop(), parts)

    async def _keep_streams_busy(self, parts: list[_Part]) -> None:
        """Fill half of the streams with probes and half with the workload, until no probe is left.

        The workload's requests that are then still running are cancelled.
        """
        streams = self.evidence.streams
        probes: set[asyncio.Task[None]] = set()
        neighbours: set[asyncio.Task[None]] = set()
        neighbours_turn = True
        try:
            while True:
                part = next((each for each in parts if each.jobs and self._launching_s > 0), None)
                if not part and not probes:
                    return
                has_room = part and len(probes) < streams - streams // 2
                if len(neighbours) < streams // 2 and (neighbours_turn or not has_room):
                    neighbours.add(asyncio.create_task(self.examiner.neighbour()))
                    neighbours_turn = False
                elif part and has_room:
                    probes.add(asyncio.create_task(self._run(part.jobs.popleft(), part)))
                    neighbours_turn = True
                else:
                    await asyncio.wait(probes | neighbours, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.sleep(0)  # The new task takes its turn at the load's rate.
                await asyncio.sleep(self.examiner.sender.wait_s)
                for task in [task for task in probes | neighbours if task.done()]:
                    (probes if task in probes else neighbours).remove(task)
                    task.result()
        finally:
            for task in probes | neighbours:
                task.cancel()
            await asyncio.gather(*probes, *neighbours, return_exceptions=True)

    async def _run(self, job: Job, part: _Part) -> None:
        part.start_ns = part.start_ns or time.monotonic_ns()
        replies = await job()
        part.replies += replies
        part.end_ns = time.monotonic_ns()

    def _note_counters(self, samples: Samples, parts: list[_Part]) -> None:
        evidence, use = self.evidence, ServerSeries(samples).use()
        evidence.peak_batch = max(evidence.peak_batch, round(use.peak_batch or 0))
        if use.preemptions is not None:
            evidence.preemptions = (evidence.preemptions or 0) + use.preemptions
        if use.cache_hit_share is not None:
            evidence.cached_share = max(evidence.cached_share or 0, use.cache_hit_share)
        for part in parts if use.preemptions else ():
            if (
                part.replies
                and ServerSeries(samples.during(part.start_ns, part.end_ns)).use().preemptions
            ):
                for reply in part.replies:
                    reply.conditions.add(Condition.PREEMPTION)

    async def _check_health(self) -> None:
        failures = (Symptom.ERROR, Symptom.UNANSWERED, Symptom.EARLY_END)
        if any(reply.symptom in failures for reply in self.evidence.replies):
            await self.server.examine(math.inf)  # It may still be busy with what was cancelled.
            self.evidence.died = self.server.down
