"""The forward pass. Nothing in it waits for the device, so a CUDA graph can hold all of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine_ref.kernels.batch import Batch, LayerCache
from engine_ref.kernels.ops import Ops
from engine_ref.model.config import ModelConfig
from engine_ref.model.shard import Shard
from engine_ref.model.weights import Mlp, Weights


class Hidden(NamedTuple):
    """The residual stream [token, hidden], and the last output, which the next norm adds to it."""

    output: Tensor
    residual: Tensor

    def select(self, tokens: Tensor | slice) -> "Hidden":
        return Hidden(self.output[tokens], self.residual[tokens])


class Decoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, ops: Ops, shard: Shard, trims: bool = True
    ) -> None:
        self.trims = trims  # The last layer drops the unwanted tokens as soon as it has their KV.
        self.config, self.weights, self.ops, self.shard = config, weights, ops, shard
        self.dtype = weights.layers[0].attention_norm.weight.dtype
        self.moe_layers = sum(not isinstance(layer.mlp, Mlp) for layer in weights.layers)
        # [layer, expert]: how many tokens each expert got in the last step.
        shape, device = (len(weights.layers), config.num_experts), weights.layers[0].qkv[0].device
        self.expert_counts = torch.zeros(shape, dtype=torch.int32, device=device)

    def embed(self, batch: Batch) -> Tensor:
        assert self.weights.embedding is not None
        return self.ops.embed(self.weights.embedding, batch)

    def forward(
        self, residual: Tensor, batch: Batch, kv: list[LayerCache], wanted: Tensor | None = None
    ) -> Hidden:
        """Run this rank's layers, on the embeddings or on the previous stage's residual stream.

        The result has the `wanted` tokens, or all of them.
        """
        ops, all_reduce = self.ops, self.shard.all_reduce
        attend = ops.bind_attention(batch)
        hidden = torch.zeros_like(residual)
        self.expert_counts.zero_()
        for index, (layer, cache) in enumerate(zip(self.weights.layers, kv, strict=True)):
            qkv, residual = ops.norm_linear(hidden, residual, layer.attention_norm, layer.qkv)
            attended = attend(qkv, layer.rotary, cache, layer.window).flatten(1)
            if wanted is not None and self.trims and index == len(kv) - 1:
                attended, residual, wanted = attended[wanted], residual[wanted], None
            hidden = all_reduce(ops.linear(attended, layer.out))

            norm, mlp = layer.mlp_norm, layer.mlp
            if isinstance(mlp, Mlp):
                hidden, residual = ops.norm_mlp(hidden, residual, norm, mlp.gate_up, mlp.down)
            else:
                normed, residual = ops.add_rms_norm(hidden, residual, norm)
                routing = ops.linear(normed, mlp.router)
                hidden = ops.moe(normed, routing, mlp.experts, self.expert_counts[index], batch)
            hidden = all_reduce(hidden)
        result = Hidden(hidden, residual)
        return result if wanted is None else result.select(wanted)

    def logits(self, hidden: Hidden, out: Tensor | None = None) -> Tensor:
        assert self.weights.head is not None
        return self.ops.norm_linear(*hidden, *self.weights.head, out=out)[0]
