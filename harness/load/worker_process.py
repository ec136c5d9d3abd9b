"""Talks to one load worker, wherever it runs, and starts workers as local processes."""

import asyncio
import os
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TypeVar

import msgspec

from harness.devices.cgroup import core_count
from harness.devices.host import module_command
from harness.load.frames import framed, read_frame
from harness.load.worker_commands import Clock, Time
from tokendyno_errors import WRITE_FAILURES

Answer = TypeVar("Answer")

CLOCK_PROBES = 15
MAX_LOCAL_WORKERS = 16


class WorkerLost(Exception):
    """A worker died or stopped answering. The message says which."""


class ClockReading(msgspec.Struct, frozen=True):
    host: str
    offset_ns: int  # The worker's clock minus ours.
    uncertainty_ns: int  # The most that the offset can be wrong by.


class WorkerHandle(ABC):
    local: bool  # It shares our clock and our disk.

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self.alive = True

    @abstractmethod
    async def _exchange(self, message: bytes) -> bytes:
        """Send a command and wait for the answer. Raise WorkerLost if the worker has gone."""

    @abstractmethod
    async def _end(self) -> None:
        """End the worker at once, whatever it is doing."""

    async def close(self) -> None:
        if self.alive:
            self.alive = False
            await self._end()

    async def ask(self, command: msgspec.Struct, answer: type[Answer]) -> Answer:
        try:
            async with asyncio.timeout(self._patience_s):
                reply = await self._exchange(msgspec.msgpack.encode(command))
        except TimeoutError:
            await self.close()
            raise WorkerLost(f"it did not answer for {self._patience_s:g} s") from None
        except WorkerLost:
            await self.close()
            raise
        return msgspec.msgpack.decode(reply, type=answer)

    async def read_clock(self) -> ClockReading:
        """Measure the offset of the worker's clock by Cristian's method, from the fastest reply."""
        if self.local:
            return ClockReading((await self.ask(Clock(), Time)).host, 0, 0)
        readings = []
        for _ in range(CLOCK_PROBES):
            asked_ns = time.monotonic_ns()
            theirs = await self.ask(Clock(), Time)
            half_ns = (time.monotonic_ns() - asked_ns + 1) // 2
            readings.append(ClockReading(theirs.host, theirs.now_ns - asked_ns - half_ns, half_ns))
        return min(readings, key=lambda reading: reading.uncertainty_ns)


class LocalSite:
    def check_reach(self, url: str) -> None:
        """Accept any URL, since local workers reach whatever we do."""

    def workers_for(self, wanted: int) -> int:
        """Allow at most half of the cores, because the server is often on this machine too."""
        return max(1, min(wanted, core_count() // 2, MAX_LOCAL_WORKERS))

    async def start(self, place: int, patience_s: float) -> WorkerHandle:
        ours, theirs = socket.socketpair()
        with theirs:
            # A session of its own spares it Ctrl-C. It ends when our end of the socket closes.
            process = await asyncio.create_subprocess_exec(
                *module_command("harness.load.worker"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        return ProcessHandle(process, reader, writer, patience_s)

    def close(self) -> None:
        """Do nothing, since there is no cluster to leave."""


class ProcessHandle(WorkerHandle):
    local = True

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        patience_s: float,
    ) -> None:
        super().__init__(patience_s)
        self.process = process
        self._reader = reader
        self._writer = writer
        self._last_error = asyncio.create_task(self._read_errors())

    async def _read_errors(self) -> str:
        assert self.process.stderr is not None
        tail = b""
        while data := await self.process.stderr.read(4_096):
            tail = (tail + data)[-4_096:]
        return tail.decode(errors="replace").strip().rpartition("\n")[2]

    async def _exchange(self, message: bytes) -> bytes:
        try:
            self._writer.write(framed(message))
            return await read_frame(self._reader)
        except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):
            code = await self.process.wait()
            if code in WRITE_FAILURES:
                raise OSError(code, os.strerror(code)) from None
            ending = f"it was killed by signal {-code}" if code < 0 else f"it exited with {code}"
            raise WorkerLost(await self._last_error or ending) from None

    async def _end(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        self._writer.close()
        await self.process.wait()
        await self._last_error
