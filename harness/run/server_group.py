"""Starts, checks and stops the group of engines that are loaded together."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from harness.engines.continuations import sample_answers
from harness.engines.engine import StartError, start
from harness.plan.schedule import PlannedCell, Schedule
from harness.plan.schema import PlanError, PlannedEngine
from harness.profiling.capture import profiler_environment
from harness.progress import Progress
from harness.results.engines import LOG_ENDS, EngineRecord
from harness.results.folder import writing_to
from harness.run.agreement_check import SUFFIX, judge_agreement, store_answers
from harness.run.fidelity_check import FidelityCheck
from harness.run.journal import Journal
from harness.run.server import Server
from harness.telemetry.sampler import Sampler
from tokendyno_errors import PreflightError, ResumeError, UsageError, WriteError


class Servers:
    def __init__(self, schedule: Schedule, journal: Journal, scratch: Path) -> None:
        self._schedule = schedule
        self._journal = journal
        self._scratch = scratch
        self._loaded: dict[str, Server] = {}  # One that did not start is here too, and says why.
        self._latest: Server | None = None  # The last to be given a cell.
        self._fidelity = FidelityCheck(schedule, journal)

    async def ready_for(self, planned: PlannedCell) -> Server:
        """Return a cell's server, first loading its group in place of the current one if needed."""
        if not self.has(planned.engine):
            await self.load(self._schedule.group_of(planned.engine))
        server = self._loaded[planned.engine.label]
        if self._latest and self._latest is not server:
            await self._latest.come_to_rest()
        self._latest = server
        await server.check([planned.step])
        return server

    async def load(self, group: Sequence[PlannedEngine]) -> None:
        """Stop whatever is loaded, even if it is one of these, and start these side by side."""
        if self._schedule.plan.placed:
            raise PlanError("Only bench and profile can place engines on a cluster's nodes.")
        await self.aclose()
        self._loaded = {engine.label: Server(engine) for engine in group}
        self._journal.add_engines(group)
        self._journal.tell(Progress(stage=f"starting {', '.join(self._loaded)}"))
        turn = asyncio.Lock()
        try:
            async with asyncio.TaskGroup() as tasks:
                for server in self._loaded.values():
                    tasks.create_task(self._bring_up(server, turn))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._stop_if_nothing_can_run()
        if self._schedule.plan.agreement:
            judge_agreement(self._journal)
        await self._fidelity.record(self._loaded.values())

    async def judge_fidelity(self) -> None:
        """Score fidelity after the timed cells, restarting the reference engine if needed."""
        await self._fidelity.judge(None if self._schedule.plan.placed else self._alone)

    def forgo_fidelity(self) -> None:
        self._fidelity.forgo()

    async def compare_fidelity(self, engine: PlannedEngine, reference: PlannedEngine) -> None:
        await self._fidelity.compare(engine, reference, self._alone)

    async def _alone(self, engine: PlannedEngine) -> Server:
        if not self.has(engine):
            await self.load([engine])
        return self._loaded[engine.label]

    def has(self, engine: PlannedEngine) -> bool:
        return engine.label in self._loaded

    async def aclose(self) -> None:
        await asyncio.gather(*(server.close() for server in self._loaded.values()))
        self._loaded, self._latest = {}, None

    def profile_dir(self, engine: PlannedEngine) -> Path:
        return self._scratch / f"profile-{self._journal.name_of(engine.label)}"

    async def _bring_up(self, server: Server, turn: asyncio.Lock) -> None:
        spec = server.spec
        try:
            with writing_to(self._journal.folder):
                await self._start(server)
            self._journal.check_engine(server.up.record)
            async with turn:  # Engines that compute at once on a few cores slow each other.
                await self._get_ready(server)
            record = server.up.record
        except (ResumeError, WriteError):
            raise
        except StartError as error:
            record = error.record
        except UsageError as error:
            record = EngineRecord(label=spec.label, kind=spec.kind, url=spec.url, error=str(error))
        except Exception as error:
            reason = f"Starting it failed, which is a bug in tokendyno: {error!r}"
            record = EngineRecord(label=spec.label, kind=spec.kind, error=reason)
        self._journal.set_engine(record)
        if record.error:
            told = record.error if spec.url else f"{spec.label} did not start. {record.error}"
            server.down = told.partition(LOG_ENDS)[0]
            self._journal.tell(Progress(stage="starting", note=told))

    async def _start(self, server: Server) -> None:
        spec, limits = server.spec, self._schedule.limits_of(server.spec)
        environment: dict[str, str] = {}
        if self._schedule.profiled(spec) and not spec.url:
            folder = self.profile_dir(spec)
            folder.mkdir(exist_ok=True)
            limits = replace(limits, profile_dir=folder)
            environment = await asyncio.to_thread(profiler_environment, spec.kind, folder)
        log = self._journal.engine_file(spec.label, ".log")
        server.engine = await start(spec, limits, log, environment)

    async def _get_ready(self, server: Server) -> None:
        spec, plan, journal = server.spec, self._schedule.plan, self._journal
        journal.tell(Progress(stage=f"checking {spec.label}"))
        await server.check(self._schedule.steps_of(spec))
        for warning in server.warnings:
            journal.tell(Progress(stage=f"checking {spec.label}", note=f"{spec.label}: {warning}"))
        if plan.agreement and server.targets and not server.up.record.accept_length:
            with journal.aside("The agreement check"):
                answers = await sample_answers(server.up, server.targets.values())
                store_answers(journal.engine_file(spec.label, SUFFIX), answers)
        if plan.telemetry and spec.telemetry and server.targets:
            with journal.aside("Telemetry"):
                headers = next(iter(server.targets.values())).request_headers()
                server.sampler = Sampler(server.up.pid, server.up.url, headers)
                await server.sampler.__aenter__()  # Server.close ends it.

    def _stop_if_nothing_can_run(self) -> None:
        """Stop the run if preflight refused every workload. Otherwise only report refusals."""
        servers = self._loaded.values()
        refusals = [text for server in servers for text in server.refusals.values()]
        alone = len(servers) == len(self._schedule.engines) and not self._journal.results.cells
        if refusals and alone and not any(server.targets for server in servers):
            raise PreflightError(refusals[0])
        for text in refusals:
            self._journal.tell(Progress(stage="starting", note=text))
