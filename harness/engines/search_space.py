"""Defines the flags that an adapter offers to `tune`, each as a dimension with a few choices."""

from collections.abc import Iterable

from msgspec import Struct

from harness.results.tuning import Choice

BATCH_LIMIT = "batch_limit"  # The diagnosis's name for a full batch.


class Dimension(Struct, frozen=True):
    """A dimension holds one flag's choices. The empty choice leaves the flag out."""

    choices: tuple[Choice, ...]
    ordered: bool = False  # Neighbouring choices behave alike, as numbers do.
    relieves: tuple[str, ...] = ()  # Try the last choice when the diagnosis names one of these.

    @property
    def names(self) -> set[str]:
        return {choice[0].partition("=")[0] for choice in self.choices if choice}


def numbers(name: str, default: int, others: Iterable[int], relieves: str = "") -> Dimension:
    """Offer numbers for a flag or an environment variable, whose unset value is `default`."""

    def choice(value: int) -> Choice:
        return (name, str(value)) if name.startswith("-") else (f"{name}={value}",)

    values = sorted({default, *others})
    choices = tuple(() if value == default else choice(value) for value in values)
    return Dimension(choices, ordered=True, relieves=(relieves,) if relieves else ())


def either(*choices: str, relieves: str = "") -> Dimension:
    """Offer the default and each of these choices, such as "--policy sjf"."""
    split = (tuple(choice.split()) for choice in choices)
    return Dimension(((), *split), relieves=(relieves,) if relieves else ())
