"""Derives the weights and the cache of each kind of attention or recurrent layer."""

from msgspec import Struct

from harness.models.architecture import Attention, NotUnderstood, Role, State, Tensor
from harness.models.config import Config
from harness.precision import BYTES_PER_VALUE, format_name

INDEX_SCALE_BYTES = 4  # An indexer's key is in FP8, with one float32 scale.


class Mixer(Struct, frozen=True):
    tensors: list[Tensor]
    cache: Attention | State


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> list[Tensor]:
    weight = Tensor(f"{name}.weight", (outputs, inputs))
    return [weight, Tensor(f"{name}.bias", (outputs,), Role.SMALL)] if bias else [weight]


def norm(name: str, size: int) -> Tensor:
    return Tensor(f"{name}.weight", (size,), Role.SMALL)


def require(config: Config, *names: str) -> None:
    if missing := [name for name in names if not getattr(config, name)]:
        raise NotUnderstood(f"its config does not give {' or '.join(missing)}")


def head_dim(config: Config) -> int:
    return config.head_dim or config.hidden_size // config.num_attention_heads


def kv_heads(config: Config) -> int:
    if config.multi_query and not config.new_decoder_architecture:
        return 1
    return config.num_key_value_heads or config.num_attention_heads


def attention(config: Config, index: int, window: int) -> Mixer:
    require(config, "num_attention_heads")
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
        tensors += linear(f"self_attn.{part}_proj", hidden, widths[part], biased)
        if config.qk_norm and part != "v":
            tensors.append(norm(f"self_attn.{part}_norm", key_dim))
    tensors += linear("self_attn.o_proj", heads * value_dim, hidden, config.attention_bias)
    tensors += linear("self_attn.g_proj", hidden, heads) if config.head_gate else []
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
    require(config, "qk_nope_head_dim", "v_head_dim")
    hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
    key_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    latent = config.kv_lora_rank + config.qk_rope_head_dim
    expanded = heads * (config.qk_nope_head_dim + config.v_head_dim)
    tensors = [
        *(linear("self_attn.q_a_proj", hidden, rank) if rank else ()),
        *linear(f"self_attn.{'q_b_proj' if rank else 'q_proj'}", rank or hidden, heads * key_dim),
        *linear("self_attn.kv_a_proj_with_mqa", hidden, latent),
        *linear("self_attn.kv_b_proj", config.kv_lora_rank, expanded),
        *linear("self_attn.o_proj", heads * config.v_head_dim, hidden),
    ]
    borrows_index = config.indexer_types[index : index + 1] == ("shared",)
    index_dim = 0 if borrows_index or window else config.index_head_dim
    if index_dim:
        tensors += linear("self_attn.indexer.wq_b", rank, config.index_n_heads * index_dim)
        tensors += linear("self_attn.indexer.wk", hidden, index_dim + config.index_n_heads)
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


def recurrence(config: Config) -> Mixer:
    """Describe a recurrent layer. Names vary between configs, so its sizes decide its kind."""
    if config.linear_num_value_heads:
        return _delta_net(config)
    if config.state_size:
        return _mamba(config)
    if config.conv_kernel:
        return _short_convolution(config)
    raise NotUnderstood("its config does not give the sizes of its recurrent layers")


def _delta_net(config: Config) -> Mixer:
    require(config, "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim")
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    tensors = [
        *linear("linear_attn.in_proj_qkv", hidden, channels),
        *linear("linear_attn.in_proj_z", hidden, values),
        Tensor("linear_attn.in_proj_ba.weight", (2 * heads, hidden), Role.SMALL),
        *linear("linear_attn.out_proj", values, hidden),
    ]
    return _with_state(config, tensors, channels, values * config.linear_key_head_dim)


def _mamba(config: Config) -> Mixer:
    hidden, state, heads = config.hidden_size, config.state_size, config.mamba_num_heads
    by_heads = heads * config.mamba_head_dim if isinstance(config.mamba_head_dim, int) else 0
    inner = config.mamba_d_ssm or by_heads or int(config.expand * hidden)
    channels = inner + 2 * config.n_groups * state  # Mamba-2 also convolves B and C.
    tensors = linear("mamba.in_proj", hidden, inner + channels + heads)
    tensors += linear("mamba.out_proj", inner, hidden)
    if not config.n_groups:
        stated = config.time_step_rank
        rank = stated if stated and isinstance(stated, int) else -(-hidden // 16)
        tensors += linear("mamba.x_proj", inner, rank + 2 * state)
        tensors += linear("mamba.dt_proj", rank, inner)
        tensors.append(Tensor("mamba.A_log", (inner, state), Role.SMALL))
    return _with_state(config, tensors, channels, inner * state)


def _short_convolution(config: Config) -> Mixer:
    hidden = config.hidden_size
    tensors = linear("conv.in_proj", hidden, 3 * hidden) + linear("conv.out_proj", hidden, hidden)
    return _with_state(config, tensors, hidden, 0)


def _with_state(config: Config, tensors: list[Tensor], channels: int, matrix_values: int) -> Mixer:
    require(config, "conv_kernel")
    dtype = format_name(config.state_dtype or "")
    state = State(
        matrix_values=matrix_values,
        matrix_dtype=dtype if dtype in BYTES_PER_VALUE else None,
        convolution_values=channels * (config.conv_kernel - 1),
    )
    convolution = Tensor("conv1d.weight", (channels, config.conv_kernel), Role.SMALL)
    return Mixer([*tensors, convolution], state)
