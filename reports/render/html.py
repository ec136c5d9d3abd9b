"""Renders a document as one self-contained HTML file, with no script, font or network use."""

import re
from collections.abc import Mapping
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from reports.document import Document, printable, words_of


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
    return environment.from_string(source).render(document=document, wide=wide, narrow=narrow)


def _whole_flags(text: str) -> Markup:
    """Keep each flag on one line. A browser would otherwise break it after its dashes."""
    escaped = str(escape(printable(text)))  # Markup would escape what is put into it.
    flag = r"(?<!\S)--[\w-]{1,32}(?![\w-])"
    return Markup(re.sub(flag, r'<span class="flag">\g<0></span>', escaped))


def _cleaned(value: object) -> object:
    """Remove control codes from text. Markup is also a str, and must stay as it is."""
    is_markup = hasattr(value, "__html__")
    return printable(value) if isinstance(value, str) and not is_markup else value
