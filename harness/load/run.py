"""Sends one load to one server, and records what came back."""

import asyncio
import time
from collections import deque
from pathlib import Path

from msgspec.structs import replace

from harness.load.dispatcher import Dispatcher
from harness.load.encoder import Encoder
from harness.load.pool import Pool
from harness.load.recorder import Recorder
from harness.load.records import Header, Records
from harness.load.schedule import Schedule
from harness.load.spec import Load
from harness.load.target import Target
from harness.load.worker_commands import Prepare
from harness.progress import Progress, Watcher
from harness.urls import proxy_for
from workloads.workload import Workload

# Long enough for every worker to hear when to start.
LEAD_NS = 20_000_000
REMOTE_LEAD_NS = 250_000_000

REFRESH_S = 0.2
RATE_SAMPLES = 10


async def run_load(
    target: Target,
    workload: Workload,
    load: Load,
    nonce: str,
    folder: Path,
    on_progress: Watcher | None = None,
    pool: Pool | None = None,
    until: asyncio.Event | None = None,
) -> Records:
    """Run a load and give its records. Failed requests and lost workers are recorded, not raised.

    Setting `until` stops the sending, and lets requests in flight end. Cancelling drops those too.
    """
    if pool is None:
        async with Pool() as own:
            return await run_load(target, workload, load, nonce, folder, on_progress, own, until)

    if workload.has_bodies or workload.embeds or workload.side_by_side > 1:
        # A pin would add a field to each body, or make sub-agents queue for one slot.
        target = replace(target, pinned_slots=0)
    schedule = Schedule(workload, load)
    encoder = Encoder(target, workload, schedule, nonce)
    recorder = Recorder(folder, target, workload, encoder)
    dispatchers = await _assign(pool, target, load, schedule, encoder)
    try:
        headers = target.request_headers(encoder.protocols)
        jobs = [
            _job(target, headers, load, schedule, folder, dispatcher, len(dispatchers))
            for dispatcher in dispatchers
        ]
        await asyncio.gather(*map(Dispatcher.prepare, dispatchers, jobs))
        start_ns = await _agree_on_start(dispatchers)
        until, watcher = until or asyncio.Event(), on_progress or (lambda _: None)
        reporting = asyncio.create_task(
            _report(dispatchers, start_ns, schedule.count, load.duration_s, watcher)
        )
        try:
            await asyncio.gather(*(dispatcher.work(start_ns, until) for dispatcher in dispatchers))
        finally:
            reporting.cancel()
        end_ns = time.monotonic_ns()
        # Decode only now. Earlier, it would take the CPU from a worker that is still timing.
        await asyncio.gather(
            *(dispatcher.collect(recorder, schedule.endless) for dispatcher in dispatchers)
        )
    except BaseException:
        await asyncio.gather(*(dispatcher.handle.close() for dispatcher in dispatchers))
        raise

    header = Header(
        load=load,
        nonce=nonce,
        start_ns=start_ns,
        end_ns=max(end_ns, start_ns + 1),
        streams=sum(len(job.stream_offsets_ns) for job in jobs),
        ramp_ns=max(max(job.stream_offsets_ns, default=0) for job in jobs),
        chat=encoder.templated,
        estimated_reuse=workload.reuse_share if workload.has_own_text else 0.0,
        prompt_overhead=target.prompt_overhead or 0,
        exact_prompts=encoder.exact,
        ignore_eos=bool(target.body.get("ignore_eos", workload.ignore_eos)),
        intended_reuse=_intended_reuse(workload, schedule.count),
        workers=tuple(dispatcher.health() for dispatcher in dispatchers),
    )
    return recorder.finish(header, schedule)


async def _assign(
    pool: Pool, target: Target, load: Load, schedule: Schedule, encoder: Encoder
) -> list[Dispatcher]:
    site = await pool.site(load.ray)
    site.check_reach(target.url)
    count = min(load.workers or site.workers_for(schedule.wanted_workers), schedule.most_workers)
    pairs = zip(await pool.take(count, load.ray), schedule.split(count), strict=True)
    return [
        Dispatcher(handle, number, count, share, encoder, schedule.workload)
        for number, (handle, share) in enumerate(pairs)
    ]


def _job(
    target: Target,
    headers: dict[str, str],
    load: Load,
    schedule: Schedule,
    folder: Path,
    dispatcher: Dispatcher,
    workers: int,
) -> Prepare:
    # A request that hangs up may hold its slot a while longer, and the next would wait for it.
    pinned = 0 < (load.concurrency or 0) <= target.pinned_slots and not load.cancel_share
    slots = range(dispatcher.number, schedule.most_workers, workers)
    return Prepare(
        headers=headers,
        proxy=proxy_for(target.url),
        keep_alive=target.keep_alive,
        timeout_s=load.timeout_s,
        stops_at_rate_limit=target.stops_at_rate_limit,
        stream_offsets_ns=schedule.stream_offsets_ns(dispatcher.number, workers),
        stream_slots=list(slots) if pinned else [],
        stop_offset_ns=int(load.duration_s * 1e9) if load.duration_s and schedule.endless else None,
        # The system's temporary folder may be in memory.
        spool_folder=str(folder.resolve()) if dispatcher.handle.local else None,
    )


async def _agree_on_start(dispatchers: list[Dispatcher]) -> int:
    clocks = await asyncio.gather(*(dispatcher.read_clock() for dispatcher in dispatchers))
    all_local = all(dispatcher.handle.local for dispatcher in dispatchers)
    lead_ns = LEAD_NS if all_local else REMOTE_LEAD_NS
    return time.monotonic_ns() + lead_ns + 4 * max(clock.uncertainty_ns for clock in clocks)


def _intended_reuse(workload: Workload, count: int) -> float | None:
    if workload.has_own_text:
        return None
    if not any(request.blocks for request in workload.requests):
        return 0.0
    return (workload if count == len(workload.requests) else workload.take(count)).reuse_share


async def _report(
    dispatchers: list[Dispatcher],
    start_ns: int,
    count: int,
    duration_s: float | None,
    watcher: Watcher,
) -> None:
    """Turn the workers' running totals into estimates for the progress display."""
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
