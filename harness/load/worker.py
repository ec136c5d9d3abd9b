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
from http import HTTPStatus
from itertools import zip_longest

import msgspec
import uvloop
from msgspec.structs import replace

from harness import __version__
from harness.devices.host import allow_many_sockets
from harness.load.client import MARK, Client
from harness.load.frames import framed, read_frame
from harness.load.raw_reply import RawReply, Spool
from harness.load.worker_commands import (
    Batch,
    Clock,
    Collect,
    Command,
    Conversation,
    Feed,
    LaterTurn,
    Prepare,
    Start,
    Time,
    Totals,
    Turn,
    first_turns,
    stages_of,
)
from harness.protocols.outcome import Outcome
from tokendyno_errors import WRITE_FAILURES

REPORT_S = 0.1
BATCH_BYTES = 4 << 20
BATCH_REQUESTS = 1_024

MIN_TIMEOUTS_TO_GIVE_UP = 3
REFUSAL_PAUSE_S = 0.05
TIMER_RESOLUTION_S = 0.001
LAG_TICK_S = 0.01


class Driver:
    """Sends one worker's part of a load, as a closed loop or an open loop."""

    def __init__(self, job: Prepare) -> None:
        self._job = job
        self._client = Client(job)
        self.spool = Spool(job.spool_folder)
        self._backlog: asyncio.Queue[Conversation | None] = asyncio.Queue()
        self._in_flight: dict[int, RawReply] = {}
        self._totals = Totals()
        self._timeouts_in_a_row = 0
        self._start_ns = 0
        self._stopping = asyncio.Event()
        self._later: dict[int, asyncio.Future[Turn]] = {}  # Asked for, and not yet sent.
        self.has_news = asyncio.Event()  # It needs a turn, or it has finished.

    def feed(self, more: Feed) -> None:
        for turn in more.turns:
            if awaited := self._later.get(turn.index):
                awaited.set_result(turn)
        for conversation in more.conversations:
            self._backlog.put_nowait(conversation)
            self._totals.backlog_bytes += _size(conversation)
        if more.stop:
            self._stopping.set()
        if more.last or more.stop:
            self._backlog.put_nowait(None)

    def totals(self) -> Totals:
        arriving = sum(len(raw.marks) for raw in self._in_flight.values()) // MARK.size
        wanted = [index for index, turn in self._later.items() if not turn.done()]
        totals, backlog = self._totals, self._backlog.qsize()
        return replace(totals, backlog=backlog, reads=totals.reads + arriving, wanted=wanted)

    async def run(self, start_ns: int) -> None:
        self._start_ns = start_ns
        await _sleep_until(start_ns)
        cpu_s, watch = time.process_time(), LagWatch()
        async with asyncio.TaskGroup() as tasks:
            for offset_ns, slot in zip_longest(self._job.stream_offsets_ns, self._job.stream_slots):
                tasks.create_task(self._stream(start_ns + offset_ns, slot))
            if not self._job.stream_offsets_ns:
                while not self._stopped() and (conversation := await self._next()):
                    assert isinstance(conversation[0], Turn)
                    await _sleep_until(start_ns + conversation[0].offset_ns)
                    tasks.create_task(self._converse(conversation, start_ns, None))
        watch.stop()
        totals = self._totals
        totals.cpu_s = time.process_time() - cpu_s
        totals.wall_s = (time.monotonic_ns() - start_ns) / 1e9
        totals.loop_lag_ms, totals.max_loop_lag_ms = watch.mean_ms, watch.max_ms
        await self._client.close()
        totals.done = True

    async def _stream(self, free_ns: int, slot: int | None) -> None:
        """Run one stream of a closed loop, in which each request is due when the last one ends."""
        while not self._stopped() and (conversation := await self._next()):
            free_ns = await self._converse(conversation, free_ns, slot)

    async def _converse(self, conversation: Conversation, free_ns: int, slot: int | None) -> int:
        """Run one session. Neighbouring sub-agents run side by side, and the main agent waits."""
        stages = stages_of(conversation)
        conversation.clear()  # Each body is freed once it is sent.
        for agents, following in zip(stages, [*stages[1:], []], strict=True):
            if len(agents) == 1:
                free_ns = await self._take_turns(agents[0], following, free_ns, slot)
            else:
                each = (self._take_turns(own, following, free_ns, slot) for own in agents)
                free_ns = max(await asyncio.gather(*each))
        return free_ns

    def _ask_for(self, turns: Conversation) -> None:
        for turn in turns:
            if isinstance(turn, LaterTurn) and turn.index not in self._later:
                self._later[turn.index] = asyncio.get_running_loop().create_future()
                self.has_news.set()

    async def _next_turn(self, own: Conversation) -> Turn:
        """Take an agent's next turn, which it asked for when it sent the one before."""
        self._ask_for(own[:1])
        if isinstance(turn := own.pop(0), LaterTurn):
            turn = await self._later[turn.index]
            del self._later[turn.index]
        return turn

    async def _take_turns(
        self, own: Conversation, following: list[Conversation], free_ns: int, slot: int | None
    ) -> int:
        while own and not self._stopped():
            turn = await self._next_turn(own)
            if slot is not None:
                turn.body = b'{"id_slot":%d,%b' % (slot, turn.body[1:])
            due_ns = max(free_ns + turn.think_ns, self._start_ns + turn.offset_ns)
            await (self._think_until(due_ns) if turn.think_ns else _sleep_until(due_ns))
            if self._stopped():
                break
            self._ask_for(own[:1] or first_turns(following))
            raw = RawReply(turn.index, turn.expected, due_ns, time.monotonic_ns())
            self._in_flight[turn.index] = raw
            await self._client.send(turn, raw)
            self._tally(self._in_flight.pop(turn.index))
            self.spool.add(raw)
            free_ns = raw.end_ns
            if self._job.stop_offset_ns and raw.status != 200:
                # Nothing else would keep a timed loop from spinning on a server that refuses.
                free_ns += int(REFUSAL_PAUSE_S * 1e9)
        return free_ns

    async def _think_until(self, due_ns: int) -> None:
        """Pause between turns, but not past the end of the load."""
        if (stop_ns := self._job.stop_offset_ns) is not None:
            due_ns = min(due_ns, self._start_ns + stop_ns)
        with suppress(TimeoutError):
            async with asyncio.timeout((due_ns - time.monotonic_ns()) / 1e9):
                await self._stopping.wait()
        if not self._stopping.is_set():
            await _sleep_until(due_ns)

    async def _next(self) -> Conversation | None:
        conversation = await self._backlog.get()
        if conversation is None:
            self._backlog.put_nowait(None)  # For the other streams.
        else:
            self._totals.backlog_bytes -= _size(conversation)
        return conversation

    def _stopped(self) -> bool:
        """Say whether to stop sending. A closed loop gives up once a whole round times out."""
        streams, stop_ns = len(self._job.stream_offsets_ns), self._job.stop_offset_ns
        if streams and self._timeouts_in_a_row >= max(streams, MIN_TIMEOUTS_TO_GIVE_UP):
            self._totals.gave_up = True
            self._stopping.set()
        out_of_time = stop_ns is not None and time.monotonic_ns() >= self._start_ns + stop_ns
        return self._stopping.is_set() or out_of_time

    def _tally(self, raw: RawReply) -> None:
        totals, reads = self._totals, len(raw.marks) // MARK.size
        timed_out = raw.outcome is Outcome.TIMEOUT
        self._timeouts_in_a_row = self._timeouts_in_a_row + 1 if timed_out else 0
        if raw.status == HTTPStatus.TOO_MANY_REQUESTS and self._job.stops_at_rate_limit:
            totals.rate_limited = True
            self._stopping.set()
            self.has_news.set()
        totals.ended += 1
        totals.reads += reads
        if raw.outcome > Outcome.CANCELLED or b'{"error"' in raw.body[-512:]:
            totals.errors += 1
        elif reads:
            first_ns = MARK.unpack_from(raw.marks)[0]
            totals.timed += 1
            totals.ttft_sum_ns += first_ns - raw.sent_ns
            totals.tpot_sum_ns += (raw.end_ns - first_ns) // max(reads - 1, 1)


class Worker:
    """Answers the harness's commands, with a new Driver for each load."""

    _driver: Driver
    _running: asyncio.Task[None] | None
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
                self._driver, self._running = Driver(command), None
                self._replies = self._driver.spool.replay()
                gc.collect()
            case Start():
                self._running = asyncio.create_task(self._driver.run(command.at_ns))
                self._running.add_done_callback(lambda _: self._driver.has_news.set())
            case Feed():
                self._driver.feed(command)
                await self._wait_for_news()
            case Collect():
                return self._decode_batch()
        return self._driver.totals()

    async def _wait_for_news(self) -> None:
        if self._running is None:
            return
        if not self._driver.totals().wanted:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._driver.has_news.wait(), REPORT_S)
        self._driver.has_news.clear()
        if self._running.done():
            self._running.result()

    def _decode_batch(self) -> Batch:
        cpu_s, size, results = time.process_time(), 0, []
        for raw in self._replies:
            results.append(raw.result())
            size += len(raw.body)
            if size > BATCH_BYTES or len(results) == BATCH_REQUESTS:
                break
        return Batch(results, time.process_time() - cpu_s)


class LagWatch:
    """Measures the lag of the worker's event loop, which delays every timestamp."""

    def __init__(self) -> None:
        self._waited_s2 = 0.0
        self._watched_s = 0.0
        self.max_ms = 0.0
        self._since_s = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(LAG_TICK_S, self._tick)

    @property
    def mean_ms(self) -> float:
        """Give the mean wait of a byte that comes at a random moment. Long freezes weigh more."""
        return 1e3 * self._waited_s2 / self._watched_s if self._watched_s else 0.0

    def stop(self) -> None:
        self._timer.cancel()
        self._note()

    def _tick(self) -> None:
        self._note()
        self._timer = asyncio.get_running_loop().call_later(LAG_TICK_S, self._tick)

    def _note(self) -> None:
        now_s = time.monotonic()
        elapsed_s, self._since_s = now_s - self._since_s, now_s
        lag_s = max(elapsed_s - LAG_TICK_S, 0.0)
        self._waited_s2 += elapsed_s * lag_s / 2
        self._watched_s += elapsed_s
        self.max_ms = max(self.max_ms, 1e3 * lag_s)


def _size(conversation: Conversation) -> int:
    return sum(len(turn.body) for turn in conversation if isinstance(turn, Turn))


async def _sleep_until(due_ns: int) -> None:
    """Sleep until this time and never less, although uvloop rounds timers in both directions."""
    while (wait_ns := due_ns - time.monotonic_ns()) > 0:
        await asyncio.sleep(max(wait_ns / 1e9, TIMER_RESOLUTION_S))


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
