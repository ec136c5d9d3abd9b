"""A server with no model that repeats a probe's code, on every text protocol, with chosen faults.

A fault is a function of a `Turn`, which it may change before the reply is sent.
"""

import asyncio
import json
import logging
import random
import re
import threading
from bisect import bisect_left
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from harness.mock.formats import FORMATS, WORD, Counts, event

TOKEN = re.compile(r"\s*(?:[A-Za-z]+|\S)")
QUIET = logging.Logger("copier", logging.CRITICAL)  # Clients hang up on purpose.


@dataclass
class Turn:
    body: dict
    prompt: str
    tokens: list[str]
    chance: random.Random
    others: list["Turn"]  # The requests in flight beside this one.
    cached: int
    after_cancel: bool
    logprob: float = -0.01
    status: int = 200
    breaks_off: bool = False
    wait_s: float = 0.0
    thoughts: list[str] = field(default_factory=list)

    @property
    def prompt_tokens(self):
        return len(TOKEN.findall(self.prompt))

    def say(self, text):
        self.tokens = TOKEN.findall(text)


def copied(prompt):
    """Continue the prompt's last line from where it stood earlier, as a model would."""
    earlier, _, last = prompt.rpartition("\n")
    found = earlier.find(last) if last else -1
    return earlier[found + len(last) :].partition("\n")[0] if found >= 0 else " It was a calm day."


def common_start(one, other):
    return one[
        : bisect_left(range(len(one)), True, key=lambda at: not other.startswith(one[: at + 1]))
    ]


def text_in(value):
    if isinstance(value, dict):
        return text_in(value.get("content") or value.get("text") or "")
    if isinstance(value, list):
        return "\n".join(map(text_in, value))
    return str(value)


class Copier:
    def __init__(self, fault, tells_cache):
        self.fault, self.tells_cache = fault, tells_cache
        self.open, self.prompts, self.bodies = [], [], []
        self.cancelled = False
        self.chance = random.Random(0)

    async def models(self, request):
        return web.json_response({"data": [{"id": "copier"}]})

    async def generate(self, request):
        body = await request.json()
        prompt = text_in(body.get("prompt") or body.get("messages") or body.get("input"))
        common = max((common_start(prompt, old) for old in self.prompts), key=len, default="")
        self.prompts = [*self.prompts[-63:], prompt]
        self.bodies.append(body)
        limit = body.get("max_tokens") or body.get("max_output_tokens") or 64
        cached = len(TOKEN.findall(common)) // 16 * 16
        turn = Turn(body, prompt, [], self.chance, [*self.open], cached, self.cancelled)
        self.cancelled = False
        turn.say(" and so" * limit if body.get("ignore_eos") else copied(prompt))
        self.fault(turn)
        if turn.status != 200:
            return web.json_response({"error": {"message": "It went wrong."}}, status=turn.status)
        self.open.append(turn)
        try:
            return await self.reply(request, turn, limit)
        except (asyncio.CancelledError, ConnectionError):
            self.cancelled = True
            raise
        finally:
            self.open = [each for each in self.open if each is not turn]

    async def reply(self, request, turn, limit):
        form = FORMATS[request.path](turn.body, "copier", "1")
        thoughts = turn.thoughts[:limit]
        tokens = turn.tokens[: limit - len(thoughts)]
        counts = Counts(turn.prompt_tokens, turn.cached, len(thoughts) + len(tokens))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(form.opening(counts))
        if turn.wait_s:
            await asyncio.sleep(turn.wait_s)
        for thought in thoughts:
            await response.write(event({"choices": [{"delta": {"reasoning_content": thought}}]}))
        for at, token in enumerate(tokens):
            data = form.tokens(1).replace(json.dumps(WORD).encode(), json.dumps(token).encode())
            if turn.body.get("logprobs"):
                scores = json.dumps({"logprobs": {"content": [{"logprob": turn.logprob}]}})
                data = data.replace(b'"logprobs":null', scores[1:-1].encode())
            await response.write(data)
            if at % 6 == 3:
                await asyncio.sleep(0.002)
        if not turn.breaks_off:
            ending = form.ending(len(tokens), counts)
            if counts.output < limit:
                ending = ending.replace(b'"length"', b'"stop"').replace(b"max_tokens", b"end_turn")
                ending = ending.replace(b"incomplete", b"completed")
            if not self.tells_cache:
                ending = re.sub(rb',"prompt_tokens_details":\{.*?\}', b"", ending)
            await response.write(ending)
        return response


@contextmanager
def copier(fault=lambda turn: None, tells_cache=True):
    """Serve on loopback from a thread, and yield the server with its `url`."""
    server, app, loop = Copier(fault, tells_cache), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/v1/models", server.models)
    for route in FORMATS:
        app.router.add_post(route, server.generate)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, logger=QUIET)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
