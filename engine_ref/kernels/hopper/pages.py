"""Copies tiles of a paged KV cache into shared memory.

A processor's loads return in order, so a look-up in the block table waits for every copy before
it. The kernels therefore look up many blocks at once, well before they need them.
"""

import triton.experimental.gluon.language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from engine_ref.kernels.hopper.layouts import by_rows, indices, jit
from engine_ref.kernels.launch import Pointer

BLOCKS_AT_ONCE = gl.constexpr(32)  # One for each thread of a warp.


@jit
def look_up(table: Pointer, first: int, end: int, BLOCK_SIZE: gl.constexpr) -> gl.tensor:
    """Give the ids of the blocks from position `first` on, which is the start of a block."""
    places = gl.arange(0, BLOCKS_AT_ONCE, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return gl.load(table + first // BLOCK_SIZE + places, places * BLOCK_SIZE < end - first, 0)


@jit
def addresses(
    cache: Pointer,
    tile: gl.tuple,  # Block ids, how many positions into them it starts, and how many exist there.
    KEYS: gl.constexpr,
    WIDTH: gl.constexpr,
    BLOCK_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> gl.tuple:
    """Give the address of each number in a tile, and whether its position has been written."""
    ids, skipped, written = tile
    LAYOUT: gl.constexpr = by_rows(WIDTH, cache.dtype.element_ty.primitive_bitwidth, gl.num_warps())
    places, columns = indices(KEYS, WIDTH, LAYOUT)
    blocks = gl.gather(ids, skipped // BLOCK_SIZE + places // BLOCK_SIZE, 0)
    starts = gl.multiple_of(cache + blocks.to(gl.int64) * (BLOCK_SIZE * KV_HEADS * WIDTH), 16)
    offsets = places[:, None] % BLOCK_SIZE * (KV_HEADS * WIDTH) + columns[None, :]
    return starts[:, None] + offsets, places[:, None] < written


@jit
def copy_tile(
    target: gl.shared_memory_descriptor,
    cache: Pointer,
    tile: gl.tuple,
    BLOCK_SIZE: gl.constexpr,
    KV_HEADS: gl.constexpr,
) -> None:
    """Start the copy. Positions not yet written may hold anything, so they arrive as zero."""
    KEYS: gl.constexpr = target.shape[0]
    WIDTH: gl.constexpr = target.shape[1]
    places, real = addresses(cache, tile, KEYS, WIDTH, BLOCK_SIZE, KV_HEADS)
    async_copy.async_copy_global_to_shared(target, places, real)
