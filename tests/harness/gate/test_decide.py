import pytest
from msgspec.structs import replace

from harness.answers.acceptance import Evidence, Subject
from harness.gate.decide import decide
from harness.gate.decision import Outcome, Side
from harness.gate.options import GateRules, parse_rules
from harness.results.engines import Agreement
from harness.results.findings import Finding, Severity, Verdict
from harness.results.metrics import Distribution
from tests.harness.gate.speeds import NOISY, STEADY, cells, side
from tokendyno_errors import UsageError

INVALID = {
    "verdict": Verdict.INVALID,
    "findings": (Finding(code="short_output", severity=Severity.INVALID, message="Half."),),
}


def decision_on(old, new, rules=None, **environment):
    return decide([(side(old, cpu="Xeon"), side(new, **environment))], rules or GateRules())


@pytest.mark.parametrize(
    ("speeds", "scale", "outcome"),
    [
        (STEADY, 1.0, Outcome.PASS),
        (STEADY, 1.5, Outcome.PASS),
        (STEADY, 0.97, Outcome.PASS),  # Surely slower, but within the margin.
        (STEADY, 0.955, Outcome.INCONCLUSIVE),
        (STEADY, 0.9, Outcome.FAIL),
        (NOISY, 1.0, Outcome.INCONCLUSIVE),
        (NOISY, 0.9, Outcome.INCONCLUSIVE),
        (NOISY, 0.5, Outcome.FAIL),
        (STEADY[:2], 1.0, Outcome.INCONCLUSIVE),
    ],
)
def test_the_outcome_follows_the_slowdown_and_the_noise(speeds, scale, outcome):
    assert decision_on(cells(speeds), cells(speeds, scale)).outcome is outcome


def test_goodput_that_falls_to_zero_fails():
    rules = GateRules(metrics=("goodput_per_s",))
    some, none = (cells(STEADY, goodput_per_s=goodput) for goodput in (3.0, 0.0))
    assert decision_on(some, none, rules).outcome is Outcome.FAIL
    assert decision_on(none, none, rules).outcome is Outcome.NOT_COMPARABLE


def test_an_inconclusive_check_says_what_the_runs_could_have_shown():
    check, *_ = decision_on(cells(NOISY), cells(NOISY)).checks
    assert "could have shown is 15.3%" in check.reason  # 1 − exp(−1.860 × 0.0893)


def test_pairs_cancel_drift_only_where_the_engines_alternated():
    both = cells(NOISY, engine="old") + cells(NOISY, 0.9, engine="new")

    def outcome(alternated):
        results = side(both, alternated=alternated).results
        return decide([(Side(results, "old"), Side(results, "new"))], GateRules()).outcome

    assert (outcome(True), outcome(False)) == (Outcome.FAIL, Outcome.INCONCLUSIVE)


def test_holm_keeps_one_doubtful_cell_among_many_from_failing():
    speeds = [100, 105, 95, 103, 97]
    old, new = cells(speeds), cells(speeds, 0.94)
    assert decision_on(old, new).outcome is Outcome.FAIL
    others = [cell for streams in range(20, 30) for cell in cells(STEADY, concurrency=streams)]
    crowded = decision_on(old + others, new + others)
    assert crowded.outcome is Outcome.INCONCLUSIVE
    assert crowded.undecided() == {old[0].point}


@pytest.mark.parametrize(
    ("new", "environment", "reason"),
    [
        (cells(STEADY, concurrency=1), {}, "candidate lacks this cell"),
        (cells(STEADY, 2, **INVALID), {}, "candidate is invalid. Half."),
        (cells(STEADY, workload_hash="other"), {}, "different requests"),
        (cells(STEADY), {"cpu": "Xeon", "gpus": ("H100",)}, "hardware (GPU): none, against H100"),
        ([], {}, "no cells"),
    ],
)
def test_what_cannot_be_compared_never_passes(new, environment, reason):
    decision = decision_on(cells(STEADY), new, **environment)
    assert decision.outcome is Outcome.NOT_COMPARABLE
    assert reason in decision.checks[0].reason


def test_failed_requests_fail_the_gate_unless_the_baseline_was_invalid_too():
    failing = cells(STEADY, requests_failed=3, **INVALID)
    assert decision_on(cells(STEADY), failing).outcome is Outcome.FAIL
    assert decision_on(failing, failing).outcome is Outcome.NOT_COMPARABLE


def test_a_faster_candidate_with_wrong_answers_fails():
    wrong = Agreement(
        engine="e", reference="e", agrees=False, matching_share=0, logprob_gap=9, message=""
    )
    pair = side(cells(STEADY)), side(cells(STEADY, 2))
    old, new = (Subject.of(each.results, each.engine) for each in pair)

    def outcome(check, **rules):
        evidence = Evidence(ours=new, peers=(old,), agreement=check)
        return decide([pair], GateRules(**rules), [evidence]).outcome

    assert outcome(wrong) is outcome(wrong, agreement=False) is Outcome.FAIL
    assert outcome(replace(wrong, agrees=True)) is Outcome.PASS
    assert outcome(replace(wrong, agrees=None)) is outcome(None) is Outcome.INCONCLUSIVE
    assert outcome(None, agreement=False) is Outcome.PASS


def test_latency_is_gated_on_request():
    old = cells(STEADY, ttft_ms=Distribution(mean=50, p99=50))
    new = cells(STEADY, ttft_ms=Distribution(mean=50, p99=60))
    rules = parse_rules("5%", ["ttft_ms.p99"], [])
    assert decision_on(old, new).outcome is Outcome.PASS
    assert decision_on(new, old, rules).outcome is Outcome.PASS
    assert decision_on(old, new, rules).checks[1].slowdown.value == pytest.approx(0.2)
    assert decision_on(old, new, rules).outcome is Outcome.FAIL
    assert decision_on(old, cells(STEADY), rules).outcome is Outcome.NOT_COMPARABLE


@pytest.mark.parametrize(
    ("floor", "outcome"),
    [
        ("output_tokens_per_s=99", Outcome.PASS),
        ("output_tokens_per_s=101", Outcome.FAIL),
        ("ttft_ms.p99=51", Outcome.PASS),
        ("ttft_ms.p99=49", Outcome.FAIL),
    ],
)
def test_a_floor_is_the_worst_that_a_metric_may_be(floor, outcome):
    both = cells(STEADY, ttft_ms=Distribution(mean=50, p99=50))
    assert decision_on(both, both, parse_rules("0.05", [], [floor])).outcome is outcome


@pytest.mark.parametrize(
    ("margin", "metrics", "floors", "message"),
    [
        ("5", [], [], "such as 5%"),
        ("nan%", [], [], "cannot be read"),
        ("5%", ["ttfb.p99"], [], "Did you mean .ttft.p99"),
        ("5%", [], ["900"], "cannot be read"),
    ],
)
def test_rules_that_cannot_be_read_are_refused(margin, metrics, floors, message):
    with pytest.raises(UsageError, match=message):
        parse_rules(margin, metrics, floors)
