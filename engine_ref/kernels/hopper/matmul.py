"""A matrix product for small batches that reads its weights before its inputs exist.

Such a product is bound by reading weights, and the short kernels between two products leave the
memory idle. So a program starts early, fills a ring of buffers in shared memory with weights, and
only then waits for its inputs. Each buffer is filled again as soon as it has been multiplied.

A matrix with too few rows to occupy every processor is *folded*: each row of the weights and of
the inputs is read as two rows of half the length. The products of like halves add up to the result.
"""

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from engine_ref.kernels import fp8, tiles
from engine_ref.kernels.batch import Activations, Linear
from engine_ref.kernels.hopper.layouts import (
    DTYPES,
    by_rows,
    indices,
    jit,
    jit_for_any,
    swizzled,
    warpgroup_product,
)
from engine_ref.kernels.launch import Pointer, launch_options, wait_for_inputs
from engine_ref.kernels.matmul import Matmul


class HopperMatmul(Matmul):
    """Takes a product to this kernel where it is the faster, unless their weights need widening."""

    def _launch(
        self, inputs: Activations, layer: Linear, out: Tensor | None, gated: bool
    ) -> Tensor:
        values, input_scales = inputs[:2] if isinstance(inputs, fp8.Scaled) else (inputs, None)
        tokens, (height, width) = len(values), layer.weight.shape
        by_row = layer.scales is None or layer.scales.shape[1] == 1
        fits = values.dtype == layer.weight.dtype and by_row and width % 32 == height % 8 == 0
        if gated or not fits or not tiles.streaming_pays(tokens):
            return super()._launch(inputs, layer, out, gated)
        if out is None:
            out = values.new_empty((tokens, height), dtype=inputs.dtype)
        tile = tiles.stream_tile(tokens, height, values.itemsize, self._card)

        def described(matrix: Tensor, rows: int) -> TensorDescriptor:
            layout = swizzled(rows, tile.depth, DTYPES[matrix.dtype])
            folded = matrix.view(len(matrix) * tile.fold, -1)
            return TensorDescriptor.from_tensor(folded, [rows, tile.depth], layout)

        streaming_matmul_kernel[(tile.programs,)](
            *(out, described(values, tile.tokens), input_scales),
            *(described(layer.weight, tile.rows), layer.scales, layer.bias, tokens),
            HEIGHT=height,
            STEPS=-(-width // (tile.fold * tile.depth)),
            TOKEN_TILES=-(-tokens * tile.fold // tile.tokens),
            FOLD=tile.fold,
            STAGES=tile.stages,
            num_warps=tile.rows // 16,
            **launch_options(self._early),
        )
        return out


@jit_for_any("tokens")
def streaming_matmul_kernel(
    out: Pointer,
    inputs: tma.tensor_descriptor,
    input_scales: Pointer,
    weight: tma.tensor_descriptor,
    weight_scales: Pointer,
    bias: Pointer,
    tokens: int,
    HEIGHT: gl.constexpr,
    STEPS: gl.constexpr,  # Buffers that a program multiplies for one tile of the result.
    TOKEN_TILES: gl.constexpr,
    FOLD: gl.constexpr,
    STAGES: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = weight.block_type.shape[0]
    TOKENS: gl.constexpr = inputs.block_type.shape[0]
    DEPTH: gl.constexpr = weight.block_type.shape[1]
    BYTES: gl.constexpr = weight.block_type.nbytes + inputs.block_type.nbytes
    PLAN: gl.constexpr = (ROWS, TOKENS, DEPTH, STEPS, TOKEN_TILES)
    weights = gl.allocate_shared_memory(weight.dtype, [STAGES, ROWS, DEPTH], weight.layout)
    vectors = gl.allocate_shared_memory(inputs.dtype, [STAGES, TOKENS, DEPTH], inputs.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(STAGES):
        mbarrier.init(filled.index(each), count=1)
    hopper.fence_async_shared()
    all_tiles = gl.cdiv(HEIGHT * FOLD, ROWS) * TOKEN_TILES
    steps = gl.cdiv(all_tiles - gl.program_id(0), gl.num_programs(0)) * STEPS

    for step in range(gl.minimum(STAGES, steps)):
        row, _, column = _corner(step, PLAN)
        mbarrier.expect(filled.index(step), BYTES)
        tma.async_copy_global_to_shared(
            weight, [row, column], filled.index(step), weights.index(step)
        )
    wait_for_inputs(EARLY)
    for step in range(gl.minimum(STAGES, steps)):
        _, token, column = _corner(step, PLAN)
        tma.async_copy_global_to_shared(
            inputs, [token, column], filled.index(step), vectors.index(step)
        )

    LAYOUT: gl.constexpr = warpgroup_product(
        TOKENS, weight.dtype.primitive_bitwidth, gl.num_warps()
    )
    rows, columns = indices(ROWS, TOKENS, LAYOUT)
    for first_step in range(0, steps, STEPS):
        first_row, first_token, _ = _corner(first_step, PLAN)
        own_rows = gl.minimum((first_row + rows) // FOLD, HEIGHT - 1)
        if weight_scales is not None:  # Loaded here, so that they arrive while the loop runs.
            row_scales = gl.load(weight_scales + own_rows)
            own_tokens = gl.minimum((first_token + columns) // FOLD, tokens - 1)
            token_scales = gl.load(input_scales + own_tokens)
        product = gl.zeros([ROWS, TOKENS], gl.float32, LAYOUT)
        for step in range(first_step, first_step + STEPS):
            mbarrier.wait(filled.index(step % STAGES), step // STAGES % 2)
            left, right = weights.index(step % STAGES), vectors.index(step % STAGES)
            product = hopper.warpgroup_mma(left, right.permute((1, 0)), product, is_async=True)
            product = hopper.warpgroup_mma_wait(1, (product,))
            # The step before this one has ended, so its buffer can take a later step's tiles.
            later = step - 1 + STAGES
            row, token, column = _corner(later, PLAN)
            free, more = later % STAGES, (step > 0) & (later < steps)
            ready, left, right = filled.index(free), weights.index(free), vectors.index(free)
            mbarrier.expect(ready, BYTES, more)
            tma.async_copy_global_to_shared(weight, [row, column], ready, left, more)
            tma.async_copy_global_to_shared(inputs, [token, column], ready, right, more)
        product = hopper.warpgroup_mma_wait(0, (product,))

        if weight_scales is not None:
            product *= row_scales[:, None] * token_scales[None, :]
        if bias is not None:
            product += gl.load(bias + own_rows).to(gl.float32)[:, None] / FOLD
        if FOLD > 1:
            product = gl.where(rows[:, None] % FOLD == columns[None, :] % FOLD, product, 0.0)
            halves = gl.reshape(product, [ROWS // FOLD, FOLD, TOKENS // FOLD, FOLD])
            summed = gl.sum(gl.sum(halves, 3), 1)
        else:
            summed = product
        _store(out, summed, first_row // FOLD, first_token // FOLD, tokens, HEIGHT)


@jit
def _corner(step: int, PLAN: gl.constexpr) -> gl.tuple:
    """Find the first row, token and column that this program multiplies at one of its steps."""
    ROWS, TOKENS, DEPTH, STEPS, TOKEN_TILES = PLAN
    tile = gl.program_id(0) + step // STEPS * gl.num_programs(0)
    return tile // TOKEN_TILES * ROWS, tile % TOKEN_TILES * TOKENS, step % STEPS * DEPTH


@jit
def _store(
    out: Pointer,
    product: gl.tensor,  # [row, token]
    first_row: int,
    first_token: int,
    tokens: int,
    HEIGHT: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = by_rows(product.shape[0], 16, gl.num_warps())
    turned = gl.convert_layout(gl.permute(product.to(out.dtype.element_ty), (1, 0)), LAYOUT)
    token, row = indices(turned.shape[0], turned.shape[1], LAYOUT)
    token, row = first_token + token[:, None], gl.multiple_of(first_row, 16) + row[None, :]
    gl.store(out + token * HEIGHT + row, turned, (token < tokens) & (row < HEIGHT))
