"""Starts and controls the collector process. A failure there never stops the run."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from typing import Self

import msgspec

from harness.devices.host import module_command
from harness.engines.registry import dialects
from harness.telemetry.rows import (
    Done,
    GpuSample,
    Missing,
    Row,
    Samples,
    SamplingTarget,
    decode_row,
)

ANSWER_TIMEOUT_S = 30.0


class Sampler:
    """Samples one engine from a process of its own, which lasts for any number of cells.

        async with Sampler(pid, url) as sampler:
            await sampler.start()  # After the warm-up: the engine is taken to be idle now.
            ...
            samples = await sampler.stop()

    `pid` is None for a server that someone else started.
    """

    def __init__(self, pid: int | None, url: str, headers: Mapping[str, str] | None = None) -> None:
        self._target = SamplingTarget(
            pid=pid, url=url, headers=dict(headers or {}), dialects=dialects(), run_pid=os.getpid()
        )
        self._process: asyncio.subprocess.Process | None = None
        self._reader: asyncio.Task[None] | None = None
        self._answered = asyncio.Event()
        self._rows: list[Row] = []
        self._latest: dict[int, float] = {}
        self._sampling = False
        self._started_ns = 0

    async def __aenter__(self) -> Self:
        await self._spawn()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def gpu_utilisation(self) -> float | None:
        """The latest mean utilisation of the GPUs, for the live view."""
        return sum(self._latest.values()) / len(self._latest) if self._latest else None

    async def start(self) -> None:
        if self._sampling:  # The last cell ended in an error.
            await self.stop()
        if self._process is None:
            await self._spawn()
        self._rows, self._latest, self._sampling = [], {}, True
        await self._tell(b"start\n")
        self._started_ns = time.monotonic_ns()

    async def stop(self) -> Samples:
        stopped_ns, self._sampling = time.monotonic_ns(), False
        await self._tell(b"stop\n")
        return Samples(tuple(self._rows), self._started_ns, stopped_ns)

    async def close(self) -> None:
        process, self._process = self._process, None
        if process and self._reader:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await asyncio.gather(process.wait(), self._reader, return_exceptions=True)

    async def _spawn(self) -> None:
        try:
            # In its own process session, it gets no Ctrl-C. It ends when its input closes.
            self._process = await asyncio.create_subprocess_exec(
                *module_command("harness.telemetry.collector"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                start_new_session=True,
                limit=2**22,
            )
        except OSError:
            return
        assert self._process.stdin and self._process.stdout
        # By pipe, because the headers may hold a key, and anyone can read a command line.
        self._process.stdin.write(msgspec.json.encode(self._target) + b"\n")
        self._reader = asyncio.create_task(self._read(self._process.stdout))

    async def _tell(self, order: bytes) -> None:
        if self._process and self._process.stdin and self._reader and not self._reader.done():
            self._answered.clear()
            self._process.stdin.write(order)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), ANSWER_TIMEOUT_S)
                if not self._reader.done():
                    return
        reason = "The sampling process ended or did not answer."
        self._rows.append(Missing(what="sampler", reason=reason))
        await self.close()

    async def _read(self, output: asyncio.StreamReader) -> None:
        try:
            async for line in output:
                with contextlib.suppress(msgspec.DecodeError):  # A driver may print, too.
                    self._take(decode_row(line))
        finally:
            self._answered.set()

    def _take(self, row: Row) -> None:
        if isinstance(row, Done):
            self._answered.set()
            return
        self._rows.append(row)
        if isinstance(row, GpuSample) and row.utilisation is not None:
            self._latest[row.index] = row.utilisation
