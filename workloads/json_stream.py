"""Reads JSON one value at a time, so that memory does not grow with the size of the file.

ijson is no faster, cannot give a value's line, and refuses what real files hold: comments, NaN,
64-bit addresses, control characters in names, and a list that is never closed.
"""

import json
import re
from collections.abc import Callable
from typing import Any, TextIO

from workloads import text
from workloads.text import LineError, check_size

CHUNK_CHARS = 2**18
SPACE = re.compile(r"\s*")
_LOOKAHEAD_CHARS = 3  # A number or a comment's opening may go on in the next chunk.


class JsonStream:
    """A cursor in a JSON file. The caller steps over the punctuation between values.

    With `repair`, which is applied to the text as it is read, strings may hold control characters.
    """

    def __init__(self, file: TextIO, repair: Callable[[str], str] | None = None) -> None:
        self._file, self._repair = file, repair
        self._raw_decode = json.JSONDecoder(strict=repair is None).raw_decode
        self._text, self._at = "", 0
        self._line, self._counted_to = 1, 0

    @property
    def line(self) -> int:
        """The number of the line that the cursor is on."""
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    @property
    def excerpt(self) -> str:
        return self._text[self._at : self._at + 40]

    def peek(self, gap: re.Pattern[str] = SPACE) -> str:
        """Move past `gap` and return the next character, or "" at the end of the file."""
        self._at = self._match_end(gap, 0)
        return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        """Move past any spaces, and past `character` if it is next. Return whether it was."""
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def value(self) -> Any:
        """Read the value at the cursor and move past it."""
        value, length = self._decode(0)
        self._at += length
        return value

    def first_object(self) -> Any:
        """Return the object that starts the array at the cursor, or None. The cursor stays."""
        offset = self._match_end(SPACE, 1) - self._at
        try:
            return self._decode(offset)[0] if self._text[self._at + offset] == "{" else None
        except (LineError, IndexError):
            return None  # The fault is reported when the cursor reaches it, with the right line.

    def fault(self, cause: str) -> LineError:
        """Make the error for invalid JSON at the cursor."""
        return LineError(self.line, f"this record is not valid JSON ({cause}).")

    def _match_end(self, pattern: re.Pattern[str], offset: int) -> int:
        """Match a pattern, which may match nothing, at `offset` past the cursor. Return its end."""
        while True:
            match = pattern.match(self._text, self._at + offset)
            assert match
            if len(self._text) - (end := match.end()) >= _LOOKAHEAD_CHARS or not self._read_more():
                return end

    def _decode(self, offset: int) -> tuple[Any, int]:
        """Return the value at `offset` past the cursor, and how far past the cursor it ends."""
        while True:
            try:
                value, end = self._raw_decode(self._text, self._at + offset)
            except json.JSONDecodeError as error:
                # The next chunk may complete the last line, or anything that awaits a repair.
                is_certain = not self._repair and self._text.find("\n", error.pos) >= 0
                if is_certain or not self._read_more():
                    is_cut_off = error.pos >= len(self._text.rstrip())
                    raise self.fault("the file is cut off" if is_cut_off else error.msg) from error
                continue
            except (RecursionError, ValueError) as error:
                raise self.fault("it is nested too deep or has a huge number") from error
            if len(self._text) - end >= _LOOKAHEAD_CHARS or not self._read_more():
                if end - self._at > text.MAX_RECORD_BYTES // 4:  # Spare the many small values.
                    check_size(self._text[self._at : end], self.line)
                return value, end - self._at

    def _read_more(self) -> bool:
        """Drop the text before the cursor and read another chunk. Return False at the end."""
        rest = self._text[self._at :]
        check_size(rest[:-_LOOKAHEAD_CHARS], self.line)
        if more := self._file.read(max(CHUNK_CHARS, len(rest))):
            self._text = self._repair(rest + more) if self._repair else rest + more
            self._at = self._counted_to = 0
        return bool(more)
