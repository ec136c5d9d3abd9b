"""Decides whether a candidate is slower than a baseline, from their results alone."""

import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from msgspec import Struct
from msgspec.structs import astuple, replace

from harness.answers.acceptance import Answered, Evidence, judge_answers
from harness.conditions import (
    OF_THE_SERVER,
    Aspect,
    Difference,
    conditions_of,
    differences,
    in_words,
    unknown_aspects,
)
from harness.gate.decision import Check, Decision, Outcome, Side
from harness.gate.guards import (
    LATENCY,
    gated_metrics,
    guard_margins,
    is_paced,
    more_failures,
    should_have,
)
from harness.gate.options import GUARDS, GateRules
from harness.gate.slices import Round, on_time, unspoiled, whole_rounds
from harness.metrics.catalog import GOODPUT, find_metric, spoiled_by
from harness.metrics.statistics import LogRatio, SequentialLogRatio, holm, log_ratio, mean
from harness.results.engines import Fidelity
from harness.results.findings import Severity, Verdict
from harness.results.metrics import Estimate
from harness.results.run import Cell
from harness.verdict.breakdown import Observed, break_down

ALPHA = 0.05
PAIRS = 5
LOOKS = 2  # Sides that cannot alternate may double their repeats once, so alpha is halved.
MIN_SAMPLES = 3
GROWTHS = [1.2**step for step in range(1, 39)]  # Up to a thousand times the samples.
GUARD_CEILING = 2  # A guard within its margin passes once it is surely under this many margins.
MAX_LOG = 700  # The exponential of more would overflow.
NO_ROUND = "This load has no complete round that can be used."
NOT_MEASURED = "This metric is zero, or was not measured, in some of the cells."


class Contrast(Struct, frozen=True):
    """A contrast is a check with enough samples to test. Above 0, the candidate is worse."""

    check: Check
    worse: LogRatio


def decide(
    pairs: Sequence[tuple[Side, Side]],
    rules: GateRules,
    answers: Sequence[Evidence] = (),
    looks: int = 1,
) -> Decision:
    """Judge each (baseline, candidate). `looks` is how often the data is judged in all."""
    found = [(pair, item) for pair in pairs for item in _examine(*pair, rules)]
    ruled = rule_on_all([item for _, item in found], rules.margin, ALPHA / looks)
    checks = [_explained(check, *pair) for (pair, _), check in zip(found, ruled, strict=True)]
    notes: list[str] = []
    for evidence in answers:
        checks += _check_answers(evidence, rules, notes)
    notes += [note for pair in pairs for note in _caveats(*pair, rules)]
    taken = [cell for _, new in pairs for group in new.cells().values() for cell in group]
    return Decision(
        checks=tuple(checks),
        margin=rules.margin,
        requests=sum(cell.requests_ok + cell.requests_failed for cell in taken),
        requests_failed=sum(cell.requests_failed for cell in taken),
        notes=tuple(dict.fromkeys(notes)),
    )


def _check_answers(evidence: Evidence, rules: GateRules, notes: list[str]) -> Iterator[Check]:
    """Check the candidate's answers, and add to `notes` what the checks do not cover."""
    engine, fidelity = evidence.ours.record.label, evidence.fidelity
    if rules.max_kl:
        yield _limit_kl(engine, fidelity, rules.max_kl)
    elif fidelity:
        notes.append(f"{_describe_fidelity(fidelity)} --max-kl would gate that.")
    other_model = Aspect.MODEL in rules.allow_different and not rules.max_kl
    found = judge_answers(
        replace(
            evidence, max_kl=rules.max_kl, checked=rules.agreement, other_model_allowed=other_model
        )
    )
    check = Check(subject="answers", engine=engine, outcome=Outcome.PASS, reason=found.reason)
    if found.outcome is Answered.WRONG:
        yield replace(check, outcome=Outcome.FAIL)
    elif found.outcome is Answered.ACCEPTABLE:
        yield check
    elif found.waived or not rules.agreement:
        notes.append(f"The gate does not cover {engine}'s answers. {found.reason}")
    else:
        reason = f"{found.reason} To gate on speed alone, give --no-agreement."
        yield replace(check, outcome=Outcome.INCONCLUSIVE, reason=reason)
    notes += [f"{engine}: {each.covered}" for each in evidence.ours.probes if not each.faults]


def _explained(check: Check, baseline: Side, candidate: Side) -> Check:
    """Add advice to a guard that could not be checked, and a breakdown to a slowdown."""
    if check.outcome is Outcome.NOT_COMPARABLE and check.guard_margin:
        name = next(name for name, guard in GUARDS.items() if guard.metric == check.subject)
        advice = f"To gate without this figure, give --guard {name}=off."
        return replace(check, reason=f"{check.reason} {advice}")
    if check.outcome is not Outcome.FAIL or not (check.point and check.candidate):
        return check
    sides = (Observed.of(s.cells()[check.point], s.results.profiles) for s in (baseline, candidate))
    return replace(check, breakdown=break_down(*sides))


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
    before, after, paired = baseline.cells(), candidate.cells(), baseline.alternated_with(candidate)
    for point in {**before, **after}:
        old, new = before.get(point, []), after.get(point, [])
        blank = replace(refusal, subject="cells", point=point)
        is_slice = (old or new)[0].is_slice
        sliced, unbroken = is_slice and paired, baseline.is_sliced and not is_slice
        failures = more_failures(old, new, blank)  # Rounds that are left out count here too.
        rounds = on_time(list(whole_rounds(old, new).values())) if sliced else []
        if sliced and not rounds and not failures:
            yield replace(blank, outcome=Outcome.INCONCLUSIVE, reason=NO_ROUND)
            continue
        if rounds:
            old = [cell for each in rounds for cell in each.baseline]
            new = [cell for each in rounds for cell in each.candidate]
        if fault := _fault(old, new, failures, blank):
            yield fault
            continue
        if any((each.aspect, each.part) == (Aspect.REQUESTS, str(point)) for each in unlike):
            yield replace(blank, reason="The two sides were sent different requests.")
            continue
        slos = [each for each in unlike if (each.aspect, each.part) == (Aspect.SLO, point.workload)]
        # An unbroken load has too few samples for the margin, so its slices answer for that.
        gated = [] if unbroken else gated_metrics(old[0], rules)
        guards = guard_margins(old, new, rules)
        for metric in dict.fromkeys((*gated, *guards)):
            margin = None if metric in gated else guards[metric]
            check = replace(blank, subject=metric, guard_margin=margin)
            if metric == GOODPUT and slos:
                yield replace(check, reason=f"The sides differ in {in_words(slos)}")
            elif rounds:
                yield compare_rounds(rounds, check)
            else:
                yield _compare_cells(old, new, check, paired, unbroken)
        if unbroken:
            reason = "It was sent whole, and the candidate failed no more requests."
            yield replace(blank, subject="requests", outcome=Outcome.PASS, reason=reason)
        for metric, floor in rules.floors.items():
            yield _floor(new, floor, replace(blank, subject=metric))


def _differences(baseline: Side, candidate: Side) -> list[Difference]:
    return differences(*(conditions_of(s.results, s.engine) for s in (baseline, candidate)))


def _fault(old: list[Cell], new: list[Cell], failures: Check | None, blank: Check) -> Check | None:
    """Return the check that replaces a speed comparison if cells are missing or invalid."""
    if not old or not new:
        return replace(blank, reason=f"The {'candidate' if old else 'baseline'} lacks this cell.")
    if reason := _why_invalid(old):
        return replace(blank, reason=f"The baseline is invalid. {reason}")
    if failures:
        return failures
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
    else:
        yield from _rounds_left_out(baseline, candidate, rules)
    firsts = [cells[0] for cells in baseline.cells().values()]
    if any(is_paced(cell) and LATENCY in gated_metrics(cell, rules) for cell in firsts):
        yield (
            "At a set rate, in a replay and in sessions, the load sets the throughput. "
            f"So a pass rests on latency there ({LATENCY})."
        )
    for name, side in (("baseline", baseline), ("candidate", candidate)):
        cells = [cell for group in side.cells().values() for cell in group]
        codes = {f.code for cell in cells for f in cell.findings if f.severity is Severity.SUSPECT}
        if codes:
            yield f"Some of the {name}'s cells are suspect: {', '.join(sorted(codes))}."


def _rounds_left_out(baseline: Side, candidate: Side, rules: GateRules) -> Iterator[str]:
    after = candidate.cells()
    for point, old in baseline.cells().items():
        new = after.get(point, [])
        rounds = list(whole_rounds(old, new).values()) if old[0].is_slice else []
        usable = on_time(rounds)
        metrics = (*gated_metrics(old[0], rules), *guard_margins(old, new, rules))
        kept = min((len(unspoiled(usable, metric)) for metric in metrics), default=len(usable))
        if kept < len(rounds):
            yield (
                f"{point}: {len(rounds) - kept} of {len(rounds)} rounds are left out, because the "
                "client fell behind or the stream hid a figure."
            )


def _samples_of(cells: Sequence[Cell], metric: str) -> list[float] | None:
    values = [value for cell in cells if (value := find_metric(metric).read(cell)) is not None]
    return values if len(values) == len(cells) else None


def _compare_cells(
    old: list[Cell], new: list[Cell], blank: Check, paired: bool, unbroken: bool
) -> Check | Contrast:
    if spoiler := spoiled_by(old + new, blank.subject):
        return replace(blank, reason=f"This metric is unreliable. {spoiler.message}")
    before, after = _samples_of(old, blank.subject), _samples_of(new, blank.subject)
    if before is None or after is None:
        return replace(blank, reason=NOT_MEASURED)
    paired = paired and [cell.repeat for cell in old] == [cell.repeat for cell in new]
    found = _compare(before, after, blank, paired, "repeats")
    if unbroken and isinstance(found, Check) and found.outcome is Outcome.INCONCLUSIVE:
        return _screen(found, before, after)
    return found


def _screen(check: Check, before: Sequence[float], after: Sequence[float]) -> Check:
    """Pass a long load on one or two samples if it is within its guard. Otherwise repeat it."""
    worse, better = _worse_first(before, after, check)
    value = _slowdown(math.log(geometric_mean(worse) / geometric_mean(better)), check)
    check = replace(check, slowdown=Estimate(value))
    if value < (check.guard_margin or 0):
        return replace(check, outcome=Outcome.PASS, reason=f"{_change(value)}.", growth=None)
    return replace(check, reason=f"{_change(value)}, which may be noise. {check.reason}")


def compare_rounds(rounds: list[Round], blank: Check) -> Check | Contrast:
    """Compare rounds with a sequential interval, since the gate looks after every round."""
    if blank.guard_margin:
        rounds = [each for each in rounds if should_have(each.baseline[0], blank.subject)]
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
    worse, better = _worse_first(before, after, blank)
    if min(*worse, *better) <= 0:
        return replace(blank, reason=NOT_MEASURED)
    if (fewest := min(len(before), len(after))) < MIN_SAMPLES:
        reason = f"The gate needs {MIN_SAMPLES} {unit} or more per side, and one side has {fewest}."
        growth = MIN_SAMPLES / fewest
        return replace(check, outcome=Outcome.INCONCLUSIVE, reason=reason, growth=growth)
    return Contrast(check, log_ratio(worse, better, paired=paired))


def _worse_first(
    before: Sequence[float], after: Sequence[float], check: Check
) -> tuple[Sequence[float], Sequence[float]]:
    """Order two sides' figures so that their ratio is over 1 if the candidate is worse."""
    if check.guard_margin:
        least = next(guard.least for guard in GUARDS.values() if guard.metric == check.subject)
        before, after = ([max(value, least) for value in side] for side in (before, after))
    return (before, after) if find_metric(check.subject).higher_is_better else (after, before)


def _slowdown(log: float, check: Check) -> float:
    """Return the throughput lost, or latency gained, as a share of the baseline's."""
    log = min(max(log, -MAX_LOG), MAX_LOG) if math.isfinite(log) else log
    return -math.expm1(-log) if find_metric(check.subject).higher_is_better else math.expm1(log)


def _change(slowdown: float) -> str:
    return f"{abs(slowdown):.1%} {'slower' if slowdown > 0 else 'faster'}"


def rule_on_all(found: Sequence[Check | Contrast], margin: float, alpha: float) -> list[Check]:
    """Decide every check. Holm's correction applies only to fails: a pass needs all to pass.

    The guards are corrected apart, so that they take no power from the gated metrics.
    """
    contrasts = {at: each for at, each in enumerate(found) if isinstance(each, Contrast)}
    significant: dict[int, bool] = {}
    for guards in (False, True):
        family = [at for at, each in contrasts.items() if bool(each.check.guard_margin) is guards]
        p_values = [contrasts[at].worse.p_value() for at in family]
        significant |= zip(family, holm(p_values, alpha), strict=True)
    return [
        _rule_on(each, significant[at], each.check.guard_margin or margin, alpha)
        if isinstance(each, Contrast)
        else each
        for at, each in enumerate(found)
    ]


def _rule_on(contrast: Contrast, significant: bool, margin: float, alpha: float) -> Check:
    def slowdown(log: float) -> float:
        return _slowdown(log, contrast.check)

    def would_decide(growth: float) -> bool:
        later = contrast.worse.with_more(growth).reach(alpha)
        if reach > ceiling > 2 * later:  # The mean is too noisy to trust, so go by the width alone.
            return True
        return later < centre if value > margin else slowdown(centre + later) < ceiling

    ceiling = margin * GUARD_CEILING if contrast.check.guard_margin else margin
    centre, reach = contrast.worse.mean, contrast.worse.reach(alpha)
    value, low, high = (slowdown(centre + step) for step in (0, -reach, reach))
    check = replace(contrast.check, slowdown=Estimate(value, low, high))
    change = _change(value)
    if value > margin and significant:
        reason = f"{change}, and at least {low:.1%} slower."
        return replace(check, outcome=Outcome.FAIL, reason=reason)
    if value < margin and high < ceiling:
        worst = f"at worst {high:.1%} slower" if high > 0 else "surely no slower"
        return replace(check, outcome=Outcome.PASS, reason=f"{change}, and {worst}.")
    reason = (
        f"{change}, but it could be {high:.1%} slower. The smallest change that these runs "
        f"could have shown is {slowdown(reach):.1%}."
    )
    growth = next(filter(would_decide, GROWTHS), None)
    return replace(check, outcome=Outcome.INCONCLUSIVE, reason=reason, growth=growth)
