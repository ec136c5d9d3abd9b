"""Builds one rank's weights from a checkpoint.

Every tensor is made from what was read, never allocated first and filled later, so none can be
left unloaded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_ref.errors import ModelError
from engine_ref.kernels import fp8
from engine_ref.kernels.batch import Experts, Linear, Norm, Rotary
from engine_ref.model.checkpoint import Checkpoint, Part
from engine_ref.model.config import ModelConfig
from engine_ref.model.shard import Shard

ALL = slice(None)


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class SparseMlp:
    router: Linear
    experts: Experts


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    rotary: Rotary
    window: int
    out: Linear
    mlp_norm: Norm
    mlp: Mlp | SparseMlp


@dataclass(frozen=True)
class Weights:
    embedding: Tensor | None  # On the first pipeline stage.
    layers: list[Layer]
    head: tuple[Norm, Linear] | None  # On the last.
    has_fp8: bool


@dataclass(frozen=True)
class WeightLoader:
    config: ModelConfig
    checkpoint: Checkpoint
    shard: Shard
    rope_table: Tensor
    pack: Callable[[Linear], Linear]
    quantise: bool = False  # The layers' 16-bit weights become FP8. The head and routers stay.

    def load(self) -> Weights:
        config, shard = self.config, self.shard
        shape, name = (config.vocab_size, config.hidden_size), "model.embed_tokens"
        # As in transformers, a stored head is used even if config.json ties it to the embedding,
        # and stands for a tied embedding that is missing.
        has_head = not config.tied_head or self.checkpoint.holds("lm_head.weight")
        if config.tied_head and has_head and not self.checkpoint.holds(f"{name}.weight"):
            name = "lm_head"
        embedding = self.checkpoint.read(f"{name}.weight", shape) if shard.is_first else None
        head = None
        if shard.is_last:
            matrix = embedding
            if matrix is None or has_head:
                matrix = self._wide("lm_head" if has_head else name, shape)
            if config.tied_head and embedding is not None and matrix.equal(embedding):
                matrix = embedding  # One copy is enough.
            head = self._norm("model.norm", config.hidden_size), self.pack(Linear(matrix))
        layers = [self._layer(index) for index in shard.layers(config)]
        return Weights(embedding, layers, head, self.quantise or self.checkpoint.has_fp8)

    def _layer(self, index: int) -> Layer:
        config, prefix = self.config, f"model.layers.{index}"
        attention = f"{prefix}.self_attn"
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        query_norm, key_norm = (
            self._norm(f"{attention}.{name}", config.head_dim) if config.qk_norm else None
            for name in ("q_norm", "k_norm")
        )
        window = config.windows[index]
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", config.hidden_size),
            qkv=self.pack(self._merged(attention, sizes, config.qkv_bias)),
            rotary=Rotary(self.rope_table, query_norm, key_norm),
            window=window if window < len(self.rope_table) else 0,  # Too wide to hide anything.
            out=self.pack(self._reducing(f"{attention}.o_proj", queries, config.out_bias)),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", config.hidden_size),
            mlp=self._sparse_mlp(prefix) if index in config.moe_layers else self._dense_mlp(prefix),
        )

    def _dense_mlp(self, layer: str) -> Mlp:
        mlp = self._mlp(f"{layer}.mlp", self.config.intermediate_size)
        return Mlp(self.pack(mlp.gate_up), self.pack(mlp.down))

    def _mlp(self, prefix: str, size: int) -> Mlp:
        is_mixtral = self.config.family == "mixtral"
        gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
        gate_up = self._merged(prefix, {gate: size, up: size})
        return Mlp(gate_up, self._reducing(f"{prefix}.{down}", size))

    def _sparse_mlp(self, layer: str) -> SparseMlp:
        config = self.config
        prefix = f"{layer}.block_sparse_moe" if config.family == "mixtral" else f"{layer}.mlp"
        shape = (config.num_experts, config.hidden_size)
        router = Linear(self._wide(f"{prefix}.gate", shape))
        mlps = [self._mlp(f"{prefix}.experts.{n}", config.expert_size) for n in range(shape[0])]
        gate_up, gate_up_scales = _joined([mlp.gate_up for mlp in mlps], torch.stack)
        down, down_scales = _joined([mlp.down for mlp in mlps], torch.stack)
        routing = config.experts_per_token, config.renormalise_routing
        return SparseMlp(router, Experts(gate_up, down, *routing, gate_up_scales, down_scales))

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self.checkpoint.read(f"{name}.weight", (size,)), self.config.rms_norm_eps)

    def _merged(self, prefix: str, sizes: dict[str, int], biased: bool = False) -> Linear:
        """Projections of one input, stacked into one product. A rank takes its rows of each."""
        hidden, parts, biases = self.config.hidden_size, [], []
        for name, size in sizes.items():
            rows = self.shard.part(size)
            parts.append(self._linear(f"{prefix}.{name}", (size, hidden), (rows, ALL)))
            if biased:
                biases.append(self.checkpoint.read(f"{prefix}.{name}.bias", (size,), (rows,)))
        weight, scales = _joined(parts, torch.cat)
        return Linear(weight, torch.cat(biases) if biased else None, scales, parts[0].fp8_inputs)

    def _reducing(self, name: str, size: int, biased: bool = False) -> Linear:
        """A projection back to the hidden size. The ranks' products are summed, so one has bias."""
        hidden = self.config.hidden_size
        layer = self._linear(name, (hidden, size), (ALL, self.shard.part(size)))
        if biased and self.shard.rank == 0:
            return layer._replace(bias=self.checkpoint.read(f"{name}.bias", (hidden,)))
        return layer

    def _linear(self, name: str, shape: tuple[int, int], part: Part) -> Linear:
        matrix = self.checkpoint.read_matrix(name, shape, part)
        if isinstance(matrix, Tensor):
            if not self.quantise:
                return Linear(matrix)
            matrix = fp8.quantise(matrix)
        return Linear(matrix.values, None, matrix.scales, self.config.fp8_inputs)

    def _wide(self, name: str, shape: tuple[int, int]) -> Tensor:
        matrix = self.checkpoint.read_matrix(name, shape, (ALL, ALL))
        return matrix if isinstance(matrix, Tensor) else matrix.widen()


def _joined(
    layers: list[Linear], join: Callable[[list[Tensor]], Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The weights and the scales of layers that run as one."""
    if len({None if each.scales is None else each.scales.shape[1] for each in layers}) > 1:
        raise ModelError(
            "The checkpoint quantises only some of the projections that the reference engine "
            "merges: Q, K and V; gate and up; or a layer's experts."
        )
    scales = [layer.scales for layer in layers if layer.scales is not None]
    return join([layer.weight for layer in layers]), join(scales) if scales else None
