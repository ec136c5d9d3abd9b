"""Measures the CPU time of the reference engine's HTTP process, per token and per request.

    python -m benchmarks.front_end [--streams 256] [--tokens 256] [--step-ms 6.4] [--chat]

The server and the scheduler are the real ones. A timer replaces the model, and gives every stream a
random token each `--step-ms`, so the defaults offer 40,000 tokens a second. The core and the
readers have processes of their own, and only the HTTP process's CPU is counted.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import selectors
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import uvloop

from engine_ref.config import EngineConfig
from engine_ref.core.loop import Engine
from engine_ref.core.plan import Capacity, Paused, Pending, Plan, Result
from engine_ref.serve.app import Api
from engine_ref.serve.channel import Channel, ToCore
from engine_ref.serve.client import CoreClient
from engine_ref.serve.inputs import InputProcessor
from engine_ref.serve.options import ServerOptions
from engine_ref.serve.profiler import Profiler
from engine_ref.serve.server import BACKLOG, start_site
from engine_ref.serve.worker import Worker, quieten_garbage_collector
from harness.models.resolve import resolve

PROMPT_TOKENS = 128


class Metronome:
    def __init__(self, step_s: float, vocab_size: int) -> None:
        self._step_s = step_s
        self._vocabulary = range(300, vocab_size)
        self._free_at = 0.0

    def submit(self, plan: Plan) -> Pending:
        count = len(plan.decode_rows) + sum(chunk.samples for chunk in plan.chunks)
        self._free_at = ends_at = max(self._free_at, time.monotonic()) + self._step_s

        def wait() -> Result:
            time.sleep(max(0.0, ends_at - time.monotonic()))
            return Result(random.choices(self._vocabulary, k=count))

        return wait

    def submit_paused(self, plan: Plan) -> Paused:
        return Paused(lambda _: self.submit(plan))

    def close(self) -> None:
        pass


def run_core(end: socket.socket, vocab_size: int, arguments: argparse.Namespace) -> None:
    context = PROMPT_TOKENS + arguments.tokens + 64
    capacity = Capacity(
        vocab_size=vocab_size,
        eos_ids=(),
        max_model_len=context,
        max_num_seqs=arguments.streams,
        token_budget=max(8192, arguments.streams),
        num_blocks=arguments.streams * (context // 16 + 1),
        depth=2,
    )
    executor = Metronome(arguments.step_ms / 1000, vocab_size)
    engine = Engine(EngineConfig(model=""), executor, capacity, time.monotonic)
    Worker(engine, Channel(end, ToCore), Profiler(Path())).run()


def read_streams(port: int, streams: int, tokens: int, chat: bool) -> int:
    """Send every request at once, read every reply to its end, and count the token events."""
    messages = [{"role": "user", "content": " a" * PROMPT_TOKENS}]
    prompt = {"messages": messages} if chat else {"prompt": [300] * PROMPT_TOKENS}
    body = json.dumps({**prompt, "max_tokens": tokens, "stream": True})
    request = (
        f"POST /v1/{'chat/' if chat else ''}completions HTTP/1.1\r\nHost: localhost\r\n"
        f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    selector = selectors.DefaultSelector()
    replies = [bytearray() for _ in range(streams)]
    for reply in replies:
        connection = socket.create_connection(("127.0.0.1", port))
        connection.sendall(request.encode())
        selector.register(connection, selectors.EVENT_READ, (connection, reply))
    while selector.get_map():
        for key, _ in selector.select():
            connection, reply = key.data
            reply += (data := connection.recv(1 << 16))
            if not data:
                selector.unregister(connection)
                connection.close()
    assert all(b'"finish_reason":"length"' in reply for reply in replies), replies[0][-300:]
    return sum(reply.count(b"data: {") - chat for reply in replies)


async def measure(end: socket.socket, folder: Path, arguments: argparse.Namespace) -> None:
    streams, tokens = arguments.streams, arguments.tokens
    listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
    core = CoreClient(end)
    runner = await start_site(
        Api(core, InputProcessor(folder), ServerOptions(name="model")), listener
    )
    await core.ready
    quieten_garbage_collector()

    async def round_of(length: int) -> tuple[float, float, int]:
        cpu_s, wall_s = time.process_time(), time.monotonic()
        events = await asyncio.wrap_future(
            readers.submit(read_streams, listener.getsockname()[1], streams, length, arguments.chat)
        )
        return time.process_time() - cpu_s, time.monotonic() - wall_s, events

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as readers:
        await round_of(1)
        for _ in range(arguments.repeats):
            request_cpu_s, _, _ = await round_of(1)
            cpu_s, wall_s, events = await round_of(tokens)
            print(
                f"{(cpu_s - request_cpu_s) / (streams * (tokens - 1)) * 1e6:5.1f} µs per token  "
                f"{request_cpu_s / streams * 1e6:4.0f} µs per request  "
                f"{streams * tokens / wall_s:7,.0f} tok/s  "
                f"{streams * tokens / events:.2f} tokens per event  "
                f"{cpu_s / wall_s:4.0%} of a core"
            )
    await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="synthetic:qwen3-0.6b", help="for its tokenizer")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--step-ms", type=float, default=6.4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--chat", action="store_true")
    arguments = parser.parse_args()

    model = resolve(arguments.model, weights=False)
    ours, theirs = socket.socketpair()
    multiprocessing.get_context("spawn").Process(
        target=run_core, args=(theirs, model.config.vocab_size, arguments), daemon=True
    ).start()
    uvloop.run(measure(ours, model.folder, arguments))


if __name__ == "__main__":
    main()
