"""Rope, the KV store and attention in one kernel, for a step of a few short decodes.

Such a step waits on latency, and not on bandwidth. So a program reads its one tile of the cache
while the product before it still runs, and takes the newest key and value from that product.
"""

import triton.language as tl

from engine_ref.kernels.decode import finish_decode
from engine_ref.kernels.fused import stored_as
from engine_ref.kernels.launch import Pointer, jit, wait_for_inputs, wait_unless_idle
from engine_ref.kernels.softmax import LOWEST, fold, for_cache, load_tile


@jit
def fused_decode_attention_kernel(
    out: Pointer,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    items: Pointer,
    rows: Pointer,
    positions: Pointer,
    block_table: Pointer,
    table_stride: int,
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
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    item, kv_head = items + 6 * (tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    token, start, end = tl.load(item), tl.multiple_of(tl.load(item + 1), 16), tl.load(item + 2)
    first_item, parts = tl.load(item + 3), tl.load(item + 4)
    if token < 0:
        wait_unless_idle(True, EARLY)
        return
    position = tl.load(positions + token)
    table = block_table + tl.load(rows + token) * table_stride
    source = (keys + kv_head * DIM, values + kv_head * DIM, table)
    SLOT: tl.constexpr = KV_HEADS * DIM
    is_newest, end = end > position, tl.minimum(end, position)
    tile = load_tile(source, start, end, BLOCK_SIZE, SLOT, DIM, DIM_BLOCK, KEYS)

    head, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    angles = rope_table + position * DIM
    query_turn = turn(angles, query_gain, columns, DIM)
    key_turn = turn(angles, key_gain, columns, DIM)
    slot = tl.load(table + position // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
    wait_for_inputs(EARLY)

    own = qkv + token * (GROUP + 2) * SLOT
    query = load_paired(own + (kv_head * GROUP + head) * DIM, head < GROUP, columns, DIM)
    key = load_paired(own + GROUP * SLOT + kv_head * DIM, True, columns, DIM)
    value = tl.load(own + (GROUP + 1) * SLOT + kv_head * DIM + columns, columns < DIM, 0.0)
    query = rotated(query, query_turn, query_gain is not None, EPS, DIM)
    key = stored_as(rotated(key, key_turn, key_gain is not None, EPS, DIM), keys)
    value = stored_as(value.to(tl.float32), values)
    tl.store(source[0] + slot * SLOT + columns, key, is_newest & (columns < DIM))
    tl.store(source[1] + slot * SLOT + columns, value, is_newest & (columns < DIM))

    # The last part's softmax starts from the newest position alone.
    query, total = for_cache(query, keys), tl.full([ROWS], 1.0, tl.float32) * is_newest
    score = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * SCALE
    state = (tl.where(is_newest, score, LOWEST), total, total[:, None] * value.to(tl.float32))
    at = position + tl.zeros([ROWS], tl.int32)
    state = fold(state, query, at, tile, start, end, True, SCALE, WINDOW)
    target = out + (token * KV_HEADS + kv_head) * GROUP * DIM
    finish_decode(target, state, split, first_item, parts, KV_HEADS, GROUP, GROUP_BLOCK, DIM)


@jit
def turn(angles: Pointer, gain: Pointer, columns: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """What each number of a head, and its partner in the other half, are multiplied by."""
    half = columns % (DIM // 2)
    cos, sin = tl.load(angles + half), tl.load(angles + DIM // 2 + half)
    sin = tl.where(columns < DIM // 2, -sin, sin)
    if gain is not None:
        gains, partners = load_paired(gain, True, columns, DIM)
        cos, sin = cos * gains, sin * partners
    return cos, sin


@jit
def load_paired(
    vectors: Pointer, real: tl.tensor, columns: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    inside = (columns < DIM) & real
    partners = tl.load(vectors + (columns + DIM // 2) % DIM, inside, 0.0)
    return tl.load(vectors + columns, inside, 0.0).to(tl.float32), partners.to(tl.float32)


@jit
def rotated(
    paired: tl.tuple, factors: tl.tuple, NORMED: tl.constexpr, EPS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    vectors = paired[0] * factors[0] + paired[1] * factors[1]
    if NORMED:
        vectors *= tl.rsqrt(tl.sum(paired[0] * paired[0], 1) / DIM + EPS)[:, None]
    return vectors
