"""A cell's entry in the results before it is measured, and after a fault cuts it short."""

from msgspec.structs import replace

from harness.plan.schedule import PlannedCell
from harness.protocols.outcome import Outcome
from harness.results.findings import Finding, Severity, Verdict
from harness.results.run import Cell
from harness.verdict.rules.client import FELL_BEHIND

ENGINE_FAILED = "engine_failed"
NOT_MEASURED = "not_measured"
CUT_SHORT = (ENGINE_FAILED, NOT_MEASURED, "worker_lost")


def blank(planned: PlannedCell) -> Cell:
    """Return an entry that says which cell this is, and has no figures yet."""
    step = planned.step
    return Cell(
        engine=planned.engine.label,
        workload=step.workload.name,
        concurrency=step.load.concurrency,
        rate=step.load.rate,
        repeat=planned.repeat,
        verdict=Verdict.VALID,
        workload_hash=step.hash,
        is_slice=step.is_slice,
    )


def is_finished(cell: Cell) -> bool:
    """Return whether a cell ran to its end, even if it came out invalid."""
    return not any(finding.code in CUT_SHORT for finding in cell.findings)


def is_spoiled(cell: Cell) -> bool:
    """Return whether the client or the machine spoiled a cell, so that a resume should redo it."""
    invalid = {fault.code for fault in cell.faults}
    starved = any(each.cause == Outcome.TOO_MANY_OPEN_FILES.cause(0) for each in cell.failures)
    return starved or not invalid.isdisjoint(CUT_SHORT + FELL_BEHIND)


def with_fault(cell: Cell, code: str, message: str) -> Cell:
    """Mark a cell invalid. The fault is listed first, as the other findings follow from it."""
    advice = "Fix that, then run the same command with `--resume` to measure what is missing."
    fault = Finding(code=code, severity=Severity.INVALID, message=message, advice=advice)
    return replace(cell, findings=(fault, *cell.findings), verdict=Verdict.INVALID)


def in_brief(cell: Cell) -> str:
    """Describe a finished cell in a few words, for the progress display."""
    rate = cell.headline_rate
    causes = [finding.code for finding in cell.findings if finding.severity is not Severity.NOTE]
    figure = "no figures" if rate is None else f"{rate:,.1f} tok/s"
    return figure + (f", {cell.verdict} ({causes[0].replace('_', ' ')})" if causes else "")
