"""Records the machine and the software versions that a run uses."""

import platform
import re
import secrets
import shutil
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from harness import CHECKOUT, __version__
from harness.devices.cgroup import core_count
from harness.devices.nvidia import driver_version, gpus
from harness.keys import argument_without_keys
from harness.paths import private
from harness.results.run import Environment

PACKAGES = ("torch", "triton", "flash-attn-4", "aiohttp")
DIRTY = "-dirty"


def describe(command: Sequence[str], model: str | None, dtype: str | None) -> Environment:
    return Environment(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=tuple(private(argument_without_keys(word)) for word in command),
        nonce=secrets.token_hex(8),
        model=model and private(model),
        dtype=dtype,
        cpu=_cpu_name(),
        cpu_count=core_count(),
        gpus=tuple(gpu.name for gpu in gpus()),
        versions=_versions(),
    )


def commit_of(checkout: Path) -> str:
    """Name a git checkout's commit, ending in DIRTY if it has changes. It is empty elsewhere."""
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return ""
    command = ["git", "describe", "--always", f"--dirty={DIRTY}", "--abbrev=12", "--exclude=*"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip()


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.M)
    return found[1].strip() if found else platform.processor() or platform.machine()


def _versions() -> dict[str, str]:
    versions = {
        "tokendyno": __version__,
        "python": platform.python_version(),
        "os": f"{platform.system()} {platform.release()}",
    }
    if commit := commit_of(CHECKOUT):
        versions["commit"] = commit
    if driver := driver_version():
        versions["nvidia-driver"] = driver
    for package in PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    return versions
