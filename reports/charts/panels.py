"""Draws each kind of panel on its axes."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from reports.charts.chart import Line, Lines, Panel, Scatter, Spreads, Stacks, Trend
from reports.charts.legend import MOST_LABEL_CHARACTERS, Legend, shortened
from reports.document import one_line
from reports.numbers import number

INK = "#737d88"
MOST_LEVEL_TICKS = 15
DISTANT = 3
LABEL_ROOM = (0.07, 0.06)  # Shares of a panel's width and height that a point's label takes.
MOST_MARKERS = 60
MOST_MARK_LABELS = 8
MARK_COLOURS = {True: "#d9453d", False: "#1fa37a", None: INK}


class Page(NamedTuple):
    width_inches: float
    height_share: float  # A panel's height, as a share of its height on a wide page.
    characters: int  # The characters that fit across the page.
    label_characters: int  # The characters per line of a row's label.
    ticks: int  # The most intervals between ticks on a bar chart's axis.


WIDE = Page(9.5, 1.0, 120, MOST_LABEL_CHARACTERS, 5)
NARROW = Page(4.1, 0.8, 52, 20, 3)


def draw_panel(axes: Axes, panel: Panel, beside: Panel | None, legend: Legend, page: Page) -> float:
    """Draw the panel, and return its height in inches."""
    if isinstance(panel, Lines | Trend | Scatter):
        axes.set_ylabel(one_line(panel.y_label), labelpad=6)
        axes.grid(axis="y")
    match panel:
        case Lines():
            _lines(axes, panel, legend)
            return page.height_share * (3.3 if panel.markers else 2.5)
        case Trend():
            _trend(axes, panel, legend)
            return page.height_share * 2.7
        case Scatter():
            _scatter(axes, panel, legend)
            return page.height_share * 3.6
    labels, places = _rows(panel, beside)
    labels = [_folded(label, page) for label in labels]
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(axis="x")
    if isinstance(panel, Spreads):
        _spreads(axes, panel, places, legend)
    else:
        _stacks(axes, panel, places, legend, page)
    lines = max((label.count("\n") + 1 for label in labels), default=1)
    return 0.8 + len(labels) * max(0.3, 0.19 * lines)


def _rows(panel: Spreads | Stacks, beside: Panel | None) -> tuple[list[str], Sequence[int]]:
    """Return the axis labels and each row's position. Share the neighbour's labels if equal."""
    labels = [row.label for row in panel.rows]
    named = [row.label for row in beside.rows] if isinstance(beside, Spreads | Stacks) else []
    if len(set(labels) & set(named)) == len(labels):
        return [""] * len(named), [named.index(label) for label in labels]
    return labels, range(len(labels))


def _folded(label: str, page: Page) -> str:
    label = shortened(label)
    fits = len(label) <= page.label_characters
    return label if fits else textwrap.fill(label, page.label_characters, break_on_hyphens=False)


def _tick(value: float, _position: float = 0) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _lines(axes: Axes, panel: Lines, legend: Legend) -> None:
    for line in panel.lines:
        _line(axes, line, panel.markers, legend)
    _scale_heights(axes, panel)
    levels = sorted({x for line in panel.lines for x in line.x})
    if panel.x_levels and levels and levels[0] > 0:
        if levels[-1] - levels[0] + 1 != len(levels):  # Counts such as 3, 4, 5 are evenly apart.
            axes.set_xscale("log")
        ticks = _spaced_ticks(levels)
        axes.set_xticks(ticks, [_tick(level) for level in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.margins(x=0.08 if panel.markers else 0)
        axes.set_xlim(left=0)
        _linear(axes.xaxis, 6)
    _label_points(axes, panel, legend)


def _label_points(axes: Axes, panel: Lines, legend: Legend) -> None:
    """Label the points, skipping any label that would overlap an earlier one."""
    in_shares = axes.transScale + axes.transLimits
    taken: list[Any] = []
    for line in panel.lines:
        for x, y, text in zip(line.x, line.y, line.labels, strict=False):
            place = in_shares.transform((x, y or 0))
            if y is not None and not any(all(abs(place - each) < LABEL_ROOM) for each in taken):
                taken.append(place)
                style: dict[str, Any] = {"color": legend.colour(line.name), "size": 8}
                axes.annotate(text, (x, y), (4, 4), textcoords="offset points", **style)


def _logarithmic(axis: Axis, low: float, high: float) -> None:
    """Label an axis as logarithmic, and give it a few ticks even if its range is small."""
    axis.set_label_text(f"{axis.get_label_text()}, log scale")
    span = high / low
    steps = (1, 2, 5) if span < 20 else (1, 3) if span < 200 else (1,)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(_tick)


def _linear(axis: Axis, most_gaps: int, integer: bool = False) -> None:
    axis.set_major_locator(MaxNLocator(most_gaps, steps=[1, 2, 5, 10], integer=integer))
    axis.set_major_formatter(_tick)


def _scale_heights(axes: Axes, panel: Lines) -> None:
    """Start the y axis at zero, or use a log scale if a high ceiling would flatten the lines."""
    heights = [y for line in panel.lines for y in line.y if y]
    measured = [y for line in panel.lines if not line.estimate for y in line.y if y]
    if measured and (panel.y_log or max(heights) > DISTANT * max(measured)):
        axes.set_yscale("log")
        axes.set_ylim(min(heights) / 1.5, max(heights) * 1.5)
        _logarithmic(axes.yaxis, *axes.get_ylim())
    else:
        axes.set_ylim(0, 1.1 * max(heights, default=1.0))
        _linear(axes.yaxis, 6)


def _spaced_ticks(levels: Sequence[float]) -> list[float]:
    """Keep the levels whose labels do not overlap on a logarithmic axis."""
    least_step = (levels[-1] / levels[0]) ** (1 / MOST_LEVEL_TICKS)
    kept = [levels[-1]]
    for level in reversed(levels[:-1]):
        if kept[-1] / level >= least_step:
            kept.append(level)
    return kept[::-1]


def _line(axes: Axes, line: Line, markers: bool, legend: Legend) -> None:
    heights = [math.nan if y is None else y for y in line.y]
    if line.estimate:
        (handle,) = axes.plot(line.x, heights, color=INK, linestyle=(0, (4, 3)), linewidth=1.2)
    else:
        colour = legend.colour(line.name)
        marker = legend.marker(line.name) if markers and line.marked else ""
        style: dict[str, Any] = {"linewidth": 1.7} if line.joined else {"ls": "", "clip_on": False}
        (handle,) = axes.plot(line.x, heights, color=colour, marker=marker, markersize=4.5, **style)
        for x, y, error in zip(line.x, heights, line.error, strict=False):
            if error:
                axes.plot(
                    [x, x], [max(y - error, 0), y + error], color=colour, linewidth=1.1, alpha=0.7
                )
    legend.handles.setdefault(line.name, handle)


def _trend(axes: Axes, panel: Trend, legend: Legend) -> None:
    for line in panel.lines:
        _line(axes, line, len(line.x) <= MOST_MARKERS, legend)
    for mark in panel.marks:
        colour = MARK_COLOURS[mark.bad]
        axes.axvline(mark.x - 0.5, color=colour, linewidth=1, ls=":" if mark.bad is None else "-")
        if len(panel.marks) <= MOST_MARK_LABELS:
            place: dict[str, Any] = {"xycoords": axes.get_xaxis_transform(), "rotation": 90}
            place |= {"textcoords": "offset points", "va": "top", "in_layout": False}
            text = one_line(mark.label)[:12]
            axes.annotate(text, (mark.x - 0.5, 1), (3, 0), color=colour, size=8, **place)
    heights = [y for line in panel.lines for y in line.y if y]
    room = max(0.3 * (max(heights) - min(heights)), 0.08 * max(heights))
    runs = [x for line in panel.lines for x in line.x]
    margin = max(0.6, 0.02 * (max(runs) - min(runs)))
    axes.set_xlim(min(runs) - margin, max(runs) + margin)
    axes.set_ylim(max(min(heights) - room, 0), max(heights) + 2 * room)
    _linear(axes.xaxis, 5, integer=True)
    _linear(axes.yaxis, 5)


def _scatter(axes: Axes, panel: Scatter, legend: Legend) -> None:
    for dot in panel.dots:
        colour = legend.colour(dot.name)
        style: dict[str, Any] = {"color": colour, "linewidth": 1.1, "alpha": 0.7}
        axes.plot(dot.x_range, [dot.y, dot.y], **style)
        axes.plot([dot.x, dot.x], [max(dot.y - dot.y_error, 0), dot.y + dot.y_error], **style)
        marker = legend.marker(dot.name)
        (legend.handles[dot.name],) = axes.plot(dot.x, dot.y, marker, color=colour, markersize=6.5)
    frontier = sorted((dot.x, dot.y) for dot in panel.dots if dot.on_frontier)
    ring: dict[str, Any] = {"marker": "o", "markersize": 14, "markerfacecolor": "none"}
    (legend.handles["frontier"],) = axes.plot(
        *zip(*frontier, strict=True), color=INK, linestyle=(0, (4, 3)), linewidth=1, **ring
    )
    axes.grid(axis="x")
    axes.set_xscale("log")
    axes.set_xlim(min(dot.x for dot in panel.dots) / 3, max(dot.x for dot in panel.dots) * 3)
    _logarithmic(axes.xaxis, *axes.get_xlim())
    axes.set_ylim(0, 1.2 * max(dot.y for dot in panel.dots))
    _linear(axes.yaxis, 6)


def _spreads(axes: Axes, panel: Spreads, places: Sequence[int], legend: Legend) -> None:
    for y, row in zip(places, panel.rows, strict=True):
        style: dict[str, Any] = {"color": legend.colour(row.name), "solid_capstyle": "butt"}
        axes.plot([row.p50, row.p99], [y, y], linewidth=1.8, **style)
        axes.plot([row.p50, row.p90], [y, y], linewidth=7, alpha=0.55, **style)
        axes.plot([row.p50], [y], marker="o", markersize=7, **style)
        axes.plot([row.max], [y], marker="|", markersize=9, markeredgewidth=1.4, **style)
    least, most = min(row.p50 for row in panel.rows), max(row.max for row in panel.rows)
    if most > 20 * least:
        axes.set_xscale("log")
        _logarithmic(axes.xaxis, least, most)
    else:
        axes.set_xlim(0, most * 1.08)
        _linear(axes.xaxis, 4)


def _stacks(axes: Axes, panel: Stacks, places: Sequence[int], legend: Legend, page: Page) -> None:
    for y, row in zip(places, panel.rows, strict=True):
        left = 0.0
        for name, value in row.parts.items():
            muted = name == panel.muted
            colour, alpha = (INK, 0.35) if muted else (legend.colour(name), 1.0)
            (bar,) = axes.barh(y, value, 0.62, left, color=colour, alpha=alpha)
            left += value
            if len(row.parts) > 1:
                legend.handles.setdefault(name, bar)
        total = row.total or number(left)
        axes.annotate(total, (left, y), (5, 0), textcoords="offset points", va="center")
    longest = max((sum(row.parts.values()) for row in panel.rows), default=0)
    axes.set_xlim(0, 1.18 * longest or 1)
    _linear(axes.xaxis, page.ticks)
