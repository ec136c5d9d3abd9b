"""How `recommend` ranks its candidates, divides its budget and grades its answer."""

import pytest

from harness.metrics.slo import parse_slo
from harness.recommend import decide
from harness.results.recommendation import Candidate, Selection
from harness.results.sizing import Sizing

SLO = parse_slo("ttft.p99=500ms")


def candidate(name, rate, answers="acceptable", **more):
    more = {"origin": name, "failed_rate": rate and 1.1 * rate} | more
    return Candidate(engine=name, measured_as=name, rate=rate, answers=answers, **more)


def selection(*candidates, rate=100, budget_s=1800):
    asked = {"rate_source": "given", "slo": str(SLO), "gpu_price": 2, "work": ""}
    return Selection(
        rate=rate, output_tokens_per_s=1e4, budget_s=budget_s, candidates=candidates, **asked
    )


def sizing(replicas, basis):
    load = {"engine": "a", "workload": "w", "rate": 100, "slo": "", "routing": "round-robin"}
    return Sizing(replicas=replicas, predicted_replicas=replicas, basis=basis, **load)


def names(candidates):
    return [each.engine for each in candidates]


def test_speed_never_makes_up_for_wrong_or_unknown_answers():
    every = [
        candidate("wrong", 90, "wrong"),
        candidate("unsure", 50, "unknown"),
        candidate("ok", 5),
    ]
    assert names(decide.ranked(every)) == ["ok", "unsure", "wrong"]
    assert decide.leader(every[:1]) is None
    reasons = [decide.why_it_lost(each, every[2], selection()) for each in every[:2]]
    assert "are wrong" in reasons[0] and "are unknown" in reasons[1]


def test_cost_counts_the_gpus_of_a_replica():
    wide, narrow = candidate("wide", 30, gpus=4), candidate("narrow", 10)
    assert decide.leader([wide, narrow]) == narrow
    assert "75% of narrow's rate per GPU" in decide.why_it_lost(wide, narrow, selection())


def test_at_the_same_cost_the_higher_precision_wins():
    coarse, exact = candidate("q4", 200, quantised=True, e2e_ms=1), candidate("f", 200, e2e_ms=9)
    assert decide.leader([coarse, exact]) == exact
    assert decide.worth_tuning(selection(coarse, exact)) == []


def test_when_all_miss_the_slo_the_closest_leads():
    far, near = candidate("far", 0, miss_ratio=4), candidate("near", 0, miss_ratio=1.2)
    assert decide.leader([far, near]) == near


def test_a_loser_whose_probes_were_cut_short_is_not_called_slower_for_sure():
    cut = candidate("cut", 8, failed_rate=None)
    assert "may sustain more" in decide.why_it_lost(cut, candidate("a", 10), selection())


def test_only_engines_that_may_win_are_tuned_each_at_its_best_precision():
    every = selection(
        candidate("a", 20),
        candidate("a Q8_0", 30, origin="a"),
        candidate("near", 15),
        candidate("hopeless", 5),
        candidate("grid", 0, has_grid=True),
        candidate("wrong", 90, "wrong", has_grid=True),
    )
    assert names(decide.worth_tuning(every)) == ["a Q8_0", "near", "grid"]


def test_a_short_budget_tunes_less_before_it_confirms_less():
    def spare_s(budget_s):
        asked = selection(candidate("a", 30), budget_s=budget_s)
        return 0.65 * budget_s - decide.kept_for_final_s(asked, SLO, 0.65 * budget_s)

    assert spare_s(1800) > spare_s(400) > spare_s(250) > spare_s(185) >= 0
    assert spare_s(185) < 3


@pytest.mark.parametrize(
    ("answers", "sized", "basis"),
    [
        ("acceptable", sizing(5, "measured"), "measured"),
        ("unknown", sizing(5, "measured"), "unverified"),
        ("acceptable", sizing(5, "predicted"), "predicted"),
        ("acceptable", None, "predicted"),
        ("acceptable", sizing(None, "measured"), None),
        ("wrong", sizing(5, "measured"), None),
    ],
)
def test_only_a_confirmed_fleet_with_right_answers_is_measured(answers, sized, basis):
    found = decide.recommend(selection(), candidate("a", 20, answers, gpus=2), sized, checked=True)
    assert (found and found.basis) == basis
    assert found is None or (found.replicas, found.cost_per_hour) == (5, 20)
