"""Runs one rank's part of a step.

A stage's first tensor rank speaks for it: it embeds the tokens or receives the residual stream,
shares that with the others, and at the end samples or passes the stream on. So there is one
sampler, and no other rank needs a token's value.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from engine_ref.config import EngineConfig
from engine_ref.core.plan import Capacity, Masks, Pending, Plan, Result
from engine_ref.model.decoder import Decoder, Hidden
from engine_ref.model.shard import Shard
from engine_ref.runner.inputs import Inputs, Shape
from engine_ref.runner.runner import Runner, Sampled
from engine_ref.runner.state import DeviceState


def own_shard(config: EngineConfig) -> Shard:
    """Give this rank's shard. Every rank must call this.

    Neighbouring ranks share a stage, so that the stage's sums stay within one host.
    """
    ranks, stages = config.tensor_parallel, config.pipeline_parallel
    stage, rank = divmod(dist.get_rank(), ranks)
    if ranks == 1:
        return Shard(rank, ranks, stage, stages)
    groups = [dist.new_group(list(range(n * ranks, (n + 1) * ranks))) for n in range(stages)]
    return Shard(rank, ranks, stage, stages, partial(_sum, groups[stage]))


def _sum(group: dist.ProcessGroup, part: Tensor) -> Tensor:
    dist.all_reduce(part, group=group)
    return part


class StageRunner(Runner):
    """Passes the residual stream through fixed buffers, so that sends stay outside the graphs."""

    def __init__(self, model: Decoder, state: DeviceState, capacity: Capacity) -> None:
        super().__init__(model, state, capacity)
        self._shard = model.shard
        shape = (2, capacity.token_budget, model.config.hidden_size)
        self._arriving, self._leaving = self.logits.new_zeros(shape)
        self._sending: dist.Work | None = None

    def prepare(self, plan: Plan) -> tuple[Inputs, Shape | None]:
        shard = self._shard
        if shard.rank == 0 and not shard.is_first:
            dist.recv(self._arriving[: Shape.of(plan).tokens], dist.get_rank() - shard.ranks)
        return super().prepare(plan)

    def forward(self, inputs: Inputs) -> Hidden:
        model, batch = self.model, inputs.batch
        wanted = inputs.wanted if self._shard.stage == self._shard.stages - 1 else None
        if self._shard.is_first:
            residual = model.embed(batch)
        else:
            residual = self._arriving[: len(batch.rows)].clone()
        # The other tensor ranks' buffers stay zero, so the sum hands them the first one's stream.
        return model.forward(self._shard.all_reduce(residual), batch, self.state.kv, wanted)

    def sample(self, inputs: Inputs, hidden: Hidden) -> Sampled:
        if self._shard.is_last:
            return super().sample(inputs, hidden)
        torch.add(*hidden, out=self._leaving[: len(hidden.output)])
        return Sampled(inputs.draw_tokens[:0], None)

    def finish(
        self, plan: Plan, inputs: Inputs, sampled: Sampled, hidden: Hidden | None, masks: Masks
    ) -> Pending:
        if self._shard.is_last:
            return super().finish(plan, inputs, sampled, hidden, masks)
        if self._shard.rank == 0:
            self._pass_on(self._leaving[: Shape.of(plan).tokens].clone())
        return lambda: Result([])

    def _pass_on(self, stream: Tensor) -> None:
        """Send the residual stream to the next stage, without waiting for that stage to be free."""
        if self._sending:
            self._sending.wait()
        self._sending = dist.isend(stream, dist.get_rank() + self._shard.ranks)
