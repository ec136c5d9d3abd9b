"""Turns a cell's raw records and telemetry into its figures, verdict and diagnosis."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from harness.load.records import Records
from harness.metrics.compute import measure
from harness.metrics.slo import Slo
from harness.metrics.timing import sustained_rate
from harness.models.ceilings import ceiling
from harness.models.loaded import LoadedModel
from harness.results.engines import EngineRecord
from harness.results.findings import Finding
from harness.results.metrics import Metrics
from harness.results.run import Cell
from harness.results.telemetry import DeviceRates, Telemetry
from harness.telemetry.rows import Samples
from harness.telemetry.summary import cost_per_million_tokens, summarise, timeline
from harness.verdict.diagnosis import Advice, diagnose
from harness.verdict.judge import judge, verdict_of
from harness.verdict.rules.machine import machine_findings
from harness.verdict.rules.replies import speculation_on_random
from harness.verdict.rules.work import uncleared_cache

Part = TypeVar("Part")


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
    telemetry = chart = None
    if samples:
        telemetry = optional("Telemetry", lambda: summarise(samples, metrics.output_tokens))
        chart = optional("The timeline", lambda: timeline(samples))
    metrics = _with_server_speculation(metrics, telemetry)
    findings = _findings(records, metrics, telemetry, known)
    model, rates, best = known.model, known.device_rates, None
    if model and rates:
        best = optional("The ceiling", lambda: ceiling(model, records, rates, telemetry))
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
    speculated = known.speculates or metrics.acceptance_rate is not None
    found = [
        *judge(records, metrics),
        None if known.cache_was_cold else uncleared_cache(metrics, known.sent_before),
        *machine_findings(telemetry),
        speculation_on_random(known.random_prompts, known.random_weights) if speculated else None,
    ]
    return tuple(finding for finding in found if finding)
