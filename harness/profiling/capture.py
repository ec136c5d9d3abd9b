"""Profiles a bounded window of steady load, and saves the trace in the run folder."""

import asyncio
import contextlib
import gzip
import re
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from harness.devices.nvidia import gpus
from harness.engines.client import Client
from harness.engines.engine import Engine
from harness.engines.registry import adapter_of, adapters
from harness.engines.spec import EngineSpec
from harness.load.pool import Pool
from harness.load.records import Records
from harness.load.run import run_load
from harness.load.spec import MAX_REQUESTS, Load
from harness.load.target import Target
from harness.metrics.waves import mean_running
from harness.profiling.cupti import (
    built_library,
    injection_environment,
    recorded_window_ns,
    write_trace,
)
from harness.profiling.spans import TOKENS_KEY
from harness.profiling.trace_summary import summarise_trace
from harness.progress import Progress
from harness.results.profile import Profile
from harness.results.run import Point
from tokendyno_errors import ProfileError
from workloads.workload import Workload

TRACES = "traces"
GPU_WINDOW_S = 1.0  # A fast engine launches some 300,000 kernels in that time.
CPU_WINDOW_S = 3.0
LONGEST_LOAD_S = 900.0
SETTLED_CHUNKS = 16  # Per stream. By then the first burst of prompts is over.
ROUTE_TIMEOUT_S = 600.0  # Writing a trace out can take a minute.
START_TIMEOUT_S = 30.0
FILE_TIMEOUT_S = 60.0
POLL_S = 0.02


class Recording(Struct, frozen=True):
    traces: list[Path]  # One for each rank.
    # The tokens that reached the client between these times are the trace's.
    began_ns: int
    ended_ns: int


class RouteRecorder:
    """Records through the /start_profile and /stop_profile routes, as in vLLM and `ref`."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._folder = client, folder
        self._earlier: set[Path] = set()
        self._began_ns = 0

    async def start(self) -> None:
        self._earlier = set(self._traces())
        await self._post("/start_profile")
        self._began_ns = time.monotonic_ns()

    async def stop(self) -> Recording:
        await self._post("/stop_profile")
        ended_ns = time.monotonic_ns()  # The engine took no step while it wrote the trace.
        if not await _wait_until(lambda: bool(self._traces()), FILE_TIMEOUT_S / 10):
            raise ProfileError(
                "The engine wrote no trace, and its log may say why. If it runs in a container or "
                f"has profiler settings of its own, it must still write to {self._folder}."
            )
        return Recording(self._traces(), self._began_ns, ended_ns)

    async def _post(self, route: str) -> None:
        reply = await self._client.post(route, timeout_s=ROUTE_TIMEOUT_S)
        if not reply.ok:
            raise ProfileError(f"POST {route} failed: {reply}")

    def _traces(self) -> list[Path]:
        """List the new traces, except that of vLLM's front end, which has no kernels."""
        found = {*self._folder.glob("*.pt.trace.json"), *self._folder.glob("*.pt.trace.json.gz")}
        return sorted(path for path in found - self._earlier if "async_llm" not in path.name)


class CuptiRecorder:
    """Records through our CUPTI library, using the files that cupti_trace.c describes."""

    def __init__(self, folder: Path, device_name: str | None) -> None:
        self._folder, self._device_name = folder, device_name
        self._switch_file = folder / "record"

    async def start(self) -> None:
        for stale in (*self._files("started"), *self._files("records")):
            stale.unlink()
        self._switch_file.touch()
        try:
            if not await _wait_until(lambda: bool(self._files("started")), START_TIMEOUT_S):
                raise ProfileError(
                    "No process of the engine loaded our CUPTI library. It must be a CUDA build "
                    "that runs on this machine, outside any container."
                )
        except BaseException:
            self._switch_file.unlink()
            raise

    async def stop(self) -> Recording:
        self._switch_file.unlink()
        if not await _wait_until(lambda: not self._files("partial"), FILE_TIMEOUT_S):
            raise ProfileError("The engine ended or hung while CUPTI handed over its records.")
        files, trace = self._files("records"), self._folder / "cupti.json.gz"
        window_ns = await asyncio.to_thread(recorded_window_ns, files)
        await asyncio.to_thread(write_trace, files, trace, self._device_name)
        return Recording([trace], *window_ns)

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self._folder.glob(f"*.{suffix}"))


Recorder = RouteRecorder | CuptiRecorder


async def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(POLL_S)
    return True


def default_streams() -> int:
    """Choose one concurrency to profile, because each load costs a trace per engine."""
    return 64 if gpus() else 4


def profiler_environment(kind: str, profile_dir: Path) -> dict[str, str]:
    """Return the variables that profiling needs. If CUPTI is missing, `capture` reports it."""
    if not adapter_of(kind).has_profile_routes and gpus():
        with contextlib.suppress(ProfileError):
            return injection_environment(profile_dir)
    return {}


async def capture(
    engine: Engine,
    target: Target,
    workload: Workload,
    load: Load,
    nonce: str,
    *,
    profile_dir: Path,
    run_folder: Path,
    pool: Pool | None = None,
    window_s: float | None = None,
) -> Profile:
    label, point = engine.spec.label, Point(workload.name, load.concurrency, load.rate)
    on_gpu = bool(gpus()) and not re.search(r"--device[= ]cpu", " ".join(engine.record.command))
    window_s = window_s or (GPU_WINDOW_S if on_gpu else CPU_WINDOW_S)
    try:
        recorder = _recorder(engine, profile_dir)
        recording, records = await _record(
            recorder, window_s, target, workload, load, nonce, profile_dir / "load", pool
        )
        summary = await asyncio.to_thread(
            summarise_trace, recording.traces[0], operators=not on_gpu
        )
        # vLLM labels each step in the trace, which no delay in its front end can blur.
        tokens = summary.output_tokens or _tokens_between(records, recording)
        folder = run_folder / TRACES / _file_name(re.sub("[ ·/]+", "-", str(point)))
        trace = await asyncio.to_thread(_save_traces, recording.traces, folder, label, tokens)
    except ProfileError as error:
        raise ProfileError(f"There is no profile of {label} at {point}. {error}") from None
    return Profile(
        engine=label,
        workload=workload.name,
        concurrency=load.concurrency,
        rate=load.rate,
        trace=str(trace.relative_to(run_folder)),
        output_tokens=tokens,
        batch=mean_running(records, recording.began_ns, recording.ended_ns),
        summary=replace(summary, output_tokens=tokens),
    )


def why_unprofilable(spec: EngineSpec) -> str | None:
    """Say why an engine cannot be profiled here, without starting it, or return None if it can."""
    if spec.url:
        return (
            "Only an engine that tokendyno starts can be profiled. For a running vLLM, POST "
            "/start_profile and /stop_profile under load, and give its file to `tokendyno trace`."
        )
    if spec.kind not in adapters() or adapter_of(spec.kind).has_profile_routes:
        return None
    if not gpus():
        return "It is profiled through CUPTI, which needs an NVIDIA GPU."
    try:
        built_library()
    except ProfileError as error:
        return str(error)
    return None


def refuse_unprofilable(specs: Sequence[EngineSpec]) -> None:
    for spec in specs:
        if why := why_unprofilable(spec):
            raise ProfileError(f"{spec.label} cannot be profiled here. {why}")


def _recorder(engine: Engine, folder: Path) -> Recorder:
    refuse_unprofilable([engine.spec])
    if adapter_of(engine.spec.kind).has_profile_routes:
        return RouteRecorder(engine.client, folder)
    return CuptiRecorder(folder, gpus()[0].name)


class _Settling:
    """Watches a load until it is steady: a request has ended, or all are streaming."""

    def __init__(self, load: Load) -> None:
        self.over = asyncio.Event()
        self.failed = False
        self._wanted = SETTLED_CHUNKS * load.concurrency if load.concurrency else float("inf")
        self._chunks = 0.0
        self._seen_at: float | None = None

    def see(self, progress: Progress) -> None:
        now = time.monotonic()
        self._chunks += (progress.output_tokens_per_s or 0.0) * (now - (self._seen_at or now))
        self._seen_at = now
        settled = progress.ttft_ms is not None or self._chunks >= self._wanted
        if not self.over.is_set() and (settled or progress.errors):
            self.failed = not settled
            self.over.set()


async def _record(
    recorder: Recorder,
    window_s: float,
    target: Target,
    workload: Workload,
    load: Load,
    nonce: str,
    folder: Path,
    pool: Pool | None,
) -> tuple[Recording, Records]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    duration_s = min(LONGEST_LOAD_S, MAX_REQUESTS / 100 / (load.rate or 1))
    lasting = replace(load, requests=None, duration_s=duration_s)
    settling, enough = _Settling(load), asyncio.Event()
    sending = asyncio.create_task(
        run_load(target, workload, lasting, nonce, folder, settling.see, pool, enough)
    )
    sending.add_done_callback(lambda _: settling.over.set())
    try:
        await settling.over.wait()
        if settling.failed or sending.done():
            enough.set()
            causes = "; ".join((await sending).header.samples.values()) or "No tokens came."
            raise ProfileError(f"The load did not settle. {causes}")
        await recorder.start()
        await asyncio.sleep(window_s)
        # Sending goes on until the window has closed, and not for as long as stopping takes.
        asyncio.get_running_loop().call_later(0.2, enough.set)
        return await recorder.stop(), await sending
    finally:
        sending.cancel()
        await asyncio.wait([sending])


def _tokens_between(records: Records, recording: Recording) -> int | None:
    total = 0
    for chunks in records.chunk_blocks():
        times_ns = chunks["time_ns"]
        inside = (times_ns >= recording.began_ns) & (times_ns <= recording.ended_ns)
        total += int(chunks["tokens"][inside].sum())
    return total or None


def _save_traces(traces: list[Path], folder: Path, label: str, tokens: int | None) -> Path:
    """Save traces under the names that torch-tb-profiler expects, and return rank 0's path."""
    folder.mkdir(parents=True, exist_ok=True)
    workers = [_file_name(label) + (f"-rank{rank}" if rank else "") for rank in range(len(traces))]
    paths = [folder / f"{worker}.0.pt.trace.json.gz" for worker in workers]
    for trace, path in zip(traces, paths, strict=True):
        _copy_with_tokens(trace, path, tokens)
        trace.unlink()
    return paths[0]


def _copy_with_tokens(source: Path, path: Path, tokens: int | None) -> None:
    """Copy a trace and add the token count, so that `tokendyno trace` can give times per token."""
    opener = gzip.open if source.suffix == ".gz" else open
    with opener(source, "rb") as original, gzip.open(path, "wb", compresslevel=2) as copy:
        head = original.read(4096).lstrip()
        if tokens and head.startswith(b"{"):
            head = f'{{"{TOKENS_KEY}": {tokens},'.encode() + head[1:]
        copy.write(head)
        shutil.copyfileobj(original, copy)


def _file_name(text: str) -> str:
    """Make a safe file name. A name that had to change gets a checksum, to keep it unique."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-")[:80]
    return safe if safe == text else f"{safe}-{zlib.crc32(text.encode(errors='replace')):08x}"
