"""Chooses the device, the dtype and the kernels."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from engine_ref.config import EngineConfig
from engine_ref.errors import ConfigError
from engine_ref.kernels import cpu, fp8, hopper
from engine_ref.kernels.ops import Ops, triton_ops
from engine_ref.kernels.plain_attention import PlainAttention
from engine_ref.kernels.tiles import Card, padded
from engine_ref.model.config import ModelConfig

if TYPE_CHECKING:
    from engine_ref.kernels.attention import TritonAttention

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(config: EngineConfig) -> torch.device:
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if config.device == "cuda":
        raise ConfigError("--device cuda was asked for, and torch finds no CUDA device.")
    return torch.device("cpu")


def choose_dtype(config: EngineConfig, model: ModelConfig, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        if config.dtype == "bfloat16" and not has_bfloat16:
            raise ConfigError("This GPU has no bfloat16. Use --dtype float16.")
        automatic = "bfloat16" if has_bfloat16 and model.dtype != "float16" else "float16"
    else:
        native = torch.cpu._is_avx512_bf16_supported() and model.dtype == "bfloat16"
        automatic = "bfloat16" if native else "float32"
    return DTYPES[automatic if config.dtype == "auto" else config.dtype]


def choose_kv_dtype(config: EngineConfig, dtype: torch.dtype) -> torch.dtype:
    return dtype if config.kv_cache_dtype == "auto" else fp8.DTYPE


def check_fp8(device: torch.device, dtype: torch.dtype, what: str) -> None:
    if device.type != "cuda":
        return
    if torch.cuda.get_device_capability(device) < (8, 9):
        raise ConfigError(
            f"{torch.cuda.get_device_name(device)} cannot run {what}: that takes an Ada or Hopper "
            "GPU, or a later one."
        )
    if dtype == torch.float32:
        raise ConfigError(f"On a GPU, running {what} takes --dtype bfloat16 or float16.")


def choose_ops(
    config: EngineConfig, model: ModelConfig, device: torch.device, dtype: torch.dtype
) -> Ops:
    if device.type == "cpu":
        if config.attention != "auto":
            raise ConfigError(f"--attention {config.attention} needs a CUDA device.")
        return Ops(PlainAttention(config.block_size), pack=partial(cpu.pack, dtype=dtype))

    from engine_ref.runner.trials import choose_attention  # A CPU install has no Triton.

    card, is_new = describe_card(device, dtype), torch.cuda.get_device_capability(device) >= (9, 0)
    early = config.early_launch and is_new
    ours = _own_attention(config, model, dtype, card, early)
    attention = choose_attention(config, model, ours, device, dtype)
    # Its tiles were measured on Hopper's tensor cores, which exact float32 cannot use.
    config = replace(config, small_matmul=config.small_matmul and is_new and dtype != torch.float32)
    if _streams_fp8(config, model, card):
        config = replace(config, fuse_matvec=False)
    return triton_ops(config, attention, card, early)


def _streams_fp8(config: EngineConfig, model: ModelConfig, card: Card) -> bool:
    """Say whether the streaming product beats the matrix-vector kernels even for one token.

    Those spend their time widening FP8. On a narrow model they still win, by needing fewer kernels.
    """
    streams = card.is_hopper and config.small_matmul and config.stream_weights
    return streams and config.quantization == "fp8" and model.hidden_size >= 4096


def describe_card(device: torch.device, dtype: torch.dtype) -> Card:
    card = torch.cuda.get_device_properties(device)
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined,unused-ignore]
    is_hopper = dtype != torch.float32 and hopper.runs_on((card.major, card.minor))
    return Card(card.multi_processor_count, shared_bytes, is_hopper)


def _own_attention(
    config: EngineConfig, model: ModelConfig, dtype: torch.dtype, card: Card, early: bool
) -> "TritonAttention":
    from engine_ref.kernels.attention import TritonAttention

    group = model.num_heads // model.num_kv_heads
    cache = choose_kv_dtype(config, dtype), model.num_kv_heads // config.tensor_parallel
    vector_bytes, prefixes = padded(model.head_dim) * dtype.itemsize, config.shared_prefix_attention
    if card.is_hopper:
        from engine_ref.kernels.hopper.attention import HopperAttention, takes

        if takes(group, model.head_dim, config.block_size):
            pipelined = config.pipelined_prefill and not any(model.windows)
            switches = pipelined, config.fp8_decode
            return HopperAttention(group, vector_bytes, card, early, prefixes, *cache, *switches)
    # Exact float32 cannot use the tensor cores, and a large tile takes minutes to compile.
    shared_bytes = 0 if dtype == torch.float32 else card.shared_bytes
    return TritonAttention(group, vector_bytes, shared_bytes, early, prefixes, *cache)
