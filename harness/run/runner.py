"""The runner, which measures one cell at a time. A command is a chooser: it says which is next."""

import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from msgspec.structs import asdict, replace

from harness.conditions import ran_here
from harness.engines.spec import check_specs
from harness.load.pool import Pool
from harness.load.records import Records
from harness.load.run import run_load
from harness.metrics.compute import measure
from harness.metrics.timing import sustained_rate
from harness.models.ceilings import ceiling
from harness.plan.schedule import PlannedCell, Schedule
from harness.precision import BYTES_PER_VALUE
from harness.profiling.capture import capture, refuse_running_servers
from harness.progress import Progress
from harness.protocols.outcome import Outcome
from harness.results.findings import Verdict
from harness.results.folder import writing_to
from harness.results.run import Cell, Results
from harness.results.telemetry import Ceiling, DeviceRates
from harness.run import cells
from harness.run.interrupts import run_to_end
from harness.run.journal import Journal, Setup, open_journal
from harness.run.server import Server, Watchdog
from harness.run.servers import Servers
from harness.telemetry.rates import device_rates
from harness.telemetry.rows import write_samples
from harness.verdict.diagnosis import diagnose
from harness.verdict.judge import judge
from harness.verdict.rules.work import uncleared_cache
from tokendyno_errors import UsageError, WriteError

Answer = TypeVar("Answer")
Chooser = Callable[["Runner"], Awaitable[Answer]]


def run(schedule: Schedule, choose: Chooser[Answer], setup: Setup) -> tuple[Results, Answer]:
    """Give the chooser a runner over the run folder, and stop the engines whatever happens."""

    async def work() -> tuple[Results, Answer]:
        async with open_runner(schedule, setup) as runner:
            answer = await choose(runner)
            await runner.servers.judge_fidelity()
            runner.journal.change(complete=True)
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
            if schedule.plan.telemetry and (dtype := schedule.dtype):
                journal.tell(Progress(stage="measuring the device's bandwidth and matrix rate"))
                with journal.aside("Measuring the device"):
                    runner.rates = device_rates(dtype)
            yield runner


@contextmanager
def _scratch_folder(folder: Path) -> Iterator[Path]:
    """Empty at first, and gone at the end unless it has been moved."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with writing_to(folder.parent):
            folder.mkdir(parents=True)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@dataclass
class Runner:
    schedule: Schedule
    journal: Journal
    servers: Servers
    pool: Pool
    scratch: Path
    rates: DeviceRates | None = None

    async def measure(self, planned: PlannedCell) -> Cell:
        """Its engine is started if need be, and neither that nor its load need be in the plan.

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
            cell = cells.with_fault(cell, cells.NOT_MEASURED, self._excuse(error))
        if obstacle := server.obstacle(planned.step):
            cell = cells.with_fault(cell, cells.ENGINE_FAILED, obstacle)
        if server.engine and server.engine.record.error:
            self.journal.set_engine(server.engine.record)
        self.journal.add_cell(cell)
        if not cell.is_slice or cell.verdict is Verdict.INVALID:
            brief = f"{planned}: {cells.in_brief(cell)}"
            self.journal.tell(Progress(stage=str(planned), note=brief))
        return cell

    async def _warm_up(self, server: Server, planned: PlannedCell) -> None:
        """Once for each shape of load, unless the plan gives a count for every cell."""
        step = planned.step
        asked, shape = step.planned.warmup, replace(step.point, rate=None)
        if server.obstacle(step) or asked == 0 or (asked is None and shape in server.warm):
            return
        server.warm.add(shape)
        with _scratch_folder(self.scratch / "warm-up") as folder:
            await self._send(server, planned, folder, timed=False)

    async def _timed(self, server: Server, planned: PlannedCell) -> Cell:
        step, engine, sampler = planned.step, server.up, server.sampler
        varied = not step.workload.has_own_text or server.target(step).cache_salt
        cold = varied or await engine.reset_cache()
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

        metrics = measure(records, step.slo)
        cell = replace(cells.blank(planned), **asdict(metrics))
        cell = replace(cell, folder=str(folder.relative_to(self.journal.folder)))
        cell = cells.with_findings(cell, judge(records, metrics))
        if cell.is_slice and metrics.steady_output_tokens_per_s:
            cell = replace(cell, sustained_tokens_per_s=sustained_rate(records))
        if not cold and (doubt := uncleared_cache(metrics, self._sent_before(planned))):
            cell = cells.with_findings(cell, [doubt])
        with self.journal.aside("Telemetry"):
            if samples:
                cell = cells.with_telemetry(cell, samples)
        cell = cells.with_speculation(cell, engine, step.workload)
        cell = cells.with_cost(cell, self.schedule.plan.gpu_price)
        with self.journal.aside("The ceiling"):
            cell = replace(cell, ceiling=self._ceiling(server, cell, records))
        with self.journal.aside("The diagnosis"):
            return replace(cell, diagnosis=diagnose(cell, engine.record, engine.adapter.advice))
        return cell

    async def _send(
        self, server: Server, planned: PlannedCell, folder: Path, timed: bool
    ) -> Records | None:
        """The cell's load or its warm-up. None if the engine went down, and it was broken off."""
        step = planned.step
        workload, load = (step.workload, step.load) if timed else step.warmup()
        nonce = self._nonce(planned, f"{'repeat' if timed else 'warm-up'} {planned.repeat}")
        stage = str(planned) if timed else planned.doing("warming up")
        fleeting = timed and step.is_slice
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
        if records and (records.requests["outcome"] > Outcome.CANCELLED).any():
            await server.examine(load.timeout_s)
        return records

    def _sent_before(self, planned: PlannedCell) -> bool:
        """Whether this run has already sent the workload to that server, under any label."""
        engine, workload = planned.engine, planned.step.workload.name
        twins = [other.label for other in self.schedule.engines if other.url == engine.url]
        labels = twins if engine.url else [engine.label]
        earlier = self.journal.results.cells
        return any(cell.engine in labels and cell.workload == workload for cell in earlier)

    def _nonce(self, planned: PlannedCell, occasion: str) -> str:
        """Alike for all engines, unless two are one server, whose cache would favour the second."""
        engine = planned.engine
        twins = engine.url and sum(other.url == engine.url for other in self.schedule.engines) > 1
        parts = self.journal.results.environment.nonce, str(planned.step.point), occasion
        return "/".join((*parts, engine.label) if twins else parts)

    def _ceiling(self, server: Server, cell: Cell, records: Records) -> Ceiling | None:
        """Only on the device whose rates we measured, in a dtype as wide as theirs."""
        results = self.journal.results
        loaded, dtype = server.up.loaded, results.environment.dtype
        if not (loaded and self.rates and dtype and ran_here(results, cell.engine)):
            return None
        if BYTES_PER_VALUE[loaded.precision.dtype] != BYTES_PER_VALUE[dtype]:
            return None
        return ceiling(loaded, records, self.rates, cell.telemetry)

    def _excuse(self, error: Exception) -> str:
        """Why a cell has no figures. A mistake stops the run while there is nothing to lose."""
        if not isinstance(error, UsageError):
            return f"Measuring failed, by a bug in tokendyno: {error!r}"
        if not any(map(cells.is_finished, self.journal.results.cells)):
            raise error
        return str(error)

    async def profile(self, planned: PlannedCell) -> None:
        """Apart from the timed cells: a profiler slows what it watches."""
        journal, step = self.journal, planned.step
        server = await self.servers.ready_for(planned)
        with journal.aside(f"Profiling {planned.engine.label}"):
            refuse_running_servers([planned.engine])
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
