"""What a run's report says."""

import subprocess

import pytest
from msgspec.structs import replace

from harness.results.engines import Agreement
from harness.results.findings import Diagnosis, Finding, Severity, Verdict
from harness.results.run import Addition, Capacity, Cell, Command, Probe
from harness.results.telemetry import Telemetry
from reports.charts.chart import Lines
from reports.document import charts_in
from reports.render import markdown, terminal
from reports.views.bench.setup import shell_line
from reports.views.report import run_document
from tests.reports.samples import (
    INVALID,
    cell,
    engine,
    full_run,
    observed,
    profile,
    repeats,
    results,
    steady,
    tenant,
)


def shown(run):
    """The report with single spaces, so that a test can quote a row."""
    lines = terminal.render(run_document(run)).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines)


def sweep(speeds):
    """A run of steady repeats, from the speeds of engines a, b and c at each concurrency."""
    sides = ((e, n, s) for n, each in speeds.items() for e, s in zip("abc", each, strict=False))
    return results([c for side in sides for c in steady(*side)], environment={"alternated": True})


def test_the_answer_names_the_fastest_and_its_margin():
    run = sweep({1: (100, 50), 8: (600, 200)})
    assert "a is fastest at every load: 600 output tok/s at 8 streams, 3.00× b." in shown(run)


def test_a_tie_between_others_is_not_told_as_the_winners_own():
    speeds = {1: (50, 100, 101), 4: (200, 201, 100), 8: (600, 300, 200)}
    run = sweep(speeds)
    assert "a leads at 8 streams; b and c tie at 1 stream; it is a tie within 5% at 4" in shown(run)


def test_the_answer_says_where_each_engine_leads():
    speeds = {1: (100, 50), 4: (200, 201), 8: (300, 600), 16: (300, 900)}
    run = sweep(speeds)
    assert "a leads at 1 stream; b leads at 8 and 16 streams; it is a tie within 5% at 4" in shown(
        run
    )


def test_one_engine_is_set_against_its_own_lightest_load():
    run = results([cell("a", 1, 100), cell("a", 8, 650), cell("a", 64, 500)])
    assert "a peaks at 650 output tok/s at 8 streams, 6.50× its speed at 1 stream." in shown(run)


def test_under_a_fixed_rate_the_answer_is_the_wait():
    run = results(steady("slow", None, 100, rate=2.0) + steady("quick", None, 400, rate=2.0))
    assert "at 2 req/s, with a median TTFT of 180 ms, against 720 ms for slow." in shown(run)


def test_an_interval_is_students():
    # The standard error is 10 ÷ √3, and the t table gives 4.303 for two degrees of freedom.
    assert "8 100 ± 25 150" in shown(results(repeats("a", 8, [90, 100, 110])))


@pytest.mark.parametrize(
    ("ours", "theirs", "sentence", "word"),
    [
        ((109, 110, 111), (99, 100, 101), "a is fastest: 110 output tok/s", None),
        ((103.0, 103.1, 103.2), (100.0, 100.1, 100.2), "A tie within 5%: a gives", "tie"),
        ((90, 110, 130), (80, 100, 120), "Undecided: a gives 110", "undecided"),
        ((1040, 848), (480, 526), "Undecided: a gives 944", "undecided"),
        ((900,), (100,), "One repeat decides nothing. Run with --repeats 3.", "undecided"),
    ],
)
def test_the_sentence_and_the_table_tell_a_lead_from_a_tie_and_from_too_little_evidence(
    ours, theirs, sentence, word
):
    text = shown(results(repeats("a", 8, ours) + repeats("b", 8, theirs)))
    assert sentence in text
    (row,) = [line for line in text.splitlines() if line.startswith("b ")][:1]
    assert [each for each in ("tie", "undecided") if each in row] == ([word] if word else [])


def test_repeats_that_ran_back_to_back_are_paired_so_drift_cancels():
    cells = repeats("a", 8, [120, 241, 359]) + repeats("b", 8, [100, 200, 300])
    assert "a is fastest" in shown(results(cells, environment={"alternated": True}))
    assert "Undecided: a gives" in shown(results(cells))


def test_an_invalid_cell_is_marked_and_enters_no_ratio_answer_or_chart():
    cells = [cell("a", 1, 100), cell("b", 1, 50), cell("a", 8, 300), cell("b", 8, 9000, **INVALID)]
    text = shown(results(cells))
    assert "8 300 9,000 ✗ –" in text
    assert "b ✗" in text
    assert "a gives 100 output tok/s at 1 stream, 2.00× b" in text
    assert "✗ b at 8 streams is invalid. The server delivered 50%" in text
    panels = [p for chart in charts_in(run_document(results(cells)).blocks) for p in chart.panels]
    drawn = [y for p in panels if isinstance(p, Lines) for line in p.lines for y in line.y]
    assert max(drawn) == 300


def test_an_invalid_repeat_is_left_out_of_the_mean():
    text = shown(results([*repeats("a", 8, [100, 100]), cell("a", 8, 9000, 2, **INVALID)]))
    assert "8 100 ± 0 !" in text
    assert "is invalid in 1 of 3 repeats" in text


def test_an_engine_with_other_answers_cannot_win():
    check = Agreement(
        engine="wrong",
        reference="a",
        agrees=False,
        matching_share=0.0,
        logprob_gap=5.0,
        message="They part at once.",
    )
    text = shown(results([cell("a", 8, 100), cell("wrong", 8, 900)], agreement=(check,)))
    assert "wrong gives different answers from a, so it is not ranked." in text
    assert "a gives 100 output tok/s" in text


def test_an_engine_that_never_started_shows_its_log_and_no_zeros():
    failed = Cell(engine="b", workload="fixed", concurrency=8, rate=None, repeat=0, **INVALID)
    engines = [engine("a"), engine("b", error="It exited with code 1.\nout of memory")]
    text = shown(results([cell("a", 8, 100), failed], engines))
    assert "b – ✗ – –" in text
    assert "b: It exited with code 1.\n\nout of memory" in text


def test_a_note_marks_its_figure_and_not_the_cell():
    note = Finding(code="few", severity=Severity.NOTE, message="Few.", figures=("ttft_ms.p99",))
    text = shown(results([cell("a", 1, 100, findings=(note,))]))
    assert "1 90.0 †270 10.0 30.0" in text
    assert "Every cell is valid." in text


def test_a_finding_that_many_cells_share_is_given_once():
    finding = Finding(code="busy", severity=Severity.SUSPECT, message="The CPU was busy.")
    suspect = {"verdict": Verdict.SUSPECT, "findings": (finding,)}
    text = shown(results([c for n in (1, 8, 64) for c in repeats("a", n, [9, 10], **suspect)]))
    assert text.count("The CPU was busy.") == 1
    assert "6 of 6 cells are suspect (!)" in text
    assert "! a at every load is suspect." in text


def test_the_engines_counters_become_shares():
    text = shown(results([cell("a", 8, 100, **observed(8, 100))]))
    assert "KV pool in use KV wasted blocks saved preemptions experts touched" in text
    assert "8 30% 10% 40% 7 25.0" in text


def test_missing_telemetry_is_explained():
    telemetry = Telemetry(unavailable={"gpu": "No driver.", "server": "No driver."})
    text = shown(results([cell("a", 8, 100, telemetry=telemetry)]))
    assert "Not measured: gpu and server.\nNo driver." in text


def test_what_was_not_measured_has_no_column():
    text = shown(results([cell("a", 8, 100)]))
    assert "Utilisation" not in text
    assert "ceiling" not in text


def test_of_many_tenants_those_that_waited_longest_are_shown():
    tenants = tuple(tenant(f"tenant-{n:02}", 10 * n + 10) for n in range(40))
    text = shown(results([cell("a", 8, 100, tenants=tenants, fairness=0.5)]))
    assert "tenant-39 50.0 400 1,600" in text
    assert "tenant-00" not in text


def test_capacity_gives_the_bracket_and_every_probe():
    probes = (
        Probe(rate=4, passed=True, reason="Met."),
        Probe(rate=8, passed=False, reason="Slow."),
    )
    search = Capacity(engine="a", rate=4.0, failed_rate=8.0, slo="ttft.p99=1s", probes=probes)
    text = shown(results([], made_by=Command.CAPACITY, capacity=(search,)))
    assert "Within ttft.p99=1s, a may sustain 4.00 req/s (unconfirmed)." in text
    assert "a – 4.00 8.00" in text
    assert "8.00 failed Slow." in text


@pytest.mark.parametrize(("tokens", "row"), [(100, "idle 0 100"), (None, "idle 0 10.0")])
def test_profiles_stand_side_by_side_with_their_idle_time(tokens, row):
    assert row in shown(results([], profiles=(profile("a", 0), profile("b", 10_000, tokens))))


def test_an_engine_with_a_model_of_its_own_is_pointed_out():
    run = results([cell("a", 8, 100), cell("b", 8, 100)], [engine("a"), engine("b", model="q4")])
    assert "The engines differ in model: synthetic:tiny for a; q4 for b." in shown(run)


def test_a_remote_server_is_not_credited_with_the_local_gpu():
    remote = engine("a", command=(), url="http://127.0.0.1:9")
    assert "Some GPU" in shown(results([cell("a", 8, 100)]))
    assert "Some GPU" not in shown(results([cell("a", 8, 100)], [remote]))


def test_markdown_ends_with_the_command_that_reproduces_the_run():
    last = markdown.render(run_document(full_run())).rpartition("\n## ")[2]
    assert last.startswith("Reproduce")
    assert "tokendyno bench --engine 'static=ref --batching static'" in last


def test_a_recorded_command_reads_back_in_a_shell():
    line = shell_line(["printf", "%s|", "~/a b", "$TOKENDYNO_CACHE/m", "$(id); x"])
    folders = {"HOME": "/h", "TOKENDYNO_CACHE": "/c"}
    assert subprocess.check_output(line, shell=True, env=folders) == b"/h/a b|/c/m|$(id); x|"


def test_a_run_with_no_cells_says_so():
    assert "no finished cell" in shown(replace(full_run(), cells=(), profiles=()))


def test_a_handicapped_build_is_named_before_it_is_called_slower():
    cells = steady("ref", 8, 900) + steady("llamacpp", 8, 100)
    engines = [engine("ref"), engine("llamacpp", handicaps=("This build lacks AVX.",))]
    text = shown(results(cells, engines))
    assert text.index("llamacpp: This build lacks AVX.") < text.index("ref is fastest")


def test_a_run_with_no_figures_has_no_table_of_dashes():
    failed = Cell(
        engine="ref", workload="fixed", concurrency=8, rate=None, repeat=0, verdict=Verdict.INVALID
    )
    text = shown(results([failed], [engine("ref", error="ref exited with code 3.")]))
    assert "Throughput" not in text
    assert "ref exited with code 3." in text and "ref: ref" not in text


def test_a_lead_must_be_over_every_rival_and_not_only_the_runner_up():
    cells = [*steady("a", 8, 1000), *steady("b", 8, 800), *repeats("c", 8, (400, 1100, 700))]
    text = shown(results(cells))
    assert "Undecided: a gives 1,000 output tok/s at 8 streams, 1.25× b and 1.48× c (und" in text
    assert "The repeats vary too much to decide. Run with --repeats" in text


@pytest.mark.parametrize(
    ("bound", "message", "advice", "held"),
    [
        ("batch_limit", "Bound.", "Raise --max-num-seqs.", True),
        ("kv_capacity", "Bound.", "Raise --max-total-tokens.", True),
        ("front_end", "Bound.", "Try 'sglang --tokenizer-worker-num 4'.", True),
        ("host", "Bound.", "Give it CUDA graphs with --cuda-graph-max-bs-decode.", True),
        ("front_end", "Its front end has little to spare.", "Try --api-server-count 4.", False),
        ("compute", "Bound.", "Try --quantization fp8.", False),
    ],
)
@pytest.mark.parametrize("fields", [{}, {"goodput_per_s": 1.0}])
def test_a_win_over_a_rival_that_a_setting_held_back_is_no_plain_win(
    bound, message, advice, held, fields
):
    limit = Diagnosis(bound=bound, message=message, advice=advice)
    ours = steady("a", 8, 300, **{key: 3 * value for key, value in fields.items()})
    run = results(ours + steady("b", 8, 100, diagnosis=(limit,), **fields))
    headline = run_document(run).summary.answer[0].text
    assert (advice in headline) == ("a rival was held back" in headline) == held
    assert ("fastest" in headline or "has the most" in headline) != held


@pytest.mark.parametrize("recurs", [False, True])
def test_a_retake_stands_in_for_a_stalled_repeat_unless_it_stalls_too(recurs):
    stall = Finding(code="server_paused", severity=Severity.SUSPECT, message="It fell silent.")
    stalled = {"verdict": Verdict.SUSPECT, "findings": (stall,)}
    again = cell(
        "a", 8, 70 if recurs else 100, 2, added_for=Addition.STALL, **stalled if recurs else {}
    )
    text = shown(results([cell("a", 8, 70, **stalled), cell("a", 8, 100, 1), again]))
    assert (
        f"a gives {'80.0' if recurs else '100'} output tok/s" in text and "It fell silent." in text
    )
    assert ("The stall recurred" in text) == recurs
    assert ("stalled in repeat 1, and not when it was measured again" in text) != recurs


def test_the_subtitle_has_the_precision_that_the_engines_ran_in():
    run = results([cell("a", 8, 100)], [engine("a", settings={"dtype": "fp8"})])
    assert run_document(run).subtitle.startswith("fp8 · ")


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("Intel(R) Xeon(R) Processor @ 2.60GHz", "Intel Xeon @ 2.60GHz"),
        ("Intel(R) Core(TM) i7-9750H CPU @ 2.60GHz", "Intel Core i7-9750H @ 2.60GHz"),
        ("Apple M3", "Apple M3"),
    ],
)
def test_a_processor_is_named_without_its_trademarks(name, short):
    run = results([cell("a", 1, 100)], environment={"cpu": name, "gpus": ()})
    assert f"{short}, 16 cores" in shown(run)
