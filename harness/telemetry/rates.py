"""Measures and caches this machine's memory bandwidth and matrix multiplication rate."""

import hashlib
import importlib.util
import os
import platform
import subprocess
from pathlib import Path

import msgspec

from harness.devices.cgroup import core_count
from harness.devices.host import module_command, usable_cores
from harness.devices.nvidia import NVML_ORDER, gpus
from harness.paths import cache_dir
from harness.precision import BYTES_PER_VALUE
from harness.results.folder import write_atomically
from harness.results.telemetry import DeviceRates
from tokendyno_errors import UsageError, install_command

TIMEOUT_S = 180
RECIPE = 2  # Raise it when the probe measures more, so that it runs again.


class RatesError(UsageError):
    """The rates could not be measured. The message says why, and the run goes on without them."""


class _Reply(msgspec.Struct):
    rates: DeviceRates
    undisturbed: bool


def device_rates(dtype: str) -> DeviceRates:
    """Return the rates of the first GPU, or else the CPU. Call it while the device is idle."""
    if rates := cached_rates(dtype):
        return rates
    if dtype not in BYTES_PER_VALUE:
        raise RatesError(f"There are no ceilings: the matrix rate in {dtype} is not measured.")
    if importlib.util.find_spec("torch") is None:
        raise RatesError(f"There are no ceilings without torch: {install_command('engine')}")
    reply = _probe(dtype)
    if reply.undisturbed:  # Else a ceiling that is too low would outlast what disturbed it.
        write_atomically(_cache_file(dtype), msgspec.json.encode(reply.rates))
    return reply.rates


def cached_rates(dtype: str) -> DeviceRates | None:
    try:
        return msgspec.json.decode(_cache_file(dtype).read_bytes(), type=DeviceRates)
    except (OSError, msgspec.DecodeError):
        return None


def _probe(dtype: str) -> _Reply:
    command = module_command("harness.telemetry.rates_probe")
    environment = NVML_ORDER | os.environ
    try:
        done = subprocess.run(
            [*command, dtype], env=environment, capture_output=True, text=True, timeout=TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RatesError(f"There are no ceilings: measuring the device failed. {error}") from None
    try:
        return msgspec.json.decode(done.stdout.splitlines()[-1], type=_Reply)
    except (IndexError, msgspec.DecodeError):
        cause = (done.stderr.strip().splitlines() or [f"Exit code {done.returncode}."])[-1]
        raise RatesError(f"There are no ceilings: measuring the device failed. {cause}") from None


def _cache_file(dtype: str) -> Path:
    """Return a cache path that is specific to the device, the cores and the torch build."""
    cpu = [platform.node(), str(usable_cores()), str(core_count())]
    devices = [gpu.uuid for gpu in gpus()[:1]] or cpu
    torch = importlib.util.find_spec("torch")
    identity = repr([RECIPE, devices, dtype, torch and torch.origin]).encode()
    return cache_dir() / f"rates-{hashlib.sha256(identity).hexdigest()[:16]}.json"
