"""Renders a document for a terminal. Nothing is cut off: wide tables are wrapped or split."""

import io
import os
import sys
from typing import TextIO

import rich.table
import rich.text
from rich.console import Console, RenderableType

from reports.document import (
    Block,
    Code,
    Document,
    Heading,
    Notes,
    Paragraph,
    Table,
    Text,
    Tone,
    printable,
)
from reports.render.layout import fitted_tables, styled

PIPE_WIDTH = 10_000  # A pipe has no width, so each row or sentence stays on one line.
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
    output = io.StringIO()
    console = Console(
        file=output,
        width=width,
        height=25,
        force_terminal=colour,
        color_system="standard" if colour else None,
    )
    console.print(styled(Text(document.title, Tone.STRONG)))
    if document.subtitle:
        console.print(styled(Text(document.subtitle, Tone.MUTED)))
    for block in document.blocks:
        _print(console, block)
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def _print(console: Console, block: Block) -> None:
    match block:
        case Heading(text, level):
            console.print()
            console.print(styled(text), style="bold cyan" if level <= 2 else "bold")
        case Paragraph(text, tone):
            console.print()
            console.print(styled(Text(text, tone)))
        case Table():
            for part in fitted_tables(block, console.width):
                console.print()
                console.print(part)
            if block.footer:
                console.print(styled(Text(block.footer, Tone.MUTED)))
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
        grid.add_row(styled(Text(note.mark or "·", note.tone)), styled(note.text))
        if note.advice:
            grid.add_row("", styled(Text(note.advice, Tone.MUTED)))
    return grid
