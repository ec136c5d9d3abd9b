"""How many drafts the scheduler asks for, priced by the same costs that it is given."""

import pytest
from msgspec.structs import replace

from engine_ref.core.messages import Request
from engine_ref.core.params import SamplingParams
from engine_ref.core.payoff import StepCost
from tests.engine_ref.core.fake import drain, fake_engine
from tests.engine_ref.core.test_oracle import sampled_alone

# Steps are bound by memory up to 8 tokens, and by compute from there on.
TARGET = StepCost([1, 2, 8, 32], [3.0, 3.4, 3.6, 12.0], 0)
DRAFT = StepCost([1, 8, 32, 256], [0.6, 0.7, 1.0, 2.5], 0)
METHODS = {
    "ngram": {"speculative": "ngram"},
    "draft": {"speculative": "draft", "draft_model": "fake", "draft_cost": DRAFT},
}


def start(streams, tokens, **settings):
    engine, executor = fake_engine(num_blocks=4000, rows=32, budget=256, **settings)
    for index in range(streams):
        params = SamplingParams(max_tokens=tokens, ignore_eos=True)
        engine.add(Request(index, [1 + index % 11] * 20, params))
    return engine, executor


def time_ms(streams, tokens, **settings):
    engine, executor = start(streams, tokens, **settings)
    while engine.busy:
        engine.step()
    total = 0
    for plan in executor.plans:
        total += TARGET.step_ms(plan.decode_tokens + sum(chunk.count for chunk in plan.chunks))
        if "draft_model" in settings:
            passes = [sum(count > place for count in plan.drafts) for place in range(3)]
            passes[0] *= 2
            passes.append(sum(chunk.count for chunk in plan.catch_up))
            total += sum(DRAFT.step_ms(size) for size in passes if size)
    return total


def gain(method, streams, accuracy, tokens=250):
    settings = METHODS[method] | {"step_cost": TARGET, "accuracy": accuracy}
    return time_ms(streams, tokens) / time_ms(streams, tokens, **settings)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("streams", [1, 4, 16])
@pytest.mark.parametrize("accuracy", [0, 0.15, 0.4])
def test_speculation_costs_at_most_three_per_cent(method, streams, accuracy):
    assert gain(method, streams, accuracy) >= 0.97


@pytest.mark.parametrize(("method", "least"), [("ngram", 2.2), ("draft", 1.4)])
def test_good_drafts_pay_for_one_stream(method, least):
    assert gain(method, 1, 0.8) >= least


@pytest.mark.parametrize("method", METHODS)
def test_drafts_stop_while_they_fail_and_return_when_they_succeed(method):
    engine, executor = start(1, 900, step_cost=TARGET, accuracy=0, **METHODS[method])

    def share_with_drafts(steps):
        for _ in range(steps):
            engine.step()
        return sum(any(plan.drafts) for plan in executor.plans[-50:]) / 50

    assert share_with_drafts(150) <= 0.06
    executor.accuracy = 1
    assert share_with_drafts(170) == 1


def test_drafts_are_tried_less_often_when_a_step_reads_much_kv():
    def tries(position_ms):
        cost = replace(TARGET, position_ms=position_ms)
        engine, executor = start(4, 600, step_cost=cost, accuracy=0, speculative="ngram")
        drain(engine)
        return sum(any(plan.drafts) for plan in executor.plans[100:])

    assert 0 < tries(position_ms=0.002) < tries(position_ms=0) / 2


def test_accepted_tokens_never_run_past_a_stop_token_or_max_tokens():
    cut_inside_a_run = 0
    for seed in range(40):
        engine, _ = fake_engine(speculative="ngram", speculative_tokens=7, accuracy=1)
        request = Request(0, [1, 2], SamplingParams(max_tokens=13, seed=seed))
        engine.add(request)
        tokens = [output.token for output in drain(engine)]
        assert tokens == sampled_alone(request, 0)
        cut_inside_a_run += 2 <= len(tokens) < 9
    assert cut_inside_a_run


def test_drafts_leave_a_prompt_its_tokens():
    engine, executor = fake_engine(speculative="ngram", budget=16)
    engine.add(Request(0, [1], SamplingParams(max_tokens=50, ignore_eos=True)))
    engine.step()
    engine.add(Request(1, [2] * 30, SamplingParams(max_tokens=1)))
    drain(engine)
    assert [chunk.count for plan in executor.plans for chunk in plan.chunks] == [1, 15, 15]
