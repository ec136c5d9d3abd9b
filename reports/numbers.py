"""Formats numbers for people. A value that was not measured becomes a dash."""

import math
from collections.abc import Sequence

from harness.results.metrics import Estimate

MISSING = "–"


def decimals(value: float) -> int:
    """Return the number of decimal places that gives three significant digits."""
    if value == 0:
        return 0
    return min(max(2 - math.floor(math.log10(abs(float(f"{value:.3g}")))), 0), 4)


def number(value: float | None) -> str:
    """Write at least three significant digits: 12,345 or 123 or 12.3 or 0.123."""
    if value is None or not math.isfinite(value):
        return MISSING
    return f"{value:,.{decimals(value)}f}"


def with_interval(estimate: Estimate | None) -> str:
    """Write an estimate as 123 ± 4, or as 16.6 (0–40.7) if its interval reaches zero."""
    if estimate is None or estimate.low is None or estimate.high is None:
        return number(estimate.value if estimate else None)
    value, places = number(estimate.value), decimals(estimate.value)
    if estimate.low <= 0 < estimate.high:
        return f"{value} (0–{estimate.high:,.{places}f})"
    return f"{value} ± {estimate.half_width:,.{places}f}"


def whole(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"


def percent(share: float | None) -> str:
    if share is None:
        return MISSING
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"


def size(count_bytes: float | None) -> str:
    if count_bytes is None:
        return MISSING
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count_bytes >= scale:
            return f"{number(count_bytes / scale)} {unit}"
    return f"{count_bytes:.0f} B"


def clock(seconds: float) -> str:
    """Write a duration as 4:05 or 1:04:05."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}" + ("" if count == 1 else "s")


def listed(words: Sequence[str], most: int | None = None) -> str:
    """Join words as "a, b and c", or as "a, b and 5 more" if there are more than `most`."""
    if most and len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1:,} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)
