"""Reports the host's cores and memory, and sets up the harness's child processes."""

import os
import platform
import re
import resource
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from harness import CHECKOUT

MIB, GIB = 1 << 20, 1 << 30
WANTED_FILES = 1 << 18
# The files under /dev through which other makers' accelerators are reached.
ACCELERATORS = {
    "kfd": "an AMD GPU",
    "accel*": "a TPU, a Gaudi or an NPU",
    "neuron[0-9]*": "an AWS Neuron device",
    "davinci[0-9]*": "an Ascend NPU",
}
INTEL_GPU_DRIVERS = ("xe", "i915")


def usable_cores() -> set[int]:
    """Return the cores that this process may use, which taskset or a container can limit."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def other_accelerator(root: Path = Path("/")) -> str | None:
    """Name an accelerator that is not NVIDIA's, which an engine may use and we cannot measure."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "an Apple GPU"
    for node in root.glob("dev/dri/renderD*"):
        driver = root / "sys/class/drm" / node.name / "device/driver"
        if driver.resolve().name in INTEL_GPU_DRIVERS and shutil.which("sycl-ls"):
            return "an Intel GPU"  # Most laptops have one, but only oneAPI computes on it.
    return next(
        (name for file, name in ACCELERATORS.items() if any(root.glob(f"dev/{file}"))), None
    )


def cpu_has_avx() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and re.search(r"\bavx\b", info.read_text()) is not None


def binary_size(size_bytes: int) -> str:
    """Format a size in MiB or GiB, the units that engines and drivers use."""
    return f"{size_bytes / GIB:,.1f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:,.1f} MiB"


def allow_many_sockets() -> None:
    """Raise the limit on open files, which usually allows only about 1,000 streams."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_FILES)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))


def module_command(module: str) -> list[str]:
    """Return a command that runs a module's `main`, even if tokendyno is not installed."""
    # -P keeps the working directory off the path: a harness/ there is not ours.
    start = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-P", "-c", start, str(CHECKOUT)]
