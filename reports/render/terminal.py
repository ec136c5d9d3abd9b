"""A document on a terminal. Nothing is cut off: a table that is too wide is split or wrapped."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO

import rich.table
import rich.text
from rich.cells import cell_len
from rich.console import Console, RenderableType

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
from reports.render.layout import Part, aligned, parts, wrap

STYLES = {
    Tone.PLAIN: "",
    Tone.STRONG: "bold",
    Tone.MUTED: "dim",
    Tone.GOOD: "green",
    Tone.WARN: "yellow",
    Tone.BAD: "red",
}
PIPE_WIDTH = 10_000  # A pipe has no edge, so a row or a sentence stays on one line.
ASCII = str.maketrans("×÷–—−·±µ─█▏▎▍▌▋▊▉✗✓†…≈≥≤", "x/---|~u-#...####x+*.~><")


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
    console = Console(
        width=width, height=25, force_terminal=colour, color_system="standard" if colour else None
    )
    with console.capture() as capture:
        console.print(_styled(document.title, "bold"))
        if document.subtitle:
            console.print(_styled(document.subtitle, "dim"))
        for block in document.blocks:
            _print(console, block)
    return "".join(line.rstrip() + "\n" for line in capture.get().splitlines())


def _print(console: Console, block: Block) -> None:
    match block:
        case Heading(text, level):
            console.print()
            console.print(_styled(text, "bold cyan" if level <= 2 else "bold"))
        case Paragraph(text, tone):
            console.print()
            console.print(_styled(text, STYLES[tone]))
        case Table():
            table = aligned(block)
            for part in parts(table, console.width):
                console.print()
                console.print(rich.text.Text("\n").join(_table(table, part)), soft_wrap=True)
            if block.footer:
                console.print(_styled(block.footer, "dim"))
        case Notes(items) if items:
            console.print()
            console.print(_notes(block))
        case Code(text):
            console.print()
            for line in printable(text).splitlines():
                # Left for the terminal to wrap, so that a command can be copied whole.
                console.print(rich.text.Text(f"  {line}"), soft_wrap=True)


def _styled(text: str, style: str = "") -> rich.text.Text:
    styled = rich.text.Text(overflow="fold")
    styled.append(one_line(text), style)
    return styled


def _notes(notes: Notes) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for note in notes.items:
        grid.add_row(_styled(note.mark or "·", STYLES[note.tone]), _styled(note.text))
        if note.advice:
            grid.add_row("", _styled(note.advice, "dim"))
    return grid


def _table(table: Table, part: Part) -> Iterator[rich.text.Text]:
    """The table's lines. Headings sit on the rule, and wrapped entries hang from their row."""
    if any(table.columns):
        headings = [Text(name, Tone.STRONG) for name in table.columns]
        yield from _row(part, headings, is_heading=True)
        yield rich.text.Text("─" * part.span, "dim")
    for row in table.rows:
        yield from _row(part, row)


def _row(part: Part, row: Sequence[Entry], is_heading: bool = False) -> Iterator[rich.text.Text]:
    wrapped = {column: wrap(words_of(row[column]), width) for column, width in part.widths.items()}
    height = max(map(len, wrapped.values()))
    for index in range(height):
        line = rich.text.Text()
        for column, lines in wrapped.items():
            blank = [""] * (height - len(lines))
            text = (blank + lines if is_heading else lines + blank)[index]
            space = " " * (part.widths[column] - cell_len(text))
            before, after = ("", space) if column in part.flush_left else (space, "")
            line.append(before).append(text, _style(row[column])).append(after + " " * part.gap)
        line.rstrip()
        yield line


def _style(entry: Entry) -> str:
    if isinstance(entry, Bar):
        return "cyan"
    return STYLES[entry.tone] if isinstance(entry, Text) else ""
