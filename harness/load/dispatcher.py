"""Manages one worker's share of a load: prepares it, keeps it fed, and collects its results."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from harness.load.encoder import Encoder
from harness.load.recorder import Recorder
from harness.load.records import WorkerHealth
from harness.load.worker_commands import Batch, Collect, Conversation, Feed, Prepare, Start, Totals
from harness.load.worker_process import ClockReading, WorkerHandle, WorkerLost
from harness.protocols.outcome import Outcome

# How far encoding runs ahead of sending. Most cells are encoded whole before they start.
BACKLOG_BYTES = 8 << 20
BACKLOG_CONVERSATIONS = 2_048  # Over all workers.
MIN_BACKLOG_CONVERSATIONS = 256  # For each worker.
ENCODING_SLICE_S = 0.1


class Dispatcher:
    """Drives one worker. If the worker is lost, that is recorded and the others carry on."""

    def __init__(
        self,
        handle: WorkerHandle,
        number: int,
        workers: int,
        share: Iterator[list[int]],
        encoder: Encoder,
    ) -> None:
        self.handle = handle
        self.number = number
        self.totals = Totals()
        self._share = share
        self._encoder = encoder
        self._backlog = max(BACKLOG_CONVERSATIONS // workers, MIN_BACKLOG_CONVERSATIONS)
        self._streams = 0
        self._exhausted = False
        self._pending: set[int] = set()  # Requests that the worker has given no result for.
        self._clock = ClockReading("", 0, 0)
        self._decode_cpu_s = 0.0
        self._lost: str | None = None

    async def prepare(self, job: Prepare) -> None:
        self._streams = len(job.stream_offsets_ns)
        first = self._encode(float("inf"))
        job = replace(job, conversations=first, last=self._exhausted)
        with self._noting_loss():
            self.totals = await self.handle.ask(job, Totals)

    async def read_clock(self) -> ClockReading:
        if not self._lost:
            with self._noting_loss():
                self._clock = await self.handle.read_clock()
        return self._clock

    async def work(self, start_ns: int, until: asyncio.Event) -> None:
        if self._lost:
            return
        with self._noting_loss():
            await self.handle.ask(Start(start_ns + self._clock.offset_ns), Totals)
            while not self.totals.done:
                was_exhausted = self._exhausted
                more = self._encode(time.monotonic() + ENCODING_SLICE_S)
                last = self._exhausted and not was_exhausted
                self.totals = await self.handle.ask(Feed(more, last, until.is_set()), Totals)

    async def collect(self, recorder: Recorder, endless: bool) -> None:
        with self._noting_loss():
            while not self._lost and (batch := await self.handle.ask(Collect(), Batch)).results:
                recorder.add(batch.results, self.number, self._clock.offset_ns)
                self._pending.difference_update(result.index for result in batch.results)
                self._decode_cpu_s += batch.cpu_s
        if not endless:
            self._pending.update(index for conversation in self._share for index in conversation)
        pending = sorted(self._pending)
        if self._lost:
            recorder.add_missing(pending, self.number, Outcome.WORKER_LOST, self._lost)
        elif self.totals.gave_up and not endless:
            why = "The client gave up after a whole round of requests timed out."
            recorder.add_missing(pending, self.number, Outcome.NOT_SENT, why)

    def health(self) -> WorkerHealth:
        return WorkerHealth(
            host=self._clock.host,
            cpu_s=self.totals.cpu_s,
            wall_s=self.totals.wall_s,
            decode_cpu_s=self._decode_cpu_s,
            loop_lag_ms=self.totals.loop_lag_ms,
            max_loop_lag_ms=self.totals.max_loop_lag_ms,
            clock_offset_ns=self._clock.offset_ns,
            clock_uncertainty_ns=self._clock.uncertainty_ns,
            lost=self._lost,
        )

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except WorkerLost as error:
            self._lost = str(error)

    def _encode(self, until_s: float) -> list[Conversation]:
        """Encode requests until the backlog is full. Each stream always has two waiting."""
        count, size = self.totals.backlog, self.totals.backlog_bytes
        least = max(2 * self._streams, 16)
        conversations: list[Conversation] = []
        while not self._exhausted and time.monotonic() < until_s:
            if count >= least and (count >= self._backlog or size >= BACKLOG_BYTES):
                break
            indexes = next(self._share, None)
            self._exhausted = indexes is None
            if indexes is not None:
                conversations.append([self._encoder.turn(index) for index in indexes])
                self._pending.update(indexes)
                count += 1
                size += sum(len(turn.body) for turn in conversations[-1])
        return conversations
