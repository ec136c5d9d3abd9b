"""Gathers the evidence on a candidate's answers, so that only other engines can vouch for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from harness.answers.acceptance import (
    Acceptance,
    Answered,
    judge_answers,
    judge_run,
    may_be_quantised,
)
from harness.answers.fidelity import precision_rank
from harness.results.recommendation import Candidate
from harness.run.agreement_check import agreements, most_trusted_first, stored_answers
from harness.run.journal import Journal
from harness.run.pair_check import StoredEngine, evidence_against

WORST_FIRST = (Answered.WRONG, Answered.UNKNOWN, Answered.ACCEPTABLE)


@dataclass(frozen=True)
class Jury:
    """The engines as the user gave them judge each other. Their variants have no vote."""

    journal: Journal
    max_kl: float | None
    reference: str | None  # The engine from which KL is measured.
    of_engines: dict[str, Acceptance]
    baselines: dict[str, str]  # Each engine's first setting that ran.

    @classmethod
    def of(
        cls,
        journal: Journal,
        baselines: dict[str, str],
        named: str | None,
        max_kl: float | None,
    ) -> "Jury":
        stored, results = stored_answers(journal.folder), journal.results
        labels = sorted(
            baselines.values(), key=lambda it: precision_rank(journal.record_of(it)), reverse=True
        )
        trusted = baselines.get(named or "")
        answers = most_trusted_first([stored[label] for label in labels if label in stored])
        answers.sort(key=lambda each: each.engine != trusted)
        among = replace(
            results,
            cells=tuple(cell for cell in results.cells if cell.engine in labels),
            agreement=agreements(answers),
        )
        found = judge_run(among)
        if trusted in found and found[trusted].outcome is Answered.UNKNOWN:
            found[trusted] = Acceptance(Answered.ACCEPTABLE, "You named it as the reference.")
        for check in among.agreement:
            judge, own = found.get(check.reference), found.get(check.engine)
            if check.agrees is False and own and judge and judge.outcome is Answered.UNKNOWN:
                doubt = f" Nothing confirms {check.reference} either, so it may be the wrong one."
                found[check.engine] = replace(own, reason=own.reason + doubt)
        order: Sequence[str] = [*(each.engine for each in answers), *labels]
        return cls(journal, max_kl, next(iter(order), None), found, baselines)

    def judge(self, candidate: Candidate) -> Acceptance:
        """Return the worse of two judgements: its engine's, and its own against the reference."""
        label, reference = candidate.measured_as, self.reference
        baseline = self.baselines.get(candidate.origin, "")
        found = [self.of_engines[baseline]] if baseline in self.of_engines else []
        if reference and label != reference and (label != baseline or self.has_kl(label)):
            journal = self.journal
            sides = (StoredEngine(journal.folder, journal.results, it) for it in (reference, label))
            evidence = replace(evidence_against(*sides), max_kl=self.max_kl)
            own = judge_answers(evidence)
            passed = [each for each in evidence.ours.probes if each.outcome == "pass"]
            if own.outcome is Answered.ACCEPTABLE and passed:  # Those probes stand by themselves.
                found = [each for each in found if each.outcome is not Answered.UNKNOWN]
            found.insert(0, own)
        if self.max_kl and self._is_coarse(label) and not self.has_kl(label):
            found.append(Acceptance(Answered.UNKNOWN, "Its KL is not known."))
        unjudged = Acceptance(Answered.UNKNOWN, "No engine ran that it could be compared with.")
        return min(found, key=lambda each: WORST_FIRST.index(each.outcome), default=unjudged)

    def needs_kl(self, candidate: Candidate) -> bool:
        """Return whether a KL that has not been measured could change the judgement."""
        label = candidate.measured_as
        measured = any(each.engine == label for each in self.journal.results.fidelity)
        if self.reference in (None, label) or measured:
            return False
        doubted = self.judge(candidate).outcome is not Answered.ACCEPTABLE
        record = self.journal.record_of(label)
        return bool(self.max_kl) or (
            doubted and bool(record.precision) and may_be_quantised(record)
        )

    def has_kl(self, label: str) -> bool:
        return any(each.engine == label and each.kl for each in self.journal.results.fidelity)

    def _is_coarse(self, label: str) -> bool:
        return label != self.reference and may_be_quantised(self.journal.record_of(label))
