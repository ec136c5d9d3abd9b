"""Checks that two engines give the same answers, so that a fast but wrong engine cannot win.

Correct 16-bit engines part ways wherever two tokens are nearly tied, at times on the first one. So
the text is not judged. At the first token where they part, both have read the same tokens: a
correct engine then finds the other's choice almost as likely as its own, and a wrong one does not.
"""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness.results.engines import Agreement, EngineRecord
from harness.results.run import Results

MAX_LOGPROB_GAP = 0.75
# Rounding can also send one token to another expert. So one prompt alone must be this far out.
MAX_LONE_GAP = 3.0
LEAST_QUANTISED_SHARE = 0.5  # Of the same top token. Below this, no precision is an excuse.
# Stands for every token that servers spell differently: special ones, and parts of characters.
UNSPELLED = ""


class ChosenToken(Struct, frozen=True):
    """One token of a greedy answer, with the alternatives that the engine considered."""

    token: str
    logprobs: dict[str, float]  # Of the likeliest few.


class Answer(Struct, frozen=True):
    text: str
    steps: tuple[ChosenToken, ...] = ()  # Empty from a server without logprobs.


class Answers(Struct, frozen=True, kw_only=True):
    engine: str
    weights: str | None  # Names what it loaded. None: we do not know.
    answers: tuple[Answer | None, ...]  # One for each prompt; None where the request failed.
    templated: bool = False  # It has no completions route, so it was asked in a chat.


def comparable(token: str) -> str:
    return token if token.isascii() and not re.fullmatch(r"<.+>|\[[A-Z/_]+\]", token) else UNSPELLED


def agreement(ours: Answers, reference: Answers) -> Agreement:
    pairs = [(a, b) for a, b in zip(ours.answers, reference.answers, strict=True) if a and b]
    scored = [_compare(a.steps, b.steps) for a, b in pairs if a.steps and b.steps]
    if pairs and ours.templated != reference.templated:
        share, gap, agrees = None, None, None
        message = "Not judged: only one of the two has a completions route."
    elif scored:
        share = sum(share for share, _ in scored) / len(scored)
        gaps = [gap for _, gap in scored]
        gap = max(gaps)
        agrees, message = _judge(share, gaps, ours, reference)
    elif pairs:
        share, gap = sum(a.text == b.text for a, b in pairs) / len(pairs), None
        agrees, message = _judge_text(share)
    else:
        silent = reference if any(ours.answers) else ours
        share, gap, agrees = None, None, None
        message = f"Not judged: {silent.engine} answered none of the prompts."
    return Agreement(
        engine=ours.engine,
        reference=reference.engine,
        agrees=agrees,
        matching_share=share,
        logprob_gap=gap,
        message=message,
    )


def reconsidered(results: Results) -> tuple[Agreement, ...]:
    """Withdraw a failed agreement if lower precision may explain it and fidelity is good."""
    records = {record.label: record for record in results.environment.engines}
    shares = {found.engine: found.top1_share.value for found in results.fidelity}

    def reconsider(check: Agreement) -> Agreement:
        pair = records[check.engine], records[check.reference]
        if min(shares.get(each.label, 0) for each in pair) < LEAST_QUANTISED_SHARE:
            return check
        if round_differently(pair):
            cause = "each rounds to fewer than 16 bits in its own way"
        elif not all(each.command for each in pair):  # We cannot see a running server's precision.
            cause = "they may differ in precision"
        else:
            return check
        gap = f"the logprob gap is up to {check.logprob_gap:.2f}"
        return replace(check, agrees=None, message=f"Not judged: {gap}, but {cause}.")

    return tuple(
        reconsider(check) if check.agrees is False else check for check in results.agreement
    )


def round_differently(records: Iterable[EngineRecord]) -> bool:
    """Return whether two kinds of engine quantise. Each has its own scales for a format."""
    precisions = [(each.kind, each.precision) for each in records if each.precision]
    return len({kind for kind, each in precisions if each.quantised or each.quantised_kv}) > 1


def _compare(ours: Sequence[ChosenToken], theirs: Sequence[ChosenToken]) -> tuple[float, float]:
    """Return the share of tokens before two answers diverge, and the logprob gap there."""
    for at, (our, their) in enumerate(zip(ours, theirs, strict=False)):
        if our.token != their.token:
            gap = max(_regret(our, their.token), _regret(their, our.token))
            return at / min(len(ours), len(theirs)), gap
        if our.token == UNSPELLED:  # Some servers merge such tokens, so the rest is out of step.
            break
    return 1.0, 0.0


def _regret(step: ChosenToken, other: str) -> float:
    """Return how much lower `other`'s logprob is than the chosen token's, or a bound on that."""
    if step.token == UNSPELLED or not step.logprobs:
        return 0.0
    listed = step.logprobs.values()
    return max(listed) - step.logprobs.get(other, min(listed))


def _judge(
    share: float, gaps: Sequence[float], ours: Answers, reference: Answers
) -> tuple[bool | None, str]:
    gap, beyond = max(gaps), sum(gap > MAX_LOGPROB_GAP for gap in gaps)
    if share == 1:
        return True, "The same greedy tokens on every prompt."
    if ours.weights and reference.weights and ours.weights != reference.weights:
        return None, (
            "Not judged: they run different weights or precisions, so their answers part. "
            "Fidelity measures how far."
        )
    evidence = f"{share:.0%} of the greedy tokens match; where they part, the logprob gap is"
    if gap <= MAX_LOGPROB_GAP:
        return True, f"{evidence} at most {gap:.2f}, which rounding explains."
    if beyond == 1 and gap <= MAX_LONE_GAP:
        return None, f"{evidence} {gap:.2f} on one prompt alone. Not judged: it may be rounding."
    return False, (
        f"{evidence} up to {gap:.2f}, and on {beyond} of {len(gaps)} prompts more than rounding "
        "explains. One of the two computes something else: check its weights, rope settings and "
        "quantisation."
    )


def _judge_text(share: float) -> tuple[bool | None, str]:
    if share == 1:
        return True, "The same greedy text on every prompt."
    return None, (
        f"The same greedy text on {share:.0%} of the prompts. Not judged: without logprobs from "
        "both, a near tie cannot be told from an error."
    )
