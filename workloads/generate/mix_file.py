"""Reads a user's own mix of request classes from TOML."""

import re
from pathlib import Path

import msgspec

from tokendyno_errors import WorkloadError, suggest
from workloads.generate.lengths import Lengths, parse_lengths
from workloads.generate.mix import Mix, RequestClass
from workloads.text import read_toml

_CLASSES = re.compile(r"^\s*\[\[\s*classes\s*\]\]", re.MULTILINE)
_UNKNOWN_KEY = re.compile(r"unknown field `(.*?)`(?: - at `(.*)`)?", re.DOTALL)


def looks_like_mix(path: Path, head: str) -> bool:
    return path.suffix.lower() == ".toml" or _CLASSES.search(head) is not None


def read_mix(path: Path) -> Mix:
    try:
        mix = msgspec.convert(read_toml(path), Mix, strict=False)
    except msgspec.ValidationError as error:
        raise WorkloadError(f"{path}: {_explain(str(error))}") from error
    for number, each in enumerate(mix.classes, start=1):
        try:
            parse_lengths(each.input_len)
            parse_lengths(each.output_len)
            parse_lengths(each.think_ms or 1)
        except WorkloadError as error:
            raise WorkloadError(f"{path}, class {number}: {error}") from error
    return mix


def _explain(problem: str) -> str:
    unknown = _UNKNOWN_KEY.search(problem)
    if unknown is None:
        return problem.replace("`$.", "`") + "."
    key, place = unknown.groups("")
    owner = Lengths if place.endswith(("_len", "_ms")) else RequestClass if place else Mix
    where = f" in {place.removeprefix('$.')}" if place else ""
    return f"a workload mix has no key {key!r}{where}. {suggest(key, owner.__struct_fields__)}"
