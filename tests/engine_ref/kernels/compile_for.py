"""Compiles every kernel for a card that need not be here, and prints the shared memory of each.

python -m tests.engine_ref.kernels.compile_for CAPABILITY SHARED_KIB DTYPE [fp8]
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_ref.config import EngineConfig
from engine_ref.kernels import drafts, fp8, masks
from engine_ref.kernels.attention import TritonAttention
from engine_ref.kernels.batch import Draws, Experts, Linear, Norm, Rotary
from engine_ref.kernels.hopper.attention import HopperAttention
from engine_ref.kernels.hopper.matmul import HopperMatmul
from engine_ref.kernels.hopper.moe import HopperMoe
from engine_ref.kernels.ops import triton_ops
from engine_ref.kernels.tiles import Card
from engine_ref.runner.trials import made_up_step

EXPERT_SHAPES = (512, 1024), (1024, 256)


def launch_everything(shared_bytes, dtype, early, narrow):
    """`narrow` takes the variants with FP8 weights and an FP8 cache."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    def matrix(*shape):
        scales = empty(*shape[:-1], shape[-1] // 128, dtype=torch.float32)
        return (empty(*shape, dtype=fp8.DTYPE), scales) if narrow else (empty(*shape), None)

    def linear(*shape):
        weight, scales = matrix(*shape)
        return Linear(weight, None, scales, fp8_inputs=narrow)

    kv_dtype = fp8.DTYPE if narrow else dtype
    attention = TritonAttention(4, 128 * dtype.itemsize, shared_bytes, early, kv_dtype=kv_dtype)
    ops = triton_ops(EngineConfig(model=""), attention, Card(132, shared_bytes), early)
    rotary = Rotary(torch.empty(16, 128), *[Norm(empty(128), 1e-6)] * 2)
    for spans in ([(9, 1)], [(9, 1), (0, 7)]):
        batch, cache = made_up_step(spans, (16, 8, 128), attention, torch.device("cpu"), kv_dtype)
        hidden = ops.embed(empty(8, 1024), batch)
        ops.bind_attention(batch)(empty(len(hidden), 6144), rotary, cache, 0)
        norm, gate_up, down = Norm(empty(1024), 1e-6), linear(4096, 1024), linear(1024, 2048)
        ops.norm_mlp(hidden, hidden, norm, gate_up, down)
    for spans in ([(9, 4)], [(9, 4), (5000, 2)]):
        block_shape, cpu = (16, 8, 128), torch.device("cpu")
        batch, cache = made_up_step(spans, block_shape, attention, cpu, kv_dtype, width=4)
        ops.bind_attention(batch)(empty(len(batch.rows), 6144), rotary, cache, 0)
    drafts.place(batch, 2, batch.rows, batch.rows, batch.rows, 0)
    drafts.look_up(batch, 2)
    drafts.accept(batch, 2, batch.rows, batch.rows, -1)
    masks.masked(empty(8, 32000), batch.token_table, batch.rows)
    ops.silu_mul(hidden)
    ints, floats = batch.rows, torch.empty(8)
    ops.sample(empty(8, 32000), Draws(*[ints] * 3, floats, ints, floats, floats), batch.token_table)
    (gate_up, gate_up_scales), (down, down_scales) = matrix(8, 512, 1024), matrix(8, 1024, 256)
    experts = Experts(gate_up, down, 2, True, gate_up_scales, down_scales)
    ops.moe(empty(100, 1024), empty(100, 8), experts, ints, batch)


def launch_hopper_kernels(card, dtype, narrow):
    kind = fp8.DTYPE if narrow else dtype
    attention = HopperAttention(4, 256, card, early=True, kv_dtype=kind)
    spans, cpu = [(9, 1), (0, 7)], torch.device("cpu")
    batch, cache = made_up_step(spans, (16, 8, 128), attention, cpu, kind)
    attention.bind(batch)(torch.empty(8, 32, 128, dtype=dtype), cache, 0)
    for tokens in (3, 256):
        inputs = fp8.Scaled(torch.empty(tokens, 4096, dtype=kind), torch.empty(tokens, 1), dtype)
        layer = Linear(torch.empty(4096, 4096, dtype=kind), None, torch.empty(4096, 1), True)
        HopperMatmul(card, small=True, early=True)(inputs, layer, None)
    counts = torch.empty(8, dtype=torch.int32)
    experts = Experts(*(torch.empty(8, *shape, dtype=dtype) for shape in EXPERT_SHAPES), 2, True)
    inputs, logits = (torch.empty(400, width, dtype=dtype) for width in (1024, 8))
    HopperMoe(card, early=True)(inputs, logits, experts, counts, batch)


def main(capability, shared_kib, dtype, narrow=False):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    run, shared = triton.JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        shared[kernel.name] = max(kernel.metadata.shared, shared.get(kernel.name, 0))

    triton.JITFunction.run = compile_only
    early = int(capability) >= 90
    launch_everything(int(shared_kib) << 10, getattr(torch, dtype), early, narrow == "fp8")
    if int(capability) == 90:
        card = Card(132, int(shared_kib) << 10, is_hopper=True)
        launch_hopper_kernels(card, getattr(torch, dtype), narrow == "fp8")
    print(json.dumps(shared))


if __name__ == "__main__":
    main(*sys.argv[1:])
