"""Parses numbers as spreadsheets write them: 12.0, 1.2E+03, 12,5, 1,234, 1.234 and 1 234."""

import math
import re
import unicodedata
from collections.abc import Iterable

from workloads.generate.lengths import MAX_TOKENS
from workloads.readers.columns import RowError, quote
from workloads.request import MAX_THINK_S

_SPACES = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # 1.234 may be thousands or decimals.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?")
_OTHER = {".": ",", ",": "."}


def decimal_mark(
    counts: Iterable[object], others: Iterable[object], usual: str | None
) -> str | None:
    """Work out the decimal mark from sample values. If they do not show it, return `usual`."""
    texts = [(_SPACES.sub("", str(value).strip()), True) for value in counts]
    texts += [(_SPACES.sub("", str(value).strip()), False) for value in others]
    hint = None
    for text, is_count in texts:
        if ambiguous := _AMBIGUOUS.fullmatch(text):
            if is_count and not text.endswith("000"):  # A count has no fraction.
                hint = _OTHER[ambiguous[1]]
        elif grouped := _GROUPED.fullmatch(text):
            return _OTHER[grouped[1]]
        elif fraction := _FRACTION.fullmatch(text):
            return fraction[1]
    return usual or hint


def number(value: object, name: str, mark: str | None) -> float:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise RowError(f"{name} has no value.")
    text = _SPACES.sub("", unicodedata.normalize("NFKC", str(value)).strip())
    if isinstance(value, str):
        ambiguous, grouped = _AMBIGUOUS.fullmatch(text), _GROUPED.fullmatch(text)
        if ambiguous and mark is None:
            raise RowError(
                f"{name} is {quote(value)}, where {ambiguous[1]!r} could mark decimals or "
                "thousands. Save the file with commas between fields and no thousands separators."
            )
        if grouped and not (ambiguous and ambiguous[1] == mark):
            text = text.replace(grouped[1], "")
    try:
        result = float(text.replace(",", ".") if isinstance(value, str) else text)
    except ValueError:
        result = math.nan
    if not math.isfinite(result):
        raise RowError(f"{name} is {quote(value)}, which is not a number.")
    return result


def seconds(value: object, name: str, mark: str | None = ".", per_s: float = 1.0) -> float:
    result = number(value, name, mark) / per_s
    if not 0 <= result <= MAX_THINK_S:
        raise RowError(f"{name} is {quote(value)}, not a time from 0 to {MAX_THINK_S:,} s.")
    return result


def token_count(value: object, name: str, mark: str | None = ".") -> int:
    if isinstance(value, str) and len(value) < 8 and value.isdecimal():
        return int(value)  # Nearly every cell of a large table.
    result = number(value, name, mark)
    if not (result.is_integer() and 0 <= result <= MAX_TOKENS):
        raise RowError(f"{name} is {quote(value)}, not a whole number from 0 to {MAX_TOKENS:,}.")
    return int(result)
