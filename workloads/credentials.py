"""Recognises keys and passwords by name or by shape, and removes them from a user's requests."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from workloads.body import PROMPT_KEYS
from workloads.request import Request

MIN_SECRET_CHARACTERS = 6  # Hiding anything shorter would damage ordinary text.
UNIQUE_CHARACTERS = 12  # This many characters of a key do not appear by chance.

# Names that promise a secret, in lower case and with _ between their words.
_SECRET_NAME = (
    r"(?:authori[sz]ation|cookies?|credentials?|jwt|secrets?|passw(?:or)?d|passphrase"
    r"|(?:api|access|secret|private|auth|subscription|master|admin|virtual|license)_?keys?"
    r"|(?:api|access|auth|bearer|refresh|session|security|id|hf|hub)_?token)"
)
_PROMISES = re.compile(rf"(?:^|_){_SECRET_NAME}(?:_\d+)?$")
# These also name cache keys, stop tokens and the like, so the value has to look like a key.
_HINTS = re.compile(r"(?:^|_)(?:keys?|token|auth|authentication|bearer|pat|pass|pwd|sig)(?:_\d+)?$")
_PUBLIC_KEY = re.compile(r"(?:cache|idempotency|partition|routing|sort|public|gpg|object)_key$")
_PUBLIC_HEADER = re.compile(r"(id|organization|project|model|version|traceparent)$", re.IGNORECASE)
_COMMIT = re.compile(r"(?<![0-9a-z])[0-9a-f]{40}(?![0-9a-z])")
_WORD = re.compile(
    r"(?:[A-Za-z][a-z]{0,14}|[A-Z]{1,15})\d{0,4}|\d{8}|x+|X+"
    r"|[a-z]{0,9}(?:[A-Z][a-z]{2,12}(?:[A-Z]?\d{1,4})?){1,12}"  # As code writes a name.
)
RANDOM_RUN = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")
_RANDOM = re.compile(rf"{RANDOM_RUN.pattern}|[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}")

_PREFIXES = (
    r"c?sk-|sk_|rk_live_|hf_|gh[pousr]_|github_pat_|glpat-|gsk_|xai-|nvapi-|pplx-|r8_|fw_|rpa_"
    r"|tgp_v1_|lsv2_|xox[abeprs]-|ya29\.|AIza|ABSK|bedrock-api-key-|dapi(?=[0-9a-f]{32})"
)
# In each of these, group 1 is the secret. Each search starts only if the text has its clue.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nt])|(?<=%[0-9A-F]{2}))"
_SHAPES = [
    (re.compile(clue), re.compile(shape, re.ASCII))
    for clue, shape in (
        (_PREFIXES, rf"{_START}((?:{_PREFIXES})[\w-]{{12,}}(?:[+/][\w+-]{{8,}})*=*)"),
        ("AKIA|ASIA", rf"{_START}(A[KS]IA[A-Z0-9]{{16}})\b"),
        ("eyJ", rf"{_START}(eyJ[\w-]{{8,}}\.[\w-]{{8,}}(?:\.[\w-]*)?)"),
        (
            "earer|Basic",
            r"(?:[Bb]earer|(?:: |\"|^)Basic)(?:[ +]+|%20)([\w+/=.~-]{16,})",
        ),
        ("://", r"://[^\s/:@\"]+:([^\s/@$\"{<]{6,})@"),
        ("%3A//|%3A%2F", r"%3A(?://|%2F%2F)[\w.-]+%3A([\w.~-]{6,})%40"),
        ("PRIVATE KEY", r"PRIVATE KEY-----(?:\s|\\n)*((?:[\w+/=]{16,}(?:\s|\\n)*)+)"),
    )
]
_NAMED_VALUE = re.compile(
    r"(?<![\w-])([\w-]{3,64})\\?[\"']? ?(?:[=:]|%3D) ?\\?[\"']?([\w+/%.~-]{16,}=*)", re.ASCII
)
_NAME_CLUE = re.compile("key|token|secret|passw|passphrase|authori|credential|cookie|jwt")
_BLOB = re.compile(r"(?:data:[^,]{0,80},)?[A-Za-z0-9+/=_-]{512,}")  # A picture or a signature.
# The model reads what is in these, so a field there keeps its place.
_READ_BY_MODEL = {
    *(*PROMPT_KEYS, "system", "parameters", "input_schema", "schema", "json_schema"),
    *("guided_json", "structured_outputs"),
}
NOTE = "Requests with a key or a password, which is neither sent nor stored: {:,}."


@lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name.strip()).lower()


def is_readable(value: str) -> bool:
    """Say whether a value is made of words and short numbers, as names are and keys are not."""
    return all(map(_WORD.fullmatch, re.findall(r"[A-Za-z0-9]{8,}", value)))


def is_random(value: str) -> bool:
    """Say whether a value holds a UUID, or a long mixture of letters and digits or of cases."""
    mixed = len(value) >= 20 and len(re.findall("[a-z][A-Z]", value)) >= 2
    return (mixed or bool(_RANDOM.search(value))) and not is_readable(value)


def is_secret(name: str, value: str) -> bool:
    """Judge a field, a tag or a variable by its name, and by its value if the name is vague."""
    name = _snake_case(name)
    if _PROMISES.search(name):
        return len(value) >= MIN_SECRET_CHARACTERS
    if not _HINTS.search(name) or _PUBLIC_KEY.search(name) or len(value) < UNIQUE_CHARACTERS:
        return False
    return not is_readable(value) and not (name.endswith("key") and _COMMIT.search(value))


def is_random_header(name: str, value: str) -> bool:
    """Judge a header by its value, since gateways use any name for a key."""
    return bool(RANDOM_RUN.search(value)) and not _PUBLIC_HEADER.search(name)


def keys_in(env: Mapping[str, str]) -> dict[str, str]:
    """Find the variables that hold a key. One whose name ends in TOKEN always does."""
    values = {name: value.strip() for name, value in env.items()}
    return {
        name: value
        for name, value in values.items()
        if len(value) >= UNIQUE_CHARACTERS
        and (is_secret(name, value) or name.upper().endswith("_TOKEN"))
        and not os.path.exists(value)
    }


def key_spans(text: str) -> list[tuple[int, int]]:
    """Find the keys in a text: a provider's prefix, or a random value after a secret's name."""
    found = [m for clue, shape in _SHAPES if clue.search(text) for m in shape.finditer(text)]
    spans = [match.span(1) for match in found if not is_readable(match[1])]
    if _NAME_CLUE.search(text.lower()):
        named = (m for m in _NAMED_VALUE.finditer(text) if is_random(m[2]))
        spans += [match.span(2) for match in named if is_secret(match[1], match[2])]
    return sorted(spans)


def replace_keys(text: str, replacement: Callable[[str], str]) -> str:
    parts, done = [], 0
    for start, end in key_spans(text):
        if end > done:
            parts += [text[done:start], replacement(text[max(start, done) : end])]
            done = end
    return "".join([*parts, text[done:]])


def stand_in(key: str) -> str:
    """Make harmless text of about a key's length. Equal keys get equal text, so caches agree."""
    digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:8]
    return f"[redacted {digest}]".ljust(len(key), "*")


def without_credentials(requests: Sequence[Request]) -> tuple[tuple[Request, ...], tuple[str, ...]]:
    """Remove the keys from requests, and make a note of it. Other requests stay byte for byte."""
    known = {key for key in keys_in(os.environ).values() if not is_readable(key)}
    cleaned = tuple(_Cleaner(known).request(request) for request in requests)
    changed = sum(new != old for new, old in zip(cleaned, requests, strict=True))
    return cleaned, (NOTE.format(changed),) if changed else ()


class _Cleaner:
    """Cleans one request. A key that one field names is also removed from the other fields."""

    def __init__(self, known: Iterable[str]) -> None:
        self._known = set(known)

    def request(self, request: Request) -> Request:
        if body := request.body:
            logged, count = json.loads(body.json), len(self._known)
            fields = self._value(logged, "", prompt=False)
            if len(self._known) > count:
                fields = self._value(fields, "", prompt=False)
            if fields != logged:
                text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
                body = replace(body, json=text)
        return replace(
            request,
            body=body,
            tenant=self._text(request.tenant),
            request_class=self._text(request.request_class),
            text=request.text and self._text(request.text),
            messages=tuple(replace(m, content=self._text(m.content)) for m in request.messages),
        )

    def _text(self, text: str) -> str:
        if len(text) < UNIQUE_CHARACTERS or _BLOB.fullmatch(text):
            return text
        for key in sorted(self._known, key=lambda key: (-len(key), key)):
            if key in text:
                text = text.replace(key, stand_in(key))
        return replace_keys(text, stand_in)

    def _value(self, value: Any, holder: str, prompt: bool) -> Any:
        """Clean the value of the field `holder`. `prompt` says that the model reads it."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            if value and isinstance(value[0], int):  # Token ids.
                return value
            pair = len(value) == 2 and all(isinstance(each, str) for each in value)
            if pair and not prompt and self._holds_key(holder, *value):  # A header and its value.
                return [value[0], stand_in(value[1])]
            return [
                stand_in(each)
                if isinstance(each, str) and self._holds_key("", holder, each)
                else self._value(each, holder, prompt)
                for each in value
            ]
        if not isinstance(value, dict):
            return value
        kept = {}
        for name, part in value.items():
            if not (
                isinstance(part, str) and self._holds_key("" if prompt else holder, name, part)
            ):
                kept[self._text(name)] = self._value(part, name, prompt or name in _READ_BY_MODEL)
            elif prompt:
                kept[name] = stand_in(part)
        return kept

    def _holds_key(self, holder: str, name: str, value: str) -> bool:
        holder = _snake_case(holder)
        found = (
            is_secret(name, value)
            or (holder.endswith("headers") and is_random_header(name, value))
            or (is_secret(holder, value) and not is_readable(value))
        )
        if found:
            self._known.update(
                word
                for word in value.split()
                if len(word) >= UNIQUE_CHARACTERS and not is_readable(word)
            )
        return found and not value.startswith("[redacted")
