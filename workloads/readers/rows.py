"""Reads a table, a JSON file or a file with one prompt per line as numbered rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

from tokendyno_errors import WorkloadError
from workloads.readers import columns, delimited, json_records
from workloads.readers.columns import Row, choose, key_of
from workloads.readers.delimited import Header
from workloads.spec import WorkloadSpec
from workloads.text import MAX_RECORD_BYTES, LineError, check_size, open_text, read_head

SAMPLE_ROWS = 200
SAMPLE_ITEMS = 4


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
                    yield from delimited.rows(_lines(file), self.layout)
                elif self.layout == "JSON":
                    yield from json_records.rows(file)
                else:
                    yield from _prompts(file)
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
    if json_records.looks_like_json(head):
        return Rows(path, "JSON", spec.encoding)
    lines = head.split("\n")

    def has_lengths(keys: list[str]) -> bool:
        return bool(
            choose(columns.INPUT, spec.input_column, keys)
            and choose(columns.OUTPUT + columns.OUTPUT_LIMIT, spec.output_column, keys)
        )

    def has_prompts(keys: list[str]) -> bool:
        return bool(choose(columns.PROSE + columns.INPUT, spec.input_column, keys))

    header = delimited.find_header(lines, has_lengths)
    if header is None and suffix in (".csv", ".tsv"):
        header = (
            delimited.find_header(lines, has_prompts)
            or delimited.likely_header(lines)
            or delimited.find_header(lines, any)
        )
    if header := header or delimited.likely_header(lines):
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


def _prompts(file: TextIO) -> Iterator[tuple[int, Row]]:
    for line, text in enumerate(map(str.strip, _lines(file)), start=1):
        if text:
            yield line, Row.of({"prompt": text})


def _lines(file: TextIO) -> Iterator[str]:
    limit = MAX_RECORD_BYTES + 1
    for number, line in enumerate(iter(lambda: file.readline(limit), ""), start=1):
        check_size(line.removesuffix("\n"), number)
        yield line
