"""Decides what a resumed run keeps, and refuses to mix cells from different conditions."""

import tomllib
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from harness import __version__
from harness.conditions import Aspect, Difference, conditions_of, differences
from harness.plan.schedule import Schedule
from harness.plan.tables import Table, plan_text, read_table
from harness.results.folder import PLAN, load_results
from harness.results.run import Cell, Command, Point, Results
from harness.run.cells import is_spoiled
from harness.telemetry.summary import cost_per_million_tokens
from tokendyno_errors import ResumeError

# What a plan asks of every engine. A change shows here before any of them has been started.
SHARED_KEYS = (
    "model",
    "dtype",
    "seed",
    "slots",
    "kv_cache_gb",
    "prefix_cache",
    "accept_length",
    "production",
)


def carry_over(folder: Path, schedule: Schedule, fresh: Results) -> Results:
    """Merge the folder's usable cells into the empty results of a resumed run."""
    old = load_results(folder)
    if old.watch:
        refuse(folder, "it holds a watch")
    price = schedule.plan.gpu_price
    kept = tuple(_repriced(cell, price) for cell in old.cells if not is_spoiled(cell))
    if not kept:
        return replace(fresh, tags=old.tags | fresh.tags, verification=old.verification)
    change = _changed_plan(folder, schedule, kept)
    if change := change or _changed_body(old, fresh) or _changed_tag(old, fresh):
        refuse(folder, change)
    resumed = _merged(replace(old, cells=kept), fresh, _missing(kept, schedule))
    for label in dict.fromkeys(cell.engine for cell in kept):
        refuse_to_mix(folder, old, resumed, label)
    return resumed


def _repriced(cell: Cell, gpu_price: float | None) -> Cell:
    cost = cost_per_million_tokens(gpu_price, cell.telemetry, cell.output_tokens_per_s)
    return replace(cell, cost_per_million_tokens=cost)


def refuse_to_mix(folder: Path, before: Results, now: Results, label: str) -> None:
    """Refuse to resume if an engine's conditions differ from those of its stored cells."""
    started = any(each.label == label and each.command for each in now.environment.engines)
    for found in differences(conditions_of(before, label), conditions_of(now, label)):
        if found.certain and not (started and _follows_from_the_plan(found)):
            change = f"{found.name} was {found.before} for {label}, and is now {found.after}"
            refuse(folder, f"the {change}")


def _follows_from_the_plan(found: Difference) -> bool:
    """Return whether tokendyno itself changed a setting, as it does to fit a larger load."""
    upgraded = found.part == "version" and found.after != __version__
    return found.aspect is Aspect.SETTINGS and not upgraded


def refuse(folder: Path, change: str) -> NoReturn:
    raise ResumeError(f"Cannot resume {folder}: {change}. Give another --out for a new run.")


def _merged(old: Results, fresh: Results, missing: set[tuple[Point, int]]) -> Results:
    # One unfinished pair still counts as alternation. With more, an engine catches up alone.
    paired = len(missing & {(cell.point, cell.repeat) for cell in old.cells}) <= 1
    measured = {cell.engine for cell in old.cells}
    engines = {record.label: record for record in fresh.environment.engines}
    engines |= {each.label: each for each in old.environment.engines if each.label in measured}
    placed = any("node" in record.settings for record in engines.values())
    environment = replace(
        old.environment if placed else fresh.environment,
        started=old.environment.started,
        command=old.environment.command,
        nonce=fresh.environment.nonce,
        versions=(fresh if missing else old).environment.versions,
        engines=tuple(engines.values()),
        alternated=paired and fresh.environment.alternated and old.environment.alternated,
    )
    workloads = {record.name: record for record in (*old.workloads, *fresh.workloads)}
    note = f"The run was resumed at {fresh.environment.started}, with {len(old.cells)} cells done."
    notes = [*old.notes, *fresh.notes, *([note] if missing else [])]
    # Adding cells or profiles to a search does not make it another kind of run.
    only_adds = fresh.made_by in (Command.BENCH, Command.PROFILE)
    return replace(
        old,
        made_by=old.made_by if only_adds and old.made_by is not Command.PROFILE else fresh.made_by,
        complete=False,
        planned_cells=None,
        tags=old.tags | fresh.tags,
        environment=environment,
        workloads=tuple(workloads.values()),
        notes=tuple(dict.fromkeys(notes)),
    )


def _changed_plan(folder: Path, schedule: Schedule, kept: tuple[Cell, ...]) -> str | None:
    before = read_table(folder / PLAN)
    now = tomllib.loads(plan_text(schedule.plan, folder))
    for key in SHARED_KEYS:
        if before.get(key) != now.get(key):
            return f"its {key} was {before.get(key, 'the default')}"
    measured = {cell.engine for cell in kept}
    was = {engine.get("label"): _started_as(engine) for engine in before.get("engines", [])}
    for engine in now["engines"]:
        if engine["label"] in measured and was.get(engine["label"]) != _started_as(engine):
            return f"its engine {engine['label']} had other settings"
    return None


def _changed_body(old: Results, fresh: Results) -> str | None:
    """Describe a change to a workload's body, which no stored cell would reveal at a new load."""
    used = {cell.workload for cell in old.cells}
    was = {each.name: each.body for each in old.workloads if each.name in used or old.calibration}
    changed = (each.name for each in fresh.workloads if was.get(each.name) not in (None, each.body))
    return next((f"the body of {name} was {was[name]}" for name in changed), None)


def _changed_tag(old: Results, fresh: Results) -> str | None:
    changed = (key for key, value in old.tags.items() if fresh.tags.get(key, value) != value)
    return next((f"its tag {key} was {old.tags[key]}" for key in changed), None)


def _started_as(engine: Table) -> Table:
    return {k: v for k, v in engine.items() if k not in ("max_concurrency", "start_timeout_s")}


def _missing(kept: tuple[Cell, ...], schedule: Schedule) -> set[tuple[Point, int]]:
    """Return the loads and repeats that some engine still has to run."""
    done = {cell.key for cell in kept}
    planned = schedule.cells(schedule.engines, range(schedule.plan.repeats))
    return {cell.key[1:] for cell in planned if cell.key not in done}
