import pytest

from benchmarks.verify_simulation import outcome as simulated_outcome
from harness.results.verification import Condition, Count
from harness.verify.chance import as_few_right, at_least, rarest
from harness.verify.decide import decide
from harness.verify.evidence import Evidence, Reply, Symptom
from harness.verify.probes import depths_up_to

DEPTHS = depths_up_to(1000)


def evidence(alone=20, loaded=200, **fields):
    replies = [
        Reply(
            loaded=at >= alone,
            depth=DEPTHS[at % len(DEPTHS)],
            conditions={Condition.BATCH} if at >= alone else set(),
        )
        for at in range(alone + loaded)
    ]
    facts = {"repeatable": True, "finished_round": True} | fields
    return Evidence(
        engine="e", workload="w", load="", streams=8, longest_context=1000, replies=replies, **facts
    )


def spoil(found, count, symptom, right_alone):
    for reply in [reply for reply in found.replies if not reply.symptom][-count:]:
        reply.symptom, reply.right_alone = symptom, right_alone
    return found


@pytest.mark.parametrize(
    ("hurried", "sound", "shallow"), [(False, "pass", "fail"), (True, "unknown", "unknown")]
)
def test_recall_decides_nothing_if_the_model_had_no_time_to_reason(hurried, sound, shallow):
    found = evidence(hurried=hurried)
    assert decide(found).outcome == sound
    for reply in found.replies:
        reply.symptom = Symptom.WRONG_CODE if reply.depth.tokens > 200 else None
    assert decide(found).outcome == shallow


def test_the_exact_tests_give_the_textbooks_figures():
    assert as_few_right([(Count(0, 4), Count(4, 4))]) == pytest.approx(1 / 70)  # Tasting tea.
    assert as_few_right([(Count(1, 4), Count(3, 4))]) == pytest.approx(17 / 70)
    assert as_few_right([(Count(0, 1), Count(1, 1))] * 5) == pytest.approx(1 / 32)
    assert at_least(8, 10, 0.5) == pytest.approx(56 / 1024)
    assert rarest(1, 1250) == pytest.approx(0.0024, abs=2e-5)


@pytest.mark.parametrize(
    ("count", "symptom", "right_alone", "outcome"),
    [
        (1, Symptom.CROSSTALK, None, "fail"),
        (1, Symptom.NOT_FINITE, None, "fail"),
        (1, Symptom.GARBAGE, True, "fail"),
        (1, Symptom.GARBAGE, False, "pass"),
        (1, Symptom.GARBAGE, None, "unknown"),
        (1, Symptom.MIXED, False, "pass"),
        (1, Symptom.WRONG_CODE, True, "pass"),
        (2, Symptom.WRONG_CODE, True, "unknown"),
        (7, Symptom.WRONG_CODE, True, "unknown"),
        (8, Symptom.WRONG_CODE, True, "fail"),
        (3, Symptom.ERROR, True, "fail"),
        (3, Symptom.WRONG_CODE, None, "unknown"),
        (10, Symptom.WRONG_CODE, False, "pass"),
        (150, Symptom.WRONG_CODE, False, "fail"),
        (40, Symptom.UNANSWERED, None, "unknown"),
    ],
)
def test_the_outcome_of_some_wrong_replies(count, symptom, right_alone, outcome):
    assert decide(spoil(evidence(), count, symptom, right_alone)).outcome == outcome


@pytest.mark.parametrize(
    "thin",
    [evidence(0, 0), evidence(0, 200), evidence(20, 10), evidence(finished_round=False)],
    ids=["nothing", "no control", "few probes", "no whole round"],
)
def test_thin_evidence_is_no_pass(thin):
    assert decide(thin).outcome == "unknown"


def test_recall_that_surely_falls_with_depth_is_no_pass_although_it_does_so_alone_too():
    found = evidence(alone=100, loaded=400)
    for reply in [reply for reply in found.replies if reply.depth == DEPTHS[-2]][::5]:
        reply.symptom, reply.right_alone = Symptom.WRONG_CODE, False
    assert decide(found).outcome == "unknown"
    assert "80 of 100 codes came back at 1,000 tokens" in decide(found).reason


def test_an_engine_that_died_fails():
    assert decide(evidence(died="e ended.")).faults[0].kind == "died"


def test_a_probe_without_an_answer_counts_against_recall_and_rules_nothing_out():
    found = decide(spoil(evidence(), 10, Symptom.UNANSWERED, None))
    assert (found.outcome, found.recall_loaded) == ("pass", 0.95)
    assert found.rarest_fault == rarest(1, 190)


@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_a_sound_engine_whose_marginal_probes_flip_in_a_batch_does_not_fail(noise):
    assert "fail" not in {simulated_outcome(0.07, noise, 0, seed) for seed in range(10)}


def test_noise_does_not_hide_a_fault_that_triples_the_misses():
    assert {simulated_outcome(0.07, 0.3, 0.15, seed) for seed in range(10)} == {"fail"}
