"""Lists the NVIDIA GPUs that a program started from here would see."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import pynvml
from msgspec import Struct

# CUDA puts the fastest card first unless it is told this. NVML always counts along the bus.
NVML_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class Gpu(Struct, frozen=True, kw_only=True):
    index: int  # NVML's, as nvidia-smi shows it. A MIG instance has its card's.
    name: str
    uuid: str
    total_bytes: int | None  # None: NVML will not say.
    free_bytes: int | None
    capability: tuple[int, int] | None = None  # CUDA's compute capability.
    instances: "tuple[Gpu, ...]" = ()  # Of a card that MIG has divided.

    @property
    def lacks_bfloat16(self) -> bool:
        return self.capability is not None and self.capability < (8, 0)


def gpus(environment: Mapping[str, str] = os.environ) -> list[Gpu]:
    """Return the visible GPUs in the order that engines see them, or none without a driver."""
    return visible(installed_gpus(), environment.get("CUDA_VISIBLE_DEVICES"))


def within_reach(installed: list[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that a running program with this environment may be using.

    Without NVML_ORDER, a number in CUDA_VISIBLE_DEVICES may refer to any card.
    """
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    chosen = visible(installed, setting)
    is_ordered = NVML_ORDER.items() <= environment.items()
    are_alike = len({gpu.name for gpu in installed}) == 1
    by_number = any(entry.strip().isdigit() for entry in (setting or "").split(","))
    return installed if chosen and by_number and not (is_ordered or are_alike) else chosen


def installed_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    found = []
    with contextlib.suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # A container counts some it cannot open.
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                found.append(_describe(handle, index, tuple(_instances(handle, index))))
    pynvml.nvmlShutdown()
    return found


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        version = str(pynvml.nvmlSystemGetDriverVersion())
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    return version


def visible(installed: list[Gpu], setting: str | None) -> list[Gpu]:
    """Read CUDA_VISIBLE_DEVICES as CUDA does: the list ends at the first entry that is no GPU."""
    if setting is None:
        return [_usable(gpu) for gpu in installed]
    chosen: list[Gpu] = []
    for entry in setting.split(","):
        matches = _named(installed, entry.strip())
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _named(installed: list[Gpu], entry: str) -> list[Gpu]:
    if entry.startswith("MIG-GPU-"):  # Older drivers name the card, and then the instance's ids.
        entry = entry.removeprefix("MIG-").partition("/")[0]
    if entry.startswith("MIG-"):
        instances = [instance for gpu in installed for instance in gpu.instances]
        # NVML may not let us list them, and the instance is no less there.
        return (
            [each for each in instances if each.uuid.startswith(entry)]
            if instances
            else installed[:1]
        )
    return [
        _usable(gpu)
        for gpu in installed
        if entry == str(gpu.index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
    ]


def _usable(gpu: Gpu) -> Gpu:
    """Return what CUDA gives a program: the card, or its first MIG instance."""
    return gpu.instances[0] if gpu.instances else gpu


def _instances(handle: Any, index: int) -> Iterator[Gpu]:
    try:
        slots = pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)
    except pynvml.NVMLError:
        return
    for slot in range(slots):
        with contextlib.suppress(pynvml.NVMLError):  # The slot is empty.
            yield _describe(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot), index)


def _describe(handle: Any, index: int, instances: tuple[Gpu, ...] = ()) -> Gpu:
    total_bytes, free_bytes = _memory_bytes(handle)
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        capability=_capability(handle),
        instances=instances,
    )


def _capability(handle: Any) -> tuple[int, int] | None:
    try:
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError:
        return None
    return major, minor


def _memory_bytes(handle: Any) -> tuple[int | None, int | None]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            return None, None
        host = psutil.virtual_memory()  # It has no memory of its own, as a GB10 has none.
        return host.total, host.available
    return memory.total, memory.free
