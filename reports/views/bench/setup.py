"""Describes what ran and on what hardware, defines the terms, and shows how to run it again."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

from harness.metrics.compute import DEFINITIONS
from harness.results.engines import NONE, EngineRecord
from harness.results.run import Environment, Results
from reports.document import CELL_DEFINITION, Block, Code, Details, Note, Table, one_line
from reports.grouping import collected
from reports.numbers import MISSING, counted, listed, number

TERMS = {
    "Cell": f"{CELL_DEFINITION} Tables give the mean over its repeats.",
    **DEFINITIONS,
    "Ceiling": "An estimate of the device's top speed. It takes the least possible time to be "
    "bytes read ÷ memory bandwidth, plus prefill FLOPs ÷ matrix multiplication rate.",
    "! Suspect": "The figures may mislead. A finding says why.",
    "✗ Invalid": "The figures do not describe the work asked for, so comparisons leave them out.",
}
MAJOR_FACTS = ("model", "revision", "dtype")
ASSIGNED = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
EXPANDED = re.compile(r"(\$\{\w+\}|\$TOKENDYNO_CACHE\b|(?<![^:])~(?=/))", re.ASCII)
CPU_NAME_FILLER = re.compile(r"\((R|TM)\)| (CPU|Processor)\b")


def shell_line(command: Sequence[str]) -> str:
    """Quote a command for a shell, leaving `~/` and `$TOKENDYNO_CACHE/` for it to expand.

    After `env`, the variables that a plan refers to as ${NAME} are left to the shell too.
    """
    words, assigning = [], command[:1] in (["env"], ("env",))
    for at, word in enumerate(command):
        name = ASSIGNED.match(word) if assigning and at else None
        assigning &= bool(name) or not at
        if name:
            parts = EXPANDED.split(word[name.end() :])
            quoted = (
                f'"{"$HOME" if part == "~" else part}"' if index % 2 else part and shlex.quote(part)
                for index, part in enumerate(parts)
            )
            words.append(name[0] + "".join(quoted))
        else:
            folder = next(filter(word.startswith, ("~/", "$TOKENDYNO_CACHE/")), "")
            words.append(folder + shlex.quote(word.removeprefix(folder)))
    return " ".join(words)


def without_output(command: tuple[str, ...]) -> tuple[str, ...]:
    """Remove --out and --resume, which are not needed to repeat a run."""
    return tuple(
        word
        for before, word in zip(("", *command), command, strict=False)
        if "--out" not in (before, word.partition("=")[0]) and word != "--resume"
    )


def hardware(environment: Environment) -> str | None:
    """Name the GPUs, or the processor if there is no GPU."""
    gpus = [name if n == 1 else f"{n} × {name}" for name, n in Counter(environment.gpus).items()]
    return ", ".join(gpus) or processor(environment)


def processor(environment: Environment) -> str | None:
    cores = counted(environment.cpu_count, "core") if environment.cpu_count else None
    name = CPU_NAME_FILLER.sub("", environment.cpu or "")
    return ", ".join(filter(None, [name, cores])) or None


def only_attached(environment: Environment) -> bool:
    """Tell whether all servers were already running, so the recorded machine is the client's."""
    return bool(environment.engines) and not any(each.command for each in environment.engines)


def engine_facts(engine: EngineRecord) -> dict[str, str | None]:
    return {
        "model": engine.model,
        "revision": engine.revision and engine.revision[:12],
        "body": engine.body,
        **engine.settings,
    }


def differing(facts: Sequence[Mapping[str, str | None]]) -> list[str]:
    """Return the keys for which two of the sides have different values."""
    keys = dict.fromkeys(key for side in facts for key in side)
    return [key for key in keys if len({side.get(key) for side in facts} - {None}) > 1]


def major_differences(results: Results) -> list[Note]:
    """List the differences between engines that are important enough for a summary."""
    unlike = [
        note for key, note in _difference_notes(results.environment).items() if key in MAJOR_FACTS
    ]
    return [*unlike, *_remarks(results)]


def _difference_notes(environment: Environment) -> dict[str, Note]:
    facts = [engine_facts(engine) for engine in environment.engines]
    notes = {}
    for key in differing(facts):
        pairs = zip(environment.engines, facts, strict=True)
        sides = collected((side.get(key) or "unknown", engine.label) for engine, side in pairs)
        values = "; ".join(f"{value} for {listed(labels)}" for value, labels in sides.items())
        notes[key] = Note(f"The engines differ in {key}: {values}.")
    return notes


def differences(results: Results) -> list[Note]:
    """List everything that kept the engines from doing exactly the same work."""
    caveats = dict.fromkeys(cell.ceiling.note for cell in results.cells if cell.ceiling)
    unlike = _difference_notes(results.environment).values()
    return [*unlike, *_remarks(results), *(Note(caveat) for caveat in caveats if caveat)]


def _remarks(results: Results) -> list[Note]:
    """List the changes that were made to a workload or to an engine's settings."""
    remarks = collected(
        [(note, each.name) for each in results.workloads for note in each.notes]
        + [(note, each.label) for each in results.environment.engines for note in each.notes]
    )
    return [Note(f"{listed(names)}: {note}") for note, names in remarks.items()]


def definitions() -> list[Block]:
    return [Details("Definitions", [Table(["term", "meaning"], list(TERMS.items()), prose=[1])])]


def reproduction(results: Results) -> list[Block]:
    environment = results.environment
    owner = "client's " if only_attached(environment) else ""
    facts = {
        "started": environment.started,
        **{f"tag {key}": value for key, value in results.tags.items()},
        f"{owner}GPU": hardware(environment) if environment.gpus else None,
        f"{owner}CPU": processor(environment),
        "versions": ", ".join(f"{name} {value}" for name, value in environment.versions.items()),
    }
    rows = [[name, value] for name, value in facts.items() if value]
    for workload in results.workloads:
        body = f", each with {workload.body}" if workload.body not in (None, NONE) else ""
        described = f"{workload.description} (hash {workload.hash}){body}"
        rows.append([f"workload {workload.name}", described])
    blocks: list[Block] = [Code(shell_line(environment.command))] if environment.command else []
    blocks.append(Table(["", ""], rows, prose=[1]))
    if environment.engines:
        blocks.append(Details("Engines and their commands", _engines(environment)))
    return blocks


def _engines(environment: Environment) -> list[Block]:
    rows = [
        [
            engine.label,
            f"{engine.kind} {engine.version or ''}",
            number(engine.ready_s),
            number(engine.first_token_s),
            ", ".join(f"{key} {value}" for key, value in engine.settings.items()) or MISSING,
        ]
        for engine in environment.engines
    ]
    headings = ["engine", "version", "seconds until ready", "seconds until first token", "settings"]
    commands = [
        f"# {one_line(engine.label)}\n{shell_line(engine.command)}"
        if engine.command
        else one_line(f"# {engine.label} was already running at {engine.url}")
        for engine in environment.engines
    ]
    return [Table(headings, rows, prose=[1, 4]), Code("\n".join(commands))]
