"""The content of a chart, as plain data. `reports.charts.drawing` turns it into a picture."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    """A series of points. Lines with the same name share a colour and a legend entry."""

    name: str
    x: Sequence[float]
    y: Sequence[float | None]  # None leaves a gap.
    error: Sequence[float | None] = ()  # Half the width of each point's interval.
    labels: Sequence[str] = ()  # Written beside the points.
    estimate: bool = False  # Dashed and grey: worked out, not measured.
    joined: bool = True
    marked: bool = True  # Whether it gets markers, in a panel that has them.


@dataclass(frozen=True)
class Lines:
    x_label: str
    y_label: str
    lines: Sequence[Line]
    x_levels: bool = False  # A logarithmic axis, with a tick at each x.
    markers: bool = True
    y_log: bool = False


@dataclass(frozen=True)
class Spread:
    label: str
    name: str  # Picks the colour.
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Spreads:
    """A panel with one distribution per row, drawn from its median to its maximum."""

    x_label: str
    rows: Sequence[Spread]


@dataclass(frozen=True)
class Stack:
    label: str
    parts: dict[str, float]
    total: str = ""  # Written at the end of the bar. By default, the sum of the parts.


@dataclass(frozen=True)
class Stacks:
    """A panel with one bar per row. Each bar is made of named parts."""

    x_label: str
    rows: Sequence[Stack]
    muted: str = ""  # The part to draw in grey.


@dataclass(frozen=True)
class Dot:
    name: str
    x: float
    y: float
    x_range: tuple[float, float]
    y_error: float = 0.0  # Half the width of its interval.
    on_frontier: bool = False
    hollow: bool = False


@dataclass(frozen=True)
class Scatter:
    """A panel of gain against cost, with cost on a log axis. A line joins the best dots."""

    x_label: str
    y_label: str
    dots: Sequence[Dot]
    floor: tuple[float, str] | None = None  # The least y that is wanted, and its label.
    hollow: str = ""  # What a hollow dot means.


@dataclass(frozen=True)
class Mark:
    """A vertical line just before x."""

    x: float
    label: str
    bad: bool | None = None  # None: neither good nor bad.


@dataclass(frozen=True)
class Trend:
    """A panel of figures over many runs. Its axis need not start at zero, so small changes show."""

    x_label: str
    y_label: str
    lines: Sequence[Line]
    marks: Sequence[Mark] = ()


Panel = Trend | Lines | Scatter | Spreads | Stacks


@dataclass(frozen=True)
class Chart:
    name: str  # Its file is named after this, so it is unique in a document.
    title: str
    panels: Sequence[Panel]  # Side by side.
    caption: str = ""
    names: Sequence[str] = ()  # Fixes each name's colour, so that all charts of a report agree.
    narrow: bool = False  # For a phone: each panel below the last.

    @property
    def file_name(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.name.lower()).strip("-")[:80] + ".svg"
