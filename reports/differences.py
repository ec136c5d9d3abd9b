"""What differs between runs: hardware, versions, flags and workloads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import PurePath

from harness import conditions
from harness.conditions import Aspect, conditions_of
from harness.results.engines import Conditions, EngineRecord
from harness.results.run import Results
from reports.document import Block, Paragraph, Table
from reports.figures import MISSING
from reports.sections import setup

Facts = dict[str, str | None]

# These change from one start to the next, and shape nothing.
INCIDENTAL_FLAGS = {"--port", "--profile-dir"}
UNSET = "not given"


def differences(runs: Mapping[str, Results]) -> list[Block]:
    if rows := rows_that_differ(runs):
        return [Table(["", *runs], rows, prose=range(1, len(runs) + 1))]
    return [Paragraph("Nothing that was recorded: hardware, versions, flags or workloads.")]


def rows_that_differ(runs: Mapping[str, Results]) -> list[list[str]]:
    """A fact that only one run knows is no difference."""
    labelled = any(len(results.environment.engines) > 1 for results in runs.values())
    engines = [
        {engine.label if labelled else "engine": engine for engine in results.environment.engines}
        for results in runs.values()
    ]
    rows = list(_rows("", [_run_facts(results) for results in runs.values()]))
    for name in dict.fromkeys(name for side in engines for name in side):
        namesakes = [side.get(name) for side in engines]
        sides = [
            conditions_of(results, engine.label) if engine else None
            for results, engine in zip(runs.values(), namesakes, strict=True)
        ]
        rows += _condition_rows(f"{name} ", sides)
        rows += _rows(f"{name} ", [_address(engine) for engine in namesakes])
        rows += _rows(f"{name} ", _flags_of_all(namesakes))
    return rows


def _condition_rows(prefix: str, sides: Sequence[Conditions | None]) -> Iterator[list[str]]:
    """Requests have their row among the run's facts."""
    known = [(place, side) for place, side in enumerate(sides) if side]
    rows: dict[str, dict[int, str]] = {}
    for (one, before), (other, after) in combinations(known, 2):
        for found in conditions.differences(before, after):
            if found.certain and found.aspect is not Aspect.REQUESTS:
                named = found.aspect in (Aspect.SETTINGS, Aspect.HARDWARE)
                row = rows.setdefault(found.part if named else found.name, {})
                row |= {one: found.before, other: found.after}
    for name, row in rows.items():
        yield [prefix + name, *(row.get(place, MISSING) for place in range(len(sides)))]


def _rows(prefix: str, sides: Sequence[Facts]) -> Iterator[list[str]]:
    for key in setup.differing(sides):
        yield [prefix + key, *(side.get(key) or MISSING for side in sides)]


def _run_facts(results: Results) -> Facts:
    environment = results.environment
    workloads = [
        f"{workload.name} ({f'hash {workload.hash}' if workload.hash else workload.description})"
        for workload in results.workloads
    ]
    return {
        **{f"tag {key}": value for key, value in results.tags.items()},
        **environment.versions,
        "engines": ", ".join(engine.label for engine in environment.engines),
        "workloads": ", ".join(workloads),
    }


def _address(engine: EngineRecord | None) -> Facts:
    return {"URL": engine.url} if engine and not engine.command else {}


def _flags_of_all(engines: Sequence[EngineRecord | None]) -> list[Facts]:
    """A command line that lacks a flag differs from one that has it. A URL says nothing."""
    sides = [_flags(engine.command) if engine and engine.command else {} for engine in engines]
    unset: Facts = dict.fromkeys((flag for side in sides for flag in side), UNSET)
    return [unset | side if side else {} for side in sides]


def _flags(command: Sequence[str]) -> Facts:
    """Each flag, with the words that follow it."""
    start = _program_words(command)
    current = list(command[:start])
    words = {"command": current}
    for word in command[start:]:
        if re.match(r"--?[A-Za-z]", word):
            flag, *value = word.split("=", 1)
            current = words.setdefault(flag, [])
            current += value
        else:
            current.append(word)
    return {
        flag: " ".join(value) or "given"
        for flag, value in words.items()
        if flag not in INCIDENTAL_FLAGS
    }


def _program_words(command: Sequence[str]) -> int:
    """`python -P -m package` names one program and none of its flags, behind `env` or not."""
    for at, word in enumerate(command):
        if PurePath(word).name.startswith("python") and "-m" in command[at + 1 : at + 3]:
            return command.index("-m", at) + 2
    return 1
