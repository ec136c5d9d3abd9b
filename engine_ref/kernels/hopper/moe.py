"""The experts' products for large steps, with the copying and the arithmetic on different warps.

It computes what the product in `kernels/moe.py` does. One group of four warps gathers an expert's
tokens and copies its weights into shared memory. Each of the other two multiplies half of those
tokens. There is one program per processor, so the next tile arrives while this one is stored.
"""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from engine_ref.kernels import tiles
from engine_ref.kernels.batch import Linear
from engine_ref.kernels.hopper.layouts import (
    DTYPES,
    at_compile_time,
    by_rows,
    indices,
    jit,
    swizzled,
    warpgroup_product,
)
from engine_ref.kernels.hopper.rings import make_ring, release, to_fill, to_read
from engine_ref.kernels.launch import Pointer, launch_options, wait_for_inputs
from engine_ref.kernels.moe import Moe, Routes

HALF = gl.constexpr(64)  # Tokens for one group of warps.
COLUMNS = gl.constexpr(256)  # Rows of weights in a tile. Gated, half are gate and half are up.
DEPTH = gl.constexpr(64)
STAGES = gl.constexpr(4)
WRITERS = gl.constexpr(129)  # Each copying thread arrives, and so does the copy of the weights.


class HopperMoe(Moe):
    """Takes a large step's products to this kernel, if the weights have 16 bits."""

    def _multiply(
        self, out: Tensor, inputs: Tensor, layer: Linear, routes: Routes, gated: bool
    ) -> None:
        (pairs, height), (experts, _, width) = out.shape, layer.weight.shape
        fits = layer.scales is None and width % 8 == height % 8 == 0
        if not fits or pairs / experts <= tiles.PIPELINED_EXPERT_TOKENS:
            super()._multiply(out, inputs, layer, routes, gated)
            return
        parts = 2 if gated else 1
        block = [parts, COLUMNS.value // parts, DEPTH.value]
        layout = gl.NVMMASharedLayout.get_default_for(block, DTYPES[layer.weight.dtype])
        matrices = TensorDescriptor.from_tensor(layer.weight.view(-1, height, width), block, layout)
        pipelined_moe_matmul_kernel[(self._card.processors,)](
            *(out, inputs, matrices, *routes, gated, height, width, experts),
            **launch_options(self._early),
        )


@jit
def pipelined_moe_matmul_kernel(
    out: Pointer,
    inputs: Pointer,
    matrices: tma.tensor_descriptor,  # [matrix, HEIGHT, WIDTH]. Gate and up are two matrices.
    members: Pointer,
    counts: Pointer,
    CHOICES: gl.constexpr,
    GATED: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    EXPERTS: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = matrices.dtype
    PAIRS_PER_INPUT: gl.constexpr = CHOICES if GATED else 1
    SPAN: gl.constexpr = matrices.block_type.shape[1]  # Columns of the result in one tile.
    buffers = gl.allocate_shared_memory(
        DTYPE, [STAGES, COLUMNS // SPAN, SPAN, DEPTH], matrices.layout
    )
    ring = make_ring(buffers, WRITERS, 2)
    # These share the ring's barriers.
    tokens = gl.allocate_shared_memory(
        DTYPE, [2 * STAGES, HALF, DEPTH], swizzled(HALF, DEPTH, DTYPE)
    )
    hopper.fence_async_shared()
    wait_for_inputs(EARLY)
    shared, lists = (ring, tokens), (members, counts)
    gl.warp_specialize(
        [
            (_multiply, (out, shared, lists, 0, HEIGHT, WIDTH, EXPERTS)),
            (_multiply, (out, shared, lists, 1, HEIGHT, WIDTH, EXPERTS)),
            (_copy, (inputs, matrices, shared, lists, PAIRS_PER_INPUT, HEIGHT, WIDTH, EXPERTS)),
        ],
        [4, 4],  # Warps of the last two groups,
        [216, 72],  # and the registers of each of their threads.
    )


@at_compile_time
def _per_thread(experts: int) -> int:
    """Spread the experts over a warp's 32 threads. Each takes a power of two of them."""
    return 1 << ((experts - 1) // 32).bit_length()


@jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@jit
def _survey(counts: Pointer, EXPERTS: gl.constexpr) -> gl.tuple:
    """Give each expert's tokens, and the tiles of tokens up to and including its own."""
    # Each warp holds every expert, so that no warp waits for another.
    PER_THREAD: gl.constexpr = _per_thread(EXPERTS)
    every = gl.arange(0, 32 * PER_THREAD, gl.BlockedLayout([PER_THREAD], [32], [4], [0]))
    lengths = gl.load(counts + every, every < EXPERTS, 0)
    return lengths, gl.associative_scan(gl.cdiv(lengths, 2 * HALF), 0, _add)


@jit
def _locate(survey: gl.tuple, tile: int) -> gl.tuple:
    """Give a tile's expert, its first place in that expert's list, and the list's length."""
    lengths, ends = survey
    expert = gl.sum((ends <= tile).to(gl.int32), 0)
    first = (tile - gl.max(gl.where(ends <= tile, ends, 0), 0)) * 2 * HALF
    every = gl.arange(0, lengths.shape[0], lengths.type.layout)
    return expert, first, gl.sum(gl.where(every == expert, lengths, 0), 0)


@jit
def _pairs(
    members: Pointer, place: gl.tuple, half: int, EXPERTS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Give the (token, choice) pair in each row of half a tile, or -1 past the list's end."""
    expert, first, length = place
    places = first + half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))
    return gl.load(members + places * EXPERTS + expert, places < length, -1)


@jit
def _all_pairs(
    members: Pointer, place: gl.tuple, EXPERTS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    return _pairs(members, place, 0, EXPERTS, LAYOUT), _pairs(members, place, 1, EXPERTS, LAYOUT)


@jit
def _copy(
    inputs: Pointer,
    matrices: tma.tensor_descriptor,
    shared: gl.tuple,
    lists: gl.tuple,
    PAIRS_PER_INPUT: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    EXPERTS: gl.constexpr,
) -> None:
    """Copy each tile's weights and tokens, `DEPTH` columns at a time."""
    ring, tokens = shared
    members, counts = lists
    PARTS: gl.constexpr = matrices.block_type.shape[0]
    SPAN: gl.constexpr = COLUMNS // PARTS
    ACROSS: gl.constexpr = (HEIGHT + SPAN - 1) // SPAN  # Tiles that share their tokens.
    LAYOUT: gl.constexpr = by_rows(DEPTH, 16, 4)
    survey, depth = _survey(counts, EXPERTS), indices(HALF, DEPTH, LAYOUT)[1][None, :]
    turn, programs = 0, gl.num_programs(0)
    place = _locate(survey, gl.program_id(0) // ACROSS)
    following = _all_pairs(members, place, EXPERTS, LAYOUT)
    for tile in range(gl.program_id(0), gl.max(survey[1], 0) * ACROSS, programs):
        expert, pairs = place[0], following
        # The next tile's pairs are loaded now, so that they have arrived when it begins.
        place = _locate(survey, (tile + programs) // ACROSS)
        following = _all_pairs(members, place, EXPERTS, LAYOUT)
        for first in range(0, WIDTH, DEPTH):
            buffer, filled = to_fill(ring, turn)
            mbarrier.expect(filled, matrices.block_type.nbytes)
            corner = [expert * PARTS, tile % ACROSS * SPAN, first]
            tma.async_copy_global_to_shared(matrices, corner, filled, buffer)
            for half in gl.static_range(2):
                rows = (pairs[half] // PAIRS_PER_INPUT).to(gl.int64)[:, None] * WIDTH
                real = (pairs[half] >= 0)[:, None] & (first + depth < WIDTH)
                target = tokens.index(turn % STAGES * 2 + half)
                async_copy.async_copy_global_to_shared(target, inputs + rows + first + depth, real)
            async_copy.mbarrier_arrive(filled, increment_count=False)
            turn += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@jit
def _multiply(
    out: Pointer,
    shared: gl.tuple,
    lists: gl.tuple,
    PART: gl.constexpr,  # Which half of each tile's tokens.
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    EXPERTS: gl.constexpr,
) -> None:
    """Multiply half of each tile's tokens by its weights, and store the result."""
    ring, tokens = shared
    members, counts = lists
    SPAN: gl.constexpr = ring[0].shape[2]
    ACROSS: gl.constexpr = (HEIGHT + SPAN - 1) // SPAN
    STEPS: gl.constexpr = (WIDTH + DEPTH - 1) // DEPTH
    PRODUCT: gl.constexpr = warpgroup_product(COLUMNS, 16, 4)
    STORED: gl.constexpr = by_rows(COLUMNS // 2, 16, 4)
    survey, turn = _survey(counts, EXPERTS), 0
    for tile in range(gl.program_id(0), gl.max(survey[1], 0) * ACROSS, gl.num_programs(0)):
        place, column = _locate(survey, tile // ACROSS), tile % ACROSS * SPAN
        if place[1] + PART * HALF >= place[2]:  # The expert's list ends before this half.
            for step in range(turn, turn + STEPS):
                to_read(ring, step)
                release(ring, step)
        else:
            pairs = _pairs(members, place, PART, EXPERTS, STORED)
            product = gl.zeros([HALF, COLUMNS], gl.float32, PRODUCT)
            for step in range(turn, turn + STEPS):
                matrix = to_read(ring, step).reshape([COLUMNS, DEPTH]).permute((1, 0))
                vectors = tokens.index(step % STAGES * 2 + PART)
                product = hopper.warpgroup_mma(vectors, matrix, product, is_async=True)
                product = hopper.warpgroup_mma_wait(1, (product,))
                release(ring, step + STAGES - 1, step > turn)  # The step before this has ended.
            product = hopper.warpgroup_mma_wait(0, (product,))
            release(ring, turn + STEPS - 1)
            left, right = _halves(product)
            if SPAN < COLUMNS:  # The halves are gate and up.
                _store(out, gl.fdiv(left * right, 1 + gl.exp(-left)), pairs, column, HEIGHT)
            else:
                _store(out, left, pairs, column, HEIGHT)
                _store(out, right, pairs, column + COLUMNS // 2, HEIGHT)
        turn += STEPS


@jit
def _halves(product: gl.tensor) -> gl.tuple:
    """Split the columns in two. Each thread keeps its own numbers."""
    return gl.split(gl.permute(gl.reshape(product, [HALF, 2, COLUMNS // 2]), (0, 2, 1)))


@jit
def _store(
    out: Pointer, values: gl.tensor, pairs: gl.tensor, column: int, HEIGHT: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = by_rows(COLUMNS // 2, 16, 4)
    columns = column + indices(HALF, COLUMNS // 2, LAYOUT)[1][None, :]
    rows = gl.convert_layout(values.to(out.dtype.element_ty), LAYOUT)
    inside = (pairs >= 0)[:, None] & (columns < HEIGHT)
    gl.store(out + pairs.to(gl.int64)[:, None] * HEIGHT + columns, rows, inside)
