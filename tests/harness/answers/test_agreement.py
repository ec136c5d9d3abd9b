import pytest
from msgspec.structs import replace

from harness.answers.agreement import (
    Answer,
    Answers,
    ChosenToken,
    agreement,
    comparable,
    reconsidered,
)
from harness.precision import Precision
from harness.results.engines import EngineRecord, Fidelity
from harness.results.metrics import Estimate
from harness.results.run import Environment, Results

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


def started(kind, **precision):
    precision = Precision.of("bfloat16", **precision)
    return EngineRecord(label="", kind=kind, command=(kind,), precision=precision)


@pytest.mark.parametrize(
    ("ours", "theirs", "top1_share", "agrees"),
    [
        (EngineRecord(label="", kind="vllm"), started("ref"), 0.87, None),
        (EngineRecord(label="", kind="vllm"), started("ref"), 0.2, False),
        (started("vllm", weights="fp8"), started("ref", weights="fp8"), 0.75, None),
        (started("vllm", kv="fp8"), started("ref", kv="fp8"), 0.75, None),
        (started("vllm", weights="fp8"), started("ref", weights="fp8"), 0.2, False),
        (started("vllm", weights="fp8"), started("ref", weights="fp8"), None, False),
        (started("ref", weights="fp8"), started("ref", weights="fp8"), 0.75, False),
        (started("vllm"), started("ref"), 0.99, False),
    ],
)
def test_fidelity_excuses_only_what_a_precision_can_explain(ours, theirs, top1_share, agrees):
    check = agreement(answers(choosing("dog", dog=-0.1, cat=-9.0)), answers(CAT))
    records = replace(ours, label="ours"), replace(theirs, label="theirs")
    shares = {"ours": top1_share, "theirs": 1.0} if top1_share else {}
    results = Results(
        environment=Environment(started="", engines=records),
        agreement=(replace(check, engine="ours", reference="theirs"),),
        fidelity=tuple(
            Fidelity(
                engine=label, reference="theirs", kl=None, top1_share=Estimate(share), tokens=9
            )
            for label, share in shares.items()
        ),
    )
    assert reconsidered(results)[0].agrees is agrees


def test_other_weights_may_give_other_answers():
    other = choosing("dog", dog=-0.1, cat=-9.0)
    found = agreement(answers(other, weights="model, Q4_K_M"), answers(CAT))
    assert found.agrees is None and "different weights" in found.message


@pytest.mark.parametrize(
    ("answer", "agrees"), [(Answer("cat"), True), (Answer("dog"), None), (None, None)]
)
def test_without_logprobs_only_the_same_text_decides(answer, agrees):
    found = agreement(answers(answer), answers(CAT))
    assert (found.agrees, found.logprob_gap) == (agrees, None)


def test_tokens_that_servers_spell_differently_compare_equal():
    assert len({comparable(token) for token in ("", "<|im_end|>", "</s>", "\ufffd", "🦙")}) == 1
    assert [comparable(token) for token in (" the", "<", "[]")] == [" the", "<", "[]"]
