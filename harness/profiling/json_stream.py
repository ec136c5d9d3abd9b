"""Reads a Chrome trace one event at a time, so that its size does not matter.

ijson is no faster, and refuses what profilers write: NaN, 64-bit addresses, control characters
in names, and a list that is left open.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TextIO

from harness.devices.host import MIB
from tokendyno_errors import ProfileError
from workloads.text import open_watched

EVENTS = "traceEvents"
CHUNK_CHARACTERS = 2**20
LARGEST_VALUE_BYTES = 32 * MIB

_SPACE = re.compile(r"\s*")
_BARE_NOT_AVAILABLE = re.compile(r'(?<=": )N/A(?=\s*[,}])')  # PyTorch 1.8 wrote this unquoted.


class _Malformed(Exception):
    pass


def trace_items(path: Path) -> Iterator[tuple[str, Any]]:
    """The top-level keys with their values, except that each event comes alone, under EVENTS."""
    try:
        with ExitStack() as stack:
            yield from _Scanner(_open_text(path, stack)).items()
    except (_Malformed, RecursionError) as error:
        raise ProfileError(
            f"{path} is not a whole trace in Chrome's JSON format: {error}."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise ProfileError(f"{path} is cut short or damaged: it does not unpack.") from None
    except OSError as error:
        raise ProfileError(f"Cannot read {path}: {error.strerror}.") from None


def _open_text(path: Path, stack: ExitStack) -> TextIO:
    """By what the file holds and not by its name: browsers unpack downloads and keep the .gz."""
    file = stack.enter_context(open_watched(path))
    packed = file.peek(2)[:2] == b"\x1f\x8b"
    data = stack.enter_context(gzip.GzipFile(fileobj=file)) if packed else file
    text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace")
    return stack.enter_context(text)


class _Scanner:
    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def items(self) -> Iterator[tuple[str, Any]]:
        if self._peek() == "[":
            yield from self._events(may_stay_open=True)  # As the format allows a bare list.
            return
        self._expect("{")
        while self._peek() != "}":
            key = self._value()
            self._expect(":")
            if key == EVENTS:
                yield from self._events(may_stay_open=False)
            else:
                yield str(key), self._value()
            if self._peek() != "}":
                self._expect(",")

    def _events(self, *, may_stay_open: bool) -> Iterator[tuple[str, Any]]:
        self._expect("[")
        while (following := self._peek()) != "]":
            if following == ",":
                self._at += 1
            elif not following and may_stay_open:
                return
            else:
                yield EVENTS, self._value()
        self._at += 1

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except ValueError:
                if not self._read_more():
                    raise _Malformed(self._complaint()) from None
                continue
            # A number may go on in the next chunk.
            if isinstance(value, dict) or len(self._text) - end > 2 or not self._read_more():
                self._limit(end)
                self._at = end
                return value

    def _limit(self, end: int) -> None:
        may_exceed = 4 * (end - self._at) > LARGEST_VALUE_BYTES  # UTF-8 takes up to four bytes.
        if may_exceed and len(self._text[self._at : end].encode()) > LARGEST_VALUE_BYTES:
            raise _Malformed(
                f"the value at {self._excerpt()} is broken, or larger than "
                f"{LARGEST_VALUE_BYTES // MIB} MiB"
            )

    def _peek(self) -> str:
        """The next character that is not space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise _Malformed(self._complaint())
        self._at += 1

    def _read_more(self) -> bool:
        self._limit(len(self._text))
        more = self._file.read(max(CHUNK_CHARACTERS, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
            if "N/A" in self._text:
                self._text = _BARE_NOT_AVAILABLE.sub("null", self._text)
        return bool(more)

    def _complaint(self) -> str:
        if self._at == len(self._text):
            return "it ends too soon" if self._text else "it is empty"
        return f"it breaks off or goes wrong at {self._excerpt()}"

    def _excerpt(self) -> str:
        return ascii(self._text[self._at : self._at + 40])
