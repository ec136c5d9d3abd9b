"""Reads the fields that all formats share: lengths, time, tenant, class and session."""

import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count, islice
from typing import Any

from tokendyno_errors import WorkloadError
from workloads.counting import TokenCounter
from workloads.readers import columns
from workloads.readers.arrivals import Arrivals, time_column
from workloads.readers.columns import (
    Names,
    Row,
    RowError,
    choose,
    decimal_mark,
    identity,
    key_of,
    seconds,
    token_count,
)
from workloads.readers.rows import Header, Rows
from workloads.request import Request
from workloads.spec import WorkloadSpec
from workloads.usage import Part, Usage, count_keys, reconcile

DEFAULT_OUTPUT_TOKENS = 256
MAX_NAMED_FIELDS = 500
MAX_REMEMBERED_CALLS = 10_000
_NO_USAGE = Usage()

# The columns of pauses, and how many of their units make a second.
DELAY_PER_S = {
    "delay": 1e3,
    "delayms": 1e3,
    "delays": 1.0,
    "thinktime": 1.0,
    "thinktimes": 1.0,
    "thinktimems": 1e3,
}


class Fields:
    """Reads rows during one pass over a file, and collects notes. Rows may differ in fields."""

    def __init__(
        self,
        rows: Rows,
        sample: list[Row],
        spec: WorkloadSpec,
        unit: str | None,
        counter: TokenCounter,
    ) -> None:
        self.spec = spec
        self.counter = counter
        self.tally = Counter[str]()  # Each key is a note, with a {} for its count.
        self.new_key = count().__next__  # For requests that later turns follow, and for blocks.
        self.shared_blocks: dict[int, int] = defaultdict(self.new_key)  # Between agent traces.
        self.input: str | None = None
        self.output: str | None = None
        self._rows = rows
        self._names: Names = {}
        self._ignored: dict[str, None] = {}
        self._tenant: list[str] = []
        self._class: list[str] = []
        names = {key: name for row in sample for key, name in row.names.items()}
        self._count_keys: dict[str, Part] = {}
        self._usage: Usage | None = None
        self._recent_calls: dict[str, None] = {}
        # A log has records other than calls, and a table of lengths does not.
        self._is_log = bool(spec.input_column) or any("." in names[k] for k in prompt_keys(names))
        self._check_named_columns(names)
        self._mark = self._decimal_mark(sample, names)
        self._sessions = _Sessions(sample, spec.session_column, self._mark, self.tally)
        self.arrivals = Arrivals(rows, spec, unit, self._mark, self.tally)

    def begin(self, row: Row) -> None:
        """Find this row's columns, unless it has the same names as the previous row."""
        self._usage = None
        if row.names is self._names:
            return
        self._names, spec = row.names, self.spec
        if self.input not in row.names:
            self.input = self._only(columns.INPUT, spec.input_column, "input_column")
        if self.output not in row.names:
            self.output = self._only(columns.OUTPUT, spec.output_column, "output_column")
        self._count_keys = self._usable_counts(row.names)
        self.arrivals.look_in(row.names)
        self._tenant = choose(columns.TENANT, None, row.names)[:1]
        self._class = choose(columns.CLASS, None, row.names)[:1]

    def ignore(self, row: Row, under: str = "") -> None:
        """Record the names of the values that no reader used."""
        for key, value in row.items():
            if value not in (None, "", []):
                self.ignore_names([under + row.names[key]])

    def ignore_names(self, names: Iterable[str]) -> None:
        if len(self._ignored) <= MAX_NAMED_FIELDS:
            self._ignored.update(dict.fromkeys(names))

    def is_repeat(self, call: str | None) -> bool:
        """Say whether a recent record had this call's identity, and remember it."""
        if not call or call in self._recent_calls:
            return bool(call)
        self._recent_calls[call] = None
        if len(self._recent_calls) > MAX_REMEMBERED_CALLS:
            del self._recent_calls[next(iter(self._recent_calls))]
        return False

    def request(self, row: Row, **values: Any) -> Request:
        """Make a request with the row's time, tenant, class and place in its session."""
        session, think_s = self._sessions.place(row)
        return Request(
            arrival_s=self.arrivals.take(row, session),
            tenant=label(row.take(self._tenant)) if self._tenant else "",
            request_class=label(row.take(self._class)) if self._class else "",
            session=session,
            think_ms=round(think_s * 1e3),
            **values,
        )

    def usage(self, row: Row) -> Usage:
        """Take the row's token counts, where it has more than a plain input and output length."""
        if not self._count_keys:
            return _NO_USAGE
        if self._usage is None:
            counts = {}
            for key in self._count_keys:
                with suppress(RowError):  # A bad length is refused where it is needed.
                    counts[key] = token_count(row.get(key), key, self._mark)
                    del row[key]
            self._usage = reconcile(self._count_keys, counts)
            self.tally[
                "Requests whose logged total is under their input plus output, and is not used: "
                "{:,}."
            ] += self._usage.total_too_low
        return self._usage

    def logged_input(self, row: Row) -> int | None:
        """Return the count that a log has beside a prompt, if it has a usable one."""
        if self._count_keys or self.input not in columns.INPUT:
            return self.usage(row).prompt
        with suppress(RowError):
            tokens = token_count(row.get(self.input), self.input, self._mark)
            del row[self.input]
            return tokens
        return None

    def logged_output(self, row: Row) -> int | None:
        """Return the output in the row's usage. It is 0 for a failure, and None if unknown."""
        output = self.usage(row).output
        keys = (key for key, part in self._count_keys.items() if part is Part.OUTPUT)
        return output or (0 if any(key not in row for key in keys) else None)

    def input_is_a_count(self, row: Row) -> bool:
        """Say whether the user named a column of lengths, and not one of prompts."""
        named = self.spec.input_column
        return named is not None and not is_prose(row.get(key_of(named)))

    def is_other_record(self, row: Row) -> bool:
        """Say whether a log's record has no counts at all, and so is no call to a model."""
        keys = [self.input or "", self.output or "", *self._count_keys]
        return self._is_log and row.first(keys) is None

    def input_tokens(self, row: Row) -> int:
        usage = self.usage(row)
        if usage.cached and row.first(columns.HASH_IDS) is None:
            self.tally[
                "Cached input tokens, which are sent but not shared, since the log does not say "
                "which prompts shared them: {:,}."
            ] += usage.cached
        keys = prompt_keys(self._count_keys) if self._count_keys else ()
        if usage.prompt or any(key not in row for key in keys):
            return usage.prompt or 0
        if (key := self.input or next(iter(keys), None)) is None:
            raise RowError("it has no prompt and no input length.")
        return token_count(row.pop(key, None), self._names[key], self._mark)

    def output_tokens(self, row: Row, *, optional: bool) -> int:
        """Return the row's output length, or else its token limit, or else a default."""
        if self.spec.batch_size:
            return 1  # Embeddings need no output length.
        if (logged := self.logged_output(row)) is not None:
            return logged
        if self.output and not (optional and row.get(self.output) in (None, "")):
            return token_count(row.pop(self.output, None), self._names[self.output], self._mark)
        for keys in (columns.OUTPUT, columns.OUTPUT_LIMIT):
            if (value := row.take(keys)) is not None:
                if keys is columns.OUTPUT_LIMIT and self.spec.ignore_eos is not False:
                    self.tally[
                        "Requests that run to their token limit (ignore_eos=false lets the model "
                        "end them): {:,}."
                    ] += self.spec.output_len is None
                return token_count(value, "the output length", self._mark)
        if self.spec.output_len is None:
            if not optional:
                raise RowError(
                    "it has no output length. Name its output_column, or set output_len."
                )
            self.tally[
                f"Requests with no output length, which get {DEFAULT_OUTPUT_TOKENS} tokens "
                "(output_len sets another): {:,}."
            ] += 1
        return DEFAULT_OUTPUT_TOKENS

    def notes(self) -> list[str]:
        notes = [sentence.format(count) for sentence, count in self.tally.items() if count]
        if self._ignored:
            notes.append(f"Fields that are ignored: {listing(self._ignored, MAX_NAMED_FIELDS)}.")
        return notes

    def _usable_counts(self, names: Names) -> dict[str, Part]:
        """Find the counts to reconcile. There are none if other columns hold the lengths."""
        found = count_keys(tuple(names))
        lengths = {self.input, self.output} - {None}
        has_length = prompt_keys(found) or Part.OUTPUT in found.values()
        if not has_length or not lengths < found.keys():
            return {}
        named = {self.input: (Part.WHOLE_PROMPT, Part.INPUT), self.output: (Part.OUTPUT,)}
        rivals = {part for key, parts in named.items() if key for part in parts}
        return {key: part for key, part in found.items() if key in lengths or part not in rivals}

    def _check_named_columns(self, names: Names) -> None:
        for named in self.spec.named_columns:
            if key_of(named) not in names:
                raise WorkloadError(
                    f"{self._rows.path} has no column {named!r}. It has {listing(names.values())}."
                )

    def _decimal_mark(self, sample: list[Row], names: Names) -> str | None:
        spec, layout = self.spec, self._rows.layout
        lengths = choose(columns.INPUT, spec.input_column, names)
        lengths += choose(columns.OUTPUT, spec.output_column, names)
        times = (time_column(names, spec.time_column) or "", *DELAY_PER_S)
        commas_divide = not isinstance(layout, Header) or layout.separator == ","
        return decimal_mark(
            [row.get(key) for row in sample for key in lengths],
            [row[key] for row in sample for key in times if key in row],
            usual="." if commas_divide else None,
        )

    def _only(self, keys: tuple[str, ...], named: str | None, setting: str) -> str | None:
        found = choose(keys, named, self._names)
        if len(found) > 1:
            names = " and ".join(repr(self._names[key]) for key in found)
            raise RowError(f"it has both {names}. Add {setting}=NAME after the file's name.")
        return found[0] if found else None


def prompt_keys(keys: Iterable[str]) -> list[str]:
    """List the keys that hold the length of a prompt in some provider's usage."""
    found = count_keys(tuple(keys))
    return [key for key, part in found.items() if part in (Part.WHOLE_PROMPT, Part.INPUT)]


def is_prose(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and any(map(str.isalpha, value)))


def listing(names: Collection[str], most: int = 20) -> str:
    shown = ", ".join(map(columns.quote, islice(names, most)))
    return f"{shown}, ..." if len(names) > most else shown


def valid_text(text: str) -> str:
    """Replace lone surrogates, which JSON can hold but no server or tokenizer accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def label(value: object) -> str:
    """Normalise the spaces and accents of a name, so that equal names compare equal."""
    text = "" if value is None else unicodedata.normalize("NFKC", valid_text(str(value)))
    return sys.intern(" ".join(text.split()))


class _Sessions:
    """Reads the session ids and the pauses between turns that GenAI-Perf and AIPerf write."""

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
