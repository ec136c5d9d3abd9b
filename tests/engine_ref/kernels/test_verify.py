"""Attention for decodes with drafts, and the kernels that place, look up and accept them."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from engine_ref.kernels import drafts, fp8, plain, plain_drafts
from engine_ref.kernels.attention import TritonAttention
from engine_ref.kernels.batch import LayerCache, Norm, Rotary
from engine_ref.kernels.plain_attention import PlainAttention
from engine_ref.runner.inputs import Shape
from engine_ref.runner.trials import made_up_step
from tests.engine_ref.kernels.dense import dense_attention, poison_unwritten

# Runs that begin a sequence, cross a block, cross a part, and end just before an empty part.
DECODES = [(0, 4), (14, 3), (126, 4), (124, 1), (128, 2), (300, 4)]
STEPS = {"decodes": DECODES, "beside a prompt": [(126, 4), (3, 1), (150, 45)]}
BOTH = pytest.mark.parametrize("kernels", [plain_drafts, drafts], ids=["twin", "triton"])


def step(spans, attention, block_shape, device, dtype, width=4, short=False):
    """With room to spare, as in a graph, and NaN wherever no token was written."""
    tokens, mixed = sum(count for _, count in spans) + 3, any(count > width for _, count in spans)
    shape = Shape(tokens, tokens, mixed, short, verifies=True)
    batch, cache = made_up_step(spans, block_shape, attention, device, dtype, shape, (), width, 7)
    poison_unwritten(cache, batch, spans)
    return batch, cache


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(
    ("group", "kv_heads", "dim", "block_size", "window"), [(3, 2, 32, 16, 0), (7, 1, 80, 8, 100)]
)
def test_the_kernel_and_its_twin_equal_dense_attention(
    name, group, kv_heads, dim, block_size, window, device, dtype, early, assert_close
):
    ours = TritonAttention(group, dim * dtype.itemsize, 99 << 10, early)
    batch, cache = step(STEPS[name], ours, (block_size, kv_heads, dim), device, dtype)
    queries = torch.randn(len(batch.rows), group * kv_heads, dim, device=device, dtype=dtype)
    expected = dense_attention(queries, cache, batch, STEPS[name], window)
    for attention in (ours, PlainAttention(block_size)):
        assert_close(attention.bind(batch)(queries, cache, window)[: len(expected)], expected)


@pytest.mark.parametrize(
    ("group", "dim", "width", "window", "normed", "narrow"),
    [(4, 32, 4, 0, True, False), (3, 48, 8, 100, False, False), (4, 32, 4, 0, True, True)],
)
def test_the_fused_kernel_equals_rope_and_then_attention(
    group, dim, width, window, normed, narrow, device, early
):
    dtype, spans = torch.float16, [*DECODES, (250, width)]
    ours = TritonAttention(group, dim * 2, 227 << 10, early)
    kv_dtype = fp8.DTYPE if narrow else dtype
    batch, cache = step(spans, ours, (16, 2, dim), device, kv_dtype, width, short=True)
    poison_unwritten(cache, batch, [(start, 0) for start, _ in spans])
    angles = torch.randn(320, dim // 2, device=device)
    norms = [Norm(torch.randn(dim, device=device, dtype=dtype), 1e-6) for _ in range(2)]
    rotary = Rotary(torch.cat([angles.cos(), angles.sin()], 1), *(norms if normed else [None] * 2))
    qkv = torch.randn(len(batch.rows), (group + 2) * 2 * dim, device=device, dtype=dtype)
    twin = LayerCache(*(part.clone() for part in cache))
    queries = plain.rope_store_kv(qkv, rotary, twin, batch)

    actual = ours.bind_fused(batch)(qkv, rotary, cache, window)
    stored = LayerCache(*(part.float() for part in cache))
    for part, expected in zip(stored, twin, strict=True):  # The last block is the spare one.
        limit = 0.13 if narrow else 5e-3
        wide = expected[:-1].float()
        torch.testing.assert_close(part[:-1], wide, atol=5e-3, rtol=limit, equal_nan=True)
    expected = dense_attention(queries, stored, batch, spans, window)
    torch.testing.assert_close(actual[: len(expected)].double(), expected, atol=1e-2, rtol=0)


def test_on_a_cpu_a_draft_gets_the_same_bits_as_a_decode():
    """In bfloat16 the least difference grows, and soon changes a token."""
    cpu, attention = torch.device("cpu"), PlainAttention(16)
    for start in range(30, 700, 47):
        batch, cache = step([(start, 4)], attention, (16, 2, 64), cpu, torch.bfloat16)
        queries = torch.randn(len(batch.rows), 6, 64, dtype=torch.bfloat16)
        together = attention.bind(batch)(queries, cache, 0)
        for place in range(4):
            own = slice(place, place + 1)
            one = {"totals": torch.tensor([1, 1]), "query_starts": torch.tensor([0, 1]), "width": 1}
            alone = replace(batch, rows=batch.rows[own], positions=batch.positions[own], **one)
            assert torch.equal(attention.bind(alone)(queries[own], cache, 0), together[own])


def rows_of(histories, counts, device):
    """A step in which each row has this history and then so many drafts."""
    spans = [(len(tokens) - 1, 1 + count) for tokens, count in zip(histories, counts, strict=True)]
    batch, _ = step(spans, PlainAttention(16), (16, 1, 2), device, torch.float32, width=5)
    batch.token_table.fill_(99)
    for row, tokens in enumerate(histories):
        batch.token_table[row, : len(tokens)] = torch.tensor(tokens)
    return batch


@BOTH
def test_drafts_follow_the_latest_of_the_longest_matches(kernels, device):
    cases = [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),  # A longer match beats a later one.
        ([2, 3, 4, 2, 5, 6, 2], [5, 6]),
        ([8, 1, 2, 1, 2], [1, 2, 1, 2]),  # It repeats past the end.
        ([1, 2, 3], [3, 3]),
        ([7], [7]),
        ([5, 5, 5], []),
        ([*range(100, 2300), 2198, 2199], [2200, 2201, 2202]),  # Past the first 2,048 positions.
    ]
    batch = rows_of([history for history, _ in cases], [len(want) for _, want in cases], device)
    kernels.look_up(batch, len(cases))
    for row, (history, want) in enumerate(cases):
        expected = [*history, *want, 99]
        assert batch.token_table[row, : len(expected)].tolist() == expected


@BOTH
@pytest.mark.parametrize(("pinned", "accepted"), [(-1, [3, 1, 0, 0]), (2, [2, 2, 1, 0])])
def test_drafts_are_accepted_up_to_the_first_that_differs(kernels, pinned, accepted, device):
    batch = rows_of([[1, 1]] * 4, [3, 3, 1, 0], device)
    batch.token_table[:2, 2:5] = torch.tensor([4, 5, 6])
    samples = [[4, 5, 6, 7], [4, 8, 6, 7], [3, 99], [99]]
    tokens = torch.tensor([token for run in samples for token in run]).int().to(device)
    heads = torch.zeros(4, dtype=torch.int32, device=device)
    assert kernels.accept(batch, 4, tokens, heads, pinned).tolist() == accepted
    assert heads.tolist() == [2 + count for count in accepted]
    for row, count in enumerate(accepted):
        assert batch.token_table[row, 2 : 3 + count].tolist() == samples[row][: count + 1]


@BOTH
def test_only_decodes_with_slack_move_to_their_heads(kernels, device):
    batch = rows_of([[1] * 4] * 3, [2, 1, 0], device)
    draw_positions = batch.positions + 1
    slack, heads = torch.tensor([[3, 0, 1], [6, 9, 4]], dtype=torch.int32, device=device)
    kernels.place(batch, 3, draw_positions, slack, heads, -1)
    assert batch.positions.tolist() == [5, 6, 7, 3, 4, 3, 0, 0, 0]
    assert torch.equal(draw_positions, batch.positions + 1)
