"""Writes the run folder as a run goes on. results.json is complete after every change."""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harness.conditions import conditions_of
from harness.environment import describe
from harness.keys import without_keys
from harness.paths import private, slug
from harness.plan.schedule import PlannedCell, Schedule
from harness.plan.schema import PlannedEngine
from harness.plan.steps import LoadStep
from harness.plan.tables import plan_text
from harness.progress import Progress, Watcher
from harness.results.engines import NONE, EngineRecord
from harness.results.folder import (
    PLAN,
    RESULTS,
    frozen_file,
    save_results,
    write_atomically,
    writing_to,
)
from harness.results.run import Cell, Command, Results, WorkloadRecord
from harness.run.cells import is_finished
from harness.run.destination import keep_private, locked, refuse_to_overwrite
from harness.run.resume import carry_over, refuse, refuse_to_mix
from tokendyno_errors import UsageError, WriteError
from workloads.frozen import freeze
from workloads.workload import Workload

REPORTS = ("report.md", "report.html")


@dataclass(frozen=True)
class Setup:
    """The settings of one invocation that are not part of its plan."""

    folder: Path
    watcher: Watcher = lambda progress: None
    command: tuple[str, ...] = ()  # The command line, as it is stored in the results.
    resume: bool = False
    made_by: Command = Command.BENCH


class Journal:
    """Holds a run's results, saves each change to them, and reports progress."""

    def __init__(self, schedule: Schedule, setup: Setup, results: Results) -> None:
        self.folder = setup.folder
        self.results = results
        self._schedule = schedule
        self._watchers = [setup.watcher]
        self._kept = len(results.cells)
        self._expected = {cell.key for cell in results.cells}
        self._begun = False

    def change(self, **fields: Any) -> None:
        """Change fields of the results, and save them.

        A resumed run may still be refused, so it writes nothing until it has a new cell.
        """
        results = self.results = replace(self.results, **fields)
        has_news = len(results.cells) > self._kept or results.complete
        if self._begun or has_news or not self._kept:
            save_results(self.folder, results)
            if not self._begun:
                self._begin()

    def _begin(self) -> None:
        """Write the plan and the workloads.

        The results must be written first: a folder with only a plan is taken to be the user's own.
        """
        plan, steps = self._schedule.plan, self._schedule.steps
        write_atomically(self.folder / PLAN, plan_text(plan, self.folder).encode(errors="replace"))
        for workload in {step.workload.hash: step.workload for step in steps}.values():
            _freeze(workload, self.folder)
        for stale in REPORTS if self._kept else ():
            (self.folder / stale).unlink(missing_ok=True)
        self._begun = True

    def expect(self, cells: Iterable[PlannedCell]) -> None:
        """Count these cells as planned, for the progress display and for an incomplete run."""
        stored = {cell.key: cell for cell in self.results.cells}
        for planned in cells:
            self._expected.add(planned.key)
            self._checked(stored.get(planned.key), planned)
        self.change(planned_cells=len(self._expected))

    def find(self, planned: PlannedCell) -> Cell | None:
        key = planned.key
        return self._checked(next((c for c in self.results.cells if c.key == key), None), planned)

    def _checked(self, stored: Cell | None, planned: PlannedCell) -> Cell | None:
        if stored and stored.workload_hash != planned.step.hash:
            refuse(self.folder, f"it sent other requests in {stored.point}")
        return stored

    def tell(self, progress: Progress) -> None:
        done, planned = len(self.results.cells), self.results.planned_cells
        total = max(planned, done) if planned else 0
        for watcher in self._watchers:
            watcher(replace(progress, cells_done=done, cells_total=total))

    @contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        """Send progress to one more watcher for the length of the block."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def add_cell(self, cell: Cell) -> None:
        self.results = replace(self.results, cells=(*self.results.cells, cell))
        self._record_conditions(cell.engine)

    def note(self, text: str) -> None:
        self.change(notes=tuple(dict.fromkeys((*self.results.notes, private(text)))))

    @contextmanager
    def aside(self, what: str) -> Iterator[None]:
        """Run optional work. If it fails, add a note to the results and carry on."""
        try:
            with writing_to(self.folder):
                yield
        except WriteError:
            raise
        except UsageError as error:
            self.note(str(error))
        except Exception as error:
            self.note(f"{what} failed, which is a bug in tokendyno: {error!r}")

    def add_engines(self, engines: Iterable[PlannedEngine]) -> None:
        """Add records for engines that the results lack, such as those that a search makes."""
        environment = self.results.environment
        known = {record.label for record in environment.engines}
        if new := [_unstarted(engine) for engine in engines if engine.label not in known]:
            self.change(environment=replace(environment, engines=(*environment.engines, *new)))

    def add_workload(self, step: LoadStep) -> None:
        """Freeze and record a workload that the plan may lack. Several may share one name."""
        if not step.cut_from and not frozen_file(self.folder, step.workload.hash).exists():
            _freeze(step.workload, self.folder)
        if all(record.name != step.workload.name for record in self.results.workloads):
            self.change(workloads=(*self.results.workloads, _described(step)))

    def set_engine(self, record: EngineRecord) -> None:
        if record.error and self._has_measured(record.label):
            # The record must go on saying what those cells were measured under.
            record = replace(self.record_of(record.label), error=record.error)
        self.check_engine(record)
        self.results = self._with(record)
        self._record_conditions(record.label)

    def check_engine(self, record: EngineRecord) -> None:
        """Refuse an engine that has stored cells and now starts under other conditions."""
        if self._has_measured(record.label):
            refuse_to_mix(self.folder, self.results, self._with(record), record.label)

    def _has_measured(self, label: str) -> bool:
        return any(cell.engine == label and is_finished(cell) for cell in self.results.cells)

    def _record_conditions(self, label: str) -> None:
        record = replace(self.record_of(label), conditions=conditions_of(self.results, label))
        self.change(environment=self._with(record).environment)

    def record_of(self, label: str) -> EngineRecord:
        return next(each for each in self.results.environment.engines if each.label == label)

    def _with(self, record: EngineRecord) -> Results:
        record = replace(
            record,
            body=self.record_of(record.label).body,
            command=tuple(map(private, record.command)),
            model=record.model and private(record.model),
            served_as=record.served_as and private(record.served_as),
            served_from=record.served_from and private(record.served_from),
            error=record.error and private(record.error),
        )
        environment = self.results.environment
        engines = tuple(record if old.label == record.label else old for old in environment.engines)
        return replace(self.results, environment=replace(environment, engines=engines))

    def engine_file(self, label: str, suffix: str) -> Path:
        (self.folder / "engines").mkdir(exist_ok=True)
        return self.folder / "engines" / f"{self.name_of(label)}{suffix}"

    def cell_folder(self, planned: PlannedCell) -> Path:
        """Return a folder for a cell's raw records that no finished cell uses."""
        label, point, repeat = planned.key
        name = f"{self.name_of(label)}_{slug(without_keys(str(point)))}_r{repeat}"
        taken = {cell.folder for cell in self.results.cells}
        names = (f"cells/{name}" + (f"_{n}" if n > 1 else "") for n in itertools.count(1))
        return self.folder / next(name for name in names if name not in taken)

    def name_of(self, label: str) -> str:
        labels = [record.label for record in self.results.environment.engines]
        clashes = [other for other in labels if slug(other) == slug(label)]
        return slug(label) + (f"-{clashes.index(label) + 1}" if len(clashes) > 1 else "")


def _unstarted(engine: PlannedEngine) -> EngineRecord:
    body = _as_json(engine.body)
    return EngineRecord(label=engine.label, kind=engine.kind, url=engine.url, body=body)


def _as_json(body: dict[str, Any]) -> str:
    return private(json.dumps(body, ensure_ascii=False, sort_keys=True)) if body else NONE


def _described(step: LoadStep) -> WorkloadRecord:
    workload = step.workload
    return WorkloadRecord(
        name=workload.name,
        hash=workload.hash,
        description=workload.description,
        notes=workload.notes,
        slo=step.planned.slo,
        body=_as_json(step.planned.body),
    )


def _freeze(workload: Workload, folder: Path) -> None:
    freeze(workload, frozen_file(folder, workload.hash))


@contextmanager
def open_journal(schedule: Schedule, setup: Setup) -> Iterator[Journal]:
    folder, engines = setup.folder, tuple(map(_unstarted, schedule.engines))
    environment = describe(setup.command, schedule.plan.model, schedule.dtype)
    largest = sorted(schedule.steps, key=lambda step: len(step.workload.requests))
    workloads = {step.workload.name: step for step in (*schedule.steps, *largest)}
    results = Results(
        made_by=setup.made_by,
        complete=False,
        tags=schedule.plan.tags,
        environment=replace(environment, engines=engines, alternated=len(schedule.groups) == 1),
        workloads=tuple(map(_described, workloads.values())),
        notes=schedule.notes,
    )
    with locked(folder):
        if setup.resume and (folder / RESULTS).exists():
            results = carry_over(folder, schedule, results)
        else:
            refuse_to_overwrite(folder)
        if any(step.workload.has_own_text and not step.planned.spec.is_preset for step in largest):
            keep_private(folder)
        journal = Journal(schedule, setup, results)
        journal.change()
        yield journal
