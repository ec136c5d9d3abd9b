"""Reads CSV and similar tables. It finds the separator, and the header below any title rows."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from workloads.readers.columns import PROSE, Row, key_of, names_of
from workloads.text import MAX_RECORD_BYTES, LineError, check_size

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
_TOTALS = {"total", "totals", "grandtotal", "sum"}
_NUMBER = re.compile(r"[\d\s.,:/+-]*\d")


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: tuple[str, ...]


def find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """Find the first line that `is_header` accepts when it is split at one of the separators."""
    for number, line in enumerate(lines[:MAX_TITLE_LINES], start=1):
        splits = ((separator, _split(line, separator)) for separator in SEPARATORS)
        for separator, names in sorted(splits, key=lambda split: -len(split[1])):
            if is_header([key_of(name) for name in names]):
                return Header(number, separator, tuple(name.strip() for name in names))
    return None


def likely_header(lines: list[str]) -> Header | None:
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


def rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, Row | None]]:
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
