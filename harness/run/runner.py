"""The runner measures one cell at a time. Each command has a chooser that picks the cells."""

import asyncio
import math
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from harness.conditions import ran_here
from harness.engines.spec import check_specs
from harness.load.pool import Pool
from harness.load.records import Records
from harness.load.run import run_load
from harness.plan.schedule import PlannedCell, Schedule
from harness.precision import BYTES_PER_VALUE
from harness.profiling.capture import capture, refuse_unprofilable
from harness.progress import Progress
from harness.protocols.outcome import Outcome
from harness.results.findings import SERVED_BY_ALL, Verdict
from harness.results.folder import writing_to
from harness.results.run import Cell, Command, Results
from harness.results.telemetry import DeviceRates
from harness.run import cells
from harness.run.interrupts import run_to_end
from harness.run.journal import Journal, Setup, open_journal
from harness.run.server import Server, Watchdog
from harness.run.server_group import Servers
from harness.telemetry.rates import device_rates
from harness.telemetry.rows import write_samples
from tokendyno_errors import UsageError, WriteError

Answer = TypeVar("Answer")
Chooser = Callable[["Runner"], Awaitable[Answer]]


def run(schedule: Schedule, choose: Chooser[Answer], setup: Setup) -> tuple[Results, Answer]:
    """Give the chooser a runner over the run folder, and stop the engines whatever happens."""

    async def work() -> tuple[Results, Answer]:
        async with open_runner(schedule, setup) as runner:
            answer = await choose(runner)
            await runner.servers.judge_fidelity()
            runner.journal.change(complete=not runner.cut_short)
            return runner.journal.results, answer

    with writing_to(setup.folder):
        return run_to_end(work())


@asynccontextmanager
async def open_runner(schedule: Schedule, setup: Setup) -> AsyncIterator["Runner"]:
    if not schedule.plan.placed:
        check_specs(schedule.engines, schedule.limits)
    with (
        open_journal(schedule, setup) as journal,
        tempfile.TemporaryDirectory(prefix="tokendyno-", ignore_cleanup_errors=True) as scratch,
    ):
        async with Pool() as pool, aclosing(Servers(schedule, journal, Path(scratch))) as servers:
            runner = Runner(schedule, journal, servers, pool, Path(scratch))
            has_ceilings = schedule.plan.telemetry and setup.made_by is not Command.VERIFY
            if has_ceilings and (dtype := schedule.dtype):
                journal.tell(Progress(stage="measuring the device's bandwidth and matrix rate"))
                with journal.aside("Measuring the device"):
                    runner.rates = device_rates(dtype)
            yield runner


@contextmanager
def _scratch_folder(folder: Path) -> Iterator[Path]:
    """Provide an empty folder, and delete it afterwards unless it has been moved."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with writing_to(folder.parent):
            folder.mkdir(parents=True)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _may_be_down(records: Records) -> bool:
    """Return whether requests failed, other than at a rate limit, which a probe would only hit."""
    failed = records.requests[records.requests["outcome"] > Outcome.CANCELLED]
    return bool((failed["status"] != HTTPStatus.TOO_MANY_REQUESTS).any())


@dataclass
class Runner:
    """Measures the cells that a chooser asks for, and records them in the run folder."""

    schedule: Schedule
    journal: Journal
    servers: Servers
    pool: Pool
    scratch: Path
    rates: DeviceRates | None = None
    cut_short: bool = False  # A chooser sets this if it ran out of time with loads unmeasured.
    announces_cells: bool = True  # False for a chooser that shows its cells in its own way.

    async def measure(self, planned: PlannedCell) -> Cell:
        """Measure one cell, starting its engine if needed. The cell need not be in the plan.

        A cell that the run folder has is not measured again, so a chooser resumes by asking for
        the same cells in the same order.
        """
        if stored := self.journal.find(planned):
            return stored
        self.journal.add_workload(planned.step)
        server = await self.servers.ready_for(planned)
        cell = cells.blank(planned)
        try:
            await self._warm_up(server, planned)
            if not server.obstacle(planned.step):
                cell = await self._timed(server, planned)
        except WriteError:
            raise
        except Exception as error:
            cell = cells.with_fault(cell, cells.NOT_MEASURED, self._explain_failure(error))
        if obstacle := server.obstacle(planned.step):
            cell = cells.with_fault(cell, cells.ENGINE_FAILED, obstacle)
        if server.engine and server.engine.record.error:
            self.journal.set_engine(server.engine.record)
        self.journal.add_cell(cell)
        if self.announces_cells and (not cell.is_slice or cell.verdict is Verdict.INVALID):
            brief = f"{planned}: {cells.in_brief(cell)}"
            self.journal.tell(Progress(stage=str(planned), note=brief))
        return cell

    async def measure_within(self, planned: PlannedCell, seconds: float) -> Cell | None:
        """Measure a cell, or drop it and return None if it does not end in time."""
        if seconds == math.inf or self.journal.find(planned):
            return await self.measure(planned)
        try:
            async with asyncio.timeout(seconds):
                return await self.measure(planned) if seconds > 0 else None
        except TimeoutError:
            return None

    async def _warm_up(self, server: Server, planned: PlannedCell) -> None:
        """Warm up once per shape of load, or before every cell if the plan gives a count."""
        step = planned.step
        asked, shape = step.planned.warmup, replace(step.point, rate=None)
        if server.obstacle(step) or asked == 0 or (asked is None and shape in server.warm):
            return
        server.warm.add(shape)
        with _scratch_folder(self.scratch / "warm-up") as folder:
            await self._send(server, planned, folder, timed=False)

    async def _timed(self, server: Server, planned: PlannedCell) -> Cell:
        """Send the cell's load while sampling telemetry, store the raw records and assess them."""
        step, sampler = planned.step, server.sampler
        varied = not step.workload.has_own_text or server.target(step).cache_salt
        cold = bool(varied) or await server.up.reset_cache()
        folder = self.journal.cell_folder(planned)
        with _scratch_folder(folder.with_name(f".{folder.name}.partial")) as draft:
            if sampler:
                await sampler.start()
            records = await self._send(server, planned, draft, timed=True)
            samples = await sampler.stop() if sampler else None
            if records is None:
                return cells.blank(planned)
            if samples:
                samples = samples.during(records.start_ns, records.end_ns)
                write_samples(samples, draft)
            shutil.rmtree(folder, ignore_errors=True)  # Left by a cell that was spoiled.
            draft.rename(folder)
        blank = replace(cells.blank(planned), folder=str(folder.relative_to(self.journal.folder)))
        known = self._circumstances(server, planned, cold)
        cell, failures = cells.assess(blank, records, samples, known)
        for failure in failures:
            self.journal.note(failure)
        return cell

    def _circumstances(
        self, server: Server, planned: PlannedCell, cold: bool
    ) -> cells.Circumstances:
        engine, workload = server.up, planned.step.workload
        return cells.Circumstances(
            slo=planned.step.slo,
            gpu_price=self.schedule.plan.gpu_price,
            engine=engine.record,
            advice=engine.adapter.advice,
            model=engine.loaded,
            device_rates=self._rates_for(server),
            cache_was_cold=cold,
            sent_before=self._sent_before(planned),
            speculates=engine.record.speculates and not workload.embeds,
            random_prompts=not workload.has_own_text,
            random_weights=engine.is_untrained,
        )

    async def _send(
        self, server: Server, planned: PlannedCell, folder: Path, timed: bool
    ) -> Records | None:
        """Send the cell's load or its warm-up. Return None if the engine went down meanwhile."""
        step = planned.step
        workload, load = (step.workload, step.load) if timed else step.warmup(server.spec.body)
        nonce = self._nonce(planned, f"{'repeat' if timed else 'warm-up'} {planned.repeat}")
        stage = str(planned) if timed else planned.doing("warming up")
        fleeting = timed and (step.is_slice or not self.announces_cells)
        watchdog = Watchdog(server, load.timeout_s)

        def relay(progress: Progress) -> None:
            watchdog.see(progress)
            busy = server.sampler.gpu_utilisation if timed and server.sampler else None
            share = progress.cell_share if timed else None
            progress = replace(progress, stage=stage, gpu_utilisation=busy, cell_share=share)
            self.journal.tell(replace(progress, timed=timed, fleeting=fleeting))

        self.journal.tell(Progress(stage=stage, timed=timed, fleeting=fleeting))
        records = await watchdog.watch(
            run_load(server.target(step), workload, load, nonce, folder, relay, self.pool)
        )
        if records and _may_be_down(records):
            await server.examine(load.timeout_s)
        return records

    def _sent_before(self, planned: PlannedCell) -> bool:
        """Return whether this run has already sent the workload to that server, by any label."""
        engine, workload = planned.engine, planned.step.workload.name
        names = (workload, workload.removesuffix(SERVED_BY_ALL))
        twins = [other.label for other in self.schedule.engines if other.url == engine.url]
        labels = twins if engine.url else [engine.label]
        earlier = self.journal.results.cells
        return any(cell.engine in labels and cell.workload in names for cell in earlier)

    def _nonce(self, planned: PlannedCell, occasion: str) -> str:
        """Return the text that makes a cell's prompts unique.

        It is the same for all engines, unless two are one server, whose cache would favour the
        second.
        """
        engine = planned.engine
        twins = engine.url and sum(other.url == engine.url for other in self.schedule.engines) > 1
        parts = self.journal.results.environment.nonce, str(planned.step.point), occasion
        return "/".join((*parts, engine.label) if twins else parts)

    def _rates_for(self, server: Server) -> DeviceRates | None:
        """Return the device's measured rates, if the engine ran on it in a dtype of that width."""
        results = self.journal.results
        loaded, dtype = server.up.loaded, results.environment.dtype
        if not (loaded and dtype and ran_here(results, server.spec.label)):
            return None
        same_width = BYTES_PER_VALUE[loaded.precision.dtype] == BYTES_PER_VALUE[dtype]
        return self.rates if same_width else None

    def _explain_failure(self, error: Exception) -> str:
        """Say why a cell has no figures. A user's mistake stops the run if no cell is done yet."""
        if not isinstance(error, UsageError):
            return f"Measuring failed, which is a bug in tokendyno: {error!r}"
        if not any(map(cells.is_finished, self.journal.results.cells)):
            raise error
        return str(error)

    async def profile(self, planned: PlannedCell) -> None:
        """Profile one engine at one load, apart from the timed cells since profilers are slow."""
        journal, step = self.journal, planned.step
        server = await self.servers.ready_for(planned)
        with journal.aside(f"Profiling {planned.engine.label}"):
            refuse_unprofilable([planned.engine])
            await self._warm_up(server, planned)
            if obstacle := server.obstacle(step):
                raise UsageError(f"There is no profile of {step.point}. {obstacle}")
            journal.tell(Progress(stage=planned.doing("profiling")))
            profile = await capture(
                server.up,
                server.target(step),
                step.workload,
                step.load,
                self._nonce(planned, "profile"),
                profile_dir=self.servers.profile_dir(planned.engine),
                run_folder=journal.folder,
                pool=self.pool,
                window_s=self.schedule.plan.profile_window,
            )
            others = [old for old in journal.results.profiles if old.trace != profile.trace]
            journal.change(profiles=(*others, profile))
