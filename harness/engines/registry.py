"""Finds the adapter of each kind of engine: ours, and those that other packages offer."""

import functools
import pkgutil
import re
from importlib.metadata import EntryPoint, entry_points

from harness.engines import adapters as built_in
from harness.engines.adapter import Adapter
from harness.engines.prometheus_names import Dialect
from tokendyno_errors import SpecError, suggest

GROUP = "tokendyno.engines"


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    """Return each kind's entry point. Built-in kinds need no installed package."""
    ours = {
        name: EntryPoint(name, f"{built_in.__name__}.{name}:{name.capitalize()}", GROUP)
        for _, name, _ in pkgutil.iter_modules(built_in.__path__)
    }
    theirs = {entry.name.lower(): entry for entry in entry_points(group=GROUP)}
    return ours | {kind: theirs[kind] for kind in sorted(theirs.keys() - ours.keys())}


@functools.cache
def _load(kind: str) -> type[Adapter] | str:
    """Return the kind's adapter, or a message that says why it cannot be loaded."""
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
        raise SpecError(loaded)
    return loaded


def adapters() -> dict[str, type[Adapter]]:
    """Return every adapter that loads, by kind."""
    loaded = {kind: _load(kind) for kind in _entry_points()}
    return {kind: adapter for kind, adapter in loaded.items() if not isinstance(adapter, str)}


def adapter_or_generic(kind: str) -> type[Adapter]:
    """Return the kind's adapter, or the base class if its plug-in is broken."""
    return adapters().get(kind, Adapter)


def broken_plugins() -> dict[str, str]:
    """Return the error message of each plug-in that does not load, by kind."""
    return {kind: why for kind in _entry_points() if isinstance(why := _load(kind), str)}


def startable_kinds() -> list[str]:
    in_order = sorted(adapters().items(), key=lambda each: (each[1].position, each[0]))
    return [kind for kind, adapter in in_order if adapter.program]


def installed_kinds() -> list[str]:
    return [kind for kind, adapter in adapters().items() if adapter.installed()]


def dialects() -> tuple[Dialect, ...]:
    """Return every kind's metric names, since a gateway may hide the kind of its server."""
    return tuple(adapter.dialect for adapter in adapters().values())


def kind_named(given: str) -> str:
    """Return the kind that this name or program means, ignoring case, dots and dashes."""
    if given.lower() in _entry_points():
        return given.lower()
    for kind, adapter in adapters().items():
        if _letters(given) in map(_letters, (kind, *adapter.program[:1])):
            return kind
    if "," in given:
        raise SpecError(f"There is no engine {given!r}. Give --engine once for each engine.")
    raise SpecError(
        f"There is no engine {given!r}. {suggest(given, startable_kinds())} The URL of any "
        "OpenAI-compatible server also works."
    )


def _letters(name: str) -> str:
    return re.sub("[._-]", "", name.lower())
