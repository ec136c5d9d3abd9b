"""Compares two servers' greedy answers by their text alone.

Until two answers part, both servers have read the same words. So the share of words that match up
to there estimates how often they pick the same word. It is near 1 for sound engines, however early
a single answer parts, and about a half for one that gets only its first word right.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Servers differ in whether they show tags such as <think> and <|im_end|>.
TAG = re.compile(r"<[|/]?\w+\|?>")
SHORTEST_NONSENSE = 6  # In characters.
LONGEST_LOOP = 3  # In words.

Texts = Sequence[str | None]  # None where the request failed.


class Words(NamedTuple):
    matched: int
    compared: int

    @property
    def share(self) -> float | None:
        return self.matched / self.compared if self.compared else None


def matching_words(ours: Texts, theirs: Texts) -> Words:
    """Count the words up to where each pair parts. An answer that we lack parts at once."""
    matched = parted = 0
    for our, their in _pairs(ours, theirs):
        at = _parting(our, their)
        matched += min(len(our), len(their)) if at is None else at
        parted += at is not None
    return Words(matched, matched + parted)


def ending_in_nonsense(ours: Texts, theirs: Texts) -> int:
    """Count our answers that go on with a loop or invalid bytes, where theirs do not."""
    return sum(
        _is_nonsense(our[at:]) and not _is_nonsense(their[at:])
        for our, their in _pairs(ours, theirs)
        if (at := _parting(our, their)) is not None
    )


def _pairs(ours: Texts, theirs: Texts) -> Iterable[tuple[list[str], list[str]]]:
    both = zip(ours, theirs, strict=False)
    return ((_words(our or ""), _words(their)) for our, their in both if their is not None)


def _words(text: str) -> list[str]:
    return re.findall(r"[A-Za-z]+|\S", TAG.sub(" ", text))


def _parting(ours: list[str], theirs: list[str]) -> int | None:
    """Return where two answers part. The token limit may end one a little sooner, inside a word."""
    shorter, longer = sorted((ours, theirs), key=lambda words: len("".join(words)))
    for at, (word, other) in enumerate(zip(shorter, longer, strict=False)):
        if word != other and not (at == len(shorter) - 1 and other.startswith(word)):
            return at
    return len(shorter) if 2 * len(shorter) < len(longer) else None


def _is_nonsense(words: list[str]) -> bool:
    text = "".join(words)
    loops = any(len(words) > 3 * n and words[n:] == words[:-n] for n in range(1, LONGEST_LOOP + 1))
    stuck = len(set(text)) == 1 or 2 * text.count("\ufffd") > len(text)
    return len(text) >= SHORTEST_NONSENSE and (loops or stuck)
