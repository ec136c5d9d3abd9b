import json
from collections import Counter

import pytest
import torch
import transformers
from msgspec.structs import replace
from scipy.stats import chisquare

from engine_ref.core.params import SamplingParams
from engine_ref.core.plan import Sampling
from engine_ref.kernels.batch import Draws
from engine_ref.kernels.plain import filter_logits
from engine_ref.runner.penalties import penalise
from tests.engine_ref.checkpoints import (
    engine_on,
    generate,
    generate_tokens,
    random_tokens,
    reference_logits,
    write_checkpoint,
)

PROMPT = random_tokens(30)
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    model = write_checkpoint(folder, "mistral", sliding_window=11)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    return model


@pytest.fixture(scope="module")
def engine(model, folder):
    return engine_on(folder, max_num_batched_tokens=20)


def assert_follows(counts, probabilities):
    """A chi-square test, with the rare tokens pooled."""
    expected = probabilities.double() / probabilities.double().sum() * counts.total()
    seen = torch.tensor([counts[token] for token in range(len(expected))])
    assert seen[expected == 0].sum() == 0
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    bins = [
        [*row[common].tolist(), *[row[rare].sum().item()] * bool(rare.any())]
        for row in (seen, expected)
    ]
    assert chisquare(*bins).pvalue > 1e-3


def test_a_seeded_request_does_not_depend_on_its_neighbours(engine):
    seeded = SamplingParams(seed=7, max_tokens=12, ignore_eos=True)
    [alone] = generate_tokens(engine, [PROMPT], seeded)
    others = [GREEDY, SamplingParams(top_k=3, logprobs=2), replace(seeded, seed=8)]
    *_, other_seed, crowded = generate_tokens(engine, [PROMPT] * 4, [*others, seeded])
    assert alone == crowded != other_seed


def test_filtered_draws_follow_the_model(engine, model):
    params = SamplingParams(n=16, temperature=0.7, top_k=8, max_tokens=1)
    results = generate(engine, [PROMPT[:3]] * 50, params)
    counts = Counter(completion[0].token for result in results for completion in result)
    logits = reference_logits(model, [PROMPT[:3]], 3)[0, 0]
    kept = logits.masked_fill(logits < logits.topk(8).values[-1], -torch.inf)
    assert_follows(counts, (kept / 0.7).softmax(0))


def test_filters_keep_the_tokens_that_transformers_keeps():
    logits = torch.randn(4, 300, generator=torch.manual_seed(0)) * 2
    cases = [
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.8}, [transformers.TopPLogitsWarper(0.8)]),
        ({"min_p": 0.05}, [transformers.MinPLogitsWarper(0.05)]),
        (
            {"top_k": 40, "top_p": 0.9},
            [transformers.TopKLogitsWarper(40), transformers.TopPLogitsWarper(0.9)],
        ),
    ]
    params = [SamplingParams(temperature=1.5, **settings) for settings, _ in cases]
    names = ("temperature", "top_k", "top_p", "min_p")
    settings = [torch.tensor([getattr(each, name) for each in params]) for name in names]
    shaped = filter_logits(logits, Draws(None, None, None, *settings))
    for row, (_, warpers) in enumerate(cases):
        expected = transformers.LogitsProcessorList(warpers)(None, logits[row : row + 1] / 1.5)
        assert torch.equal(shaped[row].isfinite(), expected[0].isfinite())


def test_repetition_penalty_gives_transformers_tokens(engine, model):
    options = {"max_new_tokens": 40, "repetition_penalty": 1.7, "eos_token_id": None}
    expected = model.generate(torch.tensor([PROMPT]), **options)[0, 30:].tolist()
    params = replace(GREEDY, max_tokens=40)
    penalised = replace(params, repetition_penalty=1.7)
    ours, plain = generate_tokens(engine, [PROMPT] * 2, [penalised, params])
    assert ours == expected != plain
    # From the prefix cache, and in rows that other prompts have used since.
    generate_tokens(engine, [PROMPT[::-1]] * 4, replace(params, max_tokens=1, repetition_penalty=2))
    [forks] = generate(engine, [PROMPT], replace(penalised, n=2))
    assert [[output.token for output in fork] for fork in forks] == [expected] * 2


def test_presence_and_frequency_count_only_generated_tokens():
    params = SamplingParams(presence_penalty=0.5, frequency_penalty=0.25)
    history = torch.tensor(
        [[0, 1, 1, 2, 3]]
    )  # A prompt of one token, and a stale entry at the end.
    samplings = [Sampling(params, 0, 1, frozenset(), None)]
    shaped = penalise(torch.zeros(1, 4), samplings, [4], torch.tensor([4]), history)
    assert shaped[0].tolist() == [0, -1, -0.75, 0]


@pytest.mark.parametrize("stop_id", [2, 9, 50])
def test_every_stop_id_is_honoured_but_not_before_min_tokens(stop_id, engine):
    eager = SamplingParams(temperature=0, logit_bias={stop_id: 100}, stop_token_ids=[50])
    [[at_once]], [[*before, last]] = generate(
        engine, [PROMPT] * 2, [eager, replace(eager, min_tokens=4)]
    )
    assert (at_once.token, at_once.finish_reason) == (stop_id, "stop")
    assert (len(before), last.token, last.finish_reason) == (4, stop_id, "stop")


def test_ignore_eos_goes_on(engine):
    assert generate_tokens(engine, [PROMPT], replace(GREEDY, logit_bias={2: 100})) == [[2] * 12]


def test_logprobs_of_prompt_and_output_match_transformers(engine, model):
    generate(engine, [PROMPT], GREEDY)  # A cached prompt has to be scored all the same.
    params = SamplingParams(temperature=2, top_k=9, max_tokens=5, logprobs=3, prompt_logprobs=3)
    [[outputs]] = generate(engine, [PROMPT], replace(params, ignore_eos=True))
    tokens = PROMPT + [output.token for output in outputs]
    expected = reference_logits(model, [tokens[:-1]], 1)[0].log_softmax(-1)
    scores = outputs[0].prompt_scores + [output.scores for output in outputs]
    for each, token, logprobs in zip(scores, tokens[1:], expected, strict=True):
        assert each.logprob == pytest.approx(logprobs[token].item(), abs=1e-4)
        assert [pair[0] for pair in each.top] == logprobs.topk(3).indices.tolist()


def test_sampled_logits_follow_the_whole_distribution(engine, model):
    params = SamplingParams(
        temperature=0.5,
        top_k=2,
        seed=1,
        max_tokens=1,
        sample_logits=4000,
        sample_prompt_logits=True,
    )
    [[[output]]] = generate(engine, [PROMPT[:3]], params)
    expected = reference_logits(model, [PROMPT[:3]], 1)[0].log_softmax(-1)
    for scores, logprobs in zip([*output.prompt_scores, output.scores], expected, strict=True):
        counts = Counter({token: count for token, count, _ in scores.draws})
        assert counts.total() == 4000
        assert_follows(counts, logprobs.exp())
        reported = [logprob for *_, logprob in scores.draws]
        assert reported == pytest.approx(logprobs[list(counts)].tolist(), abs=1e-4)


def test_experts_touched_are_counted(tmp_path):
    write_checkpoint(tmp_path, "mixtral", num_experts_per_tok=2, num_local_experts=6)
    engine = engine_on(tmp_path)
    generate(engine, [PROMPT[:1]], GREEDY)
    stats = engine.stats()
    assert (stats.moe_layers_sum, stats.experts_touched_sum) == (12 * 2, 12 * 2 * 2)
