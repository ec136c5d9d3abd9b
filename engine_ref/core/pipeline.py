"""Schedules for a pipeline, whose tokens are sampled on one device and embedded on another."""

from collections.abc import Iterator

from engine_ref.config import EngineConfig
from engine_ref.core.batch import RunningBatch
from engine_ref.core.plan import Capacity, Plan
from engine_ref.core.scheduler import Scheduler, Step
from engine_ref.core.sequence import Sequence


class PipelineScheduler(Scheduler):
    """A sampled token returns to the first stage by way of the host, in its row's next update.

    Until then its sequence sits out, so the stages are all busy only if the decodes are spread
    over as many steps as there are stages. A prompt's chunks need not wait for each other.
    """

    def __init__(self, batch: RunningBatch, config: EngineConfig, capacity: Capacity) -> None:
        super().__init__(batch, config, capacity)
        self.stages = capacity.stages

    def _due(self, plan: Plan) -> Iterator[Sequence]:
        share = -(-len(self.batch.running) // self.stages)
        for seq in self.batch.running:
            is_known = len(seq.tokens) == seq.length
            is_behind = seq.computed + 1 < seq.length
            if is_known and (is_behind or len(plan.decode_rows) < share):
                yield seq

    def _expect_token(self, step: Step, seq: Sequence) -> None:
        seq.sent_tokens = seq.length
        super()._expect_token(step, seq)
