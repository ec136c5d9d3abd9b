"""Probing and fitting find what a simulated server was made with."""

import pytest
from msgspec.structs import replace

from harness.load.spec import Load
from harness.results.sizing import BatchingModel, SlotModel
from harness.size.parameter_fit import fit
from harness.size.probes import Purpose
from harness.size.simulator.simulation import Simulation, metrics_of
from tests.harness.size.simulated import GPU, readings, workload

CPU = BatchingModel(
    decode_ms=((1, 25.0), (4, 45.0), (12, 90.0)),
    context_token_ms=2e-3,
    prompt_token_ms=3.0,
    latency_ms=3,
    batch_limit=12,
    token_budget=256,
    kv_tokens=1500,
)


def assert_predicts(fitted, server, lengths, load):
    ours, real = (
        metrics_of(Simulation(each, workload(lengths), load)) for each in (fitted, server)
    )
    assert ours.output_tokens_per_s == pytest.approx(real.output_tokens_per_s, rel=0.03)
    assert ours.e2e_ms.p50 == pytest.approx(real.e2e_ms.p50, rel=0.05)


@pytest.mark.parametrize(
    "costs",
    [
        {"first_ms": 200},
        {"span_ms": 200},
        {"first_ms": 50, "token_ms": 10},
        {"first_ms": 100, "closing_ms": 100},
        {"held_token_ms": 5, "prompt_token_ms": 0.1},
    ],
    ids=["all at the end", "spread", "by the token", "lingering", "buffered"],
)
def test_slots_are_found_however_they_spend_their_time(costs):
    server = SlotModel(batch_limit=6, latency_ms=0.5, **costs)
    fitted = fit(readings(server))
    assert (type(fitted), fitted.batch_limit) == (SlotModel, 6)
    assert_predicts(fitted, server, [(300, 50)], Load(concurrency=20, requests=60))


@pytest.mark.slow
def test_a_slow_engine_shows_its_limits():
    fitted = fit(readings(CPU))
    assert (fitted.batch_limit, fitted.token_budget, fitted.stall_ms) == (12, 256, None)
    assert fitted.kv_tokens == pytest.approx(1500, rel=0.2)
    assert not fitted.caches_prefixes
    assert_predicts(fitted, CPU, [(40, 60), (200, 10)], Load(concurrency=6, requests=40))


@pytest.mark.slow
def test_a_batch_limit_that_is_told_and_seen_outweighs_a_closer_fit():
    *_, full_wave = (each for each in readings(CPU) if each.probe.purpose is Purpose.WAVE)
    mixed = [*readings(replace(CPU, batch_limit=10)) * 2, full_wave]
    assert fit(mixed).batch_limit < 12
    assert fit(mixed, slots=12).batch_limit == 12


@pytest.mark.slow
def test_a_full_kv_cache_is_found_though_other_probes_fit_badly():
    costs = {"prompt_step_ms": 5.0, "intake_ms": 1.4, "lookahead_steps": 1}
    server = replace(GPU, batch_limit=32, token_budget=8192, kv_tokens=30_000, **costs)
    slow_in_bursts = replace(server, latency_ms=40, intake_ms=3)
    waves = [each for each in readings(slow_in_bursts, 90) if each.probe.purpose is Purpose.WAVE]
    others = [each for each in readings(server, 90) if each.probe.purpose is not Purpose.WAVE]
    fitted = fit([*others, *waves])
    assert fitted.kv_tokens == pytest.approx(30_000, rel=0.05)
    assert fitted.context_token_ms == pytest.approx(server.context_token_ms, rel=0.2)


@pytest.mark.slow
def test_preempted_streams_do_not_swell_the_kv_cache():
    fitted = fit(readings(replace(GPU, kv_tokens=8000), budget_s=90))
    assert fitted.kv_tokens == pytest.approx(8000, rel=0.03)


def test_a_budget_in_time_is_told_from_one_in_tokens():
    server = replace(GPU, batch_limit=16, token_budget=8192, stall_ms=15.0, lookahead_steps=1)
    fitted = fit(readings(server, budget_s=45))
    assert fitted.stall_ms == pytest.approx(15, rel=0.15)
    assert (fitted.batch_limit, fitted.lookahead_steps, fitted.caches_prefixes) == (16, 1, True)
    assert_predicts(fitted, server, [(1500, 30), (100, 200)], Load(rate=15, requests=100))


@pytest.mark.parametrize("sharing", [{"shared_saving": 0.8}, {}, {"copies_prefixes": True}])
def test_what_streams_with_one_prefix_share_is_found(sharing):
    server = replace(GPU, batch_limit=16, context_token_ms=3e-4, **sharing)
    fitted = fit(readings(server, budget_s=45))
    assert fitted.copies_prefixes == server.copies_prefixes
    assert fitted.shared_saving == pytest.approx(server.shared_saving, abs=0.05)
    assert fitted.kv_tokens is None


@pytest.mark.parametrize(
    "server", [CPU, GPU, replace(GPU, batch_limit=None), SlotModel(batch_limit=1, first_ms=1000)]
)
def test_the_probes_leave_a_third_of_the_budget_for_warming_up_and_fitting(server):
    assert sum(each.duration_s for each in readings(server, budget_s=180)) < 120


def test_no_probe_is_longer_than_the_context():
    assert max(each.probe.workload.longest_context for each in readings(GPU, context=256)) <= 256
