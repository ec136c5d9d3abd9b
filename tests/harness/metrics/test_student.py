import math

import pytest
from scipy import stats

from harness.metrics.student_t import critical_value, tail

DEGREES = [1, 1.001, 1.37, 2, 3, 4.5, 9, 29.99, 200, 5_000, 1_000_000]


@pytest.mark.parametrize("degrees", DEGREES)
def test_the_tail_is_scipys(degrees):
    sizes = [0, 1e-300, 1e-6, 0.1, 0.9, 1, 1.7, 1.75, 2.5, 6, 30, 1e4, 1e12, math.inf]
    points = [sign * size for size in sizes for sign in (1, -1)]
    expected = stats.t.sf(points, degrees)
    assert [tail(t, degrees) for t in points] == pytest.approx(expected, rel=1e-8, abs=1e-300)


@pytest.mark.parametrize("degrees", DEGREES)
def test_critical_values_are_scipys(degrees):
    alphas = [1e-12, 1e-6, 0.05 / 64, 0.025, 0.05, 0.3, 0.4999, 0.5, 0.8, 0.975]
    expected = stats.t.isf(alphas, degrees)
    assert [critical_value(each, degrees) for each in alphas] == pytest.approx(expected, rel=1e-8)
