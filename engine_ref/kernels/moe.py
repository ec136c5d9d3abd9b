"""Mixture of experts in Triton, with fixed grids and no sort, so that it fits in a CUDA graph.

Routing appends each (token, choice) pair to its expert's list. The grouped product then gives each
program one tile of one list, and reads only the weights of experts that were chosen.
"""

import torch
import triton.language as tl
from torch import Tensor

from engine_ref.kernels import fp8, tiles
from engine_ref.kernels.batch import Batch, Experts
from engine_ref.kernels.launch import Pointer, jit, launch_options, wait_for_inputs
from engine_ref.kernels.tiles import padded


def moe(
    inputs: Tensor,
    logits: Tensor,
    experts: Experts,
    counts: Tensor,
    batch: Batch,
    early: bool = False,
    shared_bytes: int = 0,
) -> Tensor:
    (tokens, hidden), num_experts = inputs.shape, len(counts)
    pairs, size = tokens * experts.per_token, experts.down.shape[2]
    weights = inputs.new_empty(pairs, dtype=torch.float32)
    members = counts.new_empty(tokens, num_experts)  # [place in the list, expert]
    shape = {"EXPERTS": num_experts, "EXPERT_BLOCK": padded(num_experts), **launch_options(early)}
    moe_route_kernel[(tokens,)](
        *(weights, members, counts, logits, batch.totals, experts.per_token, experts.renormalise),
        num_warps=1,
        **shape,
    )

    middle, out = inputs.new_empty(pairs, size), inputs.new_empty(pairs, hidden)
    first, second = tiles.expert_tiles(pairs / num_experts, shared_bytes)
    for target, source, matrices, scales, tile in (
        (middle, inputs, experts.gate_up, experts.gate_up_scales, first),
        (out, middle, experts.down, experts.down_scales, second),
    ):
        height, width, gated = target.shape[1], source.shape[1], target is middle
        depth = tile.depth_bytes // inputs.element_size()
        group = depth if scales is None else fp8.group_width(width, scales)
        most_tiles = min(num_experts, pairs) + pairs // tile.rows
        moe_matmul_kernel[(-(-height // tile.columns), most_tiles)](
            *(target, source, matrices, scales, weights, members, counts, experts.per_token, gated),
            *(height, width, tile.rows, tile.columns, max(16, min(depth, group)), group),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **shape,
        )
    summed, block = torch.empty_like(inputs), min(padded(hidden), 1024)
    moe_sum_kernel[(tokens, -(-hidden // block))](
        summed, out, experts.per_token, hidden, block, **launch_options(early)
    )
    return summed


@jit
def moe_route_kernel(
    weights: Pointer,
    members: Pointer,
    counts: Pointer,
    logits: Pointer,
    totals: Pointer,
    CHOICES: tl.constexpr,
    RENORMALISE: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    wait_for_inputs(EARLY)
    if token >= tl.load(totals):  # Padding would read the weights of experts that nobody needs.
        return
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    scores = scores.to(tl.float32)
    shares = tl.exp(scores - tl.max(scores))
    choice = tl.full([EXPERT_BLOCK], -1, tl.int32)
    for rank in tl.static_range(CHOICES):
        best = tl.argmax(tl.where(choice < 0, scores, float("-inf")), 0)
        choice = tl.where(expert == best, rank, choice)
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
    weights: Pointer,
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
    else:
        product *= tl.load(weights + pairs, real, 0.0)[:, None]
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
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(EARLY)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        total += tl.load(products + (token * CHOICES + choice) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
