"""Derives an architecture from a config, layer by layer, with transformers' tensor names."""

import re
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.models.architecture import Architecture, Attention, NotUnderstood, Role, State, Tensor
from harness.models.config import Config
from harness.models.config_keys import CACHE_WORDS, HARMLESS_WORDS, WEIGHT_WORDS
from harness.precision import BYTES_PER_VALUE, format_name

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
KINDS = {
    "full": "full_attention attention global indexed_attention deepseek_sparse_attention *",
    "sliding": "sliding_attention chunked_attention local",
    "recurrent": "linear_attention mamba conv M",
    "both": "attention_and_mamba",
    "mlp": "mlp -",
    "moe": "moe E",
    "none": "none",
}
KIND_OF = {word: kind for kind, words in KINDS.items() for word in words.split()}
GATED_ACTIVATIONS = re.compile("silu|swish|glu|gegelu", re.IGNORECASE)
PLAIN_ACTIVATIONS = re.compile("elu", re.IGNORECASE)
WIDTH_STEP = 256
INDEX_SCALE_BYTES = 4  # An indexer's key is in FP8, with one float32 scale.


class Mixer(Struct, frozen=True):
    tensors: list[Tensor]
    cache: Attention | State


def read_layers(config: Config) -> Architecture:
    """Return what each layer caches. This can succeed where `read_tensors` fails."""
    if config.fault:
        raise NotUnderstood(config.fault)
    _refuse_unread(config, CACHE_WORDS)
    _require(config, "num_hidden_layers", "hidden_size")
    caches = [
        mixer.cache for index, kind, own in _layers(config) for mixer in _mixers(own, index, kind)
    ]
    if not caches:
        raise NotUnderstood("it has no attention or recurrent layers")
    return Architecture(
        attentions=tuple(cache for cache in caches if isinstance(cache, Attention)),
        states=tuple(cache for cache in caches if isinstance(cache, State)),
        experts=config.num_experts if _has_experts(config) else 0,
        experts_per_token=config.num_experts_per_tok if _has_experts(config) else 0,
    )


def read_tensors(config: Config) -> tuple[Tensor, ...]:
    return tuple(tensor for group in tensor_groups(config) for tensor in group)


def tensor_groups(config: Config) -> Iterator[list[Tensor]]:
    """Yield the tensors of the embedding, then of each layer, then of the head."""
    _refuse_unread(config, WEIGHT_WORDS)
    _require(config, "vocab_size")
    hidden, tied = config.hidden_size, config.tie_word_embeddings
    table = (config.vocab_size, config.word_embed_proj_dim or hidden)
    yield [Tensor(EMBEDDING, table, Role.HEAD if tied else Role.TABLE), *_other_tables(config)]
    layers = list(_layers(config))
    mlps_are_layers = any(kind in ("mlp", "moe") for _, kind, _ in layers)
    for index, kind, own in layers:
        tensors = [_norm("input_layernorm", hidden)]
        tensors += [tensor for mixer in _mixers(own, index, kind) for tensor in mixer.tensors]
        if kind in ("mlp", "moe"):
            tensors += _experts(own) if kind == "moe" else _dense_mlp(own, index)
        elif own.has_mlp and not mlps_are_layers:
            tensors.append(_norm("post_attention_layernorm", hidden))
            tensors += _experts(own) if _is_sparse(own, index) else _dense_mlp(own, index)
        yield [replace(each, name=f"model.layers.{index}.{each.name}") for each in tensors]
    yield [_norm("model.norm", hidden), *([] if tied else [Tensor(HEAD, table, Role.HEAD)])]


def _refuse_unread(config: Config, words: re.Pattern[str]) -> None:
    keys = [key for key in config.unread if words.search(key) and not HARMLESS_WORDS.search(key)]
    if keys:
        raise NotUnderstood(f"tokendyno does not understand {', '.join(keys)} in its config")


def _layers(config: Config) -> Iterator[tuple[int, str, Config]]:
    for index in range(config.num_hidden_layers):
        try:
            kind = _kind(config.of_layer(index, ""), index)
            yield index, kind, config.of_layer(index, kind)
        except msgspec.ValidationError as error:
            raise NotUnderstood(f"the config of its layer {index} is bad: {error}") from None


def _kind(config: Config, index: int) -> str:
    if types := config.layer_types:
        word = types[index % len(types)]
        if word not in KIND_OF:
            raise NotUnderstood(f"tokendyno does not know layers of the type {word!r}")
        return KIND_OF[word]
    if not _attends(config, index):
        return "recurrent"
    return "sliding" if _slides(config, index) else "full"


def _attends(config: Config, index: int) -> bool:
    if config.attn_layer_indices is not None:
        return index in config.attn_layer_indices
    if config.attn_layer_period:
        return index % config.attn_layer_period == config.attn_layer_offset
    if config.full_attention_interval:
        return (index + 1) % config.full_attention_interval == 0
    if config.state_size or config.linear_num_value_heads:
        raise NotUnderstood("its config does not say which of its layers are recurrent")
    return True


def _slides(config: Config, index: int) -> bool:
    pattern = config.sliding_window_pattern
    if marks := config.hybrid_layer_pattern:
        return bool(marks[index % len(marks)])
    if not pattern:
        return config.use_sliding_window and index >= config.max_window_layers
    if isinstance(pattern, str):  # Such as LLLG, for local and global.
        return pattern[index % len(pattern)] == "L"
    return (index + 1) % pattern != 0


def _mixers(config: Config, index: int, kind: str) -> Iterator[Mixer]:
    if kind in ("full", "sliding", "both"):
        binds = kind == "sliding" and config.sliding_window < (config.context or 2**40)
        yield _attention(config, index, config.sliding_window if binds else 0)
    if kind in ("recurrent", "both"):
        yield _recurrence(config)


def _has_experts(config: Config) -> bool:
    return config.num_experts > 1 and config.enable_moe_block is not False


def _is_sparse(config: Config, index: int) -> bool:
    if not _has_experts(config):
        return False
    if types := config.mlp_layer_types:
        return types[index % len(types)] != "dense"
    if config.moe_layers is not None:
        return index in config.moe_layers
    if isinstance(marks := config.moe_layer_freq, tuple):
        return any(marks[index : index + 1])
    step = config.decoder_sparse_step or 1
    offset = step - 1 if config.expert_layer_offset is None else config.expert_layer_offset
    is_dense = index < config.first_k_dense_replace or index in config.mlp_only_layers
    return not is_dense and index % step == offset and index % (marks or 1) == 0


def _experts(config: Config) -> list[Tensor]:
    _require(config, "num_experts", "num_experts_per_tok")
    if config.num_experts_per_tok > config.num_experts:
        raise NotUnderstood("its config gives a token more experts than there are")
    hidden, latent, count = config.hidden_size, config.moe_latent_size, config.num_experts
    width = config.moe_intermediate_size or config.intermediate_size
    expert = _mlp(config, "mlp.experts.0", latent or hidden, width)
    tensors = [Tensor("mlp.gate.weight", (count, hidden), Role.SMALL)]
    tensors += [replace(tensor, role=Role.EXPERT, copies=count) for tensor in expert]
    if latent:
        tensors += _linear("mlp.fc1_latent_proj", hidden, latent)
        tensors += _linear("mlp.fc2_latent_proj", latent, hidden)
    if config.enable_moe_block:
        return tensors + _mlp(config, "mlp", hidden, config.intermediate_size)
    shared = config.shared_expert_intermediate_size or config.n_shared_experts * width
    return tensors + (_mlp(config, "mlp.shared_experts", hidden, shared) if shared else [])


def _dense_mlp(config: Config, index: int) -> list[Tensor]:
    width = config.dense_intermediate_size or config.intermediate_size
    if not _has_experts(config):
        width = config.shared_expert_intermediate_size or width
    if not width and not _is_gated(config):
        width = 4 * config.hidden_size  # Early models leave this usual width unstated.
    if config.block_auto_adjust_ff_dim:  # Three matrices then cost as much as two, as in Llama.
        width = -(-(2 * width // 3) // WIDTH_STEP) * WIDTH_STEP
    if config.width_includes_gate:
        width //= 2
    if config.use_double_wide_mlp:
        width *= 2 if index >= config.num_hidden_layers - config.num_kv_shared_layers else 1
    return _mlp(config, "mlp", config.hidden_size, width)


def _mlp(config: Config, name: str, hidden: int, width: int) -> list[Tensor]:
    if not width:
        raise NotUnderstood("its config does not give intermediate_size")
    return [
        *(_linear(f"{name}.gate_proj", hidden, width) if _is_gated(config) else ()),
        *_linear(f"{name}.up_proj", hidden, width),
        *_linear(f"{name}.down_proj", width, hidden),
    ]


def _is_gated(config: Config) -> bool:
    """Infer from the activation whether the MLP has a gate, since no config says so."""
    if config.gated_mlp or GATED_ACTIVATIONS.search(config.hidden_act):
        return True
    if PLAIN_ACTIVATIONS.search(config.hidden_act):
        return False
    raise NotUnderstood(f"tokendyno does not know the activation {config.hidden_act!r}")


def _other_tables(config: Config) -> Iterator[Tensor]:
    hidden = config.hidden_size
    if config.learned_positions:
        shape = (config.max_position_embeddings, hidden)
        yield Tensor("model.embed_positions.weight", shape, Role.TABLE)
    if width := config.hidden_size_per_layer_input * config.num_hidden_layers:
        shape = (config.vocab_size_per_layer_input, width)
        yield Tensor("model.embed_tokens_per_layer.weight", shape, Role.TABLE)
        # One projection for all layers, and a gate and a projection in each.
        yield from _linear("model.per_layer_projections", hidden, 3 * width)


def _linear(name: str, inputs: int, outputs: int, bias: bool = False) -> list[Tensor]:
    weight = Tensor(f"{name}.weight", (outputs, inputs))
    return [weight, Tensor(f"{name}.bias", (outputs,), Role.SMALL)] if bias else [weight]


def _norm(name: str, size: int) -> Tensor:
    return Tensor(f"{name}.weight", (size,), Role.SMALL)


def _require(config: Config, *names: str) -> None:
    if missing := [name for name in names if not getattr(config, name)]:
        raise NotUnderstood(f"its config does not give {' or '.join(missing)}")


def head_dim(config: Config) -> int:
    return config.head_dim or config.hidden_size // config.num_attention_heads


def kv_heads(config: Config) -> int:
    if config.multi_query and not config.new_decoder_architecture:
        return 1
    return config.num_key_value_heads or config.num_attention_heads


def _attention(config: Config, index: int, window: int) -> Mixer:
    _require(config, "num_attention_heads")
    if config.kv_lora_rank:
        return _latent_attention(config, index, window)
    if config.index_topk:
        raise NotUnderstood("it has sparse attention without a latent")
    hidden, heads, groups = config.hidden_size, config.num_attention_heads, kv_heads(config)
    key_dim = head_dim(config)
    value_dim = config.v_head_dim or key_dim
    borrows = index >= config.num_hidden_layers - config.num_kv_shared_layers
    widths = {
        "q": heads * key_dim * (2 if config.attn_output_gate else 1),
        "k": 0 if borrows else groups * key_dim,
        "v": 0 if borrows or (config.attention_k_eq_v and not window) else groups * value_dim,
    }
    tensors = []
    for part in filter(widths.get, widths):
        biased = config.attention_bias or config.qkv_bias
        tensors += _linear(f"self_attn.{part}_proj", hidden, widths[part], biased)
        if config.qk_norm and part != "v":
            tensors.append(_norm(f"self_attn.{part}_norm", key_dim))
    tensors += _linear("self_attn.o_proj", heads * value_dim, hidden, config.attention_bias)
    tensors += _linear("self_attn.g_proj", hidden, heads) if config.head_gate else []
    cache = Attention(
        heads=heads,
        kv_heads=groups,
        pair_values=key_dim + value_dim,
        kv_values=0 if borrows else groups * (key_dim + value_dim),
        window=window,
    )
    return Mixer(tensors, cache)


def _latent_attention(config: Config, index: int, window: int) -> Mixer:
    """Describe an MLA layer, which caches one latent and one rotated key per token."""
    _require(config, "qk_nope_head_dim", "v_head_dim")
    hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
    key_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    latent = config.kv_lora_rank + config.qk_rope_head_dim
    expanded = heads * (config.qk_nope_head_dim + config.v_head_dim)
    tensors = [
        *(_linear("self_attn.q_a_proj", hidden, rank) if rank else ()),
        *_linear(f"self_attn.{'q_b_proj' if rank else 'q_proj'}", rank or hidden, heads * key_dim),
        *_linear("self_attn.kv_a_proj_with_mqa", hidden, latent),
        *_linear("self_attn.kv_b_proj", config.kv_lora_rank, expanded),
        *_linear("self_attn.o_proj", heads * config.v_head_dim, hidden),
    ]
    borrows_index = config.indexer_types[index : index + 1] == ("shared",)
    index_dim = 0 if borrows_index or window else config.index_head_dim
    if index_dim:
        tensors += _linear("self_attn.indexer.wq_b", rank, config.index_n_heads * index_dim)
        tensors += _linear("self_attn.indexer.wk", hidden, index_dim + config.index_n_heads)
    cache = Attention(
        heads=heads,
        kv_heads=1,
        pair_values=key_dim + config.v_head_dim,
        kv_values=latent,
        window=window,
        top_k=config.index_topk,
        index_bytes=index_dim and index_dim + INDEX_SCALE_BYTES,
    )
    return Mixer(tensors, cache)


def _recurrence(config: Config) -> Mixer:
    """Describe a recurrent layer. Names vary between configs, so its sizes decide its kind."""
    if config.linear_num_value_heads:
        return _delta_net(config)
    if config.state_size:
        return _mamba(config)
    if config.conv_kernel:
        return _short_convolution(config)
    raise NotUnderstood("its config does not give the sizes of its recurrent layers")


def _delta_net(config: Config) -> Mixer:
    _require(config, "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim")
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    tensors = [
        *_linear("linear_attn.in_proj_qkv", hidden, channels),
        *_linear("linear_attn.in_proj_z", hidden, values),
        Tensor("linear_attn.in_proj_ba.weight", (2 * heads, hidden), Role.SMALL),
        *_linear("linear_attn.out_proj", values, hidden),
    ]
    return _with_state(config, tensors, channels, values * config.linear_key_head_dim)


def _mamba(config: Config) -> Mixer:
    hidden, state, heads = config.hidden_size, config.state_size, config.mamba_num_heads
    by_heads = heads * config.mamba_head_dim if isinstance(config.mamba_head_dim, int) else 0
    inner = config.mamba_d_ssm or by_heads or int(config.expand * hidden)
    channels = inner + 2 * config.n_groups * state  # Mamba-2 also convolves B and C.
    tensors = _linear("mamba.in_proj", hidden, inner + channels + heads)
    tensors += _linear("mamba.out_proj", inner, hidden)
    if not config.n_groups:
        stated = config.time_step_rank
        rank = stated if stated and isinstance(stated, int) else -(-hidden // 16)
        tensors += _linear("mamba.x_proj", inner, rank + 2 * state)
        tensors += _linear("mamba.dt_proj", rank, inner)
        tensors.append(Tensor("mamba.A_log", (inner, state), Role.SMALL))
    return _with_state(config, tensors, channels, inner * state)


def _short_convolution(config: Config) -> Mixer:
    hidden = config.hidden_size
    tensors = _linear("conv.in_proj", hidden, 3 * hidden) + _linear("conv.out_proj", hidden, hidden)
    return _with_state(config, tensors, hidden, 0)


def _with_state(config: Config, tensors: list[Tensor], channels: int, matrix_values: int) -> Mixer:
    _require(config, "conv_kernel")
    dtype = format_name(config.state_dtype or "")
    state = State(
        matrix_values=matrix_values,
        matrix_dtype=dtype if dtype in BYTES_PER_VALUE else None,
        convolution_values=channels * (config.conv_kernel - 1),
    )
    convolution = Tensor("conv1d.weight", (channels, config.conv_kernel), Role.SMALL)
    return Mixer([*tensors, convolution], state)
