"""Defines and parses what a gate checks: its metrics, margin, guards and floors."""

import math
import re
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import force_setattr

from harness.conditions import Aspect, parse_aspects
from harness.metrics.catalog import THROUGHPUT, find_metric, find_speed
from tokendyno_errors import UsageError

DEFAULT_METRICS = (THROUGHPUT,)


class Guard(Struct, frozen=True):
    """A guard holds a metric to a wide margin, so that a gain elsewhere cannot hide its loss."""

    metric: str
    margin: float
    least: float = 0.0  # Shorter times count as this, since the client cannot tell them apart.


# Between repeats of the published runs, mean TTFT varies 2 to 4 times as much as throughput, and
# mean TPOT 1.2 times as much. These margins are 8 and 4 times as wide as the default one.
GUARDS = {
    "ttft": Guard("ttft_ms.mean", 0.5, least=5.0),
    "tpot": Guard("tpot_ms.mean", 0.25, least=0.5),
    "late": Guard("late_tokens_per_s", 0.2),
}


class GateRules(Struct, frozen=True, kw_only=True):
    margin: float = 0.05
    metrics: tuple[str, ...] = DEFAULT_METRICS
    floors: dict[str, float] = field(default_factory=dict)  # The worst that a metric may be.
    guards: dict[str, float | None] = field(default_factory=dict)  # Other margins. None is off.
    allow_different: frozenset[Aspect] = frozenset()
    max_kl: float | None = None  # From the baseline, in nats per token.
    agreement: bool = True  # False: answers that cannot be compared do not prevent a pass.

    def __post_init__(self) -> None:
        if self.max_kl is not None:
            if not 0 < self.max_kl < math.inf:
                raise UsageError("--max-kl must be above 0, such as 0.02 nats per token.")
            # A quantised checkpoint has its own name, and the KL shows if it is another model.
            expected = {Aspect.PRECISION, Aspect.MODEL}
            force_setattr(self, "allow_different", self.allow_different | expected)
        if not 0 < self.margin < 1:
            raise UsageError("The margin must lie between 0% and 100%, such as 5%.")
        for name, margin in self.guards.items():
            if name not in GUARDS:
                raise UsageError(f"There is no guard {name!r}. Choose from: {', '.join(GUARDS)}.")
            if margin is not None and not 0 < margin < math.inf:
                raise UsageError(f"The margin of the guard {name} must be above 0%, or off.")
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
    guards: Sequence[str] = (),
) -> GateRules:
    """Parse a margin such as `5%` or `0.05`, metric names, and floors such as `ttft.p99=500`."""
    margins: dict[str, float | None] = {}
    for guard in (each for listed in guards for each in listed.lower().split(",")):
        name, _, value = map(str.strip, guard.partition("="))
        what, example = f"The guard {guard!r}", "ttft=100% or ttft=off"
        margins[name] = None if value == "off" else _share(value, what, example)
    limits = {}
    for floor in floors:
        name, _, value = floor.partition("=")
        limits[name.strip()] = _number(value, f"The floor {floor!r}", "output_tokens_per_s=900")
    names = [name.strip() for listed in metrics for name in listed.split(",")]
    return GateRules(
        margin=_share(margin, f"The margin {margin!r}", "5%"),
        guards=margins,
        metrics=(*DEFAULT_METRICS, *names),
        floors=limits,
        max_kl=max_kl,
        allow_different=parse_aspects(allow_different),
    )


def _share(text: str, what: str, example: str) -> float:
    number = _number(text.strip().removesuffix("%"), what, example)
    return number / 100 if "%" in text else number


def _number(text: str, what: str, example: str) -> float:
    if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e\d{1,2})?\s*", text):
        raise UsageError(f"{what} cannot be read. Write it as in {example}.")
    return float(text)
