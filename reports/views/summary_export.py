"""Exports a summary as data: its sentences, and a row of means per engine and load."""

from msgspec.structs import replace

from harness.answers.acceptance import Answered, judge_run, unranked
from harness.results.findings import Verdict
from harness.results.run import Cell, Results
from reports.document import Block, Code, Document, Notes, Paragraph
from reports.render.spreadsheet import watch_row
from reports.views.bench import answer, bottlenecks, columns
from reports.views.bench.grid import grid_of, token_rate

LEADING = ("engine", "workload", "concurrency", "rate", "repeats", "verdict")
WITH_INTERVAL = (columns.OUTPUT, columns.GOODPUT)
MEANS = (columns.INPUT, *map(columns.metric, ("ttft.p50", "ttft.p99", "tpot.p50", "tpot.p99")))


def sentences(document: Document) -> dict[str, object]:
    """Return all of the summary's text. Nothing is cut, since data need not fit a screen."""
    summary = document.summary
    assert summary is not None
    return {
        "title": document.title,
        "answer": [text for block in summary.answer for text in _texts(block)],
        "alarms": [note.text for note in summary.alarms],
        "limits": [note.text for note in summary.limits],
        "findings": [note.text for note in summary.findings],
        "next": summary.next_step and summary.next_step.command,
    }


def _texts(block: Block) -> list[str]:
    if isinstance(block, Notes):
        return [note.text for note in block.items]
    return [block.text] if isinstance(block, Paragraph | Code) else []


def of_run(document: Document, results: Results) -> dict[str, object]:
    return sentences(document) | {"complete": results.complete, "rows": rows(results)}


def rows(results: Results) -> list[dict[str, object]]:
    """Build a row per engine and load, and one for each engine that failed before any cell."""
    grid, out, answers = grid_of(results), unranked(results), judge_run(results)
    kls = {each.engine: each.kl.value for each in results.fidelity if each.kl}
    errors = {
        each.label: each.error.split("\n")[0] for each in results.environment.engines if each.error
    }
    found = [watch_row(each) for each in results.watch]
    for point in grid.points:
        names = point.engine, point.workload, point.level.concurrency, point.level.rate
        leading = (*names, len(point.cells), point.verdict.value)
        row: dict[str, object] = dict(zip(LEADING, leading, strict=True))
        for column in WITH_INTERVAL:
            estimate = point.estimate(column.figure)
            for suffix, part in (("", "value"), (".low", "low"), (".high", "high")):
                row[column.name + suffix] = getattr(estimate, part, None)
        row |= {column.name: point.mean(column.figure) for column in MEANS}
        row["memory_bytes"] = point.mean(columns.MEMORY.figure)
        row["gpu.memory_bytes"] = point.mean(columns.GPU_MEMORY.figure)
        row["kl"] = kls.get(point.engine)
        row["limit"] = next((limit.bound for limit in bottlenecks.met_at(point)), None)
        setting = bottlenecks.setting_at(point)
        row["held_back_by"] = setting and setting.bound
        row["standing"] = answer.standing_at(grid, point, out)
        row["answers"] = answers[point.engine].outcome if point.engine in answers else None
        row["wrong_answers"] = row["answers"] is Answered.WRONG
        found.append(row | {"error": errors.get(point.engine)})
    found += [
        {"engine": name, "error": why} for name, why in errors.items() if name not in grid.engines
    ]
    return [row | {"run_complete": results.complete} for row in found]


def typical_cells(results: Results) -> Results:
    """Keep the repeat of median speed at each load, and every invalid repeat."""
    cells: list[Cell] = []
    for point in grid_of(results).points:
        by_speed = sorted(point.usable, key=lambda cell: token_rate(cell) or 0)
        cells += by_speed[len(by_speed) // 2 :][:1]
        cells += [cell for cell in point.cells if cell.verdict == Verdict.INVALID]
    return replace(results, cells=tuple(cells))
