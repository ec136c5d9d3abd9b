"""Parses a workload's specification, from a plan or from `NAME|FILE [setting=value ...]`."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from tokendyno_errors import WorkloadError, suggest
from workloads.generate.lengths import parse_lengths
from workloads.generate.mix import MAX_REQUESTS
from workloads.generate.presets import PRESETS
from workloads.request import MAX_THINK_S
from workloads.time_units import SECONDS_PER_UNIT

Overflow = Literal["refuse", "clip", "scale", "drop"]
_Factor = Annotated[float, Meta(ge=1e-6, le=1e6)]

_COLUMNS = ("input_column", "output_column", "time_column", "session_column", "system_column")
_READING = (*_COLUMNS, "time_unit", "date_order", "block_size", "encoding")
_LAST_SETTING = re.compile(r"""\s+([\w-]+=(?:"[^"]*"|'[^']*'|\S*))$""")
_MOMENT = re.compile(r"(\d+(?:\.\d+)?)\s*(s|m|min|h|d)?")
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}
_BOUNDS = {" | ": " or ", ">=": "from", "<=": "up to", ">": "above", "<": "under"}


class WorkloadSpec(
    Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    name: str = "fixed"  # A preset or a file.
    label: str | None = None
    input_len: int | str | None = None
    output_len: int | str | None = None
    output_cap: Annotated[int, Meta(ge=1)] | None = None
    scale: _Factor = 1.0  # Multiplies every length.
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    ignore_eos: bool | None = None
    images: int | str | None = None  # The number of images per request.
    image_size: int | str | None = None
    batch_size: Annotated[int, Meta(ge=1, le=2048)] | None = None  # Embedding inputs per request.
    bodies: Literal["adapted", "verbatim", "text"] = "adapted"  # How a log's bodies are sent.
    # Fitting
    window: str | None = None
    speedup: _Factor = 1.0
    context: Annotated[int, Meta(ge=2)] | None = None  # A limit of its own, below the engines'.
    overflow: Overflow = "refuse"
    sessions: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] | None = None  # How many to send.
    think_cap: Annotated[float, Meta(ge=0, le=MAX_THINK_S)] | None = None  # Seconds.
    history: bool = False  # A row is only what its turn adds to those before it.
    # Reading
    encoding: str | None = None  # For a file that is not Unicode, such as cp1252.
    input_column: str | None = None
    output_column: str | None = None
    time_column: str | None = None
    session_column: str | None = None
    system_column: str | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    block_size: Annotated[int, Meta(ge=1)] | None = None
    turns: Literal["first", "all"] = "first"

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise WorkloadError(
                f"There is no text encoding {self.encoding!r}. Give a name that Python knows, "
                "such as cp1252, cp1251, gb18030 or shift_jis."
            ) from None

    @property
    def is_preset(self) -> bool:
        return self.name in PRESETS

    @property
    def settings(self) -> tuple[str, ...]:
        """The settings that change the requests and are not at their default, as `key=value`."""
        defaults = asdict(WorkloadSpec())
        return tuple(
            f"{key}={value}".lower().removesuffix(".0")
            for key, value in asdict(self).items()
            if value != defaults[key] and key not in ("name", "label", *_READING)
        )

    @property
    def trace_settings(self) -> tuple[str, ...]:
        """The settings in use that apply only to a trace, not to a mix or a frozen workload."""
        keys = ("window", "speedup", "turns", "history", "bodies", *_READING)
        defaults = WorkloadSpec()
        return tuple(key for key in keys if getattr(self, key) != getattr(defaults, key))

    @property
    def named_columns(self) -> list[str]:
        return [name for key in _COLUMNS if (name := getattr(self, key)) not in (None, "none")]

    @property
    def title(self) -> str:
        """The workload's name in results: its label, or else its name and changed settings."""
        if self.label:
            return self.label
        if self.name != "fixed":
            shown = replace(self, context=None, overflow="refuse")  # Notes report the fitting.
            return " ".join((Path(self.name).name, *shown.settings))
        fixed = PRESETS["fixed"].classes[0]
        inputs = parse_lengths(self.input_len or fixed.input_len)
        outputs = parse_lengths(self.output_len or fixed.output_len)
        others = replace(self, input_len=None, output_len=None, batch_size=None).settings
        work = f"× {self.batch_size} embedded" if self.batch_size else f"/ {outputs} out"
        return " ".join((f"{inputs} in {work}", *others))

    def relative_to(self, folder: Path) -> "WorkloadSpec":
        """Resolve the workload's file, if it has one, against a folder such as the plan's."""
        if self.is_preset:
            return self
        return replace(self, name=os.path.abspath(folder / os.path.expanduser(self.name)))


def parse_spec(text: str) -> WorkloadSpec:
    """Read `chat`, `high-variance output_cap=32` or `my trace.csv window=0-60 overflow=clip`."""
    name, settings = text.strip(), list[str]()
    while not os.path.exists(name) and (match := _LAST_SETTING.search(name)):
        settings.insert(0, match[1])
        name = name[: match.start()]
    return _convert(name, settings)


def spec_from_words(words: list[str]) -> WorkloadSpec:
    """Parse a specification that a shell has already split into words."""
    return parse_spec(words[0]) if len(words) == 1 else _convert(words[0], words[1:])


def _convert(name: str, settings: list[str]) -> WorkloadSpec:
    known, values = WorkloadSpec.__struct_fields__[1:], {"name": name}
    for setting in settings:
        key, equals, value = setting.partition("=")
        key = key.lower().replace("-", "_")
        if not equals:
            raise WorkloadError(f"{setting!r} is not a setting. Write one as in scale=0.5.")
        if key not in known:
            raise WorkloadError(f"A workload has no setting {key!r}. {suggest(key, known)}")
        values[key] = value.strip("\"'")
        try:
            msgspec.convert(values, WorkloadSpec, strict=False)
        except msgspec.ValidationError as error:
            cause = expectation(error, WorkloadSpec.__annotations__[key])
            raise WorkloadError(f"Cannot use {setting}. {cause}") from error
    return msgspec.convert(values, WorkloadSpec, strict=False)


def choices_of(wanted: Any) -> tuple[str, ...]:
    if get_origin(wanted) is Literal:
        return get_args(wanted)
    return tuple(choice for part in get_args(wanted) for choice in choices_of(part))


def expectation(error: Exception, wanted: Any = None) -> str:
    """Turn a validation error into a sentence that says which values the type `wanted` takes."""
    if choices := choices_of(wanted):
        return f"Choose from: {', '.join(choices)}."
    text = re.split(r", got | - at ", str(error))[0].replace(" | null", "").replace("`", "")
    text = re.sub(r"\w+", lambda word: _TYPE_NAMES.get(word[0], word[0]), text)
    for sign, words in _BOUNDS.items():
        text = text.replace(sign, words)
    return re.sub(r"(?<=\d)\.0\b", "", text) + "."


def parse_window(text: str) -> tuple[float, float]:
    """Parse `60-120`, `10m-15m`, `2h-` or `30s` (`0-30s`) as seconds after the first request."""
    start, _, end = text.strip().lower().replace("–", "-").rpartition("-")
    first, last = _MOMENT.fullmatch(start.strip() or "0"), _MOMENT.fullmatch(end.strip())
    if first is None or (last is None and (end or not start)):
        raise WorkloadError(f"{text!r} is not a window. Write it as 60-120, 10m-15m or 2h-.")
    # In `10-15m` the unit belongs to both ends.
    start_s = float(first[1]) * SECONDS_PER_UNIT[first[2] or (last and last[2]) or "s"]
    end_s = float(last[1]) * SECONDS_PER_UNIT[last[2] or first[2] or "s"] if last else math.inf
    if start_s >= end_s:
        raise WorkloadError(f"The window {text!r} must end after it starts.")
    return start_s, end_s
