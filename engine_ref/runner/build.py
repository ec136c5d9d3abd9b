"""Puts an engine together from its settings."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from engine_ref.config import EngineConfig
from engine_ref.core.loop import Engine
from engine_ref.core.plan import Capacity
from engine_ref.errors import ConfigError
from engine_ref.model.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint
from engine_ref.model.config import ModelConfig, read_config
from engine_ref.model.decoder import Decoder
from engine_ref.model.files import find_model
from engine_ref.model.rope import rope_table
from engine_ref.model.shard import WHOLE, Shard
from engine_ref.model.special_tokens import tokenizer_eos_ids
from engine_ref.model.weights import WeightLoader
from engine_ref.runner.backends import (
    check_fp8,
    choose_device,
    choose_dtype,
    choose_kv_dtype,
    choose_ops,
)
from engine_ref.runner.draft_model import check_vocabularies, draft_with
from engine_ref.runner.host import limit_threads
from engine_ref.runner.runner import Runner
from engine_ref.runner.sizing import affordable_blocks, longest_context, size_engine
from engine_ref.runner.state import BlockShape, DeviceState
from engine_ref.runner.step_cost import time_steps
from engine_ref.runner.warmup import time_prompts, warm_up, warm_up_draft_model


def build_engine(config: EngineConfig) -> Engine:
    if config.world_size > 1:
        from engine_ref.runner.parallel.leader import ParallelEngine

        return ParallelEngine(config)
    runner, capacity = build_runner(config)
    return Engine(config, runner, capacity, time.monotonic)


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(
            "The GPU ran out of memory while the engine started. Free some, or lower "
            "--kv-cache-bytes, --gpu-memory-utilization or --max-num-batched-tokens."
        ) from None


@_explaining_out_of_memory()
@torch.inference_mode()
def build_runner(
    config: EngineConfig,
    shard: Shard = WHOLE,
    kind: type[Runner] = Runner,
    agree_on_blocks: Callable[[int], int] = lambda own: own,
) -> tuple[Runner, Capacity]:
    folder, device = find_model(config.model), choose_device(config)
    limit_threads()
    shapes = read_config(folder)
    shapes = replace(shapes, eos_token_ids=shapes.eos_token_ids + tokenizer_eos_ids(folder))
    dtype = choose_dtype(config, shapes, device)
    kv_dtype = choose_kv_dtype(config, dtype)
    if kv_dtype != dtype:
        check_fp8(device, dtype, "an FP8 KV cache")
    draft = _load_draft_model(config, shapes, folder, device, dtype)
    model = load_model(config, shapes, folder, shard, device, dtype)

    block_shapes = [_block_shape(each, config.block_size) for each in (model, draft) if each]
    block_bytes = sum(2 * math.prod(shape) * kv_dtype.itemsize for shape in block_shapes)
    num_blocks = agree_on_blocks(affordable_blocks(config, shapes, block_bytes, device))
    capacity = size_engine(config, shapes, num_blocks, device)
    runner = kind(model, DeviceState(capacity, block_shapes[0], device, kv_dtype), capacity)
    runner.speculation.accept_length = config.accept_length
    if draft:
        capacity = _attach_draft_model(runner, draft, config, capacity)
    if device.type == "cuda":
        warm_up(runner, capacity, config.graphs)
        capacity = replace(capacity, prompt_cost=time_prompts(runner, capacity))
    if capacity.max_drafts and config.adaptive_drafts:
        capacity = replace(capacity, step_cost=time_steps(runner, capacity))

    info = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "dtype": str(dtype).removeprefix("torch."),
        "quantization": "fp8" if model.weights.has_fp8 else "none",
        "kv_cache_dtype": "auto" if kv_dtype == dtype else "fp8",
        "attention": model.ops.attention.name,
        "graphs": "on" if device.type == "cuda" and config.graphs else "off",
        "kv_tokens": str(num_blocks * config.block_size),
        "torch": str(torch.__version__),
        "speculative": config.speculative,
    }
    if cost := capacity.step_cost:
        pairs = zip(cost.tokens, cost.times_ms, strict=True)
        info["step_ms"] = ", ".join(f"{tokens}: {time_ms:.2f}" for tokens, time_ms in pairs)
    if config.accept_length is not None:
        info["accept_length"] = f"{config.accept_length:g}"
    return runner, replace(capacity, info=info)


def _block_shape(model: Decoder, block_size: int) -> BlockShape:
    kv_heads = model.config.num_kv_heads // model.shard.ranks
    return len(model.weights.layers), block_size, kv_heads, model.config.head_dim


def _load_draft_model(
    config: EngineConfig,
    target: ModelConfig,
    target_folder: Path,
    device: torch.device,
    dtype: torch.dtype,
) -> Decoder | None:
    if not config.draft_model:
        return None
    folder = find_model(config.draft_model)
    shapes = read_config(folder)
    check_vocabularies(target_folder, folder, target.vocab_size, shapes.vocab_size)
    # Past the context that it was trained for, a draft model is only right less often.
    return load_model(config, shapes, folder, WHOLE, device, dtype, longest_context(config, target))


def _attach_draft_model(
    runner: Runner, draft: Decoder, config: EngineConfig, capacity: Capacity
) -> Capacity:
    """Let the runner draft with this model. Give the capacity with the model's timings added."""
    block_shape, own = _block_shape(draft, config.block_size), replace(capacity, max_drafts=1)
    state = runner.state.with_own_cache(block_shape, runner.state.cache.dtype)
    draft_runner = Runner(draft, state, own)
    runner.speculation.draft_model = partial(draft_with, draft_runner)
    if state.device.type == "cuda":
        warm_up_draft_model(draft_runner, own, config.graphs)
    return replace(
        capacity, draft_cost=time_steps(draft_runner, own) if config.adaptive_drafts else None
    )


def load_model(
    config: EngineConfig,
    shapes: ModelConfig,
    folder: Path,
    shard: Shard,
    device: torch.device,
    dtype: torch.dtype,
    context: int | None = None,
) -> Decoder:
    shard.check(shapes)
    ops = choose_ops(config, shapes, device, dtype)
    checkpoint: Checkpoint
    if config.random_weights:
        checkpoint = RandomCheckpoint(config.seed, device, dtype)
    else:
        checkpoint = SafetensorsCheckpoint(folder, device, dtype, shapes.fp8_block)
    rotations = rope_table(shapes, context or longest_context(config, shapes)).to(device)
    quantise = config.quantization == "fp8"
    if quantise or checkpoint.has_fp8:
        check_fp8(device, dtype, "FP8 weights")
    weights = WeightLoader(shapes, checkpoint, shard, rotations, ops.pack, quantise).load()
    return Decoder(shapes, weights, ops, shard, config.trim_last_layer)
