"""Parses `--budget`, the time that a command may take, and tracks how much of it is left."""

import math
import re
import time
from collections.abc import Callable

from tokendyno_errors import UsageError
from workloads.time_units import SECONDS_PER_UNIT

MAX_BUDGET_S = 7 * 24 * 3600
CLOSING_SHARE, CLOSING_S = 0.2, (4.0, 20.0)
_PART = r"(\d+\.?\d*|\.\d+) *(ms|s|min|m|h) *"


class Budget:
    """A time limit that starts when it is created, so it includes the engines' start-up."""

    def __init__(self, total_s: float = math.inf, now: Callable[[], float] = time.monotonic):
        self.total_s = total_s
        self._now = now
        self._began = now()

    @classmethod
    def of(cls, given: str | float | None) -> "Budget":
        """Start the budget that the user gave, or an unlimited one if they gave none."""
        return cls() if given is None else cls(parse_budget(given))

    def counting_from(self, earlier: "Budget") -> "Budget":
        """Return a budget of this length that started when another did."""
        budget = Budget(self.total_s, self._now)
        budget._began = earlier._began
        return budget

    @property
    def spent_s(self) -> float:
        return self._now() - self._began

    @property
    def left_s(self) -> float:
        return max(self.total_s - self.spent_s, 0.0)

    @property
    def for_load_s(self) -> float:
        """The time left for load, once some is kept back to stop the engines and write a report."""
        closing_s = min(max(CLOSING_SHARE * self.total_s, CLOSING_S[0]), CLOSING_S[1])
        return self.left_s - min(closing_s, self.total_s / 3)


def parse_budget(given: str | float) -> float:
    """Convert `90s`, `5m`, `1h30m` or a bare number of seconds to seconds."""
    text = str(given).strip().lower()
    text += "s" if re.fullmatch(r"[\d.]+", text) else ""
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise UsageError(f"The budget {given!r} cannot be read. Write it as in 90s, 5m or 1h30m.")
    parts = re.findall(_PART, text)
    seconds = sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in parts)
    if not 0 < seconds <= MAX_BUDGET_S:
        raise UsageError(f"The budget must be above zero and a week at most, not {given}.")
    return seconds


def in_words(seconds: float) -> str:
    """Format seconds in the way that `--budget` takes them: 45s, 2m10s or 1h5m."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    parts = ((hours, "h"), (minute, "m"), (0 if hours else second, "s"))
    return "".join(f"{count}{unit}" for count, unit in parts if count) or "0s"
