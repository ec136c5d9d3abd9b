"""The memory and cores that this process may use. A container's limits are below its host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

ROOT = Path("/")
# The limit, the usage, and the key in memory.stat for cached files that the kernel can drop.
MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # cgroup v1
)
CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # A quota, then its period.


def host_memory(root: Path = ROOT) -> tuple[int, int]:
    """Give the bytes that this process may have in all, and those that are still free."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for group in _groups(root, "memory"):
        for limit_file, usage_file, droppable in MEMORY_FILES:
            with suppress(OSError, ValueError):  # A group without a limit says "max".
                limit, used = (int((group / name).read_text()) for name in (limit_file, usage_file))
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                used -= int(stats.get(droppable, 0))
                total, free = min(total, limit), min(free, max(0, limit - used))
    return total, free


def limit_threads(root: Path = ROOT) -> None:
    """Keep torch within the CPU quota. More threads would use it up early and then all wait."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    for group in _groups(root, "cpu"):
        for names in CPU_FILES:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if 0 < (cores := math.ceil(quota / period)) < torch.get_num_threads():
                    torch.set_num_threads(cores)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Give the folders of this process's cgroup and of its ancestors, whose limits apply too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path[1:])
                yield from (mount / each for each in (own, *own.parents))
