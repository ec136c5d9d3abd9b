"""Checks this machine's devices and engines, and how much load its client can generate."""

import asyncio
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

from harness.devices.cgroup import host_memory
from harness.devices.host import binary_size
from harness.devices.nvidia import driver_version, gpus
from harness.engines.engine import StartError, start
from harness.engines.limits import Limits
from harness.engines.registry import adapter_of, broken_plugins, startable_kinds
from harness.engines.spec import EngineSpec
from harness.environment import describe
from harness.load.selftest import client_capacity
from harness.paths import cache_dir
from harness.profiling.cupti import find_cupti
from harness.results.doctor import Check, Checkup, State
from tokendyno_errors import UsageError, install_command
from tokendyno_waits import waiting

EXTRAS = {
    "flash-attn-4": ("flash", "ref --attention flash"),
    "ray": ("ray", "load from several machines"),
    "torch-tb-profiler": ("tensorboard", "traces in TensorBoard"),
}


async def checkup() -> Checkup:
    with waiting("measuring how much load the client can offer"):
        client = await _client()  # First, while nothing else of ours takes the CPU.
    with waiting("trying each engine that is installed"):
        engines = await asyncio.gather(*map(_engine, startable_kinds()))
    broken = [
        Check(kind, State.MISSING, "its plug-in is broken", why)
        for kind, why in broken_plugins().items()
    ]
    return Checkup(
        machine=(*_host(), *_gpus(), _cache(), client),
        engines=(*engines, *broken),
        extras=(*map(_extra, EXTRAS), *([_cupti()] if gpus() else [])),
    )


def _host() -> list[Check]:
    host, memory = describe((), None, None), host_memory()
    software = "{tokendyno}, on Python {python} and {os}".format_map(host.versions)
    return [
        Check("tokendyno", State.FOUND, software),
        Check("CPU", State.FOUND, f"{host.cpu}, {host.cpu_count} cores"),
        Check("Memory", State.FOUND, _free_of(memory.free_bytes, memory.total_bytes)),
    ]


def _gpus() -> list[Check]:
    checks = [
        Check(
            f"GPU {gpu.index}",
            State.FOUND,
            f"{gpu.name}, {_free_of(gpu.free_bytes, gpu.total_bytes)}, driver {driver_version()}",
        )
        for gpu in gpus()
    ]
    advice = "Engines will run on the CPU. If there is a GPU, check nvidia-smi."
    return checks or [Check("GPU", State.MISSING, "no NVIDIA GPU is visible", advice)]


def _cache() -> Check:
    try:
        folder = cache_dir()
    except UsageError as error:
        return Check("Cache", State.MISSING, "cannot be written", str(error))
    used = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    free = shutil.disk_usage(folder).free
    return Check(
        "Cache", State.FOUND, f"{folder}: {binary_size(used)} used, {binary_size(free)} free"
    )


async def _client() -> Check:
    try:
        capacity = await client_capacity()
    except UsageError as error:
        return Check("Load client", State.MISSING, "does not work", str(error))
    rate = round(capacity.tokens_per_s, -3)
    workers = "1 worker" if capacity.workers == 1 else f"{capacity.workers} workers"
    cost = f"{capacity.cpu_us_per_token:.0f} µs of CPU per token"
    return Check("Load client", State.FOUND, f"about {rate:,.0f} tok/s on {workers}, at {cost}")


async def _engine(kind: str) -> Check:
    adapter = adapter_of(kind)
    if not adapter.installed():
        return Check(kind, State.MISSING, "not found", adapter.how_to_install)
    return await asyncio.to_thread(adapter.examine, kind) or await _trial(kind)


async def _trial(kind: str) -> Check:
    """Start an engine on a tiny model, to find its version and any weakness of its build."""
    program = shutil.which(adapter_of(kind).program[0])
    limits = Limits(model="synthetic:tiny", dtype="float16", slots=1)
    with tempfile.TemporaryDirectory() as folder:
        try:
            engine = await start(EngineSpec(kind=kind), limits, Path(folder, "log"))
        except StartError as error:
            return Check(kind, State.WEAK, f"{program} does not start", str(error))
        await engine.stop()
    record = engine.record
    state = State.WEAK if record.handicaps else State.FOUND
    detail = f"{record.version or 'unknown version'}, at {program}"
    return Check(kind, state, detail, " ".join(record.handicaps))


def _extra(package: str) -> Check:
    extra, purpose = EXTRAS[package]
    if found := next(iter(metadata.distributions(name=package)), None):
        return Check(package, State.FOUND, found.version)
    advice = f"For {purpose}: {install_command(extra)}"
    return Check(package, State.MISSING, "not installed", advice)


def _cupti() -> Check:
    if cupti := next(find_cupti(), None):
        return Check("CUPTI", State.FOUND, str(cupti.library))
    advice = "To profile llama.cpp: pip install nvidia-cuda-cupti nvidia-cuda-runtime."
    return Check("CUPTI", State.MISSING, "not found", advice)


def _free_of(free_bytes: int | None, total_bytes: int | None) -> str:
    if free_bytes is None or total_bytes is None:
        return "memory unknown"
    return f"{binary_size(free_bytes)} free of {binary_size(total_bytes)}"
