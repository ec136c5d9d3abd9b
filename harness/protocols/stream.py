"""Reads an OpenAI-style stream after the fact: when tokens came, how many, and how it ended."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.protocols.chunks import Chunk, advancing, fewest_tokens, lower_bound, with_tokens
from harness.protocols.outcome import Outcome
from harness.protocols.sse import MAX_EVENT_BYTES, EventParser, EventTooLong
from harness.protocols.tool_calls import Message

SAMPLE_BYTES = 2_048
MAX_CHOICES = 32_767
MAX_TOKENS = 2**31 - 1
MAX_PART_DEPTH = 8


class DecodedStream(Struct, array_like=True, gc=False):
    outcome: Outcome
    detail: str = ""  # For a failure, what the server said.
    done: bool = False  # It sent [DONE].
    choices: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # One entry for each chunk that carried tokens.
    times_ns: list[int] = []
    choice_indexes: list[int] = []
    running_tokens: list[int] | None = None  # The server's count so far, where it keeps one.
    sizes: list[int] = []  # Of its text, in characters.
    texts: list[str] = []  # Each choice's text.
    finished_ns: int | None = None  # When generation was over, at the latest.
    hidden_tokens: int = 0  # Reasoning that the usage counts and the stream left out.
    least_tokens: int = 0  # A usage under this contradicts the stream.
    empty_chunks: int = 0  # With no text, and no finish reason.
    unexplained_chunks: int = 0  # Empty ones before the first text, which may have held tokens.
    # The text sets no upper bound: the server counted as it went, or made tokens into tool calls.
    vouched: bool = False
    drafted_tokens: int | None = None  # In speculative decoding,
    accepted_tokens: int | None = None  # and how many of them stood.
    messages: list[Message] = []  # Only where they are to be graded.

    def untimed(self) -> "DecodedStream":
        """For a reply that was not streamed, and so says nothing of when its tokens were made."""
        return replace(
            self, times_ns=[], choice_indexes=[], sizes=[], running_tokens=None, finished_ns=None
        )


def decode(reads: Iterable[tuple[int, bytes]]) -> DecodedStream:
    """Takes each read's time and bytes. An event's time is that of the read that completed it."""
    parser, decoder = EventParser(), _Decoder()
    head, time_ns = b"", 0
    try:
        for time_ns, data in reads:
            if len(head) < SAMPLE_BYTES:
                head += data
            for name, payload in parser.feed(data):
                decoder.take(name, payload, time_ns)
        # Not every server closes its last event.
        for name, payload in parser.feed(b"\n\n"):
            decoder.take(name, payload, time_ns, unclosed=True)
    except EventTooLong:
        return DecodedStream(
            Outcome.OVER_SIZE_LIMIT, f"An event ran past {MAX_EVENT_BYTES >> 20} MiB."
        )
    return decoder.reply(head)


def sample(data: bytes) -> str:
    return data[:SAMPLE_BYTES].decode(errors="replace").strip()


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None  # What tool_calls replaced.

    def written(self) -> str:
        text = self.reasoning or self.reasoning_content or ""
        older = [{"function": self.function_call}] if self.function_call else ()
        for call in self.tool_calls or older:
            if isinstance(function := call.get("function"), dict):
                text += f"{function.get('name') or ''}{function.get('arguments') or ''}"
        content = self.content or self.refusal or ""
        return text + (content if isinstance(content, str) else _text_of(content))

    def reasons(self) -> bool:
        parts = self.content if isinstance(self.content, list) else ()
        kinds = {str(part.get("type")) for part in parts if isinstance(part, dict)}
        return bool(self.reasoning or self.reasoning_content or kinds & {"thinking", "reasoning"})


def _text_of(parts: Any, depth: int = 0) -> str:
    """Content as a list of typed parts. A thinking part holds such a list of its own."""
    if isinstance(parts, dict):
        parts = [parts.get(key) for key in ("thinking", "reasoning", "text", "refusal")]
    if isinstance(parts, list) and depth < MAX_PART_DEPTH:
        return "".join(_text_of(part, depth + 1) for part in parts)
    return parts if isinstance(parts, str) else ""


class _Choice(Struct, gc=False):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class _CompletionDetails(Struct, gc=False):
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None


class _Timings(Struct, gc=False):
    """llama.cpp's own counts."""

    predicted_n: int | None = None
    cache_n: int | None = None
    draft_n: int | None = None
    draft_n_accepted: int | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


# Not strict: gateways write counts as 20.0 or "20".
_parse_event = msgspec.json.Decoder(_Event, strict=False).decode


class _Decoder:
    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._finished: set[int] = set()
        self._usage = _Usage()
        self._timings = _Timings()
        self._reasoned = self._called_tools = False
        self._failure: tuple[Outcome, str] | None = None
        self._last_payload = b""
        self._done = False

    def take(self, name: bytes, payload: bytes, time_ns: int, unclosed: bool = False) -> None:
        if name and name != b"message":
            if name == b"error":
                self._fail(Outcome.ERROR_EVENT, payload)
            return
        try:
            event = _parse_event(payload)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self._take_odd(payload, time_ns, unclosed)
            return
        self._last_payload = payload
        if event.error:
            self._fail(Outcome.ERROR_EVENT, payload)
        running = None
        if event.timings:
            running, self._timings = event.timings.predicted_n, event.timings
        if event.usage:
            running, self._usage = event.usage.completion_tokens, event.usage
        for choice in event.choices or ():
            text = choice.text or ""
            if delta := choice.delta:
                text = delta.written()
                self._called_tools |= bool(delta.tool_calls or delta.function_call)
                if text is not delta.content and not self._reasoned:
                    self._reasoned = delta.reasons()
            if reason := choice.finish_reason:
                self._finish(choice.index, reason, payload)
            if text or reason or not (delta and delta.role):
                self._chunks.append(Chunk(time_ns, choice.index, text, bool(reason), running))

    def _take_odd(self, payload: bytes, time_ns: int, unclosed: bool) -> None:
        mended = payload.decode(errors="replace").encode()
        if mended != payload:  # A token can be half a character.
            self.take(b"", mended, time_ns, unclosed)
        elif payload.strip() == b"[DONE]":
            self._done = True
        elif payload.strip():
            self._fail(Outcome.ENDED_EARLY if unclosed else Outcome.MALFORMED_STREAM, payload)

    def _finish(self, index: int, reason: str, payload: bytes) -> None:
        self._finished.add(index)
        if reason in ("abort", "error"):
            self._fail(Outcome.ERROR_EVENT, payload)

    def _fail(self, outcome: Outcome, payload: bytes) -> None:
        self._failure = self._failure or (outcome, sample(payload))

    def reply(self, head: bytes) -> DecodedStream:
        indexes = {chunk.choice for chunk in self._chunks}
        if not all(0 <= index < MAX_CHOICES for index in indexes):
            return DecodedStream(Outcome.MALFORMED_STREAM, "A choice's index is out of range.")
        usage, details = self._usage, self._usage.prompt_tokens_details
        reply = DecodedStream(
            Outcome.OK,
            done=self._done,
            choices=len(indexes),
            # Zeros are what a gateway that does not count leaves in the usage.
            input_tokens=_count(usage.prompt_tokens) or None,
            output_tokens=_count(usage.completion_tokens) or None,
            cached_tokens=_count(details.cached_tokens if details else self._timings.cache_n),
            texts=_texts(self._chunks),
            drafted_tokens=_count(self._timings.draft_n),
            accepted_tokens=_count(self._timings.draft_n_accepted),
        )
        if self._chunks:
            self._find_tokens(reply)
        reply.outcome, reply.detail = self._ending(indexes, bool(reply.times_ns), head)
        return reply

    def _find_tokens(self, reply: DecodedStream) -> None:
        pieces, total = [chunk.text for chunk in self._chunks if chunk.text], reply.output_tokens
        fewest = fewest_tokens(pieces)
        reply.least_tokens = lower_bound(fewest)
        reply.hidden_tokens = self._hidden_tokens(reply)
        reply.empty_chunks = sum(not (chunk.text or chunk.closes) for chunk in self._chunks)
        unwritten = (total or 0) - reply.hidden_tokens - fewest
        counted = advancing(self._chunks, total) if reply.choices == 1 else None
        if counted and not reply.hidden_tokens:
            chunks, unwritten = counted, 0
            reply.running_tokens = [chunk.running or 0 for chunk in counted]
        else:
            chunks = with_tokens(self._chunks, unwritten)
        if not chunks:
            return
        reply.times_ns = [chunk.time_ns for chunk in chunks]
        reply.choice_indexes = [chunk.choice for chunk in chunks]
        reply.sizes = [len(chunk.text) for chunk in chunks]
        reply.vouched = bool(counted) or self._called_tools or self._timings.predicted_n == total
        # Tokens that left no text may have come at any time up to the finish reason.
        reply.finished_ns = (self._chunks if unwritten > 0 else chunks)[-1].time_ns
        if unwritten > 0:
            reply.unexplained_chunks = self._chunks.index(chunks[0])

    def _hidden_tokens(self, reply: DecodedStream) -> int:
        """Reasoning may also be streamed as content, and then the text is too long without it."""
        details = self._usage.completion_tokens_details
        reasoning = _count(details.reasoning_tokens if details else None) or 0
        streamed = (reply.output_tokens or 0) - reasoning
        if self._reasoned or any("</think>" in text for text in reply.texts):
            return 0
        return reasoning if streamed >= reply.least_tokens else 0

    def _ending(self, indexes: set[int], has_tokens: bool, head: bytes) -> tuple[Outcome, str]:
        if self._failure:
            return self._failure
        if not self._last_payload and not self._done and head[:SAMPLE_BYTES].strip():
            return Outcome.MALFORMED_STREAM, sample(head)
        if not has_tokens:
            return Outcome.NO_TOKENS, sample(self._last_payload or head) or "The body was empty."
        if indexes - self._finished:
            return Outcome.ENDED_EARLY, f"No finish reason after {sample(self._last_payload)}"
        return Outcome.OK, ""


def _texts(chunks: list[Chunk]) -> list[str]:
    pieces: dict[int, list[str]] = {}
    for chunk in chunks:
        pieces.setdefault(chunk.choice, []).append(chunk.text)
    return ["".join(texts) for texts in pieces.values()]


def _count(tokens: int | None) -> int | None:
    return tokens if tokens is not None and 0 <= tokens <= MAX_TOKENS else None
