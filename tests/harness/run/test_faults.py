import os
import sys

import pytest

from harness.bench import is_sound
from harness.engines.preflight import preflight
from harness.mock.behaviour import Behaviour, Fault
from harness.results.findings import Verdict
from tests.harness.run.runs import bench, children_with, codes, started_mock
from tokendyno_errors import PreflightError


def signal_engine_at(words, marker, number):
    """A watcher that signals our own mock, the one with this flag, when the stage has the words."""
    sent = []

    def watch(progress):
        if words in progress.stage and not sent:
            for child in children_with(marker):
                if child.cmdline()[1:3] == ["-m", "harness.mock"]:
                    sent.append(child)
                    os.kill(child.pid, number)

    return watch


def test_an_engine_that_will_not_start_gives_its_log_and_the_others_still_run(tmp_path, engines):
    script = "import sys; sys.exit('out of memory on {port}')"
    broken = {"label": "broken", "command": [sys.executable, "-c", script]}
    results = bench(tmp_path, [broken, engines[0]])
    failed, good = results.cells
    assert (failed.verdict, codes(failed)) == (Verdict.INVALID, ["engine_failed"])
    assert failed.output_tokens_per_s is None
    assert "out of memory" in results.environment.engines[0].error
    assert good.requests_ok == 4
    assert not is_sound(results)


def test_an_engine_that_dies_fails_its_later_cells_and_a_resume_redoes_them(tmp_path, engines):
    both = [started_mock("frail", "--model=frail"), engines[0]]
    kill = signal_engine_at("frail · 11 in / 5 out · 2 streams · repeat 2", "--model=frail", 9)
    results = bench(tmp_path, both, kill, repeats=3)
    served = {(cell.engine, cell.repeat): cell.requests_ok for cell in results.cells}
    assert [served["frail", repeat] for repeat in range(3)] == [4, 0, 0]
    assert [served["a", repeat] for repeat in range(3)] == [4, 4, 4]
    assert results.environment.engines[0].error.startswith("frail ")

    resumed = bench(tmp_path, both, repeats=3, resume=True)
    assert [cell.requests_ok for cell in resumed.cells] == [4] * 6
    assert is_sound(resumed)
    assert not resumed.environment.alternated


def test_an_engine_that_hangs_is_given_up_on_long_before_its_load_ends(
    tmp_path, servers, engines, monkeypatch
):
    monkeypatch.setattr("harness.run.server.LEAST_SILENCE_S", 0.0)
    monkeypatch.setattr("harness.run.server.GRACE_S", 0.0)

    def hang(progress):
        if progress.stage.endswith("repeat 1") and progress.cell_share is None:
            servers[0].behave(Behaviour(ttft_ms=1e9))

    flags = {"concurrency": None, "rate": 20, "requests": 10_000, "timeout": 0.3, "warmup": 0}
    results = bench(tmp_path, engines[:1], hang, repeats=2, **flags)
    assert [codes(cell) for cell in results.cells] == [["engine_failed"]] * 2
    assert "sent no token" in results.environment.engines[0].error


def test_failed_requests_alone_do_not_put_an_engine_down(tmp_path, servers, engines):
    servers[0].behave(Behaviour(ttft_ms=2, itl_ms=1, fault=Fault.ERROR_EVENT, fault_every=2))
    results = bench(tmp_path, engines[:1], repeats=2, warmup=0)
    assert [(cell.requests_failed, cell.verdict) for cell in results.cells] == [(2, "invalid")] * 2
    assert results.environment.engines[0].error is None


def test_a_preflight_refusal_stops_the_run_only_if_nothing_else_can_run(
    tmp_path, engines, monkeypatch
):
    async def refuse_a(engine, *work):
        if engine.spec.label == "a":
            raise PreflightError("Give it a longer context.")
        return await preflight(engine, *work)

    monkeypatch.setattr("harness.run.server.preflight", refuse_a)
    with pytest.raises(PreflightError, match="longer context"):
        bench(tmp_path, engines[:1])
    refused, good = bench(tmp_path, engines).cells
    assert refused.findings[0].message == "Give it a longer context."
    assert good.requests_ok == 4


def test_a_damaged_tokenizer_is_not_called_a_bug_of_ours(tmp_path, engines):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    (model / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    results = bench(tmp_path / "run", engines[:1], model=str(model))
    assert results.environment.engines[0].error.startswith("Cannot load the tokenizer")
    assert not is_sound(results)
