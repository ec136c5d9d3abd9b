"""A percentile is confirmed only on enough requests, over long enough, in a sound cell."""

import numpy as np
import pytest
from msgspec.structs import replace

from harness.metrics.compute import distribution
from harness.metrics.evidence import Tally, excess_of, samples_needed
from harness.metrics.slo import check_slo, parse_slo
from harness.results.findings import Finding, Severity, Verdict
from harness.results.metrics import Failure
from harness.results.run import Cell

P99 = "ttft.p99=500ms"


def cell_of(count, slow=(), slo=P99, duration_s=75.0, **changes):
    """A cell whose requests wait 50 ms, or 1,500 ms if their places are in `slow`."""
    waits_ms = np.full(count, 50.0)
    waits_ms[list(slow)] = 1500
    (limit,) = parse_slo(slo).limits
    cell = Cell(
        engine="e",
        workload="w",
        concurrency=None,
        rate=count / duration_s,
        repeat=0,
        verdict=Verdict.VALID,
        requests_ok=count,
        duration_s=duration_s,
        ttft_ms=distribution(waits_ms),
        over_limit={str(limit): excess_of(waits_ms > limit.limit_ms)},
    )
    return replace(cell, **changes)


def found(code, severity=Severity.SUSPECT):
    return (Finding(code=code, severity=severity, message="Odd."),)


def test_the_bound_gives_the_sample_sizes_of_the_standard_tables():
    assert [samples_needed(share) for share in (0.01, 0.1, 0.5)] == [299, 29, 5]
    for over, count in enumerate((299, 473, 628, 773)):  # Wilks's, for 99% at 95% confidence.
        assert Tally(over, count).is_surely_under(0.01)
        assert not Tally(over, count - 1).is_surely_under(0.01)
    assert Tally(9_000, 1_000_000).is_surely_under(0.01)
    assert Tally(4, 100).is_surely_over(0.01) and not Tally(3, 100).is_surely_over(0.01)


@pytest.mark.parametrize(
    ("cell", "status", "reason"),
    [
        (cell_of(299), "met", "met"),
        (cell_of(298), "unknown", "A p99 needs 299 requests, and there were 298."),
        (cell_of(400, [7]), "unknown", "too close to its limit"),
        (cell_of(500, [7]), "met", "met"),
        (cell_of(500, [7], over_limit={}), "unknown", "too close to its limit"),
        (cell_of(9_000, duration_s=15), "unknown", "lasted 15 s, and needs over 60 s"),
        (cell_of(9_000, range(0, 9_000, 200)), "met", "met"),
        (cell_of(9_000, range(45)), "unknown", "too close"),  # As many, but in one stall.
        (cell_of(30, [7]), "missed", "over 500 ms"),
        (cell_of(999, findings=found("cpu_contention")), "unknown", "suspect. Odd."),
        (cell_of(30, [7], findings=found("send_lag")), "unknown", "suspect. Odd."),
        (cell_of(999, findings=found("server_paused")), "unknown", "suspect. Odd."),
        (cell_of(30, [7], findings=found("server_paused")), "missed", "over 500 ms"),
    ],
)
def test_a_p99_is_met_only_with_evidence(cell, status, reason):
    check = check_slo(parse_slo(P99), cell)
    assert (check.status, reason in check.reason) == (status, True)


@pytest.mark.parametrize(
    ("failed", "severity", "status"),
    [(1, Severity.SUSPECT, "unknown"), (50, Severity.INVALID, "missed")],
)
def test_a_few_failures_confirm_nothing_and_many_miss(failed, severity, status):
    failures = (Failure(cause="HTTP 429", count=failed, sample=""),)
    findings = found("failed_requests", severity)
    cell = cell_of(999, requests_failed=failed, failures=failures, findings=findings)
    assert check_slo(parse_slo(P99), cell).status == status


@pytest.mark.parametrize(
    ("slo", "count", "slow", "met"),
    [
        ("ttft.p90=500ms", 29, [], True),
        ("ttft.p90=500ms", 28, [], False),
        ("ttft.max=500ms", 100, [], False),
        ("ttft.max=500ms", 299, [], True),
        ("ttft.mean=70ms", 100, [], False),
        ("ttft.mean=70ms", 300, [0, 100, 200], False),
        ("ttft.mean=90ms", 300, [0, 100, 200], True),
    ],
)
def test_each_statistic_needs_its_own_evidence(slo, count, slow, met):
    assert check_slo(parse_slo(slo), cell_of(count, slow, slo)).met == met
