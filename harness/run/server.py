"""Tracks one loaded engine: how to reach it, its telemetry sampler, and whether it is alive."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from harness.engines.engine import Engine
from harness.engines.preflight import check_support, preflight
from harness.load.records import Records
from harness.load.target import Target
from harness.plan.schema import PlannedEngine
from harness.plan.steps import LoadStep
from harness.progress import Progress
from harness.results.engines import LOG_ENDS
from harness.results.run import Point
from harness.telemetry.processes import cpu_seconds, engine_processes
from harness.telemetry.sampler import Sampler
from tokendyno_errors import PreflightError

POLL_S = 1.0
GRACE_S = 5.0  # For a dead engine's requests to fail by themselves, and so be counted.
LEAST_SILENCE_S = 60.0
PROBE_S = (5.0, 60.0)
REST_POLL_S = 0.03  # Three of the ticks in which Linux counts CPU time.
REST_POLLS = 30


@dataclass
class Server:
    spec: PlannedEngine
    engine: Engine | None = None  # None: it did not start.
    sampler: Sampler | None = None
    down: str | None = None  # Why it takes no more load.
    targets: dict[str, Target] = field(default_factory=dict)  # By workload,
    refusals: dict[str, str] = field(default_factory=dict)  # or why preflight refused it.
    warnings: list[str] = field(default_factory=list)  # Of preflight, about parts of a workload.
    warm: set[Point] = field(default_factory=set)
    restless: bool = False  # It keeps a core busy even when it has no work.

    @property
    def up(self) -> Engine:
        assert self.engine is not None
        return self.engine

    async def check(self, steps: list[LoadStep]) -> None:
        """Preflight each workload once, on the step with its longest request."""
        new = [s for s in steps if s.workload.name not in self.targets and not self.obstacle(s)]
        by_length = sorted(new, key=lambda step: step.workload.longest_context)
        for name, step in {step.workload.name: step for step in by_length}.items():
            try:
                target = await preflight(self.up, step.workload, step.endpoint, step.planned.body)
                target = replace(target, body=target.body | step.planned.body)
                support = await check_support(self.up, step.workload, target)
                self.targets[name] = replace(target, refused=support.refused)
                self.warnings += support.warnings
            except PreflightError as error:
                self.refusals[name] = str(error)

    def target(self, step: LoadStep) -> Target:
        return self.targets[step.workload.name]

    def obstacle(self, step: LoadStep) -> str | None:
        """Say why this load cannot be sent, or return None if it can."""
        return self.down or self.refusals.get(step.workload.name)

    async def come_to_rest(self) -> None:
        """Wait for the engine to go idle. Its threads may spin on and slow the next engine."""
        if self.engine is None or self.restless:
            return
        processes = engine_processes(self.engine.pid, self.engine.url)
        for _ in range(REST_POLLS):
            before_s = cpu_seconds(processes)
            await asyncio.sleep(REST_POLL_S)
            if cpu_seconds(processes) - before_s < REST_POLL_S / 2:
                return
        self.restless = True

    async def examine(self, timeout_s: float) -> None:
        """Check, after failed requests, whether the engine has died or hangs."""
        if not self.up.alive() or not await self.up.responsive():
            self.give_up("stopped serving")
            return
        wait_s = min(max(timeout_s, PROBE_S[0]), PROBE_S[1])
        for _ in range(2):
            if (await self.up.ask_for_token(wait_s)).status is not None:
                return
        self.give_up(f"hangs: it left a one-token request unanswered for {wait_s:g} s, twice")

    def give_up(self, how: str) -> None:
        """Mark the engine as down, and record why with the end of its log."""
        ending = self.up.process.ending() if self.up.process else None
        self.down = f"{self.spec.label} {ending or how}."
        tail = self.up.log_tail()
        error = f"{self.down}{LOG_ENDS}{tail}" if tail else self.down
        self.up.record = replace(self.up.record, error=error)

    async def close(self) -> None:
        await asyncio.gather(
            *([self.sampler.close()] if self.sampler else []),
            *([self.engine.stop()] if self.engine else []),
        )


class Watchdog:
    """Notices an engine that dies or hangs under load, before every request times out."""

    def __init__(self, server: Server, timeout_s: float) -> None:
        self._server = server
        self._silence_s = max(timeout_s + GRACE_S, LEAST_SILENCE_S)
        self._heard = time.monotonic()
        self._errors = self._errors_when_heard = 0

    def see(self, progress: Progress) -> None:
        self._errors = progress.errors
        if progress.output_tokens_per_s:
            self._heard, self._errors_when_heard = time.monotonic(), progress.errors

    async def watch(self, load: Coroutine[Any, Any, Records]) -> Records | None:
        """Run a load. If the server goes down first, cancel the load and return None."""
        sending, watching = asyncio.create_task(load), asyncio.create_task(self._until_down())
        try:
            await asyncio.wait((sending, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            watching.cancel()
            await asyncio.wait((sending, watching))
        return None if sending.cancelled() else sending.result()

    async def _until_down(self) -> None:
        while not self._server.down:
            await asyncio.sleep(POLL_S)
            silent_s = time.monotonic() - self._heard
            if not self._server.up.alive():
                await asyncio.sleep(GRACE_S)
                self._server.give_up("ended")
            elif silent_s > self._silence_s and self._errors > self._errors_when_heard:
                self._server.give_up(f"sent no token for {silent_s:.0f} s, while requests failed")
            elif silent_s > LEAST_SILENCE_S and not await self._server.up.responsive():
                self._server.give_up(f"sent no token for {silent_s:.0f} s, and is not healthy")
