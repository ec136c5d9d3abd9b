"""Writes a run as CSV, with a row per cell and a column per figure."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from harness.metrics import catalog
from harness.results.run import Cell, Results
from harness.results.watch import Watch
from reports.document import one_line

LEADING = ("engine", "workload", "concurrency", "rate", "repeat", "verdict", "findings")
# Lists do not fit in a column. results.json has them.
LEFT_OUT = {"failures", "tenants", "classes", "timeline", "processes", "unavailable"}


def render(results: Results) -> str:
    return render_rows(rows(results), LEADING)


def rows(results: Results) -> list[dict[str, object]]:
    """Build a flat row per cell or watched server. All have the same keys, None where missing."""
    run = {"run_complete": results.complete, **{f"tag.{k}": v for k, v in results.tags.items()}}
    found = [row | run for row in (*map(_row, results.cells), *map(watch_row, results.watch))]
    names = dict.fromkeys([*LEADING, *(name for row in found for name in row)])
    return [names | row for row in found]


def render_rows(rows: Sequence[Mapping[str, object]], leading: Sequence[str]) -> str:
    names = list(dict.fromkeys([*leading, *(name for row in rows for name in row)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_not_a_formula, names))
    writer.writerows([_not_a_formula(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _row(cell: Cell) -> dict[str, object]:
    fields = msgspec.to_builtins(cell)
    fields["findings"] = " ".join(finding.code for finding in cell.findings)
    fields["diagnosis"] = " ".join(limit.bound for limit in cell.diagnosis)
    fields |= fields.pop("telemetry") or {}
    fields["ceiling"] = fields["ceiling"] or {}
    derived = {metric.name: metric.read(cell) for metric in catalog.CATALOG if metric.reader}
    return dict(_flattened(fields)) | derived


def watch_row(watch: Watch) -> dict[str, object]:
    fields = msgspec.to_builtins(watch)
    fields["diagnosis"] = " ".join(limit.bound for limit in watch.diagnosis)
    fields["warnings"], fields["notes"] = " ".join(watch.warnings), " ".join(watch.notes)
    slo = (fields["slo"] or {}).items()
    fields["slo"] = {name: value for name, value in slo if not isinstance(value, dict)}
    return dict(_flattened(fields))


def _flattened(fields: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in fields.items():
        if name in LEFT_OUT:
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _not_a_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
