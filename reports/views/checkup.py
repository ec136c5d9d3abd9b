"""The view of `bench URL`: one user's speed, the peak, where latency takes off, and the cause."""

from collections.abc import Iterator
from pathlib import Path

from harness.budget import in_words
from harness.results.checkup import Checkup
from harness.results.findings import Verdict
from harness.results.folder import PLAN
from harness.results.run import Cell, Results
from reports.document import Block, NextCommand, Note, Paragraph, Summary, Table, Tone, note_list
from reports.grouping import collected
from reports.numbers import counted, listed, number
from reports.views.bench import columns
from reports.views.bench.grid import Grid
from reports.views.bench.next_step import EXAMPLE_SLO, step
from reports.views.bench.tables import with_figures

COLUMNS = (
    columns.OUTPUT,
    *map(columns.metric, ("ttft.p50", "tpot.p50", "e2e.p50")),
    columns.BATCH,
    columns.GOODPUT,
)
MARKS = {Verdict.SUSPECT: " !", Verdict.INVALID: " ✗"}
SUBJECTS = {
    "batch_limit": "batch size",
    "kv_capacity": "KV memory",
    "prefix_cache": "prefix reuse",
    "long_prompts": "long prompts",
    "rate_limit": "request quota",
}


def summary(results: Results, checkup: Checkup, grid: Grid) -> Summary:
    notes = [*_causes(results, checkup), *_blind_spots(checkup)]
    return Summary(
        answer=[*_figures(results, checkup), *note_list(notes)],
        tables=[_table(grid)] if grid.points else [],
        fewest_rows=len(grid.points),
        limits=[_scope(checkup)],
    )


def opening(own: Summary) -> list[Block]:
    return [*own.answer, *own.tables, *note_list(own.limits)]


def _table(grid: Grid) -> Table:
    """Build the ramp's table with a short caption, to leave the screen to the diagnosis."""
    shown = with_figures(grid.points, COLUMNS)
    rows = [
        [
            point.level.figure + MARKS.get(point.verdict, ""),
            *(column.write(point.mean(column.figure)) for column in shown),
        ]
        for point in grid.points
    ]
    caption = "Times in ms: to the first token (TTFT), per later token (TPOT), and in all (E2E)."
    if any(point.verdict in MARKS for point in grid.points):
        caption += " ! is suspect and ✗ invalid: see the findings."
    return Table(["streams", *(column.heading for column in shown)], rows, caption=caption)


def next_step(results: Results, run: Path | None) -> NextCommand | None:
    """Suggest the command that follows a finished checkup, if its plan is at hand."""
    checkup = results.checkup
    if not (checkup and checkup.peak_streams and results.complete and run):
        return None
    if not (plan := (run if run.is_dir() else run.parent) / PLAN).is_file():
        return None
    if checkup.diagnosis:
        return step("send the same loads again after the change", "bench", plan)
    return step("find the highest rate within an SLO", "capacity", plan, "--slo", EXAMPLE_SLO)


def _figures(results: Results, checkup: Checkup) -> Iterator[Block]:
    cells = {cell.concurrency: cell for cell in results.cells if cell.verdict != Verdict.INVALID}
    if not checkup.peak_streams or not cells:
        yield Paragraph(f"There is no speed to report: {checkup.ended}.", Tone.BAD)
        return
    alone, top = cells.get(1), max(streams or 0 for streams in cells)
    sentences = [_one_user(checkup, alone)] if alone else []
    rate = f"{number(checkup.peak_tokens_per_s)} output tok/s"
    if checkup.peak_tokens_per_s is None:
        rate = f"{number(cells[checkup.peak_streams].requests_per_s)} req/s"
    peak = f"{rate}, reached at {counted(checkup.peak_streams, 'stream')}"
    if checkup.peak_streams == top:
        sentences.append(f"The peak throughput is at least {peak}.")
    else:
        sentences.append(f"The peak throughput is {peak}.")
    if alone and (streams := checkup.take_off_streams):
        change = _slowdown(alone, cells[streams])
        sentences.append(f"Latency takes off at {counted(streams, 'stream')}{change}.")
    elif top > 1:
        sentences.append(f"Latency had not taken off at {counted(top, 'stream')}.")
    yield Paragraph(" ".join(sentences), Tone.STRONG)


def _one_user(checkup: Checkup, alone: Cell) -> str:
    if checkup.one_user_tokens_per_s and alone.ttft_ms.p50:
        rate, wait = number(checkup.one_user_tokens_per_s), number(alone.ttft_ms.p50)
        return f"One user gets {rate} tok/s, after {wait} ms for the first token."
    return f"One user gets a whole reply in {number(alone.e2e_ms.p50)} ms."


def _slowdown(alone: Cell, loaded: Cell) -> str:
    """Name the latency that grew most between one stream and this load."""
    changes = {
        name: (before, after)
        for name in ("TTFT", "TPOT", "E2E")
        if (before := getattr(alone, f"{name.lower()}_ms").p50)
        and (after := getattr(loaded, f"{name.lower()}_ms").p50)
    }
    if not changes:
        return ""
    name = max(changes, key=lambda each: changes[each][1] / changes[each][0])
    before, after = map(number, changes[name])
    return f", where {name} has gone from {before} to {after} ms"


def _causes(results: Results, checkup: Checkup) -> Iterator[Note]:
    yield from (Note(each.message, each.advice, Tone.WARN) for each in checkup.diagnosis)
    if not checkup.diagnosis and checkup.peak_streams:
        so_far = "" if results.complete and not checkup.unchecked else " in what could be checked"
        yield Note(f"No fault was found{so_far}.", tone=Tone.GOOD)
    if limit := checkup.limit:
        yield Note(limit.message, limit.advice)


def _blind_spots(checkup: Checkup) -> Iterator[Note]:
    """Say what the checkup could not look for, and what would let it see more."""
    reasons = collected((why, SUBJECTS.get(name, name)) for name, why in checkup.unchecked.items())
    if reasons:
        unchecked = (f"{listed(subjects)} ({why})" for why, subjects in reasons.items())
        yield Note(f"Not checked: {'; '.join(unchecked)}.")
    if checkup.see_more:
        yield Note(f"Without /metrics, this rests on the client's timings. {checkup.see_more}")


def _scope(checkup: Checkup) -> Note:
    passed = [SUBJECTS.get(bound, bound) for bound in checkup.ruled_out]
    return Note(
        (f"These loads showed no trouble with {listed(passed)}. " if passed else "")
        + f"The load went no higher because {checkup.ended}. It used at most "
        f"{checkup.tokens_sent:,} tokens, within a budget of {in_words(checkup.budget_s)}."
    )
