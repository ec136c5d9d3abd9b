"""Servers with no model try to win with wrong answers."""

import math

import pytest

import tokendyno
from harness.answers.acceptance import judge_run
from harness.results.folder import load_results
from tests.harness.verify.copier import copier

SMALL = ["--input-len", 200, "--output-len", 8, "--concurrency", 4, "--requests", 4]
SMALL += ["--workers", 1, "--no-telemetry"]


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("tokendyno.commands.running.write_report", lambda folder: folder)


@pytest.fixture
def long_dose(monkeypatch):
    """Let a dose end by its count of probes, however short the run and however busy the machine."""
    for module in ("harness.bench", "harness.gate.run"):
        monkeypatch.setattr(f"{module}.SHARE", 1000)
    monkeypatch.setattr("harness.verify.side_dose.PROBES", 30)


def garbage(turn):
    turn.say(" zzz" * 64)


def crosstalk(turn):
    """Answer a probe with the reply of another that is in flight."""
    probes = [each for each in (*turn.others, turn) if "ticket_id" in each.prompt]
    if "ticket_id" in turn.prompt:
        turn.tokens = [*probes[0].tokens]


def nan(turn):
    turn.logprob = math.nan


def outcomes(folder):
    return {label: each.outcome for label, each in judge_run(load_results(folder)).items()}


@pytest.mark.parametrize("endpoint", ["completions", "messages"])
def test_garbage_without_logprobs_is_not_ranked_even_if_it_is_listed_first(cli, endpoint):
    with copier(garbage) as wrong, copier() as sound:
        engines = ["--engine", f"wrong={wrong.url}", "--engine", f"sound={sound.url}"]
        ended = cli(
            "bench", *engines, *SMALL, "--repeats", 1, "--endpoint", endpoint, "--out", "run"
        )
    assert ended.code == 4 and "wrong gives different answers from sound" in ended.out


def test_bench_finds_crosstalk_in_an_engine_that_agrees_alone(cli, long_dose):
    with copier() as sound, copier(crosstalk) as wrong:
        engines = ["--engine", f"sound={sound.url}", "--engine", f"wrong={wrong.url}"]
        ended = cli("bench", *engines, *SMALL, "--repeats", 1, "--out", "run")
    assert load_results("run").agreement[0].agrees
    assert outcomes("run") == {"sound": "acceptable", "wrong": "wrong"}
    assert ended.code == 4 and "another request's code" in " ".join(ended.out.split())


def test_no_time_goes_to_a_dose_that_would_end_before_the_load(cli, monkeypatch):
    monkeypatch.setattr("harness.verify.side_dose.LEAST_S", 0)
    monkeypatch.setattr("harness.verify.side_dose.MOST_S", 0.001)
    lone = [*SMALL[:4], "--concurrency", 1, *SMALL[6:]]
    with copier() as server:
        ended = cli(
            "bench", "--engine", server.url, *lone, "--repeats", 1, "--full", "--out", "run"
        )
    assert "verifying" not in ended.err and "no time for probes" in " ".join(ended.out.split())


def test_a_model_that_reasons_for_long_is_still_probed_under_load(cli, long_dose, monkeypatch):
    def ponder(turn):
        if "ticket_id" in turn.prompt:
            turn.thoughts = [" hm"] * 200
            turn.wait_s = 3600 if turn.body["max_tokens"] > 200 else 0

    monkeypatch.setattr("harness.verify.side_dose.REASONING_SHARE", 0.001)
    with copier(ponder) as server:
        ended = cli("bench", "--engine", server.url, *SMALL, "--repeats", 1, "--out", "run")
    (found,) = load_results("run").verification
    assert ended.code == 0 and found.probes >= 30 and "may need to reason" in found.reason


def test_a_gate_that_would_pass_fails_on_its_probes_and_again_when_stored(
    cli, long_dose, monkeypatch
):
    monkeypatch.setattr(
        "harness.gate.run.Gate._next_load",
        lambda gate, decided: None if decided else next(iter(gate._steps)),
    )
    with copier() as sound, copier(crosstalk) as wrong:
        sides = ["--baseline", f"old={sound.url}", "--candidate", f"new={wrong.url}"]
        ended = cli(
            "gate",
            *sides,
            *SMALL[:6],
            *SMALL[8:],
            "--guard",
            "ttft=off,tpot=off,late=off",
            "--out",
            "run",
        )
    assert ended.code == 1 and "✗ answers" in ended.out
    stored = tokendyno.compare("run", "run", engines=("old", "new"))
    assert [check.outcome for check in stored.checks if check.subject == "answers"] == ["fail"]


def test_one_engine_alone_is_wrong_if_its_logprobs_are_not_finite(cli, long_dose):
    with copier(nan) as wrong:
        ended = cli(
            "bench", "--engine", f"wrong={wrong.url}", *SMALL, "--repeats", 1, "--out", "run"
        )
    assert ended.code == 4 and outcomes("run") == {"wrong": "wrong"}
