"""Reads a container's limits on CPU and memory, which are below its host's."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.devices.host import usable_cores

ROOT = Path("/")
# The limit, the usage, and the key in memory.stat for cached files that the kernel can drop.
MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # Then the period.


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


class CpuQuota(NamedTuple):
    cores: float
    periods: int  # In which the group had work, since it was made.
    throttled_periods: int  # In which it used up its quota, and was stopped.


def host_memory(root: Path = ROOT) -> Memory:
    host = psutil.virtual_memory()
    total, free = host.total, host.available
    for group in _groups(root, "memory"):
        for limit_file, usage_file, droppable in MEMORY_FILES:
            with suppress(OSError, ValueError):  # A group without a limit says "max".
                limit, used = (int((group / name).read_text()) for name in (limit_file, usage_file))
                used -= _counters(group / "memory.stat").get(droppable, 0)
                total, free = min(total, limit), min(free, max(limit - used, 0))
    return Memory(total, free)


def cpu_quota(root: Path = ROOT) -> CpuQuota | None:
    """Return the tightest quota on this process, or None if it has none."""
    found = []
    for group in _groups(root, "cpu"):
        for names in QUOTA_FILES:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                counts = _counters(group / "cpu.stat")
                if quota > 0:
                    periods = counts.get("nr_periods", 0), counts.get("nr_throttled", 0)
                    found.append(CpuQuota(quota / period, *periods))
    return min(found, default=None)


def core_count(root: Path = ROOT) -> int:
    """Count the cores that this process can keep busy, within its affinity and its quota."""
    cores, quota = len(usable_cores()), cpu_quota(root)
    return min(cores, math.ceil(quota.cores)) if quota else cores


def _counters(path: Path) -> dict[str, int]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {name: int(count) for name, count in map(str.split, lines)}


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, whose limits apply too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path[1:])
                yield from (mount / each for each in (own, *own.parents))
