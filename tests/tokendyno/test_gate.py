import sys
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from msgspec.structs import replace

import tokendyno
from harness.answers.agreement import Answer, Answers, ChosenToken
from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from harness.results.folder import load_results, save_results
from harness.results.metrics import Distribution
from tests.harness.gate.speeds import NOISY, STEADY, cells, side

MOCK = f"openai {sys.executable} -m harness.mock --port {{port}} --ttft-ms 1"
SMALL = ["--input-len", "8", "--output-len", "4", "--concurrency", "2", "--requests", "2"]
SMALL += ["--workers", "1", "--no-telemetry"]


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("tokendyno.commands.running.write_report", lambda folder: folder)


def store(name, cells, token="right"):
    Path(name, "engines").mkdir(parents=True)
    save_results(Path(name), side(cells).results)
    if token:
        step = ChosenToken(token, {"other": -9.0, "right": -9.0, "wrong": -9.0} | {token: 0.0})
        for at, label in enumerate({cell.engine for cell in cells}):
            answers = Answers(engine=label, weights="w", answers=(Answer(token, (step,)),))
            Path(name, f"engines/{at}.answers.json").write_bytes(msgspec.json.encode(answers))
    return name


def test_a_slower_live_candidate_fails_and_says_so_in_every_form(cli, monkeypatch):
    summary = Path("summary.md")
    summary.write_text("An earlier step.\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    sides = ["--baseline", f"{MOCK} --itl-ms 1", "--candidate", f"{MOCK} --itl-ms 100"]
    ended = cli("gate", *sides, *SMALL, "--out", "run", "--junit", "out/gate.xml")

    assert ended.code == 1
    assert ended.out.startswith("Gate: fail") and "% slower" in ended.out
    assert summary.read_text().startswith("An earlier step.\n\n# Gate: fail")
    assert Path("run/gate.md").read_text().startswith("# Gate: fail")
    assert "<h1>Gate: fail" in Path("run/gate.html").read_text()
    suite = ElementTree.parse("out/gate.xml").find("testsuite")
    assert suite.get("tests") == "4" and suite.get("failures") != "0"
    order = [cell.engine[0] for cell in load_results("run").cells]
    assert {"".join(order[at : at + 4]) for at in range(0, len(order), 4)} <= {"bccb", "cbbc"}
    assert "mostly after its first token (TPOT)" in ended.out
    assert "margin 5%, 6 pairs" in ended.err


def test_a_budget_ends_even_a_slice_that_would_outlast_it(cli):
    with mock_server(Behaviour(ttft_ms=1, itl_ms=100)) as server:
        sides = ["--baseline", server.url, "--candidate", server.url, "--no-agreement"]
        hours = ["--output-len", 100_000, "--warmup", 0]
        ended = cli("gate", *sides, *SMALL, *hours, "--budget", "4s", "--out", "run")
    assert ended.code == 3 and "before any load had been compared" in " ".join(ended.out.split())


@pytest.mark.slow
def test_the_api_gates_two_live_servers(cli):
    flags = {"input_len": 8, "output_len": 2, "concurrency": 1, "requests": 1, "telemetry": False}
    with mock_server(Behaviour(ttft_ms=1)) as old, mock_server(Behaviour(ttft_ms=250)) as new:
        decision = tokendyno.gate(old.url, new.url, budget="2m", agreement=False, **flags)
    assert decision.outcome == "fail" and "(TTFT)" in decision.checks[0].breakdown.summary


def test_the_api_gates_two_stored_runs_as_the_command_does():
    run = Path(__file__).parent / "format-1"
    assert tokendyno.gate(run, run) == tokendyno.compare(run, run)
    with pytest.raises(tokendyno.UsageError, match="take no plan or load flags"):
        tokendyno.gate(run, run, concurrency=4)


def test_the_api_changes_a_guard(cli):
    old, new = (
        store("old", cells(STEADY)),
        store("new", cells(STEADY, ttft_ms=Distribution(mean=90))),
    )
    assert tokendyno.compare(old, new).outcome == "fail"
    assert tokendyno.gate(old, new, guards={"ttft": None}).outcome == "pass"


@pytest.mark.slow
def test_doubt_restarts_the_sides_and_a_gate_that_ran_out_goes_on_when_resumed(cli, monkeypatch):
    def stop_at(rounds):
        return lambda pacer, *_: next(
            (p for p, e in pacer.efforts.items() if e.rounds < rounds), None
        )

    monkeypatch.setattr("harness.gate.run.RESTART_AFTER_S", 0)
    monkeypatch.setattr("harness.gate.run.RESTART_AFTER_STARTS", 0)
    monkeypatch.setattr("harness.gate.run.Pacer.next_load", stop_at(4))
    words = ["gate", "--baseline", f"{MOCK} --itl-ms 1", "--candidate", f"{MOCK} --itl-ms 1"]
    Path("plan.toml").write_text("concurrency = [2]\nrequests_per_stream = 25\n")
    words += [
        "plan.toml",
        *SMALL[:4],
        *SMALL[8:],
        "--margin",
        "90%",
        "--no-agreement",
        "--out",
        "run",
    ]
    assert "these 2 starts of each side" in " ".join(cli(*words).out.split())
    before = load_results("run").cells

    monkeypatch.setattr("harness.gate.run.Pacer.next_load", stop_at(5))
    cli(*words, "--resume")
    after = load_results("run").cells
    assert (after[:16], len(after)) == (before, 20)
    assert all(cell.is_slice and cell.requests_ok <= 50 for cell in after)

    stored = ["--baseline", "run:baseline", "--candidate", f"{MOCK} --itl-ms 1", "--repeats", 3]
    assert cli("gate", *stored, "--margin", "90%", "--out", "again").code in (0, 3)


@pytest.mark.slow
def test_a_stated_load_is_sent_whole_though_the_budget_first_ran_out(cli, monkeypatch):
    with mock_server(Behaviour(ttft_ms=1, itl_ms=1)) as server:
        lax = ["--margin", "99%", "--no-agreement"]
        words = ["gate", "--baseline", server.url, "--candidate", server.url, *SMALL, *lax]
        words += ["--requests", 60, "--repeats", 3, "--out", "run"]
        with monkeypatch.context() as patch:
            patch.setattr("harness.gate.run.expected_s", lambda step, taken: 3600)
            short = cli(*words, "--budget", "10m")
        assert short.code == 3 and "would have taken about 2h" in " ".join(short.out.split())
        assert cli(*words, "--resume").code == 0
        live = ["--baseline", "run:baseline", "--candidate", server.url, "--repeats", 3, *lax]
        assert cli("gate", *live, "--out", "again").code in (0, 3)
    for run, sides in (("run", 2), ("again", 1)):
        whole = [cell for cell in load_results(run).cells if not cell.is_slice]
        assert [cell.requests_ok for cell in whole] == [60] * sides


@pytest.mark.slow
def test_a_live_candidate_is_sent_a_stored_baselines_own_work(cli):
    with mock_server(Behaviour(ttft_ms=300, itl_ms=60)) as server:
        flags = {"input_len": 8, "output_len": 4, "concurrency": 2, "requests": 2, "workers": 1}
        stored = tokendyno.run(engines=[f"old={server.url}"], telemetry=False, **flags)
        server.behave(Behaviour(ttft_ms=1, itl_ms=1))
        ended = cli("gate", "--baseline", stored.folder, "--candidate", server.url, "--out", "new")
    assert ended.code == 0
    assert "✓ answers" in ended.out and "did not run in alternation" in ended.out
    assert tokendyno.compare("new", stored).outcome == "fail"


def test_a_noisy_stored_baseline_is_not_blamed_on_the_budget(cli):
    with mock_server(Behaviour(ttft_ms=1, itl_ms=1)) as server:
        cli("bench", "--engine", server.url, *SMALL, "--repeats", 2, "--out", "old")
        old = load_results("old")
        wild = [replace(c, output_tokens_per_s=1e6**c.repeat) for c in old.cells]
        save_results(Path("old"), replace(old, cells=tuple(wild)))
        sides = ["--baseline", "old", "--candidate", server.url]
        ended = cli("gate", *sides, "--guard", "ttft=off,tpot=off,late=off", "--out", "new")
    assert ended.code == 3 and "more repeats" in ended.out and "--budget" not in ended.out


@pytest.mark.parametrize(
    ("candidate", "flags", "code"),
    [
        (cells(STEADY), [], 0),
        (cells(STEADY, 0.8), [], 1),
        (cells(STEADY, 0.8), ["--allow-inconclusive"], 1),
        (cells(STEADY, 0.8), ["--margin", "30%"], 0),
        (cells(STEADY), ["--floor", "output_tokens_per_s=500"], 1),
        (cells(STEADY, ttft_ms=Distribution(mean=90)), [], 1),
        (cells(STEADY, ttft_ms=Distribution(mean=90)), ["--guard", "TTFT=100%"], 0),
        (cells(STEADY, ttft_ms=Distribution()), [], 4),
        (cells(STEADY, ttft_ms=Distribution()), ["--guard", "ttft=off"], 0),
        (cells(STEADY), ["--guard", "itl=off"], 2),
        (cells(STEADY), ["--guard", "ttft"], 2),
        (cells(NOISY), [], 3),
        (cells(NOISY), ["--allow-inconclusive"], 0),
        (cells(STEADY, concurrency=1), ["--allow-inconclusive"], 4),
        (cells(STEADY, engine="renamed"), [], 0),
        (cells(STEADY) + cells(STEADY, engine="extra"), [], 4),
        (cells(STEADY), ["--concurrency", "4"], 2),
    ],
)
def test_stored_runs_give_the_documented_exit_codes(cli, candidate, flags, code):
    sides = ["--baseline", store("old", cells(STEADY)), "--candidate", store("new", candidate)]
    assert cli("gate", *sides, *flags).code == code


def test_a_slowdown_that_only_holms_correction_excuses_is_explained(cli):
    def gate(*loads):
        old, new = cells(NOISY), cells(NOISY, 0.82)
        same = [each for load in loads for each in cells(STEADY, concurrency=load)]
        old, new = store(f"old{len(loads)}", old + same), store(f"new{len(loads)}", new + same)
        return cli("gate", "--baseline", old, "--candidate", new)

    alone, among_others = gate(), gate(1, 2, 4)
    assert (alone.code, "Holm" in alone.out) == (1, False)
    assert (among_others.code, "Holm's correction" in among_others.out) == (3, True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"engines": "ab"}, "engines"),
        ({"engines": ("e",)}, "engines"),
        ({"margin": "5%"}, "margin"),
        ({"guards": {"ttft": "50%"}}, "guards"),
        ({"metrics": "ttft_ms.p50"}, "metrics"),
        ({"floors": {"output_tokens_per_s": "900"}}, "floors"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_a_usage_error_that_names_it(cli, setting, message):
    store("run", cells(STEADY))
    with pytest.raises(tokendyno.UsageError, match=f"^{message} must be"):
        tokendyno.compare("run", "run", **setting)


def test_a_vllm_result_file_is_refused_for_what_it_is(cli):
    Path("theirs.json").write_text('{"output_throughput": 9}\n{"output_throughput": 8}\n')
    ended = cli("gate", "--baseline", store("old", cells(STEADY)), "--candidate", "theirs.json")
    assert ended.code == 2 and "format of `vllm bench serve`" in ended.err
    Path("one.json").write_text('{"output_throughput": 9}')
    with pytest.raises(tokendyno.UsageError, match="format of `vllm bench serve`"):
        tokendyno.compare("old", "one.json")


def test_stored_runs_whose_answers_differ_fail(cli):
    old, new = store("old", cells(STEADY), "right"), store("new", cells(STEADY, 2), "wrong")
    ended = cli("gate", "--baseline", old, "--candidate", new)
    assert ended.code == 1 and "✗ answers" in ended.out
    assert cli("gate", "--baseline", old, "--candidate", new, "--no-agreement").code == 0


def test_stored_runs_without_answers_pass_only_on_request(cli):
    old, new = store("old", cells(STEADY), None), store("new", cells(STEADY, 2))
    ended = cli("gate", "--baseline", old, "--candidate", new)
    assert ended.code == 3 and "no stored answers" in " ".join(ended.out.split())
    assert cli("gate", "--baseline", old, "--candidate", new, "--no-agreement").code == 0
    assert tokendyno.compare(old, new, agreement=False).outcome == "pass"


def test_one_engine_of_a_run_is_picked_by_its_label(cli):
    store("run", cells(STEADY, engine="fast") + cells(STEADY, 0.5, engine="host:80"))
    assert cli("gate", "--baseline", "run:fast", "--candidate", "run:host:80").code == 1
    assert tokendyno.compare("run", "run", engines=("host:80", "fast")).outcome == "pass"
    assert "Did you mean 'fast'" in cli("gate", "--baseline", "run:fst", "--candidate", "run").err
    assert (
        "Cannot read runs/gone" in cli("gate", "--baseline", "runs/gone", "--candidate", "run").err
    )


def test_labels_stay_text_in_the_gates_files(cli):
    nasty = [replace(cell, workload="a|b <script>\x1b[31m") for cell in cells(STEADY)]
    sides = ["--baseline", store("old", nasty), "--candidate", "old"]
    ended = cli("gate", *sides, "--markdown", "gate.md", "--junit", "gate.xml")
    text = Path("gate.md").read_text()
    assert "a\\|b" in text and "<script>" not in text.replace("\\<", "")
    assert "\x1b" not in ended.out + text
    assert "<script>" in ElementTree.parse("gate.xml").find(".//testcase").get("name")
