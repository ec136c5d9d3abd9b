"""Lists the config.json of each `synthetic:` model, copied in shape from a real model."""

from typing import Any

COMMON: dict[str, Any] = {
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
LLAMA = COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rope_theta": 1e4}
MISTRAL = LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
QWEN3 = COMMON | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
QWEN3_MOE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "norm_topk_prob": True,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _dense(
    family: dict[str, Any],
    layers: int,
    hidden: int,
    heads: tuple[int, int],
    intermediate: int,
    vocabulary: int,
    **other: object,
) -> dict[str, Any]:
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "intermediate_size": intermediate,
        "vocab_size": vocabulary,
    }
    return family | sizes | other


def _experts(count: int, per_token: int, size: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": size}


SHAPES = {
    "tiny": _dense(LLAMA, 2, 128, (4, 2), 256, 4096, head_dim=32, max_position_embeddings=32768),
    "tiny-moe": _dense(QWEN3_MOE, 2, 128, (4, 2), 256, 4096, head_dim=32, **_experts(8, 2, 64)),
    "qwen3-0.6b": _dense(QWEN3, 28, 1024, (16, 8), 3072, 151936, tie_word_embeddings=True),
    "qwen3-8b": _dense(QWEN3, 36, 4096, (32, 8), 12288, 151936),
    "qwen3-30b-a3b": _dense(QWEN3_MOE, 48, 2048, (32, 4), 6144, 151936, **_experts(128, 8, 768)),
    "mistral-7b": _dense(
        MISTRAL, 32, 4096, (32, 8), 14336, 32000, max_position_embeddings=32768, sliding_window=4096
    ),
    "llama-3.1-8b": _dense(LLAMA, 32, 4096, (32, 8), 14336, 128256)
    | {"max_position_embeddings": 131072, "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
    "openllama-7b": _dense(
        LLAMA, 32, 4096, (32, 32), 11008, 32000, max_position_embeddings=2048, rms_norm_eps=1e-6
    ),
}
