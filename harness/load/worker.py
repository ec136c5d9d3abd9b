"""Runs a load worker, which takes the same commands in a local process and in a Ray actor.

It is handed encoded bodies and hands back decoded replies, so it needs no tokenizer, no workload
and no numpy, and lives on from one load to the next.
"""

import asyncio
import gc
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import uvloop

from harness import __version__
from harness.devices.host import allow_many_sockets
from harness.load.driver import Driver
from harness.load.frames import framed, read_frame
from harness.load.raw_reply import RawReply
from harness.load.worker_commands import (
    Batch,
    Clock,
    Collect,
    Command,
    Feed,
    Prepare,
    Start,
    Time,
    Totals,
)
from tokendyno_errors import WRITE_FAILURES

REPORT_S = 0.1
BATCH_BYTES = 4 << 20
BATCH_REQUESTS = 1_024


class Worker:
    _driver: Driver
    _running: asyncio.Task[None]
    _replies: Iterator[RawReply]

    def __init__(self) -> None:
        allow_many_sockets()
        gc.collect()
        gc.freeze()  # A collection that walks every imported module would delay each token.
        gc.set_threshold(10_000)

    async def call(self, message: bytes) -> bytes:
        command = msgspec.msgpack.decode(message, type=Command)
        return msgspec.msgpack.encode(await self._execute(command))

    async def _execute(self, command: Command) -> Time | Totals | Batch:
        match command:
            case Clock():
                return Time(time.monotonic_ns(), socket.gethostname(), __version__)
            case Prepare():
                self._driver = Driver(command)
                self._replies = self._driver.spool.replay()
                gc.collect()
            case Start():
                self._running = asyncio.create_task(self._driver.run(command.at_ns))
            case Feed():
                self._driver.feed(command.conversations, command.last)
                if command.stop:
                    self._driver.stop()
                await asyncio.wait([self._running], timeout=REPORT_S)
                if self._running.done():
                    self._running.result()
            case Collect():
                return self._decode_batch()
        return self._driver.totals()

    def _decode_batch(self) -> Batch:
        cpu_s, size, results = time.process_time(), 0, []
        for raw in self._replies:
            results.append(raw.result())
            size += len(raw.body)
            if size > BATCH_BYTES or len(results) == BATCH_REQUESTS:
                break
        return Batch(results, time.process_time() - cpu_s)


async def serve(channel: socket.socket) -> None:
    worker = Worker()
    reader, writer = await asyncio.open_connection(sock=channel)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            answer = await worker.call(await read_frame(reader))
            writer.write(framed(answer))
            await writer.drain()
    os._exit(0)  # The harness has gone, and nobody wants what is still in flight.


def main() -> None:
    """Take commands from the socket that is this process's standard input."""
    try:
        uvloop.run(serve(socket.socket(fileno=os.dup(0))))
    except Exception as error:
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        if isinstance(cause, OSError) and cause.errno in WRITE_FAILURES:
            sys.exit(cause.errno)  # The harness shares this disk, and reports the error.
        sys.exit(f"{type(cause).__name__}: {cause}")
