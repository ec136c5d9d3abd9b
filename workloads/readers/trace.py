"""Streams the requests of a user's file or folder, and selects those that a workload sends."""

import heapq
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from tokendyno_errors import WorkloadError
from workloads.body import objects
from workloads.counting import BYTES_PER_TOKEN, TokenCounter
from workloads.fitting import keep
from workloads.readers.agents import THINK_CAP_S, traces_in
from workloads.readers.columns import Row, RowError
from workloads.readers.fields import Fields, listing
from workloads.readers.formats import AGENTS, recognise
from workloads.readers.length_traces import Keyed
from workloads.readers.rows import find_rows, is_message
from workloads.request import Request
from workloads.spec import WorkloadSpec, parse_window


class Trace:
    def __init__(self, spec: WorkloadSpec, counter: TokenCounter) -> None:
        self._counter = counter
        self._path = path = Path(spec.name).expanduser()
        paths, self._folder_notes = traces_in(path) if path.is_dir() else ([path], [])
        self._files = [find_rows(each, spec) for each in paths]
        self._sample = self._files[0].sample()
        if not self._sample:
            raise WorkloadError(f"{path} holds no requests.")
        if (known := recognise(self._sample, spec)) is None:
            raise WorkloadError(f"{path} {_why_unknown(self._sample)}")
        self.format = known
        self._spec = replace(spec, session_column=spec.session_column or self.format.session_column)
        self.notes: tuple[str, ...] = ()  # They describe the rows of the last pass.
        self._timed = False  # Whether any of them had a time.

    def __iter__(self) -> Iterator[Keyed]:
        """Yield every request in file order, with arrivals counted from the first row's."""
        fields = Fields(
            self._files[0], self._sample, self._spec, self.format.time_unit, self._counter
        )
        found = has_text = False
        try:
            for key, request in self._read(fields):
                # An agent's empty reply is not a failure, because its session continued.
                answered = request.output_tokens or request.inputs or self.format is AGENTS
                if request.input_tokens and answered:
                    found, has_text = True, has_text or request.own_text is not None
                    yield key, request
                else:
                    fields.tally[
                        "Requests left out as failed, for having no tokens in or out: {:,}."
                    ] += 1
        finally:
            self._timed = fields.arrivals.timed
            self.notes = (*self._folder_notes, *fields.notes())
            if has_text and not self._counter.exact:
                self.notes += (
                    f"Token counts are estimates, at {BYTES_PER_TOKEN} bytes per token. "
                    "With --model they are exact.",
                )
        if not found:
            raise WorkloadError(" ".join([f"{self._path} holds no usable request.", *self.notes]))

    def select(self, limit: int) -> list[Request]:
        """Return the window's first `limit` requests in order of arrival, starting at time 0."""
        spec = self._spec
        requests = keep(self._first(1 if spec.window else limit))
        if self._timed or spec.window:
            requests = keep(self._first_by_time(limit))
        elif spec.speedup != 1 and not any(request.think_ms for request in requests):
            raise self._untimed()
        return [self._as_sent(each) if each.session is not None else each for each in requests]

    def _read(self, fields: Fields) -> Iterator[Keyed]:
        for rows in self._files:
            for line, row in rows:
                if row is None:
                    fields.tally["Rows of totals left out: {:,}."] += 1
                    continue
                try:
                    if not self.format.has_own_columns:
                        fields.begin(row)
                    # Read the whole row, so that its notes exist even if the pass stops early.
                    requests = list(self.format.read(row, fields))
                except RowError as error:
                    raise rows.fault(line, error) from error
                fields.ignore(row)
                yield from requests

    def _first(self, limit: int) -> Iterator[Keyed]:
        """Yield requests in file order. Stop at one with a time, since times decide the order."""
        sessions: set[int | None] = set()
        for key, request in islice(self, limit):
            if self.format is AGENTS:  # Turns are adjacent, so later sessions need not be read.
                sessions.add(request.session)
            if request.arrival_s is not None or len(sessions) > (self._spec.sessions or math.inf):
                return
            yield key, request

    def _first_by_time(self, limit: int) -> Iterator[Keyed]:
        """Choose the window's earliest requests, holding only those in memory."""
        window = self._spec.window
        start_s, end_s = parse_window(window) if window else (-math.inf, math.inf)
        origin_s = min(request.arrival_s or 0.0 for _, request in self) if window else 0.0
        total, inside, span_s = 0, 0, 0.0

        def candidates() -> Iterator[tuple[float, int, Keyed]]:
            nonlocal total, inside, span_s
            for total, keyed in enumerate(self, start=1):
                moment_s = _to_microsecond((keyed[1].arrival_s or 0.0) - origin_s)
                span_s = max(span_s, moment_s)
                if start_s <= moment_s < end_s:
                    inside += 1
                    yield moment_s, total, keyed

        chosen = [keyed for _, _, keyed in heapq.nsmallest(limit, candidates())]
        if not self._timed:
            raise self._untimed()
        if not chosen:
            raise WorkloadError(
                f"No request of {self._path} falls in the window {window}. "
                f"Its {total:,} requests span {span_s:,.1f} seconds."
            )
        if window:
            self.notes += (f"The window holds {inside:,} of {total:,} requests.",)
        return _from_zero(chosen, origin_s if window else None, self._spec.speedup)

    def _untimed(self) -> WorkloadError:
        return WorkloadError(f"{self._path} has no timestamps for a window or a speed-up.")

    def _as_sent(self, turn: Request) -> Request:
        think_ms = round(turn.think_ms / self._spec.speedup)
        if self.format is AGENTS and self._spec.think_cap is None:
            think_ms = min(think_ms, THINK_CAP_S * 1000)
        return replace(turn, output_tokens=max(turn.output_tokens, 1), think_ms=think_ms)


def _from_zero(chosen: list[Keyed], origin_s: float | None, speedup: float) -> Iterator[Keyed]:
    arrivals_s = [request.arrival_s or 0.0 for _, request in chosen]
    origin_s = min(arrivals_s) if origin_s is None else origin_s
    moments_s = [_to_microsecond(arrival_s - origin_s) for arrival_s in arrivals_s]
    for (key, request), moment_s in zip(chosen, moments_s, strict=True):
        arrival_s = _to_microsecond((moment_s - moments_s[0]) / speedup)
        yield key, replace(request, arrival_s=arrival_s)


def _to_microsecond(seconds: float) -> float:
    """Round to microseconds. `round(seconds, 6)` differs at halves, and would change hashes."""
    return round(seconds * 1e6) / 1e6


def _why_unknown(sample: list[Row]) -> str:
    if all(is_message(row) for row in sample):
        return (
            "has a message in each record, and nothing shows where a conversation ends. "
            "Give each conversation a line, as a JSON array of its messages."
        )
    lists = [sample[0].names[key] for key, value in sample[0].items() if objects(value)]
    if lists and len(sample) == 1:
        return (
            f"is one record, whose list {listing(lists[:1])} may hold the requests. "
            "Save that list alone, as a JSON array or with an item per line."
        )
    names = dict.fromkeys(name for row in sample for name in row.names.values())
    return (
        "has no column of prompts, conversations or input lengths that tokendyno knows. "
        f"It has {listing(names)}. Add input_column=NAME output_column=NAME after the file's name."
    )
