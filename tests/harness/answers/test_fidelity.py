"""Fidelity's statistics, against whole distributions whose KL is known."""

import numpy as np
import pytest

from harness.answers.fidelity import (
    Continuation,
    Prediction,
    differ,
    fidelity,
    kl_divergence,
    regret,
    until_they_part,
)
from harness.precision import Precision

# As a language model's: a few likely tokens, and a fifth of the mass beyond the first twenty.
ZIPF = -1.4 * np.log(np.arange(1, 5001))
SAME, OTHER = (Prediction(1), Prediction(1)), (Prediction(1), Prediction(2))


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def listed(logprobs, count=20):
    top = np.argsort(-logprobs)[:count]
    return Prediction(int(top[0]), {int(token): float(logprobs[token]) for token in top})


@pytest.mark.parametrize("noise", [0.02, 0.3, 1.0])
def test_twenty_tokens_give_most_of_the_kl_of_all_and_never_more(noise):
    rng, p = np.random.default_rng(0), log_softmax(ZIPF)
    qs = [log_softmax(ZIPF + rng.normal(0, noise, len(ZIPF))) for _ in range(100)]
    exact = np.array([np.exp(p) @ (p - q) for q in qs])
    bounds = np.array([kl_divergence(listed(p), listed(q)) for q in qs])
    assert all(bounds <= exact) and bounds.mean() > 0.55 * exact.mean()


def test_whole_lists_give_the_kl_from_the_reference_exactly():
    p, q = np.log([0.7, 0.2, 0.1]), np.log([0.3, 0.3, 0.4])
    assert kl_divergence(listed(p), listed(q)) == pytest.approx(np.exp(p) @ (p - q), abs=1e-4)
    assert kl_divergence(listed(p), listed(p)) == 0


def test_engines_that_share_no_likely_token_are_far_apart():
    p = log_softmax(ZIPF)
    assert 1 < kl_divergence(listed(p), listed(p[::-1])) < np.exp(p) @ (p - p[::-1])


def test_a_token_that_one_side_rules_out_gives_a_finite_figure():
    certain, even = Prediction(0, {0: 0.0, 1: -9999.0}), Prediction(0, {0: -0.7, 1: -0.7})
    assert 1 < kl_divergence(even, certain) < 100


def test_an_engine_without_logprobs_has_a_share_and_a_regret_but_no_kl():
    reference = Prediction(1, {1: -0.5, 2: -1.5})
    found = fidelity("a", "b", [[(reference, Prediction(token)) for token in (1, 1, 1, 2)]] * 8)
    assert (found.kl, found.top1_share.value, found.regret.value) == (None, 0.75, 0.25)
    assert found.tokens == 32
    assert regret(reference, Prediction(99)) == 1


def test_either_of_two_tied_tokens_is_the_same_choice():
    tied = Prediction(1, {1: -0.9, 2: -0.9})
    assert fidelity("a", "b", [[(tied, Prediction(2))]] * 8).top1_share.value == 1


def test_the_interval_counts_prompts_and_not_tokens():
    share = fidelity("a", "b", [[SAME] * 500, [OTHER] * 500] * 8).top1_share
    assert (share.low, share.value, share.high) == pytest.approx((0.25, 0.5, 0.75), abs=0.07)


def test_a_few_prompts_give_no_figure():
    assert fidelity("a", "b", [[SAME] * 500] * 3 + [[]] * 29) is None


def test_unscored_answers_are_compared_up_to_their_first_difference():
    def wrote(prompt, *tokens):
        return Continuation(prompt, tuple(map(Prediction, tokens)))

    assert until_they_part(wrote((5,), 1, 1, 3), wrote((5,), 1, 2, 3)) == [SAME, OTHER]
    assert until_they_part(wrote((5,), 1), wrote((6,), 1)) == []


@pytest.mark.parametrize(
    ("other", "differs"),
    [
        (Precision.of("float32", kv="f16"), False),
        (None, False),
        (Precision.of("bfloat16"), True),
        (Precision.of("float32", "Q8_0"), True),
        (Precision.of("float32", kv="f16/q4_0"), True),
    ],
)
def test_an_engines_habit_for_its_kv_cache_is_no_other_precision(other, differs):
    assert differ([Precision.of("float32"), other]) is differs
