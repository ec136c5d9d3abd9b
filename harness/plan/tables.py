"""Reads tables of settings from TOML or the flags, checks their keys, and writes a plan back."""

import json
import re
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from harness.paths import portable
from harness.plan.schema import FORMAT, Plan, PlanError
from tokendyno_errors import suggest
from workloads.spec import choices_of, expectation
from workloads.text import read_toml
from workloads.time_units import SECONDS_PER_UNIT

Table = dict[str, Any]
AnyStruct = TypeVar("AnyStruct", bound=msgspec.Struct)

WORDS = ("flags", "command")  # A list, or one string to split as a shell would.
NUMBERS = ("concurrency", "rate")  # A list, one number, or "1,8,64".
SCALES = {"duration": SECONDS_PER_UNIT, "timeout": SECONDS_PER_UNIT, "cancel": {"%": 0.01}}


def read_table(path: Path) -> Table:
    table = tidy(read_toml(path))
    if not table:
        raise PlanError(f"The plan {path} is empty.")
    version = table.pop("format", FORMAT)
    if version != FORMAT:
        raise PlanError(
            f"{path} is a plan of format {version}, and this tokendyno reads format {FORMAT}. "
            "Upgrade tokendyno."
        )
    return table


def tidy(table: Mapping[str, Any]) -> Table:
    """Normalise the keys, which may be spelt with dashes, spaces or capitals."""
    tidied: Table = {}
    for key, value in table.items():
        name = re.sub(r"[- ]", "_", key.strip().lower())
        if name in tidied:
            raise PlanError(f"The key {name} is given twice.")
        tidied[name] = value
    return tidied


def check_keys(table: Table, known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise PlanError(f"{where} has no key {key!r}. {suggest(key, known)}")


def build(struct: type[AnyStruct], table: Table, where: str, **ready: Any) -> AnyStruct:
    """Build a struct from the table's keys that it knows. Values in `ready` are taken unchecked."""
    types = {field.name: field.type for field in msgspec.structs.fields(struct)}
    values = {}
    for key, value in table.items():
        if key in ready or key not in types:
            continue
        try:
            values[key] = msgspec.convert(
                _respell(key, value, types[key]), types[key], strict=False
            )
        except (msgspec.ValidationError, ValueError) as error:
            cause = expectation(error, types[key])
            raise PlanError(f"{where} cannot use {key} = {value!r}. {cause}") from None
    return struct(**values, **ready)


def body_of(value: Any) -> Any:
    """Read a body from a table or from JSON text. TOML has no null, so "null" stands for it."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict):
        return {name: None if part == "null" else part for name, part in value.items()}
    return value


def _tag_text(value: Any) -> Any:
    """Turn a tag that TOML read as a number, a boolean or a date back into text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | date) else value


def _respell(key: str, value: Any, wanted: Any) -> Any:
    """Convert the short forms that users may write, such as "1,8" or "5m", to the full ones."""
    if key in NUMBERS and not isinstance(value, list | tuple):
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else [value]
    if key == "quant":
        listed = value if isinstance(value, list | tuple) else [value]
        return [part for text in listed for part in str(text).split(",") if part.strip()]
    if key in WORDS and isinstance(value, list | tuple):
        return [str(word) if type(word) in (int, float) else word for word in value]
    if key in ("env", "headers") and isinstance(value, dict):
        return {name: str(part) if type(part) is int else part for name, part in value.items()}
    if key == "tags" and isinstance(value, dict):
        return {name: _tag_text(part) for name, part in value.items()}
    if key == "body":
        return body_of(value)
    if not isinstance(value, str):
        return value
    if key in WORDS:
        return shlex.split(value)
    if key == "engines":
        return [value]
    if key in SCALES and (match := re.fullmatch(r"([\d.]+) *([a-z%]+)", value.strip().lower())):
        return float(match[1]) * SCALES[key][match[2]] if match[2] in SCALES[key] else value
    return value.strip().lower() if choices_of(wanted) else value


def plan_text(plan: Plan, folder: Path) -> str:
    """Write a plan as TOML that reads back to the same plan from the folder it is kept in."""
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
    """Write nulls as JSON text, because TOML has no null. `body_of` reads them back."""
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
