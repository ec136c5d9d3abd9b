"""Defines a checkpoint's config with one spelling for every model family."""

from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict

Json = dict[str, Any]
Size = Annotated[int, Meta(ge=0, le=2**40)]  # 0: the config does not say, or has none.
Count = Annotated[int, Meta(ge=0, le=4096)]

STRETCHING_ROPES = ("yarn", "linear", "dynamic")


class Rope(Struct, frozen=True, kw_only=True):
    rope_type: str = "default"
    rope_theta: float = 10_000.0
    factor: Annotated[float, Meta(gt=0, le=2**20)] = 1.0
    original_max_position_embeddings: Size = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    truncate: bool = True


class Config(Struct, frozen=True, kw_only=True):
    """The language model's config. Most names are config.json's; config_keys.py has synonyms."""

    model_type: str = ""
    architectures: tuple[str, ...] = ()
    dtype: str | None = None
    quantization_config: Json | None = None
    eos_token_ids: tuple[int, ...] = ()  # With those of generation_config.json.
    vocab_size: Size = 0
    hidden_size: Size = 0
    num_hidden_layers: Count = 0
    tie_word_embeddings: bool = False
    rms_norm_eps: float = 1e-6
    hidden_size_per_layer_input: Size = 0
    vocab_size_per_layer_input: Size = 0
    word_embed_proj_dim: Size = 0

    max_position_embeddings: Size = 0
    learned_positions: bool = False
    rope: Rope = Rope()
    context_is_scaled: bool = False  # max_position_embeddings already includes rope's factor.

    layer_types: tuple[str, ...] = ()
    hybrid_layer_pattern: tuple[int, ...] = ()
    attn_layer_indices: tuple[int, ...] | None = None
    attn_layer_period: Count = 0
    attn_layer_offset: Count = 0
    full_attention_interval: Count = 0
    sliding_window: Size = 0
    use_sliding_window: bool = True
    sliding_window_pattern: Count | str = 0
    max_window_layers: Count = 0
    per_layer_config: dict[int, Json] = field(default_factory=dict)
    per_kind_config: dict[str, Json] = field(default_factory=dict)

    num_attention_heads: Size = 0
    num_key_value_heads: Size = 0
    multi_query: bool = False
    new_decoder_architecture: bool = False
    head_dim: Size = 0
    v_head_dim: Size = 0
    attention_bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    attn_output_gate: bool = False
    head_gate: bool = False  # One gate for each head, and not for each value.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    q_lora_rank: Size = 0
    kv_lora_rank: Size = 0
    qk_nope_head_dim: Size = 0
    qk_rope_head_dim: Size = 0
    index_head_dim: Size = 0
    index_n_heads: Size = 0
    index_topk: Size = 0
    indexer_types: tuple[str, ...] = ()

    state_size: Size = 0
    state_dtype: str | None = None
    conv_kernel: Size = 0
    expand: float = 2
    n_groups: Size = 0
    mamba_d_ssm: Size = 0
    mamba_num_heads: Size = 0
    mamba_head_dim: Size | str = 0
    time_step_rank: Size | str = 0
    linear_num_key_heads: Size = 0
    linear_num_value_heads: Size = 0
    linear_key_head_dim: Size = 0
    linear_value_head_dim: Size = 0

    has_mlp: bool = True
    intermediate_size: Size = 0
    dense_intermediate_size: Size = 0
    hidden_act: str = "silu"
    gated_mlp: bool = False  # Even though its activation does not imply a gate.
    mlp_bias: bool = False
    width_includes_gate: bool = False
    use_double_wide_mlp: bool = False
    block_auto_adjust_ff_dim: bool = False

    num_experts: Size = 0
    num_experts_per_tok: Size = 0
    moe_intermediate_size: Size = 0
    moe_latent_size: Size = 0
    n_shared_experts: Size = 0
    shared_expert_intermediate_size: Size = 0
    enable_moe_block: bool | None = None  # True: the experts lie beside a dense MLP.
    mlp_layer_types: tuple[str, ...] = ()
    moe_layer_freq: Count | tuple[int, ...] = 1
    moe_layers: tuple[int, ...] | None = None
    mlp_only_layers: tuple[int, ...] = ()
    first_k_dense_replace: Count = 0
    decoder_sparse_step: Count = 1
    expert_layer_offset: Count | None = None

    other_towers: bool = False  # The checkpoint also has an encoder of pictures or sound.
    unread: tuple[str, ...] = ()  # The file's other keys that have a value.
    fault: str | None = None  # Why only the BASICS were read.

    @property
    def context(self) -> int | None:
        """The context length after rope scaling. A config may state it before or after scaling."""
        stated, rope = self.max_position_embeddings, self.rope
        if rope.rope_type not in STRETCHING_ROPES or self.context_is_scaled:
            return stated or None
        trained = rope.original_max_position_embeddings or stated
        return max(stated, int(trained * rope.factor)) or None

    def of_layer(self, index: int, kind: str) -> Self:
        changes = self.per_kind_config.get(kind, {}) | self.per_layer_config.get(index, {})
        if not changes:
            return self
        return msgspec.convert(asdict(self) | changes, type(self), strict=False)
