"""Builds a cell's entry in the results: blank, cut short by a fault, or assessed from records."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from harness.load.records import Records
from harness.metrics.compute import measure
from harness.metrics.slo import Slo
from harness.metrics.timing import sustained_rate
from harness.metrics.waves import most_at_once, running_limit
from harness.models.ceilings import ceiling
from harness.models.loaded import LoadedModel
from harness.plan.schedule import PlannedCell
from harness.protocols.outcome import Outcome
from harness.results.engines import EngineRecord
from harness.results.findings import Finding, Severity, Verdict
from harness.results.metrics import Metrics
from harness.results.run import Cell
from harness.results.telemetry import DeviceRates, Telemetry
from harness.telemetry.rows import Samples
from harness.telemetry.screening import screen
from harness.telemetry.summary import cost_per_million_tokens, summarise, timeline
from harness.verdict.diagnosis import Advice, diagnose
from harness.verdict.judge import judge, verdict_of
from harness.verdict.rules.client import FELL_BEHIND
from harness.verdict.rules.machine import machine_findings
from harness.verdict.rules.replies import pinned_acceptance, speculation_on_random
from harness.verdict.rules.work import uncleared_cache

Part = TypeVar("Part")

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
        added_for=planned.added_for,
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


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """What an assessment needs to know that the records do not say."""

    slo: Slo | None = None
    gpu_price: float | None = None
    engine: EngineRecord | None = None
    advice: Advice = field(default_factory=Advice)
    # A ceiling needs both of these.
    model: LoadedModel | None = None
    device_rates: DeviceRates | None = None
    cache_was_cold: bool = True
    sent_before: bool = False  # This run has already sent the same prompts to the same server.
    speculates: bool = False
    random_prompts: bool = False
    random_weights: bool = False


class Assessment(NamedTuple):
    cell: Cell
    failures: tuple[str, ...]  # One message for each optional part that could not be worked out.


def assess(
    blank: Cell, records: Records, samples: Samples | None, known: Circumstances
) -> Assessment:
    """Work out everything that results.json says about a cell. `blank` says which cell it is."""
    failures = []

    def optional(name: str, work_out: Callable[[], Part]) -> Part | None:
        """Keep a bug in an optional part from costing the cell its figures."""
        try:
            return work_out()
        except Exception as error:
            failures.append(f"{name} failed, which is a bug in tokendyno: {error!r}")
            return None

    metrics = measure(records, known.slo)
    if metrics.ttft_ms.p50 is not None:  # Otherwise the stream hides when requests run.
        limit = optional("The waves", lambda: running_limit(records))
        metrics = replace(metrics, most_streaming=most_at_once(records), running_limit=limit)
    telemetry = chart = doubt = None
    attached = not (known.engine and known.engine.command)
    if samples and (screened := optional("Telemetry", lambda: screen(samples, records, attached))):
        trusted, doubt = screened
        telemetry = optional("Telemetry", lambda: summarise(trusted, metrics.output_tokens))
        chart = optional("The timeline", lambda: timeline(trusted))
    metrics = _with_server_speculation(metrics, telemetry)
    findings = _findings(records, metrics, telemetry, known) + ((doubt,) if doubt else ())
    model, rates, best = known.model, known.device_rates, None
    per_step = metrics.tokens_per_step or (None if known.speculates else 1)
    if model and rates and per_step:
        best = optional("The ceiling", lambda: ceiling(model, records, rates, telemetry, per_step))
    is_steady_slice = blank.is_slice and metrics.steady_output_tokens_per_s
    cell = replace(
        blank,
        **asdict(metrics),
        findings=findings,
        verdict=verdict_of(findings),
        sustained_tokens_per_s=sustained_rate(records) if is_steady_slice else None,
        telemetry=telemetry,
        timeline=chart,
        ceiling=best,
        cost_per_million_tokens=cost_per_million_tokens(
            known.gpu_price, telemetry, metrics.output_tokens_per_s
        ),
    )
    diagnosis = optional("The diagnosis", lambda: diagnose(cell, known.engine, known.advice))
    return Assessment(replace(cell, diagnosis=diagnosis or ()), tuple(failures))


def _with_server_speculation(metrics: Metrics, telemetry: Telemetry | None) -> Metrics:
    """Take the figures of speculative decoding from the server's counters, if replies had none."""
    if metrics.acceptance_rate is not None or telemetry is None:
        return metrics
    server = telemetry.server
    return replace(
        metrics, acceptance_rate=server.acceptance_rate, tokens_per_step=server.tokens_per_step
    )


def _findings(
    records: Records, metrics: Metrics, telemetry: Telemetry | None, known: Circumstances
) -> tuple[Finding, ...]:
    speculation = None
    if known.speculates and known.engine and (length := known.engine.accept_length):
        speculation = pinned_acceptance(length, metrics, telemetry.server if telemetry else None)
    elif known.speculates or metrics.acceptance_rate is not None:
        speculation = speculation_on_random(known.random_prompts, known.random_weights)
    found = [
        *judge(records, metrics),
        None if known.cache_was_cold else uncleared_cache(metrics, known.sent_before),
        *machine_findings(telemetry),
        speculation,
    ]
    return tuple(finding for finding in found if finding)
