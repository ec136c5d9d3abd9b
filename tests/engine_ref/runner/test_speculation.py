"""Speculation on real models gives the output of plain decoding."""

import pytest
import torch
from msgspec.structs import replace

from engine_ref import LLM
from engine_ref.core.params import SamplingParams
from engine_ref.errors import ConfigError
from tests.engine_ref.checkpoints import (
    engine_on,
    generate,
    generate_tokens,
    random_tokens,
    write_checkpoint,
)
from tests.engine_ref.runner.test_gpu import QWEN3_WIDTH, TUNED

LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 1}
# A bias towards a few tokens makes text that repeats, so that looked-up drafts are often right.
FEW = {"logit_bias": {5: 5, 6: 5, 7: 5}}
KINDS = [
    SamplingParams(temperature=0, **LONG),
    SamplingParams(temperature=0, logprobs=2, **FEW, **LONG),
    SamplingParams(temperature=1, n=2, **FEW, **LONG),
    SamplingParams(temperature=0.7, top_k=5, top_p=0.9, logprobs=0, **LONG),
    SamplingParams(frequency_penalty=0.2, repetition_penalty=1.1, **FEW, **LONG),
    SamplingParams(min_tokens=11, stop_token_ids=[5], **FEW, **LONG),
    SamplingParams(sample_logits=3, prompt_logprobs=1, **LONG),
    SamplingParams(beam_width=2, max_tokens=6),
]
PROMPTS = [random_tokens(35) + random_tokens(1 + index) for index in range(len(KINDS))]
TIGHT = {"block_size": 4, "kv_cache_bytes": 240 * 512, "max_model_len": 90}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, and a draft model that is the same but for some noise."""
    target, draft = (tmp_path_factory.mktemp(name) for name in ("target", "draft"))
    model = write_checkpoint(target, "qwen3", head_dim=16)
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.data.std() * torch.randn_like(parameter)
    model.save_pretrained(draft)
    return target, draft


def speculating(folders, method, depth=2, **settings):
    draft = {"draft_model": str(folders[1])} if method == "draft" else {}
    engine = engine_on(
        folders[0], speculative=method, **{"adaptive_drafts": False} | draft | settings
    )
    engine._depth = depth  # A CPU would not overlap, and then no position is ever in doubt.
    return engine


def outputs_of(engine):
    results = generate(engine, PROMPTS, KINDS)
    return [output for result in results for outputs in result for output in outputs]


@pytest.mark.parametrize("method", ["ngram", "draft"])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("settings", [{}, TIGHT], ids=["roomy", "preempting"])
def test_tokens_and_scores_are_those_of_plain_decoding(folders, method, depth, settings):
    plain = outputs_of(engine_on(folders[0], **settings))
    engine = speculating(folders, method, depth, **settings)
    for _ in range(2):  # The second time, from the prefix cache.
        outputs = outputs_of(engine)
        assert [(each.token, each.finish_reason) for each in outputs] == [
            (each.token, each.finish_reason) for each in plain
        ]
        for ours, theirs in zip(outputs, plain, strict=True):
            if theirs.scores:
                assert ours.scores.logprob == pytest.approx(theirs.scores.logprob, abs=1e-3)
                assert [draw[:2] for draw in ours.scores.draws] == [
                    draw[:2] for draw in theirs.scores.draws
                ]
    stats = engine.stats()
    assert 20 < stats.spec_decode_num_accepted_tokens < stats.spec_decode_num_draft_tokens
    assert stats.cached_tokens and bool(stats.preemptions) == bool(settings)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_model_that_drafts_for_itself_is_always_right_even_when_sampling(folders, depth):
    engine = speculating((folders[0], folders[0]), "draft", depth)
    for _ in range(2):
        generate(engine, PROMPTS[:3], SamplingParams(n=2, top_p=0.9, **LONG))
    stats = engine.stats()
    assert stats.spec_decode_num_accepted_tokens == stats.spec_decode_num_draft_tokens > 200


def test_the_prefix_cache_holds_no_rejected_draft(folders):
    """A reply is sent back as the next prompt, as in a chat."""
    engine, params = speculating(folders, "ngram", block_size=2), KINDS[2]
    [reply] = generate_tokens(engine, PROMPTS[:1], params)
    chat, scored = [PROMPTS[0] + reply], replace(KINDS[1], max_tokens=1)
    [[[cached]]], [[[fresh]]] = (
        generate(each, chat, scored) for each in (engine, engine_on(folders[0]))
    )
    assert cached.cached_tokens >= len(chat[0]) - 2
    assert cached.scores.logprob == pytest.approx(fresh.scores.logprob, abs=1e-4)


def test_fp8_weights_and_cache_speculate_too(folders):
    narrow = {"quantization": "fp8", "kv_cache_dtype": "fp8", "device": "cpu"}
    engine = speculating(folders, "draft", **narrow)
    expected = generate_tokens(engine_on(folders[0], **narrow), PROMPTS[:2], KINDS[:2])
    assert generate_tokens(engine, PROMPTS[:2], KINDS[:2]) == expected
    assert engine.stats().spec_decode_num_accepted_tokens


def test_timed_costs_change_no_token(folders):
    engine = speculating(folders, "draft", adaptive_drafts=True)
    expected = generate_tokens(engine_on(folders[0]), PROMPTS, KINDS)
    assert generate_tokens(engine, PROMPTS, KINDS) == expected


@pytest.mark.parametrize("length", [1, 1.3, 2.5, 5.5])
def test_the_accepted_length_can_be_pinned(folders, length):
    engine = speculating(folders, "ngram", accept_length=length)
    [tokens] = generate_tokens(engine, PROMPTS[:1], replace(KINDS[0], max_tokens=200))
    stats = engine.stats()
    mean = 1 + stats.spec_decode_num_accepted_tokens / stats.spec_decode_num_drafts
    assert len(tokens) == 200
    assert mean == pytest.approx(length, rel=0.03)
    assert stats.steps <= 200 / length + 3


def test_a_draft_model_with_another_vocabulary_is_refused(folders, tmp_path):
    write_checkpoint(tmp_path, "llama", vocab_size=100)
    with pytest.raises(ConfigError, match="vocabulary of 100 tokens and the model has 211"):
        speculating((folders[0], tmp_path), "draft")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculative": "draft"}, "needs a --draft-model"),
        ({"draft_model": "small"}, "needs --speculative draft"),
        ({"accept_length": 2}, "needs --speculative"),
        ({"speculative": "ngram", "accept_length": 0.5}, "accept_length"),
        ({"speculative": "ngram", "tensor_parallel": 2}, "one device only"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM("unread", **settings)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "limit"),
    [({}, 0.03), ({"quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.25)],
    ids=["bfloat16", "fp8"],
)
def test_the_tuned_kernels_verify_as_they_prefill(settings, limit, tmp_path):
    """The logprobs of speculated tokens are compared with those of the same text as a prompt."""
    write_checkpoint(tmp_path, "qwen3", **QWEN3_WIDTH)
    engine = speculating((tmp_path, tmp_path), "draft", **TUNED | settings)
    for count in (1, 3, 12):  # One and three take the fused kernel.
        prompts = [random_tokens(110 + 61 * index, vocab_size=8192) for index in range(count)]
        replies = [
            each[0] for each in generate(engine, prompts, SamplingParams(logprobs=0, **LONG))
        ]
        texts = [p + [each.token for each in r] for p, r in zip(prompts, replies, strict=True)]
        scored = generate(engine, texts, SamplingParams(prompt_logprobs=0, max_tokens=1))
        errors = [
            abs(output.scores.logprob - scores.logprob)
            for reply, [[whole]] in zip(replies, scored, strict=True)
            for output, scores in zip(reply, whole.prompt_scores[-len(reply) :], strict=True)
        ]
        print(f"{count} sequences: mean error {sum(errors) / len(errors):.4f}")
        assert sum(errors) / len(errors) < limit
    stats = engine.stats()
    assert stats.spec_decode_num_accepted_tokens > 0.6 * stats.spec_decode_num_draft_tokens


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_on_a_gpu_nothing_compiles_or_waits_and_every_step_is_a_graph(folders, method, monkeypatch):
    import triton

    engine, compiled = speculating(folders, method, dtype="bfloat16", attention="triton"), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **it: compiled.append(it["repr"])
    )
    monkeypatch.setattr(type(engine._executor), "forward", None)
    torch.cuda.set_sync_debug_mode("error")  # Waiting for a step's own event is still allowed.
    try:
        generate(engine, PROMPTS[:6], KINDS[:6])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
    assert engine.stats().spec_decode_num_accepted_tokens
