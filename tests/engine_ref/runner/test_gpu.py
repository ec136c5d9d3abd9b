"""The tuned path at a real model's width: graphs, overlap, early launch and every fusion."""

import copy

import numpy as np
import pytest
import torch

from engine_ref.core.params import SamplingParams
from engine_ref.errors import ConfigError
from engine_ref.runner.transfer import upload
from tests.engine_ref.checkpoints import (
    engine_on,
    forced_logits,
    generate,
    generate_tokens,
    random_tokens,
    reference_logits,
    write_checkpoint,
)

pytestmark = pytest.mark.gpu

QWEN3_WIDTH = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 1024,
}
TUNED = {"dtype": "bfloat16", "max_num_batched_tokens": 512, "attention": "triton"}
SWITCHES = ["graphs", "overlap", "early_launch"]
FUSIONS = [
    "fuse_norm",
    "fuse_rope",
    "fuse_activation",
    "fuse_matvec",
    "fuse_sampler",
    "small_matmul",
    "pipelined_prefill",
    "fp8_decode",
    "trim_last_layer",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return write_checkpoint(folder, "qwen3", **QWEN3_WIDTH).cuda()


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "float16"},
        dict.fromkeys(FUSIONS, False),
        {"attention": "flash"},
        {"attention": "auto"},
    ],
    ids=["bfloat16", "float16", "unfused", "flash", "auto"],
)
def test_logits_are_as_close_to_float32_as_transformers_own(settings, model, folder):
    try:
        engine = engine_on(folder, **TUNED | settings)
    except ConfigError as error:
        if "FlashAttention does not import" not in str(error):
            raise
        pytest.skip("needs FlashAttention")
    narrow = copy.deepcopy(model).to(getattr(torch, engine.info["dtype"]))
    for count in (1, 5):
        sequences = random_tokens(count, 330, vocab_size=8192)
        exact = reference_logits(model, sequences, 300)
        ours = relative_error(forced_logits(engine, sequences, 300, 100), exact)
        theirs = relative_error(reference_logits(narrow, sequences, 300), exact)
        print(f"{engine.info}, {count} sequences: error {ours:.5f}, transformers' {theirs:.5f}")
        assert ours <= 2 * theirs


@pytest.mark.parametrize("settings", [{}, {"dtype": "float16"}, dict.fromkeys(FUSIONS, False)])
def test_fp8_logits_are_as_close_to_float32_as_the_twins(settings, model, folder):
    """Rounding to FP8 is chaotic, so the two cannot agree: they can only be equally wrong."""
    narrow = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    engine = engine_on(folder, **TUNED | narrow | settings)
    twin = engine_on(folder, device="cpu", max_num_batched_tokens=512, **narrow)
    for count in (1, 5):
        sequences = random_tokens(count, 310, vocab_size=8192)
        exact = reference_logits(model, sequences, 300)
        ours, twins = (
            relative_error(forced_logits(each, sequences, 300, 100), exact)
            for each in (engine, twin)
        )
        print(f"{engine.info}, {count} sequences: error {ours:.5f}, the twin's {twins:.5f}")
        assert ours <= 1.15 * twins


@pytest.mark.parametrize("pipelined", [True, False])
def test_experts_are_as_close_to_float32_as_transformers_own(pipelined, tmp_path):
    """Every token takes every expert, so that rounding cannot change a route."""
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
    shapes = QWEN3_WIDTH | experts | {"num_key_value_heads": 2}
    model = write_checkpoint(tmp_path, "qwen3_moe", **shapes).cuda()
    engine = engine_on(tmp_path, **TUNED, pipelined_experts=pipelined)
    sequences = random_tokens(5, 330, vocab_size=8192)
    exact = reference_logits(model, sequences, 300)
    ours = relative_error(forced_logits(engine, sequences, 300, 100), exact)
    assert ours <= 2 * relative_error(reference_logits(model.bfloat16(), sequences, 300), exact)


def test_reading_a_prefix_once_changes_no_token(model, folder):
    prefix = random_tokens(900, vocab_size=8192)
    prompts = [prefix + random_tokens(3 + index, vocab_size=8192) for index in range(16)]
    params, runs = SamplingParams(seed=1, max_tokens=20, ignore_eos=True), []
    for together in (True, False):
        engine = engine_on(folder, **TUNED | {"dtype": "float32"}, shared_prefix_attention=together)
        runs.append(generate_tokens(engine, prompts, params))
    assert runs[0] == runs[1]


def test_graphs_and_overlap_give_the_eager_paths_output(model, folder):
    """In float32, with a pool small enough to preempt, and with forks that copy blocks."""
    pool = {"dtype": "float32", "kv_cache_bytes": 1500 * 6 * 2 * 1024 * 4}
    prompts = [random_tokens(20 + 23 * index, vocab_size=8192) for index in range(12)]
    params = SamplingParams(n=2, seed=1, max_tokens=60, ignore_eos=True, logprobs=0)
    runs = []
    for switches in ({}, dict.fromkeys(SWITCHES, False)):
        engine = engine_on(folder, **TUNED | pool | switches)
        results = generate(engine, prompts, params)
        runs.append([output for result in results for outputs in result for output in outputs])
        assert engine.stats().preemptions and engine.stats().block_copies
    tuned, eager = runs
    assert [output.token for output in tuned] == [output.token for output in eager]
    logprobs = [[output.scores.logprob for output in run] for run in runs]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_a_buffer_may_be_rewritten_while_its_upload_is_pending():
    buffer, uploads = np.zeros(1024, np.int32), []
    torch.cuda._sleep(10**8)  # Cycles. Every copy queues behind this.
    for value in range(8):
        buffer[:] = value
        uploads.append(upload(buffer, torch.device("cuda")))
    assert [each.unique().tolist() for each in uploads] == [[value] for value in range(8)]


def test_nothing_compiles_once_the_engine_is_ready(model, folder, monkeypatch):
    import triton

    engine, compiled = engine_on(folder, **TUNED), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **it: compiled.append(it["repr"])
    )
    kinds = [{}, {"top_p": 0.5}, {"prompt_logprobs": 2}, {"beam_width": 3}, {"n": 4}]
    prompts = [random_tokens(1 + 97 * index, vocab_size=8192) for index in range(10)]
    params = [SamplingParams(max_tokens=3 + 2 * index, **kinds[index % 5]) for index in range(10)]
    generate(engine, prompts, params)
    assert compiled == []
