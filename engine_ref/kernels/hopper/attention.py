"""Sends each part of a step's attention to a Hopper kernel, where one can take it."""

import torch
from torch import Tensor

from engine_ref.kernels import fp8, tiles
from engine_ref.kernels.attention import BoundAttention, Results, TritonAttention
from engine_ref.kernels.batch import Attend, Batch, LayerCache
from engine_ref.kernels.hopper.decode import ROWS, fp8_decode_attention_kernel
from engine_ref.kernels.hopper.prefill import pipelined_prefill_attention_kernel
from engine_ref.kernels.tiles import Card, Tile, padded

PREFILL = Tile(rows=128, keys=128, warps=4, stages=2)
DECODE = Tile(rows=ROWS.value, keys=32, warps=1, stages=3)


def takes(group: int, head_dim: int, block_size: int) -> bool:
    """Say whether the kernels can read a cache of this shape. Neither has sliding windows."""
    return head_dim in (64, 128) and group <= DECODE.rows and block_size in (8, 16, 32)


class HopperAttention(TritonAttention):
    def __init__(
        self,
        group: int,
        vector_bytes: int,
        card: Card,
        early: bool,
        prefixes: bool = True,
        kv_dtype: torch.dtype | None = None,
        kv_heads: int = 8,
        pipelined_prefill: bool = True,
        fp8_decode: bool = True,
    ) -> None:
        super().__init__(
            group, vector_bytes, card.shared_bytes, early, prefixes, kv_dtype, kv_heads
        )
        self.processors = card.processors
        self.pipelined_prefill = pipelined_prefill
        self.fp8_decode = fp8_decode and kv_dtype == fp8.DTYPE
        if self.fp8_decode:
            self.decode_splits = tiles.decode_splits(tiles.ONE_WARP_DECODE_SPLITS, kv_heads)
        if pipelined_prefill:
            self.prefill_tokens = PREFILL.rows // group

    def bind(self, batch: Batch) -> Attend:
        return _BoundHopperAttention(self, batch).attend


class _BoundHopperAttention(BoundAttention):
    _attention: HopperAttention

    def _prefill(self, out: Tensor, queries: Tensor, cache: LayerCache, window: int) -> None:
        if not self._attention.pipelined_prefill:
            super()._prefill(out, queries, cache, window)
            return
        assert not window
        items = self._batch.prefill_items
        pipelined_prefill_attention_kernel[(self._attention.processors,)](
            *(out, queries, *cache, items, *self._tables, len(items)),
            **self._shape(PREFILL, cache),
        )

    def _decode(
        self, out: Tensor, queries: Tensor, cache: LayerCache, window: int, shared: Results | None
    ) -> None:
        if window or not self._attention.fp8_decode:
            super()._decode(out, queries, cache, window, shared)
            return
        items, split = self._batch.decode_items, self._split(cache)
        fp8_decode_attention_kernel[(len(items) * cache.keys.shape[2],)](
            *(out, queries, *cache, items, *self._tables, shared or split[:2], split),
            PREFIX_PARTS=tiles.PREFIX_PARTS if shared else 0,
            GROUP_BLOCK=padded(self._attention.group),
            STAGES=DECODE.stages,
            READ_EARLY=not len(self._batch.prefill_items),
            **self._shape(DECODE, cache),
        )
