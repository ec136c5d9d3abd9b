"""Writes a resolved plan as TOML that reads back to the same plan from the folder it is kept in."""

import json
from pathlib import Path
from typing import Any

import msgspec

from harness.paths import portable
from harness.plan.schema import FORMAT, Plan
from harness.plan.tables import Table


def plan_text(plan: Plan, folder: Path) -> str:
    table = {key: value for key, value in msgspec.to_builtins(plan).items() if value is not None}
    del table["tags"]  # They describe this run, and not a later run that reuses its plan.
    for engine in table["engines"]:
        _make_portable(engine, ("model", "tokenizer"), folder)
        _spell_nulls(engine)
        if command := engine.get("command"):
            engine["command"] = [portable(command[0], folder), *command[1:]]
    table["workloads"] = [
        {"name": planned.spec.name} | loads.pop("spec") | loads
        for loads, planned in zip(table["workloads"], plan.workloads, strict=True)
    ]
    for workload, planned in zip(table["workloads"], plan.workloads, strict=True):
        _make_portable(workload, () if planned.spec.is_preset else ("name",), folder)
        _spell_nulls(workload)
    _make_portable(table, ("model",), folder)
    # An argument that was not valid UTF-8 holds surrogates, which TOML cannot.
    as_json = json.dumps({"format": FORMAT} | table, ensure_ascii=False).encode(errors="replace")
    return msgspec.toml.encode(json.loads(as_json)).decode()


def _make_portable(table: Table, keys: tuple[str, ...], folder: Path) -> None:
    table |= {key: portable(table[key], folder) for key in keys if table.get(key)}


def _spell_nulls(table: Table) -> None:
    """Write nulls as JSON text, because TOML has no null. `tables.body_of` reads them back."""
    if body := table.get("body"):
        if any(_holds_null(value) for value in body.values() if value is not None):
            table["body"] = json.dumps(body, ensure_ascii=False)
        else:
            table["body"] = {key: "null" if value is None else value for key, value in body.items()}
    for flag, values in table.get("grid", {}).items():
        table["grid"][flag] = [json.dumps(each) if _holds_null(each) else each for each in values]


def _holds_null(value: Any) -> bool:
    parts = list(value.values()) if isinstance(value, dict) else value
    return value is None or (isinstance(parts, list | tuple) and any(map(_holds_null, parts)))
