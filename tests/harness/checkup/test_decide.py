"""Whole checkups of simulated servers, which give no /metrics."""

import random
from dataclasses import replace

import pytest

from harness.checkup import probes
from harness.metrics.waves import running_limit
from tests.harness.checkup.simulated_server import Server, check_up

LAPTOP = Server()
CRAWLING = Server(step_s=0.5, decode_s=0.3, prefill_s=0.08)
GPU = Server(step_s=0.006, decode_s=0.0002, prefill_s=0.00005)

FAULTS = {
    "one slot": (
        {"kind": "llamacpp", "slots": 1, "tells_slots": True},
        "batch_limit",
        "--parallel",
    ),
    "untold slot": ({"kind": "ollama", "slots": 1}, "batch_limit", "OLLAMA_NUM_PARALLEL"),
    "two slots": ({"slots": 2}, "batch_limit", "--max-num-seqs"),
    "static": ({"static": True}, "batch_limit", "--batching continuous"),
    "tiny KV": ({"kv_tokens": 400, "context": 400}, "kv_capacity", "--kv-cache-bytes"),
    "no cache": ({"caches": False}, "prefix_cache", "--prefix-cache"),
    "no cache, untold": ({"caches": False, "counts_cached": False}, "prefix_cache", "--prefix-c"),
    "unchunked": ({"chunk": 10**6}, "long_prompts", "--chunked-prefill"),
}


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_with_its_flag_and_nothing_else_is(name, noise):
    settings, bound, flag = FAULTS[name]
    checkup, _, _ = check_up(replace(LAPTOP, noise=noise, **settings))
    assert [each.bound for each in checkup.diagnosis] == [bound]
    assert flag in checkup.diagnosis[0].advice


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"counts_cached": False},
        {"kind": "llamacpp", "chunk": 2048, "slots": 16, "tells_slots": True, "decode_s": 0.02},
    ],
)
def test_a_healthy_server_on_a_busy_machine_gets_no_alarm(settings, seed):
    checkup, _, _ = check_up(replace(LAPTOP, noise=0.5, **settings), seed=seed)
    assert checkup.diagnosis == ()
    assert {"prefix_cache", "long_prompts", "rate_limit"} <= set(checkup.ruled_out)


def test_one_slot_gives_the_three_figures():
    checkup, cells, _ = check_up(replace(LAPTOP, slots=1))
    assert checkup.one_user_tokens_per_s == pytest.approx(1 / 0.034)
    assert checkup.peak_tokens_per_s == pytest.approx(cells[0].output_tokens_per_s)
    assert checkup.take_off_streams == 2
    assert [cell.concurrency for cell in cells] == [1, 2, 4]


def test_a_fast_server_is_taken_to_its_peak():
    checkup, cells, _ = check_up(GPU)
    assert checkup.ended == "throughput stopped growing"
    assert (cells[0].workload, checkup.diagnosis) == ("256 in / 128 out", ())
    assert 32 <= checkup.take_off_streams <= 64 <= checkup.peak_streams


def test_a_limit_counts_only_where_throughput_was_still_growing():
    assert [each.bound for each in check_up(replace(GPU, slots=12))[0].diagnosis] == ["batch_limit"]
    checkup, _, _ = check_up(replace(LAPTOP, slots=4, decode_s=0.02))
    assert checkup.diagnosis == () and "4 requests at once" in checkup.limit.message


@pytest.mark.parametrize(("server", "budget_s"), [(CRAWLING, 200), (CRAWLING, 60), (LAPTOP, 5)])
def test_it_plans_within_its_budget_and_says_what_it_left_unchecked(server, budget_s):
    checkup, _, spent_s = check_up(server, budget_s)
    assert spent_s <= budget_s and checkup.one_user_tokens_per_s
    assert "budget" in checkup.unchecked["long_prompts"]
    assert "long_prompts" not in checkup.ruled_out


def test_it_stays_within_its_token_limit():
    checkup, _, _ = check_up(GPU, token_limit=30_000)
    assert checkup.tokens_sent <= 30_000 and checkup.ended == "the token limit was reached"
    assert "batch_limit" in checkup.unchecked


def test_requests_fit_a_short_context():
    checkup, cells, _ = check_up(replace(GPU, context=128, kv_tokens=10**9), token_limit=20_000)
    assert cells[0].input_tokens + cells[0].output_tokens <= 128 * cells[0].requests_ok
    assert "context" in checkup.unchecked["long_prompts"]


@pytest.mark.parametrize("prompt", [64, 1024, 8192])
def test_slow_prefill_is_not_taken_for_a_batch_limit(prompt):
    workload = probes.ramp_request(prompt, 12).take(24)
    assert running_limit(LAPTOP.serve(workload, 8, random.Random(0))) is None
