from collections import Counter

import pytest
from msgspec.structs import replace

from harness.gate.options import GateRules
from harness.gate.slices import cut, slice_size
from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from tests.harness.gate.speeds import cells

RATES = GateRules()


def step_of(**flags):
    lengths = {} if "workloads" in flags else {"input_len": 8, "output_len": 8}
    plan = make_plan(None, {"engines": ["http://127.0.0.1:1"], **lengths, **flags})
    return make_schedule(plan).steps[0]


@pytest.mark.parametrize(
    ("flags", "rules", "size"),
    [
        ({"concurrency": 8, "requests": 500}, RATES, 16),
        ({"concurrency": 8, "duration": 60}, RATES, 16),
        ({"concurrency": 1, "requests": 500}, RATES, 1),
        ({"concurrency": 1, "requests": 500, "output_len": "4-64"}, RATES, 4),
        ({"concurrency": 8, "requests": 8}, RATES, None),
        ({"rate": 50}, RATES, 100),
        ({"concurrency": 8, "requests": 500}, GateRules(metrics=("ttft_ms.p50",)), 32),
        ({"concurrency": 8, "requests": 500}, GateRules(metrics=("ttft_ms.p99",)), 100),
        ({"concurrency": 8, "requests": 500}, GateRules(floors={"requests_per_s": 1}), None),
        ({"concurrency": 2, "workloads": ["agent"]}, RATES, None),
    ],
)
def test_a_slice_is_as_short_as_its_figures_allow(flags, rules, size):
    assert slice_size(step_of(**flags), rules, None) == size


def test_a_fast_servers_slices_grow_but_never_past_the_cell():
    first = replace(cells([1])[0], requests_per_s=400)
    assert slice_size(step_of(concurrency=8, requests=500), RATES, first) == 120
    assert slice_size(step_of(concurrency=8, requests=40), RATES, first) == 40


def test_the_rounds_send_every_request_and_each_has_short_and_long_ones():
    step = step_of(concurrency=4, requests=64, output_len="1-1000")
    rounds = [[r.output_tokens for r in cut(step, 8, at).workload.requests] for at in range(8)]
    whole = [request.output_tokens for request in step.workload.requests]
    assert Counter(tokens for each in rounds for tokens in each) == Counter(whole)
    assert all(sum(each) == pytest.approx(sum(whole) / 8, rel=0.2) for each in rounds)
    assert cut(step, 8, 0).hash == cut(step, 8, 1).hash != step.hash == cut(step, None, 0).hash
