"""Reads each row's arrival time, which may be a number or a date in any usual spelling.

dateutil is many times slower, and guesses row by row where this module refuses. It swaps day and
month when only that gives a valid date, and it takes a time with no date to be today's.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

from workloads.readers import columns
from workloads.readers.columns import Names, Row, RowError, key_of, number, quote
from workloads.readers.rows import Rows
from workloads.spec import WorkloadSpec
from workloads.time_units import SECONDS_PER_UNIT

_UNIT_SUFFIX = re.compile(r"[\s_(\[]+(s|ms|us|ns|sec|secs|seconds)[)\]]?$|(?<=[a-z])(Ms|Us|Ns)$")
_UNTIMED = "Records with no time, which are sent with the record before them: {:,}."
MAX_SPAN_S = 1e10
_DATE_SIGN = re.compile(r":|\d[-/]\d|[A-Za-z]{3}.*\d|\d\.\d\d?\.\d")
_DAY_AND_TIME = re.compile(
    r"(?P<day>.+?)(?:[\sT,:]+?(?P<hour>\d{1,2}):(?P<minute>\d\d)(?P<rest>:\d\d(?:[.,]\d+)?)?"
    r"\s*(?P<half>[AP]M)?\s*(?P<utc>Z|UTC|GMT)?\s*(?P<offset>[+-]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE,
)
_NAMED_MONTH = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y")
_DAY_FORMATS = {
    "dmy": ("%Y %m %d", *_NAMED_MONTH, "%d %m %Y", "%d %m %y"),
    "mdy": ("%Y %m %d", *_NAMED_MONTH, "%m %d %Y", "%m %d %y"),
}


class Arrivals:
    """Gives rows their arrival times. `unit` is the format's, and `mark` is the decimal mark."""

    def __init__(
        self,
        rows: Rows,
        spec: WorkloadSpec,
        unit: str | None,
        mark: str | None,
        tally: Counter[str],
    ) -> None:
        self._rows, self._spec, self._unit, self._mark, self._tally = rows, spec, unit, mark, tally
        self._column: str | None = None
        self._clock: Callable[[object], float] | None = None
        self._untimed = 0
        self._latest_s: dict[int | None, float] = {None: 0.0}  # In each session, and in the file.

    @property
    def timed(self) -> bool:
        """Whether any row so far had a time."""
        return self._clock is not None

    def look_in(self, names: Names) -> None:
        self._column = self._column or time_column(names, self._spec.time_column)

    def take(self, row: Row, session: int | None = None) -> float | None:
        """Take the row's time. A row with none gets that of the previous row of its session."""
        value = row.pop(self._column, None) if self._column else None
        if session is not None and session in self._latest_s and value in (None, ""):
            arrival_s = self._latest_s[session]
        elif value is None:
            arrival_s = self._latest_s[None]
            self._untimed += 1
        else:
            self._clock = self._clock or self._choose_clock(row.names, value)
            arrival_s = self._clock(value)
        self._latest_s[None] = self._latest_s[session] = arrival_s
        if self._clock is None:
            return None
        if self._untimed:
            self._tally[_UNTIMED] = self._untimed
        return arrival_s

    def _choose_clock(self, names: Names, first: object) -> Callable[[object], float]:
        assert self._column is not None
        key, name, rows = self._column, names[self._column], self._rows
        if isinstance(first, str) and _DATE_SIGN.search(first):
            return DateClock(
                name, self._spec.date_order, lambda: (row.get(key) for _, row in rows if row)
            )
        suffix = _UNIT_SUFFIX.search(name)
        named = suffix and (suffix[1] or suffix[2]).lower()
        named = named and ("s" if named[0] == "s" else named)
        epoch = _epoch_unit(number(first, name, self._mark))
        unit = self._spec.time_unit or named or epoch or self._unit
        if not unit:
            self._tally["Times are read as seconds (set time_unit=ms for milliseconds)."] = 1
        return NumberClock(name, unit or "s", self._mark)


def time_column(names: Names, named: str | None) -> str | None:
    if named:
        return key_of(named) if named != "none" else None
    bare = {_without_unit(name): key for key, name in names.items()}
    return next((bare[key] for key in columns.TIME if key in bare), None)


@lru_cache(maxsize=4096)
def _without_unit(name: str) -> str:
    return key_of(_UNIT_SUFFIX.sub("", name))


def _epoch_unit(moment: float) -> str | None:
    """Return the unit that makes a number a Unix time in this century, if there is one."""
    units = ("s", "ms", "us", "ns")
    return next((unit for unit in units if 9e8 < moment * SECONDS_PER_UNIT[unit] < 5e9), None)


class NumberClock:
    def __init__(self, name: str, unit: str, mark: str | None) -> None:
        self._name, self._mark = name, mark
        self._per_s = round(1 / SECONDS_PER_UNIT[unit])  # A whole divisor adds no rounding error.
        self._origin: float | None = None

    def __call__(self, value: object) -> float:
        """Return the seconds between the first value seen and this one."""
        moment = number(value, self._name, self._mark)
        if self._origin is None:
            self._origin = moment
        seconds = (moment - self._origin) / self._per_s
        if abs(seconds) > MAX_SPAN_S:
            raise RowError(f"{self._name} is {quote(value)}, centuries away from the first row's.")
        return seconds


class DateClock:
    """Converts dates to seconds. If day and month are ambiguous, it scans `column` to decide."""

    def __init__(
        self, name: str, order: str | None, column: Callable[[], Iterable[object]]
    ) -> None:
        self._name, self._order, self._column = name, order, column
        self._origin: datetime | None = None

    def __call__(self, value: object) -> float:
        """Return the seconds between the first value seen and this one."""
        text = "" if value is None else str(value).strip()
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            moment = self._parse_non_iso(text)
        if self._origin is None:
            self._origin = moment
        if (moment.tzinfo is None) != (self._origin.tzinfo is None):
            raise RowError(
                f"{self._name} is {quote(text)}, but only some rows have a time zone. "
                "Give all of them one, or none."
            )
        return (moment - self._origin).total_seconds()

    def _parse_non_iso(self, text: str) -> datetime:
        if not (parts := _DAY_AND_TIME.fullmatch(text)):
            raise RowError(f"{self._name} has no value.")
        self._order = self._order or self._find_order(text)
        hour = int(parts["hour"] or 0)
        if parts["half"]:
            hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
        time = f"{hour:02}:{parts['minute'] or '00'}{parts['rest'] or ''}"
        zone = parts["offset"] or ("Z" if parts["utc"] else "")
        try:
            return datetime.fromisoformat(f"{_day(parts['day'], self._order)}T{time}{zone}")
        except ValueError:
            raise RowError(
                f"{self._name} is {quote(text)}, which is not a date like 2024-01-31 18:15:46.68."
            ) from None

    def _find_order(self, example: str) -> str:
        """Choose the order that makes more dates valid. Refuse a tie if it changes the gaps."""
        matches = (_DAY_AND_TIME.fullmatch(str(value).strip()) for value in self._column())
        texts = list({match["day"] for match in matches if match})
        dmy, mdy = (
            [day for text in texts if (day := _day(text, order))] for order in ("dmy", "mdy")
        )
        if len(dmy) != len(mdy):
            return "dmy" if len(dmy) > len(mdy) else "mdy"
        same_gaps = len({one - other for one, other in zip(dmy, mdy, strict=True)}) <= 1
        if same_gaps or re.match(r"\d+\.\d+\.", example):  # Nobody puts the month first with dots.
            return "dmy"
        raise RowError(
            f"{self._name} is {quote(example)}, and the file does not show whether the day or "
            "the month comes first. Add date_order=dmy or date_order=mdy after the file's name."
        )


@lru_cache(maxsize=4096)
def _day(text: str, order: str) -> date | None:
    words = " ".join(re.split(r"[\s,./-]+", text.strip(" ,.")))
    for day_format in _DAY_FORMATS[order]:
        with suppress(ValueError):
            return datetime.strptime(words, day_format).date()
    return None
