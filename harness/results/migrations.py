"""Fills in the keys that results from earlier releases lack."""

import math
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.results.run import Command, Results


class _Engine(Struct):
    label: str
    max_concurrency: float = math.inf


class _Workload(Struct):
    concurrency: frozenset[int] = frozenset()
    rate: frozenset[float] = frozenset()
    engines: frozenset[str] = frozenset()
    slo: str | None = None


class _Plan(Struct):
    """The parts of a stored plan that can be read without a model or a workload file."""

    repeats: int
    engines: tuple[_Engine, ...]
    workloads: tuple[_Workload, ...]

    @property
    def cells(self) -> int:
        return self.repeats * sum(
            streams <= engine.max_concurrency
            for workload in self.workloads
            for streams in workload.concurrency or [0] * (len(workload.rate) or 1)
            for engine in self.engines
            if not workload.engines or engine.label in workload.engines
        )


def with_command(results: Results) -> Results:
    """Fill in `made_by` from the answers that a run holds, or else from its command line."""
    typed = set(results.environment.command[1:2])
    signs = {
        Command.TUNE: results.tuning,
        Command.SIZE: results.calibration,
        Command.CAPACITY: results.capacity,
        Command.GATE: any(cell.is_slice for cell in results.cells),
        Command.PROFILE: results.profiles and not results.cells,
    }
    shown = [command for command, sign in signs.items() if sign]
    named = [command for command in Command if command in typed]
    return replace(results, made_by=(*shown, *named, Command.BENCH)[0])


def with_other_models(results: Results) -> Results:
    """Mark the agreement checks that went unjudged because the engines ran different models."""
    models = {record.label: record.model for record in results.environment.engines}
    checks = tuple(
        replace(check, same_model=models.get(check.engine) == models.get(check.reference))
        if "different weights" in check.message
        else check
        for check in results.agreement
    )
    return replace(results, agreement=checks)


def completed_from_plan(results: Results, plan_file: Path) -> Results:
    """Fill in the SLOs, and whether the run ended, from its plan.

    If the plan cannot be read, the SLOs stay unknown and the run is taken to have ended.
    """
    try:
        plan = msgspec.toml.decode(plan_file.read_bytes(), type=_Plan)
    except (OSError, ValueError, msgspec.MsgspecError):
        return results
    if len(plan.workloads) == len(results.workloads):
        pairs = zip(results.workloads, plan.workloads, strict=True)
        results = replace(results, workloads=tuple(replace(w, slo=p.slo) for w, p in pairs))
    if results.made_by is Command.CAPACITY:
        return replace(results, complete=len(results.capacity) == len(plan.engines))
    if results.made_by is not Command.PROFILE and len(results.cells) < plan.cells:
        return replace(results, complete=False, planned_cells=plan.cells)
    return results
