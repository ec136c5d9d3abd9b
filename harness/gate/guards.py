"""Chooses what the gate checks at a load, so that a pass rests on figures that could have moved."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.gate.decision import Check, Outcome
from harness.gate.options import GUARDS, GateRules
from harness.metrics.catalog import find_metric, metrics_for
from harness.results.run import Cell

LATENCY = "e2e_ms.mean"
WIDER = 3  # A default guard is at least this many times as wide as the margin, in logarithms.
FAILURES_ALPHA = 0.01  # It is low, because a live gate looks after every round.


def is_paced(cell: Cell) -> bool:
    """Return whether the load sets the throughput, by a rate, timestamps or sessions' pauses."""
    return cell.concurrency is None or cell.sessions is not None


def gated_metrics(cell: Cell, rules: GateRules) -> list[str]:
    """Return the metrics to hold to the margin. Under a paced load, a rate needs a latency too."""
    blind = is_paced(cell) and any(find_metric(name).is_rate for name in rules.metrics)
    return metrics_for(cell, (LATENCY, *rules.metrics) if blind else rules.metrics)


def guard_margins(old: Sequence[Cell], new: Sequence[Cell], rules: GateRules) -> dict[str, float]:
    """Return each guarded metric that these cells should have, with its margin."""
    margins = {}
    for name, guard in GUARDS.items() if rules.metrics else ():
        metric = find_metric(guard.metric)
        kept = (1 - rules.margin) ** WIDER
        least = 1 - kept if metric.higher_is_better else 1 / kept - 1
        margin = rules.guards.get(name, max(guard.margin, least))
        if name == "late":  # Short cells have no late part.
            applies = all(metric.read(cell) for cell in (*old, *new))
        else:
            applies = any(should_have(cell, guard.metric) for cell in old)
        if margin and applies:
            margins[guard.metric] = margin
    return margins


def should_have(cell: Cell, metric: str) -> bool:
    """Return whether the replies have this figure. Embeddings and lone tokens lack some."""
    if not find_metric(metric).is_latency:
        return True
    lone_tokens = cell.output_tokens is not None and cell.output_tokens <= cell.requests_ok
    return cell.inputs_per_s is None and not (lone_tokens and find_metric(metric).between_tokens)


def more_failures(old: Sequence[Cell], new: Sequence[Cell], blank: Check) -> Check | None:
    """Fail a candidate that fails requests where the baseline fails none, or surely fewer."""
    before, after = (sum(cell.requests_failed for cell in side) for side in (old, new))
    sent_before, sent_after = (
        sum(cell.requests_ok + cell.requests_failed for cell in side) for side in (old, new)
    )
    if not after:
        return None
    share = sent_after / (sent_before + sent_after)
    if before and _binomial_tail(after, before + after, share) > FAILURES_ALPHA:
        return None
    baseline = (
        f"{before:,} of the baseline's {sent_before:,}" if before else "none of the baseline's"
    )
    reason = f"{after:,} of the candidate's {sent_after:,} requests failed, and {baseline}."
    if causes := sorted({failure.cause for cell in new for failure in cell.failures}):
        reason += f" Causes: {', '.join(causes)}."
    return replace(blank, subject="requests", outcome=Outcome.FAIL, reason=reason)


def _binomial_tail(least: int, trials: int, chance: float) -> float:
    """Return the chance of `least` or more hits in `trials`."""

    def log_chance(hits: int) -> float:
        ways = math.lgamma(trials + 1) - math.lgamma(hits + 1) - math.lgamma(trials - hits + 1)
        return ways + hits * math.log(chance) + (trials - hits) * math.log1p(-chance)

    return sum(math.exp(log_chance(hits)) for hits in range(least, trials + 1))
