"""Checks that two engines give the same answers, so that a fast but wrong engine cannot win.

Correct 16-bit engines part ways wherever two tokens are nearly tied, at times on the first one. So
logprobs decide where there are any. At the first token where they part, both have read the same
tokens: a correct engine then finds the other's choice almost as likely as its own, and a wrong one
does not. `texts.py` and `vectors.py` compare servers that give only text, and embeddings.
"""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness.answers import vectors
from harness.answers.texts import Texts, ending_in_nonsense, matching_words
from harness.results.engines import Agreement

MAX_LOGPROB_GAP = 0.75
# Rounding can also send one token to another expert. So one prompt alone must be this far out.
MAX_LONE_GAP = 3.0
# Shares of the same words, relative to how well the reference repeats itself.
SAME_WORDS = 0.85
QUANTISED_WORDS = 0.7  # Enough if an engine may be quantised.
WRONG_WORDS = 0.55
UNRELATED_WORDS = 0.2
LEAST_WORDS = 6
NONSENSE_SHARE = 1 / 4  # Of the answers.
SAME_COSINE = 0.99
QUANTISED_COSINE = 0.9
# Stands for every token that servers spell differently: special ones, and parts of characters.
UNSPELLED = ""


class ChosenToken(Struct, frozen=True):
    """One token of a greedy answer, with the alternatives that the engine considered."""

    token: str
    logprobs: dict[str, float]  # Of the likeliest few.


class Answer(Struct, frozen=True):
    text: str
    steps: tuple[ChosenToken, ...] = ()  # Empty from a server without logprobs.
    not_finite: bool = False  # Its logprobs were NaN, or all null at some token.


class Answers(Struct, frozen=True, kw_only=True):
    engine: str
    weights: str | None  # Names what it loaded. None: we do not know.
    model: str | None = None  # Likewise, but without the precision.
    answers: tuple[Answer | None, ...] = ()  # One for each prompt; None where the request failed.
    templated: bool = False  # It has no completions route, so it was asked in a chat.
    endpoint: str | None = None  # The load's own, on which it streamed these short answers:
    streamed: tuple[str | None, ...] = ()
    streamed_again: tuple[str | None, ...] = ()  # Its noise floor, if it gives no logprobs.
    vectors: tuple[tuple[float, ...] | None, ...] = ()  # None: missing, zero or not finite.

    @property
    def texts(self) -> Texts:
        return [answer.text if answer else None for answer in self.answers]

    @property
    def noise_floor(self) -> float:
        """How often it picks the same word when it is asked again."""
        share = matching_words(self.streamed_again, self.streamed).share
        return 1.0 if share is None else share


def comparable(token: str) -> str:
    return token if token.isascii() and not re.fullmatch(r"<.+>|\[[A-Z/_]+\]", token) else UNSPELLED


def defect(ours: Answers) -> Agreement | None:
    """Find what is wrong with an engine's answers, whatever any other engine says."""
    if count := sum(answer.not_finite for answer in ours.answers if answer):
        message = f"{count} of {len(ours.answers)} answers had logprobs that are not finite."
    elif count := ours.vectors.count(None):
        message = f"{count} of {len(ours.vectors)} embeddings were missing, zero or not finite."
    elif len(vectors.dimensions(ours.vectors)) > 1:
        message = "Its embeddings differ in their number of dimensions."
    else:
        return None
    return _beyond_excuse(_unjudged(ours, ours), False, message)


def agreement(ours: Answers, reference: Answers) -> Agreement:
    blank = _unjudged(ours, reference)
    if own := defect(ours):
        return replace(own, reference=reference.engine)
    if theirs := defect(reference):
        return replace(blank, message=f"Not judged: {reference.engine} is faulty. {theirs.message}")
    found = [_by_vectors(ours, reference, blank)] if ours.vectors or reference.vectors else []
    if ours.answers or reference.answers or not found:
        found.append(_by_generation(ours, reference, blank))
    return min(found, key=lambda each: ([False, None, True].index(each.agrees), each.excusable))


def _unjudged(ours: Answers, reference: Answers) -> Agreement:
    names = (ours.model, reference.model)
    if not all(names):  # A run of an older release names only the weights.
        names = (ours.weights, reference.weights)
    return Agreement(
        engine=ours.engine,
        reference=reference.engine,
        agrees=None,
        matching_share=None,
        logprob_gap=None,
        message="",
        same_model=not all(names) or names[0] == names[1],
    )


def _beyond_excuse(found: Agreement, agrees: bool | None, message: str) -> Agreement:
    return replace(found, agrees=agrees, message=message, excusable=False)


def _by_generation(ours: Answers, reference: Answers, blank: Agreement) -> Agreement:
    """Compare logprobs or else text, and then hold the outcome to the load's own route."""
    for side in (ours, reference):
        if not any(side.answers) and all(text is None for text in side.streamed):
            message = f"Not judged: {side.engine} answered none of the prompts."
            return _beyond_excuse(blank, None, message)
    # A server that only streams has no whole answers.
    alike = ours.templated == reference.templated and any(ours.answers) and any(reference.answers)
    streamed = _both(ours.streamed, reference.streamed, ours.endpoint == reference.endpoint)
    whole = _both(ours.texts, reference.texts, alike)
    our_texts, their_texts = [*whole[0], *streamed[0]], [*whole[1], *streamed[1]]
    words = matching_words(our_texts, their_texts)
    found = replace(blank, word_share=words.share if words.compared >= LEAST_WORDS else None)
    pairs = [(a, b) for a, b in zip(ours.answers, reference.answers, strict=False) if a and b]
    if scored := [_compare(a.steps, b.steps) for a, b in pairs if alike and a.steps and b.steps]:
        share, gaps = sum(share for share, _ in scored) / len(scored), [gap for _, gap in scored]
        agrees, message = _judge(share, gaps, ours, reference)
        found = replace(
            found, agrees=agrees, message=message, matching_share=share, logprob_gap=max(gaps)
        )
    else:
        same = [a == b for a, b in zip(our_texts, their_texts, strict=True) if b is not None]
        share = sum(same) / len(same) if same else 0.0
        found = _judge_text(replace(found, matching_share=share if same else None), reference)

    asked = sum(text is not None for text in their_texts)
    missing = sum(a is None and b is not None for a, b in zip(our_texts, their_texts, strict=True))
    if missing:
        message = f"It failed {missing} of the {asked} prompts that {reference.engine} answered."
        return _beyond_excuse(found, False if missing > 1 else None, message)
    if not found.same_model:
        unlike = "Not judged: they run different weights, so their answers part."
        return found if found.agrees else replace(found, agrees=None, message=unlike)
    if (count := ending_in_nonsense(our_texts, their_texts)) > max(1, NONSENSE_SHARE * asked):
        message = f"{count} of {asked} answers end in a loop or in invalid bytes."
        return _beyond_excuse(found, False, f"{message} {reference.engine}'s do not.")
    on_route = matching_words(*streamed)
    unrelated = on_route.matched < UNRELATED_WORDS * reference.noise_floor * on_route.compared
    if unrelated and on_route.compared >= LEAST_WORDS and reference.noise_floor >= QUANTISED_WORDS:
        message = (
            f"Streamed on the {ours.endpoint} endpoint, {on_route.share:.0%} of the greedy words "
            "match. Check the weights, and any chat template."
        )
        return _beyond_excuse(found, False, message)
    return found


def _both(ours: Texts, theirs: Texts, comparable: bool) -> tuple[Texts, Texts]:
    count = min(len(ours), len(theirs)) if comparable else 0
    return ours[:count], theirs[:count]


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


def _judge_text(found: Agreement, reference: Answers) -> Agreement:
    share, floor = found.word_share, reference.noise_floor
    if found.matching_share == 1:
        return replace(found, agrees=True, message="The same greedy text on every prompt.")
    if share is None:
        return replace(found, message="Not judged: too few of their answers can be compared.")
    evidence = f"Up to where their texts part, {share:.0%} of the greedy words match"
    if floor < 1:
        evidence += f", and {floor:.0%} between two of {reference.engine}'s own answers"
    if floor < QUANTISED_WORDS and share < SAME_WORDS:
        message = f"{evidence}. Not judged: {reference.engine} does not repeat itself."
        return _beyond_excuse(found, None, message)
    if share >= max(SAME_WORDS * floor, QUANTISED_WORDS):
        return replace(found, agrees=True, message=f"{evidence}, which rounding explains.")
    if share >= WRONG_WORDS * floor:
        return replace(found, message=f"{evidence}. Not judged: it may be a lower precision.")
    message = f"{evidence}. One of the two computes something else: check its weights."
    return replace(found, agrees=False, message=message)


def _by_vectors(ours: Answers, reference: Answers, blank: Agreement) -> Agreement:
    if len(ours.vectors) != len(reference.vectors):
        return _beyond_excuse(blank, None, "Not judged: only one of the two stored embeddings.")
    if vectors.is_constant(ours.vectors) and not vectors.is_constant(reference.vectors):
        return _beyond_excuse(blank, False, "It gives every input the same embedding.")
    (our_size,), (their_size,) = map(vectors.dimensions, (ours.vectors, reference.vectors))
    agrees = False if blank.same_model else None
    if our_size != their_size:
        message = f"Its embeddings have {our_size} dimensions, against {their_size}."
        return _beyond_excuse(blank, agrees, message)
    cosine = vectors.lowest_cosine(ours.vectors, reference.vectors)
    found = replace(blank, cosine=cosine)
    evidence = f"The lowest cosine between their embeddings of one input is {cosine:.4f}."
    if count := vectors.mistaken_inputs(ours.vectors, reference.vectors):
        message = f"{count} of {len(ours.vectors)} embeddings are nearer to another input's."
        return _beyond_excuse(found, agrees, f"{message} {evidence}")
    if cosine < QUANTISED_COSINE:
        return _beyond_excuse(found, agrees, f"{evidence} Check the weights and the pooling.")
    if cosine < SAME_COSINE:
        return replace(found, message=f"{evidence} Not judged: it may be a lower precision.")
    return replace(found, agrees=True, message=evidence)
