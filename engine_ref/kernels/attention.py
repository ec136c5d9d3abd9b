"""Paged attention in Triton: which kernels a step launches, and with what tiles.

A program takes one KV head and a tile of queries, and walks the sequence's blocks (`softmax.py`).
All query heads of the KV head share the tile, so the cache is read once. The host lists the work,
so that one graph serves any mix of lengths.
"""

import math

import torch
from torch import Tensor

from engine_ref.kernels import fp8, tiles
from engine_ref.kernels.batch import Attend, Batch, LayerCache, Rotary, RotateAttend
from engine_ref.kernels.decode import decode_attention_kernel, shared_prefix_attention_kernel
from engine_ref.kernels.fused_decode import fused_decode_attention_kernel
from engine_ref.kernels.launch import launch_options
from engine_ref.kernels.prefill import prefill_attention_kernel
from engine_ref.kernels.tiles import padded
from engine_ref.kernels.verify import fused_verify_attention_kernel, verify_attention_kernel

Results = tuple[Tensor, Tensor]  # Attention that is still to be merged, and its log-sums.


class TritonAttention:
    name = "triton"

    def __init__(
        self,
        group: int,  # Query heads for each KV head.
        vector_bytes: int,
        shared_bytes: int,
        early: bool,
        prefixes: bool = True,
        kv_dtype: torch.dtype | None = None,
        kv_heads: int = 8,  # On this rank.
    ) -> None:
        choices = tiles.FP8_ATTENTION if kv_dtype == fp8.DTYPE else tiles.ATTENTION
        self.tiles = tiles.fitting(choices, group, vector_bytes, shared_bytes)
        self.group, self.early = group, early
        self.decode_splits = tiles.decode_splits(tiles.DECODE_SPLITS, kv_heads)
        self.prefill_tokens = self.tiles.prefill.rows // group
        self.prefix_decodes = self.tiles.prefix.rows // group if prefixes else 0

    def bind(self, batch: Batch) -> Attend:
        return BoundAttention(self, batch).attend

    def bind_fused(self, batch: Batch) -> RotateAttend | None:
        fits = batch.is_short and self.tiles.fused_decode.keys == tiles.SPLIT_POSITIONS
        return BoundAttention(self, batch).rotate_and_attend if fits else None


class BoundAttention:
    """Launches the attention kernels of one step, for each layer in turn."""

    def __init__(self, attention: TritonAttention, batch: Batch) -> None:
        self._attention, self._tiles, self._batch = attention, attention.tiles, batch
        self._tables = batch.rows, batch.positions, batch.block_table, batch.block_table.stride(0)
        self._vectors = attention.group  # Of queries, in each program of a decode.
        if batch.width > 1:
            self._vectors = max(16, padded(batch.width * attention.group))
        # How many of each decode's programs have ended. The last one sets it back to 0.
        self._arrivals: Tensor | None = None

    def attend(self, queries: Tensor, cache: LayerCache, window: int) -> Tensor:
        queries = queries.contiguous()
        out = torch.empty_like(queries)
        if len(self._batch.prefill_items):
            self._prefill(out, queries, cache, window)
        if self._batch.width > 1:
            self._verify(out, queries, cache, window)
        else:
            self._decode(out, queries, cache, window, self._read_prefixes(queries, cache, window))
        return out

    def _prefill(self, out: Tensor, queries: Tensor, cache: LayerCache, window: int) -> None:
        # The list has room for a chunk from every sequence, and a step seldom has many.
        items = self._batch.prefill_items
        usual = len(queries) // self._attention.prefill_tokens + tiles.USUAL_CHUNKS
        prefill_attention_kernel[(min(len(items), usual) * cache.keys.shape[2],)](
            *(out, queries, *cache, items, *self._tables, len(items)),
            **self._options(self._tiles.prefill, cache, window),
        )

    def _verify(self, out: Tensor, queries: Tensor, cache: LayerCache, window: int) -> None:
        batch = self._batch
        verify_attention_kernel[(len(batch.decode_items) * cache.keys.shape[2],)](
            *(out, queries, *cache, batch.decode_items, *self._tables),
            *(batch.query_starts, self._split(cache)),
            **self._options(self._widened(self._tiles.decode), cache, window),
        )

    def _read_prefixes(self, queries: Tensor, cache: LayerCache, window: int) -> Results | None:
        """Attend to the prefixes that decodes share, if the step has room to list any."""
        batch, (_, heads, dim) = self._batch, queries.shape
        if not len(batch.prefix_items):
            return None
        shared = self._results(len(batch.sharers) * tiles.PREFIX_PARTS * heads, dim)
        shared_prefix_attention_kernel[(len(batch.prefix_items) * cache.keys.shape[2],)](
            *(shared, queries, *cache, batch.prefix_items, *self._tables, batch.sharers),
            PREFIX_PARTS=tiles.PREFIX_PARTS,
            **self._options(self._tiles.prefix, cache, window),
        )
        return shared

    def _decode(
        self, out: Tensor, queries: Tensor, cache: LayerCache, window: int, shared: Results | None
    ) -> None:
        batch, split = self._batch, self._split(cache)
        many = not len(batch.prefill_items) and len(queries) >= tiles.MANY_DECODES
        tile = self._tiles.many_decodes if many else self._tiles.decode
        decode_attention_kernel[(len(batch.decode_items) * cache.keys.shape[2],)](
            *(out, queries, *cache, batch.decode_items, *self._tables, shared or split[:2], split),
            PREFIX_PARTS=tiles.PREFIX_PARTS if shared else 0,
            GROUP_BLOCK=padded(self._attention.group),
            **self._options(tile, cache, window),
        )

    def rotate_and_attend(
        self, qkv: Tensor, rotary: Rotary, cache: LayerCache, window: int
    ) -> Tensor:
        (_, _, kv_heads, dim), group = cache.keys.shape, self._attention.group
        out, items = qkv.new_empty(len(qkv), kv_heads * group, dim), self._batch.decode_items
        gains = [norm and norm.weight for norm in (rotary.query_norm, rotary.key_norm)]
        eps = rotary.query_norm.eps if rotary.query_norm else 0.0
        if self._batch.width > 1:
            fused_verify_attention_kernel[(len(items) * kv_heads,)](
                *(out, qkv, *cache, items, *self._tables, self._batch.query_starts),
                *(self._split(cache), rotary.table, *gains, eps),
                maxnreg=128 if self._vectors == 16 else 255,  # As below, unless it would spill.
                **self._options(self._widened(self._tiles.fused_decode), cache, window),
            )
            return out
        fused_decode_attention_kernel[(len(items) * kv_heads,)](
            *(out, qkv, *cache, items, *self._tables, self._split(cache), rotary.table, *gains),
            EPS=eps,
            GROUP_BLOCK=padded(group),
            maxnreg=128,  # So that two programs fit on a processor.
            **self._options(self._tiles.fused_decode, cache, window),
        )
        return out

    def _widened(self, tile: tiles.Tile) -> tiles.Tile:
        """Give the tile with room for the queries of a decode and of its drafts."""
        return tile._replace(rows=self._vectors, warps=max(4, tile.warps))

    def _split(self, cache: LayerCache) -> tuple[Tensor, Tensor, Tensor]:
        """Make the buffers in which the parts of a decode meet."""
        _, _, kv_heads, dim = cache.keys.shape
        programs = len(self._batch.decode_items) * kv_heads
        if self._arrivals is None:
            self._arrivals = self._batch.rows.new_zeros(programs)
        return *self._results(programs * self._vectors, dim), self._arrivals

    def _results(self, vectors: int, dim: int) -> Results:
        """Make room for results that are still to be merged, and for their log-sums."""
        results = self._batch.rows.new_empty((vectors, dim), dtype=torch.float32)
        return results, results.new_empty(vectors)

    def _options(self, tile: tiles.Tile, cache: LayerCache, window: int) -> dict[str, float]:
        return self._shape(tile, cache) | {
            "WINDOW": window,
            "DIM_BLOCK": max(32, padded(cache.keys.shape[3])),
            "ROWS": tile.rows,
            "num_stages": tile.stages,
        }

    def _shape(self, tile: tiles.Tile, cache: LayerCache) -> dict[str, float]:
        _, block_size, kv_heads, dim = cache.keys.shape
        return {
            "SCALE": math.log2(math.e) / math.sqrt(dim),  # The kernels use powers of 2, not of e.
            "BLOCK_SIZE": block_size,
            "KV_HEADS": kv_heads,
            "GROUP": self._attention.group,
            "DIM": dim,
            "KEYS": tile.keys,
            "num_warps": tile.warps,
            **launch_options(self._attention.early),
        }
