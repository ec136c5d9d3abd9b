import math

from hypothesis import given
from hypothesis import strategies as st

from harness.capacity import (
    MAX_PROBES,
    MAX_RATE,
    bisect_rates,
    bracket,
    capacity_schedule,
    is_answered,
    next_rate,
)
from harness.mock.behaviour import Behaviour
from harness.plan.reading import make_plan
from harness.results.run import Probe
from harness.run.journal import Setup
from harness.run.runner import run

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


def test_a_growing_queue_bounds_the_capacity_however_lax_the_slo(tmp_path, servers, engines):
    servers[0].behave(Behaviour(ttft_ms=199, itl_ms=1, slots=8))  # 40 requests a second.
    results = measured_search(
        tmp_path, engines[0], slo="ttft.p99=600s", duration=1.5, arrival="constant"
    )
    (found,) = results.capacity
    # A busy machine can slow the mock down, but cannot speed it up.
    assert 20 <= found.rate <= 40 * 1.15
    assert found.rate < found.failed_rate <= found.rate * 1.05
    assert {probe.reason for probe in found.probes} == {"met", "the queue kept growing"}
    assert [cell.rate for cell in results.cells if cell.rate] == [p.rate for p in found.probes]


def test_an_slo_that_a_lone_request_misses_ends_the_search_at_once(tmp_path, engines):
    results = measured_search(tmp_path, engines[0], slo="ttft.p50=1ms", rate=50, requests=12)
    (found,) = results.capacity
    assert (found.rate, found.failed_rate, len(found.probes)) == (None, 50, 1)
    assert "one request at a time" in results.notes[0]
    assert is_answered(results)

    again = measured_search(
        tmp_path, engines[0], resume=True, slo="ttft.p50=1ms", rate=50, requests=12
    )
    assert (again.cells, again.capacity) == (results.cells, results.capacity)
