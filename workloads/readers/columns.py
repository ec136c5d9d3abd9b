"""Defines a row and the usual names of its columns, and parses the values in them.

Names match in any case or punctuation. Numbers may be written as spreadsheets write them: 12.0,
1.2E+03, 12,5, 1,234, 1.234 and 1 234.
"""

import hashlib
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from workloads.generate.lengths import MAX_TOKENS
from workloads.request import MAX_THINK_S

Names = dict[str, str]  # For each key, its name as the file spells it.

_SPACES = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # 1.234 may be thousands or decimals.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?")
_OTHER = {".": ",", ",": "."}


class Row(dict[str, object]):
    """A record's values by key. Readers remove what they use, and the rest is noted as ignored."""

    __slots__ = ("names", "record")

    def __init__(
        self, names: Names, values: Iterable[object], record: dict[str, object] | None = None
    ) -> None:
        self.update(zip(names, values, strict=False))
        self.names = names
        self.record = record  # The JSON object as it was written, if it was one.

    @classmethod
    def of(cls, record: dict[str, object], depth: int = 3) -> "Row":
        """Make a row from a JSON object. Nested fields get names like `usage.prompt_tokens`."""
        fields = dict(_flatten(record, depth))
        return cls(names_of(tuple(fields)), fields.values(), record)

    def first(self, keys: Iterable[str]) -> str | None:
        """Return the first of these keys that has a value."""
        for key in keys:
            if self.get(key) not in (None, ""):
                return key
        return None

    def take(self, keys: Iterable[str]) -> object:
        """Remove and return the first value found under these keys."""
        key = self.first(keys)
        return None if key is None else self.pop(key)

    def discard(self, name: str) -> None:
        """Remove a field and the fields nested in it."""
        for key, spelled in self.names.items():
            if f"{spelled}.".casefold().startswith(f"{name}."):
                self.pop(key, None)


class RowError(Exception):
    """A fault in one row. The caller that reads the file adds the file's name and the line."""


@lru_cache(maxsize=4096)
def key_of(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


@lru_cache(maxsize=1024)
def names_of(spelled: tuple[str, ...]) -> Names:
    """Map keys to names. If two names share a key, the last keeps it and the other goes unread."""
    keys = [key_of(name) for name in spelled]
    last = {key: place for place, key in enumerate(keys)}
    return {
        key if last[key] == place else f"#{place}": name or f"column {place + 1}"
        for place, (key, name) in enumerate(zip(keys, spelled, strict=True))
    }


def _flatten(record: dict[str, object], depth: int) -> Iterator[tuple[str, object]]:
    for name, value in record.items():
        if isinstance(value, dict) and depth:
            yield from ((f"{name}.{inner}", field) for inner, field in _flatten(value, depth - 1))
        else:
            yield name, value


def _keys(names: str) -> tuple[str, ...]:
    return tuple(map(key_of, names.split()))


INPUT = _keys("""
    input_tokens input_length input_len input_toks input_token_count num_input_tokens tokens_in
    prompt_tokens prompt_length prompt_len prompt_token_count num_prompt_tokens context_tokens
    request_tokens prefill_tokens num_prefill_tokens isl usage.prompt_tokens usage.input_tokens
""")
OUTPUT = _keys("""
    output_tokens output_length output_len output_toks output_token_count num_output_tokens
    tokens_out completion_tokens completion_length generated_tokens num_generated_tokens
    response_tokens response_length decode_tokens num_decode_tokens osl
    usage.completion_tokens usage.output_tokens
""")
OUTPUT_LIMIT = _keys("""
    max_completion_tokens max_tokens max_output_tokens max_new_tokens
    body.max_completion_tokens body.max_tokens body.max_output_tokens
""")
TIME = _keys("""
    timestamp arrival arrival_time arrived_at request_time start_time created_at created
    datetime ts time date
""")
PROMPT = _keys("prompt text text_input question body.prompt body.input")
MESSAGES = _keys("messages body.messages")
CONVERSATION = _keys("conversations conversation conversation_a chosen turns dialog dialogue data")
INSTRUCTION = _keys("instruction")
PROSE = PROMPT + MESSAGES + CONVERSATION + INSTRUCTION
SYSTEM = _keys("system system_prompt")
ROLE = _keys("role from")
CONTENT = _keys("content value")
TENANT = _keys("tenant tenant_id")
CLASS = _keys("request_class class log_type type")
HASH_IDS = _keys("hash_ids block_hash_ids")
SESSION = _keys("session_id")


def choose(keys: tuple[str, ...], named: str | None, present: Collection[str]) -> list[str]:
    """List the matching columns: the one that the user named, or else those with usual names."""
    return [key for key in ((key_of(named),) if named else keys) if key in present]


def identity(value: object) -> int:
    """Convert an id, which may be any text, to an integer. 7, 7.0 and "7" are the same id."""
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    text = str(value).removesuffix(".0")
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    return int.from_bytes(hashlib.shake_128(text.encode(errors="replace")).digest(7))


def quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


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
