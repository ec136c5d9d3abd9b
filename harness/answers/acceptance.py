"""Decides whether an engine's answers are acceptable, wrong or unknown, from all of the evidence.

`judge_answers` is the one rule, and `bench`, `gate` and `tune` all use it. Any evidence can make
the answers wrong. Only a match with another engine, or probes that pass, makes them acceptable.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from harness.answers.agreement import QUANTISED_COSINE, QUANTISED_WORDS
from harness.answers.fidelity import precision_of
from harness.answers.structured_output import Grade
from harness.results.engines import Agreement, EngineRecord, Fidelity
from harness.results.run import Cell, Results
from harness.results.verification import Count, FaultKind, Verification


class Distance(NamedTuple):
    """How far one engine's predictions are from another's, in nats per token."""

    kl: float
    regret: float  # Random weights spread their odds so thinly that only this shows a bug.


# How far from 16 bits an engine may be, by the fewest bits that it keeps. The limits lie between
# the sound and the broken engines in docs/answers.md. Errors add up, so a pair gets the sum.
LIMITS = {
    16: Distance(kl=0.02, regret=0.03),
    8: Distance(kl=0.06, regret=0.10),
    4: Distance(kl=0.5, regret=0.45),
    0: Distance(kl=1.0, regret=0.9),
}
UNSEEN_BITS = 8  # For a server that does not tell its precision.
MOST_UNUSABLE = 0.1  # Of fidelity's prompts. A sound model may end some at once.
UNUSABLE_NATS = 1.0  # What each of those counts for.
VALID_MARGIN = 0.05  # Rounding alone may change whether a few replies are valid.
# A model is free to answer in text, or to miss a code, so these shares must fall further.
FREE_MARGIN = 0.25
SURE_Z = 3.3  # Chance gives this less than once in 2,000 comparisons.
DOUBTFUL_Z = 1.65


class Answered(StrEnum):
    ACCEPTABLE = "acceptable"
    UNKNOWN = "unknown"
    WRONG = "wrong"


class Acceptance(Struct, frozen=True):
    outcome: Answered
    reason: str
    waived: bool = False  # It is unknown because the user chose a run that cannot tell.

    @property
    def may_win(self) -> bool:
        return self.outcome is Answered.ACCEPTABLE or self.waived


class Subject(Struct, frozen=True):
    """What a run knows of one engine by itself."""

    record: EngineRecord
    cells: tuple[Cell, ...] = ()
    probes: tuple[Verification, ...] = ()

    @classmethod
    def of(cls, results: Results, label: str) -> "Subject":
        records = (each for each in results.environment.engines if each.label == label)
        return cls(
            next(records, EngineRecord(label=label, kind="")),
            tuple(cell for cell in results.cells if cell.engine == label),
            tuple(each for each in results.verification if each.engine == label),
        )


class Evidence(Struct, frozen=True, kw_only=True):
    ours: Subject
    peers: tuple[Subject, ...] = ()  # Those that it is compared with. The first is its reference.
    agreement: Agreement | None = None
    fidelity: Fidelity | None = None
    anchor: EngineRecord | None = None  # Fidelity's reference, if that is not the first peer.
    max_kl: float | None = None  # The user's limit, in place of the one for their precisions.
    checked: bool = True  # False: the user turned the comparison off.
    other_model_allowed: bool = False


def judge_answers(evidence: Evidence) -> Acceptance:
    compared, faults = _compared(evidence), list(_faults(evidence))
    for outcome in (Answered.WRONG, Answered.UNKNOWN):
        found = [each for each in (compared, *faults) if each.outcome is outcome]
        if reasons := [each.reason for each in found if not each.waived]:
            return Acceptance(outcome, " ".join(dict.fromkeys(reasons)))
    return compared


def judge_run(results: Results) -> dict[str, Acceptance]:
    """Judge each engine of a run that has figures against the others."""
    labels = dict.fromkeys(cell.engine for cell in results.cells if cell.requests_ok)
    labels |= dict.fromkeys(check.engine for check in results.agreement)
    every = {label: _evidence_in(results, label, list(labels)) for label in labels}
    found = {label: judge_answers(evidence) for label, evidence in every.items()}
    for label, evidence in every.items():
        if evidence.agreement is None:  # It is the reference, so the others speak for it.
            found[label] = judge_answers(replace(evidence, agreement=_echo(label, every, found)))
    for check in results.agreement:  # Two wrong engines may agree with each other.
        theirs = every.get(check.reference)
        if theirs and theirs.agreement and found[check.engine].outcome is Answered.ACCEPTABLE:
            doubt = _compared(theirs)
            if not doubt.may_win and not every[check.engine].fidelity:
                reason = f"It gives the answers of {check.reference}, which are {doubt.outcome}."
                found[check.engine] = Acceptance(doubt.outcome, reason)
    return found


def unranked(results: Results) -> set[str]:
    """Return the engines that cannot win. A reference stays if no rival is left to beat."""
    found = judge_run(results)
    references = {check.reference for check in results.agreement} - {
        check.engine for check in results.agreement
    }
    out = {label for label, each in found.items() if not each.may_win}
    unknown = {label for label in out if found[label].outcome is Answered.UNKNOWN}
    spared = unknown if len(found) == 1 else unknown & references
    return out - spared if out == found.keys() and len(spared) == 1 else out


def has_faulty_engine(results: Results) -> bool:
    """Return whether any engine failed to start, died during the run, or gave wrong answers."""
    wrong = (each.outcome is Answered.WRONG for each in judge_run(results).values())
    return any(engine.error for engine in results.environment.engines) or any(wrong)


def limit_between(*records: EngineRecord) -> Distance:
    """Return how far apart sound engines of these precisions may be."""
    each = [LIMITS[max(least for least in LIMITS if least <= _bits(one))] for one in records]
    return Distance(*map(sum, zip(*each, strict=True)))


def may_be_quantised(*records: EngineRecord) -> bool:
    return any(_bits(record) < max(LIMITS) for record in records)


def _bits(record: EngineRecord) -> float:
    precision = precision_of(record)
    if precision is None:
        return UNSEEN_BITS
    bits = min(precision.weight_bits or 4, precision.kv_bits or 4)
    return bits if record.precision else min(bits, UNSEEN_BITS)  # No server tells its KV's.


def _evidence_in(results: Results, label: str, labels: Sequence[str]) -> Evidence:
    check = next((each for each in results.agreement if each.engine == label), None)
    distance = next((each for each in results.fidelity if each.engine == label), None)
    if distance and distance.reference == label:  # Its own figure is only the noise floor.
        mirrored = (each for each in results.fidelity if check and each.engine == check.reference)
        distance = next((each for each in mirrored if each.engine != label), None)
    far_end = distance and ({distance.engine, distance.reference} - {label}).pop()
    strangers = {each.engine for each in results.agreement if not each.same_model}
    others = [each for each in labels if each != label and not {each, label} & strangers]
    first = [check.reference] if check and check.reference != label else []
    return Evidence(
        ours=Subject.of(results, label),
        peers=tuple(Subject.of(results, each) for each in dict.fromkeys([*first, *others])),
        agreement=check,
        fidelity=distance if check else None,
        anchor=Subject.of(results, far_end).record if far_end else None,
        checked=bool(results.agreement),
        other_model_allowed=True,
    )


def _echo(label: str, every: dict[str, Evidence], found: dict[str, Acceptance]) -> Agreement | None:
    """Turn the agreement of the engines that were checked against this one into its own."""
    checks = [each.agreement for each in every.values() if each.agreement]
    checks = [each for each in checks if each.reference == label]
    for check in checks:
        if _compared(every[check.engine]).outcome is Answered.ACCEPTABLE:
            return replace(check, agrees=True, message=f"{check.engine} gives the same answers.")
    if not checks:
        return None
    return replace(
        checks[0],
        agrees=None,
        matching_share=None,
        excusable=False,
        same_model=not any(found[check.engine].waived for check in checks),
        message="Not judged: no other engine confirms its answers.",
    )


def _compared(evidence: Evidence) -> Acceptance:
    """Judge an engine by its reference. Where nothing could be compared, probes may decide."""
    check, ours = evidence.agreement, evidence.ours
    if ours.record.accept_length:
        return _waived("Not judged: with a pinned accepted length, the output is not the model's.")
    if check and (found := _by_agreement(check, evidence)):
        return found
    if not check and evidence.fidelity and (found := _by_fidelity(evidence.fidelity, evidence)):
        return found
    if ours.probes and all(each.outcome == "pass" for each in ours.probes):
        return Acceptance(Answered.ACCEPTABLE, ours.probes[0].reason)
    if check:
        waived = evidence.other_model_allowed and not check.same_model
        return Acceptance(Answered.UNKNOWN, check.message, waived)
    if not evidence.peers:
        return _waived("Not judged: the run has no other engine to compare it with.")
    if not evidence.checked:
        return _waived("Not judged: the agreement check did not run.")
    return Acceptance(Answered.UNKNOWN, "Not judged: one side has no stored answers to compare.")


def _by_agreement(check: Agreement, evidence: Evidence) -> Acceptance | None:
    records = [evidence.ours.record, *(peer.record for peer in evidence.peers[:1])]
    reference = next(iter(evidence.peers), None)
    discredited = reference and any(map(_probe_fault, reference.probes))
    if check.agrees is False and not check.excusable:
        return Acceptance(Answered.WRONG, check.message)
    if discredited and not check.agrees:
        return None if evidence.ours.probes else Acceptance(Answered.UNKNOWN, check.message)
    excusable = check.excusable and (may_be_quantised(*records) or not check.same_model)
    measured = evidence.fidelity
    # An answer without logprobs is tokenised again, which alone can give it some regret.
    by_fidelity = (
        _by_fidelity(measured, evidence) if measured and (measured.kl or not check.agrees) else None
    )
    if by_fidelity and by_fidelity.outcome is not Answered.ACCEPTABLE:
        if check.same_model or not evidence.other_model_allowed:
            return by_fidelity
    elif (
        by_fidelity
        and not check.agrees
        and (excusable or (check.excusable and check.agrees is None))
    ):
        gap = check.logprob_gap
        parted = f"Where their tokens part, the logprob gap is up to {gap:.2f}. " if gap else ""
        return replace(by_fidelity, reason=parted + by_fidelity.reason)
    if check.agrees is not None:
        return Acceptance(Answered.ACCEPTABLE if check.agrees else Answered.WRONG, check.message)
    if excusable and check.same_model and (reason := _close_for_its_precision(check)):
        return Acceptance(Answered.ACCEPTABLE, f"{reason}, which a lower precision explains.")
    if check.same_model and (check.matching_share is not None or check.cosine is not None):
        return Acceptance(Answered.UNKNOWN, check.message)
    return None


def _close_for_its_precision(check: Agreement) -> str | None:
    if check.cosine is not None and check.cosine >= QUANTISED_COSINE:
        return f"The lowest cosine between their embeddings is {check.cosine:.4f}"
    if check.word_share is not None and check.word_share >= QUANTISED_WORDS:
        return f"Up to where their texts part, {check.word_share:.0%} of the greedy words match"
    return None


def _by_fidelity(found: Fidelity, evidence: Evidence) -> Acceptance | None:
    """Hold fidelity to the user's limit, or else to what sound engines of these precisions do."""
    anchor = evidence.anchor or next((peer.record for peer in evidence.peers), None)
    if found.unusable_share > MOST_UNUSABLE:
        reason = f"{found.unusable_share:.0%} of the prompts for its KL got no finite logprobs."
        return Acceptance(Answered.UNKNOWN, reason)
    if anchor is None:
        return None
    if evidence.max_kl:
        limits, whose, penalty = {"KL": (found.kl, evidence.max_kl)}, "The limit is yours", 0.0
    else:
        limit = limit_between(evidence.ours.record, anchor)
        limits = {"KL": (found.kl, limit.kl), "regret": (found.regret, limit.regret)}
        whose, penalty = "The limits are for their precisions", found.unusable_share * UNUSABLE_NATS
    figures = {name: (each.value + penalty, most) for name, (each, most) in limits.items() if each}
    if not figures:
        return None
    told = " and ".join(
        f"its {name} is {value:.2g} ({'within' if value <= most else 'over'} {most:.2g})"
        for name, (value, most) in figures.items()
    )
    met = all(value <= most for value, most in figures.values())
    reason = f"In nats per token from {anchor.label}, {told}. {whose}."
    return Acceptance(Answered.ACCEPTABLE if met else Answered.WRONG, reason)


def _faults(evidence: Evidence) -> Iterator[Acceptance]:
    ours, check = evidence.ours, evidence.agreement
    for fault in filter(None, map(_probe_fault, ours.probes)):
        yield Acceptance(Answered.WRONG, fault)
    if ours.record.accept_length or (
        check and not check.same_model and evidence.other_model_allowed
    ):
        return
    for peer in evidence.peers:
        if found := [*_fewer_valid(ours, peer), *_less_recall(ours, peer)]:
            yield max(found, key=lambda each: each.outcome is Answered.WRONG)


def _probe_fault(found: Verification) -> str | None:
    """Describe a fault that probes found. Recall that is lost even alone may be the model's."""
    for fault in found.faults:
        if fault.kind is not FaultKind.LOST_RECALL or fault.conditions:
            return f"Probes at {found.load} found a fault: {fault.message}"
    return None


def _less_recall(ours: Subject, peer: Subject) -> Iterator[Acceptance]:
    def recalled(found: Verification, first: int) -> Count:
        counts = [count for each in found.depths[first:] for count in (each.alone, each.loaded)]
        return Count(sum(each.right for each in counts), sum(each.total for each in counts))

    theirs = {each.workload: each for each in peer.probes}
    for our in ours.probes:
        if (their := theirs.get(our.workload)) and len(their.depths) == len(our.depths):
            for first in range(len(our.depths)):
                sent, rival = recalled(our, first), recalled(their, first)
                # A slow engine's last probes are cut off, which says nothing of its recall.
                answered = Count(sent.right, max(sent.right, sent.total - our.unanswered))
                if _fall_z(answered, rival, FREE_MARGIN) >= SURE_Z:
                    tokens = our.depths[first].prompt_tokens
                    what = f"codes came back from prompts of {tokens:,} tokens or more"
                    yield _fell(Answered.WRONG, what, sent, rival, peer)


def _fewer_valid(ours: Subject, peer: Subject) -> Iterator[Acceptance]:
    """Compare valid tool calls and JSON at each load, and over all the loads that both ran."""
    shared = {cell.point for cell in ours.cells if cell.replies}
    shared &= {cell.point for cell in peer.cells if cell.replies}
    for points in (shared, *({point} for point in sorted(shared, key=str))):
        for least, margin in ((Grade.VALID, VALID_MARGIN), (Grade.ANSWERED_IN_TEXT, FREE_MARGIN)):
            our, their = (
                _valid([cell for cell in side.cells if cell.point in points], least)
                for side in (ours, peer)
            )
            what = "replies were valid tool calls or JSON"
            if _fall_z(our, their, margin) >= SURE_Z:
                yield _fell(Answered.WRONG, what, our, their, peer)
            elif _fall_z(our, their, FREE_MARGIN) >= DOUBTFUL_Z:
                yield _fell(Answered.UNKNOWN, what, our, their, peer)


def _valid(cells: Sequence[Cell], least: Grade) -> Count:
    grades = sum((Counter(cell.replies) for cell in cells), Counter[str]())
    counted = (grade for grade in Grade if grade >= least and grade is not Grade.SCHEMA_UNUSABLE)
    return Count(grades[str(Grade.VALID)], sum(grades[str(grade)] for grade in counted))


def _fall_z(ours: Count, theirs: Count, margin: float) -> float:
    """Return by how many standard errors our share is lower, or 0 if that is within the margin."""
    if ours.share is None or theirs.share is None or theirs.share - ours.share <= margin:
        return 0.0
    both = (ours.right + theirs.right) / (ours.total + theirs.total)
    variance = both * (1 - both) * (1 / ours.total + 1 / theirs.total)
    return (theirs.share - ours.share) / math.sqrt(variance)


def _fell(outcome: Answered, what: str, ours: Count, theirs: Count, peer: Subject) -> Acceptance:
    doubt = " That may be chance: send more requests." if outcome is Answered.UNKNOWN else ""
    return Acceptance(
        outcome,
        f"{ours.right:,} of {ours.total:,} {what}, against {theirs.right:,} of {theirs.total:,} "
        f"for {peer.record.label}.{doubt}",
    )


def _waived(reason: str) -> Acceptance:
    return Acceptance(Answered.UNKNOWN, reason, waived=True)
