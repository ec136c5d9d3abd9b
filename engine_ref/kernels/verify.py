"""Attention for decodes that carry draft tokens.

A decode's token and its drafts share one tile, so they read the cache once between them. As in
`decode.py`, a long sequence is split between programs. The host lists the parts for the farthest
position that the decode may have, and each program stops at the true one.
"""

import triton.language as tl

from engine_ref.kernels.fused import stored_as
from engine_ref.kernels.fused_decode import load_paired, rotated, turn
from engine_ref.kernels.launch import Pointer, jit, wait_for_inputs, wait_unless_idle
from engine_ref.kernels.softmax import (
    State,
    empty_state,
    fold,
    for_cache,
    load_tile,
    merge,
    result,
    walk,
    window_start,
)

NEW_KEYS = tl.constexpr(16)  # The least that a product takes, and more than a decode has tokens.
MERGED_ROWS = tl.constexpr(128)  # Of partial results, in registers at once.


@jit
def verify_attention_kernel(
    out: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    items: Pointer,
    rows: Pointer,
    positions: Pointer,
    block_table: Pointer,
    table_stride: int,
    query_starts: Pointer,
    split: tl.tuple,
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
    item, kv_head = items + 6 * (tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    decode, start, end = tl.load(item), tl.multiple_of(tl.load(item + 1), 16), tl.load(item + 2)
    first_item, parts = tl.load(item + 3), tl.load(item + 4)
    if decode < 0:
        wait_unless_idle(True, EARLY)
        return
    token = tl.load(query_starts + decode)
    count, position = tl.load(query_starts + decode + 1) - token, tl.load(positions + token)
    table = block_table + tl.load(rows + token) * table_stride
    source = (keys + kv_head * DIM, values + kv_head * DIM, table)
    SLOT: tl.constexpr = KV_HEADS * DIM
    end = tl.minimum(end, position + count)
    if WINDOW > 0:
        start = window_start(position, start, WINDOW, KEYS)
    wait_for_inputs(EARLY)

    offsets, real = _places(token, count, kv_head, KV_HEADS, GROUP, DIM, DIM_BLOCK, ROWS)
    query = for_cache(tl.load(queries + offsets, real, 0.0), keys)
    state, at = empty_state(ROWS, DIM_BLOCK), position + tl.arange(0, ROWS) // GROUP
    state = walk(
        state, query, at, source, start, end, None, SCALE, WINDOW, BLOCK_SIZE, SLOT, DIM, KEYS
    )
    _finish(out + offsets, real, state, split, first_item, parts, KV_HEADS, DIM, ROWS)


@jit
def fused_verify_attention_kernel(
    out: Pointer,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    items: Pointer,
    rows: Pointer,
    positions: Pointer,
    block_table: Pointer,
    table_stride: int,
    query_starts: Pointer,
    split: tl.tuple,
    rope_table: Pointer,
    query_gain: Pointer,
    key_gain: Pointer,
    EPS: tl.constexpr,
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
    """Rotate, store and attend, as `fused_decode.py` does. Each part is one tile of the cache."""
    item, kv_head = items + 6 * (tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    decode, start, end = tl.load(item), tl.multiple_of(tl.load(item + 1), 16), tl.load(item + 2)
    first_item, parts = tl.load(item + 3), tl.load(item + 4)
    if decode < 0:
        wait_unless_idle(True, EARLY)
        return
    token = tl.load(query_starts + decode)
    count, position = tl.load(query_starts + decode + 1) - token, tl.load(positions + token)
    table = block_table + tl.load(rows + token) * table_stride
    source = (keys + kv_head * DIM, values + kv_head * DIM, table)
    SLOT: tl.constexpr = KV_HEADS * DIM
    # The part that holds the decode's position takes all of the new keys and values.
    new_count = tl.where((start <= position) & (position < end), count, 0)
    end = tl.minimum(end, position)
    tile = load_tile(source, start, end, BLOCK_SIZE, SLOT, DIM, DIM_BLOCK, KEYS)

    member, head = tl.arange(0, ROWS)[:, None] // GROUP, tl.arange(0, ROWS)[:, None] % GROUP
    new, columns = tl.arange(0, NEW_KEYS)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    new_at = position + tl.minimum(new, count - 1)
    query_angles = rope_table + (position + tl.minimum(member, count - 1)) * DIM
    query_turn = turn(query_angles, query_gain, columns, DIM)
    key_turn = turn(rope_table + new_at * DIM, key_gain, columns, DIM)
    slots = tl.load(table + new_at // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + new_at % BLOCK_SIZE
    wait_for_inputs(EARLY)

    TOKEN: tl.constexpr = (GROUP + 2) * SLOT
    own_queries = qkv + (token + member) * TOKEN + (kv_head * GROUP + head) * DIM
    own_keys = qkv + (token + new) * TOKEN + GROUP * SLOT + kv_head * DIM
    is_new = (new < new_count) & (columns < DIM)
    query = load_paired(own_queries, member < count, columns, DIM)
    key = load_paired(own_keys, new < new_count, columns, DIM)
    value = stored_as(tl.load(own_keys + SLOT + columns, is_new, 0.0).to(tl.float32), values)
    query = for_cache(rotated(query, query_turn, query_gain is not None, EPS, DIM), keys)
    key = stored_as(rotated(key, key_turn, key_gain is not None, EPS, DIM), keys)
    tl.store(source[0] + slots * SLOT + columns, key, is_new)
    tl.store(source[1] + slots * SLOT + columns, value, is_new)

    state, at = empty_state(ROWS, DIM_BLOCK), position + tl.arange(0, ROWS) // GROUP
    state = fold(state, query, at, tile, start, end, True, SCALE, WINDOW)
    if new_count > 0:
        new_end = position + count
        state = fold(state, query, at, (key, value), position, new_end, True, SCALE, WINDOW)
    offsets, real = _places(token, count, kv_head, KV_HEADS, GROUP, DIM, DIM_BLOCK, ROWS)
    _finish(out + offsets, real, state, split, first_item, parts, KV_HEADS, DIM, ROWS)


@jit
def _places(
    token: int,
    count: int,
    kv_head: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Give the tile's offsets in a tensor of [token, head, dim], and which of them are real."""
    member, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    vectors, columns = (token + member) * KV_HEADS * GROUP + head, tl.arange(0, DIM_BLOCK)[None, :]
    return vectors[:, None] * DIM + columns, (member < count)[:, None] & (columns < DIM)


@jit
def _finish(
    targets: Pointer,
    real: tl.tensor,
    state: State,
    split: tl.tuple,  # By program: results [row, dim], their log-sums, and parts that have ended.
    first_item: int,
    parts: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Store the result. Each part of a split sequence leaves its own, and the last joins them."""
    attended, log_sum = result(state)
    results, log_sums, arrivals = split
    program, leader = tl.program_id(0), first_item * KV_HEADS + tl.program_id(0) % KV_HEADS
    DIM_BLOCK: tl.constexpr = attended.shape[1]
    if parts == 1:
        tl.store(targets, attended, real)
    else:
        vectors, columns = program * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM_BLOCK)[None, :]
        tl.store(results + vectors[:, None] * DIM + columns, attended, columns < DIM)
        tl.store(log_sums + vectors, log_sum)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + leader, 1, sem="acq_rel") == parts - 1:
            tl.store(arrivals + leader, 0)
            own = (results + leader * ROWS * DIM, log_sums + leader * ROWS)
            STRIDE: tl.constexpr = KV_HEADS * ROWS
            joined = merge(
                own, parts, STRIDE, ROWS, ROWS, DIM, DIM_BLOCK, (MERGED_ROWS - 1) // ROWS + 1
            )
            tl.store(targets, result(joined)[0], real)
