"""Sends one request and keeps each read with its time. This path is timed, and decodes nothing."""

import asyncio
import errno
import resource
import struct
import time

import aiohttp

from harness.load.raw_reply import RawReply
from harness.load.worker_commands import Prepare, Turn
from harness.protocols.outcome import Outcome
from harness.protocols.registry import PROTOCOLS
from harness.protocols.stream import SAMPLE_BYTES

MARK = struct.Struct("=qq")
# Servers drop idle connections after as little as 5 s, and a request that raced that would fail.
IDLE_CONNECTION_S = 2.0
HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
LAST_LINE_BYTES = 24  # No protocol's last line is longer.
# After that line the end of the body is worth a moment's wait, since it saves the connection.
CLOSE_GRACE_S = 0.002
MAX_LINGERS_IN_A_ROW = 4  # After this many, we stop waiting for bodies to end.


class Client:
    """An HTTP client that has no connection limit, follows no redirect, and never retries."""

    def __init__(self, job: Prepare) -> None:
        self._job = job
        self._keep_alive = job.keep_alive
        self._lingers_in_a_row = 0
        # They go with each request, because aiohttp also shows a session's headers to a proxy.
        self._headers = HEADERS | {name.title(): value for name, value in job.headers.items()}
        self._pooled = self._session(
            aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_CONNECTION_S)
        )
        self._one_shot = self._session(aiohttp.TCPConnector(limit=0, force_close=True))

    def _session(self, connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def send(self, turn: Turn, raw: RawReply) -> None:
        try:
            async with asyncio.timeout(self._job.timeout_s):
                await self._exchange(turn, raw)
            self._lingers_in_a_row = 0
        except _Lingering:
            self._lingers_in_a_row += 1
        except _HangUp as hang_up:
            if raw.outcome is Outcome.OK:
                raw.outcome, raw.detail = hang_up.args
        except TimeoutError:
            raw.outcome, raw.detail = Outcome.TIMEOUT, f"Not over in {self._job.timeout_s:g} s."
        except (
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            OSError,
            ValueError,
        ) as error:
            raw.outcome, raw.detail = _failure(error)
            if not raw.status:  # Perhaps it closes connections that it offered to keep.
                self._keep_alive = False
        raw.end_ns = raw.end_ns or time.monotonic_ns()

    async def _exchange(self, turn: Turn, raw: RawReply) -> None:
        session = self._pooled if self._keep_alive else self._one_shot
        async with session.post(
            turn.url,
            data=turn.body,
            headers=self._headers,
            proxy=self._job.proxy,
            allow_redirects=False,
        ) as response:
            raw.status = response.status
            if response.status == 200:
                timer = _ReadTimer(response, raw, turn.max_reply_bytes, turn.cancel_after)
            else:
                raw.outcome, raw.detail = Outcome.HTTP_ERROR, response.reason or ""
                timer = _ReadTimer(response, raw, SAMPLE_BYTES, None)
            await timer.listen(
                CLOSE_GRACE_S if self._lingers_in_a_row < MAX_LINGERS_IN_A_ROW else 0
            )

    async def close(self) -> None:
        await self._pooled.close()
        await self._one_shot.close()


def _failure(error: Exception) -> tuple[Outcome, str]:
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return Outcome.TOO_MANY_OPEN_FILES, f"A load worker may have only {limit:,} open files."
    # Not repr(error): some of these hold the request's headers.
    return Outcome.CONNECTION_ERROR, f"{type(error).__name__}: {error}"


class _HangUp(Exception):
    """Raised to end a stream from our side. The arguments are the outcome and the reason."""


class _Lingering(Exception):
    """Raised when the server sent its last line but did not end the body."""


class _ReadTimer(asyncio.Protocol):
    """Receives the bytes of a streaming body before aiohttp does, to time them.

    aiohttp still parses HTTP, but no task wakes for each token. That saves a quarter of the CPU,
    and the time is taken as the bytes come and not one turn of the event loop later.
    """

    def __init__(
        self,
        response: aiohttp.ClientResponse,
        raw: RawReply,
        max_bytes: int,
        cancel_after: int | None,
    ) -> None:
        self._connection = response.connection
        self._content = response.content
        self._raw = raw
        self._body, self._marks = raw.body, raw.marks
        self._max_bytes = max_bytes
        protocol = PROTOCOLS[raw.expected.protocol]
        self._last_line, self._last_word = protocol.last_line, protocol.last_word
        self._events_left = cancel_after

    async def listen(self, grace_s: float) -> None:
        self._grace_s = grace_s
        self._keep(time.monotonic_ns())
        transport = self._connection.transport if self._connection else None
        if transport is not None and not self._content.is_eof():
            assert self._connection is not None and self._connection.protocol is not None
            self._http = self._connection.protocol
            transport.set_protocol(self)
            # At once, since another request may take the connection before this task wakes.
            self._content.on_eof(lambda: self._withdraw(transport))
        await self._content.wait_eof()
        self._keep(time.monotonic_ns())

    def _withdraw(self, transport: asyncio.Transport) -> None:
        if not transport.is_closing():
            transport.set_protocol(self._http)

    def _keep(self, now_ns: int) -> None:
        body = self._body
        while data := self._content.read_nowait():
            body += data
            self._marks += MARK.pack(now_ns, len(body))
            if len(body) > self._max_bytes:
                raise _HangUp(Outcome.OVER_SIZE_LIMIT, f"Cut off at {self._max_bytes:,} bytes.")
            # The last line may straddle reads. The plain search spares most of them the pattern.
            fresh = -len(data) - LAST_LINE_BYTES
            if body.find(self._last_word, fresh) > 0 and self._last_line.search(
                body, len(body) + fresh
            ):
                self._end(now_ns)
            elif self._events_left is not None:
                self._events_left -= data.count(b"data:")
                if self._events_left <= 0 and not self._content.is_eof():
                    raise _HangUp(Outcome.CANCELLED, "")

    def _end(self, now_ns: int) -> None:
        """End the reply at its last line, whatever becomes of the connection."""
        self._raw.end_ns = self._raw.end_ns or now_ns
        if not self._content.is_eof():
            loop = asyncio.get_running_loop()
            timer = loop.call_later(self._grace_s, self._content.set_exception, _Lingering())
            self._content.on_eof(timer.cancel)

    def data_received(self, data: bytes) -> None:
        now_ns = time.monotonic_ns()
        self._http.data_received(data)
        try:
            self._keep(now_ns)
        except Exception as error:  # It belongs to the task in listen(), not to the event loop.
            self._content.set_exception(error)

    def eof_received(self) -> None:
        self._http.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
