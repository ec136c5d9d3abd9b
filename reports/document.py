"""A report as headings, tables, charts and notes, with no markup.

Every string here is plain text, whoever wrote it. Each renderer escapes it for its own format.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from reports.charts.chart import Chart

CELL_DEFINITION = "A cell is one measurement of one engine, on one workload, at one load."
NUMERIC = re.compile(r"[\d,.]*( [!✗])?\s*")
ESCAPE_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
# Control characters, lone surrogates, and the marks that reverse the direction of text.
UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class Tone(StrEnum):
    PLAIN = "plain"
    STRONG = "strong"
    MUTED = "muted"
    GOOD = "good"
    WARN = "warn"
    BAD = "bad"


@dataclass(frozen=True)
class Footnote:
    """The explanation of a mark. A table prints only the first footnote with each `about`."""

    about: str
    text: str


@dataclass(frozen=True)
class Text:
    """A table entry with a colour or footnotes. Its words must be clear without the colour."""

    text: str
    tone: Tone = Tone.PLAIN
    footnotes: tuple[Footnote, ...] = ()


@dataclass(frozen=True)
class Bar:
    """A table entry drawn as a bar. A column of them is a histogram that fits any format."""

    share: float  # From 0 to 1.


Entry = str | Text | Bar


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2  # The document's title is level 1.


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Tone = Tone.PLAIN


@dataclass(frozen=True)
class Table:
    """A table whose first `keys` columns name each row. They repeat if the table is split."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    keys: int = 1
    prose: Sequence[int] = ()  # Other columns that hold words. They are left-aligned and may wrap.
    caption: str = ""

    @property
    def footer(self) -> str:
        """Join the caption and the explanation of every mark in the rows."""
        meanings: dict[str, str] = {}
        for entry in (entry for row in self.rows for entry in row if isinstance(entry, Text)):
            for footnote in entry.footnotes:
                meanings.setdefault(footnote.about, footnote.text)
        return " ".join([self.caption, *meanings.values()]).strip()

    def flush_left(self, column: int) -> bool:
        """Tell whether a column is left-aligned, as words and bars are. Numbers are not."""
        entries = [row[column] for row in self.rows]
        if column < self.keys:
            return not all(NUMERIC.fullmatch(words_of(key)) for key in entries)
        return column in self.prose or any(isinstance(entry, Bar) for entry in entries)


@dataclass(frozen=True)
class Note:
    text: str
    advice: str = ""
    tone: Tone = Tone.PLAIN
    mark: str = ""  # The sign that the tables put beside what this is about, such as "!".


@dataclass(frozen=True)
class Notes:
    items: Sequence[Note]


@dataclass(frozen=True)
class Code:
    text: str
    language: str = "sh"


@dataclass(frozen=True)
class Details:
    """Blocks that few readers need. Markdown and HTML fold them, and a terminal omits them."""

    summary: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class FileOnly:
    """Blocks that only Markdown and HTML show. A terminal omits them, as it omits charts."""

    blocks: Sequence["Block"]


Block = Heading | Paragraph | Table | Notes | Code | Chart | Details | FileOnly


@dataclass(frozen=True)
class NextCommand:
    """A command to try next."""

    purpose: str
    command: str


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The material for a one-screen report. Each list of notes has the most important first."""

    answer: Sequence[Block]
    tables: Sequence[Table] = ()  # Versions of one table, longest first. One is shown.
    fewest_rows: int = 0  # The rows that stay, even if the summary is then too long.
    spare_columns: frozenset[str] = frozenset()  # Columns to drop on a narrow screen.
    alarms: Sequence[Note] = ()  # What went wrong. Like the answer, they are never cut.
    limits: Sequence[Note] = ()
    findings: Sequence[Note] = ()
    next_step: NextCommand | None = None
    rest: Sequence[str] = ("the other tables",)  # What --full adds.


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]
    subtitle: str = ""
    summary: Summary | None = None


def section(heading: str, blocks: Sequence[Block]) -> list[Block]:
    """Put the blocks under a heading. Return nothing if there are no blocks."""
    return [Heading(heading), *blocks] if blocks else []


def folded(summary: str, blocks: Sequence[Block]) -> list[Block]:
    return [Details(summary, blocks)] if blocks else []


def note_list(notes: Sequence[Note]) -> list[Block]:
    return [Notes(notes)] if notes else []


def mentions_cell(block: Block) -> bool:
    match block:
        case Paragraph(text):
            words = text
        case Notes(items):
            words = " ".join(f"{note.text} {note.advice}" for note in items)
        case Table():
            words = block.footer
        case _:
            return False
    return re.search(r"\bcells?\b", words, re.IGNORECASE) is not None


def with_cell_defined(blocks: Sequence[Block]) -> list[Block]:
    """Define the word "cell" straight after the first block that uses it."""
    for after, block in enumerate(blocks, start=1):
        if mentions_cell(block):
            return [*blocks[:after], Paragraph(CELL_DEFINITION, Tone.MUTED), *blocks[after:]]
    return list(blocks)


def advising_once(notes: Sequence[Note]) -> list[Note]:
    """Remove each piece of advice that an earlier note already gives."""
    advice = [note.advice for note in notes]
    return [
        replace(note, advice="") if note.advice in advice[:index] else note
        for index, note in enumerate(notes)
    ]


def words_of(entry: Entry) -> str:
    match entry:
        case Bar():
            return bar_text(entry)
        case Text(text):
            return text
        case _:
            return entry


def charts_in(blocks: Sequence[Block]) -> Iterator[Chart]:
    for block in blocks:
        if isinstance(block, Chart):
            yield block
        elif isinstance(block, Details | FileOnly):
            yield from charts_in(block.blocks)


def printable(text: str) -> str:
    """Remove the codes that a terminal would obey. Line breaks stay."""
    return UNPRINTABLE.sub("\ufffd", ESCAPE_CODES.sub("", text.replace("\r\n", "\n")))


def one_line(text: str) -> str:
    return re.sub(r"\s*[\n\t\u2028\u2029]\s*", " ", printable(text)).strip()


def bar_text(bar: Bar, width: int = 16) -> str:
    eighths = round(min(max(bar.share, 0.0), 1.0) * width * 8)
    if bar.share > 0:
        eighths = max(eighths, 1)
    return "█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()
