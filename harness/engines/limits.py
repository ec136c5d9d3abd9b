"""Defines the limits that a plan sets for every engine, independent of any engine's flags."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from harness.models.resolve import Model
from harness.precision import choose_dtype
from harness.protocols.registry import DEFAULT_ENDPOINT

CONTEXT_STEP = 256  # llama.cpp rounds up to this, so every engine does.
CHAT_TEMPLATE_TOKENS = 128


class Limits(Struct, frozen=True, kw_only=True):
    model: str | None = None  # None: every engine is a URL or names its own.
    dtype: str = "auto"
    context: int = 2048  # The longest prompt and output together.
    endpoints: tuple[str, ...] = (DEFAULT_ENDPOINT,)  # The protocols of the load, in order.
    chat: bool = False  # A template will lengthen the prompts.
    embeddings: bool = False  # Some requests are for embeddings.
    slots: int = 16  # The most requests in flight.
    kv_tokens: int | None = None  # The most tokens in flight. None: every slot's whole context.
    shared_tokens: int = 0  # How many of those are saved when requests share prefixes.
    kv_bytes: int | None = None  # None: each engine sizes its own KV cache.
    prefix_cache: bool = True
    cache_tokens: int = 0  # The distinct tokens of a workload that reuses earlier prompts.
    verbatim: bool = False  # Nothing may vary the prompts, so each cell needs an empty cache.
    ignore_eos: bool = False  # Every workload wants its answers at their full length.
    uneven: bool = False  # Answers of different lengths run side by side.
    accept_length: float | None = None  # The tokens per step to pin speculative decoding to.
    other_device: bool = False  # The engine may use an accelerator that is not NVIDIA's.
    production: bool = False  # Users will deploy the command, so nothing may be only for a test.
    profile_dir: Path | None = None


def settle(limits: Limits, model: Model, on_gpu: bool) -> Limits:
    """Fix the dtype and the context, so that no engine picks its own. It is idempotent."""
    context = round_up(limits.context + (CHAT_TEMPLATE_TOKENS if limits.chat else 0), CONTEXT_STEP)
    return replace(
        limits,
        dtype=choose_dtype(limits.dtype, model.dtype, on_gpu or limits.other_device),
        context=min(context, model.context or context),
        chat=False,
    )


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
