"""The settings that a search may try: one choice from each dimension."""

import math
import shlex
from collections.abc import Iterable, Sequence

from msgspec import Struct

from harness.results.tuning import Choice, Setting

BATCH_LIMIT = "batch_limit"  # As the diagnosis names that bound.

Place = tuple[int, ...]  # An index into each dimension's choices.


class Dimension(Struct, frozen=True):
    """One flag's choices. The empty one leaves the flag out."""

    choices: tuple[Choice, ...]
    ordered: bool = False  # Neighbours behave alike.
    relieves: tuple[str, ...] = ()  # The diagnosis's bounds for which to try its last choice.

    @property
    def names(self) -> set[str]:
        return {choice[0].partition("=")[0] for choice in self.choices if choice}


def numbers(name: str, default: int, others: Iterable[int], relieves: str = "") -> Dimension:
    """`name` is a flag, or a variable of the environment. `default` is about what it has unset."""

    def choice(value: int) -> Choice:
        return (name, str(value)) if name.startswith("-") else (f"{name}={value}",)

    values = sorted({default, *others})
    choices = tuple(() if value == default else choice(value) for value in values)
    return Dimension(choices, ordered=True, relieves=(relieves,) if relieves else ())


def either(*choices: str, relieves: str = "") -> Dimension:
    """The default, or one of these, such as "--policy sjf"."""
    split = (tuple(choice.split()) for choice in choices)
    return Dimension(((), *split), relieves=(relieves,) if relieves else ())


def words(setting: Setting) -> tuple[str, ...]:
    return tuple(word for choice in setting for word in choice)


def named(setting: Setting) -> str:
    return shlex.join(words(setting)) or "the defaults"


def without(setting: Setting, choice: Choice) -> Setting:
    return tuple(each for each in setting if each != choice)


class Space(Struct, frozen=True):
    dimensions: tuple[Dimension, ...]

    @property
    def size(self) -> int:
        return math.prod(len(dimension.choices) for dimension in self.dimensions)

    def setting(self, place: Sequence[int]) -> Setting:
        chosen = (each.choices[index] for each, index in zip(self.dimensions, place, strict=True))
        return tuple(filter(None, chosen))

    def place(self, setting: Setting) -> Place | None:
        """None if it leaves out a flag that a grid has only values for."""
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
        """One step away in one dimension."""
        return [
            (*place[:axis], index, *place[axis + 1 :])
            for axis, dimension in enumerate(self.dimensions)
            for index in range(len(dimension.choices))
            if index != place[axis] and (not dimension.ordered or abs(index - place[axis]) == 1)
        ]
