"""Chooses a run's folder and plan from what was asked, and checks that the run may write there."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.plan.reading import make_plan
from harness.plan.schema import Plan, PlanError
from harness.plan.tables import Table
from harness.results.folder import PLAN, RESULTS, load_results, writing_to
from harness.run.cells import is_finished

RUNS = Path("runs")


@dataclass(frozen=True)
class Invocation:
    """What a measuring command was given, on the command line or through the Python API."""

    given_plan: Path | None
    flags: Table  # They have the keys of a plan, and override its file.
    out: Path | None = None
    resume: bool = False

    @cached_property
    def folder(self) -> Path:
        return self.out or (_latest_folder() if self.resume else _new_folder())

    @property
    def plan_file(self) -> Path | None:
        """The plan that was given, or else the one that a resumed run keeps."""
        if self.given_plan or not self.resume:
            return self.given_plan
        if (self.folder / PLAN).exists():
            return self.folder / PLAN
        if not self.flags:  # A typo must not start the default run.
            raise PlanError(f"There is no run to resume in {self.folder}: it has no {PLAN}.")
        return None

    def plan(self, **more: Any) -> Plan:
        """Make the plan, with `more` laid over the flags."""
        like = self.folder if self.resume else None
        return make_plan(self.plan_file, self.flags | more, like=like)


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
        if any(each.seen_s for each in earlier.watch):
            raise PlanError(f"{folder} already holds a watch. Give another --out.")
        probed = any(each.probes for each in earlier.verification)
        if earlier.profiles or probed or any(map(is_finished, earlier.cells)):
            raise PlanError(f"{folder} already holds a run. Give another --out, or --resume it.")
    elif taken := [name for name in (PLAN, "report.md") if (folder / name).exists()]:
        raise PlanError(f"A run in {folder} would overwrite its {taken[0]}. Give another --out.")


def keep_private(folder: Path) -> None:
    """Close a run that will hold the user's prompts to other users and to git.

    In a folder that holds other files too, only the parts of the run with prompts are closed.
    """
    parts = [folder / name for name in ("workloads", "engines", "cells")]
    with writing_to(folder):
        for each in parts if any(folder.iterdir()) or folder.samefile(".") else [folder]:
            each.mkdir(exist_ok=True)
            with suppress(PermissionError):  # Some file systems have no owners.
                each.chmod(0o700)
            if not (each / ".gitignore").exists():
                (each / ".gitignore").write_text("# This run holds your own prompts.\n*\n")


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
