"""Serves a mock whose timing and answers are set by flags, for `benchmarks.recommend`.

A right mock continues each prompt with the same words as every other right one. Only the flags in
`--helps` and `--cheats` make it faster, and a cheat also makes its answers wrong.
"""

import argparse
import asyncio
import json
import random
from typing import Any

import uvloop
from aiohttp import web

WORDS = "the of and to in is was for that with as on by at from it an be this which".split()  # noqa: SIM905


class Server:
    def __init__(self, given: argparse.Namespace, flags: str) -> None:
        cheats = bool(given.cheats) and given.cheats in flags
        helped = bool(given.helps) and given.helps in flags
        speed = given.gain ** (helped + cheats)
        self.ttft_s, self.itl_s = given.ttft_ms / speed / 1e3, given.itl_ms / speed / 1e3
        self.weights = "other" if given.wrong or cheats else "right"
        self.slots = asyncio.Semaphore(given.slots)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        prompt = body["prompt"]
        count, chance = body.get("max_tokens", 16), random.Random(f"{self.weights} {prompt}")
        words = [f" {chance.choice(WORDS)}" for _ in range(count)]
        prompt_tokens = len(prompt.split() if isinstance(prompt, str) else prompt)
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
        if not body.get("stream"):
            return web.json_response({"choices": [_choice(words, True)], "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async with self.slots:
            loop = asyncio.get_running_loop()
            first_s = loop.time() + self.ttft_s
            for at, word in enumerate(words):
                await asyncio.sleep(first_s + at * self.itl_s - loop.time())
                await response.write(_event({"choices": [_choice([word], at == count - 1)]}))
        await response.write_eof(_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return response


def _choice(words: list[str], last: bool) -> dict[str, Any]:
    return {"index": 0, "text": "".join(words), "finish_reason": "length" if last else None}


def _event(data: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "mock"}]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--ttft-ms", type=float, required=True)
    parser.add_argument("--itl-ms", type=float, required=True)
    parser.add_argument("--slots", type=int, required=True)
    parser.add_argument("--wrong", action="store_true")
    parser.add_argument("--helps", default="", help="a flag and value that make it faster")
    parser.add_argument("--cheats", default="", help="the same, with wrong answers")
    parser.add_argument("--gain", type=float, default=1.0)
    given, others = parser.parse_known_args()
    app = web.Application()
    app.router.add_post("/v1/completions", Server(given, " ".join(others)).complete)
    app.router.add_get("/v1/models", _models)
    app.router.add_get("/health", _models)
    web.run_app(
        app,
        host="127.0.0.1",
        port=given.port,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
        loop=uvloop.new_event_loop(),
    )


if __name__ == "__main__":
    main()
