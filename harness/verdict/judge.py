"""Decides whether a cell's figures can be trusted. A new rule is one function, listed here."""

from collections.abc import Callable, Iterable

from harness.load.records import Records
from harness.results.findings import Finding, Severity, Verdict
from harness.results.metrics import Metrics
from harness.verdict.rules import client, replies, steadiness, stream, work

RULES: tuple[Callable[[Records, Metrics], Finding | None], ...] = (
    client.worker_lost,
    work.failed_requests,
    work.nothing_measured,
    work.wrong_output_length,
    work.prompt_mismatch,
    work.prompts_cut,
    work.cache_reuse,
    work.no_usage,
    replies.invalid_replies,
    replies.ungraded_replies,
    stream.coalesced_chunks,
    stream.empty_chunks,
    client.client_saturated,
    client.rate_not_offered,
    client.low_concurrency,
    client.send_lag,
    client.loop_lag,
    client.clock_uncertain,
    steadiness.cold_start,
    steadiness.server_paused,
    lambda records, _: steadiness.queue_growth(records),
    steadiness.mostly_ramp,
    steadiness.few_samples,
)

_GRAVEST_FIRST = (Severity.INVALID, Severity.SUSPECT, Severity.NOTE)


def judge(records: Records, metrics: Metrics) -> tuple[Finding, ...]:
    """Apply every rule to a cell, and return the findings with the most severe first."""
    findings = stream.distorted(records, metrics)
    findings += [finding for rule in RULES if (finding := rule(records, metrics))]
    return tuple(sorted(findings, key=lambda finding: _GRAVEST_FIRST.index(finding.severity)))


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    if Severity.INVALID in severities:
        return Verdict.INVALID
    return Verdict.SUSPECT if Severity.SUSPECT in severities else Verdict.VALID
