"""Samples the CPU and memory of the engine's processes, and the CPU use of other programs."""

import contextlib
import ipaddress
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from harness.devices.cgroup import cpu_quota
from harness.devices.host import usable_cores
from harness.engines.process import family
from harness.telemetry.rows import (
    HostSample,
    ProcessSample,
    Profiler,
    Row,
    SamplingTarget,
    UnavailableError,
)

NOT_LOCAL = "The server is not a process that we can see on this machine."
VLLM_CORES = ("VLLM::EngineCor", "VLLM::Worker", "VLLM::DPCoord")  # Linux keeps 15 characters.
PROFILERS = ("nsys", "nsys-launcher", "ncu", "nvprof", "py-spy", "rocprof", "rocprofv3")
LIBRARY_STEM = "libtokendyno_cupti"  # Of the library that `tokendyno profile` injects.
PERIOD_S = 1.0  # CPU time is a counter, so closer samples would add nothing but their cost.


def engine_processes(pid: int | None, url: str) -> list[psutil.Process]:
    """Return the engine's process tree, or nothing for a server on another machine."""
    pid = pid or _local_listener(url)
    return family(pid) if pid else []


def environment_of(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except (psutil.Error, OSError):
        return {}


class ProcessSource:
    period_s = PERIOD_S

    def __init__(self, target: SamplingTarget, engine: list[psutil.Process]) -> None:
        if not engine:
            raise UnavailableError(NOT_LOCAL)
        self._names = {process: _name(process) for process in engine}
        self._front_ends = _front_ends(self._names, _port(target.url))
        self._baselines: dict[int, dict[int, float]] = {}

    def first(self) -> Iterator[Row]:
        if profiler := _attached_profiler(self._names):
            yield Profiler(name=profiler)
        yield from self.sample()

    def sample(self) -> Iterator[Row]:
        for process in self._names:
            with contextlib.suppress(psutil.Error, OSError):
                yield self._read(process)

    last = sample

    def _read(self, process: psutil.Process) -> ProcessSample:
        times = process.cpu_times()
        threads = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
        baseline = self._baselines.setdefault(process.pid, threads)
        used = {id_: round(total - baseline.get(id_, 0.0), 3) for id_, total in threads.items()}
        return ProcessSample(
            time_ns=time.monotonic_ns(),
            pid=process.pid,
            name=self._names[process],
            front_end=process in self._front_ends,
            memory_bytes=process.memory_info().rss,
            cpu_s=round(times.user + times.system, 3),
            thread_cpu_s={id_: seconds for id_, seconds in used.items() if seconds > 0},
        )


class HostSource:
    period_s = 2 * PERIOD_S

    def __init__(self, target: SamplingTarget, engine: list[psutil.Process]) -> None:
        if not engine and _is_loopback(target.url):
            raise UnavailableError("The server's processes cannot be told from other programs'.")
        self._run_pid, self._engine = target.run_pid, engine

    def sample(self) -> Iterator[Row]:
        every_core = psutil.cpu_times(percpu=True)
        allowed = usable_cores()
        cores = [times for index, times in enumerate(every_core) if index in allowed] or every_core
        if not any(map(sum, cores)):
            raise UnavailableError("This kernel does not count the machine's CPU time.")
        kinds = ("user", "nice", "system", "steal")
        quota = cpu_quota()
        yield HostSample(
            time_ns=time.monotonic_ns(),
            cores=len(cores),
            busy_s=round(sum(getattr(times, kind, 0.0) for times in cores for kind in kinds), 3),
            own_s=round(cpu_seconds({*family(self._run_pid), *self._engine}), 3),
            quota_cores=quota.cores if quota else None,
            periods=quota.periods if quota else None,
            throttled_periods=quota.throttled_periods if quota else None,
        )

    first = last = sample


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Return the CPU time of these processes, including their children that have ended."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _name(process: psutil.Process) -> str:
    try:
        return process.name()
    except psutil.Error:
        return str(process.pid)


def _front_ends(names: dict[psutil.Process, str], port: int) -> set[psutil.Process]:
    """Return the API processes: those that listen on the port, except vLLM's engine cores."""
    cores = {process for process, name in names.items() if name.startswith(VLLM_CORES)}
    listeners = {process for process in names if _listens(process, port)} - cores
    if listeners:
        return listeners
    return set(names) - cores if cores else {next(iter(names))}


def _listens(process: psutil.Process, port: int) -> bool:
    try:
        sockets = process.net_connections("tcp")
    except (psutil.Error, OSError):
        return False
    return any(each.status == psutil.CONN_LISTEN and each.laddr[1] == port for each in sockets)


def _attached_profiler(names: dict[psutil.Process, str]) -> str | None:
    for process, name in names.items():
        if name in PROFILERS:
            return name
        # Our own library does nothing until it is told to start.
        injected = Path(environment_of(process).get("CUDA_INJECTION64_PATH", "")).name
        if injected and injected != "none" and not injected.startswith(LIBRARY_STEM):
            return injected
    return None


def _port(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _local_listener(url: str) -> int | None:
    """Return the pid that listens on a local URL, or the parent if several share it."""
    if not _is_loopback(url):
        return None
    try:
        sockets = psutil.net_connections("tcp")
    except (psutil.Error, OSError):
        return None
    port = _port(url)
    listening = (each for each in sockets if each.status == psutil.CONN_LISTEN)
    pid = next((each.pid for each in listening if each.laddr and each.laddr[1] == port), None)
    with contextlib.suppress(psutil.Error):
        while pid and (parent := psutil.Process(pid).parent()) and _listens(parent, port):
            pid = parent.pid
    return pid
