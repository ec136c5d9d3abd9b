"""Builds an engine's command line, on which the user's flags override ours."""

import re
from collections.abc import Iterable, Sequence


class Flags:
    def __init__(self, users: Sequence[str], aliases: Iterable[Sequence[str]] = ()) -> None:
        self._users = tuple(users)
        self._ours: list[str] = []
        self._spellings = {name: set(names) for names in aliases for name in names}

    def offer(self, name: str, *value: object) -> None:
        """Add a flag, unless the user has given it or its negation."""
        if not self.settled(name):
            self._ours += [name, *map(str, value)]

    def drop(self, name: str) -> None:
        """Remove a switch of the user's that the engine would refuse."""
        self._users = tuple(word for word in self._users if self._find([word], name) is None)

    def take(self, name: str) -> None:
        """Remove a flag and its value from the user's flags, because tokendyno handles it."""
        words, kept = iter(self._users), []
        for word in words:
            if self._find([word], name) is None:
                kept.append(word)
            elif "=" not in word:
                next(words, None)
        self._users = tuple(kept)

    def given(self, name: str) -> bool:
        return self._find(self._users, name) is not None

    def mention(self, pattern: str) -> bool:
        """Return whether any of the user's words contains this regular expression."""
        return any(re.search(pattern, word.replace("_", "-")) for word in self._users)

    def settled(self, name: str) -> bool:
        return self.given(name) or self.given(_negation(name))

    def has(self, name: str) -> bool:
        return self.value(name) is not None

    def value(self, name: str) -> str | None:
        """Return the word after this flag, whoever gave it, or None if the flag is absent."""
        return self._find(self.words, name)

    def number(self, name: str) -> int | None:
        value = self.value(name) or ""
        return int(value) if value.isdecimal() else None

    @property
    def words(self) -> tuple[str, ...]:
        return (*self._ours, *self._users)

    def _find(self, words: Sequence[str], name: str) -> str | None:
        found = None
        for word, following in zip(words, [*words[1:], ""], strict=False):
            flag, equals, value = word.partition("=")
            # vLLM also takes one key of a JSON flag, as in --speculative-config.method.
            if flag.partition(".")[0].replace("_", "-") in self._spellings.get(name, {name}):
                found = value if equals else following
        return found


def as_float(value: object) -> float | None:
    try:
        return float(str(value))
    except ValueError:
        return None


def _negation(name: str) -> str:
    if name.startswith("--no-"):
        return "--" + name.removeprefix("--no-")
    return "--no-" + name.removeprefix("--")
