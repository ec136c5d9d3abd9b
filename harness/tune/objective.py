"""What a search makes as large, or as small, as it can."""

import re

from msgspec import Struct

from harness.capacity.search import PRECISION
from harness.gate.options import LATENCIES, RATES, higher_is_better, read_metric
from harness.metrics.slo import Slo
from harness.results.run import Cell
from harness.verdict.judge import spoiled_by
from tokendyno_errors import UsageError
from workloads.text import suggest

THROUGHPUT, GOODPUT, CAPACITY = "output_tokens_per_s", "goodput_per_s", "capacity"
NAMES = (*RATES, CAPACITY, *LATENCIES)
SHORT_NAMES = {"throughput": THROUGHPUT, "goodput": GOODPUT}
RESOLUTION = 0.01  # A smaller gain is not worth a flag, however certain it is.


class Objective(Struct, frozen=True):
    name: str = THROUGHPUT
    slo: Slo | None = None

    @property
    def resolution(self) -> float:
        return PRECISION if self.name == CAPACITY else RESOLUTION

    @property
    def follows_pace(self) -> bool:
        """Whether a trial that lags far behind the best one has lost already."""
        return self.name in RATES and self.name != GOODPUT and self.slo is None

    def read(self, cell: Cell) -> float | None:
        return None if spoiled_by([cell], self.name) else read_metric(cell, self.name)

    def misses(self, cell: Cell) -> list[str]:
        """Where the objective does not count the SLO, to meet it is a condition for winning."""
        return self.slo.breaches(cell) if self.slo and self.name not in (GOODPUT, CAPACITY) else []

    def score(self, value: float, cell: Cell) -> float:
        """Above zero. Where no request met the SLO, to come closer to it is still better."""
        if not higher_is_better(self.name):
            return 1 / max(value, 1e-6)
        return value or self._closeness(cell) / (2 * (cell.duration_s or 1))

    def _closeness(self, cell: Cell) -> float:
        limits = self.slo.limits if self.slo else ()
        found = [(each.limit_ms, getattr(cell, f"{each.metric}_ms").p50) for each in limits]
        return min([1.0, *(limit_ms / took_ms for limit_ms, took_ms in found if took_ms)])


def parse_objective(text: str | None, slo: Slo | None, embeds: bool = False) -> Objective:
    """A metric of the gate's, or a latency as an SLO spells it."""
    usual = GOODPUT if slo else "input_tokens_per_s" if embeds else THROUGHPUT
    name = usual if text is None else text.strip().lower()
    name = SHORT_NAMES.get(name) or re.sub(r"(ttft|tpot|itl|e2e)\.", r"\1_ms.", name)
    if name not in NAMES:
        raise UsageError(f"There is no objective {text!r}. {suggest(name, NAMES)}")
    if name in (GOODPUT, CAPACITY) and slo is None:
        raise UsageError(f"The objective {name} needs limits to meet: --slo ttft.p99=500ms.")
    return Objective(name, slo)
