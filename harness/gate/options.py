"""Defines and parses what a gate checks: its metrics, its margin and its floors."""

import math
import re
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import force_setattr

from harness.conditions import Aspect, parse_aspects
from harness.metrics.catalog import THROUGHPUT, find_metric, find_speed
from tokendyno_errors import UsageError

DEFAULT_METRICS = (THROUGHPUT,)


class GateRules(Struct, frozen=True, kw_only=True):
    margin: float = 0.05
    metrics: tuple[str, ...] = DEFAULT_METRICS
    floors: dict[str, float] = field(default_factory=dict)  # The worst that a metric may be.
    allow_different: frozenset[Aspect] = frozenset()
    max_kl: float | None = None  # From the baseline, in nats per token.

    def __post_init__(self) -> None:
        if self.max_kl is not None:
            if not 0 < self.max_kl < math.inf:
                raise UsageError("--max-kl must be above 0, such as 0.02 nats per token.")
            # A quantised checkpoint has its own name, and the KL shows if it is another model.
            expected = {Aspect.PRECISION, Aspect.MODEL}
            force_setattr(self, "allow_different", self.allow_different | expected)
        if not 0 < self.margin < 1:
            raise UsageError("The margin must lie between 0% and 100%, such as 5%.")
        if not (self.metrics or self.floors or self.max_kl):
            raise UsageError("A gate needs a metric or a floor to check.")
        names = dict.fromkeys(find_speed(spelling).name for spelling in self.metrics)
        floors = {find_metric(spelling).name: floor for spelling, floor in self.floors.items()}
        if len(floors) < len(self.floors):
            raise UsageError(f"Two floors are for the same metric: {', '.join(self.floors)}.")
        force_setattr(self, "metrics", tuple(names))
        force_setattr(self, "floors", floors)


def parse_rules(
    margin: str,
    metrics: Sequence[str],
    floors: Sequence[str],
    allow_different: Sequence[str] = (),
    max_kl: float | None = None,
) -> GateRules:
    """Parse a margin such as `5%` or `0.05`, metric names, and floors such as `ttft.p99=500`."""
    number = _number(margin.strip().removesuffix("%"), f"The margin {margin!r}", "5%")
    limits = {}
    for floor in floors:
        name, _, value = floor.partition("=")
        limits[name.strip()] = _number(value, f"The floor {floor!r}", "output_tokens_per_s=900")
    names = [name.strip() for listed in metrics for name in listed.split(",")]
    return GateRules(
        margin=number / 100 if "%" in margin else number,
        metrics=(*DEFAULT_METRICS, *names),
        floors=limits,
        max_kl=max_kl,
        allow_different=parse_aspects(allow_different),
    )


def _number(text: str, what: str, example: str) -> float:
    if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e\d{1,2})?\s*", text):
        raise UsageError(f"{what} cannot be read. Write it as in {example}.")
    return float(text)
