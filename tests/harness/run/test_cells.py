"""A cell's assessment follows from its records and circumstances alone."""

from harness.metrics.slo import parse_slo
from harness.results.findings import Verdict
from harness.results.run import Cell
from harness.run import cells as module
from harness.run.cells import Circumstances, assess
from tests.harness.metrics.made_records import records_of, request

BLANK = Cell(engine="e", workload="w", concurrency=1, rate=None, repeat=0, verdict=Verdict.VALID)
RECORDS = records_of([request(0, 100, [100] * 4, cached_tokens=1)])


def codes(**known):
    cell, _ = assess(BLANK, RECORDS, None, Circumstances(**known))
    return cell.verdict, {each.code for each in cell.findings if each.severity != "note"}


def test_the_same_records_give_the_same_cell():
    known = Circumstances(slo=parse_slo("ttft=1s"))
    first, second = (assess(BLANK, RECORDS, None, known) for _ in range(2))
    assert first == second
    assert (first.cell.key, first.cell.goodput_per_s, first.failures) == (BLANK.key, 2, ())


def test_circumstances_add_findings_and_the_verdict_follows():
    assert codes(random_prompts=True) == ("valid", set())
    assert codes(random_prompts=True, speculates=True) == ("suspect", {"speculation_on_random"})
    assert codes(cache_was_cold=False, sent_before=True) == ("suspect", {"cache_not_cleared"})


def test_a_bug_in_an_optional_part_leaves_the_figures(monkeypatch):
    monkeypatch.setattr(module, "diagnose", lambda *_: 1 / 0)
    cell, (failure,) = assess(BLANK, RECORDS, None, Circumstances())
    assert cell.output_tokens == 5
    assert failure.startswith("The diagnosis failed")
