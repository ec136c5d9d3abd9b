"""Reads each row's arrival time. It finds the time column and its unit, and fills in gaps."""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

from workloads.readers import columns
from workloads.readers.clock import DateClock, NumberClock, epoch_unit, is_date
from workloads.readers.columns import Names, Row, RowError, key_of
from workloads.readers.numbers import number
from workloads.readers.rows import Rows
from workloads.spec import WorkloadSpec

_UNIT_SUFFIX = re.compile(r"[\s_(\[]+(s|ms|us|ns|sec|secs|seconds)[)\]]?$|(?<=[a-z])(Ms|Us|Ns)$")
_UNTIMED = "Records with no time, which are sent with the record before them: {:,}."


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
        if is_date(first):
            return DateClock(
                name, self._spec.date_order, lambda: (row.get(key) for _, row in rows if row)
            )
        suffix = _UNIT_SUFFIX.search(name)
        named = suffix and (suffix[1] or suffix[2]).lower()
        named = named and ("s" if named[0] == "s" else named)
        try:
            epoch = epoch_unit(number(first, name, self._mark))
        except RowError:
            epoch = None  # The clock will report it.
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
