"""The short form: what it holds, what it never hides, and that it fits a screen."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.gate.decision import Check, Decision, Outcome
from harness.metrics import statistics
from harness.results.engines import Agreement, Fidelity
from harness.results.findings import Finding, Severity, Verdict
from harness.results.folder import load_results
from harness.results.metrics import Estimate
from harness.results.run import Capacity, Command, Point, Probe
from harness.results.telemetry import ProcessUse, Telemetry
from reports import formats
from reports.charts.chart import Chart
from reports.document import CELL_DEFINITION, Document, Table
from reports.render import markdown, terminal
from reports.render.screen import LINES, one_screen
from reports.views.compare import comparison_document
from reports.views.gate import gate_document
from reports.views.report import run_document
from tests.reports.samples import INVALID, cell, engine, full_run, profile, repeats, results, steady

PUBLISHED = sorted((Path(__file__).parents[3] / "docs/results").iterdir())
BUSY = Finding(code="busy", severity=Severity.SUSPECT, message="The CPU was busy.")
SUSPECT = {"verdict": Verdict.SUSPECT, "findings": (BUSY,)}


def screen(document, width=100):
    return terminal.render(one_screen(document, width), width)


def brief(run):
    return " ".join(screen(run_document(run)).split())


def crowd():
    """Twelve engines at six loads on five workloads."""
    return full_run([f"engine-{n}" for n in range(12)], (1, 2, 4, 8, 16, 32), "abcde")


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_every_published_run_fits_a_screen(folder):
    document = run_document(run := load_results(folder), folder)
    tables = 2 if run.recommendation else 1  # Its latencies, and then its runners-up.
    for width in (100, 80):
        text = screen(document, width)
        assert text.count("\n") <= LINES + 2 * (width < 100)
        assert len(re.findall("^─+$", text, re.MULTILINE)) == tables
        assert "--full adds " in text
        # A recommendation's next step needs recommended.toml, which is not published.
        assert ("# Next: " in text) == (run.recommendation is None)


def test_a_verify_of_four_engines_shows_each_outcome_and_explains_the_worst():
    folder = next(each for each in PUBLISHED if each.name == "verify-gpu")
    text = screen(run_document(run := load_results(folder), folder), 80)
    assert len(run.verification) == 4
    for each in run.verification:
        assert re.search(rf"^{each.engine} +{each.outcome} ", text, re.MULTILINE)
        assert each.outcome == "pass" or f"{each.engine} is unknown" in text


def test_it_says_how_many_rows_it_left_out():
    (table,) = [b for b in one_screen(run_document(crowd())).blocks if isinstance(b, Table)]
    assert f"--full adds {12 * 6 * 5 - len(table.rows)} more rows" in brief(crowd())


def test_what_went_wrong_is_never_left_out():
    run = crowd()
    cells = [
        replace(c, **INVALID)
        if (c.engine, c.workload, c.concurrency) == ("engine-9", "e", 2)
        else c
        for c in run.cells
    ]
    dead = [engine(f"dead-{n}", error=f"It exited with code {n}.\nout of memory") for n in range(5)]
    wrong = Agreement(
        engine="engine-11",
        reference="engine-0",
        agrees=False,
        matching_share=0.0,
        logprob_gap=5.0,
        message="They part at once.",
    )
    run = replace(
        run,
        cells=tuple(cells),
        complete=False,
        agreement=(wrong,),
        environment=replace(run.environment, engines=(*run.environment.engines, *dead)),
    )
    text = brief(run)
    assert "This run is incomplete" in text and "fastest" not in text
    assert "engine-11 gives different answers from engine-0" in text
    assert "engine-9 at 2 streams on e is invalid. The server delivered 50%" in text
    assert "dead-0: It exited with code 0. out of memory" in text
    assert "dead-2, dead-3 and dead-4 failed too" in text
    assert "dead-4" in " ".join(screen(comparison_document({"a": crowd(), "b": run})).split())


def test_with_an_slo_the_engine_with_most_goodput_wins_at_its_own_best_load():
    goodputs = {("fast", 8): 2.0, ("fast", 64): 0.0, ("even", 8): 3.0, ("even", 64): 6.0}
    speeds = {"fast": 900, "even": 500}
    run = results(
        [
            c
            for (e, n), good in goodputs.items()
            for c in steady(e, n, speeds[e], goodput_per_s=good)
        ]
    )
    text = brief(run)
    sentence = "even has the most goodput: 6.00 req/s within the SLO at 64 streams, 3.00× fast at 8"
    assert sentence in text and sentence in markdown.render(run_document(run))
    assert "64 even 6.00 ± 0.00 500 ± 12" in text and "fast 0 ± 0 0.000 900" in text


def test_a_repeat_with_no_goodput_counts():
    cells = [cell("a", 8, 100, n, goodput_per_s=good) for n, good in enumerate([0, 0, 9])]
    text = brief(results([*cells, *steady("b", 8, 100, goodput_per_s=6.0)]))
    assert "b serves 6.00 req/s within the SLO at 8 streams, 2.00× a (undecided)" in text


def test_where_nothing_met_the_slo_that_comes_first():
    run = results([*steady("a", 8, 200, goodput_per_s=0), *steady("b", 8, 100, goodput_per_s=0)])
    assert "No request met the SLO. a is fastest" in brief(run)


def test_fidelity_and_memory_stand_beside_speed():
    process = ProcessUse(name="p", cpu_cores=1, busiest_thread_cores=1, memory_bytes=int(1.5e9))
    cells = [*steady("q4", 8, 200, telemetry=Telemetry(processes=(process,))), *steady("f", 8, 100)]
    kl, same = Estimate(0.079), Estimate(0.87)
    found = Fidelity(engine="q4", reference="f", kl=kl, top1_share=same, tokens=9)
    unlike = [engine("q4", settings={"dtype": "Q4_0"}), engine("f")]
    assert "q4 200 ± 5 0.079 87% 1.50 GB" in brief(results(cells, unlike, fidelity=(found,)))
    alike = results(cells, fidelity=(found,))
    assert "q4 200 ± 5 1.50 GB" in brief(alike)
    whole = markdown.render(run_document(alike))
    assert whole.index("## Throughput") < whole.index("## Speed, memory and fidelity")


def test_suspect_figures_name_no_winner():
    cells = [*steady("a", 1, 200, **SUSPECT), *steady("b", 1, 100, **SUSPECT)]
    text = brief(results(cells))
    assert "No winner is named, because the figures are suspect (!): a gives 200" in text
    assert "! Suspect: the figure may mislead." in text and "The CPU was busy." in text
    text = brief(results([*cells, *steady("a", 8, 300), *steady("b", 8, 600)]))
    assert "b leads at 8 streams; the figures are suspect (!) at 1 stream." in text


def test_every_workload_has_its_answer_and_a_row_on_the_screen_and_in_the_digest():
    run = full_run([f"engine-{n}" for n in range(5)], (1, 8, 64), ["w1", "w2", "w3", "w4"])
    document = run_document(run)
    (table,) = [b for b in one_screen(document).blocks if isinstance(b, Table)]
    assert [row[0] for row in table.rows if row[0]] == ["w1", "w2", "w3", "w4"]
    digest = json.loads(formats.run_exports(document, run, summary=True)["json"]())
    assert [text[:2] for text in digest["answer"][:4]] == ["w1", "w2", "w3", "w4"]
    assert all(text in brief(run) for text in digest["answer"])
    assert [row["standing"] for row in digest["rows"][:2]] == ["lead", "behind"]


@pytest.mark.parametrize("name", ["results.json", "copy.json"])
def test_next_suggests_making_the_page_only_where_there_is_none(name, tmp_path):
    (tmp_path / name).touch()
    command = run_document(full_run(), tmp_path / name).summary.next_step.command
    assert ("--output report.html" in command) == (name == "copy.json")


def test_each_kind_of_engine_is_quoted_at_its_best():
    sides = {"a": ("x", 1000), "b": ("y", 800), "good": ("z", 200), "bad": ("z", 80)}
    cells = [c for label, (_, speed) in sides.items() for c in steady(label, 8, speed)]
    run = results(cells, [engine(label, kind=kind) for label, (kind, _) in sides.items()])
    assert "1,000 output tok/s at 8 streams, 1.25× b and 5.00× good." in brief(run)


def test_an_interval_stops_at_zero_and_says_how_many_repeats_would_do():
    # The standard error is 10, and the t table gives 12.706 for one degree of freedom.
    assert "20.0 (0–147.1)" in brief(results(repeats("a", 8, [10, 30])))
    assert statistics.mean([10, 30]).low == 0
    # With a deviation of 15%, t × 15 ÷ √n is 10.08 for 11 repeats, and 9.53 for 12.
    assert "Run with --repeats 12." in brief(results(repeats("a", 8, [85, 100, 115])))


@pytest.mark.parametrize("figure", ["output_tokens_per_s", "total_tokens_per_s"])
def test_a_mark_is_explained_under_each_table_that_has_it(figure):
    note = Finding(code="cached", severity=Severity.NOTE, message="Cached.", figures=(figure,))
    cells = [cell(label, load, 100, findings=(note,)) for label in "ab" for load in (1, 8)]
    for run in (results(cells), results(cells[:2])):
        tables = [block for block in run_document(run).blocks if isinstance(block, Table)]
        (marked,) = [table for table in tables if "†" in repr(table.rows)]
        assert marked.footer.count("†") == 1 and marked.footer.endswith("Cached.")
        assert marked.footer in formats.render(Document("", [marked]), {}, "html")


def test_the_chart_comes_before_its_table():
    kinds = [type(block) for block in run_document(full_run()).blocks]
    assert kinds.index(Chart) < kinds.index(Table)


@pytest.mark.parametrize(("rate", "doubted"), [(4.0, True), (8.0, False)])
def test_a_capacity_is_doubted_only_for_a_probe_that_passed(rate, doubted):
    probes = (Probe(rate=4, passed=True, reason=""), Probe(rate=8, passed=False, reason="Slow."))
    search = Capacity(engine="a", rate=4.0, failed_rate=8.0, slo="ttft.p99=1s", probes=probes)
    text = brief(
        results(
            [cell("a", None, 100, rate=rate, **SUSPECT)],
            made_by=Command.CAPACITY,
            capacity=(search,),
        )
    )
    assert ("Based on suspect figures (!), within" in text) == ("CPU was busy" in text) == doubted
    assert "a at 8.00 req/s: Slow." in text


def test_a_profile_names_the_largest_class():
    text = brief(results([], profiles=(profile("a", 0), profile("b", 30_000))))
    assert re.search(r"the most time goes to [\w ]+ for a \(60%\) and idle for b \(75%\)", text)


def test_a_gate_of_many_checks_shows_the_failed_one():
    def check(streams, outcome):
        figures = {"baseline": Estimate(9, 8, 10), "candidate": Estimate(9, 8, 10)}
        point, slowdown = Point("w", streams, None), Estimate(0, -0.1, 0.1)
        return Check(
            subject="m", outcome=outcome, reason="Why.", point=point, slowdown=slowdown, **figures
        )

    checks = [*(check(n, Outcome.PASS) for n in range(1, 60)), check(60, Outcome.FAIL)]
    text = screen(gate_document(Decision(checks=tuple(checks), margin=0.05), "", False))
    assert text.count("\n") <= LINES
    assert re.search(r"w · 60 streams .* fail\n", text) and "60 streams · m: Why." in text


def test_as_data_it_is_a_row_of_means_for_each_engine_and_load():
    cells = [*repeats("a", 8, [90, 100, 110]), cell("b", 8, 50, **INVALID)]
    run = results(cells, [engine("a"), engine("b"), engine("c", error="It died.\nlog")])
    document = run_document(run)
    exports = formats.run_exports(document, run, summary=True)
    rows = list(csv.DictReader(io.StringIO(exports["csv"]())))
    assert [(r["engine"], r["verdict"], r["output_tokens_per_s"], r["error"]) for r in rows] == [
        ("a", "valid", "100.0", ""),
        ("b", "invalid", "50.0", ""),
        ("c", "", "", "It died."),
    ]
    data = json.loads(exports["json"]())
    assert data["answer"][-1].startswith("a gives 100 output tok/s")
    assert len(data["rows"]) == 3 and len(data["alarms"]) == 2
    speeds = [json.loads(line)["output_throughput"] for line in exports["vllm"]().splitlines()]
    assert speeds == [100, 50]


@pytest.mark.parametrize("command", Command)
def test_a_command_that_stopped_before_its_answer_still_has_a_report(command):
    text = brief(results([cell("a", 8, 100)], made_by=command, complete=False))
    assert "This run is incomplete" in text and "No winner is named" in text


def test_a_cell_is_defined_once_wherever_the_word_is_used():
    run = results([cell("a", 8, 100, **SUSPECT)])
    assert brief(run).count(CELL_DEFINITION) == 1
    whole = terminal.render(run_document(run))
    assert whole.count(CELL_DEFINITION) == 1
    assert "1 of 1 cell is suspect" in whole.partition(CELL_DEFINITION)[0].splitlines()[-2]
