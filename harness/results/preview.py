"""Holds the answer of `--dry-run`: the engines and loads that a run would have."""

from msgspec import Struct

from harness.results.engines import EngineRecord
from harness.results.run import Point


class StepPreview(Struct, frozen=True, kw_only=True):
    point: Point
    engines: tuple[str, ...]
    requests: int | None
    duration_s: float | None
    input_tokens: int | None
    output_tokens: int | None


class Preview(Struct, frozen=True, kw_only=True):
    model: str | None
    repeats: int
    engines: tuple[EngineRecord, ...]
    steps: tuple[StepPreview, ...]
    notes: tuple[str, ...]
