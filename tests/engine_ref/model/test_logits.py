"""Logits, never text: a position that is off by one still reads well."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_ref.errors import ConfigError, ModelError
from engine_ref.kernels.ops import Ops
from tests.engine_ref.checkpoints import (
    engine_on,
    forced_logits,
    random_tokens,
    reference_logits,
    write_checkpoint,
)

ORIGINAL = {"rope_theta": 1e4, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"sliding_window": 11, "use_sliding_window": True}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 6}
CHECKPOINTS = {
    "llama": ("llama", {}),
    "llama, tied and biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "llama, in shards": ("llama", {"shard_size": "60KB"}),
    "llama3 rope": ("llama", {"rope_parameters": ORIGINAL | LLAMA3}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral, sliding": ("mistral", {"sliding_window": 11}),
    "qwen2": ("qwen2", {}),
    "qwen2, one layer sliding": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "yarn rope": ("qwen3", {"rope_parameters": ORIGINAL | {"rope_type": "yarn", "factor": 8.0}}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 48, "norm_topk_prob": True}),
    "qwen3_moe, one layer dense": (
        "qwen3_moe",
        EXPERTS | {"moe_intermediate_size": 48, "mlp_only_layers": [0]},
    ),
}
# Each float32 shape costs a GPU some seconds of compiling, and these cover every kernel's paths.
ON_GPU = ["mistral, sliding", "mixtral", "qwen3_moe"]


def assert_matches(model, folder, device="cpu"):
    engine = engine_on(folder, device=device)
    for count in (1, 3):
        sequences = random_tokens(count, 50)
        actual = forced_logits(engine, sequences, prompt_len=41, chunk_size=18)
        expected = reference_logits(model, sequences, prompt_len=41)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in CHECKPOINTS]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ON_GPU],
)
def test_logits_match_transformers(name, device, tmp_path):
    model_type, settings = CHECKPOINTS[name]
    assert_matches(write_checkpoint(tmp_path, model_type, **settings), tmp_path, device)


@pytest.mark.parametrize(("trims", "last_mlp_tokens"), [(True, 3), (False, 3 * 41)])
def test_the_last_mlp_runs_only_on_sampled_tokens(trims, last_mlp_tokens, tmp_path, monkeypatch):
    model, sequences = write_checkpoint(tmp_path, "llama"), random_tokens(3, 41)
    engine, sizes = engine_on(tmp_path, device="cpu", trim_last_layer=trims), []

    def counted(ops, hidden, *others, own=Ops.norm_mlp):
        sizes.append(len(hidden))
        return own(ops, hidden, *others)

    monkeypatch.setattr(Ops, "norm_mlp", counted)
    actual = forced_logits(engine, sequences, prompt_len=41, chunk_size=41)
    assert sizes == [3 * 41, last_mlp_tokens]
    expected = reference_logits(model, sequences, prompt_len=41)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_rope_keys_from_before_transformers_5_are_read(tmp_path):
    rope = ORIGINAL | LLAMA3 | {"rope_theta": 500.0}
    model = write_checkpoint(tmp_path, "llama", rope_parameters=dict(rope))
    edit_config(
        tmp_path, rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope
    )
    assert_matches(model, tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "does not run GPT2LMHeadModel"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope' is not implemented"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised weights"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"hidden_size": "big"}, "bad value"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \[96, 64\]"),
    ],
)
def test_what_would_give_wrong_numbers_is_refused(changes, message, tmp_path):
    write_checkpoint(tmp_path, "llama")
    edit_config(tmp_path, **changes)
    with pytest.raises(ModelError, match=message):
        engine_on(tmp_path, device="cpu")


def test_a_missing_tensor_or_a_cut_file_is_named(tmp_path):
    write_checkpoint(tmp_path, "llama")
    path = tmp_path / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items() if "head" not in name}
    save_file(tensors, path)
    with pytest.raises(ModelError, match=r"lacks lm_head\.weight"):
        engine_on(tmp_path, device="cpu")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"Cannot read .*model\.safetensors"):
        engine_on(tmp_path, device="cpu")


def test_the_context_never_exceeds_the_model_or_the_pool(tmp_path):
    write_checkpoint(tmp_path, "llama")
    pool = {"device": "cpu", "kv_cache_bytes": 64 * 512}  # 512 bytes a token.
    assert engine_on(tmp_path, **pool).limits.max_model_len == 64
    with pytest.raises(ConfigError, match="holds 64 tokens"):
        engine_on(tmp_path, max_model_len=100, **pool)
    with pytest.raises(ConfigError, match="exceeds the model's 256"):
        engine_on(tmp_path, max_model_len=300, device="cpu")
