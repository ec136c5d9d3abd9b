"""How many replicas the simulator asks for, and the share of the load that a trial gets."""

import numpy as np
import pytest
from msgspec.structs import replace

from harness.load.spec import Load
from harness.metrics.slo import parse_slo
from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from harness.results.metrics import Distribution
from harness.results.sizing import Comparison, Figures
from harness.size.fleets import FleetSearch, demands
from harness.size.predict import predict
from tests.harness.size.simulated import GPU, SIX_SLOTS, calibration, workload
from workloads.request import Request


@pytest.fixture(autouse=True)
def short_simulations(monkeypatch):
    monkeypatch.setattr("harness.size.fleets.REQUESTS", (2_000, 2_000))


def search(slo, rate=100, server=SIX_SLOTS):
    (demand,) = demands(workload([(8, 2)]), Load(rate=rate))
    return FleetSearch(calibration(server), demand, parse_slo(slo))


def compared(predicted_ms, measured_ms):
    predicted, measured = (
        Figures(ttft_ms=Distribution(count=100, p50=ms, p99=ms))
        for ms in (predicted_ms, measured_ms)
    )
    return Comparison(
        engine="a", workload="w", concurrency=None, rate=1, predicted=predicted, measured=measured
    )


@pytest.mark.parametrize(
    ("slo", "rate", "replicas"),
    [
        ("e2e.p99=1s", 100, 4),
        ("e2e.p99=600s", 100, 4),
        ("e2e.p99=1s", 10, 1),
        ("e2e.p99=1s", 29_000, 967),
    ],
)
def test_six_slots_of_a_fifth_of_a_second_serve_thirty_a_second(slo, rate, replicas):
    assert search(slo, rate).fewest("round-robin") == pytest.approx(replicas, rel=0.02)


def test_no_fleet_meets_what_an_idle_server_misses():
    assert search("ttft.p99=40ms").fewest("round-robin") is None


def test_a_tight_slo_costs_replicas_and_is_named_as_what_binds():
    tight = search("ttft.p99=60ms")
    replicas = tight.fewest("round-robin")
    assert replicas > 4
    assert tight.headroom(replicas, "round-robin")[1] == "ttft.p99, as requests wait for a slot"


def test_under_a_lax_slo_the_headroom_is_the_spare_capacity():
    headroom, binding = search("e2e.p99=600s").headroom(4, "round-robin")
    assert headroom == pytest.approx(120 / 100 - 1, abs=0.03)
    assert binding.startswith("throughput")


def test_sessions_that_think_are_sized_at_the_whole_rate():
    flags = {"engines": ["http://127.0.0.1:1"], "workloads": ["agent scale=0.05"], "rate": 1000}
    (step,) = make_schedule(make_plan(flags=flags | {"requests": 200, "slo": "e2e.p99=1s"})).steps
    (demand,) = demands(step.workload, step.load)
    fleets = FleetSearch(calibration(SIX_SLOTS), demand, step.slo)
    assert fleets.outcome(40, "round-robin").fleet.predicted.requests_per_s > 900
    assert "below the requested rate" in predict(calibration(SIX_SLOTS), step, 40).caveats[-1]


def test_a_trace_is_sized_for_its_busiest_minute():
    arrivals_s = np.sort(np.r_[np.arange(0, 600, 1.0), np.arange(300, 360, 0.02)])
    trace = workload(
        Request(input_tokens=8, output_tokens=2, arrival_s=at) for at in arrivals_s.tolist()
    )
    peak = max(demands(trace, Load()), key=lambda demand: demand.rate)
    assert (peak.rate, peak.peak_s) == (
        pytest.approx(51, abs=0.1),
        pytest.approx((300, 360), abs=1),
    )
    fleets = FleetSearch(calibration(SIX_SLOTS), peak, parse_slo("e2e.p99=1s"))
    assert fleets.fewest("round-robin") == 2
    share, load = fleets.share(2, "round-robin", count=51 * 75)
    assert load.replay  # The peak lasts a minute, so a longer trial goes through it again.
    assert len(share.requests) == pytest.approx(51 * 75, rel=0.01)
    assert share.duration_s == pytest.approx(150, abs=1)


def test_long_prompts_at_the_end_of_a_trace_reach_the_simulator_and_the_trial():
    server = replace(SIX_SLOTS, prompt_token_ms=0.4)
    (demand,) = demands(workload([(8, 2)] * 19_000 + [(2000, 2)] * 1_000), Load(rate=20))
    fleets = FleetSearch(calibration(server), demand, parse_slo("ttft.p99=500ms"))
    assert fleets.fewest("round-robin") is None
    share, _ = fleets.share(2, "round-robin", count=400)
    assert 8 < sum(each.input_tokens == 2000 for each in share.requests) < 35


def test_a_limit_on_the_tail_of_itl_is_left_to_the_measurement():
    fleets = search("itl.p99=1ms,stall.p90=1ms", server=GPU)
    assert fleets.fewest("round-robin") == fleets.least
    fleet = fleets.outcome(fleets.least, "round-robin").fleet
    figures = fleet.predicted
    assert (fleet.meets_slo, figures.itl_ms.p99, figures.stall_ms.p90) == (None, None, None)
    assert (figures.goodput_per_s, figures.itl_ms.p50 > 0) == (None, True)


@pytest.mark.parametrize(
    ("flags", "doubt"),
    [
        ({"input_len": 100, "concurrency": 4}, None),
        ({"input_len": 9000, "concurrency": 1}, "prompts of 9,000 tokens, against 4,000"),
        ({"input_len": 4000, "concurrency": 64}, "tokens in the KV cache"),
        ({"input_len": 1000, "rate": 60, "requests": 50}, "the queue grows"),
    ],
)
def test_a_prediction_says_when_it_is_outside_what_was_probed(flags, doubt):
    plan = make_plan(flags={"engines": ["http://127.0.0.1:1"], "output_len": 400} | flags)
    (step,) = make_schedule(plan).steps
    close = replace(calibration(GPU), held_out=(compared(50, 52),))
    caveats = predict(close, step).caveats
    assert [doubt in each for each in caveats] == [True] * bool(doubt)
    off = replace(close, held_out=(compared(50, 100),))
    assert "well: on held-out probes it missed TTFT by 50%" in predict(off, step).caveats[0]
