"""What a gate checks: which metrics, by what margin, and against which floors."""

import math
import re
from collections.abc import Sequence
from difflib import get_close_matches
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import force_setattr

from harness.conditions import Aspect, parse_aspects
from harness.results.metrics import Metrics
from tokendyno_errors import UsageError

DEFAULT_METRICS = ("output_tokens_per_s",)
RATES = (
    "output_tokens_per_s",
    "steady_output_tokens_per_s",
    "input_tokens_per_s",
    "total_tokens_per_s",
    "requests_per_s",
    "goodput_per_s",
    "inputs_per_s",
)
FLOORS_ONLY = ("valid_reply_share", "acceptance_rate")  # No speeds, so they have no slowdown.
_OF_SESSIONS = ("sessions.time", "sessions.first_ttft", "sessions.later_ttft")
LATENCIES = tuple(
    f"{name}_ms.{figure}"
    for name in ("ttft", "tpot", "itl", "e2e", *_OF_SESSIONS)
    for figure in ("mean", "p50", "p90", "p99")
)


class GateRules(Struct, frozen=True, kw_only=True):
    margin: float = 0.05
    metrics: tuple[str, ...] = DEFAULT_METRICS
    floors: dict[str, float] = field(default_factory=dict)  # The worst that a metric may be.
    allow_different: frozenset[Aspect] = frozenset()
    max_kl: float | None = None  # From the baseline, in nats a token.

    def __post_init__(self) -> None:
        if self.max_kl is not None:
            if not 0 < self.max_kl < math.inf:
                raise UsageError("The most KL to allow must be above 0, such as 0.02 nats a token.")
            # A quantised checkpoint has its own name, and the KL shows if it is another model.
            expected = {Aspect.PRECISION, Aspect.MODEL}
            force_setattr(self, "allow_different", self.allow_different | expected)
        if not 0 < self.margin < 1:
            raise UsageError("The margin must lie between 0% and 100%, such as 5%.")
        if not (self.metrics or self.floors or self.max_kl):
            raise UsageError("A gate needs a metric or a floor to check.")
        for name in (*self.metrics, *self.floors):
            if name in FLOORS_ONLY and name in self.metrics:
                raise UsageError(f"{name} is no speed. Give it a floor, as in --floor {name}=0.9.")
            if name not in RATES + LATENCIES + FLOORS_ONLY:
                nearest = get_close_matches(name, RATES + LATENCIES + FLOORS_ONLY, n=1, cutoff=0)[0]
                raise UsageError(
                    f"The gate has no metric {name!r}. Did you mean {nearest}? It has "
                    f"{', '.join(RATES)}, and the mean, p50, p90 and p99 of ttft_ms, tpot_ms, "
                    f"itl_ms, e2e_ms, {'_ms, '.join(_OF_SESSIONS)}_ms. "
                    f"{' and '.join(FLOORS_ONLY)} take a floor."
                )

    def metrics_for(self, cell: Metrics) -> list[str]:
        """Embeddings have no output, so their input stands in for the default."""
        names = (cell.headline if name in DEFAULT_METRICS else name for name in self.metrics)
        return list(dict.fromkeys(names))


def parse_rules(
    margin: str,
    metrics: Sequence[str],
    floors: Sequence[str],
    allow_different: Sequence[str] = (),
    max_kl: float | None = None,
) -> GateRules:
    """From `5%` or `0.05`, names of metrics, and floors such as `output_tokens_per_s=900`."""
    number = _number(margin.strip().removesuffix("%"), f"The margin {margin!r}", "5%")
    limits = {}
    for floor in floors:
        name, _, value = floor.partition("=")
        limits[name.strip()] = _number(value, f"The floor {floor!r}", "output_tokens_per_s=900")
    names = [name.strip() for listed in metrics for name in listed.split(",")]
    return GateRules(
        margin=number / 100 if "%" in margin else number,
        metrics=tuple(dict.fromkeys((*DEFAULT_METRICS, *names))),
        floors=limits,
        max_kl=max_kl,
        allow_different=parse_aspects(allow_different),
    )


def _number(text: str, what: str, example: str) -> float:
    if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e\d{1,2})?\s*", text):
        raise UsageError(f"{what} cannot be read. Write it as in {example}.")
    return float(text)


def higher_is_better(metric: str) -> bool:
    return metric not in LATENCIES


def read_metric(metrics: Metrics, name: str) -> float | None:
    if name.startswith("sessions.") and metrics.sessions is None:
        return None
    value: float | None = attrgetter(name)(metrics)
    return value
