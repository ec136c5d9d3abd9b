import pytest
from msgspec.structs import replace

from harness.answers.acceptance import Evidence, Subject, judge_answers, judge_run, unranked
from harness.precision import Precision
from harness.results.engines import Agreement, EngineRecord, Fidelity
from harness.results.findings import Verdict
from harness.results.metrics import Estimate
from harness.results.run import Cell, Environment, Results
from harness.results.verification import Condition, Count, Fault, FaultKind, Recall, Verification

AGREES = Agreement(
    engine="new", reference="old", agrees=True, matching_share=1, logprob_gap=0, message="Same."
)
PARTED = replace(AGREES, agrees=False, matching_share=0.3, logprob_gap=15.0, message="Apart.")
UNJUDGED = replace(PARTED, agrees=None)
CROSSTALK = Fault(kind=FaultKind.CROSSTALK, message="A code.", conditions=(Condition.BATCH,))


def record(label, weights=None):
    return EngineRecord(label=label, kind="ref", precision=Precision.of("bfloat16", weights))


def cell(label, concurrency=1, **replies):
    load = {"workload": "w", "concurrency": concurrency, "rate": None, "repeat": 0}
    return Cell(engine=label, verdict=Verdict.VALID, requests_ok=9, replies=replies, **load)


def probed(label, outcome="unknown", faults=(), recalled=(20, 20)):
    depths = tuple(
        Recall(prompt_tokens=100**at, midway=False, alone=Count(), loaded=Count(right, 20))
        for at, right in enumerate(recalled, 1)
    )
    return Verification(
        engine=label,
        workload="w",
        load="",
        outcome=outcome,
        reason="",
        faults=faults,
        depths=depths,
    )


def distance(kl, regret, **more):
    figures = {"kl": kl and Estimate(kl), "regret": Estimate(regret), "top1_share": Estimate(0.51)}
    return Fidelity(engine="new", reference="old", tokens=512, **figures, **more)


def outcome(check=AGREES, ours=None, theirs=None, weights=(None, None), **more):
    new = Subject(record("new", weights[0]), **ours or {})
    old = Subject(record("old", weights[1]), **theirs or {})
    return judge_answers(Evidence(ours=new, peers=(old,), agreement=check, **more)).outcome


# The figures are those of docs/answers.md.
@pytest.mark.parametrize(
    ("weights", "kl", "regret", "expected"),
    [
        (("fp8", "fp8"), 0.051, 0.067, "acceptable"),
        (("fp8", "fp8"), 0.012, 0.117, "acceptable"),  # Random weights.
        (("fp8", "fp8"), 0.036, 0.293, "wrong"),  # Random weights, with a layer skipped.
        (("fp8", "fp8"), 0.063, 0.606, "wrong"),
        (("fp8", "fp8"), 3.0, 0.0, "wrong"),
        (("fp8", None), 0.029, 0.043, "acceptable"),
        (("fp8", None), 0.030, 0.239, "wrong"),
        (("Q4_K_M", None), 0.036, 0.05, "acceptable"),
        (("Q4_K_M", None), None, 0.05, "acceptable"),
        (("Q4_K_M", None), 0.122, 1.222, "wrong"),
        ((None, None), 0.001, 0.001, "wrong"),  # At 16 bits, nothing excuses such a gap.
    ],
)
def test_a_precision_excuses_only_what_sound_engines_do(weights, kl, regret, expected):
    assert outcome(PARTED, weights=weights, fidelity=distance(kl, regret)) == expected


def test_an_excuse_needs_a_measurement_and_a_fault_that_rounding_can_cause():
    fp8 = {"weights": ("fp8", "fp8")}
    assert outcome(PARTED, **fp8) == "wrong"
    assert outcome(UNJUDGED, **fp8) == "unknown"
    assert outcome(replace(UNJUDGED, word_share=0.8), **fp8) == "acceptable"
    assert outcome(replace(UNJUDGED, word_share=0.8)) == "unknown"
    assert outcome(replace(PARTED, excusable=False), fidelity=distance(0.01, 0), **fp8) == "wrong"


def test_agreement_on_short_prompts_does_not_hide_a_large_kl():
    assert outcome(fidelity=distance(0.4, 0.4)) == "wrong"


def test_the_users_limit_replaces_that_of_the_precisions():
    far = {"weights": ("fp8", None), "fidelity": distance(0.4, 0.4)}
    assert outcome(UNJUDGED, max_kl=0.5, **far) == "acceptable"
    assert outcome(UNJUDGED, max_kl=0.3, **far) == "wrong"


@pytest.mark.parametrize(("share", "expected"), [(0.09, "wrong"), (0.3, "unknown")])
def test_prompts_that_an_average_lacks_count_against_the_engine(share, expected):
    assert outcome(fidelity=distance(0.001, 0.001, unusable_share=share)) == expected


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ({"valid": 98, "not_json": 2}, "acceptable"),
        ({"valid": 76, "off_schema": 24}, "wrong"),
        ({"not_json": 8}, "wrong"),
        ({"answered_in_text": 100}, "wrong"),  # It has no tool parser.
        ({"valid": 85, "answered_in_text": 15}, "acceptable"),
    ],
)
def test_fewer_valid_replies_are_wrong_answers(replies, expected):
    ours, theirs = {"cells": (cell("new", **replies),)}, {"cells": (cell("old", valid=100),)}
    assert outcome(ours=ours, theirs=theirs) == expected
    assert outcome(ours=theirs, theirs=ours) == "acceptable"


def test_few_replies_leave_a_large_fall_unknown_and_one_load_is_enough_to_show_it():
    few = {"cells": (cell("new", not_json=3),)}, {"cells": (cell("old", valid=3),)}
    assert outcome(AGREES, *few) == "unknown"
    ours = {"cells": (cell("new", valid=1000), cell("new", 64, not_json=20))}
    theirs = {"cells": (cell("old", valid=1000), cell("old", 64, valid=20))}
    assert outcome(AGREES, ours, theirs) == "wrong"


def test_probes_fail_an_engine_that_agrees_and_a_short_dose_blocks_nothing():
    assert outcome(ours={"probes": (probed("new", "fail", (CROSSTALK,)),)}) == "wrong"
    assert outcome(ours={"probes": (probed("new"),)}) == "acceptable"
    assert outcome(None, ours={"probes": (probed("new"),)}) == "unknown"
    assert outcome(None, ours={"probes": (probed("new", "pass"),)}) == "acceptable"
    assert outcome(PARTED, ours={"probes": (probed("new", "pass"),)}) == "wrong"


def test_recall_that_is_lost_even_alone_counts_only_if_another_engine_keeps_it():
    lost = probed("new", "fail", (Fault(kind=FaultKind.LOST_RECALL, message=""),), (20, 1))
    assert outcome(AGREES, {"probes": (lost,)}, {"probes": (lost,)}) == "acceptable"
    assert outcome(AGREES, {"probes": (lost,)}, {"probes": (probed("old"),)}) == "wrong"


def run(*checks, labels=("old", "new"), **more):
    environment = Environment(started="", engines=tuple(map(record, labels)))
    return Results(
        environment=environment, cells=tuple(map(cell, labels)), agreement=checks, **more
    )


@pytest.mark.parametrize(
    ("results", "out"),
    [
        (run(AGREES), set()),
        (run(PARTED), {"new"}),
        (run(UNJUDGED), {"new"}),
        (run(replace(UNJUDGED, same_model=False)), set()),
        (
            run(
                PARTED,
                replace(AGREES, engine="twin", reference="new"),
                labels=("old", "new", "twin"),
            ),
            {"new", "twin"},
        ),
        (run(), set()),  # The user turned the check off.
        (run(labels=["old"]), set()),
        (run(AGREES, labels=["old", "new", "unasked"]), {"unasked"}),
        (run(AGREES, verification=(probed("old", "fail", (CROSSTALK,)),)), {"old"}),
        (run(labels=["old"], verification=(probed("old", "fail", (CROSSTALK,)),)), {"old"}),
    ],
)
def test_neither_wrong_nor_unknown_answers_can_win(results, out):
    assert unranked(results) == out


def test_an_engine_is_not_blamed_for_differing_from_one_that_probes_found_wrong():
    probes = probed("old", "fail", (CROSSTALK,)), probed("new", "pass")
    found = judge_run(run(PARTED, verification=probes))
    assert {label: each.outcome for label, each in found.items()} == {
        "old": "wrong",
        "new": "acceptable",
    }


@pytest.mark.parametrize(("unanswered", "expected"), [(0, "wrong"), (19, "acceptable")])
def test_a_slow_engine_is_not_wrong_for_probes_that_we_cut_off(unanswered, expected):
    slow = replace(probed("new", recalled=(20, 1)), unanswered=unanswered)
    assert outcome(AGREES, {"probes": (slow,)}, {"probes": (probed("old"),)}) == expected
