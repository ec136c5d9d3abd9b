"""Scrapes the servers until the time is up or the user stops it, and writes the run folder."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from harness.engines.engine import Engine, key_advice, look_at
from harness.engines.registry import adapters, dialects
from harness.environment import describe
from harness.metrics.slo import Slo
from harness.paths import private
from harness.results.engines import EngineRecord
from harness.results.folder import save_results, write_atomically
from harness.results.run import Command, Results
from harness.results.watch import WORKLOAD, Moment
from harness.run.destination import locked, refuse_to_overwrite
from harness.run.interrupts import run_to_end
from harness.telemetry.rows import SamplingTarget, ServerSample, UnavailableError
from harness.telemetry.scrape import ServerSource
from harness.watch.decide import summarise
from harness.watch.options import WatchOptions
from harness.watch.tracker import Tracker
from harness.watch.workload import Watched, derive
from tokendyno_errors import UsageError
from tokendyno_waits import waiting

SAVE_EVERY_S = 30.0
SHOW_EVERY_S = 0.5

# It is told a server's label, its latest figures, and what is wrong with its scrapes, if anything.
Onlooker = Callable[[str, Moment, str | None], None]


@dataclass(frozen=True)
class Server:
    """What is known of one watched server."""

    record: EngineRecord
    context: int | None
    tracker: Tracker
    models: set[str]  # Those that its pages named.


Opened = tuple[Server, ServerSource]


def run_watch(
    options: WatchOptions,
    folder: Path,
    command: Sequence[str] = (),
    onlooker: Onlooker = lambda label, moment, trouble: None,
) -> Results:
    """Watch the servers. Ctrl-C ends the watch as its duration would."""
    refuse_to_overwrite(folder)
    if (folder / WORKLOAD).exists():
        raise UsageError(f"A watch in {folder} would overwrite its {WORKLOAD}. Give another --out.")
    blank = Results(
        made_by=Command.WATCH, tags=options.tags, environment=describe(command, None, None)
    )
    opened = run_to_end(_open_all(options))
    servers = [server for server, _ in opened]
    with locked(folder):
        try:
            run_to_end(_follow(opened, options, partial(save_watch, folder, blank), onlooker))
        except KeyboardInterrupt:
            with suppress(KeyboardInterrupt), ThreadPoolExecutor(len(opened)) as pool:
                list(pool.map(lambda each: _record(each[0], _read(each[1])), opened))
        return save_watch(folder, blank, servers, complete=True)


async def _open_all(options: WatchOptions) -> list[Opened]:
    with waiting("asking the servers what they are"):
        seen = await asyncio.gather(*map(look_at, options.servers))
        opening = (asyncio.to_thread(_open, *each, options.slo) for each in seen)
        return list(await asyncio.gather(*opening))


def _open(engine: Engine, silence: str | None, slo: Slo | None) -> Opened:
    """Take the first scrape. `silence` is why the server did not describe itself."""
    client = engine.client
    target = SamplingTarget(
        pid=None,
        url=client.url + client.query,
        headers=client.request_headers(),
        dialects=dialects(),
        run_pid=os.getpid(),
    )
    source = ServerSource(target, traffic=True)
    try:
        first = source.scrape()
    except UnavailableError as error:
        raise UsageError(_cannot_watch(engine, silence, str(error))) from None
    kinds = adapters()
    kind = max(kinds, key=lambda kind: len(kinds[kind].dialect.names & first.series.keys()))
    if silence:  # vLLM, for one, wants a key for everything but /metrics.
        engine.note(f"Its model and its limits are unknown. {silence}")
    record, named = engine.record, next(iter(sorted(source.models)), None)
    record = replace(
        record,
        kind=kind,
        model=private(record.served_as or named or "") or None,
        served_as=record.served_as and private(record.served_as),
        served_from=record.served_from and private(record.served_from),
    )
    tracker = Tracker(kinds[kind].dialect, first, slo)
    return Server(record, engine.identity.context, tracker, set(source.models)), source


def _cannot_watch(engine: Engine, silence: str | None, cause: str) -> str:
    if silence:
        return silence
    if "HTTP 401" in cause or "HTTP 403" in cause:
        advice = key_advice(engine.client)
    elif not (advice := engine.adapter.dialect.how_to_enable):
        ways = " ".join(filter(None, (dialect.how_to_enable for dialect in dialects())))
        advice = (
            f"watch needs the /metrics of vLLM, SGLang, llama.cpp or ref. {ways} "
            "`tokendyno bench` can measure a server that has none."
        )
    return f"{engine.spec.label} cannot be watched: {cause} {advice}"


async def _follow(
    opened: Sequence[Opened],
    options: WatchOptions,
    save: Callable[[Sequence[Server]], object],
    show: Onlooker,
) -> None:
    loop, servers = asyncio.get_running_loop(), [server for server, _ in opened]
    loop.set_default_executor(ThreadPoolExecutor(len(servers)))  # A slow server delays no other.
    end = loop.time() + options.duration_s
    async with asyncio.TaskGroup() as group:
        scraping = [group.create_task(_scrape(*each, options.interval_s, end)) for each in opened]
        saved = -math.inf
        while not all(task.done() for task in scraping):
            if loop.time() - saved >= SAVE_EVERY_S:
                save(servers)
                saved = loop.time()
            for server in servers:
                show(server.record.label, server.tracker.now(), _trouble(server.tracker))
            await asyncio.wait(scraping, timeout=SHOW_EVERY_S)


async def _scrape(server: Server, source: ServerSource, interval_s: float, end: float) -> None:
    clock = asyncio.get_running_loop().time
    began = clock()
    while began < end:
        due = min(began + max(interval_s, source.period_s), end)
        await asyncio.sleep(due - clock())
        began = max(clock(), due)
        _record(server, await asyncio.to_thread(_read, source))
        server.models.update(source.models)


def _read(source: ServerSource) -> ServerSample | str:
    """Return a scrape, or why it failed."""
    try:
        return source.scrape()
    except UnavailableError as error:
        return str(error)


def _record(server: Server, read: ServerSample | str) -> None:
    if isinstance(read, str):
        server.tracker.miss(time.monotonic_ns(), read)
    else:
        server.tracker.take(read)


def _trouble(tracker: Tracker) -> str | None:
    if tracker.is_balanced:
        return "Several replicas answer at this URL. Give each replica's own URL."
    return None if tracker.is_answering else tracker.failure


def save_watch(
    folder: Path, blank: Results, servers: Sequence[Server], complete: bool = False
) -> Results:
    """Write results.json and workload.toml, as they would be if the watch ended now."""
    watches, watched = [], []
    for server in servers:
        tracker, record = server.tracker.settled(), server.record
        watches.append(summarise(tracker, record, server.models))
        watched.append(Watched(tracker.whole, record.model, server.context, watches[-1].balanced))
    derived, text = derive(watched) or (None, "")
    results = replace(
        blank,
        complete=complete,
        environment=replace(blank.environment, engines=tuple(each.record for each in servers)),
        watch=tuple(watches),
        derived_workload=derived,
    )
    save_results(folder, results)
    if text:
        write_atomically(folder / WORKLOAD, text.encode())
    return results
