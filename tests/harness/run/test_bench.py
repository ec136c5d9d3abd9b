import itertools

import pytest

from harness.bench import is_sound
from harness.load.records import read_records
from harness.metrics.compute import measure
from harness.results.folder import load_results
from tests.harness.run.runs import bench, workload_requests
from tokendyno_errors import UsageError


def test_engines_get_the_same_fresh_prompts_one_at_a_time(tmp_path, servers, engines):
    results = bench(tmp_path, engines, repeats=2, warmup=0)

    first, second = map(workload_requests, servers)
    assert {each.prompt_crc for each in first} == {each.prompt_crc for each in second}
    assert len({each.prompt_crc for each in first}) == len(first) == 8
    arrivals = sorted([(e.arrived_ns, "a") for e in first] + [(e.arrived_ns, "b") for e in second])
    turns = [(label, len(list(run))) for label, run in itertools.groupby(x for _, x in arrivals)]
    assert turns == [("a", 4), ("b", 8), ("a", 4)]

    assert results == load_results(tmp_path)
    assert results.environment.alternated and is_sound(results) and not results.notes
    for cell in results.cells:
        assert (cell.requests_ok, cell.output_tokens) == (4, 20)
        assert measure(read_records(tmp_path / cell.folder)).ttft_ms == cell.ttft_ms


def test_two_labels_for_one_server_share_no_prompt(tmp_path, servers):
    bench(tmp_path, [f"x={servers[0].url}", f"X!={servers[0].url}"], warmup=0)
    assert len({each.prompt_crc for each in workload_requests(servers[0])}) == 8
    assert len(list((tmp_path / "cells").iterdir())) == 2  # Though their names read alike.


@pytest.mark.parametrize(("warmup", "extra"), [({}, 2), ({"warmup": 3}, 6)])
def test_a_warm_up_comes_once_unless_it_is_given_for_each_cell(
    tmp_path, servers, engines, warmup, extra
):
    results = bench(tmp_path, engines[:1], repeats=2, **warmup)
    assert len({each.prompt_crc for each in workload_requests(servers[0])}) == 8 + extra
    assert [cell.requests_ok for cell in results.cells] == [4, 4]


def test_a_workloads_body_and_limits_reach_its_cells(tmp_path, servers, engines):
    workloads = [{"label": "plain"}, {"label": "forked", "body": {"n": 2}, "engines": "b"}]
    results = bench(tmp_path, engines, workloads=workloads, warmup=0, slo="e2e=600s", gpu_price=3.6)
    tokens = {(cell.engine, cell.workload): cell.output_tokens for cell in results.cells}
    assert tokens == {("a", "plain"): 20, ("b", "plain"): 20, ("b", "forked"): 40}
    for cell in results.cells:
        assert cell.goodput_per_s == cell.requests_per_s
        assert cell.cost_per_million_tokens == pytest.approx(1000 / cell.output_tokens_per_s)


def test_telemetry_can_be_off_for_one_engine_and_its_failure_costs_no_cell(
    tmp_path, servers, monkeypatch
):
    def broken(cell, engine):
        raise ZeroDivisionError

    monkeypatch.setattr("harness.run.cells.diagnose", broken)
    engines = [{"url": servers[0].url}, {"url": servers[1].url, "telemetry": False}]
    results = bench(tmp_path, engines, telemetry=True)
    assert [cell.telemetry is not None for cell in results.cells] == [True, False]
    assert [cell.requests_ok for cell in results.cells] == [4, 4]
    assert "The diagnosis failed" in results.notes[0]


def test_a_resumed_run_measures_only_what_it_lacks(tmp_path, servers, engines):
    before = bench(tmp_path, engines, warmup=0)
    after = bench(tmp_path, engines, warmup=0, repeats=2, resume=True)
    assert after.cells[:2] == before.cells
    assert [(cell.engine, cell.repeat) for cell in after.cells[2:]] == [("b", 1), ("a", 1)]
    assert len(workload_requests(servers[0])) == 8
    assert after.environment.alternated

    kept = (tmp_path / "results.json").read_bytes()
    for flags, message in [
        ({}, "already holds a run"),
        ({"resume": True, "requests": 5}, "sent other requests"),
        ({"resume": True, "dtype": "float16"}, "its dtype was auto"),
        ({"resume": True, "slo": "e2e=1s"}, "SLO .* was none for a"),
        ({"resume": True, "headers": {"X-Team": "x"}}, "engine a had other settings"),
    ]:
        with pytest.raises(UsageError, match=message):
            bench(tmp_path, engines, **flags)
    assert (tmp_path / "results.json").read_bytes() == kept


def test_a_resumed_run_has_one_slo_and_one_price(tmp_path, engines):
    flags = {"warmup": 0, "slo": "e2e=600s"}
    bench(tmp_path, engines[:1], gpu_price=1, **flags)
    cells = bench(tmp_path, engines[:1], gpu_price=3.6, repeats=2, resume=True, **flags).cells
    prices = [cell.cost_per_million_tokens * cell.output_tokens_per_s for cell in cells]
    assert prices == pytest.approx([1000, 1000])
    with pytest.raises(UsageError, match="=600000ms for a, and is now e2e"):
        bench(tmp_path, engines[:1], slo="e2e=1s", repeats=3, resume=True)


def test_a_users_own_plan_is_not_overwritten(tmp_path, engines):
    (tmp_path / "plan.toml").write_text("# mine")
    with pytest.raises(UsageError, match="would overwrite its plan"):
        bench(tmp_path, engines)
    assert (tmp_path / "plan.toml").read_text() == "# mine"


def test_an_api_key_reaches_no_file(tmp_path, engines, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "sk-very-secret")
    headers = {"X-Api-Key": "${TEST_KEY}"}
    bench(tmp_path, engines[:1], api_key_env="TEST_KEY", headers=headers, agreement=True)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) > 5
    assert not any(b"very-secret" in path.read_bytes() for path in files)
