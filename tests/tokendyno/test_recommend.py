"""`tokendyno recommend`, on mocks that it starts itself."""

import json
import sys
from pathlib import Path

import openai
import pytest

import tokendyno
from harness.budget import Budget
from harness.recommend.options import plan_brief
from harness.results.folder import load_results, save_results
from harness.results.watch import Moment, Watch
from harness.run.destination import Invocation
from harness.run.journal import Journal
from tests.harness.engines.fakes import in_a_shell
from tests.reports.samples import results
from tokendyno_errors import UsageError

MOCK = [sys.executable, "-m", "benchmarks.recommend_mock", "--port", "{port}"]
LOAD = {"input_len": 8, "output_len": 4, "workers": 1, "telemetry": False, "warmup": 0}
ASKED = LOAD | {"engines": ["ref"], "model": "synthetic:tiny", "slo": "e2e.p50=1s"}


def write_plan(*engines):
    lines = [f"{key} = {json.dumps(value)}" for key, value in LOAD.items()]
    for label, *flags in engines:
        timing = ["--ttft-ms=2", "--itl-ms=1", "--slots=64"]
        lines += ["[[engines]]", f'label = "{label}"', f"command = {json.dumps(MOCK)}"]
        lines += [f"flags = {json.dumps(timing + flags)}"]
    Path("plan.toml").write_text("\n".join(lines))
    return "plan.toml"


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    """Every stage is as short as it can be, and the budget never runs out."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setattr("harness.metrics.slo.WINDOW_S", 0.3)
    monkeypatch.setattr("harness.run.slo_trials.WANTED_SHARE", 0)
    monkeypatch.setattr("harness.size.trials.LONGEST_SHORT_TRIAL_S", 0.5)
    monkeypatch.setattr("harness.size.fleets.REQUESTS", (200, 200))
    monkeypatch.setattr("harness.recommend.decide.QUEUE_S", 0.2)
    monkeypatch.setattr("harness.recommend.decide.VERIFYING", (1, 0, 0.6))
    monkeypatch.setattr("harness.recommend.decide.CALIBRATING", (1, 0, 0.3))


@pytest.mark.slow
def test_it_is_resumed_passes_over_wrong_answers_and_prints_a_command_that_serves(cli, monkeypatch):
    plan = write_plan(("fast", "--wrong"), ("sound",), ("slow", "--itl-ms=20"))
    asked = (
        "recommend",
        plan,
        "--rate",
        20,
        "--slo",
        "e2e.p50=20s",
        "--gpu-price",
        2,
        "--out",
        "run",
    )
    tell = Journal.tell

    def interrupt(journal, progress):
        if progress.stage == "starting slow":
            raise KeyboardInterrupt
        tell(journal, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "tell", interrupt)
        stopped = cli(*asked)
    assert stopped.code == 130 and "Deploy " not in stopped.out
    before = load_results(Path("run")).cells

    ended = cli("recommend", "--resume", "--out", "run", "--full")
    results = load_results(Path("run"))
    found, lost = results.recommendation, {c.engine: c.lost for c in results.selection.candidates}
    assert ended.code == 0 and results.cells[: len(before)] == before, ended.out
    assert found.engine != "fast" and "answers are wrong" in lost["fast"]
    assert (found.replicas, found.cost_per_hour, found.basis) == (1, 2, "measured")
    assert "<svg" in Path("run/report.html").read_text()

    record = next(each for each in results.environment.engines if each.label == found.measured_as)
    port = record.url.rpartition(":")[2]
    assert tuple(word.replace(port, "8000") for word in record.command) == found.command
    printed = tokendyno.report("run").partition("```sh\n")[2].partition("\n")[0]
    with in_a_shell(printed, Path("log")) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        assert client.completions.create(model="mock", prompt="a", max_tokens=3).choices[0].text

    changed = cli("recommend", "--resume", "--out", "run", "--slo", "e2e.p50=9s")
    assert changed.code == 2 and "another workload, rate, SLO" in changed.err


def test_when_nothing_meets_the_slo_it_names_the_closest_and_its_limit(cli, monkeypatch):
    monkeypatch.setattr("harness.size.trials.IDLE_REQUESTS", (4, 12))
    plan = write_plan(("near", "--ttft-ms=20"))
    ended = cli("recommend", plan, "--rate", 50, "--slo", "ttft.p50=1ms", "--out", "run")
    assert ended.code == 3 and load_results(Path("run")).recommendation is None
    assert "near came closest" in ended.out and "ttft.p50 was" in " ".join(ended.out.split())
    assert not Path("run/recommended.toml").exists()


def rate_of(workload):
    flags = {key: ASKED[key] for key in ("engines", "model", "slo")} | {"workloads": [workload]}
    selection = plan_brief(Invocation(None, flags), Budget(), None).selection
    return selection.rate, selection.rate_source


def test_without_a_rate_it_takes_a_traces_peak_or_a_watched_mean(tmp_path):
    seconds = [*range(0, 300, 10), *(300 + tick / 2 for tick in range(120)), *range(370, 600, 10)]
    rows = "".join(f"{second},20,5\n" for second in seconds)
    (tmp_path / "trace.csv").write_text(f"timestamp,input_tokens,output_tokens\n{rows}")
    assert rate_of(tmp_path / "trace.csv") == (pytest.approx(2, rel=0.02), "trace")
    (tmp_path / "workload.toml").write_text("rate = 7\n[[classes]]\ninput_len = 9\noutput_len = 4")
    assert rate_of(tmp_path) == rate_of(tmp_path / "workload.toml") == (7, "watch")


def test_a_watch_is_sized_for_the_busiest_minute_of_all_servers_together(tmp_path):
    def server(name, *rates):
        timeline = [Moment(time_s=30.0 * at, requests_per_s=r) for at, r in enumerate(rates, 1)]
        times = {"duration_s": 180, "seen_s": 180, "requests_per_s": sum(rates) / 6}
        return Watch(engine=name, timeline=tuple(timeline), **times)

    watches = server("a", 9, 1, 5, 5, 1, 3), server("b", 1, 1, 5, 7, 1, 3)
    save_results(tmp_path, results([], watch=watches))
    (tmp_path / "workload.toml").write_text("rate = 7\n[[classes]]\ninput_len = 9\noutput_len = 4")
    assert rate_of(tmp_path) == (pytest.approx(11), "watch")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "Give --rate"),
        ({"rate": 5, "slo": None}, "needs limits"),
        ({"concurrency": 8}, "no --concurrency"),
        ({"rate": 5, "quant": "fp8"}, "--quant needs --max-kl"),
        ({"rate": 5, "max_kl": -1}, "above 0"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(flags, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        tokendyno.recommend(out=tmp_path / "run", **ASKED | flags)
    assert not (tmp_path / "run").exists()
