"""Sizes the KV pool from free memory, and works out the limits that follow from it."""

import torch

from engine_ref.config import EngineConfig
from engine_ref.core.plan import MAX_VERIFIED, Capacity
from engine_ref.errors import ConfigError
from engine_ref.model.config import ModelConfig
from engine_ref.runner.host import host_memory

GIB = 1 << 30
CPU_KV_BYTES = 4 * GIB  # The largest default. Pages are touched only as blocks are used.


def longest_context(config: EngineConfig, model: ModelConfig) -> int:
    rope, limit = model.rope, model.max_position_embeddings
    if rope.rope_type == "yarn":
        limit = max(limit, int((rope.original_max_position_embeddings or limit) * rope.factor))
    if config.max_model_len and config.max_model_len > limit:
        raise ConfigError(f"--max-model-len {config.max_model_len} exceeds the model's {limit}.")
    return config.max_model_len or limit


def affordable_blocks(
    config: EngineConfig, model: ModelConfig, block_bytes: int, device: torch.device
) -> int:
    """Count the KV blocks that fit in memory. Call this with the weights loaded."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = free = torch.cuda.mem_get_info(device)[0]
        default = int(free * config.gpu_memory_utilization) - _working_bytes(config, model)
    else:
        total, free = host_memory()
        default = min(free // 4, CPU_KV_BYTES)
    if not config.kv_cache_bytes:
        usable = config.max_num_seqs * -(-longest_context(config, model) // config.block_size)
        return min(usable, max(0, default) // block_bytes)
    # A CPU's pool may exceed what is free, since its pages are touched only as blocks are used.
    if config.kv_cache_bytes > total:
        raise ConfigError(
            f"--kv-cache-bytes asks for {config.kv_cache_bytes / GIB:.1f} GiB, and "
            f"{free / GIB:.1f} GiB are free beside the weights."
        )
    return config.kv_cache_bytes // block_bytes


def size_engine(
    config: EngineConfig, model: ModelConfig, num_blocks: int, device: torch.device
) -> Capacity:
    pool_tokens = num_blocks * config.block_size
    if pool_tokens < (config.max_model_len or 2):
        raise ConfigError(
            f"The KV pool holds {pool_tokens:,} tokens, too few for one full context. Free some "
            "memory, raise --kv-cache-bytes or lower --max-model-len."
        )
    context = min(longest_context(config, model), pool_tokens)
    budget = _token_budget(config, device.type)
    max_num_seqs = min(config.max_num_seqs, budget)
    if not config.chunked_prefill:  # The longest prompt must fit in one step beside the decodes.
        budget = max(budget, context + max_num_seqs)
    # A CPU computes during `submit`, so a second step would only delay the first one's tokens.
    overlaps = config.overlap and device.type == "cuda"
    return Capacity(
        vocab_size=model.vocab_size,
        eos_ids=tuple(token for token in model.eos_token_ids if 0 <= token < model.vocab_size),
        max_model_len=context,
        max_num_seqs=max_num_seqs,
        token_budget=budget,
        num_blocks=num_blocks,
        depth=max(config.pipeline_parallel, 2 if overlaps else 1),
        stages=config.pipeline_parallel,
        max_drafts=config.max_drafts,
    )


def _token_budget(config: EngineConfig, device_type: str) -> int:
    return config.max_num_batched_tokens or (8192 if device_type == "cuda" else 512)


def _working_bytes(config: EngineConfig, model: ModelConfig) -> int:
    """Estimate, generously, the memory for activations and for penalised logits."""
    tokens = _token_budget(config, "cuda")
    if not config.chunked_prefill:
        tokens = max(tokens, longest_context(config, model))
    experts = model.experts_per_token * (model.expert_size + model.hidden_size)
    per_token = 8 * model.hidden_size + max(3 * model.intermediate_size, experts)
    rows = config.max_num_seqs
    draws = max(rows, min(rows * (1 + config.max_drafts), MAX_VERIFIED))
    models = 2 if config.draft_model else 1  # A draft model is assumed to be no larger.
    return models * (GIB + 8 * tokens * per_token) + 40 * draws * model.vocab_size
