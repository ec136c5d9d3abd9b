"""One function decides whether an SLO was met, and no command takes unknown for a yes."""

import pytest
from msgspec.structs import replace

from harness import capacity as capacity
from harness.metrics.slo import SloStatus, parse_slo, screen_slo
from harness.results.findings import Finding, Severity, Verdict
from harness.results.metrics import Distribution, Excess
from harness.results.run import Cell
from harness.run.slo_trials import is_promising
from harness.tune.objective import parse_objective

SLO = parse_slo("ttft.p99=100ms,tpot.p99=50ms")
SOUND = Cell(
    engine="e",
    workload="w",
    concurrency=None,
    rate=1.0,
    repeat=0,
    verdict=Verdict.VALID,
    requests_ok=10,
    requests_per_s=1.0,
    output_tokens=100,
    ttft_ms=Distribution(count=10, p99=80.0),
    tpot_ms=Distribution(count=10, p99=20.0),
)


def finding(code, severity=Severity.SUSPECT, *figures):
    return (Finding(code=code, severity=severity, message="Buffered.", figures=figures),)


BEHIND_A_GATEWAY = replace(
    SOUND, tpot_ms=Distribution(), findings=finding("single_burst", Severity.NOTE, "tpot_ms")
)
SLOW = Distribution(count=10, p99=150.0)


@pytest.mark.parametrize(
    ("cell", "status", "reason"),
    [
        (SOUND, "met", "met"),
        (replace(SOUND, ttft_ms=SLOW), "missed", "ttft.p99 was 150.0 ms, over 100 ms"),
        (BEHIND_A_GATEWAY, "unknown", "tpot.p99 is not known. Buffered."),
        (replace(BEHIND_A_GATEWAY, ttft_ms=SLOW), "missed", "ttft.p99 was 150.0 ms, over 100 ms"),
        (replace(SOUND, tpot_ms=Distribution()), "unknown", "tpot.p99 was not measured."),
        (replace(SOUND, tpot_ms=Distribution(), output_tokens=10), "met", "met"),
        (replace(SOUND, findings=finding("c", Severity.NOTE, "tpot_ms.p99")), "met", "met"),
        (replace(SOUND, findings=finding("c", Severity.INVALID)), "unknown", "Buffered."),
        (replace(SOUND, findings=finding("queue_growing")), "missed", "the queue kept growing"),
    ],
)
def test_an_slo_is_met_missed_or_unknown(cell, status, reason):
    check = screen_slo(SLO, cell)
    assert (check.status, check.reason) == (SloStatus(status), reason)


def test_a_hidden_figure_does_not_matter_to_an_slo_on_another():
    assert screen_slo(parse_slo("ttft=100ms"), BEHIND_A_GATEWAY).met


def test_tune_does_not_let_a_setting_win_on_a_hidden_figure():
    objective = parse_objective("throughput", SLO)
    assert objective.slo_objection(SOUND) is None
    assert "not known to meet" in objective.slo_objection(BEHIND_A_GATEWAY)


def test_no_search_tries_to_confirm_a_hidden_figure():
    sound = replace(SOUND, over_limit={str(limit): Excess(over=0) for limit in SLO.limits})
    hidden = replace(BEHIND_A_GATEWAY, over_limit=sound.over_limit)
    assert is_promising(SLO, sound, 1000) and not is_promising(SLO, hidden, 1000)
