import pytest
from msgspec.structs import replace

from harness.answers.agreement import Answer, Answers, ChosenToken, agreement, comparable, defect
from harness.run.agreement_check import agreements, most_trusted_first
from tests.harness.answers.replies import TEXTS, VECTORS, embedding, saying

SAME = ChosenToken("the", {"the": -0.1})


def answers(*each, weights="model"):
    return Answers(engine="engine", weights=weights, answers=each)


def choosing(token, **logprobs):
    return Answer(
        token, (SAME, ChosenToken(token, logprobs), ChosenToken("later", {"later": -1.0}))
    )


CAT = choosing("cat", cat=-1.0, dog=-1.1, hen=-3.0)


@pytest.mark.parametrize(
    ("other", "agrees", "share", "gap"),
    [
        (CAT, True, 1, 0),
        (choosing("dog", dog=-1.0, cat=-1.05), True, 1 / 3, 0.1),
        (choosing("dog", dog=-0.1, cat=-4.0), False, 1 / 3, 3.9),
        # Logits that are all alike see no gap themselves. The other engine does.
        (choosing("elk", elk=-9.0, fox=-9.0), False, 1 / 3, 2.0),
        # Half a character, whose logprobs a server may have merged with the next token's.
        (choosing("", junk=0.0, more=-30.0), False, 1 / 3, 2.0),
    ],
)
def test_the_gap_where_they_part_is_judged_and_not_the_text(other, agrees, share, gap):
    found = agreement(answers(other, other), answers(CAT, CAT))
    assert found.agrees is agrees
    assert (found.matching_share, found.logprob_gap) == pytest.approx((share, gap))


def test_one_prompt_alone_fails_only_if_it_is_far_out():
    near, far = choosing("dog", dog=-0.5, cat=-2.0), choosing("dog", dog=-0.1, cat=-9.0)
    assert agreement(answers(near, CAT), answers(CAT, CAT)).agrees is None
    assert agreement(answers(far, CAT), answers(CAT, CAT)).agrees is False


def test_other_weights_may_give_other_answers():
    other = choosing("dog", dog=-0.1, cat=-9.0)
    found = agreement(answers(other, weights="model, Q4_K_M"), answers(CAT))
    assert found.agrees is None and "different weights" in found.message


def parted_at(word, tail=None):
    """Keep each text's first words, and go on with another text or with `tail`."""
    rests = [tail or " ".join(text.split()[::-1]) for text in TEXTS]
    return [" ".join([*text.split()[:word], rest]) for text, rest in zip(TEXTS, rests, strict=True)]


@pytest.mark.parametrize("templated", [False, True])
@pytest.mark.parametrize(
    ("texts", "agrees"),
    [
        (TEXTS, True),
        ([f"<think>\n{text}" for text in TEXTS], True),
        ([text[:-2] for text in TEXTS], True),
        ([*parted_at(0)[:3], *TEXTS[3:]], True),  # Near ties, on the very first token.
        (parted_at(2), None),
        (parted_at(1), False),  # Its prefill is right, and its decode is not.
        (parted_at(0), False),
        (parted_at(6, "! ! ! ! ! ! ! !"), False),
        ([""] * len(TEXTS), False),
        ([text.split()[0] for text in TEXTS], False),
        ([None, *TEXTS[1:]], False),  # It fails that prompt both whole and streamed.
        ([None] * len(TEXTS), None),
    ],
)
def test_text_alone_can_show_agreement_and_disagreement(texts, agrees, templated):
    ours, theirs = saying(texts, templated=templated), saying(TEXTS, templated=templated)
    assert agreement(ours, theirs).agrees is agrees


@pytest.mark.parametrize(("texts", "agrees"), [(TEXTS, True), (parted_at(0), False)])
def test_a_server_with_only_a_chat_route_is_compared_on_that_route(texts, agrees):
    whole = replace(saying(TEXTS), answers=(CAT,) * len(TEXTS))
    assert agreement(saying(texts, templated=True), whole).agrees is agrees


def test_right_logprobs_do_not_excuse_garbage_on_the_loads_own_route():
    theirs = replace(saying(TEXTS), answers=(CAT,) * 8)
    found = agreement(replace(theirs, streamed=tuple(parted_at(0))), theirs)
    assert found.agrees is False and not found.excusable


def test_only_the_references_noise_is_an_excuse():
    noisy = replace(saying(parted_at(0)), streamed_again=tuple(TEXTS))
    assert agreement(noisy, saying(TEXTS)).agrees is False
    found = agreement(saying(TEXTS), noisy)
    assert found.agrees is None and "does not repeat itself" in found.message


def test_one_answer_without_finite_logprobs_is_a_defect_even_of_the_first_engine():
    broken = replace(answers(CAT, Answer("", not_finite=True)), engine="broken")
    assert agreement(broken, answers(CAT, CAT)).agrees is False
    found = agreements([broken, answers(CAT, CAT)])
    assert [(each.engine, each.agrees) for each in found] == [("broken", False), ("engine", None)]


def test_a_wrong_engine_that_is_listed_first_is_outvoted():
    engines = [saying(parted_at(1), "wrong"), saying(TEXTS, "a"), saying(TEXTS, "b")]
    found = {each.engine: each.agrees for each in agreements(most_trusted_first(engines))}
    assert found == {"wrong": False, "b": True}


def test_of_two_engines_that_disagree_the_one_that_loops_is_blamed():
    engines = [saying(["zzz " * 10] * len(TEXTS), "wrong"), saying(TEXTS, "sound")]
    (found,) = agreements(most_trusted_first(engines))
    assert (found.engine, found.agrees) == ("wrong", False)


@pytest.mark.parametrize(
    ("vectors", "agrees"),
    [
        (VECTORS, True),
        (VECTORS * 40 + 0.01, True),
        (VECTORS + 0.3 * VECTORS[:, ::-1], None),
        (VECTORS[:, ::-1], False),
        (VECTORS[:, :32], False),
        (VECTORS[::-1], False),
        (VECTORS[[0] * 8], False),
        ([None, *VECTORS[1:]], False),
    ],
)
def test_embeddings_must_point_the_same_way(vectors, agrees):
    assert agreement(embedding(vectors), embedding(VECTORS)).agrees is agrees


def test_swapped_embeddings_fail_even_if_all_cosines_are_high():
    found = agreement(embedding(VECTORS[::-1] + 20), embedding(VECTORS + 20))
    assert found.cosine > 0.99 and found.agrees is False
    assert defect(embedding(VECTORS)) is None


def test_tokens_that_servers_spell_differently_compare_equal():
    assert len({comparable(token) for token in ("", "<|im_end|>", "</s>", "\ufffd", "🦙")}) == 1
    assert [comparable(token) for token in (" the", "<", "[]")] == [" the", "<", "[]"]
