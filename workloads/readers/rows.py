"""Reads a table, a JSON file or a file with one prompt per line as numbered rows."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

from tokendyno_errors import WorkloadError
from workloads.body import Json, objects
from workloads.json_stream import JsonStream
from workloads.readers import columns
from workloads.readers.columns import CONTENT, PROSE, ROLE, Row, choose, key_of, names_of, quote
from workloads.readers.spans import spans_in
from workloads.spec import WorkloadSpec
from workloads.text import MAX_RECORD_BYTES, LineError, check_size, open_text, read_head

SAMPLE_ROWS = 200
SAMPLE_ITEMS = 4

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
_PAGE_LISTS = ("data", "results", "records", "items", "rows", "logs", "observations")
_PAGING = {
    *("meta", "object", "count", "total", "page", "pagesize", "totalpages", "pagination", "limit"),
    *("hasmore", "next", "previous", "cursor", "nextcursor", "firstid", "lastid", "offset"),
}
_TOTALS = {"total", "totals", "grandtotal", "sum"}
_NUMBER = re.compile(r"[\d\s.,:/+-]*\d")

# Between records there may be spaces, commas, comment lines and Markdown fences.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*(?:\n|\Z))*+")
_JSON_OPENING = re.compile(rf'(?:{_GAP.pattern}[\[\]])*{_GAP.pattern}(?:\{{\s*"|\[\s*")')


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class Rows:
    """The rows of a file. Each iteration opens the file again and holds one row at a time."""

    path: Path
    layout: Header | Literal["JSON", "text"]
    encoding: str | None

    def __iter__(self) -> Iterator[tuple[int, Row | None]]:
        with open_text(self.path, self.encoding) as file:
            try:
                if isinstance(self.layout, Header):
                    yield from _table_rows(_lines(file), self.layout)
                elif self.layout == "JSON":
                    yield from _json_rows(file)
                else:
                    prompts = enumerate(map(str.strip, _lines(file)), start=1)
                    yield from ((line, Row.of({"prompt": text})) for line, text in prompts if text)
            except LineError as error:
                raise self.fault(error.line, error) from error

    def sample(self) -> list[Row]:
        """Return the first rows with their lists cut short, since one may be a whole session."""
        return [_abridged(row) for _, row in islice(self, SAMPLE_ROWS) if row is not None]

    def fault(self, line: int, cause: Exception) -> WorkloadError:
        return WorkloadError(f"{self.path}, line {line:,}: {cause}")


def find_rows(path: Path, spec: WorkloadSpec) -> Rows:
    """Recognise a file's layout by content. Its suffix stops a broken file being read as prose."""
    head = read_head(path, spec.encoding)
    if not head.strip():
        raise WorkloadError(f"{path} is empty.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if _JSON_OPENING.match(head):
        return Rows(path, "JSON", spec.encoding)
    lines = head.split("\n")

    def has_lengths(keys: list[str]) -> bool:
        return bool(
            choose(columns.INPUT, spec.input_column, keys)
            and choose(columns.OUTPUT + columns.OUTPUT_LIMIT, spec.output_column, keys)
        )

    def has_prompts(keys: list[str]) -> bool:
        return bool(choose(columns.PROSE + columns.INPUT, spec.input_column, keys))

    def has_calls(keys: list[str]) -> bool:
        return "starttime" in keys and ("calltype" in keys or {"type", "input"} <= set(keys))

    header = _find_header(lines, has_lengths) or _find_header(lines, has_calls)
    if header is None and suffix in (".csv", ".tsv"):
        header = (
            _find_header(lines, has_prompts) or _likely_header(lines) or _find_header(lines, any)
        )
    if header := header or _likely_header(lines):
        _refuse_repeated_columns(path, header)
        return Rows(path, header, spec.encoding)
    return Rows(path, "JSON" if suffix in (".json", ".jsonl", ".ndjson") else "text", spec.encoding)


def _abridged(row: Row) -> Row:
    values = (value[:SAMPLE_ITEMS] if isinstance(value, list) else value for value in row.values())
    return Row(row.names, values, row.record and dict.fromkeys(row.record))


def _refuse_repeated_columns(path: Path, header: Header) -> None:
    keys = [key_of(name) for name in header.names]
    for name, key in zip(header.names, keys, strict=True):
        if keys.count(key) > 1 and key in columns.INPUT + columns.OUTPUT + columns.TIME:
            raise WorkloadError(f"{path}, line {header.line}: two columns are called {name!r}.")


def _lines(file: TextIO) -> Iterator[str]:
    limit = MAX_RECORD_BYTES + 1
    for number, line in enumerate(iter(lambda: file.readline(limit), ""), start=1):
        check_size(line.removesuffix("\n"), number)
        yield line


def _find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """Find the first line that `is_header` accepts when it is split at one of the separators."""
    for number, line in enumerate(lines[:MAX_TITLE_LINES], start=1):
        splits = ((separator, _split(line, separator)) for separator in SEPARATORS)
        for separator, names in sorted(splits, key=lambda split: -len(split[1])):
            if is_header([key_of(name) for name in names]):
                return Header(number, separator, tuple(name.strip() for name in names))
    return None


def _likely_header(lines: list[str]) -> Header | None:
    """Find the header of a table with unknown columns: equally wide rows that hold numbers."""
    filled = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    for separator in SEPARATORS:
        rows = [(number, _split(line, separator)) for number, line in filled[:MAX_TITLE_LINES]]
        width = len(rows[-1][1])
        alike = [(number, cells) for number, cells in rows if len(cells) == width]
        numeric = sum(any(map(_NUMBER.fullmatch, cells)) for _, cells in alike[1:])
        if width > 1 and numeric >= max(1, (len(rows) - 1) / 2):
            return Header(alike[0][0], separator, tuple(name.strip() for name in alike[0][1]))
    return None


def _table_rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, Row | None]]:
    """Yield each row with its line number. Skip empty rows, and yield None for a row of totals."""
    keys = names_of(header.names)
    prose = any(key in PROSE for key in keys)  # Prompts may span several lines.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    reader = csv.reader(
        islice(lines, header.line, None),
        delimiter=header.separator,
        skipinitialspace=True,
        strict=prose,
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise LineError(line, f"{error}. Is a quote left open?") from error
        check_size(record := "".join(cells), line)
        if not record.strip() or (len(cells) == 1 and cells[0].strip() == "```"):
            continue
        if not cells[0][:1].isdigit() and len(cells[0]) < 16 and key_of(cells[0]) in _TOTALS:
            yield line, None
        elif len(cells) > len(keys) and "".join(cells[len(keys) :]).strip():
            cause = f"it has {len(cells)} fields, and the header has {len(keys)}."
            raise LineError(line, f"{cause} Quote values that hold {header.separator!r}.")
        elif not prose and header.line + reader.line_num > line and _swallows_rows(cells, header):
            raise LineError(line, "a quote that opens here runs on over other rows. Close it.")
        else:
            yield line, Row(keys, cells)


def _swallows_rows(cells: list[str], header: Header) -> bool:
    """Detect a stray quote that has merged the rows below it into one field."""
    inner_lines = (line for cell in cells for line in cell.split("\n")[1:])
    return any(line.count(header.separator) >= len(header.names) - 1 for line in inner_lines)


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _json_rows(file: TextIO) -> Iterator[tuple[int, Row]]:
    """Yield each record with the line on which it starts. An array of messages is one record."""
    stream, open_arrays = JsonStream(file), 0
    while following := stream.peek(_GAP):
        if following == "]" or (following == "[" and not is_message(stream.first_object())):
            stream.take(following)
            open_arrays += 1 if following == "[" else -1
            continue
        line, value = stream.line, stream.value()
        if isinstance(value, str | list):
            value = {"prompt" if isinstance(value, str) else "messages": value}
        if not isinstance(value, dict):
            raise LineError(line, f"a record must be a JSON object, and this is {quote(value)}.")
        yield from ((line, Row.of(record)) for record in _records_in(value))
    if open_arrays > 0:
        raise stream.fault("the file is cut off")


def _records_in(value: Json) -> Iterable[Json]:
    """Unpack an export of spans, or a page of an API's records. Any other object is one record."""
    if (spans := spans_in(value)) is not None:
        return spans
    for name in _PAGE_LISTS:
        records = objects(value.get(name))
        is_page = records and all(key_of(key) in _PAGING for key in value if key != name)
        if is_page and not is_message(records[0]) and records[0].keys() != {"input", "output"}:
            return records
    return [value]


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = set(map(key_of, value))
    return not keys.isdisjoint(ROLE) and not keys.isdisjoint((*CONTENT, "toolcalls"))
