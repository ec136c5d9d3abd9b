"""Lists the synonyms among config.json's keys, and the defaults of each model family."""

import re
from typing import Any

# For a field of `Config`, the other keys that mean it. The first that has a value counts.
SYNONYMS = {
    "dtype": "torch_dtype",
    "quantization_config": "compression_config quantization",
    "vocab_size": "padded_vocab_size",
    "hidden_size": "n_embd n_embed d_model",
    "num_hidden_layers": "n_layer n_layers num_layers",
    "max_position_embeddings": "n_positions max_seq_len seq_length model_max_length",
    "hidden_act": "hidden_activation activation_function activation mlp_hidden_act",
    "intermediate_size": "n_inner ffn_dim ffn_hidden_size dff block_ff_dim",
    "tie_word_embeddings": "tie_embedding",
    "rope": "rope_scaling rope_parameters",
    "num_attention_heads": "n_head n_heads num_heads attention_heads",
    "num_key_value_heads": "num_kv_heads n_kv_heads kv_n_heads n_head_kv multi_query_group_num "
    "num_attention_groups",
    "head_dim": "attention_head_dim kv_channels",
    "head_gate": "use_attention_gate use_head_wise_attn_gate",
    "layer_types": "layers_block_type attention_layers hybrid_override_pattern",
    "sliding_window": "sliding_window_size attention_chunk_size window_size",
    "sliding_window_pattern": "_sliding_window_pattern global_attn_every_n_layers "
    "global_attention_every_n_layers",
    "attn_layer_indices": "full_attn_idxs",
    "global_num_key_value_heads": "num_global_key_value_heads",
    "num_experts": "num_local_experts n_routed_experts moe_num_experts",
    "num_experts_per_tok": "num_experts_per_token experts_per_token top_k_experts moe_topk "
    "moe_top_k moe_k",
    "moe_intermediate_size": "expert_intermediate_size",
    "n_shared_experts": "num_shared_experts moe_num_shared_experts num_shared_expert",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size share_expert_dim "
    "shared_intermediate_size shared_experts_intermediate_size",
    "dense_intermediate_size": "intermediate_size_mlp first_dense_intermediate_size",
    "first_k_dense_replace": "num_dense_layers num_dense_blocks moe_layer_start_index",
    "decoder_sparse_step": "interleave_moe_layer_step moe_layer_interval expert_layer_period",
    "state_size": "ssm_state_size mamba_d_state",
    "state_dtype": "mamba_ssm_dtype mamba_ssm_cache_dtype",
    "conv_kernel": "mamba_d_conv linear_conv_kernel_dim short_conv_kernel_size conv_L_cache",
    "expand": "mamba_expand",
    "n_groups": "mamba_n_groups",
    "mamba_num_heads": "mamba_n_heads",
    "mamba_head_dim": "mamba_d_head",
    "time_step_rank": "mamba_dt_rank",
    "linear_num_key_heads": "linear_num_heads",
    "linear_num_value_heads": "linear_num_heads",
    "linear_key_head_dim": "linear_head_dim",
    "linear_value_head_dim": "linear_head_dim",
}

_GEMMA = {"tie_word_embeddings": True, "gated_mlp": True, "head_dim": 256}
_MAMBA = {"layer_types": ["mamba"], "has_mlp": False}
_QWEN = {"use_sliding_window": False, "max_window_layers": 28}
_QWEN3 = {"use_sliding_window": False, "qk_norm": True}
# By model_type: what transformers' code does for the family, and its config need not say.
FAMILIES: dict[str, dict[str, Any]] = {
    "afmoe|beam|minicpm5_moe": {"attn_output_gate": True},
    "bitnet|modernbert-decoder": {"gated_mlp": True},
    "bloom|mpt|falcon": {"tie_word_embeddings": True, "hidden_act": "gelu"},
    "cohere2?(_moe)?|starcoder2|lfm2(_moe)?|smollm3|minicpm3?|ernie4_5(_moe)?|xglm|jetmoe": {
        "tie_word_embeddings": True
    },
    "cohere2|olmo3|exaone4": {"sliding_window_pattern": 4},
    "ctrl|ergo": {"hidden_act": "relu"},
    "falcon_h1": {"layer_types": ["attention_and_mamba"]},
    "(vault)?gemma.*": _GEMMA,
    "gemma2|gpt_oss": {"sliding_window_pattern": 2},
    "gemma3(_text)?": {"sliding_window_pattern": 6, "context_is_scaled": True},
    "gpt2|gpt_bigcode|gpt_neo|opt|biogpt": {"tie_word_embeddings": True, "learned_positions": True},
    "jetmoe": {"attention_experts": True},
    "llama": {"use_sliding_window": False},
    "llama4(_text)?": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "(falcon_)?mamba": _MAMBA | {"tie_word_embeddings": True},
    "longcat_flash": {"sublayers": 2},
    "mamba2": _MAMBA,
    "mimo_v2_flash": {"swa_num_key_value_heads": 8},
    "mistral": {"sliding_window": 4096},
    "qwen|moshi": {"width_includes_gate": True},
    "qwen2.*": _QWEN | {"qkv_bias": True},
    "qwen3": _QWEN | _QWEN3 | {"head_dim": 128},
    "qwen3_.*": _QWEN3,
    "qwen3_(next|5.*)": {"attn_output_gate": True, "full_attention_interval": 4},
}
# A nested config is saved without the sizes that its class has by default.
NESTED_SIZES: dict[str, dict[str, int]] = {
    "gemma3_text": {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131_072,
    },
    "llama": {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
}

# A key that we do not read, with one of these in its name, changes the cache or the weights...
CACHE_WORDS = re.compile(
    r"kv|key_value|window|mamba|ssm|linear|lru|recurren|compress|sparse_att|index_|indexer|"
    r"cross_att|encoder_layers|is_encoder$|type_vocab|hybrid|layer_type|block_type|attn_type|_cycles|loop|"
    r"ut_steps|attention_hidden|heads|cla_|attention_other|number_of_conv|layer_group|"
    r"mb_per_layer|qk_dim|(attn|attention)_(config|cfg)"
)
WEIGHT_WORDS = re.compile(r"expert|moe|ffn|intermediate|_rank|altup|ngram|embed_proj|^hc_|_gate$")
# ...unless it is one of these, which only scale, route, train or draft.
HARMLESS_WORDS = re.compile(
    r"scal|norm|bias|loss|dropout|multiplier|limit|_act|_fn$|kernels|chunk_size|mtp|nextn|rout|"
    r"init|_(min|max|floor)$|_group$|overlap|fp32|strategy|rope|eigval|sigmoid|backend|use_moe|"
    r"index_(topk_|skip|share)|_token_(id|index)|moe_every|moe_layer_end|safe_gate|prefix_dense|"
    r"aux|capacity|moe_gate$|moe_mode|use_mlp|mlp_intermediate|clip_qkv|jitter|mixed_mlp"
)


def family_defaults(model_type: str) -> dict[str, Any]:
    matching = (given for pattern, given in FAMILIES.items() if re.fullmatch(pattern, model_type))
    return {key: value for given in matching for key, value in given.items()}
