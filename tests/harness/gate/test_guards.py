"""What the gate checks at each kind of load, and that no pass rests on less."""

import math

import pytest
from msgspec.structs import replace

from harness.gate.decide import decide
from harness.gate.decision import Check, Decision, Outcome, Side
from harness.gate.options import GateRules
from harness.gate.stopping import Effort, Pacer
from harness.load.spec import Load
from harness.metrics.compute import measure
from harness.results.metrics import Distribution, Sessions
from harness.results.run import Point
from reports import formats
from reports.views.gate import gate_document
from tests.harness.gate.speeds import STEADY, cells, side
from tests.harness.metrics.made_records import records_of, request

NOTHING = Distribution()
SESSIONS = Sessions(
    started=9,
    completed=9,
    time_ms=NOTHING,
    first_ttft_ms=NOTHING,
    later_ttft_ms=NOTHING,
    cache_hit_share=None,
    ideal_cache_hit_share=None,
    idle_share=0.9,
)
EMBEDDINGS = {"inputs_per_s": 9, "input_tokens_per_s": 90, "ttft_ms": NOTHING, "tpot_ms": NOTHING}
PACED = {
    "rate": {"concurrency": None, "rate": 10.0},
    "replay": {"concurrency": None},
    "sessions": {"sessions": SESSIONS},
    "embeddings at a rate": {"concurrency": None, "rate": 10.0, **EMBEDDINGS},
}
SLICED, WHOLE = Point("w", 8, None), Point("whole", 8, None)


def having(**fields):
    return [replace(cell, **fields) for cell in cells(STEADY)]


def judged(old, new, **rules):
    return decide([(side(old), side(new))], GateRules(**rules))


def not_passed(decision):
    return {c.subject: c.outcome for c in decision.checks if c.outcome is not Outcome.PASS}


@pytest.mark.parametrize("load", PACED)
@pytest.mark.parametrize("metric", ["output_tokens_per_s", "requests_per_s", "goodput_per_s"])
def test_where_the_load_sets_the_throughput_latency_decides(load, metric):
    def taking(e2e_ms):
        rates = {"requests_per_s": 10, "goodput_per_s": 10}
        return having(e2e_ms=Distribution(mean=e2e_ms), **rates, **PACED[load])

    def against(e2e_ms):
        return not_passed(judged(taking(100), taking(e2e_ms), metrics=(metric,)))

    assert against(102) == {}
    assert against(110) == {"e2e_ms.mean": Outcome.FAIL}
    assert against(None) == {"e2e_ms.mean": Outcome.NOT_COMPARABLE}


@pytest.mark.parametrize(
    ("figure", "before", "after", "outcome"),
    [
        ("ttft_ms", 50, 70, None),
        ("ttft_ms", 50, 80, Outcome.FAIL),
        ("ttft_ms", 1, 4, None),  # The client's own delays are as large.
        ("ttft_ms", 1, 20, Outcome.FAIL),
        ("ttft_ms", 50, None, Outcome.NOT_COMPARABLE),
        ("ttft_ms", None, None, Outcome.NOT_COMPARABLE),
        ("tpot_ms", 10, 12, None),
        ("tpot_ms", 10, 13, Outcome.FAIL),
        ("tpot_ms", 0, 0, None),
        ("tpot_ms", 10, None, Outcome.NOT_COMPARABLE),
    ],
)
def test_the_same_throughput_does_not_excuse_a_guarded_figure(figure, before, after, outcome):
    old, new = (having(**{figure: Distribution(mean=ms)}) for ms in (before, after))
    assert not_passed(judged(old, new)) == ({f"{figure}.mean": outcome} if outcome else {})


@pytest.mark.parametrize(
    "fields", [EMBEDDINGS, {"requests_ok": 8, "output_tokens": 8, "tpot_ms": NOTHING}]
)
def test_a_figure_that_the_replies_cannot_have_is_not_guarded(fields):
    assert judged(having(**fields), having(**fields)).outcome is Outcome.PASS


@pytest.mark.parametrize(
    ("times_ms", "outcome"),
    [
        ((30, 50, 90, 40, 70), Outcome.PASS),  # It could be 60% slower, but not twice as slow.
        ((15, 50, 170, 25, 100), Outcome.INCONCLUSIVE),
        ((40, 80, 160, 50, 130), Outcome.INCONCLUSIVE),
    ],
)
def test_a_guard_bears_noise_up_to_twice_its_margin(times_ms, outcome):
    new = [
        replace(c, ttft_ms=Distribution(mean=ms)) for c, ms in zip(having(), times_ms, strict=True)
    ]
    assert judged(having(), new).outcome is outcome


def test_a_wide_margin_widens_the_guards_and_a_gated_metric_keeps_the_narrow_one():
    old, new = having(), having(ttft_ms=Distribution(mean=90))
    assert judged(old, new, margin=0.2).outcome is Outcome.PASS
    new = having(ttft_ms=Distribution(mean=60))
    assert judged(old, new, metrics=("ttft.mean",)).outcome is Outcome.FAIL


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [(0, 1, Outcome.FAIL), (1, 8, Outcome.FAIL), (2, 3, Outcome.PASS), (8, 1, Outcome.PASS)],
)
def test_rare_failures_are_compared_with_the_baselines(before, after, outcome):
    old, new = (having(requests_ok=1000, requests_failed=count) for count in (before, after))
    assert judged(old, new).outcome is outcome


def test_a_pass_says_how_many_requests_it_saw():
    decision = judged(having(requests_ok=200), having(requests_ok=200))
    text = formats.render(gate_document(decision, "", False), {}, "markdown")
    assert "sent 1,000 requests and failed none, so it fails under 0.3% of them" in text


def test_a_slowdown_late_in_a_cell_is_not_averaged_away():
    def taken(slow_requests):
        requests = [request(140 * at) for at in range(200 - slow_requests)]
        start_ms = 140 * len(requests)
        requests += [request(start_ms + 185 * at, 50, (15,) * 9) for at in range(slow_requests)]
        found = measure(records_of(requests, Load(concurrency=1)))
        kept = ("output_tokens_per_s", "late_tokens_per_s", "ttft_ms", "tpot_ms")
        return having(**{name: getattr(found, name) for name in kept})

    assert taken(0)[0].late_tokens_per_s == pytest.approx(10 / 0.140)
    assert not_passed(judged(taken(0), taken(30))) == {"late_tokens_per_s": Outcome.FAIL}


def live(*whole_candidates, **slices):
    """Judge three even rounds of slices, and these pairs of the unbroken load."""
    taken = [
        replace(cell, **(slices if engine == "b" and cell.repeat == 6 else {}))
        for engine in "ab"
        for cell in cells([100] * 7, engine=engine, is_slice=True, requests_ok=500)
    ]
    for repeat, fields in enumerate(whole_candidates):
        whole = replace(having(late_tokens_per_s=100, requests_ok=500)[0], workload="whole")
        taken += [replace(whole, engine="a", repeat=repeat)]
        taken += [replace(whole, engine="b", repeat=repeat, **fields)]
    results = side(taken, alternated=True).results
    return decide([(Side(results, "a"), Side(results, "b"))], GateRules())


def test_one_pair_of_a_stated_load_passes_it_and_a_slow_one_is_repeated():
    worn = {"late_tokens_per_s": 60}
    assert live({"late_tokens_per_s": 90}).outcome is Outcome.PASS
    assert live(worn).undecided() == {WHOLE}
    assert not_passed(live(worn, worn, worn)) == {"late_tokens_per_s": Outcome.FAIL}
    assert not_passed(live({"requests_failed": 1})) == {"requests": Outcome.FAIL}


def test_a_failed_request_counts_though_its_round_was_cut_short():
    assert not_passed(live(requests_failed=1)) == {"requests": Outcome.FAIL}


def next_load(rounds, whole, outcome=Outcome.PASS, spent_s=0.0, left_s=math.inf):
    pacer = Pacer(5, {SLICED: Effort(rounds, 2.0 * rounds), WHOLE: whole})
    check = Check(subject="requests", outcome=outcome, reason="", point=SLICED)
    return pacer.next_load(Decision(checks=(check,), margin=0.05), spent_s, left_s)


def test_the_stated_load_goes_after_one_round_and_before_the_rounds_that_decide():
    owed, done = Effort(unbroken=True, expected_s=900), Effort(1, 900, unbroken=True)
    assert [next_load(rounds, owed) for rounds in (0, 1, 9)] == [SLICED, WHOLE, WHOLE]
    assert [next_load(rounds, done) for rounds in (1, 9)] == [SLICED, None]
    assert next_load(9, done, Outcome.INCONCLUSIVE, spent_s=1000) == SLICED
    assert next_load(1, owed, Outcome.FAIL) is None


def test_a_budget_too_short_for_the_stated_load_is_spent_on_slices():
    owed = Effort(unbroken=True, expected_s=900)
    assert next_load(1, owed, left_s=60) == SLICED
    assert next_load(9, owed, Outcome.INCONCLUSIVE, left_s=60) == SLICED
