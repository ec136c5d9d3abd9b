"""`size` and `predict` as a user runs them. A busy machine can only slow a server down."""

import json
import math
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

import tokendyno
from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from harness.results.folder import save_results
from workloads.frozen import thaw

CALIBRATION_1 = Path(__file__).parent / "calibration-1"
SIX_SLOTS = Behaviour(ttft_ms=170, itl_ms=2, slots=6)  # 0.2 s for an answer of 16 tokens.
QUICK = "--input-len 32 --output-len 16 --warmup 0 --no-telemetry --no-agreement --out run"


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr("harness.size.fleets.REQUESTS", (500, 500))
    monkeypatch.setattr("harness.metrics.slo.WINDOW_S", 1.0)
    monkeypatch.setattr("harness.thresholds.LAG_FLOOR_MS", math.inf)  # The machine may be busy.
    with mock_server(SIX_SLOTS) as server:
        yield server


def sized(cli, mock, *flags):
    ended = cli("size", "--engine", f"m={mock.url}", *QUICK.split(), *flags)
    (sizing,) = tokendyno.load("run").results.sizing
    assert ended.code == (0 if sizing.basis == "measured" else 3), ended.err
    return sizing, " ".join(ended.out.split())


@pytest.mark.slow
def test_six_slots_need_four_replicas_and_a_measurement_overrules_a_stale_model(cli, mock):
    steady = "--slo", "e2e.p50=900ms", "--duration", 2, "--arrival", "constant"
    sizing, report = sized(cli, mock, "--rate", 100, *steady, "--gpu-price", 2.5, "--budget", 22)
    assert (sizing.replicas, sizing.basis, sizing.cost_per_hour) == (4, "measured", 10)
    assert sizing.cost_per_million_tokens == pytest.approx(10 / (3600 * 100 * 16) * 1e6)
    assert sizing.trials[0].comparison.rate == 25
    assert "m needs 4 replicas for 100 req/s" in report
    assert ">SLO<" in Path("run/charts/replicas-1.svg").read_text()
    calibration = tokendyno.load("run").results.calibration
    probes = [cell for cell in tokendyno.load("run").results.cells if "probe" in cell.workload]
    frozen = {(w.name, len(w.requests)) for w in map(thaw, Path("run/workloads").iterdir())}
    assert {(cell.workload, cell.requests_ok) for cell in probes} <= frozen

    mock.behave(replace(SIX_SLOTS, slots=1))  # It now serves 5 a second.
    sizing, report = sized(cli, mock, "--rate", 9.5, "--resume")
    assert tokendyno.load("run").results.calibration == calibration
    assert (sizing.predicted_replicas, sizing.trials[0].meets_slo) == (1, False)
    assert sizing.replicas >= 2
    assert "The simulator predicted 1." in report
    (prediction,) = tokendyno.predict("run", rate=9.5)
    assert prediction.e2e_ms.p50 == sizing.trials[0].comparison.measured.e2e_ms.p50


@pytest.mark.slow
def test_a_small_budget_gives_a_range_and_exits_with_3_and_a_bare_resume_keeps_it(cli, mock):
    flags = "--rate", 2, "--slo", "ttft.p99=5s,tpot.p99=1s", "--routing", "least-loaded"
    sizing, report = sized(cli, mock, *flags, "--budget", 2)
    assert (sizing.basis, sizing.replica_range[0], sizing.confirming_s) == ("predicted", 1, 150)
    assert "Unconfirmed: m needs at least 1 replica" in report
    assert "Confirming takes a trial of at least 2m30s." in report

    first = tokendyno.load("run").results
    save_results(Path("run"), replace(first, calibration=(), sizing=(), complete=False))
    assert cli("size", "--resume", "--out", "run").code == 3
    again = tokendyno.load("run").results
    assert (again.cells, again.sizing) == (first.cells, first.sizing)


def test_an_slo_that_an_idle_server_misses_gets_no_number(cli, mock):
    flags = "--rate", 100, "--slo", "ttft.p99=100ms", "--duration", 1, "--gpu-price", 2
    sizing, report = sized(cli, mock, *flags, "--budget", "1s")
    assert (sizing.replicas, sizing.cost_per_hour, sizing.basis) == (None, None, "measured")
    assert "No number of replicas of m meets ttft.p99=100ms: even on an idle server" in report
    assert "The budget ran out" in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 5", "needs limits to meet"),
        ("--slo e2e=1s", "has no timestamps. Give --rate"),
        ("--slo e2e=1s --concurrency 4", "Sizing takes no --concurrency"),
        ("--slo e2e=1s --rate 5 --routing random", "There is no routing 'random'"),
        ("--slo e2e=1s --rate 5 --endpoint embeddings", "Embeddings cannot be simulated"),
    ],
)
def test_a_question_that_cannot_be_sized_is_refused_before_anything_starts(cli, flags, message):
    ended = cli("size", "--model", "synthetic:tiny", "--engine", "ref", *flags.split())
    assert (ended.code, message in ended.err, Path("runs").exists()) == (2, True, False)


def test_a_calibration_of_the_first_version_still_predicts(cli):
    lengths = "--input-len", 32, "--output-len", 16
    load = "--concurrency", 48, "--requests", 960, "--replicas", 4
    ended = cli("predict", CALIBRATION_1, *lengths, *load, "--json")
    slots, batching = json.loads(ended.out)["predictions"]
    assert (slots["basis"], slots["concurrency"], slots["rate"]) == ("predicted", 48, None)
    assert slots["output_tokens_per_s"] == pytest.approx(4 * 30 * 16, rel=0.05)
    assert slots["e2e_ms"]["p50"] == pytest.approx(400, rel=0.05)
    assert batching["itl_ms"]["p99"] is None
    assert batching["tpot_ms"]["p50"] == pytest.approx(4.5, rel=0.1)
    assert "are predicted" in cli("predict", CALIBRATION_1).out

    Path("predicted.json").write_text(ended.out)
    gated = cli("gate", "--baseline", "predicted.json", "--candidate", CALIBRATION_1)
    assert (gated.code, "holds predictions" in gated.err) == (2, True)


def test_predict_takes_what_is_unsaid_from_the_run():
    (prediction,) = tokendyno.predict(CALIBRATION_1, engines=["mock"], replicas=4)
    assert (prediction.workload, prediction.rate) == ("32 in / 16 out", 100)
    assert prediction.goodput_per_s == prediction.requests_per_s
    (longer,) = tokendyno.predict(CALIBRATION_1, engines="mock", input_len=9, output_len=99)
    assert (longer.workload, longer.rate) == ("9 in / 99 out", 100)
    assert "the queue grows" in longer.caveats[0]


@pytest.mark.parametrize(
    ("run", "settings", "message"),
    [
        (CALIBRATION_1.with_name("format-1"), {}, "has no calibration"),
        (CALIBRATION_1, {"engines": ["moc"]}, "no calibration of 'moc'"),
        (CALIBRATION_1, {"replicas": 0}, "from 1 to 10,000"),
        (CALIBRATION_1, {"model": "synthetic:tiny"}, "cannot change model"),
        (CALIBRATION_1, {"rate": 100, "duration": "20h"}, "at most 5,000,000 requests"),
    ],
)
def test_predict_refuses_what_it_cannot_answer(run, settings, message):
    with pytest.raises(tokendyno.UsageError, match=message):
        tokendyno.predict(run, **settings)


def test_a_later_calibration_asks_for_an_upgrade(tmp_path):
    shutil.copytree(CALIBRATION_1, tmp_path, dirs_exist_ok=True)
    results = tokendyno.load(tmp_path).results
    later = replace(results.calibration[0], version=2)
    save_results(tmp_path, replace(results, calibration=(later,)))
    with pytest.raises(tokendyno.UsageError, match="Upgrade tokendyno"):
        tokendyno.predict(tmp_path)


def test_a_short_prediction_draws_from_the_whole_trace(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("input_tokens,output_tokens\n" + "32,4\n" * 900 + "32,400\n" * 100)
    load = {"workloads": [str(trace)], "rate": 1, "requests": 200}
    (prediction,) = tokendyno.predict(CALIBRATION_1, engines="mock", **load)
    assert prediction.output_tokens_per_s > 20 * prediction.requests_per_s
