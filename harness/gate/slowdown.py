"""Tests one metric at one load: how much slower the candidate is, and whether that passes."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from harness.gate.decision import Check, Outcome
from harness.gate.rounds import Round, unspoiled
from harness.metrics.catalog import find_metric, spoiled_by
from harness.metrics.statistics import LogRatio, SequentialLogRatio, holm, log_ratio, mean
from harness.results.metrics import Estimate
from harness.results.run import Cell

MIN_SAMPLES = 3
GROWTHS = [1.2**step for step in range(1, 39)]  # Up to a thousand times the samples.
NO_ROUND = "This load has no complete round that can be used."
NOT_MEASURED = "This metric is zero, or was not measured, in some of the cells."


class Contrast(Struct, frozen=True):
    """A contrast is a check with enough samples to test. Above 0, the candidate is worse."""

    check: Check
    worse: LogRatio


def samples_of(cells: Sequence[Cell], metric: str) -> list[float] | None:
    values = [value for cell in cells if (value := find_metric(metric).read(cell)) is not None]
    return values if len(values) == len(cells) else None


def compare_cells(old: list[Cell], new: list[Cell], blank: Check, paired: bool) -> Check | Contrast:
    if spoiler := spoiled_by(old + new, blank.subject):
        return replace(blank, reason=f"This metric is unreliable. {spoiler.message}")
    before, after = samples_of(old, blank.subject), samples_of(new, blank.subject)
    if before is None or after is None:
        return replace(blank, reason=NOT_MEASURED)
    paired = paired and [cell.repeat for cell in old] == [cell.repeat for cell in new]
    return _compare(before, after, blank, paired, "repeats")


def compare_rounds(rounds: list[Round], blank: Check) -> Check | Contrast:
    """Compare rounds with a sequential interval, since the gate looks after every round."""
    if not (rounds := unspoiled(rounds, blank.subject)):
        return replace(blank, outcome=Outcome.INCONCLUSIVE, reason=NO_ROUND)
    if spoiler := spoiled_by((cell for each in rounds for cell in each.cells), blank.subject):
        return replace(blank, reason=f"This metric is unreliable. {spoiler.message}")
    pairs = [pair for each in rounds if (pair := each.figures(blank.subject))]
    if len(pairs) < len(rounds):
        return replace(blank, reason=NOT_MEASURED)
    before, after = zip(*pairs, strict=True)
    found = _compare(before, after, blank, True, "rounds")
    if isinstance(found, Contrast):
        return Contrast(found.check, SequentialLogRatio(*astuple(found.worse)))
    return found


def _compare(
    before: Sequence[float], after: Sequence[float], blank: Check, paired: bool, unit: str
) -> Check | Contrast:
    check = replace(blank, baseline=mean(before), candidate=mean(after))
    if min(before) > 0 == max(after) and find_metric(blank.subject).higher_is_better:
        return replace(check, outcome=Outcome.FAIL, reason="It fell to zero in every repeat.")
    if min(*before, *after) <= 0:
        return replace(blank, reason=NOT_MEASURED)
    if (fewest := min(len(before), len(after))) < MIN_SAMPLES:
        reason = f"The gate needs {MIN_SAMPLES} {unit} or more per side, and one side has {fewest}."
        growth = MIN_SAMPLES / fewest
        return replace(check, outcome=Outcome.INCONCLUSIVE, reason=reason, growth=growth)
    worse, better = (
        (before, after) if find_metric(blank.subject).higher_is_better else (after, before)
    )
    return Contrast(check, log_ratio(worse, better, paired=paired))


def rule_on_all(found: Sequence[Check | Contrast], margin: float, alpha: float) -> list[Check]:
    """Decide every check. Holm's correction applies only to fails: a pass needs all to pass."""
    p_values = [each.worse.p_value() for each in found if isinstance(each, Contrast)]
    significant = iter(holm(p_values, alpha))
    return [
        _rule_on(each, next(significant), margin, alpha) if isinstance(each, Contrast) else each
        for each in found
    ]


def _rule_on(contrast: Contrast, significant: bool, margin: float, alpha: float) -> Check:
    def slowdown(log: float) -> float:
        """Return the throughput lost, or latency gained, as a share of the baseline's."""
        return (
            -math.expm1(-log)
            if find_metric(contrast.check.subject).higher_is_better
            else math.expm1(log)
        )

    def would_decide(growth: float) -> bool:
        later = contrast.worse.with_more(growth).reach(alpha)
        if reach > margin > 2 * later:  # The mean is too noisy to trust, so go by the width alone.
            return True
        return later < centre if value > margin else slowdown(centre + later) < margin

    centre, reach = contrast.worse.mean, contrast.worse.reach(alpha)
    value, low, high = (slowdown(centre + step) for step in (0, -reach, reach))
    check = replace(contrast.check, slowdown=Estimate(value, low, high))
    change = f"{abs(value):.1%} {'slower' if value > 0 else 'faster'}"
    if value > margin and significant:
        reason = f"{change}, and at least {low:.1%} slower."
        return replace(check, outcome=Outcome.FAIL, reason=reason)
    if high < margin:
        worst = f"at worst {high:.1%} slower" if high > 0 else "surely no slower"
        return replace(check, outcome=Outcome.PASS, reason=f"{change}, and {worst}.")
    reason = (
        f"{change}, but it could be {high:.1%} slower. The smallest change that these runs "
        f"could have shown is {slowdown(reach):.1%}."
    )
    growth = next(filter(would_decide, GROWTHS), None)
    return replace(check, outcome=Outcome.INCONCLUSIVE, reason=reason, growth=growth)
