"""Gathers the evidence on one engine's answers against a baseline's, from their run folders."""

from pathlib import Path
from typing import NamedTuple

from harness.answers.acceptance import Evidence, Subject
from harness.answers.agreement import agreement, defect
from harness.results.engines import Agreement, Fidelity
from harness.results.run import Results
from harness.run.agreement_check import stored_answers
from harness.run.fidelity_check import stored_continuations


class StoredEngine(NamedTuple):
    folder: Path
    results: Results
    label: str


def evidence_against(baseline: StoredEngine, ours: StoredEngine) -> Evidence:
    return Evidence(
        ours=Subject.of(ours.results, ours.label),
        peers=(Subject.of(baseline.results, baseline.label),),
        agreement=_agreement(baseline, ours),
        fidelity=_fidelity(baseline, ours),
    )


def _agreement(baseline: StoredEngine, ours: StoredEngine) -> Agreement | None:
    theirs, our = (stored_answers(side.folder).get(side.label) for side in (baseline, ours))
    if our and theirs:
        return agreement(our, theirs)
    if our and (found := defect(our)):
        return found
    # A published run keeps only the outcome of its own check.
    return next((each for each in ours.results.agreement if each.engine == ours.label), None)


def _fidelity(baseline: StoredEngine, ours: StoredEngine) -> Fidelity | None:
    for found in ours.results.fidelity if baseline.results is ours.results else ():
        if (found.engine, found.reference) == (ours.label, baseline.label):
            return found
    theirs, our = (stored_continuations(side.folder).get(side.label) for side in (baseline, ours))
    return our.against(theirs) if our and theirs else None
