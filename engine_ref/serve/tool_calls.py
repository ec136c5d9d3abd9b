"""Splits a reply's text into content and tool calls, piece by piece.

The grammar has already made each call well formed, so this only has to find where its parts begin
and end. The result is the same however the text is cut into pieces.
"""

import re
import secrets
from typing import NamedTuple

from msgspec import Struct

from engine_ref.serve.call_formats import CallFormat

NAME = r"[A-Za-z0-9_.:/-]{1,128}"  # Of a tool.
# It follows a marker that came as one token, which tells that from text with the same spelling.
# No decoded text holds a lone surrogate.
TOKEN_MARK = "\udfff"
HEAD = re.compile(rf'({NAME})(?:", "(?:arguments|parameters)": |\[ARGS\]|{TOKEN_MARK})')


class CallMarks(NamedTuple):
    """How the calls of one request's replies are set off from their text."""

    form: CallFormat
    tokens: dict[str, int]  # Those of the format's markers that are single tokens.
    unmarked: tuple[str, ...]  # As in the format, if this request allows such calls.
    text_first: bool  # Text may come before the calls.


class FunctionPart(Struct, omit_defaults=True, gc=False):
    arguments: str
    name: str | None = None


class CallPart(Struct, omit_defaults=True, gc=False):
    """What is new of one call. Only its first part has the id, the type and the name."""

    function: FunctionPart
    index: int | None = None
    id: str | None = None
    type: str | None = None


class CallReader:
    def __init__(self, marks: CallMarks) -> None:
        self.calls = 0
        self._marks = marks
        self._opener = marks.form.markers["open"]
        self._held = ""
        self._is_text = False  # The reply began as text, and no call may follow that.
        self._in_calls = False
        self._arguments: _JsonEnd | None = None

    def read(self, text: str, is_last: bool) -> tuple[str, list[CallPart]]:
        """Give the content and the parts of calls that are now certain."""
        self._held += text
        content = "" if self._in_calls else self._read_content(is_last)
        parts: list[CallPart] = []
        while self._in_calls and self._read_call(parts):
            pass
        return content, parts

    def _read_content(self, is_last: bool) -> str:
        held, marks = self._held, self._marks
        is_token = self._opener in marks.tokens
        opener = TOKEN_MARK if is_token else self._opener
        if marks.text_first:
            content, found, rest = held.partition(opener)
            if found:
                self._in_calls, self._held = True, rest
                return content.removesuffix(self._opener if is_token else "").rstrip()
            # White space before a call is part of the format, so it waits too.
            partial = (size for size in range(len(opener), 0, -1) if held.endswith(opener[:size]))
            certain = len(held[: len(held) - next(partial, 0)].rstrip())
        else:
            starts = (opener, self._opener + TOKEN_MARK, *marks.unmarked)
            if not self._is_text and held.startswith(starts):
                self._in_calls = True
                return ""
            self._is_text = self._is_text or not any(start.startswith(held) for start in starts)
            certain = len(held) if self._is_text else 0
        certain = len(held) if is_last else certain
        self._held = held[certain:]
        return held[:certain]

    def _read_call(self, parts: list[CallPart]) -> bool:
        """Read a call's name, or more of its arguments. Tell whether there may be more to read."""
        if self._arguments is None:
            if not (head := HEAD.search(self._held)):
                return False
            call_id = "call_" + secrets.token_hex(12)
            parts.append(CallPart(FunctionPart("", head[1]), self.calls, call_id, "function"))
            self.calls += 1
            self._held, self._arguments = self._held[head.end() :], _JsonEnd()
        text = self._held.removeprefix(TOKEN_MARK)
        end = self._arguments.find(text)
        if piece := text[:end]:
            if not parts:
                parts.append(CallPart(FunctionPart(""), self.calls - 1))
            parts[-1].function.arguments += piece
        self._held = text[len(piece) :]
        if end is not None:
            self._arguments = None
        return end is not None


class _JsonEnd:
    """Finds the end of one JSON object whose text arrives in pieces."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def find(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return index + 1
        return None
