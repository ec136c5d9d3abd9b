"""The bookkeeping of speculation in Triton, with one program for each decode.

These run before and after a step's graph, and the host waits for none of them. `plain_drafts.py`
has their twins, and says what each one does.
"""

import triton.language as tl
from torch import Tensor

from engine_ref.kernels import plain_drafts
from engine_ref.kernels.batch import Batch
from engine_ref.kernels.launch import Pointer, jit, jit_for_any
from engine_ref.kernels.tiles import padded

LONGEST_MATCH = tl.constexpr(plain_drafts.LONGEST_MATCH)
SEARCHED_AT_ONCE = tl.constexpr(2048)  # Positions.
PER_MATCHED_TOKEN = tl.constexpr(1 << 27)  # In a match's score. Its end breaks ties.


def place(
    batch: Batch, decodes: int, draw_positions: Tensor, slack: Tensor, heads: Tensor, offset: int
) -> None:
    place_drafts_kernel[(decodes,)](
        _indices(batch), draw_positions, slack, heads, offset, padded(batch.width), num_warps=1
    )


def look_up(batch: Batch, decodes: int) -> None:
    table = batch.token_table
    look_up_drafts_kernel[(decodes,)](
        _indices(batch), table, table.stride(0), padded(batch.width), num_warps=8
    )


def accept(batch: Batch, decodes: int, tokens: Tensor, heads: Tensor, pinned: int) -> Tensor:
    accepted, table = tokens.new_empty(decodes), batch.token_table
    accept_drafts_kernel[(decodes,)](
        *(accepted, _indices(batch), table, table.stride(0), tokens, heads, pinned),
        padded(batch.width),
        num_warps=1,
    )
    return accepted


def _indices(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    return batch.query_starts, batch.rows, batch.positions


@jit
def _run(indices: tl.tuple) -> tl.tuple:
    """Give this decode's first token in the step, its number of drafts, its row and position."""
    query_starts, rows, positions = indices
    first = tl.load(query_starts + tl.program_id(0))
    drafts = tl.load(query_starts + tl.program_id(0) + 1) - first - 1
    return first, drafts, tl.load(rows + first).to(tl.int64), tl.load(positions + first)


@jit_for_any("offset")
def place_drafts_kernel(
    indices: tl.tuple,
    draw_positions: Pointer,
    slack: Pointer,
    heads: Pointer,
    offset: int,
    WIDTH: tl.constexpr,
) -> None:
    first, drafts, row, _ = _run(indices)
    if tl.load(slack + tl.program_id(0)) > 0:
        places = tl.arange(0, WIDTH)
        positions = tl.load(heads + row) + offset + places
        tl.store(indices[2] + first + places, positions, places <= drafts)
        tl.store(draw_positions + first + places, positions + 1, places <= drafts)


@jit
def look_up_drafts_kernel(
    indices: tl.tuple, token_table: Pointer, row_stride: int, WIDTH: tl.constexpr
) -> None:
    _, drafts, row, position = _run(indices)
    if drafts == 0:
        return
    history = token_table + row * row_stride
    best = tl.full([SEARCHED_AT_ONCE], -1, tl.int32)
    for start in range(0, position, SEARCHED_AT_ONCE):
        ends = start + tl.arange(0, SEARCHED_AT_ONCE)
        matching, lengths = ends < position, tl.zeros([SEARCHED_AT_ONCE], tl.int32)
        for back in tl.static_range(LONGEST_MATCH):
            wanted = tl.load(history + tl.maximum(position - back, 0))
            found = tl.load(history + ends - back, (ends >= back) & (ends < position), -1)
            matching &= found == wanted
            lengths += matching.to(tl.int32)
        best = tl.maximum(best, tl.where(ends < position, lengths * PER_MATCHED_TOKEN + ends, -1))
    end = tl.minimum(tl.max(best) & (PER_MATCHED_TOKEN - 1), position - 1)
    places = tl.arange(0, WIDTH)
    following = tl.load(history + end + 1 + places % (position - end))
    tl.store(history + position + 1 + places, following, places < drafts)


@jit_for_any("pinned")
def accept_drafts_kernel(
    accepted: Pointer,
    indices: tl.tuple,
    token_table: Pointer,
    row_stride: int,
    tokens: Pointer,
    heads: Pointer,
    pinned: int,
    WIDTH: tl.constexpr,
) -> None:
    first, drafts, row, position = _run(indices)
    places = tl.arange(0, WIDTH)
    following = token_table + row * row_stride + position + 1 + places
    sampled = tl.load(tokens + first + places, places <= drafts, 0)
    right = sampled == tl.load(following, places < drafts, -1)
    right = tl.where(pinned >= 0, places < pinned, right) & (places < drafts)
    count = tl.min(tl.where(right, drafts, tl.minimum(places, drafts)))
    tl.store(following, sampled, places <= count)
    tl.store(heads + row, position + count + 1)
    tl.store(accepted + tl.program_id(0), count)
