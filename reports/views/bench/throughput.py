"""Builds the tables of tokens per second against load, with intervals and ratios."""

from collections.abc import Sequence
from dataclasses import replace

from harness.metrics.standing import MARGIN
from reports.document import Bar, Block, Entry, Paragraph, Table
from reports.grouping import grouped
from reports.views.bench import columns
from reports.views.bench.columns import Column
from reports.views.bench.grid import Grid, Point, token_rate
from reports.views.bench.tables import (
    estimate_entry,
    figure_entry,
    meanings,
    ratio_between,
    row_names,
    with_figures,
)

MOST_SIDE_BY_SIDE = 3
BESIDE_SPEED = (
    columns.metric("valid_reply_share"),
    columns.metric("inputs_per_s"),
    columns.TOTAL,
    columns.GOODPUT,
)


def tables_by_kind(grid: Grid) -> list[Block]:
    """Build separate tables for generation and embeddings, whose figures differ."""
    embedded = {point.workload for point in grid.points if point.embeds}
    blocks: list[Block] = []
    for points in grouped(grid.points, lambda point: point.workload in embedded).values():
        part = replace(grid, points=tuple(points))
        if len(part.workloads) == 1 < len(grid.workloads):
            blocks.append(Paragraph(part.workloads[0]))
        blocks += tables(part)
    return blocks


def tables(grid: Grid) -> list[Table]:
    """Give each engine a column if a few engines ran several loads. Otherwise give it a row."""
    loads = grouped(grid.points, lambda point: (point.workload, point.level))
    if len(loads) > 1 and 1 < len(grid.engines) <= MOST_SIDE_BY_SIDE:
        return _side_by_side(grid, list(loads.values()))
    return stacked(grid)


def stacked(
    grid: Grid,
    extra: Sequence[Column] = (*BESIDE_SPEED, columns.CEILING, columns.COST),
) -> list[Table]:
    """Build a row per point, with its ratio to the first engine at the same load."""
    if not grid.points:
        return []
    speed, extra = columns.headline(grid.points), with_figures(grid.points, extra)
    headings, rows = row_names(grid, grid.points)
    keys, first = len(headings), grid.engines[0]
    baselines = {(p.workload, p.level): p for p in grid.points if p.engine == first}
    compared = any(p.engine != first and (p.workload, p.level) in baselines for p in grid.points)
    headings += [speed.heading, f"÷ {first}"] if compared else [speed.heading]
    for row, point in zip(rows, grid.points, strict=True):
        row.append(estimate_entry(point, speed))
        if compared:
            baseline = baselines.get((point.workload, point.level))
            row.append("" if baseline is point else ratio_between(grid, point, baseline))
        row += [figure_entry(point, column) for column in extra]
    headings += [column.heading for column in extra]
    # Bars help where there is room for them, and several rows to tell apart.
    if len(rows) > 1 and len(headings) <= 4:
        headings.append("")
        for row, bar in zip(rows, _bars(grid.points), strict=True):
            row.append(bar)
    caption = f"{meanings([speed, *extra])} {_about_noise(grid, compared)}"
    return [Table(headings, rows, keys, caption=caption)]


def _bars(points: Sequence[Point]) -> list[Bar]:
    rates = [(point.mean(token_rate) or 0) if point.usable else 0 for point in points]
    return [Bar(rate / (max(rates) or 1)) for rate in rates]


def _side_by_side(grid: Grid, loads: Sequence[Sequence[Point]]) -> list[Table]:
    first, *others = grid.engines
    speed = columns.headline(grid.points)
    # An engine is measured against its rivals, and a run against the one before it.
    pairs = [(first, other) if grid.noun == "engine" else (other, first) for other in others]
    by_engine = [{point.engine: point for point in load} for load in loads]
    names, rows = row_names(grid, [load[0] for load in loads], engines=False)
    headings = [f"{engine} tok/s" for engine in grid.engines] + [f"{a} ÷ {b}" for a, b in pairs]
    output = [
        [estimate_entry(points.get(engine), speed) for engine in grid.engines]
        + [ratio_between(grid, points.get(a), points.get(b)) for a, b in pairs]
        for points in by_engine
    ]
    extra = with_figures(grid.points, [*BESIDE_SPEED, columns.COST])
    tables = [
        Table(
            names + headings,
            [row + figures for row, figures in zip(rows, output, strict=True)],
            keys=len(names),
            caption=f"{meanings([speed])} {_about_noise(grid, compared=True)}",
        )
    ]
    extra += with_figures(grid.points, [columns.CEILING])
    if extra:
        slots = [(engine, column) for column in extra for engine in grid.engines]
        tables.append(
            Table(
                names + [f"{engine} {column.heading}" for engine, column in slots],
                [
                    row + [_marked_figure(points.get(engine), column) for engine, column in slots]
                    for row, points in zip(rows, by_engine, strict=True)
                ],
                keys=len(names),
                caption=meanings(extra),
            )
        )
    return tables


def _marked_figure(point: Point | None, column: Column) -> Entry:
    return figure_entry(point, column) if point and point.usable else estimate_entry(point, column)


def _about_noise(grid: Grid, compared: bool) -> str:
    if all(len(point.usable) < 2 for point in grid.points):
        return "With one repeat there are no intervals" + (", and no leads." if compared else ".")
    rule = (
        f" A tie has its whole interval within {MARGIN:.0%} of 1, and a lead all of it beyond."
        " Anything else is undecided."
    )
    return f"± is a 95% interval over repeats.{rule if compared else ''}"
