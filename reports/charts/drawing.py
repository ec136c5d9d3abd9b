"""Draws charts as small SVG files with real text, readable on light and dark backgrounds."""

import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reports.charts.chart import Chart, Lines, Panel
from reports.charts.legend import Legend, add_legend
from reports.charts.panels import INK, NARROW, WIDE, draw_panel
from reports.document import one_line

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


def draw(chart: Chart) -> str:
    """Return the chart as SVG. The same chart always gives the same bytes."""
    drawn = io.StringIO()
    salt = f"{chart.name} narrow" if chart.narrow else chart.name  # Ids must be unique in a page.
    with mpl.rc_context({**STYLE, "svg.hashsalt": salt}), warnings.catch_warnings():
        # The browser draws the text, so a glyph missing from our font does not matter.
        warnings.simplefilter("ignore", UserWarning)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        _figure(chart).savefig(drawn, format="svg", transparent=True, metadata=metadata)
    return _compact(drawn.getvalue())


def _figure(chart: Chart) -> Figure:
    figure = Figure(layout="constrained")
    legend = Legend(chart.names)
    page, count = NARROW if chart.narrow else WIDE, len(chart.panels)
    grid = figure.add_gridspec(*(count, 1) if chart.narrow else (1, count))
    heights = []
    for at, panel in enumerate(chart.panels):
        axes = figure.add_subplot(grid[at])
        axes.set_xlabel(one_line(panel.x_label), labelpad=6)
        beside = chart.panels[0] if at and not chart.narrow else None
        heights.append(draw_panel(axes, panel, beside, legend, page))
    _align_times(figure.axes, chart.panels)
    if chart.narrow:
        grid.set_height_ratios(heights)
    height = sum(heights) if chart.narrow else max(heights)
    figure.set_size_inches(page.width_inches, height + add_legend(figure, legend, page.characters))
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
