"""Finds the adapter of each kind of engine: ours, and those that other packages offer."""

import difflib
import functools
import pkgutil
import re
from importlib.metadata import EntryPoint, entry_points

from harness.engines import adapters as built_in
from harness.engines.adapter import Adapter
from harness.engines.prometheus_names import Dialect
from tokendyno_errors import SpecError

GROUP = "tokendyno.engines"


class BrokenPlugin(SpecError):
    """It costs only the engines of its own kind."""


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    """Ours are read from their folder, so that a checkout runs without being installed."""
    ours = {
        name: EntryPoint(name, f"{built_in.__name__}.{name}:{name.capitalize()}", GROUP)
        for _, name, _ in pkgutil.iter_modules(built_in.__path__)
    }
    theirs = {entry.name.lower(): entry for entry in entry_points(group=GROUP)}
    return ours | {kind: theirs[kind] for kind in sorted(theirs.keys() - ours.keys())}


@functools.cache
def _load(kind: str) -> type[Adapter] | str:
    """The adapter, or why there is none."""
    entry = _entry_points()[kind]
    try:
        adapter = entry.load()
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".rstrip(". ")
    else:
        if isinstance(adapter, type) and issubclass(adapter, Adapter):
            return adapter
        cause = "that is no subclass of tokendyno.engines.Adapter"
    package = entry.dist.name if entry.dist else "tokendyno"
    return f"The engine {kind} cannot be loaded from {entry.value} ({cause}). Reinstall {package}."


def adapter_of(kind: str) -> type[Adapter]:
    loaded = _load(kind)
    if isinstance(loaded, str):
        raise BrokenPlugin(loaded)
    return loaded


def adapters() -> dict[str, type[Adapter]]:
    """By kind: all that load."""
    loaded = {kind: _load(kind) for kind in _entry_points()}
    return {kind: adapter for kind, adapter in loaded.items() if not isinstance(adapter, str)}


def adapter_or_generic(kind: str) -> type[Adapter]:
    """Return the kind's adapter, or the base class if its plug-in is broken."""
    return adapters().get(kind, Adapter)


def broken_plugins() -> dict[str, str]:
    """By kind: why it does not load."""
    return {kind: why for kind in _entry_points() if isinstance(why := _load(kind), str)}


def startable_kinds() -> list[str]:
    in_order = sorted(adapters().items(), key=lambda each: (each[1].position, each[0]))
    return [kind for kind, adapter in in_order if adapter.program]


def installed_kinds() -> list[str]:
    return [kind for kind, adapter in adapters().items() if adapter.installed()]


def dialects() -> tuple[Dialect, ...]:
    """A gateway may hide what a server is, and still pass its metrics on."""
    return tuple(adapter.dialect for adapter in adapters().values())


def kind_named(given: str) -> str:
    """The kind that a user means: its name, also with dots or dashes, or its program's."""
    if given.lower() in _entry_points():
        return given.lower()
    for kind, adapter in adapters().items():
        if _letters(given) in map(_letters, (kind, *adapter.program[:1])):
            return kind
    if "," in given:
        raise SpecError(f"There is no engine {given!r}. Give --engine once for each engine.")
    close = difflib.get_close_matches(given.lower(), startable_kinds(), n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise SpecError(
        f"There is no engine {given!r}.{hint} Give {', '.join(startable_kinds())}, or the URL of "
        "any OpenAI-compatible server."
    )


def _letters(name: str) -> str:
    return re.sub("[._-]", "", name.lower())
