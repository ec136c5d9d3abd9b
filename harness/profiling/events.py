"""Streams a Chrome trace, and collects the events that a summary needs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.profiling.spans import SpanReader
from tokendyno_errors import ProfileError, UsageError
from workloads.json_stream import JsonStream
from workloads.text import LineError, open_text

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
