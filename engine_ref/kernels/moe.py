"""Mixture of experts in Triton, with fixed grids and no sort, so that it fits in a CUDA graph.

Routing appends each (token, choice) pair to its expert's list. The grouped product then gives each
program one tile of one list, and reads only the weights of experts that were chosen.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from engine_ref.kernels import fp8, tiles
from engine_ref.kernels.batch import Batch, Experts, Linear
from engine_ref.kernels.launch import Pointer, jit, launch_options, wait_for_inputs
from engine_ref.kernels.tiles import padded


class Routes(NamedTuple):
    """Where a step's tokens go. A pair is a token and one of its choices."""

    members: Tensor  # [place in the expert's list, expert]: a pair
    counts: Tensor  # [expert]: the length of its list
    choices: int  # For each token.


class Moe:
    """Routes the tokens, runs the experts' two products, and sums each token's results."""

    def __init__(self, card: tiles.Card, early: bool) -> None:
        self._card, self._early = card, early

    def __call__(
        self, inputs: Tensor, logits: Tensor, experts: Experts, counts: Tensor, batch: Batch
    ) -> Tensor:
        (tokens, hidden), choices = inputs.shape, experts.per_token
        pairs, options = tokens * choices, launch_options(self._early)
        weights = inputs.new_empty(pairs, dtype=torch.float32)
        routes = Routes(counts.new_empty(tokens, len(counts)), counts, choices)
        moe_route_kernel[(tokens,)](
            *(logits, batch.totals, weights, *routes, experts.renormalise),
            EXPERTS=len(counts),
            EXPERT_BLOCK=padded(len(counts)),
            num_warps=1,
            **options,
        )
        middle = inputs.new_empty(pairs, experts.down.shape[2])
        out = inputs.new_empty(pairs, hidden)
        gate_up = Linear(experts.gate_up, scales=experts.gate_up_scales)
        self._multiply(middle, inputs, gate_up, routes, gated=True)
        down = Linear(experts.down, scales=experts.down_scales)
        self._multiply(out, middle, down, routes, gated=False)
        summed, block = torch.empty_like(inputs), min(padded(hidden), 1024)
        moe_sum_kernel[(tokens, -(-hidden // block))](
            summed, out, weights, choices, hidden, block, **options
        )
        return summed

    def _multiply(
        self, out: Tensor, inputs: Tensor, layer: Linear, routes: Routes, gated: bool
    ) -> None:
        """Multiply each pair by its expert's matrix. `layer` holds the matrices of all experts."""
        (pairs, height), (experts, _, width) = out.shape, layer.weight.shape
        first, second = tiles.expert_tiles(pairs / experts, self._card.shared_bytes)
        tile = first if gated else second
        depth = tile.depth_bytes // inputs.element_size()
        group = depth if layer.scales is None else fp8.group_width(width, layer.scales)
        most_tiles = min(experts, pairs) + pairs // tile.rows
        moe_matmul_kernel[(-(-height // tile.columns), most_tiles)](
            *(out, inputs, layer.weight, layer.scales, *routes, gated, height, width),
            *(tile.rows, tile.columns, max(16, min(depth, group)), group, experts, padded(experts)),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **launch_options(self._early),
        )


@jit
def moe_route_kernel(
    logits: Pointer,
    totals: Pointer,
    weights: Pointer,
    members: Pointer,
    counts: Pointer,
    CHOICES: tl.constexpr,
    RENORMALISE: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    is_padding = token >= tl.load(totals)
    wait_for_inputs(EARLY)
    if is_padding:  # It would read the weights of experts that nobody needs.
        return
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    scores = scores.to(tl.float32)
    shares = tl.exp(scores - tl.max(scores))
    choice = tl.full([EXPERT_BLOCK], -1, tl.int32)
    # These integers are in the order of the scores. A warp finds their maximum in one instruction.
    bits = scores.to(tl.int32, bitcast=True)
    order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    for rank in tl.static_range(CHOICES):
        best = tl.min(tl.where(order == tl.max(order), expert, EXPERT_BLOCK))
        choice = tl.where(expert == best, rank, choice)
        order = tl.where(expert == best, -0x7FFFFFFF - 1, order)
    chosen = (choice >= 0) & (expert < EXPERTS)
    total = tl.sum(tl.where(chosen, shares, 0.0) if RENORMALISE else shares)
    pair = token * CHOICES + choice
    tl.store(weights + pair, shares / total, chosen)
    place = tl.atomic_add(counts + expert, 1, chosen, sem="relaxed")
    tl.store(members + place * EXPERTS + expert, pair, chosen)


@jit
def moe_matmul_kernel(
    out: Pointer,
    inputs: Pointer,
    matrices: Pointer,
    scales: Pointer,
    members: Pointer,
    counts: Pointer,
    CHOICES: tl.constexpr,
    GATED: tl.constexpr,  # The first product: it reads tokens, and applies SiLU × up.
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,  # Columns of FP8 weights that share a scale.
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tile, every = tl.program_id(1), tl.arange(0, EXPERT_BLOCK)
    wait_for_inputs(EARLY)
    lengths = tl.load(counts + every, every < EXPERTS, 0)
    sizes = tl.cdiv(lengths, ROWS)
    before = tl.cumsum(sizes, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(before, sizes, 0))) * ROWS + tl.arange(0, ROWS)
    real = places < tl.sum(tl.where(every == expert, lengths, 0))
    pairs = tl.load(members + places * EXPERTS + expert, real, 0).to(tl.int64)

    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    vectors = inputs + (pairs // CHOICES if GATED else pairs)[:, None] * WIDTH
    rows = expert.to(tl.int64) * (2 if GATED else 1) * HEIGHT + columns[None, :]
    product, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, WIDTH, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        left = tl.load(vectors + depth[None, :], real[:, None] & (depth < WIDTH)[None, :], 0.0)
        wanted = (columns < HEIGHT)[None, :]
        product = _product(product, left, matrices, scales, rows, wanted, first, WIDTH, GROUP)
        if GATED:
            up = _product(up, left, matrices, scales, rows + HEIGHT, wanted, first, WIDTH, GROUP)
    if GATED:
        product *= tl.sigmoid(product) * up
    inside = real[:, None] & (columns < HEIGHT)[None, :]
    tl.store(out + pairs[:, None] * HEIGHT + columns[None, :], product, inside)


@jit
def _product(
    total: tl.tensor,
    left: tl.tensor,
    matrices: Pointer,
    scales: Pointer,
    rows: tl.tensor,  # [1, column of the output]
    wanted: tl.tensor,
    first: int,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    depth = first + tl.arange(0, left.shape[1])[:, None]
    right = tl.load(matrices + rows * WIDTH + depth, wanted & (depth < WIDTH), 0.0)
    if scales is None:
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        scale = tl.load(scales + rows * tl.cdiv(WIDTH, GROUP) + first // GROUP, wanted, 0.0)
        total += tl.dot(left, right.to(left.dtype), input_precision="ieee") * scale
    return total


@jit
def moe_sum_kernel(
    out: Pointer,
    products: Pointer,  # [token, choice, WIDTH]
    weights: Pointer,  # [token, choice]
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(EARLY)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        product = tl.load(products + pair * WIDTH + columns, columns < WIDTH)
        total += product * tl.load(weights + pair)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
