"""Fits a table to a terminal: tighten it, wrap its words, and split it only as a last resort."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len, chop_cells

from reports.document import Entry, Table, Text, one_line, words_of

# The lines that a heading may take and the gap between columns, from roomy to tight.
STYLES = ((1, 3), (1, 2), (2, 3), (2, 2), (3, 2))
MIN_PROSE_WIDTH = 16
# What follows a figure: its interval, "tie" or a verdict's mark.
TAIL = re.compile(r"(?<=[\d%–]) (±|\(\d|tie$|[!✗]$).*")
# Pads a figure. It is not a space until the text is wrapped.
PAD = "\u2007"


@dataclass(frozen=True)
class Part:
    """Some of a table's columns, which fit on a line together."""

    widths: dict[int, int]
    gap: int
    flush_left: frozenset[int]

    @property
    def span(self) -> int:
        return sum(self.widths.values()) + self.gap * (len(self.widths) - 1)


def wrap(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text.replace(PAD, " ")]
    lines = [""]
    for word in text.replace(PAD, " ").split():
        for piece in chop_cells(word, max(width, 2)):
            if lines[-1] and cell_len(f"{lines[-1]} {piece}") > width:
                lines.append(piece)
            else:
                lines[-1] = f"{lines[-1]} {piece}" if lines[-1] else piece
    return lines


def aligned(table: Table) -> Table:
    """The table as clean text, with its figures in line whatever follows them."""
    rows = [[_reworded(entry, one_line(words_of(entry))) for entry in row] for row in table.rows]
    for column in range(len(table.columns)):
        tails = [
            len(tail[0]) if (tail := TAIL.search(words_of(row[column]))) else 0 for row in rows
        ]
        if any(tails) and not table.flush_left(column):
            for row, tail_length in zip(rows, tails, strict=True):
                padded = words_of(row[column]) + PAD * (max(tails) - tail_length)
                row[column] = _reworded(row[column], padded)
    return replace(table, columns=[one_line(name) for name in table.columns], rows=rows)


def _reworded(entry: Entry, text: str) -> Entry:
    if isinstance(entry, Text):
        return replace(entry, text=text)
    return text if isinstance(entry, str) else entry


def parts(table: Table, width: int) -> list[Part]:
    """As few parts as fit, of about equal size. Each starts with the table's keys."""
    keys = list(range(min(table.keys, len(table.columns))))
    rest = list(range(len(keys), len(table.columns)))
    for count in range(1, len(rest) + 1):
        size = math.ceil(len(rest) / count)
        shares = [keys + rest[start : start + size] for start in range(0, len(rest), size)]
        fitted = [part for columns in shares if (part := _fit(table, columns, width))]
        if len(fitted) == len(shares):
            return fitted
    return [_squeeze(table, keys + extra, width) for extra in [[n] for n in rest] or [[]]]


def _heading_width(heading: str, lines: int) -> int:
    """The least that holds a heading in so many lines, without breaking a word."""
    width = max(map(cell_len, heading.split()), default=0)
    while len(wrap(heading, width)) > lines:
        width += 1
    return width


def _body_width(table: Table, column: int) -> int:
    return max((cell_len(words_of(row[column])) for row in table.rows), default=0)


def _least(table: Table, columns: Sequence[int], width: int, lines: int, gap: int) -> Part:
    widths = {}
    for column in columns:
        body = _body_width(table, column)
        if column in table.prose:
            body = min(body, MIN_PROSE_WIDTH)
        elif column < table.keys:
            body = min(body, width // 3)
        widths[column] = max(body, _heading_width(table.columns[column], lines))
    return Part(widths, gap, frozenset(filter(table.flush_left, columns)))


def _fit(table: Table, columns: Sequence[int], width: int) -> Part | None:
    styled = (_least(table, columns, width, lines, gap) for lines, gap in STYLES)
    part = next((part for part in styled if part.span <= width), None)
    if part is None:
        return None
    # What is left goes to the columns of words, the narrowest first.
    wanted = {column: _body_width(table, column) for column in columns}
    while part.span < width and (short := [n for n in columns if part.widths[n] < wanted[n]]):
        part.widths[min(short, key=part.widths.__getitem__)] += 1
    return part


def _squeeze(table: Table, columns: Sequence[int], width: int) -> Part:
    part = _least(table, columns, width, *STYLES[-1])
    while part.span > width and max(part.widths.values()) > 2:
        part.widths[max(columns, key=part.widths.__getitem__)] -= 1
    return part
