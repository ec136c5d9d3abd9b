"""Reads API keys from the environment, and keeps them out of everything that is stored.

Settings that hold one are refused. Text from a server or a log is cleaned as it comes in, before
anything cuts it. Every file of results and every error passes `without_keys` on its way out.
"""

import hashlib
import json
import mmap
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tokendyno_errors import UsageError
from workloads.credentials import (
    MIN_SECRET_CHARACTERS,
    UNIQUE_CHARACTERS,
    is_random,
    is_random_header,
    is_secret,
    key_spans,
    keys_in,
    replace_keys,
)

REDACTED = "[redacted]"
PROMPT = "[prompt]"
QUOTE_CHARACTERS = 20  # An error that shares this many with a prompt is quoting it.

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
JSON_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"(?P<name>\s*:)?')


def api_key(variable: str | None) -> str:
    """Read the key in this environment variable. It is empty if there is none."""
    key = os.environ.get(variable or "", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"${variable} holds characters that no API key has.")
    return key


def is_secret_header(name: str, value: str) -> bool:
    """Judge a header by its name and its value, since gateways use any name for a key."""
    named = SECRET_NAME.search(name) or is_secret(name, value)
    return bool(named or _has_key_shape(value) or is_random_header(name, value))


def is_secret_parameter(name: str, value: str) -> bool:
    """Judge a parameter of a URL's query."""
    return is_secret_header(name, value) or is_secret(name, value) or name.lower() == "sig"


def _has_key_shape(text: str) -> bool:
    return bool(KEY_SHAPE.search(text) or key_spans(text))


def _path_keys(url: str) -> list[str]:
    """List the parts of a URL's path that may be keys. An account's id cannot be told from one."""
    parts = [part for part in urlsplit(url).path.split("/") if "${" not in part]
    return [part for part in parts if is_random(part) or key_spans(part)]


def with_path_keys_in_variables(url: str) -> str:
    """Move each possible key from a URL's path into the environment, and refer to it there.

    The URL can then be stored like any other. The same key always gets the same variable.
    """
    for key in _path_keys(url):
        name = f"URL_SECRET_{int(hashlib.sha256(os.fsencode(key)).hexdigest(), 16) % 10**8}"
        os.environ[name] = key
        url = re.sub(rf"(?<=[^/]/){re.escape(key)}(?=[/?#]|$)", f"${{{name}}}", url)
    return url


def _url_keys(url: str) -> list[str]:
    query = parse_qsl(urlsplit(url).query)
    return [*_path_keys(url), *(value for name, value in query if is_secret_parameter(name, value))]


def secret_in(text: str) -> str | None:
    """Describe the secret in a command or a body, if there is one, without quoting it."""
    names = [name for name in ASSIGNMENT.findall(text) if SECRET_NAME.search(name)]
    names += SECRET_OPTION.findall(text)
    names += [name for name, key in keys_in(os.environ).items() if key in text]
    if names:
        return f"The value of {names[0]}"
    return "What looks like a key or a password" if _has_key_shape(text) else None


def secrets_of(
    headers: Mapping[str, str], env: Mapping[str, str] | None = None, url: str = ""
) -> list[str]:
    """Return the secrets that a server was given, and might repeat in an error or a log."""
    sent = {word for value in headers.values() for word in _words(value)}
    inherited = {value.strip() for name, value in (env or {}).items() if is_secret(name, value)}
    known = keys_in({**os.environ, **(env or {})}).values()
    return _longest_first({*sent, *inherited, *known, *_url_keys(url)})


def redacted(text: str, secrets: Iterable[str]) -> str:
    """Hide secrets in an error or a log, including one that the end of the text cuts off."""
    for secret in secrets:
        text = _pattern(secret, whole=False).sub(REDACTED, text)
    return replace_keys(text, lambda key: REDACTED)


def without_keys(text: str, headers: Mapping[str, str] | None = None, url: str = "") -> str:
    """Hide whole keys in text that must stay usable. Plain words such as `ollama` stay."""
    return _hide(text, _known_keys(headers, url))


def json_without_keys(text: str, headers: Mapping[str, str] | None = None, url: str = "") -> str:
    """Hide keys in the string values of JSON, an event stream or TOML, and keep it readable."""
    keys = _known_keys(headers, url)

    @lru_cache(maxsize=4096)
    def clean(literal: str) -> str:
        try:
            value = json.loads(literal, strict=False)
        except ValueError:
            return _hide(literal, keys)
        hidden = _hide(value, keys)
        return literal if hidden == value else json.dumps(hidden, ensure_ascii=False)

    def replacement(match: re.Match[str]) -> str:
        return (
            match[0] if match["name"] or len(match[0]) < MIN_SECRET_CHARACTERS else clean(match[0])
        )

    return JSON_STRING.sub(replacement, text)


def tag_without_keys(name: str, value: str) -> tuple[str, str]:
    return without_keys(name), REDACTED if is_secret(name, value) else without_keys(value)


def argument_without_keys(word: str) -> str:
    """Hide the keys in one word of a command line, which may be a tag or hold a URL."""
    name, equals, value = word.removeprefix("--tag=").partition("=")
    if equals and is_secret(name, value) and not value.startswith("$"):
        return word.removesuffix(value) + REDACTED
    return without_keys(word)


def _known_keys(headers: Mapping[str, str] | None, url: str) -> list[str]:
    values = (value for name, value in (headers or {}).items() if is_secret_header(name, value))
    sent = {word for value in values for word in (value, *_words(value)) if not _is_plain(word)}
    return _longest_first({*sent, *keys_in(os.environ).values(), *_url_keys(url)})


def _hide(text: str, keys: Iterable[str]) -> str:
    for key in keys:
        text = _pattern(key, whole=True).sub(REDACTED, text)
    return replace_keys(text, lambda key: REDACTED)


def without_quotes(text: str, prompts: Sequence[str]) -> str:
    """Hide each passage of an error that repeats a prompt, as it was sent or escaped for JSON."""
    prompts = [prompt for prompt in prompts if len(prompt) >= MIN_SECRET_CHARACTERS]
    forms = {form for each in prompts for form in (each, json.dumps(each)[1:-1], repr(each)[1:-1])}
    source, hidden = "\0".join(forms), [False] * len(text)
    for start in range(len(text) - QUOTE_CHARACTERS + 1):
        if text[start : start + QUOTE_CHARACTERS] in source:
            hidden[start : start + QUOTE_CHARACTERS] = [True] * QUOTE_CHARACTERS
    runs = groupby(zip(hidden, text, strict=True), key=lambda pair: pair[0])
    text = "".join(PROMPT if hide else "".join(c for _, c in run) for hide, run in runs)
    for form in sorted(forms):
        text = text.replace(form, PROMPT)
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
        for line in iter(data.readline, b""):
            at = data.tell() - len(line)
            for start, end in key_spans(line.decode("latin-1")):  # One character per byte.
                data[at + start : at + end] = b"*" * (end - start)


def main() -> None:
    """Clean the log of an engine whose harness was killed. The secrets come as a JSON list."""
    redact_file(Path(sys.argv[1]), json.load(sys.stdin))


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
