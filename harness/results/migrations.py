"""Results that record neither their SLOs nor whether the run ended: its plan still tells both."""

import math
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.results.run import Results


class _Engine(Struct):
    label: str
    max_concurrency: float = math.inf


class _Workload(Struct):
    concurrency: frozenset[int] = frozenset()
    rate: frozenset[float] = frozenset()
    engines: frozenset[str] = frozenset()
    slo: str | None = None


class _Plan(Struct):
    """Of a plan as a run stores it, only what needs no model and no workload file."""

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


def completed_from_plan(results: Results, plan_file: Path) -> Results:
    """Without a plan that can be read, the SLOs stay unknown and the run is taken to have ended."""
    try:
        plan = msgspec.toml.decode(plan_file.read_bytes(), type=_Plan)
    except (OSError, ValueError, msgspec.MsgspecError):
        return results
    if len(plan.workloads) == len(results.workloads):
        pairs = zip(results.workloads, plan.workloads, strict=True)
        results = replace(results, workloads=tuple(replace(w, slo=p.slo) for w, p in pairs))
    command = results.environment.command[1:2]
    if command == ("capacity",):
        return replace(results, complete=len(results.capacity) == len(plan.engines))
    if command != ("profile",) and len(results.cells) < plan.cells:
        return replace(results, complete=False, planned_cells=plan.cells)
    return results
