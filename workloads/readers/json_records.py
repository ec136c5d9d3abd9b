"""Streams the records of a JSON file, whether it has one per line or one large array of them."""

import re
from collections.abc import Iterator
from typing import TextIO

from workloads.json_stream import JsonStream
from workloads.readers.columns import CONTENT, ROLE, Row, key_of, quote
from workloads.text import LineError

# Between records there may be spaces, commas, comment lines and Markdown fences.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*(?:\n|\Z))*+")
_OPENING = re.compile(rf'(?:{_GAP.pattern}[\[\]])*{_GAP.pattern}(?:\{{\s*"|\[\s*")')


def looks_like_json(head: str) -> bool:
    return _OPENING.match(head) is not None


def rows(file: TextIO) -> Iterator[tuple[int, Row]]:
    """Yield each record with the line on which it starts. An array of messages is one record."""
    stream, open_arrays = JsonStream(file), 0
    while following := stream.peek(_GAP):
        if following == "]" or (following == "[" and not is_message(stream.first_object())):
            stream.take(following)
            open_arrays += 1 if following == "[" else -1
            continue
        line, value = stream.line, stream.value()
        if isinstance(value, str | list):
            value = {"prompt" if isinstance(value, str) else "messages": value}
        if not isinstance(value, dict):
            raise LineError(line, f"a record must be a JSON object, and this is {quote(value)}.")
        yield line, Row.of(value)
    if open_arrays > 0:
        raise stream.fault("the file is cut off")


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = set(map(key_of, value))
    return not keys.isdisjoint(ROLE) and not keys.isdisjoint((*CONTENT, "toolcalls"))
