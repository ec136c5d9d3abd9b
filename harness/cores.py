"""The cores that this process may run on, which taskset or a container can make fewer than all."""

import os


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
