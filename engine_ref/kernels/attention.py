"""Paged attention in Triton.

A program takes one KV head and a tile of queries, and walks the sequence's blocks with an online
softmax: it keeps each row's highest score, its sum of exponentials and its weighted values, and
rescales the last two whenever the first rises. All query heads of the KV head share the tile, so
the cache is read once. The host lists the work, so that one graph serves any mix of lengths.
"""

import math
from typing import TypeAlias

import torch
import triton.language as tl
from torch import Tensor

from engine_ref.kernels import tiles
from engine_ref.kernels.batch import Attend, Batch, LayerCache
from engine_ref.kernels.launch import Pointer, jit, launch_options, padded, wait_for_inputs

# Finite, so that a row with nothing to see yet gives no inf - inf.
LOWEST = tl.constexpr(-1e30)
# For each row: its highest score, its sum of weights, its weighted values.
State: TypeAlias = tl.tuple


class TritonAttention:
    name = "triton"

    def __init__(self, group: int, vector_bytes: int, shared_bytes: int, early: bool) -> None:
        self.decode_tile = tiles.fitting(tiles.DECODE_TILES, vector_bytes, shared_bytes)
        self.prefill_tile = tiles.fitting(tiles.PREFILL_TILES, vector_bytes, shared_bytes)
        self.group = group  # Query heads for each KV head.
        self.early = early

    @property
    def prefill_tokens(self) -> int:
        return self._rows(self.prefill_tile) // self.group

    def bind(self, batch: Batch) -> Attend:
        # How many of each decode's programs have ended. The last one sets it back to 0.
        arrivals: Tensor | None = None

        def attend(queries: Tensor, cache: LayerCache, window: int) -> Tensor:
            nonlocal arrivals
            queries = queries.contiguous()
            out = torch.empty_like(queries)
            if len(batch.prefill_items):
                self._prefill(out, queries, cache, window, batch)
            if len(batch.decode_items):
                if arrivals is None:
                    arrivals = batch.rows.new_zeros(len(batch.decode_items), cache.keys.shape[2])
                self._decode(out, queries, cache, window, batch, arrivals)
            return out

        return attend

    def _prefill(
        self, out: Tensor, queries: Tensor, cache: LayerCache, window: int, batch: Batch
    ) -> None:
        paged_prefill_attention[(len(batch.prefill_items) * cache.keys.shape[2],)](
            *(out, queries, *cache, batch.prefill_items),
            *(batch.rows, batch.positions, batch.block_table, batch.block_table.stride(0)),
            **self._options(self.prefill_tile, cache, window),
        )

    def _decode(
        self,
        out: Tensor,
        queries: Tensor,
        cache: LayerCache,
        window: int,
        batch: Batch,
        arrivals: Tensor,
    ) -> None:
        programs, dim = arrivals.numel(), queries.shape[2]
        partials = out.new_empty((programs, self.group, dim), dtype=torch.float32)
        log_sums = out.new_empty((programs, self.group), dtype=torch.float32)
        paged_decode_attention[(programs,)](
            *(out, queries, *cache, batch.decode_items),
            *(batch.rows, batch.positions, batch.block_table, batch.block_table.stride(0)),
            *(partials, log_sums, arrivals),
            GROUP_BLOCK=padded(self.group),
            **self._options(self.decode_tile, cache, window),
        )

    def _rows(self, tile: tiles.Tile) -> int:
        return max(tile.rows, padded(self.group))

    def _options(self, tile: tiles.Tile, cache: LayerCache, window: int) -> dict[str, float]:
        _, block_size, kv_heads, dim = cache.keys.shape
        return {
            "SCALE": math.log2(math.e) / math.sqrt(dim),  # The kernels use powers of 2, not of e.
            "WINDOW": window,
            "BLOCK_SIZE": block_size,
            "KV_HEADS": kv_heads,
            "GROUP": self.group,
            "DIM": dim,
            "DIM_BLOCK": max(16, padded(dim)),
            "ROWS": self._rows(tile),
            "KEYS": tile.keys,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            **launch_options(self.early),
        }


@jit
def _walk(
    state: State,
    query: tl.tensor,  # [ROWS, DIM_BLOCK]
    query_positions: tl.tensor,  # [ROWS]
    source: tl.tuple,  # One KV head's keys and values, and a block table.
    start: int,
    end: int,
    MASKED: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOT: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> State:
    """Fold positions `start` to `end` into the state. Unmasked, every row must see them all."""
    highest, total, weighted = state
    keys, values, table = source
    columns = tl.arange(0, query.shape[1])[None, :]
    for first in range(start, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        readable = columns < DIM
        if MASKED:
            blocks = tl.load(table + positions // BLOCK_SIZE, positions < end, 0)
            readable = readable & (positions < end)[:, None]  # The rest may hold anything, NaN too.
        else:
            blocks = tl.load(table + positions // BLOCK_SIZE)
        slots = blocks.to(tl.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = slots[:, None] * SLOT + columns
        key = tl.load(keys + offsets, readable, 0.0)
        value = tl.load(values + offsets, readable, 0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if MASKED:
            distance = query_positions[:, None] - positions[None, :]
            visible = (distance >= 0) & (positions < end)[None, :]
            if WINDOW > 0:
                visible = visible & (distance < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        risen = tl.maximum(highest, tl.max(scores, 1) * SCALE)
        weights, shrink = tl.exp2(scores * SCALE - risen[:, None]), tl.exp2(highest - risen)
        total = total * shrink + tl.sum(weights, 1)
        weighted = weighted * shrink[:, None]
        weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
        highest = risen
    return highest, total, weighted


@jit
def _empty_state(ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr) -> State:
    highest = tl.full([ROWS], LOWEST, tl.float32)
    return highest, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIM_BLOCK], tl.float32)


@jit
def paged_prefill_attention(
    out: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    items: Pointer,
    rows: Pointer,
    positions: Pointer,
    block_table: Pointer,
    table_stride: int,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    first_token, count = tl.load(items + 2 * item), tl.load(items + 2 * item + 1)
    wait_for_inputs(EARLY)
    if first_token < 0:
        return
    table = block_table + tl.load(rows + first_token) * table_stride
    source = (keys + kv_head * DIM, values + kv_head * DIM, table)
    begin = tl.load(positions + first_token)

    token, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    columns = tl.arange(0, DIM_BLOCK)[None, :]
    vectors = (first_token + token).to(tl.int64) * KV_HEADS * GROUP + head
    offsets, real = vectors[:, None] * DIM + columns, (token < count)[:, None] & (columns < DIM)
    query, at = tl.load(queries + offsets, real, 0.0), begin + token

    # Only the window's far edge and the diagonal need masks. Between them every row sees all.
    SLOT: tl.constexpr = KV_HEADS * DIM
    state = _empty_state(ROWS, DIM_BLOCK)
    clear, diagonal, end = 0, begin // KEYS * KEYS, begin + count
    if WINDOW > 0:
        edge = tl.maximum(begin + 1 - WINDOW, 0) // KEYS * KEYS
        clear = tl.minimum(tl.cdiv(tl.maximum(end - WINDOW, 0), KEYS) * KEYS, diagonal)
        state = _walk(
            state, query, at, source, edge, clear, True, SCALE, WINDOW, BLOCK_SIZE, SLOT, DIM, KEYS
        )
    state = _walk(
        state, query, at, source, clear, diagonal, False, SCALE, 0, BLOCK_SIZE, SLOT, DIM, KEYS
    )
    _, total, weighted = _walk(
        state, query, at, source, diagonal, end, True, SCALE, WINDOW, BLOCK_SIZE, SLOT, DIM, KEYS
    )
    tl.store(out + offsets, weighted / tl.maximum(total, 1e-30)[:, None], real)


@jit
def paged_decode_attention(
    out: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    items: Pointer,
    rows: Pointer,
    positions: Pointer,
    block_table: Pointer,
    table_stride: int,
    partials: Pointer,
    log_sums: Pointer,
    arrivals: Pointer,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    item, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    token, first_item = tl.load(items + 3 * item), tl.load(items + 3 * item + 1)
    span = tl.load(items + 3 * item + 2)
    position = tl.load(positions + token, token >= 0, 0)
    table = block_table + tl.load(rows + token, token >= 0, 0) * table_stride
    source = (keys + kv_head * DIM, values + kv_head * DIM, table)
    SLOT: tl.constexpr = KV_HEADS * DIM
    start = tl.multiple_of((item - first_item) * span, 16)
    end = tl.minimum(start + span, position + 1)
    if WINDOW > 0:
        start = tl.maximum(start, tl.maximum(position + 1 - WINDOW, 0) // KEYS * KEYS)
    wait_for_inputs(EARLY)
    if token < 0:
        return

    head, columns = tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    vectors = (token * KV_HEADS + kv_head) * GROUP * DIM
    offsets, real = head[:, None] * DIM + columns, (head < GROUP)[:, None] & (columns < DIM)
    query = tl.load(queries + vectors + offsets, real, 0.0)
    state, at = _empty_state(ROWS, DIM_BLOCK), position + tl.zeros([ROWS], tl.int32)
    highest, total, weighted = _walk(
        state, query, at, source, start, end, True, SCALE, WINDOW, BLOCK_SIZE, SLOT, DIM, KEYS
    )
    total = tl.maximum(total, 1e-30)
    if position < span:
        tl.store(out + vectors + offsets, weighted / total[:, None], real)
        return

    # The sequence is split: leave this part's result, and let the last program to end join them.
    place = tl.program_id(0) * GROUP * DIM
    tl.store(partials + place + offsets, weighted / total[:, None], real)
    tl.store(log_sums + tl.program_id(0) * GROUP + head, highest + tl.log2(total), head < GROUP)
    tl.debug_barrier()
    first, parts = first_item * KV_HEADS + kv_head, position // span + 1
    if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == parts - 1:
        tl.store(arrivals + first, 0)
        parts_of = (partials + first * GROUP * DIM, log_sums + first * GROUP)
        _join(out + vectors, parts_of, parts, KV_HEADS, GROUP, GROUP_BLOCK, DIM, DIM_BLOCK)


@jit
def _join(
    out: Pointer,
    parts_of: tl.tuple,
    parts: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """The same online softmax, over parts: each counts for its sum of weights."""
    partials, log_sums = parts_of
    head, columns = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)
    highest, total, weighted = _empty_state(GROUP_BLOCK, DIM_BLOCK)
    for first in range(0, parts, 8):
        part = first + tl.arange(0, 8)[:, None]
        vectors, real = part * KV_HEADS * GROUP + head[None, :], (part < parts) & (head < GROUP)
        # Other processors wrote these, so they must not come from this one's own cache.
        scores = tl.load(log_sums + vectors, real, LOWEST, cache_modifier=".cg")
        offsets, inside = vectors[:, :, None] * DIM + columns, real[:, :, None] & (columns < DIM)
        value = tl.load(partials + offsets, inside, 0.0, cache_modifier=".cg")
        risen = tl.maximum(highest, tl.max(scores, 0))
        weights, shrink = tl.exp2(scores - risen[None, :]), tl.exp2(highest - risen)
        total = total * shrink + tl.sum(weights, 0)
        weighted = weighted * shrink[:, None] + tl.sum(weights[:, :, None] * value, 0)
        highest = risen
    inside = (head < GROUP)[:, None] & (columns < DIM)
    tl.store(out + head[:, None] * DIM + columns, weighted / total[:, None], inside)
