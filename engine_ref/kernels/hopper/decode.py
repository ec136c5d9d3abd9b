"""Decode attention on an FP8 cache, with one warp for each item of the work list.

It computes what `kernels/decode.py` does. That kernel loads FP8 values into registers a byte at a
time, which leaves it short of the memory's speed. This one loads them in pairs, and multiplies the
even and the odd columns apart.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from engine_ref.kernels.hopper.layouts import indices, jit, swizzled
from engine_ref.kernels.hopper.pages import BLOCKS_AT_ONCE, copy_tile, look_up
from engine_ref.kernels.launch import Pointer, wait_for_inputs, wait_unless_idle
from engine_ref.kernels.softmax import LOWEST

ROWS = gl.constexpr(16)
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
WIDEN_PAIRS = gl.constexpr("""{
    .reg .b32 sorted; .reg .b16 even, odd;
    prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@jit
def fp8_decode_attention_kernel(
    out: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    items: Pointer,
    rows: Pointer,
    positions: Pointer,
    block_table: Pointer,
    table_stride: int,
    shared: gl.tuple,
    split: gl.tuple,
    PREFIX_PARTS: gl.constexpr,
    SCALE: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    GROUP_BLOCK: gl.constexpr,
    DIM: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    READ_EARLY: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    item, kv_head = items + 6 * (gl.program_id(0) // KV_HEADS), gl.program_id(0) % KV_HEADS
    token, start, end = gl.load(item), gl.load(item + 1), gl.load(item + 2)
    first_item, parts = gl.load(item + 3), gl.load(item + 4)
    if token < 0:
        wait_unless_idle(True, EARLY)
        return
    table = block_table + gl.load(rows + token) * table_stride
    prefix_parts = gl.load(items + 6 * first_item + 5) if PREFIX_PARTS > 0 else 0
    pairs = (values + kv_head * DIM).to(gl.pointer_type(gl.int16))
    source = (keys + kv_head * DIM, pairs, table, gl.minimum(end, gl.load(positions + token) + 1))
    vectors = (token * KV_HEADS + kv_head) * GROUP * DIM
    attended, log_sum = _walk(
        queries + vectors,
        source,
        start,
        SCALE,
        BLOCK_SIZE,
        KV_HEADS,
        GROUP,
        DIM,
        KEYS,
        STAGES,
        READ_EARLY,
        EARLY,
    )

    LAYOUT: gl.constexpr = attended.type.layout
    head, columns = indices(ROWS, DIM, LAYOUT)
    places, real = head[:, None] * DIM + columns[None, :], (head < GROUP)[:, None]
    if parts + prefix_parts == 1:
        gl.store(out + vectors + places, attended, real)
        return
    results, log_sums, arrivals = split
    gl.store(results + gl.program_id(0) * GROUP * DIM + places, attended, real)
    head = gl.arange(0, ROWS, log_sum.type.layout)
    gl.store(log_sums + gl.program_id(0) * GROUP + head, log_sum, head < GROUP)
    tl.debug_barrier()
    leader = first_item * KV_HEADS + kv_head
    if gl.atomic_add(arrivals + leader, 1, sem="acq_rel") == parts - 1:
        gl.store(arrivals + leader, 0)
        HEADS: gl.constexpr = KV_HEADS * GROUP
        own = (results, log_sums, leader * GROUP, parts)
        first_vector = token * PREFIX_PARTS * HEADS + kv_head * GROUP
        prefix = (shared[0], shared[1], first_vector, prefix_parts)
        _merge(out + vectors, own, prefix, HEADS, GROUP, GROUP_BLOCK, DIM)


@jit
def _walk(
    queries: Pointer,
    source: gl.tuple,  # One KV head's keys and pairs of values, a block table, and where to stop.
    start: int,
    SCALE: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
    READ_EARLY: gl.constexpr,
    EARLY: gl.constexpr,
) -> gl.tuple:
    """Attend from `start` on. Gives each head's result and the logarithm of its weight."""
    FP8: gl.constexpr = gl.float8e4nv
    key_ring = gl.allocate_shared_memory(FP8, [STAGES, KEYS, DIM], swizzled(KEYS, DIM, FP8))
    pair_ring = gl.allocate_shared_memory(
        gl.int16, [STAGES, KEYS, DIM // 2], swizzled(KEYS, DIM // 2, gl.int16)
    )
    ring, table, end = (key_ring, pair_ring), source[2], source[3]
    SPAN: gl.constexpr = BLOCKS_AT_ONCE * BLOCK_SIZE
    ids = look_up(table, start, end, BLOCK_SIZE)
    # Earlier steps wrote all but the newest position, unless this one has a prompt's chunk.
    if (not READ_EARLY) | (start + STAGES * KEYS >= end):
        wait_for_inputs(EARLY)
    for each in gl.static_range(STAGES):
        early_tile = (ids, each * KEYS, end - start - each * KEYS)
        _start_copy(ring, each, source, early_tile, BLOCK_SIZE, KV_HEADS)
    wait_for_inputs(EARLY)

    QUERY: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 4)
    head, columns = indices(ROWS, DIM, QUERY)
    query = gl.load(queries + head[:, None] * DIM + columns[None, :], (head < GROUP)[:, None], 0.0)
    query = query.to(gl.float16)
    highest = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, PRODUCT))
    totals = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, PRODUCT))
    even = gl.zeros([ROWS, DIM // 2], gl.float32, PRODUCT)
    odd = gl.zeros([ROWS, DIM // 2], gl.float32, PRODUCT)
    for tile in range(gl.cdiv(end - start, KEYS)):
        first, stage = start + tile * KEYS, tile % STAGES
        async_copy.wait_group(STAGES - 1)
        key = key_ring.index(stage).permute((1, 0)).load(gl.DotOperandLayout(1, PRODUCT, 4))
        scores = mma_v2(query, key.to(gl.float16), gl.zeros([ROWS, KEYS], gl.float32, PRODUCT))
        pairs = pair_ring.index(stage).load(gl.DotOperandLayout(1, PRODUCT, 2))
        ahead = (tile + STAGES) * KEYS
        next_tile = (ids, ahead % SPAN, end - start - ahead)
        _start_copy(ring, stage, source, next_tile, BLOCK_SIZE, KV_HEADS)
        if (ahead + KEYS) % SPAN == 0:
            ids = look_up(table, start + ahead + KEYS, end, BLOCK_SIZE)

        places = gl.arange(0, KEYS, gl.SliceLayout(0, PRODUCT))
        scores = gl.where((places < end - first)[None, :], scores, float("-inf"))
        risen = gl.maximum(highest, gl.max(scores, 1) * SCALE)
        weights, shrink = gl.exp2(scores * SCALE - risen[:, None]), gl.exp2(highest - risen)
        highest, totals = risen, totals * shrink + gl.sum(weights, 1)
        weights = gl.convert_layout(weights.to(gl.float16), gl.DotOperandLayout(0, PRODUCT, 2))
        wide = gl.inline_asm_elementwise(
            WIDEN_PAIRS, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2
        )
        even = mma_v2(weights, wide[0], even * shrink[:, None])
        odd = mma_v2(weights, wide[1], odd * shrink[:, None])
    async_copy.wait_group(0)
    totals = gl.maximum(totals, 1e-30)
    share = (1 / totals)[:, None]
    return gl.reshape(gl.join(even * share, odd * share), [ROWS, DIM]), highest + gl.log2(totals)


@jit
def _start_copy(
    ring: gl.tuple,
    stage: int,
    source: gl.tuple,
    tile: gl.tuple,
    BLOCK_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    """Start a tile's keys and values on their way to the ring."""
    for part in gl.static_range(2):
        copy_tile(ring[part].index(stage), source[part], tile, BLOCK_SIZE, KV_HEADS)
    async_copy.commit_group()


@jit
def _merge(
    out: Pointer,
    own: gl.tuple,  # Results, their log-sums, the first part's first vector, and the parts.
    prefix: gl.tuple,
    STRIDE: gl.constexpr,  # Vectors from one part to the next.
    GROUP: gl.constexpr,
    GROUP_BLOCK: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    """Join the parts of a sequence and of its shared prefix, each by its sum of weights."""
    AT_ONCE: gl.constexpr = max(1, 32 // GROUP_BLOCK)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, DIM // 32], [1, 1, 32], [1, 1, 1], [2, 1, 0])
    part, head = indices(AT_ONCE, GROUP_BLOCK, gl.SliceLayout(2, LAYOUT))
    columns = gl.arange(0, DIM, gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))[None, :]
    highest = gl.full_like(head, LOWEST, dtype=gl.float32)
    totals = gl.full_like(head, 0, dtype=gl.float32)
    weighted = gl.zeros([AT_ONCE, GROUP_BLOCK, DIM], gl.float32, LAYOUT)
    weighted = gl.sum(weighted, 0)
    for each in gl.static_range(2):
        results, log_sums, first_vector, parts = (own, prefix)[each]
        for first in range(0, parts, AT_ONCE):
            vectors = first_vector + (first + part[:, None]) * STRIDE + head[None, :]
            real = (first + part < parts)[:, None] & (head < GROUP)[None, :]
            # Other processors wrote these, so they must not come from this one's own cache.
            places = results + vectors[:, :, None] * DIM + columns[None, :, :]
            loaded = gl.load(places, real[:, :, None], 0.0, cache_modifier=".cg")
            scores = gl.load(log_sums + vectors, real, float("-inf"), cache_modifier=".cg")
            risen = gl.maximum(highest, gl.max(scores, 0))
            weights, shrink = gl.exp2(scores - risen[None, :]), gl.exp2(highest - risen)
            highest, totals = risen, totals * shrink + gl.sum(weights, 0)
            shrink = gl.convert_layout(shrink, gl.SliceLayout(1, weighted.type.layout))
            weighted = weighted * shrink[:, None] + gl.sum(loaded * weights[:, :, None], 0)
    head = gl.convert_layout(head, gl.SliceLayout(1, weighted.type.layout))[:, None]
    share = gl.convert_layout(1 / totals, gl.SliceLayout(1, weighted.type.layout))[:, None]
    gl.store(out + head * DIM + columns, weighted * share, head < GROUP)
