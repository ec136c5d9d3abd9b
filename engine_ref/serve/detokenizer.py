"""Turns tokens into text one at a time, giving only whole characters and no stop string."""

import codecs
from collections.abc import Mapping, Sequence

from tokenizers.decoders import DecodeStream

from engine_ref.serve.tokenizer import Tokenizer

CONTEXT_TOKENS = 4  # Enough for a decoder to tell whether the next token opens with a space.
FIRST_SURROGATE = 0xD800


class TableDetokenizer:
    """Looks each token's text up in a table, unless a character is split between tokens."""

    __slots__ = ("_partial", "_texts", "_tokenizer")

    def __init__(self, tokenizer: Tokenizer, skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._texts = tokenizer.texts if skip_special else {}  # It gives special tokens no text.
        self._partial = b""

    def step(self, token: int) -> str:
        text = self._texts.get(token)
        if text == "" or (text and not self._partial):
            return text
        # A model's vocabulary is often padded beyond its tokenizer's: those ids spell nothing.
        pending = self._partial + self._tokenizer.spellings.get(token, b"")
        text, used = codecs.utf_8_decode(pending, "replace", False)
        self._partial = pending[used:]
        return text

    def flush(self) -> str:
        return self._partial.decode(errors="replace")


class ContextDetokenizer:
    """Decodes for tokenizers in which a token's text depends on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._backend = tokenizer.backend
        self._skip_special = skip_special
        self._stream = DecodeStream(skip_special_tokens=skip_special)
        self._held: list[int] = []
        for token in prompt[-CONTEXT_TOKENS:]:
            self.step(token)
        self._held.clear()

    def step(self, token: int) -> str:
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:  # Invalid bytes changed text that it had already given out.
            self._stream = DecodeStream(skip_special_tokens=self._skip_special)
            self._stream.step(self._backend, token)
            text = self.flush()
        if text is not None:
            self._held.clear()
        return text or ""

    def flush(self) -> str:
        return str(self._backend.decode(self._held, skip_special_tokens=self._skip_special))


def detokenizer(
    tokenizer: Tokenizer, prompt: Sequence[int] = (), skip_special: bool = True
) -> TableDetokenizer | ContextDetokenizer:
    if tokenizer.tabulated:
        return TableDetokenizer(tokenizer, skip_special)
    return ContextDetokenizer(tokenizer, prompt, skip_special)


class StopStrings:
    """Holds back text that may yet turn out to begin a stop string.

    A stop string may spell out special tokens that the text leaves out. While matching, each of
    those `skipped` is marked by a lone surrogate, which no decoded text holds.
    """

    def __init__(self, stops: Sequence[str], skipped: Mapping[int, str] | None = None) -> None:
        longest_first = sorted((skipped or {}).items(), key=lambda pair: -len(pair[1]))
        self.marks = {
            token: chr(FIRST_SURROGATE + rank) for rank, (token, _) in enumerate(longest_first)
        }
        self._no_marks = dict.fromkeys(map(ord, self.marks.values()))
        self._stops = {stop: stop for stop in stops}  # What to look for, and what was asked for.
        for stop in stops:
            marked = stop
            for token, text in longest_first:
                marked = marked.replace(text, self.marks[token])
            self._stops[marked] = stop
        self._held = ""

    @property
    def held(self) -> str:
        return self._unmarked(self._held)

    def feed(self, text: str, armed: bool) -> tuple[str, str | None]:
        """Give the text that is now safe to send, and the stop string that ended it, if one did."""
        known, text = len(self._held), self._held + text
        if armed:
            # A match that lies wholly in the held text came before min_tokens, and is let pass.
            starts = [
                (text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops
            ]
            if matches := [(start, stop) for start, stop in starts if start >= 0]:
                start, stop = min(matches)
                self._held = ""
                return self._unmarked(text[:start]), self._stops[stop]
        safe = min(_start_of_prefix(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return self._unmarked(text[:safe]), None

    def _unmarked(self, text: str) -> str:
        return text.translate(self._no_marks) if self.marks else text


def _start_of_prefix(text: str, stop: str) -> int:
    """Find the start of the longest end of `text` that more text could make into `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
