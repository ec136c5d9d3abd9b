import numpy as np
import pytest
from scipy import stats

from harness.metrics.statistics import holm, log_ratio, mean, ratio

A = [101.0, 97.5, 104.2, 99.1, 102.8]
B = [95.0, 93.9, 99.0, 91.2, 96.1]


def test_a_mean_has_scipys_interval():
    low, high = stats.ttest_1samp(A, 0).confidence_interval()
    assert (mean(A).low, mean(A).high) == pytest.approx((low, high))


@pytest.mark.parametrize("paired", [True, False])
def test_a_ratio_has_scipys_interval_and_p_value(paired):
    def oracle(**options):
        if paired:
            return stats.ttest_rel(np.log(A), np.log(B), **options)
        return stats.ttest_ind(np.log(A), np.log(B), equal_var=False, **options)

    found = ratio(A, B, paired=paired)
    assert (found.low, found.high) == pytest.approx(np.exp(oracle().confidence_interval()))
    p_value = log_ratio(A, B, paired=paired).p_value()
    assert p_value == pytest.approx(oracle(alternative="greater").pvalue)


def test_one_sample_gives_no_interval_and_so_no_tie():
    found = ratio([4.0], [4.0], paired=True)
    assert (found.value, found.half_width) == (1, None)


def test_holm_stops_at_the_first_test_that_misses_its_step():
    assert holm([0.03, 0.01, 0.04], 0.05) == [False, True, False]
    assert holm([0.02, 0.01, 0.04], 0.05) == [True, True, True]
