"""Draws samples of token counts that represent their distribution at any sample size."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable
from statistics import NormalDist, fmean
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tokendyno_errors import WorkloadError

MAX_TOKENS = 2**24
MAX_BINS = 500
_GRID_POINTS = 4096
_COUNT = r"(\d{1,3}(?:[,_]\d{3})+|\d{1,12})"
_RANGE = re.compile(rf"{_COUNT}(?:\s*(?:-|–|\.\.)\s*{_COUNT})?")


class Lengths(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A distribution cut off at `min` and `max`: draws outside them do not occur."""

    distribution: Literal["uniform", "exponential", "lognormal", "histogram"] = "uniform"
    min: int = 1
    max: int
    mean: float | None = None  # Of the exponential, before it is cut off.
    median: float | None = None  # Of the log-normal, likewise.
    sigma: float = 1.0
    bins: tuple[tuple[int, int, float], ...] = ()  # A histogram's shortest, longest and weight.

    def __post_init__(self) -> None:
        if not 1 <= self.min <= self.max <= MAX_TOKENS:
            raise ValueError(f"lengths must rise from at least 1 to at most {MAX_TOKENS:,}")
        needed = {"exponential": "mean", "lognormal": "median"}.get(self.distribution)
        for name, value in (("mean", self.mean), ("median", self.median)):
            if name == needed and not 0 < (value or 0) < math.inf:
                raise ValueError(f"the {self.distribution} distribution needs a positive {name}")
            if name != needed and value is not None:
                raise ValueError(f"the {self.distribution} distribution takes no {name}")
        if not 0 < self.sigma <= 10:
            raise ValueError("sigma must be above 0 and at most 10")
        if bool(self.bins) != (self.distribution == "histogram") or len(self.bins) > MAX_BINS:
            raise ValueError(f"a histogram needs 1 to {MAX_BINS} bins, and nothing else takes any")
        if not all(1 <= low <= high and 0 < weight < math.inf for low, high, weight in self.bins):
            raise ValueError("a bin is [shortest, longest, weight], and its weight is above 0")

    def __str__(self) -> str:
        return str(self.max) if self.min == self.max else f"{self.min}-{self.max}"

    def capped(self, cap: int) -> "Lengths":
        return replace(self, min=min(self.min, cap), max=min(self.max, cap))

    def strata(self, count: int) -> list[int]:
        """Return the mean of each of `count` equally likely slices, shortest first.

        Unlike random draws, four of these have the same mean as four thousand.
        """
        if self.min == self.max:
            return [self.max] * count
        each = max(1, _GRID_POINTS // count)
        low, high = self._cdf(self.min - 0.5), self._cdf(self.max + 0.5)
        step = (high - low) / (count * each)
        quantile = self._bin_quantiles() if self.bins else self._quantile
        grid = [quantile(low + (point + 0.5) * step) for point in range(count * each)]
        means = (fmean(grid[start : start + each]) for start in range(0, len(grid), each))
        return [min(max(round(mean), self.min), self.max) for mean in means]

    def _bin_quantiles(self) -> Callable[[float], float]:
        """Return the inverse of `_cdf`, which is straight between the edges of the bins."""
        edges = sorted({edge for low, high, _ in self.bins for edge in (low - 0.5, high + 0.5)})
        weights = [self._cdf(edge) for edge in edges]

        def quantile(weight: float) -> float:
            at = min(max(bisect_left(weights, weight), 1), len(edges) - 1)
            part = (weight - weights[at - 1]) / ((weights[at] - weights[at - 1]) or 1)
            return edges[at - 1] + part * (edges[at] - edges[at - 1])

        return quantile

    def _cdf(self, length: float) -> float:
        if self.bins:
            return sum(
                weight * min(max((length - low + 0.5) / (high - low + 1), 0), 1)
                for low, high, weight in self.bins
            )
        if self.mean:
            return -math.expm1(-length / self.mean)
        if self.median:
            return NormalDist(math.log(self.median), self.sigma).cdf(math.log(length))
        return length / MAX_TOKENS / 2

    def _quantile(self, share: float) -> float:
        share = min(max(share, 1e-15), 1 - 1e-15)
        if self.mean:
            return -self.mean * math.log1p(-share)
        if self.median:
            return math.exp(NormalDist(math.log(self.median), self.sigma).inv_cdf(share))
        return share * MAX_TOKENS * 2


def parse_lengths(value: int | str | Lengths) -> Lengths:
    """Read `128` or `100-1024`."""
    if isinstance(value, Lengths):
        return value
    match = _RANGE.fullmatch(str(value).strip())
    if match is None:
        raise WorkloadError(f"{value!r} is not a length. Write it as 128 or as 100-1024.")
    low, high = (int(bound.replace(",", "")) for bound in (match[1], match[2] or match[1]))
    try:
        return Lengths(min=low, max=high)
    except ValueError as error:
        raise WorkloadError(f"{value!r} is not a length: {error}.") from error
