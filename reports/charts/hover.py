"""Adds the values that a browser shows when the pointer rests on a chart. It needs no script."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from reports.charts.chart import Lines, Panel, Scatter, Spreads, Stacks, Trend
from reports.document import one_line
from reports.numbers import number

RADIUS = 7
MOST_PER_LINE = 60
SAME_SPOT = 4  # Points that are this close on the page share one tip.

Place = Callable[[float, float], tuple[float, float]]  # From a panel's values to the page.


class Tip(NamedTuple):
    x: float
    y: float
    text: str
    width: float = 0  # A bar reaches this far to the right of x.


def targets(panel: Panel, rows: Sequence[int], place: Place) -> str:
    """Return invisible SVG shapes with a title each. `rows` are the heights of a panel's rows."""
    shapes = []
    spots: dict[tuple[float, float], list[str]] = {}
    for tip in _tips(panel, rows):
        x, y = place(tip.x, tip.y)
        text = escape(one_line(tip.text), quote=False)
        if tip.width:
            width = place(tip.x + tip.width, tip.y)[0] - x
            box = f'x="{x:.1f}" y="{y - RADIUS:.1f}" width="{width:.1f}" height="{2 * RADIUS}"'
            shapes.append(f"<rect {box}><title>{text}</title></rect>")
        elif math.isfinite(x + y):
            near = (spot for spot in spots if math.dist(spot, (x, y)) < SAME_SPOT)
            spots.setdefault(next(near, (x, y)), []).append(text)
    for (x, y), texts in spots.items():
        title = "&#10;".join(texts)
        shapes.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{RADIUS}"><title>{title}</title></circle>'
        )
    return f'<g class="tips" fill="none" pointer-events="all">{"".join(shapes)}</g>'


def without_targets(svg: str) -> str:
    """Remove the targets from a chart that is shown as an image, where nothing can hover."""
    return re.sub(r'<g class="tips".*?</g>', "", svg)


def _tips(panel: Panel, rows: Sequence[int]) -> Iterator[Tip]:
    match panel:
        case Lines() | Trend():
            yield from _of_lines(panel)
        case Scatter():
            for dot in panel.dots:
                values = f"{panel.y_label} {number(dot.y)}, {panel.x_label} {number(dot.x)}"
                yield Tip(dot.x, dot.y, f"{dot.name}: {values}")
        case Spreads():
            for y, row in zip(rows, panel.rows, strict=True):
                marks = {"p50": row.p50, "p90": row.p90, "p99": row.p99, "max": row.max}
                for name, x in marks.items():
                    yield Tip(x, y, f"{row.label}: {name} {number(x)} ({panel.x_label})")
        case Stacks():
            for y, stack in zip(rows, panel.rows, strict=True):
                left = 0.0
                for name, value in stack.parts.items():
                    if value:
                        part = f", {name}" if len(stack.parts) > 1 else ""
                        text = f"{stack.label}{part}: {number(value)} ({panel.x_label})"
                        yield Tip(left, y, text, width=value)
                    left += value


def _of_lines(panel: Lines | Trend) -> Iterator[Tip]:
    for line in panel.lines:
        for at in range(0, len(line.x), math.ceil(len(line.x) / MOST_PER_LINE) or 1):
            if (y := line.y[at]) is None:
                continue
            x, error = line.x[at], line.error[at] if at < len(line.error) else None
            height = number(y) + (f" ± {number(error)}" if error else "")
            across = f"{x:,.0f}" if x == round(x) else number(x)
            name = " at ".join([line.name, *line.labels[at : at + 1]])
            yield Tip(x, y, f"{name}: {panel.y_label} {height}, {panel.x_label} {across}")
