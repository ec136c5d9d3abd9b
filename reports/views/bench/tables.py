"""Builds tables with a row per point, and formats their estimates, ratios and verdicts."""

from collections.abc import Sequence

from harness.metrics.standing import Figure, Standing
from harness.results.findings import Verdict
from reports.document import Entry, Footnote, Table, Text, Tone
from reports.numbers import MISSING, with_interval
from reports.views.bench.columns import Column
from reports.views.bench.grid import Grid, Point, token_rate

MARKS = {Verdict.VALID: "", Verdict.SUSPECT: "!", Verdict.INVALID: "✗"}
TONES = {Verdict.VALID: Tone.PLAIN, Verdict.SUSPECT: Tone.WARN, Verdict.INVALID: Tone.BAD}
FOOTNOTES = {
    Verdict.SUSPECT: Footnote("suspect", "! Suspect: the figure may mislead. See the findings."),
    Verdict.INVALID: Footnote("invalid", "✗ Invalid: the figure is left out of comparisons."),
}
NOTED = "†"
LEVEL_HEADINGS = {"stream": "concurrency", "req/s": "req/s"}
# An interval on a ratio is asymmetric. Beyond this share of the ratio, "±" would mislead.
WIDE_INTERVAL = 0.25
NO_LEAD = (Standing.TIE, Standing.UNDECIDED)


def unless_clear(standing: Standing) -> str:
    """Return the words that follow a ratio in a sentence, if it shows no lead."""
    return {Standing.TIE: " (a tie)", Standing.UNDECIDED: " (undecided)"}.get(standing, "")


def marked(text: str, point: Point, footnotes: tuple[Footnote, ...] = ()) -> Entry:
    verdict = point.verdict
    if verdict == Verdict.VALID:
        return Text(text, footnotes=footnotes) if footnotes else text
    footnotes = (FOOTNOTES[verdict], *footnotes)
    return Text(f"{text} {MARKS[verdict]}".strip(), TONES[verdict], footnotes)


def estimate_entry(point: Point | None, column: Column) -> Entry:
    """Write the mean of the repeats with its interval, and the marks for notes and verdict."""
    if point is None:
        return MISSING
    if not point.usable:
        return marked(column.write(point.mean(column.figure)), point)
    footnotes = _notes_on(point, column)
    text = (NOTED if footnotes else "") + with_interval(point.estimate(column.figure))
    return marked(text, point, footnotes)


def _notes_on(point: Point, column: Column) -> tuple[Footnote, ...]:
    return tuple(
        Footnote(finding.code, f"{NOTED} E.g. {point.engine} at {point.level}: {finding.message}")
        for cell in point.shown
        for finding in cell.findings
        if finding.marks(column.name)
    )


def ratio_between(
    grid: Grid, a: Point | None, b: Point | None, figure: Figure = token_rate
) -> Entry:
    if a is None or b is None:
        return MISSING
    ratio, standing = grid.contest(a, b, figure)
    if ratio is None:
        return MISSING
    places = 1 if ratio.value >= 9.995 else 2 if ratio.value >= 0.095 else 3
    text = f"{ratio.value:,.{places}f}"
    if ratio.half_width is not None and ratio.half_width <= WIDE_INTERVAL * ratio.value:
        text += f" ± {ratio.half_width:.{places}f}"
    elif ratio.half_width is not None:
        text += f" ({ratio.low:,.{places}f}–{ratio.high:,.{places}f})"
    return Text(f"{text} {standing}", Tone.MUTED) if standing in NO_LEAD else text


def figure_entry(point: Point, column: Column) -> Entry:
    value = point.mean(column.figure)
    if footnotes := _notes_on(point, column):
        return Text(NOTED + column.write(value), Tone.MUTED, footnotes)
    return column.write(value) if point.usable else Text(column.write(value), Tone.MUTED)


def row_names(
    grid: Grid, points: Sequence[Point], engines: bool = True
) -> tuple[list[str], list[list[Entry]]]:
    """Return the headings and entries that name each point. A repeated name is written once."""
    units = {point.level.unit for point in points}
    unit = LEVEL_HEADINGS.get(units.pop()) if len(units) == 1 else None
    headings = ["workload", unit or "load"]
    rows: list[list[Entry]] = []
    for before, point in zip([None, *points], points, strict=False):
        same_workload = before is not None and before.workload == point.workload
        same_level = same_workload and before is not None and before.level == point.level
        level = point.level.figure if unit else str(point.level)
        rows.append(["" if same_workload else point.workload, "" if same_level else level])
    # What the whole run has in common needs no column.
    if len(grid.workloads) == 1 or len({point.level for point in grid.points}) == 1:
        constant = 0 if len(grid.workloads) == 1 else 1
        del headings[constant]
        for row in rows:
            del row[constant]
    if engines and len(grid.engines) > 1:
        headings.append(grid.noun)
        for row, point in zip(rows, points, strict=True):
            row.append(point.engine)
    return headings, rows


def with_figures(points: Sequence[Point], columns: Sequence[Column]) -> list[Column]:
    """Keep the columns that have a value to show."""

    def has_values(column: Column) -> bool:
        samples = [sample for point in points for sample in point.samples(column.figure)]
        return any(samples) if column.hide_zeros else bool(samples)

    return list(filter(has_values, columns))


def meanings(columns: Sequence[Column]) -> str:
    return " ".join(dict.fromkeys(column.meaning for column in columns if column.meaning))


def point_table(grid: Grid, columns: Sequence[Column], caption: str = "") -> list[Table]:
    """Build a table of means, with a row per point. Omit empty rows, columns and tables."""
    columns = with_figures(grid.points, columns)
    points = [
        point for point in grid.points if any(point.samples(column.figure) for column in columns)
    ]
    if not points:
        return []
    headings, rows = row_names(grid, points)
    for row, point in zip(rows, points, strict=True):
        row[-1] = marked(str(row[-1]), point)
        row += [figure_entry(point, column) for column in columns]
    all_headings = headings + [column.heading for column in columns]
    caption = f"{caption} {meanings(columns)}".strip()
    return [Table(all_headings, rows, keys=len(headings), caption=caption)]
