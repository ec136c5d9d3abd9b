"""Opens users' text files, which may be gzipped and may have a BOM and any line ending."""

import gzip
import io
import json
import os
import re
import tomllib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tokendyno_errors import UsageError
from tokendyno_waits import bytes_so_far, waiting

MAX_SETTINGS_CHARS = 4 * 2**20
MAX_RECORD_BYTES = 32 * 2**20
_GZIP = b"\x1f\x8b"
_HEAD_CHARS = 2**16


class LineError(Exception):
    """A fault on one line of a file. The caller that knows the file adds its name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@contextmanager
def open_text(path: Path, encoding: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    """Stream a file as text with `\\n` line ends. A fault while reading becomes a UsageError.

    A file that starts as UTF-16, as UTF-32 or with a BOM is read as such. Any other is read in
    `encoding`, which is UTF-8 by default.
    """
    try:
        with path.open("rb") as raw:
            size_bytes = os.fstat(raw.fileno()).st_size
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
            if (marked := json.detect_encoding(data.peek(4))) != "utf-8" or not encoding:
                encoding = marked
            with (
                waiting(f"reading {path.name}", lambda: bytes_so_far(raw.raw.tell(), size_bytes)),
                io.TextIOWrapper(data, encoding, errors) as text,
            ):
                yield text
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not valid text in the encoding {encoding}. Save it as UTF-8. For a trace "
            "or a file of prompts, you can instead add its encoding after its name, as in "
            "encoding=cp1252."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged or cut-off gzip file: {error}.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_head(path: Path, encoding: str | None = None) -> str:
    """Read enough of a file to recognise its format. Refuse a binary file, a folder or a pipe."""
    if os.path.exists(path) and not path.is_file():
        raise UsageError(f"{path} is a folder or a pipe. Give a file.")
    with open_text(path, encoding, errors="replace") as file:
        head = file.read(_HEAD_CHARS)
    if "\0" in head:
        raise UsageError(
            f"{path} is not a text file. Export a spreadsheet or Parquet file as CSV or JSON Lines."
        )
    return head


def read_toml(path: Path) -> dict[str, Any]:
    """Read a settings file, such as a plan or a mix."""
    read_head(path)  # It refuses what is not a text file.
    with open_text(path) as file:
        text = file.read(MAX_SETTINGS_CHARS + 1)
    if len(text) > MAX_SETTINGS_CHARS:
        raise UsageError(f"{path} is over {MAX_SETTINGS_CHARS >> 20} MiB: too long for settings.")
    try:
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
        # Text that was pasted from a web page has no-break spaces around its equals signs.
        return tomllib.loads(re.sub("(?m)^\xa0+|\xa0+(?==)|(?<==)\xa0+", " ", text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def check_size(record: str, line: int) -> None:
    """Refuse a record that is too large in UTF-8, where a character takes up to four bytes."""
    if len(record) > MAX_RECORD_BYTES // 4 and len(record.encode()) > MAX_RECORD_BYTES:
        raise LineError(line, f"this record is over {MAX_RECORD_BYTES >> 20} MiB.")
