"""Stores each engine's greedy answers in the run folder, and checks them against each other."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from harness.answers.agreement import Answers, agreement
from harness.paths import from_home
from harness.results.engines import Agreement
from harness.results.folder import engine_files, write_atomically
from harness.run.journal import Journal

SUFFIX = ".answers.json"
DIGEST = "sha256:"


def store_answers(path: Path, answers: Answers) -> None:
    """Save an engine's answers. Runs get shared, so a model's full path is kept as a digest."""
    if answers.weights and os.path.isabs(answers.weights):
        answers = replace(answers, weights=_digest(answers.weights))
    write_atomically(path, msgspec.json.encode(answers))


def stored_answers(folder: Path) -> dict[str, Answers]:
    """Read each engine's answers, by label. A published run has none."""
    return {
        answers.engine: replace(answers, weights=answers.weights and _digest(answers.weights))
        for answers in engine_files(folder, SUFFIX, Answers)
    }


def _digest(weights: str) -> str:
    """Hash a model's path after normalising it, since a stored plan may spell it differently."""
    if weights.startswith(DIGEST):
        return weights
    name = from_home(os.path.abspath(os.path.expanduser(weights)))
    return DIGEST + hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def judge_agreement(journal: Journal) -> None:
    with journal.aside("The agreement check"):
        stored = stored_answers(journal.folder)
        labels = [record.label for record in journal.results.environment.engines]
        journal.change(agreement=agreements([stored[label] for label in labels if label in stored]))


def agreements(answers: Sequence[Answers]) -> tuple[Agreement, ...]:
    """Check each engine against the first earlier one with the same weights, or else the first."""
    found = []
    for index, ours in enumerate(answers[1:], 1):
        alike = [other for other in answers[:index] if other.weights == ours.weights]
        found.append(agreement(ours, (alike or answers)[0]))
    return tuple(found)
