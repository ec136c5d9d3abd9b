"""Sends the answer to one HTTP request, either whole or as server-sent events."""

import asyncio
import secrets
import time
from contextlib import suppress

from aiohttp import HttpVersion11, web
from msgspec.json import encode

from engine_ref.serve.choices import Choice, ChoiceBody, ReplyMessage
from engine_ref.serve.client import CoreClient
from engine_ref.serve.generation import Generation
from engine_ref.serve.protocol import Call, ChatCall, HttpError
from engine_ref.serve.tokenizer import Tokenizer

SLOW_READER_BYTES = 16 << 10  # With more than this unsent, a stream's tokens wait and merge.
SLOW_READER_TIMEOUT_S = 60.0  # To read the rest of a finished reply.

STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
USAGE = b',"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d%b}'
CACHED = b',"prompt_tokens_details":{"cached_tokens":%d}'
DONE = b"data: [DONE]\n\n"


class WholeResponse:
    """Sends one JSON object when the last completion ends."""

    def __init__(
        self, call: Call, generations: list[Generation], model: str, tokenizer: Tokenizer
    ) -> None:
        self._call = call
        self._generations = generations
        pairs = [(each, completion) for each in generations for completion in each.completions]
        self._choices = [Choice(index, *pair, call, tokenizer) for index, pair in enumerate(pairs)]
        self._prompt_tokens = sum(len(each.request.prompt) for each in generations)
        self._outcome: asyncio.Future[HttpError | None] = asyncio.Future()

        self._chat = isinstance(call, ChatCall)
        chat_kind = "chat.completion.chunk" if call.stream else "chat.completion"
        envelope = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(8),
            "object": chat_kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._head = encode(envelope).removesuffix(b"}") + b',"choices":'

    async def send(self, http: web.Request, core: CoreClient) -> web.StreamResponse:
        if error := await self._generate(core):
            raise error
        choices = encode([choice.take() for choice in self._choices])
        body = self._head + choices + self._prompt_ids() + self._final_usage() + b"}"
        return await _finish(http, web.Response(body=body, content_type="application/json"))

    def flush(self) -> None:
        if self._finished() and not self._outcome.done():
            self._outcome.set_result(None)

    def fail(self, error: HttpError) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)

    async def _generate(self, core: CoreClient) -> HttpError | None:
        """Run the requests to their end. A disconnect cancels this, which frees their blocks."""
        try:
            for generation in self._generations:
                core.add(generation, self)
            return await self._outcome
        finally:
            for generation in self._generations:
                core.release(generation)

    def _finished(self) -> bool:
        return not any(generation.unfinished for generation in self._generations)

    def _final_usage(self) -> bytes:
        generated = sum(choice.completion.length for choice in self._choices)
        cached = CACHED % sum(generation.cached_tokens for generation in self._generations)
        return USAGE % (self._prompt_tokens, generated, self._prompt_tokens + generated, cached)

    def _prompt_ids(self) -> bytes:
        """Give a chat's prompt ids where vLLM puts them. A text completion's are in its choices."""
        if self._chat and self._call.return_token_ids:
            return b',"prompt_token_ids":' + encode(self._generations[0].request.prompt)
        return b""


class StreamedResponse(WholeResponse):
    """Writes each event straight to the socket, bypassing aiohttp's writer."""

    async def send(self, http: web.Request, core: CoreClient) -> web.StreamResponse:
        response = web.StreamResponse(headers=STREAM_HEADERS)
        await response.prepare(http)
        assert http.transport
        self._transport = http.transport
        self._chunked = http.version >= HttpVersion11
        self._running_usage = self._call.stream_options.continuous_usage_stats
        self._sent_tokens = 0
        if self._chat:
            self._write(b"".join(self._role_event(choice) for choice in self._choices))
        if error := await self._generate(core):
            self._write(self._token_events() + b"data: %b\n\n" % error.body() + DONE)
        return await _finish(http, response)

    def flush(self) -> None:
        if self._outcome.done() or self._transport.is_closing():
            return
        if not self._generations[-1].unfinished and self._finished():
            self._write(self._token_events() + self._usage_event() + DONE)
            self._outcome.set_result(None)
        elif self._transport.get_write_buffer_size() <= SLOW_READER_BYTES:
            self._write(self._token_events())

    def _token_events(self) -> bytes:
        events = b""
        for choice in self._choices:
            # The prompt's scores come with completion 0, and the others may need them.
            if (new := choice.completion.tokens) and choice.generation.started:
                self._sent_tokens += len(new)
                events += self._event(choice.take())
        return events

    def _event(self, body: ChoiceBody, extra: bytes = b"") -> bytes:
        if self._running_usage:
            prompt, sent = self._prompt_tokens, self._sent_tokens
            extra += USAGE % (prompt, sent, prompt + sent, b"")
        return b"data: %b[%b]%b}\n\n" % (self._head, encode(body), extra)

    def _role_event(self, choice: Choice) -> bytes:
        content = None if choice.generation.call_marks else ""  # A reply of calls alone has none.
        body = ChoiceBody(choice.index, None, None, delta=ReplyMessage(content, "assistant"))
        return self._event(body, self._prompt_ids())

    def _usage_event(self) -> bytes:
        if not self._call.stream_options.include_usage:
            return b""
        return b"data: %b[]%b}\n\n" % (self._head, self._final_usage())

    def _write(self, events: bytes) -> None:
        if events and not self._transport.is_closing():
            framed = b"%x\r\n%b\r\n" % (len(events), events) if self._chunked else events
            self._transport.write(framed)


async def _finish(http: web.Request, response: web.StreamResponse) -> web.StreamResponse:
    """Send the rest of a reply, and drop a client that does not read it in time.

    A reply keeps its place in the queue until it is read, which bounds what readers can hold.
    """
    try:
        with suppress(ConnectionError):
            async with asyncio.timeout(SLOW_READER_TIMEOUT_S):
                await response.prepare(http)
                await response.write_eof()
    except TimeoutError:
        if http.transport:
            http.transport.abort()
    return response
