"""A figure that a finding spoils decides nothing, and a report marks it."""

from harness.gate.decide import decide
from harness.gate.decision import Outcome
from harness.gate.options import GateRules
from harness.results.findings import Finding, Severity
from harness.results.metrics import Distribution
from reports.document import words_of
from reports.views.bench import columns
from reports.views.bench.grid import grid_of
from reports.views.bench.tables import figure_entry
from tests.harness.gate.speeds import STEADY, cells, side


def marked(severity, p50=50.0):
    finding = Finding(code="c", severity=severity, message="Buffered.", figures=("ttft_ms",))
    return cells(
        STEADY, findings=(finding,), ttft_ms=Distribution(mean=p50, p50=p50), requests_ok=1
    )


def test_the_gate_refuses_a_spoiled_figure_and_still_judges_the_others():
    rules = GateRules(metrics=("output_tokens_per_s", "ttft_ms.p50"), floors={"ttft_ms.p50": 99})
    sound = side(marked(Severity.NOTE))
    assert decide([(sound, sound)], rules).outcome is Outcome.PASS
    for spoiled in (marked(Severity.SUSPECT), marked(Severity.NOTE, p50=None)):
        checks = decide([(sound, side(spoiled))], rules).checks
        latency = [check for check in checks if check.subject.startswith("ttft")]
        assert all(check.outcome is Outcome.PASS for check in checks if check not in latency)
        assert [(check.outcome, "Buffered." in check.reason) for check in latency] == [
            (Outcome.NOT_COMPARABLE, True)
        ] * 3


def test_a_table_marks_every_statistic_of_a_marked_figure():
    (point,) = grid_of(side(marked(Severity.SUSPECT)).results).points
    assert words_of(figure_entry(point, columns.TTFT_P50)).startswith("†")
