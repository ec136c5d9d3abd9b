"""Decides from graded replies whether an engine passes, fails or is unknown. It is pure."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from harness.results.verification import (
    Condition,
    Count,
    Coverage,
    Fault,
    FaultKind,
    Recall,
    Verification,
    WrongReply,
)
from harness.verify.chance import as_few_right, at_least, rarest
from harness.verify.evidence import Evidence, Pair, Reply, Symptom
from harness.verify.probes import Depth

# A test fails the engine if chance explains its evidence this rarely. At ten times the figure, it
# only withholds a pass. There are a dozen comparisons, and they are repeated after every round.
RECHECK_LEVEL = 0.0011
COMPARISON_LEVEL = 0.0001
DOUBT = 10
# Rounding differs in a batch, so a sound engine can miss at a near tie and be right alone, and
# with three other first lines too. This is the share of its misses that are of that sort: usually,
# and on a noisy engine. Beyond the first there is doubt, and beyond the second a fault.
NEAR_TIE_SHARE = 0.1
NOISY_NEAR_TIE_SHARE = 0.4
LEAST_RECALL = 0.7  # A depth with less says too little about the engine.
LEAST_RECALL_AFTER_A_FALL = 0.9  # At a depth that surely has less than the shallowest.
COLLAPSED_RECALL = 0.5
LEAST_AGREEMENT = 0.3  # On the first character. Sound engines agree on most prompts.
LEAST_PROBES = 24
LEAST_PER_DEPTH = 2
MOST_UNANSWERED = 0.1
NEARLY_ALL = 0.8
FULL_BATCH = 0.75
SPARED = 10  # Short prompts are spared if long ones are wrong this many times as often.

# What each symptom is called, and what its replies did.
SYMPTOMS = {
    Symptom.CROSSTALK: (FaultKind.CROSSTALK, "held another request's code"),
    Symptom.MIXED: (FaultKind.CROSSTALK, "held part of another request's code"),
    Symptom.NOT_FINITE: (FaultKind.NOT_FINITE, "had a logprob that is not a finite number"),
    Symptom.GARBAGE: (FaultKind.GARBAGE, "held garbage"),
    Symptom.EARLY_END: (FaultKind.EARLY_END, "ended early"),
    Symptom.CUT_SHORT: (FaultKind.EARLY_END, "stopped in the middle of the code"),
    Symptom.ERROR: (FaultKind.ERROR, "ended in a server error"),
    Symptom.WRONG_CODE: (FaultKind.LOST_RECALL, "did not repeat the code"),
}
PROOF = (Symptom.CROSSTALK, Symptom.NOT_FINITE)  # No sound engine does this even once.
# No near tie leads from a right reply to one of these.
GLARING = (Symptom.MIXED, Symptom.GARBAGE, Symptom.CUT_SHORT)
BROKEN = (Symptom.GARBAGE, Symptom.EARLY_END, Symptom.CUT_SHORT, Symptom.ERROR)
REPLIES_THAT = {
    Condition.BATCH: "under load",
    Condition.CACHE_HIT: "with a prefix-cache hit",
    Condition.PREEMPTION: "during preemptions",
    Condition.CANCEL: "near a cancelled request",
}


@dataclass(frozen=True)
class Suspicion:
    fault: Fault
    odds: float = 0.0  # The chance of its evidence over its test's level. Up to 1, it is a fault.


def decide(evidence: Evidence) -> Verification:
    probes = [reply for reply in evidence.replies if reply.depth]
    loaded = [reply for reply in probes if reply.loaded]
    depths = _recall_by_depth(probes)
    suspicions = sorted(_suspicions(evidence, depths), key=lambda each: each.odds > 1)
    faults: dict[FaultKind, Fault] = {}
    for each in suspicions:
        if each.odds <= 1:
            faults.setdefault(each.fault.kind, each.fault)
    found = Verification(
        engine=evidence.engine,
        workload=evidence.workload,
        load=evidence.load,
        outcome="unknown",
        reason="",
        probes=len(loaded),
        unanswered=len(loaded) - len(_answered(loaded)),
        crosstalk=sum(map(_is_crosstalk, evidence.replies)),
        recall_alone=_recalled(reply for reply in probes if not reply.loaded).share,
        recall_loaded=_recalled(loaded).share,
        faults=tuple(faults.values()),
        depths=tuple(depths.values()),
        coverage=tuple(_coverage(evidence, loaded)) if loaded else (),
        notes=tuple(_notes(evidence, loaded)),
    )
    if graded := evidence.graded:
        found = replace(
            found,
            valid_alone=Count(sum(each.alone for each in graded), len(graded)),
            valid_loaded=Count(sum(each.loaded for each in graded), len(graded)),
        )
    if faults:
        return replace(found, outcome="fail", reason=found.faults[0].message)
    doubts = [each.fault for each in suspicions if each.odds <= DOUBT]
    if reason := _why_unknown(evidence, found, doubts):
        return replace(found, reason=reason)
    answered = len(_answered(loaded))
    return replace(
        found,
        outcome="pass",
        reason=f"{answered:,} probes under load showed no fault.",
        rarest_fault=rarest(1, answered),
        rarest_miss=rarest(_misses_to_doubt(probes), answered) if evidence.repeatable else None,
    )


def can_recall(evidence: Evidence) -> bool:
    """Say whether the model repeats the code of the shortest probes, when they are sent alone."""
    alone = [reply for reply in evidence.replies if reply.depth and not reply.loaded]
    shallowest = next(iter(_recall_by_depth(alone).values()), None)
    share = (shallowest and shallowest.alone.share) or 0
    return share >= COLLAPSED_RECALL and not evidence.hurried


def _suspicions(evidence: Evidence, depths: dict[Depth, Recall]) -> Iterator[Suspicion]:
    """Run every test. Where two find the same kind of fault, the earlier describes it."""
    probes = _answered(reply for reply in evidence.replies if reply.depth)
    for symptom in PROOF:
        if replies := [reply for reply in evidence.replies if reply.symptom is symptom]:
            yield Suspicion(_fault(replies, probes, f"{_did(replies)}."))
    if not evidence.hurried:  # Its replies may have been cut off before the code.
        yield from _lost_with_depth(probes, depths)
    yield from _worse_under_conditions(probes)
    yield from _right_when_sent_again(evidence, probes)
    yield from _other_output(evidence)
    yield from _invalid_output(evidence)
    if evidence.died:
        yield Suspicion(Fault(kind=FaultKind.DIED, message=evidence.died))


def _lost_with_depth(probes: list[Reply], depths: dict[Depth, Recall]) -> Iterator[Suspicion]:
    """Find long prompts whose code is lost even alone, although that of short ones is not."""
    if not depths or (_both(first := next(iter(depths.values()))).share or 0) < LEAST_RECALL:
        return
    lost = [
        depth
        for depth, recall in depths.items()
        if recall.alone.total
        and max(recall.alone.share or 0, _both(recall).share or 0) < COLLAPSED_RECALL
    ]
    deep = [reply for reply in probes if reply.depth in lost]
    if misses := [reply for reply in deep if reply.symptom]:
        shortest = depths[lost[0]]
        where = " with the code in the middle" if shortest.midway else ""
        message = (
            f"{len(deep) - len(misses)} of {len(deep)} codes came back from prompts of "
            f"{shortest.prompt_tokens:,} tokens or more{where}, against "
            f"{_both(first).right} of {_both(first).total} at {first.prompt_tokens:,} tokens."
        )
        fault = _fault(sorted(misses, key=lambda reply: reply.loaded), probes, message)
        spared = [r.prompt_tokens for d, r in depths.items() if d.tokens < lost[0].tokens]
        fault = replace(
            fault,
            kind=FaultKind.LOST_RECALL,
            conditions=(),
            beyond_tokens=max(spared, default=None),
        )
        chance = at_least(len(misses), len(deep), 1 - COLLAPSED_RECALL)
        yield Suspicion(fault, chance / RECHECK_LEVEL)


def _worse_under_conditions(probes: list[Reply]) -> Iterator[Suspicion]:
    """Compare the probes that met each condition with those of the same depth that did not."""
    levels = list(dict.fromkeys(reply.depth for reply in probes))
    groups = [(condition, levels) for condition in Condition]
    groups += [(Condition.BATCH, [depth]) for depth in levels]
    found = []
    for (condition, depths), symptoms in itertools.product(groups, (tuple(SYMPTOMS), BROKEN)):
        among = [reply for reply in probes if reply.depth in depths]
        ours = [reply for reply in among if condition in reply.conditions]
        others = [reply for reply in among if condition not in reply.conditions]
        if misses := [reply for reply in ours if reply.symptom in symptoms]:
            strata = (
                (_without(symptoms, ours, depth), _without(symptoms, others, depth))
                for depth in depths
            )
            message = (
                f"{len(misses):,} of {len(ours):,} replies {REPLIES_THAT[condition]} were wrong, "
                f"against {sum(reply.symptom in symptoms for reply in others):,} of the other "
                f"{len(others):,}. Of those, {_did(_commonest(misses))}."
            )
            found.append((as_few_right(strata), misses, message))
    if found:
        chance, misses, message = min(found, key=lambda each: each[0])
        yield Suspicion(_fault(misses, probes, message), chance / COMPARISON_LEVEL)


def _right_when_sent_again(evidence: Evidence, probes: list[Reply]) -> Iterator[Suspicion]:
    """Find wrong replies that the model is not to blame for, since it gets them right alone."""
    for symptom in SYMPTOMS:
        wrong = [reply for reply in evidence.replies if reply.symptom is symptom]
        cleared = [reply for reply in wrong if reply.right_alone]
        unchecked = [reply for reply in wrong if reply.right_alone is None]
        own = len(wrong) - len(cleared) - len(unchecked)
        if symptom in PROOF or (symptom is Symptom.WRONG_CODE and not evidence.repeatable):
            continue
        if cleared:
            message = f"{_did(cleared)}. Sent again alone, each such request was right."
            odds = _odds_of_near_ties(symptom, len(cleared), own)
            yield Suspicion(_fault(cleared, probes, message), odds)
        if unchecked and can_recall(evidence):
            message = f"{_did(unchecked)}, and there was no time to send them again alone."
            at_worst = _odds_of_near_ties(symptom, len(cleared) + len(unchecked), own)
            yield Suspicion(_fault(unchecked, probes, message), max(at_worst, DOUBT))


def _odds_of_near_ties(symptom: Symptom, cleared: int, own: int) -> float:
    """Weigh the wrong replies that were right alone against those that are the model's own.

    Only misses are sent again, so some come back right by chance. A share of them that noisy
    rounding could explain withholds a pass, but does not fail the engine.
    """
    if symptom in GLARING and cleared > own:
        return 0.0
    usual, noisy = (
        at_least(cleared, cleared + own, share) / RECHECK_LEVEL
        for share in (NEAR_TIE_SHARE, NOISY_NEAR_TIE_SHARE)
    )
    return min(noisy, max(usual, DOUBT)) if symptom is Symptom.WRONG_CODE else usual


def _other_output(evidence: Evidence) -> Iterator[Suspicion]:
    """Compare how greedy replies begin, which is all that a model without recall allows."""
    pairs = [] if can_recall(evidence) else evidence.pairs
    if evidence.repeatable and (unlike := [pair for pair in pairs if not _begin_alike(pair)]):
        message = (
            f"{len(unlike)} of {len(pairs)} greedy replies under load differ from the reply to the "
            "same request alone, from their first character."
        )
        chance = at_least(len(unlike), len(pairs), 1 - LEAST_AGREEMENT)
        fault = _fault_of_pair(FaultKind.OTHER_OUTPUT, message, unlike[0])
        yield Suspicion(fault, chance / RECHECK_LEVEL)


def _invalid_output(evidence: Evidence) -> Iterator[Suspicion]:
    """Test the requests with tools or a schema that were valid only one way (McNemar's test)."""
    worse = [each.pair for each in evidence.graded if each.pair]
    better = sum(each.loaded and not each.alone for each in evidence.graded)
    if worse:
        message = (
            f"Of {len(evidence.graded)} requests with tools or a schema, {len(worse)} had a valid "
            f"reply only alone, and {better} only under load."
        )
        chance = at_least(len(worse), len(worse) + better, 0.5)
        fault = _fault_of_pair(FaultKind.INVALID_OUTPUT, message, worse[0])
        yield Suspicion(fault, chance / RECHECK_LEVEL)


def _why_unknown(evidence: Evidence, found: Verification, doubts: list[Fault]) -> str | None:
    probes = [reply for reply in evidence.replies if reply.depth]
    unanswered = [reply for reply in probes if reply.symptom is Symptom.UNANSWERED]
    more = "Resume with a larger --budget."
    if evidence.obstacle:
        return evidence.obstacle
    if len(unanswered) > MOST_UNANSWERED * len(probes):
        return f"{len(unanswered):,} of {len(probes):,} probes got no answer: {unanswered[0].text}"
    if evidence.hurried:
        return "The model may need to reason first, and there was no time. Run tokendyno verify."
    if probes and not can_recall(evidence):
        alike = sum(map(_begin_alike, evidence.pairs))
        compared = f" {alike} of {len(evidence.pairs)} replies began alike alone and under load."
        return (
            "The model does not repeat a code even from a short prompt alone, so the probes cannot "
            f"show that it is right. Random weights never do.{compared if evidence.pairs else ''}"
        )
    if doubts:
        return f"{doubts[0].message} That may be chance. {more}"
    for each in found.depths:
        both, shallowest = _both(each), _both(found.depths[0])
        fell = as_few_right([(both, shallowest)]) <= DOUBT * COMPARISON_LEVEL
        least = LEAST_RECALL_AFTER_A_FALL if fell else LEAST_RECALL
        if both.total > 2 * LEAST_PER_DEPTH and (both.share or 0) < least:
            return (
                f"Only {both.right} of {both.total} codes came back at {each.prompt_tokens:,} "
                "tokens. The cause may be the model or the engine: compare another engine."
            )
    thin = (not each.alone.right or each.loaded.right < LEAST_PER_DEPTH for each in found.depths)
    if found.probes < LEAST_PROBES or any(thin) or not evidence.finished_round:
        return (
            f"There was time for only {found.probes:,} probes under load, too few to tell. {more}"
        )
    return None


def _fault(wrong: Sequence[Reply], probes: Sequence[Reply], message: str) -> Fault:
    """Describe wrong replies by their commonest symptom, and by what they have in common."""
    example = min(_commonest(wrong), key=lambda reply: reply.depth is None)  # A probe says more.
    assert example.symptom is not None
    shared = tuple(
        condition
        for condition in Condition
        if sum(condition in reply.conditions for reply in wrong) >= NEARLY_ALL * len(wrong)
    )
    return Fault(
        kind=SYMPTOMS[example.symptom][0],
        message=message,
        conditions=shared,
        beyond_tokens=_spared_up_to(shared, probes),
        example=WrongReply(request=example.request, expected=example.expected, reply=example.text),
    )


def _fault_of_pair(kind: FaultKind, message: str, pair: Pair) -> Fault:
    example = WrongReply(request=pair.request, expected=pair.alone, reply=pair.loaded)
    return Fault(kind=kind, message=message, conditions=(Condition.BATCH,), example=example)


def _spared_up_to(conditions: Iterable[Condition], probes: Sequence[Reply]) -> int | None:
    """Return the length up to which probes in these conditions are surely and far more right."""
    peers = [reply for reply in probes if reply.conditions.issuperset(conditions)]
    depths = _recall_by_depth(peers)
    for longest in sorted(depths, key=lambda depth: depth.tokens, reverse=True):
        short = _recalled(r for r in peers if r.depth and r.depth.tokens <= longest.tokens)
        long = _recalled(r for r in peers if r.depth and r.depth.tokens > longest.tokens)
        far = long.total and 1 - (long.share or 0) > SPARED * (1 - (short.share or 0))
        if far and as_few_right([(long, short)]) <= DOUBT * RECHECK_LEVEL:
            return depths[longest].prompt_tokens
    return None


def _recall_by_depth(probes: Sequence[Reply]) -> dict[Depth, Recall]:
    found = {}
    depths = {reply.depth for reply in probes if reply.depth}
    for depth in sorted(depths, key=lambda depth: (depth.midway, depth.tokens)):
        replies = [reply for reply in probes if reply.depth == depth]
        counted = [reply.prompt_tokens for reply in replies if reply.prompt_tokens]
        # A server that truncates prompts counts only what it kept.
        tokens = round(median(counted)) if counted else 0
        found[depth] = Recall(
            prompt_tokens=tokens if tokens >= NEARLY_ALL * depth.tokens else depth.tokens,
            midway=depth.midway,
            alone=_recalled(reply for reply in replies if not reply.loaded),
            loaded=_recalled(reply for reply in replies if reply.loaded),
        )
    return found


def _coverage(evidence: Evidence, loaded: list[Reply]) -> Iterator[Coverage]:
    peak, preemptions = evidence.peak_batch, evidence.preemptions
    told: dict[Condition, tuple[bool | None, str]] = {
        Condition.BATCH: (
            peak > 1 and peak >= FULL_BATCH * evidence.streams,
            f"At most {peak:,} ran at once.",
        ),
        Condition.CACHE_HIT: _cache_hits(evidence),
        Condition.PREEMPTION: (None, "The server does not report preemptions.")
        if preemptions is None
        else (preemptions > 0, f"The server reported {preemptions:,}."),
        Condition.CANCEL: (evidence.cancelled > 0, f"{evidence.cancelled:,} requests hung up."),
    }
    for condition, (reached, words) in told.items():
        probes = _recalled(reply for reply in loaded if condition in reply.conditions)
        yield Coverage(condition=condition, reached=reached, evidence=words, probes=probes)


def _cache_hits(evidence: Evidence) -> tuple[bool | None, str]:
    if (hits := evidence.cache_hits) is not None:
        return hits > 0, f"The server reported {hits:,}."
    if (share := evidence.cached_share) is not None:
        return share > 0, f"The server found up to {share:.0%} of prompt tokens in its cache."
    return None, "Prefixes were repeated, but the server does not report hits."


def _notes(evidence: Evidence, loaded: list[Reply]) -> Iterator[str]:
    if not loaded:
        return
    if unanswered := [reply for reply in loaded if reply.symptom is Symptom.UNANSWERED]:
        yield f"{len(unanswered):,} probes under load got no answer: {unanswered[0].text}"
    if cleared := sum(bool(reply.right_alone) for reply in evidence.replies):
        yield f"Wrong replies whose request was right when sent again alone: {cleared:,}."
    if not evidence.logprobs:
        yield "The server gave no logprobs, so none could be checked for NaN."
    if not evidence.repeatable:
        yield "Its replies vary even alone, so a wrong code counts only through the share recalled."
    deepest = max(reply.prompt_tokens or reply.depth.tokens for reply in loaded if reply.depth)
    if deepest < COLLAPSED_RECALL * evidence.longest_context:
        yield f"Probes reached {deepest:,} of the workload's {evidence.longest_context:,} tokens."


def _misses_to_doubt(probes: list[Reply]) -> int:
    """Count the wrong codes that would withhold a pass, beside the model's own misses."""
    own = sum(reply.symptom is Symptom.WRONG_CODE and not reply.right_alone for reply in probes)
    counts = itertools.count(1)
    return next(n for n in counts if _odds_of_near_ties(Symptom.WRONG_CODE, n, own) <= DOUBT)


def _is_crosstalk(reply: Reply) -> bool:
    mixed = reply.symptom is Symptom.MIXED and bool(reply.right_alone)
    return mixed or reply.symptom is Symptom.CROSSTALK


def _did(replies: Sequence[Reply]) -> str:
    assert replies[0].symptom is not None
    subject = "1 reply" if len(replies) == 1 else f"{len(replies):,} replies"
    return f"{subject} {SYMPTOMS[replies[0].symptom][1]}"


def _commonest(wrong: Sequence[Reply]) -> list[Reply]:
    return max(([reply for reply in wrong if reply.symptom is each] for each in SYMPTOMS), key=len)


def _answered(probes: Iterable[Reply]) -> list[Reply]:
    return [reply for reply in probes if reply.symptom is not Symptom.UNANSWERED]


def _recalled(replies: Iterable[Reply]) -> Count:
    rights = [reply.symptom is None for reply in replies]
    return Count(sum(rights), len(rights))


def _without(symptoms: Sequence[Symptom], replies: list[Reply], depth: Depth | None) -> Count:
    free = [reply.symptom not in symptoms for reply in replies if reply.depth == depth]
    return Count(sum(free), len(free))


def _both(recall: Recall) -> Count:
    return Count(recall.alone.right + recall.loaded.right, recall.alone.total + recall.loaded.total)


def _begin_alike(pair: Pair) -> bool:
    return pair.alone.lstrip()[:1] == pair.loaded.lstrip()[:1]
