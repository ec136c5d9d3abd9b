import pytest

from benchmarks import history_simulation as simulation
from benchmarks.history_simulation import NOISES, SLIDE, STEP, history_of, share

NORMAL = NOISES["normal"]


@pytest.mark.parametrize("noise", NOISES)
def test_series_with_no_change_seldom_raise_an_alarm(noise):
    assert share([1.0] * 30, 0.05, NOISES[noise], simulation.raises_alarm, trials=300) <= 0.02


def test_a_step_is_put_at_its_own_run():
    assert share(STEP, 0.02, NORMAL, simulation.names("8"), trials=100) >= 0.95


@pytest.mark.parametrize("spread", [0, 0.01])
@pytest.mark.parametrize(
    ("speeds", "runs"),
    [
        ([1] * 12, []),
        ([1] * 6 + [0.5] + [1] * 6, []),
        ([1] * 11 + [0.5], []),
        ([1] * 10 + [0.8] * 2, ["11"]),
        ([1] * 6 + [0.8] * 4 + [1] * 6, ["7", "11"]),
        ([1] * 8 + [0.85] * 8 + [0.7] * 8, ["9", "17"]),
        (simulation.TWO_STEPS, ["7", "9"]),
        (simulation.OLD_OUTLIER, ["12"]),
        ([0.2] + [1] * 7 + [0.85] * 5, ["9"]),
        ([1] * 7 + [0.85] * 5 + [0.2], ["8"]),
    ],
)
def test_each_lasting_change_is_named_and_one_odd_run_is_not(speeds, runs, spread):
    history = history_of(speeds, spread, NORMAL, seed=1)
    assert ([change.run for change in history.changes], history.drifts) == (runs, ())


@pytest.mark.parametrize("spread", [0, 0.01])
@pytest.mark.parametrize(
    ("speeds", "runs"),
    [
        ([1] * 11 + [0.2], ["12"]),
        ([1] * 4 + [0.2], ["5"]),
        ([1] * 11 + [5], ["12"]),
        ([1] * 5 + [0.2] + [1] * 5 + [0.8], ["12"]),
        ([1] * 7 + [0.85] * 5 + [0.6], ["13"]),
        ([*SLIDE, 0.4], ["12"]),
        ([1] * 10 + [0.2, 1], []),
        ([1] * 10 + [0.8] * 2, []),
        (STEP, []),
        (SLIDE, []),
    ],
)
def test_the_newest_run_is_suspected_until_another_tells(speeds, runs, spread):
    assert [each.run for each in history_of(speeds, spread, NORMAL, seed=1).suspects] == runs


@pytest.mark.parametrize("last", [[0.8], [0.8, 0.8], [0.8, 0.8, 0.8], [0.7, 0.4], [0.5, 0.2, 0.35]])
def test_a_slowdown_stays_in_sight_as_more_runs_come(last):
    def reported(history):
        return any(each.worse for each in (*history.changes, *history.suspects, *history.drifts))

    assert share([1] * 10 + last, 0.02, NORMAL, reported, trials=50) >= 0.95


def test_a_second_step_is_new_though_the_first_was_known():
    changes = history_of(simulation.TWO_STEPS, 0.01, NORMAL, seed=1).changes
    assert [each.new for each in changes] == [False, True]


@pytest.mark.parametrize("flat", [0, 20])
def test_ten_runs_that_each_lose_two_percent_are_drift_and_blame_no_run(flat):
    history = history_of([1] * flat + SLIDE + SLIDE[-1:] * flat, 0.005, NORMAL, seed=1)
    (drift,) = history.drifts
    assert not history.changes and drift.worse
    assert drift.change.value == pytest.approx(0.98**10 - 1, abs=0.015)
