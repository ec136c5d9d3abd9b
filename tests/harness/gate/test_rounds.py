import math
import random
from statistics import fmean

import pytest
from msgspec.structs import astuple, replace

from benchmarks.gate_simulation import NOISES, SCENARIOS, shares
from harness.gate.decide import decide
from harness.gate.decision import Check, Decision, Outcome, Side
from harness.gate.options import GateRules
from harness.gate.slices import turns
from harness.gate.stopping import Effort, Pacer, seconds_to_decide
from harness.load.spec import Load
from harness.metrics.compute import measure
from harness.metrics.statistics import SequentialLogRatio, log_ratio
from harness.metrics.timing import sustained_rate
from harness.results.findings import Finding, Severity, Verdict
from harness.results.metrics import Distribution, Estimate
from harness.results.profile import Kernel, Profile, TraceSummary
from harness.results.run import Point
from harness.results.telemetry import GpuUse, ServerUse, Telemetry
from tests.harness.gate.speeds import STEADY, cells, side
from tests.harness.metrics.made_records import records_of, request

POINT, OTHER = Point("w", 8, None), Point("w", 1, None)
BEHIND = {
    "verdict": Verdict.INVALID,
    "findings": (Finding(code="low_concurrency", severity=Severity.INVALID, message="Slow."),),
}


def sequential(gaps):
    found = log_ratio([math.exp(gap) for gap in gaps], [1] * len(gaps), paired=True)
    return SequentialLogRatio(*astuple(found))


def slices(rounds, speed):
    """In the gate's own order. `speed` is of a side, at the nth slice of the run."""
    order = [turn for number in range(rounds) for turn in turns(POINT, number, 0)]
    return [
        replace(cells([speed(which, at)], engine="ab"[which], is_slice=True)[0], repeat=repeat)
        for at, (which, repeat) in enumerate(order)
    ]


def judged(taken, **more):
    results = replace(side(taken, alternated=True).results, **more)
    return decide([(Side(results, "a"), Side(results, "b"))], GateRules())


def test_the_bound_holds_though_it_is_looked_at_after_every_sample():
    dice, ever_wrong = random.Random(0), {"fixed": 0, "sequential": 0}
    for _ in range(200):
        gaps = [dice.gauss(0, 0.1) for _ in range(60)]
        looks = []
        for count in range(3, 61):
            centre = fmean(gaps[:count])
            squares = sum((gap - centre) ** 2 for gap in gaps[:count])
            looks.append((centre, math.sqrt(squares / (count - 1) / count), count - 1))
        for name, kind in (
            ("fixed", SequentialLogRatio.__base__),
            ("sequential", SequentialLogRatio),
        ):
            ever_wrong[name] += any(look[0] > kind(*look).reach(0.05) for look in looks)
    assert ever_wrong["sequential"] <= 0.05 * 200 < ever_wrong["fixed"] / 3


def test_the_p_value_is_the_level_at_which_the_bound_touches_zero():
    found = sequential([0.1, 0.13, 0.07, 0.12, 0.09, 0.02])
    assert found.reach(found.p_value()) == pytest.approx(found.mean)


@pytest.mark.parametrize(("scale", "outcome"), [(1.0, Outcome.PASS), (0.9, Outcome.FAIL)])
def test_a_machine_that_loses_half_its_speed_does_not_move_the_slowdown(scale, outcome):
    check, *_ = judged(slices(4, lambda which, at: 0.5 ** (at / 16) * scale**which)).checks
    assert (check.outcome, check.slowdown.value) == (outcome, pytest.approx(1 - scale))


def test_a_round_that_the_budget_cut_short_is_not_used():
    taken = slices(4, lambda which, at: 100 if at < 12 else 100 - 90 * which)
    assert judged(taken[:-1]).outcome is Outcome.PASS
    assert judged(taken[:3]).outcome is Outcome.INCONCLUSIVE


def test_a_few_rounds_in_which_the_client_fell_behind_are_left_out_and_many_are_not():
    taken = slices(6, lambda which, at: 100)
    few = judged([replace(c, **BEHIND) if at == 5 else c for at, c in enumerate(taken)])
    assert few.outcome is Outcome.PASS and "1 of 6 rounds are left out" in " ".join(few.notes)
    assert judged([replace(cell, **BEHIND) for cell in taken[:4]]).outcome is Outcome.INCONCLUSIVE
    many = judged([replace(c, **BEHIND) if at % 6 == 0 else c for at, c in enumerate(taken)])
    assert many.outcome is Outcome.NOT_COMPARABLE


@pytest.mark.parametrize("lengths", [(20, 20, 20, 20), (8, 16, 24, 32)])
@pytest.mark.parametrize("ttft_ms", [20, 200])
def test_a_slices_rate_is_that_of_a_load_that_goes_on(lengths, ttft_ms):
    """Four streams send two requests each. One that went on would give tokens ÷ time a request."""
    free_ms, requests = [0] * 4, []
    for tokens in (*lengths, *lengths):
        stream = free_ms.index(min(free_ms))
        requests.append(request(free_ms[stream], ttft_ms, [10] * (tokens - 1)))
        free_ms[stream] = requests[-1][1][-1]
    records = records_of(requests, Load(concurrency=4))
    true = 4 * 20 / (ttft_ms + 190) * 1000
    assert sustained_rate(records) == pytest.approx(true, rel=0.06)
    if len(set(lengths)) > 1:
        assert measure(records).output_tokens_per_s < 0.8 * true


def checked(point, outcome, low=-0.1, **more):
    slowdown = Estimate(low + 0.1, low, low + 0.2)
    return Check(subject="m", outcome=outcome, reason="", point=point, slowdown=slowdown, **more)


def next_load(*checks, spent_s=0.0, left_s=100.0):
    pacer = Pacer(5, {POINT: Effort(5, 10.0), OTHER: Effort(5, 20.0)})
    return pacer.next_load(Decision(checks=checks, margin=0.05), spent_s, left_s)


def test_time_goes_to_the_loads_in_doubt_until_one_fails_for_certain():
    doubt = checked(OTHER, Outcome.INCONCLUSIVE)
    assert next_load(checked(POINT, Outcome.PASS), doubt) == OTHER
    assert next_load(checked(POINT, Outcome.PASS), checked(OTHER, Outcome.PASS)) is None
    assert next_load(checked(POINT, Outcome.FAIL, low=0.01), doubt) == POINT
    assert next_load(checked(POINT, Outcome.FAIL, low=0.06), doubt) is None


def test_no_round_begins_that_would_outlast_the_budget():
    doubt = checked(OTHER, Outcome.INCONCLUSIVE)
    assert next_load(doubt, left_s=3.9) is None
    assert next_load(doubt, spent_s=400) == OTHER
    assert next_load(doubt, spent_s=400, left_s=math.inf) is None


def test_the_time_that_a_decision_needs_is_what_more_such_rounds_take():
    def noisy(which, at):
        return 100 + which * (6 if at // 4 % 2 else -6)

    decision = judged(slices(4, noisy))
    rounds = 4 + seconds_to_decide(decision, {POINT: Effort(4, 4.0)})
    assert judged(slices(math.ceil(rounds / 2) * 2, noisy)).outcome is Outcome.PASS
    assert judged(slices(int(rounds / 3) * 2, noisy)).outcome is Outcome.INCONCLUSIVE


def test_a_failure_says_where_the_time_went():
    def taken(engine, scale, ttft_ms, batch, busy):
        told = Telemetry(gpu=GpuUse(utilisation=busy), server=ServerUse(batch=batch))
        times = {"ttft_ms": Distribution(mean=ttft_ms), "e2e_ms": Distribution(mean=ttft_ms + 90)}
        return cells(STEADY, scale, engine, telemetry=told, **times)

    def profile(engine, tokens, **times_us):
        kernels = [Kernel(name=k, kernel_class="", count=1, time_us=t) for k, t in times_us.items()]
        totals = {"kernel_count": 2, "kernel_time_us": 0, "busy_us": 0, "span_us": 0}
        summary = TraceSummary(kernels=tuple(kernels), class_time_us={}, **totals)
        where = {"engine": engine, "workload": "w", "concurrency": 8, "trace": ""}
        return Profile(output_tokens=tokens, summary=summary, **where)

    profiles = profile("a", 10, gemm=500, norm=10), profile("b", 20, gemm=1000, norm=80)
    both = taken("a", 1, 10, 8, 0.9) + taken("b", 0.7, 50, 5, 0.6)
    found = judged(both, profiles=profiles).checks[0].breakdown
    assert found.summary == (
        "A request takes 40.0 ms longer, mostly before its first token (TTFT), in queueing or "
        "prefill. The batch is smaller. The GPU waits more, which points at the host. "
        "The kernel that grew most is norm, by 3.0 µs per token."
    )
    assert [astuple(kernel) for kernel in found.kernels] == [("norm", 1, 4)]


def test_at_eight_percent_noise_the_whole_gate_decides_and_is_right():
    noise = NOISES["8%, busy"]
    unchanged, _ = shares(SCENARIOS["unchanged"], noise, trials=30)
    slower, _ = shares(SCENARIOS["10% slower in one"], noise, trials=20)
    assert unchanged[Outcome.PASS] >= 0.9 and unchanged[Outcome.FAIL] <= 0.02
    assert slower[Outcome.FAIL] >= 0.9
