"""Decides whether a candidate is slower than a baseline, from their results alone."""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from harness.conditions import (
    OF_THE_SERVER,
    Aspect,
    Difference,
    conditions_of,
    differences,
    in_words,
    unknown_aspects,
)
from harness.gate.breakdown import break_down
from harness.gate.decision import Check, Decision, Outcome, Side
from harness.gate.options import GateRules
from harness.gate.slices import Round, on_time, unspoiled, whole_rounds
from harness.metrics.catalog import GOODPUT, find_metric, metrics_for, spoiled_by
from harness.metrics.statistics import LogRatio, SequentialLogRatio, holm, log_ratio, mean
from harness.results.engines import Agreement, Fidelity
from harness.results.findings import Severity, Verdict
from harness.results.metrics import Estimate
from harness.results.run import Cell

ALPHA = 0.05
PAIRS = 5
LOOKS = 2  # Sides that cannot alternate may double their repeats once, so alpha is halved.
MIN_SAMPLES = 3
GROWTHS = [1.2**step for step in range(1, 39)]  # Up to a thousand times the samples.
NO_ROUND = "This load has no complete round that can be used."
NOT_MEASURED = "This metric is zero, or was not measured, in some of the cells."


class Contrast(Struct, frozen=True):
    """A contrast is a check with enough samples to test. Above 0, the candidate is worse."""

    check: Check
    worse: LogRatio


def decide(
    pairs: Sequence[tuple[Side, Side]],
    rules: GateRules,
    agreement: Sequence[Agreement] = (),
    looks: int = 1,
    fidelity: Sequence[Fidelity] = (),
) -> Decision:
    """Judge each (baseline, candidate). `looks` is how often the data is judged in all."""
    found = [(pair, item) for pair in pairs for item in _examine(*pair, rules)]
    ruled = rule_on_all([item for _, item in found], rules.margin, ALPHA / looks)
    checks = [_explained(check, *pair) for (pair, _), check in zip(found, ruled, strict=True)]
    if rules.max_kl:  # KL replaces the agreement check, which a lower precision would fail.
        measured = {each.engine: each for each in fidelity}
        checks += [
            _limit_kl(new.engine, measured.get(new.engine), rules.max_kl) for _, new in pairs
        ]
        agreement = [each for each in agreement if each.engine not in measured]
    checks += [
        Check(
            subject="agreement",
            engine=result.engine,
            outcome=Outcome.PASS if result.agrees else Outcome.FAIL,
            reason=result.message,
        )
        for result in agreement
        if result.agrees is not None
    ]
    notes = [result.message for result in agreement if result.agrees is None]
    notes += [
        f"{_describe_fidelity(each)} --max-kl would gate that."
        for each in fidelity
        if not rules.max_kl
    ]
    notes += [note for pair in pairs for note in _caveats(*pair, rules)]
    return Decision(checks=tuple(checks), margin=rules.margin, notes=tuple(dict.fromkeys(notes)))


def _explained(check: Check, baseline: Side, candidate: Side) -> Check:
    if check.outcome is not Outcome.FAIL or not (check.point and check.candidate):
        return check
    return replace(check, breakdown=break_down(baseline, candidate, check.point))


def _examine(baseline: Side, candidate: Side, rules: GateRules) -> Iterator[Check | Contrast]:
    refusal = Check(
        subject="runs", outcome=Outcome.NOT_COMPARABLE, reason="", engine=candidate.engine
    )
    for name, side in (("baseline", baseline), ("candidate", candidate)):
        if shortfall := side.results.shortfall:
            yield replace(refusal, reason=f"The {name}'s run is incomplete: {shortfall}.")
        if not side.cells():
            yield replace(refusal, reason=f"The {name} has no cells of engine {side.engine}.")
            return
    found = _differences(baseline, candidate)
    unlike = [each for each in found if each.certain and each.aspect not in rules.allow_different]
    if servers := [each for each in unlike if each.aspect in OF_THE_SERVER]:
        yield replace(refusal, reason=f"The sides differ in {in_words(servers)}")
        return
    before, after, sliced = baseline.cells(), candidate.cells(), baseline.sliced_with(candidate)
    for point in {**before, **after}:
        old, new = before.get(point, []), after.get(point, [])
        blank = replace(refusal, subject="cells", point=point)
        rounds = on_time(list(whole_rounds(old, new).values())) if sliced else []
        if sliced and not rounds:
            yield replace(blank, outcome=Outcome.INCONCLUSIVE, reason=NO_ROUND)
            continue
        if rounds:
            old = [cell for each in rounds for cell in each.baseline]
            new = [cell for each in rounds for cell in each.candidate]
        if fault := _fault(old, new, blank):
            yield fault
            continue
        if any((each.aspect, each.part) == (Aspect.REQUESTS, str(point)) for each in unlike):
            yield replace(blank, reason="The two sides were sent different requests.")
            continue
        slos = [each for each in unlike if (each.aspect, each.part) == (Aspect.SLO, point.workload)]
        for metric in metrics_for(old[0], rules.metrics):
            check = replace(blank, subject=metric)
            if metric == GOODPUT and slos:
                yield replace(check, reason=f"The sides differ in {in_words(slos)}")
            elif rounds:
                yield compare_rounds(rounds, check)
            else:
                yield _compare_cells(old, new, check, baseline.alternated_with(candidate))
        for metric, floor in rules.floors.items():
            yield _floor(new, floor, replace(blank, subject=metric))


def _differences(baseline: Side, candidate: Side) -> list[Difference]:
    return differences(*(conditions_of(s.results, s.engine) for s in (baseline, candidate)))


def _fault(old: list[Cell], new: list[Cell], blank: Check) -> Check | None:
    """Return the check that replaces a speed comparison if cells are missing or invalid."""
    if not old or not new:
        return replace(blank, reason=f"The {'candidate' if old else 'baseline'} lacks this cell.")
    if reason := _why_invalid(old):
        return replace(blank, reason=f"The baseline is invalid. {reason}")
    failed = sum(cell.requests_failed for cell in new)
    if failed and not any(cell.requests_failed for cell in old):
        causes = sorted({failure.cause for cell in new for failure in cell.failures})
        reason = f"{failed} of the candidate's requests failed, and none of the baseline's."
        cause = f" Causes: {', '.join(causes)}." if causes else ""
        return replace(blank, subject="requests", outcome=Outcome.FAIL, reason=reason + cause)
    if reason := _why_invalid(new):
        return replace(blank, reason=f"The candidate is invalid. {reason}")
    return None


def _why_invalid(cells: list[Cell]) -> str | None:
    for cell in cells:
        if cell.verdict is Verdict.INVALID:
            return cell.faults[0].message if cell.faults else "Its results give no cause."
    return None


def _floor(cells: list[Cell], floor: float, blank: Check) -> Check:
    check = replace(blank, subject=f"{blank.subject} floor")
    if spoiler := spoiled_by(cells, blank.subject):
        return replace(check, reason=f"This metric is unreliable. {spoiler.message}")
    if (values := _samples_of(cells, blank.subject)) is None:
        return replace(check, reason="It was not measured in some of the cells.")
    found = mean(values)
    met = (
        found.value >= floor
        if find_metric(blank.subject).higher_is_better
        else found.value <= floor
    )
    reason = f"{found.value:,.5g} {'meets' if met else 'misses'} the floor of {floor:,g}."
    outcome = Outcome.PASS if met else Outcome.FAIL
    return replace(check, outcome=outcome, reason=reason, candidate=found)


def _limit_kl(engine: str, found: Fidelity | None, limit: float) -> Check:
    """Check the measured KL against its limit. The text is fixed, so it needs no repeats."""
    check = Check(subject="fidelity", outcome=Outcome.NOT_COMPARABLE, reason="", engine=engine)
    if found is None or found.kl is None:
        reason = "There is no KL. Both sides must give logprobs, and a stored run needs --fidelity."
        return replace(check, reason=f"{reason} {_describe_fidelity(found)}" if found else reason)
    met = found.kl.value <= limit
    reason = (
        f"{_describe_fidelity(found)} That is {'within' if met else 'over'} the limit of {limit:g}."
    )
    return replace(check, outcome=Outcome.PASS if met else Outcome.FAIL, reason=reason)


def _describe_fidelity(found: Fidelity) -> str:
    same = f"The candidate picks the baseline's token {found.top1_share.value:.1%} of the time"
    if (kl := found.kl) is None:
        return f"{same}."
    return f"{same}, and its KL is {kl.value:.2g} nats per token ({kl.low:.2g} to {kl.high:.2g})."


def _caveats(baseline: Side, candidate: Side, rules: GateRules) -> Iterator[str]:
    found = _differences(baseline, candidate)
    tolerated = {Aspect.SETTINGS, *rules.allow_different}  # A gate exists to compare settings.
    if GOODPUT not in rules.metrics:
        tolerated.add(Aspect.SLO)
    several = len(candidate.results.environment.engines) > 1 and baseline.engine == candidate.engine
    whose = f"{candidate.engine}: " if several else ""
    for each in found:
        if each.certain and each.aspect in tolerated:
            yield f"{whose}The sides differ in {each}."
    if unknown := unknown_aspects(found):
        yield f"{whose}Unknown for one side or both, and so not compared: {', '.join(unknown)}."
    if not baseline.alternated_with(candidate):
        yield "The two sides did not run in alternation, so drift of the machine is not cancelled."
    if baseline.sliced_with(candidate):
        yield from _rounds_left_out(baseline, candidate, rules)
    for name, side in (("baseline", baseline), ("candidate", candidate)):
        cells = [cell for group in side.cells().values() for cell in group]
        codes = {f.code for cell in cells for f in cell.findings if f.severity is Severity.SUSPECT}
        if codes:
            yield f"Some of the {name}'s cells are suspect: {', '.join(sorted(codes))}."


def _rounds_left_out(baseline: Side, candidate: Side, rules: GateRules) -> Iterator[str]:
    after = candidate.cells()
    for point, old in baseline.cells().items():
        rounds = list(whole_rounds(old, after.get(point, [])).values())
        usable = on_time(rounds)
        kept = min(
            map(len, (usable, *(unspoiled(usable, m) for m in metrics_for(old[0], rules.metrics))))
        )
        if kept < len(rounds):
            yield (
                f"{point}: {len(rounds) - kept} of {len(rounds)} rounds are left out, because the "
                "client fell behind or the stream hid a figure."
            )


def _samples_of(cells: Sequence[Cell], metric: str) -> list[float] | None:
    values = [value for cell in cells if (value := find_metric(metric).read(cell)) is not None]
    return values if len(values) == len(cells) else None


def _compare_cells(
    old: list[Cell], new: list[Cell], blank: Check, paired: bool
) -> Check | Contrast:
    if spoiler := spoiled_by(old + new, blank.subject):
        return replace(blank, reason=f"This metric is unreliable. {spoiler.message}")
    before, after = _samples_of(old, blank.subject), _samples_of(new, blank.subject)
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
