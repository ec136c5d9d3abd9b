"""Renders a document for a terminal. Nothing is cut off: wide tables are wrapped or split.

rich lays out the columns and wraps the words. It would also break a figure across lines, so a
table whose figures cannot fit side by side is split into several.
"""

import io
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

import rich.table
import rich.text
from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding

from reports.document import (
    Bar,
    Block,
    Code,
    Document,
    Entry,
    Heading,
    Notes,
    Paragraph,
    Table,
    Text,
    Tone,
    one_line,
    printable,
    words_of,
)

PIPE_WIDTH = 10_000  # A pipe has no width, so each row or sentence stays on one line.
ASCII = str.maketrans("×÷–—−·±µ─█▏▎▍▌▋▊▉✗✓†…≈≥≤", "x/---|~u-#...####x+*.~><")

STYLES = {
    Tone.PLAIN: "",
    Tone.STRONG: "bold",
    Tone.MUTED: "dim",
    Tone.GOOD: "green",
    Tone.WARN: "yellow",
    Tone.BAD: "red",
}
WIDE_GAP, NARROW_GAP = 3, 2
MAX_HEADING_LINES = 4
MIN_PROSE_WIDTH = 16
# Matches what can follow a figure: its interval, "tie" or a verdict's mark.
SUFFIX = re.compile(r"(?<=[\d%–]) (±|\(\d|tie$|[!✗]$).*")


def show(document: Document, file: TextIO | None = None) -> None:
    """Print to standard output, in colour if that is a terminal and NO_COLOR is not set."""
    file = file or sys.stdout
    console = Console(file=file)
    piped = not console.is_terminal and "COLUMNS" not in os.environ
    colour = console.color_system is not None and not console.no_color
    text = render(document, PIPE_WIDTH if piped else console.width, colour)
    if not console.encoding.startswith("utf"):
        text = text.translate(ASCII).encode(console.encoding, "replace").decode(console.encoding)
    file.write(text)


def render(document: Document, width: int = PIPE_WIDTH, colour: bool = False) -> str:
    output = io.StringIO()
    console = Console(
        file=output,
        width=width,
        height=25,
        force_terminal=colour,
        color_system="standard" if colour else None,
    )
    console.print(_styled(Text(document.title, Tone.STRONG)))
    if document.subtitle:
        console.print(_styled(Text(document.subtitle, Tone.MUTED)))
    for block in document.blocks:
        _print(console, block)
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def _print(console: Console, block: Block) -> None:
    match block:
        case Heading(text, level):
            console.print()
            console.print(_styled(text), style="bold cyan" if level <= 2 else "bold")
        case Paragraph(text, tone):
            console.print()
            console.print(_styled(Text(text, tone)))
        case Table():
            for part in fitted_tables(block, console.width):
                console.print()
                console.print(part)
            if block.footer:
                console.print(_styled(Text(block.footer, Tone.MUTED)))
        case Notes(items) if items:
            console.print()
            console.print(_notes(block))
        case Code(text):
            console.print()
            for line in printable(text).splitlines():
                # The terminal wraps this line itself, so that a command can be copied whole.
                console.print(rich.text.Text(f"  {line}"), soft_wrap=True)


def _notes(notes: Notes) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for note in notes.items:
        grid.add_row(_styled(Text(note.mark or "·", note.tone)), _styled(note.text))
        if note.advice:
            grid.add_row("", _styled(Text(note.advice, Tone.MUTED)))
    return grid


def _styled(entry: Entry) -> rich.text.Text:
    """Return the entry as one line of text, which rich neither cuts off nor reads as markup."""
    style = STYLES[entry.tone] if isinstance(entry, Text) else ""
    text = rich.text.Text(overflow="fold")
    return text.append(one_line(words_of(entry)), "cyan" if isinstance(entry, Bar) else style)


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: Sequence[Padding]
    flush_left: bool
    body_width: int  # The width of its widest entry.
    min_width: int  # The width below which its entries must not be wrapped.

    def width(self, heading_lines: int) -> int:
        """Return the width that holds the entries, and the heading in about so many lines."""
        per_line = math.ceil(cell_len(self.heading) / heading_lines)
        return max(self.min_width, per_line, *map(cell_len, self.heading.split()))


def fitted_tables(table: Table, width: int) -> list[rich.table.Table]:
    """Split the table into as few equal parts as fit. Each part repeats the key columns."""
    columns = [_column(table, index, width) for index in range(len(table.columns))]
    keys, rest = columns[: table.keys], columns[table.keys :]
    parts = [keys]
    for count in range(1, len(rest) + 1):
        size = math.ceil(len(rest) / count)
        parts = [keys + rest[start : start + size] for start in range(0, len(rest), size)]
        if all(_span(part, MAX_HEADING_LINES) <= width for part in parts):
            break
    return [_rich_table(part, width) for part in parts]


def _column(table: Table, index: int, width: int) -> _Column:
    """Pad each figure on the right, so that the figures line up whatever follows them."""
    texts, flush_left = [_styled(row[index]) for row in table.rows], table.flush_left(index)
    suffixes = [None if flush_left else SUFFIX.search(text.plain) for text in texts]
    lengths = [len(suffix[0]) if suffix else 0 for suffix in suffixes]
    longest = max(lengths, default=0)
    padded = [(text, longest - length) for text, length in zip(texts, lengths, strict=True)]
    body = max((text.cell_len + pad for text, pad in padded), default=0)
    limit = MIN_PROSE_WIDTH if index in table.prose else width // 3 if index < table.keys else body
    cells = [Padding(text, (0, pad, 0, 0)) for text, pad in padded]
    return _Column(one_line(table.columns[index]), cells, flush_left, body, min(body, limit))


def _span(columns: Sequence[_Column], heading_lines: int = 1, gap: int = NARROW_GAP) -> int:
    return sum(column.width(heading_lines) + gap for column in columns) - gap


def _rich_table(columns: Sequence[_Column], width: int) -> rich.table.Table:
    """Fix the width of the columns that need no wrapping. rich shares the rest among the others."""
    heading_lines = next(
        (n for n in range(1, MAX_HEADING_LINES) if _span(columns, n) <= width), MAX_HEADING_LINES
    )
    fits = _span(columns, heading_lines) <= width
    table = rich.table.Table(
        box=box.SIMPLE_HEAD,
        show_header=any(column.heading for column in columns),
        show_edge=False,
        padding=(0, 1) if _span(columns, gap=WIDE_GAP) <= width else (0, 1, 0, 0),
        pad_edge=False,
        border_style="dim",
    )
    for column in columns:
        least = column.width(heading_lines)
        table.add_column(
            _styled(column.heading),
            justify="left" if column.flush_left else "right",
            width=least if fits and least >= column.body_width else None,
        )
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*row)
    return table
