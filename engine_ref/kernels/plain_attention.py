"""Paged attention in plain torch: gather each sequence's KV, pad to the longest, and mask."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine_ref.kernels import fp8
from engine_ref.kernels.batch import Attend, Batch, LayerCache
from engine_ref.kernels.tiles import DECODE_SPLITS

MAX_GATHERED_POSITIONS = 1 << 15  # In one call, which bounds the memory that padding takes.
# Keys are padded to a multiple of this. A CPU rounds the ragged end of a row differently, which
# would make a token's result depend on the length of its neighbours.
KEYS_AT_ONCE = 16


class PlainAttention:
    name = "torch"
    prefill_tokens = 128
    prefix_decodes = 0
    decode_splits = DECODE_SPLITS

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size

    def bind_fused(self, batch: Batch) -> None:
        return None

    def bind(self, batch: Batch) -> Attend:
        """Work out the indices once. Every layer uses the same ones."""
        groups = [_Group(batch, *tiles, self.block_size) for tiles in _tiles(batch)]

        def attend(queries: Tensor, cache: LayerCache, window: int) -> Tensor:
            if groups and groups[0].is_whole_step:
                return groups[0].attend(queries, cache, window)
            out = torch.zeros_like(queries, memory_format=torch.contiguous_format)
            for group in groups:
                attended = group.attend(queries[group.tokens], cache, window)
                out[group.tokens[group.real]] = attended[group.real]
            return out

        return attend


def _tiles(batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of (first token, number of tokens): the decodes, then the prefill tiles."""
    starts = batch.query_starts[: int(batch.totals[1]) + 1].long()
    prefills = batch.prefill_items[batch.prefill_items[:, 0] >= 0].long()
    for firsts, counts in ((starts[:-1], starts.diff()), prefills.unbind(1)):
        if len(firsts):
            longest = int((batch.positions[firsts] + counts).max())
            size = max(1, MAX_GATHERED_POSITIONS // longest)
            yield from zip(torch.split(firsts, size), torch.split(counts, size), strict=True)


class _Group:
    """Tiles that are padded to one size. Padding repeats a tile's last token and position."""

    def __init__(self, batch: Batch, firsts: Tensor, counts: Tensor, block_size: int) -> None:
        offsets = torch.arange(int(counts.max()), device=firsts.device)
        tokens = firsts[:, None] + torch.minimum(offsets, counts[:, None] - 1)  # [tile, query]
        self.tiles, self.width = tokens.shape
        self.tokens = tokens.flatten()
        self.is_prefill = bool(firsts[0] >= batch.query_starts[batch.totals[1]])
        self.real = (offsets < counts[:, None]).flatten().nonzero().flatten()
        self.is_whole_step = not self.is_prefill and (
            len(self.real) == len(self.tokens) == len(batch.rows)
        )

        positions = batch.positions[tokens]
        length = (int(positions.max()) // KEYS_AT_ONCE + 1) * KEYS_AT_ONCE
        span = torch.arange(length, device=firsts.device)
        written = torch.minimum(span, positions[:, -1:])  # [tile, key]
        blocks = batch.block_table[batch.rows[firsts, None], written // block_size]
        self.slots = (blocks * block_size + written % block_size).flatten()
        self.distance = positions[:, None, :, None] - span  # [tile, 1, query, key]
        self.masks: dict[int, Tensor] = {}  # By window.

    def attend(self, queries: Tensor, cache: LayerCache, window: int) -> Tensor:
        """From and to [tile × query, head, dim]."""
        _, _, kv_heads, dim = cache.keys.shape
        if self.is_prefill and cache.keys.dtype == fp8.DTYPE:  # As `prefill.py` does.
            queries = fp8.narrow(queries, fp8.DTYPE).to(queries.dtype)
        keys, values = (
            part.view(-1, kv_heads * dim)
            .index_select(0, self.slots)
            .to(queries.dtype)
            .view(self.tiles, -1, kv_heads, dim)
            .transpose(1, 2)
            for part in cache
        )
        if window not in self.masks:
            hidden = (self.distance < 0) | (self.distance >= (window or self.distance.shape[-1]))
            self.masks[window] = queries.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        attention, mask = functional.scaled_dot_product_attention, self.masks[window]
        if self.width == 1:  # The query heads of one KV head stand in for a tile of tokens.
            packed = queries.view(self.tiles, kv_heads, -1, dim)
            return attention(packed, keys, values, mask).reshape(queries.shape)
        if not self.is_prefill:  # Each draft gets the same call as a decode, and so the same bits.
            places = queries.view(self.tiles, self.width, kv_heads, -1, dim).unbind(1)
            pairs = zip(places, torch.split(mask, 1, 2), strict=True)
            attended = [attention(place, keys, values, own) for place, own in pairs]
            return torch.stack(attended, 1).view(queries.shape)
        tiled = queries.view(self.tiles, self.width, -1, dim).transpose(1, 2)
        return attention(tiled, keys, values, mask, enable_gqa=True).transpose(1, 2).flatten(0, 1)
