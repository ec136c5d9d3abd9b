"""The view of `gate`: its decision and reasons, as a document and as JUnit XML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from harness.gate.decision import Check, Decision, Outcome
from harness.results.metrics import CONFIDENCE
from harness.verdict.breakdown import Breakdown, Figure
from reports.document import (
    Block,
    Document,
    NextCommand,
    Note,
    Paragraph,
    Summary,
    Table,
    Text,
    Tone,
    note_list,
    section,
    with_cell_defined,
)
from reports.grouping import collected
from reports.numbers import MISSING, counted, listed, number, with_interval
from reports.render import junit
from reports.views.bench.next_step import step

TONES = {
    Outcome.PASS: Tone.GOOD,
    Outcome.INCONCLUSIVE: Tone.WARN,
    Outcome.NOT_COMPARABLE: Tone.BAD,
    Outcome.FAIL: Tone.BAD,
}
MARKS = {
    Outcome.PASS: "✓",
    Outcome.INCONCLUSIVE: "?",
    Outcome.NOT_COMPARABLE: "!",
    Outcome.FAIL: "✗",
}
ADVICE = {
    Outcome.INCONCLUSIVE: "Use longer cells, more repeats or a quieter machine. Rerunning until it "
    "passes would hide real slowdowns.",
    Outcome.NOT_COMPARABLE: "This never counts as a pass. Fix the cause, and run the gate again.",
}
MORE_TIME = "Give it a larger --budget, fewer loads or shorter answers."
CAPTION = (
    "Slowdown is lost throughput or added latency. A negative one means the candidate is faster. "
    "Its bounds are one-sided, and ± is a 95% interval."
)
MOST_NAMED = 3
KERNELS = "kernel, µs per output token"
HOLM = " It is not surely slower after Holm's correction for multiple tests."
JUNIT: dict[Outcome, Literal["passed", "failure", "error"]] = {
    Outcome.PASS: "passed",
    Outcome.INCONCLUSIVE: "error",
    Outcome.NOT_COMPARABLE: "error",
    Outcome.FAIL: "failure",
}


def gate_document(
    decision: Decision, subtitle: str, allow_inconclusive: bool, runs: Sequence[Path] = ()
) -> Document:
    """Build the gate's report. `runs` are the run folders that the suggested command names."""
    outcome = decision.outcome
    answer = Paragraph(_sentence(decision, allow_inconclusive), TONES[outcome])
    notes = [*_reasons(decision.checks, decision), *map(Note, decision.notes)]
    blocks = [
        answer,
        *_table(decision.checks, decision, CAPTION),
        *note_list(notes),
        *section("Where the time went", _breakdowns(decision)),
    ]
    return Document(
        f"Gate: {outcome}", with_cell_defined(blocks), subtitle, _summary(decision, answer, runs)
    )


def _summary(decision: Decision, answer: Paragraph, runs: Sequence[Path]) -> Summary:
    """Summarise the worst checks first. A check with no figures has no row, so it is an alarm."""
    checks = sorted(decision.checks, key=lambda check: bool(check.guard_margin))
    checks.sort(key=lambda check: -list(Outcome).index(check.outcome))
    if decision.outcome is not Outcome.PASS:  # Guards that held would crowd out the reasons.
        checks = [c for c in checks if c.outcome is not Outcome.PASS or not c.guard_margin]
    failed = (check for check in checks if check.outcome is not Outcome.PASS)
    unmeasured = collected((check.reason, check) for check in failed if not check.candidate)
    alarms = [_reason(alike, decision) for alike in unmeasured.values()]
    others = [check for check in checks if check.candidate or check.outcome is Outcome.PASS]
    return Summary(
        answer=[answer],
        tables=_table(checks, decision, "A negative slowdown means the candidate is faster."),
        alarms=alarms[:MOST_NAMED],
        limits=[Note(f"{cell}: {found.summary}") for cell, found in _by_cell(decision).items()],
        findings=[*alarms[MOST_NAMED:], *_reasons(others, decision), *map(Note, decision.notes)],
        next_step=_next_step(list(dict.fromkeys(runs))),
        rest=["the details"],
    )


def _next_step(runs: Sequence[Path]) -> NextCommand | None:
    verb = "compare" if runs[1:] else "report"
    return step("see every figure of both sides", verb, *runs, "--full") if runs else None


def _table(checks: Sequence[Check], decision: Decision, caption: str) -> list[Table]:
    columns = ("load", "metric", "baseline", "candidate", "slowdown", "bounds", "outcome")
    rows = [_row(check, decision) for check in checks if check.candidate]
    if any(check.guard_margin and check.candidate for check in checks):
        caption += " A guard's own margin is in brackets."
    return [Table(columns, rows, keys=2, prose=[6], caption=caption)] if rows else []


def _reasons(checks: Sequence[Check], decision: Decision) -> list[Note]:
    """Explain each check, except those that passed with figures in the table."""
    explained = [c for c in checks if c.outcome is not Outcome.PASS or not c.slowdown]
    return [_reason([check], decision) for check in explained]


def _reason(alike: Sequence[Check], decision: Decision) -> Note:
    names, first = listed([_name(check, decision) for check in alike], MOST_NAMED), alike[0]
    reason = first.reason + (HOLM if _excused_by_holm(first, decision.margin) else "")
    return Note(f"{names}: {reason}", tone=TONES[first.outcome], mark=MARKS[first.outcome])


def _by_cell(decision: Decision) -> dict[str, Breakdown]:
    """Return one breakdown per load, however many of its metrics failed."""
    return {_cell(check, decision): check.breakdown for check in decision.checks if check.breakdown}


def _breakdowns(decision: Decision) -> list[Block]:
    blocks: list[Block] = []
    for cell, breakdown in _by_cell(decision).items():
        blocks.append(Paragraph(f"{cell}: {breakdown.summary}"))
        for title, figures in (("figure", breakdown.figures), (KERNELS, breakdown.kernels)):
            if figures:
                columns = (title, "baseline", "candidate", "change")
                blocks.append(Table(columns, [_figure_row(figure) for figure in figures]))
    return blocks


def _figure_row(figure: Figure) -> list[str]:
    change = f"{figure.candidate / figure.baseline - 1:+.1%}" if figure.baseline else "new"
    return [figure.name, number(figure.baseline), number(figure.candidate), change]


def gate_junit(decision: Decision, allow_inconclusive: bool) -> str:
    cases = []
    for check in decision.checks:
        excused = allow_inconclusive and check.outcome is Outcome.INCONCLUSIVE
        outcome = "skipped" if excused else JUNIT[check.outcome]
        cases.append(junit.Case(_name(check, decision), outcome, check.reason))
    return junit.render("tokendyno gate", cases)


def _sentence(decision: Decision, allow_inconclusive: bool) -> str:
    outcome, margin = decision.outcome, _percent(decision.margin)
    worst = [check for check in decision.checks if check.outcome is outcome]
    names = listed(list(dict.fromkeys(check.subject for check in worst)), MOST_NAMED)
    share = f"{len(worst)} of {counted(len(decision.checks), 'check')} ({names})"
    guards = ", and the guards held" if any(check.guard_margin for check in worst) else ""
    gated = any(check.slowdown and not check.guard_margin for check in worst)
    limit = f" The margin is {margin}." if gated else ""
    sentence = {
        Outcome.PASS: f"Every check passed: any slowdown is under the margin of {margin}{guards}. "
        + _evidence(decision),
        Outcome.FAIL: f"The candidate failed {share}.{limit}",
        Outcome.INCONCLUSIVE: f"It is unclear whether the candidate passes {share}.{limit}",
        Outcome.NOT_COMPARABLE: f"In {share}, the two sides cannot be compared.",
    }[outcome]
    advice = ADVICE.get(outcome, "")
    if outcome is Outcome.INCONCLUSIVE and not decision.undecided():
        advice = ""  # No load is in doubt, so more samples cannot help.
    if decision.out_of_time:
        sentence, advice = f"{sentence} {decision.out_of_time}", MORE_TIME
    if outcome is Outcome.INCONCLUSIVE and allow_inconclusive:
        return f"{sentence} --allow-inconclusive accepts this."
    return f"{sentence} {advice}".strip()


def _percent(share: float) -> str:
    return f"{round(share * 100, 2):,g}%"


def _evidence(decision: Decision) -> str:
    """Say how many requests a pass saw, and how rare a failure it could have missed."""
    seen = f"The candidate was sent {counted(decision.requests, 'request')}"
    if decision.requests_failed:
        return f"{seen} and failed {decision.requests_failed:,}. The baseline failed some too."
    if not decision.requests:
        return ""
    unseen = 1 - (1 - CONFIDENCE) ** (1 / decision.requests)
    return f"{seen} and failed none, so it fails under {unseen * 100:.2g}% of them."


def _excused_by_holm(check: Check, margin: float) -> bool:
    """Tell whether a check would fail on its own, but not after Holm's correction."""
    slowdown = check.slowdown
    if check.outcome is not Outcome.INCONCLUSIVE or slowdown is None:
        return False
    return slowdown.value > (check.guard_margin or margin) and (slowdown.low or 0) > 0


def _cell(check: Check, decision: Decision) -> str:
    several = len({each.engine for each in decision.checks}) > 1
    return " · ".join(str(part) for part in (several and check.engine, check.point) if part)


def _name(check: Check, decision: Decision) -> str:
    return " · ".join(filter(None, (_cell(check, decision), check.subject)))


def _row(check: Check, decision: Decision) -> list[str | Text]:
    slowdown = check.slowdown
    return [
        _cell(check, decision),
        check.subject + (f" ({_percent(check.guard_margin)})" if check.guard_margin else ""),
        with_interval(check.baseline),
        with_interval(check.candidate),
        f"{slowdown.value:+.1%}" if slowdown else MISSING,
        f"{slowdown.low:+.1%} to {slowdown.high:+.1%}"
        if slowdown and slowdown.low is not None
        else MISSING,
        Text(check.outcome, TONES[check.outcome]),
    ]
