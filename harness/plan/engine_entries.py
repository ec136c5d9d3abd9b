"""Reads a plan's engines from specs or tables, and expands a grid into an engine per setting."""

import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from harness.engines.spec import parse_spec
from harness.plan.schema import PlanError, PlannedEngine
from harness.plan.tables import Table, build, check_keys, tidy
from harness.results.tuning import Choice

KEYS = PlannedEngine.__struct_fields__
MAX_GRID = 1000


def read_engines(entry: Any, where: str, folder: Path, spread: bool = True) -> list[PlannedEngine]:
    """Read one entry of `engines`. Paths that start with a dot are relative to `folder`."""
    if isinstance(entry, str):
        entry = asdict(parse_spec(entry))
    if not isinstance(entry, dict):
        raise PlanError(f"{where} must be a table, or text such as 'static=ref --batching static'.")
    table = tidy(entry)
    check_keys(table, KEYS, where)
    engine = build(PlannedEngine, table, where, grid=_checked_grid(table.get("grid", {}), where))
    # A stored plan writes the home folder as ~, and no shell comes between it and the program.
    program = tuple(locate(os.path.expanduser(word), folder) for word in engine.command[:1])
    engine = replace(
        engine,
        model=engine.model and locate(engine.model, folder),
        tokenizer=engine.tokenizer and locate(engine.tokenizer, folder),
        command=program + engine.command[1:],
    )
    return _spread(engine, where) if spread else [engine]


def locate(name: str, folder: Path) -> str:
    """Resolve a path that starts with a dot. Any other name may be a Hub id or a program."""
    if name.startswith(("./", "../")):
        return os.path.abspath(folder / name)
    return name


def labelled(engines: list[PlannedEngine], label: str) -> list[PlannedEngine]:
    """Find the engine with this label, or else all engines from the grid that had the label."""
    exact = [engine for engine in engines if engine.label == label]
    return exact or [engine for engine in engines if engine.label.startswith(f"{label} ")]


def with_settings(engine: PlannedEngine, settings: Table) -> PlannedEngine:
    """Apply to one engine the flags that concern all engines."""
    headers = engine.headers | settings.get("headers", {})
    changes = {key: settings[key] for key in ("api_key_env", "tokenizer") if key in settings}
    return PlannedEngine(**asdict(engine) | changes | {"headers": headers})


def grid_choices(name: str, values: list[Any]) -> list[Choice]:
    """List the arguments for each value. True gives a bare flag, and false leaves the flag out."""
    flag = name if name.startswith("-") else "--" + name.replace("_", "-")

    def choice(value: Any) -> Choice:
        if isinstance(value, bool):
            return (flag,) if value else ()
        return flag, value if isinstance(value, str) else json.dumps(value, default=str)

    return list(map(choice, values))


def _checked_grid(grid: Any, where: str) -> dict[str, list[Any]]:
    if not isinstance(grid, dict) or not all(isinstance(v, list) and v for v in grid.values()):
        raise PlanError(
            f'{where} needs a list of values for each flag of its grid: "--max-num-seqs" = [8, 64].'
        )
    return grid


def _spread(engine: PlannedEngine, where: str) -> list[PlannedEngine]:
    if (size := math.prod(map(len, engine.grid.values()))) > MAX_GRID:
        raise PlanError(
            f"{where} has a grid of {size:,} engines, and the limit is {MAX_GRID:,}. "
            "`tokendyno tune` searches a grid of any size."
        )
    engines = []
    for choices in itertools.product(*itertools.starmap(grid_choices, engine.grid.items())):
        names = ("=".join(choice).lstrip("-") for choice in choices if choice)
        label, flags = " ".join((engine.label, *names)), sum(choices, engine.flags)
        engines.append(replace(engine, label=label, flags=flags, grid={}))
    return engines
