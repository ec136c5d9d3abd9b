"""Works out which of a reply's chunks carried tokens, and how many tokens their text can hold.

A chunk is not a token. It may hold several, half a character, or nothing but a sign of life.
"""

import math
import re
from collections.abc import Callable, Sequence

from msgspec import Struct

# How far a server's count may stray from the bounds that its text sets.
FEWER_SHARE, FEWER_SLACK = 0.9, 2
MORE_SHARE, MORE_SLACK = 1.1, 4

ORDINARY_WORD = re.compile(r"(?:^| )[A-Za-z]{1,12}\b")
LETTERS_PER_TOKEN = 4
PROSE_SHARE = 0.9


class Chunk(Struct, gc=False):
    time_ns: int
    choice: int
    text: str
    closes: bool  # It has a finish reason.
    running: int | None  # The server's count so far, where it keeps one.


def advancing(chunks: list[Chunk], total: int | None) -> list[Chunk] | None:
    """List the chunks that raised the server's running count, or None if it kept no valid count."""
    found, before = [], 0
    for chunk in chunks:
        if chunk.running is None or chunk.running < before + bool(chunk.text):
            return None
        if chunk.running > before:
            found.append(chunk)
        before = chunk.running
    return found if before == total else None


def with_tokens(chunks: list[Chunk], unwritten: int) -> list[Chunk]:
    """List the chunks that carried tokens. The text does not account for `unwritten` of them.

    One with no text may hold a special token or half a character. It counts only if such chunks
    explain the unwritten tokens: where there are many more, the text came several tokens at a time.
    """
    closing = sum(chunk.closes for chunk in chunks if not chunk.text)
    empty = sum(not chunk.text for chunk in chunks) - closing
    no_text = empty + closing == len(chunks)
    keep_empty = unwritten > 0 and (no_text or empty <= unwritten <= 1.5 * empty + closing)
    keep_closing = 0 < unwritten - empty <= closing or (unwritten > 0 and closing == len(chunks))
    return [
        chunk for chunk in chunks if chunk.text or (keep_closing if chunk.closes else keep_empty)
    ]


def fewest_tokens(pieces: Sequence[str]) -> int:
    """Count the fewest tokens in these texts: none spans two chunks, and few span two words."""
    return max(len(pieces), len("".join(pieces).split()))


def lower_bound(fewest: int) -> int:
    return max(int(FEWER_SHARE * fewest) - FEWER_SLACK, 0)


def upper_bound(texts: Sequence[str], unseen: int, count: Callable[[str], int] | None) -> int:
    """Give the most tokens that a server can claim for these texts, plus `unseen` with no text."""
    most = unseen + sum(_most_tokens(text, count) for text in texts)
    return int(MORE_SHARE * most) + MORE_SLACK


def _most_tokens(text: str, count: Callable[[str], int] | None) -> int:
    """Bound a text's tokens. Only prose tokenises back alike; the rest may be one per byte."""
    words = ORDINARY_WORD.findall(text)
    other_bytes = len(text.encode()) - sum(map(len, words))
    if count and other_bytes <= (1 - PROSE_SHARE) * len(text):
        return count(text) + other_bytes
    return other_bytes + sum(math.ceil(len(word.lstrip()) / LETTERS_PER_TOKEN) for word in words)
