"""Reads the session ids and the pauses between turns that GenAI-Perf and AIPerf write."""

from collections import Counter

from workloads.readers import columns
from workloads.readers.columns import Row, identity, key_of
from workloads.readers.numbers import seconds

# The columns of pauses, and how many of their units make a second.
DELAY_PER_S = {
    "delay": 1e3,
    "delayms": 1e3,
    "delays": 1.0,
    "thinktime": 1.0,
    "thinktimes": 1.0,
    "thinktimems": 1e3,
}


class Sessions:
    def __init__(
        self, sample: list[Row], named: str | None, mark: str | None, tally: Counter[str]
    ) -> None:
        self._keys = columns.SESSION if named is None else (key_of(named),) * (named != "none")
        self._mark, self._tally = mark, tally
        self._delay_first = self._delays_come_first(sample)
        self._latest: dict[int, tuple[int, float]] = {}  # Each session's number and next pause.

    def place(self, row: Row) -> tuple[int | None, float]:
        """Return the row's session number, if it has one, and the think time before the row."""
        if (name := row.take(self._keys)) is None:
            return None, 0.0
        session = identity(name.strip() if isinstance(name, str) else name)
        is_first = session not in self._latest
        number, think_s = self._latest.get(session, (len(self._latest), 0.0))
        next_s = 0.0
        if key := row.first(DELAY_PER_S):
            pause_s = seconds(row.pop(key), row.names[key], self._mark, DELAY_PER_S[key])
            before = self._delay_first or key.startswith("think")
            think_s, next_s = (think_s + pause_s, 0.0) if before else (think_s, pause_s)
            self._tally[_delay_note(key, before)] = 1
        self._latest[session] = number, next_s
        self._tally["Sessions, each sent one turn at a time: {:,}."] = len(self._latest)
        return number, 0.0 if is_first else think_s

    def _delays_come_first(self, sample: list[Row]) -> bool:
        """Say whether a delay comes before its row (AIPerf) or after it (GenAI-Perf).

        AIPerf's first turns have no delay, and GenAI-Perf's last turns have none.
        """
        pauses: dict[str, list[bool]] = {}
        for row in sample:
            if key := row.first(self._keys):
                delay = str(row.get(row.first(DELAY_PER_S) or "") or "")
                pauses.setdefault(str(row[key]), []).append(bool(delay.strip("0., ")))
        firsts, lasts = ([each[end] for each in pauses.values()] for end in (0, -1))
        return any(lasts) and not any(firsts)


def _delay_note(key: str, before: bool) -> str:
    unit = "seconds" if DELAY_PER_S[key] == 1 else "milliseconds"
    noun = "think time" if key.startswith("think") else "delay"
    return f"A row's {noun} is taken as the {unit} to wait {'before' if before else 'after'} it."
