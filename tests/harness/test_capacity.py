import asyncio
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import tokendyno
from benchmarks.size_simulation import SLO, Server, records_of, truly_meets
from harness.capacity import (
    MAX_PROBES,
    MAX_RATE,
    RateSearch,
    bisect_rates,
    capacity_schedule,
    is_answered,
    is_confirmed,
    next_rate,
)
from harness.mock.behaviour import Behaviour
from harness.plan.reading import make_plan
from harness.results.findings import Finding, Severity
from harness.results.run import Probe, bracket
from harness.run import cells
from harness.run.journal import Setup
from harness.run.runner import run
from reports.views.capacity import brackets

QUICK = {"input_len": 4, "output_len": 2, "workers": 1, "telemetry": False, "agreement": False}


def search(capacity, start, lowest=0.01):
    probes = []
    while rate := next_rate(probes, start, lowest):
        probes.append(Probe(rate=rate, passed=rate <= capacity, reason=""))
    return probes


@given(capacity=st.floats(0.1, 1000), start=st.floats(0.1, 1000))
def test_the_search_brackets_the_capacity_within_five_percent(capacity, start):
    passed, failed = bracket(search(capacity, start))
    assert passed <= capacity < failed <= passed * 1.05


def test_the_search_ends_for_a_server_that_always_passes_or_always_fails():
    assert bracket(search(math.inf, start=100)) == (MAX_RATE, None)
    assert bracket(search(0, start=8, lowest=1)) == (None, 1)
    assert len(search(0, start=8, lowest=0)) == MAX_PROBES


def measured_search(folder, engine, resume=False, **flags):
    plan = make_plan(flags=QUICK | {"engines": [engine], "warmup": 0} | flags)
    return run(capacity_schedule(plan), bisect_rates, Setup(folder, resume=resume))[0]


@pytest.mark.slow
def test_a_growing_queue_bounds_the_capacity_however_lax_the_slo(tmp_path, servers, engines):
    servers[0].behave(Behaviour(ttft_ms=199, itl_ms=1, slots=8))  # 40 requests a second.
    results = measured_search(
        tmp_path, engines[0], slo="ttft.p99=600s", duration=1.5, arrival="constant"
    )
    (found,) = results.capacity
    # A busy machine can slow the mock down, but cannot speed it up.
    assert 20 <= found.rate <= 40 * 1.15
    # On a busy machine, a probe that fails may be suspect, and so unknown.
    assert found.rate < min(p.rate for p in found.probes if not p.passed) <= found.rate * 1.05
    assert {probe.reason for probe in found.probes if probe.passed is False} <= {
        "the queue kept growing"
    }
    assert (is_confirmed(results), found.confirming_s) == (False, 75)
    assert [cell.rate for cell in results.cells if cell.rate] == [p.rate for p in found.probes]


def test_an_slo_that_a_lone_request_misses_ends_the_search_at_once(tmp_path, engines):
    asked = QUICK | {"engines": engines[:1], "slo": "ttft.p50=1ms", "rate": 50, "requests": 12}
    results = tokendyno.capacity(out=tmp_path, budget="10m", **asked).results
    assert (results.made_by, results.budget_s) == ("capacity", 600)
    (found,) = results.capacity
    assert (found.rate, len(found.probes)) == (None, 1)
    assert "one request at a time" in results.notes[0]
    assert is_answered(results)

    again = measured_search(
        tmp_path, engines[0], resume=True, slo="ttft.p50=1ms", rate=50, requests=12
    )
    assert (again.cells, again.capacity) == (results.cells, results.capacity)


@pytest.fixture
def simulated(monkeypatch):
    """Search for the capacity of a made-up server, with no clock."""

    async def measure_trial(runner, planned):
        return runner.measure(planned)

    def simulated(server, budget_s=900, findings=(), seed=0):
        def measure(planned):
            records, known = records_of(server, planned.step, rng), cells.Circumstances(slo=slo)
            cell = cells.assess(cells.blank(planned), records, None, known).cell
            return replace(cell, findings=(*cell.findings, *findings))

        async def find():
            await search.bisect()
            return await search.confirm()

        flags = {"engines": ["http://127.0.0.1:1"], "input_len": 8, "output_len": 2, "slo": SLO}
        schedule, rng = capacity_schedule(make_plan(flags=flags)), np.random.default_rng(seed)
        journal = SimpleNamespace(note=[].append, results=SimpleNamespace(cells=()))
        runner = SimpleNamespace(schedule=schedule, journal=journal, measure=measure)
        search, slo = RateSearch(runner, schedule.engines[0], 0, budget_s), schedule.steps[0].slo
        return asyncio.run(find())

    monkeypatch.setattr("harness.run.slo_trials.measure_trial", measure_trial)
    return simulated


@pytest.mark.parametrize("server", [Server(), Server(per_minute=150)])
def test_one_long_trial_confirms_a_rate_that_the_server_truly_sustains(simulated, server):
    found = simulated(server)
    assert found.confirmed and truly_meets(server, found.rate, 1)
    assert not truly_meets(server, 1.6 * found.rate, 1)
    assert [probe.confirming for probe in found.probes].count(True) == 1


def test_lucky_probes_do_not_confirm_a_rate_under_a_heavy_tail(simulated):
    found = simulated(Server(slow_share=0.03))
    assert found.rate is None or not found.confirmed


def test_a_small_budget_leaves_the_rate_unconfirmed_and_says_what_it_would_take(simulated):
    found = simulated(Server(), budget_s=60)
    assert (found.confirmed, found.confirming_s >= 75) == (False, True)


def test_an_unknown_probe_is_no_failure_and_bounds_nothing(simulated):
    hidden = Finding(code="c", severity=Severity.SUSPECT, message="Held.", figures=("ttft_ms",))
    found = simulated(Server(), findings=[hidden])
    assert [probe.passed for probe in found.probes] == [None]
    assert (found.rate, found.failed_rate, found.confirmed) == (None, None, False)
    assert "lies between" not in brackets([found]).caption
