"""Gluon has no interpreter, so without a Hopper card these kernels are only compiled."""

import pytest
import torch

pytest.importorskip("triton")

from engine_ref.kernels import fp8, plain
from engine_ref.kernels.batch import Experts, LayerCache, Linear
from engine_ref.kernels.plain_attention import PlainAttention
from engine_ref.kernels.tiles import Card, stream_tile
from engine_ref.runner.backends import describe_card
from engine_ref.runner.inputs import Shape
from engine_ref.runner.trials import made_up_step
from tests.engine_ref.kernels.dense import dense_attention, poison_unwritten

DECODES = [(length, 1) for length in (0, 15, 16, 31, 32, 127, 128, 300, 1500, 5000)]
STEPS = {
    "decodes": (DECODES, ()),
    "mixed": ([*DECODES, (1501, 700), (0, 513), (127, 2), (0, 2), (250, 45)], ()),
    "long": ([(3000, 300), (0, 90)], ()),
    "more items than programs": ([(index % 7 * 50, 2 + index % 70) for index in range(150)], ()),
    "shared prefixes": ([(1100 + 37 * index, 1) for index in range(40)], (64, 40)),
}


@pytest.fixture
def card(device):
    described = describe_card(device, torch.bfloat16)
    if not described.is_hopper:
        pytest.skip("needs a CUDA device of the Hopper generation")
    return described


def worst_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.gpu
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    ("group", "kv_heads", "dim", "block_size", "wide"),
    [
        (4, 8, 128, 16, torch.bfloat16),
        (3, 3, 64, 8, torch.float16),
        (16, 1, 128, 32, torch.float16),
    ],
)
def test_attention_equals_its_definition(
    group, kv_heads, dim, block_size, wide, narrow, card, device
):
    from engine_ref.kernels.hopper.attention import HopperAttention

    kv_dtype, block_shape = fp8.DTYPE if narrow else wide, (block_size, kv_heads, dim)
    attention = HopperAttention(group, 2 * dim, card, early=True, kv_dtype=kv_dtype)
    for name, (spans, prefixes) in STEPS.items():
        tokens = sum(count for _, count in spans)
        shape = Shape(tokens + 3, len(spans) + 3, mixed=name != "decodes")
        prefixes = [blocks * 16 // block_size for blocks in prefixes]
        batch, cache = made_up_step(
            spans, block_shape, attention, device, kv_dtype, shape, prefixes
        )
        poison_unwritten(cache, batch, spans)
        queries = torch.randn(shape.tokens, group * kv_heads, dim, device=device)
        queries = queries.to(kv_dtype).to(wide)  # Beside an FP8 cache, a prompt's are rounded.
        exact = LayerCache(cache.keys.float(), cache.values.float())
        attend = attention.bind(batch)
        first, *others = (attend(queries, cache, 0)[:tokens] for _ in range(10))
        assert worst_error(first, dense_attention(queries, exact, batch, spans, 0)) < 2e-2, name
        assert all(torch.equal(first, other) for other in others), f"{name}: a race"
        assert (batch.prefix_items[:, 0] >= 0).any() == bool(prefixes)


@pytest.mark.gpu
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(("height", "width"), [(584, 1568), (4096, 4096), (24584, 1024)])
def test_the_streaming_product_equals_the_twin(height, width, narrow, card, device):
    from engine_ref.kernels.hopper.matmul import HopperMatmul

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    layer = Linear(randn(height, width) * width**-0.5, randn(height))
    if narrow:
        values, scales, _ = fp8.quantise(layer.weight)
        layer = Linear(values, layer.bias, scales, fp8_inputs=True)
    matmul = HopperMatmul(card, small=True, early=True)
    for tokens in (3, 24, 64, 200):
        inputs = fp8.quantise(randn(tokens, width)) if narrow else randn(tokens, width)
        first, *others = (matmul(inputs, layer, None) for _ in range(10))
        assert worst_error(first.float(), plain.linear(inputs, layer).float()) < 2e-2, tokens
        assert all(torch.equal(first, other) for other in others), f"{tokens} tokens: a race"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "choices", "hidden", "size", "wide"),
    [(128, 8, 2048, 768, torch.bfloat16), (6, 2, 328, 72, torch.float16)],
)
def test_the_pipelined_experts_equal_the_twin(count, choices, hidden, size, wide, card, device):
    from engine_ref.kernels.hopper.moe import HopperMoe

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=wide)

    gate_up, down = randn(count, 2 * size, hidden), randn(count, hidden, size)
    experts = Experts(gate_up * hidden**-0.5, down * size**-0.5, choices, renormalise=True)
    moe = HopperMoe(card, early=True)
    for tokens in (1, 128, 1001, 5000):
        shape = Shape(max(tokens + 2, 1024), 1, mixed=True)
        batch, _ = made_up_step([(0, tokens)], (16, 1, 16), PlainAttention(16), device, wide, shape)
        inputs, logits = randn(shape.tokens, hidden), randn(shape.tokens, count).float()
        # One expert gets no token and one gets them all. The padding must reach no real token.
        logits[:, 1], logits[:, 2], inputs[tokens:] = -9, 5, torch.nan
        counts = torch.zeros(count, dtype=torch.int32, device=device)
        expected = plain.moe(inputs, logits, experts, counts, batch)[:tokens]
        first, *others = (
            moe(inputs, logits, experts, counts.zero_(), batch)[:tokens] for _ in range(10)
        )
        assert worst_error(first.float(), expected.float()) < 2e-2, tokens
        assert all(torch.equal(first, other) for other in others), f"{tokens} tokens: a race"


@pytest.mark.parametrize("height", [64, 576, 4096, 6144, 24576, 151936])
def test_a_streaming_tile_fits_the_card(height):
    card = Card(132, 227 << 10, is_hopper=True)
    for tokens in range(1, 257):
        tile = stream_tile(tokens, height, 1, card)
        buffers = tile.stages * (tile.rows + tile.tokens) * tile.depth
        assert tile.stages >= 3 and buffers + 2 * tile.rows * tile.tokens <= card.shared_bytes
        assert 1 <= tile.programs <= card.processors
