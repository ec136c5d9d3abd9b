import pytest

from benchmarks import history_simulation as simulation
from benchmarks.history_simulation import NOISES, SLIDE, STEP, history_of, share

NORMAL = NOISES["normal"]


@pytest.mark.parametrize("noise", ["normal", "with outliers"])
def test_series_with_no_change_seldom_raise_an_alarm(noise):
    assert share([1.0] * 30, 0.05, NOISES[noise], simulation.raises_alarm, trials=300) <= 0.02


def test_a_step_is_put_at_its_own_run():
    assert share(STEP, 0.02, NORMAL, simulation.names_the_eighth, trials=100) >= 0.95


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
    ],
)
def test_each_lasting_change_is_named_and_one_odd_run_is_not(speeds, runs, spread):
    history = history_of(speeds, spread, NORMAL, seed=1)
    assert ([change.run for change in history.changes], history.drifts) == (runs, ())


@pytest.mark.parametrize("flat", [0, 20])
def test_ten_runs_that_each_lose_two_percent_are_drift_and_blame_no_run(flat):
    history = history_of([1] * flat + SLIDE + SLIDE[-1:] * flat, 0.005, NORMAL, seed=1)
    (drift,) = history.drifts
    assert not history.changes and drift.worse
    assert drift.change.value == pytest.approx(0.98**10 - 1, abs=0.015)
