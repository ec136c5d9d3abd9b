"""Renders a document as one self-contained HTML file, with no script, font or network use."""

import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from reports.document import Block, Document, FileOnly, Heading, printable, words_of


def render(document: Document, wide: Mapping[str, str], narrow: Mapping[str, str]) -> str:
    """Render the page. It holds a wide and a narrow SVG per chart, and shows the one that fits."""
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
        finalize=_cleaned,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["whole_flags"] = _whole_flags
    environment.filters["words"] = words_of
    source = files("reports.render").joinpath("page.html.jinja").read_text(encoding="utf-8")
    contents = list(_sections(document.blocks))
    # Two headings may have the same words, so each is told apart by its identity.
    anchors = {id(heading): f"section-{n}" for n, heading in enumerate(contents, start=1)}
    environment.filters["anchor"] = lambda heading: anchors.get(id(heading))
    page = environment.from_string(source)
    return page.render(document=document, contents=contents, wide=wide, narrow=narrow)


def _sections(blocks: Sequence[Block]) -> Iterator[Heading]:
    for block in blocks:
        if isinstance(block, Heading) and block.level == 2:
            yield block
        elif isinstance(block, FileOnly):
            yield from _sections(block.blocks)


def _whole_flags(text: str) -> Markup:
    """Keep each flag on one line. A browser would otherwise break it after its dashes."""
    escaped = str(escape(printable(text)))  # Markup would escape what is put into it.
    flag = r"(?<!\S)--[\w-]{1,32}(?![\w-])"
    return Markup(re.sub(flag, r'<span class="flag">\g<0></span>', escaped))


def _cleaned(value: object) -> object:
    """Remove control codes from text. Markup is also a str, and must stay as it is."""
    is_markup = hasattr(value, "__html__")
    return printable(value) if isinstance(value, str) and not is_markup else value
