"""Whatever the scheduler does, each request gets the tokens that it would get alone."""

import random
from collections import defaultdict

import pytest

from engine_ref.core.messages import Request
from engine_ref.core.params import SamplingParams
from engine_ref.core.payoff import StepCost
from engine_ref.core.requests import completion_seed
from tests.engine_ref.core.fake import (
    EOS,
    FakeClock,
    context_of,
    digest,
    drain,
    fake_engine,
    next_token,
    obeying,
    ranked_tokens,
)

CONTEXT = 36
EXTRAS = [{}, {"presence_penalty": 1}, {"beam_width": 3}, {"prompt_logprobs": 0}, {"logprobs": 1}]


def sampled_alone(request, index):
    params, tokens = request.params, list(request.prompt)
    for _ in range(params.max_tokens):
        token = next_token(context_of(tokens), completion_seed(params.seed, index))
        tokens.append(obeying(token, tokens[len(request.prompt) :]) if request.grammar else token)
        if tokens[-1] == EOS and (request.grammar or not params.ignore_eos):
            break
    return tokens[len(request.prompt) :]


def searched_alone(request):
    params, width = request.params, request.params.beam_width
    beams, ended = [(0.0, [])], []
    for length in range(1, params.max_tokens + 1):
        grown = [
            (total + logprob, [*tokens, token])
            for total, tokens in beams
            for token, logprob in ranked_tokens(context_of(request.prompt + tokens))
        ]
        grown.sort(reverse=True)
        over = [
            length == params.max_tokens or (tokens[-1] == EOS and not params.ignore_eos)
            for _, tokens in grown
        ]
        ended += [(grown[i][0] / length, grown[i][1]) for i in range(width) if over[i]]
        ended = sorted(ended, reverse=True)[:width]
        beams = [beam for beam, done in zip(grown, over, strict=True) if not done][:width]
        if not beams or (len(ended) == width and beams[0][0] / length <= ended[-1][0]):
            break
    return [tokens for _, tokens in ended[: params.n]]


def oracle(request):
    if request.params.beam_width:
        return searched_alone(request)
    return [sampled_alone(request, index) for index in range(request.params.n)]


def draw_arrival(rng):
    # Few stems and few tokens, so that prefixes are often shared.
    stem = [rng.randint(1, 2)] * rng.randint(0, 16)
    prompt = stem + rng.choices([1, 1, 2, 3], k=rng.randint(1, 8))
    params = SamplingParams(
        n=rng.choice([1, 1, 2, 3]),
        max_tokens=rng.randint(1, 12),
        seed=rng.randint(0, 2),
        ignore_eos=rng.random() < 0.5,
        **rng.choice(EXTRAS),
    )
    fields = {
        "tenant": rng.choice("abc"),
        "priority": rng.randint(0, 2),
        "cache_salt": rng.choice(["", "", "salt"]),
        "grammar": "" if params.beam_width else rng.choice(["", "", "", "fake"]),
    }
    aborts = rng.choice([None, None, (rng.randint(0, 10), rng.choice([None, 0, 1]))])
    return prompt, params, fields, rng.randint(0, 15), aborts


def draw_engine(rng):
    block_size = rng.choice([1, 2, 4, 8])
    return {
        "block_size": block_size,
        "num_blocks": -(-CONTEXT // block_size) + rng.choice([0, 0, 1, 4, 100]),
        "context": CONTEXT,
        "rows": rng.randint(3, 9),
        "budget": rng.choice([1, 7, 16, 200]),
        "depth": rng.randint(1, 4),
        "pipeline_parallel": rng.choice([1, 1, 1, 2, 3]),
        "policy": rng.choice(["fcfs", "sjf", "priority", "fair"]),
        "aging": rng.choice([0.0, 1.0]),
        "kv": rng.choice(["paged"] * 4 + ["contiguous", "contiguous-context"]),
        "batching": rng.choice(["continuous"] * 3 + ["static"]),
        "prefix_cache": rng.random() < 0.5,
        "chunked_prefill": rng.choice([True, True, False]),
    }


def draw_speculation(rng):
    # At these costs drafts pay for some batches and not for others, so steps of both kinds mix.
    cost = StepCost([1, 4, 16], [1.0, rng.choice([1.0, 2.0]), 6.0], 0.001)
    settings = {
        "pipeline_parallel": 1,
        "speculative": "ngram",
        "speculative_tokens": rng.randint(1, 7),
        "accuracy": rng.choice([0, 0.3, 0.7, 1]),
        "step_cost": rng.choice([None, cost]),
    }
    if rng.random() < 0.5:
        draft_cost = StepCost([1, 16], [0.02, 0.1], 0)
        settings |= {"speculative": "draft", "draft_model": "fake", "draft_cost": draft_cost}
    return settings


@pytest.fixture(autouse=True)
def even_short_sequences_are_displaced(monkeypatch):
    monkeypatch.setattr("engine_ref.core.fair_preemption.NEARLY_DONE", 1)


@pytest.mark.parametrize("speculates", [False, True], ids=["plain", "with random drafts"])
def test_output_equals_the_sequential_oracle(speculates):
    drafted = accepted = 0
    for seed in range(700):
        print("seed", seed)  # The last one shown is the one that failed.
        rng = random.Random(seed)
        work = [draw_arrival(rng) for _ in range(rng.choice([1, 2, 2, 3, 3, 4, 6, 12]))]
        options = draw_engine(rng) | (draw_speculation(rng) if speculates else {})
        stats = run_against_the_oracle(options, work, resets_at=rng.randint(0, 40))
        drafted += stats.spec_decode_num_draft_tokens
        accepted += stats.spec_decode_num_accepted_tokens
    assert (drafted - accepted > 1000 and accepted > 1000) == speculates


def run_against_the_oracle(options, work, resets_at):
    clock = FakeClock()
    engine, _ = fake_engine(clock=clock, **options)
    requests = [Request(i, item[0], item[1], **item[2]) for i, item in enumerate(work)]
    outputs = []
    for tick in range(26):
        clock.now = tick
        for request, (*_, arrives, aborts) in zip(requests, work, strict=True):
            if tick == arrives:
                engine.add(request)
            if aborts and tick == arrives + aborts[0]:
                engine.abort(request.id, aborts[1])
        if tick == resets_at:
            engine.reset_prefix_cache()
        outputs += engine.step()
        engine.check()
    outputs += drain(engine)

    streams = defaultdict(list)
    for output in outputs:
        streams[output.request_id, output.index].append(output)
    for request, (*_, aborts) in zip(requests, work, strict=True):
        for index, expected in enumerate(oracle(request)):
            aborted = aborts and (aborts[1] in (None, index) or request.params.beam_width)
            check_stream(request, streams[request.id, index], expected, aborted)
    assert engine.stats().blocks_used == engine.stats().running == engine.stats().waiting == 0
    return engine.stats()


def check_stream(request, stream, expected, aborted):
    tokens = [output.token for output in stream]
    assert tokens == (expected[: len(tokens)] if aborted else expected)
    ends = [output.finish_reason is not None for output in stream]
    assert ends == [position == len(expected) - 1 for position in range(len(stream))]
    if request.params.logprobs:
        context = context_of(request.prompt + tokens)
        lengths = range(len(request.prompt), len(context))
        assert [each.scores.logprob for each in stream] == [digest(context[:n]) for n in lengths]
    if stream and stream[0].index == 0 and request.params.scores_prompt:
        context = context_of(request.prompt)
        scored = [scores.logprob for scores in stream[0].prompt_scores]
        assert scored == [digest(context[:length]) for length in range(1, len(context))]
