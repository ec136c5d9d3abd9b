"""Stores each engine's greedy answers in the run folder, and checks them against each other."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from harness.answers.agreement import Answers, agreement, defect
from harness.answers.texts import ending_in_nonsense
from harness.answers.vectors import is_constant
from harness.paths import from_home
from harness.results.engines import Agreement
from harness.results.folder import engine_files, write_atomically
from harness.results.run import Command
from harness.run.journal import Journal

SUFFIX = ".answers.json"
DIGEST = "sha256:"


def store_answers(path: Path, answers: Answers) -> None:
    """Save an engine's answers. Runs get shared, so a model's full path is kept as a digest."""
    if answers.weights and os.path.isabs(answers.weights):
        answers = _digested(answers)
    write_atomically(path, msgspec.json.encode(answers))


def stored_answers(folder: Path) -> dict[str, Answers]:
    """Read each engine's answers, by label. A published run has none."""
    return {each.engine: _digested(each) for each in engine_files(folder, SUFFIX, Answers)}


def _digested(answers: Answers) -> Answers:
    weights, model = (name and _digest(name) for name in (answers.weights, answers.model))
    return replace(answers, weights=weights, model=model)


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
        answers = [stored[label] for label in labels if label in stored]
        # In a gate or a search, the first engine is the baseline, and nothing can outvote it.
        if journal.results.made_by not in (Command.GATE, Command.TUNE):
            answers = most_trusted_first(answers)
        journal.change(agreement=agreements(answers))


def most_trusted_first(answers: Sequence[Answers]) -> list[Answers]:
    """Move the engine with the least against it to the front, so that no wrong one is the judge."""

    def trust(ours: Answers) -> tuple[bool, int, int, int]:
        others = [other for other in answers if other is not ours]
        against = [agreement(ours, other) for other in others]
        theirs = [agreement(other, ours) for other in others]
        sound = not defect(ours) and not is_constant(ours.vectors)
        blamed = sum(each.agrees is False and not each.excusable for each in against)
        loops = sum(ending_in_nonsense(ours.streamed, other.streamed) for other in others)
        return sound, -blamed, -sum(each.agrees is False for each in theirs), -loops

    first = max(answers, key=trust, default=None)
    return sorted(answers, key=lambda each: each is not first)


def agreements(answers: Sequence[Answers]) -> tuple[Agreement, ...]:
    """Check each engine against the first earlier one with its weights, its model, or neither."""
    found = list(filter(None, map(defect, answers[:1])))
    for index, ours in enumerate(answers[1:], 1):
        earlier = [other for other in answers[:index] if not defect(other)]
        same_weights = [other for other in earlier if other.weights == ours.weights]
        same_model = [other for other in earlier if other.model == ours.model]
        found.append(agreement(ours, (same_weights or same_model or answers)[0]))
    return tuple(found)
