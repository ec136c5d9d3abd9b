"""A stream is not the model. Each figure is right, or null with a finding that names the cause."""

import random
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

import pytest

from harness.metrics.compute import measure
from harness.metrics.slo import parse_slo
from tests.harness.load import gateways
from tests.harness.load.gateways import Seen, generated, reads_of
from tests.harness.load.loadgen import fixed
from workloads.request import Request
from workloads.workload import Workload

WORDS = (" the", " of", " time", " and", " a", " in")
PLAIN = generated(100, 5, [" the"] * 40)
NOTES = {"few_samples", "coalesced_chunks", "single_burst"}
CAPTURES = sorted((Path(__file__).parents[1] / "protocols/captures").glob("*/*.sse"))


@pytest.fixture
def seen(tmp_path):
    def see(*replies, **options):
        return Seen(tmp_path, [reads_of(reply) for reply in replies], **options)

    return see


def random_gateways(dice, reply, ttft_ms):
    """The reply after a random chain of them, and the codes that may excuse a missing figure."""
    tokens, causes = len(reply.chunks), set()

    def draws(*codes):
        if drawn := dice.random() < 0.3:
            causes.update(codes)
        return drawn

    held = ("buffered_stream", "buffered_tail", "single_burst")
    if draws("hidden_reasoning", "usage_too_high"):
        reply = gateways.hiding(reply, int(tokens * dice.uniform(0.4, 0.8)), dice.random() < 0.5)
    elif draws("usage_too_low", "usage_too_high", "tokens_unknown"):
        reply = gateways.miscounting(reply, dice.choice([0, 0.3, 0.6, 2, 10]))
    if draws(*held):
        reply = gateways.merging(reply, dice.choice([2, 3, 5, 12, 30, 999]))
    if draws(*held):
        size = dice.choice([2, 4, 7, 20, 100, 999])
        reply = gateways.buffering(reply, size, spare_first=dice.random() < 0.3)
    elif draws(*held):
        reply = gateways.flushing(reply, dice.choice([10, 50, 250, 1_000]))
    if draws():
        reply = gateways.padding(reply, dice.choice([1, 3, 10]), ttft_ms)
    if draws("lingering_stream"):
        reply = gateways.lingering(reply, dice.choice([5, 300, 3_000]), dice.random() < 0.5)
    return reply, causes


@pytest.mark.parametrize("first_seed", range(0, 600, 200))
def test_through_random_gateways_a_figure_is_right_or_null_with_its_cause(seen, first_seed):
    for seed in range(first_seed, first_seed + 200):
        dice = random.Random(seed)
        ttft_ms, tpot_ms, tokens = dice.uniform(40, 900), dice.uniform(3, 40), dice.randint(40, 200)
        reply = generated(ttft_ms, tpot_ms, dice.choices(WORDS, k=tokens))
        e2e_ms = reply.done_ms
        reply, causes = random_gateways(dice, reply, ttft_ms)
        cell = seen(reply, reply)
        truths = {  # Each with how far it may be off, if that is more than 6%.
            "ttft_ms.p50": (ttft_ms, max(21, 2 * tpot_ms)),
            "tpot_ms.p50": (tpot_ms, 0),
            "itl_ms.p50": (tpot_ms, tpot_ms / 2),  # A timed flush rounds each gap.
            "e2e_ms.p50": (e2e_ms, 21),
            "output_tokens": (2 * tokens, 0),
            "output_tokens_per_s": (1e3 * tokens / e2e_ms, 0),
        }
        for figure, (truth, slack) in truths.items():
            value = attrgetter(figure)(cell.metrics)
            marking = {code for code, finding in cell.findings.items() if finding.marks(figure)}
            story = seed, figure, value, truth, set(cell.findings)
            if value is None:
                assert marking & causes, story
            elif value != pytest.approx(truth, rel=0.06, abs=slack):
                # Up to eight tokens at once look just like speculation, and can only be marked.
                assert "coalesced_chunks" in marking, story
                assert figure != "ttft_ms.p50" or value - truth < 9 * tpot_ms, story


@pytest.mark.parametrize(
    "reply",
    [gateways.buffering(PLAIN, 999), gateways.buffering(PLAIN, 25), gateways.merging(PLAIN, 40)],
    ids=["whole", "blocks", "one event"],
)
def test_buffering_hides_the_latencies_and_leaves_the_throughput(seen, reply):
    cell = seen(reply)
    assert cell.metrics.ttft_ms.p50 is cell.metrics.tpot_ms.p50 is cell.metrics.itl_ms.p50 is None
    assert cell.metrics.output_tokens_per_s == pytest.approx(40 / 0.295, rel=0.01)
    assert (cell.verdict, "buffered" in cell.findings["buffered_stream"].message) == ("suspect", 1)


def test_a_few_buffered_replies_are_left_out_of_the_latencies(seen):
    cell = seen(gateways.buffering(PLAIN, 999), *[PLAIN] * 9)
    assert (cell.metrics.tpot_ms.count, cell.metrics.tpot_ms.mean) == (9, pytest.approx(5))
    assert (cell.verdict, cell.findings["buffered_stream"].severity) == ("valid", "note")


def test_goodput_is_unknown_only_if_the_slo_needs_a_hidden_figure(seen):
    records = seen(gateways.buffering(PLAIN, 999)).records
    assert measure(records, parse_slo("tpot=1ms")).goodput_per_s is None
    assert measure(records, parse_slo("e2e=1s")).goodput_per_s > 0


@pytest.mark.parametrize("word", [" the", "x"])
@pytest.mark.parametrize("empty", [1, 3, 10, 50])
def test_empty_chunks_during_prefill_are_no_tokens_whatever_room_the_usage_leaves(
    seen, word, empty
):
    reply = gateways.padding(gateways.merging(generated(300, 5, [word] * 40), 2), empty, 300)
    assert seen(reply).metrics.ttft_ms.p50 == pytest.approx(305)


def test_reasoning_that_is_only_counted_leaves_tpot_and_throughput_right(seen):
    cell = seen(gateways.hiding(generated(100, 5, [" the"] * 160), 120, declared=True))
    assert (cell.metrics.tpot_ms.p50, cell.metrics.output_tokens) == (pytest.approx(5), 160)
    assert cell.metrics.ttft_ms.p50 is None
    assert "120 reasoning tokens" in cell.findings["hidden_reasoning"].message


@pytest.mark.parametrize(
    ("pieces", "claimed", "code"),
    [
        ([" a"] * 60, 20, "usage_too_low"),
        (["x"] * 60, 20, "usage_too_low"),
        ([" one two three"] * 20, 20, "usage_too_low"),
        ([" a"] * 2, 20, "usage_too_high"),
        ([" a"], 20, "usage_too_high"),
        ([" a"] * 20, 2**31 - 1, "usage_too_high"),
        ([" a"] * 20, 0, "tokens_unknown"),
        ([" a"] * 20, -5, "tokens_unknown"),
    ],
)
def test_a_usage_that_the_text_contradicts_counts_for_nothing(seen, pieces, claimed, code):
    usage = {"prompt_tokens": 16, "completion_tokens": claimed}
    cell = seen(replace(generated(100, 5, pieces), usage=usage))
    assert (cell.metrics.requests_ok, cell.verdict) == (1, "suspect")
    assert cell.metrics.output_tokens_per_s is cell.metrics.tpot_ms.p50 is None
    assert "usage" in cell.findings[code].message


def own(*texts):
    requests = (Request(input_tokens=len(t.encode()) // 4, output_tokens=40, text=t) for t in texts)
    return Workload(name="own", requests=tuple(requests))


@pytest.mark.parametrize(
    ("workload", "counted", "cut"),
    [
        (fixed(1, 3_000, 40), [512], True),
        (fixed(1, 3_000, 40), [2_048], True),
        (fixed(1, 3_000, 40), [3_400], False),
        (own("word " * 3_000), [512], True),
        (own("x=f(y); " * 1_500), [2_048], True),
        (own("unremarkable " * 1_000), [1_000], False),
        (own(*("字" * length for length in (2_000, 3_000, 4_000))), [512] * 3, True),
        (own(*("字" * length for length in (2_000, 3_000, 4_000))), [1_000, 1_500, 2_000], False),
    ],
)
def test_a_text_prompt_that_was_cut_is_less_work_than_asked(seen, workload, counted, cut):
    replies = [replace(PLAIN, usage=PLAIN.usage | {"prompt_tokens": count}) for count in counted]
    cell = seen(*replies, workload=workload)
    assert ("prompt_mismatch" in cell.findings, cell.verdict == "invalid") == (cut, cut)


def call(**function):
    return {"tool_calls": [{"index": 0, "function": function}]}


THOUGHT = {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": " so"}]}]}
REASONED = {"completion_tokens": 40, "completion_tokens_details": {"reasoning_tokens": 20}}
HONEST = {
    "plain": PLAIN,
    "speculation, a chunk a step": gateways.merging(generated(85, 5, [" word"] * 400), 4),
    "speculation, a chunk a token": gateways.buffering(generated(100, 5, [" a"] * 99), 16, True),
    "halves of characters, as vLLM sends them": generated(100, 5, ["", "", "🦙"] * 20),
    "whole characters, as llama.cpp does": replace(
        generated(100, 15, ["🦙"] * 60), usage={"completion_tokens": 180}
    ),
    "special tokens that llama.cpp counts and does not send": replace(
        generated(100, 10, [" a"] * 100),
        usage={"completion_tokens": 199},
        fields={"timings": {"predicted_n": 199}},
    ),
    "a tool call": replace(
        generated(100, 7, [call(name="get_weather"), *[call(arguments='"a')] * 29]),
        usage={"completion_tokens": 42},
    ),
    "streamed reasoning": replace(
        generated(100, 5, [{"reasoning_content": " so"}] * 20 + [" the"] * 20), usage=REASONED
    ),
    "content as parts": replace(generated(100, 5, [THOUGHT] * 20 + [" the"] * 20), usage=REASONED),
    "counts as floats": replace(PLAIN, usage={"completion_tokens": 40.0}),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_server_stays_valid_with_its_true_figures(seen, name):
    cell = seen(HONEST[name])
    assert cell.verdict == "valid", cell.findings
    assert cell.metrics.ttft_ms.p50 == pytest.approx(100)
    assert cell.metrics.tpot_ms.p50 == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize(("tpot_ms", "lag_ms"), [(0, 0), (0.2, 18), (1, 18), (2, 18)])
def test_a_very_fast_server_stays_valid_though_a_busy_client_reads_it_in_heaps(
    seen, tpot_ms, lag_ms
):
    reply = generated(10, tpot_ms, [" the"] * 128)
    cell = seen(gateways.flushing(reply, 2 * lag_ms) if lag_ms else reply, lag_ms=lag_ms)
    assert cell.verdict == "valid", cell.findings
    assert cell.metrics.tpot_ms.p50 == pytest.approx(tpot_ms, abs=0.25)


def test_every_real_capture_that_succeeds_stays_valid(tmp_path):
    checked = 0
    for capture in CAPTURES:
        events = [part + b"\n\n" for part in capture.read_bytes().split(b"\n\n") if part]
        reads = [(100 + 5 * place, data) for place, data in enumerate(events)]
        cell = Seen(tmp_path, [reads], workload=fixed(1, 1, 99))
        if cell.metrics.requests_ok and b'"completion_tokens"' in capture.read_bytes():
            assert set(cell.findings) - {"warm_cache"} <= NOTES, capture
            assert cell.metrics.output_tokens and cell.metrics.ttft_ms.p50, capture
            checked += 1
    assert checked > 15
