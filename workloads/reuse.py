"""Counts the prompt tokens that an unlimited prefix cache would save."""

from collections.abc import Iterable, Iterator

from workloads.request import Request

TEXT_BLOCK_CHARS = 64
# Real text is remembered for two to four million tokens, so that a log of any length can be read.
TEXT_BLOCKS_KEPT = 2**17


class PrefixCache:
    """Remembers the prefixes that it is shown, as a trie flattened into hashes."""

    def __init__(self) -> None:
        self._longest: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def admit(self, request: Request) -> int:
        """Return how many of the request's leading tokens an earlier request had too."""
        if not any(texts := request.own_texts):
            return self._admit(request.lap, request.sized_blocks())
        if len(self._longest) > TEXT_BLOCKS_KEPT:
            self._older, self._longest = self._longest, {}
        reused_chars = self._admit(request.lap, _blocks(texts))
        return reused_chars * request.input_tokens // len("\n\n".join(texts))

    def _admit(self, lap: int, blocks: Iterable[tuple[int | str, int]]) -> int:
        reused = 0
        for node, size in _nodes(lap, blocks):
            known = self._longest.get(node) or self._older.get(node, 0)
            reused += min(known, size)
            self._longest[node] = max(known, size)
        return reused


def prefix_blocks(request: Request) -> list[tuple[int, float]]:
    """List a prompt's blocks, each as a hash of the prefix that it ends and its size in tokens."""
    if not any(texts := request.own_texts):
        return list(_nodes(request.lap, request.sized_blocks()))
    tokens_per_char = request.input_tokens / len("\n\n".join(texts))
    return [(node, chars * tokens_per_char) for node, chars in _nodes(request.lap, _blocks(texts))]


def _nodes(lap: int, blocks: Iterable[tuple[int | str, int]]) -> Iterator[tuple[int, int]]:
    path = hash(lap)
    for block, size in blocks:
        node = hash((path, block))
        yield node, size
        path = hash((node, size))


def _blocks(texts: list[str]) -> Iterator[tuple[str, int]]:
    for text in texts:
        for start in range(0, len(text), TEXT_BLOCK_CHARS):
            block = text[start : start + TEXT_BLOCK_CHARS]
            yield block, len(block)
