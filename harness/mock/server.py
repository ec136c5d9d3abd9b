"""Serves the mock's routes. GET /log reads its log, and PUT /behaviour starts it afresh."""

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
from harness.mock.formats import EMBEDDINGS_ROUTE, FORMATS
from harness.mock.response import MockResponse

MAX_LOG = 200_000
MAX_BODY_BYTES = 64 << 20
PROMPT_KEYS = ("prompt", "messages", "input")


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
            reply = MockResponse(body, served, self._behaviour)
        except (msgspec.DecodeError, AttributeError, KeyError, TypeError, ValueError) as error:
            return _error(400, f"Bad request: {error}")
        if refused := self._behaviour.refuse and _keys(body) & set(self._behaviour.refuse):
            return _error(400, f"This server does not take {min(refused)}.")
        transport = request.transport
        assert transport is not None
        if served.fault is Fault.HTTP_ERROR:
            return _error(500, f"Failed for {request.headers.get('Authorization', 'anyone')}.")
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
