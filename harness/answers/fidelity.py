"""Computes KL and top-1 agreement between two engines that have read the same tokens."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec import Struct

from harness.precision import Precision
from harness.results.engines import EngineRecord, Fidelity
from harness.results.metrics import CONFIDENCE, Estimate

RESAMPLES = 2000
MIN_PROMPTS = 8  # Fewer give no useful interval.
# Servers work out logprobs in float32, so what a list leaves over is known no better than this.
LEAST_REST = 1e-5
LEAST_LOGPROB = -100.0
LEAST_KL = 1e-4  # Rounding to 16 bits costs about this, so reports treat less as equal.
UNQUANTISED_BITS = 16


class Prediction(Struct, frozen=True, array_like=True):
    """An engine's distribution over the next token, and the token that it chose."""

    token: int  # The one that it went on with.
    logprobs: dict[int, float] = {}  # Of the likeliest few. Empty if it gives none.

    @property
    def favourites(self) -> set[int]:
        """The likeliest tokens. There may be several, since 16-bit logits often tie."""
        best = max(self.logprobs.values(), default=None)
        return {token for token, each in self.logprobs.items() if each == best} or {self.token}


class Continuation(Struct, frozen=True):
    prompt: tuple[int, ...]
    predictions: tuple[Prediction, ...]  # Empty if the request failed.

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(prediction.token for prediction in self.predictions)


# The reference's prediction and the engine's, after the same tokens.
Pair = tuple[Prediction, Prediction]


def fidelity(engine: str, reference: str, prompts: Sequence[Sequence[Pair]]) -> Fidelity | None:
    """Compute fidelity from each prompt's pairs. Return None if too few prompts have any."""
    top1_share = _mean(prompts, lambda theirs, ours: bool(theirs.favourites & ours.favourites))
    if top1_share is None:
        return None
    return Fidelity(
        engine=engine,
        reference=reference,
        kl=_mean(prompts, kl_divergence),
        top1_share=top1_share,
        tokens=sum(map(len, prompts)),
        regret=_mean(prompts, regret),
    )


def until_they_part(reference: Continuation, ours: Continuation) -> list[Pair]:
    """Pair two engines' predictions up to and including the first token on which they differ."""
    pairs: list[Pair] = []
    if reference.prompt == ours.prompt:
        for theirs, our in zip(reference.predictions, ours.predictions, strict=False):
            pairs.append((theirs, our))
            if theirs.token != our.token:
                break
    return pairs


def kl_divergence(reference: Prediction, ours: Prediction) -> float | None:
    """Compute a lower bound on KL(p ‖ q) from each side's list of its likeliest tokens.

    KL is the sum over tokens of p ln(p/q) − p + q, and no such term is negative. The tokens on both
    lists give theirs exactly. The rest give at least what they would as one token.
    """
    if not reference.logprobs or not ours.logprobs:
        return None
    p, q = _probabilities(reference), _probabilities(ours)
    shared = p.keys() & q.keys()
    p_rest, q_rest = (max(1 - sum(side[token] for token in shared), LEAST_REST) for side in (p, q))
    # They also give what follows from an unlisted token being no likelier than the last one listed.
    # Without that, two engines that share no token at all would have a KL of 0.
    p_last, q_last = min(p.values()), min(q.values())
    missed = sum(_term(p[token], min(p[token], q_last)) for token in p.keys() - shared)
    missed += sum(_term(min(q[token], p_last), q[token]) for token in q.keys() - shared)
    exact = sum(_term(p[token], q[token]) for token in shared)
    return exact + max(_term(p_rest, q_rest), missed)


def regret(reference: Prediction, ours: Prediction) -> float | None:
    """Return how much lower the reference's logprob is for our token than for its own.

    If our token is not on its list, this is a lower bound.
    """
    listed = reference.logprobs.values()
    return max(listed) - reference.logprobs.get(ours.token, min(listed)) if listed else None


def precision_of(record: EngineRecord) -> Precision | None:
    """Return an engine's precision, as we set it or as the server reports it."""
    told = record.settings.get("dtype")
    return record.precision or (Precision.of("float16", told) if told else None)


def precision_rank(record: EngineRecord) -> tuple[float, float]:
    """Rank engines by precision. An unknown one falls between unquantised and quantised ones."""
    if precision := precision_of(record):
        return precision.weight_bits or 0, precision.kv_bits or 0
    return UNQUANTISED_BITS - 1, 0


def differ(precisions: Iterable[Precision | None]) -> bool:
    return len({(each.weights, each.quantised_kv and each.kv) for each in precisions if each}) > 1


def _probabilities(prediction: Prediction) -> dict[int, float]:
    return {
        token: math.exp(min(max(logprob, LEAST_LOGPROB), 0))
        for token, logprob in prediction.logprobs.items()
    }


def _term(p: float, q: float) -> float:
    return max(p * math.log(p / q) - p + q, 0.0)


def _mean(
    prompts: Sequence[Sequence[Pair]], figure: Callable[[Prediction, Prediction], float | None]
) -> Estimate | None:
    """Estimate a mean over tokens. The bootstrap draws whole prompts, as their tokens correlate."""
    found = ([value for pair in pairs if (value := figure(*pair)) is not None] for pairs in prompts)
    totals = np.array([(sum(values), len(values)) for values in found if values], dtype=float)
    if len(totals) < MIN_PROMPTS:
        return None
    draws = np.random.default_rng(0).integers(len(totals), size=(RESAMPLES, len(totals)))
    sums, counts = totals[draws].sum(axis=1).T
    low, high = np.quantile(sums / counts, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    total, count = totals.sum(axis=0)
    return Estimate(float(total / count), float(low), float(high))
