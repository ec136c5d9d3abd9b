"""Defines the objective of `tune`: the figure that it maximises or minimises."""

from msgspec import Struct

from harness.metrics.catalog import GOODPUT, THROUGHPUT, find_metric, find_speed, spoiled_by
from harness.metrics.slo import Slo, screen_slo
from harness.results.run import CAPACITY_PRECISION, Cell
from tokendyno_errors import UsageError

CAPACITY = "capacity"
RESOLUTION = 0.01  # A smaller gain is not worth a flag, however certain it is.


class Objective(Struct, frozen=True):
    name: str = THROUGHPUT
    slo: Slo | None = None

    @property
    def resolution(self) -> float:
        return CAPACITY_PRECISION if self.name == CAPACITY else RESOLUTION

    @property
    def higher_is_better(self) -> bool:
        return self.name == CAPACITY or find_metric(self.name).higher_is_better

    @property
    def follows_pace(self) -> bool:
        """True if a trial that falls far behind the best one can no longer win."""
        return self.slo is None and find_metric(self.name).is_rate

    def read(self, cell: Cell) -> float | None:
        return None if spoiled_by([cell], self.name) else find_metric(self.name).read(cell)

    def slo_objection(self, cell: Cell) -> str | None:
        """Say why the SLO keeps a cell from winning. Goodput and capacity count it already."""
        if self.slo is None or self.name in (GOODPUT, CAPACITY):
            return None
        check = screen_slo(self.slo, cell)
        if check.missed:
            return f"It misses the SLO: {check.reason}."
        return None if check.met else f"It is not known to meet the SLO: {check.reason}"

    def score(self, value: float, cell: Cell) -> float:
        """Return a positive score, higher for better. With no goodput, nearer the SLO is better."""
        if not self.higher_is_better:
            return 1 / max(value, 1e-6)
        return value or self._closeness(cell) / (2 * (cell.duration_s or 1))

    def _closeness(self, cell: Cell) -> float:
        limits = self.slo.limits if self.slo else ()
        found = [(each.limit_ms, each.metric.median.read(cell)) for each in limits]
        return min([1.0, *(limit_ms / took_ms for limit_ms, took_ms in found if took_ms)])


def parse_objective(text: str | None, slo: Slo | None, embeds: bool = False) -> Objective:
    """Read an objective: `capacity`, or any rate or latency in the catalog."""
    usual = GOODPUT if slo else "input_tokens_per_s" if embeds else THROUGHPUT
    name = usual if text is None else text.strip().lower()
    if name != CAPACITY:
        try:
            name = find_speed(name).name
        except UsageError as error:
            raise UsageError(f"The objective must be {CAPACITY} or a metric. {error}") from None
    if name in (GOODPUT, CAPACITY) and slo is None:
        raise UsageError(f"The objective {name} needs limits to meet: --slo ttft.p99=500ms.")
    return Objective(name, slo)
