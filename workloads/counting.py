"""Counts the tokens of the user's own text: exactly with a tokenizer, or else by estimate."""

import math
from pathlib import Path

from msgspec.structs import replace

from workloads.body import Body
from workloads.generate.vocabulary import load_tokenizer
from workloads.request import Message, Request

BYTES_PER_TOKEN = 4


class TokenCounter:
    def __init__(self, tokenizer: Path | str | None = None) -> None:
        self._path = None if tokenizer is None else Path(tokenizer)

    @property
    def exact(self) -> bool:
        return self._path is not None

    def count(self, text: str, *, is_prompt: bool = True) -> int:
        """Count tokens. A prompt's count includes any start token that the tokenizer adds."""
        if self._path is None:
            return math.ceil(len(text.encode()) / BYTES_PER_TOKEN)
        return len(load_tokenizer(self._path).encode(text, add_special_tokens=is_prompt))

    def measure(self, request: Request) -> Request:
        """Return the request with `input_tokens` counted from its own text."""
        tokens = self.count(request.own_text or "")
        # A body may hold nothing but a picture.
        return replace(request, input_tokens=max(tokens, 1) if request.body else tokens)

    def shorten(self, request: Request, limit: int) -> Request:
        """Cut the end off the request's own text until it has at most `limit` tokens."""
        if request.body:
            return self._shorten_body(request, request.body, limit)
        while request.input_tokens > limit and len(text := request.own_text or "") > 1:
            chars = max(1, len(text) * limit // request.input_tokens)
            if request.messages:
                request = replace(request, messages=_first_chars(request.messages, chars))
            else:
                request = replace(request, text=text[:chars])
            request = self.measure(request)
        return request

    def _shorten_body(self, request: Request, body: Body, limit: int) -> Request:
        """Shorten a body's text. Tools and tool calls stay whole, so it may remain too long."""
        while request.input_tokens > limit:
            body = body.shortened(limit / request.input_tokens)
            if body == request.body:
                break
            request = self.measure(replace(request, body=body))
        return request


def _first_chars(messages: tuple[Message, ...], chars: int) -> tuple[Message, ...]:
    kept = []
    for message in messages:
        if chars > 0:
            kept.append(Message(message.role, message.content[:chars]))
        chars -= len(message.content) + 2  # The blank line between messages.
    return tuple(kept)
