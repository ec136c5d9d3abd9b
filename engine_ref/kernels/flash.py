"""FlashAttention behind the same interface as our kernels, for prefill, decode or both."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from engine_ref.errors import ConfigError
from engine_ref.kernels.attention import TritonAttention
from engine_ref.kernels.batch import Attend, Batch, LayerCache, RotateAttend


class FlashBuild(NamedTuple):
    name: str
    varlen: Callable[..., Tensor]
    bundled: bool  # vLLM's FlashAttention-3, whose arguments differ from the package's.


def find_flash(block_size: int, dtype: torch.dtype, capability: tuple[int, int]) -> FlashBuild:
    if dtype == torch.float32:
        raise ConfigError("FlashAttention needs --dtype bfloat16 or float16.")
    if capability < (8, 0):
        raise ConfigError("FlashAttention needs an Ampere GPU or later. Use --attention triton.")
    try:
        if capability[0] == 9 and find_spec("vllm"):
            module = import_module("vllm.vllm_flash_attn")
            return FlashBuild("vllm-flash-attn-3", module.flash_attn_varlen_func, bundled=True)
        module = import_module("flash_attn")
    except ImportError as error:
        raise ConfigError(
            f"FlashAttention does not import ({error}). Install the `flash` extra or, on Hopper, "
            "vLLM; or use --attention triton."
        ) from None
    if block_size % 256:
        raise ConfigError("The flash-attn package needs a --block-size that is a multiple of 256.")
    return FlashBuild("flash-attn", module.flash_attn_varlen_func, bundled=False)


class FlashAttention:
    def __init__(
        self, build: FlashBuild, ours: TritonAttention, decodes: bool, prefills: bool
    ) -> None:
        self.build, self.ours = build, ours
        self.decodes, self.prefills = decodes, prefills
        self.prefill_tokens = ours.prefill_tokens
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
        key_starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        if self.build.bundled:
            own = {"seqused_k": lengths, "fa_version": 3, "num_splits": 1 if mixed else 0}
        else:
            own = {"cu_seqlens_k": key_starts}

        def attend(queries: Tensor, cache: LayerCache, window: int) -> Tensor:
            return self.build.varlen(
                q=queries.contiguous(),
                k=cache.keys,
                v=cache.values,
                cu_seqlens_q=batch.query_starts,
                max_seqlen_q=len(queries) if mixed else batch.width,
                max_seqlen_k=table.shape[1] * cache.keys.shape[1],
                block_table=table,
                causal=True,
                window_size=(window - 1, 0) if window else (-1, -1),
                **own,
            )

        return attend
