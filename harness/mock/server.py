"""Serves the mock's routes, and writes each reply on time, with any planned fault.

GET /log reads its log, and PUT /behaviour starts it afresh.
"""

import asyncio
import sys
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web

from harness.mock.behaviour import Behaviour, Fault, Served
from harness.mock.formats import EMBEDDINGS_ROUTE, FORMATS, Counts
from workloads.body import limit_key

MAX_LOG = 200_000
MAX_BODY_BYTES = 64 << 20
PROMPT_KEYS = ("prompt", "messages", "input")

VECTOR = (0.5, 0.5, 0.5, 0.5)
NEVER_ENDING = {Fault.ENDLESS_LINE: b"x" * 65_536, Fault.ENDLESS_BODY: b": ping\n\n" * 8_192}
HALFWAY = {
    Fault.ERROR_EVENT,
    Fault.END_EARLY,
    Fault.DISCONNECT,
    Fault.HANG,
    Fault.GARBAGE,
    *NEVER_ENDING,
}
OUTPUT_SHARES = {Fault.NO_TOKENS: 0.0, Fault.SHORT_OUTPUT: 0.5, Fault.LONG_OUTPUT: 2.0}


class Mock:
    def __init__(self, behaviour: Behaviour) -> None:
        self._running = 0
        self._waiting = 0
        self._reset(behaviour)

    def _reset(self, behaviour: Behaviour) -> None:
        self._behaviour = behaviour
        self._slots = asyncio.Semaphore(behaviour.slots or sys.maxsize)
        self._log: deque[Served] = deque(maxlen=MAX_LOG)
        self._requests = 0
        self._warm_s: float | None = None
        self._tokenizer: Any = None
        if behaviour.tokenizer:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(behaviour.tokenizer)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        for route in FORMATS:
            app.router.add_post(route, self._complete)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/log", self._read_log)
        app.router.add_put("/behaviour", self._behave)
        return app

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        if self._behaviour.routes and request.path not in self._behaviour.routes:
            return _error(404, "Not found.")
        try:
            body = msgspec.json.decode(await request.read(), type=dict[str, Any])
            served = self._admit(body, request.path)
            reply = _Reply(body, served, self._behaviour)
        except (msgspec.DecodeError, AttributeError, KeyError, TypeError, ValueError) as error:
            return _error(400, f"Bad request: {error}")
        if refused := self._behaviour.refuse and _keys(body) & set(self._behaviour.refuse):
            return _error(400, f"This server does not take {min(refused)}.")
        transport = request.transport
        assert transport is not None
        if served.fault is Fault.HTTP_ERROR:
            return _error(500, f"Failed for {request.headers.get('Authorization', 'anyone')}.")
        if served.fault is Fault.RATE_LIMIT:
            return _error(429, "Too many requests.")
        if served.fault is Fault.DROP:
            transport.close()
            return web.Response()
        if request.path == EMBEDDINGS_ROUTE:
            async with self._slot():
                return _json(await reply.embeddings(len(_inputs(body, request.path))))
        if not body.get("stream"):
            async with self._slot():
                return _json(await reply.whole())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        response.enable_chunked_encoding()
        await response.prepare(request)
        async with self._slot():
            ending = await reply.stream(transport)
        if not transport.is_closing():
            await response.write_eof(ending)
        return response

    def _admit(self, body: dict[str, Any], route: str) -> Served:
        self._requests += 1
        inputs = _inputs(body, route)
        served = Served(
            arrived_ns=time.monotonic_ns(),
            input_tokens=sum(map(self._count, inputs)),
            prompt_crc=zlib.crc32(b"".join(map(msgspec.json.encode, inputs))),
            options={key: body[key] for key in body if key not in PROMPT_KEYS},
            route=route,
            body=body if self._behaviour.log_bodies else None,
            fault=None if self._requests % self._behaviour.fault_every else self._behaviour.fault,
        )
        self._log.append(served)
        return served

    def _count(self, prompt: str | list[int]) -> int:
        if not isinstance(prompt, str):
            return len(prompt)
        return len(self._tokenizer.encode(prompt).ids if self._tokenizer else prompt.split())

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        slots = self._slots
        self._warm_s = self._warm_s or time.monotonic() + self._behaviour.cold_start_ms / 1e3
        self._waiting += 1
        try:
            if (cold_s := self._warm_s - time.monotonic()) > 0:
                await asyncio.sleep(cold_s)
            await slots.acquire()
        finally:
            self._waiting -= 1
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            slots.release()

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._behaviour.model, "object": "model", "owned_by": "tokendyno-mock"}
        return _json({"object": "list", "data": [model]})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            text=f"mock:running {self._running}\nmock:waiting {self._waiting}\n"
            f"mock:requests_total {self._requests}\n"
        )

    async def _read_log(self, _: web.Request) -> web.Response:
        return _json(list(self._log))

    async def _behave(self, request: web.Request) -> web.Response:
        self._reset(msgspec.json.decode(await request.read(), type=Behaviour))
        return web.Response()


def _inputs(body: dict[str, Any], route: str) -> list[Any]:
    """List a request's inputs, each as text or token ids. Only embeddings have several."""
    turns = body.get("messages") or (body["input"] if route == "/v1/responses" else None)
    if turns is not None:
        contents = [turns] if isinstance(turns, str) else [turn.get("content") for turn in turns]
        parts = [body.get("tools"), body.get("system"), body.get("instructions"), *contents]
        return ["".join(str(part or "") for part in parts)]
    given = body["input"] if "input" in body else [body["prompt"]]
    several = isinstance(given, list) and not any(isinstance(each, int) for each in given)
    return list(given) if several else [given]


def _keys(value: object) -> set[str]:
    if isinstance(value, dict):
        return set(value).union(*map(_keys, value.values()))
    return set().union(*map(_keys, value)) if isinstance(value, list) else set()


def _json(payload: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(payload)
    return web.Response(body=body, status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    return _json({"error": {"message": message, "code": status}}, status)


class _Reply:
    """One reply, written on time and with the fault that its request was given."""

    def __init__(self, body: dict[str, Any], served: Served, behaviour: Behaviour) -> None:
        self._served = served
        self._behaviour = behaviour
        self._format = FORMATS[served.route](body, behaviour.model, f"{served.arrived_ns:016x}")
        self._beams = bool(body.get("beam_width"))
        asked = int(body.get(limit_key(body) or "") or 16)
        self._length = self._delivered(asked)

    def _delivered(self, asked: int) -> int:
        fault = self._served.fault
        return int(asked * OUTPUT_SHARES.get(fault, 1)) if fault else asked

    async def whole(self) -> dict[str, Any]:
        timing = self._behaviour
        await asyncio.sleep((timing.ttft_ms + (self._length - 1) * timing.itl_ms) / 1e3)
        self._count(self._length)
        self._served.finished = True
        return self._format.whole(self._length, self._counts())

    async def embeddings(self, inputs: int) -> dict[str, Any]:
        await asyncio.sleep((self._behaviour.ttft_ms + (inputs - 1) * self._behaviour.itl_ms) / 1e3)
        self._served.finished = True
        count = self._delivered(inputs)
        data = [{"object": "embedding", "index": at, "embedding": VECTOR} for at in range(count)]
        reply = {"object": "list", "model": self._behaviour.model, "data": data}
        return reply | self._format.usage(self._counts())

    async def stream(self, transport: asyncio.Transport) -> bytes:
        """Write the tokens on time, and return the events that end the stream."""
        fault = self._served.fault
        if opening := self._format.opening(self._counts()):
            transport.write(_http_chunk(opening))
        await self._write_tokens(transport, self._length // 2 if fault in HALFWAY else self._length)
        if fault in HALFWAY:
            return await self._break_off(transport)
        self._served.finished = True
        return self._format.ending(self._length, self._counts())

    async def _write_tokens(self, transport: asyncio.Transport, length: int) -> None:
        """Write the tokens from timers. A task that awaited each would cost twice the CPU."""
        loop, timing = asyncio.get_running_loop(), self._behaviour
        size = max(length, 1) if self._beams else timing.tokens_per_chunk
        full_chunk = _http_chunk(self._format.tokens(size))
        first_s = time.monotonic() + timing.ttft_ms / 1e3
        written: asyncio.Future[None] = loop.create_future()

        def schedule(done: int) -> None:
            if done == length:
                written.set_result(None)
                return
            upto = min(done + size, length)
            due_s = first_s + (upto - 1) * timing.itl_ms / 1e3
            loop.call_later(due_s - time.monotonic(), write, upto - done, upto)

        def write(tokens: int, upto: int) -> None:
            if written.done() or transport.is_closing():
                return  # The client has hung up, which cancels the handler.
            self._count(tokens)
            transport.write(
                full_chunk if tokens == size else _http_chunk(self._format.tokens(tokens))
            )
            schedule(upto)

        schedule(0)
        await written

    async def _break_off(self, transport: asyncio.Transport) -> bytes:
        match self._served.fault:
            case Fault.ERROR_EVENT:
                return self._format.error("The KV cache is full.")
            case Fault.GARBAGE:
                return b"data: \xff{not json\n\n" + self._format.ending(0, None)
            case Fault.DISCONNECT:
                transport.close()
            case Fault.HANG:
                await asyncio.Event().wait()
            case Fault.ENDLESS_LINE | Fault.ENDLESS_BODY as fault:
                while not transport.is_closing():
                    if not transport.get_write_buffer_size():
                        transport.write(_http_chunk(NEVER_ENDING[fault]))
                    await asyncio.sleep(0.001)
        return self._format.last_event

    def _count(self, tokens: int) -> None:
        served = self._served
        served.last_token_ns = time.monotonic_ns()
        served.first_token_ns = served.first_token_ns or served.last_token_ns
        served.output_tokens += tokens * self._format.choices

    def _counts(self) -> Counts | None:
        """Give the usage that the mock reports, which a fault may falsify."""
        served = self._served
        if served.fault is Fault.NO_USAGE:
            return None
        prompt = served.input_tokens // (2 if served.fault is Fault.SHORT_PROMPT else 1)
        return Counts(
            prompt, prompt if served.fault is Fault.WARM_CACHE else 0, served.output_tokens
        )


def _http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
