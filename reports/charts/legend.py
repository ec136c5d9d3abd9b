"""Gives each name in a chart a colour and a marker, and draws the legend."""

import math
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from reports.document import one_line

COLOURS = (
    *("#2f7de1", "#e8792b", "#1fa37a", "#d1478c", "#8c66e0", "#c4a000"),
    *("#22a7c9", "#d9453d", "#7aa62b", "#a5744e", "#5f74a8", "#cf7fd6"),
)
MARKERS = "osD^vPX<>p*h"
MOST_LABEL_CHARACTERS = 40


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


def add_legend(figure: Figure, legend: Legend, characters: int) -> float:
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
    handles, labels = [legend.handles[name] for name in names], list(map(shortened, names))
    figure.legend(handles, labels, loc="outside upper center", ncols=len(columns))
    return 0.1 + 0.22 * rows


def _columns(names: Sequence[str], rows: int) -> list[Sequence[str]]:
    across = math.ceil(len(names) / rows)
    return [names[first::across] for first in range(across)]


def _legend_width(names: Sequence[str], rows: int) -> int:
    """Return the width in characters. Each column needs eight for its line sample and gaps."""
    return sum(8 + max(len(shortened(name)) for name in column) for column in _columns(names, rows))


def shortened(label: str) -> str:
    """Cut the middle out of a long label, since labels often differ only at the end."""
    label, half = one_line(label), MOST_LABEL_CHARACTERS // 2
    return label if len(label) <= 2 * half else f"{label[:half]}…{label[1 - half :]}"
