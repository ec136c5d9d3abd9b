"""Attention for prompts, with the copying and the arithmetic on different warps.

It computes what `kernels/prefill.py` does. A program has three groups of four warps. One copies
queries, keys and values into shared memory. Each of the other two takes half of an item's queries,
so the tensor cores work for one while the other works out its softmax. There is one program per
processor, and it goes from item to item without emptying its buffers.
"""

import triton.experimental.gluon.language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from engine_ref.kernels.hopper.layouts import (
    by_rows,
    indices,
    jit,
    jit_for_any,
    swizzled,
    warpgroup_product,
)
from engine_ref.kernels.hopper.pages import addresses, copy_tile, look_up
from engine_ref.kernels.hopper.rings import make_ring, release, to_fill, to_read
from engine_ref.kernels.launch import Pointer, wait_unless_idle
from engine_ref.kernels.softmax import LOWEST

HALF = gl.constexpr(64)  # Rows of queries for one group of warps.
LONG_PROMPT = gl.constexpr(2048)  # Positions.
COPIERS = gl.constexpr(128)  # Threads.


@jit_for_any("item_count")
def pipelined_prefill_attention_kernel(
    out: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    items: Pointer,
    rows: Pointer,
    positions: Pointer,
    block_table: Pointer,
    table_stride: int,
    item_count: int,
    SCALE: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    KEYS: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    work = (items, item_count, positions, rows)
    idle = _listed(work, 0, KV_HEADS)[0] < 0
    longest = gl.load(positions + gl.maximum(gl.load(items), 0))
    wait_unless_idle(idle, EARLY)
    if idle:
        return
    source = (queries, keys, values, block_table, table_stride)
    # Wide tiles run faster, and narrow ones waste less beyond the diagonal of a short prompt.
    if longest >= LONG_PROMPT:
        _run(out, source, work, SCALE, BLOCK_SIZE, KV_HEADS, GROUP, DIM, KEYS, 2)
    else:
        _run(out, source, work, SCALE, BLOCK_SIZE, KV_HEADS, GROUP, DIM, KEYS // 2, 4)


@jit
def _run(
    out: Pointer,
    source: gl.tuple,
    work: gl.tuple,
    SCALE: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Make the buffers, and give each group of warps its job."""
    KEY: gl.constexpr = source[1].dtype.element_ty
    NARROW: gl.constexpr = gl.float8e4nv == KEY
    # The tensor cores cannot transpose FP8 values, so the copying warps widen them.
    VALUE: gl.constexpr = gl.float16 if NARROW else KEY
    rings = (
        _ring(out.dtype.element_ty, 4, HALF, DIM, COPIERS, 1),
        _ring(KEY, STAGES, KEYS, DIM, COPIERS, 2),
        _ring(VALUE, STAGES, KEYS, DIM, 1 if NARROW else COPIERS, 2),
    )
    gl.warp_specialize(
        [
            (_attend, (out, rings, work, 0, SCALE, KV_HEADS, GROUP)),
            (_attend, (out, rings, work, 1, SCALE, KV_HEADS, GROUP)),
            (_copy, (source, rings, work, BLOCK_SIZE, KV_HEADS, GROUP)),
        ],
        [4, 4],  # Warps of the last two groups,
        [216, 72],  # and the registers of each of their threads.
    )


@jit
def _ring(
    DTYPE: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    DIM: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> gl.tuple:
    buffers = gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, DIM], swizzled(ROWS, DIM, DTYPE))
    return make_ring(buffers, WRITERS, READERS)


@jit
def _listed(work: gl.tuple, turn: int, KV_HEADS: gl.constexpr) -> gl.tuple:
    """Give this program's item for a turn: its first token or -1, its tokens and its KV head.

    Items are listed longest first, and dealt out back and forth, which evens the programs' work.
    """
    items, item_count, programs = work[0], work[1], gl.num_programs(0)
    place = gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    item, kv_head = (turn * programs + place) // KV_HEADS, (turn * programs + place) % KV_HEADS
    first_token = gl.load(items + 2 * item, item < item_count, -1)
    return first_token, gl.load(items + 2 * item + 1, item < item_count, 0), kv_head


@jit
def _located(work: gl.tuple, listed: gl.tuple) -> gl.tuple:
    """Add an item's first position and its row. Each load is asked for a turn before its use."""
    first_token, count, kv_head = listed
    token = gl.maximum(first_token, 0)
    return first_token, count, kv_head, gl.load(work[2] + token), gl.load(work[3] + token)


@jit
def _vectors(
    item: gl.tuple, half: int, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr
) -> gl.tuple:
    """Give the offsets of half of an item's queries, and which rows hold a real token."""
    first_token, count, kv_head = item[:3]
    row, columns = indices(HALF, DIM, by_rows(DIM, 16, 4))
    token, head = (half * HALF + row) // GROUP, (half * HALF + row) % GROUP
    offsets = ((first_token + token) * KV_HEADS + kv_head) * GROUP + head
    return offsets.to(gl.int64)[:, None] * DIM + columns[None, :], (token < count)[:, None]


@jit
def _copy(
    source: gl.tuple,
    rings: gl.tuple,
    work: gl.tuple,
    BLOCK_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Copy each item's queries, and then its keys and values tile by tile."""
    queries, keys, values, block_table, table_stride = source
    KEYS: gl.constexpr = rings[1][0].shape[1]
    DIM: gl.constexpr = rings[1][0].shape[2]
    turn, tiles_done = 0, 0
    item, listed = _located(work, _listed(work, 0, KV_HEADS)), _listed(work, 1, KV_HEADS)
    ids = _first_blocks(item, block_table, table_stride, BLOCK_SIZE)
    while item[0] >= 0:
        following, listed = _located(work, listed), _listed(work, turn + 2, KV_HEADS)
        _, count, kv_head, begin, row = item
        table, end = block_table + row * table_stride, begin + count
        for half in gl.static_range(2):
            offsets, real = _vectors(item, half, KV_HEADS, GROUP, DIM)
            query, copied = to_fill(rings[0], 2 * turn + half)
            async_copy.async_copy_global_to_shared(query, queries + offsets, real)
            async_copy.mbarrier_arrive(copied, increment_count=False)
        for first in range(0, end, KEYS):
            tile = (ids, 0, end - first)
            if first + KEYS < end:
                ids = look_up(table, first + KEYS, end, BLOCK_SIZE)
            else:
                ids = _first_blocks(following, block_table, table_stride, BLOCK_SIZE)
            buffer, filled = to_fill(rings[1], tiles_done)
            copy_tile(buffer, keys + kv_head * DIM, tile, BLOCK_SIZE, KV_HEADS)
            async_copy.mbarrier_arrive(filled, increment_count=False)
            if values.dtype.element_ty == gl.float8e4nv:
                places, real_values = addresses(
                    values + kv_head * DIM, tile, KEYS, DIM, BLOCK_SIZE, KV_HEADS
                )
                narrow = gl.load(places, real_values, 0.0, cache_modifier=".cg")
                wide, widened = to_fill(rings[2], tiles_done)
                wide.store(narrow.to(gl.float16))
                hopper.fence_async_shared()
                mbarrier.arrive(widened)
            else:
                buffer, filled = to_fill(rings[2], tiles_done)
                copy_tile(buffer, values + kv_head * DIM, tile, BLOCK_SIZE, KV_HEADS)
                async_copy.mbarrier_arrive(filled, increment_count=False)
            tiles_done += 1
        turn += 1
        item = following
    async_copy.commit_group()
    async_copy.wait_group(0)


@jit
def _first_blocks(
    item: gl.tuple, block_table: Pointer, table_stride: int, BLOCK_SIZE: gl.constexpr
) -> gl.tensor:
    _, count, _, begin, row = item
    return look_up(block_table + row * table_stride, 0, begin + count, BLOCK_SIZE)


@jit
def _attend(
    out: Pointer,
    rings: gl.tuple,
    work: gl.tuple,
    PART: gl.constexpr,  # Which half of each item's queries.
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Attend with half of each item's queries. The values lag one tile behind the keys."""
    query_ring, key_ring, value_ring = rings
    KEYS: gl.constexpr = key_ring[0].shape[1]
    DIM: gl.constexpr = key_ring[0].shape[2]
    BITS: gl.constexpr = key_ring[0].dtype.primitive_bitwidth
    SCORES: gl.constexpr = warpgroup_product(KEYS, BITS, 4)
    RESULT: gl.constexpr = warpgroup_product(DIM, 16, 4)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, RESULT)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, RESULT, 2)
    turn, tile = 0, 0
    item, listed = _located(work, _listed(work, 0, KV_HEADS)), _listed(work, 1, KV_HEADS)
    while item[0] >= 0:
        following, listed = _located(work, listed), _listed(work, turn + 2, KV_HEADS)
        begin, end = item[3], item[3] + item[1]
        query = to_read(query_ring, 2 * turn + PART)
        if BITS == 8:  # Beside an FP8 cache the queries are FP8 too.
            query = query.load(gl.DotOperandLayout(0, SCORES, 4))
            release(query_ring, 2 * turn + PART)
            query = gl.maximum(gl.minimum(query.to(gl.float32), 448.0), -448.0).to(gl.float8e4nv)
        at = begin + (PART * HALF + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))) // GROUP
        highest = gl.full([HALF], LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
        state = (highest, gl.zeros([HALF], gl.float32, gl.SliceLayout(1, SCORES)))
        weighted = gl.zeros([HALF, DIM], gl.float32, RESULT)

        scores = _start_scores(query, to_read(key_ring, tile), SCORES)
        scores = hopper.warpgroup_mma_wait(0, (scores,))
        release(key_ring, tile)
        weights, shrink, state = _softmax(scores, state, at, True, SCALE)
        # Every row sees all of the tiles before the diagonal, so they need no mask.
        bounds = (KEYS, gl.maximum((begin + 1) // KEYS, 1) * KEYS, end)
        for diagonal in gl.static_range(2):
            for first in range(bounds[diagonal], bounds[diagonal + 1], KEYS):
                operand = gl.convert_layout(weights.to(value_ring[0].dtype), OPERAND)
                weighted *= gl.convert_layout(shrink, BY_ROW)[:, None]
                keys = to_read(key_ring, tile + 1)
                value = to_read(value_ring, tile)
                scores = _start_scores(query, keys, SCORES)
                pending = hopper.warpgroup_mma(operand, value, weighted, is_async=True)
                scores = hopper.warpgroup_mma_wait(1, (scores,))
                release(key_ring, tile + 1)
                weights, shrink, state = _softmax(scores, state, at - first, diagonal, SCALE)
                weighted, operand = hopper.warpgroup_mma_wait(0, (pending, operand))
                release(value_ring, tile)
                tile += 1
        if BITS != 8:
            release(query_ring, 2 * turn + PART)
        operand = gl.convert_layout(weights.to(value_ring[0].dtype), OPERAND)
        weighted *= gl.convert_layout(shrink, BY_ROW)[:, None]
        value = to_read(value_ring, tile)
        pending = hopper.warpgroup_mma(operand, value, weighted, is_async=True)
        weighted, operand = hopper.warpgroup_mma_wait(0, (pending, operand))
        release(value_ring, tile)

        weighted *= gl.convert_layout(1 / state[1], BY_ROW)[:, None]
        offsets, real = _vectors(item, PART, KV_HEADS, GROUP, DIM)
        attended = gl.convert_layout(weighted.to(out.dtype.element_ty), offsets.type.layout)
        gl.store(out + offsets, attended, real)
        turn, tile = turn + 1, tile + 1
        item = following


@jit
def _start_scores(
    query: gl.tensor, keys: gl.shared_memory_descriptor, LAYOUT: gl.constexpr
) -> hopper.warpgroup_mma_accumulator:
    KEYS: gl.constexpr = keys.shape[0]
    empty = gl.full([HALF, KEYS], 0, gl.float32, LAYOUT)
    return hopper.warpgroup_mma(query, keys.permute((1, 0)), empty, use_acc=False, is_async=True)


@jit
def _softmax(
    scores: gl.tensor,
    state: gl.tuple,
    last_seen: gl.tensor,
    MASKED: gl.constexpr,
    SCALE: gl.constexpr,
) -> gl.tuple:
    """Give a tile's weights, the factor by which the earlier ones shrink, and the new state."""
    highest, total = state
    if MASKED:
        places = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(places[None, :] <= last_seen[:, None], scores, float("-inf"))
    risen = gl.maximum(highest, gl.max(scores, 1) * SCALE)
    weights, shrink = gl.exp2(scores * SCALE - risen[:, None]), gl.exp2(highest - risen)
    return weights, shrink, (risen, total * shrink + gl.sum(weights, 1))
