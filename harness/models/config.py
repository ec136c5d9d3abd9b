"""Reads a config.json of any model family into a `Config`, which has one spelling for all."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from harness.models.config_keys import NESTED_SIZES, SYNONYMS, family_defaults
from tokendyno_errors import CheckpointError

Json = dict[str, Any]
Size = Annotated[int, Meta(ge=0, le=2**40)]  # 0: the config does not say, or has none.
Count = Annotated[int, Meta(ge=0, le=4096)]

STRETCHING_ROPES = ("yarn", "linear", "dynamic")
BAD_VALUE = (TypeError, ValueError, AttributeError, KeyError, ArithmeticError)
# What it takes to start an engine on the model.
BASICS = (
    "model_type",
    "architectures",
    "dtype",
    "quantization_config",
    "eos_token_ids",
    "vocab_size",
    "max_position_embeddings",
)
NESTS = ("text_config", "llm_config", "language_config", "thinker_config")
SECTIONS = ("attn_config", "ffn_config")  # Their keys are read as the config's own.
ATTENTION_TYPES = ("multihead_attention", "multiquery_attention", "grouped_query_attention")
TOWERS = ("vision_config", "audio_config", "thinker_config")
OUTER_KEYS = (
    "architectures",
    "dtype",
    "torch_dtype",
    "tie_word_embeddings",
    "quantization_config",
    "eos_token_id",
)
PER_LAYER_SIZES = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
# These hold one number for the model, even where a config repeats it for each layer.
REPEATED_SIZES = ("num_experts_per_tok", "moe_intermediate_size", "n_shared_experts")
KIND_PREFIXES = {"swa_": "sliding", "global_": "full"}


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


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.exists():
        raise CheckpointError(f"{folder} is not a model's folder: it has no config.json.")
    generation = folder / "generation_config.json"
    return parse_config(read_json(path), path, read_json(generation) if generation.exists() else {})


def parse_config(raw: Json, source: Path, generation: Json | None = None) -> Config:
    try:
        fields = _one_spelling(_flattened(_language_model(raw)))
        fields["other_towers"] = any(map(raw.get, TOWERS))
        fields["eos_token_ids"] = sorted({*_end_ids(fields), *_end_ids(generation or {})})
        basics = msgspec.convert(
            {key: fields[key] for key in BASICS if key in fields}, Config, strict=False
        )
    except BAD_VALUE as error:
        raise CheckpointError(f"{source} holds a bad value: {error}.") from None
    try:
        return msgspec.convert(_structure(fields), Config, strict=False)
    except BAD_VALUE as error:  # An engine may still run it, so this only leaves it unsized.
        return replace(
            basics, fault=f"tokendyno does not understand a value in its config: {error}"
        )


def read_json(path: Path) -> Json:
    try:
        raw = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(raw, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return raw


def _language_model(raw: Json) -> Json:
    inner = next((raw[key] for key in NESTS if raw.get(key)), None)
    if inner is None:
        return raw
    outer = {key: raw[key] for key in OUTER_KEYS if raw.get(key) is not None}
    stated = {key: value for key, value in inner.items() if value is not None or key not in outer}
    return _language_model(NESTED_SIZES.get(inner.get("model_type"), {}) | outer | stated)


def _flattened(raw: Json) -> Json:
    sections = {name: raw[name] for name in SECTIONS if isinstance(raw.get(name), dict)}
    flat = {key: value for section in sections.values() for key, value in section.items()}
    if flat.get("attn_type") in ATTENTION_TYPES:
        flat["multi_query"] = flat.pop("attn_type") == "multiquery_attention"
    if flat.get("sliding_window_size") == -1:
        del flat["sliding_window_size"]
    return flat | {key: value for key, value in raw.items() if key not in sections}


def _one_spelling(raw: Json) -> Json:
    model_type = raw.get("model_type") or _type_of_class(raw.get("architectures"))
    fields: Json = family_defaults(model_type) | raw | {"model_type": model_type}
    for name, others in SYNONYMS.items():
        if given := [raw[key] for key in (name, *others.split()) if raw.get(key) is not None]:
            fields[name] = given[0]
    if isinstance(method := fields.get("quantization_config"), str):
        fields["quantization_config"] = {"quant_method": method}
    return {key: value for key, value in fields.items() if value is not None}


def _structure(fields: Json) -> Json:
    fields = fields | _linear_attention(fields.get("linear_attn_config"))
    if fields.get("use_cla") is False:  # No layer shares a cache, whatever the factor says.
        fields.pop("cla_share_factor", None)
    if "sublayers" in fields and "num_layers" in fields:  # Each has a cache of its own.
        fields["num_hidden_layers"] = fields["sublayers"] * fields["num_layers"]
    if isinstance(kinds := fields.get("layer_types"), str):
        fields["layer_types"] = list(kinds)
    if marks := fields.pop("attn_type_list", None):
        fields["layer_types"] = ["full_attention" if mark else "lightning" for mark in marks]
    fields.setdefault("num_hidden_layers", len(fields.get("layer_types", ())))
    fields["rope"] = _rope(fields.get("rope") or {}, fields.get("rope_theta"))
    _gather_differences(fields)
    known = {*Config.__struct_fields__, *" ".join(SYNONYMS.values()).split()}
    unread = [key for key, value in fields.items() if value and key not in known]
    return fields | {"unread": unread, "fault": None}


def _end_ids(raw: Json) -> list[int]:
    ids = raw.get("eos_token_id")
    return [each for each in (ids if isinstance(ids, list) else [ids]) if each is not None]


def _type_of_class(architectures: list[str] | None) -> str:
    """Derive a model_type from a class name, such as qwen3_moe from Qwen3MoeForCausalLM."""
    name = (architectures or [""])[0].partition("For")[0]
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower()


def _rope(given: Json, theta: object) -> Json:
    stated = {"rope_theta": theta, "rope_type": given.get("type")} | given
    if isinstance(stated["rope_theta"], list):  # One for each layer, which changes no size.
        del stated["rope_theta"]
    return {key: value for key, value in stated.items() if value is not None}


def _linear_attention(given: Json | None) -> Json:
    if not given:
        return {}
    return {
        "linear_attn_config": None,
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), given["num_heads"]),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), given["head_dim"]),
        "conv_kernel": given["short_conv_kernel_size"],
        "attn_layer_indices": [number - 1 for number in given["full_attn_layers"]],
    }


def _gather_differences(fields: Json) -> None:
    """Move whatever differs between layers into per_layer_config and per_kind_config."""
    layers = {int(index): dict(own) for index, own in fields.get("per_layer_config", {}).items()}
    for name in (*PER_LAYER_SIZES, *REPEATED_SIZES):
        sizes = fields.pop(f"{name}_per_layer", fields.get(name))
        if isinstance(sizes, list):
            fields[name] = max(sizes)
            for index, size in enumerate(sizes):
                layers.setdefault(index, {})[name] = size
    for index, block in enumerate(fields.pop("block_configs", ())):
        layers[index] = _block(block, fields)
    kinds: dict[str, Json] = {kind: {} for kind in KIND_PREFIXES.values()}
    for prefix, kind in KIND_PREFIXES.items():
        for name in ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim"):
            if size := fields.pop(prefix + name, None):
                kinds[kind][name] = size
    fields |= {"per_layer_config": layers, "per_kind_config": kinds}


def _block(block: Json, fields: Json) -> Json:
    """Convert one entry of block_configs, which models found by architecture search have."""
    attention, mlp = block["attention"], block["ffn"]
    own = {"has_mlp": not mlp.get("no_op")} | mlp | attention
    if attention.get("no_op"):
        own["layer_types"] = ["none"]
    elif group := attention.get("n_heads_in_group"):
        own["num_key_value_heads"] = fields["num_attention_heads"] // group
    if multiple := mlp.get("ffn_mult"):
        own["intermediate_size"] = int(multiple * fields["hidden_size"])
        own["block_auto_adjust_ff_dim"] = True
    for part in (attention, mlp):
        fields |= {key: True for key in ("replace_with_linear", "window_length") if part.get(key)}
    return {key: value for key, value in own.items() if value is not None}
