"""The engine's settings. Each is a flag of `tokendyno serve` and a keyword of `LLM`."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from engine_ref.errors import ConfigError

Positive = Annotated[int, Meta(ge=1)]
MAX_DRAFTS = 7  # A decode's tokens share one tile of attention, which bounds their number.


class EngineConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str  # A folder or a Hub id.
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantization: Literal["auto", "fp8"] = "auto"  # auto: as the checkpoint is stored.
    device: Literal["auto", "cuda", "cpu"] = "auto"
    random_weights: bool = False  # Draw the weights on the device, and read no weight file.
    seed: int = 0  # For random weights, and for requests that bring no seed.

    max_model_len: Positive | None = None  # None: the model's own, if the KV pool holds it.
    max_num_seqs: Positive = 256
    max_num_batched_tokens: Positive | None = None  # None: 8,192 on a GPU and 512 on a CPU.
    max_stall_ms: Annotated[float, Meta(ge=0)] = 30.0  # What prompts may add to a step. 0: any.

    kv: Literal["paged", "contiguous", "contiguous-context"] = "paged"
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"  # auto: as `dtype`.
    block_size: Positive = 16
    kv_cache_bytes: Positive | None = None  # None: sized from free memory.
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.9  # A share of free memory.
    prefix_cache: bool = True

    batching: Literal["continuous", "static"] = "continuous"
    policy: Literal["fcfs", "sjf", "priority", "fair"] = "fcfs"
    aging: Annotated[float, Meta(ge=0)] = 0.0  # Tokens (sjf) or levels (priority) per second.

    speculative: Literal["off", "ngram", "draft"] = "off"
    draft_model: str | None = None  # A folder or a Hub id.
    speculative_tokens: Annotated[int, Meta(ge=1, le=MAX_DRAFTS)] = 3
    adaptive_drafts: bool = True
    # Accept drafts by a schedule with this mean, which counts the model's own token.
    accept_length: Annotated[float, Meta(ge=1, le=MAX_DRAFTS + 1)] | None = None

    attention: Literal["auto", "triton", "flash"] = "auto"
    shared_prefix_attention: bool = True
    graphs: bool = True
    overlap: bool = True
    chunked_prefill: bool = True
    trim_last_layer: bool = True
    fuse_norm: bool = True
    fuse_rope: bool = True
    fuse_activation: bool = True
    fuse_matvec: bool = True
    fuse_decode: bool = True
    fuse_sampler: bool = True
    small_matmul: bool = True
    stream_weights: bool = True
    pipelined_prefill: bool = True
    pipelined_experts: bool = True
    fp8_decode: bool = True
    early_launch: bool = True  # Hopper's programmatic dependent launch.

    tensor_parallel: Positive = 1
    pipeline_parallel: Positive = 1

    def __post_init__(self) -> None:
        if self.speculative == "draft" and not self.draft_model:
            raise ConfigError("--speculative draft needs a --draft-model.")
        if self.draft_model and self.speculative != "draft":
            raise ConfigError("--draft-model needs --speculative draft.")
        if self.accept_length is not None and self.speculative == "off":
            raise ConfigError("--accept-length needs --speculative ngram or --speculative draft.")
        if self.speculative != "off" and self.world_size > 1:
            raise ConfigError(
                "--speculative works on one device only. Leave it out, or leave out "
                "--tensor-parallel and --pipeline-parallel."
            )

    @property
    def max_drafts(self) -> int:
        """The most drafts that one sequence gets in a step."""
        if self.speculative == "off":
            return 0
        return max(self.speculative_tokens, math.ceil(self.accept_length or 1) - 1)

    @property
    def world_size(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel
