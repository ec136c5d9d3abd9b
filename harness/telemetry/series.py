"""Computes means and increases of sampled values over the duration of a load."""

from collections.abc import Iterable

import numpy as np

# On an H200, GPM's counters show work 0.10 to 0.16 s after it ran.
ACTIVITY_LAG_S = 0.2


class Series:
    """The samples of one value. Each method returns None if there are too few of them."""

    def __init__(
        self, points: Iterable[tuple[int, float | None]], start_ns: int, end_ns: int
    ) -> None:
        known = [(time_ns, value) for time_ns, value in points if value is not None]
        self.times_s = np.array([(time_ns - start_ns) / 1e9 for time_ns, _ in known])
        self.values = np.array([value for _, value in known], dtype=float)
        self.duration_s = max(end_ns - start_ns, 1) / 1e9
        self._inside = (self.times_s >= 0) & (self.times_s <= self.duration_s)
        # The last sample before the load and the first after it, or the nearest that there are.
        self._before = max(int(np.searchsorted(self.times_s, 0, side="right")) - 1, 0)
        self._after = min(int(np.searchsorted(self.times_s, self.duration_s)), len(known) - 1)

    def mean(self) -> float | None:
        """Return a gauge's mean, weighted by time because the samples thin out during a cell."""
        times_s = self.times_s[self._inside]
        if not times_s.size:
            return None
        edges = [0.0, *((times_s[1:] + times_s[:-1]) / 2), self.duration_s]
        return float(np.average(self.values[self._inside], weights=np.diff(edges)))

    def peak(self) -> float | None:
        return float(self.values[self._inside].max()) if self._inside.any() else None

    def increase(self) -> float | None:
        """Return a counter's increase across the load, or None if a restart reset it."""
        if self._after <= self._before:
            return None
        increase = float(self.values[self._after] - self.values[self._before])
        return increase if increase >= 0 else None

    def rate(self) -> float | None:
        """Return the increase per second of a counter that also moves outside the load."""
        increase = self.increase()
        if increase is None:
            return None
        return increase / float(self.times_s[self._after] - self.times_s[self._before])

    def activity(self) -> float | None:
        """Return the load's mean activity, from shares that each cover the preceding interval.

        The shares lag behind the work, and the first and last reach beyond the load. Their activity
        still belongs to it, and averaging over their whole length would make a short cell look
        idle.
        """
        if self._after <= self._before:
            return None
        end = int(np.searchsorted(self.times_s, self.duration_s + ACTIVITY_LAG_S)) + 1
        lengths_s = np.diff(self.times_s[self._before : end])
        active_s = float(lengths_s @ self.values[self._before + 1 : end])
        return min(active_s / self.duration_s, 1.0)
