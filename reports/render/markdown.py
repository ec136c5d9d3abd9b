"""Renders a document as GitHub's Markdown, ready to paste into a pull request."""

import html
import re
from collections.abc import Iterator, Sequence

from reports.charts.chart import Chart
from reports.document import (
    Block,
    Code,
    Details,
    Document,
    Entry,
    FileOnly,
    Heading,
    Note,
    Notes,
    Paragraph,
    Table,
    Text,
    Tone,
    one_line,
    printable,
    words_of,
)

# An underscore inside a word is not markup, and names are full of them.
MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
LINE_START = re.compile(r"^(\d*)([#+=-]|(?<=\d)[.)](?= |$))")
EMPHASIS = {Tone.STRONG: "**", Tone.GOOD: "**", Tone.BAD: "**"}


def render(document: Document, charts: str | None = None) -> str:
    """Render the page. `charts` is the charts' relative folder; without it they are omitted."""
    head = [f"# {escape(document.title)}", _line(document.subtitle)]
    return "\n\n".join(filter(None, [*head, render_blocks(document.blocks, charts)])) + "\n"


def render_blocks(blocks: Sequence[Block], charts: str | None = None) -> str:
    return "\n\n".join(part for block in blocks for part in _block(block, charts) if part)


def escape(text: str) -> str:
    return html.escape(MARKUP.sub(r"\\\g<0>", one_line(text)), quote=False)


def _line(text: str) -> str:
    """Escape text that starts a line, where more characters have a meaning."""
    return LINE_START.sub(r"\1\\\2", escape(text))


def _block(block: Block, charts: str | None) -> Iterator[str]:
    match block:
        case Heading(text, level):
            yield f"{'#' * level} {escape(text)}"
        case Paragraph(text, tone):
            yield _emphasised(_line(text), tone)
        case Table():
            yield _table(block)
            yield _caption(block.footer)
        case Notes(items):
            yield "\n".join(map(_note, items))
        case Code(text, language):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            yield f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"
        case Chart() if charts is not None:
            yield _emphasised(escape(block.title), Tone.STRONG)
            yield f"![{escape(block.title)}]({charts}/{block.file_name})"
            yield _caption(block.caption)
        case Details(summary, blocks):
            yield f"<details><summary>{html.escape(one_line(summary))}</summary>"
            yield render_blocks(blocks, charts)
            yield "</details>"
        case FileOnly(blocks):
            yield render_blocks(blocks, charts)


def _caption(text: str) -> str:
    return f"<sub>{escape(text)}</sub>" if text else ""


def _emphasised(text: str, tone: Tone) -> str:
    sign = EMPHASIS.get(tone, "") if text else ""
    return f"{sign}{text}{sign}"


def _note(note: Note) -> str:
    return "- " + _line(" ".join(filter(None, [note.mark, note.text, note.advice])))


def _entry(entry: Entry) -> str:
    text = escape(words_of(entry))
    return _emphasised(text, entry.tone) if isinstance(entry, Text) else text


def _table(table: Table) -> str:
    rows = [
        [escape(column) for column in table.columns],
        [":--" if table.flush_left(column) else "--:" for column in range(len(table.columns))],
        *([_entry(entry) for entry in row] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
