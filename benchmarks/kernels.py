"""Each GPU kernel's rate, beside the card's ceiling and, for attention, FlashAttention.

    python -m benchmarks.kernels

Shapes are Llama-3.1-8B's, and Qwen3-30B-A3B's for the experts. Times are medians in a CUDA graph.
Calls go round several copies of their data, so that none finds it in the L2 cache.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, cycle
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench

from engine_ref.config import EngineConfig
from engine_ref.errors import ConfigError
from engine_ref.kernels import fp8
from engine_ref.kernels.attention import TritonAttention
from engine_ref.kernels.batch import Draws, Experts, LayerCache, Linear, Norm, Rotary
from engine_ref.kernels.flash import FlashAttention, find_flash
from engine_ref.kernels.hopper.attention import HopperAttention
from engine_ref.kernels.ops import Attention, Ops, triton_ops
from engine_ref.kernels.plain_attention import PlainAttention
from engine_ref.kernels.tiles import Card
from engine_ref.runner.backends import describe_card
from engine_ref.runner.trials import Span, graph_time_ms, made_up_step

DEVICE, DTYPE = torch.device("cuda"), torch.bfloat16
HEADS, KV_HEADS, DIM, HIDDEN, INNER, VOCAB = 32, 8, 128, 4096, 14336, 128256
COPIES = 10
ATTENTION: dict[str, list[Span]] = {
    "decode, 256 of 100 to 1,700": [(100 + 1600 * n // 255, 1) for n in range(256)],
    "decode, 32 of 100 to 1,700": [(100 + 1600 * n // 31, 1) for n in range(32)],
    "decode, 1 of 4,096": [(4095, 1)],
    "prefill, 2 × 4,096": [(0, 4096)] * 2,
    "prefill, 16 × 512": [(0, 512)] * 16,
}
ALSO_IN_FP8 = ("decode, 256 of 100 to 1,700", "prefill, 2 × 4,096", "prefill, 16 × 512")
SAMPLING = {  # Temperature, top-k and top-p.
    "greedy": (0, 0, 1),
    "temperature": (0.7, 0, 1),
    "top-k 40, top-p 0.9": (0.7, 40, 0.9),
    "top-p 0.9": (0.7, 0, 0.9),
    "top-k 2,000": (0.7, 2000, 1),
}


class Row(NamedTuple):
    name: str
    time_ms: float
    moved_bytes: float = 0
    flops: float = 0
    flash_ms: float | None = None


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def time_ms(calls: list[Callable[[], object]]) -> float:
    turns = cycle(calls)
    return graph_time_ms(lambda: next(turns)(), calls=COPIES)


def own_attention(card: Card, early: bool, kv_dtype: torch.dtype) -> TritonAttention:
    group, vector_bytes = HEADS // KV_HEADS, 2 * DIM
    if card.is_hopper:
        return HopperAttention(group, vector_bytes, card, early, kv_dtype=kv_dtype)
    return TritonAttention(group, vector_bytes, card.shared_bytes, early, kv_dtype=kv_dtype)


def attention_ms(attention: Attention, spans: list[Span], dtype: torch.dtype = DTYPE) -> float:
    batch, cache = made_up_step(spans, (16, KV_HEADS, DIM), attention, DEVICE, dtype)
    attend, queries = attention.bind(batch), randn(len(batch.rows), HEADS, DIM)
    caches = [LayerCache(cache.keys.clone(), cache.values.clone()) for _ in range(COPIES)]
    return time_ms([partial(attend, queries, each, 0) for each in caches])


def attention_rows(ours: TritonAttention, narrow: TritonAttention) -> Iterator[Row]:
    try:
        build = find_flash(DTYPE, torch.cuda.get_device_capability())
        flash = FlashAttention(build, ours, decodes=True, prefills=True)
    except ConfigError as error:
        print(error)
        flash = None
    for name, spans in ATTENTION.items():
        pairs = sum(count * (2 * start + count + 1) // 2 for start, count in spans)
        work = (pairs * KV_HEADS * DIM * 4, 0) if spans[0][1] == 1 else (0, pairs * HEADS * DIM * 4)
        flash_ms = attention_ms(flash, spans) if flash else None
        yield Row(f"attention: {name}", attention_ms(ours, spans), *work, flash_ms)
        if name in ALSO_IN_FP8:
            taken = attention_ms(narrow, spans, fp8.DTYPE)
            yield Row(f"attention, FP8 cache: {name}", taken, work[0] / 2, work[1])


def fused_rows(ops: Ops, tokens: int = 8192) -> Iterator[Row]:
    norm = Norm(randn(HIDDEN), 1e-5)
    hidden, residual, gate_up = (
        randn(tokens, HIDDEN),
        randn(tokens, HIDDEN),
        randn(tokens, 2 * INNER),
    )
    add_norm = time_ms([lambda: ops.add_rms_norm(hidden, residual, norm)])
    yield Row("add + RMSNorm, 8,192 tokens", add_norm, 4 * hidden.nbytes)
    silu = time_ms([lambda: ops.silu_mul(gate_up)])
    yield Row("SiLU × up, 8,192 tokens", silu, 1.5 * gate_up.nbytes)

    batch, cache = made_up_step(
        [(0, tokens)], (16, KV_HEADS, DIM), PlainAttention(16), DEVICE, DTYPE
    )
    qkv = randn(tokens, (HEADS + 2 * KV_HEADS) * DIM)
    rotary = Rotary(randn(tokens, DIM).float(), None, None)
    rope = time_ms([lambda: ops.bind_rope(batch)(qkv, rotary, cache)])
    yield Row("rope + KV store, 8,192 tokens", rope, 2 * qkv.nbytes)


def mlp_rows(ops: Ops) -> Iterator[Row]:
    def layer(precision: str, *shape: int) -> Linear:
        if precision != "FP8":
            return Linear(randn(*shape))
        values, scales, _ = fp8.quantise(randn(*shape))
        return Linear(values, None, scales, fp8_inputs=True)

    norm = Norm(randn(HIDDEN), 1e-5)
    for precision in ("16 bits", "FP8"):
        mlps = [
            (layer(precision, 2 * INNER, HIDDEN), layer(precision, HIDDEN, INNER))
            for _ in range(COPIES)
        ]
        for tokens in (1, 8):
            hidden = randn(tokens, HIDDEN)
            taken = time_ms([partial(ops.norm_mlp, hidden, hidden, norm, *mlp) for mlp in mlps])
            size = sum(each.weight.nbytes for each in mlps[0])
            yield Row(f"norm + MLP, {precision}, batch of {tokens}", taken, size)


def sampler_rows(ops: Ops) -> Iterator[Row]:
    rows, ones = torch.arange(256, device=DEVICE).int(), torch.ones(256, device=DEVICE)
    table, logits = rows.new_zeros(256, 256), [randn(256, VOCAB) for _ in range(COPIES)]
    for name, (temperature, top_k, top_p) in SAMPLING.items():
        draws = Draws(
            rows, rows, rows, ones * temperature, (ones * top_k).int(), ones * top_p, ones * 0
        )
        taken = time_ms([partial(ops.sample, each, draws, table) for each in logits])
        yield Row(f"sampler, 256 rows: {name}", taken, logits[0].nbytes)


def moe_rows(ops: Ops) -> Iterator[Row]:
    experts = Experts(randn(128, 1536, 2048), randn(128, 2048, 768), 8, renormalise=True)
    counts = torch.zeros(128, dtype=torch.int32, device=DEVICE)
    expert_bytes = experts.gate_up[0].nbytes + experts.down[0].nbytes

    def moe_ms(tokens: int) -> float:
        batch, _ = made_up_step([(0, tokens)], (16, 1, 16), PlainAttention(16), DEVICE, DTYPE)
        inputs = randn(tokens, 2048)

        def step(routing: Tensor) -> Tensor:
            return ops.moe(inputs, routing, experts, counts.zero_(), batch)

        return time_ms([partial(step, randn(tokens, 128)) for _ in range(COPIES)])

    for tokens in (1, 64):
        taken = moe_ms(tokens)
        yield Row(f"experts, batch of {tokens}", taken, int(counts.count_nonzero()) * expert_bytes)
    yield Row("experts, 8,192 tokens", moe_ms(8192), flops=8192 * 8 * expert_bytes)


@torch.inference_mode()
def main() -> None:
    card = torch.cuda.get_device_properties(DEVICE)
    source, target, square = randn(1 << 29), randn(1 << 29), randn(8192, 8192)
    # Launched one by one: a graph would hand the copy to the slower copy engine.
    bandwidth = 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median")
    matrix_rate = 2 * 8192**3 / time_ms([lambda: square @ square])
    print(
        f"{card.name}: copy {bandwidth / 1e6:,.0f} GB/s, product {matrix_rate / 1e9:.0f} TFLOP/s\n"
    )
    print("| Kernel | µs | Rate | Of the ceiling | FlashAttention |\n|---|--:|--:|--:|--:|")

    early, described = card.major >= 9, describe_card(DEVICE, DTYPE)
    ours, narrow = (own_attention(described, early, dtype) for dtype in (DTYPE, fp8.DTYPE))
    ops = triton_ops(EngineConfig(model=""), ours, described, early)
    rows = fused_rows(ops), mlp_rows(ops), sampler_rows(ops), moe_rows(ops)
    for row in chain(attention_rows(ours, narrow), *rows):
        work, ceiling = (row.flops, matrix_rate) if row.flops else (row.moved_bytes, bandwidth)
        scale, unit = (1e9, "TFLOP/s") if row.flops else (1e6, "GB/s")
        rate, flash = (
            f"{work / taken / scale:,.0f} {unit}" if taken else ""
            for taken in (row.time_ms, row.flash_ms)
        )
        share = work / row.time_ms / ceiling
        print(f"| {row.name} | {row.time_ms * 1e3:,.1f} | {rate} | {share:.0%} | {flash} |")


if __name__ == "__main__":
    main()
