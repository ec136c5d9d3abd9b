"""Finds the runs under a folder, and reads them into a history."""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from harness.history.decide import METRICS, Digest, digest, trace_history
from harness.history.timeline import History, Skipped
from harness.metrics.catalog import find_speed
from harness.results.folder import PLAN, RESULTS, load_results
from tokendyno_errors import UsageError
from tokendyno_waits import waiting


def read_history(folder: Path, metrics: Sequence[str] = ()) -> History:
    metrics = [find_speed(name).name for listed in metrics for name in listed.split(",")] or METRICS
    if not folder.is_dir():
        raise UsageError(f"There is no folder {folder}. Give one that holds runs, such as runs/.")
    with waiting(f"looking for runs under {folder}"):
        paths = list(_run_folders(folder))
    digests, skipped, unjudged = _read_runs(folder, paths, metrics)
    if not digests:
        why = f" {skipped[0].run} was skipped: {skipped[0].reason}" if skipped else ""
        raise UsageError(f"There is no run to read under {folder}.{why}")
    with waiting(f"looking for changes in {len(digests):,} runs"):
        history = trace_history(digests, skipped)
    if not history.series:
        raise UsageError(f"No run under {folder} has measured {' or '.join(metrics)}.")
    return replace(history, unjudged=unjudged)


def _read_runs(
    folder: Path, paths: Sequence[Path], metrics: Sequence[str]
) -> tuple[list[Digest], list[Skipped], str | None]:
    """Return the usable runs in order, the skipped ones, and the newest if it is not whole."""
    dated: list[tuple[datetime, Digest]] = []
    skipped: list[Skipped] = []
    originals: dict[object, str] = {}
    with waiting("reading runs", lambda: f"{len(dated) + len(skipped):,} of {len(paths):,}"):
        for path in paths:
            name = path.relative_to(folder).as_posix() if path != folder else folder.resolve().name
            try:
                results = load_results(path / RESULTS)
                started = _moment(results.environment.started)
                found = digest(name, results, metrics)
            except UsageError as error:
                skipped.append(Skipped(run=name, reason=str(error)))
                continue
            figures = tuple(value for each in found.readings for value in each.figures.values())
            identity = started, results.environment.nonce, tuple(results.tags.items()), figures
            if (original := originals.setdefault(identity, name)) != name:
                skipped.append(Skipped(run=name, reason=f"It is a copy of {original}."))
                continue
            if not found.readings:
                skipped.append(Skipped(run=name, reason="It has no valid cell."))
            if found.readings or found.notes:
                dated.append((started, found))
    runs = [found for _, found in sorted(dated, key=lambda pair: pair[0])]
    unjudged = runs[-1].run.run if runs and runs[-1].notes else None
    return [each for each in runs if each.readings], skipped, unjudged


def _run_folders(folder: Path) -> Iterator[Path]:
    """Find each run once, at any depth and through links. Unreadable folders may be runs too."""
    seen: set[str] = set()
    unlisted: list[OSError] = []
    for place, inside, files in os.walk(folder, onerror=unlisted.append, followlinks=True):
        inside.sort()
        if (real := os.path.realpath(place)) in seen:
            inside.clear()
        elif RESULTS in files or (PLAN in files and "workloads" in inside):
            inside[:] = [name for name in inside if name not in ("cells", "engines", "workloads")]
            yield Path(place)
        seen.add(real)
    yield from (Path(error.filename) for error in unlisted)


def _moment(started: str) -> datetime:
    try:
        moment = datetime.fromisoformat(started)
    except ValueError:
        raise UsageError(f"Its start time, {started!r}, is not a valid date and time.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
