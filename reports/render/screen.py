"""Cuts a document's summary down to one screen, and says what was left out."""

from collections.abc import Iterator
from dataclasses import replace

from reports.document import (
    CELL_DEFINITION,
    Block,
    Code,
    Document,
    Note,
    Notes,
    Paragraph,
    Summary,
    Table,
    Tone,
    advising_once,
    mentions_cell,
    note_list,
    one_line,
)
from reports.numbers import counted, listed
from reports.render import terminal

LINES = 28
COLUMNS = 100
FEWEST_ROWS = 3
MOST_LIMITS = 4
MOST_FINDINGS = 3


def one_screen(document: Document, width: int = COLUMNS) -> Document:
    """Return the longest summary that fits. The answer and the alarms stay even if too long."""
    whole = document.summary
    if whole is None:
        return document
    for shown in _shorter_versions(whole, width):
        short = Document(document.title, _blocks(shown, whole), document.subtitle)
        if terminal.render(short, width).count("\n") <= LINES:
            break
    return short


def _shorter_versions(whole: Summary, width: int) -> Iterator[Summary]:
    """Yield ever shorter summaries. Drop advice, then larger tables, then notes, then rows."""
    shown = replace(
        whole,
        limits=advising_once(whole.limits[:MOST_LIMITS]),
        findings=advising_once(whole.findings[:MOST_FINDINGS]),
    )
    terse = replace(
        shown,
        limits=[replace(note, advice="") for note in shown.limits],
        findings=[replace(note, advice="") for note in shown.findings],
    )
    tables = [table for table in whole.tables if len(table.rows) < LINES]
    tables = tables or [replace(table, rows=table.rows[:LINES]) for table in whole.tables[-1:]]
    for chosen in [[_narrowed(table, width, whole.spare_columns)] for table in tables] or [[]]:
        yield replace(shown, tables=chosen)
        yield (terse := replace(terse, tables=chosen))
    yield (terse := replace(terse, findings=terse.findings[:1]))
    yield (terse := replace(terse, limits=terse.limits[:2]))
    for table in terse.tables:
        for count in range(len(table.rows) - 1, max(FEWEST_ROWS, whole.fewest_rows) - 1, -1):
            yield (terse := replace(terse, tables=[replace(table, rows=table.rows[:count])]))
    yield replace(terse, limits=terse.limits[:1])
    yield replace(terse, limits=terse.limits[:1], findings=())
    bare = [_narrowed(table, width // 2, whole.spare_columns) for table in terse.tables]
    yield replace(terse, tables=bare, limits=(), findings=())


def _narrowed(table: Table, width: int, spare: frozenset[str]) -> Table:
    """Drop spare columns, from the right, until the table need not be split."""
    for at, heading in reversed(list(enumerate(table.columns))):
        if heading in spare and len(terminal.fitted_tables(table, width)) > 1:
            columns = [*table.columns[:at], *table.columns[at + 1 :]]
            rows = [[*row[:at], *row[at + 1 :]] for row in table.rows]
            table = replace(table, columns=columns, rows=rows)
    return table


def _blocks(shown: Summary, whole: Summary) -> list[Block]:
    notes = [*shown.alarms, *shown.limits, *shown.findings]
    if any(map(mentions_cell, [*shown.answer, *shown.tables, Notes(notes)])):
        notes.append(Note(CELL_DEFINITION, tone=Tone.MUTED))
    blocks: list[Block] = [*shown.answer, *shown.tables, *note_list(notes)]
    if step := shown.next_step:
        blocks.append(Code(f"# Next: {one_line(step.purpose)}\n{step.command}"))
    return [*blocks, Paragraph(_left_out(shown, whole), Tone.MUTED)]


def _left_out(shown: Summary, whole: Summary) -> str:
    missing = {
        "row": len(whole.tables[0].rows) - len(shown.tables[0].rows) if whole.tables else 0,
        "bottleneck": len(whole.limits) - len(shown.limits),
        "finding": len(whole.findings) - len(shown.findings),
    }
    more = [counted(count, f"more {noun}") for noun, count in missing.items() if count]
    return f"Summary only: --full adds {listed([*more, *whole.rest])}."
