"""The view of `verify`: each engine's outcome, its faults, and what the probes went through."""

from collections.abc import Sequence
from pathlib import Path

from harness.paths import private
from harness.results.folder import PLAN
from harness.results.run import Results
from harness.results.verification import Condition, Count, Fault, FaultKind, Verification
from reports.charts.chart import Chart, Line, Lines
from reports.document import (
    Block,
    Code,
    Document,
    Entry,
    FileOnly,
    NextCommand,
    Note,
    Paragraph,
    Summary,
    Table,
    Text,
    Tone,
    note_list,
    one_line,
    section,
)
from reports.numbers import MISSING, listed, percent, whole
from reports.views.bench import setup
from reports.views.bench.next_step import step

TONES = {"pass": Tone.GOOD, "fail": Tone.BAD, "unknown": Tone.WARN}
FAULTS = {
    FaultKind.CROSSTALK: "cross-talk",
    FaultKind.NOT_FINITE: "logprobs that are not finite",
    FaultKind.GARBAGE: "garbage",
    FaultKind.EARLY_END: "early ends",
    FaultKind.ERROR: "server errors",
    FaultKind.LOST_RECALL: "lost recall",
    FaultKind.OTHER_OUTPUT: "other greedy output",
    FaultKind.INVALID_OUTPUT: "invalid tool calls or JSON",
    FaultKind.DIED: "a crash or a hang",
}
CONDITIONS = {
    Condition.BATCH: "a full batch",
    Condition.CACHE_HIT: "prefix-cache hits",
    Condition.PREEMPTION: "preemption",
    Condition.CANCEL: "cancelled neighbours",
}
SEEN = {
    Condition.BATCH: "under load",
    Condition.CACHE_HIT: "after a prefix-cache hit",
    Condition.PREEMPTION: "during preemptions",
    Condition.CANCEL: "near a cancelled request",
}
SHOWN_CHARACTERS = 160
MOST_PANELS = 3
WORST_FIRST = ("fail", "unknown", "pass")


def document(results: Results, run: Path | None, title: str, subtitle: str) -> Document:
    appendix = FileOnly(section("Reproduce", setup.reproduction(results)))
    return Document(title, [*_blocks(results, run), appendix], subtitle, _summary(results, run))


def _summary(results: Results, run: Path | None) -> Summary:
    found = results.verification
    failed = next((each for each in found if each.faults), None)
    example = _example(failed.faults[0], run, brief=True) if failed else []
    # Beside a fault and its example, only the table has room for the engines that passed.
    stated = [each for each in found if not (failed and each.outcome == "pass")]
    # A screen has room for three sentences, or for two beside a longer table.
    worst = sorted(stated, key=lambda each: WORST_FIRST.index(each.outcome))
    stated = [each for each in stated if each in worst[: 3 if len(found) <= 3 else 2]]
    left = {each.outcome for each in found if each not in stated}
    unstated = ["what a pass rules out"] if "pass" in left else []
    unstated += ["the other reasons"] if left - {"pass"} else []
    return Summary(
        answer=_answers(results, stated, example),
        tables=[_outcomes(found)],
        findings=[note for each in found for note in _not_reached(each, found)],
        next_step=_next_step(results, run),
        rest=[*unstated, "recall by depth", "the conditions"],
    )


def _blocks(results: Results, run: Path | None) -> list[Block]:
    found = results.verification
    faults = [block for each in found for block in _faults(each, found, run)]
    notes = [Note(f"{_name(each, found)}: {text}") for each in found for text in each.notes]
    return [
        *_answers(results, found),
        _outcomes(found),
        *section("Faults", faults),
        *section("Recall by depth", [*_charts(found), *_depths(found)]),
        *section("Conditions", _conditions(found)),
        *section("Notes", note_list([*notes, *map(Note, results.notes)])),
    ]


def _answers(
    results: Results, stated: Sequence[Verification], example: Sequence[Block] = ()
) -> list[Block]:
    """State these engines' outcomes. The example goes under the first that failed."""
    found, stopped = results.verification, "This run stopped early. --resume verifies the rest."
    shown: list[Block] = [] if results.complete else [Paragraph(stopped, Tone.BAD)]
    for each in stated:
        shown.append(Paragraph(_answer(each, _name(each, found)), TONES[each.outcome]))
        if each.faults:
            shown, example = [*shown, *example], ()
    return shown


def _answer(each: Verification, name: str) -> str:
    if each.outcome == "unknown":
        return f"{name} is unknown at {each.load}. {each.reason}"
    if each.outcome == "fail":
        return f"{name} fails at {each.load}, with {_described(each.faults[0])}. {each.reason}"
    deepest = max(recall.prompt_tokens for recall in each.depths)
    other = (
        f", or another wrong reply in 1 of {1 / each.rarest_miss:,.0f}" if each.rarest_miss else ""
    )
    return (
        f"{name} passes at {each.load}, on prompts of up to {deepest:,} tokens. {each.reason} They "
        f"would catch cross-talk or garbage in 1 of {1 / (each.rarest_fault or 1):,.0f} requests"
        f"{other}, 95% of the time."
    )


def _described(fault: Fault) -> str:
    """Name a fault and the conditions in which it was seen."""
    when = [SEEN[condition] for condition in fault.conditions]
    when += [f"beyond {fault.beyond_tokens:,} tokens"] if fault.beyond_tokens else []
    if fault.example and Condition.BATCH not in fault.conditions:
        when.append("even alone")
    return f"{FAULTS[fault.kind]} {', '.join(when)}".strip()


def _name(each: Verification, found: Sequence[Verification]) -> str:
    several = len({other.workload for other in found}) > 1
    return f"{each.engine} on {each.workload}" if several else each.engine


def _outcomes(found: Sequence[Verification]) -> Table:
    headings = ["engine", "outcome", "probes", "cross-talk", "recall alone", "recall loaded"]
    graded = any(each.valid_alone for each in found)
    rows: list[list[Entry]] = []
    for each in found:
        figures = [whole(each.probes), whole(each.crosstalk if each.probes else None)]
        figures += [percent(each.recall_alone), percent(each.recall_loaded)]
        figures += [_of(each.valid_alone), _of(each.valid_loaded)] if graded else []
        rows.append([_name(each, found), Text(each.outcome, TONES[each.outcome]), *figures])
    caption = "A probe holds a random code, and recall is the share of probes that repeated theirs."
    if graded:
        headings += ["valid alone", "valid loaded"]
        caption += " Valid: of the same requests with tools or a schema."
    return Table(headings, rows, prose=[1], caption=caption)


def _faults(each: Verification, found: Sequence[Verification], run: Path | None) -> list[Block]:
    shown: list[Block] = []
    for fault in each.faults:
        shown.append(Paragraph(f"{_name(each, found)}: {_described(fault)}.", Tone.STRONG))
        shown += [Paragraph(fault.message), *_example(fault, run)]
    if shown and (again := _repeating(each, run)):
        shown.append(Code(f"# To {again.purpose}\n{again.command}"))
    return shown


def _example(fault: Fault, run: Path | None, brief: bool = False) -> list[Block]:
    if not (example := fault.example):
        return []
    lines = {"request": example.request, "expected": example.expected, "reply": example.reply}
    if brief:
        lines = {name: _clipped(text) for name, text in lines.items()}
    if file := example.request_file:
        lines["saved in"] = private(str(_folder(run) / file)) if run else file
    text = "\n".join(f"{name:8}  {one_line(words) or '(empty)'}" for name, words in lines.items())
    return [Code(text, language="text")]


def _clipped(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def _charts(found: Sequence[Verification]) -> list[Block]:
    panels = [_panel(each, _name(each, found)) for each in found if each.depths]
    caption = "Each point is the share of probes whose code was repeated. Equal points overlap."
    return [
        Chart(
            f"recall-{1 + at // MOST_PANELS}",
            "Recall against depth",
            panels[at : at + MOST_PANELS],
            caption,
            names=["alone", "under load"],
        )
        for at in range(0, len(panels), MOST_PANELS)
    ]


def _panel(each: Verification, name: str) -> Lines:
    depths = [recall for recall in each.depths if not recall.midway]
    tokens = [recall.prompt_tokens for recall in depths]
    counts = {"alone": [d.alone for d in depths], "under load": [d.loaded for d in depths]}
    lines = [
        Line(how, tokens, [None if count.share is None else 100 * count.share for count in those])
        for how, those in counts.items()
    ]
    return Lines(f"prompt tokens, {name}", "recall, %", lines, x_levels=True)


def _depths(found: Sequence[Verification]) -> list[Block]:
    rows: list[list[Entry]] = [
        [
            "" if at else _name(each, found),
            whole(recall.prompt_tokens),
            "in the middle" if recall.midway else "at the start",
            _of(recall.alone),
            _of(recall.loaded),
        ]
        for each in found
        for at, recall in enumerate(each.depths)
    ]
    headings = ["engine", "prompt tokens", "code", "alone", "under load"]
    return [Table(headings, rows, prose=[2])] if rows else []


def _conditions(found: Sequence[Verification]) -> list[Block]:
    words = {True: Text("yes", Tone.GOOD), False: Text("no", Tone.WARN), None: Text("unknown")}
    rows: list[list[Entry]] = [
        [
            "" if at else _name(each, found),
            CONDITIONS[part.condition],
            words[part.reached],
            _of(part.probes),
            part.evidence,
        ]
        for each in found
        for at, part in enumerate(each.coverage)
    ]
    headings = ["engine", "condition", "reached", "probes right", "evidence"]
    return [Table(headings, rows, keys=2, prose=[2, 4])] if rows else []


def _not_reached(each: Verification, found: Sequence[Verification]) -> list[Note]:
    """Say which conditions a pass covers, and which it may not."""
    if each.outcome != "pass":
        return []
    openings = {True: "Reached", False: "Not reached:", None: "The server does not report"}
    sentences = [
        f"{opening} {listed(names)}."
        for reached, opening in openings.items()
        if (names := [CONDITIONS[c.condition] for c in each.coverage if c.reached is reached])
    ]
    spared = any(c.condition is Condition.PREEMPTION and c.reached is False for c in each.coverage)
    advice = "To reach preemption, give it less KV memory, as with --kv-cache-gb." if spared else ""
    return [Note(f"{_name(each, found)}: {' '.join(sentences)}", advice)]


def _next_step(results: Results, run: Path | None) -> NextCommand | None:
    if run is None or not (_folder(run) / PLAN).is_file():
        return None
    found, folder = results.verification, _folder(run)
    if failed := next((each for each in found if each.faults), None):
        return _repeating(failed, run)
    if not results.complete or any("--budget" in each.reason for each in found):
        return step("send more probes", "verify", "--resume", "--out", folder, "--budget", "10m")
    if all(each.outcome == "pass" for each in found):
        return step("measure the speed", "bench", folder / PLAN)
    return step("read the evidence", "report", run, "--full")


def _repeating(each: Verification, run: Path | None) -> NextCommand | None:
    plan = _folder(run) / PLAN if run else Path(PLAN)
    if run and not plan.is_file():
        return None
    purpose = "repeat the fault with new codes" + ("" if run else ", in the run's folder")
    return step(purpose, "verify", plan, "--engine", each.engine)


def _folder(run: Path) -> Path:
    return run if run.is_dir() else run.parent


def _of(count: Count | None) -> str:
    return f"{count.right:,} of {count.total:,}" if count and count.total else MISSING
