"""Reports whether a run's figures can be trusted, and how many repeats they need."""

import math
from collections.abc import Iterator, Sequence

from harness.answers.acceptance import Answered, judge_run, unranked
from harness.metrics import statistics
from harness.metrics.standing import MARGIN
from harness.results.engines import EngineRecord
from harness.results.findings import SERVED_BY_ALL, Finding, Severity, Verdict
from harness.results.metrics import Estimate
from harness.results.run import STALL_CODES, Addition, Command, Results
from reports.document import Block, Code, Note, Paragraph, Tone, advising_once, note_list
from reports.grouping import collected, grouped
from reports.numbers import counted, listed
from reports.views.bench import columns
from reports.views.bench.grid import Grid, Point, grid_of
from reports.views.bench.tables import MARKS, NOTED, TONES

MOST_SAMPLE_CHARACTERS = 200
MOST_NAMED = 4  # Of the engines in one sentence. The tables mark every one.
MOST_CAUSES = 2  # A summary explains this many failed engines, and this many invalid causes.

ANSWER_STYLES = {
    Answered.ACCEPTABLE: (Tone.GOOD, "✓"),
    Answered.UNKNOWN: (Tone.WARN, "?"),
    Answered.WRONG: (Tone.BAD, "✗"),
}

WIDE = 0.25  # An interval wider than this share of its figure says little.
NARROW = 0.1  # The width that the recommended repeats aim for.
USUAL_REPEATS = 3
MOST_REPEATS = 30  # Beyond this, a quieter machine or longer cells cost less.


def warnings(results: Results) -> list[Block]:
    """Build the warnings that a reader must see before any figure."""
    found, out = judge_run(results), unranked(results)
    references = {check.engine: check.reference for check in results.agreement if not check.agrees}
    causes = collected(
        ((each.outcome, references.get(label, label)), label)
        for label, each in found.items()
        if label in out and (each.outcome is Answered.WRONG or results.made_by is not Command.TUNE)
    )
    sentences = [_not_ranked(labels, *cause) for cause, labels in causes.items()]
    if shortfall := results.shortfall:
        sentences.insert(0, f"This run is incomplete: {shortfall}. --resume measures the rest.")
    invalid = sum(cell.verdict == Verdict.INVALID for cell in results.cells)
    if invalid and results.made_by is not Command.CAPACITY:  # It overloads engines on purpose.
        cells = counted(len(results.cells), "cell")
        verb = "is" if invalid == 1 else "are"
        sentences.append(f"{invalid} of {cells} {verb} invalid (✗) and left out of comparisons.")
    unfair = handicaps(results)
    return [Paragraph(" ".join(sentences), Tone.BAD), *unfair] if sentences else unfair


def _not_ranked(labels: Sequence[str], outcome: Answered, reference: str) -> str:
    gives, it_is = ("give", "they are") if labels[1:] else ("gives", "it is")
    if outcome is Answered.UNKNOWN:
        return f"The answers of {listed(labels)} could not be judged, so {it_is} not ranked."
    answers = "wrong answers" if reference in labels else f"different answers from {reference}"
    return f"{listed(labels)} {gives} {answers}, so {it_is} not ranked."


def handicaps(results: Results, where: str = "") -> list[Block]:
    """Warn about engine builds that are unfairly slow, with one warning per cause."""
    engines = results.environment.engines
    held_back = collected((text, each.label) for each in engines for text in each.handicaps)
    return [
        Paragraph(f"{listed(labels, MOST_NAMED)}{where}: {text}", Tone.WARN)
        for text, labels in held_back.items()
    ]


def caveat(results: Results) -> list[Block]:
    """Build the warning that follows the answer, so that the two are quoted together."""
    counted_cells = (cell for point in grid_of(results).points for cell in point.usable)
    suspect = sum(cell.verdict == Verdict.SUSPECT for cell in counted_cells)
    share = f"{suspect} of {counted(len(results.cells), 'cell')} {'is' if suspect == 1 else 'are'}"
    doubts = [f"{share} suspect (!): see the findings."] if suspect else []
    if invalid := _fewest_valid_replies(results):
        doubts.append(f"The share of valid tool calls and JSON was as low as {listed(invalid)}.")
    narrowed = (each for each in results.workloads if each.name.endswith(SERVED_BY_ALL))
    doubts += [note for workload in narrowed for note in workload.notes]
    return [Paragraph(" ".join(doubts), Tone.WARN)] if doubts else []


def _fewest_valid_replies(results: Results) -> list[str]:
    """List the lowest share of valid replies for each engine that gave an invalid one."""
    lowest: dict[str, float] = {}
    for cell in results.cells:
        if cell.valid_reply_share is not None:
            lowest[cell.engine] = min(cell.valid_reply_share, lowest.get(cell.engine, 1))
    return [f"{share:.1%} for {engine}" for engine, share in lowest.items() if share < 1]


def trust(results: Results, grid: Grid, more: Sequence[Note] = ()) -> list[Block]:
    """Build the Findings section: verdicts, failed requests, notes and engines' errors."""
    notes = [
        *_all_valid(results),
        *_verdicts(grid, Severity.INVALID),
        *_failures(grid.points),
        *_verdicts(grid, Severity.SUSPECT),
        *_passing_stalls(grid),
        *_too_few_repeats(grid),
        *_extra_repeats(grid),
        *_footnotes(grid),
        *_answers(results),
        *_probes(results),
        *(Note(note) for note in results.notes),
        *more,
    ]
    blocks = note_list(advising_once(notes))
    for engine in (engine for engine in results.environment.engines if engine.error):
        reason, log = _why_it_failed(engine)
        blocks.append(Paragraph(reason, Tone.BAD))
        blocks += [Code(log, "text")] if log.strip() else []
    return blocks


def alarms(engines: Sequence[EngineRecord], grid: Grid) -> list[Note]:
    """List, for a summary, every engine that failed or has an invalid cell."""
    failed = [engine for engine in engines if engine.error]
    notes = []
    for engine in failed[:MOST_CAUSES]:
        reason, log = _why_it_failed(engine)
        last = "".join(f" {_clipped(line)}" for line in log.strip().splitlines()[-1:])
        notes.append(Note(_clipped(reason) + last, tone=Tone.BAD, mark="✗"))
    if more := [engine.label for engine in failed[MOST_CAUSES:]]:
        notes.append(Note(f"{listed(more)} failed too.", tone=Tone.BAD, mark="✗"))
    labels = {engine.label for engine in failed}
    ran = [point for point in grid.points if point.engine not in labels]
    causes = list(_by_cause(ran, Severity.INVALID).items())
    notes += [_cause(grid, *cause, Severity.INVALID) for cause in causes[:MOST_CAUSES]]
    if more := list({point.engine: 0 for _, hit in causes[MOST_CAUSES:] for point in hit}):
        text = f"Cells of {listed(more)} are invalid for other reasons."
        notes.append(Note(text, tone=Tone.BAD, mark="✗"))
    return notes


def in_brief(results: Results, more: Sequence[Note] = ()) -> list[Note]:
    """List, for a summary, the findings that affect the answer, most important first."""
    grid = grid_of(results)
    suspect = _by_cause(grid.points, Severity.SUSPECT)
    answers = list(_answers(results))
    wrong = [note for note in answers if note.tone in (Tone.BAD, Tone.WARN)]
    notes = [
        *wrong[:1],
        *(_cause(grid, *cause, Severity.SUSPECT) for cause in suspect.items()),
        *_failures([point for point in grid.points if point.usable]),
        *_passing_stalls(grid),
        *_too_few_repeats(grid),
        *more,
        *wrong[1:],
        *(Note(note) for note in results.notes),
    ] or ([] if results.made_by is Command.CAPACITY else _all_valid(results))
    return [*notes, *(note for note in answers if note not in wrong)]


def _all_valid(results: Results) -> list[Note]:
    valid = results.cells and all(cell.verdict == Verdict.VALID for cell in results.cells)
    return [Note("Every cell is valid.", tone=Tone.GOOD, mark="✓")] if valid else []


def _why_it_failed(engine: EngineRecord) -> tuple[str, str]:
    """Return a sentence that names the engine and its error, and the end of its log."""
    reason, _, log = (engine.error or "").partition("\n")
    return reason if reason.startswith(f"{engine.label} ") else f"{engine.label}: {reason}", log


def _clipped(text: str) -> str:
    return f"{text[:MOST_SAMPLE_CHARACTERS]}…" if len(text) > MOST_SAMPLE_CHARACTERS else text


def _passing_stalls(grid: Grid) -> Iterator[Note]:
    for point in grid.points:
        for cell in point.replaced:
            stall = next(found for found in cell.findings if found.code in STALL_CODES)
            yield Note(
                f"{point.engine} {grid.place([point])} stalled in repeat {cell.repeat + 1}, and "
                f"not when it was measured again. {stall.message}",
                "The figures use the second measurement, and results.json has both.",
                Tone.WARN,
            )


def _extra_repeats(grid: Grid) -> list[Note]:
    extended = {
        (point.workload, point.level): point
        for point in grid.points
        if any(cell.added_for is Addition.UNDECIDED for cell in point.cells)
    }
    places = listed([grid.place([point]) for point in extended.values()], MOST_NAMED)
    text = f"The planned repeats left the answer undecided {places}, so more were added."
    return [Note(text, tone=Tone.MUTED)] if places else []


def _too_few_repeats(grid: Grid) -> list[Note]:
    repeated = any(len(point.usable) > 1 for point in grid.points)
    if not repeated or not (repeats := repeats_wanted(grid)):
        return []
    text = f"Some 95% intervals are wider than ±{WIDE:.0%}. {repeats_advice(repeats)}"
    return [Note(text, tone=Tone.WARN)]


def _by_cause(points: Sequence[Point], severity: Severity) -> dict[str, list[Point]]:
    return collected((code, point) for point in points for code in _found(point, severity))


def _cause(grid: Grid, code: str, hit: Sequence[Point], severity: Severity) -> Note:
    """Describe a finding with the first engine's evidence, and name the other engines."""
    (engine, points), *others = grouped(hit, lambda point: point.engine).items()
    finding, verdict = _found(points[-1], severity)[code], Verdict(severity)
    text = f"{engine} {grid.place(points)} is {verdict}{_in_some(points, code)}. {finding.message}"
    if code in STALL_CODES and any(sum(c.stalled for c in p.cells) > 1 for p in points):
        text += " The stall recurred, so the figures include it."
    if others:
        text += f" This also applies to {listed([label for label, _ in others], MOST_NAMED)}."
    return Note(text, finding.advice, TONES[verdict], MARKS[verdict])


def _in_some(points: Sequence[Point], code: str) -> str:
    cells = [cell for point in points for cell in point.cells]
    count = sum(any(found.code == code for found in cell.findings) for cell in cells)
    return f" in {count} of {len(cells)} repeats" if count < len(cells) else ""


def _found(point: Point, severity: Severity) -> dict[str, Finding]:
    replaced = point.replaced
    findings = (found for cell in point.cells if cell not in replaced for found in cell.findings)
    return {finding.code: finding for finding in findings if finding.severity == severity}


def _verdicts(grid: Grid, severity: Severity) -> Iterator[Note]:
    """Yield a note per engine and finding, with the evidence from its heaviest load."""
    alike: dict[tuple[str, str, str], list[list[Point]]] = {}
    for points in grouped(grid.points, lambda point: point.engine).values():
        for code, hit in _by_cause(points, severity).items():
            alike.setdefault((code, grid.place(hit), _in_some(hit, code)), []).append(hit)
    for (code, _, _), hits in alike.items():
        # A caveat that many engines share has a common cause, such as a busy machine.
        if severity == Severity.SUSPECT and len(hits) > 2:
            hits = [[point for hit in hits for point in hit]]
        yield from (_cause(grid, code, hit, severity) for hit in hits)


def _failures(points: Sequence[Point]) -> Iterator[Note]:
    failures = collected(
        ((point.engine, failure.cause), failure)
        for point in points
        for cell in point.cells
        for failure in cell.failures
    )
    for (engine, cause), alike in failures.items():
        requests = counted(sum(failure.count for failure in alike), "request")
        yield Note(f"{engine}: {requests} failed ({cause}).", _clipped(alike[0].sample), Tone.WARN)


def _footnotes(grid: Grid) -> Iterator[Note]:
    """Yield each finding that does not change a verdict once, however many cells have it."""
    notes = [(point, _found(point, Severity.NOTE)) for point in grid.points]
    for code in dict.fromkeys(code for _, found in notes for code in found):
        (point, finding), *others = [(p, found[code]) for p, found in notes if code in found]
        where = f"{point.engine} {grid.place([point])}"
        if others:
            where += f", and {counted(len(others), 'other case')}"
        mark = NOTED if finding.figures else ""
        yield Note(
            f"{finding.message.removesuffix('.')} ({where}).", finding.advice, Tone.MUTED, mark
        )


def _answers(results: Results) -> Iterator[Note]:
    """Say of every engine whether its answers are acceptable, wrong or unknown, and why."""
    references = {check.engine: check.reference for check in results.agreement}
    found = judge_run(results)
    vouched = {references.get(label) for label, each in found.items() if each.may_win}
    alike = collected(
        ((each, references.get(label)), label)
        for label, each in found.items()
        if label in references or label not in vouched or not each.may_win
    )
    for (each, reference), labels in alike.items():
        against = f" against {reference}" if reference and reference not in labels else ""
        tone, mark = (Tone.MUTED, "") if each.waived else ANSWER_STYLES[each.outcome]
        outcome = "" if each.reason.startswith("Not judged") else f"{each.outcome.capitalize()}. "
        yield Note(f"Answers of {listed(labels)}{against}: {outcome}{each.reason}", "", tone, mark)


def _probes(results: Results) -> Iterator[Note]:
    if results.made_by is Command.BENCH and results.cells and not results.verification:
        text = "This run sent no probes, which check answers under load."
        yield Note(text, "Run tokendyno verify for that.", Tone.MUTED)
    for each in results.verification:
        if not each.faults:
            yield Note(f"{each.engine}: {each.covered}", tone=Tone.MUTED)
        for fault in each.faults:
            file = fault.example and fault.example.request_file
            advice = f"The request is in {file}. " if file else ""
            advice += "To see the conditions, run tokendyno verify with the same options."
            yield Note(f"{each.engine} under probes: {fault.message}", advice, Tone.WARN)


def _repeats_for_mean(estimate: Estimate, repeats: int) -> int:
    """Return the repeats that would narrow a mean's interval to NARROW, at the same variance."""
    reach = (estimate.high or estimate.value) / estimate.value - 1
    return statistics.samples_for(reach / NARROW, repeats, MOST_REPEATS)


def repeats_to_decide(ratio: Estimate | None, repeats: int) -> int:
    """Return the repeats that would move an interval off the margin, at the same ratio."""
    if ratio is None or ratio.high is None:
        return max(USUAL_REPEATS, 2 * repeats)
    room = abs(abs(math.log(ratio.value)) - math.log1p(MARGIN))
    factor = math.log(ratio.high / ratio.value) / room if room else math.inf
    return statistics.samples_for(factor, repeats, MOST_REPEATS)


def repeats_advice(repeats: int) -> str:
    return f"Run with --repeats {repeats}{' or more' if repeats >= MOST_REPEATS else ''}."


def repeats_wanted(grid: Grid) -> int | None:
    """Return the number of repeats to recommend, or None if the run had enough."""
    if all(len(point.usable) < 2 for point in grid.points):
        return USUAL_REPEATS
    wanted = [
        _repeats_for_mean(estimate, len(point.usable))
        for workload in grid.workloads
        for figure in [columns.ranking(grid.on(workload)).figure]
        for point in grid.on(workload)
        if point.usable and (estimate := point.estimate(figure))
        if estimate.high and estimate.high > (1 + WIDE) * estimate.value
    ]
    return max(wanted, default=None)
