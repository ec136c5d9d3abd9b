"""Stores a trace's timed events in compact columns, and removes those with impossible times."""

import math
from array import array
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
Ids = NDArray[np.int32]
Mask = NDArray[np.bool_]

LONGEST_US = 600e6  # No kernel or operator lasts this long, and no profile is silent for it.
LONG_KERNEL_US = 100e3  # Beyond any overlap that dependent launch or a graph's branches give.


@dataclass(frozen=True)
class Spans:
    start_us: Times
    time_us: Times
    name: Ids  # An index into `names`.
    launch: Ids  # The id of the call that launched it.
    stream: Ids  # On a CPU, the thread.
    names: list[tuple[str, bool]]  # Each name, and whether it is a kernel's.

    def __len__(self) -> int:
        return len(self.start_us)

    @property
    def is_kernel(self) -> Mask:
        return np.array([is_kernel for _, is_kernel in self.names], bool)[self.name]

    def where(self, kept: Mask) -> Self:
        if kept.all():
            return self
        columns = ("start_us", "time_us", "name", "launch", "stream")
        return replace(self, **{column: getattr(self, column)[kept] for column in columns})


class SpanReader:
    def __init__(self) -> None:
        self.seen = 0
        self.names: dict[tuple[str, bool], int] = {}
        self._streams: dict[tuple[str, str, str], int] = {}  # By process, device and thread.
        self._start_us, self._time_us = array("d"), array("d")
        self._name, self._launch, self._stream = array("i"), array("i"), array("i")

    def add(self, event: dict[str, Any], launch: int, *, is_kernel: bool = True) -> None:
        self.seen += 1
        try:
            start_us, time_us = float(event["ts"]), float(event["dur"])
        except (KeyError, TypeError, ValueError, OverflowError):
            return
        is_untimed = start_us == time_us == 0  # CUPTI's sign that it could not time a kernel.
        if is_untimed or not 0 <= time_us < LONGEST_US or not math.isfinite(start_us):
            return
        details = event.get("args")
        device = details.get("device", "") if isinstance(details, dict) else ""
        stream = str(event.get("pid")), str(device), str(event.get("tid"))
        name = str(event.get("name", "")), is_kernel
        self._start_us.append(start_us)
        self._time_us.append(time_us)
        self._name.append(self.names.setdefault(name, len(self.names)))
        self._launch.append(launch)
        self._stream.append(self._streams.setdefault(stream, len(self._streams)))

    def possible(self, *, on_gpu: bool) -> Spans:
        spans = Spans(
            start_us=np.asarray(self._start_us),
            time_us=np.asarray(self._time_us),
            name=np.asarray(self._name),
            launch=np.asarray(self._launch),
            stream=np.asarray(self._stream),
            names=list(self.names),
        )
        if not spans:
            return spans
        spans = spans.where(_in_the_profile(spans.start_us))
        return spans.where(_ends_in_turn(spans)) if on_gpu else spans

    def by_device(self, spans: Spans) -> dict[str, Spans]:
        """Split spans by GPU. In a merged trace, several ranks may each call their GPU 0."""
        told = {process: device for process, device, _ in self._streams if device}
        streams: dict[tuple[str, str], list[int]] = {}
        for (process, device, _), stream in self._streams.items():
            streams.setdefault((device or told.get(process, process), process), []).append(stream)
        are_distinct = len({device for device, _ in streams}) == len(streams)
        parts = {
            device if are_distinct else f"{device} of {process}": np.isin(spans.stream, ids)
            for (device, process), ids in sorted(streams.items())
        }
        return {device: spans.where(own) for device, own in parts.items() if own.any()}


def _in_the_profile(start_us: Times) -> Mask:
    """Keep the largest cluster of start times. A lost or wrapped timestamp lies far from it."""
    if np.ptp(start_us) < LONGEST_US:
        return np.ones(len(start_us), bool)
    ordered = np.sort(start_us)
    clusters = np.split(ordered, np.flatnonzero(np.diff(ordered) >= LONGEST_US) + 1)
    profile = max(clusters, key=lambda cluster: (cluster[-1] > 0, len(cluster)))
    inside: Mask = (start_us >= profile[0]) & (start_us <= profile[-1])
    return inside


def _ends_in_turn(spans: Spans) -> Mask:
    """Drop long kernels that outlast later ones on their stream, which runs kernels in order."""
    kept = np.ones(len(spans), bool)
    for stream in np.unique(spans.stream[spans.time_us > LONG_KERNEL_US]):
        own = np.flatnonzero(spans.stream == stream)
        own = own[np.lexsort((-spans.time_us[own], spans.start_us[own]))]
        end_us = spans.start_us[own] + spans.time_us[own]
        soonest_us = np.minimum.accumulate(end_us[::-1])[::-1]  # Of it and all that follow.
        kept[own] = end_us - soonest_us < LONG_KERNEL_US
    return kept
