"""Sends requests and keeps the text of their replies, even of those on which it hangs up.

The timed client cannot do this job: it keeps no text, and sends a list that is fixed beforehand.
"""

import asyncio
import re
import time
from dataclasses import dataclass, field

import aiohttp
import msgspec

from harness.keys import redacted, secrets_of, without_keys
from harness.load.client import HEADERS
from harness.load.target import Target
from harness.protocols.base import ApiProtocol
from harness.protocols.outcome import Outcome
from harness.protocols.stream import DecodedStream, sample
from harness.protocols.tool_calls import Message
from harness.urls import proxy_for
from workloads.body import Json

MAX_REPLY_BYTES = 16 << 20
EVENTS_BEFORE_HANGING_UP = 3
LOGPROB = rb'"(?:logprob"\s*:|token_logprobs"\s*:\s*\[(?:[^\]]*,)?)\s*"?'
HAS_LOGPROB = re.compile(LOGPROB + rb"-?\d")
NOT_FINITE = re.compile(LOGPROB + rb"(?:-?nan|-?inf|null)", re.IGNORECASE)
NAN_ERROR = re.compile(r"\bnan\b|out of range float", re.IGNORECASE)  # Python's JSON says the last.


@dataclass
class Exchange:
    """One request, and what has come of its reply so far."""

    protocol: ApiProtocol
    body: Json
    data: bytearray = field(default_factory=bytearray)
    status: int | None = None
    ending: tuple[Outcome, str] | None = None  # Set unless the reply was read to its end.
    had_company: bool = False  # Another request was in flight at the same time.
    near_cancel: bool = False  # A request hung up during this one, or shortly before it.


@dataclass(frozen=True)
class Received:
    outcome: Outcome
    text: str = ""  # With any reasoning and tool calls.
    answer: str = ""  # Without reasoning, if the model got to its end.
    detail: str = ""
    status: int | None = 200
    stopped: bool = False  # It ended before its limit.
    reasoned: bool = False
    has_logprobs: bool = False
    not_finite: bool = False
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    messages: tuple[Message, ...] = ()


class Sender:
    def __init__(
        self, target: Target, headers: dict[str, str], timeout_s: float, rate: float | None
    ) -> None:
        self.peak_streaming = 0  # The most replies that were arriving at once.
        self.hang_ups = 0
        self._target = target
        self._secrets = secrets_of(headers, url=target.request_url)
        # They go with each request, because aiohttp also shows a session's headers to a proxy.
        self._headers = HEADERS | {name.title(): value for name, value in headers.items()}
        self._proxy = proxy_for(target.url)
        self._timeout_s = timeout_s
        self._gap_s = 1 / rate if rate else 0.0
        self._due = 0.0
        self._open: dict[int, Exchange] = {}
        self._streaming = 0
        self._after_cancel = 0  # How many more requests count as following the last hang-up.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    @property
    def wait_s(self) -> float:
        """How long the next request must wait, to keep to the load's rate."""
        return max(self._due - time.monotonic(), 0.0)

    async def send(self, exchange: Exchange, hang_up: bool = False) -> None:
        """Send the request and fill in the exchange. If cancelled, it keeps what has come."""
        wait_s = self.wait_s
        self._due = time.monotonic() + wait_s + self._gap_s
        exchange.ending = Outcome.NOT_SENT, ""
        await asyncio.sleep(wait_s)
        self._enter(exchange)
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._read(exchange, hang_up)
        except TimeoutError:
            exchange.ending = Outcome.TIMEOUT, f"It was not over in {self._timeout_s:g} s."
        except (aiohttp.ClientError, OSError, ValueError) as error:
            outcome = Outcome.ENDED_EARLY if exchange.data else Outcome.CONNECTION_ERROR
            exchange.ending = outcome, f"{type(error).__name__}: {error}"
        finally:
            self._leave(exchange)

    def received(self, exchange: Exchange) -> Received:
        data = bytes(exchange.data)
        reply = _decoded(exchange, data)
        outcome, detail = exchange.ending or (reply.outcome, reply.detail)
        text = without_keys("\n".join(reply.texts), self._headers, self._target.request_url)
        content = "\n".join(message.content for message in reply.messages)
        stopped = outcome is Outcome.OK and reply.finish_reason != "length"
        failed = outcome in (Outcome.HTTP_ERROR, Outcome.ERROR_EVENT)
        return Received(
            outcome=outcome,
            text=text,
            answer=content.rpartition("</think>")[2] if stopped else text,
            detail=redacted(detail, self._secrets),
            status=exchange.status,
            stopped=stopped,
            reasoned=bool(reply.hidden_tokens or "think>" in text) or len(content) < len(text),
            has_logprobs=bool(HAS_LOGPROB.search(data)),
            not_finite=bool(NOT_FINITE.search(data) or (failed and NAN_ERROR.search(detail))),
            prompt_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            cached_tokens=reply.cached_tokens,
            messages=tuple(reply.messages),
        )

    def _enter(self, exchange: Exchange) -> None:
        exchange.ending = Outcome.CANCELLED, ""
        exchange.near_cancel = self._after_cancel > 0
        self._after_cancel -= 1
        self._open[id(exchange)] = exchange
        for each in self._open.values() if len(self._open) == 2 else (exchange,):
            each.had_company |= len(self._open) > 1

    def _leave(self, exchange: Exchange) -> None:
        del self._open[id(exchange)]
        if exchange.ending and exchange.ending[0] is Outcome.CANCELLED:
            self.hang_ups += 1
            self._after_cancel = max(self._after_cancel, 0) + 1
            for other in self._open.values():
                other.near_cancel = True

    async def _read(self, exchange: Exchange, hang_up: bool) -> None:
        protocol, data = exchange.protocol, exchange.data
        url, body = self._target.url_of(protocol), msgspec.json.encode(exchange.body)
        events = protocol.opening_events + EVENTS_BEFORE_HANGING_UP
        # A redirect would carry the headers to a host that the user did not name.
        async with self._session.post(
            url, data=body, headers=self._headers, proxy=self._proxy, allow_redirects=False
        ) as response:
            exchange.status, streaming = response.status, False
            try:
                async for chunk in response.content.iter_any():
                    data += chunk
                    if not streaming and data.count(b"data:") > protocol.opening_events + 1:
                        streaming = True
                        self._streaming += 1
                        self.peak_streaming = max(self.peak_streaming, self._streaming)
                    if last := protocol.last_line.search(data, max(len(data) - len(chunk) - 64, 0)):
                        del data[last.end() :]  # What follows it may be half read.
                        break
                    if hang_up and data.count(b"data:") >= events:
                        return
                    if len(data) > MAX_REPLY_BYTES:
                        exchange.ending = Outcome.OVER_SIZE_LIMIT, "The reply was over 16 MiB."
                        return
            finally:
                self._streaming -= streaming
        exchange.ending = None


def _decoded(exchange: Exchange, data: bytes) -> DecodedStream:
    if exchange.status != 200:
        return DecodedStream(Outcome.HTTP_ERROR, f"HTTP {exchange.status} {sample(data)}")
    data = re.sub(rb"(?<=[:,\[ ])-?(?:NaN|Infinity)(?=[,\]}])", b"null", data)  # They are not JSON.
    if data.lstrip().startswith(b"{"):
        return exchange.protocol.decode_whole(data, graded=True)
    return exchange.protocol.decode_stream([(0, data)], graded=True)
