"""Each server here has one fault or one harmless habit, and no model: it only copies codes."""

import json
import math

import pytest

import tokendyno
from tests.harness.verify.copier import copied, copier

pytestmark = pytest.mark.usefixtures("undrawn")
ENDPOINTS = ["completions", "chat", "responses", "messages"]


@pytest.fixture
def verified(tmp_path):
    def verify(fault=lambda turn: None, probes=1000, tells_cache=True, **settings):
        load = {"input_len": "700", "output_len": "24", "concurrency": [8], "telemetry": False}
        if "workloads" in settings:
            del load["input_len"], load["output_len"]
        if "rate" in settings:
            del load["concurrency"]
        with copier(fault, tells_cache) as server:
            run = tokendyno.verify(
                engines=[server.url], probes=probes, out=tmp_path / "run", **load | settings
            )
        (found,) = run.results.verification
        return found

    return verify


def is_probe(turn):
    return "ticket_id" in turn.prompt


def every(count, change, when=lambda turn: turn.others):
    """Make a fault that changes each `count`th of the turns that meet a condition."""
    seen = []

    def fault(turn):
        if when(turn):
            seen.append(None)
            if len(seen) % count == 0:
                change(turn)

    return fault


def swap(turn):
    """Send the reply of a probe that is in flight, if there is one."""
    turn.tokens = [*next(filter(is_probe, turn.others), turn).tokens]


def splice(turn):
    """Keep the first half of the code, and take the rest from another probe."""
    turn.tokens = turn.tokens[:15] + next(filter(is_probe, turn.others)).tokens[15:]


def beside_a_probe(turn):
    return is_probe(turn) and any(map(is_probe, turn.others))


def one_character(turn):
    turn.say("!" * 40)


def nonsense(turn):
    turn.say(" ".join(turn.chance.sample(["zu", "fob", "ke", "Ola", "mi", "tr", "vex"], 7)))


def other_digits(turn):
    turn.say('1204-5531-7718"')


def end_early(turn):
    del turn.tokens[7:]


def break_off(turn):
    end_early(turn)
    turn.breaks_off = True


def nan(turn):
    turn.logprob = math.nan


def crash(turn):
    turn.status = 500


def with_logprobs(turn):
    return turn.others and turn.body.get("logprobs")


def probe_in_company(turn):
    return turn.others and is_probe(turn)


FAULTS = {
    "swapped replies": (every(60, swap, beside_a_probe), "crosstalk"),
    "a code in another's reply": (
        every(40, swap, lambda turn: not is_probe(turn) and any(map(is_probe, turn.others))),
        "crosstalk",
    ),
    "spliced replies": (every(100, splice, beside_a_probe), "crosstalk"),
    "one character above one stream": (every(1, one_character), "garbage"),
    "one character, rarely": (every(150, one_character, probe_in_company), "garbage"),
    "nonsense, rarely": (every(150, nonsense, probe_in_company), "garbage"),
    "other digits": (every(50, other_digits, probe_in_company), "lost_recall"),
    "early ends": (every(150, end_early, probe_in_company), "early_end"),
    "early ends of the workload only": (
        every(20, end_early, lambda turn: turn.others and not is_probe(turn)),
        "early_end",
    ),
    "streams that break off": (every(50, break_off), "early_end"),
    "a NaN logprob": (every(80, nan, with_logprobs), "not_finite"),
    "errors": (every(40, crash, probe_in_company), "error"),
}
# These take many probes to show.
RARE = (
    "spliced replies",
    "one character, rarely",
    "nonsense, rarely",
    "other digits",
    "early ends",
    "errors",
)


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_a_sound_server_passes(verified, endpoint):
    found = verified(probes=60, endpoint=endpoint)
    assert (found.outcome, found.crosstalk, found.faults) == ("pass", 0, ())
    assert found.recall_alone == found.recall_loaded == 1
    assert found.rarest_fault == pytest.approx(1 - 0.05 ** (1 / found.probes), abs=1e-4)
    assert 0.9 * 724 < max(each.prompt_tokens for each in found.depths) <= 724
    reached = {each.condition: each.reached for each in found.coverage}
    assert (reached["cache_hit"], reached["cancel"], reached["preemption"]) == (True, True, None)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in RARE else ()) for name in FAULTS]
)
def test_a_fault_under_load_fails(verified, name):
    fault, kind = FAULTS[name]
    found = verified(fault)
    assert found.outcome == "fail"
    assert found.faults[0].kind == kind
    assert (found.crosstalk > 0) == (kind == "crosstalk")
    assert "batch" in found.faults[0].conditions


@pytest.mark.parametrize("endpoint", ENDPOINTS[1:])
def test_cross_talk_is_found_on_every_protocol(verified, endpoint):
    assert verified(every(10, swap), endpoint=endpoint).crosstalk > 0


@pytest.mark.parametrize("tells_cache", [True, False])
def test_a_fault_after_a_cache_hit_is_named(verified, tells_cache):
    found = verified(every(1, other_digits, lambda turn: turn.cached), tells_cache=tells_cache)
    assert found.outcome == "fail"
    assert "cache_hit" in found.faults[0].conditions


def test_a_fault_after_a_cancel_is_named(verified):
    found = verified(every(1, one_character, lambda turn: turn.after_cancel))
    assert found.outcome == "fail"
    assert "cancel" in found.faults[0].conditions


@pytest.mark.slow
def test_a_fault_that_strikes_at_random_fails_although_the_control_has_it_too(verified):
    found = verified(every(23, other_digits, is_probe))
    assert (found.outcome, found.faults[0].kind) == ("fail", "lost_recall")


def keeping(head, tail):
    def truncate(turn):
        if is_probe(turn) and len(text := turn.prompt) > head + tail:
            kept = text[:head] + text[-tail:]
            turn.say(copied(kept) if kept.count("ticket_id") > 1 else '12345"')

    return truncate


@pytest.mark.parametrize("fault", [keeping(0, 2000), keeping(1000, 1000)], ids=["head", "middle"])
def test_a_truncated_context_fails_although_the_control_fails_too(verified, fault):
    found = verified(fault)
    assert (found.outcome, found.faults[0].kind) == ("fail", "lost_recall")
    assert 300 < found.faults[0].beyond_tokens < 400
    assert found.faults[0].conditions == ()


def test_recall_that_is_lost_at_depth_only_under_load_is_named(verified):
    found = verified(every(1, other_digits, lambda turn: turn.others and turn.prompt_tokens > 500))
    assert (found.outcome, found.recall_alone) == ("fail", 1)
    assert "batch" in found.faults[0].conditions
    assert 300 < found.faults[0].beyond_tokens < 400


def misses(share, when=lambda turn: True):
    """Make a weak model, which always misses the same codes."""

    def weak(turn):
        if is_probe(turn) and when(turn) and int("".join(turn.tokens[:4])) % 100 < 100 * share:
            other_digits(turn)

    return weak


@pytest.mark.slow
def test_a_models_own_misses_are_no_fault(verified):
    found = verified(misses(0.05), probes=300)
    assert found.outcome == "pass"
    assert found.recall_loaded < 1
    assert found.rarest_miss > found.rarest_fault


def test_a_weak_model_does_not_hide_garbage(verified):
    weak, faulty = misses(0.1), every(100, one_character, probe_in_company)
    found = verified(lambda turn: (weak(turn), faulty(turn)))
    assert (found.outcome, found.faults[0].kind) == ("fail", "garbage")


@pytest.mark.slow
def test_half_of_the_recall_at_depth_is_no_pass(verified):
    found = verified(misses(0.55, lambda turn: turn.prompt_tokens > 500), probes=50)
    assert found.outcome != "pass"


def babble(turn):
    """Reply as random weights do: with text that depends only on the prompt."""
    turn.say(f"{chr(0x4E00 + len(turn.prompt) % 999)} lorem ipsum" + " dolor" * 40)


def test_a_model_that_recalls_nothing_is_unknown(verified):
    found = verified(babble)
    assert (found.outcome, found.recall_alone) == ("unknown", 0)
    assert "Random weights" in found.reason


@pytest.mark.slow
def test_a_model_that_recalls_nothing_fails_if_load_changes_its_output(verified):
    found = verified(lambda turn: turn.say(" dolor" * 40) if turn.others else babble(turn))
    assert (found.outcome, found.faults[0].kind) == ("fail", "other_output")


@pytest.mark.slow
def test_a_server_that_samples_is_not_failed_for_its_luck(verified):
    def sample(turn):
        if "boat" in turn.prompt[:60]:
            turn.say(str(turn.chance.random()))

    unlucky = every(30, other_digits, is_probe)
    found = verified(lambda turn: (sample(turn), unlucky(turn)), probes=200)
    assert (found.outcome, found.rarest_miss) == ("pass", None)


def think(turn):
    if is_probe(turn):
        turn.thoughts = [" hm"] * 90


def think_aloud(turn):
    if is_probe(turn):
        turn.tokens = ["<think>", *[" hm", " so", " well"] * 30, "</think>", *turn.tokens]


@pytest.mark.parametrize("reason", [think, think_aloud])
def test_a_reasoning_model_is_given_time_to_answer(verified, reason):
    found = verified(reason, probes=30, endpoint="chat")
    assert (found.outcome, found.recall_loaded) == ("pass", 1)


def test_right_reasoning_does_not_excuse_a_wrong_answer(verified):
    def fault(turn):
        think(turn)
        turn.thoughts += turn.tokens if is_probe(turn) else []
        if turn.others:
            nonsense(turn)

    assert verified(fault, endpoint="chat").outcome == "fail"


def test_a_server_that_turns_the_load_away_is_unknown(verified):
    found = verified(every(2, lambda turn: setattr(turn, "status", 429)), probes=30)
    assert found.outcome == "unknown"
    assert "429" in found.reason


def test_an_open_loop_is_verified_too(verified):
    found = verified(probes=30, rate=[300])
    assert (found.outcome, found.load) == ("pass", "300 req/s")


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.slow
def test_valid_json_is_compared_alone_and_under_load(verified, tmp_path, broken):
    schema = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"type": "object"}}}
    bodies = (
        {"messages": [{"role": "user", "content": f"Item {n}"}], "response_format": schema}
        for n in range(40)
    )
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, bodies)))

    def answer(turn):
        if "response_format" in turn.body:
            turn.say('{"a": 1' if broken and turn.others else '{"a": 1}')

    found = verified(answer, probes=200, workloads=[str(log)])
    assert found.valid_alone.share == 1
    if broken:
        assert (found.outcome, found.faults[0].kind) == ("fail", "invalid_output")
    else:
        assert (found.outcome, found.valid_loaded.share) == ("pass", 1)
