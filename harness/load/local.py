"""Workers that are processes on this machine."""

import asyncio
import os
import socket
import subprocess
from contextlib import suppress

from harness.devices.host import module_command, usable_cores
from harness.load.frames import framed, read_frame
from harness.load.handle import WorkerHandle, WorkerLost
from tokendyno_errors import WRITE_FAILURES

MAX_LOCAL_WORKERS = 16


class LocalSite:
    def check_reach(self, url: str) -> None:
        """They reach whatever we do."""

    def workers_for(self, wanted: int) -> int:
        """Half of the cores at most: the server under load is often on this machine too."""
        return max(1, min(wanted, len(usable_cores()) // 2, MAX_LOCAL_WORKERS))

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
        """There is nothing to leave."""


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
        self._last_words = asyncio.create_task(self._read_errors())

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
            raise WorkerLost(await self._last_words or ending) from None

    async def _end(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        self._writer.close()
        await self.process.wait()
        await self._last_words
