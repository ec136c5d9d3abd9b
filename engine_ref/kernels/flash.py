"""FlashAttention behind the same interface as our kernels, for prefill, decode or both."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from engine_ref.errors import ConfigError
from engine_ref.kernels.attention import TritonAttention
from engine_ref.kernels.batch import Attend, Batch, LayerCache, RotateAttend


class FlashBuild(NamedTuple):
    name: str
    varlen: Callable[..., Any]
    bundled: bool  # vLLM's FlashAttention-3, whose arguments differ from the package's.


def find_flash(dtype: torch.dtype, capability: tuple[int, int]) -> FlashBuild:
    """Find the `flash-attn-4` package or, failing that, the build that comes with vLLM."""
    if dtype == torch.float32:
        raise ConfigError("FlashAttention needs --dtype bfloat16 or float16.")
    if capability[0] != 9:
        raise ConfigError("--attention flash needs a Hopper GPU. Use --attention triton.")
    try:
        if find_spec("vllm") and not (find_spec("flash_attn") and find_spec("flash_attn.cute")):
            module = import_module("vllm.vllm_flash_attn")
            return FlashBuild("vllm-flash-attn-3", module.flash_attn_varlen_func, bundled=True)
        module = import_module("flash_attn.cute")
    except ImportError as error:
        raise ConfigError(
            f"FlashAttention does not import ({error}). Install the `flash` extra or vLLM, "
            "or use --attention triton."
        ) from None
    return FlashBuild("flash-attn-4", module.flash_attn_varlen_func, bundled=False)


class FlashAttention:
    def __init__(
        self, build: FlashBuild, ours: TritonAttention, decodes: bool, prefills: bool
    ) -> None:
        self.build, self.ours = build, ours
        self.decodes, self.prefills = decodes, prefills
        self.prefill_tokens, self.decode_splits = ours.prefill_tokens, ours.decode_splits
        self.prefix_decodes = 0 if prefills else ours.prefix_decodes
        prefill, decode = (build.name if used else ours.name for used in (prefills, decodes))
        self.name = prefill if prefill == decode else f"{prefill} for prefill, {decode} for decode"

    def bind_fused(self, batch: Batch) -> RotateAttend | None:
        return None if self.decodes else self.ours.bind_fused(batch)

    def bind(self, batch: Batch) -> Attend:
        # A mixed step is one call, as prefill: its decodes are just short sequences to flash.
        mixed = len(batch.prefill_items) > 0
        if not (self.prefills if mixed else self.decodes):
            return self.ours.bind(batch)
        last = (batch.query_starts[1:] - 1).clamp(min=0)
        lengths = torch.where(batch.query_starts.diff() > 0, batch.positions[last] + 1, 0)
        table = batch.block_table[batch.rows[last]]
        shape = {"cu_seqlens_q": batch.query_starts, "seqused_k": lengths, "causal": True}

        def attend(queries: Tensor, cache: LayerCache, window: int) -> Tensor:
            call = partial(
                self.build.varlen,
                *(queries.contiguous(), cache.keys, cache.values),
                max_seqlen_q=len(queries) if mixed else batch.width,
                max_seqlen_k=table.shape[1] * cache.keys.shape[1],
                **shape,
            )
            if self.build.bundled:
                sides = (window - 1, 0) if window else (-1, -1)
                splits = 1 if mixed else 0  # With 0 it chooses for itself.
                own = {"window_size": sides, "fa_version": 3, "num_splits": splits}
                return cast(Tensor, call(block_table=table, **own))
            left = window - 1 if window else None
            return cast(Tensor, call(page_table=table, window_size=(left, None))[0])

        return attend
