"""What `tune` decides, on a simulated clock."""

import math
from dataclasses import replace

import pytest

from benchmarks.tuning_mock import Landscape
from benchmarks.tuning_simulation import Machine, at_random, flags_of, search_of, simulate
from harness.engines.search_space import either, numbers
from harness.metrics.slo import parse_slo
from harness.progress import Progress
from harness.results.findings import Verdict
from harness.results.metrics import Distribution
from harness.results.run import Cell
from harness.results.tuning import Ending, Stage, Trial
from harness.tune import scores
from harness.tune.decide import conclude
from harness.tune.objective import Objective, parse_objective
from harness.tune.options import grid_space
from harness.tune.search import Search, pace_of, reopened
from harness.tune.space import Space, named, propose
from tokendyno_errors import UsageError

SMALL = Search(grid_space({"a": [1, 2], "b": ["x", "y"], "c": [True, False]}), Objective(), 180)
SMALL = replace(SMALL, propose=at_random)
FLAT = Machine(lambda flags: 1.0)
ONLY_A_MATTERS = Machine(lambda flags: 2.0 if flags.get("a") == "2" else 1.0, load_noise=0.001)


def spent_s(trials):
    return sum(trial.cost_s for trial in trials)


def confirming(trials):
    return [trial for trial in trials if trial.stage is Stage.CONFIRMATION]


@pytest.mark.parametrize("seed", [200, 201])
def test_it_comes_near_the_best_of_500_settings_within_its_budget(seed):
    landscape = Landscape(seed)
    found, trials = simulate(search_of(seed), Machine(landscape.speed, landscape.fault))
    assert landscape.speed(flags_of(found.setting)) >= 0.9
    assert found.confirmed and spent_s(trials) <= 180
    assert found.gain.value == pytest.approx(1 / landscape.speed({}), rel=0.1)
    assert trials[0].setting == ()


def test_a_hopeless_trial_is_dropped_early_unless_a_slower_one_could_still_win():
    slow = Machine(lambda flags: 0.1 if flags.get("b") == "y" else 1.0, load_s=4)

    def loads_s(search):
        _, trials = simulate(replace(search, budget_s=1800), slow)
        searched = (trial for trial in trials if trial.stage is Stage.SEARCH)
        return [trial.load_s for trial in searched if ("--b", "y") in trial.setting]

    assert max(loads_s(SMALL)) < 3
    assert min(loads_s(replace(SMALL, objective=Objective("ttft_ms.p99")))) > 10


def test_a_server_that_sends_fewer_chunks_is_not_taken_for_a_slow_one():
    def load(chunks_per_s, ended):
        return [Progress(stage="", output_tokens_per_s=chunks_per_s, requests_ended=ended)] * 5

    assert pace_of(load(25, 8), load(100, 8)) == 1
    assert pace_of(load(25, 1), load(100, 8)) == 0.25
    assert pace_of(load(25, 0), load(100, 0)) is None


def test_where_no_flag_matters_it_seldom_confirms_though_the_best_trial_looks_good():
    noisy = replace(FLAT, load_noise=0.06, start_noise=0.06, drift=0.1)
    runs = [simulate(replace(SMALL, seed=seed), noisy) for seed in range(100)]
    looked_good = sum(max(t.score for t in trials) > 1.05 * trials[0].score for _, trials in runs)
    assert looked_good > 50
    assert sum(found.confirmed for found, _ in runs) <= 5
    assert all(found.setting == () for found, _ in runs if not found.confirmed)


def test_a_flag_that_contributes_nothing_is_left_out():
    found, _ = simulate(SMALL, ONLY_A_MATTERS)
    assert found.setting == (("--a", "2"),)
    gains = {each.flag[0]: (round(each.gain, 1), each.kept) for each in found.contributions}
    assert gains.pop("--a") == (2, True)
    assert set(gains.values()) == {(1, False)}


def test_flags_that_help_only_together_both_stay():
    both = replace(ONLY_A_MATTERS, speed=lambda f: 1 + ((f.get("a"), f.get("b")) == ("2", "y")))
    assert simulate(SMALL, both)[0].setting == (("--a", "2"), ("--b", "y"))


def test_the_pairs_are_fresh_and_alternate():
    found, trials = simulate(SMALL, ONLY_A_MATTERS)
    halves = confirming(trials)
    assert [bool(trial.setting) for trial in halves[:6]] == [False, True, True, False, False, True]
    earlier = {trial.repeat for trial in trials if trial not in halves}
    assert earlier.isdisjoint(trial.repeat for trial in halves)
    assert found.pairs == len(halves) // 2 and found.restarted


def test_an_engine_that_is_slow_to_start_stays_loaded_for_its_pairs():
    found, trials = simulate(SMALL, replace(ONLY_A_MATTERS, start_s=18))
    assert not found.restarted and found.pairs >= 3 and spent_s(trials) <= 180


def test_a_challenger_that_crashes_in_its_pairs_does_not_win():
    _, trials = simulate(SMALL, ONLY_A_MATTERS)
    rival = scores.challenger(trials)
    crash = Trial(setting=rival, stage=Stage.CONFIRMATION, ending=Ending.FAILED, repeat=99)
    found = conclude(SMALL.objective, [*trials, crash], finished=True)
    assert (found.setting, found.confirmed) == ((), False)


def test_an_unfinished_search_gives_its_best_so_far_without_an_interval():
    _, trials = simulate(SMALL, ONLY_A_MATTERS)
    found = conclude(SMALL.objective, trials[:-1], finished=False)
    assert (found.setting, found.confirmed, found.gain.low) == ((("--a", "2"),), False, None)


def test_if_the_defaults_do_not_run_the_grids_first_values_stand_in():
    needy = replace(ONLY_A_MATTERS, fault=lambda flags: None if "a" in flags else "needs --a")
    found, _ = simulate(replace(SMALL, propose=propose), needy)
    assert found.baseline == (("--a", "1"), ("--b", "x"), ("--c",))
    assert found.confirmed and found.setting == (("--a", "2"),)


def test_it_gives_up_when_nothing_runs():
    found, trials = simulate(search_of(0), replace(FLAT, fault=lambda flags: "a typo"))
    assert (found.baseline, found.gain, len(trials)) == (None, None, 10)


def test_it_keeps_no_time_for_pairs_while_there_is_nothing_to_confirm():
    picky = replace(FLAT, start_s=10, fault=lambda flags: "hangs" if flags else None)
    _, trials = simulate(search_of(0), picky)
    assert 165 < spent_s(trials) <= 180


def test_a_new_budget_searches_on_and_confirms_afresh():
    _, trials = simulate(SMALL, replace(ONLY_A_MATTERS, start_s=18))
    move = replace(SMALL, budget_s=1800).next_move(reopened(trials), 1800)
    assert move.stage is Stage.SEARCH and move.setting not in {trial.setting for trial in trials}
    assert not scores.pairs(reopened(trials))


def test_the_diagnosis_advice_is_tried_first():
    space = Space((either("--fast"), numbers("--servers", 1, (2, 4), relieves="front_end")))
    first = Trial(
        setting=(), stage=Stage.SEARCH, ending=Ending.MEASURED, score=1, limits=("front_end",)
    )
    assert propose(space, [first], seed=0) == (("--servers", "4"),)


def test_from_defaults_that_lie_in_the_space_it_changes_one_flag_at_a_time():
    space = Space((either("--bad"), either("--good"), numbers("--size", 2, (1, 4, 8))))
    gains = {"bad": 0.8, "good": 1.2, "size": 1.1}
    machine = replace(ONLY_A_MATTERS, speed=lambda flags: math.prod(map(gains.get, flags)))
    _, trials = simulate(Search(space, Objective(), 180), machine)
    expected = ["the defaults", "--bad", "--good", "--good --size 8"]
    assert [named(trial.setting) for trial in trials[:4]] == expected


def test_a_latency_that_halves_has_a_gain_of_a_half():
    found, _ = simulate(replace(SMALL, objective=Objective("ttft_ms.p99")), ONLY_A_MATTERS)
    assert found.confirmed and 0.49 < found.gain.low < found.gain.value < found.gain.high < 0.51


def test_with_no_goodput_to_come_closer_to_the_slo_is_still_better():
    objective = parse_objective(None, parse_slo("ttft.p99=100ms"))

    def score(goodput, ttft_ms):
        place = {"engine": "e", "workload": "w", "concurrency": 1, "rate": None, "repeat": 0}
        figures = {"duration_s": 10, "ttft_ms": Distribution(p50=ttft_ms)}
        return objective.score(goodput, Cell(verdict=Verdict.VALID, **place, **figures))

    assert 0 < score(0, 900) < score(0, 150) < score(1 / 10, 900)


@pytest.mark.parametrize(
    ("text", "name"),
    [("TTFT.p99", "ttft_ms.p99"), ("e2e_ms.mean", "e2e_ms.mean"), (None, "output_tokens_per_s")],
)
def test_an_objective_is_spelt_as_in_an_slo_or_a_gate(text, name):
    assert parse_objective(text, None).name == name


@pytest.mark.parametrize(
    ("text", "cause"), [("ttft.p98", "no statistic .p98"), ("goodput", "--slo")]
)
def test_an_objective_that_cannot_be_measured_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_objective(text, None)
