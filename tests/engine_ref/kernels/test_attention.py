import pytest
import torch

pytest.importorskip("triton")

from engine_ref.kernels import fp8, plain, tiles
from engine_ref.kernels.attention import TritonAttention
from engine_ref.kernels.batch import LayerCache, Norm, Rotary
from engine_ref.kernels.plain_attention import PlainAttention
from engine_ref.runner.inputs import Shape
from engine_ref.runner.trials import made_up_step
from tests.engine_ref.kernels.dense import dense_attention, poison_unwritten

STEPS = {
    "decodes": [(0, 1), (15, 1), (16, 1), (127, 1), (128, 1), (300, 1)],
    "one long decode": [(1200, 1)],
    "prompts": [(0, 2), (0, 70), (0, 33)],
    "more prompts than programs": [(index, 2) for index in range(11)],
    "mixed": [(140, 1), (3, 1), (150, 45), (0, 9)],
}


def step(spans, attention, kv_heads, dim, block_size, device, dtype, prefixes=(), short=False):
    """With room to spare, as in a graph, and NaN wherever no token was written."""
    mixed = any(count > 1 for _, count in spans) or bool(prefixes)
    shape = Shape(sum(count for _, count in spans) + 3, len(spans) + 3, mixed, short)
    block_shape = (block_size, kv_heads, dim)
    batch, cache = made_up_step(spans, block_shape, attention, device, dtype, shape, prefixes)
    poison_unwritten(cache, batch, spans)
    return batch, cache


def ours(group, dim, dtype, early):
    return TritonAttention(group, dim * dtype.itemsize, shared_bytes=99 << 10, early=early)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("window", [0, 37])
def test_the_twin_equals_dense_attention(name, window, device):
    attention = PlainAttention(16)
    batch, cache = step(STEPS[name], attention, 2, 32, 16, device, torch.float32)
    queries = torch.randn(len(batch.rows), 6, 32, device=device)
    expected = dense_attention(queries, cache, batch, STEPS[name], window)
    actual = attention.bind(batch)(queries, cache, window)
    torch.testing.assert_close(actual[: len(expected)], expected.float(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(
    ("group", "kv_heads", "dim", "block_size", "window"), [(3, 2, 32, 16, 0), (4, 1, 80, 8, 100)]
)
def test_kernels_equal_the_twin(
    name, group, kv_heads, dim, block_size, window, device, dtype, early, assert_close
):
    attention = ours(group, dim, dtype, early)
    batch, cache = step(STEPS[name], attention, kv_heads, dim, block_size, device, dtype)
    queries = torch.randn(len(batch.rows), group * kv_heads, dim, device=device, dtype=dtype)
    real = int(batch.totals[0])
    wide = LayerCache(cache.keys.float(), cache.values.float())
    expected = PlainAttention(block_size).bind(batch)(queries.float(), wide, window)
    assert_close(attention.bind(batch)(queries, cache, window)[:real], expected[:real])


def test_a_model_with_fewer_kv_heads_cuts_its_decodes_finer(device, early, monkeypatch):
    monkeypatch.setattr(tiles, "DECODE_SPLITS", 8)
    spans, items = [(1000, 1), (700, 1), (900, 1)], {}
    for kv_heads in (8, 2):
        attention = TritonAttention(1, 128, 99 << 10, early, kv_heads=kv_heads)
        batch, cache = step(spans, attention, kv_heads, 32, 16, device, torch.float32)
        queries = torch.randn(len(batch.rows), kv_heads, 32, device=device)
        actual = attention.bind(batch)(queries, cache, 0)[: len(spans)]
        torch.testing.assert_close(actual, dense_attention(queries, cache, batch, spans, 0).float())
        items[kv_heads] = int((batch.decode_items[:, 0] >= 0).sum())
    assert items == {8: 8, 2: 22}  # Parts of 384 positions, and of 128.


def test_kernels_read_an_fp8_cache(device, early):
    attention, spans = ours(3, 32, torch.float16, early), STEPS["mixed"]
    batch, cache = step(spans, attention, 2, 32, 16, device, fp8.DTYPE)
    queries = torch.randn(len(batch.rows), 6, 32, device=device, dtype=torch.float16)
    queries[2:] = queries[2:].to(fp8.DTYPE)  # A prompt's are rounded, as the keys were.
    expected = dense_attention(queries, LayerCache(*(p.float() for p in cache)), batch, spans, 0)
    for each in (attention, PlainAttention(16)):
        actual = each.bind(batch)(queries, cache, 0)[: len(expected)]
        torch.testing.assert_close(actual, expected.half(), atol=3e-3, rtol=0)


@pytest.mark.parametrize("window", [0, 150])
def test_a_shared_prefix_is_read_once(window, device, early, monkeypatch):
    monkeypatch.setattr("engine_ref.runner.decodes.LEAST_SAVING", 128)
    attention = ours(3, 32, torch.float32, early)
    spans = [(300, 1), (400, 1), (290, 1), (272, 1), (900, 1), (280, 5)]
    batch, cache = step(spans, attention, 2, 32, 16, device, torch.float32, prefixes=(17, 16))
    sharers, starts, ends = batch.prefix_items[batch.prefix_items[:, 0] >= 0][:, [1, 3, 4]].T
    assert (ends - starts).sum() == 2 * 256
    assert (sharers * (ends - starts)).sum() == 5 * 256
    queries = torch.randn(len(batch.rows), 6, 32, device=device)
    expected = dense_attention(queries, cache, batch, spans, window)
    actual = attention.bind(batch)(queries, cache, window)[: len(expected)]
    torch.testing.assert_close(actual, expected.float())


@pytest.mark.parametrize(
    ("dim", "normed", "window", "narrow"), [(32, True, 0, False), (80, False, 100, True)]
)
def test_the_fused_kernel_equals_rope_then_attention(
    dim, normed, window, narrow, device, dtype, early, assert_close
):
    if narrow and dtype == torch.float32:
        narrow = False  # FP8 goes with 16 bits.
    attention = TritonAttention(3, dim * dtype.itemsize, 227 << 10, early)
    spans, kv_dtype = [(0, 1), (127, 1), (128, 1), (600, 1)], fp8.DTYPE if narrow else dtype
    batch, cache = step(spans, attention, 2, dim, 16, device, kv_dtype, short=True)
    twin_cache = LayerCache(*(part.clone() for part in cache))
    gains = torch.rand(2, dim, device=device, dtype=dtype) + 0.5
    norms = [Norm(gain, 1e-6) if normed else None for gain in gains]
    angles = torch.rand(601, dim // 2, device=device) * 7
    rotary = Rotary(torch.cat([angles.cos(), angles.sin()], 1), *norms)
    qkv = torch.randn(len(batch.rows), 10 * dim, device=device, dtype=dtype)
    actual = attention.bind_fused(batch)(qkv, rotary, cache, window)[:4]
    queries = plain.rope_store_kv(qkv, rotary, twin_cache, batch)
    cache, twin_cache = (LayerCache(*(p.float() for p in each)) for each in (cache, twin_cache))
    assert_close(actual, dense_attention(queries, cache, batch, spans, window))
    for part, twin in zip(cache, twin_cache, strict=True):
        tolerance = {"rtol": 1 / 7 if narrow else 0.02, "atol": 0.05, "equal_nan": True}
        torch.testing.assert_close(part[:-1], twin[:-1], **tolerance)


def test_every_layer_can_join_split_decodes(device, early):
    attention = ours(2, 32, torch.float32, early)
    batch, cache = step([(700, 1)], attention, 1, 32, 16, device, torch.float32)
    assert (batch.decode_items[:, 0] == 0).sum() > 1
    attend = attention.bind(batch)
    for _ in range(3):
        queries = torch.randn(len(batch.rows), 2, 32, device=device)
        expected = dense_attention(queries, cache, batch, [(700, 1)], 0)
        torch.testing.assert_close(attend(queries, cache, 0)[:1], expected.float())


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 1000])
def test_kernels_hold_at_a_real_models_size(window, device, early):
    spans = [(length, 1) for length in range(100, 4000, 130)] + [(1500, 700), (0, 513)]
    attention = TritonAttention(
        4, 256, torch.cuda.get_device_properties(0).shared_memory_per_block_optin, early
    )
    batch, cache = step(spans, attention, 8, 128, 16, device, torch.bfloat16)
    queries = torch.randn(len(batch.rows), 32, 128, device=device, dtype=torch.bfloat16)
    expected = dense_attention(queries, cache, batch, spans, window)
    attend = attention.bind(batch)
    first, *others = (attend(queries, cache, window)[: len(expected)] for _ in range(20))
    assert ((first - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 2e-2
    assert all(torch.equal(first, other) for other in others), "the result moves: a race"


def test_a_smaller_card_gets_smaller_tiles():
    hopper, turing = (tiles.fitting(tiles.ATTENTION, 4, 256, size << 10) for size in (227, 64))
    assert hopper == tiles.ATTENTION
    assert turing.prefill.keys * turing.prefill.stages < hopper.prefill.keys * hopper.prefill.stages
