"""Each rule on records made to provoke it, and on healthy records that come close."""

import heapq

import numpy as np
import pytest

from harness.load.records import WorkerHealth
from harness.load.spec import Load
from harness.metrics.compute import measure
from harness.protocols.outcome import Outcome
from harness.verdict.judge import judge, verdict_of
from harness.verdict.rules.steadiness import queue_growth
from tests.harness.metrics.made_records import MS, closed_loop, records_of, request

FOUR = Load(concurrency=4)


def findings_of(requests, load=FOUR, **header):
    records = records_of(requests, load, **header)
    return judge(records, measure(records))


def found(requests, load=FOUR, **header):
    return {each.code: each.severity for each in findings_of(requests, load, **header)}


def worker(**fields):
    return {"workers": (WorkerHealth(host="here", **fields),)}


def queue(rate, seed, count=300, slots=8):
    """Poisson arrivals at a server that takes 140 ms for each of `slots` requests at a time."""
    arrivals_ms = np.cumsum(np.random.default_rng(seed).exponential(size=count))
    free_ms, requests = [0.0] * slots, []
    for due_ms in arrivals_ms * (1e3 * count / rate / arrivals_ms[-1]):
        begun_ms = max(due_ms, heapq.heappop(free_ms))
        heapq.heappush(free_ms, begun_ms + 140)
        requests.append(request(due_ms, begun_ms - due_ms + 50))
    return records_of(requests, Load(rate=rate))


def test_a_healthy_loop_draws_nothing():
    assert found(closed_loop()) == {}


def test_the_gravest_finding_comes_first_and_gives_the_verdict():
    notes = findings_of(closed_loop(rounds=5))
    suspect = findings_of(closed_loop(rounds=5), **worker(loop_lag_ms=50))
    invalid = findings_of(closed_loop(rounds=5, asked_output_tokens=99), **worker(loop_lag_ms=50))
    assert [verdict_of(each) for each in (notes, suspect, invalid)] == [
        "valid",
        "suspect",
        "invalid",
    ]
    assert [finding.severity for finding in invalid] == ["invalid", "suspect", "note"]
    assert all(finding.advice for finding in invalid)


@pytest.mark.parametrize(("failed", "severity"), [(1, "suspect"), (2, "invalid")])
def test_over_one_percent_of_failures_is_invalid(failed, severity):
    requests = closed_loop() + [request(0, outcome=Outcome.ERROR_EVENT)] * failed
    assert found(requests) == {"failed_requests": severity}


def test_a_cell_in_which_everything_was_cancelled_is_invalid():
    assert found(closed_loop(outcome=Outcome.CANCELLED)) == {"nothing_measured": "invalid"}


@pytest.mark.parametrize(
    ("columns", "header", "expected"),
    [
        ({"asked_output_tokens": 11}, {}, {"short_output": "invalid"}),
        ({"asked_output_tokens": 11}, {"ignore_eos": False}, {}),
        ({"asked_output_tokens": 9}, {"ignore_eos": False}, {"long_output": "invalid"}),
        ({"input_tokens": 101}, {}, {}),
        ({"input_tokens": 90}, {}, {"prompt_mismatch": "invalid"}),
        ({"input_tokens": 130}, {}, {"prompt_mismatch": "invalid"}),
        ({"input_tokens": 130, "cached_tokens": 24}, {"chat": True}, {}),
        ({"input_tokens": 130}, {"exact_prompts": False}, {}),
        ({"cached_tokens": 60}, {}, {"warm_cache": "invalid"}),
        ({"cached_tokens": 60}, {"intended_reuse": 0.6}, {}),
        ({"cached_tokens": 60}, {"intended_reuse": None}, {}),
        ({"cached_tokens": 99}, {"intended_reuse": None}, {"warm_cache": "suspect"}),
        ({"cached_tokens": 99}, {"chat": True}, {"warm_cache": "invalid"}),
        ({"cached_tokens": 24}, {"chat": True, "prompt_overhead": 30}, {}),
        ({"cached_tokens": 0}, {"intended_reuse": 0.6}, {"cache_missed": "note"}),
        ({"cached_tokens": -1}, {"intended_reuse": 0.6}, {}),
        ({}, worker(cpu_s=4.1, wall_s=4.2), {"client_saturated": "suspect"}),
        ({}, worker(cpu_s=0.1, wall_s=0.1), {}),
        ({}, worker(loop_lag_ms=8), {"loop_lag": "suspect"}),
        ({}, worker(loop_lag_ms=3, max_loop_lag_ms=80), {}),
        ({}, worker(lost="it exited with 1"), {"worker_lost": "invalid"}),
        ({}, worker(clock_uncertainty_ns=90 * MS), {"clock_uncertain": "suspect"}),
        ({}, worker(clock_uncertainty_ns=MS), {}),
        ({}, {"streams": 3}, {"low_concurrency": "suspect"}),
    ],
    ids=str,
)
def test_one_change_to_a_healthy_loop(columns, header, expected):
    assert found(closed_loop(**columns), **header) == expected


def test_long_replies_do_not_make_up_for_short_ones():
    requests = [request(0, asked_output_tokens=asked) for asked in (5, 15)]
    assert found(requests)["short_output"] == "invalid"


def test_a_client_that_keeps_45_of_256_in_flight_is_invalid():
    requests = [request(800 * n + 656, due_ms=800 * n) for n in range(100)]
    (finding, *_) = findings_of(requests, Load(concurrency=256))
    assert (finding.code, finding.severity) == ("low_concurrency", "invalid")
    assert "45.0 of 256" in finding.message


@pytest.mark.parametrize(
    ("sent_ms", "severity"),
    [
        (lambda due: due + 1, None),
        (lambda due: due + 40, "suspect"),
        (lambda due: 2 * due, "invalid"),
    ],
)
def test_an_open_loop_that_sends_late(sent_ms, severity):
    requests = [request(sent_ms(due_ms), due_ms=due_ms) for due_ms in range(0, 5_000, 50)]
    assert found(requests, Load(rate=20)).get("send_lag") == severity


def waves(first_ttfts_ms, rounds=4):
    """Streams whose first requests have these TTFTs, and whose later ones have 50 ms."""
    later = [
        request(ttft_ms + 90 + 140 * turn) for turn in range(rounds) for ttft_ms in first_ttfts_ms
    ]
    return [request(0, ttft_ms) for ttft_ms in first_ttfts_ms] + later


def test_a_compile_at_the_start_is_caught():
    assert found(waves([12_000] * 64), Load(concurrency=64))["cold_start"] == "suspect"


def test_a_compile_is_caught_in_a_cell_of_one_wave():
    for ttft_ms, expected in ((12_000, True), (700, False)):
        requests = [request(0, ttft_ms, [10] * 200)] * 8
        assert ("cold_start" in found(requests, Load(concurrency=8))) == expected


def test_a_first_wave_that_queues_for_prefill_is_not_a_cold_start():
    in_turn, in_one_step = [50 * n for n in range(1, 65)], [50 * 64] * 64
    for ttfts_ms in (in_turn, in_one_step):
        assert verdict_of(findings_of(waves(ttfts_ms), Load(concurrency=64))) == "valid"


def test_a_first_wave_that_waits_for_a_static_batch_is_not_a_cold_start():
    steps = [10] * 300
    first = [request(0, 50, steps), *[request(1, 3_100, steps)] * 3]
    later = [request(6_101 + 3_050 * turn, 50, steps) for turn in range(3) for _ in range(4)]
    assert "cold_start" not in found(first + later)


def test_all_at_once_with_a_long_tail_draws_nothing():
    lengths = np.random.default_rng(0).integers(100, 1_024, 256)
    requests = [request(n * 0.4, 20 + 12 * n, [5] * length) for n, length in enumerate(lengths)]
    assert found(requests, Load(concurrency=256)) == {}


def test_a_pause_of_the_whole_server_is_caught_but_not_a_prefill_or_a_preemption():
    paused = [request(0, 50, [10] * 50 + [9_000] + [10] * 50)] * 2
    assert found(paused, Load(concurrency=2))["server_paused"] == "suspect"
    long_prompt, short_prompt = request(545, 9_000, input_tokens=4_000), request(545, 9_000)
    assert "server_paused" not in found([*paused, long_prompt], Load(concurrency=3))
    assert "server_paused" in found([*paused, short_prompt], Load(concurrency=3))
    assert "server_paused" not in found([*paused, request(0, 50, [10] * 999)], Load(concurrency=3))
    assert "server_paused" not in found(
        paused, Load(concurrency=2), **worker(max_loop_lag_ms=8_900)
    )


def batching_server(lengths, streams, step_ms, token_ms, chunk=8192, stall_at=None):
    """A closed loop on a server with chunked prefill. Step `stall_at` takes 1.6 s longer."""
    waiting, running, done, now_ms, step = list(lengths), [], [], 0.0, 0
    while waiting or running:
        while waiting and len(running) < streams:
            length, tokens = waiting.pop()
            running.append(
                {"sent": now_ms, "length": length, "left": length, "tokens": tokens, "times": []}
            )
        room = chunk
        for each in running:
            taken = min(room, each["left"])
            each["left"], room = each["left"] - taken, room - taken
        now_ms += step_ms + (chunk - room) * token_ms + (1_600 if step == stall_at else 0)
        step += 1
        for each in [each for each in running if not each["left"]]:
            each["times"].append(now_ms)
            if len(each["times"]) == each["tokens"]:
                running.remove(each)
                sizes = dict.fromkeys(["input_tokens", "asked_input_tokens"], each["length"])
                times = each["times"]
                done.append(request(each["sent"], times[0] - each["sent"], np.diff(times), **sizes))
    return found(done, Load(concurrency=streams))


def drawn(seed, count, prompts, outputs):
    draw = np.random.default_rng(seed).integers
    return list(zip(draw(*prompts, count), draw(*outputs, count), strict=True))


@pytest.mark.parametrize("step", [1, 5, 100, 240, 300, None])
def test_one_stall_is_caught_on_a_busy_server_that_always_has_prompts_waiting(step):
    codes = batching_server(drawn(0, 256, (600, 1400), (150, 350)), 128, 12, 0.012, stall_at=step)
    assert len(codes.keys() & {"server_paused", "cold_start"}) == (step is not None)


@pytest.mark.parametrize("streams", [1, 4, 16])
@pytest.mark.parametrize("chunk", [512, 100_000])
@pytest.mark.parametrize(("step_ms", "token_ms"), [(5, 0.1), (40, 3), (400, 30)])
def test_a_rare_long_prompt_is_no_stall_on_a_fast_server_or_a_slow_one(
    streams, chunk, step_ms, token_ms
):
    for seed in range(3):
        lengths = drawn(seed, 3 * streams + 3, (20, 200), (10, 60))
        lengths.insert(2 + seed, (8_000 if seed else 600, 20))
        assert "server_paused" not in batching_server(lengths, streams, step_ms, token_ms, chunk)


def test_a_stall_before_a_first_token_is_caught_but_not_a_wait_for_the_next_arrival():
    before, after = closed_loop(1, 20), [request(4_600 + 140 * turn) for turn in range(20)]
    assert "server_paused" in found([*before, request(2_800, 1_700), *after], Load(concurrency=1))
    assert "server_paused" not in found([*before, request(4_400), *after], Load(rate=5.0))


@pytest.mark.parametrize(
    ("load_share", "least", "most"), [(0.85, 0, 2), (1.15, 17, 20), (2, 20, 20)]
)
def test_the_queue_grows_past_capacity_and_seldom_under_it(load_share, least, most):
    rate = load_share * 8 / 0.140
    assert least <= sum(bool(queue_growth(queue(rate, seed))) for seed in range(20)) <= most


def test_few_requests_mark_their_percentiles_and_not_the_cell():
    (finding,) = findings_of(closed_loop(rounds=5))
    assert (finding.code, finding.severity) == ("few_samples", "note")
    assert finding.figures == ("ttft_ms.p99", "tpot_ms.p99", "e2e_ms.p99", "stall_ms.p99")


def test_a_run_that_is_mostly_tail_marks_its_throughput():
    (finding,) = findings_of([*closed_loop(), request(4_060, 50, [10] * 999)])
    assert (finding.code, finding.severity) == ("mostly_ramp", "note")
    assert "output_tokens_per_s" in finding.figures
