"""The settings that `tune` may try. A setting takes one choice from each dimension."""

import math
import shlex
from collections.abc import Sequence

from msgspec import Struct

from harness.engines.search_space import Dimension
from harness.results.tuning import Choice, Setting

Place = tuple[int, ...]  # An index into each dimension's choices.


def words(setting: Setting) -> tuple[str, ...]:
    return tuple(word for choice in setting for word in choice)


def named(setting: Setting) -> str:
    return shlex.join(words(setting)) or "the defaults"


class Space(Struct, frozen=True):
    dimensions: tuple[Dimension, ...]

    @property
    def size(self) -> int:
        return math.prod(len(dimension.choices) for dimension in self.dimensions)

    def setting(self, place: Sequence[int]) -> Setting:
        chosen = (each.choices[index] for each, index in zip(self.dimensions, place, strict=True))
        return tuple(filter(None, chosen))

    def place(self, setting: Setting) -> Place | None:
        """Locate a setting, or return None if it omits a flag that the grid always sets."""
        place = []
        for dimension in self.dimensions:
            choice = next((each for each in setting if each in dimension.choices), ())
            if choice not in dimension.choices:
                return None
            place.append(dimension.choices.index(choice))
        return tuple(place)

    def changed(self, setting: Setting, dimension: Dimension, choice: Choice) -> Setting:
        chosen = (
            choice if each is dimension else next((c for c in setting if c in each.choices), ())
            for each in self.dimensions
        )
        return tuple(filter(None, chosen))

    def neighbours(self, place: Place) -> list[Place]:
        """Return the places that are one choice away in one dimension."""
        return [
            (*place[:axis], index, *place[axis + 1 :])
            for axis, dimension in enumerate(self.dimensions)
            for index in range(len(dimension.choices))
            if index != place[axis] and (not dimension.ordered or abs(index - place[axis]) == 1)
        ]
