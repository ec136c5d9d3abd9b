"""Loads the natural text that ships with the project: prose, code and data, mostly in English.

corpus.txt was written for tokendyno by a language model, and is under the project's licence. Being
new, it is not text that a model can recite. Each passage stops in mid-flow, so that a model goes on
with it rather than ending.
"""

from functools import cache
from importlib.resources import files

SEPARATOR = "\n\n"


@cache
def passages() -> tuple[str, ...]:
    """Return the corpus as unrelated passages of about 200 to 400 tokens each."""
    text = files("workloads.generate").joinpath("corpus.txt").read_text(encoding="utf-8")
    return tuple(text.rstrip("\n").split("\n%%\n"))


def text_ending_with(index: int) -> str:
    """Join all passages so that this one is last. A prompt of any length is cut from the end."""
    cut = index % len(passages()) + 1
    return SEPARATOR.join(passages()[cut:] + passages()[:cut])
