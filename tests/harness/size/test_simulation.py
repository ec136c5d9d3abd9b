"""The simulator, against queueing theory and against cases small enough to work out by hand."""

import math
import time

import numpy as np
import pytest
from msgspec.structs import replace

from harness.load.spec import Load
from harness.results.sizing import BatchingModel, SlotModel
from harness.size.simulator.simulation import Simulation, metrics_of, records_of
from tests.harness.size.simulated import GPU, workload
from workloads.build import build
from workloads.request import Request
from workloads.spec import parse_spec

STEPS_OF_10_MS = BatchingModel(decode_ms=((1, 10.0), (2, 10.0)))


def token_times_ms(simulation, index):
    chunks = records_of(simulation, simulation.jobs).chunks
    return chunks["time_ns"][chunks["request"] == index] / 1e6


def replayed(server, *requests):
    """Each request is (arrival in ms, input, output)."""
    made = (Request(arrival_s=at / 1e3, input_tokens=i, output_tokens=o) for at, i, o in requests)
    return Simulation(server, workload(made), Load())


@pytest.mark.parametrize(
    "server",
    [replace(STEPS_OF_10_MS, batch_limit=1), SlotModel(batch_limit=1, first_ms=10, token_ms=10)],
    ids=["batching", "slots"],
)
def test_one_place_and_fixed_lengths_wait_as_in_m_d_1(server):
    service_ms, busy = 100, 0.6
    load = Load(rate=busy * 1e3 / service_ms, requests=15_000)
    waited_ms = metrics_of(Simulation(server, workload([(8, 10)]), load)).e2e_ms.mean - service_ms
    assert waited_ms == pytest.approx(busy * service_ms / (2 * (1 - busy)), rel=0.06)


@pytest.mark.parametrize(
    "server",
    [
        BatchingModel(decode_ms=((1, 2.0), (3, 2.0)), batch_limit=3),
        SlotModel(batch_limit=3, first_ms=2, token_ms=2),
    ],
    ids=["batching", "slots"],
)
def test_three_places_and_exponential_lengths_wait_as_in_m_m_c(server):
    lengths = np.random.default_rng(10).geometric(1 / 500, 30_000)
    places, offered, service_ms = 3, 1.8, 2 * lengths.mean()
    load = Load(rate=offered * 1e3 / service_ms)
    simulation = Simulation(server, workload((8, int(each)) for each in lengths), load)
    full = offered**places / math.factorial(places) / (1 - offered / places)
    erlang_c = full / (full + sum(offered**k / math.factorial(k) for k in range(places)))
    expected_ms = erlang_c * service_ms / (places - offered)
    assert metrics_of(simulation).ttft_ms.mean == pytest.approx(expected_ms, rel=0.1)


def test_each_step_reads_one_more_token_of_context_and_a_newcomer_joins_the_next():
    server = replace(STEPS_OF_10_MS, context_token_ms=1.0)
    simulation = replayed(server, (0, 10, 5), (35, 4, 1))
    assert token_times_ms(simulation, 0) == pytest.approx([10, 30, 51, 73, 96])
    assert token_times_ms(simulation, 1) == pytest.approx([73])


def test_a_step_planned_ahead_delays_a_newcomer_by_that_step():
    simulation = replayed(replace(STEPS_OF_10_MS, lookahead_steps=1), (0, 10, 9), (25, 4, 1))
    assert token_times_ms(simulation, 1) == pytest.approx([50])


@pytest.mark.parametrize(
    ("budget", "stall_ms"), [({}, 1010), ({"token_budget": 201}, 210), ({"stall_ms": 49.5}, 60)]
)
def test_a_long_prompt_stalls_the_others_by_one_budget(budget, stall_ms):
    server = replace(STEPS_OF_10_MS, prompt_token_ms=1.0, **budget)
    simulation = replayed(server, (0, 1, 40), (25, 1000, 1))
    assert np.diff(token_times_ms(simulation, 0)).max() == pytest.approx(stall_ms)


def test_a_full_kv_cache_preempts_the_newest_which_then_computes_it_all_again():
    server = replace(STEPS_OF_10_MS, prompt_token_ms=0.1, kv_tokens=250)
    simulation = replayed(server, (0, 100, 100), (1, 100, 100))
    older, newer = token_times_ms(simulation, 0), token_times_ms(simulation, 1)
    assert (len(older), len(newer)) == (100, 100)
    before = newer[newer <= older[-1]]
    assert len(before) == 25
    assert newer[25] == pytest.approx(older[-1] + 10 + 0.1 * 125)


@pytest.mark.parametrize(("kv_tokens", "cached"), [(None, [0, 0, 100]), (150, [0, 0, 26])])
def test_a_prefix_is_reused_as_far_as_it_is_still_cached(kv_tokens, cached):
    def request(first):
        blocks = (first, first + 1)
        return Request(input_tokens=110, output_tokens=2, blocks=blocks, block_tokens=(26, 74))

    server = replace(STEPS_OF_10_MS, caches_prefixes=True, kv_tokens=kv_tokens)
    simulation = Simulation(server, workload(map(request, (1, 5, 1))), Load(concurrency=1))
    assert [job.cached_tokens for job in simulation.jobs] == cached


def sharers(count, streams, **changes):
    """Requests with one prefix of 100 tokens, in the order in which they were sent."""
    request = Request(input_tokens=101, output_tokens=10, blocks=(1,), block_tokens=(100,))
    server = replace(STEPS_OF_10_MS, caches_prefixes=True, **changes)
    simulation = Simulation(server, workload([request] * count), Load(concurrency=streams))
    return sorted(simulation.jobs, key=lambda job: job.index)


def test_streams_with_one_prefix_hold_it_once():
    together = sharers(4, 4, kv_tokens=160)
    assert max(job.first_ms for job in together) < min(job.end_ms for job in together)


def test_a_cached_prefix_takes_room_when_no_other_stream_holds_it():
    def request(block):
        return Request(input_tokens=101, output_tokens=60, blocks=(block,), block_tokens=(100,))

    server = replace(STEPS_OF_10_MS, caches_prefixes=True, kv_tokens=300)
    due = zip((0.0, 1.0, 2.0, 2.01), map(request, (1, 2, 1, 2)), strict=True)
    trace = workload(replace(each, arrival_s=second) for second, each in due)
    jobs = Simulation(server, trace, Load(requests=4)).jobs
    assert [job.index for job in jobs if job.stretches] == [3]  # It was preempted.


@pytest.mark.parametrize(("saving", "read_tokens"), [(0, 400), (0.5, 250), (1, 100)])
def test_a_shared_prefix_costs_less_to_read_by_the_saving(saving, read_tokens):
    last = sharers(4, 4, context_token_ms=1.0, shared_saving=saving)[-1]
    step_ms = (last.last_ms - last.first_ms) / 9
    assert step_ms == pytest.approx(10 + read_tokens + 4 * 5, rel=0.05)


def test_where_each_stream_needs_a_copy_only_one_that_is_left_over_is_reused():
    assert [job.cached_tokens for job in sharers(4, 2)] == [0, 100, 100, 100]
    assert [job.cached_tokens for job in sharers(4, 2, copies_prefixes=True)] == [0, 0, 100, 100]


def test_sub_agents_run_side_by_side_and_the_main_agent_waits_for_both():
    turns = [
        Request(input_tokens=1, output_tokens=1),
        Request(input_tokens=1, output_tokens=5, after=0, agent=1),
        Request(input_tokens=1, output_tokens=2, after=1, agent=2),
        Request(input_tokens=1, output_tokens=1, after=2, think_ms=7),
        Request(input_tokens=1, output_tokens=1),
    ]
    server = SlotModel(first_ms=10, token_ms=10)
    jobs = Simulation(server, workload(turns), Load(concurrency=1)).jobs
    assert {job.index: job.sent_ms for job in jobs} == {0: 0, 1: 10, 2: 10, 3: 67, 4: 77}


def test_each_router_does_what_it_is_for():
    def routed(spec, routing, rate, server=GPU):
        requests = build(parse_spec(spec), 600)
        return metrics_of(Simulation(server, requests, Load(rate=rate), 4, routing))

    talks = {each: routed("multi-turn", each, 5) for each in ("round-robin", "prefix-aware")}
    assert talks["prefix-aware"].cached_tokens > 1.5 * talks["round-robin"].cached_tokens
    narrow = replace(GPU, batch_limit=2)
    by_turn = routed("high-variance", "round-robin", 10, narrow)
    assert routed("high-variance", "least-loaded", 10, narrow).ttft_ms.p99 < by_turn.ttft_ms.p99


def test_the_seed_is_the_only_randomness():
    def figures(seed):
        return metrics_of(
            Simulation(GPU, workload([(90, 9)]), Load(rate=200, requests=99, seed=seed))
        )

    assert figures(1) == figures(1) != figures(2)


def test_sampling_the_gaps_of_a_long_load_changes_no_other_figure(monkeypatch):
    simulation = Simulation(GPU, build(parse_spec("chat"), 400), Load(rate=10))
    whole = metrics_of(simulation)
    monkeypatch.setattr("harness.size.simulator.simulation.MOST_CHUNKS", 20_000)
    sampled = metrics_of(simulation)
    for name in ("output_tokens_per_s", "ttft_ms", "tpot_ms", "e2e_ms"):
        assert getattr(sampled, name) == getattr(whole, name)
    assert sampled.itl_ms.count < whole.itl_ms.count / 2
    assert sampled.itl_ms.p50 == pytest.approx(whole.itl_ms.p50, rel=0.05)


def test_the_work_grows_with_the_requests_and_no_faster():
    chat = build(parse_spec("chat"))

    def cpu_s(requests):
        began = time.process_time()
        Simulation(GPU, chat, Load(rate=100, requests=requests), 8, "least-loaded")
        return time.process_time() - began

    assert cpu_s(20_000) < 25 * cpu_s(2_000)
