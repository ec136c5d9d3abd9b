"""Builds the charts of a run. Invalid cells are never drawn."""

from collections.abc import Sequence

from harness.results.telemetry import Timeline
from reports.charts.chart import Chart, Line, Lines, Spread, Spreads, Stack, Stacks
from reports.grouping import grouped
from reports.numbers import percent
from reports.views.bench import columns
from reports.views.bench.columns import Column
from reports.views.bench.grid import Grid, Point, token_rate

LATENCIES = ("ttft", "tpot", "itl")
MOST_TIMELINES = 3
MOST_LABELLED_LINES = 3


def _titled(title: str, grid: Grid, workload: str) -> str:
    return f"{title}: {workload}" if len(grid.workloads) > 1 else title


def _by_engine(points: Sequence[Point]) -> dict[str, list[Point]]:
    return grouped((point for point in points if point.usable), lambda point: point.engine)


def against_load(points: Sequence[Point], column: Column, extra: Sequence[Line] = ()) -> Lines:
    """Plot one figure against load, with a line per engine."""
    lines = []
    for engine, sweep in _by_engine(points).items():
        estimates = [point.estimate(column.figure) for point in sweep]
        values = [each.value if each else None for each in estimates]
        errors = [each.high - each.value if each and each.high else None for each in estimates]
        lines.append(Line(engine, [point.level.value for point in sweep], values, errors))
    unit = points[0].level.unit
    has_sessions = any(cell.sessions for cell in points[0].cells)
    held = "sessions" if has_sessions else "requests in flight"
    axis = f"concurrency ({held})" if unit == "stream" else f"offered load, {unit}"
    return Lines(axis, column.heading, [*lines, *extra], x_levels=True)


def ceiling(points: Sequence[Point]) -> list[Line]:
    """Plot the highest of the engines' ceilings, which differ if their models do."""
    figure = columns.column("ceiling", "ceiling.output_tokens_per_s").figure
    highest: dict[float, float] = {}
    for point in points:
        if point.usable and (value := point.mean(figure)):
            highest[point.level.value] = max(value, highest.get(point.level.value, 0))
    line = Line("ceiling (estimate)", list(highest), list(highest.values()), estimate=True)
    return [line] if len(highest) > 1 else []


def _against_user_speed(points: Sequence[Point]) -> list[Lines]:
    sweeps = _by_engine([point for point in points if point.mean(columns.per_user_rate)])
    lines = [
        Line(
            engine,
            [point.mean(columns.per_user_rate) or 0 for point in sweep],
            [point.mean(token_rate) for point in sweep],
            labels=[point.level.figure for point in sweep if len(sweeps) <= MOST_LABELLED_LINES],
        )
        for engine, sweep in sweeps.items()
    ]
    return [Lines("tok/s per user (1 ÷ TPOT)", columns.OUTPUT.heading, lines)] if lines else []


def throughput(grid: Grid) -> list[Chart]:
    """Plot curves for workloads with several loads, and bars for the others."""
    charts: list[Chart] = []
    singles: list[Point] = []
    drawable = [point for point in grid.points if point.usable and point.mean(token_rate)]
    sweeps = grouped(drawable, lambda point: (point.workload, point.level.unit))
    for (workload, _), points in sweeps.items():
        if len({point.level for point in points}) == 1:
            singles += points
            continue
        for_one = _against_user_speed(points)
        title = "Throughput against load" + (", and against speed per user" if for_one else "")
        charts.append(
            Chart(
                f"throughput-{len(charts) + 1}",
                _titled(title, grid, workload),
                [against_load(points, columns.headline(points), ceiling(points)), *for_one],
                names=grid.engines,
            )
        )
    if len(singles) > 1:
        kinds = grouped(singles, lambda point: point.embeds).values()
        panels = [bars(grid, points, columns.headline(points)) for points in kinds]
        charts.append(Chart("throughput", "Throughput", panels, names=grid.engines))
    return charts


def label(grid: Grid, point: Point) -> str:
    return f"{point.workload} · {point.engine}" if len(grid.workloads) > 1 else point.engine


def bars(grid: Grid, points: Sequence[Point], column: Column) -> Stacks:
    scale = 100 if column.write is percent else 1
    rows = [
        Stack(label(grid, point), {point.engine: value * scale}, column.write(value))
        for point in points
        if point.usable and (value := point.mean(column.figure)) is not None
    ]
    return Stacks(column.heading, rows)


def heaviest(grid: Grid, workload: str) -> list[Point]:
    """Return the points at the highest load that the most engines have results for."""
    usable = (point for point in grid.on(workload) if point.usable)
    return max(reversed(grouped(usable, lambda point: point.level).values()), key=len, default=[])


def _spread(grid: Grid, point: Point, metric: str) -> Spread | None:
    p50, p90, p99, most = (
        point.mean(columns.metric(f"{metric}.{statistic}").figure)
        for statistic in ("p50", "p90", "p99", "max")
    )
    if not (p50 and p99):
        return None
    return Spread(label(grid, point), point.engine, p50, p90 or p50, p99, most or p99)


def latency(grid: Grid) -> list[Chart]:
    points = [point for workload in grid.workloads for point in heaviest(grid, workload)]
    streamed = any(point.samples(columns.TTFT_P50.figure) for point in points)
    panels = [
        Spreads(columns.metric(f"{metric}.p50").heading_with_unit.replace(" p50", ","), rows)
        for metric in (LATENCIES if streamed else ["e2e"])
        if (rows := [row for point in points if (row := _spread(grid, point, metric))])
    ]
    if not panels:
        return []
    levels = {point.level for point in points}
    title = f"Latency ({levels.pop() if len(levels) == 1 else 'highest load'})"
    caption = "Dot: median. Thick bar: to p90. Thin bar: to p99. Tick: maximum."
    return [Chart("latency", title, panels, caption, grid.engines)]


def _timeline_panels(points: Sequence[Point]) -> list[Lines]:
    lines: dict[str, list[Line]] = {"batch": [], "GPU busy, %": [], "SM active, %": []}
    for point in points:
        timeline = point.usable[-1].timeline or Timeline()
        series = [
            timeline.batch,
            [share and share * 100 for share in timeline.gpu_utilisation],
            [share and share * 100 for share in timeline.sm_activity],
        ]
        for axis, values in zip(lines, series, strict=True):
            if len(values) == len(timeline.time_s) and len(values) - values.count(None) > 1:
                lines[axis].append(Line(point.engine, timeline.time_s, values))
    return [Lines("seconds", axis, found, markers=False) for axis, found in lines.items() if found]


def timelines(grid: Grid) -> list[Chart]:
    charts: list[Chart] = []
    for workload in grid.workloads:
        points = heaviest(grid, workload)
        if panels := _timeline_panels(points):
            title = _titled(f"During the last repeat ({points[0].level})", grid, workload)
            charts.append(Chart(f"timeline-{len(charts) + 1}", title, panels, names=grid.engines))
    return charts[-MOST_TIMELINES:]
