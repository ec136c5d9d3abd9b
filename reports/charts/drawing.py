"""Draws charts as small SVG files with real text, readable on light and dark backgrounds."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from reports.charts import hover
from reports.charts.chart import Chart, Line, Lines, Panel, Scatter, Spreads, Stacks, Trend
from reports.document import one_line
from reports.numbers import number

INK = "#737d88"
FONTS = "system-ui, 'Segoe UI', 'DejaVu Sans', sans-serif"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9.5,
    "font.family": "DejaVu Sans",
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": INK,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": INK,
    "grid.alpha": 0.2,
    "xtick.color": INK,
    "ytick.color": INK,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
    "legend.frameon": False,
    "figure.constrained_layout.wspace": 0.07,
    "figure.constrained_layout.hspace": 0.05,
}

COLOURS = (
    *("#2f7de1", "#e8792b", "#1fa37a", "#d1478c", "#8c66e0", "#c4a000"),
    *("#22a7c9", "#d9453d", "#7aa62b", "#a5744e", "#5f74a8", "#cf7fd6"),
)
MARKERS = "osD^vPX<>p*h"
MOST_LABEL_CHARACTERS = 40

POINTS_PER_INCH = 72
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


class Legend:
    """Gives each name its colour, and remembers what was drawn with it."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.handles: dict[str, Artist] = {}

    def index(self, name: str) -> int:
        if name not in self.names:
            self.names.append(name)
        return self.names.index(name)

    def colour(self, name: str) -> str:
        return COLOURS[self.index(name) % len(COLOURS)]

    def marker(self, name: str) -> str:
        return MARKERS[self.index(name) % len(MARKERS)]


def draw(chart: Chart) -> str:
    """Return the chart as SVG. The same chart always gives the same bytes."""
    drawn = io.StringIO()
    salt = f"{chart.name} narrow" if chart.narrow else chart.name  # Ids must be unique in a page.
    with mpl.rc_context({**STYLE, "svg.hashsalt": salt}), warnings.catch_warnings():
        # The browser draws the text, so a glyph missing from our font does not matter.
        warnings.simplefilter("ignore", UserWarning)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure = _figure(chart)
        figure.savefig(drawn, format="svg", transparent=True, metadata=metadata)
        tips = "".join(_tips(figure, chart, at) for at in range(len(chart.panels)))
    return _compact(drawn.getvalue()).replace("</svg>", f"{tips}</svg>")


def _tips(figure: Figure, chart: Chart, at: int) -> str:
    """Return one panel's hover targets. Call it after saving, which settles the layout."""
    panel, in_inches = (
        chart.panels[at],
        figure.axes[at].transData + figure.dpi_scale_trans.inverted(),
    )

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = in_inches.transform((x, y))
        return POINTS_PER_INCH * across, POINTS_PER_INCH * (figure.get_figheight() - up)

    rows = _rows(panel, _beside(chart, at))[1] if isinstance(panel, Spreads | Stacks) else ()
    return hover.targets(panel, rows, place)


def _beside(chart: Chart, at: int) -> Panel | None:
    return chart.panels[0] if at and not chart.narrow else None


def _figure(chart: Chart) -> Figure:
    figure = Figure(layout="constrained")
    legend = Legend(chart.names)
    page, count = NARROW if chart.narrow else WIDE, len(chart.panels)
    grid = figure.add_gridspec(*(count, 1) if chart.narrow else (1, count))
    heights = []
    for at, panel in enumerate(chart.panels):
        axes = figure.add_subplot(grid[at])
        axes.set_xlabel(one_line(panel.x_label), labelpad=6)
        heights.append(_draw_panel(axes, panel, _beside(chart, at), legend, page))
    _align_times(figure.axes, chart.panels)
    if chart.narrow:
        grid.set_height_ratios(heights)
    height = sum(heights) if chart.narrow else max(heights)
    figure.set_size_inches(page.width_inches, height + _add_legend(figure, legend, page.characters))
    return figure


def _align_times(all_axes: Sequence[Axes], panels: Sequence[Panel]) -> None:
    """Give all timelines the same end, so that a moment is at the same place in each."""
    pairs = zip(all_axes, panels, strict=True)
    timelines = [axes for axes, panel in pairs if isinstance(panel, Lines) and not panel.markers]
    for axes in timelines:
        alike = (other for other in timelines if other.get_xlabel() == axes.get_xlabel())
        axes.set_xlim(right=max(other.get_xlim()[1] for other in alike))


def _compact_tag(tag: re.Match[str]) -> str:
    text = re.sub(r"\d+\.\d{3,}", lambda found: f"{float(found[0]):.2f}", tag[0])
    text = re.sub(r'^<g id="[^"]*"', "<g", " ".join(text.split()))
    text = re.sub(r"font: ([\d.]+px) 'DejaVu Sans'", r"font-size: \1", text)
    return text.replace("; font-family: 'DejaVu Sans'", "")


def _compact(svg: str) -> str:
    """Drop the prologue, ids and needless digits. Only tags are changed, never text."""
    svg = re.sub(r"<[^>]*>", _compact_tag, svg[svg.index("<svg") :])
    svg = re.sub(r">\s*\n\s*<", "><", svg)
    return svg.replace("<svg ", f'<svg font-family="{FONTS}" ', 1)


def _add_legend(figure: Figure, legend: Legend, characters: int) -> float:
    """Add the legend in even rows that read from left to right. Return its height in inches."""
    if not legend.handles:
        return 0.0
    names = sorted(legend.handles, key=legend.index)
    rows = next(
        (rows for rows in range(1, len(names)) if _legend_width(names, rows) <= characters),
        len(names),
    )
    columns = _columns(names, rows)
    names = [name for column in columns for name in column]  # The order that matplotlib fills in.
    handles, labels = [legend.handles[name] for name in names], list(map(_shortened, names))
    figure.legend(handles, labels, loc="outside upper center", ncols=len(columns))
    return 0.1 + 0.22 * rows


def _columns(names: Sequence[str], rows: int) -> list[Sequence[str]]:
    across = math.ceil(len(names) / rows)
    return [names[first::across] for first in range(across)]


def _legend_width(names: Sequence[str], rows: int) -> int:
    """Return the width in characters. Each column needs eight for its line sample and gaps."""
    return sum(
        8 + max(len(_shortened(name)) for name in column) for column in _columns(names, rows)
    )


def _shortened(label: str) -> str:
    """Cut the middle out of a long label, since labels often differ only at the end."""
    label, half = one_line(label), MOST_LABEL_CHARACTERS // 2
    return label if len(label) <= 2 * half else f"{label[:half]}…{label[1 - half :]}"


def _draw_panel(
    axes: Axes, panel: Panel, beside: Panel | None, legend: Legend, page: Page
) -> float:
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
    label = _shortened(label)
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
        look: dict[str, Any] = {"color": colour, "markersize": 6.5}
        axes.plot(dot.x, dot.y, marker, fillstyle="none" if dot.hollow else "full", **look)
        (legend.handles[dot.name],) = axes.plot([], [], marker, **look)
    if any(dot.hollow for dot in panel.dots):
        (legend.handles[panel.hollow],) = axes.plot([], [], "o", color=INK, fillstyle="none")
    if frontier := sorted((dot.x, dot.y) for dot in panel.dots if dot.on_frontier):
        ring: dict[str, Any] = {"marker": "o", "markersize": 14, "markerfacecolor": "none"}
        (legend.handles["frontier"],) = axes.plot(
            *zip(*frontier, strict=True), color=INK, linestyle=(0, (4, 3)), linewidth=1, **ring
        )
    least_y, label = panel.floor or (0.0, "")
    if label:
        legend.handles[label] = axes.axhline(least_y, color=INK, linestyle=":", linewidth=1.4)
    axes.grid(axis="x")
    axes.set_xscale("log")
    axes.set_xlim(min(dot.x for dot in panel.dots) / 3, max(dot.x for dot in panel.dots) * 3)
    _logarithmic(axes.xaxis, *axes.get_xlim())
    axes.set_ylim(0, 1.2 * max(least_y, *(dot.y for dot in panel.dots)))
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
