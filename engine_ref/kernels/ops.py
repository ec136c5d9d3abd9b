"""The operations that the model is written in, each bound to a kernel or to its plain twin."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from torch import Tensor

from engine_ref.config import EngineConfig
from engine_ref.kernels import cpu, fp8, plain
from engine_ref.kernels.batch import (
    Activations,
    Attend,
    Batch,
    Draws,
    Experts,
    Linear,
    Norm,
    Rotate,
    RotateAttend,
)
from engine_ref.kernels.tiles import SMALL_TOKENS, Card

T = TypeVar("T")
Twin = TypeVar("Twin")


class Attention(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def prefill_tokens(self) -> int:
        """The most tokens in one prefill item."""

    @property
    def prefix_decodes(self) -> int:
        """The most decodes that read a shared prefix together, or 0 if each reads its own."""

    @property
    def decode_splits(self) -> int:
        """The number of parts into which a few long decodes are cut, to fill the card."""

    def bind(self, batch: Batch) -> Attend: ...

    def bind_fused(self, batch: Batch) -> RotateAttend | None:
        """Rope and attention as one kernel, if it has one for this step."""


@dataclass(frozen=True)
class Ops:
    """The defaults are the CPU's."""

    attention: Attention
    embed: Callable[[Tensor, Batch], Tensor] = plain.embed
    pack: Callable[[Linear], Linear] = cpu.pack  # At load: into the form that `matmul` wants.
    matmul: Callable[[Activations, Linear, Tensor | None], Tensor] = cpu.linear
    add_rms_norm: Callable[[Tensor, Tensor, Norm], tuple[Tensor, Tensor]] = cpu.add_rms_norm
    bind_rope: Callable[[Batch], Rotate] = cpu.bind_rope
    silu_mul: Callable[[Tensor], Tensor] = plain.silu_mul
    quantise: Callable[[Tensor], fp8.Scaled] = fp8.quantise
    moe: Callable[[Tensor, Tensor, Experts, Tensor, Batch], Tensor] = plain.moe
    sample: Callable[[Tensor, Draws, Tensor], Tensor] = plain.sample

    # Fusions of the operations above, where there are any.
    add_rms_norm_fp8: Callable[[Tensor, Tensor, Norm], tuple[fp8.Scaled, Tensor]] | None = None
    silu_mul_fp8: Callable[[Tensor], fp8.Scaled] | None = None
    matvec: Callable[..., tuple[Tensor, Tensor]] | None = None
    small_matmul_silu_mul: Callable[[Tensor, Linear], Tensor] | None = None
    fuse_decode: bool = False

    def bind_attention(self, batch: Batch) -> RotateAttend:
        """Rotate the queries and keys, store the keys and values, and attend."""
        if self.fuse_decode and (fused := self.attention.bind_fused(batch)):
            return fused
        rotate, attend = self.bind_rope(batch), self.attention.bind(batch)
        return lambda qkv, rotary, cache, window: attend(rotate(qkv, rotary, cache), cache, window)

    def linear(self, inputs: Tensor, layer: Linear, out: Tensor | None = None) -> Tensor:
        if self.matvec and len(inputs) == 1:
            return self.matvec(inputs, layer, out)[0]
        return self.matmul(self.quantise(inputs) if layer.fp8_inputs else inputs, layer, out)

    def norm_linear(
        self, hidden: Tensor, residual: Tensor, norm: Norm, layer: Linear, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Add to the residual, normalise and multiply. Gives the product and the new residual."""
        if self.matvec and len(hidden) == 1:
            return self.matvec(hidden, layer, out, residual, norm)
        if self.add_rms_norm_fp8 and layer.fp8_inputs:
            scaled, residual = self.add_rms_norm_fp8(hidden, residual, norm)
            return self.matmul(scaled, layer, out), residual
        normed, residual = self.add_rms_norm(hidden, residual, norm)
        return self.linear(normed, layer, out), residual

    def norm_mlp(
        self, hidden: Tensor, residual: Tensor, norm: Norm, gate_up: Linear, down: Linear
    ) -> tuple[Tensor, Tensor]:
        """As `norm_linear`, then SiLU × up and the product with `down`."""
        if self.matvec and len(hidden) == 1:
            inner, residual = self.matvec(hidden, gate_up, None, residual, norm, gated=True)
            return self.linear(inner, down), residual
        if self.small_matmul_silu_mul and len(hidden) <= SMALL_TOKENS and not gate_up.fp8_inputs:
            normed, residual = self.add_rms_norm(hidden, residual, norm)
            return self.linear(self.small_matmul_silu_mul(normed, gate_up), down), residual
        product, residual = self.norm_linear(hidden, residual, norm, gate_up)
        if self.silu_mul_fp8 and down.fp8_inputs:
            return self.matmul(self.silu_mul_fp8(product), down, None), residual
        return self.linear(self.silu_mul(product), down), residual


def triton_ops(config: EngineConfig, attention: Attention, card: Card, early: bool) -> Ops:
    from engine_ref.kernels import (  # A CPU install has no Triton.
        fused,
        matmul,
        matvec,
        moe,
        sample,
    )

    def choose(wanted: bool, kernel: Callable[..., T], twin: Twin) -> Callable[..., T] | Twin:
        return partial(kernel, early=early) if wanted else twin

    rope = choose(config.fuse_rope, fused.rope_store_kv, plain.rope_store_kv)
    streams = card.is_hopper and config.stream_weights
    if streams:
        from engine_ref.kernels.hopper.matmul import HopperMatmul
    product = (HopperMatmul if streams else matmul.Matmul)(card, config.small_matmul, early)
    pipelines = card.is_hopper and config.pipelined_experts
    if pipelines:
        from engine_ref.kernels.hopper.moe import HopperMoe
    fuses_gate = config.small_matmul and config.fuse_activation and not streams
    return Ops(
        attention,
        embed=fused.embed,
        pack=lambda layer: layer,
        matmul=product,
        add_rms_norm=choose(config.fuse_norm, fused.add_rms_norm, plain.add_rms_norm),
        bind_rope=lambda batch: partial(rope, batch=batch),
        silu_mul=choose(config.fuse_activation, fused.silu_mul, plain.silu_mul),
        quantise=partial(fused.quantise, early=early),
        moe=(HopperMoe if pipelines else moe.Moe)(card, early),
        sample=choose(config.fuse_sampler, sample.sample, plain.sample),
        add_rms_norm_fp8=choose(config.fuse_norm, fused.add_rms_norm_fp8, None),
        silu_mul_fp8=choose(config.fuse_activation, fused.silu_mul_fp8, None),
        matvec=choose(config.fuse_matvec, matvec.matvec, None),
        small_matmul_silu_mul=product.silu_mul if fuses_gate else None,
        fuse_decode=config.fuse_decode and config.fuse_rope,
    )
