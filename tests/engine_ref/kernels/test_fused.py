import pytest
import torch

pytest.importorskip("triton")

from engine_ref.kernels import fp8, fused, plain
from engine_ref.kernels.batch import Experts, LayerCache, Linear, Norm, Rotary
from engine_ref.kernels.matmul import Matmul
from engine_ref.kernels.matvec import matvec
from engine_ref.kernels.moe import Moe
from engine_ref.kernels.plain_attention import PlainAttention
from engine_ref.kernels.tiles import Card
from engine_ref.runner.inputs import Shape
from engine_ref.runner.trials import made_up_step

SPANS = [(20, 1), (0, 3), (14, 4)]


@pytest.fixture
def randn(device, dtype):
    return lambda *shape, scale=1.0: (torch.randn(shape, device=device) * scale).to(dtype)


def test_embed(randn, device, dtype):
    batch, _ = made_up_step(
        SPANS, (16, 1, 16), PlainAttention(16), device, dtype, Shape(10, 4, True)
    )
    batch.token_table.random_(50)
    table = randn(50, 72)
    assert torch.equal(fused.embed(table, batch), plain.embed(table, batch))


@pytest.mark.parametrize("width", [72, 4096])
def test_add_rms_norm(width, randn, early, assert_close):
    inputs = randn(3, width), randn(3, width), Norm(randn(width), 1e-5)
    for pair in zip(fused.add_rms_norm(*inputs, early), plain.add_rms_norm(*inputs), strict=True):
        assert_close(*pair)


def assert_same_fp8(actual, exact):
    """The twin's scales, and values within FP8's rounding."""
    torch.testing.assert_close(actual.scales, fp8.quantise(exact).scales, rtol=1e-2, atol=0)
    error = (actual.widen().float() - exact.float()).norm(dim=-1)
    assert (error <= 0.04 * exact.float().norm(dim=-1)).all()


def test_the_kernels_before_a_product_scale_to_fp8(randn, early):
    hidden, residual, norm = randn(3, 200), randn(3, 200), Norm(randn(200), 1e-5)
    hidden[1], hidden[2] = hidden[1] * 50, 0
    assert_same_fp8(fused.quantise(hidden, early), hidden)
    assert_same_fp8(fused.silu_mul_fp8(hidden, early), plain.silu_mul(hidden))
    normed, summed = fused.add_rms_norm_fp8(hidden, residual, norm, early)
    assert_same_fp8(normed, plain.rms_norm(hidden + residual, norm))
    assert torch.equal(summed, hidden + residual)


def test_an_fp8_cache_saturates(randn, device, early):
    batch, cache = made_up_step(SPANS, (16, 1, 32), PlainAttention(16), device, fp8.DTYPE)
    twin_cache = LayerCache(*(part.clone() for part in cache))
    rotary, qkv = Rotary(randn(32, 32).float(), None, None), randn(8, 4 * 32, scale=400)
    fused.rope_store_kv(qkv, rotary, cache, batch, early)
    plain.rope_store_kv(qkv, rotary, twin_cache, batch)
    for part, twin in zip(cache, twin_cache, strict=True):
        assert part.float().max() == fp8.LARGEST
        torch.testing.assert_close(part.float(), twin.float(), rtol=1 / 7, atol=1)


def test_silu_mul(randn, early, assert_close):
    gate_up = randn(3, 2 * 1100)
    assert_close(fused.silu_mul(gate_up, early), plain.silu_mul(gate_up))


@pytest.mark.parametrize(("dim", "normed"), [(32, True), (80, False)])
def test_rope_store_kv(dim, normed, randn, device, dtype, early, assert_close):
    batch, cache = made_up_step(
        SPANS, (16, 3, dim), PlainAttention(16), device, dtype, Shape(10, 4, True)
    )
    twin_cache = LayerCache(*(part.clone() for part in cache))
    norms = [Norm(randn(dim), 1e-6) if normed else None for _ in range(2)]
    rotary, qkv = Rotary(randn(32, dim).float(), *norms), randn(10, (9 + 6) * dim)
    queries = fused.rope_store_kv(qkv, rotary, cache, batch, early)
    assert_close(queries, plain.rope_store_kv(qkv, rotary, twin_cache, batch))
    for part, twin in zip(cache, twin_cache, strict=True):
        assert_close(part[:-1], twin[:-1])  # Padding races for the spare block.


def matrices(randn, *shape, group=None):
    """Weights and their scales: none, or FP8's, one for each `group` of a row's columns."""
    if group is None:
        return randn(*shape, scale=shape[-1] ** -0.5), None
    scales = randn(*shape[:-1], -(-shape[-1] // group)).float().abs() + 0.5
    return randn(*shape).to(fp8.DTYPE), scales * shape[-1] ** -0.5


@pytest.mark.parametrize(
    ("height", "width", "group"), [(70, 200, None), (6, 9000, None), (70, 200, 200), (70, 200, 64)]
)
def test_matvec(height, width, group, randn, early, assert_close):
    hidden, residual, norm = randn(1, width), randn(1, width), Norm(randn(width), 1e-5)
    weight, scales = matrices(randn, height, width, group=group)
    layer = Linear(weight, randn(height), scales)
    assert_close(matvec(hidden, layer, early=early)[0], plain.linear(hidden, layer))

    normed, summed = plain.add_rms_norm(hidden, residual, norm)
    product, new_residual = matvec(hidden, layer, None, residual, norm, early=early)
    assert_close(product, plain.linear(normed, layer))
    assert_close(new_residual, summed)

    gate_up = layer._replace(bias=None)
    gated, _ = matvec(hidden, gate_up, None, residual, norm, gated=True, early=early)
    assert_close(gated, plain.silu_mul(plain.linear(normed, gate_up)))


@pytest.mark.parametrize(
    ("tokens", "width", "group", "fp8_inputs"),
    [(3, 2100, None, False), (40, 200, None, False), (5, 2100, 4096, True), (20, 200, 64, False)],
)
def test_matmul(tokens, width, group, fp8_inputs, randn, dtype, early, assert_close):
    weight, scales = matrices(randn, 76, width, group=group)
    layer, inputs = Linear(weight, randn(76), scales, fp8_inputs), randn(tokens, width)
    inputs = fp8.quantise(inputs) if fp8_inputs else inputs
    expected, matmul = plain.linear(inputs, layer), Matmul(Card(132, 99 << 10), True, early)
    limit = 5e-3 if fp8_inputs else 0  # Tensor cores add up FP8 products in fewer bits.
    assert_close(matmul(inputs, layer, None), expected, limit)
    assert_close(matmul.silu_mul(inputs, layer), plain.silu_mul(expected), 2 * limit)


@pytest.mark.parametrize(
    ("tokens", "renormalise", "group"),
    [(3, True, None), (3, True, 32), (40, False, None), (50, True, 256)],
)
def test_moe(tokens, renormalise, group, randn, device, dtype, early, assert_close):
    shape = Shape(tokens + 2, 1, True)
    batch, _ = made_up_step([(0, tokens)], (16, 1, 16), PlainAttention(16), device, dtype, shape)
    gate_up, gate_up_scales = matrices(randn, 6, 80, 144, group=group)
    down, down_scales = matrices(randn, 6, 144, 40, group=group)
    experts = Experts(gate_up, down, 2, renormalise, gate_up_scales, down_scales)
    inputs = randn(shape.tokens, 144)
    logits = torch.rand(shape.tokens, 6, device=device).argsort().to(dtype) / 2 - 2  # No ties.
    logits[:, 1], inputs[tokens:] = -9, torch.nan  # An expert that nobody chooses, and padding.
    counts, twin_counts = (torch.zeros(6, dtype=torch.int32, device=device) for _ in range(2))
    expected = plain.moe(inputs, logits, experts, twin_counts, batch)
    actual = Moe(Card(1, 0), early)(inputs, logits, experts, counts, batch)
    assert_close(actual[:tokens], expected[:tokens])
    assert counts.tolist() == twin_counts.tolist()
    assert counts.sum() == 2 * tokens
