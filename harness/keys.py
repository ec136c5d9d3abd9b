"""Reads API keys from the environment, and keeps them out of everything that is stored.

Settings that hold one are refused. Text from a server or a log is cleaned as it comes in, before
anything cuts it. Every file of results and every error passes `without_keys` on its way out.
"""

import json
import mmap
import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

from tokendyno_errors import UsageError

REDACTED = "[redacted]"
MIN_SECRET_CHARACTERS = 6  # Hiding anything shorter would damage ordinary text.
UNIQUE_CHARACTERS = 12  # This many characters of a key do not appear by chance.

SECRET_NAME = re.compile(
    r"(^|[-_])(auth(orization|entication)?|cookie|credentials?|jwt|(api|access)?key|token|secret"
    r"|passw(or)?d|signature)$",
    re.IGNORECASE,
)
# On a command line or in a body, `token` and `key` alone are everyday words.
_OPTION = r"(?:[a-z]+[-_])*(?:(?:api|hf|auth|access)[-_]?(?:key|token)|password|secret)"
SECRET_OPTION = re.compile(
    rf"""(?<![\w.-])(--{_OPTION}(?=[= ]|$)|{_OPTION}(?==|":))(?!(?:=| |":)["']?(?:\$|null))"""
)
ASSIGNMENT = re.compile(r"""(?<![\w.])([A-Z][A-Z0-9_]*)=(?!["']?\$)\S""")
KEY_SHAPE = re.compile(
    r"\bBearer +[\w+/=.-]{6}|^Basic +\S+$"
    r"|(?<![\w/.-])(?:sk-|hf_|gh[pso]_|eyJ)(?=[\w/-]*[A-Z0-9])[\w/-]{9}"
    r"|://[^\s/:@]+:[^\s/@$]+@"  # A password in a URL.
)
RANDOM_RUN = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")
PUBLIC_HEADER = re.compile(r"(id|organization|project|model|version|traceparent)$", re.IGNORECASE)


def api_key(variable: str | None) -> str:
    """Read the key in this environment variable. It is empty if there is none."""
    key = os.environ.get(variable or "", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"${variable} holds characters that no API key has.")
    return key


def is_secret_header(name: str, value: str) -> bool:
    """Judge a header by its name and its value, since gateways use any name for a key."""
    random = RANDOM_RUN.search(value) and not PUBLIC_HEADER.search(name)
    return bool(SECRET_NAME.search(name) or KEY_SHAPE.search(value) or random)


def secret_in(text: str) -> str | None:
    """Describe the secret in a command or a body, if there is one, without quoting it."""
    names = [name for name in ASSIGNMENT.findall(text) if SECRET_NAME.search(name)]
    names += SECRET_OPTION.findall(text)
    names += [name for name, key in _keys_in(os.environ).items() if key in text]
    if names:
        return f"The value of {names[0]}"
    return "What looks like a key or a password" if KEY_SHAPE.search(text) else None


def secrets_of(headers: Mapping[str, str], env: Mapping[str, str] | None = None) -> list[str]:
    """Return the secrets that a server was given, and might repeat in an error or a log."""
    sent = {word for value in headers.values() for word in _words(value)}
    inherited = {value.strip() for name, value in (env or {}).items() if SECRET_NAME.search(name)}
    return _longest_first({*sent, *inherited, *_keys_in(os.environ).values()})


def redacted(text: str, secrets: Iterable[str]) -> str:
    """Hide secrets in an error or a log, including one that the end of the text cuts off."""
    for secret in secrets:
        text = _pattern(secret, whole=False).sub(REDACTED, text)
    return text


def without_keys(text: str, headers: Mapping[str, str] | None = None) -> str:
    """Hide whole keys in text that must stay usable. Plain words such as `ollama` stay."""
    values = (value for name, value in (headers or {}).items() if is_secret_header(name, value))
    sent = {word for value in values for word in (value, *_words(value)) if not _is_plain(word)}
    for key in _longest_first({*sent, *_keys_in(os.environ).values()}):
        text = _pattern(key, whole=True).sub(REDACTED, text)
    return text


def redact_file(path: Path, secrets: Iterable[str]) -> None:
    """Overwrite each secret with stars in place, so that a log may be of any size."""
    if not path.stat().st_size:
        return
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        for secret in secrets:
            pattern = re.compile(os.fsencode(_pattern(secret, whole=False).pattern))
            for start, end in [match.span() for match in pattern.finditer(data)]:
                data[start:end] = b"*" * (end - start)


def main() -> None:
    """Clean the log of an engine whose harness was killed. The secrets come as a JSON list."""
    redact_file(Path(sys.argv[1]), json.load(sys.stdin))


def _keys_in(env: Mapping[str, str]) -> dict[str, str]:
    named = {name: value.strip() for name, value in env.items() if SECRET_NAME.search(name)}
    return {
        name: value
        for name, value in named.items()
        if len(value) >= UNIQUE_CHARACTERS and not os.path.exists(value)
    }


def _words(header_value: str) -> list[str]:
    return [word for word in re.split(r"[\s;]+", header_value) if word.lower() != "bearer"]


def _is_plain(word: str) -> bool:
    return len(word) < UNIQUE_CHARACTERS and (word.isalpha() or word.isdigit())


def _longest_first(secrets: Iterable[str]) -> list[str]:
    """Sort the secrets longest first, because one may contain another."""
    long_enough = (secret for secret in secrets if len(secret) >= MIN_SECRET_CHARACTERS)
    return sorted(long_enough, key=len, reverse=True)


@lru_cache(maxsize=256)
def _pattern(secret: str, whole: bool) -> re.Pattern[str]:
    """Match a secret. Unless `whole`, also match a long prefix, or one that ends the text."""
    parts = [_spellings(character) for character in secret]
    if not whole:
        parts[3:UNIQUE_CHARACTERS] = [rf"(?:{part}|\\*\Z)" for part in parts[3:UNIQUE_CHARACTERS]]
        parts[UNIQUE_CHARACTERS:] = [f"{part}?" for part in parts[UNIQUE_CHARACTERS:]]
    return re.compile("".join(parts))


def _spellings(character: str) -> str:
    """Match a character as JSON, nested JSON, a repr, a URL or HTML may escape it."""
    if character.isascii() and character.isalnum():
        return character
    code = ord(character)
    escaped = rf"\\{{1,8}}u{code:04x}|%{code:02x}|&#x0*{code:x};|&#0*{code};|&(?:amp|quot|lt|gt);"
    return rf"(?:(?i:{escaped})|\\{{0,8}}{re.escape(character)})"
