"""`tokendyno tune`, on mocks that it starts itself."""

import json
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

import tokendyno
from harness.plan.reading import make_plan
from harness.results.engines import Fidelity
from harness.results.folder import load_results
from harness.results.metrics import Estimate
from harness.results.tuning import Ending, Stage
from harness.run.journal import Journal
from tests.harness.run.runs import children_with

PLAN = """
input_len = 8
output_len = 6
concurrency = 2
requests = 2
warmup = 0
workers = 1
telemetry = false
agreement = false

[[engines]]
label = "mock"
command = {command}
flags = ["--ttft-ms", "5", "--itl-ms", "60"]
grid = {grid}
"""
COMMAND = [sys.executable, "-m", "harness.mock", "--port", "{port}"]


def plan_with(grid, command=COMMAND):
    Path("plan.toml").write_text(PLAN.format(command=json.dumps(command), grid=grid))
    return "plan.toml"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """The fewest starts that give an answer, and no trial lost to a busy machine."""
    monkeypatch.setattr("harness.tune.search.MAX_PAIRS", 3)
    monkeypatch.setattr("harness.tune.search.FINALISTS", 0)
    monkeypatch.setattr("harness.tune.search.PATIENCE_S", 120)


def test_it_is_interrupted_resumed_and_confirms_a_gain(cli, monkeypatch):
    plan = plan_with('{ itl_ms = [2, "broken"] }')
    # Three pairs are enough for so large a gain only if the machine is quiet.
    monkeypatch.setattr("harness.metrics.statistics.CONFIDENCE", 0.5)
    tell = Journal.tell

    def interrupt_the_first_pair(journal, progress):
        if "confirmation" in (progress.note or ""):
            raise KeyboardInterrupt
        tell(journal, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "tell", interrupt_the_first_pair)
        stopped = cli("tune", plan, "--budget", "9m", "--out", "run")
    assert stopped.code == 130 and not children_with("--port")
    assert "Unconfirmed: the best so far is mock with --itl-ms 2" in stopped.out
    assert "left; best so far:" in stopped.err
    (before,) = load_results(Path("run")).tuning
    assert (before.flags, before.confirmed) == (("--itl-ms", "2"), False)

    changed = cli("tune", "--resume", "--out", "run", "--objective", "tpot.mean")
    assert changed.code == 2 and "another load, SLO, objective" in changed.err

    ended = cli("tune", "--resume", "--out", "run")
    (tuning,) = json.loads(Path("run/results.json").read_text())["tuning"]
    assert ended.code == 0 and tuning["confirmed"] and tuning["gain"]["low"] > 1
    assert tuning["command"][-2:] == tuning["flags"] == ["--itl-ms", "2"]
    assert ended.out.index("-m harness.mock --port 8000") < ended.out.index("Confirmed in")
    trials = load_results(Path("run")).tuning[0].trials
    assert trials[: len(before.trials)] == before.trials
    (broken,) = (trial for trial in trials if "broken" in str(trial.setting))
    assert broken.ending is Ending.FAILED and "invalid float value" in broken.reason
    assert sum(trial.stage is Stage.SEARCH for trial in trials) == 3
    assert Path("run/charts/trials-mock.svg").exists() and not children_with("--port")
    defaults, tuned = make_plan(Path("run/tuned.toml")).engines
    assert (tuned.label, tuned.flags) == ("mock-tuned", (*defaults.flags, "--itl-ms", "2"))


def lost_because(grid, **settings):
    run = tokendyno.tune(plan_with(grid), budget="9m", out="run", **settings)
    (tuning,) = run.results.tuning
    assert (tuning.flags, tuning.confirmed) == ((), False) and not children_with("--port")
    assert [trial.ending for trial in tuning.trials] == [Ending.MEASURED, Ending.FAILED]
    return tuning.trials[1].reason


def test_a_setting_whose_cell_is_invalid_never_wins_though_it_ends_sooner(cli):
    assert "tokens" in lost_because('{ fault = ["short-output"] }')
    assert "the defaults are as good as anything tried" in cli("report", "run").out


def test_a_setting_that_hangs_is_stopped(cli, monkeypatch):
    monkeypatch.setattr("harness.tune.search.PATIENCE_S", 0)
    monkeypatch.setattr("harness.tune.search.START_PATIENCE", 1.5)
    assert " after " in lost_because('{ fault = ["hang"] }')


@pytest.mark.slow
def test_a_hopeless_trial_is_dropped_whatever_its_progress_is_called(cli, monkeypatch):
    tell = Journal.tell
    monkeypatch.setattr(Journal, "tell", lambda journal, p: tell(journal, replace(p, stage="x")))
    monkeypatch.setattr("harness.tune.search.Search.is_hopeless", lambda *_: True)
    run = tokendyno.tune(plan_with("{ itl_ms = [1000] }"), budget="9m", out="run")
    _, slow = run.results.tuning[0].trials
    assert slow.ending is Ending.DROPPED and "far behind the best" in slow.reason


@pytest.mark.parametrize(("agrees", "outcome"), [(False, "wrong"), (None, "unknown")])
@pytest.mark.slow
def test_a_faster_setting_with_other_answers_never_wins(cli, monkeypatch, agrees, outcome):
    def judge(found, reference):
        return replace(found, agrees=agrees, excusable=False, message="No.")

    monkeypatch.setattr("harness.answers.agreement._judge_text", judge)
    assert f"answers are {outcome}" in lost_because("{ itl_ms = [2] }", agreement=True)


def test_a_faster_setting_over_the_kl_limit_never_wins(cli, monkeypatch):
    async def far_apart(check, engine, reference, load):
        sides = {"engine": engine.label, "reference": reference.label}
        found = Fidelity(**sides, kl=Estimate(0.5), top1_share=Estimate(0.7), tokens=600)
        check._journal.change(fidelity=(found,))

    monkeypatch.setattr("harness.run.fidelity_check.FidelityCheck.compare", far_apart)
    assert "0.5, over the limit of 0.1" in lost_because("{ itl_ms = [2] }", max_kl=0.1)


def test_a_budget_too_small_for_the_start_says_what_would_do(cli):
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)", "--port", "{port}"]
    ended = cli("tune", plan_with("{ a = [1, 2] }", sleeper), "--budget", "1s", "--out", "run")
    assert ended.code == 2 and not ended.out and not children_with("--port")
    assert "A budget of 1s is too small: mock was still starting" in ended.err
    assert "give --budget " in ended.err


def test_it_says_why_when_no_setting_starts(cli):
    broken = [sys.executable, "-c", "raise SystemExit(3)", "{port}"]
    ended = cli("tune", plan_with("{ a = [1, 2] }", broken), "--out", "run")
    assert ended.code == 4 and "mock failed with each of 3 settings" in ended.out


@pytest.mark.slow
def test_an_slo_is_confirmed_by_a_last_long_trial_or_not_at_all(cli, monkeypatch):
    monkeypatch.setattr("harness.thresholds.LAG_FLOOR_MS", float("inf"))  # The machine may be busy.
    monkeypatch.setattr("harness.run.slo_trials.WANTED_REQUESTS", 2)
    monkeypatch.setattr("harness.tune.search.Search._next_confirmation", lambda *_: None)
    asked = "tune", plan_with("{ itl_ms = [50] }"), "--slo", "e2e.p50=30s", "--out", "run"
    monkeypatch.setattr("harness.metrics.slo.WINDOW_S", 3600.0)
    hurried = cli(*asked, "--budget", "9m")
    assert (hurried.code, load_results(Path("run")).tuning[0].slo.met) == (3, None)
    assert "Confirming takes a trial of at least 1h15m." in " ".join(hurried.out.split())

    monkeypatch.setattr("harness.metrics.slo.WINDOW_S", 0.4)
    ended = cli(*asked, "--budget", "10m", "--resume")
    assert (ended.code, load_results(Path("run")).tuning[0].slo.met) == (0, True), ended.out
    assert "This command meets the SLO at this load" in ended.out and not children_with("--port")
