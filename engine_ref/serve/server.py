"""Runs the HTTP process: it listens, waits for the core, serves, and drains on a signal."""

import asyncio
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from aiohttp import web

from engine_ref.errors import EngineError
from engine_ref.serve.app import Api
from engine_ref.serve.client import CoreClient
from engine_ref.serve.inputs import InputProcessor
from engine_ref.serve.options import ServerOptions
from engine_ref.serve.worker import quieten_garbage_collector

BACKLOG = 4096
DRAIN_POLL_S = 0.05


async def run_server(
    listener: socket.socket, core_end: socket.socket, folder: Path, options: ServerOptions
) -> None:
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, signals.put_nowait, None)

    _say(f"Loading {options.name}. On a GPU, a first start also compiles its kernels.")
    core = CoreClient(core_end)
    api = Api(core, InputProcessor(folder), options)
    runner = await start_site(api, listener)
    try:
        stop = loop.create_task(signals.get())
        either: list[asyncio.Future[Any]] = [core.ready, stop]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not stop.done() and not core.failure:
            quieten_garbage_collector()
            _say(f"Serving {options.name} at {_url(listener)}")
            await stop
            await _drain(api, signals)
        if core.failure:
            raise EngineError(core.failure)
    finally:
        core.close("The server shut down before this request ended.")
        await runner.cleanup()


async def start_site(api: Api, listener: socket.socket) -> web.AppRunner:
    # Cancelling a handler when its client leaves is what aborts the request in the core.
    runner = web.AppRunner(
        api.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=BACKLOG).start()
    return runner


async def _drain(api: Api, signals: asyncio.Queue[None]) -> None:
    """Take no new request, and let the open ones end, unless a second signal comes."""
    api.draining = True
    loop = asyncio.get_running_loop()
    deadline = loop.time() + api.options.drain_timeout_s
    if api.open_sequences:
        _say("Finishing the open requests. Signal again to stop at once.")
    while api.open_sequences and signals.empty() and loop.time() < deadline:
        await asyncio.sleep(DRAIN_POLL_S)


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
