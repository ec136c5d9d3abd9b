"""What `bench` measures beyond its plan, and that it finds no leads by luck."""

import pytest
from msgspec.structs import replace

from benchmarks.false_leads import shares
from harness.metrics.standing import Standing
from harness.plan.reading import make_plan
from harness.results.findings import Finding, Severity, Verdict
from harness.results.folder import load_results
from harness.results.run import Addition
from harness.run import cells as run_cells
from harness.run.extra_cells import needs_retake, undecided_loads
from tests.harness.run.runs import bench, started_mock
from tests.reports.samples import cell, repeats, steady

STALL = Finding(code="server_paused", severity=Severity.SUSPECT, message="It fell silent.")
STALLED = {"verdict": Verdict.SUSPECT, "findings": (STALL,)}


def noisy(load, seconds):
    ours = repeats("a", load, [80, 100, 130], duration_s=seconds)
    return ours + steady("b", load, 100, duration_s=seconds)


def chosen(cells):
    return {at.concurrency: who for at, who in undecided_loads(cells, 3, paired=True).items()}


def test_only_the_contenders_at_an_undecided_load_are_repeated():
    decided = steady("a", 8, 200) + steady("b", 8, 100) + steady("a", 4, 100) + steady("b", 4, 101)
    assert chosen([*noisy(1, 2), *steady("c", 1, 10), *decided]) == {1: ["a", "b"]}


def test_extra_repeats_are_bounded_in_time_but_a_single_load_always_gets_them():
    assert list(chosen(noisy(1, 2) + noisy(4, 4) + noisy(16, 6))) == [1]
    assert list(chosen(noisy(1, 60) + noisy(4, 61) + noisy(16, 62))) == [16]
    assert list(chosen(noisy(8, 600))) == [8]


def test_at_a_set_rate_the_wait_decides_and_not_the_throughput():
    slow = [replace(each, output_tokens_per_s=100) for each in noisy(None, 1)]
    assert undecided_loads([replace(each, rate=2.0) for each in slow], 3, paired=True)


def test_a_stall_is_measured_again_only_once():
    cells = [cell("a", 8, 80, **STALLED), cell("a", 8, 100, 1)]
    assert needs_retake(cells) and not needs_retake(cells[1:])
    assert not needs_retake([*cells, cell("a", 8, 80, 2, added_for=Addition.STALL, **STALLED)])


def test_the_second_look_decides_more_and_keeps_false_leads_under_five_percent():
    same = shares(1.0, 0.3, extends=True, runs=1_500)
    assert same[Standing.LEAD] + same[Standing.BEHIND] < 0.05
    once, twice = (shares(1.25, 0.05, extends, 300)[Standing.LEAD] for extends in (False, True))
    assert twice > once + 0.1


@pytest.mark.parametrize(
    ("stored", "flags", "extra"),
    [
        ("seed = 1", {}, 3),
        ("seed = 1", {"repeats": 3}, 0),
        ("repeats = 3", {}, 0),
        ("repeats = 3\nextra_repeats = 3", {}, 3),
        ("repeats = 3\nextra_repeats = 3", {"repeats": 5}, 0),
    ],
)
def test_stated_repeats_get_no_extra_ones(stored, flags, extra, tmp_path):
    (tmp_path / "given.toml").write_text(stored)
    plan = make_plan(tmp_path / "given.toml", flags | {"engines": ["http://127.0.0.1:9"]})
    assert plan.extra_repeats == extra


def test_a_run_adds_its_extra_cells_once_even_if_it_is_interrupted(tmp_path, monkeypatch):
    def scripted(blank, *_):
        speed = 100 if blank.engine == "b" else (80, 100, 130)[blank.repeat % 3]
        stall = STALLED if (blank.engine, blank.repeat) == ("b", 1) else {}
        return replace(blank, output_tokens_per_s=speed, duration_s=1.0, **stall), ()

    def interrupt(progress):
        if progress.cells_done == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(run_cells, "assess", scripted)
    engines = [started_mock("a"), started_mock("b")]
    with pytest.raises(KeyboardInterrupt):
        bench(tmp_path, engines, interrupt, repeats=None)
    assert load_results(tmp_path).shortfall == "4 of 13 cells are missing"
    done = bench(tmp_path, engines, resume=True, repeats=None)
    added = sorted((c.engine, c.repeat, c.added_for) for c in done.cells if c.added_for)
    assert added == [*((e, n, "undecided") for e in "ab" for n in (3, 4, 5)), ("b", 6, "stall")]
    assert done.complete and len(done.cells) == done.planned_cells == 13
    assert bench(tmp_path, engines, resume=True, repeats=None).cells == done.cells
