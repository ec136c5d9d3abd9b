"""Prepares a run to be committed: its summaries, plan, report, charts, commit and checksums."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from harness import CHECKOUT
from harness.environment import DIRTY
from harness.results.folder import PLAN, RESULTS, load_results, save_results
from harness.results.profile import Profile
from harness.results.run import Results
from reports import formats
from reports.views.bench.setup import without_output
from reports.views.report import run_document
from tokendyno_errors import UsageError

SEAL = "published.json"
MOST_KERNELS = 20
DIGITS = 6
# Two levels or more, and neither part of a URL nor one of the API's routes.
MACHINE_PATH = re.compile(r"(?<![\w:/.~})-])/(?!v1/)(?:[\w.@+-]+/)+([\w.@+-]+)/?")
RELATIVE_PATH = re.compile(r'(?<=")\.\.?/[^"]*')


class Seal(msgspec.Struct, frozen=True):
    """Records which commit a published run measured, and what its files held."""

    commit: str
    sha256: dict[str, str]


def publish(run: Path, folder: Path, commit: str | None = None) -> Results:
    """Copy a run to `folder`, replacing an earlier run. If it is already there, only redraw it."""
    results, source = load_results(run), run if run.is_dir() else run.parent
    if source.resolve() == folder.resolve():
        check_unchanged(folder)
    else:
        commit = _measured_commit(results, commit)
        _refuse_same_run(results, folder)
        results = summary(results)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PLAN).unlink(missing_ok=True)
        if (source / PLAN).exists():
            (folder / PLAN).write_text(_moved_plan(source / PLAN, folder), encoding="utf-8")
        save_results(folder, results)
        seal = msgspec.json.encode(Seal(commit, checksums(folder)))
        (folder / SEAL).write_bytes(msgspec.json.format(seal) + b"\n")
    document = run_document(results)
    drawn = formats.pictures(document)
    for stale in folder.glob("charts/*.svg"):
        stale.unlink()
    formats.write_markdown(document, folder / formats.MARKDOWN, drawn)
    return results


def checksums(folder: Path) -> dict[str, str]:
    files = (folder / name for name in (RESULTS, PLAN) if (folder / name).exists())
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def check_unchanged(folder: Path) -> None:
    """Raise an error unless a published run's results and plan are as they were published."""
    if not (folder / SEAL).exists():
        raise UsageError(f"{folder} has no {SEAL}. Publish the run from its own folder.")
    sealed, found = msgspec.json.decode((folder / SEAL).read_bytes(), type=Seal), checksums(folder)
    if changed := sorted({name for name, _ in sealed.sha256.items() ^ found.items()}):
        raise UsageError(
            f"{' and '.join(changed)} in {folder} changed after the run was published. "
            "Restore the published version, or measure again."
        )


def _measured_commit(results: Results, named: str | None) -> str:
    recorded = results.environment.versions.get("commit")
    if recorded and recorded.endswith(DIRTY):
        raise UsageError("The run measured uncommitted changes. Commit them, and measure again.")
    if recorded and named and not (named.startswith(recorded) or recorded.startswith(named)):
        raise UsageError(f"The run measured commit {recorded}, and not {named}.")
    if not re.fullmatch("[0-9a-f]{7,64}", commit := recorded or named or ""):
        raise UsageError("The run was made outside a git checkout. Give its hash with --commit.")
    return commit


def _refuse_same_run(results: Results, folder: Path) -> None:
    """Keep a second copy of a run, which may have been edited, from replacing the first."""
    started = (folder / RESULTS).exists() and load_results(folder).environment.started
    if started == results.environment.started:
        raise UsageError(
            f"This run is already published. To redraw its report, give {folder} as the run."
        )


def summary(results: Results) -> Results:
    command = without_output(results.environment.command)
    trimmed = replace(
        results,
        environment=replace(results.environment, command=command),
        cells=tuple(replace(cell, folder=None) for cell in results.cells),
        profiles=tuple(map(_with_top_kernels, results.profiles)),
    )
    return msgspec.convert(_tidied(msgspec.to_builtins(trimmed)), Results)


def _with_top_kernels(profile: Profile) -> Profile:
    kernels = sorted(profile.summary.kernels, key=lambda kernel: -kernel.time_us)
    return replace(profile, summary=replace(profile.summary, kernels=tuple(kernels[:MOST_KERNELS])))


def _tidied(value: Any) -> Any:
    match value:
        case dict():
            return {key: _tidied(part) for key, part in value.items()}
        case list() | tuple():
            return [_tidied(part) for part in value]
        case str():
            return MACHINE_PATH.sub(r"\1", value)
        case float():
            return float(f"{value:.{DIGITS}g}")
        case _:
            return value


def _moved_plan(source: Path, folder: Path) -> str:
    """Rewrite the plan's paths so that they work from its new folder."""

    def moved(match: re.Match[str]) -> str:
        return _relative(source.parent / match[0], folder) or match[0]

    def named(match: re.Match[str]) -> str:
        return _relative(Path(match[0]), folder) or match[1]

    return MACHINE_PATH.sub(named, RELATIVE_PATH.sub(moved, source.read_text(encoding="utf-8")))


def _relative(path: Path, folder: Path) -> str | None:
    """Find a file in this checkout by the end of its path. The run may come from another copy."""
    for start in range(len(path.parts) - 1):
        tail = Path(*path.parts[start:])
        if not tail.is_absolute() and ".." not in tail.parts and (CHECKOUT / tail).is_file():
            return os.path.relpath(CHECKOUT / tail, folder)
    return None
