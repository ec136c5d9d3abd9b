"""Turns the workers' running totals into estimates for the progress display."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness.load.dispatcher import Dispatcher
from harness.progress import Progress, Watcher

REFRESH_S = 0.2
RATE_SAMPLES = 10


@asynccontextmanager
async def reporting(
    dispatchers: list[Dispatcher],
    start_ns: int,
    count: int,
    duration_s: float | None,
    watcher: Watcher | None,
) -> AsyncIterator[None]:
    report = _report(dispatchers, start_ns, count, duration_s, watcher or (lambda _: None))
    task = asyncio.create_task(report)
    try:
        yield
    finally:
        task.cancel()


async def _report(
    dispatchers: list[Dispatcher],
    start_ns: int,
    count: int,
    duration_s: float | None,
    watcher: Watcher,
) -> None:
    recent = deque([(0.0, 0)], maxlen=RATE_SAMPLES)
    while True:
        await asyncio.sleep(REFRESH_S)
        totals = [dispatcher.totals for dispatcher in dispatchers]
        elapsed_s = max((time.monotonic_ns() - start_ns) / 1e9, REFRESH_S / 2)
        reads = sum(worker.reads for worker in totals)
        timed = sum(worker.timed for worker in totals)
        ended = sum(worker.ended for worker in totals)
        ttft_sum_ms = sum(worker.ttft_sum_ns for worker in totals) / 1e6
        tpot_sum_ms = sum(worker.tpot_sum_ns for worker in totals) / 1e6
        share = elapsed_s / duration_s if duration_s else ended / count
        then_s, reads_then = recent[0]
        recent.append((elapsed_s, reads))
        watcher(
            Progress(
                stage="",
                cell_share=min(share, 1.0),
                output_tokens_per_s=(reads - reads_then) / max(elapsed_s - then_s, REFRESH_S / 2),
                ttft_ms=ttft_sum_ms / timed if timed else None,
                tpot_ms=tpot_sum_ms / timed if timed else None,
                requests_ended=ended,
                errors=sum(worker.errors for worker in totals),
            )
        )
