"""Chooses a run's folder, and checks that the run may write there."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from harness.plan.schema import PlanError
from harness.plan.tables import Table
from harness.results.folder import PLAN, RESULTS, load_results
from harness.run.cells import is_finished

RUNS = Path("runs")


def folder_and_plan(
    out: Path | None, plan: Path | None, flags: Table, resume: bool
) -> tuple[Path, Path | None]:
    """Choose the run folder and plan file. A resume defaults to the latest run and its plan."""
    folder = out or (_latest_folder() if resume else _new_folder())
    kept = resume and (folder / PLAN).exists()
    if resume and not (kept or plan or flags):  # A typo must not start the default run.
        raise PlanError(f"There is no run to resume in {folder}: it has no {PLAN}.")
    return folder, plan or (folder / PLAN if kept else None)


def _new_folder() -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    names = (stamp + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    return next(RUNS / name for name in names if not (RUNS / name).exists())


def _latest_folder() -> Path:
    runs = sorted(RUNS.glob(f"*/{RESULTS}"), key=lambda file: file.stat().st_mtime)
    if not runs:
        raise PlanError(f"There is no run to resume in {RUNS}/. Name its folder with --out.")
    return runs[-1].parent


def refuse_to_overwrite(folder: Path) -> None:
    if (folder / RESULTS).exists():
        earlier = load_results(folder)
        if earlier.profiles or any(map(is_finished, earlier.cells)):
            raise PlanError(f"{folder} already holds a run. Give another --out, or --resume it.")
    elif taken := [name for name in (PLAN, "report.md") if (folder / name).exists()]:
        raise PlanError(f"A run in {folder} would overwrite its {taken[0]}. Give another --out.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise PlanError(f"Cannot make the run folder {folder}: {error.strerror}.") from None
    try:
        if not os.access(folder, os.W_OK):
            raise PlanError(f"Cannot write to the run folder {folder}. Give another --out.")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PlanError(f"Another run is writing to {folder}. Give another --out.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)
