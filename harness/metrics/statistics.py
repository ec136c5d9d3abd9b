"""Means and ratios with Student's t intervals. A sample is a whole cell, never a request."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from harness.metrics import student_t
from harness.results.metrics import CONFIDENCE, Estimate

PRIOR_PRECISION = 0.25  # Low enough that three samples on a quiet machine give a bound.


class LogRatio(Struct, frozen=True):
    """The mean of ln(a ÷ b), with its standard error and degrees of freedom."""

    mean: float
    error: float
    degrees: float

    def reach(self, alpha: float) -> float:
        """Return the distance from the mean to the one-sided bound at level `alpha`."""
        return student_t.critical_value(alpha, self.degrees) * self.error

    def p_value(self) -> float:
        """Return the chance of a mean this far above 0, if a and b were the same."""
        if self.error == 0:
            return 0.0 if self.mean > 0 else 1.0
        return student_t.tail(self.mean / self.error, self.degrees)

    def with_more(self, factor: float) -> Self:
        """Return the estimate that `factor` times as many similar samples would give."""
        degrees = (self.degrees + 1) * factor - 1
        return replace(self, error=self.error / math.sqrt(factor), degrees=degrees)


class SequentialLogRatio(LogRatio, frozen=True):
    """A log ratio whose bounds and p-value stay valid however often they are looked at.

    The evidence against a mean is the t statistic's likelihood ratio, mixed over a normal prior on
    the effect size (Lai, 1976). By Ville's inequality, the chance that it ever reaches 1 ÷ alpha
    against the true mean is alpha at most. One side has twice the evidence of both, less under 1.
    """

    def reach(self, alpha: float) -> float:
        """Return the distance to the bound, which is infinite while samples are too few."""
        count = self.degrees + 1
        spread = count + PRIOR_PRECISION
        root = (PRIOR_PRECISION / spread / ((1 + 1 / alpha) / 2) ** 2) ** (1 / count)
        if (room := spread * root - PRIOR_PRECISION) <= 0:
            return math.inf
        return self.error * math.sqrt(self.degrees * spread * (1 - root) / room)

    def p_value(self) -> float:
        if self.mean <= 0:
            return 1.0
        count = self.degrees + 1
        spread = count + PRIOR_PRECISION
        explained = self.mean**2 / (self.mean**2 + self.degrees * self.error**2)
        unexplained = 1 - explained * count / spread
        inverse = math.sqrt(spread / PRIOR_PRECISION) * unexplained ** (count / 2)
        return inverse / (2 - inverse) if inverse < 1 else 1.0


def mean(samples: Sequence[float], alpha: float = 1 - CONFIDENCE) -> Estimate:
    """Estimate the mean of a rate or a time. The interval never goes below 0."""
    centre, count = fmean(samples), len(samples)
    if count < 2:
        return Estimate(centre)
    error = math.sqrt(variance(samples) / count)
    reach = student_t.critical_value(alpha / 2, count - 1) * error
    return Estimate(centre, max(centre - reach, 0.0), centre + reach)


def samples_for(factor: float, count: int, most: int) -> int:
    """Return how many samples, up to `most`, narrow the interval of `count` by `factor`."""

    def reach(samples: int) -> float:
        return student_t.critical_value((1 - CONFIDENCE) / 2, samples - 1) / math.sqrt(samples)

    enough = (more for more in range(count + 1, most) if reach(more) * factor <= reach(count))
    return next(enough, max(most, count + 1))


def log_ratio(a: Sequence[float], b: Sequence[float], *, paired: bool) -> LogRatio:
    """Estimate ln(a ÷ b) from two or more positive samples per side, by Welch if unpaired."""
    logs_a, logs_b = [math.log(x) for x in a], [math.log(x) for x in b]
    if paired:
        gaps = [x - y for x, y in zip(logs_a, logs_b, strict=True)]
        return LogRatio(fmean(gaps), math.sqrt(variance(gaps) / len(gaps)), len(gaps) - 1)
    var_a, var_b = variance(logs_a) / len(a), variance(logs_b) / len(b)
    spread = var_a**2 / (len(a) - 1) + var_b**2 / (len(b) - 1)
    degrees = (var_a + var_b) ** 2 / spread if spread else len(a) + len(b) - 2
    return LogRatio(fmean(logs_a) - fmean(logs_b), math.sqrt(var_a + var_b), degrees)


def ratio(
    a: Sequence[float], b: Sequence[float], *, paired: bool, alpha: float = 1 - CONFIDENCE
) -> Estimate:
    """Estimate a ÷ b for positive samples. Pair them when a[i] and b[i] ran back to back."""
    if min(len(a), len(b)) < 2:
        return Estimate(math.exp(fmean(map(math.log, a)) - fmean(map(math.log, b))))
    found = log_ratio(a, b, paired=paired)
    reach = found.reach(alpha / 2)
    return Estimate(*(math.exp(found.mean + step) for step in (0, -reach, reach)))


def holm(p_values: Sequence[float], alpha: float) -> list[bool]:
    """Mark the significant tests, holding the chance of any false alarm to `alpha`."""
    significant = [False] * len(p_values)
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > alpha / (len(p_values) - rank):
            break
        significant[index] = True
    return significant
