"""Decodes a reply after the load: when its tokens came, how many there were, and how it ended.

This is the part that all protocols share. Each has a `Decoder` subclass that reads its events.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.protocols.chunks import Chunk, advancing, fewest_tokens, lower_bound, with_tokens
from harness.protocols.outcome import Outcome
from harness.protocols.sse import MAX_EVENT_BYTES, EventParser, EventTooLong
from harness.protocols.tool_calls import Assembler, Message
from workloads.body import Json
from workloads.usage import read_usage, valid_count

SAMPLE_BYTES = 2_048
MAX_CHOICES = 32_767
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class DecodedStream(Struct, array_like=True, gc=False):
    outcome: Outcome
    detail: str = ""  # What the server said, if the request failed.
    done: bool = False  # The server marked the end of the stream.
    finish_reason: str | None = None  # In OpenAI's words, such as "stop" or "length".
    choices: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    # These four have one entry for each chunk that carried tokens.
    times_ns: list[int] = []
    choice_indexes: list[int] = []
    running_tokens: list[int] | None = None  # The server's count so far, where it keeps one.
    sizes: list[int] = []  # The length of the chunk's text, in characters.
    texts: list[str] = []  # Each choice's text.
    finished_ns: int | None = None  # When generation was over, at the latest.
    hidden_tokens: int = 0  # Reasoning that the usage counts and the stream left out.
    least_tokens: int = 0  # A usage under this contradicts the stream.
    empty_chunks: int = 0  # Chunks with no text and no finish reason.
    unexplained_chunks: int = 0  # Empty chunks before the first text, which may have held tokens.
    # The text sets no upper bound: the server counted as it went, or made tokens into tool calls.
    vouched: bool = False
    drafted_tokens: int | None = None  # Tokens that speculative decoding proposed.
    accepted_tokens: int | None = None  # How many of those were accepted.
    messages: list[Message] = []  # Filled only if the reply is to be graded.


class Timings(Struct, gc=False):
    """llama.cpp's own counts."""

    predicted_n: int | None = None
    cache_n: int | None = None
    draft_n: int | None = None
    draft_n_accepted: int | None = None


def sample(data: bytes) -> str:
    return data[:SAMPLE_BYTES].decode(errors="replace").strip()


class Decoder(ABC):
    """Decodes one reply. A subclass reads the events and fills in the public attributes."""

    def __init__(self, graded: bool = False) -> None:
        self.chunks: list[Chunk] = []
        self.usage: Json = {}  # As the server wrote it.
        self.timings = Timings()
        self.assembler = Assembler() if graded else None
        self.reasoned = self.called_tools = self.done = False
        self._finish_reasons: dict[int, str] = {}
        self._failure: tuple[Outcome, str] | None = None
        self._last_payload = b""

    @abstractmethod
    def take_event(self, payload: bytes, time_ns: int) -> None:
        """Read one event's data. It runs for every token. Raise DecodeError if it is unreadable."""

    @abstractmethod
    def take_whole(self, body: bytes) -> None:
        """Read a reply that was not streamed. Raise DecodeError if it is unreadable."""

    def ignores_event(self, name: bytes) -> bool:
        """Say whether events with this name carry nothing of the reply."""
        return name in (b"ping", b"keepalive")

    def finish(self, reason: str, payload: bytes, choice: int = 0) -> None:
        self._finish_reasons[choice] = reason
        if reason in ("abort", "error"):
            self.fail(payload)
        if self.assembler:
            self.assembler.message(choice).cut_off |= reason == "length"

    def fail(self, payload: bytes, outcome: Outcome = Outcome.ERROR_EVENT) -> None:
        self._failure = self._failure or (outcome, sample(payload))

    def decode_stream(self, reads: Iterable[tuple[int, bytes]]) -> DecodedStream:
        """Decode the time and bytes of each read. An event has the time of its last read."""
        parser, head, time_ns = EventParser(), b"", 0
        try:
            for time_ns, data in reads:
                if len(head) < SAMPLE_BYTES:
                    head += data
                self._take(parser.feed(data), time_ns, Outcome.MALFORMED_STREAM)
            # Not every server closes its last event. If that one is unreadable, it was cut off.
            self._take(parser.feed(b"\n\n"), time_ns, Outcome.ENDED_EARLY)
        except EventTooLong:
            too_long = f"An event was longer than {MAX_EVENT_BYTES >> 20} MiB."
            return DecodedStream(Outcome.OVER_SIZE_LIMIT, too_long)
        return self._reply(head)

    def decode_whole(self, body: bytes) -> DecodedStream:
        """Decode a reply that was not streamed, and so has no times for its tokens."""
        try:
            self.take_whole(body.decode(errors="replace").encode())
            self._last_payload = body
        except UNREADABLE:
            if body.strip():
                self.fail(body, Outcome.MALFORMED_STREAM)
        reply = self._reply(body)
        return replace(
            reply, times_ns=[], choice_indexes=[], sizes=[], running_tokens=None, finished_ns=None
        )

    def _take(self, events: list[tuple[bytes, bytes]], time_ns: int, if_broken: Outcome) -> None:
        for name, payload in events:
            if name == b"error":
                self.fail(payload)
            elif not (name and self.ignores_event(name)):
                try:
                    self.take_event(payload, time_ns)
                    self._last_payload = payload
                except UNREADABLE:
                    self._take_unreadable(payload, time_ns, if_broken)

    def _take_unreadable(self, payload: bytes, time_ns: int, outcome: Outcome) -> None:
        mended = payload.decode(errors="replace").encode()
        if mended != payload:  # A token can be half a character.
            self._take([(b"", mended)], time_ns, outcome)
        elif payload.strip() == b"[DONE]":
            self.done = True
        elif payload.strip():
            self.fail(payload, outcome)

    def _reply(self, head: bytes) -> DecodedStream:
        indexes = {chunk.choice for chunk in self.chunks}
        if not all(0 <= index < MAX_CHOICES for index in indexes):
            return DecodedStream(Outcome.MALFORMED_STREAM, "A choice's index is out of range.")
        usage = read_usage(self.usage)
        cached = usage.cached
        reply = DecodedStream(
            Outcome.OK,
            done=self.done,
            finish_reason=next(iter(self._finish_reasons.values()), None),
            choices=len(indexes),
            input_tokens=usage.prompt,
            output_tokens=usage.output,
            cached_tokens=valid_count(self.timings.cache_n) if cached is None else cached,
            texts=_texts(self.chunks),
            drafted_tokens=valid_count(self.timings.draft_n),
            accepted_tokens=valid_count(self.timings.draft_n_accepted),
        )
        if self.chunks:
            self._find_tokens(reply, usage.reasoning or 0)
        reply.outcome, reply.detail = self._ending(indexes, bool(reply.times_ns), head)
        if self.assembler and reply.outcome is Outcome.OK:
            reply.messages = list(self.assembler.messages.values())
        return reply

    def _find_tokens(self, reply: DecodedStream, reasoning: int) -> None:
        pieces, total = [chunk.text for chunk in self.chunks if chunk.text], reply.output_tokens
        fewest = fewest_tokens(pieces)
        reply.least_tokens = lower_bound(fewest)
        reply.hidden_tokens = self._hidden_tokens(reply, reasoning)
        reply.empty_chunks = sum(not (chunk.text or chunk.closes) for chunk in self.chunks)
        unwritten = (total or 0) - reply.hidden_tokens - fewest
        counted = advancing(self.chunks, total) if reply.choices == 1 else None
        if counted and not reply.hidden_tokens:
            chunks, unwritten = counted, 0
            reply.running_tokens = [chunk.running or 0 for chunk in counted]
        else:
            chunks = with_tokens(self.chunks, unwritten)
        if not chunks:
            return
        reply.times_ns = [chunk.time_ns for chunk in chunks]
        reply.choice_indexes = [chunk.choice for chunk in chunks]
        reply.sizes = [len(chunk.text) for chunk in chunks]
        reply.vouched = bool(counted) or self.called_tools or self.timings.predicted_n == total
        # Tokens that left no text may have come at any time up to the finish reason.
        reply.finished_ns = (self.chunks if unwritten > 0 else chunks)[-1].time_ns
        if unwritten > 0:
            reply.unexplained_chunks = self.chunks.index(chunks[0])

    def _hidden_tokens(self, reply: DecodedStream, reasoning: int) -> int:
        """Count the reasoning tokens that were not streamed, as reasoning or as plain text."""
        streamed = (reply.output_tokens or 0) - reasoning
        if self.reasoned or any("</think>" in text for text in reply.texts):
            return 0
        return reasoning if streamed >= reply.least_tokens else 0

    def _ending(self, indexes: set[int], has_tokens: bool, head: bytes) -> tuple[Outcome, str]:
        if self._failure:
            return self._failure
        if not self._last_payload and not self.done and head[:SAMPLE_BYTES].strip():
            return Outcome.MALFORMED_STREAM, sample(head)
        if not has_tokens:
            return Outcome.NO_TOKENS, sample(self._last_payload or head) or "The body was empty."
        if indexes - self._finish_reasons.keys():
            return Outcome.ENDED_EARLY, f"No finish reason after {sample(self._last_payload)}"
        return Outcome.OK, ""


def _texts(chunks: list[Chunk]) -> list[str]:
    pieces: dict[int, list[str]] = {}
    for chunk in chunks:
        pieces.setdefault(chunk.choice, []).append(chunk.text)
    return ["".join(texts) for texts in pieces.values()]
