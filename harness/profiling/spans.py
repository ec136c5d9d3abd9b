"""Streams a Chrome trace's timed events into compact columns, and drops impossible ones."""

import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokendyno_errors import ProfileError, UsageError
from workloads.json_stream import JsonStream
from workloads.text import LineError, open_text

Times = NDArray[np.float64]
Ids = NDArray[np.int32]
Mask = NDArray[np.bool_]

LONGEST_US = 600e6  # No kernel or operator lasts this long, and no profile is silent for it.
LONG_KERNEL_US = 100e3  # Beyond any overlap that dependent launch or a graph's branches give.

# In lower case. PyTorch's older names come second.
KERNELS = ("kernel",)
TRANSFERS = ("gpu_memcpy", "gpu_memset", "memcpy", "memset")
OPERATORS = ("cpu_op", "operator")
API_CALLS = ("cuda_runtime", "cuda_driver", "runtime")

EVENTS = "traceEvents"
TOKENS_KEY = "tokendyno_output_tokens"
IN_GRAPH, NO_LAUNCH = -2, -1
# vLLM labels each step. A prompt counts as a token, although a long one spans several steps.
_VLLM_STEP = re.compile(r"execute_(?:\d+_)?context_(\d{1,9})\(.*generation_(\d{1,9})\(")
_COMMAS = re.compile(r"[\s,]*")
_BARE_NOT_AVAILABLE = re.compile(r'(?<=": )N/A(?=\s*[,}])')  # PyTorch 1.8 wrote this unquoted.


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


@dataclass
class Events:
    gpu: SpanReader = field(default_factory=SpanReader)
    operators: SpanReader = field(default_factory=SpanReader)
    graph_launches: set[int] = field(default_factory=set)
    expects_gpu: bool = False
    device_name: str | None = None
    counted_tokens: int | None = None
    labelled_tokens: int = 0


def read_events(path: Path, *, operators: bool) -> Events:
    """Read a trace. Unless CPU operators are asked for, keep them only until a GPU event."""
    events = Events()
    for key, value in _trace_items(path):
        if key == EVENTS and isinstance(value, dict) and value.get("ph") == "X":
            _add_event(events, value, operators)
        elif key == "deviceProperties" and isinstance(value, list) and value:
            events.expects_gpu = True
            name = value[0].get("name") if isinstance(value[0], dict) else None
            events.device_name = str(name) if name else None
        elif key == TOKENS_KEY and isinstance(value, int) and 0 < value < 2**53:
            events.counted_tokens = value
    return events


def _trace_items(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each top-level key with its value. Each event is yielded singly, under EVENTS."""
    try:
        with open_text(path, errors="replace") as file:
            stream = JsonStream(file, repair=_with_nulls)
            yield from _items(stream)
    except LineError as error:
        raise ProfileError(
            f"{path} is not a whole trace in Chrome's JSON format. "
            f"On line {error.line:,}, at {stream.excerpt!a}, {error}"
        ) from None
    except UsageError as error:
        raise ProfileError(str(error)) from None


def _items(stream: JsonStream) -> Iterator[tuple[str, Any]]:
    if stream.peek() == "[":  # The format allows a bare list of events, even an unclosed one.
        yield from _event_items(stream)
        return
    _expect(stream, "{")
    while stream.peek(_COMMAS) != "}":
        key = str(stream.value())
        _expect(stream, ":")
        stream.peek()
        yield from _event_items(stream) if key == EVENTS else [(key, stream.value())]


def _event_items(stream: JsonStream) -> Iterator[tuple[str, Any]]:
    _expect(stream, "[")
    while stream.peek(_COMMAS) not in ("]", ""):
        yield EVENTS, stream.value()
    stream.take("]")


def _expect(stream: JsonStream, character: str) -> None:
    if not stream.take(character):
        ended = "the file is empty or cut off"
        raise stream.fault(f"{character!r} is missing" if stream.peek() else ended)


def _with_nulls(text: str) -> str:
    return _BARE_NOT_AVAILABLE.sub("null", text) if "N/A" in text else text


def _add_event(events: Events, event: dict[str, Any], operators: bool) -> None:
    category = str(event.get("cat", "")).strip().lower()
    if category in KERNELS or category in TRANSFERS:
        if not operators:
            events.gpu.add(event, _launch_id(event), is_kernel=category in KERNELS)
    elif category in OPERATORS or event.get("pid") == "CPU functions":
        if operators or not events.gpu.names:
            events.operators.add(event, NO_LAUNCH)
    elif category in API_CALLS:
        name = str(event.get("name"))
        events.expects_gpu |= "Launch" in name
        if "GraphLaunch" in name:
            events.graph_launches.add(_launch_id(event))
    elif category == "user_annotation" and (step := _VLLM_STEP.match(str(event.get("name")))):
        events.labelled_tokens += int(step[1]) + int(step[2])


def _launch_id(event: dict[str, Any]) -> int:
    details = event.get("args")
    if not isinstance(details, dict):
        return NO_LAUNCH
    if details.get("graph id"):
        return IN_GRAPH
    try:
        return int(details["correlation"]) % 2**31
    except (KeyError, TypeError, ValueError, OverflowError):
        return NO_LAUNCH
