"""Defines the progress reports that a run sends to its watcher. The harness itself never prints."""

from collections.abc import Callable

from msgspec import Struct


class Gauge(Struct, frozen=True):
    """An interval that is being tested against a limit. Its ends are multiples of that limit."""

    text: str
    low: float
    high: float
    outcome: str


class Progress(Struct, frozen=True, kw_only=True):
    stage: str  # Such as "starting vllm" or "ref · mixed · 64 streams · repeat 2".
    cells_done: int = 0
    cells_total: int = 0
    cell_share: float | None = None  # How far the current cell has come, from 0 to 1.
    output_tokens_per_s: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    gpu_utilisation: float | None = None
    requests_ended: int = 0
    errors: int = 0
    timed: bool = False  # This reports on a cell's timed load, not on a start or a warm-up.
    note: str | None = None  # A line to keep on the screen, such as a finished cell or a warning.
    fleeting: bool = False  # One of very many stages, which a log leaves out.
    gauges: tuple[Gauge, ...] = ()  # They stay on the screen until others replace them.
    best: str | None = None  # A search's best setting so far. It stays on the screen too.
    left_s: float | None = None  # The budget that a search has left. It stays on the screen too.


Watcher = Callable[[Progress], None]
