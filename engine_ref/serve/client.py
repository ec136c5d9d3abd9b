"""Sends the HTTP process's requests to the core, and delivers the tokens to their replies."""

import asyncio
import socket
import sys
import time
from collections import deque
from typing import Protocol

from engine_ref.core.messages import Output
from engine_ref.serve.channel import (
    Abort,
    Add,
    Answer,
    Ask,
    Channel,
    Failed,
    FromCore,
    Ready,
    Refused,
    ToCore,
    Topic,
)
from engine_ref.serve.generation import Generation
from engine_ref.serve.metrics import RequestMetrics
from engine_ref.serve.protocol import HttpError

GRAMMAR_FAILED = (
    "The reply could not go on within its schema, which is too complex or allows no value here."
)


class Listener(Protocol):
    def flush(self) -> None:
        """Send what is new, since one of the listener's generations has new tokens."""

    def fail(self, error: HttpError) -> None: ...


class CoreClient:
    def __init__(self, end: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = Channel[FromCore](end, FromCore)
        self._running: dict[int, tuple[Generation, Listener]] = {}
        self._asked: deque[asyncio.Future[Answer]] = deque()
        self.ready: asyncio.Future[Ready | None] = self._loop.create_future()  # None: it failed.
        self.failure: str | None = None
        self.metrics = RequestMetrics()
        self._loop.add_reader(end, self._receive)

    def add(self, generation: Generation, listener: Listener) -> None:
        if self.failure:
            listener.fail(HttpError(503, self.failure))
            return
        self._running[generation.request.id] = generation, listener
        self._send(Add(generation.request))

    def abort(self, request_id: int, index: int | None = None) -> None:
        self._send(Abort(request_id, index))

    def release(self, generation: Generation) -> None:
        """Forget a request, and free its blocks if it is still running."""
        if self._running.pop(generation.request.id, None) and generation.unfinished:
            self.metrics.unfinished += 1
            self.abort(generation.request.id)

    async def ask(self, topic: Topic) -> Answer:
        if self.failure:
            raise HttpError(503, self.failure)
        answer: asyncio.Future[Answer] = self._loop.create_future()
        self._asked.append(answer)
        self._send(Ask(topic))
        return await answer

    def close(self, reason: str) -> None:
        """Fail all that waits on the core, at once. The core exits when it sees the channel end."""
        if self.failure:
            return
        self.failure = reason
        self._loop.remove_reader(self._channel.socket)
        self._loop.remove_writer(self._channel.socket)
        self._channel.socket.close()
        for _, listener in self._running.values():
            listener.fail(HttpError(503, reason))
        for answer in self._asked:
            if not answer.done():
                answer.set_exception(HttpError(503, reason))
        if not self.ready.done():
            self.ready.set_result(None)

    def _receive(self) -> None:
        outputs: list[Output] = []
        failure = None
        for message in self._channel.receive():
            match message:
                case list():
                    outputs += message
                case Answer() if not (answer := self._asked.popleft()).done():
                    answer.set_result(message)
                case Refused(request_id, reason) if request_id in self._running:
                    self._running[request_id][1].fail(HttpError(400, reason))
                case Ready() if not self.ready.done():
                    self.ready.set_result(message)
                case Failed(reason):
                    failure = reason
                    if self.ready.done():  # The server stays up, so nothing else would log it.
                        print(reason, file=sys.stderr, flush=True)
        self._deliver(outputs)
        if failure or not self._channel.open:
            self.close(failure or "The engine's core has died. Restart the server.")

    def _deliver(self, outputs: list[Output]) -> None:
        """Write tokens straight to the sockets, waking no task. Queued steps are sent together."""
        listeners: dict[Listener, None] = {}
        now_s = time.monotonic()
        for output in outputs:
            if entry := self._running.get(output.request_id):
                generation, listener = entry
                if output.finish_reason == "error":
                    listener.fail(HttpError(400, GRAMMAR_FAILED))
                    continue
                self._add(generation, output, now_s)
                listeners[listener] = None
        for listener in listeners:
            listener.flush()

    def _add(self, generation: Generation, output: Output, now_s: float) -> None:
        """Add a token to its completion, and time it. Tokens that come together share one gap."""
        completion, metrics = generation.completions[output.index], self.metrics
        if completion.finish_reason:
            return
        if not completion.length:
            completion.first_token_s = now_s
            metrics.ttft_s.observe(now_s - generation.arrived_s)
            metrics.queue_s.observe(output.queued_s or 0.0)
        elif now_s > completion.last_token_s:
            metrics.itl_s.observe(now_s - completion.last_token_s)
        completion.last_token_s = now_s
        generation.add(output)
        if reason := completion.finish_reason:
            prompt_tokens, e2e_s = len(generation.request.prompt), now_s - generation.arrived_s
            metrics.finished(reason, prompt_tokens, completion.length, e2e_s)
            if completion.length > 1:
                metrics.tpot_s.observe((now_s - completion.first_token_s) / (completion.length - 1))

    def _send(self, message: ToCore) -> None:
        # This sends at once, so that the core can start while a burst is still being accepted.
        if not self.failure:
            self._channel.send(message)
            if self._channel.outbox:
                self._loop.add_writer(self._channel.socket, self._flush)

    def _flush(self) -> None:
        self._channel.flush()
        if not self._channel.outbox:
            self._loop.remove_writer(self._channel.socket)
