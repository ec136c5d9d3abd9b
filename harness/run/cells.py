"""A cell's entry in the results: blank at first, then with its findings, faults and cost."""

from collections.abc import Sequence

from msgspec.structs import replace

from harness.engines.engine import Engine
from harness.models.synthetic import PREFIX
from harness.plan.schedule import PlannedCell
from harness.protocols.outcome import Outcome
from harness.results.findings import Finding, Severity, Verdict
from harness.results.run import Cell
from harness.telemetry.rows import Samples
from harness.telemetry.summary import cost_per_million_tokens, summarise, timeline
from harness.verdict.judge import verdict_of
from harness.verdict.rules.client import FELL_BEHIND
from harness.verdict.rules.machine import machine_findings
from harness.verdict.rules.replies import speculation_on_random
from workloads.workload import Workload

ENGINE_FAILED = "engine_failed"
NOT_MEASURED = "not_measured"
CUT_SHORT = (ENGINE_FAILED, NOT_MEASURED, "worker_lost")


def blank(planned: PlannedCell) -> Cell:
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
    """An invalid cell is a result too. One that was cut short by a fault is not."""
    return not any(finding.code in CUT_SHORT for finding in cell.findings)


def is_spoiled(cell: Cell) -> bool:
    """By a fault of ours or of the machine, so that measuring it again may give other figures."""
    invalid = {fault.code for fault in cell.faults}
    starved = any(each.cause == Outcome.TOO_MANY_OPEN_FILES.cause(0) for each in cell.failures)
    return starved or not invalid.isdisjoint(CUT_SHORT + FELL_BEHIND)


def with_findings(cell: Cell, findings: Sequence[Finding]) -> Cell:
    merged = (*cell.findings, *findings)
    return replace(cell, findings=merged, verdict=verdict_of(merged))


def with_fault(cell: Cell, code: str, message: str) -> Cell:
    """The fault comes first: the other findings only follow from it."""
    advice = "Put that right, then give the same command `--resume` to measure what is missing."
    fault = Finding(code=code, severity=Severity.INVALID, message=message, advice=advice)
    return replace(cell, findings=(fault, *cell.findings), verdict=Verdict.INVALID)


def with_telemetry(cell: Cell, samples: Samples) -> Cell:
    telemetry = summarise(samples, cell.output_tokens)
    cell = replace(cell, telemetry=telemetry, timeline=timeline(samples))
    return with_findings(cell, machine_findings(telemetry))


def with_speculation(cell: Cell, engine: Engine, workload: Workload) -> Cell:
    """Where the replies did not tell of their drafts, the server's counters may."""
    if cell.acceptance_rate is None and cell.telemetry:
        told = cell.telemetry.server
        cell = replace(
            cell, acceptance_rate=told.acceptance_rate, tokens_per_step=told.tokens_per_step
        )
    if workload.embeds or (cell.acceptance_rate is None and not engine.speculates):
        return cell
    random_weights = engine.random_weights or (engine.record.model or "").startswith(PREFIX)
    finding = speculation_on_random(not workload.has_own_text, random_weights)
    return with_findings(cell, [finding] if finding else [])


def with_cost(cell: Cell, gpu_price: float | None) -> Cell:
    cost = cost_per_million_tokens(gpu_price, cell.telemetry, cell.output_tokens_per_s)
    return replace(cell, cost_per_million_tokens=cost)


def in_brief(cell: Cell) -> str:
    rate = cell.headline_rate
    causes = [finding.code for finding in cell.findings if finding.severity is not Severity.NOTE]
    figure = "no figures" if rate is None else f"{rate:,.1f} tok/s"
    return figure + (f", {cell.verdict} ({causes[0].replace('_', ' ')})" if causes else "")
