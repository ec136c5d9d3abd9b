"""Manages one worker's share of a load: prepares it, keeps it fed, and collects its results."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from harness.load.encoder import Encoder
from harness.load.recorder import Recorder
from harness.load.records import WorkerHealth
from harness.load.worker_commands import (
    Batch,
    Collect,
    Conversation,
    Feed,
    LaterTurn,
    Prepare,
    Start,
    Totals,
    Turn,
    first_turns,
    stages_of,
)
from harness.load.worker_process import ClockReading, WorkerHandle, WorkerLost
from harness.protocols.outcome import Outcome
from workloads.workload import Workload

# How far encoding runs ahead of sending. Most cells are encoded whole before they start.
BACKLOG_BYTES = 8 << 20
BACKLOG_CONVERSATIONS = 2_048  # Over all workers.
MIN_BACKLOG_CONVERSATIONS = 256  # For each worker.
ENCODING_SLICE_S = 0.1
# A session's turns past this size are encoded as they come up, since each repeats its history.
SESSION_BYTES = 128 << 10


class Dispatcher:
    """Drives one worker. If the worker is lost, that is recorded and the others carry on."""

    def __init__(
        self,
        handle: WorkerHandle,
        number: int,
        workers: int,
        share: Iterator[list[int]],
        encoder: Encoder,
        workload: Workload,
    ) -> None:
        self.handle = handle
        self.number = number
        self.totals = Totals()
        self._share = share
        self._encoder = encoder
        self._workload = workload
        self._backlog = max(BACKLOG_CONVERSATIONS // workers, MIN_BACKLOG_CONVERSATIONS)
        self._streams = 0
        self._exhausted = False
        self._large_sessions = False  # Whether the last one had later turns.
        self._pending: set[int] = set()  # Requests that the worker has given no result for.
        self._clock = ClockReading("", 0, 0)
        self._decode_cpu_s = 0.0
        self._lost: str | None = None

    async def prepare(self, job: Prepare) -> None:
        self._streams = len(job.stream_offsets_ns)
        with self._noting_loss():
            self.totals = await self.handle.ask(job, Totals)
            # In slices, because each message is copied several times on its way.
            while (more := self._more(starting=True)).conversations or more.last:
                self.totals = await self.handle.ask(more, Totals)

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
                more = self._more(starting=False)
                more.stop = until.is_set()
                self.totals = await self.handle.ask(more, Totals)
                if self.totals.rate_limited:
                    until.set()  # The other workers stop too.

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

    def _more(self, starting: bool) -> Feed:
        """Encode for a short while: the turns that the worker asked for, and then its backlog."""
        until_s = time.monotonic() + ENCODING_SLICE_S
        in_time = takewhile(lambda _: time.monotonic() < until_s, self.totals.wanted)
        more = Feed([], last=False, turns=[self._encoder.turn(index) for index in in_time])
        count, size = self.totals.backlog, self.totals.backlog_bytes
        while not self._exhausted and not self._is_full(count, size, starting):
            if more.conversations and time.monotonic() >= until_s:
                break
            if (indexes := next(self._share, None)) is None:
                self._exhausted = more.last = True
                break
            self._pending.update(indexes)
            conversation, encoded_bytes = self._opening(indexes)
            more.conversations.append(conversation)
            count, size = count + 1, size + encoded_bytes
        return more

    def _is_full(self, count: int, size: int, starting: bool) -> bool:
        """Say whether enough is waiting: two per stream, or fewer of sessions that last long."""
        least = 2 * self._streams
        if self._large_sessions:
            least = self._streams * starting + self._streams // 8
        return count >= max(least, 16) and (count >= self._backlog or size >= BACKLOG_BYTES)

    def _opening(self, indexes: list[int]) -> tuple[Conversation, int]:
        """Encode a small session whole, or the first turns of a large one, and give the size."""
        if len(indexes) == 1:
            return [only := self._encoder.turn(indexes[0])], len(only.body)
        later: Conversation = [
            LaterTurn(index, self._workload.at(index).agent) for index in indexes
        ]
        at_once = {turn.index for turn in first_turns(stages_of(later)[0])}
        turns: dict[int, Turn] = {}
        size = 0
        for index in indexes:
            if size < SESSION_BYTES or index in at_once:
                turns[index] = self._encoder.turn(index)
                size += len(turns[index].body)
        self._large_sessions = len(turns) < len(indexes)
        return [turns.get(turn.index, turn) for turn in later], size
